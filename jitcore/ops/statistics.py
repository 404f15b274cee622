"""Variances and medians."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes, Numeric, Reducible, reduces
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import ArrayX, Nested
from jitcore.array.promotion import quotient_dtype
from jitcore.array.scalars import ScalarArray, compute_with, scalar_type
from jitcore.array.tensor import Tensor, first_array, listed_type, shaped
from jitcore.ir.dtypes import VarType, from_numpy
from jitcore.ops import mathematics as m
from jitcore.ops import reductions
from jitcore.ops.lifting import as_tensor, like_kind, vector
from jitcore.ops.ranges import arange
from jitcore.ops.reductions import ReducedAxes
from jitcore.ops.shapes import moveaxis
from jitcore.ops.sorting import argsort

_FEW = 32  # Components, of which a median compares each pair.


def _is_per_lane(value: Nested, axes: Sequence[int]) -> bool:
    """Whether these axes are a vector's components. Symbolic loops can reduce only along those."""
    return value._depth == 1 and len(value) > 0 and list(axes) == [0]


def _middle_component(parts: list[FlatArray]) -> tuple[FlatArray, FlatArray]:
    counter = parts[0]._as(VarType.UInt32)
    middle, index = parts[0], counter(0)
    for i, x in enumerate(parts):
        before = (counter(y <= x if j < i else y < x) for j, y in enumerate(parts))
        is_middle = sum(before, counter(0)) == (len(parts) - 1) // 2
        middle, index = m.select(
            (is_middle & ~m.isnan(middle)) | m.isnan(x), (x, i), (middle, index)
        )
    return middle, index


def _stacked(value: object) -> Nested | ScalarArray | None:
    """A number, or a list of numbers or of flat arrays, as a vector. None for anything else."""
    entries = value if isinstance(value, list | tuple) else [value] * isinstance(value, int | float)
    if not entries or not all(isinstance(x, FlatArray | int | float) for x in entries):
        return None
    if (like := first_array(entries)) is not None:
        return vector(list(map(listed_type(like, entries), entries)))
    return scalar_type(ArrayX, from_numpy(np.asarray(entries).dtype))(entries)


def _spread(value: Reducible, axis: ReducedAxes, keepdims: bool, ddof: int, root: bool) -> object:
    """Two passes, since the mean of the squares less the square of the mean would cancel."""
    if isinstance(stacked := _stacked(value), ScalarArray):
        return compute_with(_spread, stacked, axis, keepdims, ddof, root)
    value = value if stacked is None else stacked
    original = value if isinstance(value, ArrayBase) else as_tensor(value)
    if axis is Ellipsis:
        axis = None if isinstance(value, Tensor) else 0
    dtype, axes = quotient_dtype(original._dtype), layout.checked_axes(axis, original.ndim)
    wide = original._astype(dtype.wide)
    if isinstance(wide, Nested) and _is_per_lane(wide, axes):
        squares = m.square(wide.array - reductions.mean(wide.array, 0))
    else:
        tensor = as_tensor(wide)
        squares = type(wide)(m.square(tensor - reductions.mean(tensor, axes, keepdims=True)))
    freedom = max(math.prod(wide.shape[at] for at in axes) - ddof, 0)
    variance = reductions.sum(squares, axes, keepdims=keepdims) / float(freedom)
    return (m.sqrt(variance) if root else variance)._astype(dtype)


@reduces
def var(
    value: Reducible,
    axis: ReducedAxes = ...,
    mode: str | None = None,
    keepdims: bool = False,
    ddof: int = 0,
) -> object:
    """The sum of squared deviations from the mean, over `N - ddof`. The axes are those of `sum`."""
    return _spread(value, axis, keepdims, ddof, root=False)


@reduces
def std(
    value: Reducible,
    axis: ReducedAxes = ...,
    mode: str | None = None,
    keepdims: bool = False,
    ddof: int = 0,
) -> object:
    """The square root of `var`."""
    return _spread(value, axis, keepdims, ddof, root=True)


def median(
    value: Numeric, /, axis: Axes = -1, keepdims: bool = False, return_index: bool = False
) -> Any:
    """The middle element along some axes, the lower of two, or NaN if any element is.

    With `return_index`, also its position, which runs through several axes in row-major order.
    """
    if isinstance(stacked := _stacked(value), ScalarArray):
        return compute_with(median, stacked, axis, keepdims, return_index)
    is_short = isinstance(value, Nested) and len(value) <= _FEW and not keepdims
    if is_short and _is_per_lane(
        short := cast(Nested, value), layout.checked_axes(axis, short.ndim)
    ):
        found = _middle_component(list(short))
        return found if return_index else found[0]
    tensor = as_tensor(value)
    axes = sorted(layout.checked_axes(axis, tensor.ndim))
    kept = tuple(size for at, size in enumerate(tensor.shape) if at not in axes)
    if not (size := math.prod(tensor.shape[at] for at in axes)):
        raise ValueError(f"median: expected elements along the axes {axes} of {tensor.shape}")
    last = moveaxis(tensor, axes, range(len(kept), tensor.ndim)).array
    rows = shaped(last, (math.prod(kept), size))
    order = argsort(rows)
    starts = arange(type(order.array), len(rows)) * size
    middle, greatest = (order[:, at].array for at in ((size - 1) // 2, -1))
    index = m.select(m.isnan(last[starts + greatest]), greatest, middle)
    shape = layout.collapsed(tensor.shape, tuple(axes)) if keepdims else kept
    results: list[ArrayBase] = [shaped(x, shape) for x in (last[starts + index], index)]
    if isinstance(value, Nested) and axes == [value.ndim - 1]:
        results = [value._as(x._dtype)(shaped(as_tensor(x).array, (*kept, 1))) for x in results]
    elif isinstance(value, ArrayBase) and not isinstance(value, Tensor):
        results = [like_kind(x, value) if x.ndim > 1 else x.array for x in map(as_tensor, results)]
    return tuple(results) if return_index else results[0]
