"""Taking the lanes in square tiles, where a kernel reads the columns of a matrix as its rows.

A warp that follows one row would touch 32 lines of memory with such a read, and use one element of
each. In a tile it takes 8 lanes from each of 4 rows, and its block uses all that it has touched.
"""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import words
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.context import Context

_ROWS = 32


def _tiled(block: Block, first: Value, length: Value) -> Value:
    """This thread's lane, in place of one of those from `first` on. The last rows stay in order."""
    columns = block.threads // _ROWS
    place = first + block.thread % columns * _ROWS + block.thread // columns
    start = place // _ROWS // length * length * _ROWS  # Of a band of rows.
    total, within = block.word(words.LANES, U32), place - start
    is_whole = (place < total) & ((total - start) // _ROWS >= length)
    return select(is_whole, start + within % _ROWS * length + within // _ROWS, place)


def assign_lanes(context: Context, first: Value, row: Instr | None) -> None:
    """Give each thread its lanes of a round: in tiles if there is a `row_length`, else in order."""
    block = context.block
    starts = range(0, block.threads * context.resources.lanes_per_thread, block.threads)
    if row is None:
        context.lanes = [first + block.thread + start for start in starts]
        return
    length = block.copy(row, ()) if row.op is Op.LITERAL else block.argument(row.attr, row.dtype)
    context.lanes, context.stride = [_tiled(block, first + start, length) for start in starts], None
