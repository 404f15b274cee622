"""Meshes to test with, and every query against every triangle in float64."""

import numpy as np
from scipy.spatial import ConvexHull

LANES, FACES = 203, 300


def ball(seed=0, count=FACES // 2 + 2):
    """A convex mesh within the unit sphere, whose normals point outward."""
    points = np.random.default_rng(seed).normal(size=(count, 3))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    faces = ConvexHull(points).simplices
    return points, np.where(np.linalg.det(points[faces])[:, None] > 0, faces, faces[:, ::-1])


def cube():
    points = np.float32([[i & 1, i >> 1 & 1, i >> 2] for i in range(8)]) * 2 - 1
    faces = ConvexHull(points).simplices
    return points, np.where(np.linalg.det(points[faces])[:, None] > 0, faces, faces[:, ::-1])


def soup(seed=0, count=FACES):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-1, 1, (count, 1, 3)) + rng.normal(size=(count, 3, 3)) * 0.2
    return corners.reshape(-1, 3).astype(np.float32), np.arange(3 * count).reshape(-1, 3)


def vectors(seed, count=LANES):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)).astype(np.float32)


def dot(a, b):
    return np.sum(a * b, axis=-1)


@np.errstate(all="ignore")
def hits(vertices, faces, origins, directions):
    """The `t` of each ray in each triangle, or infinity."""
    a, b, c = np.moveaxis(np.float64(vertices)[faces], 1, 0)
    normal, offset, d = np.cross(b - a, c - a), origins[:, None] - a, directions[:, None]
    t = -dot(offset, normal) / dot(d, normal)
    u, v = (dot(np.cross(offset, e), d) / dot(d, normal) for e in (c - a, a - b))
    return np.where((u >= 0) & (v >= 0) & (u + v <= 1) & (t > 0), t, np.inf)


@np.errstate(all="ignore")
def distances(vertices, faces, points):
    """From each point to each triangle, and infinity for those without area."""
    corners = np.moveaxis(np.float64(vertices)[faces], 1, 0)
    normal = np.cross(corners[1] - corners[0], corners[2] - corners[0])
    area, above, nearest = np.linalg.norm(normal, axis=-1), True, np.inf
    for start, end in zip(corners, np.roll(corners, -1, 0)):
        edge, offset = end - start, points[:, None] - start
        above = above & (dot(np.cross(edge, offset), normal) >= 0)
        along = np.clip(dot(offset, edge) / dot(edge, edge), 0, 1)[..., None]
        nearest = np.minimum(nearest, np.linalg.norm(offset - along * edge, axis=-1))
    found = np.where(above, abs(dot(offset, normal)) / area, nearest)
    return np.where(np.isfinite(area) & (area > 0), found, np.inf)
