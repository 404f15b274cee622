"""Reading and writing the fields of a record together, with as few requests as can be."""

from __future__ import annotations

import itertools
import math

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp, Vote
from jitcore.ir.records import find_records, split_index, stride_of
from jitcore.lowering.gpu import neighbours, spreading
from jitcore.lowering.gpu.atomics import Atomics, Layout, arranged
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.warps import Write

_VECTOR_BYTES = 16
_MAX_FIELDS = 32  # Of a record that is written.
_MAX_PAIRED = 64  # Accesses in a loop.


class Records:
    """Lowers the accesses that are fields of a record.

    A *piece* is some fields that are accessed together. `pieces` has, for each such access, all
    fields of its piece in the order of their addresses. A piece is read where its first field is
    met, and written where its last is. Two pieces that are partners, as `neighbours.py` explains,
    are accessed where the later one would be.
    """

    def __init__(self, context: Context, atomics: Atomics) -> None:
        self.context, self.block, self.atomics = context, context.block, atomics
        self.pieces: dict[int, list[int]] = {}
        self._layouts: dict[int, Layout] = {}
        self._partners: dict[int, int] = {}
        unordered = {context.instrs[origin].attr for origin in context.private}
        records = find_records(context.kernel, context.placement, unordered, _MAX_FIELDS)
        for value, record in records.items():
            if value not in self.pieces:
                piece, layout = self._cut(record[record.index(value) :])
                if len(piece) > 1:
                    self.pieces.update(dict.fromkeys(piece, piece))
                    self._layouts.update(dict.fromkeys(piece, layout))

    def _has_vectors(self, instr: Instr) -> bool:
        """Whether the target can make this kind of access to several elements at once."""
        if instr.attr.combine is ReduceOp.Identity:
            return instr.dtype.bits >= 16
        adds = (instr.attr.combine, instr.dtype) == (ReduceOp.Add, VarType.Float32)
        return adds and self.block.target.vector_atomics

    def _aligned(self, first: Instr, fields: int) -> int:
        """How many fields one instruction can take in every lane."""
        root, offset = split_index(self.context.kernel, first.args[-2])
        stride, most = stride_of(self.context.kernel, root), _VECTOR_BYTES // first.dtype.itemsize
        count = math.gcd(stride, offset, most, 1 << fields.bit_length() - 1)
        return count if self._has_vectors(first) else 1

    def _cut(self, fields: list[int]) -> tuple[list[int], Layout]:
        """The piece that starts with the first of these fields."""
        context, first = self.context, self.context.instrs[fields[0]]
        count, is_read = self._aligned(first, len(fields)), first.op is Op.GATHER
        if count == len(fields) or (is_read and count > 1):
            return fields[:count], Layout.VECTOR
        # Where the lanes' records overlap, as in a stencil, they share their requests anyway.
        stride = stride_of(context.kernel, split_index(context.kernel, first.args[-2])[0])
        if stride >= len(fields) and context.has_whole_warps(fields[0]):
            return fields, Layout.SPREAD
        if is_read and not context.kernel.is_rolled(context.placement.scopes[fields[0]]):
            return fields, Layout.SINGLE
        return fields[:count], Layout.VECTOR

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
            if value == self._lead(value)
            and instrs[value].dtype.bits >= 16
            and self._layouts.get(value) is not Layout.SPREAD
        }
        if len(kinds) <= _MAX_PAIRED and context.has_whole_warps(scope):
            partners = neighbours.find_pairs(context.kernel, block, kinds)
            self.pieces |= {value: [value] for value in partners if value not in self.pieces}
            self._partners |= partners
        return sorted(block, key=lambda value: 2 if value in late else value in gathers)

    def _leads_at(self, value: int) -> list[int]:
        """The leads of the pieces that are read or written at this access."""
        leads = sorted({value, self._partners.get(value, value)})
        return leads if value == self._lead(value) == leads[-1] else []

    def _access(self, value: int, lane: int, values: list[Value]) -> Write:
        """The index and the mask of a whole piece in one lane, given one of its fields."""
        index, mask = (self.context.scalars[x][lane] for x in self.context.instrs[value].args[-2:])
        return Write(index - self.pieces[value].index(value), values, mask)

    def _load(self, value: int, read: Write) -> list[Value]:
        """Load a piece, given one of its fields."""
        memory = self.context.memory(self.context.instrs[value].args[0])
        count = len(self.pieces[value])
        layout, start = self._layouts.get(value, Layout.SINGLE), memory + read.at
        if layout is Layout.SPREAD:
            return spreading.load(self.block, memory, read, count)
        if layout is Layout.VECTOR:
            return [start.load(count, read.mask)]
        return [(start + field).load(when=read.mask) for field in range(count)]

    def gather(self, value: int, instr: Instr) -> None:
        """Lower a GATHER that is a field of a piece."""
        context, leads = self.context, self._leads_at(value)
        for lane in range(context.resources.lanes_per_thread if leads else 0):
            reads = [self._access(lead, lane, []) for lead in leads]
            reads = neighbours.trade_writes(self.block, reads) if len(leads) > 1 else reads
            found = [self._load(value, read) for read in reads]
            if len(leads) > 1:
                found = list(neighbours.trade(self.block, *found))
            for lead, parts in zip(leads, found):
                for field, element in zip(self.pieces[lead], itertools.chain(*parts)):
                    context.scalars.setdefault(field, []).append(element)

    def _store(self, value: int, writes: list[Write], layout: Layout) -> None:
        if self.context.instrs[value].attr.combine is not ReduceOp.Identity:
            self.atomics.combine(value, writes, layout)
            return
        for index, values, mask in arranged(self.block, writes, layout):
            element = self.block.pack(values) if len(values) > 1 else values[0]
            (self.context.memory(value) + index).store(element, mask)

    def write(self, value: int, instr: Instr) -> None:
        """Lower a WRITE that is a field of a piece."""
        context, leads, writes = self.context, self._leads_at(value), []
        for lead, lane in itertools.product(leads, range(context.resources.lanes_per_thread)):
            values = [context.instrs[field].args[1] for field in self.pieces[lead]]
            writes.append(self._access(lead, lane, [context.scalars[x][lane] for x in values]))
        layout = Layout.PAIRED if len(leads) > 1 else self._layouts.get(value, Layout.SINGLE)
        if writes and layout is Layout.SPREAD and context.origins[value] not in context.private:
            # Other threads write this lane's fields: after its earlier writes, and before later.
            self.block.barrier(Vote.WARP)
            self._store(value, writes, layout)
            self.block.barrier(Vote.WARP)
        elif writes:
            self._store(value, writes, layout)
