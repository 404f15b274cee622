"""Cutting matrix products into tiles: which size is fastest, and the table of `ir/gemm.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from jitcore.backends.interface import Device, JitBackend
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.gemm import A, B, Field, Form, column

if TYPE_CHECKING:
    from jitcore.backends.cuda.device import CudaDevice

Size = tuple[int, int]


class _Model(NamedTuple):
    """What products cost on a kind of processor, in its cycles."""

    speeds: dict[
        Size, int
    ]  # For each size of tiles, the terms in a cycle. Small jobs take the first.
    launch: int  # Any difference below this is lost in the time of a launch.
    second_launch: int  # For adding up parts.


_WARPGROUPS = _Model(
    {(64, 64): 800, (128, 128): 1500, (128, 256): 1850, (16, 64): 400, (64, 16): 400}, 4000, 30_000
)
_WARPS = _Model({(64, 64): 150, (128, 128): 200, (16, 64): 90, (64, 16): 90}, 4000, 30_000)
_CPU = _Model({(128, 128): 24}, 100_000, 2_000_000)

_CPU_THREADS = 32  # A fixed number, so that sums do not depend on the machine.
_TILE_DEPTH = 128  # Starting and storing a tile costs as much as this depth.
_PART = 256  # The depth of a part is a multiple of this.
_BAND = 16  # So many rows of tiles run side by side, and share their columns in the cache.


class Tiling(NamedTuple):
    size: Size
    part: int  # The depth of each part, if it is less than the whole.


def choose(
    device: Device, dtype: VarType, shapes: Sequence[tuple[int, ...]], split: bool
) -> Tiling:
    """The fastest way for products with these batch sizes, rows, columns and depths."""
    model, processors = _CPU, _CPU_THREADS
    if device.backend is JitBackend.CUDA:
        gpu = cast("CudaDevice", device)
        model = _WARPGROUPS if gpu.target.wgmma and dtype.is_half else _WARPS
        processors = gpu.processors
    depth, times = max(shape[-1] for shape in shapes), dict[Tiling, float]()
    for (rows, cols), speed in model.speeds.items():
        tiles = sum(batch * -(-m // rows) * -(-n // cols) for batch, m, n, _ in shapes) or 1
        for waves in range(3 if split else 1):
            parts = max(waves * processors // tiles, 1)
            part = min(-(-depth // (parts * _PART)) * _PART, depth)
            cycles = -(-tiles * parts // processors) * rows * cols * (part + _TILE_DEPTH) / speed
            cycles = max(cycles, model.launch) + model.second_launch * (part < depth)
            times.setdefault(Tiling((rows, cols), part), cycles)
    return min(times, key=times.__getitem__)


def table(products: NDArray, form: Form) -> NDArray:
    """The rows for all tiles, from rows that describe whole matrices."""
    down, across = (
        -(-products[:, Field.ROWS] // form.rows),
        -(-products[:, Field.COLS] // form.cols),
    )
    counts = down * across
    number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    band, number = np.divmod(number, np.repeat(_BAND * across, counts))
    col, row = np.divmod(number, np.minimum(np.repeat(down, counts) - _BAND * band, _BAND))
    row, col = (row + _BAND * band) * form.rows, col * form.cols
    tiles = np.repeat(products, counts, axis=0).T
    for matrix, start in enumerate(range(column(0), len(tiles), 3)):
        tiles[start] += (matrix != B) * row * tiles[start + 1] + (matrix != A) * col * tiles[
            start + 2
        ]
    tiles[Field.ROWS] = np.minimum(tiles[Field.ROWS] - row, form.rows)
    tiles[Field.COLS] = np.minimum(tiles[Field.COLS] - col, form.cols)
    return tiles.T.astype(np.uint32).ravel()
