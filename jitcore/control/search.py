"""Binary search, as a symbolic loop."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, cast

from jitcore.array.base import ArrayBase, compute, highest_ranked
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import layout
from jitcore.array.kinds import unshaped
from jitcore.array.tensor import Tensor, shaped
from jitcore.control.captures import Captures
from jitcore.control.loops import Loop
from jitcore.control.state import Inputs
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op


def _flat(value: ArrayBase) -> FlatArray:
    if isinstance(value, ArrayBase) and not isinstance(value, FlatArray | Tensor):
        raise TypeError(f"expected a flat array or a tensor, got {type(value).__name__}")
    flat: FlatArray = unshaped(value)
    return flat


def _search(
    low: ArrayBase, high: ArrayBase, pred: Callable[..., ArrayBase], steps: int
) -> ArrayBase:
    """Go on with bounds that are arrays of one type and shape."""
    shape = low.shape if isinstance(low, Tensor) else None

    def restore(array: FlatArray) -> ArrayBase:
        return array if shape is None else shaped(array, shape)

    def body(low: FlatArray, high: FlatArray) -> tuple[FlatArray, FlatArray]:
        middle = (low & high) + ((low ^ high) >> 1)  # Their sum might overflow.
        below = _flat(pred(restore(middle.__copy__())))
        low = compute(Op.SELECT, below, middle + 1, low)
        high = compute(Op.SELECT, below, high, middle)
        return low, high

    name, bounds = "binary_search", (_flat(low), _flat(high))
    inputs = Inputs(bounds, ("start", "end"), enter := bounds[0] < bounds[1])
    loop = Loop(name, inputs, operator.lt, body, True, Captures(name, (pred,)))
    return restore(cast(FlatArray, loop.run(enter, False, steps)[0]))


def binary_search(start: ArrayBase | int, end: ArrayBase | int, pred: Callable[[Any], Any]) -> Any:
    """The first index in [start, end) for which `pred(index)` is false, or else `end`.

    `pred` must be true up to some index and false from there on. It sees no index outside the
    range. The bounds are Python integers or integer arrays. With Python integers, `pred` gets one
    of those first, and the result is an Int32 array as soon as `pred` returns an array.
    """
    if highest_ranked((start, end)) is not None:
        low, high = compute(Op.SELECT, True, start, end), compute(Op.SELECT, False, start, end)
        if not low._dtype.is_integer:
            raise TypeError(f"expected integer bounds, got {type(low).__name__}")
        return _search(low, high, pred, low._dtype.bits)
    start, end = layout.as_shape((start, end))
    while start < end:
        middle = (start + end) // 2
        below = pred(middle)
        if isinstance(below, ArrayBase):
            fits = start >= -(2**31) and end < 2**31
            kind = _flat(below)._as(VarType.Int32 if fits else VarType.Int64)
            low = compute(Op.SELECT, below, kind(middle + 1), start)
            high = compute(Op.SELECT, below, kind(end), middle)
            return _search(low, high, pred, (end - start).bit_length())
        start, end = (middle + 1, end) if below else (start, middle)
    return start
