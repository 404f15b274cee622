"""The derivatives of a call: sweeps over the function's own tape, each of which is traced once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from jitcore.autodiff import tape
from jitcore.autodiff.calls import Call, Function, Group, isolated, stand_in
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Handle, Vertex
from jitcore.autodiff.terms import Addend, Partial, Sum, Term, add_all
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions, templates
from jitcore.tracing.flags import flags
from jitcore.tracing.node import Node
from jitcore.tracing.pending import pending

Record = TypeVar("Record", bound=Partial | Addend)
_MAX_APART = 16  # Among how many earlier calls `_joints` looks for an overlap.


class _Slot(NamedTuple):
    """Takes the place of a term in a Partial or an Addend."""

    position: int
    dtype: VarType
    length: int
    is_tracked: bool


class Terms:
    """Lists the arrays of Partials and Addends. What is left of those is part of a cache key."""

    def __init__(self) -> None:
        self.terms: list[Variable] = []
        self.widths: list[int] = []
        self._slots: dict[tuple[object, ...], _Slot] = {}

    def _slot(self, term: Variable, width: int | None) -> _Slot:
        node, vertex = term._node, tape.tracked(term)
        width = node.width if width is None else width
        slot = self._slots.get(key := (node, vertex, width))
        if slot is None:
            slot = self._slots[key] = _Slot(len(self.terms), node.dtype, node.length, bool(vertex))
            self.terms.append(Variable._of(node, vertex and term._vertex))
            self.widths.append(width)
        return slot

    def emptied(self, record: Record, width: int | None = None) -> Record:
        """The record without its terms, whose placeholders will have this width or their own."""
        fields: list[Any] = [self._slot(x, width) if isinstance(x, Variable) else x for x in record]
        return type(record)(*fields)


def _filled(record: Record, terms: Sequence[Variable]) -> Record:
    fields: list[Any] = [Term._like(terms[x.position]) if type(x) is _Slot else x for x in record]
    return type(record)(*fields)


class _Derivative(NamedTuple):
    function: Function
    outputs: list[tuple[int, Any]]  # Emptied records, each with its input or its result.
    tables: list[int]  # The input that each of the template's writes adds to.
    reached: Sequence[int]  # The vertices of the group that got a cotangent.


class _Traced(NamedTuple):
    """What a sweep over a group has produced."""

    outputs: list[tuple[int, Any]]
    chains: Sequence[tuple[int, tuple[Node, Node]]] = ()
    reached: Sequence[int] = ()


_Method = Callable[[Sweep, Group, dict[int, Partial], Term], _Traced]


def _chains(table: Vertex, addends: Iterable[Addend], active: Term) -> list[tuple[Node, Node]]:
    """The last token and the OPEN of each kernel's share of some writes."""
    target = Term._of(base := templates.placeholder(table.device, table.dtype.wide, 0, table.width))
    add_all(target, [addend._replace(mask=addend.mask & active) for addend in addends])
    node, chains = target._node, []
    while node is not base:
        token, origin = node.args
        chains.append((token, origin))
        (node,) = origin.args
    return chains[::-1]


def _joined(first: Vertex, second: Vertex) -> Vertex | None:
    """One call for two whose tapes overlap, as those of a function and of its derivative do.

    The cotangents of both then meet in the part that they share, and pass through it once.
    """
    (one, lanes), (other, other_lanes) = first.attr, second.attr
    if one is other or lanes != other_lanes:
        return None
    inputs, saved = dict(zip(one.inputs, first.inputs)), dict(zip(one.saved, first.saved))
    inner = {*one.vertices, *other.vertices}
    if not (
        all(inputs.setdefault(end, x) is x for end, x in zip(other.inputs, second.inputs))
        and all(saved.setdefault(node, x) is x for node, x in zip(other.saved, second.saved))
        and all(source.order < first.order for source in second.sources())
        and len(inner) < len(one.vertices) + len(other.vertices)
        and inner.isdisjoint(inputs)
    ):
        return None
    if one not in other.derivatives:
        results, vertices = one.results + other.results, sorted(inner, key=lambda v: v.order)
        other.derivatives[one] = Group(results, [*inputs], vertices, [*saved])
    call = Call(other.derivatives[one], lanes)
    joint = Vertex(Op.CALL, first, first.scope, [*inputs.values()], [*saved.values()], call)
    joint.order = first.order
    return joint


def _joints(
    vertices: list[Vertex],
) -> tuple[dict[Vertex, Vertex], dict[Vertex, tuple[Vertex, int]]]:
    """Join the calls that overlap. Returns the joint call for each first one, and for each later
    one its first one and the position of its results in their joint call."""
    joints: dict[Vertex, Vertex] = {}
    places = {}
    for call in (vertex for vertex in vertices if vertex.op is Op.CALL):
        for earlier in itertools.islice(reversed(joints), _MAX_APART):
            if (joint := _joined(joints[earlier], call)) is not None:
                places[call] = earlier, len(joints[earlier].attr.group.results)
                joints[earlier] = joint
                break
        else:
            joints[call] = call
    return joints, places


def _transpose(sweep: Sweep, group: Group, given: dict[int, Partial], active: Term) -> _Traced:
    sweep.wanted = tape.dependents(sweep.wanted, group.vertices)
    for slot, part in given.items():
        sweep.give(group.results[slot], part)
    reached, positions = [], dict(zip(group.vertices, itertools.count()))
    joints, places = _joints(group.vertices)
    for vertex, arrived in sweep.arrivals(group.vertices):
        reached.append(positions[vertex])
        if vertex in places:
            earlier, start = places[vertex]
            sweep.sum_at(earlier).slots |= {start + i: each for i, each in arrived.slots.items()}
        else:
            sweep.pull(joints.get(vertex, vertex), arrived)
    outputs: list[tuple[int, object]] = []
    chains: list[tuple[int, tuple[Node, Node]]] = []
    for position, end in enumerate(group.inputs):
        arrived = sweep.sums.pop(end, Sum())
        addends, arrived.addends = arrived.addends, []
        if sweep.create_graph:  # Each write needs a vertex of its own.
            outputs += [(position, addend) for addend in addends]
        elif addends:
            chains += [(position, chain) for chain in _chains(end, addends, active)]
        outputs += [(position, part) for part in arrived.collect(end)]
    return _Traced(outputs, chains, reached)


def _linearize(sweep: Sweep, group: Group, given: dict[int, Partial], _: Term) -> _Traced:
    sweep.tangents |= {group.inputs[position]: part for position, part in given.items()}
    sweep.forward(group.vertices)
    tangents = enumerate(sweep.tangents_of(group.results))
    return _Traced([(slot, part) for slot, part in tangents if part is not None])


def _trace(
    method: _Method, sweep: Sweep, group: Group, given: dict[int, Partial], terms: Terms
) -> _Derivative:
    params = [
        stand_in(term._node, width, term._vertex is not None)
        for term, width in zip(terms.terms, terms.widths)
    ]
    device = group.results[0].device
    active = Term._of(templates.placeholder(device, VarType.Bool, 0, 1))
    inputs = [*group.saved, active._node, *(param._node for param in params)]
    ends = [*group.inputs, *map(tape.vertex_of, params)]
    with isolated(tape.EVERYTHING if sweep.create_graph else tape.NOTHING):
        parts = {key: _filled(part, params) for key, part in given.items()}
        traced, results = method(sweep, group, parts, active), Terms()
        outputs = [(key, results.emptied(record)) for key, record in traced.outputs]
        chains = [chain for _, chain in traced.chains]
        function = Function(inputs, ends, results.terms, chains, pending.take())
    tables = [position for position, _ in traced.chains]
    return _Derivative(function, outputs, tables, traced.reached)


def _width(end: Vertex) -> int | None:
    """The width at which to trace a derivative, where that is not the width that it has now."""
    return end.width if end.width == templates.ANY_WIDTH or regions.is_symbolic() else None


def _derive(
    method: _Method, sweep: Sweep, call: Vertex, parts: dict[int, Partial], ends: list[Vertex]
) -> tuple[_Derivative, list[Variable], list[Node]]:
    """Call the derivative that takes these parts, each of which belongs to one of `ends`."""
    (group, lanes), inputs, terms = call.attr, call.inputs, Terms()
    given = {key: terms.emptied(parts[key], _width(ends[key])) for key in sorted(parts)}
    wanted = (*map(sweep.wanted.__contains__, inputs),) if method is _transpose else ()
    settings = flags.traced, sweep.create_graph, sweep.rules[Op.DIV]
    key = (method, *settings, wanted, *given.items(), *terms.widths)
    derivative: _Derivative | None = group.derivatives.get(key)
    if derivative is None:
        starts = {*itertools.compress(group.inputs, wanted)}
        inner = Sweep(sweep.rules, sweep.create_graph, starts, may_split=group.is_outlined)
        derivative = group.derivatives[key] = _trace(method, inner, group, given, terms)
    everywhere = regions.current_scope(call.device)
    nodes: list[Any] = [*call.saved, everywhere, *[x._node for x in terms.terms]]
    sources: list[Vertex | None] = []
    if sweep.create_graph:
        sources = [*map(tape.visible, map(Handle, inputs)), *map(tape.tracked, terms.terms)]
    return derivative, *derivative.function(nodes, sources, lanes, itertools.repeat(Term))


def pull(sweep: Sweep, call: Vertex, cotangents: dict[int, Partial]) -> Sequence[int]:
    """Give the inputs their cotangents. Returns which of the group's vertices these have passed."""
    inputs, results = call.inputs, call.attr.group.results
    derivative, terms, nodes = _derive(_transpose, sweep, call, cotangents, results)
    for position, record in derivative.outputs:
        if isinstance(record, Partial):
            sweep.give(inputs[position], _filled(record, terms))
        else:
            sweep.write(inputs[position], _filled(record, terms))
    for position, step in zip(derivative.tables, derivative.function.template.writes):
        writes = templates.writes(step, nodes, call.attr.lanes)
        every_lane = Term._of(writes.lanes)
        sweep.write(inputs[position], Addend(writes, every_lane, every_lane, every_lane))
    return derivative.reached


def _push(sweep: Sweep, call: Vertex, tangents: list[Partial | None]) -> dict[int, Partial]:
    given = {position: part for position, part in enumerate(tangents) if part is not None}
    derivative, terms, _ = _derive(_linearize, sweep, call, given, call.attr.group.inputs)
    return {slot: _filled(part, terms) for slot, part in derivative.outputs}


RULE = Rule(pull, _push, lanewise=False)
