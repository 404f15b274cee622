"""Index arithmetic: rearranging a flat array that stands for a row-major tensor.

What maps each axis on its own is a view (`tracing/views.py`). Other indices are computed from
`positions`. They are UInt32 and wrap, so a negative stride is its remainder modulo 2^32.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.exceptions import AxisError

from jitcore.array.base import Flat, FlatBase
from jitcore.array.kinds import is_array
from jitcore.autodiff import bodies, primitives
from jitcore.autodiff.rearranging import viewed
from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.ops import Access, Op
from jitcore.runtime import commands, scheduler
from jitcore.tracing import indices, regions, views
from jitcore.tracing.node import blank

Shape = tuple[int, ...]
_WRAP = 2**32


def as_shape(shape: Any) -> Shape:
    """One integer or several, as a tuple."""
    if type(shape) is int:
        return (shape,)
    several = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    try:
        return tuple(map(operator.index, shape if several else (shape,)))
    except TypeError:
        raise TypeError(f"expected an integer or several, got {shape!r:.60}") from None


def checked_index(key: SupportsIndex, size: int, within: str) -> int:
    """An index that may count from the end, as one that counts from the start.

    `within` describes what is indexed, with `{}` for its size.
    """
    index = operator.index(key)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for {within.format(size)}")
    return index % size


def index_dtype(extremes: Iterable[int]) -> VarType:
    """The type for indices from the host: UInt32, if it holds the lowest and the highest."""
    return VarType.UInt32 if all(0 <= extreme < _WRAP for extreme in extremes) else VarType.Int64


def checked_axis(axis: int, ndim: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if is_array(axis) or not hasattr(axis, "__index__"):
        raise TypeError(f"an axis is a Python integer, got {type(axis).__name__}")
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return operator.index(axis) % ndim


def checked_axes(axis: Any, ndim: int) -> Shape:
    """One axis, several, or None for all."""
    if axis is None:
        return tuple(range(ndim))
    several = isinstance(axis, Sequence) or (isinstance(axis, np.ndarray) and axis.ndim)
    axes = tuple(checked_axis(one, ndim) for one in (axis if several else (axis,)))
    if len(set(axes)) != len(axes):
        raise ValueError(f"expected each axis once, got {axis}")
    return axes


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape to which these broadcast."""
    common: Shape = ()
    for shape in shapes:
        if shape != common:
            ndim = max(len(shape), len(common))
            pairs = list(zip(with_ndim(common, ndim), with_ndim(shape, ndim)))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise ValueError(
                    f"shapes {common} and {shape} do not broadcast: counted from the last axis, "
                    "their sizes must be equal, or one of them must be 1"
                )
            common = tuple(b if a == 1 else a for a, b in pairs)
    return common


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    fits = (size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1]))
    return len(shape) <= len(target) and all(fits)


def with_ndim(shape: Shape, ndim: int) -> Shape:
    """A shape with leading axes of size 1."""
    return (1,) * (ndim - len(shape)) + shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def collapsed(shape: Shape, axes: Shape) -> Shape:
    """A shape with size 1 on these axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """A shape as three axes: all before `axis`, itself, and all after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def strides_of(shape: Shape) -> list[int]:
    """Row-major strides, with 0 for the axes that broadcast."""
    return [math.prod(shape[axis + 1 :]) if size != 1 else 0 for axis, size in enumerate(shape)]


def always(like: Flat) -> Flat:
    """A mask that holds in every lane."""
    return like._as(VarType.Bool)(True)


def lanes(like: Flat, width: int) -> Flat:
    """The UInt32 numbers below `width`, on the device of `like`."""
    return like._as(VarType.UInt32)._like(primitives.lane(like._node.device, width))


def widened(array: Flat, width: int) -> Flat:
    """A copy of an array, at `width` if its own is 1."""
    return array._like(array if len(array) == width else primitives.broadcast(array, width))


def filled(like: Flat, value: Number, width: int) -> Flat:
    """An array of the type of `like` whose elements are all `value`."""
    return widened(type(like)(value), width)


def unfilled(like: Flat, width: int) -> Flat:
    """An array of the type of `like`, every element of which is going to be overwritten."""
    return like._of(blank(like._node.device, like._dtype, width))


def take(array: Flat, index: Flat, mask: FlatBase | bool = True) -> Flat:
    """`array[index]` for indices that are in range wherever `mask` holds, and 0 elsewhere."""
    active = array._as(VarType.Bool)(mask)
    if not (len(array) and len(index)):
        return filled(array, 0, len(active) if len(index) == 1 else len(index))
    return array._like(primitives.gather(array, index, active, checked=False))


def in_range(index: Flat, size: int, active: Flat) -> Flat:
    """The active lanes whose index is in `range(size)`. Any other active lane is reported."""
    # A checked gather from a literal is the check alone, and reads no memory.
    return active._like(primitives.gather(widened(always(active), size), index, active))


def put(target: Flat, value: Flat, index: Flat, mask: FlatBase | bool = True) -> None:
    """`target[index] = value` for indices that are in range wherever `mask` holds."""
    active = target._as(VarType.Bool)(mask)
    primitives.scatter(target, [(value, index)], active, Access(checked=False))


@contextlib.contextmanager
def own_lanes(array: Flat, purpose: str) -> Iterator[None]:
    """Step out of the surrounding control flow, for work across all elements of `array`."""
    regions.require_concrete(array._node, purpose)
    frames = regions.stack.frames, bodies.stack.frames
    regions.stack.frames, bodies.stack.frames = [], []
    try:
        with regions.unmasked():
            yield
    finally:
        regions.stack.frames, bodies.stack.frames = frames


def quotient(index: Flat, divisor: int, bound: int) -> Flat:
    """`index // divisor`, for indices below `bound`."""
    if divisor >= bound:
        return index * 0
    if divisor == 1 or bound > 2**31:
        return index // divisor
    factor, shift = indices.reciprocal(divisor)
    return index._like(primitives.elementwise(Op.MULHI, index, type(index)(factor))) >> shift


def remainder(index: Flat, divisor: int, bound: int) -> Flat:
    """`index % divisor`, for indices below `bound`."""
    return index - quotient(index, divisor, bound) * divisor


def shifted(index: Flat, offset: int) -> Flat:
    """`index + offset`, in two steps: an offset of 0 would fold away, and need its own kernel."""
    return index + 2**31 + (offset + 2**31) % _WRAP


def positions(like: Flat, shape: Shape, strides: Sequence[int]) -> Flat:
    """The sum of coordinate times stride, for each element of a tensor of this shape."""
    node = indices.linear(like._node.device, math.prod(shape), zip(shape[::-1], strides[::-1]))
    return like._as(VarType.UInt32)._of(node)


def coordinate(like: Flat, shape: Shape, axis: int) -> Flat:
    """The position along one axis of each element of a tensor of this shape."""
    return positions(like, shape, [int(other == axis) for other in range(len(shape))])


def stretched(array: Flat, shape: Shape, target: Shape) -> Flat:
    """A tensor's elements, broadcast to another shape."""
    if len(array) in (1, size := math.prod(target)):
        return array._like(primitives.broadcast(array, size))
    return viewed(array, views.broadcasting(shape, target))


def permuted(array: Flat, shape: Shape, axes: Sequence[int]) -> tuple[Flat, Shape]:
    """A tensor's elements and shape, with its axes in another order."""
    moved = viewed(array, views.transposing(shape, tuple(axes)))
    return moved, tuple([shape[axis] for axis in axes])


def along_rows(function: Callable[[Flat, int], Flat], array: Flat, shape: Shape, axis: int) -> Flat:
    """Apply `function(elements, row length)`, which works along the last axis, along any."""
    rows, turned = permuted(array, around(shape, axis), (0, 2, 1))
    return permuted(function(rows, shape[axis]), turned, (0, 2, 1))[0]


def remapped(
    array: Flat,
    shape: Shape,
    axis: int,
    size: int,
    source: Callable[[Flat], Flat],
) -> Flat:
    """A tensor with `size` entries along an axis, whose entry `c` is this one's `source(c)`."""
    outer, before, inner = around(shape, axis)
    result = outer, size, inner
    index = positions(array, result, (before * inner, 0, 1))
    if len(index) and len(array):
        index = index + source(coordinate(array, result, 1)) * inner
    return take(array, index)


def compress(mask: Flat) -> Flat:
    """The positions at which a Bool array is true. It has to evaluate the array to count them."""
    lane = lanes(mask, len(mask))
    commands.forgo_replay("compress or x[mask] makes a width depend on the data. Use select")
    with own_lanes(mask, "compress"):
        ranks = lane._like(primitives.scan(type(lane)(mask), exclusive=False))
        # Two kernels read the mask, and must agree on it whatever they round differently.
        scheduler.evaluate((mask._node, ranks._node))
        count = ranks[-1] if len(mask) else 0
        if count == len(mask):
            return lane
        result = unfilled(lane, count)
        if count:
            put(result, lane, ranks - 1, mask)
        return result
