"""NumPy's functions in terms of jitcore's, with NumPy's parameters and meaning of the axes.

One that gives NotImplemented does not cover these arguments.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitcore.algebra import functions as algebra
from jitcore.algebra.algebras import Algebra
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes, Numeric
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, first_array, shaped
from jitcore.ops import mathematics as m
from jitcore.ops import rearranging, reductions, scans, shapes, sorting
from jitcore.ops.lifting import as_tensor

Function = Callable[..., object]
_NORMS: dict[object, Function] = {
    1: reductions.sum,
    np.inf: reductions.max,
    -np.inf: reductions.min,
}


def _same_axes(x: object) -> ArrayBase:
    """An array as a flat array, a vector or a tensor, which number their axes as NumPy does."""
    if isinstance(x, FlatArray | Nested) and x.ndim <= 2 and not isinstance(x, Algebra):
        return x
    return as_tensor(x)


def _to_reduce(x: object, axis: Axes, keepdims: bool) -> ArrayBase:
    """A vector that is reduced over its lanes alone would keep them as an axis."""
    return _same_axes(x) if axis in (None, 0) and not keepdims else as_tensor(x)


def _reduction(function: Function) -> Function:
    def reduce(a: object, axis: Axes = None, *, keepdims: bool = False) -> object:
        return function(_to_reduce(a, axis, keepdims), axis, keepdims=keepdims)

    return reduce


def _spread(finish: Callable[[Tensor], Tensor]) -> Function:
    """A function of the variance."""

    def spread(
        a: ArrayBase, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
    ) -> object:
        wide = as_tensor(a)._astype(a._dtype.wide)
        count = math.prod(a.shape[i] for i in layout.checked_axes(axis, a.ndim))
        deviations = wide - reductions.mean(wide, axis, keepdims=True)
        squares = algebra.squared_norm(deviations, axis, keepdims=keepdims)
        return finish(squares / max(count - ddof, 0))._astype(a._dtype)

    return spread


def _average(a: object, axis: int | None = None, weights: object = None) -> object:
    a = as_tensor(a)
    if weights is None:
        return reductions.mean(a, axis)
    weights = as_tensor(weights, a)
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[axis],):
            raise ValueError(f"average: weights of shape {weights.shape} do not fit {a.shape}")
        weights = shaped(weights.array, weights.shape + (1,) * (a.ndim - 1 - axis % a.ndim))
    return reductions.sum(a * weights, axis) / reductions.sum(_broadcast_to(weights, a.shape), axis)


def _norm(
    x: object, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> object:
    x = _to_reduce(x, axis, keepdims)
    of_vectors = len(layout.checked_axes(axis, x.ndim)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return algebra.norm(x, axis, keepdims=keepdims)
    combine = _NORMS.get(ord)
    return combine(abs(x), axis, keepdims=keepdims) if combine and of_vectors else NotImplemented


def _aligned(operands: Sequence[object]) -> list[Any]:
    """Operands that broadcast as in NumPy, for which a list beside a vector runs over the lanes."""
    if all(isinstance(x, int | float | None) or _same_axes(x) is x for x in operands):
        return list(operands)
    like = first_array(operands)
    return [x if isinstance(x, int | float | None) else as_tensor(x, like) for x in operands]


def _where(condition: Numeric, x: object, y: object, /) -> object:
    condition, x, y = _aligned((condition, x, y))
    return m.select(condition != 0, x, y)


def _clip(
    a: object, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None
) -> object:
    a, low, high = _aligned((a, min if a_min is None else a_min, max if a_max is None else a_max))
    a = +a if low is None else m.maximum(a, low)
    return a if high is None else m.minimum(a, high)


def _tensors(arrays: Iterable[object], ndim: int = 0) -> list[Tensor]:
    """Each as a tensor with at least so many axes."""
    like = first_array(arrays)
    arrays = as_tensor(arrays) if isinstance(arrays, ArrayBase) else arrays
    tensors = [as_tensor(x, like) for x in arrays]
    return [shaped(x.array, layout.with_ndim(x.shape, ndim)) for x in tensors]


def _hstack(tup: Iterable[object]) -> object:
    tensors = _tensors(tup, 1)
    return shapes.concat(tensors, axis=min(tensors[0].ndim - 1, 1))


def _column_stack(tup: Iterable[object]) -> object:
    return shapes.concat([x if x.ndim > 1 else x[:, None] for x in _tensors(tup, 1)], axis=1)


def _dot(a: object, b: object) -> object:
    a, b = _tensors((a, b))
    if not (a.ndim and b.ndim):
        return a * b
    if a.ndim == b.ndim == 1 and a.shape == b.shape:
        return algebra.dot(a, b)
    return a @ b if b.ndim <= 2 else NotImplemented


def _inner(a: object, b: object, /) -> object:
    a, b = _tensors((a, b))
    return _dot(a, b.T) if b.ndim <= 2 else NotImplemented


def _outer(a: object, b: object) -> object:
    a, b = _tensors((a, b))
    return as_tensor(a.array)[:, None] * as_tensor(b.array)


def _cross(a: object, b: object, *, axis: int = -1) -> object:
    a, b = (shapes.moveaxis(x, axis, 0) for x in _tensors((a, b)))
    if len(a) != 3 or len(b) != 3:
        return NotImplemented
    return shapes.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def _on_tensor(function: Function) -> Function:
    """Wrap a function so that its first argument is converted to a tensor."""

    @functools.wraps(function)
    def apply(a: object, /, *args: object, **kwargs: object) -> object:
        return function(as_tensor(a), *args, **kwargs)

    return apply


def _reshape(a: object, /, shape: int | Sequence[int], order: str = "C") -> object:
    return shapes.reshape(as_tensor(a), shape, order="F" if order == "F" else "C")


def _take(a: object, indices: object, axis: int | None = None) -> object:
    a = as_tensor(a)
    if axis is None:
        return as_tensor(a.array)[indices]
    return a[(slice(None),) * layout.checked_axis(axis, a.ndim) + (indices,)]


def _swapaxes(a: object, axis1: int, axis2: int) -> object:
    order = list(range((a := as_tensor(a)).ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return shapes.transpose(a, order)


def _trace(a: object, offset: int = 0) -> object:
    return algebra.trace(shapes.moveaxis(as_tensor(a), (0, 1), (-2, -1)), offset)


def _broadcast_to(array: object, shape: int | Sequence[int]) -> Tensor:
    array, shape = as_tensor(array), layout.as_shape(shape)
    if layout.common_shape([array.shape, shape]) != shape:
        raise ValueError(f"broadcast_to: cannot give an array of {array.shape} the shape {shape}")
    return shaped(layout.stretched(array.array, array.shape, shape), shape)


TABLE: dict[object, Function] = {
    **{getattr(np, n): _reduction(getattr(reductions, n)) for n in ("sum", "prod", "mean")},
    **dict.fromkeys((np.min, np.amin), _reduction(reductions.min)),
    **dict.fromkeys((np.max, np.amax), _reduction(reductions.max)),
    **{
        getattr(np, name): _on_tensor(getattr(module, name))
        for module, names in (
            (shapes, "squeeze expand_dims transpose moveaxis"),
            (rearranging, "tile repeat pad roll diff flip"),
        )
        for name in names.split()
    },
    np.var: _spread(operator.pos),
    np.std: _spread(m.sqrt),
    np.average: _average,
    np.linalg.norm: _norm,
    np.cumsum: lambda a, axis=None: scans.cumsum(as_tensor(a), axis),
    np.sort: lambda a, axis=-1: sorting.sort(as_tensor(a), axis),
    np.where: _where,
    np.clip: _clip,
    np.stack: lambda arrays, axis=0: shapes.stack(_tensors(arrays), axis=axis),
    np.concatenate: lambda arrays, /, axis=0: shapes.concat(_tensors(arrays), axis=axis),
    np.vstack: lambda tup: shapes.concat(_tensors(tup, 2)),
    np.hstack: _hstack,
    np.column_stack: _column_stack,
    np.append: lambda arr, values, axis=None: shapes.concat(_tensors((arr, values)), axis=axis),
    np.dot: _dot,
    np.vdot: lambda a, b, /: _dot(*(x.array for x in _tensors((a, b)))),
    np.inner: _inner,
    np.outer: _outer,
    np.cross: _cross,
    np.trace: _trace,
    np.reshape: _reshape,
    np.ravel: lambda a, order="C": _reshape(a, -1, order),
    np.take: _take,
    np.swapaxes: _swapaxes,
    np.broadcast_to: _broadcast_to,
    np.atleast_1d: lambda a, /: _tensors([a], 1)[0],
    np.atleast_2d: lambda a, /: _tensors([a], 2)[0],
    np.full_like: lambda a, fill_value: _where(False, as_tensor(a), fill_value),
    np.flipud: lambda m: rearranging.flip(as_tensor(m), 0),
    np.fliplr: lambda m: rearranging.flip(as_tensor(m), 1),
    np.polyval: lambda p, x: functools.reduce(lambda y, c: y * x + c, p, 0 * x),
    np.copy: lambda a: +a,
    np.real: lambda val: +val,
}
