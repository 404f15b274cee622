"""What a MATMUL computes: in each lane one tile of `A B`, and element-wise code that follows it.

In its kernel, INPUT is an element of the product, summed in the wide type of the factors. LOAD is
the same element of a further matrix, and so is UNIFORM, for one whose rows are constant. The
operands of MATMUL are the results.

Buffer 0 is a UInt32 table, and buffer 1 has room for the sums of tiles that are cut into parts.
Then come A, B, the further matrices and the results of each group. The table has the maps for bulk
copies of A and B, and then a row for each tile. The lanes go through the rows again and again, for
a batch. A row has the `Field`s, and four numbers for each of A, B, the further matrices and the
results: in pass p, element (i, j) is at `start + p * apart + i * down + j * across`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from jitcore.ir.dtypes import VarType

A, B = 0, 1
"""The positions of the factors in a group."""

START, APART, DOWN, ACROSS = range(4)
FIRST_SLOT = 2
MAP_WORDS = 32
LINE = 128
"""The bytes along k that a GPU takes in one step."""
BOX = 64
"""The rows of A, or columns of B, in a bulk copy."""
_WIDE, _LARGE = 256, 3 << 32  # The shortest side and the terms of a large product.
_MANY, _TINY = 256, 64  # The batch size and the terms of tiny ones.


class Field(IntEnum):
    """The first columns of a tile's row in the table."""

    SLOT = 0  # Of the group's A.
    ROWS = 1  # At least 1.
    COLS = 2
    DEPTH = 3  # May be 0.
    PART = 4  # The parts of a tile's depth have adjacent rows.
    PARTS = 5
    SUMS = 6  # Where those of the first part go, in whole tiles.
    COUNTER = 7  # Is 0 before and after a launch.


def column(matrix: int) -> int:
    """Where the four numbers of a matrix start, in a row of the table."""
    return len(Field) + 4 * matrix


class Form(NamedTuple):
    """All that a program knows of a product's shape."""

    rows: int  # Of the largest tile.
    cols: int
    along_k: tuple[bool, bool]  # For A and B, whether k has step 1. Or else the other axis has.
    approximate: bool = False  # Whether Float32 factors may be rounded to TF32.
    blocks: int = 1  # That should fit on one processor of a GPU.
    warps: int = 4  # That sum a tile there.
    bulk: bool = False  # Whether the table has maps.


class Problem(NamedTuple):
    """What a device needs to know to cut the products of one launch into tiles."""

    dtype: VarType
    approximate: bool
    shapes: Sequence[Sequence[int]]  # The batch size, rows, columns and depth of each product.
    along_k: tuple[bool, bool]
    steps: Sequence[int] | None  # Between the rows of A and of B, if all are 16-byte pieces.

    def tiles(self, rows: int, cols: int) -> int:
        return sum(batch * -(-m // rows) * -(-n // cols) for batch, m, n, _ in self.shapes)

    @property
    def is_large(self) -> bool:
        """Whether a pass over the factors costs little beside the product."""
        return all(
            min(sides) >= _WIDE and batch * math.prod(sides) >= _LARGE
            for batch, *sides in self.shapes
        )

    @property
    def is_tiny(self) -> bool:
        """Whether there are many matrices, so small that they should fuse with the code around."""
        return all(batch >= _MANY and m * n * k <= _TINY for batch, m, n, k in self.shapes)


class Tiling(NamedTuple):
    """How a device cuts a `Problem`. Tiles that would leave processors idle are cut along the
    depth."""

    form: Form
    rows: int  # Of a tile.
    cols: int
    cut: int = 0  # So many tiles at the end are cut.
    parts: int = 1  # Into so many parts.
    wasteful: bool = False  # Whether an ordinary reduction of the terms is better than tiles.
    repack: bool = False  # Whether it pays to copy both factors to aligned rows along k first.
    maps: Sequence[int] = (0,) * (2 * MAP_WORDS)

    @property
    def spare(self) -> int:
        """The number of elements in buffer 1."""
        return self.cut * self.parts * self.form.rows * self.form.cols


class Gemm(NamedTuple):
    """The attribute of MATMUL in a kernel."""

    form: Form
    operands: int  # In a group.
    results: int

    def written(self, buffers: int) -> list[int]:
        group, slots = self.operands + self.results, range(FIRST_SLOT, buffers)
        return [slot for slot in slots if (slot - FIRST_SLOT) % group >= self.operands]
