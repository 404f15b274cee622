"""One pass over some vertices, in either direction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jitcore.autodiff import tape
from jitcore.autodiff.bodies import Target
from jitcore.autodiff.local import Local
from jitcore.autodiff.tape import Handle, Mark, Vertex
from jitcore.autodiff.terms import Addend, Partial, Sum, Term, add_all, buffer
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import Node

CLEARED = (
    "this derivative runs through a computation that an earlier traversal has cleared. Compute it "
    "again, detach it, or keep it by passing flags=ADFlag.ClearVertices to the earlier traversal"
)
_CLEARED, _SEVERAL_RESULTS = Mark.CLEARED, (Op.REGION, Op.CALL, Mark.CUSTOM)


class Rule(NamedTuple):
    """How derivatives pass through a vertex.

    `pull(sweep, vertex, cotangent)` gives the inputs theirs, and `push(sweep, vertex, tangents)`
    returns the tangent of the result. For several results, each is a dict of them. A rule that is
    `lanewise` takes cotangents at any width, so that their sum over the lanes can wait.
    """

    pull: Callable[[Any, Vertex, Any], object]
    push: Callable[[Any, Vertex, list[Any]], Any]
    lanewise: bool = True


class Claims(NamedTuple):
    """Which lanes of a region overwrite each element of an array. All start at 0."""

    highest: Term
    inverted_lowest: Term  # With its bits flipped, so that it too is a maximum.
    visits: Term  # How many writes a reverse sweep has passed.


class Log(NamedTuple):
    """The values that a replay has read from local memory, which lie behind its elements."""

    token: Node
    is_whole: Term  # The lanes in which they all had room.


@dataclass(eq=False)
class Sweep:
    """The derivatives under way. They reach only the `wanted` vertices."""

    rules: Mapping[Op | Mark, Rule]
    create_graph: bool
    wanted: set[Vertex]
    may_split: bool = True  # See `states.is_split`.
    sums: dict[Vertex, Sum] = field(default_factory=dict)
    tangents: dict[Vertex, Any] = field(default_factory=dict)
    # Shared with the sweeps over the bodies of regions:
    tables: dict[Vertex, Any] = field(default_factory=dict)  # Cotangents being written in there.
    memories: dict[Target, Term] = field(default_factory=dict)  # Derivatives of what they wrote.
    claims: dict[Target, Claims] = field(default_factory=dict)
    shadows: dict[Node, Local] = field(default_factory=dict)  # Derivatives of local memory.
    logs: dict[Node, Log] = field(default_factory=dict)  # Likewise by its origin.

    def nested(self, wanted: set[Vertex]) -> Sweep:
        return replace(self, wanted=wanted, sums={}, tangents={})

    def wants(self, vertex: Vertex | None) -> bool:
        if vertex is None or vertex not in self.wanted:
            return False
        if vertex.op is _CLEARED:
            raise RuntimeError(CLEARED)
        return True

    def saved(self, vertex: Vertex, position: int) -> Term:
        """A saved operand. For the sake of higher derivatives, it may still be on the tape."""
        inputs = vertex.inputs if self.create_graph else ()
        return self.linked(vertex, position, inputs[position] if position < len(inputs) else None)

    def linked(self, vertex: Vertex, position: int, source: Vertex | None) -> Term:
        node = vertex.saved[position]
        assert node is not None
        return Term._of(node, Handle(source) if self.create_graph and source else None)

    def sum_at(self, vertex: Vertex | None) -> Sum:
        assert vertex is not None
        return self.sums.get(vertex) or self.sums.setdefault(vertex, Sum())

    def give(self, vertex: Vertex | None, part: Partial | None) -> None:
        if vertex is not None and part is not None and self.wants(vertex):
            self.sum_at(vertex).add(part.fitted(vertex))

    def write(self, table: Vertex | None, addend: Addend) -> None:
        """Add to the cotangent of an array that was indexed into."""
        assert table is not None
        if not regions.is_symbolic():
            self.sum_at(table).addends.append(addend)
            return
        if table not in self.tables:
            self.tables[table] = buffer(table)
        add_all(self.tables[table], [addend])

    def pull(self, vertex: Vertex, arrived: Sum) -> None:
        rule = self.rules[vertex.op]
        if vertex.op in _SEVERAL_RESULTS:
            cotangents = {key: slot.parts[min(slot.parts)] for key, slot in arrived.slots.items()}
            rule.pull(self, vertex, cotangents)
            return
        for part in arrived.collect(vertex) if rule.lanewise else [arrived.settle(vertex)]:
            if part is not None:
                rule.pull(self, vertex, part)

    def arrivals(self, vertices: Sequence[Vertex]) -> Iterator[tuple[Vertex, Sum]]:
        """Last to first, those that have a cotangent by then, with it, for the caller to pull."""
        for vertex in reversed(vertices):
            if (arrived := self.sums.pop(vertex, None)) is not None:
                yield vertex, arrived

    def tangents_of(self, vertices: Iterable[Vertex | None]) -> list[Any]:
        return [None if vertex is None else self.tangents.get(vertex) for vertex in vertices]

    def push(self, vertex: Vertex, always: bool = False) -> Any:
        """The tangent that the inputs give a vertex, or None."""
        tangents = self.tangents_of(vertex.inputs)
        if not always and all(tangent is None for tangent in tangents):
            return None
        result = self.rules[vertex.op].push(self, vertex, tangents)
        return result.fitted(vertex) if isinstance(result, Partial) else result

    def forward(self, vertices: Iterable[Vertex]) -> None:
        """Add to the tangent of each vertex, if it was given one, what its inputs give it."""
        for vertex in vertices:
            if (tangent := self.push(vertex)) is not None:
                given = self.tangents.get(vertex)
                self.tangents[vertex] = tangent if given is None else given.plus(tangent)

    def tracking(self) -> AbstractContextManager[None]:
        """The context in which rules run."""
        return tape.seeing(tape.state.visibility if self.create_graph else tape.NOTHING)
