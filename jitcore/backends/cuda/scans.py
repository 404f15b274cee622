"""Running sums in a single pass over memory.

Each block sums its own lanes and publishes the total. It then looks back through the records of the
blocks before it, adding their totals, until it meets one that already knows its whole prefix.
CUDA may start blocks in any order, so they number themselves as they start: then none waits for a
block that cannot run.
"""

from __future__ import annotations

import itertools

from jitcore.backends.cuda import elementwise, scalars
from jitcore.backends.cuda.assembly import ALL_LANES, WARP, at, braces, kind
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.gpu import words

RECORD_BYTES = 16
"""A block's record is a 64-bit sum and its state. The launch zeroes it. PTX keeps only 64 bits of
an access together, so each half of the sum travels with the state. No state is written twice."""
_UNKNOWN, _OWN_TOTAL, _PREFIX = range(3)


class Scans:
    def __init__(self, context: Context) -> None:
        self.context, self.asm = context, context.asm
        resources = context.resources
        self._count = resources.warps * resources.lanes_per_thread  # Runs of 32 lanes in a block.
        self._values = context.kernel.find(Op.SCAN)
        if self._values:
            self._board = self.asm.reserve_shared(8 * max(self._count, WARP))

    def begin(self) -> None:
        if not self._values:
            return
        context, asm = self.context, self.asm
        place = at(asm.reserve_shared(4))
        asm.do("st.shared.b32", place, context.ticket(words.STARTED), when=context.leader())
        asm.sync_block()
        context.block = context.load("shared", VarType.UInt32, place)

    def _add(self, dtype: VarType, a: str, b: str) -> str:
        return elementwise.combine(self.asm, Op.ADD, dtype, a, b)

    def _over_warp(self, dtype: VarType, term: str) -> str:
        asm, total = self.asm, self.asm.copy(term)
        for distance in (1, 2, 4, 8, 16):
            below = asm.shuffle("up", total, distance)
            exists = asm.test("ge", self.context.seat, distance)
            asm.assign(total, self._add(dtype, below, total), when=exists)
        return total

    def _exclusive(self, sums: str) -> str:
        asm = self.asm
        return asm.select(asm.test("ne", self.context.seat, 0), asm.shuffle("up", sums, 1), 0)

    def _publish(self, record: str, amount: str, state: int) -> None:
        asm, tag = self.asm, self.asm.copy(state, "b32")
        halves = braces(asm.from_words("b64", [half, tag]) for half in asm.to_words(amount))
        first = asm.test("eq", self.context.seat, 0)
        asm.do("st.volatile.global.v2.b64", record, halves, when=first)

    def _read(self, record: str, exists: str) -> tuple[str, str]:
        """A record's sum and state. Before the first block, the prefix is 0."""
        asm = self.asm
        halves = asm.make_many("b64", 2, "ld.volatile.global.v2.b64", record, when=exists)
        (low, state), (high, other) = map(asm.to_words, halves)
        state = asm.select(asm.test("eq", state, other), state, _UNKNOWN)
        return asm.from_words("b64", [low, high]), asm.select(exists, state, _PREFIX)

    def _look_back(self, value: int, dtype: VarType, total: str) -> str:
        """Publish this block's total, and return the sum of all lanes before it."""
        context, asm = self.context, self.asm
        block, blocks = context.block, asm.copy("%nctaid.x", "b32")
        start = RECORD_BYTES * self._values.index(value)
        records = asm.element(context.word(words.SCRATCH), blocks, start)
        mine = at(asm.element(records, block, RECORD_BYTES))
        self._publish(mine, total, _OWN_TOTAL)
        found, distance = asm.copy(0, "b64"), asm.u32("add", context.seat, 1)
        head = asm.label()
        theirs = at(asm.element(records, asm.u32("sub", block, distance), RECORD_BYTES))
        amount, state = self._read(theirs, asm.test("le", distance, block))
        unknown, complete = (asm.test("eq", state, each) for each in (_UNKNOWN, _PREFIX))
        asm.do("bra", head, when=asm.make("pred", "vote.sync.any.pred", unknown, ALL_LANES))
        completes = asm.make("b32", "vote.sync.ballot.b32", complete, ALL_LANES)
        nearer = asm.u32("and", completes, asm.copy("%lanemask_lt", "b32"))
        asm.assign(found, self._add(dtype, found, amount), when=asm.test("eq", nearer, 0))
        asm.do("add.u32", distance, distance, WARP)
        asm.do("bra", head, when=asm.test("eq", completes, 0))
        before = asm.shuffle("idx", self._over_warp(dtype, found), WARP - 1)
        self._publish(mine, self._add(dtype, before, total), _PREFIX)
        return before

    def _offsets(self, value: int, dtype: VarType) -> None:
        """The first warp replaces each total on the board with the sum of all before it."""
        context, asm, share = self.context, self.asm, -(-self._count // WARP)
        wide = VarType.Float64 if dtype.is_float else VarType.UInt64
        first = asm.u32("mad.lo", context.seat, 8 * share, self._board)
        used = asm.test("lt", context.seat, self._count // share)
        totals = [context.load("shared", dtype, at(first, 8 * i), used) for i in range(share)]
        widened = [elementwise.convert(asm, total, dtype, wide) for total in totals]
        *within, own = itertools.accumulate(widened, lambda a, b: self._add(wide, a, b))
        sums = self._over_warp(wide, own)
        before = self._look_back(value, wide, asm.shuffle("idx", sums, WARP - 1))
        base = self._add(wide, before, self._exclusive(sums))
        for i, offset in enumerate([base, *(self._add(wide, base, part) for part in within)]):
            context.store(
                "shared", dtype, at(first, 8 * i), elementwise.convert(asm, offset, wide, dtype)
            )

    def scan(self, value: int, instr: Instr) -> None:
        context, asm, dtype, (slot, exclusive) = self.context, self.asm, instr.dtype, instr.attr
        terms = zip(context.active, context.scalars[instr.args[0]])
        sums = [self._over_warp(dtype, asm.select(active, term, 0)) for active, term in terms]
        mine, last = (
            asm.u32("mad.lo", context.warp, 8, self._board),
            asm.test("eq", context.seat, WARP - 1),
        )
        places = [at(mine, 8 * context.resources.warps * i) for i in range(len(sums))]
        if value != self._values[0]:
            asm.sync_block()
        for place, total in zip(places, sums):
            asm.do(f"st.shared.{kind(dtype)}", place, total, when=last)
        asm.sync_block()
        with asm.only_if(asm.test("eq", context.warp, 0)):
            self._offsets(value, dtype)
        asm.sync_block()
        for lane, (place, total) in enumerate(zip(places, sums)):
            offset = context.load("shared", dtype, place)
            result = self._add(dtype, offset, self._exclusive(total) if exclusive else total)
            scalars.RULES[Op.STORE](context, instr._replace(attr=slot), lane, result)
