"""Reductions: per thread, then per block, and at last over the blocks, by the one that ends last.

The order of the additions depends on the size of the grid alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from jitcore.backends.cuda import elementwise
from jitcore.backends.cuda.assembly import WARP, at, kind
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.scans import RECORD_BYTES
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.gpu import words


class Reductions:
    def __init__(self, context: Context) -> None:
        self.context, self.asm = context, context.asm
        self._totals = {
            value: [
                self._neutral(context.instrs[value])
                for _ in range(context.resources.lanes_per_thread)
            ]
            for value in context.kernel.find(Op.REDUCE)
        }
        if self._totals:
            self._board = self.asm.reserve_shared(8 * context.resources.warps)

    def _neutral(self, instr: Instr) -> str:
        return self.context.literal(
            instr.dtype, instr.dtype.encode(instr.attr[1].neutral(instr.dtype))
        )

    def _combine(self, instr: Instr, a: str, b: str) -> str:
        return elementwise.combine(self.asm, instr.attr[1].op, instr.dtype, a, b)

    def add(self, value: int, instr: Instr) -> None:
        terms = self.context.scalars[instr.args[0]]
        for total, term, active in zip(self._totals[value], terms, self.context.active):
            self.asm.assign(total, self._combine(instr, total, term), when=active)

    def _over_block(self, instr: Instr, total: str) -> str:
        context, asm, bits = self.context, self.asm, kind(instr.dtype)
        for distance in (16, 8, 4, 2, 1):
            total = self._combine(instr, total, asm.shuffle("bfly", total, distance))
        asm.sync_block()
        mine = asm.u32("mad.lo", context.warp, 8, self._board)
        asm.do(f"st.shared.{bits}", at(mine), total, when=asm.test("eq", context.seat, WARP - 1))
        asm.sync_block()
        places = (at(self._board, 8 * warp) for warp in range(context.resources.warps))
        totals = [context.load("shared", instr.dtype, place) for place in places]
        return functools.reduce(functools.partial(self._combine, instr), totals)

    def _partials(self, blocks: str) -> Iterator[tuple[int, Instr, str]]:
        records = RECORD_BYTES * len(self.context.kernel.find(Op.SCAN))
        first = self.asm.element(self.context.word(words.SCRATCH), blocks, records)
        for position, value in enumerate(self._totals):
            yield value, self.context.instrs[value], self.asm.element(first, blocks, 8 * position)

    def end(self) -> None:
        if not self._totals:
            return
        context, asm = self.context, self.asm
        block, blocks = asm.copy(context.block, "b32"), asm.copy("%nctaid.x", "b32")
        leader = context.leader()
        for value, instr, partials in self._partials(blocks):
            mine = functools.reduce(functools.partial(self._combine, instr), self._totals[value])
            total = self._over_block(instr, mine)
            context.store("global", instr.dtype, at(asm.element(partials, block, 8)), total, leader)
        asm.do("membar.gl")
        last = asm.test("eq", context.ticket(words.FINISHED), asm.u32("sub", blocks, 1), leader)
        with asm.only_if(asm.make("pred", "bar.red.or.pred", 0, last)):
            asm.do("membar.gl")
            for _, instr, partials in self._partials(blocks):
                total = self._neutral(instr)
                with asm.count(context.thread, blocks, context.resources.threads) as other:
                    address = at(asm.element(partials, other, 8))
                    partial = context.load("volatile.global", instr.dtype, address)
                    asm.assign(total, self._combine(instr, total, partial))
                result = at(context.word(context.words.address(instr.attr[0])))
                context.store("global", instr.dtype, result, self._over_block(instr, total), leader)
