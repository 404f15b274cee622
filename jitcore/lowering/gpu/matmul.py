"""MATMUL: a block takes tiles in turn, and each of its warps sums a rectangle of the tile.

The factors pass through a ring of stages in shared memory. Copies run some stages ahead of the
products, also from one tile into the next. Which stage an access reaches is known only at run
time, so the barriers around the ring are placed here and not by the pass.
"""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir.builder import Value, select
from jitcore.ir.gemm import A, B, Form
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import mma
from jitcore.lowering.gpu.block import Block, Step
from jitcore.lowering.gpu.slabs import LINE, Slab
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import LANES, Words
from jitcore.lowering.memory import Pointer
from jitcore.lowering.tiles import Epilogue, Strided, Tile

_STAGES = 4
_STRIP = 2 * TILE  # The rows of one matrix instruction, in each warp.


class _Program:
    def __init__(self, block: Block, kernel: Kernel) -> None:
        self.block, self.kernel, self.dtype = block, kernel, kernel.instrs[-1].dtype
        form: Form = kernel.instrs[-1].attr.form
        self.depth = LINE // self.dtype.itemsize  # Of a stage.
        self.multiplier = mma.Multiplier(block, self.dtype, form.approximate)
        self.asynchronous = (
            mma.by_warpgroups(block.target, block.warps, self.dtype) and min(form[:2]) >= 64
        )
        self.slabs = [Slab(block, self.dtype, *each) for each in zip(form, form.along_k)]
        self.size = sum(slab.size for slab in self.slabs)
        room = block.target.shared_bytes // (self.size * self.dtype.itemsize)
        paired = self.asynchronous and form.rows * form.cols == 128 * 128
        self.stages = max(min(room, 3 if paired else _STAGES), 2)
        # The products of one stage are still running when those of the next one start.
        self.overlap = int(self.asynchronous and not paired)
        self.ahead = self.stages - 1 - self.overlap
        self.ring = block.shared(self.dtype, self.stages * self.size, 1024)
        block.blocks_wanted = 2 if paired else 1
        down = min(block.warps if self.asynchronous or form.cols <= _STRIP else 2, form.rows // 16)
        self.rows, self.cols = form.rows // down, form.cols * down // block.warps  # Of a warp.
        self.top, self.left = block.warp % down * self.rows, block.warp // down * self.cols
        self.zeros = block.full(self.dtype.wide, self.cols // 2)
        self.totals = [block.variable(self.zeros) for _ in range(0, self.rows, _STRIP)]
        self.count = block.word(LANES, U32)
        # How far the copies have come: the next tile, and what is left of the current one.
        self.following, self.remaining = block.variable(block.number), block.variable(0)

    def run(self) -> None:
        block = self.block
        with block.count(0, self.ahead) as first:
            self._fetch(first)
        current = block.variable(0)
        with block.count(block.number, self.count, block.blocks, Vote.BLOCK) as number:
            tile = Tile(block, self.kernel, number)
            for total in self.totals:
                total.value = self.zeros
            with block.count(0, (tile.depth.apply(Op.MAX, 1) - 1) // self.depth + 1, 1, Vote.BLOCK):
                self._step(stage := current.value)
                current.value = self._later(stage, 1)
            epilogue = tile.epilogue()
            if self.asynchronous:
                block.sync(Step.AWAIT_PRODUCTS, 0)
            block.barrier()
            self._finish(tile, epilogue, self._later(current.value, self.stages - 1))

    def _later(self, stage: Value, steps: int) -> Value:
        return (stage + steps).apply(Op.MIN, stage - (self.stages - steps))

    def _starts(self, stage: Value) -> tuple[Pointer, Pointer]:
        start = replace(self.ring, area=None).step(stage, self.size)
        return start, start + self.slabs[A].size

    def _step(self, stage: Value) -> None:
        block = self.block
        block.await_copies(but=self.ahead - 1)
        block.barrier()
        if self.asynchronous:
            self._by_warpgroups(*self._starts(stage))
        self._fetch(self._later(stage, self.ahead))
        if self.asynchronous:
            block.sync(Step.AWAIT_PRODUCTS, self.overlap)
        else:
            self._by_warps(*self._starts(stage))

    def _fetch(self, stage: Value) -> None:
        """Start the copies for the next stage, if there is any work left."""
        block, number = self.block, self.following.value
        is_over = self.remaining.value == 0
        with block.when(~is_over | (number < self.count), Vote.BLOCK):
            with block.when(is_over, Vote.BLOCK):
                tile = Tile(block, self.kernel, number)
                for position, size in (A, tile.rows), (B, tile.cols):
                    matrix = tile.matrix(position, self.dtype)
                    step = (
                        matrix.down if self.slabs[position].along_k != position else matrix.across
                    )
                    self.slabs[position].aim(matrix.at(0, 0), step, size)
                self.following.value, self.remaining.value = number + block.blocks, tile.depth
            remaining = self.remaining.value
            for slab, start in zip(self.slabs, self._starts(stage)):
                slab.fill(start, remaining)
            self.remaining.value = remaining - remaining.apply(Op.MIN, self.depth)
        block.commit_copies()

    def _by_warpgroups(self, a: Pointer, b: Pointer) -> None:
        lefts = self.slabs[A].descriptors(a, self.block.warp // 4 * 64)
        pairs = list(zip(lefts, self.slabs[B].descriptors(b, 0)))
        with mma.warpgroup(self.block, but=None):
            for left, right in pairs:
                mma.add_async(self.totals[0], left, right)

    def _by_warps(self, a: Pointer, b: Pointer) -> None:
        block, multiplier = self.block, self.multiplier

        def add(half: Value) -> None:
            lefts = [*map(multiplier.left, self.slabs[A].tiles(a, self.top, self.rows, half))]
            rights = [*map(multiplier.right, self.slabs[B].tiles(b, self.left, self.cols, half))]
            for total, top, bottom in zip(self.totals, lefts[::2], lefts[1::2]):
                old = total.value
                sums = (old[4 * j : 4 * j + 4] for j in range(len(rights)))
                new = [multiplier.add(x, top, bottom, right) for x, right in zip(sums, rights)]
                total.value = block.pack(new)

        if multiplier.instructions:
            add(block.index(0))
            add(block.index(1))
            return
        with block.count(0, 2) as half:
            add(half)

    def _finish(self, tile: Tile, epilogue: Epilogue, stage: Value) -> None:
        """Each warp passes its sums through the last stage, so that a thread gets adjacent ones."""
        block, wide, lane = self.block, self.dtype.wide, self.block.lane
        width, piece = min(self.cols, 2 * LINE // wide.itemsize), 16 // wide.itemsize
        board = self.ring.owned_by(Vote.WARP).step(stage, self.size).view(wide)
        board = board.step(block.warp, _STRIP * width)

        def at(row: Value, col: Value | int) -> Pointer:
            twist = row % 4 * TILE % width ^ (col // (TILE * piece) * piece if piece == 4 else 0)
            return board + (row * width + (twist ^ col))

        across = self.cols // width
        with block.count(0, len(self.totals) * across) as turn:
            for number in range(len(self.totals) * across):
                with block.when(turn == number, Vote.BLOCK):
                    sums = self.totals[number // across].value[number % across * width // 2 :]
                    for j in range(width // TILE):
                        place = at(lane // 4, lane % 4 * 2 + TILE * j)
                        place.store(sums[4 * j : 4 * j + 2])
                        (place + TILE * width).store(sums[4 * j + 2 : 4 * j + 4])
            top, left = self.top + turn // across * _STRIP, self.left + turn % across * width
            run = min(max(16 // x.buffer.dtype.itemsize for x in epilogue.varying), TILE)
            odd = tile.cols
            for matrix in epilogue.varying:
                odd |= matrix.start | matrix.down | select(matrix.across == 1, tile.cols, 1)

            def aligned() -> None:
                stores = []
                for first in range(0, _STRIP, WARP * run // width):
                    i, j = lane // (width // run) + first, lane % (width // run) * run
                    sums = block.pack([at(i, j + x).load(piece) for x in range(0, run, piece)])
                    row, col = top + i, left + j
                    inside = (row < tile.rows) & (col < tile.cols)

                    def place(matrix: Strided) -> Pointer:
                        return matrix._replace(across=block.index(1)).at(row, col)

                    found = epilogue.results(
                        sums, row, inside, lambda x: place(x).load(sums.length, inside)
                    )
                    stores += [(place(matrix), value, inside) for matrix, value in found]
                for target, value, inside in stores:
                    target.store(value, inside)

            def ragged() -> None:
                with block.count(0, _STRIP, 2) as first:
                    i, js = lane // 16 + first, [lane % 16 + x for x in range(0, width, 16)] * 2
                    js = js[: max(width // 16, 2)]
                    row, cols = top + i, [left + j for j in js]
                    masks = [(row < tile.rows) & (col < tile.cols) for col in cols]

                    def load(matrix: Strided) -> Value:
                        return block.pack(
                            [matrix.at(row, c).load(0, x) for c, x in zip(cols, masks)]
                        )

                    sums = block.pack([at(i, j).load() for j in js])
                    for matrix, value in epilogue.results(sums, row, masks[0], load):
                        for element, col, inside in zip(value, cols, masks):
                            matrix.at(row, col).store(element, inside)

            run = max(run, piece)
            with block.when((top < tile.rows) & (left < tile.cols), Vote.WARP):
                block.either(odd % run == 0, aligned, ragged, Vote.WARP)


def program(kernel: Kernel, target: Target, supports: Supports) -> Block:
    form: Form = kernel.instrs[-1].attr.form
    threads = 256 if form.rows * form.cols >= 128 * 128 else 128
    block = Block(target, supports, Words(kernel.buffers, kernel.arguments, 0), threads)
    block.facts |= {"round": 1, "persistent": 1}
    _Program(block, kernel).run()
    return block
