"""What rules compute with: terms, derivatives that skip some lanes, and sums of those."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jitcore.autodiff import primitives, region_tracing
from jitcore.autodiff.derivatives import Operand
from jitcore.autodiff.tape import Typed
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.tracing import memory
from jitcore.tracing.node import LITERAL, Node, literal

HALF = VarType.Float16
_EXPONENT, _ONE = 0x7F800000, 0x3F800000  # Bits of a Float32.
_LOWEST, _HIGHEST = 2.0**-126, 2.0**126  # The scales whose reciprocals are normal too.
_LOWEST_TRACKED = 2.0**-64  # A higher derivative is multiplied by a scale and by its reciprocal.
_MAX_PRODUCTS = 6  # Each may shrink a derivative, so after this many it is scaled anew.


class Term(Operand):
    """A variable with Python's operators. A number takes the type of the operand beside it."""

    __slots__ = ()

    def _apply(self, op: Op, *operands: Term | Number) -> Term:
        for x in operands:
            if isinstance(x, Variable):
                like = x._node
        return primitives.apply(Term, op, operands, like)

    def cast(self, dtype: VarType) -> Term:
        return self if self._node.dtype is dtype else Term._like(primitives.cast(self, dtype))

    def with_derivative_of(self, other: Term) -> Term:
        return Term._like(primitives.copy(Op.CAST, self._node, other))

    def bitcast(self, dtype: VarType) -> Term:
        return Term._like(primitives.bitcast(self, dtype))

    def spread(self, width: int, length: int | None = None) -> Term:
        """This term broadcast to a width, and to a vector if a length is given."""
        node = self._node
        width = width if node.width == 1 else node.width
        if width == node.width and length in (None, node.length):
            return self
        return Term._like(primitives.broadcast(self, width, length))

    def element(self, position: int) -> Term:
        return Term._like(primitives.extract(self, position))

    def elements(self) -> list[Term]:
        """The elements of a vector, or else the scalar itself."""
        return [self.element(i) for i in range(self._node.length)] or [self]

    def reduce(self, combine: ReduceOp = ReduceOp.Add) -> Term:
        return Term._like(primitives.reduce(combine, self))

    def gather(self, index: Variable, mask: Variable, checked: bool = False) -> Term:
        return Term._like(primitives.gather(self, index, mask, checked))


def constant(like: Typed, dtype: VarType, number: Number) -> Term:
    return Term._of(literal(like.device, dtype, number))


def everywhere(like: Typed) -> Term:
    return constant(like, VarType.Bool, True)


def lane(like: Typed, width: int) -> Term:
    return Term._like(primitives.lane(like.device, width))


def zero(like: Typed) -> Term:
    """The zero gradient of a node or a vertex."""
    return constant(like, like.dtype.wide, 0).spread(like.width, like.length)


def buffer(like: Typed) -> Term:
    """Zeros onto which to write a gradient. A vector's elements lie side by side."""
    return Term._like(region_tracing.zeros(like, like.dtype.wide, like.width * max(like.length, 1)))


def select(condition: Term, a: Term | Number, b: Term | Number) -> Term:
    return condition._apply(Op.SELECT, condition, a, b)


def join(elements: list[Term], like: Typed) -> Term:
    """The inverse of `Term.elements`, in the type of the gradient of `like`."""
    elements = [element.cast(like.dtype.wide) for element in elements]
    return Term._like(primitives.pack(elements)) if like.length else elements[0]


def _node(mask: Term | None) -> Node | None:
    return None if mask is None else mask._node


def _opposite(a: Term | None, b: Term | None) -> bool:
    if a is None or b is None:
        return False
    x, y = a._node, b._node
    return (x.op is Op.NOT and x.args[0] is y) or (y.op is Op.NOT and y.args[0] is x)


def _implies(x: Node, y: Node, depth: int = 3) -> bool:
    """Whether the last few operations show that the mask `y` holds wherever `x` does."""
    if x is y or not depth:
        return x is y
    if x.op is Op.OR and all(_implies(part, y, depth - 1) for part in x.args):
        return True
    if x.op is Op.AND and any(_implies(part, y, depth - 1) for part in x.args):
        return True
    return y.op is Op.OR and any(_implies(x, part, depth - 1) for part in y.args)


def _either(a: Term | None, b: Term | None) -> Term | None:
    if a is None or b is None or _opposite(a, b):
        return None
    # A new mask would differ from the next one too, and so on through the whole backward pass.
    return a if _implies(b._node, a._node) else b if _implies(a._node, b._node) else a | b


def _reciprocal(scale: Term) -> Term:
    inverse: Term = (2 * _ONE - scale.bitcast(VarType.UInt32)).bitcast(VarType.Float32)
    return inverse


def _larger(a: Term, b: Term | float) -> Term:
    return a._apply(Op.MAX, a, b)


def in_half(value: Term) -> tuple[Term, Term]:
    """A Float32 vector or array as a Float16 one whose largest element is about 1, and the power
    of two by which that has to be multiplied. A vector has one in each lane."""
    constant_value = Term._of(value._node)
    if value._node.length:
        largest = functools.reduce(_larger, map(abs, constant_value.elements()))
    else:
        largest = abs(constant_value).reduce(ReduceOp.Max)
    power = (largest.bitcast(VarType.UInt32) & _EXPONENT).bitcast(VarType.Float32)
    scale = _larger(power, _LOWEST if value._vertex is None else _LOWEST_TRACKED)
    scale = scale._apply(Op.MIN, scale, _HIGHEST)
    return (value * _reciprocal(scale)).cast(HALF), scale


class Partial(NamedTuple):
    """A tangent or a cotangent that is zero outside its masks, whatever `value` holds there.

    Masks are applied as late as possible, after all multiplications, so that zero times infinity
    never arises in a discarded lane. Memory keeps no masks: what comes from there is `sparse`,
    which means that an exact zero stands for a lane that nothing reached.

    The derivative of a Float16 value is a Float32. But tensor cores need Float16, whose range is
    too small for it. So from one product to the next it is a Float16 vector times a `scale`.
    """

    value: Term
    lanes: Term | None = None
    elements: Term | None = None  # Of a vector.
    sparse: bool = False
    scale: Term | None = None  # A Float32 power of two in each lane, which is never differentiated.
    products: int = 0  # How many it has gone through since the scale was chosen.

    def where(self, mask: Term | None) -> Partial:
        if mask is None or (mask._node.op is LITERAL and mask._node.attr):
            return self
        (value, lanes, elements), rest = self[:3], self[3:]
        if mask._node.length:
            return Partial(value, lanes, mask if elements is None else elements & mask, *rest)
        return Partial(value, mask if lanes is None else lanes & mask, elements, *rest)

    def holding(self, value: Term) -> Partial:
        return Partial(value, *self[1:])

    def guarded(self) -> Partial:
        """With its zeros masked if it is `sparse`, so that it can be multiplied by infinity."""
        if not self.sparse:
            return self
        # A zero that is itself differentiated is no constant, and has to stay.
        mask = self.value != 0 if self.value._vertex is None else None
        return Partial(self.value, self.lanes, self.elements, False, *self[4:]).where(mask)

    def mask(self) -> Term:
        return everywhere(self.value._node) if self.lanes is None else self.lanes

    def selected(self) -> Term:
        """The value, with only `lanes` and `scale` left to apply."""
        return self.value if self.elements is None else select(self.elements, self.value, 0)

    def by_lane(self) -> Term:
        """The value, with only `lanes` left to apply."""
        return self.selected() if self.scale is None else self.unscaled().selected()

    def dense(self) -> Term:
        return self.by_lane() if self.lanes is None else select(self.lanes, self.by_lane(), 0)

    def unscaled(self) -> Partial:
        if self.scale is None:
            return self
        return Partial(self.value.cast(VarType.Float32) * self.scale, *self[1:4])

    def factor(self, dtype: VarType) -> Partial:
        """A vector's derivative as the operand of a product in that type."""
        if not dtype.narrow_range:
            return Partial(self.by_lane().cast(dtype), self.lanes)
        if self.scale is not None and self.products < _MAX_PRODUCTS:
            return Partial(self.selected(), self.lanes, None, False, *self[4:])
        value, scale = in_half(self.by_lane().cast(VarType.Float32))
        return Partial(value, self.lanes, scale=scale)

    def flattened(self) -> Partial:
        """The same with zeros in place of its masks, so that it can be moved across lanes."""
        return Partial(self.dense(), sparse=self.sparse or self.lanes is not None)

    def plus(self, other: Partial) -> Partial:
        if self.scale is None or other.scale is None:
            return self.unscaled()._plus(other.unscaled())
        scale = self.scale
        if scale._node is not other.scale._node:
            scale = _larger(select(self.mask(), scale, _LOWEST), other.scale)
            scale = select(other.mask(), scale, self.scale)
        both = self._in_units_of(scale)._plus(other._in_units_of(scale))
        return both._replace(scale=scale, products=max(self.products, other.products))

    def _in_units_of(self, scale: Term) -> Partial:
        assert self.scale is not None
        if scale._node is self.scale._node:
            return Partial(*self[:4])
        return Partial(self.value * (self.scale * _reciprocal(scale)).cast(HALF), *self[1:4])

    def _plus(self, other: Partial) -> Partial:
        sparse = self.sparse or other.sparse
        if _node(self.lanes) is not _node(other.lanes):
            if self.lanes is not None and _opposite(self.lanes, other.lanes):
                return Partial(select(self.lanes, self.by_lane(), other.by_lane()), sparse=sparse)
            lanes, value = _either(self.lanes, other.lanes), self.dense() + other.dense()
        elif _node(self.elements) is _node(other.elements):
            return Partial(self.value + other.value, self.lanes, self.elements, sparse)
        elif self.elements is not None and _opposite(self.elements, other.elements):
            return Partial(select(self.elements, self.value, other.value), self.lanes, None, sparse)
        else:
            lanes, value = self.lanes, self.by_lane() + other.by_lane()
        return Partial(value, lanes, _either(self.elements, other.elements), sparse)

    def element(self, position: int) -> Partial:
        value = self.selected().element(position)
        if self.scale is not None:
            value = value.cast(VarType.Float32) * self.scale
        return Partial(value, self.lanes, None, self.sparse or self.elements is not None)

    def fitted(self, like: Typed) -> Partial:
        """In the type and the shape of the gradient of `like`, but with all its own lanes."""
        node, dtype = self.value._node, like.dtype.wide
        if node.length and not like.length:
            parts = [self.element(i) for i in range(node.length)]
            values = [part.value.cast(dtype) for part in parts]
            return parts[0].holding(functools.reduce(operator.add, values))
        if self.scale is not None:
            if like.dtype is not HALF:
                return self.unscaled().fitted(like)
            dtype = HALF
        if node.dtype is dtype and node.length == like.length and like.width in (1, node.width):
            return self
        return self.holding(self.value.cast(dtype).spread(like.width, like.length))

    def summed(self) -> Partial:
        """The sum over the lanes."""
        flat = self.flattened()
        node = flat.value._node
        elements = [element.cast(node.dtype.wide).reduce() for element in flat.value.elements()]
        return flat.holding(join(elements, node))


def total(partials: Iterable[Partial]) -> Partial | None:
    parts = list(partials)
    return functools.reduce(Partial.plus, parts) if parts else None


def packed(parts: Mapping[int, Partial], like: Typed) -> Partial:
    """The derivative of a vector, from those of some of its elements."""
    masks = {_node(part.lanes): part.lanes for part in parts.values()}
    alike, nothing = len(masks) == 1, constant(like, like.dtype, 0)
    values = {i: part.value if alike else part.dense() for i, part in parts.items()}
    vector = join([values.get(i, nothing) for i in range(like.length)], like)
    sparse = not alike or len(parts) < like.length or any(p.sparse for p in parts.values())
    return Partial(vector, functools.reduce(_either, masks.values()), None, sparse)


class Addend(NamedTuple):
    """A scatter-add of `a` at `b`, or if `how` is an offset and a Matrix, an outer product."""

    how: Any
    a: Term
    b: Term
    mask: Term
    scale: Term | None = None  # Of the first factor of an outer product.


def add_all(target: Term, addends: list[Addend]) -> None:
    """Write in as few calls as possible, with those of one width together to share a kernel."""
    calls: dict[tuple[int, object], list[Addend]] = defaultdict(list)
    for position, addend in enumerate(addends):
        call = (addend.how, addend.mask._node) if isinstance(addend.how, Access) else position
        calls[addend.a._node.width, call].append(addend)
    # The narrow ones may wait for sums that the widest kernel computes.
    for key in sorted(calls, key=lambda key: -key[0]):
        how, a, b, mask, scale = calls[key][0]
        if isinstance(how, Access):
            primitives.scatter(target, [(each.a, each.b) for each in calls[key]], mask, how)
        elif isinstance(how, memory.Writes):
            memory.add_writes(target, how)
            target._vertex = target._vertex if target._node.scope else None
        else:
            offset, matrix = how
            primitives.add_outer_product(target, offset, matrix, a, b, mask, scale)


class Sum:
    """The cotangents that have reached one vertex.

    One of width 1 gets a part for each width at which it was used. The parts travel on separately
    and are summed over their lanes only at the end, which keeps that sum out of the kernel's way.
    """

    __slots__ = ("addends", "parts", "slots")

    def __init__(self) -> None:
        self.parts: dict[int, Partial] = {}
        self.addends: list[Addend] = []
        self.slots: dict[int, Sum] = {}  # For the elements of a vector, or the results of a region.

    def add(self, part: Partial) -> None:
        width = part.value._node.width
        known = self.parts.get(width)
        self.parts[width] = part if known is None else known.plus(part)

    def slot(self, key: int) -> Sum:
        return self.slots.setdefault(key, Sum())

    def collect(self, like: Typed) -> list[Partial]:
        """The parts, once nothing more is to come."""
        if self.addends:
            target, known = buffer(like), self.parts.get(like.width)
            count = sum(addend.a._node.width for addend in self.addends)
            is_written = known and known.value._node.op in (Op.COMMIT, Op.LOAD, Op.INPUT)
            if is_written and not like.length and memory.is_small_part(count, like.width):
                target = Term._like(self.parts.pop(like.width).dense())
            add_all(target, self.addends)
            self.add(Partial(target, sparse=True))
        if like.length and self.slots:
            for width in {width for slot in self.slots.values() for width in slot.parts}:
                parts = {i: s.parts[width] for i, s in self.slots.items() if width in s.parts}
                self.add(packed(parts, like))
            self.slots = {}
        self.addends = []
        return list(self.parts.values())

    def settle(self, like: Typed) -> Partial | None:
        """The whole cotangent. In a region each lane keeps its own."""
        return total(narrowed(part, like) for part in self.collect(like))


def narrowed(part: Partial, like: Typed) -> Partial:
    node = part.value._node
    return part if node.width == like.width or node.scope is not None else part.summed()
