"""Ray casts and closest points, against brute force."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import geometry, llvm
from tests.geometry import brute_force
from tests.geometry.brute_force import FACES, LANES, ball, cube, soup, vectors


def mesh_of(t, vertices, faces):
    return geometry.Mesh(t.TensorXf(vertices), faces)


def cast(t, mesh, origins, directions, *options):
    hit = mesh.intersect(t.Array3f(origins.T), t.Array3f(directions.T), *options)
    jc.eval(hit)
    return hit


def closest(t, mesh, points, *options):
    near = mesh.closest_point(t.Array3f(points.T), *options)
    jc.eval(near)
    return near


def check(t, vertices, faces, scale=1.0, mesh=None):
    """All results of both queries, at places of this scale."""
    mesh, points, directions = mesh or mesh_of(t, vertices, faces), vectors(1) * scale, vectors(2)
    hit, near = cast(t, mesh, points, directions), closest(t, mesh, points)
    for found, size, table in (
        (hit, hit.t, brute_force.hits(vertices, faces, points, directions)),
        (near, near.distance, brute_force.distances(vertices, faces, points)),
    ):
        want, valid, face = table.min(axis=1), found.valid.numpy(), found.face.numpy()
        assert_array_equal(valid, np.isfinite(want))
        assert_allclose(size.numpy(), want, rtol=1e-4, atol=1e-5 * scale)
        assert_allclose(table[np.arange(LANES), face], want, rtol=1e-4, atol=1e-5 * scale)
        (u, v), (a, b, c) = found.uv.numpy(), np.float64(vertices)[faces[face]].transpose(1, 2, 0)
        place = np.where(valid, (1 - u - v) * a + u * b + v * c, 0)
        assert_allclose(found.point.numpy(), place, rtol=1e-5, atol=1e-5 * scale)
    offsets = np.float64(near.point.numpy().T) - points
    assert_allclose(np.linalg.norm(offsets, axis=1), size.numpy(), rtol=1e-4, atol=1e-5 * scale)
    valid = hit.valid.numpy()
    ends = points[valid] + hit.t.numpy()[valid, None] * directions[valid]
    assert_allclose(hit.point.numpy().T[valid], ends, rtol=1e-4, atol=1e-5 * scale)
    a, b, c = np.float64(vertices)[faces[hit.face.numpy()[valid]]].transpose(1, 0, 2)
    normal = np.cross(b - a, c - a)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    assert_allclose(hit.normal.numpy().T[valid], normal, atol=1e-4)
    return hit, near


def test_queries_agree_with_brute_force(native):
    hit, _ = check(native, *soup())
    assert 0.3 < hit.valid.numpy().mean() < 0.9


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_any_scale_works(native, scale):
    vertices, faces = soup()
    check(native, vertices * np.float32(scale), faces, scale)


@pytest.mark.parametrize("length", [1e-30, 1e30])
def test_t_is_in_units_of_the_direction(native, length):
    mesh, origins, directions = mesh_of(native, *soup()), vectors(1), vectors(2)
    want = cast(native, mesh, origins, directions).t.numpy() / length
    assert_allclose(cast(native, mesh, origins, directions * length).t.numpy(), want, rtol=1e-3)


def test_degenerate_triangles_are_left_out_and_duplicates_do_no_harm(native):
    vertices, faces = soup()
    corners = vertices.reshape(-1, 3, 3)
    corners[:30] = corners[:30, :1]
    corners[30:60, 1] = corners[30:60, 2]
    corners[60:90] = np.round(corners[60:90, :1] * 8) / 8 + np.outer([0, 1, 3], [0.25, 0.5, 0.125])
    corners[90:100, 0, 0], corners[100:110, 1, 2], corners[110:120] = np.nan, np.inf, -np.inf
    corners[120:200] = corners[200]
    check(native, vertices, faces)
    origins = np.resize(vectors(1, 30), (LANES, 3))
    directions = np.resize(corners[60:90, 1], (LANES, 3)) - origins
    hit = cast(native, mesh_of(native, vertices, faces), origins, directions)
    assert hit.face.numpy()[hit.valid.numpy()].min() >= 120


SKEWS = {
    "nested": lambda corners: corners * 0.8 ** np.arange(FACES)[:, None, None],
    "one place": lambda corners: corners - (corners.min(1) + corners.max(1))[:, None] / 2,
    "outliers": lambda corners: corners * 1e6 ** np.maximum(5 - np.arange(FACES), 0)[:, None, None],
    "flat": lambda corners: corners * [1, 1, 0],
    "slivers": lambda corners: corners + np.outer([0, 0, 1], [1, 1, 1]) * [[[30]]],
}


@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_distributions(native, skew):
    vertices, faces = soup()
    check(native, np.float32(SKEWS[skew](vertices[faces])).reshape(-1, 3), faces)


def depth(mesh):
    words, level, levels = mesh._tree.nodes.numpy().reshape(-1, 16), [0], 0
    links = words[:, 6::8] ^ words[:, 7::8]
    while len(level):
        level, levels = links[level][links[level] >= 0], levels + 1
    return levels


def test_the_deepest_tree_fits_the_stack(native):
    """Each bit of the Morton code parts one triangle from the rest, and all boxes overlap."""
    middles = np.zeros((FACES, 3))
    middles[np.arange(66), np.arange(66) % 3] = 0.5 ** (np.arange(66) // 3)
    corners = middles[:, None] + np.float32([[-1, -1, 1], [1, -1, -1], [0, 1, 0]])
    vertices, faces = np.float32(corners).reshape(-1, 3), soup()[1]
    mesh = mesh_of(native, vertices, faces)
    assert 64 < depth(mesh) <= 64 + FACES.bit_length()
    check(native, vertices, faces, mesh=mesh)


def test_an_outlier_leaves_the_other_triangles_sorted(native):
    vertices, faces = soup()
    vertices[:3] *= 1e25
    order = mesh_of(native, vertices, faces)._order.numpy()
    steps = np.linalg.norm(np.diff(vertices[faces[order[order != 0]]].mean(1), axis=0), axis=1)
    assert np.median(steps) < 0.4  # It is 1.3 in the given order.


def test_no_ray_slips_through_an_edge_or_a_vertex(native):
    rng = np.random.default_rng(0)
    for vertices, faces in ball(), cube():
        a, b, _ = vertices[faces[rng.integers(len(faces), size=5000)]].transpose(1, 0, 2)
        targets = a + (b - a) * np.float32(np.maximum(rng.uniform(-0.5, 1, (len(a), 1)), 0))
        origins = vectors(0, len(a)) * np.float32(0.4)
        origins[::2] = targets[::2] * np.float32(0.999)
        origins[::5] = 0
        hit = cast(native, mesh_of(native, vertices, faces), origins, targets - origins)
        assert_allclose(hit.t.numpy(), 1, atol=1e-3)


def test_rays_along_the_axes_hit_the_edges_of_boxes(native):
    x, y = (a.ravel() for a in np.meshgrid(*[np.float32([-1.5, -1, 0, 1, 1.5])] * 2))
    mesh = mesh_of(native, *cube())
    for axis in range(3):
        origins = np.roll(np.stack([np.full_like(x, 3), x, y], 1), axis, 1)
        directions = np.roll(np.tile([-2, 0.0, -0.0], (len(x), 1)), axis, 1)
        want = np.where(np.maximum(abs(x), abs(y)) <= 1, 1, np.inf)
        assert_array_equal(cast(native, mesh, origins, directions).t.numpy(), want)


def test_inside_is_exact_in_line_with_edges_and_vertices(native):
    points = np.stack(np.meshgrid(*[[-2, -1, -0.5, 0, 0.5, 1, 2]] * 3), -1).reshape(-1, 3)
    points = points[abs(points).max(1) != 1]
    vertices, faces = cube()
    for variant in faces, faces[:, ::-1], np.tile(faces, (2, 1)), faces[1:]:
        near = closest(native, mesh_of(native, vertices, variant), points)
        assert_array_equal(near.inside.numpy(), abs(points).max(1) < 1)


def test_inside_a_ball(native):
    (vertices, faces), points = ball(), vectors(1)
    a, b, c = vertices[faces].transpose(1, 0, 2)
    want = (brute_force.dot(points[:, None] - a, np.cross(b - a, c - a)) < 0).all(1)
    assert_array_equal(
        closest(native, mesh_of(native, vertices, faces), points).inside.numpy(), want
    )


def test_limits_and_masks(native):
    (vertices, faces), origins, directions = soup(), vectors(1), vectors(2)
    mesh, active = mesh_of(native, vertices, faces), np.arange(LANES) % 3 > 0
    limit = np.resize(np.float32([0.05, 0.5, np.inf, 0, -1, np.nan, 1]), LANES)
    options = native.Float(limit), native.Bool(active)
    want = (brute_force.hits(vertices, faces, origins, directions).min(1) < limit) & active
    assert_array_equal(cast(native, mesh, origins, directions, *options).valid.numpy(), want)
    blocked = mesh.occluded(native.Array3f(origins.T), native.Array3f(directions.T), *options)
    assert_array_equal(blocked.numpy(), want)
    want = (brute_force.distances(vertices, faces, origins).min(1) < limit) & active
    assert_array_equal(closest(native, mesh, origins, *options).valid.numpy(), want)


def test_queries_that_are_not_finite_miss(native):
    mesh, zeros, ones = mesh_of(native, *ball()), np.zeros((LANES, 3)), np.ones((LANES, 3))
    bad = np.resize([[np.nan, 0, 0], [0, np.inf, 0], [0, 0, -np.inf], [np.nan] * 3], (LANES, 3))
    for ray in (bad, ones), (zeros, bad), (zeros, zeros):
        hit = cast(native, mesh, *ray)
        assert jc.all(hit.t == np.inf) and not jc.any(hit.valid)
        assert not any(x.numpy().any() for x in (hit.face, hit.uv, hit.point, hit.normal))
    near = closest(native, mesh, bad)
    assert jc.all(near.distance == np.inf) and not jc.any(near.valid | near.inside)


def test_an_empty_mesh_is_missed(native):
    mesh = geometry.Mesh(native.TensorXf(np.zeros((0, 3))), [])
    mesh.refit([])
    assert not jc.any(cast(native, mesh, vectors(1), vectors(2)).valid)
    assert not jc.any(closest(native, mesh, vectors(1)).valid)


def test_one_triangle(t):
    check(t, *soup(count=1))


def test_a_point_just_above_a_large_floor_has_its_height_as_distance(native):
    floor = mesh_of(native, np.float32([[-1, -1, 0], [1, -1, 0], [0, 1, 0]]) * 1e4, [[0, 1, 2]])
    points = vectors(1) * np.float32([1, 1, 1e-4])
    near = closest(native, floor, points)
    assert_allclose(near.distance.numpy(), abs(points[:, 2]), rtol=1e-5)
    assert_allclose(near.point.numpy().T, points * [1, 1, 0], atol=1e-9)


def test_refit_follows_any_motion(native):
    vertices, faces = soup()
    mesh = mesh_of(native, np.zeros_like(vertices), faces)
    earlier, twin = mesh.closest_point([0, 0, 0]), copy.copy(mesh)
    for moved in vertices, vertices[::-1] * 0.5:
        mesh.refit(moved)
        check(native, moved, faces, mesh=mesh)
    assert not jc.any(earlier.valid) and not twin.vertices.numpy().any()


def test_every_form_of_input():
    (vertices, faces), points = soup(), vectors(1)
    mesh = geometry.Mesh(llvm.Array3f(vertices.T), llvm.Array3u(faces.T))
    plain = geometry.Mesh(vertices.tolist(), faces.tolist())
    for other in mesh, plain, pickle.loads(pickle.dumps(mesh)), copy.deepcopy(mesh):
        assert_array_equal(other.vertices.numpy(), vertices)
        assert_array_equal(other.faces.numpy(), faces)
    want = brute_force.hits(vertices, faces, points, points).min(1) < np.inf
    for rows in llvm.TensorXf(points), points, points.tolist():
        assert_array_equal(mesh.occluded(rows, rows).numpy(), want)


@pytest.mark.parametrize("index", [-1, 2**32, 2**32 // 3 + 1])
def test_a_face_index_out_of_range_is_refused(native, index):
    vertices = native.TensorXf(np.eye(3))
    with pytest.raises(IndexError, match=f"index {index} is out of range for 3 vertices"):
        geometry.Mesh(vertices, [[0, 1, index]])
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        geometry.Mesh(vertices, native.TensorXi64([[0, 1, index]]))
        jc.sync_thread()


def test_errors_name_the_cause():
    mesh = mesh_of(llvm, *cube())
    with pytest.raises(ValueError, match=r"vertices: expected the shape \(n, 3\), got \(3, 4\)"):
        geometry.Mesh(np.ones((3, 4)), [[0, 1, 2]])
    with pytest.raises(TypeError, match="faces: expected integers, got float64"):
        geometry.Mesh(np.eye(3), np.ones((1, 3)))
    with pytest.raises(ValueError, match="the mesh has 8 vertices, got 3"):
        mesh.refit(np.eye(3))
    with pytest.raises(ValueError, match="direction: expected 3 components, got 2"):
        mesh.intersect(0, llvm.Array2f(1))
    with pytest.raises(RuntimeError, match="inside a symbolic loop"):
        jc.if_stmt((), llvm.Bool(True, False), lambda: mesh.refit(cube()[0]), lambda: None)


def bounce(t, mesh, origin, direction):
    """The length of a path of up to three reflections, less the distance to the mesh at its end."""

    def reflect(k, origin, direction, length):
        hit = mesh.intersect(origin, direction)
        direction = direction - 2 * jc.dot(direction, hit.normal) * hit.normal
        return k + 1, hit.point * 0.9, direction, length + hit.t

    count = jc.arange(t.UInt32, LANES) % 4
    start = t.UInt32(0), origin, direction, t.Float(0)
    _, end, _, length = jc.while_loop(start, lambda k, *_: k < count, reflect)
    near = mesh.closest_point
    return length - jc.if_stmt((), count > 1, lambda: near(end).distance, lambda: t.Float(0))


def bounce_by_brute_force(vertices, faces, origin, direction):
    count, length = np.arange(LANES) % 4, 0
    for k in range(3):
        table = brute_force.hits(vertices, faces, origin, direction)
        (a, b, c), t = vertices[faces[table.argmin(1)]].transpose(1, 0, 2), table.min(1)[:, None]
        n, on = np.cross(b - a, c - a), (k < count)[:, None]
        origin, length = np.where(on, (origin + t * direction) * 0.9, origin), length + t * on
        direction = direction - 2 * n * (np.vecdot(direction, n) / np.vecdot(n, n))[:, None]
    return length[:, 0] - brute_force.distances(vertices, faces, origin).min(1) * (count > 1)


def test_queries_and_their_derivatives_in_loops_and_branches(native):
    vertices, faces = ball()
    given = [np.float64(x) for x in (vertices, vectors(1) * 0.2, vectors(2))]
    arrays = [native.Array3f(x.T) for x in given]
    lengths, pullback = jc.vjp(
        lambda v, *ray: bounce(native, geometry.Mesh(v, faces), *ray), *arrays
    )

    def reference(v, *ray):
        return bounce_by_brute_force(v, faces, *ray)

    assert_allclose(lengths.numpy(), reference(*given), rtol=1e-3, atol=1e-5)
    gradients = pullback(1)
    jc.eval(gradients)
    for i, gradient in enumerate(gradients):
        way = vectors(3, len(given[i]))
        moved = [x + 1e-8 * np.float64(way) if j == i else x for j, x in enumerate(given)]
        want = (reference(*moved) - reference(*given)).sum() / 1e-8
        assert_allclose(np.sum(gradient.numpy().T * way), want, rtol=2e-3)


def test_derivatives_of_distances_and_of_misses(native):
    (vertices, faces), points = soup(), vectors(1)
    points[0] = np.nan
    mesh, p = mesh_of(native, vertices, faces), native.Array3f(points.T)
    jc.enable_grad(p, moved := native.TensorXf(vertices))
    mesh.refit(moved)
    near = mesh.closest_point(p, 0.1)
    jc.backward(near.distance)
    jc.eval(near.point, near.distance, p.grad, moved.grad)
    away = np.nan_to_num((points.T - near.point.numpy()) / near.distance.numpy())
    assert_allclose(p.grad.numpy(), away, atol=2e-3)
    assert_allclose(moved.grad.numpy().sum(0), -away.sum(1), atol=1e-2)


def test_forward_mode_slides_a_hit_along_its_triangle(native):
    mesh = mesh_of(native, *cube())
    origin, up = native.Array3f([0.1, 0.3], 0.2, 0), native.Array3f(0, 0, 1)
    _, slope = jc.jvp(lambda o: mesh.intersect(o, up).point, (origin,), (native.Array3f(1, 2, 3),))
    assert_allclose(slope.numpy().T, [[1, 2, 0]] * 2, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_frozen_functions_and_fragments_see_the_vertices_move(native):
    vertices, faces = cube()
    mesh, faces = mesh_of(native, vertices, faces), native.TensorXu(faces)
    origin = native.Array3f([0, 0.5], 0, 0)

    @jc.fragment
    def reach(origin):
        return mesh.intersect(origin, [1, 0, 0]).t

    @jc.freeze
    def step(moved):
        mesh.refit(moved)
        return reach(origin), reach_of_new(moved)

    def reach_of_new(moved):
        return geometry.Mesh(moved, faces).intersect(origin, [1, 0, 0]).t

    for size in 2, 3, 4:
        for found in *step(native.TensorXf(vertices * size)), reach(origin):
            assert_allclose(found.numpy(), [size, size - 0.5], rtol=1e-6)
    assert (step.n_recordings, reach.n_traces) == (1, 1)
