"""A wrapped function on one kind of arguments and in one state.

What the function can reach is found and checked as for `freeze`. If it is pure, a call keeps
nothing for its derivatives, which run the function again and are replayed too. Any other call keeps
its tape.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.tensor import Tensor
from jitcore.autodiff import tape
from jitcore.autodiff.variable import Variable
from jitcore.freezing import recordings
from jitcore.freezing.guards import Guard, Miss
from jitcore.freezing.purity import is_value
from jitcore.freezing.reach import Image, Reach
from jitcore.freezing.usage import Usage
from jitcore.freezing.watching import Watch
from jitcore.interop.exchange import as_tensor
from jitcore.interop.forms import Form, Hole, filled, flattened
from jitcore.interop.pytorch.replays import Recording, Replay
from jitcore.interop.pytorch.sessions import Session, Tensors, layout_of, signature_of, tensor_of
from jitcore.interop.pytorch.tapes import Step, Tape, count_seeds, tensor_on
from jitcore.runtime import scheduler
from jitcore.runtime.script import listed
from jitcore.tracing import regions
from jitcore.tracing.flags import JitFlag, flags
from jitcore.tracing.node import LOAD, Node
from jitcore.transforms.rewinding import State, reached
from jitcore.trees import branch
from jitcore.trees.evaluation import make_opaque

CAPACITY = 256
"""How many kinds of arguments are remembered for one function, and how many states for each."""

_PATIENCE = 16  # After this many calls in a row without a replay, ever fewer are recorded.
_MAX_ATTEMPTS = 3  # Calls in a row that may use what the forecast had left out.
_MAX_SNAPSHOTS = 4
_USUAL_SIZES, _LATEST_CALLS = 8, 256


class _Snapshot:
    """What a function and its arguments held at the time of a call."""

    def __init__(self, function: Callable[..., object], arguments: Form) -> None:
        self.arguments, self.state = arguments, State(reached(function, arguments))


class _Variant:
    """`guard(function, arguments)` gives the captured arrays, or a Miss in any other state."""

    def __init__(self, reach: Reach, reason: str | None, result: Form) -> None:
        guard = Guard()
        guard.check(reach, ["function", "arguments"], {})
        guard.lines.append(f"return {listed(guard.names[id(x)] for x in reach.variables)}")
        self.guard = guard.compile("arrays", "function, arguments")
        self.reason = reason  # Why calls keep their tape.
        self.result = result
        self.kinds: list[object] = []  # Of the captured arrays.
        self.replays: dict[object, Replay] = {}  # The function's own is under the key ().
        self.snapshot: Callable[[], _Snapshot | None] = lambda: None
        self.snapshots = 0


def _kinds(arrays: list[Variable]) -> list[object]:
    """All that a replay depends on about some arrays, which this puts into memory."""
    for x in arrays:
        if x._node.op is not LOAD:
            make_opaque(x)
    seen: dict[Node, int] = {}
    return [
        (node.device, node.dtype, node.width, node.length, seen.setdefault(node, i), is_tracked)
        for i, x in enumerate(arrays)
        for node, is_tracked in [(x._node, tape.vertex_of(x) is not None)]
    ]


class Pure(NamedTuple):
    """What a call of a pure function leaves for its derivatives."""

    variant: _Variant
    captured: list[Node]
    snapshot: _Snapshot | None


class Outcome(NamedTuple):
    tensors: Tensors
    result: Form  # What the function returned around them.
    memo: Pure | Tape


@contextlib.contextmanager
def _tracing() -> Iterator[Session]:
    with derivatives.resume_grad(), regions.unmasked(), Session() as session:
        yield session


def _holds_values(tree: object) -> bool:
    level = branch(tree)
    return is_value(tree) if level is None else all(map(_holds_values, level.children))


class Function:
    """A function of jitcore's tensors, as one of PyTorch's. The caller holds the runtime's lock."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.n_traces = self._misses = self._attempts = 0
        self._variants: dict[object, list[_Variant]] = {}
        self._forecast = Usage(forecast=True)
        self.has_one_state = True  # Until a call finds other values than an earlier one did.
        self._usual: collections.deque[int] = collections.deque(maxlen=_USUAL_SIZES)
        self._unusual: collections.deque[int] = collections.deque(maxlen=_LATEST_CALLS)

    def is_usual(self, rows: int) -> bool:
        """Whether a number of rows deserves a trace: it is among the first, or it comes often."""
        if rows not in self._usual:
            self._unusual.append(rows)
            if len(self._usual) == _USUAL_SIZES and self._unusual.count(rows) < _LATEST_CALLS / 4:
                return False
            self._usual.append(rows)
        return True

    def trace(
        self,
        arguments: Form,
        inputs: list[Tensor],
        tracked: Sequence[int],
        run: Callable[[Callable[[], object]], object] = lambda call: call(),
    ) -> tuple[Tape, Form]:
        self.n_traces += 1
        start = tape.now()
        derivatives.enable_grad([inputs[i] for i in tracked])
        given = list(map(as_tensor, inputs))  # The function may change them in place.
        args, kwargs = filled(arguments, given)
        result = run(functools.partial(self.function, *args, **kwargs))
        outputs, form = flattened(result, ArrayBase)
        return Tape(start, inputs, list(map(as_tensor, outputs))), form

    def call(
        self, arguments: Form, tensors: Tensors, tracked: tuple[int, ...], insists: bool
    ) -> Outcome:
        """If the caller `insists`, the call is watched however many before were in vain."""
        for variant in self._variants.get(_key(tensors, tracked), ()):
            arrays = variant.guard(self.function, arguments)
            if type(arrays) is Miss:
                self.has_one_state = False
                continue
            if arrays and not variant.reason and _kinds(arrays) != variant.kinds:
                continue
            self._misses = 0
            if variant.reason:
                return self._taped(arguments, tensors, tracked, variant.reason)
            memo = self._memo(variant, arguments, arrays, tracked)
            results = variant.replays[()](tensors, memo.captured)
            return Outcome(results, variant.result, memo)
        self._misses += 1
        insists |= any(x.is_cuda for x in tensors) and torch.cuda.is_current_stream_capturing()
        if JitFlag.KernelFreezing not in flags.enabled:
            return self._taped(arguments, tensors, tracked, "KernelFreezing is off")
        if not (insists or recordings.is_due(self._misses, _PATIENCE)):
            return self._taped(arguments, tensors, tracked, "its state keeps changing")
        outcome = self._watched(arguments, tensors, tracked)
        while insists and self._attempts:
            outcome = self._watched(arguments, tensors, tracked)
        return outcome

    def _memo(
        self, variant: _Variant, arguments: Form, arrays: list[Variable], tracked: Sequence[int]
    ) -> Pure:
        """The state may change before a derivative is first traced, so early calls save it."""
        snapshot = variant.snapshot()
        if snapshot is None and tracked and variant.snapshots < _MAX_SNAPSHOTS:
            snapshot = _Snapshot(self.function, arguments)
            variant.snapshot, variant.snapshots = weakref.ref(snapshot), variant.snapshots + 1
        return Pure(variant, [x._node for x in arrays], snapshot)

    def _refuse_capture(self, session: Session, reason: str) -> None:
        if session.is_captured:
            raise RuntimeError(f"wrap: no CUDA graph can repeat {self.name}, because {reason}")

    def _taped(
        self, arguments: Form, tensors: Tensors, tracked: Sequence[int], why: str
    ) -> Outcome:
        with _tracing() as session:
            inputs = _inputs(session, tensors)
            self._refuse_capture(session, why)
            traced, result = self.trace(arguments, inputs, tracked)
            results = _results(session, traced)
            del inputs
            if not derivatives.grad_enabled(traced.outputs):  # So that nothing has to be copied.
                traced = Tape(traced.start, [], [])
        return Outcome(results, result, traced)

    def _watched(self, arguments: Form, tensors: Tensors, tracked: tuple[int, ...]) -> Outcome:
        """Trace a call, and find out whether others can be replayed."""
        image = Image({self.name: self.function, "arguments": arguments}, self._forecast, ())
        make_opaque(image.variables)
        scheduler.evaluate()
        with _tracing() as session:
            # In a function of its own, so that nothing but the memo holds the buffers afterwards.
            return self._record(session, image, arguments, tensors, tracked)

    def _record(
        self,
        session: Session,
        image: Image,
        arguments: Form,
        tensors: Tensors,
        tracked: tuple[int, ...],
    ) -> Outcome:
        inputs, watch, key = _inputs(session, tensors), Watch(), _key(tensors, tracked)
        before = {id(x): x._node for x in image.variables}
        known = [node for node in before.values() if not node.length]
        recording = Recording(session, inputs, known)
        with recording.recorder.listening():
            traced, result = self.trace(arguments, inputs, tracked, watch.run)
            results = recording.finish(traced)
        reach = Reach(image, watch.usage)
        arrays, captured = reach.variables, [before[id(x)] for x in reach.variables]
        reason = watch.effect or recording.recorder.obstacle or recordings.impurity(reach)
        if reason is None and (reason := recordings.gap(reach, watch)):
            recordings.learn(self._forecast, watch)
            self._attempts += 1
            if self._attempts <= _MAX_ATTEMPTS:
                return Outcome(results, result, traced)
        variant, self._attempts = _Variant(reach, reason, result), 0
        if reason is None:
            after = variant.guard(self.function, arguments)
            is_same = type(after) is not Miss and [x._node for x in after] == captured
            if not is_same or _key(tensors, tracked) != key:
                reason = "it changes what it captures"
            elif any(map(tape.vertex_of, arrays)) or traced.has_parameters():
                reason = "it captures arrays that have derivatives"
            elif any(node.length for node in captured) or not _holds_values(result):
                reason = "it captures a cooperative vector, or returns an object that is no tree"
            else:
                variant.replays[()] = recording.replay(captured)
                variant.kinds, reason = _kinds(arrays), recording.recorder.obstacle
        variant.reason = reason
        others = self._variants.pop(key, [])
        self._variants[key] = [variant, *others[: CAPACITY - 1]]
        if len(self._variants) > CAPACITY:
            del self._variants[next(iter(self._variants))]
        if reason is None:
            return Outcome(results, result, self._memo(variant, arguments, arrays, tracked))
        logging.getLogger("jitcore").info("%s is traced in every call: %s", self.name, reason)
        self._refuse_capture(session, reason)
        return Outcome(results, result, traced)

    def derive(
        self,
        memo: Pure,
        arguments: Form,
        tensors: Tensors,
        tracked: tuple[int, ...],
        steps: tuple[Step, ...],
    ) -> Tensors:
        """A derivative of a pure call. The tensors are its inputs, and then the seeds."""
        variant, key = memo.variant, (steps, *map(signature_of, tensors))
        if (replay := variant.replays.get(key)) is not None:
            return replay(tensors, memo.captured)
        scheduler.evaluate()
        with self._rewound(memo, arguments) as then, _tracing() as session:
            inputs = _inputs(session, tensors)
            recording = Recording(session, inputs, memo.captured)
            count = len(inputs) - count_seeds(steps)
            with recording.recorder.listening():
                traced = self.trace(then, inputs[:count], tracked)[0]
                for number, step in enumerate(steps, 1):
                    seeds = inputs[len(traced.inputs) :][: len(step.given)]
                    traced = traced.derivative(step, seeds, number == len(steps))
                results = recording.finish(traced)
            replay = recording.replay(memo.captured)
            if (reason := recording.recorder.obstacle) is None:
                variant.replays[key] = replay
            else:
                self._refuse_capture(session, reason)
            del inputs, recording, traced, seeds
        return results

    @contextlib.contextmanager
    def _rewound(self, memo: Pure, arguments: Form) -> Iterator[Form]:
        """Put all that the function reaches as it was during a call. Gives the arguments."""
        with contextlib.ExitStack() as stack:
            arrays = memo.variant.guard(self.function, arguments)
            if type(arrays) is Miss and memo.snapshot is not None:
                stack.enter_context(memo.snapshot.state.rewound())
                arrays = memo.variant.guard(self.function, arguments := memo.snapshot.arguments)
            if type(arrays) is Miss:
                raise RuntimeError(
                    f"wrap: the derivative of {self.name} has to call it again, but {arrays.label} "
                    "has changed since. Change it after the backward pass, or pass it as a tensor"
                )
            stack.enter_context(State(arrays).rewound())
            for array, node in zip(arrays, memo.captured):
                array._node, array._vertex = node, None
            yield arguments


def derive_from_tape(traced: Tape, step: Step, seeds: Tensors, is_final: bool) -> Outcome:
    """A derivative of a call that has kept its tape."""
    with _tracing() as session:
        for node in traced.nodes():
            session.include(node.device)
        given = _inputs(session, seeds)
        traced = traced.derivative(step, given, is_final)
        results = _results(session, traced)
        del given
        if is_final:
            traced = Tape(traced.start, [], [])
    return Outcome(results, Hole.LEAF, traced)


def _key(tensors: Tensors, tracked: tuple[int, ...]) -> object:
    return tracked, flags.traced, *map(signature_of, tensors)


def _inputs(session: Session, tensors: Tensors) -> list[Tensor]:
    return [tensor_on(session.node(x, layout_of(x)), x.shape) for x in tensors]


def _results(session: Session, traced: Tape) -> Tensors:
    nodes = session.results(traced.nodes())
    return [tensor_of(node, y.shape) for node, y in zip(nodes, traced.outputs)]
