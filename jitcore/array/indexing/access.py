"""Reading and writing by subscript, for a flat array that stands for a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitcore.array.base import compute
from jitcore.array.indexing import layout, temporaries
from jitcore.array.indexing.layout import Shape
from jitcore.array.indexing.subscripts import Indices, Window, parse
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Access, Op
from jitcore.tracing import regions, reindexing

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

_STORED = Op.LITERAL, Op.LOAD, Op.COMMIT
_MINUS_ONE = 2**32 - 1  # In the UInt32 of indices.
_SPARSE = 4  # A write to less than one in so many elements of a stored array goes in place.
_MAX_BLENDED_PARTS = 16  # Every lane runs the code of every part.


def _is_everything(window: Window, shape: Shape) -> bool:
    """Whether a window holds all elements, in their order."""
    spans = [span for span, _ in window.ranges]
    return not window.lookups and spans == [range(size) for size in shape]


def read(array: FlatArray, shape: Shape, key: Any) -> tuple[FlatArray, Shape]:
    """The elements and the shape of `tensor[key]`."""
    window = parse(array, shape, key)
    pick = functools.partial(_read_window, window, shape)
    part = pick(array)
    return part if window.lookups else temporaries.taken_from(array, part, pick), window.shape


def _read_window(window: Window, shape: Shape, array: FlatArray) -> FlatArray:
    if _is_everything(window, shape):
        return array.__copy__()
    index, valid = window.locate(array)
    if valid is True:
        return layout.take(array, index)
    # A gather that is unchecked, or has a literal index, could fold away with the pending report.
    index = compute(Op.SELECT, valid, index, MAX_LANES)
    return array._like(primitives.gather(array, index, valid))


def _fitted(shape: Shape, target: Shape) -> Shape:
    """The shape of a value, with as many axes as its target."""
    extra = max(len(shape) - len(target), 0)
    fitted = layout.with_ndim(shape[extra:], len(target))
    if math.prod(shape[:extra]) != 1 or not layout.broadcasts_to(fitted, target):
        raise ValueError(f"cannot assign a value of shape {shape} to elements of shape {target}")
    return fitted


def _should_blend(array: FlatArray, value: FlatArray, window: Window) -> bool:
    """Whether to compute all elements anew, which fuses, rather than write to some of them."""
    if window.lookups or regions.is_symbolic() or regions.stack.masks:
        return False
    if array._node.op in _STORED and _SPARSE * math.prod(window.sizes) < len(array):
        return False
    return reindexing.is_cheap(array._node) and reindexing.is_cheap(value._node)


def _blend(array: FlatArray, shape: Shape, window: Window, value: FlatArray, own: Shape) -> Any:
    """The array, with a value of shape `own` inside a window without lookups."""
    inside: Any = True
    index, strides = layout.filled(layout.lanes(array, 1), 0, len(array)), layout.strides_of(own)
    for axis, (span, target) in enumerate(window.ranges):
        distance = layout.coordinate(array, shape, axis)
        if span != range(shape[axis]):
            # Coordinates on the wrong side of the start wrap around to great distances.
            distance = layout.shifted(distance, -span.start) * (1 if span.step > 0 else _MINUS_ONE)
            step = abs(span.step) if len(span) > 1 else 1
            inside = (distance <= (len(span) - 1) * step) & inside
            if step > 1:
                steps = layout.quotient(distance, step, shape[axis])
                inside, distance = inside & (steps * step == distance), steps
        if target is not None:
            index = index + distance * strides[target]
    if len(value) != 1:
        value = layout.take(value, index, inside)
    return layout.widened(compute(Op.SELECT, inside, value, array), len(array))


def write(array: FlatArray, shape: Shape, key: Any, value: FlatArray, own: Shape) -> None:
    """`tensor[key] = value`, for a value of shape `own`."""
    window = parse(array, shape, key)
    own = _fitted(own, window.shape)
    if _is_everything(window, shape):
        array._rebind(layout.stretched(value, own, window.shape))
        return
    if not math.prod(window.sizes):
        return
    with reindexing.read_once():
        if _should_blend(array, value, window):
            array._rebind(_blend(array, shape, window, value, own))
            return
    index, valid = window.locate(array)
    entry = layout.stretched(value, own, window.shape), index
    checked = bool(window.lookups or regions.stack.masks)
    primitives.scatter(array, [entry], array._as(VarType.Bool)(valid), Access(checked))


def write_masked(array: FlatArray, shape: Shape, mask: FlatArray, value: Any, own: Shape) -> None:
    """`tensor[mask] = value`, with a value for each element or for each true one."""
    if len(value) == 1 or own == shape:
        array._rebind(compute(Op.SELECT, mask, value, array))
    elif len(own) > 1 and layout.common_shape((own, shape)) == shape:
        array._rebind(compute(Op.SELECT, mask, layout.stretched(value, own, shape), array))
    else:
        write(array, shape, Indices(layout.widened(mask, len(array)), shape), value, own)


def concatenated(parts: Sequence[tuple[FlatArray, Shape]], axis: int) -> tuple[FlatArray, Shape]:
    """Tensors of one type, which agree on all other axes, joined along one."""
    like, first = parts[0]
    shape = layout.resized(first, axis, sum(own[axis] for _, own in parts))
    outer, _, inner = whole = layout.around(shape, axis)
    result, end = layout.filled(like, 0, math.prod(shape)), 0
    for array, own in parts:
        start, end = end, end + own[axis]
        if not len(array):
            continue
        window = parse(like, whole, (slice(None), slice(start, end)))
        with layout.own_lanes(array, "concatenate"), reindexing.read_once():
            if len(parts) <= _MAX_BLENDED_PARTS:
                result = _blend(result, whole, window, array, (outer, own[axis], inner))
            else:
                layout.put(result, array, window.locate(like)[0])
    return result, shape
