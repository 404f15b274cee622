"""What a MATMUL computes: one tile of `C = A B + bias` in each lane.

It is the only instruction of its kernel, and its type is that of all four matrices. Float16 sums in
float32 and rounds once. Buffer 0 is a UInt32 table with a row of `len(Field)` numbers per lane.
Then come A, B, the bias and C of each group. Where there is no bias, any buffer stands in for it.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

SIDE = 128
"""A tile has at most this many rows and columns."""


class Field(IntEnum):
    """A row of the table. Offsets and steps count elements.

    With i < ROWS, j < COLS and k < DEPTH:

        A[A + i * A_STEP + k]    or, transposed, A[A + k * A_STEP + i]
        B[B + k * B_STEP + j]    or, transposed, B[B + j * B_STEP + k]
        bias[BIAS + i * BIAS_ROW_STEP + j * BIAS_COL_STEP]
        C[C + i * C_STEP + j]
    """

    SLOT = 0  # Of the group's A.
    A = 1
    B = 2
    BIAS = 3
    C = 4
    ROWS = 5  # 1 to SIDE.
    COLS = 6  # 1 to SIDE.
    DEPTH = 7  # May be 0.
    A_STEP = 8
    B_STEP = 9
    C_STEP = 10
    BIAS_ROW_STEP = 11
    BIAS_COL_STEP = 12  # 0 or 1.


class Gemm(NamedTuple):
    """The attribute of MATMUL."""

    a_transposed: bool
    b_transposed: bool
    biased: bool

    def written(self, buffers: int) -> range:
        return range(4, buffers, 4)
