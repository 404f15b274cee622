"""Finding the points near a point: a hashed grid whose cells are as wide as the radius."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from jitcore.algebra.functions import squared_norm
from jitcore.array.base import ArrayBase, Operand
from jitcore.array.derivatives import detach
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.nested.vectors import Nested
from jitcore.control.branches import if_stmt
from jitcore.control.loops import while_loop
from jitcore.geometry.storage import (
    F32,
    I32,
    U32,
    as_rows,
    as_vector,
    backend_of,
    lanes,
    read,
    table,
    vector,
)
from jitcore.geometry.triangles import from_bits, inverse_scale, to_bits
from jitcore.ir.dtypes import VarType
from jitcore.ops import creation, reductions, scans
from jitcore.ops.gather_scatter import scatter_add
from jitcore.ops.mathematics import floor, isfinite, select
from jitcore.ops.sorting import argsort
from jitcore.tracing import regions
from jitcore.trees import evaluation

S = TypeVar("S")

_ENTRY_WORDS = 4  # A point's number, and its coordinates.
_MIN_BUCKETS = 256
_STRIDES = 0.7548776662, 0.5698402910
"""The buckets from one cell to the next along y and z, as fractions of all. Along x it is one.

These are the inverse powers of the plastic number, which spread a block of cells evenly. Adjacent
cells never share a bucket, so no point is found twice.
"""


class NeighborGrid:
    """Points that are sorted into cells, so that those within `radius` of any place can be found.

    `points` is an `Array3f` or an `Array2f`, or a tensor or a NumPy array with a row for each. They
    are copied. `radius` is a number, or an array of width 1. Build a new grid when the points move.
    """

    def __init__(self, points: object, radius: float | FlatArray) -> None:
        if regions.is_symbolic():
            raise RuntimeError("a NeighborGrid cannot be built inside a symbolic loop or branch")
        rows = detach(as_rows("points", points, F32, backend_of(points, radius), (2, 3)))
        count, self._dimension = rows.shape
        if not isinstance(radius, ArrayBase) and not 1e-37 < radius < 1e38:
            raise ValueError(f"radius: expected a positive number that Float32 holds, got {radius}")
        self._radius = detach(type(rows.array)(radius))
        if len(self._radius) != 1:
            raise ValueError(f"radius: expected one number, got {len(self._radius)}")
        evaluation.make_opaque(rows, self._radius)

        def point(index: FlatArray) -> Nested:
            return vector(read(rows.array, index, self._dimension, self._dimension))

        # Points that are not finite go into one more bucket, which no query reads.
        size, own = max(_MIN_BUCKETS, 1 << count.bit_length()), point(lanes(rows.array, count))
        bucket = select(reductions.all(isfinite(own)), self._cell(own, size) % size, size)
        counts = creation.zeros(type(bucket), size + 1)
        scatter_add(counts, 1, bucket)
        order = argsort(bucket)
        self._starts: FlatArray = scans.prefix_sum(counts)
        fields = [order._as(I32)(order), *map(to_bits, point(order))]
        self._entries = table(fields, _ENTRY_WORDS)
        evaluation.eval(self._starts, self._entries)

    def _split(self) -> tuple[Sequence[FlatArray], int]:
        return (self._radius, self._starts, self._entries), self._dimension

    @classmethod
    def _join(cls, children: Sequence[FlatArray], extra: int) -> Self:
        grid = object.__new__(cls)
        (grid._radius, grid._starts, grid._entries), grid._dimension = children, extra
        return grid

    def __repr__(self) -> str:
        return f"NeighborGrid({len(self._entries) // _ENTRY_WORDS} points)"

    @property
    def order(self) -> FlatArray:
        """The UInt32 numbers of all points, cell by cell. Particles that are kept in this order
        are faster to fold over."""
        numbers = self._entries[::_ENTRY_WORDS]
        return self._entries._as(U32)(numbers)

    def _cell(self, point: Nested, size: int) -> FlatArray:
        """Its bucket, before that wraps around. In Float32, far cells would be off by several."""
        wide = self._radius._as(VarType.Float64)
        scale = (1 - 2.0**-16) / wide(self._radius)
        cells = (wide._as(U32)(wide._as(VarType.Int64)(floor(wide(x) * scale))) for x in point)
        return _offset(list(cells), size)

    def fold(
        self, p: Operand, function: Callable[[S, FlatArray], S], initial: S, active: Mask = True
    ) -> S:
        """`total = function(total, j)` for the UInt32 number `j` of each point within the radius of
        `p`, starting from `initial`. The total is a tree, as the state of a loop is. A point at
        exactly the radius counts, and so does one at `p` itself."""
        p = detach(as_vector("p", p, self._radius, self._dimension))
        size, scale = len(self._starts) - 1, inverse_scale([self._radius])
        active = reductions.all(isfinite(p)) & (self._radius > 0) & p[0]._as(VarType.Bool)(active)
        cell, zero = self._cell(p, size), type(self._starts)(0)
        (count,) = read(self._starts, zero + size, 1, 1)

        def start(bucket: FlatArray) -> FlatArray:
            """Past the last bucket, the entries count as starting over."""
            (first,) = read(self._starts, bucket % size, 1, 1)
            first += select(bucket < size, 0, count)
            return first

        def visit(at: FlatArray, total: S) -> tuple[FlatArray, S]:
            entry = select(at < count, at, at - count)
            j, *words = read(self._entries, entry, _ENTRY_WORDS, _ENTRY_WORDS)
            offset = (vector(map(from_bits, words[: self._dimension])) - p) * scale
            is_near = squared_norm(offset) <= (self._radius * scale) ** 2
            return at + 1, if_stmt(
                (total,), is_near, lambda total: function(total, type(at)(j)), lambda total: total,
                arg_labels=["total"], rv_labels=["total"], label="NeighborGrid.fold",
            )  # fmt: skip

        def visit_row(row: FlatArray, total: S) -> tuple[FlatArray, S]:
            """Three cells along x have their entries in one run."""
            steps = [zero - 1, row % 3 - 1, row // 3 - 1][: self._dimension]
            first = (cell + _offset(steps, size)) % size
            end = start(first + 3)
            return row + 1, while_loop((start(first), total), lambda at, _: at < end, visit)[1]

        rows = 3 ** (self._dimension - 1)
        result: S = while_loop((zero, initial), lambda row, _: active & (row < rows), visit_row)[1]
        return result


def _offset(steps: list[FlatArray], size: int) -> FlatArray:
    """The buckets that so many cells along each axis span."""
    strides = (math.floor(size * fraction) | 1 for fraction in _STRIDES)
    return sum((step * stride for step, stride in zip(steps[1:], strides)), steps[0])
