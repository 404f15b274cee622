"""The block of 64-bit words through which a launch speaks to a kernel."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, ReduceOp

MAX_CHUNKS = 1025
"""Chunks of whole packets, and one more for a last packet that is partly filled."""
LOCKS = 64


class Field(IntEnum):
    """The words with which every job starts."""

    KERNEL = 0  # The address of the machine code.
    FAULT = 1  # The address of the record of a failed CHECK: its code, a and b.
    LANES = 2
    CHUNK = 3  # The lanes in a chunk.
    CHUNKS = 4
    THREADS = 5
    SCRATCH = 6  # The address of the first thread's scratch memory.
    STRIDE = 7  # The bytes from there to the next thread's.
    TAIL = 8  # The position of the addresses that the partly filled packet loads from.
    SPOOL = 9  # Where in scratch memory each SCAN has 8 bytes for each lane of a chunk.
    ON_POLL = 10  # A Python function that raises to stop the kernel. With 0 it runs to its end.


class Post(IntEnum):
    """The words of a pool that its kernels use. The first is the next chunk that nobody has."""

    POLL = 1  # The function (pool, thread), which tells whether to stop.
    KEEP_ORDER = 2  # The function (pool, thread, chunk), which does too, after the chunks before.
    LOCKS = 3  # The address of the locks, each on a line of its own.


class Layout(NamedTuple):
    """The words after the fields: each buffer's address, the arguments, and then these."""

    sized: list[int]  # The slots whose size follows.
    private: dict[int, ReduceOp]  # Then, for these slots, where in scratch a copy lies, or 0.

    @staticmethod
    def of(kernel: Kernel) -> Layout:
        origins = kernel.origins()
        combines: dict[int, set[ReduceOp]] = {}
        for value in kernel.find(Op.WRITE, Op.UPDATE):
            instr, origin = kernel.instrs[value], kernel.instrs[origins[value]]
            if origin.op is Op.OPEN:
                combine = instr.attr.combine if instr.op is Op.WRITE else ReduceOp.Identity
                combines.setdefault(origin.attr, set()).add(combine)
        indexed = [kernel.instrs[value].attr for value in kernel.find(Op.MEMORY, Op.OPEN)]
        is_routine = not kernel.find(Op.STORE, Op.REDUCE, Op.SCAN, Op.COMMIT)
        return Layout(
            list(range(kernel.buffers)) if is_routine else indexed,
            {
                slot: used.pop()
                for slot, used in combines.items()
                if len(used) == 1 and ReduceOp.Identity not in used
            },
        )
