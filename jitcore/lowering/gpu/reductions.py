"""Reductions: per thread, then per block, and at last over the blocks, by the one that ends last.

The order of the additions depends on the size of the grid alone.
"""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.axes import Sink
from jitcore.lowering.gpu import words
from jitcore.lowering.gpu.block import Step
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.pointers import Pointer, Space

_AT_ONCE = 8  # Loads of partial results in a thread. The whole device waits for them.


class Reductions:
    """Lowers the REDUCEs of a kernel."""

    def __init__(self, context: Context) -> None:
        self.context, self.block, block = context, context.block, context.block
        self._sinks = {x: Sink(block, context.instrs[x]) for x in context.kernel.find(Op.REDUCE)}
        self._totals = {value: block.variable(sink.neutral) for value, sink in self._sinks.items()}
        self._exchange = block.shared(VarType.UInt64, block.warps * bool(self._sinks))
        block.facts["reductions"] = len(self._sinks)

    def add(self, value: int) -> None:
        """Combine this round's lanes into the thread's total."""
        sink, total = self._sinks[value], self._totals[value]
        terms = self.context.scalars[sink.operand]
        total.value = sink.added(total.value, terms, self.context.active)

    def _over_block(self, sink: Sink, total: Value) -> Value:
        """Combine the totals of all threads of the block."""
        block, exchange = self.block, self._exchange.view(sink.dtype)
        (exchange + block.warp).store(block.warp_reduce(sink.op, total), block.lane == 0)
        return sink.combined(*(exchange[warp] for warp in range(block.warps)))

    def _over_grid(self, sink: Sink, partials: Pointer) -> Value:
        """Combine the partial results of all blocks."""
        block, total = self.block, self.block.variable(sink.neutral)
        with block.count(block.thread, block.blocks, _AT_ONCE * block.threads) as other:
            start, found = partials.view(space=Space.VOLATILE) + other, []
            for step in range(0, _AT_ONCE * block.threads, block.threads):
                exists = other + step < block.blocks
                found.append(select(exists, (start + step).load(when=exists), sink.neutral))
            total.value = sink.combined(total.value, *found)
        return self._over_block(sink, total.value)

    def end(self) -> None:
        """Store the block's partial results. The block that ends last combines them."""
        if not self._sinks:
            return
        context, block, first = self.context, self.block, self.block.thread == 0
        scratch, partials = block.pointer(words.SCRATCH, VarType.UInt64), {}
        records = words.RECORD_WORDS * len(context.kernel.find(Op.SCAN))
        for position, (value, sink) in enumerate(self._sinks.items(), records):
            partials[sink] = place = scratch.step(block.blocks, position).view(sink.dtype)
            (place + context.number).store(self._over_block(sink, self._totals[value].value), first)
        with block.when(first):
            block.sync(Step.FENCE)
        last = first & (block.ticket(words.FINISHED) == block.blocks - 1)
        with block.when(block.any(last, Vote.BLOCK), Vote.BLOCK):
            block.sync(Step.FENCE)
            for sink, place in partials.items():
                block.buffer(sink.slot, sink.dtype).store(self._over_grid(sink, place), first)
