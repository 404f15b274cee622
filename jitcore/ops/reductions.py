"""Reductions of flat arrays, nested arrays, tensors and Python sequences."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from jitcore import trees
from jitcore.array import algorithms
from jitcore.array.base import ArrayBase, compute
from jitcore.array.flat import FlatArray
from jitcore.array.hints import (
    Axes,
    Reducible,
    gives_indices,
    gives_mask,
    keeps_floats_with_op,
    reduces,
)
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import arithmetic_dtype, quotient_dtype, sum_dtype
from jitcore.array.tensor import Tensor, shaped
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import ReduceOp
from jitcore.ops.elementwise import aligned_children
from jitcore.ops.lifting import as_tensor, at_common_width, vector

ReducedAxes = Axes | EllipsisType


class Rule(NamedTuple):
    combine: ReduceOp
    result: Callable[[VarType], VarType]  # Its type, given that of the elements.
    averages: bool = False

    @property
    def function(self) -> Callable[..., object]:
        """What combines two arrays or numbers. Python's integers do not wrap."""
        return _OPERATORS.get(self.combine) or functools.partial(compute, self.combine.op)

    def working(self, dtype: VarType) -> VarType:
        """The type in which elements are combined."""
        result = self.result(dtype)
        return result.wide if self.combine in (ReduceOp.Add, ReduceOp.Mul) else result


_SUM, _PROD = Rule(ReduceOp.Add, sum_dtype), Rule(ReduceOp.Mul, sum_dtype)
_MIN, _MAX = (Rule(op, lambda dtype: dtype) for op in (ReduceOp.Min, ReduceOp.Max))
_ALL, _ANY = (Rule(op, lambda _: VarType.Bool) for op in (ReduceOp.And, ReduceOp.Or))
_MEAN = Rule(ReduceOp.Add, quotient_dtype, averages=True)

_ARRAYS = Tensor, FlatArray, Nested
_OPERATORS = {ReduceOp.Add: operator.add, ReduceOp.Mul: operator.mul}


def _converted(value: object, dtype: VarType) -> object:
    if not isinstance(value, ArrayBase):
        return bool(value) if dtype is VarType.Bool else value
    return value if value._dtype is dtype else value._astype(dtype)


def _fold(combine: ReduceOp, values: list[object]) -> Any:
    """Combine values pairwise, which keeps rounding errors and dependency chains short."""
    function = rule_of(combine).function
    while len(values) > 1:
        unpaired = values[-1:] if len(values) % 2 else []
        values = [*map(function, values[::2], values[1::2]), *unpaired]
    return copy.copy(values[0])


@functools.lru_cache(1024)
def _stages(shape: Shape, axes: Shape) -> tuple[list[Shape], Shape]:
    """The shape (outer, size, inner) for each run of adjacent axes, and the shape that is left."""
    remaining, stages = sorted(axes), []
    while remaining:
        start = end = remaining.pop()
        while remaining and remaining[-1] == start - 1:
            start = remaining.pop()
        runs = shape[:start], shape[start : end + 1], shape[end + 1 :]
        stages.append(tuple(map(math.prod, runs)))
        shape = runs[0] + runs[2]
    return stages, shape


def _over_tensor(combine: ReduceOp, tensor: Tensor, axes: Shape, dtype: VarType) -> Tensor:
    array, (stages, shape) = tensor.array, _stages(tensor.shape, axes)
    for stage in stages:
        array = algorithms.reduce(combine, array, stage, dtype)
    return shaped(array if stages else array._astype(dtype), shape)


def _over_components(
    combine: ReduceOp, value: FlatArray | Nested, axes: Shape, dtype: VarType
) -> FlatArray | Nested:
    """Reduce a flat or a nested array whose leaves have one width, if the lanes are reduced."""
    if not axes:
        return value._astype(dtype)
    if isinstance(value, FlatArray):
        return algorithms.reduce(combine, value, (1, len(value), 1), dtype)
    inner = tuple(axis - 1 for axis in axes if axis)
    if 0 in axes:
        neutral = value._part_type()._as(dtype)(combine.neutral(dtype)) if not len(value) else None
        total = _fold(combine, [_converted(part, dtype) for part in value] or [neutral])
        return _over_components(combine, total, inner, dtype)
    parts = [_over_components(combine, part, inner, dtype) for part in value]
    if parts and parts[0].ndim < value.ndim - 1:
        return vector(parts)
    return value._adopt(parts)


def _require_separable(combine: ReduceOp, value: Nested) -> None:
    """Refuse to reduce the lanes of each component where the algebra means something else."""
    unordered = (ReduceOp.Min, ReduceOp.Max) if value.ndim == 2 else ()
    if value._plain() is not type(value) and combine in (ReduceOp.Mul, *unordered):
        raise TypeError(
            f"cannot reduce the lanes of a {type(value).__name__} by {combine.name}. "
            "To reduce each component by itself, pass its .array"
        )


def _over_array(
    rule: Rule, value: Tensor | FlatArray | Nested, axis: Any, keepdims: bool
) -> ArrayBase:
    if axis is Ellipsis:
        axis = None if isinstance(value, Tensor) else 0
    shape, dtype = value.shape, rule.working(value._dtype)
    is_plain = type(axis) is int and 0 <= axis < len(shape)
    axes = (axis,) if is_plain else layout.checked_axes(axis, len(shape))
    result: ArrayBase
    if isinstance(value, Tensor):
        result = _over_tensor(rule.combine, value, axes, dtype)
        if keepdims:
            result = shaped(result.array, layout.collapsed(shape, axes))
    else:
        if isinstance(value, Nested) and len(shape) - 1 in axes:
            if len(axes) == 1:
                _require_separable(rule.combine, value)
            value = at_common_width(value)
        result = _over_components(rule.combine, value, axes, dtype)
        if keepdims and result.ndim < len(shape):
            result = _with_kept_axes(result, value, axes)
    if rule.averages:
        size = float(math.prod(shape[axis] for axis in axes))
        result = trees.map_tree(lambda leaf: leaf / size, result)
    dtype = rule.result(value._dtype)
    return result if result._dtype is dtype else result._astype(dtype)


def _with_kept_axes(result: ArrayBase, value: ArrayBase, axes: Shape) -> ArrayBase:
    if value.ndim == 2:
        return vector([result])
    return shaped(as_tensor(result).array, layout.collapsed(value.shape, axes))


def _entries(value: Any) -> list[object]:
    level = None if isinstance(value, ArrayBase) else trees.branch(value)
    if level is None and (isinstance(value, str) or not isinstance(value, Iterable)):
        raise TypeError(f"expected an array or a sequence to reduce, got {type(value).__name__}")
    return list(value if level is None else level.children)


def _over_sequence(rule: Rule, entries: list[object], axis: ReducedAxes) -> object:
    axes = (0,) if axis is Ellipsis or axis is None else layout.as_shape(axis)
    if set(map(type, entries)) <= {bool, int, float}:
        axes = layout.checked_axes(axes, 1)
    inner = tuple(one - 1 if one > 0 else one for one in axes if one)
    if inner or axis is None:
        entries = [_reduce(rule, entry, None if axis is None else inner) for entry in entries]
    if 0 not in axes:
        return entries
    if not entries:
        dtype = rule.result(VarType.Float64)
        return math.nan if rule.averages else _converted(rule.combine.neutral(dtype), dtype)
    if found := aligned_children("reduction", entries):
        level, columns = found
        return level.join([_over_sequence(rule, list(column), 0) for column in columns])
    entries = [as_tensor(x) if isinstance(x, np.ndarray) else x for x in entries]
    dtypes = {x._dtype for x in entries if isinstance(x, ArrayBase)} or {VarType.Float32}
    if rule in (_MIN, _MAX) or rule.result is _bitwise:
        return _fold(rule.combine, entries)
    dtype = arithmetic_dtype(dtypes)
    total = _fold(rule.combine, [_converted(x, rule.working(dtype)) for x in entries])
    total = total / len(entries) if rule.averages else total
    result = rule.result(dtype)
    return _converted(total, result) if getattr(total, "_dtype", None) is result.wide else total


def _reduce(
    rule: Rule, value: object, axis: ReducedAxes, keepdims: bool = False, mode: str | None = None
) -> object:
    if mode not in (None, "symbolic", "evaluated"):
        raise ValueError(f"expected the mode 'symbolic', 'evaluated' or None, got {mode!r}")
    if isinstance(value, _ARRAYS):
        return _over_array(rule, value, axis, keepdims)
    if isinstance(value, np.ndarray):
        return _over_array(rule, as_tensor(value), axis, keepdims)
    if isinstance(value, int | float | np.generic):
        return _over_sequence(rule, [value], 0)
    result = _over_sequence(rule, _entries(value), axis)
    return [result] if keepdims and not isinstance(result, list) else result


@reduces
def sum(
    value: Reducible, axis: ReducedAxes = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The sum along an axis, a tuple of axes, or all of them (None).

    The default is all axes of a tensor, and the first axis of anything else: the components of a
    nested array, or the entries of a list. Float16 is summed in 32 bits, bytes give 64 bits, and
    Booleans a UInt32. `mode` has no effect: a reduction always fuses with its operand.
    """
    return _reduce(_SUM, value, axis, keepdims, mode)


@reduces
def prod(
    value: Reducible, axis: ReducedAxes = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The product. The arguments are those of `sum`."""
    return _reduce(_PROD, value, axis, keepdims, mode)


@reduces
def min(
    value: Reducible, axis: ReducedAxes = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The smallest element: NaN if any is, and the type's highest value if there are none."""
    return _reduce(_MIN, value, axis, keepdims, mode)


@reduces
def max(
    value: Reducible, axis: ReducedAxes = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The greatest element: NaN if any is, and the type's lowest value if there are none."""
    return _reduce(_MAX, value, axis, keepdims, mode)


@reduces
def mean(
    value: Reducible, axis: ReducedAxes = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The average, which is a float for integers too. The arguments are those of `sum`."""
    return _reduce(_MEAN, value, axis, keepdims, mode)


@gives_mask
def all(value: Reducible, axis: ReducedAxes = ..., keepdims: bool = False) -> object:
    """Whether every element is true, or not zero. The axes are those of `sum`."""
    return _reduce(_ALL, value, axis, keepdims)


@gives_mask
def any(value: Reducible, axis: ReducedAxes = ..., keepdims: bool = False) -> object:
    """Whether some element is true, or not zero. The axes are those of `sum`."""
    return _reduce(_ANY, value, axis, keepdims)


def _truth(value: object, compare: Callable[[object, object], object]) -> object:
    """`compare(x, False)` for the arrays and numbers in a tree."""
    leaves = ArrayBase, np.ndarray, np.generic, int, float
    if not isinstance(value, leaves) and trees.branch(value) is None:
        value = _entries(value)
    elif isinstance(value, ArrayBase) and not isinstance(value, FlatArray | Nested | Tensor):
        value = list(value)
    return trees.map_tree(lambda x: compare(x, False), value, (FlatArray, *leaves[1:]))


@gives_mask
def none(value: Reducible, axis: ReducedAxes = ..., keepdims: bool = False) -> object:
    """Whether no element is true. The axes are those of `sum`."""
    return _reduce(_ALL, _truth(value, operator.eq), axis, keepdims)


@gives_indices
def count(value: Reducible, axis: ReducedAxes = ..., keepdims: bool = False) -> object:
    """The number of elements that are true, or not zero. The axes are those of `sum`."""
    total = _reduce(_SUM, _truth(value, operator.ne), axis, keepdims)
    return int(total) if isinstance(total, bool) else total


def _bitwise(dtype: VarType) -> VarType:
    if dtype.is_float:
        raise TypeError(f"And and Or need integers or Booleans, got {dtype.name}")
    return dtype


def rule_of(op: ReduceOp) -> Rule:
    """How an op combines elements, and the type of its result."""
    if not isinstance(op, ReduceOp) or op is ReduceOp.Identity:
        raise ValueError(f"expected a ReduceOp that combines elements, got {op!r}")
    return next((x for x in (_SUM, _PROD, _MIN, _MAX) if x.combine is op), Rule(op, _bitwise))


@keeps_floats_with_op
def reduce(
    op: ReduceOp,
    value: Reducible,
    axis: ReducedAxes = ...,
    mode: str | None = None,
    keepdims: bool = False,
) -> object:
    """Combine elements by an op. `And` and `Or` work on bits. The other arguments are `sum`'s."""
    return _reduce(rule_of(op), value, axis, keepdims, mode)
