"""A kernel's indexed accesses: their memory, their records, and the way that each is done."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.ir.records import MAX_STRIDE, find_records, split_index, stride_of
from jitcore.lowering.code import U32, Arm
from jitcore.lowering.cpu import copies, lanewise, reads, writes
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.lanewise import Action
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.sinks import store_packets
from jitcore.lowering.cpu.sites import Site
from jitcore.lowering.cpu.transposing import Columns, Row
from jitcore.lowering.cpu.worker import Worker
from jitcore.lowering.pointers import Pointer

_MAX_GUESSES = 96
"""With more accesses than this, paths for likely indices would take too long to compile."""
_MAX_MERGED = 8  # Likewise for writes and the merging of their runs.
_MAX_CACHED = 16  # Likewise for reads and the caches of their columns.


def _to_stored(value: Value) -> Value:
    dtype = copies.stored(value.dtype)
    return value.cast(dtype) if value.dtype is VarType.Bool else value.bitcast(dtype)


def _from_stored(value: Value, dtype: VarType) -> Value:
    return value != 0 if dtype is VarType.Bool else value.bitcast(dtype)


class Accesses:
    """Lowers the accesses of one kernel. Each takes its value, its instruction and its operands."""

    packet: Packet
    row: Row  # That of the packet, if the lanes are taken in tiles.

    def __init__(self, code: Worker, plan: Plan) -> None:
        self.code, self.plan, kernel = code, plan, plan.kernel
        self._records = find_records(kernel, plan.placement, code.layout.private, MAX_STRIDE)
        self._fields: dict[int, Value] = {}  # Of records: read ahead, or yet to be written.
        self._guesses = len(kernel.find(Op.GATHER, Op.READ, Op.WRITE)) <= _MAX_GUESSES
        self._few_writes = len(kernel.find(Op.WRITE)) <= _MAX_MERGED
        self._reads = len({self._record(value)[0] for value in kernel.find(Op.GATHER, Op.READ)})
        self._locals: dict[int, Pointer] = {}
        self._columns: dict[int, Columns] = {}

    def cache_columns(self) -> None:
        """For the reads that may be the transposed ones."""
        plan = self.plan
        for value in plan.kernel.find(Op.GATHER) if self._reads <= _MAX_CACHED else ():
            is_far = abs(plan.step(value) or 0) > 4 and not plan.diverges(value)
            if is_far and len(self._record(value)) == 1:
                self._columns[value] = Columns(self.code, copies.stored(plan.origin(value).dtype))

    def _record(self, access: int) -> list[int]:
        return self._records.get(access, [access])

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

    def _site(self, access: int, packet: Packet, index: Value, mask: Value) -> Site:
        """That of the first field of the record of an access."""
        code, plan, origin = self.code, self.plan, self.plan.origin(access)
        field, diverges = self._record(access).index(access), plan.diverges(access)
        size, line = self.size(origin), packet.lines.get(plan.kernel.instrs[access].args[-2])
        # Lanes that walk through a list together find their next index in one place.
        step = plan.step(access) or 0 if diverges else plan.step(access)
        if origin.op is Op.LOCAL:
            base, size, line = self._local(access), size * code.width, None
            step = 1 if plan.step(access) == 0 else None
            index = index * code.width + code.lane
        else:
            base = copies.target(code, origin)
        if line:
            line, step = line._replace(origin=line.origin - field), line.step
            step = 1 if step is None else step
        elif not self._guesses:
            step = None
        lenient = diverges and plan.step(access) is not None
        return Site(packet, base, size, index - field, mask, line, step, lenient)

    def _local(self, access: int) -> Pointer:
        return self._locals[self.plan.origins[self.plan.kernel.instrs[access].args[0]]]

    def _row(self, access: int, index: Value, mask: Value) -> Pointer | None:
        """One element of all lanes' local memory, if that is what an access names."""
        if self.plan.origin(access).op is not Op.LOCAL or index.length:
            return None
        return self._local(access).step(select(self.code.any(mask), index, 0), self.code.width)

    def gather(self, value: int, instr: Instr, _: None, index: Value, mask: Value) -> Value:
        if row := self._row(value, index, mask):
            return _from_stored(select(mask, row.load(self.code.width), 0), instr.dtype)
        if value not in self._fields:
            record, site = self._record(value), self._site(value, self.packet, index, mask)
            scattered = partial(reads.scattered, site, len(record), self._reads)
            if value in self._columns and self.packet.whole is None:
                scattered = partial(self._columns[value].read, site, self.row, scattered)
            self._fields.update(zip(record, reads.read(site, len(record), self._reads, scattered)))
        return _from_stored(self._fields.pop(value), instr.dtype)

    def write(
        self, value: int, instr: Instr, _: None, data: Value, index: Value, mask: Value
    ) -> None:
        self._fields[value] = _to_stored(data)
        if value < max(self._record(value)):
            return
        fields, packet = [self._fields.pop(part) for part in self._record(value)], self.packet

        def write_whole(whole: Packet, *fields: Value) -> None:
            self._write(value, self._site(value, whole, index, whole.active), [*fields])

        if row := self._row(value, index, mask):
            self.code.blend(row, mask, fields[0])
        elif packet.whole and self._may_wait(self.plan.origins[value], packet.whole):
            packet.complete(fields, write_whole)
        else:
            self._write(value, self._site(value, packet, index, mask), fields)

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
            if op in (Op.WRITE, Op.READ, Op.UPDATE, Op.LOCAL)
        )

    def _write(self, value: int, site: Site, fields: list[Value]) -> None:
        code, kernel, exclusive = self.code, self.plan.kernel, self._exclusive(value)
        dtype, combine = kernel.instrs[value].dtype, kernel.instrs[value].attr.combine
        op = copies.operation(combine, dtype)
        root, offset = split_index(kernel, kernel.instrs[self._record(value)[0]].args[-2])
        odd = (stride_of(kernel, root) | offset | len(fields)) % 2
        action = Action(op, len(fields), paired=dtype is VarType.Float32 and not odd)
        is_alike = op and (site.step == 0 or not site.at.length)
        # In a loop, and in the adjoint of a branch above all, often no lane has anything to write.
        is_uniform = site.packet.condition(site.mask) is not None
        may_be_idle = self.plan.diverges(value) or is_alike or is_uniform
        with code.when(site.packet.any(site.mask)) if may_be_idle else nullcontext():
            cases: list[writes.Case] = []
            if op and is_alike:
                neutral = code.full(site.base.dtype, code.width, copies.neutral(combine, dtype))
                cases = [writes.alike(site, op, fields, neutral, exclusive)]
            elif site.at.length and site.step in (1, len(fields)):
                streams = self.plan.origin(value).op is Op.OPEN
                store = partial(store_packets, code, self.plan if streams else None, aligned=False)
                cases = writes.at_once(site, op, fields, store)
                cases = [(holds & exclusive if op else holds, arm) for holds, arm in cases]
            way: Arm = partial(writes.scattered, site, action, fields, exclusive, self._few_writes)
            for holds, arm in reversed(cases):
                way = partial(code.either, holds, arm, way)
            way()

    def update(self, value: int, instr: Instr, _: None, *operands: Value) -> Value:
        *values, index, mask = operands
        site = self._site(value, self.packet, index, mask)
        base, index = site.base, site.at
        if values:
            return lanewise.exchange_each(self.code, base, index, mask, values)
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
