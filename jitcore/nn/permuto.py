"""The encoding of Rosu and Behnke, "PermutoSDF" (2023), in simplices within a grid's cells."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jitcore.array.derivatives import detach
from jitcore.array.flat import FlatArray
from jitcore.ir.dtypes import VarType
from jitcore.nn.hashgrid import HashGridEncoding
from jitcore.nn.levels import Level
from jitcore.ops.mathematics import floor, fma, select

_MULTIPLIER = 2531011  # Of the customary hash, a polynomial in it. Stored tables depend on it.


class PermutoEncoding(HashGridEncoding):
    """A `HashGridEncoding` that reads `dimension + 1` vertices of a cell, and not `2**dimension`.

    They lie on the path through the cell that takes the axes by falling fraction of the position.
    """

    _most_dimensions = 32

    def _corners(
        self, position: Sequence[FlatArray], level: Level
    ) -> list[tuple[FlatArray, FlatArray]]:
        count, unsigned = len(position), position[0]._as(VarType.UInt32)
        powers = [pow(_MULTIPLIER, count - axis, 2**32) for axis in range(count)]
        strides = powers if level.hashed else level.strides
        scaled = [fma(x, level.scale, self._shift()) for x in position]
        cells = [floor(detach(x)) for x in scaled]
        key = sum(unsigned(x._astype(VarType.Int32)) * stride for x, stride in zip(cells, strides))
        axes = [(x - cell, unsigned(stride)) for x, cell, stride in zip(scaled, cells, strides)]
        for last in range(1, count):  # An insertion sort.
            for i in reversed(range(last)):
                a, b = axes[i : i + 2]
                axes[i : i + 2] = select(a[0] < b[0], (b, a), (a, b))
        keys, fractions = [unsigned(key)], [fraction for fraction, _ in axes]
        for _, stride in axes:
            keys.append(keys[-1] + stride)
        real = type(position[0])
        bounds = itertools.pairwise([real(1), *fractions, real(0)])
        weights = [self._smoothed(a - b) for a, b in bounds]
        return [(key % level.size + level.offset, weight) for key, weight in zip(keys, weights)]
