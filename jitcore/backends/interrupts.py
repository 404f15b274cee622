"""Holding signal handlers back while arrays are between two values.

Python runs a handler between any two steps of the main thread, and one that raises, as that of
Ctrl-C does, leaves the work where it was. No `finally` can mend that, since it may be hit as well.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import signal
import time
from collections.abc import Callable
from threading import get_ident
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

PATIENCE = 1.0
"""Seconds for which a signal waits for a kernel that can be stopped."""

_NAMES = "INT TERM ALRM HUP QUIT USR1 USR2 BREAK VTALRM PROF XCPU"
_SIGNALS = [int(number) for name in _NAMES.split() if (number := getattr(signal, f"SIG{name}", 0))]
# The public functions take microseconds to turn handlers into enums, and fail.
_signal = importlib.import_module("_signal")
_get, _set = _signal.getsignal, _signal.signal
# Setting a handler also resets the system's own, which a native library may have replaced.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 32  # Room for any system's `struct sigaction`.


class _Deferring:
    """Stands in for a handler. Outside a `Hold` it is that handler, should it be left behind."""

    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _active is None:
            self.handler(number, frame)
        else:
            _active.waiting.setdefault(number, (self.handler, frame, time.monotonic()))


class Hold:
    """A block that no signal handler interrupts: they run at its end. Blocks nest.

    It costs some microseconds, however many launches it holds. Only a kernel that goes on for
    `PATIENCE` is still stopped. Its launch then raises, and has changed no array.
    """

    __slots__ = ("_swapped", "_thread", "stopped", "waiting")

    _thread: int

    def __enter__(self) -> Hold:
        global _active
        self.stopped = False  # Whether a handler has stopped a kernel.
        if _active is not None:
            return _active if _active._thread == get_ident() else self
        self.waiting: dict[int, tuple[Handler, FrameType | None, float]] = {}
        self._swapped: list[tuple[int, _Deferring, object]] = []
        for number in _SIGNALS:
            if callable(handler := _get(number)):
                stand_in = handler if type(handler) is _Deferring else _Deferring(handler)
                _sigaction(number, None, action := _Action())
                try:
                    _set(number, stand_in)
                except ValueError:  # This is not the main thread, so no handler runs in it.
                    return self
                self._swapped.append((number, stand_in, action))
        self._thread = get_ident()
        _active = self
        return self

    def __exit__(self, *_: object) -> None:
        global _active
        if _active is not self:
            return
        _active = None
        try:
            for number, stand_in, action in self._swapped:
                if _get(number) is stand_in:
                    _set(number, stand_in.handler)
                    _sigaction(number, action, None)
        finally:
            if self.waiting:
                self._deliver()

    def _deliver(self) -> None:
        """Run all handlers that wait, also if one of them raises."""
        waiting, self.waiting = self.waiting, {}
        with contextlib.ExitStack() as calls:
            for number, (handler, frame, _) in reversed(waiting.items()):
                calls.callback(handler, number, frame)


_active: Hold | None = None


def poll() -> None:
    """Run the handlers that have waited too long. A kernel that can be stopped calls this often."""
    hold = _active
    if hold is None or not hold.waiting or hold._thread != get_ident():
        return
    _, _, since = next(iter(hold.waiting.values()))
    if time.monotonic() - since >= PATIENCE:
        hold.stopped = True
        hold._deliver()
        hold.stopped = False


def _after_fork() -> None:
    global _active
    if _active is not None and _active._thread != get_ident():
        _active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
