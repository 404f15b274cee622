"""Functions that move or repeat elements along axes.

They are lazy and fuse with each other. Only `repeat` with an array of counts waits for the device.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, SupportsIndex, cast

import numpy as np

from jitcore.array import algorithms
from jitcore.array.base import ArrayBase, Operand, compute
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes, Numeric, keeps_floats, keeps_tensors
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import primitives
from jitcore.autodiff.rearranging import domain, overlaid, viewed
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.ops.creation import zeros
from jitcore.ops.lifting import along, as_tensor, like_kind, map_arrays, map_leaves
from jitcore.ops.shapes import concat
from jitcore.tracing import regions, views
from jitcore.tracing.views import Map, Piece, View

_cached = lru_cache(views.CAPACITY)
_Widths = tuple[Shape, ...]  # Before and after each axis.


class _Plan(NamedTuple):
    """A map for each axis of a shape, and the view and the shape that they make."""

    maps: list[Map]
    view: View
    shape: Shape


def _plan(shape: Shape, changed: dict[int, Map]) -> _Plan:
    maps = [changed.get(axis) or views.whole(size) for axis, size in enumerate(shape)]
    return _Plan(maps, views.mapping(shape, maps), tuple(size for size, _ in maps))


def _follow(array: Any, plan: _Plan) -> Any:
    """An array with its axes mapped. The components of a nested one stay apart if they can."""
    if isinstance(array, Tensor):
        return shaped(viewed(array.array, plan.view), plan.shape)
    if isinstance(array, FlatArray):
        if len(array) == 1 and plan.view.is_identity:  # The state of a loop may yet widen.
            regions.require_concrete(array._node, "rearrange")
        return viewed(array, plan.view)
    if plan.maps[:-1] == [*map(views.whole, array.shape[:-1])]:
        lanes = views.mapping(array.shape[-1:], plan.maps[-1:])
        return map_leaves(lambda leaf: viewed(leaf, lanes), array)
    return like_kind(_follow(as_tensor(array), plan), array)


@_cached
def _flipping(shape: Shape, axes: Shape) -> _Plan:
    return _plan(shape, {axis: views.span(range(shape[axis])[::-1]) for axis in axes})


@keeps_floats
def flip(value: Numeric, /, axis: Axes = None) -> object:
    """The elements in reverse order along an axis, several, or all."""

    def apply(array: ArrayBase) -> object:
        return _follow(array, _flipping(array.shape, layout.checked_axes(axis, array.ndim)))

    return map_arrays(apply, value)


@_cached
def _rolling(shape: Shape, shifts: Shape, axes: Shape) -> _Plan:
    (count,) = layout.common_shape([(len(shifts),), (len(axes),)])
    totals: dict[int, int] = {}
    for i in range(count):
        at = layout.checked_axis(axes[i % len(axes)], len(shape))
        totals[at] = totals.get(at, 0) + shifts[i % len(shifts)]
    maps: dict[int, Map] = {}
    for axis, total in totals.items():
        size = shape[axis]
        shift = total % max(size, 1)
        maps[axis] = size, [Piece(0, shift, size - shift), Piece(shift, size - shift, 0)]
    return _plan(shape, maps)


@keeps_floats
def roll(value: Numeric, /, shift: int | Sequence[int], axis: Axes = None) -> object:
    """The elements moved on by `shift` along an axis, with those that leave it coming in again.

    Both may be tuples. Without an axis, the elements move in row-major order.
    """
    if not isinstance(value, ArrayBase):
        return map_arrays(lambda array: roll(array, shift, axis), value)
    shifts = layout.as_shape(shift)
    if axis is None:
        flat = roll(as_tensor(value).array, sum(shifts), 0)
        return like_kind(shaped(flat, value.shape), value)
    return _follow(value, _rolling(value.shape, shifts, layout.as_shape(axis)))


# Given the width before an axis and its size: the first coordinates that the borders before and
# after it read, the slope of both, and after how many elements the padded axis repeats itself.
_BORDERS: dict[str, Callable[[int, int], tuple[int, int, int, int]]] = {
    "edge": lambda before, size: (0, size - 1, 0, 0),
    "wrap": lambda before, size: (size - before, 0, 1, size),
    "reflect": lambda before, size: (before, size - 2, -1, 2 * size - 2),
    "symmetric": lambda before, size: (before - 1, size - 1, -1, 2 * size),
}


@_cached
def _padding(shape: Shape, widths: _Widths, mode: str) -> _Plan | None:
    """The view that pads a shape, or None if a border is wider than what it repeats."""
    maps: dict[int, Map] = {}
    for axis, (size, (before, after)) in enumerate(zip(shape, widths)):
        if not (before or after):
            continue
        pieces = [Piece(before, size, 0)]
        if mode != "constant":
            if not size:
                raise ValueError(f"cannot pad axis {axis} of the shape {shape} in mode {mode!r}")
            low, high, slope, _ = _BORDERS["edge" if size == 1 else mode](before, size)
            if slope and max(before, after) > size - (mode == "reflect"):
                return None
            pieces += Piece(0, before, low, slope), Piece(before + size, after, high, slope)
        maps[axis] = before + size + after, pieces
    return _plan(shape, maps)


def _pad_widely(mode: str, before: int, after: int, tensor: Tensor, axis: int) -> Tensor:
    """An axis with any borders is a stretch of its period, repeated."""
    size, others = tensor.shape[axis], (slice(None),) * axis
    period = max(_BORDERS[mode](0, size)[3], 1)
    widths = [(0, period - size if at == axis else 0) for at in range(tensor.ndim)]
    start = -before % period
    stop = start + before + size + after
    counts = layout.resized((1,) * tensor.ndim, axis, -(-stop // period))
    repeated: Tensor = tile(pad(tensor, widths, mode), counts)[*others, start:stop]
    return repeated


def _pad_with(ends: Sequence[object], before: int, after: int, tensor: Tensor, axis: int) -> Tensor:
    """An axis with a constant before it, and another after it."""
    size, kind = tensor.shape[axis], type(tensor.array)
    plan = _plan(tensor.shape, {axis: (before + size + after, [Piece(before, size, 0)])})
    leading = _plan(plan.shape, {axis: (plan.shape[axis], [Piece(0, before, 0)])})
    is_before = domain(leading.view, tensor.array._node.device)
    border = primitives.elementwise(Op.SELECT, is_before, *map(kind, ends))
    return shaped(overlaid(tensor.array, plan.view, border), plan.shape)


def _pairs(value: object, ndim: int, name: str) -> list[Sequence[object]]:
    """A value for each end of each axis."""
    if isinstance(value, ArrayBase):
        return [(value, value)] * ndim
    try:
        pairs: list[Sequence[object]] = np.broadcast_to(np.array(value, object), (ndim, 2)).tolist()
        return pairs
    except ValueError:
        raise ValueError(
            f"expected a number, a pair, or {ndim} pairs as {name}, got {value!r}"
        ) from None


def _widths(pad_width: Operand, ndim: int) -> _Widths:
    if type(pad_width) is int:
        widths: _Widths = ((pad_width, pad_width),) * ndim
    else:
        widths = tuple([layout.as_shape(pair) for pair in _pairs(pad_width, ndim, "pad_width")])
    if widths and min(map(min, widths)) < 0:
        raise ValueError(f"cannot pad by a negative width, got {pad_width}")
    return widths


@keeps_floats
def pad(
    value: Numeric, /, pad_width: Operand, mode: str = "constant", *, constant_values: Operand = 0
) -> object:
    """An array with more elements at the ends of its axes.

    `pad_width` and `constant_values` are a number, a pair (before, after), or a pair for each axis.
    The modes are NumPy's "constant", "edge", "wrap", "reflect" and "symmetric".
    """
    if not isinstance(value, ArrayBase):
        return map_arrays(lambda x: pad(x, pad_width, mode, constant_values=constant_values), value)
    if mode != "constant" and mode not in _BORDERS:
        raise ValueError(f"expected one of the modes constant, {', '.join(_BORDERS)}, got {mode!r}")
    widths = _widths(pad_width, value.ndim)
    plan = _padding(value.shape, widths, mode)
    if plan and (mode != "constant" or (type(constant_values) is int and not constant_values)):
        return _follow(value, plan)
    if plan and isinstance(value, Tensor) and isinstance(constant_values, int | float):
        border = type(value.array)(constant_values)
        return shaped(overlaid(value.array, plan.view, border), plan.shape)
    for axis, ends in enumerate(_pairs(constant_values, value.ndim, "constant_values")):
        if any(widths[axis]):  # As in NumPy, the corners belong to the later axes.
            how = partial(_pad_with, ends) if plan else partial(_pad_widely, mode)
            value = cast(ArrayBase, along(partial(how, *widths[axis]), value, axis))
    return value.__copy__()


@keeps_floats
def diff(
    value: Numeric,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> object:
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


def _count(count: SupportsIndex) -> int:
    if operator.index(count) < 0:
        raise ValueError(f"expected a number of repetitions of at least 0, got {count}")
    return operator.index(count)


def _spread(tensor: Tensor, counts: Shape, outside: bool) -> Tensor:
    """Each axis several times: as a whole if the copies are `outside`, or else entry by entry."""
    order, pairs = 1 if outside else -1, [*zip(counts, tensor.shape)]
    own = tuple([each for _, size in pairs for each in (1, size)[::order]])
    spread = tuple([each for pair in pairs for each in pair[::order]])
    shape = tuple([count * size for count, size in pairs])
    return shaped(layout.stretched(tensor.array, own, spread), shape)


@keeps_tensors
def tile(value: Numeric, reps: int | Sequence[int]) -> object:
    """An array several times over: `reps` times along the last axis, or as often along each."""
    counts = tuple(map(_count, layout.as_shape(reps)))

    def apply(array: ArrayBase) -> object:
        if isinstance(array, Nested) and len(counts) <= array.ndim and {*counts[:-1]} <= {1}:
            return map_leaves(lambda leaf: tile(leaf, counts[-1:]), array)
        tensor = shaped(as_tensor(array).array, layout.with_ndim(array.shape, len(counts)))
        return like_kind(_spread(tensor, layout.with_ndim(counts, tensor.ndim), True), array)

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


@keeps_floats
def repeat(value: Numeric, repeats: Operand, axis: int | None = None) -> object:
    """Each element several times in a row: `repeats` is one count, or one for each.

    Without an axis it repeats the lanes, or the elements of a tensor, which it flattens.
    """

    def apply(tensor: Tensor, at: int) -> Tensor:
        size = tensor.shape[at]
        if isinstance(repeats, int | np.integer):
            counts: SupportsIndex = repeats
        elif len(counts := as_tensor(repeats, tensor).array) != 1:
            if len(counts) != size or (size and not counts._dtype.is_integer):
                got = f"{len(counts)} of type {counts._dtype.name}"
                raise ValueError(f"expected 1 or {size} integer counts, got {got}")
            owners = _owners(counts)
            owner = partial(layout.take, owners)
            array = layout.remapped(tensor.array, tensor.shape, at, len(owners), owner)
            return shaped(array, layout.resized(tensor.shape, at, len(owners)))
        return _spread(tensor, layout.resized((1,) * tensor.ndim, at, _count(counts)), False)

    return along(apply, value, axis)
