"""Reading and writing by subscript, for a flat array that stands for a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jitcore.array.base import Flat, compute
from jitcore.array.indexing import layout, temporaries
from jitcore.array.indexing.layout import Shape
from jitcore.array.indexing.subscripts import Indices, parse
from jitcore.autodiff import primitives, rearranging
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Access, Op
from jitcore.tracing import memory, regions, reindexing, views
from jitcore.tracing.views import Piece, View

_SPARSE = 4  # A write to less than one in so many elements of a stored array goes in place.
_LINE = 16  # Elements in a line of the cache.


def read(array: Flat, shape: Shape, key: object) -> tuple[Flat, Shape]:
    """The elements and the shape of `tensor[key]`."""
    window, arrays = parse(array, shape, key)
    if view := window.view:
        return temporaries.taken_from(array, rearranging.viewed(array, view), view), window.shape
    index, valid = window.locate(array, arrays)
    if valid is True:
        return layout.take(array, index), window.shape
    # A gather that is unchecked, or has a literal index, could fold away with the pending report.
    index = compute(Op.SELECT, valid, index, MAX_LANES)
    return array._like(primitives.gather(array, index, valid)), window.shape


def _fitted(shape: Shape, target: Shape) -> Shape:
    """The shape of a value, with as many axes as its target."""
    extra = max(len(shape) - len(target), 0)
    fitted = layout.with_ndim(shape[extra:], len(target))
    if math.prod(shape[:extra]) != 1 or not layout.broadcasts_to(fitted, target):
        raise ValueError(f"cannot assign a value of shape {shape} to elements of shape {target}")
    return fitted


def _footprint(view: View) -> int:
    """How many elements a slice moves through the caches: with a short step, those between too."""
    steps = [abs(axis.pieces[0].slope) for axis in view.axes if axis.source_stride == 1]
    return view.size * min(max(steps, default=1), _LINE)


def _should_blend(array: Flat, value: Flat, view: View) -> bool:
    """Whether to compute all elements anew, which fuses, rather than write to some of them."""
    if regions.is_symbolic() or regions.stack.masks:
        return False
    is_stored = array._node.op is Op.LITERAL or reindexing.is_stored(array._node)
    if is_stored and _SPARSE * _footprint(view) < len(array):
        return False
    return None not in (reindexing.cost_of(array._node), reindexing.cost_of(value._node))


def _apart(array: Flat, value: Flat, size: int) -> Flat:
    """A value for `size` elements of a large array, stored first if it reads that array.

    Otherwise the kernel would need the old elements, and write to a copy of them all.
    """
    if not memory.is_small_part(size, len(array)) or regions.is_symbolic():
        return value
    if not reindexing.reads(value._node, array._node):
        return value
    return value._of(memory.from_memory(value._node), value._vertex)


def write(array: Flat, shape: Shape, key: object, value: Flat, own: Shape) -> None:
    """`tensor[key] = value`, for a value of shape `own`."""
    window, arrays = parse(array, shape, key)
    own, view = _fitted(own, window.shape), window.view
    if view and view.is_identity:
        array._rebind(layout.stretched(value, own, window.shape))
        return
    with reindexing.read_once():
        if view and view.size and _should_blend(array, value, view):
            (placing,) = views.inverses(view)
            if len(value) != 1:
                value = layout.stretched(value, own, window.shape)
            array._rebind(rearranging.overlaid(value, placing, array))
            return
    value = _apart(array, value, math.prod(window.shape))
    index, valid = window.locate(array, arrays)
    entry = layout.stretched(value, own, window.shape), index
    if len(index):
        checked = bool(arrays or regions.stack.masks)
        primitives.scatter(array, [entry], array._as(VarType.Bool)(valid), Access(checked))


def write_masked(array: Flat, shape: Shape, mask: Flat, value: Flat, own: Shape) -> None:
    """`tensor[mask] = value`, with a value for each element or for each true one."""
    if len(value) == 1 or own == shape:
        array._rebind(compute(Op.SELECT, mask, value, array))
    elif len(own) > 1 and layout.common_shape((own, shape)) == shape:
        array._rebind(compute(Op.SELECT, mask, layout.stretched(value, own, shape), array))
    else:
        write(array, shape, Indices(layout.widened(mask, len(array)), shape), value, own)


@functools.lru_cache(views.CAPACITY)
def _placing(own: Shape, axis: int, start: int, size: int) -> View:
    """The view that has a part from `start` on, along an axis of this size."""
    maps = [*map(views.whole, own)]
    maps[axis] = size, [Piece(start, own[axis], 0)]
    return views.mapping(own, maps)


def concatenated(parts: Sequence[tuple[Flat, Shape]], axis: int) -> tuple[Flat, Shape]:
    """Tensors of one type, which agree on all other axes, joined along one."""
    (like, first), size = parts[0], sum([own[axis] for _, own in parts])
    arrays, placings, start = [], [], 0
    for array, own in parts:
        if len(array):
            regions.require_concrete(array._node, "concatenate")
            arrays.append(array)
            placings.append(_placing(own, axis, start, size))
        start += own[axis]
    shape = layout.resized(first, axis, size)
    if not arrays:
        return layout.filled(like, 0, 0), shape
    if len(arrays) <= rearranging.MAX_SELECTED:
        return rearranging.joined(arrays, placings), shape
    with layout.own_lanes(arrays[0], "concatenate"):
        return rearranging.joined(arrays, placings), shape
