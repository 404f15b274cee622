"""The part of the tape that one call has recorded, and sweeps over it that store no gradient."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from jitcore.autodiff import primitives, segments, tape, traversal
from jitcore.autodiff.sweep import CLEARED, Sweep
from jitcore.autodiff.tape import Mark, Vertex, dependents, reachable
from jitcore.autodiff.terms import Partial, Sum, Term, narrowed, total
from jitcore.ir.ops import Op
from jitcore.tracing import regions

Given = list[tuple[Vertex, Partial]]
_MIXING = {Op.REDUCE, Op.SCAN, Op.WRITE, Op.OUTER, Op.MATMUL}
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

        self.start, self.entries = start, entries
        self.inner: list[Vertex] = []
        self.outer: list[Vertex] = []
        for vertex in reachable(outputs, lambda v: v.sources() if v.order >= start else ()):
            if vertex.op is Mark.CLEARED:
                raise RuntimeError(CLEARED)
            (self.outer if is_outer(vertex) else self.inner).append(vertex)

    def _is_linked(self, given: Given) -> bool:
        """Whether anything outside may ask for a derivative of what a sweep computes."""
        linked = bool(self.outer) or any(tape.tracked(part.value) for _, part in given)
        return linked and tape.is_recording()

    def _sweep(self, starts: Iterable[Vertex], linked: bool) -> tuple[Sweep, list[Vertex]]:
        wanted = dependents(starts, self.inner)
        vertices = [v for v in self.inner if v in wanted and v not in self.entries]
        return traversal.sweep_over([*wanted], traversal.Options(create_graph=linked), ()), vertices

    def pull(self, cotangents: Given) -> dict[Vertex, Term]:
        """The gradients of the entries. Under control flow, each lane has its own."""
        linked, under_control = (
            self._is_linked(cotangents),
            regions.stack.frames or regions.stack.masks,
        )
        if linked and not under_control and any(vertex.op is Op.REGION for vertex in self.inner):
            return _Postponed(self, cotangents).attach(self.gradients(cotangents, False))
        return self.gradients(cotangents, linked)

    def gradients(self, cotangents: Given, create_graph: bool) -> dict[Vertex, Term]:
        sweep, vertices = self._sweep(self.entries, create_graph)
        mixing = [v for v in vertices if v.scope is None and v.op in _MIXING]
        symbolic, narrow = regions.is_symbolic(), _narrowing(not mixing)
        with sweep.tracking(), regions.unmasked():
            for vertex, part in cotangents:
                if symbolic and not mixing:
                    part = part.holding(Term._like(primitives.pin(part.value)))
                sweep.give(vertex, part)
            if not symbolic:
                segments.reverse(sweep, vertices)
            for vertex, arrived in sweep.arrivals(vertices if symbolic else ()):
                if vertex in mixing and _is_symbolic(arrived):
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
        sweep, vertices = self._sweep((vertex for vertex, _ in tangents), self._is_linked(tangents))
        with sweep.tracking(), regions.unmasked():
            sweep.tangents.update((vertex, part.fitted(vertex)) for vertex, part in tangents)
            segments.forward(sweep, vertices)
            return {v: part.dense() for v in outputs if (part := sweep.tangents.get(v))}


class Deferred:
    """The attribute of a vertex that stands for a span, which is recorded when a rule needs it."""

    def record(self) -> tuple[Span, Sequence[Vertex | None]]:
        """The span, and the vertices of its results."""
        raise NotImplementedError

    def pull(self, sweep: Sweep, whole: Vertex, cotangents: dict[int, Partial]) -> None:
        span, ends = self.record()
        inner = sweep.nested(dependents(filter(sweep.wants, whole.sources()), span.inner))
        for position, part in cotangents.items():
            inner.give(ends[position], part)
        for step, arrived in inner.arrivals(span.inner):
            inner.pull(step, arrived)
        for source, arrived in inner.sums.items():
            if (settled := arrived.settle(source)) is not None:
                sweep.give(source, settled.flattened())

    def push(
        self, sweep: Sweep, whole: Vertex, tangents: list[Partial | None]
    ) -> dict[int, Partial]:
        (span, ends), inner = self.record(), sweep.nested(set())
        inner.tangents.update(zip(whole.sources(), tangents))
        inner.forward(span.inner)
        parts = enumerate(inner.tangents_of(ends))
        return {position: part.flattened() for position, part in parts if part is not None}


class _Postponed(Deferred):
    """Gradients whose own graph is recorded only when a traversal reaches them.

    Recording it makes the reverse pass of a loop quadratic, and mostly nobody asks for it.
    """

    def __init__(self, span: Span, cotangents: Given) -> None:
        self.span, self.cotangents, self.visibility = span, cotangents, tape.state.visibility
        self.entries: list[Vertex] = []

    def attach(self, gradients: dict[Vertex, Term]) -> dict[Vertex, Term]:
        self.entries, span = list(gradients), self.span
        given = [tape.tracked(part.value) for _, part in self.cotangents]
        inputs = list(dict.fromkeys(filter(None, (*span.outer, *span.inner, *given))))
        whole = Vertex(Mark.CUSTOM, inputs[0], None, inputs, attr=self)
        return {
            entry: Term._like(tape.record(Op.RESULT, value._node, [whole], attr=position))
            for position, (entry, value) in enumerate(gradients.items())
        }

    def record(self) -> tuple[Span, Sequence[Vertex | None]]:
        # Looking at the graph anew shows whether a traversal has cleared it since.
        span = Span(self.span.start, self.span.entries, (end for end, _ in self.cotangents))
        start = tape.now()
        with tape.seeing(self.visibility):
            gradients = span.gradients(self.cotangents, True)
            ends = [tape.tracked(gradients[entry]) for entry in self.entries]
        return Span(start, (), filter(None, ends)), ends


def _is_symbolic(arrived: Sum) -> bool:
    return any(part.dense()._node.scope for part in arrived.parts.values())


def _narrowing(per_lane: bool) -> Callable[[Partial, Vertex], Partial]:
    """Evaluated control flow keeps its lanes apart, as symbolic control flow does."""
    lanes = regions.stack.masks[-1].width if per_lane and regions.stack.masks else 1
    return lambda part, like: part if part.value._node.width == lanes else narrowed(part, like)
