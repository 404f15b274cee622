"""MATMUL: a block takes tiles in turn, and each of its warps sums a rectangle of the tile."""

from __future__ import annotations

from collections.abc import Iterator

from jitcore.ir.builder import Value, select
from jitcore.ir.gemm import LINE, Field, Form
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32
from jitcore.lowering.gpu.block import Block, Step
from jitcore.lowering.gpu.gemm.by_warpgroups import ByWarpgroups
from jitcore.lowering.gpu.gemm.by_warps import ByWarps
from jitcore.lowering.gpu.gemm.planning import STRIP, room_for
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import LANES, Words
from jitcore.lowering.pointers import Pointer, Space
from jitcore.lowering.tiles import Epilogue, Strided, Tile

_RADIX = 8  # So many parts of a depth are added at a time.
_Store = tuple[Pointer, Value, Value]  # Where, what and whether.


class _Program:
    """The loop over a block's tiles, and what happens to each after it is summed."""

    def __init__(self, block: Block, kernel: Kernel, form: Form) -> None:
        self.block, self.kernel, self.wide = block, kernel, kernel.instrs[-1].dtype.wide
        # The sums leave in pieces of a strip, which have so many columns.
        widest = (2 * LINE if form.warps > 4 else LINE) // self.wide.itemsize
        self.width = min(widest, form.rows * form.cols // form.warps // STRIP)
        self.stride = STRIP * TILE + 16 // self.wide.itemsize  # The padding avoids bank conflicts.
        spare = block.warps * self.width // TILE * self.stride * self.wide.itemsize
        method = ByWarpgroups if form.bulk else ByWarps
        self.warp = method(block, kernel, room_for(block.target, form.blocks), spare)
        self.width = min(self.width, self.warp.cols)
        self.zeros = block.full(self.wide, self.warp.cols // 2)

    def work(self) -> None:
        block, lanes = self.block, self.block.word(LANES, U32)
        self.totals = [block.variable(self.zeros) for _ in range(self.warp.strips)]
        depth = block.variable(Tile(block, self.kernel, block.number).depth)
        with block.count(block.number, lanes, block.blocks, Vote.BLOCK) as number:
            with self.warp.summing(depth.value, self.totals):  # This hides reading the table.
                following = (number + block.blocks).apply(Op.MIN, lanes - 1)
                depth.value = Tile(block, self.kernel, following).depth
                epilogue = (tile := Tile(block, self.kernel, number)).epilogue()
            spare = self.warp.spare()
            with block.when(self._add_parts(tile, number, spare.view(U32)), Vote.BLOCK):
                self._finish(tile, epilogue, spare)

    def _add_parts(self, tile: Tile, number: Value, spare: Pointer) -> Value:
        """Combine the parts of a tile whose depth was cut, and tell whether this block ends up with
        the whole sums.

        Parts meet in a tree. At each node, the block that comes last adds them all, in their order.
        """
        block, piece = self.block, 16 // self.wide.itemsize
        is_last, stride = block.variable(block.index(1) == 1), block.variable(1)

        def places(part: Value) -> list[list[Pointer]]:
            start = tile.sums_of(part, self.wide).view(space=Space.VOLATILE) + block.thread * piece
            firsts = range(0, len(self.totals) * self.zeros.length, self.zeros.length)
            pieces = range(0, self.zeros.length, piece)
            return [[start + (first + i) * block.threads for i in pieces] for first in firsts]

        with block.when(tile.parts > 1, Vote.BLOCK), block.repeat(Vote.BLOCK) as again:
            apart = stride.value
            first = tile.part & 0 - apart * _RADIX
            stop = tile.parts.apply(Op.MIN, first + apart * _RADIX)
            for total, row in zip(self.totals, places(tile.part & 0 - apart)):
                sums = total.value
                for i, place in enumerate(row):
                    place.store(sums[i * piece : (i + 1) * piece])
            block.sync(Step.FENCE)
            block.barrier()
            others = (stop - first - 1) >> (apart - 1).apply(Op.POPCNT)
            counter = tile.field(Field.COUNTER, number - tile.part + first + apart - 1)
            before = counter.atomic(Op.MOD, others, when=(block.thread == 0) & (others > 0))
            spare.store(before, block.thread == 0)
            is_last.value = last = spare.load() == others
            with block.when(last, Vote.BLOCK):
                block.sync(Step.FENCE)
                for total in self.totals:
                    total.value = self.zeros
                with block.count(first, stop, apart, Vote.BLOCK) as part:
                    for total, row in zip(self.totals, places(part)):
                        total.value += block.pack([place.load(piece) for place in row])
            block.barrier()  # The pass would place this where it slows down all tiles.
            stride.value = apart * _RADIX
            again(last & (apart * _RADIX < tile.parts))
        return is_last.value

    def _finish(self, tile: Tile, epilogue: Epilogue, spare: Pointer) -> None:
        """Compute the epilogue of a tile, and store the results. Each warp passes its sums through
        shared memory, so that a thread gets adjacent ones."""
        block, lane, width = self.block, self.block.lane, self.width
        exchanges = spare.owned_by(Vote.WARP).view(self.wide)
        exchange = exchanges.step(block.warp, width // TILE * self.stride)
        run = min(max(16 // x.buffer.dtype.itemsize for x in epilogue.varying), TILE, width // 4)
        across, odd, one = self.warp.cols // width, tile.cols, block.index(1)
        for matrix in epilogue.varying:
            odd |= matrix.start | matrix.down | select(matrix.across == 1, tile.cols, 1)

        def at(row: Value, col: Value) -> Pointer:
            """The sums at (row, col), (row, col + 1), and the same 8 rows down, for an even col."""
            return exchange.step(col // TILE, self.stride).step(row, 2 * TILE).step(col % TILE, 2)

        def adjacent(sums: Value, row: Value, col: Value) -> list[_Store]:
            inside = (row < tile.rows) & (col < tile.cols)

            def load(matrix: Strided) -> Value:
                return matrix._replace(across=one).at(row, col).load(run, inside)

            results = epilogue.results(sums, load, lambda x: x.at(row, 0).load(0, inside))
            return [(x._replace(across=one).at(row, col), value, inside) for x, value in results]

        def aligned(top: Value, left: Value) -> Iterator[_Store]:
            i, j = lane // (width // run), lane % (width // run) * run
            for first in range(0, TILE, WARP * run // width):
                fours = [(at(i, j) + 2 * (TILE * first + x)).load(4) for x in range(0, run, 2)]
                for half in 0, 1:
                    sums = block.pack([four[2 * half : 2 * half + 2] for four in fours])
                    yield from adjacent(sums, top + i + (first + TILE * half), left + j)

        def ragged(top: Value, left: Value, first: Value) -> list[_Store]:
            i, j = lane // TILE + first, lane % TILE
            row, cols = top + i, [left + j + x for x in range(0, width, TILE)]
            masks = [(row < tile.rows) & (col < tile.cols) for col in cols]

            def load(matrix: Strided) -> Value:
                return block.pack([matrix.at(row, col).load(0, x) for col, x in zip(cols, masks)])

            start = at(i % TILE, j & 6) + (i // TILE * 2 + j % 2)
            sums = block.pack([start[x * self.stride] for x in range(width // TILE)])
            results = epilogue.results(sums, load, lambda x: x.at(row, 0).load(0, masks[0]))
            return [
                (matrix.at(row, col), element, inside)
                for matrix, value in results
                for element, col, inside in zip(value, cols, masks)
            ]

        own, is_aligned = exchange.step(lane, 4), odd % run == 0
        with block.count(0, len(self.totals) * across) as turn:
            for number in range(len(self.totals) * across):
                with block.when(turn == number, Vote.BLOCK):
                    sums = self.totals[number // across].value[number % across * width // 2 :]
                    for j in range(width // TILE):
                        (own + j * self.stride).store(sums[4 * j : 4 * j + 4])
            top = self.warp.top + turn // across * STRIP
            left = self.warp.left + turn % across * width
            exists = (top < tile.rows) & (left < tile.cols)
            with block.when(exists & is_aligned, Vote.WARP):
                for target, value, inside in [*aligned(top, left)]:  # All loads come first.
                    target.store(value, inside)
            with block.when(exists & ~is_aligned, Vote.WARP), block.count(0, STRIP, 4) as first:
                for target, value, inside in ragged(top, left, first):
                    target.store(value, inside)


def lower_matmul(kernel: Kernel, target: Target, supports: Supports) -> Block:
    """The program of a MATMUL. Each lane of the launch is a tile."""
    form: Form = kernel.instrs[-1].attr.form
    block = Block(target, supports, Words(kernel.buffers, kernel.arguments, 0), WARP * form.warps)
    block.facts |= {"round": 1, "persistent": 1}
    block.blocks_wanted = form.blocks
    tiles = _Program(block, kernel, form)
    tiles.warp.run(tiles.work)
    return block
