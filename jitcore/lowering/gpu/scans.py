"""Running sums in a single pass over memory.

Each block sums its own lanes and publishes the total. It then looks back through the records of the
blocks before it, adding their totals, until it meets one that already knows its whole prefix.
"""

from __future__ import annotations

import itertools

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.code import U32, Shuffle
from jitcore.lowering.gpu import scalars, words
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.target import WARP
from jitcore.lowering.pointers import Pointer, Space

# A block's record is a 64-bit sum and one of these states. PTX keeps only 64 bits of an access
# together, so each half of the sum travels with the state. No state is written twice.
_UNKNOWN, _OWN_TOTAL, _PREFIX = range(3)


class Scans:
    """Lowers the SCANs of a kernel."""

    def __init__(self, context: Context) -> None:
        self.context, self.block = context, context.block
        self._count = self.block.warps * context.resources.lanes_per_thread  # Runs of 32 lanes.
        self._values = context.kernel.find(Op.SCAN)
        self.block.facts["scans"] = len(self._values)

    def begin(self) -> None:
        block = self.block
        if self._values:
            self._totals = block.shared(VarType.UInt64, self._count)
            self._offsets = block.shared(VarType.UInt64, self._count)
            self.context.number = block.in_order_of_start()

    def _exclusive(self, sums: Value) -> Value:
        """A warp's running sums, moved up by one lane."""
        return select(self.block.lane != 0, self.block.shuffle(sums, Shuffle.UP, 1), 0)

    def _publish(self, record: Pointer, amount: Value, state: int) -> None:
        """Store a sum and a state in the record of this block."""
        block = self.block
        (low, high), tag = block.regroup(amount, U32), block.index(state)
        tagged = block.regroup(block.pack((low, tag, high, tag)), record.dtype)
        record.store(tagged, block.lane == 0)

    def _read(self, record: Pointer, exists: Value, dtype: VarType) -> tuple[Value, Value]:
        """A record's sum and state. Before the first block, the prefix is 0."""
        low, state, high, other = self.block.regroup(record.load(2, exists), U32)
        state = select(exists, select(state == other, state, _UNKNOWN), _PREFIX)
        return self.block.regroup(self.block.pack((low, high)), dtype)[0], state

    def _look_back(self, value: int, total: Value) -> Value:
        """Publish this block's total, and return the sum of all lanes before it."""
        block, number, size = self.block, self.context.number, words.RECORD_WORDS
        records = block.pointer(words.SCRATCH, VarType.UInt64, Space.VOLATILE)
        records = records.step(block.blocks, size * self._values.index(value))
        self._publish(records.step(number, size), total, _OWN_TOTAL)
        found, distance = block.variable(total.like(0)), block.variable(block.lane + 1)
        with block.repeat(Vote.WARP) as further:
            back = distance.value
            with block.repeat(Vote.WARP) as again:
                theirs = records.step(number - back, size)
                amount, state = self._read(theirs, back <= number, total.dtype)
                again(block.any(state == _UNKNOWN, Vote.WARP))
            complete = block.ballot(state == _PREFIX)
            found.value += select(complete & (1 << block.lane) - 1 == 0, amount, 0)
            distance.value = back + WARP
            further(complete == 0)
        before = block.warp_reduce(Op.ADD, found.value)
        self._publish(records.step(number, size), before + total, _PREFIX)
        return before

    def _find_offsets(self, value: int, totals: Pointer, offsets: Pointer) -> None:
        """Give each run of 32 lanes the sum of all lanes before it. The first warp does this."""
        block, share = self.block, -(-self._count // WARP)
        wide = VarType.Float64 if totals.dtype.is_float else VarType.UInt64
        totals, offsets = (pointer.step(block.lane, share) for pointer in (totals, offsets))
        used = block.lane < self._count // share
        *within, own = itertools.accumulate(
            (totals + i).load(0, used).cast(wide) for i in range(share)
        )
        sums = block.warp_scan(own)
        base = self._look_back(value, block.shuffle(sums, Shuffle.FROM, WARP - 1))
        base += self._exclusive(sums)
        for i, offset in enumerate([base, *(base + part for part in within)]):
            (offsets + i).store(offset.cast(offsets.dtype), used)

    def scan(self, value: int, instr: Instr) -> None:
        context, block, (slot, exclusive) = self.context, self.block, instr.attr
        terms = zip(context.active, context.scalars[instr.args[0]])
        sums = [block.warp_scan(select(active, term, 0)) for active, term in terms]
        totals, offsets = self._totals.view(instr.dtype), self._offsets.view(instr.dtype)
        for i, total in enumerate(sums):
            (totals + block.warp + block.warps * i).store(total, block.lane == WARP - 1)
        with block.when(block.warp == 0, Vote.WARP):
            self._find_offsets(value, totals, offsets)
        for i, total in enumerate(sums):
            offset = (offsets + block.warp)[block.warps * i]
            result = offset + (self._exclusive(total) if exclusive else total)
            scalars.store(context, instr._replace(attr=slot), i, result)
