"""Conversions between sRGB, linear sRGB and Oklab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.hints import A, N
from jitcore.array.nested.components import total
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor
from jitcore.ir.dtypes import NDArray
from jitcore.ops import mathematics as m
from jitcore.ops.elementwise import over_trees
from jitcore.ops.shapes import stack

# The definition of Oklab: cone responses from linear sRGB, and L, a and b from their cube roots.
_CONES = np.array([
    [0.4122214708, 0.5363325363, 0.0514459929],
    [0.2119034982, 0.6806995451, 0.1073969566],
    [0.0883024619, 0.2817188376, 0.6299787005],
])  # fmt: skip
_LAB = np.array([
    [0.2104542553, 0.7936177850, -0.0040720468],
    [1.9779984951, -2.4285922050, 0.4505937099],
    [0.0259040371, 0.7827717662, -0.8086757660],
])  # fmt: skip


def _transfer(x: N, clip: bool, knee: float, slope: float, curve: Callable[[m.Leaf], m.Leaf]) -> N:
    """An odd function that is linear up to a knee. The curve never sees what lies below that."""

    @over_trees
    def transfer(value: m.Leaf) -> object:
        value = m.clip(value, 0.0, 1.0) if clip else value
        above = curve(m.maximum(m.abs(value), knee))
        return m.select(m.abs(value) <= knee, value * slope, m.copysign(above, value))

    return cast(N, transfer(cast(m.Leaf, x)))


def linear_to_srgb(x: N, clip: bool = True) -> N:
    """Encode intensities with the sRGB curve. Unless they are clipped to [0, 1], signs are kept."""
    return _transfer(x, clip, 0.0031308, 12.92, lambda x: x ** (1 / 2.4) * 1.055 - 0.055)


def srgb_to_linear(x: N, clip: bool = True) -> N:
    """The inverse of `linear_to_srgb`."""
    return _transfer(x, clip, 0.04045, 1 / 12.92, lambda x: ((x + 0.055) / 1.055) ** 2.4)


def _mixed(matrix: NDArray, channels: Sequence[ArrayBase]) -> list[ArrayBase]:
    return [total(x * float(weight) for x, weight in zip(channels, row)) for row in matrix]


def _convert(value: A, first: NDArray, curve: Callable[[ArrayBase], ArrayBase], last: NDArray) -> A:
    channels: list[ArrayBase] = list(value) if isinstance(value, Nested) else []
    if isinstance(value, Tensor) and value.ndim and value.shape[-1] <= 4:
        channels = [value[..., i] for i in range(value.shape[-1])]
    if len(channels) not in (3, 4):
        raise ValueError(
            "expected RGB or RGBA, as components or along the last axis of a tensor, got a "
            f"{type(value).__name__} of shape {np.shape(value)}"
        )
    channels[:3] = _mixed(last, list(map(curve, _mixed(first, channels))))
    return cast(A, value._adopt(channels) if isinstance(value, Nested) else stack(channels, -1))


def _cube_root(x: ArrayBase) -> ArrayBase:
    """Its slope at 0 is taken to be 0. An infinite one would make black's derivative NaN."""
    return cast(ArrayBase, m.select(x == 0, x * 0, m.cbrt(m.select(x == 0, 1, x))))


def linear_srgb_to_oklab(value: A) -> A:
    """Oklab from RGB or RGBA: a nested array, or a tensor whose last axis has the channels."""
    return _convert(value, _CONES, _cube_root, _LAB)


def oklab_to_linear_srgb(value: A) -> A:
    """The inverse of `linear_srgb_to_oklab`."""
    return _convert(value, np.linalg.inv(_LAB), lambda x: x * x * x, np.linalg.inv(_CONES))
