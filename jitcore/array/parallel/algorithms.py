"""Reductions and scans of a flat array that stands for a tensor, and compaction."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcore.array.base import compute
from jitcore.array.indexing import layout
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.ir.records import MAX_STRIDE
from jitcore.runtime import commands, scheduler
from jitcore.tracing import reindexing

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

RUN = 64
"""The most elements that one lane combines in a row, which bounds rounding errors too."""

UNROLLED = 4  # So few need no loop, and then fuse with slices of their result.
_ROWS = 8  # The rows that one lane scans.
_NEIGHBOURS = 16  # Lanes that should read adjacent elements.
_MANY = 1 << 18  # Elements that are worth the longer code of reading short rows as records.


def repeat_loop(
    count: int, initial: FlatArray, step: Callable[[FlatArray, FlatArray], FlatArray]
) -> FlatArray:
    """`value = step(value, i)` for each i below `count`, which is at least 1, in one kernel."""
    counter = initial._as(VarType.UInt32)

    def body(state: list[Variable]) -> tuple[list[FlatArray], FlatArray]:
        value, i = initial._like(state[0]), counter._like(state[1])
        return [step(value, i), i + 1], i + 1 < count

    enter = layout.always(initial)
    return initial._like(primitives.region(enter, [initial, counter(0)], body, count)[0])


def _combine_runs(
    combine: ReduceOp, array: FlatArray, size: int, result: layout.Shape, kind: type[FlatArray]
) -> FlatArray:
    """Reduce (outer, size, inner) to (outer, blocks, parts, inner). The array may end early.

    Part `p` takes every `parts`-th element of its block, so that adjacent lanes read adjacently.
    """
    outer, blocks, parts, inner = result
    count = -(-size // (blocks * parts))
    first = layout.positions(array, result, (size * inner, count * parts * inner, inner, 1))
    part = layout.positions(array, result, (0, count * parts, 1, 0))
    neutral = combine.neutral(kind._dtype)
    as_records = array._node.device.packet and parts * inner == 1 and len(array) >= _MANY

    def term(i: Any) -> FlatArray:
        index = first + i * (parts * inner)
        inside = part + i * parts < size if size % (blocks * parts) else True
        if outer * size * inner > len(array):
            inside = (index < len(array)) & inside
        value = kind(layout.take(array, index, inside))
        if inside is not True and neutral:
            value = compute(Op.SELECT, inside, value, neutral)
        return value

    def step(total: FlatArray, i: Any) -> FlatArray:
        combined: FlatArray = compute(combine.op, total, term(i))
        return combined

    with reindexing.read_once():
        if count > (MAX_STRIDE if as_records else UNROLLED):
            with layout.own_lanes(array, "reduce"):
                return repeat_loop(count, layout.widened(kind(neutral), len(first)), step)
        total = term(0)
        for i in range(1, count):
            total = step(total, i)
        return total


def reduce(combine: ReduceOp, array: FlatArray, shape: layout.Shape, dtype: VarType) -> FlatArray:
    """Reduce the middle axis of (outer, size, inner), computing in `dtype`."""
    (outer, size, inner), kind = shape, array._as(dtype)
    if outer * inner == 1:
        return kind._like(primitives.reduce(combine, kind(array)))
    if not outer * size * inner:
        return layout.widened(kind(combine.neutral(dtype)), outer * inner)
    packet = array._node.device.packet
    while size > 1:
        blocks, parts = 1, -(-size // RUN)
        if packet and inner < _NEIGHBOURS:
            # Each packet reads one piece of memory, or else each lane does.
            blocks, parts = (-(-parts // packet), packet) if size >= 3 * packet else (parts, 1)
        elif parts > 1 and inner < _NEIGHBOURS:
            parts += -parts % _NEIGHBOURS
        array = _combine_runs(combine, array, size, (outer, blocks, parts, inner), kind)
        size = blocks * parts
    return kind(array)


def scan(array: FlatArray, shape: layout.Shape, exclusive: bool) -> FlatArray:
    """The running sums along the middle axis of (outer, size, inner).

    Each lane scans a group of rows, and adds the scanned totals of the groups before it.
    """
    outer, size, inner = shape
    if outer * inner == 1 or not len(array):
        return array._like(primitives.scan(array, exclusive))
    groups = -(-size // _ROWS)
    grid = outer, groups, inner
    first = layout.positions(array, grid, (size * inner, _ROWS * inner, 1))
    row = layout.positions(array, grid, (0, _ROWS, 0))
    spare = -size % _ROWS if groups > 1 else 0  # The rows that the last group lacks.
    sums, total = [], type(array)(0)
    for i in range(min(size, _ROWS)):
        value = layout.take(array, first + i * inner, row + i < size if spare else True)
        sums.append(total if exclusive else total + value)
        total = total + value
    if groups > 1:
        earlier = scan(total, grid, exclusive=True)
        sums = [earlier + value for value in sums]
    result = layout.unfilled(array, len(array))
    entries = [(value, first + i * inner) for i, value in enumerate(sums)]
    whole, unchecked = len(entries) - spare, Access(checked=False)
    with layout.own_lanes(array, "scan"):
        primitives.scatter(result, entries[:whole], layout.always(array), unchecked, distinct=True)
        if spare:
            complete = row + _ROWS <= size
            primitives.scatter(result, entries[whole:], complete, unchecked, distinct=True)
    return result


def compress(mask: FlatArray) -> FlatArray:
    """The positions at which a Bool array is true. It has to evaluate the array to count them."""
    lane = layout.lanes(mask, len(mask))
    commands.forgo_replay("compress or x[mask] makes a width depend on the data. Use select")
    with layout.own_lanes(mask, "compress"):
        ranks = lane._like(primitives.scan(type(lane)(mask), exclusive=False))
        # Two kernels read the mask, and must agree on it whatever they round differently.
        scheduler.evaluate((mask._node, ranks._node))
        count = ranks[-1] if len(mask) else 0
        if count == len(mask):
            return lane
        result = layout.unfilled(lane, count)
        if count:
            layout.put(result, lane, ranks - 1, mask)
        return result
