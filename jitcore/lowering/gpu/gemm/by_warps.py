"""Summing the tiles of a MATMUL on any GPU: all threads copy, and each warp multiplies on its own.

Slabs pass through a ring of stages in shared memory. The copies run some steps ahead, also from
one tile into the next. Which stage a step has is known only at run time, so the barriers around the
ring are placed here and not by the pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from jitcore.ir.builder import Value
from jitcore.ir.gemm import LINE, A, B, Form
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.lowering.code import U32, Variable
from jitcore.lowering.gpu import mma
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.gemm.planning import STRIP
from jitcore.lowering.gpu.gemm.slabs import Slab
from jitcore.lowering.gpu.words import LANES
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.tiles import Tile

_MOST_STAGES = 8


class ByWarps:
    """Sums tiles with `mma`. A warp takes some `strips` of rows from `top` on, and `cols` columns
    from `left` on."""

    def __init__(self, block: Block, kernel: Kernel, room: int, spare: int) -> None:
        """The ring takes up to `room` bytes, of which `spare` have to be free between tiles."""
        self.block, self.kernel, self.dtype = block, kernel, kernel.instrs[-1].dtype
        form: Form = kernel.instrs[-1].attr.form
        down = min(block.warps if form.cols == STRIP else 2, form.rows // STRIP)
        self.strips, self.cols = form.rows // STRIP // down, form.cols * down // block.warps
        self.top = block.warp % down * (STRIP * self.strips)
        self.left = block.warp // down * self.cols
        self._multiplier = mma.Multiplier(block, self.dtype, form.approximate)
        self._slabs = [Slab(block, self.dtype, form[:2][i], form.along_k[i]) for i in (A, B)]
        needed = -(-spare // LINE) * self._slabs[A].width
        self._size = max(self._slabs[A].size + self._slabs[B].size, needed)
        self._stages = min(max(room // (self._size * self.dtype.itemsize), 2), _MOST_STAGES)
        self._ring = block.shared(self.dtype, self._stages * self._size)
        self._step = block.variable(0)
        # How far the copies have come: the next tile, and the depth left of the current one.
        self._following, self._depth = block.variable(block.number), block.variable(0)

    def run(self, work: Callable[[], None]) -> None:
        """Start the copies, and call `work`, which uses `summing` for each of this block's
        tiles."""
        with self.block.count(0, self._stages - 1) as step:
            self._fill(step)
        work()

    @contextlib.contextmanager
    def summing(self, depth: Value, totals: list[Variable]) -> Iterator[None]:
        """Set the totals to the next tile's sums. The code within may overlap the last products."""
        block, multiplier = self.block, self._multiplier
        for total in totals:
            total.value = block.literal(self.dtype.wide, 0)
        with block.count(0, depth.apply(Op.MAX, 1), self._slabs[A].width, Vote.BLOCK):
            step = self._step.value
            block.await_copies(but=self._stages - 2)
            block.barrier()
            self._fill(step + (self._stages - 1))
            self._step.value = step + 1
            if not multiplier.instructions:
                with block.count(0, self._slabs[A].width, 2) as k:
                    self._add_pairs(totals, step, k)
            elif self.dtype.is_half:
                self._add_half(totals, step, block.index(0))
                self._add_half(totals, step, block.index(1))
            else:  # Unrolled, this would take too many registers.
                with block.count(0, 2) as half:
                    self._add_half(totals, step, half)
        yield

    def spare(self) -> Pointer:
        """Memory that is free from the end of a tile to the start of the next."""
        self.block.barrier()
        return self._ring.step((self._step.value - 1) % self._stages, self._size)

    def _add_half(self, totals: list[Variable], step: Value, half: Value) -> None:
        """Add the product of one half of a step's slabs to the totals."""
        multiplier, (a, b), rows = self._multiplier, self._starts(step), STRIP * self.strips
        lefts = [*map(multiplier.left, self._slabs[A].tiles(a, self.top, rows, half, True))]
        rights = [
            *map(multiplier.right, self._slabs[B].tiles(b, self.left, self.cols, half, False))
        ]
        for total, top, bottom in zip(totals, lefts[::2], lefts[1::2]):
            old = total.value
            sums = (old[4 * j : 4 * j + 4] for j in range(len(rights)))
            new = [multiplier.add(x, top, bottom, right) for x, right in zip(sums, rights)]
            total.value = self.block.pack(new)

    def _add_pairs(self, totals: list[Variable], step: Value, k: Value) -> None:
        """Without tensor cores, a thread adds two terms to each of the sums that it holds."""
        lane, wide, (a, b) = self.block.lane, self.dtype.wide, self._starts(step)
        row, col = self.top + lane // 4, self.left + lane % 4 * 2
        lefts = [self._slabs[A].pair(a, row, i, k) for i in range(0, STRIP * self.strips, TILE)]
        firsts = range(0, self.cols, TILE)
        rights = [[self._slabs[B].pair(b, col, j + i, k) for i in range(2)] for j in firsts]
        for total, halves in zip(totals, zip(lefts[::2], lefts[1::2])):
            pairs = [(x, y) for columns in rights for x in halves for y in columns]
            for term in range(2):
                left, right = (
                    self.block.pack([x[term].cast(wide) for x in side]) for side in zip(*pairs)
                )
                total.value = left.apply(Op.FMA, right, total.value)

    def _starts(self, step: Value) -> tuple[Pointer, Pointer]:
        """Where the slabs of A and of B lie for a step."""
        start = replace(self._ring, area=None).step(step % self._stages, self._size)
        return start, start + self._slabs[A].size

    def _fill(self, step: Value) -> None:
        """Start to copy the slabs of a step, moving on to the next tile where one ends."""
        block, number, is_over = self.block, self._following.value, self._depth.value == 0
        with block.when(~is_over | (number < block.word(LANES, U32)), Vote.BLOCK):
            with block.when(is_over, Vote.BLOCK):
                tile = Tile(block, self.kernel, number)
                self._slabs[A].aim(tile.matrix(A, self.dtype), tile.rows)
                self._slabs[B].aim(tile.matrix(B, self.dtype, turned=True), tile.cols)
                self._following.value, self._depth.value = number + block.blocks, tile.depth
            depth = self._depth.value
            for slab, start in zip(self._slabs, self._starts(step)):
                slab.copy(start, depth)
            self._depth.value = depth - depth.apply(Op.MIN, self._slabs[A].width)
        block.commit_copies()
