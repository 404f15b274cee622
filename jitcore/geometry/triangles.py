"""One ray, box or point against one triangle, at any scale."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitcore.algebra.functions import cross, dot, squared_norm
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Nested
from jitcore.geometry.storage import F32, I32, vector
from jitcore.ops.mathematics import (
    fma,
    isfinite,
    maximum,
    minimum,
    reinterpret_array,
    select,
    sqrt,
)

Corners = Sequence[Nested]
_EXPONENT, _ONE_EXPONENT = 0x7F800000, 0x00800000


def to_bits(x: FlatArray) -> FlatArray:
    """As Int32. These order floats that are not negative, and put the others before them."""
    bits: FlatArray = reinterpret_array(x._as(I32), x)
    return bits


def from_bits(bits: FlatArray) -> FlatArray:
    x: FlatArray = reinterpret_array(bits._as(F32), bits)
    return x


def inverse_scale(values: Iterable[FlatArray]) -> FlatArray:
    """The power of two that brings the largest magnitude near 1. Multiplying by it is exact, and
    keeps products from overflowing or vanishing."""
    exponent = functools.reduce(maximum, (to_bits(x) & _EXPONENT for x in values))
    return from_bits(maximum(_EXPONENT - _ONE_EXPONENT - exponent, _ONE_EXPONENT))


def _determinant(a: Sequence[FlatArray], b: Sequence[FlatArray]) -> FlatArray:
    """Kahan's `a.x * b.y - a.y * b.x`, whose sign is exact."""
    product = a[1] * b[0]
    result: FlatArray = fma(a[0], b[1], -product) + fma(-a[1], b[0], product)
    return result


def normal(corners: Corners) -> Nested:
    """Its length means nothing, except that it is 0 if the corners lie on a line."""
    edges = [corner - corners[0] for corner in corners[1:]]
    a, b = (list(edge * inverse_scale(edge)) for edge in edges)
    return vector(_determinant((a[i], a[j]), (b[i], b[j])) for i, j in ((1, 2), (2, 0), (0, 1)))


def has_area(corners: Corners) -> FlatArray:
    size = sum(map(abs, normal(corners)))
    result: FlatArray = isfinite(size) & (size > 0)
    return result


def bounds(corners: Corners) -> tuple[Nested, Nested]:
    """A box with room for the rounding of `Ray`. It is empty for a triangle without area."""
    low, high = functools.reduce(minimum, corners), functools.reduce(maximum, corners)
    room = functools.reduce(maximum, high - low) * 2.0**-21
    low, high = low - fma(abs(low), 2.0**-23, room), high + fma(abs(high), 2.0**-23, room)
    exists = has_area(corners)
    return select(exists, low, float("inf")), select(exists, high, float("-inf"))


class Crossing(NamedTuple):
    """Where the line of a ray meets the plane of a triangle."""

    t: FlatArray
    uv: Nested
    areas: list[FlatArray]  # Opposite each corner. Within the triangle, no two signs differ.
    outline: list[Nested]  # The corners, as seen along the ray.

    def is_within(self) -> FlatArray:
        """The edges count as within."""
        a, b, c = self.areas
        within: FlatArray = ((a >= 0) & (b >= 0) & (c >= 0)) | ((a <= 0) & (b <= 0) & (c <= 0))
        return within

    def winding(self) -> FlatArray:
        """1 or -1 within the triangle, by the side that faces the ray, and else 0. A ray through an
        edge counts as moved aside by a trifle, so just one of two neighbours has it."""
        signs = []
        for i, area in enumerate(self.areas):
            a, b = self.outline[i - 2], self.outline[i - 1]
            side = select(area != 0, area, select(a[1] != b[1], a[1] - b[1], b[0] - a[0]))
            signs.append(area._as(I32)(side > 0) - area._as(I32)(side < 0))
        result: FlatArray = select((signs[0] == signs[1]) & (signs[1] == signs[2]), signs[0], 0)
        return result


class Ray:
    """The watertight test of Woop, Benthin and Wald: a shear turns the ray into the z axis.

    Each vertex is rounded alike in all its triangles, and the signs that follow are exact.
    """

    def __init__(self, origin: Nested, direction: Nested) -> None:
        self.origin, self.scale = origin, inverse_scale(direction)
        direction = direction * self.scale
        x, y, z = abs(direction)
        self._along_x, self._along_y = (x > y) & (x > z), y > z
        x, y, self._speed = self._rotated(direction)
        self._slopes = -x / self._speed, -y / self._speed
        self._inverse = 1 / direction
        finite = functools.reduce(FlatArray.__and__, map(isfinite, [*origin, *direction]))
        self.is_valid: FlatArray = finite & (self._speed != 0)

    def _rotated(self, v: Nested) -> list[FlatArray]:
        """The components in turn, ending with the one along which the ray runs most."""
        x, y, z = v
        choices = (y, z, x), (z, x, y), (x, y, z)
        return [select(self._along_x, a, select(self._along_y, b, c)) for a, b, c in zip(*choices)]

    def enters(self, low: Nested, high: Nested, limit: FlatArray) -> tuple[FlatArray, FlatArray]:
        """Whether it may meet a box before `t = limit`, and a key that grows with that `t`."""
        forward = self._inverse > 0
        near = (select(forward, low, high) - self.origin) * self._inverse
        far = (select(forward, high, low) - self.origin) * (self._inverse * (1 + 2.0**-20))
        # Only a ray within the plane of a side gives NaN, and no triangle touches those.
        first = maximum(functools.reduce(maximum, map(to_bits, near)), 0)
        last = functools.reduce(minimum, map(to_bits, far), to_bits(limit * (1 / self.scale)))
        return first <= last, first

    def cross(self, corners: Corners) -> Crossing:
        points = [self._rotated(corner - self.origin) for corner in corners]
        outline = [vector(fma(s, p[2], x) for s, x in zip(self._slopes, p)) for p in points]
        scale = inverse_scale(x for point in outline for x in point)
        a, b, c = (list(point * scale) for point in outline)
        areas = [_determinant(b, c), _determinant(c, a), _determinant(a, b)]
        uv = vector(areas[1:]) * (1 / sum(areas))
        z0, z1, z2 = (point[2] for point in points)
        depth = fma(uv[0], z1 - z0, fma(uv[1], z2 - z0, z0))
        return Crossing(depth * (self.scale / self._speed), uv, areas, outline)


def interpolated(corners: Corners, uv: Nested) -> Nested:
    a, b, c = corners
    point: Nested = a + (b - a) * uv[0] + (c - a) * uv[1]
    return point


def closest(corners: Corners, point: Nested) -> tuple[FlatArray, Nested, Nested]:
    """The distance from a point to a triangle, and the `uv` and the place of its closest point."""
    a, b, p = (x - corners[0] for x in (*corners[1:], point))
    scale = inverse_scale([*a, *b, *p])
    a, b, p = a * scale, b * scale, p * scale

    def along(edge: Nested, offset: Nested) -> FlatArray:
        fraction = dot(edge, offset) / squared_norm(edge)
        result: FlatArray = select(fraction > 0, select(fraction < 1, fraction, 1), 0)
        return result

    # The foot of the perpendicular is inexact in a sliver, so it has to compete with the edges.
    n, zero, s = cross(a, b), type(scale)(0), along(b - a, p - a)
    side, inverse = cross(n, p), 1 / squared_norm(n)
    uv = vector([dot(side, b), -dot(side, a)]) * inverse
    within = (uv[0] >= 0) & (uv[1] >= 0) & (uv[0] + uv[1] <= 1)
    # Just above a large triangle, most of this offset would be the rounding of `uv`.
    rough = p - a * uv[0] - b * uv[1]
    upright = n * (dot(n, rough) * inverse)
    is_above = within & (squared_norm(rough - upright) < 2.0**-40)
    least = select(within, squared_norm(select(is_above, upright, rough)), float("inf"))
    u, v = along(a, p), along(b, p)
    edges = ([u, zero], p - a * u), ([zero, v], p - b * v), ([1 - s, s], p - a - (b - a) * s)
    for place, offset in edges:
        square = squared_norm(offset)
        nearer = square < least * (1 - 2.0**-21)
        least, uv = select(nearer, square, least), select(nearer, vector(place), uv)
        is_above &= ~nearer
    foot = select(is_above & (least < 2.0**-10), point - upright / scale, interpolated(corners, uv))
    return select(least > 0, sqrt(least), 0) / scale, uv, foot
