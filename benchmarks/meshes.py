"""Queries of a mesh of a million triangles, and the neighbours of particles, beside Warp.

The mesh is a torus with bumps. Results are checked against the surface that it approximates.
"""

import functools

import numpy as np
from harness import add, assert_close, uniform, written_for

SIDE = 708  # Twice its square is the number of triangles.
NEIGHBOURS, CHECKED = 30, 16


def tube(u, v):
    return 0.35 + 0.05 * np.sin(9 * u) * np.sin(7 * v)


def torus():
    u, v = np.meshgrid(*[np.arange(SIDE) * 2 * np.pi / SIDE] * 2, indexing="ij")
    ring = 1 + tube(u, v) * np.cos(v)
    vertices = np.stack([ring * np.cos(u), ring * np.sin(u), tube(u, v) * np.sin(v)], -1)
    a = np.arange(SIDE**2, dtype=np.int32).reshape(SIDE, SIDE)
    b, c, d = np.roll(a, -1, 0), np.roll(a, (-1, -1), (0, 1)), np.roll(a, -1, 1)
    faces = np.stack([a, b, c, a, c, d], -1)
    return vertices.reshape(-1, 3).astype(np.float32), faces.reshape(-1, 3)


def height(points):
    """How far points lie above the surface, seen from the middle of the tube."""
    x, y, z = points.T
    out = np.hypot(x, y) - 1
    return np.hypot(out, z) - tube(np.arctan2(y, x), np.arctan2(z, out))


def scattered(count):
    return uniform(0, (count, 3), -1.5, 1.5) * np.float32([1, 1, 0.4])


def random_rays(lib):
    count = lib.size(18, 22)
    return scattered(count), np.random.default_rng(1).standard_normal((count, 3), np.float32)


def camera_rays(lib):
    x, y = (a.ravel() for a in np.meshgrid(*[np.linspace(-0.5, 0.5, lib.size(9, 11))] * 2))
    directions = np.stack([x, 1 + 0.5 * y, 0.7 * (y - 1)], -1).astype(np.float32)
    return np.tile(np.float32([0, -2.5, 1.75]), (len(x), 1)), directions


def check_hits(origins, directions, t):
    hit = np.isfinite(t)
    assert hit[height(origins) < -1e-3].all(), "a ray has left the torus"
    assert abs(height((origins + t[:, None] * directions)[hit])).max() < 1e-3


def check_blocked(origins, directions, blocked):
    ends = height(origins), height(origins + directions)
    assert blocked[ends[0] * ends[1] < -1e-3].all() and not blocked.all()


def check_distances(points, distances, signed):
    nearest = [np.linalg.norm(torus()[0] - p, axis=1).min() for p in points[:4]]
    assert abs(abs(distances[:4]) - nearest).max() < 0.01
    assert not signed or (distances * height(points)).min() > -1e-6


def particles(lib):
    points = uniform(0, (lib.size(18, 22), 3))
    radius = (NEIGHBOURS / len(points) / (4 / 3 * np.pi)) ** (1 / 3)

    def check(density):
        squares = [np.sum((points - p) ** 2, axis=1) for p in points[:CHECKED]]
        want = [np.sum(np.maximum(1 - x / radius**2, 0) ** 3) for x in squares]
        assert_close(density.numpy()[:CHECKED], want, 1e-4)

    return points, radius, check


def _points(lib, values):
    return lib.upload(lib.types.Array3f, values.T)


def build(lib, refit=False):
    vertices, faces = map(lib.upload, (lib.types.TensorXf, lib.types.TensorXi), torus())
    mesh, rays = lib.ops.geometry.Mesh(vertices, faces), [x[:256] for x in random_rays(lib)]

    def check(mesh):
        check_hits(*rays, mesh.intersect(*(_points(lib, x) for x in rays)).t.numpy())

    if refit:
        return lambda: mesh.refit(vertices) or mesh, check
    return lambda: lib.ops.geometry.Mesh(vertices, faces), check


def _mesh(lib):
    vertices, faces = torus()
    return lib.ops.geometry.Mesh(lib.types.TensorXf(vertices), faces)


def cast(lib, rays, shadow=False):
    mesh, rays = _mesh(lib), rays(lib)
    given = [_points(lib, x) for x in rays]

    def step():
        return lib.evaluated(mesh.occluded(*given, 1) if shadow else mesh.intersect(*given).t)

    return step, lambda found: (check_blocked if shadow else check_hits)(*rays, found.numpy())


def closest(lib, signed=False):
    mesh, points = _mesh(lib), scattered(lib.size(14, 19))
    given = _points(lib, points)

    def step():
        near = mesh.closest_point(given)
        sign = lib.ops.select(near.inside, -1.0, 1.0) if signed else 1
        return lib.evaluated(near.distance * sign)

    return step, lambda found: check_distances(points, found.numpy(), signed)


def density(lib):
    jc, (points, radius, check) = lib.ops, particles(lib)
    x = _points(lib, points)

    def step():
        grid, result = jc.geometry.NeighborGrid(x, radius), jc.empty(lib.types.Float, len(points))
        p = jc.gather(type(x), x, grid.order)  # Warp's kernel also takes them cell by cell.

        def add_weight(total, j):
            return total + (1 - jc.squared_norm(jc.gather(type(x), x, j) - p) / radius**2) ** 3

        jc.scatter(result, grid.fold(p, add_weight, lib.types.Float(0)), grid.order)
        return lib.evaluated(result)

    return step, check


class Warp:
    """Its meshes have the default construction: SAH on the CPU, and LBVH on the GPU."""

    def __init__(self, lib):
        import warp
        import warp_kernels

        self.wp, self.kernels = warp, warp_kernels
        warp.set_device("cuda" if lib.gpu else "cpu")

    def vectors(self, values):
        return self.wp.array(values, dtype=self.wp.vec3)

    def arrays(self):
        vertices, faces = torus()
        return self.vectors(vertices), self.wp.array(faces.ravel())

    def run(self, kernel, owner, *inputs):
        out = self.wp.empty(len(inputs[0]), dtype=float)
        self.wp.launch(getattr(self.kernels, kernel), len(out), [owner.id, *inputs, out])
        self.wp.synchronize()
        return out


def warp_build(lib, refit=False):
    warp, rays = Warp(lib), [x[:256] for x in random_rays(lib)]
    arrays = warp.arrays()
    mesh = warp.wp.Mesh(*arrays)

    def step():
        result = (mesh.refit() or mesh) if refit else warp.wp.Mesh(*arrays)
        warp.wp.synchronize()
        return result

    def check(mesh):
        check_hits(*rays, warp.run("intersect", mesh, *map(warp.vectors, rays)).numpy())

    return step, check


def warp_cast(lib, rays, shadow=False):
    warp, rays = Warp(lib), rays(lib)
    mesh, given = warp.wp.Mesh(*warp.arrays()), [*map(warp.vectors, rays)]
    step = functools.partial(warp.run, "occluded" if shadow else "intersect", mesh, *given)
    return step, lambda found: (check_blocked if shadow else check_hits)(*rays, found.numpy())


def warp_closest(lib, signed=False):
    warp, points = Warp(lib), scattered(lib.size(14, 19))
    mesh, kernel = warp.wp.Mesh(*warp.arrays()), "signed_distance" if signed else "distance"
    step = functools.partial(warp.run, kernel, mesh, warp.vectors(points))
    return step, lambda found: check_distances(points, found.numpy(), signed)


def warp_density(lib):
    warp, (points, radius, check) = Warp(lib), particles(lib)
    x, grid = warp.vectors(points), warp.wp.HashGrid(128, 128, 128)

    def step():
        grid.build(x, radius)
        return warp.run("density", grid, x, radius)

    return step, check


CASES = {
    "mesh_build": (build, warp_build, {}),
    "mesh_refit": (build, warp_build, {"refit": True}),
    "camera_rays": (cast, warp_cast, {"rays": camera_rays}),
    "random_rays": (cast, warp_cast, {"rays": random_rays}),
    "shadow_rays": (cast, warp_cast, {"rays": random_rays, "shadow": True}),
    "closest_points": (closest, warp_closest, {}),
    "signed_distances": (closest, warp_closest, {"signed": True}),
    "particle_density": (density, warp_density, {}),
}

for name, (ours, theirs, options) in CASES.items():
    add(name, "meshes", functools.partial(ours, **options), peer=("warp", "warp"))
    written_for("warp", name)(functools.partial(theirs, **options))
