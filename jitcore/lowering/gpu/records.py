"""Reading and writing several fields of a record with one instruction."""

from __future__ import annotations

import itertools

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp, Vote
from jitcore.ir.records import find_records, split_index, stride_of
from jitcore.lowering.gpu import neighbours
from jitcore.lowering.gpu.atomics import Atomics
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.warps import Write

_MAX_BYTES = 16
_MAX_PAIRED = 64  # Accesses in a loop.


class Records:
    """`pieces` has, for each access that is part of one, all fields in the order of addresses.

    A piece is read where its first field is met, and written where its last is. Two pieces that
    are partners, as `neighbours.py` explains, take their turn where the later one would.
    """

    def __init__(self, context: Context, atomics: Atomics) -> None:
        self.context, self.block, self.atomics = context, context.block, atomics
        self.pieces: dict[int, list[int]] = {}
        self._partners: dict[int, int] = {}
        unordered = {context.instrs[origin].attr for origin in context.private}
        for value, record in find_records(context.kernel, context.placement, unordered).items():
            if value not in self.pieces and self._has_vectors(context.instrs[value]):
                self._cut(record[record.index(value) :])

    def _has_vectors(self, instr: Instr) -> bool:
        if instr.attr.combine is ReduceOp.Identity:
            return instr.dtype.bits >= 16
        adds = (instr.attr.combine, instr.dtype) == (ReduceOp.Add, VarType.Float32)
        return adds and self.block.target.vector_atomics

    def _cut(self, fields: list[int]) -> None:
        """Take as many of the first fields as are aligned in every lane."""
        kernel, first = self.context.kernel, self.context.instrs[fields[0]]
        root, offset = split_index(kernel, first.args[-2])
        for count in 8, 4, 2:
            fits = count <= len(fields) and count * first.dtype.itemsize <= _MAX_BYTES
            if fits and offset % count == stride_of(kernel, root) % count == 0:
                self.pieces.update(dict.fromkeys(fields[:count], fields[:count]))
                return

    def _lead(self, value: int) -> int:
        """The field at which the piece of an access is read or written."""
        piece = self.pieces.get(value, [value])
        return max(piece) if self.context.instrs[value].op is Op.WRITE else min(piece)

    def plan_loop(self, scope: int) -> list[int]:
        """Find the partners in a rolled loop. Gives an order that starts all its reads at once."""
        context, instrs = self.context, self.context.instrs
        block = context.placement.blocks[scope]
        late: set[int] = set()  # What waits for a read, or has an effect.
        gathers = {value for value in block if instrs[value].op is Op.GATHER}
        for value in range(scope, block[-1] + 1):  # Inner regions included.
            op, *_, args = instrs[value]
            if op is Op.WRITE or not (late.isdisjoint(args) and gathers.isdisjoint(args)):
                late.add(value)
        reads = sorted(gathers - late)
        writes = [
            v for v in block if instrs[v].op is Op.WRITE and context.origins[v] in context.private
        ]
        kinds = {
            value: (context.origins[instrs[value].args[0]], len(self.pieces.get(value, ())))
            for value in reads + writes
            if value == self._lead(value) and instrs[value].dtype.bits >= 16
        }
        votes = [instrs[outer].attr for outer in context.placement.ancestry(scope)]
        if len(kinds) <= _MAX_PAIRED and None not in votes and Vote.THREAD not in votes:
            partners = neighbours.find_pairs(context.kernel, block, kinds)
            self.pieces |= {value: [value] for value in partners if value not in self.pieces}
            self._partners |= partners
        return sorted(block, key=lambda value: 2 if value in late else value in gathers)

    def _due(self, value: int) -> list[int]:
        """The leads of the pieces whose turn it is at an access."""
        leads = sorted({value, self._partners.get(value, value)})
        return leads if value == self._lead(value) == leads[-1] else []

    def _access(self, value: int, lane: int, values: list[Value]) -> Write:
        """That of a whole piece, given one field."""
        index, mask = (self.context.scalars[x][lane] for x in self.context.instrs[value].args[-2:])
        return Write(index - self.pieces[value].index(value), values, mask)

    def gather(self, value: int, instr: Instr) -> None:
        context, leads, count = self.context, self._due(value), len(self.pieces[value])
        memory = context.memory(instr.args[0])
        for lane in range(context.resources.lanes_per_thread if leads else 0):
            reads = [self._access(lead, lane, []) for lead in leads]
            reads = neighbours.trade_writes(self.block, reads) if len(leads) > 1 else reads
            found = [(memory + index).load(count * (count > 1), mask) for index, _, mask in reads]
            if len(leads) > 1:
                found = [record for (record,) in neighbours.trade(self.block, found[:1], found[1:])]
            for lead, record in zip(leads, found):
                for field, element in zip(self.pieces[lead], record):
                    context.scalars.setdefault(field, []).append(element)

    def write(self, value: int, instr: Instr) -> None:
        context, leads, writes = self.context, self._due(value), []
        for lead, lane in itertools.product(leads, range(context.resources.lanes_per_thread)):
            values = [context.instrs[field].args[1] for field in self.pieces[lead]]
            writes.append(self._access(lead, lane, [context.scalars[x][lane] for x in values]))
        if writes and instr.attr.combine is not ReduceOp.Identity:
            self.atomics.combine(value, instr.attr.combine, writes, paired=len(leads) > 1)
            return
        for index, fields, mask in writes:
            (context.memory(value) + index).store(self.block.pack(fields), mask)
