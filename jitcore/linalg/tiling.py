"""The table of `ir/gemm.py`, which has a row for each tile of a launch."""

from __future__ import annotations

import numpy as np

from jitcore.ir.dtypes import NDArray
from jitcore.ir.gemm import ACROSS, DOWN, A, B, Field, Tiling, column

_BAND = 16  # So many rows of tiles run side by side, and share their columns in the cache.
_GRAIN = 64  # A part of the depth starts at a multiple of this.


def table(tiling: Tiling, products: NDArray) -> NDArray:
    """The table for all tiles, from rows that describe whole matrices."""
    down = -(-products[:, Field.ROWS] // tiling.rows)
    across = -(-products[:, Field.COLS] // tiling.cols)
    counts = down * across
    number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    band, number = np.divmod(number, np.repeat(_BAND * across, counts))
    col, row = np.divmod(number, np.minimum(np.repeat(down, counts) - _BAND * band, _BAND))
    row, col = (row + _BAND * band) * tiling.rows, col * tiling.cols
    tiles = np.repeat(products, counts, axis=0).T
    for matrix, start in enumerate(range(column(0), len(tiles), column(1) - column(0))):
        tiles[start] += (matrix != B) * row * tiles[start + DOWN]
        tiles[start] += (matrix != A) * col * tiles[start + ACROSS]
    tiles[Field.ROWS] = np.minimum(tiles[Field.ROWS] - row, tiling.rows)
    tiles[Field.COLS] = np.minimum(tiles[Field.COLS] - col, tiling.cols)
    tiles[Field.PARTS] = 1
    if cut := tiling.cut:
        tiles = np.hstack([tiles[:, :-cut], _in_parts(tiles[:, -cut:], tiling.parts)])
    return np.concatenate([tiling.maps, tiles.T.ravel()]).astype(np.uint32)


def _in_parts(tiles: NDArray, count: int) -> NDArray:
    parts = np.repeat(tiles, count, axis=1)
    first, parts[Field.PART] = np.divmod(np.arange(parts.shape[1]), count)
    parts[Field.PARTS], parts[Field.SUMS] = count, first * count
    grains = -(-parts[Field.DEPTH] // _GRAIN)
    start, stop = ((parts[Field.PART] + end) * grains // count * _GRAIN for end in (0, 1))
    parts[column(A)] += start * parts[column(A) + ACROSS]
    parts[column(B)] += start * parts[column(B) + DOWN]
    parts[Field.DEPTH] = np.minimum(parts[Field.DEPTH], stop) - start
    return parts
