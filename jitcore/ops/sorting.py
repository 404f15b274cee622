"""Functions of the order of elements: sorting, and finding extremes."""

from __future__ import annotations

import math
from typing import Any

from jitcore.array import algorithms
from jitcore.array.base import ArrayBase, compute
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Numeric, gives_indices, keeps_floats
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import primitives, tape
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Op, ReduceOp
from jitcore.ops.lifting import along, as_tensor, map_arrays, map_leaves, vector
from jitcore.runtime import scheduler
from jitcore.runtime.sort_stages import sort_rows
from jitcore.tracing import regions


def _order_keys(array: FlatArray, descending: bool) -> FlatArray:
    """Unsigned integers in the elements' order. Both zeros share one, and NaN has 0."""
    dtype = array._dtype.wide
    array = array._astype(dtype)
    keys = wrap(primitives.bitcast(array, sized("u", dtype.bits)))
    sign = 1 << (dtype.bits - 1)
    if dtype.is_float:
        keys = compute(Op.SELECT, array < 0, ~keys, keys | sign)
    elif dtype.is_signed:
        keys = keys ^ sign
    if descending:
        keys = ~keys
    if dtype.is_float:
        keys = compute(Op.SELECT, array == array, keys, 0)
    return keys


def _sorted(tensor: Tensor, axis: int, descending: bool, indexed: bool) -> Tensor:
    """The sorted elements or, if `indexed`, their positions. Neither has a derivative."""

    def rows(array: FlatArray, size: int) -> FlatArray:
        regions.require_concrete(array._node, "sort")
        if size == 1 or not len(array):
            return layout.lanes(array, len(array)) * 0 if indexed else array.__copy__()
        result = sort_rows(array._node, size, bool(descending), indexed)
        return array._as(result.dtype)._of(result)

    array, shape = tensor.array, tensor.shape
    if axis == len(shape) - 1:
        return shaped(rows(array, shape[axis]), shape)
    return shaped(layout.along_rows(rows, array, shape, axis), shape)


@gives_indices
def argsort(value: Numeric, /, axis: int | None = -1, descending: bool = False) -> object:
    """The UInt32 positions along an axis that sort the elements.

    Equal elements keep their order, and NaN comes last, in descending order too.
    """
    return along(lambda tensor, at: _sorted(tensor, at, descending, True), value, axis)


@keeps_floats
def sort(value: Numeric, /, axis: int | None = -1, descending: bool = False) -> object:
    """The elements along an axis, in the order that `argsort` gives."""

    def arrange(tensor: Tensor, at: int) -> Tensor:
        if tape.tracked(tensor.array) is None:
            return _sorted(tensor, at, descending, indexed=False)
        order, shape = _sorted(tensor, at, descending, indexed=True).array, tensor.shape
        return shaped(layout.remapped(tensor.array, shape, at, shape[at], lambda _: order), shape)

    return along(arrange, value, axis)


def _first_minimum(keys: FlatArray, shape: Shape) -> FlatArray:
    """The position of the first lowest key along the middle one of three axes."""
    position = layout.coordinate(keys, shape, 1)
    if keys._dtype is VarType.UInt32:
        both = keys._astype(VarType.UInt64) << 32 | position
        return type(position)(algorithms.reduce(ReduceOp.Min, both, shape, VarType.UInt64))
    scheduler.evaluate((keys._node,))  # Two kernels read them, and must see the same bits.
    lowest = algorithms.reduce(ReduceOp.Min, keys, shape, keys._dtype)
    found = keys == layout.stretched(lowest, layout.resized(shape, 1, 1), shape)
    candidates: FlatArray = compute(Op.SELECT, found, position, shape[1])
    return algorithms.reduce(ReduceOp.Min, candidates, shape, VarType.UInt32)


def _among_components(value: Nested, greatest: bool) -> FlatArray:
    """The position of the extreme component in each lane."""
    best, *others = (_order_keys(part, greatest) for part in value)
    position = layout.filled(best._as(VarType.UInt32)(0), 0, value.shape[-1])
    for at, key in enumerate(others, 1):
        position, best = compute(Op.SELECT, key < best, at, position), compute(Op.MIN, key, best)
    return position


def _extreme(value: ArrayBase, axis: int | None, keepdims: bool, greatest: bool) -> Any:
    shape = value.shape
    axes = layout.checked_axes(None if axis is None else (axis,), len(shape))
    if not math.prod(shape[one] for one in axes):
        raise ValueError(f"an empty axis has no extreme: got the shape {shape} and axis {axis}")
    if isinstance(value, Nested) and axes == (len(shape) - 1,):
        return map_leaves(lambda leaf: _extreme(leaf, 0, False, greatest), value)
    if isinstance(value, Nested) and axes == (0,) and len(shape) == 2:
        result = _among_components(value, greatest)
        return vector([result]) if keepdims else result
    keys = _order_keys(as_tensor(value).array, greatest)
    grid = (1, len(keys), 1) if axis is None else layout.around(shape, *axes)
    result = _first_minimum(keys, grid)
    if isinstance(value, FlatArray) or (axis is None and not keepdims):
        return result
    others = tuple(size for one, size in enumerate(shape) if one not in axes)
    return shaped(result, layout.collapsed(shape, axes) if keepdims else others)


@gives_indices
def argmin(value: Numeric, /, axis: int | None = None, keepdims: bool = False) -> object:
    """The UInt32 position of the first smallest element, or of the first NaN.

    Without an axis, it is a position in row-major order, as a flat array of width 1.
    """
    return map_arrays(lambda array: _extreme(array, axis, keepdims, greatest=False), value)


@gives_indices
def argmax(value: Numeric, /, axis: int | None = None, keepdims: bool = False) -> object:
    """The UInt32 position of the first greatest element, or of the first NaN. See `argmin`."""
    return map_arrays(lambda array: _extreme(array, axis, keepdims, greatest=True), value)
