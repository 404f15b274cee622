"""Stable sorting of rows of unsigned keys: by merging if they are short, and else by radix."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.array.base import compute
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.indexing import layout
from jitcore.array.parallel import algorithms
from jitcore.array.parallel.replays import replayed
from jitcore.autodiff import primitives
from jitcore.ir.ops import Op
from jitcore.runtime import scheduler

LONGEST_MERGED_ROW = 2048

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_CHUNK = 528  # Keys per lane. At a power of two, the lanes would all hit the same cache sets.


def _argument(like: FlatArray, number: int) -> FlatArray:
    """A number in memory, so that one kernel serves all passes."""
    return like._of(scheduler.opaque(type(like)(number)._node))


def _scattered(array: FlatArray, positions: FlatArray) -> FlatArray:
    result = layout.unfilled(array, len(array))
    layout.put(result, array, positions)
    return result


def _merged_positions(keys: FlatArray, size: int, run: int) -> FlatArray:
    """Where each key goes when, in rows of `size`, pairs of sorted runs are merged.

    That is its rank in its own run plus its rank in the other, which a binary search finds.
    """
    lane = layout.lanes(keys, len(keys))
    column = layout.remainder(lane, size, len(keys))
    length = _argument(lane, run)
    rank, second = column & (length - 1), (column & length) != 0
    other = (column - rank) ^ length
    start, available = lane - column + other, size - compute(Op.MIN, other, size)
    available = compute(Op.MIN, available, length)

    def step(passed: FlatArray, i: FlatArray) -> FlatArray:
        further = passed + (length >> i)
        exists = further <= available
        key = layout.take(keys, start + further - 1, exists)
        # Among equal keys, those of the first run come first.
        before = exists & ((key < keys) | (second & (key == keys)))
        result: FlatArray = compute(Op.SELECT, before, further, passed)
        return result

    passed = algorithms.repeat_loop(run.bit_length(), lane * 0, step)
    return lane - (column & length) + passed


def _for_each(like: FlatArray, count: int, action: Callable[[FlatArray], object]) -> None:
    def step(unused: FlatArray, i: FlatArray) -> FlatArray:
        action(i)
        return unused

    algorithms.repeat_loop(count, like, step)


def _by_digit(keys: FlatArray, order: FlatArray, size: int, bit: int) -> list[FlatArray]:
    """Keys and order, with each row sorted by one digit.

    Each lane counts the digits in a chunk of keys. Scanned in the order (row, digit, chunk), the
    counts say where each lane's keys of each digit go.
    """
    _, chunks = grid = len(keys) // size, -(-size // _CHUNK)
    first, column, slot = (
        layout.positions(keys, grid, strides)
        for strides in [(size, _CHUNK), (0, _CHUNK), (_DIGITS * chunks, 1)]
    )
    shift, always, zero = _argument(keys, bit), layout.always(keys), first * 0

    def rank(counters: primitives.Local, i: FlatArray) -> tuple[FlatArray, FlatArray, FlatArray]:
        exists = column + i < size
        key = layout.take(keys, first + i, exists)
        digit = type(first)(key >> shift) & (_DIGITS - 1)
        count = wrap(counters.read(digit, exists))
        counters.write(count + 1, digit, exists)
        return key, count, exists

    def store_count(digit: FlatArray) -> None:
        layout.put(table, wrap(counts.read(digit, always)), slot + digit * chunks)

    def load_start(digit: FlatArray) -> None:
        positions.write(layout.take(starts, slot + digit * chunks), digit, always)

    def move(i: FlatArray) -> None:
        key, position, exists = rank(positions, i)
        layout.put(results[0], key, position, exists)
        layout.put(results[1], layout.take(order, first + i, exists), position, exists)

    counts, table = primitives.Local(_DIGITS, zero), layout.unfilled(zero, _DIGITS * len(zero))
    _for_each(zero, _CHUNK, lambda i: rank(counts, i))
    _for_each(zero, _DIGITS, store_count)
    starts = algorithms.scan(table, (1, len(table), 1), exclusive=True)
    positions = primitives.Local(_DIGITS, zero)
    results = [layout.unfilled(array, len(keys)) for array in (keys, order)]
    _for_each(zero, _DIGITS, load_start)
    _for_each(zero, _CHUNK, move)
    return results


def _sorted_columns(keys: FlatArray, size: int) -> FlatArray:
    order = layout.remainder(layout.lanes(keys, len(keys)), size, len(keys))
    if size > LONGEST_MERGED_ROW:
        for bit in range(0, keys._dtype.bits, _DIGIT_BITS):
            keys, order = _by_digit(keys, order, size, bit)
    else:
        for level in range((size - 1).bit_length()):
            positions = _merged_positions(keys, size, 1 << level)
            keys, order = (_scattered(array, positions) for array in (keys, order))
    return order


def sorting_order(keys: FlatArray, size: int) -> FlatArray:
    """The columns that sort each row of `size` keys."""
    if not len(keys) or size == 1:
        return layout.lanes(keys, len(keys)) * 0
    with layout.own_lanes(keys, "sort"):
        scheduler.evaluate((keys._node,))  # Every read of a key must see the same bits.
        return replayed(_sorted_columns, [keys], size)
