"""Reductions: per thread, then per block, and at last over the blocks, by the one that ends last.

The order of the additions depends on the size of the grid alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.gpu import words
from jitcore.lowering.gpu.block import Step
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.memory import Space

_AT_ONCE = 8  # Loads of partial results in a thread. The whole device waits for them.


def _combined(instr: Instr, terms: Iterable[Value]) -> Value:
    return functools.reduce(lambda a, b: a.apply(instr.attr[1].op, b), terms)


class Reductions:
    def __init__(self, context: Context) -> None:
        self.context, self.block = context, context.block
        lanes, values = range(context.resources.lanes_per_thread), context.kernel.find(Op.REDUCE)
        self._totals = {
            value: [self.block.variable(self._neutral(context.instrs[value])) for _ in lanes]
            for value in values
        }
        self._board = self.block.shared(VarType.UInt64, self.block.warps * bool(values))
        self.block.facts["reductions"] = len(values)

    def _neutral(self, instr: Instr) -> Value:
        return self.block.literal(instr.dtype, instr.attr[1].neutral(instr.dtype))

    def add(self, value: int, instr: Instr) -> None:
        terms = self.context.scalars[instr.args[0]]
        for total, term, active in zip(self._totals[value], terms, self.context.active):
            old = total.value
            total.value = select(active, _combined(instr, (old, term)), old)

    def _over_block(self, instr: Instr, total: Value) -> Value:
        block, board = self.block, self._board.view(instr.dtype)
        (board + block.warp).store(block.warp_reduce(instr.attr[1].op, total), block.lane == 0)
        return _combined(instr, (board[warp] for warp in range(block.warps)))

    def end(self) -> None:
        if not self._totals:
            return
        context, block, first = self.context, self.block, self.block.thread == 0
        records = words.RECORD_WORDS * len(context.kernel.find(Op.SCAN))
        scratch = block.pointer(words.SCRATCH, VarType.UInt64)
        partials = {
            value: scratch.step(block.blocks, records + position).view(context.instrs[value].dtype)
            for position, value in enumerate(self._totals)
        }
        for value, place in partials.items():
            mine = _combined(instr := context.instrs[value], (x.value for x in self._totals[value]))
            (place + context.number).store(self._over_block(instr, mine), first)
        with block.when(first):
            block.sync(Step.FENCE)
        last = first & (block.ticket(words.FINISHED) == block.blocks - 1)
        with block.when(block.any(last, Vote.BLOCK), Vote.BLOCK):
            block.sync(Step.FENCE)
            for value, place in partials.items():
                total = block.variable(neutral := self._neutral(instr := context.instrs[value]))
                with block.count(block.thread, block.blocks, _AT_ONCE * block.threads) as other:
                    start, found = place.view(space=Space.VOLATILE) + other, []
                    for step in range(0, _AT_ONCE * block.threads, block.threads):
                        exists = other + step < block.blocks
                        found.append(select(exists, (start + step).load(when=exists), neutral))
                    total.value = _combined(instr, (total.value, *found))
                result = block.buffer(instr.attr[0], instr.dtype)
                result.store(self._over_block(instr, total.value), first)
