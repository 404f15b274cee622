"""Marks among a device's commands, to wait for them and to time them."""

from __future__ import annotations

from jitcore.array.base import Typed
from jitcore.ir.dtypes import VarType
from jitcore.tracing.node import lock


class Event(Typed):
    """A point among the launches of a back end. Work that is still lazy does not precede it."""

    def __init__(self, enable_timing: bool = True) -> None:
        self._owner, self._is_timed = self._device(), enable_timing
        self._stamp: object = None

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return "Event"

    def record(self) -> None:
        """Move the point behind all that has been launched so far."""
        with lock:
            self._stamp = self._owner.timestamp()

    def wait(self) -> None:
        """Wait until the device has reached the point."""
        if self._stamp is not None:
            self._owner.milliseconds(self._stamp, self._stamp)

    def query(self) -> bool:
        """True, once the device has reached the point. On a GPU it waits for that."""
        self.wait()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this point to a later one, for which it waits."""
        if end_event._owner is not self._owner:
            raise RuntimeError(f"the events are on {self._owner} and on {end_event._owner}")
        if any(x._stamp is None or not x._is_timed for x in (self, end_event)):
            raise RuntimeError("both events must have been recorded, with enable_timing=True")
        return self._owner.milliseconds(self._stamp, end_event._stamp)
