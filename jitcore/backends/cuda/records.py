"""Reading and writing several fields of a record with one instruction."""

from __future__ import annotations

import itertools

from jitcore.backends.cuda import neighbours
from jitcore.backends.cuda.assembly import at, braces, kind
from jitcore.backends.cuda.atomics import Atomics
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp, Vote
from jitcore.ir.records import find_records, split_index, stride_of

_MAX_BYTES = 16
_MAX_PAIRED = 64  # Accesses in a loop.


class Records:
    """`pieces` has, for each access that is part of one, all fields in the order of addresses.

    A piece is read where its first field is met, and written where its last is. Two pieces that
    are partners, as `neighbours.py` explains, take their turn where the later one would.
    """

    def __init__(self, context: Context, atomics: Atomics) -> None:
        self.context, self.asm, self.atomics = context, context.asm, atomics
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
        return adds and self.context.target.vector_atomics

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

    def _place(self, value: int, lane: int) -> tuple[str, str]:
        """The index of a piece and its mask, given one field."""
        index, mask = (self.context.scalars[x][lane] for x in self.context.instrs[value].args[-2:])
        position = self.pieces[value].index(value)
        return self.asm.u32("sub", index, position) if position else index, mask

    def _read(self, instr: Instr, count: int, index: str, mask: str) -> list[str]:
        """Float16 fields come two to a register."""
        asm, (bits, count) = self.asm, _as_words(instr.dtype, count)
        address = at(asm.element(self.context.scalar(instr.args[0]), index, instr.dtype.itemsize))
        name = f"ld.global.nc{f'.v{count}' * (count > 1)}.{bits}"
        return asm.make_many(bits, count, name, address, when=mask)

    def gather(self, value: int, instr: Instr) -> None:
        asm, leads, count = self.asm, self._due(value), len(self.pieces[value])
        for lane in range(self.context.resources.lanes_per_thread if leads else 0):
            places = [self._place(lead, lane) for lead in leads]
            if len(leads) == 1:
                found = [self._read(instr, count, *places[0])]
            else:
                a, b = (self._read(instr, count, *x) for x in neighbours.trade_places(asm, places))
                found = list(neighbours.trade(asm, a, b))
            for lead, fields in zip(leads, found):
                if len(fields) < count:
                    fields = [
                        x for word in fields for x in asm.make_many("b16", 2, "mov.b32", word)
                    ]
                for field, register in zip(self.pieces[lead], fields):
                    self.context.scalars.setdefault(field, []).append(register)

    def write(self, value: int, instr: Instr) -> None:
        context, asm, dtype, leads = self.context, self.asm, instr.dtype, self._due(value)
        writes = []
        for lead, lane in itertools.product(leads, range(context.resources.lanes_per_thread)):
            values = [context.instrs[field].args[1] for field in self.pieces[lead]]
            index, mask = self._place(lead, lane)
            writes.append((index, [context.scalars[each][lane] for each in values], mask))
        if writes and instr.attr.combine is not ReduceOp.Identity:
            self.atomics.combine(value, instr.attr.combine, writes, paired=len(leads) > 1)
            return
        for index, fields, mask in writes:
            address = at(asm.element(context.memory(value), index, dtype.itemsize))
            asm.do(f"st.global.v{len(fields)}.{kind(dtype)}", address, braces(fields), when=mask)


def _as_words(dtype: VarType, count: int) -> tuple[str, int]:
    return ("b32", count // 2) if dtype.bits == 16 and count > 1 else (kind(dtype), count)
