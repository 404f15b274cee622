"""What the runtime tells the user about its kernels."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections import Counter, deque

from jitcore.backends.interface import Device
from jitcore.ir.kernel import Kernel
from jitcore.ir.printer import format_instr, format_kernel
from jitcore.tracing.callers import caller, callers
from jitcore.tracing.node import lock

TOLERATED_COMPILATIONS = 128
"""By one chain of calls. Counting by chain keeps apart the users of a shared helper function."""

_compilations: Counter[int] = Counter()
_warned: set[tuple[str, int]] = set()
_recent: deque[tuple[tuple[str, int], Kernel]] = deque(maxlen=256)

messages: deque[tuple[int, str]] = deque(maxlen=1024)
"""Levels and texts that wait to be logged until the lock is free.

A thread that logs an array or forks holds a lock of `logging` while it waits for ours.
"""


def log_messages() -> None:
    if not lock._is_owned():  # type: ignore[attr-defined]
        with contextlib.suppress(IndexError):
            while True:
                logging.getLogger("jitcore").log(*messages.popleft())


def count_compilation() -> None:
    """Warn, once for each line, if the code that is running keeps compiling new kernels."""
    if len(_compilations) > 4096:
        _compilations.clear()
    chain = hash(tuple(callers()))
    _compilations[chain] += 1
    if _compilations[chain] > TOLERATED_COMPILATIONS and (line := caller()) not in _warned:
        _warned.add(line)
        warnings.warn_explicit(
            f"this line has compiled {_compilations[chain]} different kernels. Does a Python loop "
            "trace more in each step, or pick other operations? Evaluate the state that it carries "
            "in every step, or use while_loop. set_log_level(LogLevel.Info) tells how they differ",
            RuntimeWarning,
            *line,
        )


def _operations(kernel: Kernel) -> Counter[str]:
    return Counter(f"{instr.dtype.name} {instr.op.name.lower()}" for instr in kernel.instrs)


def _difference(kernel: Kernel, earlier: list[Kernel]) -> str:
    """How a kernel differs from the most similar of some others."""
    new = _operations(kernel)
    compared = [(_operations(other), other) for other in reversed(earlier)]
    old, closest = min(compared, key=lambda pair: ((new - pair[0]) + (pair[0] - new)).total())
    changes = [f"{count} more {name}" for name, count in (new - old).most_common(4)]
    changes += [f"{count} fewer {name}" for name, count in (old - new).most_common(4)]
    if changes:
        return "unlike an earlier kernel of this line, it has " + ", ".join(changes)
    for value, (now, then) in enumerate(zip(kernel.instrs, closest.instrs)):
        if now != then:
            texts = format_instr(value, now), format_instr(value, then)
            return "it has `{}` where an earlier kernel of this line had `{}`".format(*texts)
    return "this line had the same kernel before, on another device or until it left the cache"


def explain(kernel: Kernel, reason: str = "") -> str:
    """The user's line that needs a new kernel, and why. Empty if it would not be logged."""
    if logging.getLogger("jitcore").getEffectiveLevel() > logging.INFO:
        return ""
    line = caller()
    if not reason and (earlier := [other for at, other in _recent if at == line]):
        reason = _difference(kernel, earlier)
    _recent.append((line, kernel))
    return ", at {}:{}: {}".format(*line, reason or "the first kernel of this line")


def print_kernel(device: Device, kernel: Kernel, lanes: int) -> None:
    print(f"# A kernel of {lanes} lanes on {device}, as traced:\n{format_kernel(kernel)}")
    if (lowered := device.lower(kernel)) is not kernel:
        print(f"# After its passes:\n{format_kernel(lowered)}")
