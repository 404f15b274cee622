"""The results of a kernel: stores, and the reductions and scans that run over all its lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import ReduceOp
from jitcore.lowering.code import Variable
from jitcore.lowering.cpu.job import MAX_CHUNKS, Field
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.worker import LINE, Chunk, Worker
from jitcore.lowering.pointers import Pointer

_CACHED_BYTES = 16 << 20
_MAX_STREAMS = 64  # Each takes a branch, and more of those are slow to compile.


def bypasses(code: Worker, plan: Plan | None, dtype: VarType) -> Value:
    """Whether stores go past the caches, which the `plan` would overflow."""
    if not plan or plan.stores > _MAX_STREAMS or code.width * dtype.itemsize % LINE:
        return code.literal(VarType.Bool, False)
    return code.word(Field.LANES) > _CACHED_BYTES // max(plan.lane_bytes, 1)


def store_packets(
    code: Worker, plan: Plan | None, place: Pointer, packets: list[Value], aligned: bool = True
) -> None:
    """Store them in a row."""

    def store(how: Callable[[Pointer, Value], None]) -> None:
        for i, packet in enumerate(packets):
            how(place + i * code.width, code.splat(packet, code.width))

    bypass = bypasses(code, plan, place.dtype)
    if not aligned:
        bypass &= code.flat(place).address % LINE == 0
    code.either(bypass, lambda: store(code.stream), lambda: store(Pointer.store))


class Total(ABC):
    """Combines all lanes, by way of a partial result for each chunk."""

    _running: Variable
    _chunk: Chunk

    def __init__(self, code: Worker, instr: Instr, combine: ReduceOp) -> None:
        self._code, self._op = code, combine.op
        self._result = code.buffer(instr.attr[0], instr.dtype)
        rounds = instr.dtype.is_float and combine in (ReduceOp.Add, ReduceOp.Mul)
        self._dtype = VarType.Float64 if rounds else instr.dtype
        self._neutral = code.literal(self._dtype, combine.neutral(self._dtype))
        self._partials = code.common(self._dtype, MAX_CHUNKS)

    def start_chunk(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._running = self._code.variable(self._code.splat(self._neutral, self._code.width))

    def end_chunk(self) -> None:
        self._partials[self._chunk.number] = self._partial()

    @abstractmethod
    def add(self, packet: Packet, data: Value) -> None: ...

    @abstractmethod
    def _partial(self) -> Value: ...

    def _combined(self, chunks: Value) -> Value:
        """The partial results of the first chunks, in their order."""
        total = self._code.variable(self._neutral)
        with self._code.count(0, chunks) as chunk:
            total.value = total.value.apply(self._op, self._partials[chunk])
        return total.value


class Reduction(Total):
    """A REDUCE. Each position in the packet has a total of its own."""

    def __init__(self, code: Worker, instr: Instr) -> None:
        super().__init__(code, instr, instr.attr[1])

    def add(self, packet: Packet, data: Value) -> None:
        terms = select(packet.active, data, self._neutral.cast(data.dtype)).cast(self._dtype)
        self._running.value = self._running.value.apply(self._op, terms)

    def _partial(self) -> Value:
        return self._code.fold(self._op, self._running.value)

    def conclude(self) -> None:
        self._result.store(self._combined(self._code.word(Field.CHUNKS)).cast(self._result.dtype))


class Scan(Total):
    """A SCAN. A chunk's own running sums wait in the cache for the total of the chunks before."""

    def __init__(self, code: Worker, instr: Instr, number: int) -> None:
        super().__init__(code, instr, ReduceOp.Add)
        self._exclusive = instr.attr[1]
        spool = code.word(Field.SPOOL) + code.word(Field.CHUNK) * (8 * number)
        self._spool = (code.own_scratch + spool).view(self._dtype)

    def add(self, packet: Packet, data: Value) -> None:
        code, width, before = self._code, self._code.width, self._running.value
        sums = code.warp_scan(code.splat(data.cast(self._dtype), width)) + before
        earlier = code.permute(before, sums, range(width - 1, 2 * width - 1))
        (self._spool + (packet.start - self._chunk.start)).store(
            earlier if self._exclusive else sums
        )
        self._running.value = code.permute(sums, sums, [width - 1] * width)

    def _partial(self) -> Value:
        return self._running.value[0]

    def write(self, plan: Plan) -> None:
        code, (number, start, stop, _) = self._code, self._chunk
        before = self._combined(number)
        with code.count(0, stop - start, code.width) as position:
            sums = (self._spool + position).load(code.width) + before
            store_packets(
                code, plan, self._result + (start + position), [sums.cast(self._result.dtype)]
            )
