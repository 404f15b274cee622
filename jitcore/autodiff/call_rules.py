"""The derivatives of a call: sweeps over the function's own tape, each of which is traced once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from jitcore.autodiff import tape
from jitcore.autodiff.calls import Function, Group, isolated, stand_in
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Handle, Vertex
from jitcore.autodiff.terms import Addend, Partial, Term, add_all
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.tracing import regions, templates
from jitcore.tracing.flags import flags
from jitcore.tracing.node import Node
from jitcore.tracing.pending import pending

Record = TypeVar("Record", bound=Partial | Addend)


class _Slot(NamedTuple):
    """Takes the place of a term in a Partial or an Addend."""

    position: int
    dtype: VarType
    length: int
    is_tracked: bool


class _Terms:
    """Takes the terms out of records, and lists each once."""

    def __init__(self) -> None:
        self.terms: list[Variable] = []
        self.widths: list[int] = []
        self._slots: dict[tuple[Any, ...], _Slot] = {}

    def _slot(self, term: Variable, width: int) -> _Slot:
        node, vertex = term._node, tape.tracked(term)
        slot = self._slots.get(key := (node, vertex, width))
        if slot is None:
            slot = self._slots[key] = _Slot(len(self.terms), node.dtype, node.length, bool(vertex))
            self.terms.append(Variable._of(node, vertex and term._vertex))
            self.widths.append(width)
        return slot

    def emptied(self, record: Record, width: int = 0) -> Record:
        fields: list[Any] = [self._slot(x, width) if isinstance(x, Variable) else x for x in record]
        return type(record)(*fields)


def _filled(record: Record, terms: Sequence[Variable]) -> Record:
    fields: list[Any] = [Term._like(terms[x.position]) if type(x) is _Slot else x for x in record]
    return type(record)(*fields)


class _Derivative(NamedTuple):
    function: Function
    outputs: list[tuple[int, Any]]  # Emptied records, each with its input or its result.
    tables: list[int]  # The input that each of the template's writes adds to.


class _Traced(NamedTuple):
    """What a sweep over a group has produced."""

    outputs: list[tuple[int, Any]]
    chains: Sequence[tuple[int, tuple[Node, Node]]] = ()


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


def _transpose(sweep: Sweep, group: Group, given: dict[int, Partial], active: Term) -> _Traced:
    for vertex in group.vertices:
        if not sweep.wanted.isdisjoint(vertex.inputs):
            sweep.wanted.add(vertex)
    for slot, part in given.items():
        sweep.give(group.results[slot], part)
    for vertex in reversed(group.vertices):
        if (arrived := sweep.sums.pop(vertex, None)) is not None:
            sweep.pull(vertex, arrived)
    outputs: list[tuple[int, Any]] = []
    chains: list[tuple[int, tuple[Node, Node]]] = []
    for position, end in enumerate(group.inputs):
        if (arrived := sweep.sums.pop(end, None)) is None:
            continue
        addends, arrived.addends = arrived.addends, []
        if sweep.create_graph:  # Each write needs a vertex of its own.
            outputs += [(position, addend) for addend in addends]
        elif addends:
            chains += [(position, chain) for chain in _chains(end, addends, active)]
        outputs += [(position, part) for part in arrived.collect(end)]
    return _Traced(outputs, chains)


def _linearize(sweep: Sweep, group: Group, given: dict[int, Partial], _: Term) -> _Traced:
    sweep.tangents |= {group.inputs[position]: part for position, part in given.items()}
    for vertex in group.vertices:
        sweep.tangents[vertex] = sweep.push(vertex)
    tangents = enumerate(sweep.tangents_of(group.results))
    return _Traced([(slot, part) for slot, part in tangents if part is not None])


def _trace(
    method: _Method, sweep: Sweep, group: Group, given: dict[int, Partial], terms: _Terms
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
        traced, results = method(sweep, group, parts, active), _Terms()
        outputs = [(key, results.emptied(record)) for key, record in traced.outputs]
        chains = [chain for _, chain in traced.chains]
        function = Function(inputs, ends, results.terms, chains, pending.take())
    return _Derivative(function, outputs, [position for position, _ in traced.chains])


def _derive(
    method: _Method, sweep: Sweep, vertex: Vertex, parts: dict[int, Partial], likes: list[Vertex]
) -> tuple[_Derivative, list[Variable], list[Node]]:
    """Call the derivative that takes these parts, each of which belongs to one of `likes`."""
    (group, lanes), terms = vertex.attr, _Terms()
    given = {key: terms.emptied(parts[key], likes[key].width) for key in sorted(parts)}
    wanted = tuple([method is _transpose and source in sweep.wanted for source in vertex.inputs])
    key = (method, flags.traced, sweep.create_graph, wanted, *given.items())
    derivative: _Derivative | None = group.derivatives.get(key)
    if derivative is None:
        ends = {end for end, is_wanted in zip(group.inputs, wanted) if is_wanted}
        inner = Sweep(sweep.rules, sweep.create_graph, ends)
        derivative = group.derivatives[key] = _trace(method, inner, group, given, terms)
    nodes = [*vertex.saved, regions.current_scope(vertex.device), *(x._node for x in terms.terms)]
    sources: list[Vertex | None] = []
    if sweep.create_graph:
        linked = [Variable._of(nodes[-1], Handle(source)) for source in vertex.inputs]  # type: ignore[arg-type]
        sources = list(map(tape.tracked, (*linked, *terms.terms)))
    return derivative, *derivative.function(nodes, sources, lanes)  # type: ignore[arg-type]


def _pull(sweep: Sweep, vertex: Vertex, cotangents: dict[int, Partial]) -> None:
    group, lanes = vertex.attr
    derivative, terms, nodes = _derive(_transpose, sweep, vertex, cotangents, group.results)
    for position, record in derivative.outputs:
        if isinstance(record, Partial):
            sweep.give(vertex.inputs[position], _filled(record, terms))
        else:
            sweep.write(vertex.inputs[position], _filled(record, terms))
    for position, step in zip(derivative.tables, derivative.function.template.writes):
        writes = templates.writes(step, nodes, lanes)
        every_lane = Term._of(writes.lanes)
        sweep.write(vertex.inputs[position], Addend(writes, every_lane, every_lane, every_lane))


def _push(sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> dict[int, Partial]:
    given = {position: part for position, part in enumerate(tangents) if part is not None}
    derivative, terms, _ = _derive(_linearize, sweep, vertex, given, vertex.attr.group.inputs)
    return {slot: _filled(part, terms) for slot, part in derivative.outputs}


RULE = Rule(_pull, _push, lanewise=False)
