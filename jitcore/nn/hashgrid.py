"""The multi-resolution hash grid of Müller et al., "Instant Neural Graphics Primitives" (2022).

The hash function is in `interpolation.py`, and the layout of the table in `levels.py`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

from jitcore.array.base import ArrayBase, Operand
from jitcore.array.derivatives import detach, grad_enabled
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.kinds import is_subtype
from jitcore.array.tensor import Tensor
from jitcore.coop import CoopVec
from jitcore.nn.interpolation import Interpolated
from jitcore.nn.levels import PRIMES, Layout, Level, levels
from jitcore.nn.module import Module, generator_or
from jitcore.ops.mathematics import cos
from jitcore.random.generator import Generator
from jitcore.trees import evaluation


def _setting(name: str) -> property:
    return property(lambda grid: grid._settings[name], doc=f"The constructor's `{name}`.")


class HashGridEncoding(Interpolated):
    """Features interpolated in grids of rising resolution over the unit cube of `dimension` axes.

    Level `i` has `base_resolution * per_level_scale**i` vertices along each axis, each with
    `n_features_per_level` features. If that makes more than `hashmap_size` vertices, they share
    that many entries by a hash. All levels lie in the flat array `data`, whose elements are those
    of `dtype` and start within `init_scale` of 0, drawn from `rng`.

    The origin is a vertex with `align_corners`, and otherwise the centre of a cell, which
    `torchngp_compat` insists on. `smooth_weight_gradients` adds, to the derivative of each
    interpolation weight `w`, `smooth_weight_lambda` times that of `(1 - cos(pi w)) / 2`.
    """

    _enlarged = 0  # See `levels.py`.
    _most_dimensions = len(PRIMES)

    def __init__(
        self,
        dtype: type[ArrayBase],
        dimension: int,
        *,
        n_levels: int = 16,
        n_features_per_level: int = 2,
        hashmap_size: int = 2**19,
        base_resolution: int = 16,
        per_level_scale: float = 2,
        align_corners: bool = False,
        torchngp_compat: bool = False,
        smooth_weight_gradients: bool = False,
        smooth_weight_lambda: float = 1.0,
        init_scale: float = 1e-4,
        rng: Generator | None = None,
    ) -> None:
        title = type(self).__name__
        if not (is_subtype(dtype, ArrayBase) and dtype._dtype.is_float):
            raise TypeError(f"{title}: expected a float array type, got {dtype!r}")
        counts = {
            "dimension": operator.index(dimension),
            "n_levels": operator.index(n_levels),
            "n_features_per_level": operator.index(n_features_per_level),
            "hashmap_size": operator.index(hashmap_size),
        }
        sizes = counts | {"base_resolution": base_resolution, "per_level_scale": per_level_scale}
        for name, value in sizes.items():
            if not value > 0:
                raise ValueError(f"{title}: expected a positive {name}, got {value}")
        if dimension > (most := self._most_dimensions):
            raise ValueError(f"{title}: expected 1 to {most} dimensions, got {dimension}")
        self._settings = sizes | {
            "align_corners": align_corners,
            "torchngp_compat": torchngp_compat,
            "smooth_weight_gradients": smooth_weight_gradients,
            "smooth_weight_lambda": smooth_weight_lambda,
            "init_scale": init_scale,
        }
        flat, layout = flat_type(dtype), Layout._make([*sizes.values(), 0]).customary()
        self._enlarged = layout.enlarged
        uniform = generator_or(rng, 0).random(flat._as(flat._dtype.wide), layout.n_params)
        self.data = flat((uniform * 2 - 1) * init_scale)
        evaluation.make_opaque(self.data)

    dimension = _setting("dimension")
    n_levels = _setting("n_levels")
    n_features_per_level = _setting("n_features_per_level")
    hashmap_size = _setting("hashmap_size")
    base_resolution = _setting("base_resolution")
    per_level_scale = _setting("per_level_scale")
    align_corners = _setting("align_corners")
    torchngp_compat = _setting("torchngp_compat")
    smooth_weight_gradients = _setting("smooth_weight_gradients")
    smooth_weight_lambda = _setting("smooth_weight_lambda")
    init_scale = _setting("init_scale")

    @property
    def dtype(self) -> type[FlatArray]:
        """The flat array type of the table and of the features."""
        return type(self.data)

    @property
    def n_output_features(self) -> int:
        """The number of features of all levels together."""
        return int(self.n_levels * self.n_features_per_level)

    @property
    def n_params(self) -> int:
        """The width of the table."""
        return len(self.data)

    @property
    def params(self) -> FlatArray:
        """The table, `data`."""
        return self.data

    @params.setter
    def params(self, values: Operand) -> None:
        self.set_params(values)

    def set_params(self, values: Operand) -> None:
        """Replace the table by values such as those of an optimizer."""
        self._set("data", values if type(values) is self.dtype else self.dtype(values))

    def level_offset(self, level_i: int) -> int:
        """How many vertices come before a level in the table. `n_levels` gives the total."""
        if not 0 <= level_i <= self.n_levels:
            raise IndexError(f"expected a level from 0 to {self.n_levels}, got {level_i}")
        return sum(level.size for level in self._levels()[:level_i])

    def _layout(self, n_params: int) -> Layout:
        """That of a table of this width. `ValueError` if the grid can have no such table."""
        settings = [self._settings[name] for name in Layout._fields[:-1]]
        return Layout._make([*settings, self._enlarged]).fitting(n_params)

    def _levels(self) -> tuple[Level, ...]:
        return levels(self._layout(len(self.data)))

    def _shift(self) -> float:
        return 0.0 if self.align_corners and not self.torchngp_compat else 0.5

    def _corners(
        self, position: Sequence[FlatArray], level: Level
    ) -> list[tuple[FlatArray, FlatArray]]:
        return [(entry, self._smoothed(w)) for entry, w in super()._corners(position, level)]

    def _smoothed(self, weight: FlatArray) -> FlatArray:
        if not (self.smooth_weight_gradients and grad_enabled(weight)):
            return weight
        smooth: FlatArray = cos(weight * math.pi) * (-0.5 * self.smooth_weight_lambda)
        return weight + (smooth - detach(smooth))

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        return self, self.n_output_features

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self._settings.items())
        return f"{type(self).__name__}({self.dtype.__name__}{settings})"


class HashEncodingLayer(Module):
    """A hash grid as a layer. The first `alloc` keeps the grid itself, and later ones copy it."""

    def __init__(self, encoding: HashGridEncoding) -> None:
        self.encoding = encoding

    @property
    def data(self) -> FlatArray:
        """The grid's table."""
        return self.encoding.data

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        return self, self.encoding.n_output_features

    def __call__(self, arg: Iterable[object], /) -> Any:
        features = self.encoding(arg)
        return features if isinstance(features, Tensor) else CoopVec(features)
