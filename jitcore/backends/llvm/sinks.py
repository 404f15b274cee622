"""The results of a kernel: stores, and the reductions and scans that run over all its lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod

from jitcore.backends.llvm import formats
from jitcore.backends.llvm.arithmetic import RULES
from jitcore.backends.llvm.frame import Frame
from jitcore.backends.llvm.writer import Loop, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp
from jitcore.lowering.cpu.job import MAX_CHUNKS, Field

_CACHED_BYTES = 16 << 20
_MAX_STREAMS = 64  # Each takes a branch, and more of those are slow to compile.


class Stores:
    """Writes packets. Where the caches would overflow it bypasses them, and saves a read."""

    def __init__(self, frame: Frame) -> None:
        self._frame, kernel = frame, frame.kernel
        self._streams = len(kernel.find(Op.STORE, Op.SCAN))
        moved = kernel.find(Op.LOAD, Op.STORE, Op.SCAN)
        self._lane_bytes = sum(kernel.instrs[value].dtype.itemsize for value in moved)

    def write(self, slot: int, dtype: VarType, start: Reg, item: Reg) -> None:
        frame, code = self._frame, self._frame.code
        stored = formats.to_memory(item, dtype, frame.target).splat(frame.width)
        address = frame.buffer(slot).at(stored.kind, start)
        if self._streams > _MAX_STREAMS or frame.width * dtype.itemsize < 64:
            address.store(stored)
            return
        code.either(
            frame.word(Field.LANES).test("ugt", _CACHED_BYTES // self._lane_bytes),
            lambda: code.line(f"store {stored}, {address}, align 64, !nontemporal !{{i32 1}}"),
            lambda: address.store(stored),
        )


class Total(ABC):
    """Combines all lanes, by way of a partial result for each chunk.

    The packet loop carries `running`, which each chunk starts afresh.
    """

    def __init__(self, frame: Frame, instr: Instr, combine: ReduceOp) -> None:
        self._frame, self._result, self._slot = frame, instr.dtype, instr.attr[0]
        rounds = instr.dtype.is_float and combine in (ReduceOp.Add, ReduceOp.Mul)
        self._dtype = VarType.Float64 if rounds else instr.dtype
        self._kind = formats.IN_REGISTER[self._dtype]
        self._combine = RULES[instr.dtype.kind][combine.op]
        self._neutral = frame.code.constant(self._kind, combine.neutral(self._dtype))
        self._partials = frame.shared.at("i8", frame.reserve(MAX_CHUNKS * self._dtype.itemsize))
        self.running = self._neutral.splat(frame.width)

    def end_chunk(self, chunk: Reg) -> None:
        self._frame.store(self._partials, chunk, self._dtype, self._partial())

    @abstractmethod
    def _partial(self) -> Reg: ...

    def _combined(self, chunks: Reg) -> Reg:
        """The partial results of the first chunks, of which there must be one, in their order."""
        loop = Loop(self._frame.code, [chunks.like(0), self._neutral])
        chunk, total = loop.state
        total = self._combine(total, self._frame.load(self._partials, chunk, self._dtype))
        chunk += 1
        loop.repeat_while(chunk.test("ult", chunks), [chunk, total])
        return total

    def _narrowed(self, total: Reg) -> Reg:
        return total.to("fptrunc", formats.IN_REGISTER[self._result])


class Reduction(Total):
    """A REDUCE. Each position in the packet has a total of its own."""

    def __init__(self, frame: Frame, instr: Instr) -> None:
        super().__init__(frame, instr, instr.attr[1])

    def add(self, value: Reg, active: Reg) -> None:
        combined = self._combine(self.running, value.to("fpext", self._kind))
        self.running = active.select(combined, self.running)

    def _partial(self) -> Reg:
        return self.running.fold(self._combine)

    def conclude(self) -> None:
        frame = self._frame
        total = self._narrowed(self._combined(frame.word(Field.CHUNKS)))
        frame.store(frame.buffer(self._slot), 0, self._result, total)


class Scan(Total):
    """A SCAN. A chunk's own running sums wait in the cache for the total of the chunks before."""

    def __init__(self, frame: Frame, instr: Instr, number: int) -> None:
        super().__init__(frame, instr, ReduceOp.Add)
        self._exclusive = instr.attr[1]
        self._spool = frame.local(frame.word(Field.SPOOL) + frame.word(Field.CHUNK) * (8 * number))

    def add(self, value: Reg, position: Reg) -> None:
        """Take the packet at this position within its chunk."""
        width = self._frame.width
        sums = value.to("fpext", self._kind).splat(width)
        for level in range(width.bit_length() - 1):
            sums = self._combine(sums, _shifted(sums, 1 << level, self._neutral.splat(width)))
        sums = self._combine(sums, self.running)
        spooled = _shifted(sums, 1, self.running) if self._exclusive else sums
        self._spool.at(self._kind, position).store(spooled)
        self.running = sums.shuffle(sums, [width - 1] * width)

    def _partial(self) -> Reg:
        return self.running.element(0)

    def write(self, stores: Stores, chunk: Reg, start: Reg, stop: Reg) -> None:
        code, width = self._frame.code, self._frame.width
        first = chunk.test("eq", 0)
        (before,) = code.either(first, lambda: [self._neutral], lambda: [self._combined(chunk)])
        with code.count(stop - start, width) as position:
            sums = self._combine(
                self._spool.at(self._kind, position).load(self._kind, width), before
            )
            stores.write(self._slot, self._result, start + position, self._narrowed(sums))


def _shifted(vector: Reg, distance: int, fill: Reg) -> Reg:
    return fill.shuffle(vector, range(vector.width - distance, 2 * vector.width - distance))
