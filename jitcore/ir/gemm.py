"""What a MATMUL computes: in each lane one tile of `A B`, and element-wise code that follows it.

In its kernel, INPUT is an element of the product, summed in the wide type of the factors. LOAD is
the same element of a further matrix, and so is UNIFORM, for one whose rows are constant. The
operands of MATMUL are the results.

Buffer 0 is a UInt32 table with a row for each lane. Then come A, B, the further matrices and the
results of each group. A row has the `Field`s, and then three numbers for each of A, B, the further
matrices and the first result: element (i, j) of the tile is at `start + i * down + j * across`.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

A, B = 0, 1
"""The positions of the factors in a group."""


class Field(IntEnum):
    SLOT = 0  # Of the group's A.
    ROWS = 1  # At least 1.
    COLS = 2
    DEPTH = 3  # May be 0.


def column(matrix: int) -> int:
    """Where the three numbers of a matrix start, in a row of the table."""
    return len(Field) + 3 * matrix


class Form(NamedTuple):
    """All that a program knows of a product's shape."""

    rows: int  # Of the largest tile.
    cols: int
    along_k: tuple[bool, bool]  # For A and B, whether k has step 1. Or else the other axis has.
    approximate: bool  # Whether Float32 factors may be rounded to TF32.


class Gemm(NamedTuple):
    """The attribute of MATMUL in a kernel."""

    form: Form
    operands: int  # In a group.
    results: int

    def written(self, buffers: int) -> list[int]:
        group = self.operands + self.results
        return [slot for slot in range(1, buffers) if (slot - 1) % group >= self.operands]
