"""Taking the lanes in tiles, where a kernel reads the columns of a matrix as its rows.

The next rows of a tile then read the elements that follow in memory. So a read fetches a register
of those for each lane, and transposes them into a cache, from which the next rows load packets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.lowering.axes import pieces, quotient
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.sites import Site
from jitcore.lowering.cpu.worker import Chunk, Worker
from jitcore.lowering.pointers import Pointer

_ROWS, _COLUMNS = 128, 256  # Of a tile.
_CHEAP = 128  # A costlier kernel has fewer rows in a tile, so that threads can share the work.
_PITCH = _COLUMNS + 144  # With room for the packets that stick out of a tile.
_LARGEST = 2**31  # The cache is for smaller arrays, so that this is no index of theirs.


class Row(NamedTuple):
    """Some whole packets in one row of a tile."""

    start: Value
    stop: Value
    left: Value  # The lane in the tile's first column.
    number: Value


@contextmanager
def rows(code: Worker, chunk: Chunk, length: Value) -> Iterator[Row]:
    """The loop over a chunk's share of the tiles. The partly filled packet lies in none."""
    aligned, across = 2**64 - code.width, pieces(length, _COLUMNS)
    whole = code.word(Field.LANES) & aligned
    height = pieces(some := whole.apply(Op.MAX, 1), length)
    most = _ROWS >> min(code.cost // _CHEAP, _ROWS - 1).bit_length()
    tiles = pieces(height, most) * across
    begin, end = chunk.share(tiles, some)
    with code.count(begin, select(chunk.partial, begin + 1, end)) as tile:
        band = quotient(tile, across)
        top, column = band * most, (tile - band * across) * _COLUMNS
        with code.count(0, select(chunk.partial, 1, (height - top).apply(Op.MIN, most))) as row:
            first = (top + row) * length
            ends = first + column, first + length.apply(Op.MIN, column + _COLUMNS)
            packets = [(x + (code.width - 1) & aligned).apply(Op.MIN, whole) for x in ends]
            lanes = zip((chunk.start, chunk.stop, chunk.start), (*packets, ends[0]))
            start, stop, left = (select(chunk.partial, *options) for options in lanes)
            with code.when(start < stop):
                yield Row(start, stop, left, row.cast(U32))


def _fill(code: Worker, base: Pointer, tags: Pointer, cached: Pointer, depth: int) -> None:
    with code.count(0, code.width, depth) as first:
        columns = [(base + (tags + first)[i]).load(depth) for i in range(depth)]
        for i, row in enumerate(transposed(code, columns)):
            (cached + first + i * _PITCH).store(row)


class Columns:
    """The cache of one read. A column holds the elements from the index in its tag on."""

    def __init__(self, code: Worker, dtype: VarType) -> None:
        self._depth = min(code.side(dtype), code.width, 16)
        self._tags = code.scratch(U32, _PITCH)
        self._cached = code.scratch(dtype, self._depth * _PITCH)
        with code.count(0, _PITCH, 16) as column:
            (self._tags + column).store(code.full(U32, 16, _LARGEST))

    def read(self, site: Site, row: Row, otherwise: Callable[[], list[Value]]) -> list[Value]:
        code, column, depth = site.packet.code, site.packet.start - row.left, self._depth
        tags, cached, down = self._tags + column, self._cached + column, row.number % depth
        wanted, last = site.at - down, site.size - depth
        fits = last < _LARGEST - depth
        for lane in range(0, code.width, depth):  # The columns take turns to ask for more.
            code.prefetch(site.base + (tags + down)[lane] + (2 * depth - 1))

        def misses() -> Value:
            return site.mask & (tags.load(code.width) != wanted)

        def refill() -> list[Value]:
            # If no lane finds its tag in a later row, the rows do not follow each other after all.
            with code.when(fits & ((down == 0) | code.any(site.mask & ~missing))):
                tags.store(select(site.mask, wanted, tags.load(code.width)).apply(Op.MIN, last))
                code.call(_fill, site.base, tags, cached, depth)
            return [fits & ~code.any(misses())]

        def load() -> list[Value]:
            return [select(site.mask, cached.step(down, _PITCH).load(code.width), 0)]

        (found,) = code.either(code.any(missing := misses()), refill, lambda: [fits])
        return code.either(found, load, otherwise)
