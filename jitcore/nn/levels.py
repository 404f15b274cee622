"""Where the levels of a hash grid lie in its table.

A level whose span is a whole number `n`, as that of 8 * sqrt(2)**2 is, has `n` vertices along an
axis in exact arithmetic. A program that computes the span a bit too high makes it `n + 1`. Tables
of both kinds exist, so a layout says which levels are *enlarged* in this way.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple

_TOLERANCE = 1e-12

# The multipliers of the hash in `Interpolated._corners`, one for each axis. Tables depend on them.
PRIMES = (1, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)


class Level(NamedTuple):
    scale: float  # Cells per unit of length.
    resolution: int  # Vertices along an axis.
    size: int  # Vertices in the table.
    offset: int
    strides: tuple[int, ...]  # What each coordinate of a vertex is multiplied by.
    hashed: bool  # Whether those products are combined by XOR, and not added.


class Layout(NamedTuple):
    """A grid's settings, as far as they shape its table."""

    dimension: int
    n_levels: int
    n_features_per_level: int
    hashmap_size: int
    base_resolution: float
    per_level_scale: float
    enlarged: int = 0  # One bit for each level.

    @property
    def n_params(self) -> int:
        last = levels(self)[-1]
        return (last.offset + last.size) * self.n_features_per_level

    def doubtful(self) -> list[int]:
        """The levels that rounding may enlarge, and that are then another function."""
        if math.frexp(self.per_level_scale)[0] == 0.5:  # Its powers are exact everywhere.
            return []
        return [
            i
            for i, level in enumerate(levels(self._replace(enlarged=0)))
            if i and level.resolution**self.dimension <= level.size
            if math.isclose(level.scale + 1, level.resolution, rel_tol=_TOLERANCE)
        ]

    def customary(self) -> Layout:
        """The layout that Dr.Jit gives these settings."""
        enlarged = 0
        for i in self.doubtful():
            span = self.base_resolution * _power(self.per_level_scale, i)
            enlarged |= (span > round(span)) << i
        return self._replace(enlarged=enlarged)

    def fitting(self, n_params: int) -> Layout:
        """The layout of a table of this width, which is this one if it can be."""
        if n_params == self.n_params:
            return self
        exact = self._replace(enlarged=0)
        # By width. None stands for several layouts, between which nothing could decide.
        found: dict[int, Layout | None] = {exact.n_params: exact}
        for i in self.doubtful():
            if growth := exact._replace(enlarged=1 << i).n_params - exact.n_params:
                for width, known in list(found.items()):
                    larger = known and known._replace(enlarged=known.enlarged | 1 << i)
                    found[width + growth] = None if width + growth in found else larger
        found[self.customary().n_params] = self.customary()
        if (layout := found.get(n_params)) is None:
            raise ValueError(f"the hash grid's table has {self.n_params} values, got {n_params}")
        return layout


@functools.lru_cache(256)
def levels(layout: Layout) -> tuple[Level, ...]:
    result, offset = [], 0
    for i in range(layout.n_levels):
        span = layout.base_resolution * layout.per_level_scale**i
        # The last bit of a power differs between platforms, and a stored table's size must not.
        resolution = math.ceil(span * (1 - _TOLERANCE)) + (layout.enlarged >> i & 1)
        vertices = resolution**layout.dimension
        size = min(vertices + -vertices % layout.n_features_per_level, layout.hashmap_size)
        hashed = vertices > size
        strides = PRIMES if hashed else tuple(resolution**i for i in range(layout.dimension))
        result.append(Level(span - 1, resolution, size, offset, strides, hashed))
        offset += size
    return tuple(result)


def _power(base: float, exponent: int) -> float:
    """`2**(exponent * log2(base))`, rounded as functions that work on a reduced argument do."""
    octaves = round(math.log2(base))
    rest = Fraction(math.log(math.ldexp(base, -octaves))) * Fraction(1 / math.log(2))
    logarithm = exponent * float(octaves + rest)
    whole = math.floor(logarithm + 0.5)
    return math.ldexp(1 + math.expm1((logarithm - whole) * math.log(2)), whole)
