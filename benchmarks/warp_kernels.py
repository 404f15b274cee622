"""The queries of `meshes.py`, written for Warp."""

import warp as wp

wp.set_module_options({"enable_backward": False})

Floats, Vectors = wp.array(dtype=float), wp.array(dtype=wp.vec3)


@wp.kernel
def intersect(mesh: wp.uint64, origins: Vectors, directions: Vectors, out: Floats):
    i = wp.tid()
    hit = wp.mesh_query_ray(mesh, origins[i], directions[i], 1e30)
    out[i] = wp.where(hit.result, hit.t, wp.inf)


@wp.kernel
def occluded(mesh: wp.uint64, origins: Vectors, directions: Vectors, out: Floats):
    i = wp.tid()
    out[i] = wp.where(wp.mesh_query_ray_anyhit(mesh, origins[i], directions[i], 1.0), 1.0, 0.0)


@wp.kernel
def distance(mesh: wp.uint64, points: Vectors, out: Floats):
    i = wp.tid()
    near = wp.mesh_query_point_no_sign(mesh, points[i], 1e6)
    out[i] = wp.length(wp.mesh_eval_position(mesh, near.face, near.u, near.v) - points[i])


@wp.kernel
def signed_distance(mesh: wp.uint64, points: Vectors, out: Floats):
    i = wp.tid()
    near = wp.mesh_query_point(mesh, points[i], 1e6)
    offset = wp.mesh_eval_position(mesh, near.face, near.u, near.v) - points[i]
    out[i] = near.sign * wp.length(offset)


@wp.kernel
def density(grid: wp.uint64, points: Vectors, radius: float, out: Floats):
    i = wp.hash_grid_point_id(grid, wp.tid())
    total = float(0.0)  # noqa: UP018  Warp takes a literal for a constant.
    for j in wp.hash_grid_query(grid, points[i], radius):
        weight = wp.max(1.0 - wp.length_sq(points[j] - points[i]) / (radius * radius), 0.0)
        total += weight * weight * weight
    out[i] = total
