"""The level of the `jitcore` logger, and marks on a profiler's timeline."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
from collections.abc import Iterator
from enum import IntEnum


class LogLevel(IntEnum):
    """How much the logger `jitcore` reports, from nothing to everything."""

    Disable = 0
    Error = 1
    Warn = 2
    Info = 3
    InfoSym = 4
    Debug = 5
    Trace = 6


_LEVELS = dict(zip(LogLevel, (100, logging.ERROR, logging.WARNING, logging.INFO, 15, 10, 1)))
_logger = logging.getLogger("jitcore")


def log_level() -> LogLevel:
    """The most detailed level that is reported."""
    return max(x for x in LogLevel if not x or _LEVELS[x] >= _logger.getEffectiveLevel())


def set_log_level(level: LogLevel, /) -> None:
    """Set the level. If `logging` is not set up, messages go to standard error from now on."""
    _logger.setLevel(_LEVELS[LogLevel(level)])
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())


def profile_mark(message: str, /) -> None:
    """Mark this moment for Nsight. Without the package `nvtx` it does nothing."""
    if importlib.util.find_spec("nvtx"):
        importlib.import_module("nvtx").mark(message)


@contextlib.contextmanager
def profile_range(message: str, /) -> Iterator[None]:
    """Mark the time of a `with` block for Nsight. Without the package `nvtx` it does nothing."""
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("nvtx"):
            stack.enter_context(importlib.import_module("nvtx").annotate(message))
        yield


def profile_enable() -> contextlib.AbstractContextManager[None]:
    """A `profile_range` named "profile_enable", to which Nsight's options can limit a capture."""
    return profile_range("profile_enable")
