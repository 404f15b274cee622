"""The records in which kernels report failed checks: one for each thread with kernels under way."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from threading import Thread, current_thread

from jitcore.backends.faults import Report
from jitcore.ir.ops import Fault

_RECORD = struct.Struct("<qII")  # A failed check: its two numbers, and its code.
BYTES = 256 * _RECORD.size


class Reports:
    """The records of a device. They lie in host memory that the GPU can write, so that reading them
    costs no transfer."""

    def __init__(self, host: int, address: int, wait: Callable[[], None]) -> None:
        self.address, self._wait = address, wait
        self._memory = (ctypes.c_char * BYTES).from_address(host)
        ctypes.memset(host, 0, BYTES)
        self._open: dict[Thread, tuple[int, tuple[Report]]] = {}

    def current(self) -> tuple[int, tuple[Report]]:
        """The address of this thread's record, and the report that will come of it."""
        found = self._open.get(thread := current_thread())
        if found is None:
            if len(self._open) * _RECORD.size == BYTES:
                self._wait()
                self.settle()
            address = self.address + len(self._open) * _RECORD.size
            found = self._open[thread] = address, (Report(),)
        return found

    def has_fault(self) -> bool:
        """Whether a kernel has written a record so far."""
        return any(self._memory[: len(self._open) * _RECORD.size])

    def settle(self) -> None:
        """Read the records. All kernels must have finished."""
        while self._open:
            thread, (address, (report,)) = next(reversed(self._open.items()))
            a, b, code = _RECORD.unpack_from(self._memory, address - self.address)
            if not report.settled:
                report.settle(Fault.exception(code, a, b) if code else None)
            _RECORD.pack_into(self._memory, address - self.address, 0, 0, 0)
            del self._open[thread]
