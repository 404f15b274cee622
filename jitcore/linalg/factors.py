"""The shapes of a matrix product: checking them, and locating each operand in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.gemm import FIRST_SLOT, Field, Problem, column
from jitcore.ir.ops import MAX_LANES
from jitcore.linalg import tiling
from jitcore.tracing import views
from jitcore.tracing.node import checked_width
from jitcore.tracing.views import View


class Strides(NamedTuple):
    """Where the elements of a tensor lie. An axis of size 1 has step 0."""

    start: int
    steps: Sequence[int]


@functools.lru_cache(views.CAPACITY)
def strides(view: View | None, shape: Shape) -> Strides | None:
    """The strides of a view's result, taken as a tensor of this shape. None if it has none.

    Without a view, they are those of a dense tensor.
    """
    dense = layout.strides_of(shape)
    if view is None or not view.size:
        return Strides(0, dense)
    # Adjacent axes of the view that step on evenly form a run: from one stride of the result up to
    # another, with one step in the source. Each axis of the shape has to lie within a run.
    start, runs = 0, [(1, 1, 0)]
    for size, stride, _, scale, (piece, *others) in view.axes:
        if others or piece.length != size:
            return None
        start, (low, high, step) = start + piece.first * scale, runs[-1]
        if size > 1:
            if piece.slope * scale != step * (high // low):
                low, step = stride, piece.slope * scale
            runs.append((low, stride * size, step))
    steps = []
    for size, stride in zip(shape, dense):
        fitting = [
            step * (stride // low)
            for low, high, step in runs
            if size == 1 or not (stride % low or high % (stride * size))
        ]
        if not fitting:
            return None
        steps.append(fitting[0] if size > 1 else 0)
    return Strides(start, steps)


class Factor(NamedTuple):
    """An operand's shape, whether the product takes it transposed, and the view that it is."""

    shape: Shape
    transposed: bool = False
    view: View | None = None

    @property
    def sides(self) -> Shape:
        return self.shape[:-3:-1] if self.transposed else self.shape[-2:]

    def strides(self) -> Strides | None:
        """Those of the matrices as the product takes them. None unless a kernel can read these."""
        found = strides(self.view, self.shape)
        if found is None:
            return None
        *batch, down, across = found.steps
        if min(down, across) < 0 or (1 not in (down, across) and min(self.shape[-2:]) > 1):
            return None
        return Strides(
            found.start, (*batch, *((across, down) if self.transposed else (down, across)))
        )

    def __str__(self) -> str:
        return f"{self.shape}{' transposed' * self.transposed}"


Operand = tuple[Shape, bool, View | None]
"""The fields of a Factor, which are quicker to pass than one."""


class Contraction:
    """`C = A B + bias`, where all four have the same number of axes, and C is not transposed.

    If `swapped`, A is the caller's second operand. `shape` is the result's as the caller sees it.
    A factor keeps its view only if the kernel reads through that.
    """

    def __init__(
        self,
        first: Operand,
        second: Operand,
        bias: Shape | None,
        swapped: bool,
        device: Device,
        dtype: VarType,
        approximate: bool,
    ) -> None:
        a, b, self.machine = Factor(*first), Factor(*second), (device, dtype, approximate)
        shapes = f"the shapes {a} and {b}"
        if not (a.shape and b.shape):
            raise ValueError(f"matmul: expected at least one axis, got {shapes}. Scale with *")
        vectors = [len(a.shape) == 1, len(b.shape) == 1]
        if any(x and (y.transposed or swapped) for x, y in zip(vectors, (a, b))):
            raise ValueError(f"matmul: a vector cannot be transposed, got {shapes}")
        a = a._replace(shape=(1, *a.shape)) if vectors[0] else a
        b = b._replace(shape=(*b.shape, 1)) if vectors[1] else b
        if a.sides[1] != b.sides[0]:
            raise ValueError(
                f"matmul: {shapes} do not fit: {a.sides[1]} columns meet {b.sides[0]} rows"
            )
        try:
            batch = layout.common_shape((a.shape[:-2], b.shape[:-2]))
        except ValueError:
            raise ValueError(f"matmul: the batch axes of {shapes} do not broadcast") from None
        if swapped:
            a, b = (x._replace(transposed=not x.transposed) for x in (b, a))
        c = (*batch, a.sides[0], b.sides[1])
        self.shape = (*batch, *(side for side, lacks in zip(c[-2:], vectors) if not lacks))
        added = layout.with_ndim(bias or (), len(self.shape))
        if not layout.broadcasts_to(added, self.shape):
            raise ValueError(
                f"matmul: a bias of shape {bias} does not broadcast to {self.shape}, the shape of "
                f"the product of {shapes}"
            )
        rest = iter(added[len(batch) :])
        added = (*added[: len(batch)], *(1 if lacks else next(rest) for lacks in vectors))
        a, b = (x._replace(shape=layout.with_ndim(x.shape, len(c))) for x in (a, b))
        a, b = (x if x.strides() else x._replace(view=None) for x in (a, b))
        stacked = a._replace(shape=_stacked(a.shape))
        shared = math.prod(b.shape[:-2]) == 1 and not a.transposed and stacked.strides()
        if shared and (added[:-1] == c[:-1] or math.prod(added[:-1]) == 1):
            # One B for all: the batch is so many more rows, which fill tiles better.
            a, b, added, c = stacked, b._replace(shape=b.shape[-2:]), _stacked(added), _stacked(c)
        self.a, self.b, self.added, self.c, self.swapped = a, b, added, c, swapped
        self.size, self.depth = checked_width(math.prod(c)), a.sides[1]
        self.bias = views.broadcasting(added, c) if added != c else None
        self._choose_method(device, dtype, approximate)

    def _choose_method(self, device: Device, dtype: VarType, approximate: bool) -> None:
        (*batch, rows, cols), depth = self.c, self.depth
        a, b = (x.strides() or Strides(0, [0] * len(self.c)) for x in (self.a, self.b))
        piece = 16 // dtype.itemsize
        along_a, step_a, a = _lines(a, False, rows, depth, piece)
        along_b, step_b, b = _lines(b, True, cols, depth, piece)
        self._factors, steps = (a, b), (step_a, step_b) if step_a and step_b else None
        shapes = [(math.prod(batch), rows, cols, depth)]
        self.problem = Problem(dtype, approximate, shapes, (along_a, along_b), steps)
        self.tiling = device.plan_matmul(self.problem)
        wasteful = self.tiling.wasteful or self.problem.is_tiny
        self.tiled = self.size > 0 and not (wasteful and self.size * depth <= MAX_LANES)
        # The kernel passes through the table for each position on the longest axis of the batch.
        self.passes = 1 if self.tiling.cut else max(batch, default=1)

    def across(self, view: View) -> int | None:
        found = self._strides(view)
        return found and found.steps[-1]

    def _strides(self, view: View | None) -> Strides | None:
        return strides(view, (1,) * len(self.c) if view and view.size == 1 else self.c)

    def table(self, views: Sequence[View | None]) -> NDArray:
        sizes = [1, *self.c[:-2]]
        axis = sizes.index(self.passes)
        sizes[axis] = 1
        batch = np.indices(sizes).reshape(len(sizes), -1)
        products = np.zeros((batch.shape[1], column(3 + len(views))), np.int64)
        products[:, : Field.PART] = FIRST_SLOT, *self.c[-2:], self.depth
        for matrix, found in enumerate([*self._factors, *map(self._strides, (*views, None))]):
            assert found is not None
            *steps, down, across = 0, *found.steps
            products[:, column(matrix) : column(matrix + 1)] = 0, steps[axis], down, across
            products[:, column(matrix)] = found.start + np.dot(steps, batch)
        return tiling.table(self.tiling, products)


contraction = functools.lru_cache(1024)(Contraction)


def _lines(
    found: Strides, is_b: bool, outer: int, depth: int, piece: int
) -> tuple[bool, int, Strides]:
    """Whether a factor's dense lines run along k; their distance, or 0 unless they consist of
    aligned pieces; and its strides, in which an axis of size 1 has a step that agrees with both."""
    *batch, down, across = found.steps
    down, across = (across, down) if is_b else (down, across)
    along_k = across == 1 or (depth <= 1 and down != 1)
    step, count, length = (down, outer, depth) if along_k else (across, depth, outer)
    step = step if count > 1 else piece
    aligned = math.gcd(found.start, *batch, step, length) % piece == 0
    steps = (step, 1) if along_k != is_b else (1, step)
    return along_k, step * aligned, Strides(found.start, (*batch, *steps))


def _stacked(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


class Groups:
    """Products of matrices of differing shapes."""

    bias: View | None = None
    passes = 1

    def __init__(
        self,
        shapes: tuple[Shape, ...],
        count: int,
        device: Device,
        dtype: VarType,
        approximate: bool,
    ) -> None:
        """`shapes` are those of A, B and perhaps the bias, which is `count`, of each group."""
        self._rows, self.shapes = [], []
        for group, first in enumerate(range(0, len(shapes), count)):
            a, b, *bias = shapes[first : first + count]
            if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
                raise ValueError(
                    f"grouped_matmul: expected matrices of shapes (m, k) and (k, n), got {a} and "
                    f"{b} in group {group}"
                )
            c = a[0], b[1]
            if bias and not layout.broadcasts_to(bias[0], c):
                raise ValueError(
                    f"grouped_matmul: a bias of shape {bias[0]} does not broadcast to {c}, the "
                    f"shape of the product in group {group}"
                )
            added = [(0, 0, *layout.strides_of(layout.with_ndim(x, 2))) for x in bias]
            matrices = (0, 0, a[1], 1), (0, 0, b[1], 1), *added, (0, 0, b[1], 1)
            fields = [FIRST_SLOT + first + group, *c, a[1], *[0] * (len(Field) - Field.PART)]
            self._rows.append(fields + [number for matrix in matrices for number in matrix])
            self.shapes.append(c)
        self.sizes = [checked_width(rows * cols) for rows, cols in self.shapes]
        sides = [(1, *row[Field.ROWS : Field.PART]) for row in self._rows]
        steps, *others = {(k, n) for *_, n, k in sides}
        aligned = not others and math.gcd(*steps) * dtype.itemsize % 16 == 0 and all(steps)
        problem = Problem(dtype, approximate, sides, (True, False), steps if aligned else None)
        self.tiling = device.plan_matmul(problem)

    def across(self, view: View) -> int:
        return 1

    def table(self, views: Sequence[View | None]) -> NDArray:
        return tiling.table(self.tiling, np.array(self._rows, np.int64))


groups = functools.lru_cache(64)(Groups)
