"""Float16 weights and biases as tensor cores read them.

A block copies them to shared memory once, as 8 x 8 tiles with zeros for padding. Those that do not
fit take turns in one place there, or are read from global memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jitcore.backends.cuda.assembly import at, braces
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.panels import blocks_in
from jitcore.backends.cuda.resources import Weights
from jitcore.backends.cuda.vectors import FRAGMENTS, HALF, Vectors
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Axis

TILE_BYTES = 2 * TILE**2


def position(context: Context, axis: Axis, index: str, start: str | int = 0) -> str:
    """`start + axis.at(index)`."""
    asm = context.asm
    within = asm.u32("mad.lo", asm.u32("and", index, TILE - 1), axis.step % 2**32, start)
    return asm.u32("mad.lo", asm.u32("shr", index, 3), axis.tile_step % 2**32, within)


def first_element(context: Context, memory: int, offset: int) -> str:
    """The address of a matrix."""
    itemsize = context.instrs[memory].dtype.itemsize
    return context.asm.element(context.memory(memory), context.scalar(offset), itemsize)


def beyond(context: Context, address: str, nbytes: int) -> str:
    """An operand for a constant distance from an address, which has only 32 bits for it."""
    if nbytes < 2**31:
        return at(address, nbytes)
    return at(context.asm.make("b64", "add.u64", address, nbytes))


class Staging:
    def __init__(self, context: Context, vectors: Vectors) -> None:
        self.context, self.asm, self.vectors = context, context.asm, vectors
        self.addresses: dict[Weights, str] = {}

    def begin(self) -> None:
        context, asm = self.context, self.asm
        for weights in context.resources.staged:
            self.addresses[weights] = asm.reserve_shared(weights.nbytes)
            (self._copy_vector if weights.is_vector else self._copy_matrix)(weights)
        if self.addresses:
            self._finish_copies()
        self._stage = asm.reserve_shared(context.resources.stage_bytes)

    def _finish_copies(self) -> None:
        if self.context.target.sm >= 80:
            self.asm.do("cp.async.wait_all")
        if self.context.target.wgmma:
            self.asm.do("fence.proxy.async.shared::cta")
        self.asm.sync_block()

    @contextlib.contextmanager
    def visiting(self, weights: Weights, converged: bool) -> Iterator[None]:
        """Have the block stage a matrix for one product, if it is not there and there is room."""
        fits = weights.nbytes <= self.context.resources.stage_bytes
        if weights in self.addresses or not (fits and converged):
            yield
            return
        self.addresses[weights] = self._stage
        self.asm.sync_block()
        self._copy_matrix(weights)
        self._finish_copies()
        yield
        del self.addresses[weights]

    def _shares(self, count: int) -> list[tuple[str, str]]:
        """This thread's share of `count` items: each index, and whether it exists."""
        starts = range(0, count, self.context.resources.threads)
        indices = [self.asm.u32("add", self.context.thread, start) for start in starts]
        return [(index, self.asm.test("lt", index, count)) for index in indices]

    def _copy_vector(self, weights: Weights) -> None:
        context, asm, axis = self.context, self.asm, weights.matrix.rows
        source = first_element(context, weights.memory, weights.offset)
        for index, exists in self._shares(blocks_in(axis.size) * TILE):
            address = at(asm.element(source, position(context, axis, index), 2))
            value = context.load("global.nc", HALF, address, asm.test("lt", index, axis.size))
            place = asm.u32("mad.lo", index, 2, self.addresses[weights])
            context.store("shared", HALF, at(place), value, exists)

    def _line(self, weights: Weights, line: str) -> tuple[str, str, str, str]:
        """For one row of a tile: its source, its first column, whether it exists, and its place."""
        context, asm, across = self.context, self.asm, weights.tiles[1]
        rows, cols, _ = weights.matrix
        tile = asm.u32("shr", line, 3)
        row = asm.u32("mad.lo", asm.divide(tile, across), TILE, asm.u32("and", line, 7))
        col = asm.u32("mul.lo", asm.remainder(tile, across), TILE)
        index = position(context, cols, col, position(context, rows, row))
        source = asm.element(first_element(context, weights.memory, weights.offset), index, 2)
        place = asm.u32("mad.lo", line, 16, self.addresses[weights])
        return source, col, asm.test("lt", row, rows.size), place

    def _copy_matrix(self, weights: Weights) -> None:
        context, asm, (_, cols, aligned) = self.context, self.asm, weights.matrix
        lines, contiguous = weights.nbytes // 16, aligned and cols.step == 1
        with asm.count(context.thread, lines, context.resources.threads) as line:
            source, col, inside, place = self._line(weights, line)
            if contiguous and context.target.sm >= 80:  # This fills the line up with zeros.
                left = asm.u32("sub", cols.size, asm.u32("min", col, cols.size))
                nbytes = asm.select(inside, asm.u32("shl", asm.u32("min", left, TILE), 1), 0)
                asm.do("cp.async.cg.shared.global", at(place), at(source), 16, nbytes)
            elif contiguous and cols.size % TILE == 0:
                inside = asm.test("lt", col, cols.size, inside)
                words = asm.make_many("b32", 4, "ld.global.nc.v4.b32", at(source), when=inside)
                asm.do("st.shared.v4.b32", at(place), braces(words))
            else:
                halves = [
                    context.load(
                        "global.nc",
                        HALF,
                        beyond(context, source, 2 * i * cols.step),
                        asm.test("lt", col, max(cols.size - i, 0), inside),
                    )
                    for i in range(TILE)
                ]
                words = [self.vectors.pair(HALF, *halves[i : i + 2])[0] for i in range(0, TILE, 2)]
                asm.do("st.shared.v4.b32", at(place), braces(words))

    def steps(self, instr: Instr) -> tuple[bool, int, int]:
        """Whether a product reads its staged matrix transposed, and the bytes from a tile to the
        next one along the result and along the operand."""
        weights = Weights.of(instr)
        row_bytes = weights.tiles[1] * TILE_BYTES
        if weights.matrix == instr.attr.matrix:
            return False, row_bytes, TILE_BYTES
        return True, TILE_BYTES, row_bytes

    def row_of_tiles(self, instr: Instr, n: int) -> list[str]:
        """The fragments of the tiles that make block `n` of a product's result."""
        count, asm, seat = blocks_in(instr.attr.matrix.cols.size), self.asm, self.context.seat
        base = self.addresses.get(Weights.of(instr))
        if base is None:
            return self._from_global(instr, n, count)
        transposed, n_step, k_step = self.steps(instr)
        line = asm.u32("mad.lo", asm.u32("and", seat, 7), 16, base)
        tiles: list[str] = []
        for batch in 4, 2, 1:
            # Every thread has to give a valid address, even one that is not used.
            tile = asm.u32("and", asm.u32("shr", seat, 3), batch - 1)
            address = asm.u32("mad.lo", tile, k_step, line)
            name = f"ldmatrix.sync.aligned.m8n8.x{batch}{'.trans' * transposed}.shared.b16"
            while count - len(tiles) >= batch:
                place = at(address, n * n_step + len(tiles) * k_step)
                tiles += asm.make_many("b32", batch, name, place)
        return tiles

    def _from_global(self, instr: Instr, n: int, count: int) -> list[str]:
        context, asm, vectors = self.context, self.asm, self.vectors
        rows, cols, aligned = instr.attr.matrix
        col = asm.u32("shl", vectors.t, 1)
        index = position(context, cols, col, position(context, rows, vectors.g))
        mine = asm.element(first_element(context, *instr.args[:2]), index, 2)
        row_inside = None
        if TILE * (n + 1) > rows.size:
            row_inside = asm.test("lt", vectors.g, rows.size - TILE * n)
        tiles = []
        for k in range(count):
            start, left = n * rows.tile_step + k * cols.tile_step, cols.size - TILE * k
            # Not `.nc`, or the assembler may keep the whole matrix across the loop over lanes.
            if aligned and cols.step == 1 and left >= TILE:
                place = beyond(context, mine, 2 * start)
                tiles.append(asm.make("b32", "ld.global.b32", place, when=row_inside))
                continue
            halves = []
            for i in range(2):
                inside = row_inside if left >= TILE else asm.test("lt", col, left - i, row_inside)
                place = beyond(context, mine, 2 * (start + i * cols.step))
                halves.append(context.load("global", HALF, place, inside))
            tiles += vectors.pair(HALF, *halves)
        return tiles

    def vector(self, value: int, instr: Instr) -> None:
        """A VECTOR. One that is staged takes no registers until it is used."""
        context, asm, vectors = self.context, self.asm, self.vectors
        base, axis = self.addresses.get(Weights.of(instr)), instr.attr.rows
        if base is None:
            start, size = first_element(context, *instr.args), instr.dtype.itemsize
            places = [beyond(context, start, size * axis.at(i)) for i in range(axis.size)]
            vectors.define_elements(value, [context.load("global", instr.dtype, p) for p in places])
            return
        mine = asm.u32("mad.lo", vectors.t, 4, base)
        vectors.layouts[value] = FRAGMENTS
        vectors.loaders[value] = lambda j: (
            [(asm.make("b32", "ld.shared.b32", at(mine, 16 * j)),)] * 4
        )
