"""Cutting arrays along an axis, and NumPy's shorthands for joining them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jitcore import trees
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import A, Index, N, Numeric
from jitcore.array.indexing import layout
from jitcore.array.kinds import unshaped
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import quotient_dtype
from jitcore.array.scalars import scalar_type
from jitcore.array.tensor import Tensor, first_array, shaped
from jitcore.ir.dtypes import VarType
from jitcore.ops import mathematics as m
from jitcore.ops.lifting import as_tensor, map_leaves
from jitcore.ops.ranges import arange
from jitcore.ops.shapes import concat


def _at(value: ArrayBase, axis: int, key: object) -> Any:
    return value[(*[slice(None)] * layout.checked_axis(axis, value.ndim), key)]


def array_split(value: A, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[A]:
    """The parts between some positions along an axis, or so many parts of nearly equal size."""
    if not isinstance(value, ArrayBase):
        raise TypeError(f"expected an array or a tensor to split, got {type(value).__name__}")
    size = value.shape[layout.checked_axis(axis, value.ndim)]
    if isinstance(indices_or_sections, Sequence) or np.ndim(indices_or_sections):
        cuts = [0, *cast("Sequence[int]", indices_or_sections), size]
    elif (count := operator.index(indices_or_sections)) > 0:
        cuts = [i * (size // count) + min(i, size % count) for i in range(count + 1)]
    else:
        raise ValueError(f"expected at least one section, got {count}")
    return [_at(value, axis, slice(*ends)) for ends in itertools.pairwise(cuts)]


def split(value: A, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[A]:
    """Like `array_split`, but a number of sections must divide the axis."""
    parts = array_split(value, indices_or_sections, axis)
    if isinstance(indices_or_sections, int | np.integer) and parts[0].shape != parts[-1].shape:
        raise ValueError(
            f"split: {indices_or_sections} sections do not divide an axis of {value.shape[axis]}. "
            "array_split allows that"
        )
    return parts


def take(value: Tensor, index: Index, axis: int = 0) -> Tensor:
    """`value[..., index, ...]` at an axis. A single index, even in an array, removes that axis."""
    tensor = as_tensor(value)
    found: Tensor = _at(tensor, axis, index)
    if isinstance(index, FlatArray) and len(index) == 1:
        at = layout.checked_axis(axis, tensor.ndim)
        return shaped(found.array, tensor.shape[:at] + tensor.shape[at + 1 :])
    return found


def take_interp(value: Tensor, pos: FlatArray | float, axis: int = 0) -> Tensor:
    """`take` at fractional positions, which interpolates linearly, and extrapolates at the ends."""
    tensor = as_tensor(value)
    at = layout.checked_axis(axis, tensor.ndim)
    dtype = quotient_dtype((pos if isinstance(pos, FlatArray) else tensor)._dtype)
    position = tensor.array._as(dtype.wide)(pos)
    last = max(tensor.shape[at] - 1, 0)
    below = m.minimum(position._astype(VarType.UInt32), max(last - 1, 0))
    start, end = (take(tensor, index, at) for index in (below, m.minimum(below + 1, last)))
    after = (1,) * (tensor.ndim - at - 1)
    weight = shaped(position - below, (len(position), *after) if len(position) != 1 else ())
    return cast(Tensor, m.lerp(start, end, weight._astype(dtype)))


def slice_lanes(value: N, index: Index = 0) -> Any:
    """The lanes `index` of every array in a tree.

    An integer gives values on the host: numbers, and the types of `jitcore.scalar`.
    """
    widths = [leaf._node.width for leaf in trees.variables(value)]

    def lanes(array: ArrayBase) -> object:
        if isinstance(array, Tensor):
            return array[..., index]
        width = max(widths) if array.shape[-1] == 1 else array.shape[-1]  # One lane stands for all.
        if isinstance(array, Nested) and isinstance(index, int):
            numbers = [layout.widened(leaf, width)[index] for leaf in array._leaves()]
            values = np.array(numbers, array._dtype.numpy).reshape(array.shape[:-1])
            return scalar_type(array._kind, array._dtype)._of(values)
        return map_leaves(lambda leaf: layout.widened(leaf, width)[index], cast(FlatArray, array))

    return trees.map_tree(lanes, value, ArrayBase)


def slice_index(
    dtype: type[FlatArray], shape: tuple[int, ...], indices: tuple[object, ...]
) -> tuple[tuple[int, ...], FlatArray]:
    """The shape of `tensor[indices]` for a tensor of some shape, and its elements' positions."""
    chosen = shaped(unshaped(arange(dtype, math.prod(shape))), tuple(shape))[indices]
    return chosen.shape, chosen.array


def reverse(value: N, axis: int = 0) -> N:
    """An array or a Python sequence in reverse order along an axis."""
    if isinstance(value, ArrayBase):
        return cast(N, type(value)(_at(value, axis, slice(None, None, -1))))
    if not isinstance(value, Sequence) or axis < 0:
        got = f"{type(value).__name__} and the axis {axis}"
        raise TypeError(f"reverse: expected an array, or a sequence and an axis from 0, got {got}")
    entries = cast("Sequence[Numeric]", value)
    turned = [reverse(x, axis - 1) for x in entries] if axis else entries[::-1]
    return cast(N, tuple(turned) if isinstance(value, tuple) else turned)


def _joined(arrays: Sequence[Numeric], axis: int, *shapes: tuple[int, ...]) -> Tensor:
    """Join tensors. One of n axes takes the shape `shapes[n]`, in which -1 stands for its own."""

    def lifted(tensor: Tensor) -> Tensor:
        sizes = iter(tensor.shape)
        pattern = shapes[tensor.ndim] if tensor.ndim < len(shapes) else (-1,) * tensor.ndim
        return shaped(tensor.array, tuple(next(sizes) if x < 0 else x for x in pattern))

    tensors = [lifted(as_tensor(x, first_array(arrays))) for x in arrays]
    return cast(Tensor, concat(tensors, min(axis, tensors[0].ndim - 1) if tensors else 0))


def hstack(arrays: Sequence[Numeric], /) -> Tensor:
    """Tensors side by side: joined along their second axis, or their only one."""
    return _joined(arrays, 1, (1,))


def vstack(arrays: Sequence[Numeric], /) -> Tensor:
    """Tensors joined along their first axis, where one of a single axis is a row."""
    return _joined(arrays, 0, (1, 1), (1, -1))


row_stack = vstack


def column_stack(arrays: Sequence[Numeric], /) -> Tensor:
    """Tensors joined along their second axis, where one of a single axis is a column."""
    return _joined(arrays, 1, (1, 1), (-1, 1))


def dstack(arrays: Sequence[Numeric], /) -> Tensor:
    """Tensors joined along their third axis, as the channels of an image."""
    return _joined(arrays, 2, (1, 1, 1), (1, -1, 1), (-1, -1, 1))
