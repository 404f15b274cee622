"""What all parts of the lowering share while they turn one kernel into a block's program."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.ir.builder import Value
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.passes import Supports
from jitcore.ir.placement import Placement
from jitcore.lowering.code import Index, Shuffle
from jitcore.lowering.gpu import hiding, resources
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import Words, private_candidates
from jitcore.lowering.memory import Pointer


class Context:
    """A kernel after the passes, its program so far, and what its values are there."""

    def __init__(self, kernel: Kernel, target: Target, supports: Supports, lanes: int) -> None:
        self.kernel, self.instrs, self.origins = kernel, kernel.instrs, kernel.origins()
        self.placement = Placement(kernel)
        self.resources = resources.allot(kernel, self.placement, target, lanes)
        self.known, self.private = hiding.known_in(kernel), private_candidates(kernel)
        words = Words(kernel.buffers, kernel.arguments, len(self.private))
        self.block = block = Block(target, supports, words, self.resources.threads)
        self.scalars: dict[int, list[Value]] = {}  # One for each lane of this thread.
        self.pointers: dict[int, Pointer] = {}  # By MEMORY, OPEN or LOCAL.
        self.number = block.number  # Scans renumber the blocks.
        # The shuffle tells the assembler that a warp's threads agree on it.
        self.warp = block.shuffle(block.warp, Shuffle.FROM, 0)
        self.lanes: list[Value] = []
        self.stride: Index = block.threads  # From one of them to the next.
        self.active: list[Value] = []

    def scalar(self, value: int) -> Value:
        """A uniform value, or any where a thread has one lane."""
        return self.scalars[value][0]

    def memory(self, value: int) -> Pointer:
        """The memory that an access, or a token, names."""
        return self.pointers[self.origins[value]]

    def compute(self, instr: Instr, args: Sequence[Value], length: int = 0) -> Value:
        """An element-wise op."""
        hidden = hiding.hidden_operands(self.kernel, self.known, instr)
        args = [self.block.opaque(arg) if i in hidden else arg for i, arg in enumerate(args)]
        return self.block.emit(instr.op, instr.dtype, args, instr.attr, length)

    def carried(self, value: int, lowered: Value) -> Value:
        """A parameter's next value. A region's result is a choice of that or the first."""
        return self.block.opaque(lowered) if value in self.known else lowered
