"""REDUCE_AXIS on a GPU. A team of threads reduces up to 32 adjacent columns of a segment.

Its threads form a matrix that moves down the segment, so that neighbours read adjacent elements.
The order of the additions depends on the shape alone.
"""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.axes import Segments, Sink, pieces, quotient
from jitcore.lowering.code import U32, Shuffle, Variable
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.target import WARP
from jitcore.lowering.gpu.words import LANES
from jitcore.lowering.memory import Pointer

_TEAMS = 1024  # So many keep any device busy.
_LEAST_WORK, _MOST_WORK = 1 << 14, 1 << 16  # Elements of a team. The latter bounds rounding errors.


def longest_span(outer: int, size: int, inner: int) -> int:
    return min(max(outer * size * inner // _TEAMS, _LEAST_WORK), _MOST_WORK) // min(inner, WARP)


def _power_below(number: Value) -> Value:
    return number.like(2**31) >> (number | 1).apply(Op.LZCNT)


def _over_team(
    block: Block,
    board: Pointer,
    sink: Sink,
    total: Variable,
    row: Value,
    height: Value,
    width: Value,
) -> None:
    """Give the first row of a team's threads the totals of its columns."""

    def by_shuffles() -> None:
        for distance in 16, 8, 4, 2, 1:
            with block.when(distance < height, Vote.BLOCK):
                other = block.shuffle(total.value, Shuffle.DOWN, distance)
                total.value = sink.combined(total.value, other)

    def in_shared_memory() -> None:
        left = block.variable(height)
        with block.repeat(Vote.BLOCK) as again:
            board.view(sink.dtype).store(total.value)
            kept = left.value + 1 >> 1
            exists = (row + kept < left.value) & (block.thread + kept * width < block.threads)
            other = (board + kept * width).view(sink.dtype).load(when=exists)
            total.value = select(exists, sink.combined(total.value, other), total.value)
            left.value = kept
            again(kept > 1)

    is_small = (height == 1) | (width == 1) & (height <= WARP)
    block.either(is_small, by_shuffles, in_shared_memory, Vote.BLOCK)


def reduce_axis(context: Context, compute: Callable[[], None]) -> None:
    """Write a kernel's loops. `compute` writes its body, for the lanes that the context has."""
    block, each = context.block, context.resources.lanes_per_thread
    instrs = [context.instrs[value] for value in context.kernel.find(Op.REDUCE_AXIS)]
    sinks = [Sink(block, instr) for instr in instrs]
    segments = Segments(block.word(LANES, U32), *map(context.scalar, instrs[0].args[1:]))
    _, _, inner, span = segments
    width = inner.apply(Op.MIN, WARP)
    wanted = _power_below(select(inner == 1, (span // 4).apply(Op.MIN, WARP), span // 16))
    wanted = wanted.apply(Op.MAX, _power_below(span // 32))
    height = wanted.apply(Op.MIN, quotient(width.like(block.threads), width))
    teams, team = (quotient(x, height * width) for x in (width.like(block.threads), block.thread))
    row = quotient(block.thread, width) - team * height
    across = pieces(inner, width)
    tasks = segments.total * across
    board = block.shared(VarType.UInt64, block.threads) + block.thread
    block.facts |= {"persistent": 1, "round": block.threads}
    with block.count(block.number, pieces(tasks, teams), block.blocks, Vote.BLOCK) as number:
        task = number * teams + team
        segment = quotient(task, across)
        column = (task - segment * across - quotient(block.thread, width)) * width + block.thread
        exists = (team < teams) & (task < tasks) & (column < inner)
        first, rows = segments.locate(segment)
        totals = [block.variable(sink.neutral) for sink in sinks]
        with block.count(0, span, height * each, Vote.BLOCK) as done:
            own = [done + row + height * i for i in range(each)]
            context.lanes = [first + column + x * inner for x in own]
            context.active = [x < select(exists, rows, 0) for x in own]
            context.stride = height * inner
            compute()
            for sink, total in zip(sinks, totals):
                terms = zip(context.active, context.scalars[sink.operand])
                found = sink.combined(*[select(*term, sink.neutral) for term in terms])
                total.value = sink.combined(total.value, found)
        for sink, total in zip(sinks, totals):
            _over_team(block, board, sink, total, row, height, width)
            place = block.buffer(sink.slot, sink.dtype) + (segment * inner + column)
            place.store(total.value, exists & (row == 0))
