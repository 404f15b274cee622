"""What a subscript means, by NumPy's rules: the shape that it selects, and where that lies."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, NamedTuple

import numpy as np

from jitcore.array import dlpack
from jitcore.array.base import ArrayBase, Flat, FlatBase
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.kinds import unshaped
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Fault, Op
from jitcore.tracing import memory, views
from jitcore.tracing.node import binary, cast, elementwise, literal, with_number
from jitcore.tracing.views import View

_ON_HOST = list, tuple, range, np.ndarray, bool, np.bool_
_BOUNDS = {int, type(None)}


class Indices(NamedTuple):
    """An array of integers or Booleans within a subscript."""

    values: Any  # A flat array, of the kind that is indexed.
    shape: Shape
    extremes: tuple[int, ...] | None = None  # If the host knows them.

    @property
    def is_mask(self) -> bool:
        return self.values._dtype is VarType.Bool


Entry = Indices | slice | int | EllipsisType | None
"""One part of a subscript."""


class _Array(NamedTuple):
    """What the layout of a selection needs to know of an index array."""

    shape: Shape  # For a mask, that of the positions where it is true.
    mask: Shape | None


_Key = _Array | tuple[int | None, ...] | int | EllipsisType | None
"""An `Entry` that can be hashed. The tuple stands for a slice."""


class _Lookup(NamedTuple):
    """What an index array picks from: one axis, or as many as it has if it is a mask."""

    shape: Shape
    axis: int
    size: int
    stride: int


class Window(NamedTuple):
    """The layout of the elements that a subscript selects. Without index arrays, it is a view."""

    shape: Shape
    view: View | None
    strides: Shape
    offset: int
    lookups: tuple[_Lookup, ...]
    trailing: int  # The number of axes after those that the lookups make.

    def locate(self, like: Flat, arrays: Sequence[Indices]) -> tuple[Flat, Flat | Literal[True]]:
        """The position of each element, and whether it is in range. If not, that is reported."""
        index = layout.positions(like, self.shape, self.strides)
        valid: Flat | Literal[True] = True
        if self.offset or self.view:
            index = layout.shifted(index, self.offset)
        for (values, _, extremes), (own, axis, size, stride) in zip(arrays, self.lookups):
            for extreme in extremes or ():
                _position(extreme, axis, size)
            values = layout.stretched(values, own + (1,) * self.trailing, self.shape)
            position, inside = _normalized(values, size, trusted=extremes is not None)
            index = index + position * stride
            valid = valid if inside is True else inside if valid is True else inside & valid
        return index, valid


def _normalized(index: Flat, size: int, trusted: bool) -> tuple[Flat, Flat | Literal[True]]:
    """Indices that may count from the end as UInt32 positions, and which of them are in range."""
    given, fault = index._node, Fault.UNSIGNED_INDEX
    node = cast(given, VarType.Int64 if size >= 2**31 else given.dtype.wide)
    if given.dtype.is_signed:
        from_end = binary(Op.LT, node, literal(node.device, node.dtype, 0))
        node = elementwise(Op.SELECT, from_end, with_number(Op.ADD, node, size, False), node)
        fault = Fault.INDEX
    position = index._as(VarType.UInt32)._of(cast(node, VarType.UInt32))
    if trusted:
        return position, True
    node = cast(node, sized("u", node.dtype.bits))  # What is still negative becomes too large.
    inside = binary(Op.LT, node, limit := literal(node.device, node.dtype, size))
    if inside.op is Op.LITERAL and inside.attr:
        return position, True
    inside = memory.check(inside, elementwise(Op.NOT, inside), fault, given, limit)
    return position, index._as(VarType.Bool)._of(inside)


def _position(index: int, axis: int, size: int) -> int:
    return layout.checked_index(index, size, f"axis {axis} of size {{}}")


def as_entry(like: FlatBase, key: object) -> Entry:
    """One part of a subscript as None, Ellipsis, a slice, an integer or Indices."""
    if key is None or key is Ellipsis or isinstance(key, slice | Indices):
        return key
    if isinstance(key, ArrayBase):
        if not key._dtype.is_float:
            return Indices(like._as(key._dtype)(unshaped(key)), key.shape)
    elif isinstance(key, _ON_HOST) or getattr(key, "ndim", 0) > 0:
        host = np.asarray(dlpack.readable(key))
        if host.dtype == bool:
            return Indices(like._as(VarType.Bool)(host.ravel()), host.shape)
        if host.dtype.kind in "iu" or not host.size:
            extremes = (int(host.min()), int(host.max())) if host.size else ()
            kind = like._as(layout.index_dtype(extremes))
            return Indices(kind(host.ravel()), host.shape, extremes)
    elif hasattr(key, "__index__"):
        return operator.index(key)
    raise IndexError(
        "expected integers, slices, Ellipsis, None, and arrays of integers or Booleans as indices, "
        f"got {type(key).__name__}"
    )


def _axes_taken(part: _Key) -> int:
    if type(part) is _Array and part.mask is not None:
        return len(part.mask)
    return int(part is not None and part is not Ellipsis)


def _lookup(array: _Array, shape: Shape, axis: int) -> _Lookup:
    end = axis + _axes_taken(array)
    if array.mask not in (None, shape[axis:end]):
        raise IndexError(
            f"expected a mask of shape {shape[axis:end]} at axis {axis} of an array of shape "
            f"{shape}, got one of shape {array.mask}"
        )
    return _Lookup(array.shape, axis, math.prod(shape[axis:end]), math.prod(shape[end:]))


def _block(parts: Sequence[_Key]) -> tuple[Shape, bool]:
    """The axes that the index arrays make, and whether those stand side by side."""
    found = [i for i, part in enumerate(parts) if type(part) in (_Array, int)]
    try:
        block = layout.common_shape(part.shape for part in parts if type(part) is _Array)
    except ValueError as error:
        raise IndexError(f"index arrays must broadcast together: {error}") from None
    return block, found[-1] - found[0] < len(found)


@functools.lru_cache(views.CAPACITY)
def _window(shape: Shape, *parts: _Key) -> Window:
    """The layout of what a subscript selects from a tensor of this shape."""
    spare, ellipses = len(shape) - sum(map(_axes_taken, parts)), parts.count(Ellipsis)
    if spare < 0:
        raise IndexError(f"too many indices: {len(shape) - spare} for an array of shape {shape}")
    if ellipses > 1:
        raise IndexError(f"expected at most one Ellipsis among the indices, got {ellipses}")
    at = parts.index(Ellipsis) if ellipses else len(parts)
    sizes, strides, spans, lookups = list[int](), list[int](), list[range](), list[_Lookup]()
    axis = offset = place = 0
    for part in *parts[:at], *[(None,)] * spare, *parts[at + 1 :]:
        if part is None:
            sizes.append(1)
            strides.append(0)
        elif type(part) is _Array:
            lookups.append(_lookup(part, shape, axis))
            place = len(sizes)
        else:
            stride = math.prod(shape[axis + 1 :])
            if type(part) is tuple:
                sizes.append(len(span := range(shape[axis])[slice(*part)]))
                strides.append(span.step * stride)
            else:
                assert type(part) is int
                span = range(start := _position(part, axis, shape[axis]), start + 1)
            spans.append(span)
            offset += span.start * stride
        axis += _axes_taken(part)
    if not lookups:
        view = views.mapping(shape, [*map(views.span, spans)])
        return Window(tuple(sizes), view, tuple(strides), offset, (), 0)
    block, adjacent = _block(parts)
    place *= adjacent  # Otherwise they come first.
    trailing = len(sizes) - place
    sizes[place:place], strides[place:place] = block, [0] * len(block)
    return Window(tuple(sizes), None, tuple(strides), offset, tuple(lookups), trailing)


def parse(like: FlatBase, shape: Shape, key: object) -> tuple[Window, list[Indices]]:
    """The elements that `key` selects from a tensor of this shape, and its index arrays."""
    parts, arrays = [], []
    for part in key if type(key) is tuple else (key,):
        if type(part) is slice:
            start, stop, step = part = part.start, part.stop, part.step
            # As a key of the cache, 1.0 would pass for 1.
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                part = tuple(bound if bound is None else operator.index(bound) for bound in part)
        elif type(part) is not int and isinstance(part := as_entry(like, part), Indices):
            mask = part.shape if part.is_mask else None
            if part.is_mask:
                part = Indices(found := layout.compress(part.values), found.shape, ())
            arrays.append(part)
            part = _Array(part.shape, mask)
        parts.append(part)
    return _window(shape, *parts), arrays
