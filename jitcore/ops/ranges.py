"""Evenly spaced values and grids, which a kernel computes from the number of its lane."""

from __future__ import annotations

import math
import operator
from typing import Any, SupportsFloat

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase, compute
from jitcore.array.flat import FlatArray, flat_type, wrap
from jitcore.array.hints import makes_dtype
from jitcore.array.indexing import layout
from jitcore.array.kinds import is_subtype, is_tensor, unshaped
from jitcore.array.scalars import ScalarArray, compute_with
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Op
from jitcore.ops.creation import checked_shape
from jitcore.tracing.flags import JitFlag, scoped_set_flag


def _lanes(function: str, dtype: type[ArrayBase], count: int) -> FlatArray:
    if not is_subtype(dtype, FlatArray | Tensor):
        raise TypeError(f"{function}: expected a flat array type or a tensor type, got {dtype!r}")
    if dtype._dtype is VarType.Bool:
        raise TypeError(f"{function}: expected a type of numbers, got {dtype.__name__}")
    return wrap(primitives.lane(dtype._device(), count))


def _numbers(function: str, *values: SupportsFloat) -> list[float]:
    if derivatives.grad_enabled(values):
        raise TypeError(
            f"{function}: the ends are numbers, without derivatives. Use lerp on a ramp"
        )
    return list(map(float, values))


def _ramp(lanes: FlatArray, start: float, step: float) -> FlatArray:
    """`start + lanes * step` in float64, rounded as NumPy rounds it."""
    with scoped_set_flag(JitFlag.Contract, False):
        ramp: FlatArray = lanes._astype(VarType.Float64) * step
        return ramp + start if start else ramp


@makes_dtype
def arange(
    dtype: type[ArrayBase],
    start: float | None = None,
    stop: float | None = None,
    step: float = 1,
    *,
    size: float | None = None,
) -> ArrayBase:
    """The values `start`, `start + step`, ... before `stop`. One number alone is the size."""
    if stop is None:
        start, stop = 0, start if size is None else size
    if stop is None:
        raise TypeError("arange: expected a size, or a start and a stop")
    bounds = (0 if start is None else start), stop, step
    if step == 0:
        raise ValueError("arange: the step must not be 0")
    try:
        start, stop, step = map(operator.index, bounds)  # type: ignore[arg-type]
    except TypeError:
        start, stop, step = _numbers("arange", *bounds)
        if not math.isfinite((stop - start) / step):
            raise ValueError(f"arange: expected finite bounds and step, got {bounds}") from None
        lanes = _lanes("arange", dtype, max(0, math.ceil((stop - start) / step)))
        return dtype(_ramp(lanes, start, step))
    count = max(0, -((start - stop) // step))
    lanes = _lanes("arange", dtype, count)
    if (start, step) == (0, 1) and count <= 2**31:
        if dtype._dtype.is_integer:
            dtype._dtype.encode(max(count - 1, 0))
        return dtype(lanes)
    ends = (start, start + (count - 1) * step) if count else (0, 0)
    exact = dtype._dtype
    if exact.is_float:
        exact = VarType.Int32 if max(map(abs, ends)) < 2**31 else VarType.Int64
    exact.encode(ends[0]), exact.encode(ends[1])
    # Unsigned arithmetic wraps, which gives every value that fits, whatever the signs.
    bits = max(exact.bits, 32)
    values = lanes._astype(sized("u", bits)) * (step % 2**bits) + start % 2**bits
    return dtype(lanes._as(exact)(values))


@makes_dtype
def linspace(
    dtype: type[ArrayBase], start: float, stop: float, num: int, endpoint: bool = True
) -> ArrayBase:
    """`num` evenly spaced values from `start` to `stop`, computed in float64 and rounded once."""
    (start, stop), (num,) = _numbers("linspace", start, stop), checked_shape((num,))
    lanes = _lanes("linspace", dtype, num)
    values = _ramp(lanes, start, (stop - start) / max(num - bool(endpoint), 1))
    if dtype._dtype.is_integer:
        values, stop = compute(Op.FLOOR, values), math.floor(stop)
    values = flat_type(dtype)(values)
    if endpoint and num > 1:
        values = compute(Op.SELECT, lanes == num - 1, stop, values)
    return dtype(values)


def meshgrid(*args: FlatArray | Tensor, indexing: str = "xy") -> Any:
    """The coordinates of all points of a grid, given those along each axis, in NumPy's order.

    Flat arrays give flat arrays, and tensors give tensors of the grid's shape.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing is 'xy' or 'ij', got {indexing!r}")
    if len(args) > 1 and isinstance(args[0], ScalarArray):
        points = compute_with(meshgrid, *args, indexing=indexing, as_tensors=True)
        return points if is_tensor(args[0]._traced) else tuple(x.array for x in points)
    for arg in args:
        if not isinstance(arg, FlatArray | Tensor) or arg.ndim != 1:
            raise TypeError(f"meshgrid: expected arrays of one dimension, got {type(arg).__name__}")
    if len(args) < 2:
        return type(args[0])(args[0]) if args else ()
    axes = list(range(len(args)))
    if indexing == "xy":
        axes[:2] = 1, 0
    shape = tuple(args[axis].shape[0] for axis in axes)
    lanes = wrap(primitives.lane(args[0]._device(), math.prod(shape)))
    grids = []
    for arg, axis in zip(args, axes):
        index = lanes // math.prod(shape[axis + 1 :])
        if axis:
            index %= shape[axis]
        grid = wrap(primitives.gather(unshaped(arg), index, layout.always(lanes), checked=False))
        grids.append(type(arg)(grid, shape) if is_tensor(arg) else grid)
    return tuple(grids)
