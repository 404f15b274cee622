"""An ordinary kernel as a worker's program: the loops over chunks and packets, around its body."""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.ir.placement import ROOT
from jitcore.lowering.cpu import copies, transposing
from jitcore.lowering.cpu.axes import reduce_axis
from jitcore.lowering.cpu.body import Body
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.sinks import Reduction, Scan, Total, bypasses, store_packets
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Chunk, Worker
from jitcore.lowering.transposes import row_length

_PREFETCH = {1: 4096, 2: 1024, 3: 512}
"""Bytes ahead, by the number of arrays loaded. More arrays keep the memory bus busy unaided."""
_PREFETCH_FAR = {1: 8192, 2: 4096, 3: 2048, 4: 2048}
"""The same for processors with AVX-512, which keep more lines in flight."""


def _packets(body: Body, chunk: Chunk, totals: dict[int, Total], length: Value | None) -> None:
    """With the `length` of a row, the lanes are taken in tiles."""
    code, plan = body.code, body.plan
    distances = _PREFETCH_FAR if code.target.vector_bytes == 64 else _PREFETCH
    ahead = distances.get(len(plan.kernel.find(Op.LOAD)), 0)
    addresses = select(chunk.partial, code.word(Field.TAIL), len(Field))

    def compute(packet: Packet) -> None:
        def load(value: int, instr: Instr) -> Value:
            place = code.pointer(addresses + instr.attr, instr.dtype) + packet.start
            if ahead:
                code.prefetch(place + ahead // instr.dtype.itemsize, code.width)
            return place.load(code.width)

        def store(value: int, instr: Instr, data: Value) -> None:
            place = code.buffer(instr.attr, instr.dtype) + packet.start
            if length is not None:  # For the next row of the tile.
                with code.when(~bypasses(code, plan, instr.dtype)):
                    code.prefetch(place + length, code.width)
            packet.complete([data], lambda _, data: store_packets(code, plan, place, [data]))

        def add(value: int, instr: Instr, data: Value) -> None:
            packet.complete([data], totals[value].add)

        body.packet(packet, {Op.LOAD: load, Op.STORE: store, Op.REDUCE: add, Op.SCAN: add})
        code.spend(plan.cost(ROOT))

    if length is None:
        return body.stretches.run(chunk.start, chunk.stop, compute)
    with transposing.rows(code, chunk, length) as row:
        body.accesses.row = row
        body.stretches.run(row.start, row.stop, compute)


def program(kernel: Kernel, lowered: Kernel, target: Target, supports: Supports) -> Worker:
    """`lowered` is the kernel after the passes."""
    plan, instrs = Plan(lowered), lowered.instrs
    code = Worker(kernel, target, supports, plan.packet_width(target))
    body = Body(code, plan)
    code.cost = body.stretches.cost
    if lowered.find(Op.REDUCE_AXIS):
        reduce_axis(body)
        return code
    reductions = {value: Reduction(code, instrs[value]) for value in lowered.find(Op.REDUCE)}
    scans = {value: Scan(code, instrs[value], i) for i, value in enumerate(lowered.find(Op.SCAN))}
    totals: dict[int, Total] = {**reductions, **scans}
    private = [x for x in instrs if x.op is Op.OPEN and x.attr in code.layout.private]
    row = row_length(kernel)
    length = row and code.number(row).cast(U64)
    with code.working():
        for memory in private:
            copies.clear(code, memory)
        body.products.prepare()
        if row:
            body.accesses.cache_columns()
        with code.chunks() as chunk:
            for total in totals.values():
                total.start_chunk(chunk)
            _packets(body, chunk, totals, length)
            for total in totals.values():
                total.end_chunk()
            if scans:
                code.keep_order(chunk)
            for scan in scans.values():
                scan.write(plan)
        for memory in private:
            copies.merge(code, memory)
    with code.merging():
        body.products.merge()
        for reduction in reductions.values():
            with code.when(code.thread == 0):
                reduction.conclude()
    return code
