"""Applying a function of tensors to flat arrays, nested arrays and trees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from jitcore import trees
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import Nested, kind_holding
from jitcore.array.tensor import Tensor, first_array, listed_type, shaped, tensor_type
from jitcore.backends import devices
from jitcore.ir.dtypes import VarType, from_numpy, kind_of

V = TypeVar("V", bound=FlatArray | Nested)

_PYTHON_TYPES = {"b": VarType.Bool, "f": VarType.Float32}


def as_tensor(value: object, like: ArrayBase | None = None) -> Tensor:
    """Anything that makes a tensor, as one. Host values go to the back end of `like`, and
    Python floats take its precision."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, FlatArray):
        return shaped(value.__copy__(), value.shape)
    if (highest := first_array(value)) is not None:
        return tensor_type(listed_type(highest, value))(value)
    host = np.asarray(value)
    if kind_of(host.dtype) not in "biuf":
        raise TypeError(f"expected an array, got {type(value).__name__}")
    dtype = from_numpy(host.dtype)
    if not hasattr(value, "dtype"):
        dtype = _PYTHON_TYPES.get(dtype.kind, VarType.Int32)
        if like is not None and like._dtype.is_float and dtype.is_float:
            dtype = like._dtype
    backend = devices.default_backend() if like is None else like._backend
    return array_type(Tensor, dtype, backend)(value)


def map_arrays(function: Callable[[Any], object], tree: object) -> object:
    """`function` of each array in a tree. Host values with no array among them count as one."""
    if not isinstance(tree, ArrayBase) and next(trees.variables(tree), None) is None:
        return function(as_tensor(tree))
    return trees.map_tree(function, tree, ArrayBase)


def map_leaves(function: Callable[[FlatArray], FlatArray], value: V) -> V:
    """`function` of a flat array, or of each one in a nested array, at their common width."""
    if isinstance(value, FlatArray):
        return cast(V, function(value))
    width = value.shape[-1]
    return trees.map_tree(lambda leaf: function(layout.widened(leaf, width)), value)


def at_common_width(value: Nested) -> Nested:
    """A copy of a nested array in which no component broadcasts."""
    return map_leaves(lambda leaf: leaf, value)


def vector(parts: Sequence[ArrayBase]) -> Nested:
    """Copies of arrays of one type, as the components of a nested array."""
    if (kind := kind_holding(parts)) is None:
        raise TypeError(f"no nested type has {len(parts)} components of {type(parts[0]).__name__}")
    return array_type(kind, parts[0]._dtype, parts[0]._backend)(parts)


def like_kind(result: Tensor, original: ArrayBase) -> ArrayBase:
    """A tensor as the kind of array that it was computed from, if that can have its shape."""
    if isinstance(original, FlatArray) and result.ndim == 1:
        return result.array
    if isinstance(original, Nested) and result.ndim == original.ndim:
        if result.shape[:-1] == original.shape[:-1]:
            return original._as(result._dtype)(result)
        if result.ndim == 2 and len(result):
            return vector([row.array for row in result])
    return result


def along(function: Callable[[Tensor, int], Tensor], tree: object, axis: int | None) -> object:
    """`function(tensor, axis)` of each array in a tree.

    An axis of None stands for the elements of a tensor in row-major order, or else for the lanes.
    """

    def apply(value: ArrayBase) -> object:
        last = value.ndim - 1
        at = last if axis is None else layout.checked_axis(axis, value.ndim)
        if isinstance(value, FlatArray | Nested) and at == last:
            return map_leaves(lambda leaf: function(as_tensor(leaf), 0).array, value)
        tensor = as_tensor(value)
        if axis is None:
            return function(as_tensor(tensor.array), 0)
        return like_kind(function(tensor, at), value)

    return map_arrays(apply, tree)


def across_components(
    function: Callable[[list[ArrayBase]], Sequence[ArrayBase]], value: Nested, axis: int
) -> Nested:
    """A nested array with `function(components)` in place of the components along an axis."""
    if axis:
        return value._adopt([across_components(function, part, axis - 1) for part in value])
    parts = function(list(value))
    return value._join(parts, len(parts))
