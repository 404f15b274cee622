"""Matrix products of flat arrays that stand for tensors, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcore.array import promotion
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.linear.contraction import Contraction, Factor, contraction
from jitcore.array.parallel import algorithms
from jitcore.autodiff import bodies, tape
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.terms import Partial, Term, total
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.runtime import tiles
from jitcore.tracing import regions
from jitcore.tracing.node import LOAD, Node, cast, common_device

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

_LANES = 1 << 22  # Enough to occupy any device.
_BIAS = 2  # Its position among the operands.
_HALF = VarType.Float16


def unified(operands: Sequence[Any]) -> tuple[Sequence[FlatArray], list[Node]]:
    """Flat arrays and numbers in the product's type, and their nodes outside all regions."""
    kind = type(operands[0])
    if len(set(map(type, operands))) > 1 or kind._dtype.bits == 8:
        like = next(x for x in operands if isinstance(x, Variable))
        dtype = promotion.common_dtype(operands)
        if dtype is _HALF:
            dtypes = {x._node.dtype for x in operands if isinstance(x, Variable)}
            dtype = promotion.holding_dtype("matmul", dtypes)
        elif dtype.is_integer:
            dtype = promotion.sum_dtype(dtype)
        kind = like._as(dtype)  # type: ignore[attr-defined]
        operands = [kind._like(promotion.convert(x, dtype, like)) for x in operands]
    nodes = [x._node for x in operands]
    for position, node in enumerate(nodes):
        if node.scope is not None:
            nodes[position] = regions.outer_value(node, "take a matrix product of")
    common_device(tuple(nodes))
    return operands, nodes


def _factor(node: Node, shape: Shape, transposed: bool) -> tuple[Node, Factor]:
    """An operand that is a transposition yet to be computed is read from its source."""
    if node.op is not LOAD and (mirror := layout.mirrors.get(node)) and mirror[1] == shape[-2:]:
        source = mirror[0]()
        if source is not None and source.scope is None:
            return source, Factor(shape, transposed, True)
    return node, Factor(shape, transposed)


def multiply(
    operands: Sequence[tuple[Any, Shape]], At: bool = False, Bt: bool = False, Ct: bool = False
) -> tuple[FlatArray, Shape]:
    """`A B`, plus the third operand if there is one: flat arrays or numbers, with their shapes."""
    arrays, shapes = zip(*operands)
    arrays, nodes = unified(arrays)
    kind, dtype = type(arrays[0]), nodes[0].dtype
    (a, left), (b, right) = _factor(nodes[0], shapes[0], At), _factor(nodes[1], shapes[1], Bt)
    # Partial sums in float16 would round more than once.
    plan = contraction(left, right, shapes[2] if shapes[2:] else None, Ct, dtype is not _HALF)
    if Ct:
        a, b = b, a
    if plan.tiled and dtype.is_float and plan.parts == 1:
        (result,) = tiles.multiply(plan, (a, b, nodes[-1] if shapes[2:] else a))
    else:
        result = _summed(plan, kind, a, b, nodes[2:])
    return attached(kind, result, arrays, nodes, plan), plan.shape


def attached(
    kind: type[FlatArray],
    result: Node,
    arrays: Sequence[FlatArray],
    nodes: Sequence[Node],
    plan: Contraction,
) -> FlatArray:
    """The result of a product, on the tape if its operands are."""
    for array in arrays:
        if array._vertex is not None:
            break
    else:
        return kind._of(result)
    order = [1, 0, 2] if plan.swapped else [0, 1, 2]
    inputs = [bodies.outer_vertex(arrays[i]) for i in order[: len(arrays)]]
    saved = [nodes[order[i]] if inputs[1 - i] else None for i in (0, 1)]
    rule = _Derivative(plan, kind._as(result.dtype.wide))
    return kind._like(tape.record(Op.MATMUL, result, inputs, saved, rule))


def _summed(plan: Contraction, kind: type[FlatArray], a: Node, b: Node, bias: list[Node]) -> Node:
    """A product whose depth may be cut into parts, which an ordinary reduction then adds."""
    dtype, wide = kind._dtype, kind._as(kind._dtype.wide)
    shape: Shape
    with layout.own_lanes(kind._of(a), "multiply"):
        if plan.tiled and dtype.is_float:
            sums, shape = kind._of(tiles.multiply(plan, (a, b, a))[0]), (1, plan.parts, plan.size)
        else:
            sums, shape = _by_lanes(plan, wide, kind._of(a), kind._of(b))
        result = algorithms.reduce(ReduceOp.Add, sums, shape, wide._dtype)
        for node in bias:
            result += layout.stretched(wide._of(cast(node, wide._dtype)), plan.bias, plan.c)
    return cast(result._node, dtype)


def _by_lanes(
    plan: Contraction, wide: type[FlatArray], a: FlatArray, b: FlatArray
) -> tuple[FlatArray, Shape]:
    """Partial sums, one in each lane, and their shape (rows, parts, columns).

    Part `p` takes every `parts`-th term from `p` on, so that adjacent lanes read adjacently.
    """
    depth, (*rows, cols) = plan.depth, plan.c
    parts = max(min(-(-depth // algorithms.RUN), _LANES // max(plan.size, 1)), 1)
    shape, count = (*rows, parts, cols), -(-depth // parts)
    left, (*batch, down, across) = plan.a.strides(), plan.b.strides()
    first_a = layout.positions(a, shape, (*left, 0))
    first_b = layout.positions(a, shape, (*batch, 0, down, across))
    part = layout.coordinate(a, shape, len(rows))

    def step(partial: FlatArray, i: Any) -> FlatArray:
        inside = part + i * parts < depth if depth % parts else True
        x = wide(layout.take(a, first_a + i * (parts * left[-1]), inside))
        return partial + x * wide(layout.take(b, first_b + i * (parts * down), inside))

    sums = layout.widened(wide(0), math.prod(shape))
    if count > algorithms.UNROLLED and plan.size:
        sums = algorithms.repeat_loop(count, sums, step)
    elif plan.size:
        for i in range(count):
            sums = step(sums, i)
    return sums, (math.prod(rows), parts, cols)


def _unbroadcast(array: FlatArray, shape: Shape, target: Shape) -> FlatArray:
    """The sum over the axes along which `target` broadcasts to `shape`."""
    for axis, size in enumerate(target):
        if size != shape[axis]:
            array = algorithms.reduce(ReduceOp.Add, array, layout.around(shape, axis), array._dtype)
            shape = layout.resized(shape, axis, 1)
    return array


class _Derivative(NamedTuple):
    """The attribute of a MATMUL vertex. Like all gradients, those of Float16 are `wide`."""

    plan: Contraction
    wide: type[FlatArray]

    def _array(self, term: Term) -> FlatArray:
        return self.wide._like(term.cast(self.wide._dtype))

    @property
    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        """Those of A, B and the bias."""
        return self.plan.a.shape, self.plan.b.shape, self.plan.bias

    def _saved(self, sweep: Sweep, vertex: tape.Vertex, position: int) -> tuple[FlatArray, Shape]:
        return self._array(sweep.saved(vertex, position)), self._shapes[position]

    def pull(self, sweep: Sweep, vertex: tape.Vertex, g: Partial) -> None:
        """dA = G B^T, dB = A^T G and dbias = G, each summed over its broadcast axes."""
        plan, g = self.plan, g.flattened()
        At, Bt, seed = plan.a.transposed, plan.b.transposed, (self._array(g.value), plan.c)
        rules: tuple[Callable[[], tuple[FlatArray, Shape]], ...] = (
            lambda: multiply((seed, self._saved(sweep, vertex, 1)), Bt=not Bt, Ct=At),
            lambda: multiply((self._saved(sweep, vertex, 0), seed), At=not At, Ct=Bt),
            lambda: seed,
        )
        for source, rule, shape in zip(vertex.inputs, rules, self._shapes):
            if sweep.wants(source):
                sweep.give(source, g.holding(Term._like(_unbroadcast(*rule(), shape))))

    def push(self, sweep: Sweep, vertex: tape.Vertex, tangents: list[Partial | None]) -> Any:
        """dC = dA B + A dB + dbias."""
        plan, terms = self.plan, []
        for position, (tangent, shape) in enumerate(zip(tangents, self._shapes)):
            if tangent is None:
                continue
            tangent = tangent.flattened()
            moved = self._array(tangent.value), shape
            if position == _BIAS:
                term = layout.stretched(*moved, plan.c)
            else:
                other = self._saved(sweep, vertex, 1 - position)
                pair = (other, moved) if position else (moved, other)
                term = multiply(pair, plan.a.transposed, plan.b.transposed)[0]
            terms.append(tangent.holding(Term._like(term)))
        return total(terms)
