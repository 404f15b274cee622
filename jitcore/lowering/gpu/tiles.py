"""Tiles in shared memory. A tile is eight rows of eight elements, one row after the other."""

from __future__ import annotations

from jitcore.ir.builder import Value
from jitcore.ir.ops import TILE, Op
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.pointers import Mode, Pointer

SIZE = TILE**2


def row(first: Pointer, number: Value) -> Pointer:
    """The address of a row, counted through adjacent tiles. Rows of wide types trade places in the
    lower half of a tile, which avoids bank conflicts whether or not it is read transposed."""
    return first.step(number ^ (number >> 2 & 1) if first.dtype.bits > 16 else number, TILE)


def _pair(block: Block, first: Pointer) -> Pointer:
    """The address of this thread's two elements of a tile."""
    return row(first, block.lane // 4).step(block.lane % 4, 2)


def load(block: Block, first: Pointer, count: int, step: int, transposed: bool) -> list[Value]:
    """This thread's share of some tiles that lie `step` elements apart. See `mma.py`."""
    if first.dtype.bits > 16 or block.target.sm < 75:
        if not transposed:
            return [(_pair(block, first) + i * step).load(2) for i in range(count)]
        rows = [row(first, block.lane % 4 * 2 + e) + block.lane // 4 for e in range(2)]
        return [block.pack([each[i * step] for each in rows]) for i in range(count)]
    tiles: list[Value] = []
    for batch in 4, 2, 1:
        # Every thread has to give a valid address, even one that is not used.
        mine = row(first, block.lane % TILE).step(block.lane // TILE % batch, step)
        while count - len(tiles) >= batch:
            place = (mine + len(tiles) * step).place(Mode.READ, transposed)
            found = block.emit(Op.FETCH_TILES, first.dtype, (mine.address,), place, 2 * batch)
            tiles += split(found)
    return tiles


def store(block: Block, first: Pointer, tiles: Value) -> None:
    """Store this thread's share of four adjacent tiles."""
    if first.dtype.bits == 16 and block.target.sm >= 90:
        mine = row(first, block.lane)
        block.emit(
            Op.PUT_TILES, first.dtype, (mine.address, tiles), mine.place(Mode.WRITE, False), 8
        )
        return
    for i, tile in enumerate(split(tiles)):
        (_pair(block, first) + i * SIZE).store(tile)


def split(tiles: Value) -> list[Value]:
    """A thread's share of several tiles, as a pair of elements for each."""
    return [tiles[i : i + 2] for i in range(0, tiles.length, 2)]
