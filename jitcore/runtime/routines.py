"""Launching a routine: a kernel that is one op with a program of its own, such as a sort."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Routine
from jitcore.ir.ops import Op
from jitcore.runtime import cache, commands
from jitcore.runtime.walk import code_of


def launch(
    device: Device,
    op: Op,
    dtype: VarType,
    attr: Routine,
    lanes: int,
    buffers: Sequence[Buffer],
    arguments: Sequence[int] = (),
) -> None:
    """Run a routine. The caller holds the lock, and calls `hooks.raise_failure` when it is done.

    Each `attr` has a program of its own, while the unsigned 64-bit `arguments` may vary.
    """
    code = code_of((Instr(op, dtype, 0, attr, ()),))
    program, _, source = cache.lookup(device, code, (), len(buffers), len(arguments))
    commands.launch(device, cache.Found(program, list(arguments), source), lanes, buffers)
