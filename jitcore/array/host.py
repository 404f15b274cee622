"""Bringing values from the host to a device."""

from __future__ import annotations

import array
from collections.abc import Iterator, KeysView, Sequence, ValuesView
from typing import Any, TypeGuard

import numpy as np

from jitcore.array import dlpack, elements
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import NDArray, VarType, from_numpy, kind_of, to_bits
from jitcore.ir.semantics import cast
from jitcore.runtime import scheduler
from jitcore.tracing.node import Node, checked_width, literal_bits

_WHOLE = int | np.integer
_WITHOUT_OBJECTS = range, str, bytes, bytearray, memoryview, array.array


def may_hold_arrays(source: object) -> TypeGuard[Sequence[object]]:
    """Whether this is a sequence of objects. NumPy would read arrays in it without derivatives."""
    return isinstance(source, Sequence) and not isinstance(source, _WITHOUT_OBJECTS)


def unrolled(source: Any) -> object:
    """Any container of objects, or an iterator, as a list or a tuple. The rest stays as it is."""
    if isinstance(source, list | tuple):
        return source
    listable = may_hold_arrays(source) or isinstance(source, Iterator | KeysView | ValuesView)
    return list(source) if listable else source


def as_values(source: object, dtype: VarType) -> NDArray:
    """Anything that NumPy can read, as an array of type `dtype`. Python integers must fit."""
    source = unrolled(source)
    if dtype.is_float and elements.holds_any(source):
        raise TypeError(
            "these numbers come from a tracked array, and would lose their derivatives here. Join "
            "them in a flat array, as in Float(x[0], x[1]), or pass jitcore.detach(numbers)"
        )
    if isinstance(source, range):
        checked_width(len(source))
    elif isinstance(source, np.ndarray) and source.dtype == object:
        source = source.tolist()
    values = np.asarray(dlpack.readable(source))
    checked_width(values.size)
    if isinstance(source, list | tuple | range) and values.size and values.dtype.kind in "iufO":
        # NumPy falls back to float64 or objects for integers that share no type.
        exact = values if values.dtype.kind in "iu" else np.array(source, object)
        if dtype.is_integer and (
            exact.dtype != object or all(isinstance(x, _WHOLE) for x in exact.flat)
        ):
            dtype.encode(int(exact.min())), dtype.encode(int(exact.max()))
            return exact.astype(dtype.numpy)
        if values.dtype == object and all(isinstance(x, int | float) for x in values.flat):
            values = values.astype(np.float64)
    if kind_of(values.dtype) not in "biuf":
        raise TypeError(
            f"cannot make {dtype.name} elements from {type(source).__name__} "
            f"(NumPy reads it as {values.dtype})"
        )
    return values if values.dtype == dtype.numpy else cast(values, dtype)


def natural_dtype(source: NDArray | Sequence[object]) -> VarType | None:
    """The type of a NumPy array or a list of Booleans. Other lists have none, like numbers."""
    if isinstance(source, np.ndarray):
        return from_numpy(source.dtype)
    return VarType.Bool if all(isinstance(x, bool | np.bool_) for x in source) else None


def upload(device: Device, values: NDArray) -> Node:
    """A node with the elements of `values`, in row-major order."""
    flat = np.ascontiguousarray(values).reshape(-1)
    if flat.size == 1:
        return literal_bits(device, from_numpy(flat.dtype), to_bits(flat))
    return scheduler.upload(device, flat)
