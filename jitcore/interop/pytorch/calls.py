"""One application of a wrapped function to tensors. The derivative of a call is another call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from jitcore.interop.forms import Form
from jitcore.interop.pytorch.sessions import Tensors
from jitcore.interop.pytorch.tapes import Step, Tape, count_seeds
from jitcore.interop.pytorch.variants import Function, Pure, derive_from_tape
from jitcore.runtime import commands
from jitcore.tracing import regions
from jitcore.tracing.flags import JitFlag, flags
from jitcore.tracing.node import lock
from jitcore.tracing.pending import pending

wrappers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The wrapped functions, by the keys under which compiled graphs know them."""

F = TypeVar("F", bound=Callable[..., object])
Rows = tuple[bool, ...]

_TRACERS = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_staging() -> bool:
    """Whether PyTorch is putting operators into a graph, or running them on fake tensors."""
    has_modes = torch._C._len_torch_dispatch_stack()
    return bool(has_modes) and any(map(torch._C._get_dispatch_mode, _TRACERS))


def uncompiled(function: F) -> F:
    """Keep Dynamo out of a function and of all that it calls.

    Unlike `torch.compiler.disable`, this costs no time in a call and imports nothing.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Call:
    """One application of a function, or of the derivative that `steps` lead to.

    `rows` says of each input whether the function treats its rows independently of each other.
    """

    steps: tuple[Step, ...] = ()
    output_rows: Rows | None = None  # Those of the function itself are like the rows.
    result: Form = None
    memo: Any = None  # What the last run has left for derivatives. Before, that of the parent.
    flags: frozenset[JitFlag] = frozenset()  # Under which the function itself ran.
    records = False  # Whether PyTorch was recording for a backward pass.
    is_final = False  # Whether no derivative of it can be asked for.
    is_nested = False  # Whether it runs under torch.func.
    is_mapped = False  # Whether it stood for several runs under vmap, so that no tape fits it.
    is_padded = False  # Whether rows are added to its inputs.
    on_backward: Callable[[], None] | None = None

    def __init__(
        self, function: Function, arguments: Form, tracked: tuple[int, ...], rows: Rows
    ) -> None:
        self.function, self.arguments, self.tracked, self.rows = function, arguments, tracked, rows

    def derivative(self, step: Step, outputs: int) -> Call:
        call = object.__new__(type(self))
        vars(call).update(vars(self))
        call.steps = (*self.steps, step)
        call.rows, call.output_rows = _rows_after(step, self.rows, self.output_rows, outputs)
        return call

    def take_over(self, other: Call) -> None:
        """Take what the run of another call has left."""
        self.memo, self.flags, self.is_padded = other.memo, other.flags, other.is_padded

    @uncompiled
    def run(self, tensors: Tensors) -> Tensors:
        if regions.is_symbolic():
            raise RuntimeError("wrap: PyTorch cannot call jitcore inside a symbolic loop or branch")
        if is_staging() or torch.jit.is_tracing():
            raise RuntimeError(
                f"wrap: this tracer cannot record {self.function.name}. Use torch.compile or "
                "make_fx, and trace a derivative together with its call"
            )
        commands.forgo_replay("it exchanges arrays with torch")
        present = flags.enabled
        if not self.steps:
            self.flags = present
        elif self.flags != present:  # PyTorch runs backward passes in threads of its own.
            flags.set(self.flags | (present - flags.traced))
        try:
            with lock:
                by_rows = self.is_padded if self.steps else True in self.rows
                return _run_by_rows(self, tensors) if by_rows else _launch(self, tensors)
        finally:
            if self.flags != present:
                flags.set(present)
            if self.steps:
                pending.leave_if_foreign()

    def has_parameters(self) -> bool:
        """Whether the outputs depend on tracked arrays that the function has captured."""
        return type(self.memo) is Tape and self.memo.has_parameters()

    def refuse_parameters(self) -> None:
        if self.records and self.has_parameters():
            raise RuntimeError(
                "wrap: under torch.func and torch.compile, gradients cannot reach the arrays that "
                f"{self.function.name} captures. Pass them as tensors, or detach them"
            )

    def is_pure(self) -> bool:
        return type(self.memo) is Pure


@functools.lru_cache(1024)
def _rows_after(
    step: Step, rows: Rows, output_rows: Rows | None, outputs: int
) -> tuple[Rows, Rows]:
    """The `rows` and the `output_rows` of a derivative."""
    sides = rows, output_rows or (any(rows),) * outputs
    sources, ends = sides[::-1] if step.is_reverse else sides
    return rows + tuple(sources[i] for i in step.given), tuple(ends[i] for i in step.wanted)


def _launch(call: Call, tensors: Tensors) -> Tensors:
    function, arguments, tracked, steps = call.function, call.arguments, call.tracked, call.steps
    if not steps:
        results, call.result, call.memo = function.call(arguments, tensors, tracked, call.is_nested)
    elif call.is_pure():
        results = function.derive(call.memo, arguments, tensors, tracked, steps)
    elif call.is_mapped:
        raise RuntimeError(
            f"wrap: {function.name} is not known to be pure, so it has no derivative through "
            "vmap. Logging at the level INFO shows why"
        )
    else:
        seeds = tensors[-len(steps[-1].given) :]
        results, _, call.memo = derive_from_tape(call.memo, steps[-1], seeds, call.is_final)
    return results


def _run_by_rows(call: Call, tensors: Tensors) -> Tensors:
    """Where the number of rows keeps changing, it is rounded up to one that can be replayed.

    The new rows repeat the last, and their seeds are zero, so they add to no gradient.
    """
    size, *others = {x.shape[0] for x in itertools.compress(tensors, call.rows)}
    if others:
        raise ValueError(f"wrap: expected equally many rows, got {size} and {others[0]}")
    if not call.steps:
        call.is_padded = not call.function.is_usual(size)
    # That is at most an eighth more, or 63.
    extra = -size % (1 << max(size.bit_length() - 4, 6)) if call.is_padded else 0
    if extra:
        count, tensors = len(tensors) - count_seeds(call.steps), [*tensors]
        for i in itertools.compress(range(len(tensors)), call.rows):
            x = tensors[i].detach()
            filling = x[-1:] if i < count else x.new_zeros(())
            tensors[i] = torch.cat([x, filling.expand(extra, *x.shape[1:])])
    outputs = _launch(call, tensors)
    for y in itertools.compress(outputs, call.output_rows or itertools.repeat(True)):
        if y.shape[:1] != (size + extra,):
            raise ValueError(
                f"wrap: expected results of {size + extra} rows from a rowwise function, got one "
                f"of shape {tuple(y.shape)}"
            )
        if extra:
            y.resize_(size, *y.shape[1:])
    return outputs
