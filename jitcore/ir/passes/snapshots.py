"""Making the snapshots of local memory that a kernel reads, and dropping all others.

The trace offers more than most kernels need, for the sake of derivatives: a snapshot before each
region, and a count before each read. Both hang on an optional AFTER, which keeps nothing alive.
"""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import OPTIONAL, Access, Op
from jitcore.ir.passes.cleanup import live_values, renumbered

_UNCHECKED = Access(checked=False)


def _is_optional(instr: Instr) -> bool:
    return instr.op is Op.AFTER and instr.attr == OPTIONAL


def _detached(kernel: Kernel, kept: set[int]) -> Kernel:
    """The kernel in which an optional AFTER waits for its own token, unless its event is `kept`."""
    instrs = [
        x._replace(args=x.args[:1] * 2) if _is_optional(x) and x.args[1] not in kept else x
        for x in kernel.instrs
    ]
    return kernel._replace(instrs=tuple(instrs))


def _copy(builder: Builder, size: int, count: int, token: Value, parent: Value) -> Value:
    """New memory of `size` elements, the first `count` of which a loop reads from `token`."""
    dtype, always = token.dtype, builder.literal(VarType.Bool, True)
    memory = builder.emit(Op.LOCAL, dtype, (builder.literal(dtype, 0), always.like(False)), size)
    scope = builder.emit(Op.SCOPE, VarType.Bool, (always, parent))
    index = builder.inside(Op.PARAM, scope, builder.literal(VarType.UInt32, 0))
    element = builder.emit(Op.READ, dtype, (token, index, scope), _UNCHECKED)
    written = builder.emit(Op.WRITE, dtype, (memory, element, index, scope), _UNCHECKED)
    loop = builder.region(scope, index + 1 < count, [index], [index + 1], [written])
    return builder.emit(Op.AFTER, dtype, (written, loop))


def take_snapshots(kernel: Kernel) -> Kernel:
    """The same kernel without a SNAPSHOT or an optional AFTER."""
    if not any(x.op is Op.SNAPSHOT or _is_optional(x) for x in kernel.instrs):
        return kernel
    live = live_values(_detached(kernel, set()))
    kernel = renumbered(
        _detached(kernel, live.intersection(kernel.find(Op.SNAPSHOT))), sorted(live)
    )
    origins = kernel.origins()

    def expand(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value | None:
        if instr.op is Op.SNAPSHOT:
            source = kernel.instrs[origins[instr.args[0]]]
            return _copy(builder, instr.attr, min(instr.attr, source.attr), *args)
        if not _is_optional(instr):
            return None
        is_detached = instr.args[0] == instr.args[1]
        return args[0] if is_detached else builder.emit(Op.AFTER, instr.dtype, args)

    return rewrite(kernel, expand)
