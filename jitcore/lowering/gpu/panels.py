"""Dividing a sum of outer products into panels, and each panel among the warps of a block."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jitcore.ir.ops import TILE

ROWS = 8
"""The blocks of rows in a panel. `wgmma` gives two of them to each of four warps."""


def blocks_in(length: int) -> int:
    """The number of blocks of eight elements in a vector."""
    return -(-length // TILE)


class Share(NamedTuple):
    """One axis of a panel: its blocks from `first` on, which are shared out in so many ways."""

    first: int
    blocks: int
    ways: int

    @property
    def each(self) -> int:
        """The number of blocks that one warp gets."""
        return -(-self.blocks // self.ways)


class Panel(NamedTuple):
    """A rectangle of a sum, shared out among the warps of a block. If its rows and columns do not
    occupy all warps, the lanes are shared out too, in `lane_ways`."""

    rows: Share
    cols: Share
    lane_ways: int
    swapped: bool  # Whether the rows are the elements of the second factor.
    by_warpgroup: bool

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """A warp's tiles of 16 x 8, by their first block of rows and their block of columns."""
        return list(itertools.product(range(0, self.rows.each, 2), range(self.cols.each)))

    @property
    def sums(self) -> int:
        """The number of elements that each thread holds."""
        return 4 * -(-self.rows.each // 2) * self.cols.each


def panels(down: int, across: int, warps: int, wgmma: bool) -> Iterator[Panel]:
    """Cut a matrix of so many blocks into panels, with at most 64 sums for each thread."""
    if swapped := wgmma and down < ROWS <= across:
        down, across = across, down
    powers, widest = [2**i for i in range(warps.bit_length())], 4 * warps
    for top, left in itertools.product(range(0, down, ROWS), range(0, across, widest)):
        rows, cols = min(ROWS, down - top), min(widest, across - left)
        together = wgmma and rows == ROWS
        options = [
            Panel(Share(top, rows, r), Share(left, cols, c), warps // (r * c), swapped, together)
            for r, c in itertools.product([4] if together else powers, powers)
            if r * c <= warps
        ]
        yield min(
            options,
            key=lambda p: (p.sums, (p.rows.each + p.cols.each) / p.lane_ways, p.rows.each),
        )
