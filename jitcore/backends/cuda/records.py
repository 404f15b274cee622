"""Reading and writing two or four fields of a record with one instruction."""

from __future__ import annotations

from jitcore.backends.cuda.assembly import at, braces, kind
from jitcore.backends.cuda.atomics import Atomics
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import ReduceOp
from jitcore.ir.records import find_records, split_index, stride_of

_MAX_BYTES = 16


class Records:
    """`pieces` has, for each access that is part of one, all fields in the order of addresses."""

    def __init__(self, context: Context, atomics: Atomics) -> None:
        self.context, self.asm, self.atomics = context, context.asm, atomics
        self.pieces: dict[int, list[int]] = {}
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
        for count in 4, 2:
            fits = count <= len(fields) and count * first.dtype.itemsize <= _MAX_BYTES
            if fits and offset % count == stride_of(kernel, root) % count == 0:
                self.pieces.update(dict.fromkeys(fields[:count], fields[:count]))
                return

    def _indices(self, value: int) -> list[tuple[str, str]]:
        """The index of a piece and its mask in each of the thread's lanes, given one field."""
        indices, masks = map(self.context.scalars.__getitem__, self.context.instrs[value].args[-2:])
        position = self.pieces[value].index(value)
        return [(self.asm.u32("sub", index, position), mask) for index, mask in zip(indices, masks)]

    def gather(self, value: int, instr: Instr) -> None:
        """Read all fields where the first is met."""
        context, asm, piece, bits = self.context, self.asm, self.pieces[value], kind(instr.dtype)
        if value != min(piece):
            return
        base, name, lanes = context.scalar(instr.args[0]), f"ld.global.nc.v{len(piece)}.{bits}", []
        for index, mask in self._indices(value):
            address = at(asm.element(base, index, instr.dtype.itemsize))
            lanes.append(asm.make_many(bits, len(piece), name, address, when=mask))
        context.scalars.update(zip(piece, map(list, zip(*lanes))))

    def write(self, value: int, instr: Instr) -> None:
        """Write all fields where the last is met."""
        context, asm, piece, dtype = self.context, self.asm, self.pieces[value], instr.dtype
        if value != max(piece):
            return
        lanes = zip(*(context.scalars[context.instrs[field].args[1]] for field in piece))
        writes = [(i, list(fields), mask) for (i, mask), fields in zip(self._indices(value), lanes)]
        if instr.attr.combine is not ReduceOp.Identity:
            self.atomics.combine(context.origins[value], instr.attr.combine, writes)
            return
        for index, fields, mask in writes:
            address = at(asm.element(context.memory(value), index, dtype.itemsize))
            asm.do(f"st.global.v{len(piece)}.{kind(dtype)}", address, braces(fields), when=mask)
