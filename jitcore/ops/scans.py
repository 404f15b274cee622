"""Running sums, sums of blocks, and compaction."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np

from jitcore import trees
from jitcore.array import algorithms
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes, Numeric, gives_indices, keeps_floats, keeps_floats_with_op
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import arithmetic_dtype
from jitcore.array.tensor import Tensor, shaped
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import ReduceOp
from jitcore.ops.creation import zeros_like
from jitcore.ops.elementwise import over_trees
from jitcore.ops.lifting import across_components, along, as_tensor, map_arrays, map_leaves
from jitcore.ops.mathematics import select
from jitcore.ops.rearranging import flip, pad
from jitcore.ops.reductions import Rule, rule_of

T = TypeVar("T")


@dataclass(frozen=True)
class _Scan:
    rule: Rule
    exclusive: bool
    reverse: bool

    def entries(self, entries: list[T]) -> list[T]:
        combine, direction = self.rule.combine, -1 if self.reverse else 1
        common = arithmetic_dtype([x._dtype for x in entries if isinstance(x, ArrayBase)])

        def widened(x: ArrayBase) -> ArrayBase:  # As UInt32, Booleans would make the others wrap.
            return x._astype(self.rule.result(common if x._dtype is VarType.Bool else x._dtype))

        entries = trees.map_tree(widened, entries, ArrayBase)
        totals = list(itertools.accumulate(entries[::direction], over_trees(self.rule.function)))
        if self.exclusive and totals:
            leaves = ArrayBase, np.ndarray, int, float
            first = trees.map_tree(lambda x: _neutral(combine, x), totals[0], leaves)
            totals = [first, *totals[:-1]]
        return totals[::direction]

    def tensor(self, tensor: Tensor, axis: int) -> Tensor:
        tensor = flip(tensor, axis) if self.reverse else tensor
        array, shape = tensor.array, layout.around(tensor.shape, axis)
        wide = array._astype(self.rule.working(array._dtype))
        totals = shaped(
            algorithms.scan(wide, shape, self.exclusive, self.rule.combine), tensor.shape
        )
        return flip(totals, axis) if self.reverse else totals

    def tree(self, value: Numeric, axis: Axes) -> object:
        if isinstance(value, list | tuple) and axis == 0 and (level := trees.branch(value)):
            return level.join(self.entries(list(level.children)))

        def scan(array: ArrayBase) -> ArrayBase:
            result, working = self.rule.result(array._dtype), self.rule.working(array._dtype)
            for at in (None,) if axis is None else layout.checked_axes(axis, array.ndim):
                if isinstance(array, Nested) and at is not None and at < array.ndim - 1:
                    array = across_components(self.entries, array._astype(working), at)
                else:
                    array = cast(ArrayBase, along(self.tensor, array, at))
            return array._astype(result)

        return map_arrays(scan, value)


def _neutral(combine: ReduceOp, like: Numeric) -> object:
    """What changes nothing, in the type and the shape of an array or a number."""
    dtype = VarType.Int64 if combine in (ReduceOp.And, ReduceOp.Or) else VarType.Float64
    neutral = combine.neutral(getattr(like, "_dtype", dtype))
    return select(True, neutral, zeros_like(like)) if neutral else zeros_like(like)


@keeps_floats
def prefix_sum(value: Numeric, axis: Axes = 0, reverse: bool = False) -> object:
    """The sum of the elements before each one, along an axis or several; with `reverse`, after it.

    The result has the type that `sum` gives. An axis of None stands for all elements of a tensor,
    which it flattens, or else for the lanes.
    """
    return prefix_reduce(ReduceOp.Add, value, axis, True, reverse)


@keeps_floats
def cumsum(value: Numeric, axis: Axes = 0, reverse: bool = False) -> object:
    """Like `prefix_sum`, with each element included in its own sum."""
    return prefix_reduce(ReduceOp.Add, value, axis, False, reverse)


@keeps_floats_with_op
def prefix_reduce(
    op: ReduceOp, value: Numeric, axis: Axes = 0, exclusive: bool = True, reverse: bool = False
) -> object:
    """`prefix_sum` for any op, or without `exclusive`, `cumsum`."""
    return _Scan(rule_of(op), exclusive, reverse).tree(value, axis)


def _in_blocks(rule: Rule, array: FlatArray, block_size: int) -> Tensor:
    """A row for each block. The last is filled up with what changes nothing."""
    if operator.index(block_size) < 1:
        raise ValueError(f"expected a block size of at least 1, got {block_size}")
    size = min(int(block_size), max(len(array), 1))
    neutral = rule.combine.neutral(dtype := rule.working(array._dtype))
    padded = pad(array._astype(dtype), (0, -len(array) % size), constant_values=neutral)
    return shaped(padded, (len(padded) // size, size))


@keeps_floats
def block_sum(value: Numeric, block_size: int, mode: str | None = None) -> object:
    """The sum of each `block_size` consecutive elements. The last block may be shorter.

    A tensor is flattened. `mode` has no effect: the sums always fuse with their operand.
    """
    return block_reduce(ReduceOp.Add, value, block_size)


@keeps_floats_with_op
def block_reduce(op: ReduceOp, value: Numeric, block_size: int, mode: str | None = None) -> object:
    """`block_sum` for any op."""
    rule = rule_of(op)

    def totals(tensor: Tensor, _: int) -> Tensor:
        rows = _in_blocks(rule, tensor.array, block_size)
        found = algorithms.reduce(op, rows.array, (*rows.shape, 1), rows._dtype)
        return shaped(found._astype(rule.result(tensor._dtype)), (len(rows),))

    return along(totals, value, None)


@keeps_floats_with_op
def block_prefix_reduce(
    op: ReduceOp, value: Numeric, block_size: int, exclusive: bool = True, reverse: bool = False
) -> object:
    """`prefix_reduce`, which starts anew after each `block_size` elements."""
    scan = _Scan(rule_of(op), exclusive, reverse)

    def totals(array: FlatArray) -> FlatArray:
        found = scan.tensor(_in_blocks(scan.rule, array, block_size), 1).array
        return cast(FlatArray, found[: len(array)]._astype(scan.rule.result(array._dtype)))

    def apply(array: Tensor | FlatArray | Nested) -> ArrayBase:
        if isinstance(array, Tensor):
            return shaped(totals(array.array), array.shape)
        return map_leaves(totals, array)

    return map_arrays(apply, value)


@keeps_floats
def block_prefix_sum(
    value: Numeric, block_size: int, exclusive: bool = True, reverse: bool = False
) -> object:
    """`block_prefix_reduce` for sums."""
    return block_prefix_reduce(ReduceOp.Add, value, block_size, exclusive, reverse)


@gives_indices
def compress(mask: Numeric, /) -> object:
    """The UInt32 positions at which a mask is true, in order. It waits for their number.

    Positions in a tensor are those in its `.array`.
    """

    def positions(array: ArrayBase) -> FlatArray:
        if array._dtype is not VarType.Bool or isinstance(array, Nested):
            raise TypeError(f"expected a flat Bool array or a tensor, got {type(array).__name__}")
        return layout.compress(as_tensor(array).array)

    return map_arrays(positions, mask)
