"""A lowered kernel as an LLVM function: the loops over chunks and packets, and the regions.

kernel(job, crew, thread, chunk):
    the prologue
    if chunk < 0: merge what this thread has accumulated, and return
    stage matrices and clear accumulators
    do: for each packet of the chunk: the root block
    while the next chunk exists
"""

from __future__ import annotations

from collections.abc import Callable

from jitcore.backends.llvm import arithmetic, formats
from jitcore.backends.llvm.costs import cost
from jitcore.backends.llvm.frame import Frame
from jitcore.backends.llvm.memory import Memory
from jitcore.backends.llvm.sinks import Reduction, Scan, Stores
from jitcore.backends.llvm.tiles import Tile
from jitcore.backends.llvm.uniformity import varying_values
from jitcore.backends.llvm.vectors import Vectors, held_as
from jitcore.backends.llvm.writer import Loop, Reg
from jitcore.ir.kernel import Instr, Region
from jitcore.ir.ops import Op
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
from jitcore.lowering.cpu.job import Field, Post

_FUEL = 1 << 21
"""The cost that a thread works off between two questions whether it should stop."""

_PREFETCH = {1: 4096, 2: 1024, 3: 512}
"""Bytes ahead, by the number of arrays loaded. More arrays keep the memory bus busy unaided."""
_PREFETCH_FAR = {1: 8192, 2: 4096, 3: 2048, 4: 2048}
"""The same for processors with AVX-512, which keep more lines in flight."""

_BLOCK_SIZE = 256
_MAX_UNIFORMS = 256

_FASTER_WITH_LITERALS = {Op.QUOTIENT, Op.SHL, Op.SHR, Op.MIN, Op.MAX}
_SILENT = {Op.MEMORY, Op.OPEN, Op.AFTER, Op.COMMIT, Op.SCOPE, Op.PARAM}


class Emitter:
    """Writes one kernel into a frame."""

    _first: Reg  # The chunk's first lane.
    _start: Reg  # The packet's first lane.
    _addresses: Reg  # The position in the job of the addresses that the packet loads from.

    def __init__(self, frame: Frame, placement: Placement) -> None:
        self.frame, self.code, self.regs, self.width = frame, frame.code, frame.regs, frame.width
        self.kernel, self.blocks = frame.kernel, placement.blocks
        self.memory, self.vectors = Memory(frame, placement), Vectors(frame)
        self._varying = varying_values(self.kernel, placement)
        self._reductions = {
            value: Reduction(frame, self.kernel.instrs[value])
            for value in self.kernel.find(Op.REDUCE)
        }
        self._parked: dict[int, int] = {}
        self._options: dict[int, int] = {}  # Where the operands of each CHOOSE lie.
        self._scans = {
            value: Scan(frame, self.kernel.instrs[value], number)
            for number, value in enumerate(self.kernel.find(Op.SCAN))
        }
        distances = _PREFETCH_FAR if frame.target.vector_bytes == 64 else _PREFETCH
        self._stores, self._ahead = Stores(frame), distances.get(len(self.kernel.find(Op.LOAD)), 0)
        self._fuel = self.code.assign("ptr", 0, "alloca i64")
        self._exit = self.code.label()
        self._handlers: dict[Op, Callable[..., Reg | None]] = {
            Op.LITERAL: lambda _, instr: formats.literal(self.code, instr.dtype, instr.attr),
            Op.ARGUMENT: self._argument,
            Op.LANE: lambda *_: self._lanes(),
            Op.ACTIVE: lambda *_: self._active(),
            Op.LOAD: self._load,
            Op.UNIFORM: lambda _, instr: frame.load(frame.buffer(instr.attr), 0, instr.dtype),
            Op.SIZE: self._size,
            Op.LOCAL: self.memory.local,
            Op.GATHER: self.memory.gather,
            Op.READ: self.memory.gather,
            Op.WRITE: self.memory.write,
            Op.INCREMENT: self.memory.increment,
            Op.CHECK: self._check,
            Op.LARGEST: self._largest,
            Op.PIN: lambda _, instr, scope, value: value,
            Op.REGION: self._region,
            Op.RESULT: lambda _, instr, region, param: param,
            Op.CHOOSE: self._choose,
            Op.PACK: self.vectors.pack,
            Op.EXTRACT: self.vectors.extract,
            Op.VECTOR: lambda *_: None,
            Op.MATVEC: self.vectors.defer,
            Op.OUTER: self.vectors.outer,
            Op.MATMUL: lambda _, instr: Tile(frame, instr, self._start).multiply(),
            Op.STORE: self._store,
            Op.REDUCE: lambda value, _, item: self._reductions[value].add(item, self._active()),
            Op.SCAN: lambda value, _, item: self._scans[value].add(item, self._start - self._first),
        }

    def emit(self) -> str:
        frame, code = self.frame, self.code
        self._fuel.store(code.index(_FUEL))
        self._block(PROLOGUE)
        code.either(frame.first_chunk.test("slt", 0), self._merge, self._work)
        code.jump(self._exit)
        code.start(self._exit)
        code.line("ret void")
        return code.module("kernel", frame.params)

    def _merge(self) -> None:
        self.memory.merge_copies()
        self.vectors.products.merge()
        if self._reductions:
            with self.code.when(self.frame.thread.test("eq", 0)):
                for reduction in self._reductions.values():
                    reduction.conclude()

    def _work(self) -> None:
        frame, code = self.frame, self.code
        self.memory.clear_copies()
        self.vectors.products.prepare()
        chunks = Loop(code, [frame.first_chunk])
        self._chunk(chunks.state[0])
        following = code.assign("i64", 0, f"atomicrmw add {frame.crew}, i64 1 monotonic")
        chunks.repeat_while(following.test("ult", frame.word(Field.CHUNKS)), [following])

    def _chunk(self, chunk: Reg) -> None:
        frame, totals = self.frame, [*self._reductions.values(), *self._scans.values()]
        lanes, size = frame.word(Field.LANES), frame.word(Field.CHUNK)
        whole = lanes & -self.width
        self._first = start = (chunk * size).intrinsic("umin", whole)
        tail = start.test("eq", whole)
        stop = tail.select(lanes, (start + size).intrinsic("umin", whole))
        self._addresses = tail.select(frame.word(Field.TAIL), len(Field))

        packets = Loop(self.code, [start, *(total.running for total in totals)])
        self._start, *carried = packets.state
        for total, running in zip(totals, carried):
            total.running = running
        self._block(ROOT)
        self._spend(ROOT)
        following = self._start + self.width
        carried = [total.running for total in totals]
        packets.repeat_while(following.test("ult", stop), [following, *carried])
        for total in totals:
            total.end_chunk(chunk)
        if self._scans:
            self._ask(Post.KEEP_ORDER, chunk)
        for scan in self._scans.values():
            scan.write(self._stores, chunk, start, stop)

    def _spend(self, scope: int) -> None:
        """Account for one run of a block."""
        left = self._fuel.load("i64") - self._cost(scope)
        self._fuel.store(left)
        with self.code.when(left.test("slt", 0), rare=True):
            self._fuel.store(self.code.index(_FUEL))
            self._ask(Post.POLL)

    def _ask(self, service: Post, *args: Reg) -> None:
        """Call a function of the crew, and leave the kernel if that finds it interrupted."""
        code, frame, onward = self.code, self.frame, self.code.label()
        function = frame.crew.at("ptr", service.value).load("ptr")
        operands = ", ".join(map(str, (frame.crew, frame.thread, *args)))
        code.fork(code.assign("i1", 0, f"call i1 {function.name}({operands})"), self._exit, onward)
        code.start(onward)

    def _cost(self, scope: int) -> int:
        instrs = [self.kernel.instrs[value] for value in self.blocks[scope]]
        return sum(self._cost(i.args[0]) if i.op is Op.REGION else cost(i) for i in instrs)

    def _block(self, scope: int) -> None:
        instrs, regs = self.kernel.instrs, self.regs
        unused: dict[int, Reg] = {}
        for position, value in enumerate(self.blocks[scope], 1):
            if position % _BLOCK_SIZE == 0:
                self._end_basic_block(unused)
            instr = instrs[value]
            if instr.op in _SILENT:
                continue
            if instr.length or not instr.op.elementwise:
                handler = self.vectors.defer if instr.op.elementwise else self._handlers[instr.op]
                result = handler(value, instr, *map(regs.get, instr.args))
            else:
                args = [self._operand(instr.op, arg) for arg in instr.args]
                source = instrs[instr.args[-1]].dtype
                result = arithmetic.compute(instr.op, source, instr.dtype, args, self.frame.target)
            for arg in instr.args:
                unused.pop(arg, None)
            if result is not None:
                regs[value] = result
                if scope == PROLOGUE and position > _MAX_UNIFORMS and result.kind != "i1":
                    self._park(value)
                elif not result.is_constant:
                    unused[value] = result

    def _park(self, value: int) -> None:
        """Keep a uniform value in memory. LLVM is slow to find room for thousands of them."""
        if len(self._parked) % 8 == 0:
            self._parking = self.frame.reserve(64)
        self._parked[value] = self._parking + len(self._parked) % 8 * 8
        self.frame.local(self._parked[value]).store(self.regs[value])

    def _operand(self, op: Op, value: int) -> Reg:
        reg = self.regs[value]
        if value not in self._parked or (reg.is_constant and op in _FASTER_WITH_LITERALS):
            return reg
        return self.frame.local(self._parked[value]).load(reg.kind)

    def _end_basic_block(self, unused: dict[int, Reg]) -> None:
        """A branch that is never taken. LLVM's time is quadratic in the length of a block.

        It uses what nothing has used yet, or LLVM would move all that into the next block.
        """
        with self.code.when(self._fuel.load("i64").test("sgt", _FUEL), rare=True):
            self._fuel.store(self.code.index(_FUEL))
            while unused:
                self.code.line(f"store volatile {unused.popitem()[1]}, {self.frame.scratch}")

    def _region(self, value: int, instr: Instr, *_: Reg | None) -> None:
        region, instrs, regs = Region.of(instr), self.kernel.instrs, self.regs
        scalars = {p: n for p, n in zip(region.params, region.nexts) if not instrs[p].length}
        widths = {param: self.width * (param in self._varying) for param in scalars}
        initial = [regs[instrs[param].args[1]].splat(widths[param]) for param in scalars]

        def body() -> list[Reg]:
            loop = Loop(self.code, initial) if self.kernel.repeats(region) else None
            regs.update(zip(scalars, loop.state if loop else initial))
            self._block(region.scope)
            self.vectors.advance(region)
            nexts = [regs[following].splat(widths[param]) for param, following in scalars.items()]
            if loop:
                self._spend(region.scope)
                loop.repeat_while(regs[region.again].any(), nexts)
            return nexts

        for choice in self.blocks[region.scope]:
            if instrs[choice].op is Op.CHOOSE:
                self._lay_out(choice, instrs[choice])
        with self.vectors.inside(region):
            enter = regs[instrs[region.scope].args[0]].any()
            regs.update(zip(scalars, self.code.either(enter, body, lambda: initial)))

    def _lay_out(self, value: int, instr: Instr) -> None:
        frame, width, dtype = (
            self.frame,
            self.width * (value in self._varying),
            held_as(instr.dtype),
        )
        step, (_, *options) = max(width, 1), instr.args
        self._options[value] = frame.reserve(len(options) * step * dtype.itemsize)
        for i, option in enumerate(options):
            frame.store(
                frame.local(self._options[value]), i * step, dtype, self.regs[option], width
            )

    def _choose(self, value: int, instr: Instr, turn: Reg, *_: Reg) -> Reg:
        base, width = self.frame.local(self._options[value]), self.width * (value in self._varying)
        return self.frame.load(base, turn * max(width, 1), held_as(instr.dtype), width)

    def _argument(self, value: int, instr: Instr) -> Reg:
        stored = self.frame.argument(instr.attr, formats.IN_MEMORY[instr.dtype])
        return formats.from_memory(stored, instr.dtype, self.frame.target)

    def _lanes(self) -> Reg:
        return self._start.to("trunc", "i32") + self.code.sequence(range(self.width))

    def _active(self) -> Reg:
        return self._lanes().test("ult", self.frame.word(Field.LANES, "i32"))

    def _size(self, value: int, instr: Instr, _: None) -> Reg:
        origin = self.kernel.instrs[self.memory.origins[value]]
        if origin.op is Op.LOCAL:
            return self.code.constant("i32", origin.attr)
        return self.frame.size(origin.attr).to("trunc", "i32")

    def _load(self, value: int, instr: Instr) -> Reg:
        base = self.frame.word(self._addresses + instr.attr, "ptr")
        packet = base.at(formats.IN_MEMORY[instr.dtype], self._start)
        if self._ahead:
            packet.at("i8", self._ahead).prefetch(self.width * instr.dtype.itemsize)
        return self.frame.load(packet, 0, instr.dtype, self.width)

    def _store(self, value: int, instr: Instr, item: Reg) -> None:
        self._stores.write(instr.attr, instr.dtype, self._start, item)

    def _largest(self, value: int, instr: Instr, count: Reg, mask: Reg) -> Reg:
        counts = mask.select(count.splat(self.width), 0)
        return counts.fold(lambda a, b: a.intrinsic("umax", b))

    def _check(
        self, value: int, instr: Instr, result: Reg | None, a: Reg, b: Reg, failed: Reg
    ) -> Reg | None:
        code = self.code
        with code.when(failed.any(), rare=True):
            lane = failed.splat(self.width).bits().lowest_bit()
            record = self.frame.word(Field.FAULT, "ptr")
            with code.when(
                record.exchange(code.index(0), code.index(instr.attr.code)).test("eq", 0)
            ):
                for position, operand in enumerate((a, b), 1):
                    record.at("i64", position).store(operand.element(lane))
        return result
