"""Running sums, sums of blocks, and compaction."""

from __future__ import annotations

import itertools
import operator
from typing import Any, TypeVar, cast

from jitcore import trees
from jitcore.array import algorithms
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes, Numeric, keeps_floats
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import sum_dtype
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import rearranging
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import ReduceOp
from jitcore.ops.creation import zeros_like
from jitcore.ops.elementwise import over_trees
from jitcore.ops.lifting import across_components, along, as_tensor, map_arrays
from jitcore.ops.rearranging import flip
from jitcore.tracing import views

T = TypeVar("T")


def _scan_entries(entries: list[T], exclusive: bool, reverse: bool) -> list[T]:
    direction = -1 if reverse else 1
    entries = trees.map_tree(lambda x: x._astype(sum_dtype(x._dtype)), entries, ArrayBase)
    sums = list(itertools.accumulate(entries[::direction], over_trees(operator.add)))
    if exclusive and sums:
        sums = [zeros_like(sums[0]), *sums[:-1]]
    return sums[::direction]


def _scan_tensor(tensor: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    if reverse:
        flipped: Tensor = flip(_scan_tensor(flip(tensor, axis), axis, exclusive, False), axis)
        return flipped
    array = tensor.array._astype(sum_dtype(tensor._dtype).wide)
    sums = algorithms.scan(array, layout.around(tensor.shape, axis), exclusive)
    return shaped(sums, tensor.shape)


def _scan(value: Numeric, axis: Axes, exclusive: bool, reverse: bool) -> object:
    if isinstance(value, list | tuple) and axis == 0 and (level := trees.branch(value)):
        return level.join(_scan_entries(list(level.children), exclusive, reverse))

    def scan(array: ArrayBase) -> ArrayBase:
        result = sum_dtype(array._dtype)
        for at in (None,) if axis is None else layout.checked_axes(axis, array.ndim):
            if isinstance(array, Nested) and at is not None and at < array.ndim - 1:
                wide = array._astype(result.wide)
                array = across_components(lambda x: _scan_entries(x, exclusive, reverse), wide, at)
            else:
                array = cast(
                    ArrayBase,
                    along(lambda x, at: _scan_tensor(x, at, exclusive, reverse), array, at),
                )
        return array._astype(result)

    return map_arrays(scan, value)


@keeps_floats
def prefix_sum(value: Numeric, axis: Axes = 0, reverse: bool = False) -> object:
    """The sum of the elements before each one, along an axis or several; with `reverse`, after it.

    The result has the type that `sum` gives. An axis of None stands for all elements of a tensor,
    which it flattens, or else for the lanes.
    """
    return _scan(value, axis, exclusive=True, reverse=reverse)


@keeps_floats
def cumsum(value: Numeric, axis: Axes = 0, reverse: bool = False) -> object:
    """Like `prefix_sum`, with each element included in its own sum."""
    return _scan(value, axis, exclusive=False, reverse=reverse)


@keeps_floats
def block_sum(value: Numeric, block_size: int, mode: str | None = None) -> object:
    """The sum of each `block_size` consecutive elements. The last block may be shorter.

    A tensor is flattened. `mode` has no effect: the sums always fuse with their operand.
    """
    if operator.index(block_size) < 1:
        raise ValueError(f"expected a block size of at least 1, got {block_size}")

    def sums(tensor: Tensor, _: int) -> Tensor:
        array, dtype = tensor.array, sum_dtype(tensor._dtype)
        size = min(int(block_size), max(len(array), 1))
        blocks = -(-len(array) // size)
        padding = views.mapping(array.shape, [(blocks * size, views.whole(len(array))[1])])
        padded = rearranging.viewed(array, padding)
        totals = algorithms.reduce(ReduceOp.Add, padded, (blocks, size, 1), dtype.wide)
        return shaped(array._as(dtype)(totals), (blocks,))

    return along(sums, value, None)


def compress(mask: Numeric, /) -> Any:
    """The UInt32 positions at which a mask is true, in order. It waits for their number.

    Positions in a tensor are those in its `.array`.
    """

    def positions(array: ArrayBase) -> FlatArray:
        if array._dtype is not VarType.Bool or isinstance(array, Nested):
            raise TypeError(f"expected a flat Bool array or a tensor, got {type(array).__name__}")
        return layout.compress(as_tensor(array).array)

    return map_arrays(positions, mask)
