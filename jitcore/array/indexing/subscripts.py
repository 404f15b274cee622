"""What a subscript means, by NumPy's rules: the shape that it selects, and where that lies."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitcore.array.base import ArrayBase, compute
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.interop import dlpack
from jitcore.array.kinds import unshaped
from jitcore.array.parallel import algorithms
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import views
from jitcore.tracing.views import View

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

_ON_HOST = list, tuple, range, np.ndarray, bool, np.bool_
_PLAIN = {int, type(None), type(Ellipsis)}


class Indices(NamedTuple):
    """An array of integers or Booleans within a subscript."""

    values: FlatArray
    shape: Shape
    extremes: tuple[int, ...] | None = None  # If the host knows them.

    @property
    def is_mask(self) -> bool:
        return self.values._dtype is VarType.Bool


class Lookup(NamedTuple):
    """Integer indices into an axis."""

    indices: Indices
    size: int
    stride: int


@dataclass(slots=True)
class Window:
    """The elements that a subscript selects."""

    sizes: list[int] = field(default_factory=list)
    strides: list[int] = field(default_factory=list)
    offset: int = 0
    ranges: list[range] = field(default_factory=list)  # On the axes that have no lookups.
    lookups: list[Lookup] = field(default_factory=list)
    trailing: int = 0  # The number of axes after those that the lookups make.
    shape: Shape = ()
    view: View | None = None  # If there are no lookups.

    def locate(self, like: FlatArray) -> tuple[FlatArray, Any]:
        """The position of each element, and whether it is in range. If not, that is reported."""
        shape, valid = self.shape, True
        index = layout.positions(like, shape, self.strides)
        if self.ranges and (self.offset or not self.lookups):
            index = layout.shifted(index, self.offset)
        for (values, own, extremes), size, stride in self.lookups:
            values = layout.stretched(values, own + (1,) * self.trailing, shape)
            position, inside = _normalized(values, size, trusted=extremes is not None)
            index, valid = index + position * stride, inside & valid
        return index, valid


def _normalized(index: FlatArray, size: int, trusted: bool) -> tuple[FlatArray, Any]:
    """Indices that may count from the end as UInt32 positions, and which of them are in range."""
    unsigned = index._as(VarType.UInt32)
    if index._dtype.is_signed:
        index = index._astype(VarType.Int64 if size >= 2**31 else index._dtype.wide)
        index = compute(Op.SELECT, (index < 0) & (index >= -size), index + size, index)
    if trusted:
        return unsigned(index), True
    return unsigned(index), layout.in_range(index, size, layout.always(index))


def _position(index: int, axis: int, size: int) -> int:
    return layout.checked_index(index, size, f"axis {axis} of size {{}}")


def as_entry(like: FlatArray, key: Any) -> Any:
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


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Indices) and entry.is_mask:
        return len(entry.shape)
    return int(entry is not None and entry is not Ellipsis)


def _lookup(indices: Indices, shape: Shape, axis: int) -> Lookup:
    end = axis + _axes_taken(indices)
    size = math.prod(shape[axis:end])
    if indices.is_mask:
        if indices.shape != shape[axis:end]:
            raise IndexError(
                f"expected a mask of shape {shape[axis:end]} at axis {axis} of an array of shape "
                f"{shape}, got one of shape {indices.shape}"
            )
        found = algorithms.compress(indices.values)
        indices = Indices(found, found.shape, ())
    for extreme in indices.extremes or ():
        _position(extreme, axis, size)
    return Lookup(indices, size, math.prod(shape[end:]))


def _place_lookups(window: Window, entries: list[Any], place: int) -> None:
    """Insert the axes of the index arrays: where they stand if they are adjacent, else first."""
    found = [i for i, entry in enumerate(entries) if isinstance(entry, Indices | int)]
    if found[-1] - found[0] >= len(found):
        place = 0
    try:
        block = layout.common_shape(lookup.indices.shape for lookup in window.lookups)
    except ValueError as error:
        raise IndexError(f"index arrays must broadcast together: {error}") from None
    window.trailing = len(window.sizes) - place
    window.sizes[place:place] = block
    window.strides[place:place] = [0] * len(block)


def _window(shape: Shape, entries: list[Any]) -> Window:
    spare = len(shape) - sum(map(_axes_taken, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if spare < 0:
        raise IndexError(f"too many indices: {len(shape) - spare} for an array of shape {shape}")
    if ellipses > 1:
        raise IndexError(f"expected at most one Ellipsis among the indices, got {ellipses}")
    window, axis, place = Window(), 0, 0
    for part in entries if ellipses else [*entries, Ellipsis]:
        for entry in [slice(None)] * spare if part is Ellipsis else [part]:
            stride = math.prod(shape[axis + 1 :])
            if entry is None:
                window.sizes.append(1)
                window.strides.append(0)
            elif isinstance(entry, Indices):
                window.lookups.append(_lookup(entry, shape, axis))
                place = len(window.sizes)
            elif isinstance(entry, slice):
                span = range(shape[axis])[entry]
                window.ranges.append(span)
                window.sizes.append(len(span))
                window.strides.append(span.step * stride)
                window.offset += span.start * stride
            else:
                start = _position(entry, axis, shape[axis])
                window.ranges.append(range(start, start + 1))
                window.offset += start * stride
            axis += _axes_taken(entry)
    if window.lookups:
        _place_lookups(window, entries, place)
    else:
        window.view = views.mapping(shape, [*map(views.span, window.ranges)])
    window.shape = tuple(window.sizes)
    return window


@functools.lru_cache(views.CAPACITY)
def _plain_window(shape: Shape, *parts: Any) -> Window:
    return _window(shape, [slice(*part) if type(part) is tuple else part for part in parts])


def parse(like: FlatArray, shape: Shape, key: Any) -> Window:
    """The elements that `key` selects from a tensor of this shape. Nobody may change the result."""
    given = key if type(key) is tuple else (key,)
    parts = []
    for part in given:  # A slice has no hash, and 1.0 or True must not pass for 1.
        if type(part) is slice:
            start, stop, step = part = part.start, part.stop, part.step
            if not (type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN):
                break
        elif type(part) not in _PLAIN:
            break
        parts.append(part)
    else:
        return _plain_window(shape, *parts)
    return _window(shape, [as_entry(like, part) for part in given])
