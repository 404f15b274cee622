"""Callbacks around launches."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from threading import Thread, current_thread
from typing import Any

from jitcore.tracing.node import lock

Record = dict[str, Any]
Callback = Callable[[Record], object]


class Hook:
    """A pair of callbacks. As a context manager, it removes itself at the end of the block."""

    def __init__(self, before: Callback | None, after: Callback | None) -> None:
        self._before, self._after = before, after

    def remove(self) -> None:
        """Call them for no further launch. One that is under way still ends with `after`."""
        with lock:
            if self in chain:
                chain.remove(self)

    def __enter__(self) -> Hook:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


# These change only under the lock.
chain: list[Hook] = []
failures: dict[Thread, BaseException] = {}  # The first of each thread.
_running: list[Thread] = []


class LaunchHooks:
    """The callbacks that run around every launch of every thread, replays included."""

    def add(self, before: Callback | None = None, after: Callback | None = None) -> Hook:
        """Call `before(record)` and `after(record)` around each launch, until `.remove()`.

        The record is a dict as in `kernel_history`, without "execution_time". Hooks nest: the one
        added last is the last before a launch and the first after it. If a callback raises, the
        launch still runs, and the exception surfaces when the evaluation is complete.
        """
        for callback in before, after:
            if callback is not None and not callable(callback):
                raise TypeError(f"launch_hooks.add: expected a function or None, got {callback!r}")
        with lock:
            chain.append(hook := Hook(before, after))
        return hook

    def add_nvtx(self) -> Hook:
        """Put each launch on a profiler's timeline, as an NVTX range under the record's "name"."""
        try:
            nvtx = importlib.import_module("nvtx")
        except ImportError:
            raise ImportError("add_nvtx needs NVIDIA's nvtx package: pip install nvtx") from None
        return self.add(
            lambda record: nvtx.push_range(record["name"], domain="jitcore"),
            lambda _: nvtx.pop_range(domain="jitcore"),
        )

    def __len__(self) -> int:
        return len(chain)


launch_hooks = LaunchHooks()


def _call(callback: Callback | None, record: Record, kept: type[BaseException]) -> bool:
    """False if it failed. Raising now would leave a write half done, so that has to wait."""
    if callback is None:
        return True
    depth = len(_running)
    try:
        _running.append(current_thread())
        callback(record)
    except kept as error:
        failures.setdefault(current_thread(), error)
        return False
    finally:
        del _running[depth:]
    return True


def around(command: Callable[[], None], record: Record, innermost: Sequence[Hook]) -> None:
    """Run a command inside the chain and some more hooks. The chain does not see its own work."""
    hooks = [*(() if _running else chain), *innermost]
    entered = []
    try:
        for hook in hooks:
            if _call(hook._before, record, Exception):
                entered.append(hook)
        command()
    finally:
        for hook in reversed(entered):
            _call(hook._after, record, BaseException)


def raise_failure() -> None:
    """Raise the first exception of a callback in this thread since the last call, if any."""
    if failures and (thread := current_thread()) in failures and thread not in _running:
        raise failures.pop(thread)
