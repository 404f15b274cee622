"""Resampling and convolution, as weighted sums of the neighbours along one axis after the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from jitcore.array.derivatives import grad_enabled
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Axes
from jitcore.array.indexing import layout
from jitcore.array.promotion import quotient_dtype
from jitcore.array.tensor import Tensor, first_array, shaped
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ops import mathematics as m
from jitcore.ops import reductions
from jitcore.ops.lifting import as_tensor
from jitcore.ops.ranges import arange

S = TypeVar("S", bound=Tensor | FlatArray)
Filter = str | Callable[[float], float]


class _Kernel(NamedTuple):
    radius: float
    weights: Callable[[NDArray], NDArray]  # At offsets within the radius.


def _cubic(x: NDArray) -> NDArray:
    """Catmull and Rom's spline."""
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


_FILTERS = {
    "box": _Kernel(0.5, lambda x: 1.0 * (x > -0.5)),
    "linear": _Kernel(1, lambda x: 1 - np.abs(x)),
    "hamming": _Kernel(1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x))),
    "cubic": _Kernel(2, _cubic),
    "lanczos": _Kernel(3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "gaussian": _Kernel(2, lambda x: np.exp(-2 * x * x) - math.exp(-8)),
}


def _folded(index: Tensor, period: int, last: int) -> Tensor:
    return cast(Tensor, m.minimum(index % period, last - index % period))


_BOUNDARIES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "zero": lambda index, size: m.clip(index, 0, size - 1),
    "nearest": lambda index, size: m.clip(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "reflect": lambda index, size: _folded(index, 2 * size, 2 * size - 1),
    "mirror": lambda index, size: _folded(index, max(2 * size - 2, 1), 2 * size - 2),
}
"""Where an index past an end leads, by the names that `scipy.ndimage` has for that."""


def _constant(value: float) -> float:
    if grad_enabled(value):
        raise TypeError(
            "a filter function and a filter_radius carry no derivatives. Detach what they use, or "
            "compute the weights as an array and pass that to convolve"
        )
    return value


def _kernel(filter: Filter, radius: float | None) -> _Kernel:
    if radius is not None and not 0 < _constant(radius) < math.inf:
        raise ValueError(f"expected a positive filter_radius, got {radius}")
    if callable(filter):
        if radius is None:
            raise ValueError("a filter function needs a positive filter_radius")
        return _Kernel(radius, np.vectorize(lambda x: _constant(filter(x)), otypes=[float]))
    if filter not in _FILTERS:
        raise ValueError(f"expected a function or one of {list(_FILTERS)}, got {filter!r}")
    return _FILTERS[filter]


def _sampled(kernel: _Kernel, offsets: NDArray) -> NDArray:
    weights, within = np.zeros(offsets.shape), np.abs(offsets) <= kernel.radius
    weights[within] = kernel.weights(offsets[within])
    return weights


def _widened(source: Tensor | FlatArray, boundary: str) -> Tensor:
    if not isinstance(source, Tensor | FlatArray) or 0 in source.shape:
        got = f"{type(source).__name__} of shape {np.shape(source)}"
        raise TypeError(f"expected a tensor or a flat array with elements, got a {got}")
    if boundary not in _BOUNDARIES:
        raise ValueError(f"expected one of the boundaries {list(_BOUNDARIES)}, got {boundary!r}")
    is_long = source._dtype.is_integer and source._dtype.bits >= 32  # Float32 would round these.
    return as_tensor(source)._astype(
        VarType.Float64 if is_long else quotient_dtype(source._dtype).wide
    )


def _like(source: S, result: Tensor) -> S:
    """Integers are rounded, and saturate."""
    result = result if source._dtype.is_float else m.round(result)
    return type(source)(result if isinstance(source, Tensor) else result.array)


def _weighted(
    x: Tensor,
    axis: int,
    first: FlatArray,
    weights: NDArray | Tensor,
    boundary: str,
    normalize: bool,
) -> Tensor:
    """Entry i of the result sums the elements from `first[i]` on, times the rows of `weights`."""
    outer, size, inner = layout.around(x.shape, axis)
    count, taps = len(first), weights.shape[-1]
    index = shaped(first, (count, 1)) + as_tensor(arange(type(first), taps))
    factors = type(x)(weights)
    if boundary == "zero":
        factors = m.select((index >= 0) & (index < size), factors, 0)
    if normalize:
        total = reductions.sum(factors, -1, keepdims=True)
        factors = factors / m.select(total == 0, 1, total)
    taken = shaped(x.array, (outer, size, inner))[:, _BOUNDARIES[boundary](index, size), :]
    # A weight of 0 hides an infinite element, but still gets the derivative from a finite one.
    terms = m.select((factors[..., None] != 0) | m.isfinite(taken), taken, 0) * factors[..., None]
    return shaped(reductions.sum(terms, 2).array, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def resample(
    source: S,
    shape: Sequence[int],
    filter: Filter = "cubic",
    filter_radius: float | None = None,
    boundary: str = "zero",
    mode: str | None = None,
) -> S:
    """A tensor at another resolution, as Pillow resizes an image.

    `filter` is "box", "linear", "hamming", "cubic", "lanczos", "gaussian", or a function with a
    `filter_radius`. `boundary` is as for `convolve`, and the weights always sum to 1.
    """
    x, kernel = _widened(source, boundary), _kernel(filter, filter_radius)
    if np.shape(shape) != (x.ndim,) or not all(size == int(size) > 0 for size in shape):
        raise ValueError(f"resample: expected {x.ndim} positive sizes, got {shape}")
    if isinstance(filter, str) and filter_radius is not None:
        raise ValueError(f"resample: the filter {filter!r} has a radius of its own")
    for axis in sorted(range(x.ndim), key=lambda axis: shape[axis] / x.shape[axis]):
        if (scale := x.shape[axis] / shape[axis]) != 1:
            stretch, centers = max(scale, 1), (np.arange(shape[axis]) + 0.5) * scale - 0.5
            first = np.ceil(centers - kernel.radius * stretch)
            offsets = (first - centers)[:, None] + np.arange(int(2 * kernel.radius * stretch) + 1)
            start, weights = x.array._as(VarType.Int32)(first), _sampled(kernel, offsets / stretch)
            x = _weighted(x, axis, start, weights, boundary, normalize=True)
    return _like(source, x)


def convolve(
    source: S,
    filter: Filter | Sequence[float] | NDArray | FlatArray | Tensor,
    filter_radius: float | None = None,
    *,
    axis: Axes = None,
    boundary: str = "zero",
    normalize: bool = False,
    mode: str | None = None,
) -> S:
    """Convolve some axes, by default all, with one filter, like `np.convolve(x, k, "same")`.

    `filter` is one of `resample`'s, where `filter_radius` stretches a named one, or the weights as
    a list or an array, which may have a derivative. Past the ends the `boundary` is "zero",
    "nearest", "wrap", "reflect" or "mirror". With `normalize`, the weights that meet elements
    sum to 1.
    """
    x = _widened(source, boundary)
    weights: NDArray | Tensor
    if isinstance(filter, str) or callable(filter):
        kernel = _kernel(filter, filter_radius)
        stretch = (filter_radius or 1) if isinstance(filter, str) else 1
        reach = int(kernel.radius * stretch)
        offsets = np.arange(-reach, reach + 1) / stretch
        weights = _sampled(kernel, -offsets if isinstance(filter, str) else offsets)
    else:
        weights = np.array(filter, float) if first_array(filter) is None else as_tensor(filter)
        if filter_radius is not None or weights.ndim != 1 or not len(weights):
            raise ValueError(
                "convolve: expected weights along one axis, and no filter_radius, got the shape "
                f"{weights.shape} and {filter_radius}"
            )
    for at in layout.checked_axes(axis, x.ndim):
        first = arange(x.array._as(VarType.Int32), x.shape[at]) - len(weights) // 2
        x = _weighted(x, at, first, weights[::-1], boundary, normalize)
    return _like(source, x)
