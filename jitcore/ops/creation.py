"""Arrays filled with one value. Nothing here runs a kernel or takes memory, except `opaque`."""

from __future__ import annotations

import dataclasses
import math
import operator
import typing
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, TypeVar, overload

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import makes_dtype
from jitcore.array.indexing import layout
from jitcore.array.kinds import is_concrete_type, is_subtype, is_tensor
from jitcore.array.nested.vectors import Nested
from jitcore.array.scalars import ScalarArray, compute_with
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import NDArray
from jitcore.tracing.node import checked_width
from jitcore.trees import map_tree
from jitcore.trees.evaluation import make_opaque

MAX_COMPONENTS = 1 << 16

Shape = int | Sequence[int]
_MISSING: object = object()
T = TypeVar("T")


def checked_shape(shape: object) -> tuple[int, ...]:
    """The size or sizes of an array that is to be made, as a tuple."""
    sizes = (operator.index(shape),) if isinstance(shape, FlatArray) else layout.as_shape(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, got {shape}")
    return sizes


def _fill(array: FlatArray, width: int) -> FlatArray:
    if len(array) not in (1, width):
        raise ValueError(f"a value of width {len(array)} cannot fill an array of width {width}")
    return wrap(primitives.broadcast(array, checked_width(width)))


def outer_sizes(dtype: type[Nested], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The component counts of a nested type, from a shape that is either whole or just a width."""
    given = shape[0] if len(shape) > 1 else 1
    sizes = tuple(given if size is None else size for size in dtype._sizes())
    if sizes[0] > MAX_COMPONENTS:
        raise ValueError(
            f"{dtype.__name__} has at most {MAX_COMPONENTS} components, got the shape {shape}. "
            "The number of lanes comes last"
        )
    if len(shape) != 1 and shape[:-1] != sizes:
        expected = ", ".join("k" if size is None else str(size) for size in dtype._sizes())
        raise ValueError(f"{dtype.__name__} has the shape ({expected}, n), got {shape}")
    return sizes


def _full_nested(dtype: type[Nested], value: object, shape: tuple[int, ...]) -> Nested:
    size = outer_sizes(dtype, shape)[0]
    # A number fills a whole matrix, whose constructor would put it on the diagonal.
    result = dtype(dtype._plain()(value) if dtype._depth > 1 else value)
    if len(result) != size and len(shape) > 1:
        if len(result) != 1:
            raise ValueError(f"{len(result)} components cannot fill an array of shape {shape}")
        result = dtype([result[0]] * size)
    return map_tree(lambda leaf: _fill(leaf, shape[-1]), result)


def _full_scalar(dtype: type[ScalarArray], value: object, shape: tuple[int, ...]) -> object:
    """Where a type fixes its sizes, a width means nothing: it may be that of a whole record."""
    if is_tensor(dtype._traced) or dtype._traced._size is None:
        return dtype(compute_with(full, dtype, value, shape, as_tensors=True))
    return compute_with(full, dtype, value, (*shape, 1) if len(shape) > 1 else 1)


def _full_record(dtype: Any, fill: Callable[[type], object]) -> object:
    """An instance of a dataclass, or of a class that lists its fields in DRJIT_STRUCT."""
    if not dataclasses.is_dataclass(dtype):
        record = dtype()
        for name, kind in dtype.DRJIT_STRUCT.items():
            setattr(record, name, fill(kind))
        return record
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(dtype)}
    if any(isinstance(kind, str) for kind in kinds.values()):
        try:
            kinds = typing.get_type_hints(dtype)
        except NameError as error:
            raise TypeError(f"cannot resolve the field types of {dtype}: {error}") from None
    given: dict[str, object] = {}
    later: dict[str, object] = {}
    for field in dataclasses.fields(dtype):
        kind = kinds[field.name]
        required = field.default is field.default_factory is dataclasses.MISSING
        if _is_fillable(kind):
            (given if field.init else later)[field.name] = fill(kind)
        elif required and field.init:
            given[field.name] = kind() if kind in (str, list, tuple, dict) else fill(kind)
    record = dtype(**given)  # type: ignore[operator]
    for name, value in later.items():
        object.__setattr__(record, name, value)
    return record


def _is_record(dtype: object) -> bool:
    return dataclasses.is_dataclass(dtype) or hasattr(dtype, "DRJIT_STRUCT")


def _is_fillable(dtype: object) -> bool:
    if typing.get_origin(dtype) is tuple:
        return all(map(_is_fillable, typing.get_args(dtype)))
    if not isinstance(dtype, type):
        return False
    is_array = is_concrete_type(dtype) or issubclass(dtype, ScalarArray)
    return is_array or dtype in (bool, int, float, complex) or _is_record(dtype)


@makes_dtype
def full(dtype: Any, value: object, shape: Shape = 1) -> object:
    """An array whose elements are all `value`.

    `dtype` is an array type, a dataclass of them, or a type of Python number. `shape` is a width,
    or the whole shape of a nested array or a tensor.
    """
    sizes = checked_shape(shape)
    if is_subtype(dtype, FlatArray):
        if len(sizes) != 1:
            raise ValueError(f"{dtype.__name__} has one dimension, got the shape {sizes}")
        return _fill(dtype(value), sizes[0])
    if not _is_fillable(dtype):
        raise TypeError(f"expected an array type, a dataclass or a number type, got {dtype!r}")
    if typing.get_origin(dtype) is tuple:
        return tuple(full(kind, value, sizes) for kind in typing.get_args(dtype))
    if issubclass(dtype, ScalarArray):
        return _full_scalar(dtype, value, sizes)
    if issubclass(dtype, Nested):
        return _full_nested(dtype, value, sizes)
    if is_tensor(dtype):
        values = dtype(value)
        if len(values.array) != 1 and not layout.broadcasts_to(values.shape, sizes):
            raise ValueError(f"a value of shape {values.shape} cannot fill the shape {sizes}")
        checked_width(math.prod(sizes))
        return dtype(layout.stretched(values.array, values.shape, sizes), sizes)
    if issubclass(dtype, ArrayBase):
        raise TypeError(f"cannot fill a {dtype.__name__}: make it from flat arrays")
    if _is_record(dtype):
        return _full_record(dtype, lambda kind: full(kind, value, sizes))
    return dtype(value)


def zeros(dtype: type[T], shape: Shape = 1) -> T:
    """An array of zeros. See `full` for the arguments."""
    return full(dtype, 0, shape)


def ones(dtype: type[T], shape: Shape = 1) -> T:
    """An array of ones. See `full` for the arguments."""
    return full(dtype, 1, shape)


def empty(dtype: type[T], shape: Shape = 1) -> T:
    """An array to write into, whose elements are unspecified. See `full` for the arguments."""
    return full(dtype, 0, shape)


@overload
def opaque(dtype: type[T], value: object, shape: Shape = 1) -> T: ...
@overload
def opaque(dtype: T) -> T: ...
def opaque(dtype: Any, value: object = _MISSING, shape: Shape = 1) -> object:
    """Like `full`, but in memory, so that no kernel is compiled for the value.

    `opaque(x)` gives an evaluated copy of an array or a tree.
    """
    if value is not _MISSING:
        result = full(dtype, value, shape)
    elif isinstance(dtype, type):
        raise TypeError(f"opaque: expected a value after the type {dtype.__name__}")
    else:
        result = map_tree(lambda array: array._like(array), dtype)
    make_opaque(result)
    return result


def _full_like(arg: T, number: int) -> T:
    def filled(leaf: ArrayBase | ScalarArray | NDArray | float) -> object:
        if isinstance(leaf, ScalarArray):
            return full(type(leaf), number, leaf.shape)
        if not isinstance(leaf, ArrayBase):
            return (
                np.full_like(leaf, number) if isinstance(leaf, np.ndarray) else type(leaf)(number)
            )
        if isinstance(leaf, Tensor | Nested):
            return full(type(leaf), number, leaf.shape)
        node = leaf._node  # type: ignore[attr-defined]
        value = primitives.literal(node.device, node.dtype, number)
        return leaf._like(primitives.broadcast(value, node.width, node.length))  # type: ignore[attr-defined]

    return map_tree(filled, arg, (ArrayBase, ScalarArray, np.ndarray, Number, np.bool_))


def zeros_like(arg: T, /) -> T:
    """Zeros with the types and the shapes of an array or a tree."""
    return _full_like(arg, 0)


def ones_like(arg: T, /) -> T:
    """Ones with the types and the shapes of an array or a tree."""
    return _full_like(arg, 1)


def empty_like(arg: T, /) -> T:
    """Arrays to write into, with the types and the shapes of an array or a tree."""
    return _full_like(arg, 0)
