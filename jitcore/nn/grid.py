"""Grid encodings whose tables are laid out as tiny-cuda-nn's."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.hints import Mask
from jitcore.array.tensor import Tensor
from jitcore.nn import special_function_unit
from jitcore.nn.interpolation import Interpolated
from jitcore.nn.levels import PRIMES, Level
from jitcore.nn.module import at_least, one_of
from jitcore.random.generator import Generator
from jitcore.trees import evaluation

INITIAL_BOUND = 1e-4
_ALIGNMENT, _MOST_VALUES = 8, 2**32


def _smoothstep(t: FlatArray) -> Sequence[FlatArray]:
    after = t * t * (3 - 2 * t)
    return 1 - after, after


_INTERPOLATIONS = {
    "Nearest": lambda t: (type(t)(1),),
    "Linear": lambda t: (1 - t, t),
    "Smoothstep": _smoothstep,
}


class Grid(Interpolated):
    """Features interpolated in grids of rising resolution, with the table of tiny-cuda-nn's `Grid`.

    Level `i` has about `base_resolution * per_level_scale**i` vertices along each axis of the unit
    cube. With `type="Dense"` each vertex has an entry in the table. With "Hash" a level has at most
    `2**log2_hashmap_size` entries, and with "Tiled" no more than the first level. `interpolation`
    is "Nearest", "Linear" or "Smoothstep".

    `alloc` makes the table `data`, within 1e-4 of 0. `dimension=-1` is the size of the input.
    """

    def __init__(
        self,
        dimension: int = -1,
        *,
        type: str = "Hash",
        n_levels: int = 16,
        n_features_per_level: int = 2,
        log2_hashmap_size: int = 19,
        base_resolution: int = 16,
        per_level_scale: float = 2.0,
        interpolation: str = "Linear",
    ) -> None:
        if not 0 < per_level_scale < math.inf:
            raise ValueError(f"Grid: expected a positive per_level_scale, got {per_level_scale}")
        self.dimension = at_least(-1, self, dimension=dimension)
        self.type = one_of(("Hash", "Dense", "Tiled"), type=type)
        self.n_levels = at_least(1, self, n_levels=n_levels)
        self.n_features_per_level = at_least(1, self, n_features_per_level=n_features_per_level)
        self.log2_hashmap_size = at_least(0, self, log2_hashmap_size=log2_hashmap_size)
        self.base_resolution = at_least(1, self, base_resolution=base_resolution)
        self.per_level_scale = float(per_level_scale)
        self.interpolation = one_of(_INTERPOLATIONS, interpolation=interpolation)

    @property
    def n_params(self) -> int:
        """The width of the table."""
        return sum(level.size for level in self._levels()) * self.n_features_per_level

    def _level(self, index: int, offset: int) -> Level:
        # tiny-cuda-nn sizes a level on the host and reads it on the GPU, which round differently.
        single, base, dimension = np.float32, self.base_resolution, self.dimension
        exponent = float(single(index) * single(math.log2(single(self.per_level_scale))))
        if exponent + math.log2(base) >= 31:
            raise ValueError(f"level {index} of {self} would have 2**31 vertices along an axis")
        vertices = (math.ceil(single(2**exponent) * single(base) - 1) + 1) ** dimension
        limits = {
            "Hash": 2**self.log2_hashmap_size,
            "Tiled": base**dimension,
            "Dense": _MOST_VALUES,
        }
        size = min(vertices + -vertices % _ALIGNMENT, limits[self.type])

        scale = float(single(special_function_unit.exp2(exponent) * base - 1))
        resolution = math.ceil(scale) + 1
        if self.type == "Hash" and resolution**dimension > size:
            return Level(scale, resolution, size, offset, PRIMES, True)
        # A tiled level with more vertices than an index can count has one value everywhere.
        is_indexed = resolution**dimension < _MOST_VALUES
        strides = tuple(resolution**axis * is_indexed for axis in range(dimension))
        return Level(scale, resolution, size, offset, strides, False)

    def _levels(self) -> list[Level]:
        if not 1 <= self.dimension <= len(PRIMES):
            raise ValueError(f"Grid: expected 1 to {len(PRIMES)} dimensions, got {self.dimension}")
        levels, offset = [], 0
        for index in range(self.n_levels):
            levels.append(self._level(index, offset))
            offset += levels[-1].size
            if offset * self.n_features_per_level >= _MOST_VALUES:
                raise ValueError(f"the table of {self} would have 2**32 values or more")
        return levels

    def _weights(self, fraction: FlatArray) -> Sequence[FlatArray]:
        return _INTERPOLATIONS[self.interpolation](fraction)

    def _is_allocated(self) -> bool:
        return hasattr(self, "data")

    def _features(self, coordinates: Sequence[object], active: Mask) -> list[FlatArray]:
        if not self._is_allocated():
            raise RuntimeError(f"{self} has no table yet. Call net = net.alloc(TensorXf16, size)")
        return super()._features(coordinates, active)

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        grid, flat = copy.copy(self), flat_type(dtype)
        grid.dimension = size if self.dimension < 0 else self.dimension
        uniform = rng.random(flat._as(flat._dtype.wide), grid.n_params)
        grid.data = flat((uniform * 2 - 1) * INITIAL_BOUND)
        evaluation.make_opaque(grid.data)
        return grid, self.n_levels * self.n_features_per_level
