"""Reductions and scans of a flat array that stands for a tensor, and compaction."""

from __future__ import annotations

import functools

from jitcore.array.base import Flat, compute
from jitcore.array.indexing import layout
from jitcore.autodiff import primitives, rearranging
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, ReduceOp
from jitcore.tracing import reindexing, views

_UNROLLED = 4  # So few elements are combined as slices, and then fuse with what comes next.
_ROWS = 8  # The rows that one lane scans.


@functools.lru_cache(views.CAPACITY)
def _slices(shape: layout.Shape) -> list[views.View]:
    outer, size, inner = shape
    ends = views.whole(outer), views.whole(inner)
    return [
        views.mapping(shape, (ends[0], views.span(range(i, i + 1)), ends[1])) for i in range(size)
    ]


def reduce(combine: ReduceOp, array: Flat, shape: layout.Shape, dtype: VarType) -> Flat:
    """Reduce the middle axis of (outer, size, inner), computing in `dtype`."""
    kind = array._as(dtype)
    # Pairwise extrema would not share their derivative equally among ties.
    is_pairwise = array._vertex is None or combine in (ReduceOp.Add, ReduceOp.Mul)
    if is_pairwise and 0 < shape[1] <= _UNROLLED and len(array) > shape[1]:
        with reindexing.read_once():
            terms = [kind(rearranging.viewed(array, view)) for view in _slices(shape)]
        return functools.reduce(functools.partial(compute, combine.op), terms)
    return kind._like(
        primitives.reduce(combine, array if type(array) is kind else kind(array), shape)
    )


def scan(
    array: Flat, shape: layout.Shape, exclusive: bool, combine: ReduceOp = ReduceOp.Add
) -> Flat:
    """The running totals along the middle axis of (outer, size, inner).

    Each lane scans a group of rows, and adds the scanned totals of the groups before it.
    """
    outer, size, inner = shape
    if not len(array):
        return array
    if outer * inner == 1 and combine is ReduceOp.Add:
        return array._like(primitives.scan(array, exclusive))
    groups = -(-size // _ROWS)
    grid = outer, groups, inner
    first = layout.positions(array, grid, (size * inner, _ROWS * inner, 1))
    row = layout.positions(array, grid, (0, _ROWS, 0))
    spare = -size % _ROWS if groups > 1 else 0  # The rows that the last group lacks.
    sums, total = [], type(array)(combine.neutral(array._dtype))
    for i in range(min(size, _ROWS)):
        # A row that the last group lacks reads as 0, and reaches only totals that nobody uses.
        value = layout.take(array, first + i * inner, row + i < size if spare else True)
        before, total = total, compute(combine.op, total, value)
        sums.append(before if exclusive else total)
    if groups > 1:
        earlier = scan(total, grid, True, combine)
        sums = [compute(combine.op, earlier, value) for value in sums]
    result = layout.unfilled(array, len(array))
    entries = [(value, first + i * inner) for i, value in enumerate(sums)]
    whole, unchecked = len(entries) - spare, Access(checked=False)
    with layout.own_lanes(array, "scan"):
        primitives.scatter(result, entries[:whole], layout.always(array), unchecked, distinct=True)
        if spare:
            complete = row + _ROWS <= size
            primitives.scatter(result, entries[whole:], complete, unchecked, distinct=True)
    return result
