"""Indexed reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from jitcore.backends.llvm import formats, runs
from jitcore.backends.llvm.arithmetic import RULES
from jitcore.backends.llvm.fields import fields_of, interleave
from jitcore.backends.llvm.frame import Frame
from jitcore.backends.llvm.lanewise import Lanewise, plainly
from jitcore.backends.llvm.writer import SIZES, Arm, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp
from jitcore.ir.placement import Placement
from jitcore.ir.records import find_records
from jitcore.lowering.cpu.job import Field

_MAX_SHORTCUTS = 96
"""With more accesses than this, paths for regular indices would take too long to compile."""
_MAX_MERGED = 8  # Likewise for writes and `runs.py`.
_MAX_PREFETCHED, _AHEAD = 8, 4096  # Reads in a kernel, and bytes.


def _neutral(combine: ReduceOp, dtype: VarType) -> float:
    # Adding 0.0 would turn an untouched -0.0 into 0.0.
    return -0.0 if combine is ReduceOp.Add else combine.neutral(dtype)


class Memory:
    """Emits the accesses of one kernel. Each takes its value, its instruction and its operands."""

    def __init__(self, frame: Frame, placement: Placement) -> None:
        self.frame, self.code, self.width = frame, frame.code, frame.width
        self.origins = frame.kernel.origins()
        self._lanewise = Lanewise(frame)
        self._records = find_records(frame.kernel, placement, frame.layout.private)
        self._fields: dict[int, Reg] = {}  # Of records: read ahead, or yet to be written.
        self._shortcuts = len(frame.kernel.find(Op.GATHER, Op.READ, Op.WRITE)) <= _MAX_SHORTCUTS
        self._merges = len(frame.kernel.find(Op.WRITE)) <= _MAX_MERGED
        reads = {self._records.get(value, [value])[0] for value in frame.kernel.find(Op.GATHER)}
        self._prefetches = len(reads) <= _MAX_PREFETCHED
        self._locals: dict[int, int] = {}
        self._dtypes = {i.attr: i.dtype for i in frame.kernel.instrs if i.op is Op.OPEN}
        regions = {v for v in frame.kernel.find(Op.SCOPE) if not frame.kernel.is_rolled(v)}
        self._inner = {value for value, scope in enumerate(placement.scopes) if scope in regions}
        self._from_lane: set[int] = set()  # An index made of these may well be regular.
        for value, instr in enumerate(frame.kernel.instrs):
            computed = instr.op.elementwise or instr.op in (Op.PIN, Op.CHECK)
            if instr.op in (Op.LANE, Op.PARAM) or (computed and self._from_lane & set(instr.args)):
                self._from_lane.add(value)

    def _origin(self, value: int) -> Instr:
        return self.frame.kernel.instrs[self.origins[value]]

    def _locate(self, value: int, index: Reg) -> tuple[Reg, Reg]:
        """The address of the memory that an access names, and the element of each lane."""
        frame, instr = self.frame, self._origin(value)
        if instr.op is Op.LOCAL:
            lanes = self.code.sequence(range(self.width))
            return frame.local(self._locals[self.origins[value]]), index * self.width + lanes
        if instr.op is Op.OPEN and instr.attr in frame.layout.private:
            copy = frame.local(frame.private_offset(instr.attr))
            return self._has_copy(instr.attr).select(copy, frame.buffer(instr.attr)), index
        return frame.buffer(instr.attr), index

    def _is_regular(self, access: int) -> bool:
        return self.frame.kernel.instrs[access].args[-2] in self._from_lane

    def _row(self, value: int, index: Reg, mask: Reg, kind: str) -> Reg:
        """The address of one element of all lanes' local memory."""
        first = mask.any().select(index, 0) * self.width
        return self.frame.local(self._locals[self.origins[value]]).at(kind, first.resized("i64"))

    def _by_step(
        self, value: int, index: Reg, mask: Reg, regular: dict[int, Arm], otherwise: Arm
    ) -> list[Reg]:
        """`regular[step]` if all lanes are active and each index is that far above the last."""
        may_step = self._is_regular(value) or self._origin(value).op is Op.LOCAL
        if not (regular and self._shortcuts and may_step):
            return list(otherwise() or ())
        (step, arm), *others = regular.items()
        offsets = self.code.sequence([step * lane for lane in range(self.width)])
        steps = (index.test("eq", index.element(0) + offsets) & mask).all()
        if step:  # The indices of a huge array could wrap around.
            steps &= index.element(0).test("ule", 2**32 - step * self.width)
        return self.code.either(
            steps, arm, lambda: self._by_step(value, index, mask, dict(others), otherwise)
        )

    def local(self, value: int, instr: Instr, initial: Reg, mask: Reg) -> None:
        offset = self.frame.reserve(instr.attr * self.width * instr.dtype.itemsize)
        self._locals[value] = offset
        if self.frame.kernel.literal(instr.args[1]) == 0:
            return
        with self.code.count(instr.attr * self.width, self.width) as start:
            self.frame.store(self.frame.local(offset), start, instr.dtype, initial, self.width)

    def gather(self, value: int, instr: Instr, _: None, index: Reg, mask: Reg) -> Reg:
        self.origins[value] = self.origins[instr.args[0]]
        if value not in self._fields:
            record = self._records.get(value, [value])
            first = index + -record.index(value)
            self._fields.update(zip(record, self._read(value, first, mask, len(record))))
        return formats.from_memory(self._fields.pop(value), instr.dtype, self.frame.target)

    def _read(self, value: int, index: Reg, mask: Reg, count: int) -> list[Reg]:
        """The elements at `index`, and at the `count - 1` indices after it."""
        kind, width = formats.IN_MEMORY[self.frame.kernel.instrs[value].dtype], self.width
        if self._origin(value).op is Op.LOCAL and not index.width:
            return [mask.select(self._row(value, index, mask, kind).load(kind, width), 0)]
        base, index = self._locate(value, index)

        def load(length: int, times: int = count) -> list[Reg]:
            first = base.at(kind, index.element(0).resized("i64"))
            if self._prefetches and self._origin(value).op is Op.MEMORY:
                first.at("i8", _AHEAD).prefetch(length * SIZES[kind])
            return [first.at(kind, i).load(kind, length) for i in range(times)]

        def scattered() -> list[Reg]:
            fields: list[Reg] = []
            while left := count - len(fields):
                # As many fields as fill a word of 4 or 8 bytes are fetched as that word.
                sizes = [n for n in (4, 2) if n <= left and n * SIZES[kind] in (4, 8)] or [1]
                words = self._gather(base.at(kind, len(fields)), kind, index, mask, sizes[0])
                fields += fields_of(words.regrouped(kind), sizes[0])
            return fields

        if not index.width:
            zeros = [self.code.constant(kind, 0)] * count
            found = self.code.either(mask.any(), lambda: load(0), lambda: zeros)
            return [mask.select(field, 0) for field in found]
        regular: dict[int, Arm] = {
            count: lambda: fields_of(load(count * width, 1)[0], count),
            1: lambda: load(width),
        }

        def alike(element: Reg) -> list[Reg]:
            first = base.at(kind, element.resized("i64"))
            return [mask.select(first.at(kind, i).load(kind).splat(width), 0) for i in range(count)]

        return self._by_step(
            value,
            index,
            mask,
            regular,
            lambda: self._if_alike(value, index, mask, alike, scattered),
        )

    def _if_alike(
        self, value: int, index: Reg, mask: Reg, arm: Callable[[Reg], Any], otherwise: Arm
    ) -> list[Reg]:
        """`arm(element)` if some lanes are active, and all of those name that one element."""
        # Lanes that walk through a list together find their next index in one place.
        if not (self._shortcuts and (value in self._inner or self._is_regular(value))):
            return list(otherwise() or ())
        mask = mask.splat(self.width)
        element = mask.select(index, 0).fold(lambda a, b: a.intrinsic("umax", b))
        differs = index.test("ne", element) & mask
        is_alike = mask.any() & differs.bits().test("eq", 0)
        return self.code.either(is_alike, lambda: arm(element), otherwise)

    def _gather(self, base: Reg, kind: str, index: Reg, mask: Reg, count: int = 1) -> Reg:
        """The `count` elements from each index on, as one number."""
        size = SIZES[kind] * count
        word = kind if count == 1 else f"i{8 * size}"
        if not self.frame.target.gathers:
            return self._lanewise.gather(base, kind, index, mask, word)
        if size < 4:
            # Fetch the aligned word around the element, which lies in the same page.
            skew = base.to("ptrtoint", "i64") & 3
            byte = (index & 4 // size - 1) * size + skew.resized("i32")
            around = index.op("udiv", 4 // size) + byte.op("lshr", 2)
            words = self._gather(base.at("i8", skew * -1), "i32", around, mask)
            return words.op("lshr", (byte & 3) * 8).resized(kind)
        # The instruction takes signed indices, so they count from the middle of the range.
        addresses = base.at(kind, 2**31).at(kind, index.op("xor", 2**31))
        zero = self.code.constant(word, 0).splat(self.width)
        operands = addresses, self.code.constant("i32", 1), mask.splat(self.width), zero
        name = f"llvm.masked.gather.{zero.suffix}.{addresses.suffix}"
        return self.code.call(word, self.width, name, *operands)

    def write(self, value: int, instr: Instr, _: None, data: Reg, index: Reg, mask: Reg) -> None:
        record, dtype = self._records.get(value, [value]), instr.dtype
        self._fields[value] = formats.to_memory(data, dtype, self.frame.target)
        if value < max(record):
            return
        if self._origin(value).op is Op.LOCAL and not index.width:
            new = self._fields.pop(value).splat(self.width)
            row = self._row(value, index, mask, new.kind)
            row.store(mask.select(new, row.load(new.kind, self.width)))
            return
        base, index = self._locate(value, index + -record.index(value))
        fields, width = [self._fields.pop(part) for part in record], self.width
        combine, exclusive = instr.attr.combine, self._exclusive(value)

        def in_turn(mask: Reg, fields: list[Reg]) -> None:
            data = interleave(fields, width)
            self._lanewise.write(combine, dtype, exclusive, base, index, data, mask)

        def alike(element: Reg) -> None:
            """All lanes name one element, so the first one can write for them all."""
            first = self.code.sequence(range(width)).test("eq", 0)
            padded = [mask.select(x.splat(width), _neutral(combine, dtype)) for x in fields]
            totals = [x.fold(RULES[dtype.kind][combine.op]) for x in padded]
            data = interleave(totals, width)
            self._lanewise.write(combine, dtype, exclusive, base, element, data, first)

        def scattered() -> None:
            if combine is ReduceOp.Identity:
                in_turn(mask, fields)
            elif not index.width:
                alike(index)
            else:
                self._if_alike(value, index, mask, alike, apart)

        def apart() -> None:
            if self._merges:
                runs.write(RULES[dtype.kind][combine.op], index, mask, fields, in_turn)
            else:
                in_turn(mask, fields)

        def at_once(*packets: Reg) -> None:
            first = base.at(packets[0].kind, index.element(0).resized("i64"))
            for i, packet in enumerate(packets):
                plainly(combine, dtype, first.at(packet.kind, i), packet.splat(width))

        regular: dict[int, Arm] = {
            len(fields): lambda: at_once(interleave(fields, width)),
            1: lambda: at_once(*fields),
        }
        is_uniform = combine is not ReduceOp.Identity and not index.width
        safe = mask if combine is ReduceOp.Identity else mask & exclusive
        # In a loop, and in the adjoint of a branch above all, often no lane has anything to write.
        with self.code.when(mask.any()) if is_uniform or value in self._inner else nullcontext():
            self._by_step(value, index, safe, {} if is_uniform else regular, scattered)

    def increment(self, value: int, instr: Instr, _: None, index: Reg, mask: Reg) -> Reg:
        base, index = self._locate(value, index)
        return self._lanewise.increment(instr.dtype, self._exclusive(value), base, index, mask)

    def _exclusive(self, value: int) -> Reg:
        """Whether no other thread writes to the memory of an access."""
        frame, origin = self.frame, self._origin(value)
        if origin.op is Op.LOCAL:
            return self.code.constant("i1", 1)
        alone = frame.word(Field.THREADS).test("eq", 1)
        if origin.attr not in frame.layout.private:
            return alone
        return alone | frame.private_offset(origin.attr).test("ne", 0)

    def _has_copy(self, slot: int) -> Reg:
        """The first thread needs none: it has the target to itself until the others are merged."""
        return self.frame.private_offset(slot).test("ne", 0) & self.frame.thread.test("ne", 0)

    @contextmanager
    def _over_copy(self, slot: int) -> Iterator[tuple[Reg, Reg]]:
        frame, kind = self.frame, formats.IN_MEMORY[self._dtypes[slot]]
        copy, target = frame.local(frame.private_offset(slot)), frame.buffer(slot)
        with self.code.when(self._has_copy(slot)), self.code.count(frame.size(slot), 16) as start:
            yield copy.at(kind, start), target.at(kind, start)

    def _private(self) -> list[tuple[int, ReduceOp, VarType]]:
        private = self.frame.layout.private.items()
        return [(slot, op, self._dtypes[slot]) for slot, op in private if slot in self._dtypes]

    def clear_copies(self) -> None:
        for slot, combine, dtype in self._private():
            neutral = _neutral(combine, dtype)
            with self._over_copy(slot) as (copy, _):
                copy.store(self.code.constant(formats.IN_MEMORY[dtype], neutral).splat(16))

    def merge_copies(self) -> None:
        for slot, combine, dtype in self._private():
            with self._over_copy(slot) as (copy, target):
                plainly(combine, dtype, target, copy.load(formats.IN_MEMORY[dtype], 16))
