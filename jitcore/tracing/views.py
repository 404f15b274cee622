"""Views: which element of a source each element of a result is.

Slices, transposes, broadcasts, rolls, flips and pads all map each axis on its own, by a function
that is linear in pieces. Such maps compose and invert exactly, on the host. So a slice of a pad is
one read with one index, and its derivative is a read as well. `indices.py` turns a view into nodes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

CAPACITY = 4096
"""How many results each cache of views keeps."""

_MAX_PIECES = 8  # Of one axis. Each takes a comparison in every lane.
_MAX_INVERSES = 27


class Piece(NamedTuple):
    """For each t below `length`, coordinate `start + step * t` reads `first + slope * t`."""

    start: int
    length: int
    first: int
    slope: int = 1
    step: int = 1  # Positive.

    @property
    def stop(self) -> int:
        return self.start + self.step * (self.length - 1) + 1

    def after(self, inner: Piece) -> Piece:
        """The part of this piece that reads a coordinate of `inner`, and reads on through it."""
        low, high = inner.start - self.first, inner.stop - 1 - self.first
        common = math.gcd(self.slope, inner.step)
        period = inner.step // common
        if low % common or (not self.slope and not low <= 0 <= high):
            return self._replace(length=0)
        turns = range(low // common * pow(self.slope // common, -1, period) % period, self.length)
        if self.slope:
            near, far = (low, high) if self.slope > 0 else (high, low)
            skipped = max(-(-near // self.slope) - turns.start, 0)
            stop = min(far // self.slope + 1, self.length)
            turns = range(turns.start + skipped + -skipped % period, stop)
        turn = (self.slope * turns.start - low) // inner.step
        return Piece(
            self.start + self.step * turns.start,
            len(turns[::period]),
            inner.first + inner.slope * turn,
            inner.slope * (self.slope // common),
            self.step * period,
        )

    def inverses(self) -> list[Piece]:
        """The pieces that read in the other direction."""
        start, length, first, slope, step = self
        if not slope:
            return [Piece(first, 1, start + step * turn) for turn in range(length)]
        if slope > 0:
            return [Piece(first, length, start, step, slope)]
        return [Piece(first + slope * (length - 1), length, self.stop - 1, -step, -slope)]


class Axis(NamedTuple):
    """An axis of the result, and the one of the source that it reads. Either may have size 1."""

    size: int
    stride: int
    source_size: int
    source_stride: int
    pieces: tuple[Piece, ...]  # In order. A coordinate that none of them has reads nothing.


class View:
    """Where `size` elements lie among `source_size` others. `count` of them read something.

    Make one with the functions below, which give equal views the same object while it is cached.
    """

    __slots__ = ("axes", "count", "in_place", "size", "source_size")

    def __init__(self, axes: tuple[Axis, ...]) -> None:
        self.axes = axes  # The innermost of the result first.
        self.size = math.prod(axis.size for axis in axes)
        self.source_size = math.prod(axis.source_size for axis in axes)
        self.count = math.prod(sum(piece.length for piece in axis.pieces) for axis in axes)
        # Whether each element that reads something reads its own position.
        self.in_place = all(
            axis[:2] == axis[2:4] and all(p[::4] == p[2:4] for p in axis.pieces) for axis in axes
        )

    @property
    def is_identity(self) -> bool:
        return self.in_place and self.count == self.size


_interned = functools.lru_cache(CAPACITY)(View)


def _simplified(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """The same function, with each piece joined to the one before if it carries that on."""
    joined: list[Piece] = []
    for piece in sorted(pieces):
        if piece.length == 1:
            piece = Piece(piece.start, 1, piece.first)
        last = joined[-1] if joined else None
        if last and last[3:] == piece[3:] and last.length and piece.length:
            following = last.start + last.step * last.length, last.first + last.slope * last.length
            if following == (piece.start, piece.first):
                piece = joined.pop()._replace(length=last.length + piece.length)
        if piece.length:
            joined.append(piece)
    return tuple(joined)


def _view(axes: Iterable[Axis]) -> View:
    plain = [
        Axis(size, stride * (size != 1), count, step * (count != 1), _simplified(pieces))
        for size, stride, count, step, pieces in axes
    ]
    needed = [axis for axis in plain if not (axis.size == axis.source_size == 1 and axis.pieces)]
    return _interned(tuple(sorted(needed, key=lambda axis: (axis.stride, axis))))


Map = tuple[int, Sequence[Piece]]
"""The size of an axis of the result, and what it reads."""


def whole(size: int) -> Map:
    return size, (Piece(0, size, 0),)


def span(coordinates: range) -> Map:
    return len(coordinates), (Piece(0, len(coordinates), coordinates.start, coordinates.step),)


def mapping(shape: Shape, maps: Sequence[Map], order: Sequence[int] | None = None) -> View:
    """The view that maps each axis of a row-major shape, and then has them in this order."""
    axes, stride = [], 1
    for axis in reversed(range(len(shape)) if order is None else order):
        size, pieces = maps[axis]
        axes.append(Axis(size, stride, shape[axis], math.prod(shape[axis + 1 :]), tuple(pieces)))
        stride *= size
    return _view(axes)


@functools.lru_cache(CAPACITY)
def broadcasting(shape: Shape, target: Shape) -> View:
    shape = (1,) * (len(target) - len(shape)) + shape
    maps = [(size, (Piece(0, size, 0, int(own != 1)),)) for own, size in zip(shape, target)]
    return mapping(shape, maps)


@functools.lru_cache(CAPACITY)
def transposing(shape: Shape, order: Shape) -> View:
    return mapping(shape, [*map(whole, shape)], order)


@functools.lru_cache(CAPACITY)
def composed(outer: View, inner: View) -> View | None:
    """`outer` of the result of `inner`. None if it sees another shape there, or is too ragged."""
    middle = {(axis.size, axis.stride): axis for axis in inner.axes if axis.size != 1}
    axes = [axis for axis in inner.axes if axis.size == 1]
    for axis in outer.axes:
        if axis.source_size != 1:
            if (read := middle.get((axis.source_size, axis.source_stride))) is None:
                return None
            pieces = _simplified(a.after(b) for a in axis.pieces for b in read.pieces)
            if len(pieces) > _MAX_PIECES:
                return None
            axis = Axis(axis.size, axis.stride, read.source_size, read.source_stride, pieces)
        axes.append(axis)
    return _view(axes)


def _layers(axis: Axis) -> list[Axis]:
    """The inverse of an axis, as several if it reads some coordinates more than once."""
    layers: list[list[Piece]] = []
    for piece in sorted(each for own in axis.pieces for each in own.inverses()):
        if (layer := next((x for x in layers if x[-1].stop <= piece.start), None)) is None:
            layers.append(layer := [])
        layer.append(piece)
    return [Axis(*axis[2:4], *axis[:2], tuple(layer)) for layer in layers or [[]]]


@functools.lru_cache(CAPACITY)
def inverses(view: View) -> tuple[View, ...]:
    """Views of the result that between them give each element of the source all its readers.

    There is one if no element is read twice, and none if it would take too many.
    """
    pieces = [piece for axis in view.axes for piece in axis.pieces]
    if any(not piece.slope and piece.length > _MAX_PIECES for piece in pieces):
        return ()
    layers = [*map(_layers, view.axes)]
    if math.prod(map(len, layers)) > _MAX_INVERSES:
        return ()
    return tuple(map(_view, itertools.product(*layers)))
