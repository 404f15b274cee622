"""Whether a kernel reads the columns of a matrix as its rows, and so should go tile by tile."""

from __future__ import annotations

from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op

_GAIN = 6  # A transposed read gains as much from tiles as so many other accesses lose.


def row_length(kernel: Kernel) -> Instr | None:
    """The literal or the argument that says how long the rows are, if tiles are worth it."""
    hints, instrs = kernel.find(Op.TRANSPOSED), kernel.instrs
    if not hints or kernel.find(Op.SCAN, Op.MATVEC, Op.OUTER):
        return None
    indices = [instrs[instrs[read].args[1]] for read in kernel.find(Op.GATHER)]
    transposed = sum(hint in index.args for index in indices for hint in hints)
    others = len(indices) - transposed + len(kernel.find(Op.LOAD, Op.STORE, Op.WRITE))
    length = instrs[instrs[hints[0]].args[1]]
    return (
        length if others < _GAIN * transposed and length.op in (Op.LITERAL, Op.ARGUMENT) else None
    )
