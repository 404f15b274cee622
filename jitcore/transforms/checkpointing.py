"""`checkpoint`: one vertex in place of a call's part of the tape, which a traversal makes anew."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from jitcore.autodiff import tape, traversal
from jitcore.autodiff.spans import Deferred, Span
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import Partial, Term, lane, select
from jitcore.autodiff.variable import Variable
from jitcore.control.local import Local
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.runtime import commands, scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import Setting, flags
from jitcore.tracing.graph import Outline
from jitcore.transforms.rewinding import State, reached
from jitcore.trees.evaluation import eval, schedule

P = ParamSpec("P")
R = TypeVar("R")
# Colliding float sums land in any order, so a call that is repeated need not give the same bits.
_TOLERANCES = {16: 3e-2, 32: 1e-3, 64: 1e-6}  # By the bits of a float.
_GOLDEN = 0x9E3779B9


class _Digest:
    """A weighted sum of some values, and the sum of their squares."""

    def __init__(self, values: Sequence[Variable]) -> None:
        nodes = [x._node for x in values if x._node.device is values[0]._node.device]
        self.tolerance = max(_TOLERANCES[node.dtype.bits] for node in nodes)
        self.sums: list[tuple[Term, Term]] = []
        for number, y in enumerate(y for node in nodes for y in Term._of(node).elements()):
            node = y._node
            weights = ((lane(node, node.width) + number + 1) * _GOLDEN).cast(node.dtype.wide)
            y = y.cast(node.dtype.wide)
            y = select(y - y == 0, y, 0)
            self.sums.append(((y * (weights * 2.0**-32)).reduce(), (y * y).reduce()))

    def differs_from(self, other: _Digest) -> Term:
        gaps = [ours[0] - theirs[0] for ours, theirs in zip(self.sums, other.sums)]
        gap, size = (
            functools.reduce(operator.add, (x.cast(VarType.Float64) for x in terms))
            for terms in ([gap * gap for gap in gaps], [squares for _, squares in self.sums])
        )
        differs: Term = gap > size * self.tolerance**2
        return differs


class _Run:
    """One call. `outputs` are the arrays that it gave a derivative, returned or not, by vertex."""

    def __init__(self, call: functools.partial[Any]) -> None:
        self.start = tape.now()
        around, self.checksums = commands.current.checksums, list[int]()
        with Setting(commands.current, "checksums", self.checksums):
            self.result = call()
        if around is not None:
            around += self.checksums
        self.outputs: dict[Vertex, list[Variable]] = {}
        found = reached(call, self.result)
        self.has_local_memory = any(isinstance(item, Local) for item in found)
        for array in found:
            if not isinstance(array, Variable) or (vertex := tape.vertex_of(array)) is None:
                continue
            if vertex.order > self.start and vertex.op is not Mark.LEAF:
                self.outputs.setdefault(vertex, []).append(array)
        self.values = [Variable._like(arrays[0]) for arrays in self.outputs.values()]

    def inputs(self, span: Span, given: State) -> list[tuple[object, list[int]]]:
        """What the call has taken from Python: numbers and uploads, each with their structure."""
        roots = [x._node for x in self.values] + [x for v in span.inner for x in v.saved if x]
        ops, numbers = Outline.of(roots, {x._node for _, x in given.arrays})
        return [(ops, numbers), (len(self.checksums), self.checksums)]

    def form(self, span: Span) -> list[object]:
        return [v.order for v in span.outer] + [(v.dtype, v.width, v.length) for v in self.outputs]


class _Checkpoint(Deferred):
    """The attribute of the vertex: the call, and all that it takes to repeat it."""

    form: list[object]
    inputs: list[tuple[object, list[int]]]
    digest: _Digest | None
    differs: Term | None = None  # Whether the latest repetition gave other values than the first.

    def __init__(self, call: functools.partial[Any]) -> None:
        self.call, self.state = call, State(reached(call))
        self.visibility, self.masks = tape.state.visibility, regions.stack.masks
        self.flags = flags.enabled

    def _gradients(self) -> list[object]:
        vertices = (tape.vertex_of(value) for _, value in self.state.arrays)
        return [(vertex.grad, vertex.inputs) for vertex in vertices if vertex]

    def first(self) -> object:
        gradients, run = self._gradients(), _Run(self.call)
        # A call that runs a traversal, or makes parameters, must not run twice. It keeps its graph.
        if (
            not run.outputs
            or run.has_local_memory  # Which cannot be rewound.
            or gradients != self._gradients()
            or any(map(tape.is_spent, run.outputs))
        ):
            return run.result
        span = Span(run.start, (), run.outputs)
        if not span.outer or span.outer[-1].order > run.start:
            return run.result
        traversal.alert(span.inner)
        self.form, self.digest = run.form(span), _Digest(run.values) if _may_read() else None
        self.inputs = run.inputs(span, self.state)
        whole = Vertex(Mark.CUSTOM, run.values[0]._node, None, span.outer, attr=self)
        for position, arrays in enumerate(run.outputs.values()):
            result: Variable = tape.record(Op.RESULT, arrays[0]._node, [whole], attr=position)
            for array in arrays:
                array._vertex = result._vertex
        # Until they are stored, the results hold all that they are computed from.
        schedule(run.result, list(run.outputs.values()), self.digest and self.digest.sums)
        returned = run.result
        del run, span, result
        scheduler.evaluate()
        return returned

    def record(self) -> tuple[Span, list[Vertex]]:
        present = flags.enabled
        flags.set(self.flags)
        try:
            masks = Setting(regions.stack, "masks", self.masks)
            with self.state.rewound(), tape.seeing(self.visibility), masks:
                run = _Run(self.call)
        finally:
            flags.set(present)
        span = Span(run.start, (), run.outputs)
        traversal.alert(span.inner)
        # The structures may differ, since caches and evaluations decide what is left of a trace.
        pairs = zip(run.inputs(span, self.state), self.inputs)
        if any(a[0] == b[0] and a != b for a, b in pairs) or run.form(span) != self.form:
            raise self._changed()
        if self.digest is not None and _may_read():
            self.differs = self.digest.differs_from(_Digest(run.values))
        return span, list(run.outputs)

    def _changed(self) -> RuntimeError:
        name = getattr(self.call.func, "__name__", type(self.call.func).__name__)
        return RuntimeError(
            f"checkpoint: {name} gave another result when it was called again for its derivative. "
            "It must not use the clock, an iterator, a large NumPy array that changes, or another "
            "library's random numbers. Pass such values as arguments, or use jitcore.rng"
        )

    def _store(self, parts: list[Partial]) -> None:
        """Compute derivatives now, which lets go of all that was computed again for them."""
        differs, self.differs = self.differs, None
        if not regions.is_symbolic():
            eval([part.value for part in parts], differs)
        if differs is not None and scheduler.read(differs._node).item():
            raise self._changed()

    def pull(self, sweep: Sweep, vertex: Vertex, cotangents: dict[int, Partial]) -> None:
        super().pull(sweep, vertex, cotangents)
        sums = [sweep.sums[source] for source in vertex.sources() if source in sweep.sums]
        self._store([part for arrived in sums for part in arrived.parts.values()])

    def push(
        self, sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]
    ) -> dict[int, Partial]:
        found = super().push(sweep, vertex, tangents)
        self._store(list(found.values()))
        return found


def _may_read() -> bool:
    """Whether values can be read back now: not in a symbolic body, nor while `freeze` records."""
    return not (regions.is_symbolic() or commands.current.listener)


def checkpoint(fn: Callable[P, R], /) -> Callable[P, R]:
    """A function like `fn` that keeps only its inputs for derivatives, and evaluates its results.

    A traversal that comes by calls `fn` again, with its arguments and all that it captures as they
    were. Inside a symbolic loop or branch, whose derivative repeats the body anyway, it is `fn`.
    """
    if not callable(fn):
        raise TypeError(f"checkpoint: expected a function, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        if regions.is_symbolic() or not (tape.leaves and tape.is_recording()):
            return fn(*args, **kwargs)
        result = cast(R, _Checkpoint(functools.partial(fn, *args, **kwargs)).first())
        return result

    return checkpointed
