"""What all grid encodings share: the hash function, and interpolation between a table's entries."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jitcore.array.base import ArrayBase
from jitcore.array.derivatives import detach
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Mask
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import VarType
from jitcore.nn.layers import on_coordinates
from jitcore.nn.levels import Level
from jitcore.nn.module import Module
from jitcore.ops.fragments import traced_once
from jitcore.ops.mathematics import floor, fma, select


class Interpolated(Module):
    """Levels of vertices, each of which has `n_features_per_level` values in the table `data`."""

    data: FlatArray
    dimension: int
    n_features_per_level: int

    _start = 0  # Where the levels begin, if `data` holds other values before them.

    def _levels(self) -> Sequence[Level]:
        raise NotImplementedError

    def _shift(self) -> float:
        """Where the origin lies in the first cell."""
        return 0.5

    def _weights(self, fraction: FlatArray) -> Sequence[FlatArray]:
        """The weights of the vertices before and after a point, along one axis."""
        return 1 - fraction, fraction

    def _corners(
        self, position: Sequence[FlatArray], level: Level
    ) -> list[tuple[FlatArray, FlatArray]]:
        """The entry in the table and the weight of each vertex of the cell around a position.

        The hash of a vertex is the XOR of its coordinates, each times one of `levels.PRIMES`.
        """
        combine = operator.xor if level.hashed else operator.add
        corners: list[tuple[Any, Any]] = [(0, 1)]
        for x, stride in zip(position, level.strides):
            scaled = fma(x, level.scale, self._shift())
            cell = floor(detach(scaled))
            first = cell._astype(VarType.Int32)._astype(VarType.UInt32) * stride
            sides = zip((first, first + stride), self._weights(scaled - cell))
            pairs = itertools.product(sides, corners)
            corners = [(combine(a, b), u * v) for (a, u), (b, v) in pairs]
        return [(key % level.size + level.offset, weight) for key, weight in corners]

    def _read(self, entry: FlatArray, mask: FlatArray) -> Iterator[FlatArray]:
        # An entry is a remainder, so it is in range. Hundreds of checks would be slow to compile.
        first = entry * self.n_features_per_level
        for i in range(self._start, self._start + self.n_features_per_level):
            yield wrap(primitives.gather(self.data, first + i, mask, checked=False))

    def _features(self, coordinates: Sequence[object], active: Mask) -> list[FlatArray]:
        levels = self._levels()
        if len(coordinates) != self.dimension:
            raise ValueError(
                f"{type(self).__name__}: expected {self.dimension} coordinates, "
                f"got {len(coordinates)}"
            )
        # Float16 can neither tell fine cells apart nor sum the corners well.
        dtypes = [x._dtype for x in (self.data, *coordinates) if isinstance(x, ArrayBase)]
        real = self.data._as(VarType.Float64 if VarType.Float64 in dtypes else VarType.Float32)
        position = [select(active, real(x), 0) for x in coordinates]
        mask = real._as(VarType.Bool)(active)
        features: list[FlatArray] = []
        for level in levels:
            terms = [
                [real(x) * weight for x in self._read(entry, mask)]
                for entry, weight in self._corners(position, level)
            ]
            features += [type(self.data)(sum(column[1:], column[0])) for column in zip(*terms)]
        return features

    @traced_once
    def __call__(self, p: Iterable[object], active: Mask = True) -> Any:
        """The features at the positions `p`, level after level, and 0 where `active` is false.

        A CoopVec gives a CoopVec, and a tensor a tensor. Other sequences of coordinates, such as an
        `Array3f`, give an `ArrayXf`, or its like for the table's type.
        """
        return on_coordinates(self, lambda x: self._features(x, active), p)
