"""Reductions over the rows of a tensor that share an index."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from jitcore.array.base import Operand, compute, highest_ranked
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Index
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.promotion import quotient_dtype, sum_dtype
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import primitives, tape
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.ops.fragments import traced_once
from jitcore.ops.lifting import as_tensor
from jitcore.runtime import scheduler


def _ordered(bits: FlatArray) -> FlatArray:
    """The bits of floats as integers in the same order, and back."""
    return bits ^ ((bits >> (bits._dtype.bits - 1)) & bits._dtype.limits[1])


class _Segments:
    """One call. Its scatters have a lane for each element of `x`, and so share a kernel.

    Each reduction gives a value for every element of the result, whose shape is `grid`.
    """

    def __init__(self, x: FlatArray, index: FlatArray, grid: Shape) -> None:
        self.x, (self.size, _, self.features) = x, grid
        row = layout.coordinate(x, (len(index), self.features), 0)
        segment = layout.take(index, row)
        # Checking the segment, not the element, reports the caller's own index and size.
        self.inside = layout.in_range(segment, self.size, layout.always(x))
        self.segment, self.feature = (
            type(row)(segment),
            layout.lanes(x, len(x)) - row * self.features,
        )
        self.position = self.segment * self.features + self.feature
        self.row = layout.coordinate(x, grid, 0)
        self.place = layout.positions(x, grid, (self.features, 0, 1))

    def _scatter(
        self,
        combine: ReduceOp,
        value: FlatArray,
        index: FlatArray,
        mask: FlatArray | bool,
        size: int,
    ) -> FlatArray:
        target = layout.filled(value, combine.neutral(value._dtype), size)
        primitives.scatter(target, [(value, index)], self.inside & mask, Access(False, combine))
        return target

    def _combined(
        self, combine: ReduceOp, value: FlatArray, mask: FlatArray | bool = True
    ) -> FlatArray:
        return self._scatter(combine, value, self.position, mask, self.size * self.features)

    def _total(self, value: FlatArray, mask: FlatArray | bool = True) -> FlatArray:
        return layout.take(self._combined(ReduceOp.Add, value, mask), self.place)

    @functools.cached_property
    def counts(self) -> FlatArray:
        one, first = type(self.segment)(1), self.feature == 0
        counts = self._scatter(ReduceOp.Add, one, self.segment, first, self.size)
        return layout.take(counts, self.row)

    @functools.cached_property
    def sums(self) -> FlatArray:
        return self._total(self.x)

    def means(self) -> FlatArray:
        counts: FlatArray = compute(Op.MAX, self.counts, 1)
        return self.sums / counts

    def extrema(self, combine: ReduceOp) -> FlatArray:
        x, integer = self.x, sized("i", self.x._dtype.bits)
        if not x._dtype.is_float:
            return layout.take(self._combined(combine, x), self.place, self.counts > 0)
        # GPUs have atomic extrema only of integers. NaN takes the end that wins.
        keys = _ordered(wrap(primitives.bitcast(x, integer)))
        keys = compute(Op.SELECT, x == x, keys, integer.limits[combine is ReduceOp.Max])
        table = self._combined(combine, keys)

        def read(index: FlatArray, mask: FlatArray) -> FlatArray:
            return wrap(primitives.bitcast(_ordered(layout.take(table, index, mask)), x._dtype))

        best = read(self.place, self.counts > 0)
        if tape.tracked(x) is None:
            return best
        # The derivative is that of the mean of the ties, which have to compare equal.
        scheduler.schedule(x._node)
        ties = (x == read(self.position, self.inside)) | (x != x)
        mean = self._total(x, ties) / compute(Op.MAX, self._total(type(self.segment)(1), ties), 1)
        return best._of(best._node, mean._vertex)


_REDUCTIONS: dict[str, Callable[[_Segments], FlatArray]] = {
    "sum": lambda segments: segments.sums,
    "mean": _Segments.means,
    "min": lambda segments: segments.extrema(ReduceOp.Min),
    "max": lambda segments: segments.extrema(ReduceOp.Max),
}


@traced_once
def _traced(call: tuple[FlatArray, FlatArray, Shape, tuple[str, ...]]) -> FlatArray:
    x, index, grid, names = call
    dtype = sum_dtype(x._dtype) if "sum" in names or x._dtype is VarType.Bool else x._dtype
    kind = x._as(quotient_dtype(x._dtype) if "mean" in names else dtype)
    if not len(x):
        return layout.widened(kind(0), math.prod(grid))
    segments = _Segments(kind._as(kind._dtype.wide)(x), index, grid)
    values = {name: _REDUCTIONS[name](segments) for name in dict.fromkeys(names)}
    column, result = layout.coordinate(x, grid, 1), values[names[0]]
    for position, name in enumerate(names[1:], 1):
        result = compute(Op.SELECT, column == position, values[name], result)
    return kind(result)


def segment_reduce(x: Operand, index: Index, size: int, reductions: str | Sequence[str]) -> Tensor:
    """Reduce the rows of `x` that have the same `index`, in one pass over them.

    For `x` of shape (n, f) the result is (size, f * len(reductions)), with f columns for each of
    "sum", "mean", "min" and "max" that is listed. An empty segment gives 0, and an index outside
    `range(size)` an IndexError. Ties share the derivative of an extremum equally.
    """
    names = (reductions,) if isinstance(reductions, str) else tuple(reductions)
    if not names or any(name not in _REDUCTIONS for name in names):
        raise ValueError(f"segment_reduce: expected some of {list(_REDUCTIONS)}, got {names}")
    like, size = highest_ranked((x, index)), operator.index(size)
    x, index = as_tensor(x, like), as_tensor(index, like)
    if x.ndim not in (1, 2) or index.shape != x.shape[:1] or size < 0:
        raise ValueError(
            "segment_reduce: expected the shapes (n, f) and (n,) and a size of at least 0, got "
            f"{x.shape}, {index.shape} and {size}"
        )
    if len(index) and not index._dtype.is_integer:
        raise TypeError(f"segment_reduce: indices are integers, got {index._dtype.name}")
    if len(index) and not size:
        raise IndexError("segment_reduce: every index is out of range for 0 segments")
    grid = size, len(names), math.prod(x.shape[1:])
    with layout.own_lanes(x.array, "reduce"):
        result = _traced((x.array, index.array, grid, names))
    return shaped(result, (size, math.prod(grid[1:])))
