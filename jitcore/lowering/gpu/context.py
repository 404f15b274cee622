"""What all parts of the lowering share while they turn one kernel into a block's program."""

from __future__ import annotations

from jitcore.ir.builder import Value
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Vote
from jitcore.ir.passes import Supports
from jitcore.ir.placement import Placement
from jitcore.lowering.code import Index, Shuffle
from jitcore.lowering.gpu import fitting
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.lifetimes import Lifetimes
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import Words, private_candidates
from jitcore.lowering.pointers import Pointer


class Context:
    """A kernel after the passes, the program that is being written for it, and the map from the
    values of the one to those of the other."""

    def __init__(self, kernel: Kernel, target: Target, supports: Supports, lanes: int) -> None:
        self.kernel, self.instrs, self.origins = kernel, kernel.instrs, kernel.origins()
        self.placement = Placement(kernel)
        self.lifetimes = Lifetimes(kernel, self.placement, fitting.longest(kernel, target))
        self.resources = fitting.fit(kernel, self.placement, self.lifetimes, target, lanes)
        self.private = private_candidates(kernel)
        words = Words(kernel.buffers, kernel.arguments, len(self.private))
        self.block = block = Block(target, supports, words, self.resources.threads)
        self.scalars: dict[int, list[Value]] = {}  # One for each lane of this thread.
        self.pointers: dict[int, Pointer] = {}  # By MEMORY, OPEN or LOCAL.
        self.number = block.number  # Scans renumber the blocks.
        # The shuffle tells the assembler that a warp's threads agree on it.
        self.warp = block.shuffle(block.warp, Shuffle.FROM, 0)
        self.lanes: list[Value] = []
        self.stride: Index | None = block.threads  # From one to the next, if that is even.
        self.active: list[Value] = []

    def scalar(self, value: int) -> Value:
        """The lowered form of a uniform value, or of any scalar if a thread has one lane."""
        return self.scalars[value][0]

    def memory(self, value: int) -> Pointer:
        """The memory that an access, or a token, names."""
        return self.pointers[self.origins[value]]

    def together(self, scope: int) -> Vote:
        """The threads that come through a scope together. A rolled loop separates none."""
        if scope < 0:
            return Vote.BLOCK
        if self.kernel.is_rolled(scope):
            return self.together(self.placement.parents[scope])
        return self.instrs[scope].attr or Vote.THREAD

    def has_whole_warps(self, value: int) -> bool:
        """Whether all threads of a warp reach an instruction together."""
        return self.together(self.placement.scopes[value]) in (Vote.WARP, Vote.BLOCK)
