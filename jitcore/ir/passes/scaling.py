"""Applying the scales of outer products, and giving all that add to a matrix one orientation.

A scale may be outside the range of the Float16 vectors that tensor cores multiply. So a block
factors out its largest scale, the *unit*, and each lane applies only its own scale over that.
"""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.functions.floats import bits_of, from_bits
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes.cleanup import renumbered
from jitcore.ir.passes.predication import Voting

_SAME_EVERYWHERE = {Op.LITERAL, Op.ARGUMENT, Op.OPEN}
_TWICE_ONE = 0x7F000000  # Less the bits of a power of two, these are those of its reciprocal.


def _early(kernel: Kernel) -> Kernel:
    """Move each OUTER up to right after its operands, so that those are live for a shorter time."""
    times: list[tuple[int, int]] = []
    for value, (op, _, _, _, args) in enumerate(kernel.instrs):
        latest = max((times[arg][0] for arg in args), default=-1)
        moves = op is Op.OUTER or op in _SAME_EVERYWHERE or (op is Op.PACK and latest < 0)
        times.append((latest if moves else value, value))
    return renumbered(kernel, [value for _, value in sorted(times)])


def apply_scales(kernel: Kernel, voting: Voting) -> Kernel:
    """Multiply scales into the vectors. An OUTER that a whole block computes keeps a UNIT."""
    outers = [kernel.instrs[value] for value in kernel.find(Op.OUTER)]
    if not outers:
        return kernel
    kernel = _early(kernel)
    scaled = any(len(instr.args) > len(Op.OUTER.operands) for instr in outers)

    def apply(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value | None:
        if instr.op is not Op.OUTER:
            return None
        token, offset, a, b, *scales, mask = args
        units = []
        if scaled and a.dtype.narrow_range and voting(kernel, instr) is Vote.BLOCK:
            (scale,) = scales or [builder.literal(instr.dtype, 1)]
            units = [builder.emit(Op.UNIT, instr.dtype, (scale, mask))]
            a *= (scale * from_bits(_TWICE_ONE - bits_of(units[0]))).cast(a.dtype)
        elif scales:
            a = a.cast(instr.dtype) * scales[0]
        if a.dtype is not b.dtype and voting(kernel, instr) is Vote.BLOCK:
            a, b = a.cast(instr.dtype), b.cast(instr.dtype)
        matrix = instr.attr
        if matrix.rows.step < matrix.cols.step:
            # `A x` and `A^T x` then add to the same matrix, and can share its accumulators.
            a, b, matrix = b, a, matrix.transposed()
        return builder.copy(instr._replace(attr=matrix), (token, offset, a, b, *units, mask))

    return rewrite(kernel, apply)
