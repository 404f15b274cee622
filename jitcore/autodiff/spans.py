"""The part of the tape that one call has recorded, and sweeps over it that store no gradient."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from jitcore.autodiff import primitives, segments, tape, traversal
from jitcore.autodiff.sweep import CLEARED, Sweep
from jitcore.autodiff.tape import Mark, Vertex, reachable
from jitcore.autodiff.terms import Partial, Sum, Term, narrowed, total
from jitcore.ir.ops import Op
from jitcore.tracing import regions

Given = list[tuple[Vertex, Partial]]
_ACROSS_LANES = (
    "inside a symbolic loop or branch, each lane has a gradient of its own, but this one would be "
    "summed over the lanes or written to a table. Call backward in the body, which adds to .grad, "
    "or use mode='evaluated'"
)


class Span:
    """What some outputs were computed from since the time `start`.

    `inner` are the vertices made since then, each after its inputs. `outer` are their other inputs,
    and the leaves among them whose gradient somebody else can read.
    """

    def __init__(self, start: int, entries: Collection[Vertex], outputs: Iterable[Vertex]) -> None:
        def is_outer(vertex: Vertex) -> bool:
            if vertex.op is Mark.LEAF and vertex.owner() is not None and vertex not in entries:
                return True
            return vertex.order < start

        self.entries = entries
        self.inner: list[Vertex] = []
        self.outer: list[Vertex] = []
        for vertex in reachable(outputs, lambda v: v.sources() if v.order >= start else ()):
            if vertex.op is Mark.CLEARED:
                raise RuntimeError(CLEARED)
            (self.outer if is_outer(vertex) else self.inner).append(vertex)

    def dependents(self, sources: Iterable[Vertex]) -> set[Vertex]:
        """These, and the inner vertices that depend on them."""
        found = set(sources)
        for vertex in self.inner if found else ():
            if not found.isdisjoint(vertex.inputs):
                found.add(vertex)
        return found

    def _sweep(self, starts: Iterable[Vertex], given: Given) -> tuple[Sweep, list[Vertex]]:
        """It records what it computes if anything outside may ask for a derivative of that."""
        wanted = self.dependents(starts)
        vertices = [v for v in self.inner if v in wanted and v not in self.entries]
        linked = bool(self.outer) or any(tape.tracked(part.value) for _, part in given)
        options = traversal.Options(create_graph=linked and tape.is_recording())
        return traversal.sweep_over([*wanted], options, ()), vertices

    def pull(self, cotangents: Given) -> dict[Vertex, Term]:
        """The gradients of the entries. Under control flow, each lane has its own."""
        sweep, vertices = self._sweep(self.entries, cotangents)
        mixing = [v for v in vertices if v.scope is None and v.op in _MIXING]
        symbolic, narrow = regions.is_symbolic(), _narrowing(not mixing)
        with sweep.tracking(), regions.unmasked():
            for vertex, part in cotangents:
                if symbolic and not mixing:
                    part = part.holding(Term._like(primitives.pin(part.value)))
                sweep.give(vertex, part)
            for vertex, arrived in segments.reverse(sweep, vertices, ()):
                if arrived is not segments.PASSED_ON:
                    if symbolic and vertex in mixing and _is_symbolic(arrived):
                        raise RuntimeError(_ACROSS_LANES)
                    sweep.pull(vertex, arrived)
            if sweep.tables:
                raise RuntimeError(_ACROSS_LANES)
            found = {
                vertex: total(narrow(part, vertex) for part in arrived.collect(vertex))
                for vertex, arrived in sweep.sums.items()
            }
            return {vertex: part.dense() for vertex, part in found.items() if part}

    def push(self, tangents: Given, outputs: Iterable[Vertex]) -> dict[Vertex, Term]:
        """The tangents of the outputs."""
        sweep, vertices = self._sweep((vertex for vertex, _ in tangents), tangents)
        with sweep.tracking(), regions.unmasked():
            sweep.tangents.update((vertex, part.fitted(vertex)) for vertex, part in tangents)
            for vertex in vertices:
                sweep.tangents[vertex] = sweep.push(vertex)
            return {v: part.dense() for v in outputs if (part := sweep.tangents.get(v))}


_MIXING = {Op.REDUCE, Op.SCAN, Op.WRITE, Op.OUTER, Op.MATMUL}


def _is_symbolic(arrived: Sum) -> bool:
    return any(part.dense()._node.scope for part in arrived.parts.values())


def _narrowing(per_lane: bool) -> Callable[[Partial, Vertex], Partial]:
    """Evaluated control flow keeps its lanes apart, as symbolic control flow does."""
    lanes = regions.stack.masks[-1].width if per_lane and regions.stack.masks else 1
    return lambda part, like: part if part.value._node.width == lanes else narrowed(part, like)
