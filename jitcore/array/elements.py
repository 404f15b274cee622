"""`x[i]` of a tracked array: a Python float that remembers where it came from.

Most such numbers are printed, compared or kept in a list, and must cost no more than a float. So
arithmetic on them only notes what was done, and reaches the tape when the result meets an array.
Only the graphs of the last few arrays that were read are kept alive for that.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, SupportsFloat, TypeGuard
from weakref import ref

import numpy as np

from jitcore.array.protocols import NumPyOverrides
from jitcore.autodiff import primitives, tape
from jitcore.autodiff.tape import Handle, Mark, Vertex
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.tracing.node import literal_bits, lock

Function = Callable[..., Any]

_KEPT = 8
_FORGOTTEN = (
    f"this derivative runs through a number x[i] that was read more than {_KEPT} arrays ago, and "
    "whose graph is gone. Take x[i : i + 1] to keep the derivative, or float(x[i]) to drop it"
)
_RECOMPUTED = "this number was computed outside jitcore from x[i], which has lost the derivative"


def varying(variable: Variable) -> Vertex | None:
    """The vertex of an array, unless it is suspended or a traversal has cleared its graph."""
    vertex = tape.tracked(variable)
    return None if vertex is None or tape.is_spent(vertex) else vertex


class _Source:
    """An array of the type `kind` that was read, less its values."""

    __slots__ = ("__weakref__", "held", "kind", "refusal", "vertex")
    latest_kind: ClassVar[type[Variable]]

    def __init__(
        self, kind: type[Variable], vertex: Vertex | None, refusal: str | None = None
    ) -> None:
        self.kind: Any = kind
        _Source.latest_kind = kind
        self.refusal = refusal  # Why there is no derivative once the vertex is dead.
        self.vertex: Callable[[], Vertex | None] = ref(vertex) if vertex else lambda: None
        # Nobody can ask a leaf for its gradient once its arrays are gone.
        self.held = vertex if vertex and vertex.op is not Mark.LEAF else None

    def release(self) -> None:
        if self.held is not None and not tape.is_spent(self.held):
            self.refusal = _FORGOTTEN
        self.held = None

    def is_lost(self) -> bool:
        return self.refusal is not None and self.vertex() is None

    def table(self) -> Any:
        """Zeros with the array's derivative, if it still has one."""
        if (vertex := self.vertex()) is None or tape.is_spent(vertex):
            return None
        zeros = self.kind._of(literal_bits(vertex.device, vertex.dtype, 0, vertex.width))
        zeros._vertex = Handle(vertex)
        return zeros if tape.tracked(zeros) else None


sources: dict[int, ref[_Source]] = {}
"""By the order of their vertices. While there are none, no Element exists."""
_recent: collections.deque[ref[_Source]] = collections.deque()


def _listed(key: int, source: _Source) -> ref[_Source]:
    weak = sources[key] = ref(source, lambda _: sources.pop(key, None))
    return weak


def _method(name: str, reflected: bool = False) -> Function:
    exact = getattr(float, f"__{'r' * reflected}{name}__")
    function = getattr(operator, name)

    def method(self: Element, *other: object) -> object:
        operands = (*other, self) if reflected else (self, *other)
        return derived(exact(self, *other), function, operands)

    return method


class Element(float, NumPyOverrides):
    """A float that has a derivative until a traversal clears it. `float(...)` drops that."""

    __slots__ = ("_function", "_operands", "_sources")
    __module__ = "jitcore"  # It is no inner class of ours, whose attributes say all about it.

    _function: Function | None  # None if it was read, at the position `_operands[0]`.
    _operands: tuple[Any, ...]
    _sources: Sequence[_Source]

    def __new__(cls, value: float) -> Element:
        """For code such as `statistics.mean`, which gives a result the type of its operands."""
        return refusing(value, _Source.latest_kind, _RECOMPUTED)

    @classmethod
    def _make(
        cls,
        value: SupportsFloat,
        function: Function | None,
        operands: tuple[object, ...],
        origins: Sequence[_Source],
    ) -> Self:
        element = float.__new__(cls, value)
        element._function, element._operands, element._sources = function, operands, origins
        return element

    def __reduce__(self) -> tuple[object, ...]:
        return float, (float(self),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __divmod__(self, other: float) -> tuple[float, float]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[float, float]:
        return other // self, other % self

    def conjugate(self) -> Self:
        return self

    real = property(conjugate)
    __neg__, __pos__, __abs__ = map(_method, ("neg", "pos", "abs"))
    __add__, __sub__, __mul__ = map(_method, ("add", "sub", "mul"))
    __truediv__, __mod__, __pow__ = map(_method, ("truediv", "mod", "pow"))
    __radd__, __rsub__, __rmul__ = (_method(name, True) for name in ("add", "sub", "mul"))
    __rtruediv__, __rmod__, __rpow__ = (_method(name, True) for name in ("truediv", "mod", "pow"))


def reader(array: Variable) -> Callable[[float, int], Element] | None:
    """What makes a number of a tracked array from its value and its position."""
    if (vertex := varying(array)) is None:
        return None
    with lock:
        if (source := weak() if (weak := sources.get(vertex.order)) else None) is None:
            _recent.append(_listed(vertex.order, source := _Source(type(array), vertex)))
            if len(_recent) > _KEPT and (oldest := _recent.popleft()()) is not None:
                oldest.release()
    origins = (source,)
    return lambda value, position: Element._make(value, None, (position,), origins)


def refusing(value: float, kind: type[Variable], reason: str) -> Element:
    """A number that can be looked at, but through which no derivative passes."""
    _listed(tape.now(), source := _Source(kind, None, reason))
    return Element._make(value, None, (), (source,))


def _open_sources(operands: Sequence[object]) -> list[_Source]:
    found = {source for x in operands if type(x) is Element for source in x._sources}
    return [source for source in found if source.is_lost() or source.table() is not None]


def is_varying(value: object) -> TypeGuard[Element]:
    return type(value) is Element and tape.is_recording() and bool(_open_sources((value,)))


def derived(value: object, function: Function, operands: Sequence[object]) -> object:
    """`value`, with the derivative that `function` gives on arrays in place of the Elements."""
    if not isinstance(value, float | np.floating) or not tape.is_recording():
        return value
    origins = _open_sources(operands)
    if lost := [source for source in origins if source.is_lost()]:
        return Element._make(value, None, (), lost[:1])
    if not origins:
        return value
    kept = tuple(float(x) if type(x) is Element and not is_varying(x) else x for x in operands)
    return Element._make(value, function, kept, origins)


def _terms(element: Element) -> Sequence[object]:
    """The operands, or all terms of a sum that was taken from left to right."""
    if element._function is not operator.add:
        return element._operands
    terms, rest = [], element
    while type(rest) is Element and rest._function is operator.add:
        rest, term = rest._operands
        terms.append(term)
    return [rest, *terms]


def _read(source: _Source, positions: list[int]) -> Any:
    """An array with the derivatives of some elements, or None."""
    if source.is_lost():
        # It may have come from any of them.
        zero, leaves = source.kind(0), list(tape.leaves) if tape.is_recording() else []
        return zero._like(tape.record(Mark.REFUSED, zero._node, leaves, attr=source.refusal))
    if (table := source.table()) is None:
        return None
    index = table._as(VarType.UInt32)(positions)
    always = primitives.literal(table._node.device, VarType.Bool, True)
    values = primitives.cast(primitives.gather(table, index, always, False), table._dtype.wide)
    return table._as(table._dtype.wide)._like(values)


def _sum(terms: Sequence[object], done: dict[int, Variable]) -> Variable | None:
    """One gather serves all the terms that were read from one array."""
    positions: dict[_Source, list[int]] = collections.defaultdict(list)
    parts = []
    for term in terms:
        if type(term) is Element and term._function is None:
            positions[term._sources[0]] += term._operands
        elif type(term) is Element:
            parts.append(done[id(term)])
    for source, own in positions.items():
        if (part := _read(source, own)) is not None:
            parts.append(part._like(primitives.reduce(ReduceOp.Add, part)))
    return functools.reduce(operator.add, parts) if parts else None


def _attached(element: Element, derivative: Variable | None, dtype: VarType | None = None) -> Any:
    kind = element._sources[0].kind
    value = kind._as(dtype or kind._dtype.wide)(float(element))
    source = None if derivative is None else tape.tracked(derivative)
    return value._like(tape.record(Op.CAST, value._node, [source]))


def as_array(element: Element, dtype: VarType | None = None) -> Any:
    """A flat array of width 1 with the value and the derivative."""
    done: dict[int, Variable] = {}

    def operand(x: object) -> object:
        if type(x) is not Element:
            return x
        return done[id(x)] if x._function else _attached(x, _sum([x], done))

    todo = [element] if element._function else []
    while todo:  # Not by recursion, since a loop can make a long chain.
        terms = _terms(last := todo[-1])
        computed = [x for x in terms if type(x) is Element and x._function]
        if missing := [x for x in computed if id(x) not in done]:
            todo += missing
        elif id(todo.pop()) not in done:
            assert last._function is not None
            is_sum = last._function is operator.add
            result = _sum(terms, done) if is_sum else last._function(*map(operand, terms))
            done[id(last)] = _attached(last, result)
    return _attached(element, _sum([element], done), dtype)


def joined(array: Any, values: Sequence[Any]) -> Variable:
    """An array of these numbers, with the derivatives of the Elements among them."""
    result, slots = array._like(array), collections.defaultdict(list)
    for slot, value in enumerate(values):
        if type(value) is Element and value._function is None:
            slots[value._sources[0]].append(slot)
        elif is_varying(value):
            result[slot] = value
    for source, own in slots.items():
        if (part := _read(source, [i for slot in own for i in values[slot]._operands])) is not None:
            result[own] = part
    return tape.record(Op.CAST, array._node, [tape.tracked(result)])


def beside(value: object, dtype: VarType) -> Any:
    """An operand next to an array of that type. Like any number, an Element takes its precision."""
    if not is_varying(value):
        return value
    return as_array(value, dtype if dtype.is_float else VarType.Float32)


def holds_any(values: object) -> bool:
    """Whether nested lists have an Element with a derivative."""
    if not sources or not isinstance(values, list | tuple):
        return is_varying(values)
    return not set(map(type, values)) <= {float, int} and any(map(holds_any, values))
