"""Triangle meshes, and what their queries return.

A query searches without derivatives. It then computes its results once more from the triangle that
it found, as ordinary array code, and that is what gets differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from jitcore.algebra.functions import normalize
from jitcore.array.base import ArrayBase, Operand
from jitcore.array.derivatives import detach, grad_enabled
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor
from jitcore.geometry import building, queries, triangles
from jitcore.geometry.storage import F32, U32, as_rows, as_vector, backend_of
from jitcore.geometry.traversal import MAX_LEAVES, Tree
from jitcore.geometry.triangles import Corners, Ray
from jitcore.ir.dtypes import VarType
from jitcore.ops.fragments import traced_once
from jitcore.ops.mathematics import select
from jitcore.tracing import regions
from jitcore.trees import evaluation


@dataclass
class Hit:
    """Where a ray first meets a mesh. Unless it is `valid`, `t` is infinite and all else is 0.

    `point` is `origin + t * direction`, and `(1 - u - v) * a + u * b + v * c` for the corners of
    the triangle `face`. `normal` is the unit vector along `cross(b - a, c - a)`.
    """

    valid: FlatArray
    t: FlatArray
    face: FlatArray
    uv: Nested
    point: Nested
    normal: Nested


@dataclass
class Nearest:
    """The closest point of a mesh. Unless it is `valid`, `distance` is infinite and all else is 0.

    `face` and `uv` are as in `Hit`. `inside` says whether the surface encloses the query.
    """

    valid: FlatArray
    distance: FlatArray
    face: FlatArray
    uv: Nested
    point: Nested
    inside: FlatArray


def _checked_faces(faces: object, vertices: Tensor) -> Tensor:
    """Indices that are on a device already are checked by the kernel that first reads them."""
    dtype = faces._dtype if isinstance(faces, ArrayBase) else VarType.Int64
    if not isinstance(faces, ArrayBase) and (given := np.asarray(faces)).dtype.kind in "iu":
        dtype = U32
        for index in (given.min(), given.max()) if given.size else ():
            if not 0 <= index < len(vertices):
                raise IndexError(
                    f"faces: index {index} is out of range for {len(vertices)} vertices"
                )
    rows = as_rows("faces", faces, dtype if dtype.is_integer else U32, vertices._backend)
    if len(rows) > MAX_LEAVES:
        raise ValueError(f"faces: a mesh has at most {MAX_LEAVES} triangles, got {len(rows)}")
    return rows


class Mesh:
    """Triangles in a bounding volume hierarchy, which is built on the device.

    `vertices` and `faces` are tensors or NumPy arrays of shape (n, 3), or an `Array3f` and an
    `Array3u`. They are copied, the vertices as Float32 and with their derivatives. A triangle that
    has no area, or a corner that is not finite, is left out of all queries.
    """

    def __init__(self, vertices: object, faces: object) -> None:
        if regions.is_symbolic():
            raise RuntimeError("a Mesh cannot be built inside a symbolic loop or branch")
        self._vertices = as_rows("vertices", vertices, F32, backend_of(vertices, faces))
        self._faces = _checked_faces(faces, self._vertices)
        evaluation.make_opaque(self._vertices, self._faces)
        self._order, self._ranges = building.hierarchy(detach(self._geometry))
        self._tree = self._fitted()

    def _split(self) -> tuple[Sequence[object], None]:
        return (self._vertices, self._faces, self._order, self._ranges, *self._tree), None

    @classmethod
    def _join(cls, children: Sequence[Any], extra: None) -> Self:
        mesh = object.__new__(cls)
        mesh._vertices, mesh._faces, mesh._order, mesh._ranges, *tables = children
        mesh._tree = Tree(*tables)
        return mesh

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._vertices, self._faces)

    def __repr__(self) -> str:
        return f"Mesh({len(self._vertices)} vertices, {len(self._faces)} faces)"

    @property
    def vertices(self) -> Tensor:
        """A copy of the vertices, of shape (n, 3)."""
        return type(self._vertices)(self._vertices)

    @property
    def faces(self) -> Tensor:
        """A copy of the faces, of shape (n, 3)."""
        return type(self._faces)(self._faces)

    @property
    def _geometry(self) -> building.Geometry:
        return building.Geometry(self._vertices.array, self._faces.array)

    def _fitted(self) -> Tree:
        tree = building.fit(detach(self._geometry), self._order, self._ranges)
        evaluation.eval(self._order, self._ranges, *tree)
        return tree

    def refit(self, vertices: object) -> None:
        """Move the vertices. The hierarchy keeps its structure, so queries slow down if triangles
        that were close together part."""
        if regions.is_symbolic():
            raise RuntimeError("a Mesh cannot be refitted inside a symbolic loop or branch")
        moved = as_rows("vertices", vertices, F32, self._vertices._backend)
        if len(moved) != len(self._vertices):
            raise ValueError(
                f"refit: the mesh has {len(self._vertices)} vertices, got {len(moved)}"
            )
        evaluation.make_opaque(moved)
        self._vertices._assign(moved)
        for old, new in zip(self._tree, self._fitted()):
            old._assign(new)

    def _found(self, leaf: FlatArray) -> tuple[FlatArray, FlatArray, Corners]:
        """Whether a search found a leaf, its face, and its corners with their derivatives."""
        valid = leaf >= 0
        corners, face = self._tree.triangle(leaf, valid)
        face = face._as(U32)(face)
        if grad_enabled(self._vertices):
            corners = self._geometry.corners(face, valid)
        return valid, face, corners

    def _query(self, limit: Operand, active: Mask, **vectors: Operand) -> _Query:
        like = self._vertices.array
        given = [as_vector(name, value, like) for name, value in vectors.items()]
        return _Query(self, given, detach(type(like)(limit)), like._as(VarType.Bool)(active))

    def intersect(
        self, origin: Operand, direction: Operand, t_max: Operand = math.inf, active: Mask = True
    ) -> Hit:
        """The first hit of `origin + t * direction` with `0 < t < t_max`, on either side of a
        triangle. No ray slips between triangles that share an edge or a vertex."""
        return _intersect(self._query(t_max, active, origin=origin, direction=direction))

    def occluded(
        self, origin: Operand, direction: Operand, t_max: Operand = math.inf, active: Mask = True
    ) -> FlatArray:
        """Whether `intersect` would hit anything. It stops at the first triangle that it finds."""
        return _occluded(self._query(t_max, active, origin=origin, direction=direction))

    def closest_point(
        self, p: Operand, max_distance: Operand = math.inf, active: Mask = True
    ) -> Nearest:
        """The point of the surface that is closest to `p`, if it is nearer than `max_distance`."""
        return _closest_point(self._query(max_distance, active, p=p))


class _Query(NamedTuple):
    """The arguments as one, since a function with a loop is traced once only for given widths."""

    mesh: Mesh
    vectors: list[Nested]
    limit: FlatArray
    active: FlatArray


@traced_once
def _intersect(query: _Query) -> Hit:
    mesh, ray, limit, active = query
    leaf = queries.cast(mesh._tree, Ray(*detach(ray)), limit, active, nearest=True)
    valid, face, corners = mesh._found(leaf)
    t, uv, *_ = Ray(*ray).cross(corners)
    normal = triangles.normal(corners)
    normal = normalize(normal * triangles.inverse_scale(normal))
    point = triangles.interpolated(corners, uv)
    uv, point, normal = (select(valid, x, 0) for x in (uv, point, normal))
    return Hit(valid, select(valid, t, math.inf), face, uv, point, normal)


@traced_once
def _occluded(query: _Query) -> FlatArray:
    mesh, ray, limit, active = query
    leaf = queries.cast(mesh._tree, Ray(*detach(ray)), limit, active, nearest=False)
    blocked: FlatArray = leaf >= 0
    return blocked


@traced_once
def _closest_point(query: _Query) -> Nearest:
    mesh, (p,), limit, active = query
    valid, face, corners = mesh._found(queries.nearest_leaf(mesh._tree, detach(p), limit, active))
    distance, *place = triangles.closest(corners, p)
    uv, point = (select(valid, x, 0) for x in place)
    inside = queries.contains(mesh._tree, detach(p), valid)
    return Nearest(valid, select(valid, distance, math.inf), face, uv, point, inside)
