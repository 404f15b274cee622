"""Encodings without parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from jitcore.algebra.directions import sh_eval
from jitcore.array.base import VarState
from jitcore.array.flat import FlatArray
from jitcore.array.tensor import Tensor, shaped
from jitcore.nn.layers import Features, on_coordinates
from jitcore.nn.module import Module, at_least
from jitcore.ops import mathematics
from jitcore.ops.fragments import traced_once
from jitcore.ops.shapes import stack
from jitcore.random.generator import Generator


class _Encoding(Module):
    """A fixed function, which is computed in float32 or better and gives the type of its input."""

    def _features(self, coordinates: list[FlatArray]) -> Iterable[FlatArray]:
        raise NotImplementedError

    def _count(self, size: int) -> int:
        """The number of features for so many inputs, or a negative one if that is unknown."""
        raise NotImplementedError

    def _encode(self, coordinates: list[FlatArray]) -> list[FlatArray]:
        # Float16 cannot hold the phase of a high octave, for one.
        flat = type(coordinates[0])
        wide = flat._as(flat._dtype.wide)
        return list(map(flat, self._features(list(map(wide, coordinates)))))

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        return self, max(self._count(size), -1)

    @traced_once
    def __call__(self, arg: Features, /) -> Features:
        return on_coordinates(self, self._encode, arg)  # type: ignore[return-value]


class _EachInput(_Encoding):
    """An encoding that treats all inputs alike, so one kernel serves all rows of a tensor."""

    def __call__(self, arg: Features, /) -> Features:
        if not isinstance(arg, Tensor) or not arg.ndim or arg.state is VarState.Symbolic:
            return super().__call__(arg)
        features = [shaped(feature, arg.shape) for feature in self._encode([arg.array])]
        return shaped(stack(features, axis=1).array, (self._count(len(arg)), *arg.shape[1:]))


def _centred(phase: FlatArray) -> FlatArray:
    """The same phase, within half a period of 0. The subtraction is exact."""
    return phase - mathematics.round(phase)


def _triangle(phase: FlatArray) -> FlatArray:
    """The triangle wave of period 1 with the zeros and the peaks of a cosine."""
    return 1 - 4 * abs(_centred(phase))


class _Waves(_EachInput):
    _lowest = 1.0  # The frequency of the first octave.
    _per_octave = 2

    def __init__(self, octaves: int = 0, shift: float = 0) -> None:
        self.octaves = at_least(0, self, octaves=octaves)
        self.shift = shift

    def _waves(self, phase: FlatArray) -> Sequence[FlatArray]:
        """The features of one octave, whose period is 1."""
        raise NotImplementedError

    def _features(self, coordinates: list[FlatArray]) -> Iterator[FlatArray]:
        for x, i in itertools.product(coordinates, range(self.octaves)):
            yield from self._waves(_centred(x * (self._lowest * 2**i)) + i * self.shift % 1)

    def _count(self, size: int) -> int:
        return size * self._per_octave * self.octaves


class SinEncode(_Waves):
    """Each input `x` becomes `sin(2 pi p), cos(2 pi p)` for `p = 2**i * x + i * shift`.

    `i` runs over the `octaves`, so the vector grows `2 * octaves` times. The period is 1.
    """

    def _waves(self, phase: FlatArray) -> Sequence[FlatArray]:
        return mathematics.sincos(phase * math.tau)


class TriEncode(_Waves):
    """Like `SinEncode`, with triangle waves through the same zeros and peaks, which cost less."""

    def _waves(self, phase: FlatArray) -> Sequence[FlatArray]:
        return _triangle(phase - 0.25), _triangle(phase)


class Frequency(SinEncode):
    """Each input `x` becomes `sin(2**i pi x), cos(2**i pi x)` for `i` below `n_frequencies`."""

    _lowest = 0.5

    def __init__(self, n_frequencies: int = 12) -> None:
        super().__init__(at_least(1, self, n_frequencies=n_frequencies))


class TriangleWave(_Waves):
    """Like `Frequency`, with one triangle wave in place of each pair.

    Wave `i` is `4 * abs(p % 1 - 0.5) - 1` for `p = 2**i * x / 2 + i / 4`.
    """

    _lowest, _per_octave = 0.5, 1

    def __init__(self, n_frequencies: int = 12) -> None:
        super().__init__(at_least(1, self, n_frequencies=n_frequencies), shift=0.25)

    def _waves(self, phase: FlatArray) -> Sequence[FlatArray]:
        return (_triangle(phase),)


class OneBlob(_EachInput):
    """Each input in [0, 1] becomes the share of a blob around it in each of `n_bins` equal bins.

    The blob is a quartic kernel whose radius is one bin. It wraps around the ends of the interval.
    """

    def __init__(self, n_bins: int = 16) -> None:
        self.n_bins = at_least(1, self, n_bins=n_bins)

    def _mass(self, distance: FlatArray) -> FlatArray:
        """How much of the blob and of its two images lies before an edge, less a constant."""
        if self.n_bins == 1:  # Only then do they overlap.
            return self._rise(distance - 1) + self._rise(distance) + self._rise(distance + 1)
        image: FlatArray = mathematics.clip(mathematics.round(distance), -1, 1)
        return image + self._rise(distance - image)

    def _rise(self, distance: FlatArray) -> FlatArray:
        u: FlatArray = mathematics.clip(distance * self.n_bins, -1, 1)
        return u * (15 / 16 + u * u * (u * u * (3 / 16) - 5 / 8))

    def _bins(self, x: FlatArray) -> list[FlatArray]:
        edges = [self._mass(i / self.n_bins - x) for i in range(self.n_bins + 1)]
        return [after - before for before, after in itertools.pairwise(edges)]

    def _features(self, coordinates: list[FlatArray]) -> Iterable[FlatArray]:
        return itertools.chain.from_iterable(map(self._bins, coordinates))

    def _count(self, size: int) -> int:
        return size * self.n_bins


class SphericalHarmonics(_Encoding):
    """The first `degree**2` values of `sh_eval` for a direction `v`, given as `(v + 1) / 2`."""

    def __init__(self, degree: int = 4) -> None:
        self.degree = at_least(1, self, degree=degree)

    def _features(self, coordinates: list[FlatArray]) -> Iterable[FlatArray]:
        if len(coordinates) != 3:
            raise ValueError(f"SphericalHarmonics: expected 3 inputs, got {len(coordinates)}")
        return sh_eval([2 * coordinate - 1 for coordinate in coordinates], self.degree - 1)

    def _count(self, size: int) -> int:
        return self.degree**2
