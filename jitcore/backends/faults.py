"""Which threads get the error of a failed CHECK: the one that launched it, and each one that reads
its results.

Each of them gets it once. All this runs under the lock of the runtime.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from threading import Thread, current_thread, main_thread

from jitcore.backends.buffers import Buffer
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op


class Report:
    """The outcome of some kernels of one thread. The buffers that depend on them carry it."""

    __slots__ = ("error", "owner", "settled", "told")

    def __init__(self) -> None:
        self.owner, self.settled = current_thread(), False
        self.error: Exception | None = None
        self.told: set[Thread] = set()

    def settle(self, error: Exception | None) -> Report:
        """Record how the kernels ended. Faults that their owner learns of together count as one."""
        if error is not None:
            self.told = unheard.setdefault(self.owner, self).told
        self.error, self.settled = error, True
        return self


unheard: dict[Thread, Report] = {}
"""The first fault of each thread since it last heard of one."""


def written_slots(kernel: Kernel) -> list[int]:
    """The positions of the buffers that a kernel writes to."""
    read = {kernel.instrs[value].attr for value in kernel.find(Op.LOAD, Op.UNIFORM, Op.MEMORY)}
    if kernel.instrs and kernel.instrs[-1].op.routine:
        return list(kernel.instrs[-1].attr.written(kernel.buffers))
    return [slot for slot in range(kernel.buffers) if slot not in read]


def spread(buffers: Sequence[Buffer], written: Sequence[int], reports: tuple[Report, ...]) -> None:
    """Give the results of a launch its own `reports`, and those of its operands."""
    for buffer in buffers:
        theirs = buffer.reports
        if not theirs or theirs is reports:
            continue
        if len(theirs) > 1 or theirs[0].error or (reports and not theirs[0].settled):
            reports = _news(theirs + reports)
        elif theirs[0].settled:
            buffer.reports = ()
        else:
            reports = theirs
    for slot in written:
        if not slot or buffers[slot] is not buffers[0]:  # A product's table fills unused slots.
            buffers[slot].reports = reports


def _news(reports: tuple[Report, ...]) -> tuple[Report, ...]:
    """The reports that may hold a fault which has not been raised in this thread."""
    thread = current_thread()
    alive = (report for report in reports if report.error or not report.settled)
    return tuple({id(r.told): r for r in alive if thread not in r.told}.values())


def take(source: Buffer | None) -> Exception | None:
    """This thread's first fault, or else one behind the buffer that it reads."""
    thread = current_thread()
    reports = [unheard.pop(thread)] if thread in unheard else []
    reports += source.reports if source is not None else ()
    errors = [report.error for report in reports if report.error and thread not in report.told]
    for report in reports:
        if report.error:
            report.told.add(thread)
    return copy.copy(errors[0]) if errors else None  # A traceback would keep arrays alive.


def are_due() -> bool:
    """Whether this thread has a fault that is yet to be raised."""
    return bool(unheard) and current_thread() in unheard


def is_heir(owner: Thread) -> bool:
    """Whether this is the main thread, and `owner` has ended or belongs to a native library."""
    foreign = owner.name.startswith("Dummy-")
    return current_thread() is main_thread() and (foreign or not owner.is_alive())


def inherit() -> Exception | None:
    """A fault that has not been raised anywhere, and whose own thread is gone."""
    for owner in list(filter(is_heir, unheard)):
        if not (report := unheard.pop(owner)).told:
            report.told.add(current_thread())
            return copy.copy(report.error)
    return None
