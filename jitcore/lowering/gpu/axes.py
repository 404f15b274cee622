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

_TEAMS = 1024  # So many keep any device busy.
_LEAST_WORK, _MOST_WORK = 1 << 14, 1 << 16  # Elements of a team. The latter bounds rounding errors.


def longest_span(outer: int, size: int, inner: int) -> int:
    """How many rows of the middle axis one team reduces at most."""
    return min(max(outer * size * inner // _TEAMS, _LEAST_WORK), _MOST_WORK) // min(inner, WARP)


def _power_below(number: Value) -> Value:
    """The largest power of two that is at most this number, or 1."""
    return number.like(2**31) >> (number | 1).apply(Op.LZCNT)


class _Team:
    """The shape of the teams, and this thread's place among those of its block."""

    def __init__(self, block: Block, inner: Value, span: Value) -> None:
        self.block, self.width = block, inner.apply(Op.MIN, WARP)
        wanted = _power_below(select(inner == 1, (span // 4).apply(Op.MIN, WARP), span // 16))
        wanted = wanted.apply(Op.MAX, _power_below(span // 32))
        threads, line = block.index(block.threads), quotient(block.thread, self.width)
        self.height = wanted.apply(Op.MIN, quotient(threads, self.width))
        self.count = quotient(threads, self.height * self.width)
        self.number = quotient(block.thread, self.height * self.width)
        self.row, self.column = line - self.number * self.height, block.thread - line * self.width
        self._exchange = block.shared(VarType.UInt64, block.threads) + block.thread

    def _by_shuffles(self, sink: Sink, total: Variable) -> None:
        for distance in 16, 8, 4, 2, 1:
            with self.block.when(distance < self.height, Vote.BLOCK):
                other = self.block.shuffle(total.value, Shuffle.DOWN, distance)
                total.value = sink.combined(total.value, other)

    def _in_shared_memory(self, sink: Sink, total: Variable) -> None:
        block, left = self.block, self.block.variable(self.height)
        with block.repeat(Vote.BLOCK) as again:
            self._exchange.view(sink.dtype).store(total.value)
            kept = left.value + 1 >> 1
            distance = kept * self.width
            exists = (self.row + kept < left.value) & (block.thread + distance < block.threads)
            other = (self._exchange + distance).view(sink.dtype).load(when=exists)
            total.value = select(exists, sink.combined(total.value, other), total.value)
            left.value = kept
            again(kept > 1)

    def reduce(self, sink: Sink, total: Variable) -> None:
        """Give the first row of threads the totals of the columns."""
        self.block.either(
            (self.height == 1) | (self.width == 1) & (self.height <= WARP),
            lambda: self._by_shuffles(sink, total),
            lambda: self._in_shared_memory(sink, total),
            Vote.BLOCK,
        )


def reduce_axis(context: Context, compute: Callable[[], None]) -> None:
    """Write a kernel's loops. `compute` writes its body, for the lanes that the context has."""
    block, each = context.block, context.resources.lanes_per_thread
    instrs = [context.instrs[value] for value in context.kernel.find(Op.REDUCE_AXIS)]
    sinks = [Sink(block, instr) for instr in instrs]
    segments = Segments(block.word(LANES, U32), *map(context.scalar, instrs[0].args[1:]))
    inner, team = segments.inner, _Team(block, segments.inner, segments.span)
    tasks = segments.total * (across := pieces(inner, team.width))
    block.facts |= {"persistent": 1, "round": block.threads}
    with block.count(block.number, pieces(tasks, team.count), block.blocks, Vote.BLOCK) as number:
        task = number * team.count + team.number
        segment = quotient(task, across)
        column = (task - segment * across) * team.width + team.column
        exists = (team.number < team.count) & (task < tasks) & (column < inner)
        first, rows = segments.locate(segment)
        totals = [block.variable(sink.neutral) for sink in sinks]
        with block.count(0, segments.span, team.height * each, Vote.BLOCK) as done:
            own = [done + team.row + team.height * i for i in range(each)]
            context.lanes = [first + column + x * inner for x in own]
            context.active = [x < select(exists, rows, 0) for x in own]
            context.stride = team.height * inner
            compute()
            for sink, total in zip(sinks, totals):
                total.value = sink.added(total.value, context.scalars[sink.operand], context.active)
        for sink, total in zip(sinks, totals):
            team.reduce(sink, total)
            place = block.buffer(sink.slot, sink.dtype) + (segment * inner + column)
            place.store(total.value, exists & (team.row == 0))
