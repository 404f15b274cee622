"""Combining without atomics, in an array that the kernel reads as it writes it.

Back ends collect combining writes in private copies, or hand them to other threads, and a lane
would not find them in the array. But there, each lane has its elements to itself.
"""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op, ReduceOp


def combine_in_place(kernel: Kernel) -> Kernel:
    """Make each combining write to such an array a read and a plain write."""
    if not (gathered := kernel.gathered()):
        return kernel
    origins = kernel.origins()

    def expand(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value | None:
        is_owned = instr.op is Op.WRITE and origins[value] in gathered
        if not is_owned or instr.attr.combine is ReduceOp.Identity:
            return None
        (token, given, *address), plain = args, instr.attr._replace(combine=ReduceOp.Identity)
        old = builder.emit(Op.READ, instr.dtype, (token, *address), plain)
        token = builder.emit(Op.AFTER, instr.dtype, (token, old))
        new = old.apply(instr.attr.combine.op, given)
        return builder.emit(Op.WRITE, instr.dtype, (token, new, *address), plain)

    return rewrite(kernel, expand)
