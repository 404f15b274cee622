"""Weights and biases as tensor cores read them.

A block copies them to shared memory once, as tiles with zeros for padding. Those that do not fit
stream through one place there, a chunk of rows at a time, or are read from global memory.
"""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Axis, Op
from jitcore.lowering.code import Index
from jitcore.lowering.gpu import tiles
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.panels import blocks_in
from jitcore.lowering.gpu.resources import Weights
from jitcore.lowering.gpu.vectors import FRAGMENTS, Vectors
from jitcore.lowering.pointers import Pointer, Space


def position(axis: Axis, index: Value) -> Value:
    """`axis.at(index)`, for an index that is known only at run time."""
    return index % TILE * (axis.step % 2**32) + index // TILE * (axis.tile_step % 2**32)


class Staged(NamedTuple):
    """The tiles in shared memory that make some blocks of a product's result."""

    first: Pointer
    n_step: int  # The elements from a tile to the next one along the result,
    k_step: int  # and along the operand.
    transposed: bool

    @staticmethod
    def of(first: Pointer, across: int, transposed: bool) -> Staged:
        steps = across * tiles.SIZE, tiles.SIZE
        return Staged(first, steps[transposed], steps[not transposed], transposed)


class Staging:
    """Brings the weights of a kernel to where its products read them."""

    def __init__(self, context: Context, vectors: Vectors) -> None:
        self.context, self.block, self.vectors = context, context.block, vectors
        self._resident: dict[Weights, Pointer] = {}

    def begin(self) -> None:
        """Copy the weights that stay in shared memory, and set aside the stage for the others."""
        block = self.block
        for weights in self.context.resources.staged:
            count = weights.nbytes // weights.dtype.itemsize
            place = self._resident[weights] = block.shared(weights.dtype, count)
            if weights.is_vector:
                self._copy_vector(weights, place)
            else:
                self._copy_matrix(weights, place, (0, 0), weights.tiles)
        if self._resident:
            block.commit_copies()
            block.await_copies(*self._resident.values())
        self._stage = block.shared(VarType.UInt8, self.context.resources.stage_bytes)

    def _start(self, weights: Weights) -> Pointer:
        return self.context.memory(weights.memory) + self.context.scalar(weights.offset)

    def _copy_vector(self, weights: Weights, place: Pointer) -> None:
        block, axis = self.block, weights.matrix.rows
        for first in range(0, padded := blocks_in(axis.size) * TILE, block.threads):
            index = block.thread + first
            value = (self._start(weights) + position(axis, index)).load(when=index < axis.size)
            (place + index).store(value, index < padded)

    def _copy_matrix(
        self, weights: Weights, place: Pointer, corner: tuple[Index, Index], shape: tuple[int, int]
    ) -> None:
        """Start to copy the tiles from a corner on. A thread takes 16 bytes at a time."""
        block, (rows, cols, aligned), (down, across) = self.block, weights.matrix, shape
        size, contiguous = 16 // weights.dtype.itemsize, aligned and cols.step == 1
        with block.count(block.thread, down * across * tiles.SIZE // size, block.threads) as piece:
            line, within = piece // (TILE // size), piece % (TILE // size) * size
            row = (line // TILE // across + corner[0]) * TILE + line % TILE
            col = (line // TILE % across + corner[1]) * TILE + within
            source = self._start(weights) + (position(rows, row) + position(cols, col))
            left = select(row < rows.size, cols.size - col.apply(Op.MIN, cols.size), 0)
            target = tiles.row(place, line) + within
            if contiguous and block.target.sm >= 80:
                block.start_copy(target, source, left.apply(Op.MIN, size))
            elif contiguous and cols.size % size == 0:
                target.store(source.load(size, left > 0))
            else:
                elements = [(source + i * cols.step).load(when=left > i) for i in range(size)]
                target.store(block.pack(elements))

    def streamable(self, instr: Instr) -> int:
        """How many blocks of a product's result the stage has room for. 0 if it needs none."""
        if Weights.of(instr) in self._resident:
            return 0
        return self.context.resources.stage_bytes // Weights.bytes_per_block(instr)

    def chunk(self, instr: Instr, first: Index, count: int, streams: bool) -> Staged | None:
        """The weights for so many blocks of a product's result, or None if they stay in global
        memory."""
        weights = Weights.of(instr)
        transposed, (down, across) = weights.matrix != instr.attr.matrix, weights.tiles
        if weights in self._resident:
            whole = Staged.of(self._resident[weights], across, transposed)
            return whole._replace(first=whole.first.step(first, whole.n_step))
        if not streams:
            return None
        corner, shape = ((0, first), (down, count)) if transposed else ((first, 0), (count, across))
        place = self._stage.part(0, self.context.resources.stage_bytes).view(weights.dtype)
        self._copy_matrix(weights, place, corner, shape)
        self.block.commit_copies()
        self.block.await_copies(place)
        return Staged.of(place, shape[1], transposed)

    def from_global(self, instr: Instr, n: Index, k: Index) -> Value:
        """This thread's share of one tile, read from global memory. Only a tile whose position is a
        number can be partly filled."""
        block, (rows, cols, aligned) = self.block, instr.attr.matrix
        row, col = block.lane // 4, block.lane % 4 * 2
        # Not read-only, or the assembler may keep the whole matrix across the loop over lanes.
        mine = self._start(Weights.of(instr)).view(space=Space.GLOBAL)
        mine = mine + (position(rows, row) + position(cols, col))
        mine = mine.step(n, rows.tile_step).step(k, cols.tile_step)
        down, across = (
            min(axis.size - TILE * i, TILE) if isinstance(i, int) else TILE
            for axis, i in ((rows, n), (cols, k))
        )
        inside = row < down if down < TILE else block.literal(VarType.Bool, True)
        if aligned and cols.step == 1 and across == TILE:
            return mine.load(2, inside)
        masks = [inside & (col + i < across) if across < TILE else inside for i in range(2)]
        return block.pack([(mine + i * cols.step).load(when=masks[i]) for i in range(2)])

    def vector(self, value: int, instr: Instr) -> None:
        """Lower a VECTOR. One that is in shared memory takes no registers until it is used."""
        block, vectors, weights = self.block, self.vectors, Weights.of(instr)
        if weights not in self._resident:
            start, axis = self._start(weights).view(space=Space.GLOBAL), instr.attr.rows
            vectors.define_elements(value, [start[axis.at(i)] for i in range(axis.size)])
            return
        place, vectors.layouts[value] = self._resident[weights], FRAGMENTS
        vectors.loaders[value] = lambda j: block.pack(
            [place.step(block.lane % 4, 2).step(j, TILE).load(2)] * 4
        )
