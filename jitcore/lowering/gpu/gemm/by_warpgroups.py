"""Summing the tiles of a MATMUL on Hopper: a producer warp copies, and warpgroups multiply.

A stage of the ring holds the *boxes* of one step: 128 bytes along k, of 64 rows of A or 64 columns
of B, laid out as in `slabs.py`. Each lane of the producer starts the bulk copies of one box. Each
stage has a counter that tells when it is full, and one that tells when it is empty.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import BOX, LINE, MAP_WORDS, A, B, Form
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.lowering.code import U32, Variable
from jitcore.lowering.gpu import mma
from jitcore.lowering.gpu.block import Block, Signal, Step
from jitcore.lowering.gpu.gemm.planning import STRIP
from jitcore.lowering.gpu.words import LANES
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.tiles import Tile

U64 = VarType.UInt64
_BOX_BYTES = BOX * LINE
_GROUP = 128  # Threads.
_PRODUCER_REGISTERS = 32


class ByWarpgroups:
    """Sums tiles with `wgmma`. It has the interface of `ByWarps`, but no tile may have a depth of
    0."""

    def __init__(self, block: Block, kernel: Kernel, room: int, spare: int) -> None:
        self.block, self.kernel, self.dtype = block, kernel, kernel.instrs[-1].dtype
        self._form: Form = kernel.instrs[-1].attr.form
        self.strips, self.cols = 1, self._form.cols
        self.top, self.left = block.warp * STRIP, block.index(0)
        self._width, self._boxes = LINE // self.dtype.itemsize, (self._form.rows + self.cols) // BOX
        self._stages = min((room - spare - 128) // (self._boxes * _BOX_BYTES), 8)
        ring = block.shared(self.dtype, self._stages * self._boxes * BOX * self._width, 1024)
        self._ring, self._step = replace(ring, area=None), block.variable(0)
        self._full = replace(block.shared(U64, 2 * self._stages), area=None)
        self._spare = block.shared(VarType.UInt8, spare)
        self._empty = self._full + self._stages

    def run(self, work: Callable[[], None]) -> None:
        """Split the block into the producer, and the warpgroups that do the `work`."""
        block, groups = self.block, self.block.threads // _GROUP
        block.helpers = _GROUP  # Only a whole warpgroup can give up its registers.
        with block.when(block.thread < self._stages):
            block.signal(Signal.START, self._full + block.thread, self._boxes)
            block.signal(Signal.START, self._empty + block.thread, block.warps)
            block.sync(Step.FENCE_BULK)
        block.sync(Step.MEET_HELPERS)
        # A block starts with all the registers that it may have, the same number in each thread.
        each = min(512 // (groups + 1) // self._form.blocks, 255) // 8 * 8

        def produce() -> None:
            block.sync(Step.FEWER_REGISTERS, _PRODUCER_REGISTERS)
            with block.when(block.thread < block.threads + self._boxes):
                self._produce(block.thread - block.threads)

        def consume() -> None:
            block.sync(Step.MORE_REGISTERS, each + (each - _PRODUCER_REGISTERS) // groups // 8 * 8)
            work()

        block.either(block.thread >= block.threads, produce, consume, Vote.BLOCK)

    def _box(self, step: Value, number: Value | int) -> Pointer:
        size = BOX * self._width
        return self._ring.step(step % self._stages, self._boxes * size).step(number, size)

    def _produce(self, box: Value) -> None:
        """Copy one box in each step. All boxes of a factor share a map the size of one box.

        If the matrix ends within a box, the copy starts at a position inside the map, so that the
        map ends where the matrix does, and the hardware fills the rest with zeros.
        """
        block, form, width, size = self.block, self._form, self._width, self.dtype.itemsize
        of_b = box >= form.rows // BOX
        first = box * BOX - select(of_b, block.index(form.rows), 0)
        mapped = block.buffer(0, U32).step(of_b.cast(U32), MAP_WORDS)
        along_k = select(of_b, *(block.literal(VarType.Bool, x) for x in form.along_k[::-1]))
        block.signal(Signal.FENCE_MAP, mapped, 4 * MAP_WORDS)
        with block.count(block.number, block.word(LANES, U32), block.blocks) as number:
            tile = Tile(block, self.kernel, number)
            a, b = tile.matrix(A, self.dtype), tile.matrix(B, self.dtype, turned=True)
            start = select(of_b, b.at(first, 0).address, a.at(first, 0).address)
            down, across = select(of_b, b.down, a.down), select(of_b, b.across, a.across)
            outer = select(of_b, tile.cols, tile.rows)
            missing = first + BOX - outer.apply(Op.MIN, first + BOX)
            source = block.variable(start - missing.cast(U64) * down.cast(U64) * size)
            with block.count(0, tile.depth, width) as k:
                step, short = self._step.value, k + width - tile.depth.apply(Op.MIN, k + width)
                full, corner = self._full + step % self._stages, source.value
                block.await_phase(self._empty + step % self._stages, (step // self._stages + 1) % 2)
                block.signal(Signal.EXPECT, full, (missing < BOX).cast(U32) * _BOX_BYTES)
                place = select(along_k, missing, short), select(along_k, short, missing)
                back = corner - short.cast(U64) * across.cast(U64) * size
                with block.when(missing < BOX):  # Nothing that depends on an empty box is stored.
                    block.start_box(self._box(step, box), mapped, back, *place, full)
                source.value, self._step.value = corner + across.cast(U64) * LINE, step + 1

    @contextlib.contextmanager
    def summing(self, depth: Value, totals: list[Variable]) -> Iterator[None]:
        block = self.block
        with block.count(0, depth, self._width, Vote.BLOCK) as k:
            step, is_later = self._step.value, k > 0
            block.await_phase(self._full + step % self._stages, step // self._stages % 2)
            rights = self._descriptors(B, self._box(step, self._form.rows // BOX))
            lefts = self._descriptors(A, self._box(step, block.warp // 4))
            with mma.warpgroup(block, but=1):
                for i, (left, right) in enumerate(zip(lefts, rights)):
                    mma.add_async(totals[0], left, right, i > 0 or is_later)
            self._release(step - 1, is_later & (block.lane == 0))
            self._step.value = step + 1
        yield
        block.sync(Step.AWAIT_PRODUCTS, 0)
        self._release(self._step.value - 1, block.lane == 0)

    def _release(self, step: Value, when: Value) -> None:
        """Tell the producer that the stage of a step is empty."""
        with self.block.when(when):
            self.block.signal(Signal.ARRIVE, self._empty + step % self._stages, 1)

    def _descriptors(self, factor: int, box: Pointer) -> list[mma.Descriptor]:
        """The descriptors of the boxes from this one on, for each `wgmma` along k."""
        along_k = self._form.along_k[factor]
        first = mma.Descriptor.of(box, _BOX_BYTES, TILE * LINE, not along_k, 1)
        return [first.moved(i * (32 if along_k else 16 * LINE)) for i in range(4)]

    def spare(self) -> Pointer:
        return self._spare
