"""The public `flag`, which also answers where the calling code runs."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.autodiff import calls
from jitcore.runtime import commands
from jitcore.tracing import flags, regions
from jitcore.tracing.flags import JitFlag

_QUESTIONS: dict[JitFlag, Callable[[], bool]] = {
    JitFlag.SymbolicScope: lambda: regions.is_symbolic() or calls.is_tracing(),
    JitFlag.FreezingScope: lambda: commands.current.listener is not None,
}


def flag(which: JitFlag, /) -> bool:
    """Whether a flag is set in this thread."""
    return _QUESTIONS[which]() if which in _QUESTIONS else flags.flag(which)
