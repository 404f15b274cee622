"""The searches of a BVH. They find a leaf or an answer of yes or no, and have no derivatives."""

from __future__ import annotations

import functools

from jitcore.algebra.functions import squared_norm
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Nested
from jitcore.control.loops import while_loop
from jitcore.geometry.storage import I32, vector
from jitcore.geometry.traversal import Tree
from jitcore.geometry.triangles import Corners, Ray, closest, from_bits, to_bits
from jitcore.ops.mathematics import isfinite, maximum, minimum, select

Best = tuple[FlatArray, FlatArray]
"""The least distance so far, and the leaf at that distance, or -1."""

_LARGEST = 3.4e38


def _better(best: Best, distance: FlatArray, leaf: FlatArray, counts: FlatArray | bool) -> Best:
    nearer = (distance < best[0]) & counts
    return select(nearer, distance, best[0]), select(nearer, leaf, best[1])


def cast(tree: Tree, ray: Ray, limit: FlatArray, active: FlatArray, nearest: bool) -> FlatArray:
    """The leaf that a ray hits first, or any that it hits, or else -1."""

    def visit(best: Best, corners: Corners, leaf: FlatArray) -> Best:
        crossing = ray.cross(corners)
        return _better(best, crossing.t, leaf, crossing.is_within() & (crossing.t > 0))

    return tree.walk(
        active & ray.is_valid & (limit > 0),
        (limit, limit._as(I32)(-1)),
        lambda best, low, high: ray.enters(low, high, best[0]),
        visit,
        lambda best: True if nearest else best[1] < 0,
    )[1]


def nearest_leaf(tree: Tree, point: Nested, limit: FlatArray, active: FlatArray) -> FlatArray:
    """The leaf that is closest to a point, or -1."""

    def enters(best: Best, low: Nested, high: Nested) -> tuple[FlatArray, FlatArray]:
        # In units of the best distance, a square that overflows or vanishes still compares rightly.
        gaps = (
            maximum(maximum(to_bits(a), to_bits(b)), 0) for a, b in zip(low - point, point - high)
        )
        square = squared_norm(vector(map(from_bits, gaps)) * (1 / best[0]))
        return square < 1, square

    def visit(best: Best, corners: Corners, leaf: FlatArray) -> Best:
        return _better(best, closest(corners, point)[0], leaf, True)

    # No triangle is farther than this. Starting from infinity would make all boxes seem as near.
    corners = [corner for box, _ in tree.children(type(tree.nodes)(0)) for corner in box]
    reach = sum(sum(abs(select(isfinite(x), x - point, 0))) for x in corners)
    limit = minimum(limit, minimum(reach, _LARGEST / 4) + 1e-37)
    active = functools.reduce(FlatArray.__and__, map(isfinite, point), active & (limit > 0))
    nothing: Best = limit, limit._as(I32)(-1)
    return tree.walk(active, nothing, enters, visit)[1]


def contains(tree: Tree, point: Nested, active: FlatArray) -> FlatArray:
    """Whether the surface winds around a point, by the majority of rays along the three axes.

    They agree for a closed surface, and make up for small holes in another.
    """
    zero, far = active._as(I32)(0), type(point[0])(float("inf"))

    def vote(axis: FlatArray, votes: FlatArray) -> tuple[FlatArray, FlatArray]:
        ray = Ray(point, vector(type(far)(axis == i) for i in range(3)))

        def visit(winding: FlatArray, corners: Corners, _: FlatArray) -> FlatArray:
            crossing = ray.cross(corners)
            total: FlatArray = winding + select(crossing.t > 0, crossing.winding(), 0)
            return total

        winding = tree.walk(active, zero, lambda _, low, high: ray.enters(low, high, far), visit)
        return axis + 1, votes + select(winding != 0, zero + 1, -1)

    def undecided(axis: FlatArray, votes: FlatArray) -> FlatArray:
        is_open: FlatArray = active & (axis < 3) & (abs(votes) < 2)
        return is_open

    inside: FlatArray = while_loop((zero, zero), undecided, vote, mode="symbolic")[1] > 0
    return inside
