"""Functions that move or repeat elements along axes.

They are lazy and fuse with each other. Only `repeat` with an array of counts waits for the device.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcore.array.axes import along, as_tensor, like_kind, map_arrays
from jitcore.array.base import ArrayBase, compute
from jitcore.array.creation import zeros
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import layout
from jitcore.array.parallel import algorithms
from jitcore.array.shapes import concat
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, ReduceOp


def _remap(
    tensor: Tensor, axis: int, size: int, source: Callable[[FlatArray], FlatArray], mask: Any = True
) -> Tensor:
    array = layout.remapped(tensor.array, tensor.shape, axis, size, source, mask)
    return shaped(array, layout.resized(tensor.shape, axis, size))


def _along_each(function: Callable[..., Tensor], array: Any, settings: dict[int, Any]) -> Any:
    """Apply `function(setting, tensor, axis)` along several axes of an array."""
    for axis, setting in settings.items():
        array = along(functools.partial(function, setting), array, axis)
    return array.__copy__()


def _as_elements(function: Callable[[Any], Any], array: ArrayBase) -> Any:
    """Apply a function that keeps the width of a flat array to the elements in row-major order."""
    return like_kind(shaped(function(as_tensor(array).array), array.shape), array)


def _flip(_: None, tensor: Tensor, axis: int) -> Any:
    return tensor[(slice(None),) * axis + (slice(None, None, -1),)]


def flip(value: Any, /, axis: Any = None) -> Any:
    """The elements in reverse order along an axis, several, or all."""

    def apply(array: ArrayBase) -> Any:
        return _along_each(_flip, array, dict.fromkeys(layout.checked_axes(axis, array.ndim)))

    return map_arrays(apply, value)


def _roll(shift: int, tensor: Tensor, axis: int) -> Tensor:
    """Each element reads at one of two distances, by whether it comes in again."""
    array, (_, size, inner) = tensor.array, layout.around(tensor.shape, axis)
    if not (count := len(array)):
        return tensor
    lane, span, step = layout.lanes(array, count), size * inner, shift % size * inner
    moved = layout.shifted(lane, -step)
    wraps = layout.remainder(lane, span, count) < step
    return shaped(layout.take(array, compute(Op.SELECT, wraps, moved + span, moved)), tensor.shape)


def roll(value: Any, /, shift: Any, axis: Any = None) -> Any:
    """The elements moved on by `shift` along an axis, with those that leave it coming in again.

    Both may be tuples. Without an axis, the elements move in row-major order.
    """

    def apply(array: ArrayBase) -> Any:
        shifts = layout.as_shape(shift)
        if axis is None:
            return _as_elements(lambda flat: roll(flat, sum(shifts), 0), array)
        axes = layout.as_shape(axis)
        (count,) = layout.common_shape([(len(shifts),), (len(axes),)])
        totals: dict[int, int] = {}
        for i in range(count):
            at = layout.checked_axis(axes[i % len(axes)], array.ndim)
            totals[at] = totals.get(at, 0) + shifts[i % len(shifts)]
        return _along_each(_roll, array, totals)

    return map_arrays(apply, value)


def _clamped(position: FlatArray, before: int, size: int, padded: int) -> Any:
    return compute(Op.MIN, compute(Op.MAX, position, before) - before, size - 1)


def _cyclic(position: FlatArray, before: int, period: int, padded: int) -> FlatArray:
    return layout.remainder(position + (-before % period), period, padded + period)


def _mirrored(position: FlatArray, before: int, size: int, padded: int, edge: int) -> Any:
    """`edge` is 1 if the elements at the ends are repeated, and else 0."""
    period = max(2 * (size - 1 + edge), 1)
    phase = _cyclic(position, before, period, padded)
    return compute(Op.MIN, phase, period - edge - phase)


# Where position `c` of the padded axis reads, given the widths before, of the source, and in all.
_PADDINGS: dict[str, Callable[[FlatArray, int, int, int], Any]] = {
    "constant": lambda c, before, size, _: layout.shifted(c, -before),
    "edge": _clamped,
    "wrap": _cyclic,
    "reflect": functools.partial(_mirrored, edge=0),
    "symmetric": functools.partial(_mirrored, edge=1),
}


def _pad(mode: str, setting: tuple[Any, Any], tensor: Tensor, axis: int) -> Tensor:
    ((before, after), (first, last)), size = setting, tensor.shape[axis]
    padded = before + size + after
    if mode != "constant" and not size:
        raise ValueError(f"cannot pad axis {axis} of the shape {tensor.shape} in mode {mode!r}")
    position = layout.coordinate(tensor.array, layout.resized(tensor.shape, axis, padded), axis)
    inside = layout.shifted(position, -before) < size if mode == "constant" else True
    source = _PADDINGS[mode]
    result = _remap(tensor, axis, padded, lambda c: source(c, before, size, padded), inside)
    if mode != "constant":
        return result
    kind = type(tensor.array)
    border = compute(Op.SELECT, position < before, kind(first), kind(last))
    return shaped(compute(Op.SELECT, inside, result.array, border), result.shape)


def _pairs(value: Any, ndim: int, name: str) -> Any:
    """A value for each end of each axis."""
    if isinstance(value, ArrayBase):
        return [(value, value)] * ndim
    try:
        return np.broadcast_to(np.array(value, object), (ndim, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"expected a number, a pair, or {ndim} pairs as {name}, got {value!r}"
        ) from None


def pad(value: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """An array with more elements at the ends of its axes.

    `pad_width` and `constant_values` are a number, a pair (before, after), or a pair for each axis.
    The modes are NumPy's "constant", "edge", "wrap", "reflect" and "symmetric".
    """
    if mode not in _PADDINGS:
        raise ValueError(f"expected one of the modes {', '.join(_PADDINGS)}, got {mode!r}")

    def apply(array: ArrayBase) -> Any:
        widths = [layout.as_shape(pair) for pair in _pairs(pad_width, array.ndim, "pad_width")]
        if any(min(pair) < 0 for pair in widths):
            raise ValueError(f"cannot pad by a negative width, got {pad_width}")
        settings = enumerate(zip(widths, _pairs(constant_values, array.ndim, "constant_values")))
        padded = {axis: setting for axis, setting in settings if any(setting[0])}
        return _along_each(functools.partial(_pad, mode), array, padded)

    return map_arrays(apply, value)


def diff(value: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """The differences of neighbours along an axis, taken `n` times. For Booleans, their `!=`.

    `prepend` and `append` are numbers or arrays to put at the ends of the axis first.
    """
    if operator.index(n) < 0:
        raise ValueError(f"expected an order of at least 0, got {n}")

    def differences(tensor: Tensor, at: int) -> Tensor:
        if n and not (prepend is None and append is None):
            # Selecting against one slice gives an end its shape, and the common type.
            edge = zeros(type(tensor), layout.resized(tensor.shape, at, 1))
            first, last = (
                [] if x is None else [compute(Op.SELECT, True, x, edge)] for x in (prepend, append)
            )
            tensor = concat([*first, tensor, *last], at)
        op, others = Op.NE if tensor._dtype is VarType.Bool else Op.SUB, (slice(None),) * at
        for _ in range(min(n, tensor.shape[at])):
            tensor = compute(op, tensor[*others, 1:], tensor[*others, :-1])
        return tensor.__copy__()

    return along(differences, value, axis)


def _count(count: Any) -> int:
    if operator.index(count) < 0:
        raise ValueError(f"expected a number of repetitions of at least 0, got {count}")
    return operator.index(count)


def _tile(count: int, tensor: Tensor, axis: int) -> Tensor:
    size = tensor.shape[axis]
    return _remap(tensor, axis, size * count, lambda c: layout.remainder(c, size, size * count))


def tile(value: Any, reps: Any) -> Any:
    """An array several times over: `reps` times along the last axis, or as often along each."""
    counts = tuple(map(_count, layout.as_shape(reps)))

    def apply(array: ArrayBase) -> Any:
        if len(counts) > array.ndim:
            array = shaped(as_tensor(array).array, layout.with_ndim(array.shape, len(counts)))
        settings = enumerate(layout.with_ndim(counts, array.ndim))
        return _along_each(_tile, array, {axis: count for axis, count in settings if count != 1})

    return map_arrays(apply, value)


def _owners(counts: FlatArray) -> FlatArray:
    """The position of each count, as many times as it says."""
    with layout.own_lanes(counts, "repeat by"):
        whole, wide = (1, len(counts), 1), VarType.Int64
        lowest = algorithms.reduce(ReduceOp.Min, counts, whole, wide)
        total = int(algorithms.reduce(ReduceOp.Add, counts, whole, wide))
        _count(int(lowest))
        ends = algorithms.scan(counts._astype(VarType.UInt32), whole, exclusive=False)
        steps = layout.filled(ends, 0, total)
        if total:
            access = Access(checked=False, combine=ReduceOp.Add)
            primitives.scatter(steps, [(type(ends)(1), ends)], ends < total, access)
        return algorithms.scan(steps, (1, total, 1), exclusive=False)


def repeat(value: Any, repeats: Any, axis: int | None = None) -> Any:
    """Each element several times in a row: `repeats` is one count, or one for each.

    Without an axis it repeats the lanes, or the elements of a tensor, which it flattens.
    """

    def apply(tensor: Tensor, at: int) -> Tensor:
        size = tensor.shape[at]
        if isinstance(repeats, int | np.integer):
            counts: Any = repeats
        elif len(counts := as_tensor(repeats, tensor).array) != 1:
            if len(counts) != size or (size and not counts._dtype.is_integer):
                got = f"{len(counts)} of type {counts._dtype.name}"
                raise ValueError(f"expected 1 or {size} integer counts, got {got}")
            owners = _owners(counts)
            return _remap(tensor, at, len(owners), lambda c: layout.take(owners, c))
        count = _count(counts)
        return _remap(tensor, at, size * count, lambda c: layout.quotient(c, count, size * count))

    return along(apply, value, axis)
