"""Indexed reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.ir.records import MAX_STRIDE, find_records, split_index, stride_of
from jitcore.lowering.code import U32, Arm
from jitcore.lowering.cpu import copies, lanewise, patterns
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.fields import fields_of, interleave
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.lanewise import Action
from jitcore.lowering.cpu.lines import Line, Lines
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.patterns import Pattern
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.sinks import store_packets
from jitcore.lowering.cpu.worker import BYTE, Worker
from jitcore.lowering.memory import Pointer
from jitcore.lowering.warps import Write

_MAX_SHORTCUTS = 96
"""With more accesses than this, paths for regular indices would take too long to compile."""
_MAX_UNROLLED = 16  # Likewise for records that take a load in each lane.
_MAX_MERGED = 8  # Likewise for writes and the merging of their runs.
_MAX_PREFETCHED, _AHEAD = 2, 4096  # Reads in a kernel, and bytes.
_MAX_SKIPPED = 8  # The step up to which loading all elements is faster than gathering some.


def _to_stored(value: Value) -> Value:
    dtype = copies.stored(value.dtype)
    return value.cast(dtype) if value.dtype is VarType.Bool else value.bitcast(dtype)


def _from_stored(value: Value, dtype: VarType) -> Value:
    return value != 0 if dtype is VarType.Bool else value.bitcast(dtype)


def _gather(code: Worker, base: Pointer, index: Value, mask: Value, count: int = 1) -> Value:
    """The `count` elements from each index on, as one number."""
    size = base.dtype.itemsize * count
    word = base.dtype if count == 1 else sized("u", 8 * size)
    if not code.target.gathers:
        read, alone = Action(None, 1, writes=False, reads=True), code.literal(VarType.Bool, True)
        return lanewise.access(code, read, base, index, [code.literal(word, 0)], mask, alone)
    if size >= 4:
        return (base + index).view(word).load(code.width, mask)
    # Fetch the aligned word around the element, which lies in the same page.
    skew = code.flat(base).address.cast(U32) & 3
    byte = index % (4 // size) * size + skew
    aligned = (base.view(BYTE) + -skew.cast(VarType.Int64)).view(U32)
    words = _gather(code, aligned, index // (4 // size) + (byte >> 2), mask)
    return (words >> (byte & 3) * 8).cast(word)


def _load_each(code: Worker, base: Pointer, index: Value, mask: Value, count: int) -> list[Value]:
    """A load for each lane, of up to 16 bytes. That beats a gather for each field."""
    side, safe = 1 << (count - 1).bit_length(), select(mask, index, 0)

    def load() -> list[Value]:
        records = [(base + at).load(count * (count > 1)) for at in safe]
        if count < side:
            records = [
                code.permute(x, x, [*range(count), *[count - 1] * (side - count)]) for x in records
            ]
        return transposed(code, [code.pack(records[i::side]) for i in range(side)])[:count]

    fields = code.either(code.any(mask), load, lambda: [code.full(base.dtype, code.width)] * count)
    return [select(mask, field, 0) for field in fields]


def _gather_records(
    code: Worker, base: Pointer, index: Value, mask: Value, count: int, unrolled: bool
) -> list[Value]:
    """As many fields as fill a word of 4 or 8 bytes are fetched as that word."""
    fields: list[Value] = []
    itemsize = base.dtype.itemsize
    while left := count - len(fields):
        if unrolled and itemsize >= 4 and (left * itemsize > 8 or not code.target.gathers):
            fields += _load_each(code, base + len(fields), index, mask, min(left, 16 // itemsize))
            continue
        size = next((n for n in (4, 2) if n <= left and n * itemsize in (4, 8)), 1)
        words = _gather(code, base + len(fields), index, mask, size)
        fields += fields_of(code, code.regroup(words, base.dtype), size)
    return fields


def _load_records(code: Worker, first: Pointer, step: int, count: int) -> list[Value]:
    """The fields of records that lie `step` elements apart, from the lowest one on."""
    width = code.width
    if step > 0:
        blocks = [(first + i).load(step * width) for i in range(0, count, step)]
        return [field for block in blocks for field in fields_of(code, block, step)][:count]
    if step == 0:
        return [code.splat(first[i], width) for i in range(count)]
    fields = _load_records(code, first, -step, count)
    return [code.permute(field, field, reversed(range(width))) for field in fields]


class _Adjacent(NamedTuple):
    """If it `holds`, the active lanes access the elements from `place` on, or else none does."""

    holds: Value
    place: Pointer
    condition: Value  # Whether they do.


class Accesses:
    """Lowers the accesses of one kernel. Each takes its value, its instruction and its operands."""

    packet: Packet
    lines: Lines

    def __init__(self, code: Worker, plan: Plan) -> None:
        self.code, self.plan, kernel = code, plan, plan.kernel
        self._records = find_records(kernel, plan.placement, code.layout.private, MAX_STRIDE)
        self._fields: dict[int, Value] = {}  # Of records: read ahead, or yet to be written.
        self._shortcuts = len(kernel.find(Op.GATHER, Op.READ, Op.WRITE)) <= _MAX_SHORTCUTS
        self._merges = len(kernel.find(Op.WRITE)) <= _MAX_MERGED
        reads = {self._records.get(value, [value])[0] for value in kernel.find(Op.GATHER)}
        self._prefetches = len(reads) <= _MAX_PREFETCHED
        self._unrolls = len(reads) <= _MAX_UNROLLED
        self._locals: dict[int, Pointer] = {}

    def size(self, origin: Instr) -> Value:
        is_local = origin.op is Op.LOCAL
        return self.code.literal(U32, origin.attr) if is_local else self.code.size(origin.attr)

    def local(self, value: int, instr: Instr, initial: Value, mask: Value) -> None:
        """Per-lane memory has a packet for each element."""
        code, width = self.code, self.code.width
        self._locals[value] = memory = code.scratch(copies.stored(instr.dtype), instr.attr * width)
        if mask.bits != 0:
            with code.count(0, instr.attr * width, width) as start:
                (memory + start).store(code.splat(_to_stored(initial), width))

    def _locate(self, access: int, index: Value) -> tuple[Pointer, Value]:
        """The memory that an access names, and the element of each lane."""
        code, origin = self.code, self.plan.origin(access)
        if origin.op is Op.LOCAL:
            return self._local(access), index * code.width + code.lane
        return copies.target(code, origin), index

    def _local(self, access: int) -> Pointer:
        return self._locals[self.plan.origins[self.plan.kernel.instrs[access].args[0]]]

    def _row(self, access: int, index: Value, mask: Value) -> Pointer:
        """One element of all lanes' local memory."""
        return self._local(access).step(select(self.code.any(mask), index, 0), self.code.width)

    def _line(self, access: int) -> Line | None:
        """That of the index of a record's first field."""
        line = self.lines.get(self.plan.kernel.instrs[access].args[-2])
        if line is None or self.plan.origin(access).op is Op.LOCAL:
            return None
        return line._replace(origin=line.origin - self._records.get(access, [access]).index(access))

    def _step(self, access: int) -> int | None:
        """The likely distance between the elements of neighbouring lanes."""
        if self.plan.origin(access).op is Op.LOCAL:
            return 1 if self._shortcuts else None
        if line := self._line(access):
            return 1 if line.step is None else line.step
        if self._shortcuts and (step := self.plan.step(access)) is not None:
            return step
        # Lanes that walk through a list together find their next index in one place.
        return 0 if self._shortcuts and self.plan.diverges(access) else None

    def _patterns(self, access: int, index: Value, mask: Value, step: int) -> list[Pattern]:
        code, is_local = self.code, self.plan.origin(access).op is Op.LOCAL
        if line := self._line(access):
            return [Pattern(line.rises_by(step), (line.at(self.packet.start),))]
        if self.plan.diverges(access):
            return patterns.among_active(code, index, step, mask)
        return patterns.among_all(code, index, step)[: 2 if abs(step) <= 1 and not is_local else 1]

    def _adjacent(self, access: int, base: Pointer, mask: Value) -> _Adjacent | None:
        line, condition, packet = self._line(access), self.packet.condition(mask), self.packet
        if not line or line.step not in (1, None) or condition is None:
            return None
        if packet.end is not None and not self.code.target.masks(base.dtype.itemsize):
            return None
        # The indices of inactive lanes may have wrapped around.
        known = packet.start if packet.begin is None else packet.begin
        place = base + (line.origin + known.cast(U32))
        place += 0 if packet.begin is None else packet.start - known
        return _Adjacent(line.rises_by(1), place, condition)

    def _inside(self, access: int, pattern: Pattern, span: int) -> Value:
        """Whether a pattern holds, and so many elements from each start on lie in the memory."""
        origin, holds = self.plan.origin(access), pattern.holds
        size = self.size(origin) * (self.code.width if origin.op is Op.LOCAL else 1)
        for start in pattern.starts:
            holds &= start < size.apply(Op.MAX, span - 1) - (span - 1)
        return holds

    def _first_of(self, cases: Sequence[tuple[Value, Arm]], otherwise: Arm) -> list[Value]:
        """The results of the first arm whose condition holds."""
        if not cases:
            return list(otherwise() or ())
        return self.code.either(*cases[0], lambda: self._first_of(cases[1:], otherwise))

    def gather(self, value: int, instr: Instr, _: None, index: Value, mask: Value) -> Value:
        if value not in self._fields:
            record = self._records.get(value, [value])
            first = index - record.index(value)
            self._fields.update(zip(record, self._read(value, first, mask, len(record))))
        return _from_stored(self._fields.pop(value), instr.dtype)

    def _read(self, access: int, index: Value, mask: Value, count: int) -> list[Value]:
        """The elements at `index`, and at the `count - 1` indices after it."""
        code, origin = self.code, self.plan.origin(access)
        if origin.op is Op.LOCAL and not index.length:
            return [select(mask, self._row(access, index, mask).load(code.width), 0)]
        base, index = self._locate(access, index)
        condition = self.packet.condition(mask)  # Lanes that are not active may hold anything.

        def masked(fields: list[Value]) -> list[Value]:
            return [select(mask if condition is None else condition, x, 0) for x in fields]

        if not index.length:
            zeros, first = [code.literal(base.dtype, 0)] * count, base + index
            wanted = self.packet.any(mask)
            return masked(
                code.either(wanted, lambda: [first[i] for i in range(count)], lambda: zeros)
            )
        scattered = partial(_gather_records, code, base, index, mask, count, self._unrolls)

        def prefetch(place: Pointer, step: int) -> None:
            if self._prefetches and step > 0 and origin.op is Op.MEMORY:
                code.prefetch(place + _AHEAD // base.dtype.itemsize, step * code.width)

        def load_adjacent(place: Pointer, condition: Value) -> list[Value]:
            def load() -> list[Value]:
                prefetch(place, 1)
                return [(place + i).load(code.width, self.packet.active) for i in range(count)]

            return code.either(condition, load, lambda: [code.full(base.dtype, code.width)] * count)

        if adjacent := self._adjacent(access, base, mask):
            return code.either(adjacent.holds, partial(load_adjacent, *adjacent[1:]), scattered)
        step = self._step(access)
        if step is None or abs(step) > max(count, _MAX_SKIPPED):
            return scattered()

        def load(pattern: Pattern) -> list[Value]:
            first, *second = (_load_records(code, base + x, step, count) for x in pattern.starts)
            if pattern.early is not None:
                return masked([select(pattern.early, *pair) for pair in zip(first, *second)])
            prefetch(base + pattern.starts[0], step)
            return masked(first)

        reach, stride = abs(step) * (code.width - 1), abs(step) or 1
        found = self._patterns(access, index, mask, step)
        found = [x._replace(starts=tuple(s - reach * (step < 0) for s in x.starts)) for x in found]
        span = reach + -(-count // stride) * stride
        return self._first_of(
            [(self._inside(access, x, span), partial(load, x)) for x in found], scattered
        )

    def write(
        self, value: int, instr: Instr, _: None, data: Value, index: Value, mask: Value
    ) -> None:
        record = self._records.get(value, [value])
        self._fields[value] = _to_stored(data)
        if value < max(record):
            return
        fields, packet = [self._fields.pop(part) for part in record], self.packet

        def write_whole(whole: Packet, *fields: Value) -> None:
            self.packet = whole
            self._write(value, [*fields], index, whole.active)
            self.packet = packet

        if packet.whole and self._may_wait(self.plan.origins[value], packet.whole):
            packet.complete(fields, write_whole)
        else:
            self._write(value, fields, index, mask)

    def _may_wait(self, memory: int, whole: Packet) -> bool:
        """Whether all that accesses a memory are writes by all lanes, at indices that go on from
        one part of a packet to the next."""
        instrs = self.plan.kernel.instrs
        accesses = [instrs[x] for x, origin in self.plan.origins.items() if origin == memory]
        return all(
            op is Op.WRITE
            and args[-2] in whole.lines
            and whole.lines[args[-2]].holds.bits
            and instrs[args[-1]].op is Op.ACTIVE
            for op, *_, args in accesses
            if op in (Op.WRITE, Op.READ, Op.INCREMENT, Op.LOCAL)
        )

    def _write(self, value: int, fields: list[Value], index: Value, mask: Value) -> None:
        code, instr = self.code, self.plan.kernel.instrs[value]
        record = self._records.get(value, [value])
        op = copies.operation(instr.attr.combine, instr.dtype)
        if self.plan.origin(value).op is Op.LOCAL and not index.length:
            row = self._row(value, index, mask)
            row.store(select(mask, fields[0], row.load(code.width)))
            return
        base, index = self._locate(value, index - record.index(value))
        step, exclusive = self._step(value), self._exclusive(value)

        root, offset = split_index(self.plan.kernel, self.plan.kernel.instrs[record[0]].args[-2])
        odd = (stride_of(self.plan.kernel, root) | offset | len(fields)) % 2
        action = Action(op, len(fields), paired=instr.dtype is VarType.Float32 and not odd)

        def in_turn(write: Write) -> None:
            chosen = action
            if (
                len(fields) == 1 and not fields[0].length
            ):  # Only merged runs have a value for each lane.
                chosen = Action(op, 1, dense=False) if write.values[0].length else Action(op, 0)
            packets = interleave(code, write.values)
            lanewise.access(code, chosen, base, index, packets, write.mask, exclusive)

        def scattered() -> None:
            write = Write(index, fields, mask)
            if not (op and self._merges):
                return in_turn(write)
            followers = code.followers(write)
            merged = partial(code.merged, op, write, followers)
            code.either(
                code.merging_pays(followers), lambda: in_turn(merged()), lambda: in_turn(write)
            )

        def alike(op: Op, element: Value) -> None:
            """All lanes name one element, so that one write does for them all."""
            neutral = code.full(
                base.dtype, code.width, copies.neutral(instr.attr.combine, instr.dtype)
            )
            totals = [code.fold(op, select(mask, field, neutral)) for field in fields]
            record = code.pack(totals) if len(totals) > 1 else totals[0]
            code.call(lanewise.update, op, base + element, record, exclusive)

        # In a loop, and in the adjoint of a branch above all, often no lane has anything to write.
        may_be_idle = self.plan.diverges(value) or (op and (step == 0 or not index.length))
        may_be_idle = may_be_idle or self.packet.condition(mask) is not None
        with code.when(self.packet.any(mask)) if may_be_idle else nullcontext():
            cases: list[tuple[Value, Arm]] = []
            if op and not index.length:
                return alike(op, index)
            if op and step == 0:
                (pattern,) = patterns.among_active(code, index, 0, mask)
                cases = [(pattern.holds, partial(alike, op, *pattern.starts))]
            elif index.length and step in (1, len(fields)):
                cases = self._at_once(value, base, index, mask, fields, step)
                cases = [(holds & exclusive if op else holds, arm) for holds, arm in cases]
            self._first_of(cases, scattered)

    def _at_once(
        self, access: int, base: Pointer, index: Value, mask: Value, fields: list[Value], step: int
    ) -> list[tuple[Value, Arm]]:
        """The ways to write whole packets, each with its condition."""
        code, instr = self.code, self.plan.kernel.instrs[access]
        op = copies.operation(instr.attr.combine, instr.dtype)
        found = self._patterns(access, index, mask, step)
        span = step * (code.width - 1) + len(fields)
        is_global = self.plan.origin(access).op is Op.OPEN

        packets = interleave(code, fields) if step > 1 else fields

        def write(start: Pointer, when: Value | bool) -> None:
            if when is True and not op and len(fields) == step and is_global:
                return store_packets(code, self.plan, start, packets, aligned=False)
            for i, packet in enumerate(packets):
                place = start + i * (code.width if step > 1 else 1)
                lanewise.plainly(op, place, code.splat(packet, code.width), when)

        def partly(pattern: Pattern) -> None:
            parts = (
                [mask] if pattern.early is None else [mask & pattern.early, mask & ~pattern.early]
            )
            for start, part in zip(pattern.starts, parts):
                write(base + start, code.splat(part, code.width))

        cases: list[tuple[Value, Arm]]
        if adjacent := self._adjacent(access, base, mask):
            holds, place, _ = adjacent
            whole, active = holds & self.packet.is_full, self.packet.active
            cases = [(whole, partial(write, place, True))]
            return cases + [(holds, partial(write, place, active))] * bool(active.length)
        whole = self._inside(access, found[0], span) & code.all(mask)
        cases = [(whole, partial(write, base + found[0].starts[0], True))]
        if step == 1 and self._shortcuts and code.target.masks(base.dtype.itemsize):
            cases.append((self._inside(access, found[-1], span), partial(partly, found[-1])))
        return cases

    def increment(self, value: int, instr: Instr, _: None, index: Value, mask: Value) -> Value:
        base, index = self._locate(value, index)
        code, exclusive, ones = self.code, self._exclusive(value), mask.cast(instr.dtype)
        if index.length:
            return lanewise.access(
                code, Action(Op.ADD, 1, reads=True), base, index, [ones], mask, exclusive
            )
        # One counter for all lanes: threads contend for it once in a packet.
        counts = code.warp_scan(code.splat(ones, code.width))
        (first,) = code.either(
            counts[-1] != 0,
            lambda: [lanewise.update(code, Op.ADD, base + index, counts[-1], exclusive)],
            lambda: [counts[-1]],
        )
        return select(mask, first + counts - 1, 0)

    def _exclusive(self, access: int) -> Value:
        """Whether no other thread writes to the memory of an access."""
        code, origin = self.code, self.plan.origin(access)
        if origin.op is Op.LOCAL:
            return code.literal(VarType.Bool, True)
        return (code.word(Field.THREADS) == 1) | copies.exists(code, origin)
