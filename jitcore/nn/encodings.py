"""Encodings of each input as waves of doubling frequency."""

from __future__ import annotations

import math
import operator
from typing import Self

from jitcore.array.flat import FlatArray
from jitcore.array.tensor import Tensor
from jitcore.coop import CoopVec, cast
from jitcore.nn.layers import Features, on_vectors
from jitcore.nn.module import Module
from jitcore.ops import mathematics
from jitcore.ops.fragments import traced_once
from jitcore.random.generator import Generator


def _centred(phase: FlatArray) -> FlatArray:
    """The same phase, within half a period of 0. The subtraction is exact."""
    return phase - mathematics.round(phase)


class _Waves(Module):
    def __init__(self, octaves: int = 0, shift: float = 0) -> None:
        if operator.index(octaves) < 0:
            raise ValueError(f"{type(self).__name__}: expected octaves >= 0, got {octaves}")
        self.octaves = octaves
        self.shift = shift

    def _pair(self, phase: FlatArray) -> tuple[FlatArray, FlatArray]:
        """The sine-like and the cosine-like wave, of period 1."""
        raise NotImplementedError

    def _encode(self, vector: CoopVec) -> CoopVec:
        # Float16 cannot hold the phase of a high octave.
        wide = cast(vector, vector.type._as(vector._dtype.wide))
        waves = [
            self._pair(_centred(x * 2.0**i) + i * self.shift % 1)
            for x in wide
            for i in range(self.octaves)
        ]
        return cast(CoopVec(waves), vector.type)

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        return self, -1 if size < 0 else size * 2 * self.octaves

    @traced_once
    def __call__(self, arg: Features, /) -> Features:
        return on_vectors(self, self._encode, arg)


class SinEncode(_Waves):
    """Each input `x` becomes `sin(2 pi p), cos(2 pi p)` for `p = 2**i * x + i * shift`.

    `i` runs over the `octaves`, so the vector grows `2 * octaves` times. The period is 1.
    """

    def _pair(self, phase: FlatArray) -> tuple[FlatArray, FlatArray]:
        return mathematics.sincos(phase * math.tau)


class TriEncode(_Waves):
    """Like `SinEncode`, with triangle waves through the same zeros and peaks, which cost less."""

    def _pair(self, phase: FlatArray) -> tuple[FlatArray, FlatArray]:
        return 1 - 4 * abs(_centred(phase - 0.25)), 1 - 4 * abs(_centred(phase))
