"""What the code of one thread has to hand: the job's words, and scratch memory."""

from __future__ import annotations

from collections import defaultdict

from jitcore.backends.llvm import formats
from jitcore.backends.llvm.writer import Function, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.lowering.cpu.job import Field, Layout
from jitcore.lowering.cpu.target import Target


class Frame:
    """The function `kernel(job, crew, thread, chunk)`, while it is being written."""

    def __init__(self, kernel: Kernel, layout: Layout, target: Target, width: int) -> None:
        self.kernel, self.layout, self.target, self.width = kernel, layout, target, width
        self.code = code = Function()
        self.params = [code.fresh(kind, 0) for kind in ("ptr", "ptr", "i64", "i64")]
        self.job, self.crew, self.thread, self.first_chunk = self.params
        self.shared = self.word(Field.SCRATCH, "ptr")  # The first thread's scratch.
        self.scratch = self.shared.at("i8", self.thread * self.word(Field.STRIDE))
        self.scratch_bytes = 0
        self.regs: dict[int, Reg] = {}  # The kernel's scalars. Uniform ones have no width.
        self._free: dict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}

    def word(self, position: Reg | int, kind: str = "i64") -> Reg:
        address = self.job.at("i64", position if isinstance(position, Reg) else int(position))
        return self.code.assign(kind, 0, f"load {kind}, {address}, align 8, !invariant.load !{{}}")

    def buffer(self, slot: Reg | int) -> Reg:
        return self.word(slot + len(Field), "ptr")

    def argument(self, position: int, kind: str = "i64") -> Reg:
        return self.word(len(Field) + self.kernel.buffers + position, kind)

    def size(self, slot: int) -> Reg:
        return self.argument(self.kernel.arguments + self.layout.sized.index(slot))

    def private_offset(self, slot: int) -> Reg:
        position = len(self.layout.sized) + list(self.layout.private).index(slot)
        return self.argument(self.kernel.arguments + position)

    def reserve(self, nbytes: int) -> int:
        """The offset of scratch memory that nothing else ever uses."""
        offset = self.scratch_bytes
        self.scratch_bytes += -(-nbytes // 64) * 64
        return offset

    def borrow(self, nbytes: int) -> int:
        """The offset of scratch memory that nothing else uses until it is given back."""
        offset = self._free[nbytes].pop() if self._free[nbytes] else self.reserve(nbytes)
        self._sizes[offset] = nbytes
        return offset

    def give_back(self, offset: int) -> None:
        self._free[self._sizes.pop(offset)].append(offset)

    def local(self, offset: Reg | int) -> Reg:
        """An address in this thread's scratch memory."""
        return self.scratch.at("i8", offset)

    def load(self, base: Reg, index: Reg | int, dtype: VarType, width: int = 0) -> Reg:
        kind = formats.IN_MEMORY[dtype]
        return formats.from_memory(base.at(kind, index).load(kind, width), dtype, self.target)

    def store(
        self, base: Reg, index: Reg | int, dtype: VarType, value: Reg, width: int = 0
    ) -> None:
        stored = formats.to_memory(value, dtype, self.target)
        base.at(stored.kind, index).store(stored.splat(width))
