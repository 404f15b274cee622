"""Flags that steer tracing and launching. Each thread has its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from jitcore.ir.dtypes import Symbol
from jitcore.ir.ops import Precision


class JitFlag(Symbol):
    """The switches of `set_flag`."""

    Contract = "let `a * b + c` round once"
    Debug = "check `assert_true`, and let a bad index name the line that traced it"
    FastMath = "allow approximate instructions in what is traced from now on"
    Float32Products = "sum a Float16 matvec in float32 on tensor cores too"
    KernelFreezing = "let frozen functions record and replay, rather than run as they are"
    KernelHistory = "record launches for `kernel_history`"
    LaunchBlocking = "wait for each launch to finish"
    PrintIR = "print each kernel that is launched, before and after its passes"
    SymbolicLoops = "trace `while_loop` into the kernel, rather than launch each iteration"
    SymbolicConditionals = "trace `if_stmt` as a branch, rather than run both sides under masks"
    SymbolicCalls = "trace `switch` as branches, rather than run all targets under masks"
    SymbolicScope = "only to be read: whether a loop, a branch or a fragment is being traced"
    FreezingScope = "only to be read: whether a frozen function is being recorded"
    # Ported programs set these. No result depends on them, so they are remembered and ignored.
    CompressLoops, ConstantPropagation, ForceOptiX, MergeFunctions, OptimizeCalls = range(5)
    OptimizeLoops, PacketOps, ReuseIndices, ScatterReduceLocal, ValueNumbering = range(5, 10)
    ShaderExecutionReordering, SpillToSharedMemory = range(10, 12)
    LoopRecord, VCallRecord, Recording = SymbolicLoops, SymbolicCalls, SymbolicScope
    LoopOptimize, VCallOptimize, VCallDeduplicate = OptimizeLoops, OptimizeCalls, MergeFunctions


_DEFAULTS = {
    JitFlag.Contract,
    JitFlag.KernelFreezing,
    JitFlag.SymbolicLoops,
    JitFlag.SymbolicConditionals,
    JitFlag.SymbolicCalls,
}


class _Flags(threading.local):
    def __init__(self) -> None:
        self.set(frozenset(_DEFAULTS))

    def set(self, enabled: frozenset[JitFlag]) -> None:
        self.enabled = enabled
        # What tracing and launching consult every time is worked out here, once.
        self.contract = JitFlag.Contract in enabled
        self.debug = JitFlag.Debug in enabled
        self.traced = enabled - {JitFlag.KernelHistory, JitFlag.LaunchBlocking, JitFlag.PrintIR}
        self.observed = self.traced != enabled
        precision = Precision(0) if self.contract else Precision.UNFUSED
        if JitFlag.FastMath in enabled:
            precision |= Precision.APPROXIMATE
        self.precision = precision or None


flags = _Flags()


def flag(which: JitFlag, /) -> bool:
    """Whether a flag is set in this thread."""
    if not isinstance(which, JitFlag):
        raise TypeError(f"expected a JitFlag, got {which!r}")
    return which in flags.enabled


def set_flag(which: JitFlag, value: bool, /) -> None:
    """Set or clear a flag in this thread."""
    if flag(which) != bool(value):
        flags.set(flags.enabled ^ {which})


@contextlib.contextmanager
def scoped_set_flag(flag: JitFlag, value: bool = True) -> Iterator[None]:
    """Set or clear a flag for the length of a `with` block."""
    before = flag in flags.enabled
    set_flag(flag, value)
    try:
        yield
    finally:
        set_flag(flag, before)


class Setting:
    """Gives an attribute a value for the length of one `with` block. A generator would be slow."""

    __slots__ = ("name", "owner", "value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value

    def __enter__(self) -> None:
        before = getattr(self.owner, self.name)
        setattr(self.owner, self.name, self.value)
        self.value = before

    def __exit__(self, *_: object) -> None:
        setattr(self.owner, self.name, self.value)
