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
from jitcore.ir.gemm import Field, Form, column
from jitcore.ir.ops import MAX_LANES
from jitcore.linalg import tiling
from jitcore.tracing import views
from jitcore.tracing.node import checked_width
from jitcore.tracing.views import View

_TINY = 512  # With so few terms, a tile wastes nearly all its work.
_MANY = 256  # Tiles: enough for that waste to outweigh the cost of tracing.


class Strides(NamedTuple):
    """Where the elements of a tensor lie. An axis of size 1 has step 0."""

    start: int
    steps: Sequence[int]


@functools.lru_cache(views.CAPACITY)
def strides(view: View | None, shape: Shape) -> Strides | None:
    """Those of a view's result with this shape, if it has any, or else those of a dense tensor."""
    dense = layout.strides_of(shape)
    if view is None or not view.size:
        return Strides(0, dense)
    start, runs = 0, [(1, 1, 0)]  # From a stride of the result up to another, with their step.
    for size, stride, _, scale, (piece, *others) in view.axes:
        if others or piece.length != size:
            return None
        start, (low, high, step) = start + piece.first * scale, runs[-1]
        if size > 1:
            joins = piece.slope * scale == step * (high // low)
            runs += [
                (low, stride * size, step)
                if joins
                else (stride, stride * size, piece.slope * scale)
            ]
    steps = []
    for size, stride in zip(shape, dense):
        fits = (
            x * (stride // low)
            for low, high, x in runs
            if not (stride % low or high % (stride * size))
        )
        steps.append(next(fits, None) if size > 1 else 0)
    return None if None in steps else Strides(start, steps)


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


class Machine(NamedTuple):
    """All but shapes that decides how a product runs."""

    device: Device
    dtype: VarType
    approximate: bool


class Contraction:
    """`C = A B + bias`, where all four have the same number of axes, and C is not transposed.

    If `swapped`, A is the caller's second operand. `shape` is the result's as the caller sees it.
    A factor keeps its view only if the kernel reads through that.
    """

    def __init__(self, a: Factor, b: Factor, bias: Shape | None, swapped: bool, machine: Machine):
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
        self._choose_method(machine)

    def _choose_method(self, machine: Machine) -> None:
        """Whether the product is `tiled`, and into how many `parts` its depth is cut."""
        (*batch, rows, cols), depth = self.c, self.depth
        shape = math.prod(batch), rows, cols, depth
        size, self._part = tiling.choose(machine.device, machine.dtype, [shape], split=True)
        self.parts = -(-depth // self._part) if depth else 1
        area = min(rows, size[0]) * min(cols, size[1])
        tiny = (area * depth <= _TINY or area <= 4) and self.size >= _MANY * area
        self.tiled = not (tiny and self.size * depth <= MAX_LANES) and self.size > 0
        self._factors = [x.strides() or Strides(0, [0] * len(self.c)) for x in (self.a, self.b)]
        (*_, a_outer, a_k), (*_, b_k, b_outer) = (x.steps for x in self._factors)
        along_k = [
            k == 1 or (depth <= 1 and outer != 1) for k, outer in ((a_k, a_outer), (b_k, b_outer))
        ]
        self.form = Form(*size, (along_k[0], along_k[1]), machine.approximate)

    def across(self, view: View) -> int | None:
        found = strides(view, self.c) if view.size > 1 else Strides(0, [0])
        return found and found.steps[-1]

    def table(self, views: Sequence[View | None]) -> NDArray:
        """Each part of the depth gives a result of its own."""
        part, *batch = np.indices((self.parts, *self.c[:-2])).reshape(len(self.c) - 1, -1)
        products = np.zeros((len(part), column(3 + len(views))), np.int64)
        products[:, : Field.DEPTH] = 1, *self.c[-2:]
        products[:, Field.DEPTH] = np.minimum(self.depth - part * self._part, self._part)
        a, b = self._factors
        others = [
            strides(view, self.c if not view or view.size > 1 else (1,) * len(self.c))
            for view in (*views, None)
        ]
        parts = [self._part * a.steps[-1], self._part * b.steps[-2], *[0] * len(views), self.size]
        for matrix, (found, step) in enumerate(zip([a, b, *others], parts)):
            assert found is not None
            start = found.start + part * step + sum(i * x for i, x in zip(batch, found.steps))
            products[:, column(matrix)] = start
            products[:, column(matrix) + 1 : column(matrix + 1)] = found.steps[-2:]
        return tiling.table(products, self.form)


contraction = functools.lru_cache(1024)(Contraction)


def _stacked(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


class Groups:
    """Products of matrices of differing shapes."""

    bias: View | None = None

    def __init__(self, shapes: tuple[Shape, ...], count: int, machine: Machine) -> None:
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
            added = [(0, *layout.strides_of(layout.with_ndim(x, 2))) for x in bias]
            matrices = (0, a[1], 1), (0, b[1], 1), *added, (0, b[1], 1)
            self._rows.append([1 + first + group, *c, a[1], *(x for row in matrices for x in row)])
            self.shapes.append(c)
        self.sizes = [checked_width(rows * cols) for rows, cols in self.shapes]
        sides = [(1, *row[1:4]) for row in self._rows]
        size, _ = tiling.choose(machine.device, machine.dtype, sides, split=False)
        self.form = Form(*size, (True, False), machine.approximate)

    def across(self, view: View) -> int:
        return 1

    def table(self, views: Sequence[View | None]) -> NDArray:
        return tiling.table(np.array(self._rows, np.int64), self.form)


groups = functools.lru_cache(64)(Groups)
