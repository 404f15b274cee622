"""Building a BVH on the device: Karras's radix tree over the Morton codes of the triangles.

Nothing is read back, and the launches depend on the number of triangles alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from jitcore.array.base import array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Array3, Nested
from jitcore.control.loops import while_loop
from jitcore.geometry import triangles
from jitcore.geometry.storage import F32, I32, U32, lanes, read, table, vector
from jitcore.geometry.traversal import BOX_WORDS, TRIANGLE_WORDS, Tree
from jitcore.ir.dtypes import VarType
from jitcore.ops import reductions, shapes
from jitcore.ops.fragments import traced_once
from jitcore.ops.gather_scatter import gather
from jitcore.ops.mathematics import asinh, clip, isfinite, lzcnt, maximum, minimum, select, tzcnt
from jitcore.ops.sorting import argsort, sort
from jitcore.trees import evaluation

_AXIS_BITS, _SAMPLES = 21, 255
_SPREADS = [
    (32, 0x001F00000000FFFF),
    (16, 0x001F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
]
"""Shifts and masks that put two zeros between the bits of a number."""

_GROUP_BITS = 2
_GROUP = 1 << _GROUP_BITS


class Geometry(NamedTuple):
    """The rows of vertices and of faces."""

    vertices: FlatArray
    faces: FlatArray

    def corners(self, face: FlatArray, active: FlatArray | bool = True) -> triangles.Corners:
        """Faces past the last have no area. Reading the vertices checks their indices."""
        active = (face < len(self.faces) // 3) & active
        point = array_type(Array3, F32, face._backend)
        return [
            gather(point, self.vertices, i, active) for i in read(self.faces, face, 3, 3, active)
        ]


@traced_once
def _boxes(geometry: Geometry) -> tuple[Nested, FlatArray]:
    """The middle and the longest side of each triangle's box. A tree has at least two leaves."""
    corners = geometry.corners(lanes(geometry.faces, max(len(geometry.faces) // 3, 2)))
    low, high = functools.reduce(minimum, corners), functools.reduce(maximum, corners)
    middle, size = low * 0.5 + high * 0.5, functools.reduce(maximum, high - low)
    return select(isfinite(middle), middle, 0), select(isfinite(size), size, 0)


def _median(sample: FlatArray) -> FlatArray:
    return read(sort(sample), sample._as(U32)(_SAMPLES // 2), 1, 1)[0]


def _bulk(middle: Nested, size: FlatArray) -> tuple[Nested, FlatArray]:
    """The centre of most triangles and their distance from it, whatever the others do."""
    picks = lanes(size, _SAMPLES) * 2654435761 % len(size)
    sample = gather(type(middle), middle, picks)
    evaluation.eval(sample, sizes := size[picks])
    centre = vector(map(_median, sample))
    return centre, _median(functools.reduce(maximum, abs(sample - centre), sizes))


@traced_once
def _morton_codes(boxes: tuple[Nested, FlatArray, Nested, FlatArray]) -> FlatArray:
    """Outliers must not leave the bulk of a mesh in one cell, so cells grow exponentially far from
    it. The top bit sets large triangles apart, whose boxes would inflate many nodes."""
    middle, size, centre, spread = boxes
    warped = asinh(clip((middle - centre) / (4 * spread + 1e-37), -1e30, 1e30))
    low, high = reductions.min(warped, axis=1), reductions.max(warped, axis=1)
    cells = (warped - low) * ((2**_AXIS_BITS - 1) / functools.reduce(maximum, high - low))
    code: FlatArray = size._as(VarType.UInt64)(size > spread) << 3 * _AXIS_BITS
    for axis, cell in enumerate(cells):
        bits = minimum(type(code)(cell), 2**_AXIS_BITS - 1)
        for shift, mask in _SPREADS:
            bits = (bits | bits << shift) & mask
        code |= bits << axis
    return code


def _last(holds: Callable[[FlatArray], FlatArray], zero: FlatArray) -> FlatArray:
    """The greatest number for which a condition holds, given that it does up to there only."""

    def probe(found: FlatArray, step: FlatArray, growing: FlatArray) -> tuple[FlatArray, ...]:
        passed = holds(found + step)
        growing &= passed
        return select(passed, found + step, found), select(growing, step * 2, step >> 1), growing

    start = zero, zero + 1, zero == 0
    found: FlatArray = while_loop(start, lambda _, step, __: step > 0, probe, mode="symbolic")[0]
    return found


@traced_once
def _ranges(codes: FlatArray) -> FlatArray:
    """A row for each inner node: the leaves at which it starts, is split and has ended."""
    count = len(codes)
    i = codes._as(I32)(lanes(codes, count - 1))
    (own,) = read(codes, i, 1, 1)

    def shared(j: FlatArray) -> FlatArray:
        """The leading bits that two leaves have in common. Their positions extend equal codes."""
        exists = j._as(U32)(j) < count
        (other,) = read(codes, j, 1, 1, exists)
        bits = select(own != other, type(i)(lzcnt(own ^ other)), 64 + lzcnt(i ^ j))
        result: FlatArray = select(exists, bits, -1)
        return result

    def reach(bits: FlatArray) -> FlatArray:
        """The farthest leaf along the node's way that shares more than so many bits with it."""
        leaf: FlatArray = i + way * _last(lambda n: shared(i + way * n) > bits, type(i)(0))
        return leaf

    before, after = shared(i - 1), shared(i + 1)
    way = select(after > before, type(i)(1), -1)
    end = reach(minimum(before, after))
    borders = minimum(i, end), reach(shared(end)) + maximum(way, 0), maximum(i, end) + 1
    return table([i._as(U32)(x) for x in borders], 3)


def hierarchy(geometry: Geometry) -> tuple[FlatArray, FlatArray]:
    """The faces in the order of the leaves, and the ranges of leaves below each node."""
    evaluation.eval(boxes := _boxes(geometry))
    evaluation.eval(codes := _morton_codes((*boxes, *_bulk(*boxes))))
    order = argsort(codes)
    return order, _ranges(codes[order])


@traced_once
def _leaves(given: tuple[Geometry, FlatArray]) -> tuple[FlatArray, FlatArray]:
    """The tables of triangles and of their boxes. These hold `low` and `-high`, so that a union
    is a minimum."""
    geometry, order = given
    corners = geometry.corners(order)
    low, high = triangles.bounds(corners)
    words = [triangles.to_bits(x) for corner in corners for x in corner]
    return table([*words, order._as(I32)(order)], TRIANGLE_WORDS), table([*low, *-high], BOX_WORDS)


@traced_once
def _merged(boxes: FlatArray) -> FlatArray:
    """The box of each whole group of boxes."""
    stride = _GROUP * BOX_WORDS
    group, word = divmod(lanes(boxes, len(boxes) // stride * BOX_WORDS), BOX_WORDS)
    parts = (read(boxes, group * stride + word + i, 1, 1)[0] for i in range(0, stride, BOX_WORDS))
    return functools.reduce(minimum, parts)


@traced_once
def _nodes(given: tuple[FlatArray, FlatArray, FlatArray]) -> FlatArray:
    """Each child's box, as the union of the largest groups of leaves that tile its range."""
    ranges, boxes, starts = given
    node, side = divmod(lanes(ranges, len(ranges) // 3 * 2), 2)
    first, end = read(ranges, 3 * node + side, 1, 2)

    def grow(at: FlatArray, box: Nested) -> tuple[FlatArray, Nested]:
        level = minimum(tzcnt(at), 31 - lzcnt(end - at)) // _GROUP_BITS
        shift, (start,) = level * _GROUP_BITS, read(starts, level, 1, 1)
        part = vector(read(boxes, start + (at >> shift), BOX_WORDS, 6))
        return at + (1 << shift), select(part < box, part, box)

    empty = vector([type(boxes)(math.inf)] * 6)
    _, box = while_loop((first, empty), lambda at, _: at < end, grow, mode="symbolic")
    words = [triangles.to_bits(x if i < 3 else -x) for i, x in enumerate(box)]
    number, is_leaf = map(end._as(I32), (select(side == 0, end - 1, first), first + 1 == end))
    return table([*words, number, -is_leaf], BOX_WORDS)


def fit(geometry: Geometry, order: FlatArray, ranges: FlatArray) -> Tree:
    """The tables for some geometry and its `hierarchy`.

    A node's box is that of a range of leaves, so no node has to wait for its children.
    """
    leaves, *levels = _leaves((geometry, order))
    while len(levels[-1]) >= _GROUP * BOX_WORDS:
        levels.append(_merged(levels[-1]))
    starts = itertools.accumulate((len(level) // BOX_WORDS for level in levels), initial=0)
    evaluation.eval(leaves, boxes := shapes.concat(levels))
    return Tree(_nodes((ranges, boxes, type(order)(list(starts)))), leaves)
