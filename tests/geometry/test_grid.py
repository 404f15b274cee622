"""Folds over the neighbours of points, against brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import geometry, llvm
from jitcore.geometry import grid as grids
from tests.geometry.brute_force import vectors


@np.errstate(invalid="ignore")
def within(points, queries, radius):
    return np.linalg.norm(np.float64(queries)[:, None] - points, axis=-1) <= radius


def check(t, points, queries, radius):
    grid = geometry.NeighborGrid(t.TensorXf(points), radius)
    start = t.UInt32(0), t.UInt32(0)
    found = grid.fold(t.TensorXf(queries), lambda s, j: (s[0] + 1, s[1] + j * j), start)
    jc.eval(found)
    near = within(points, queries, radius)
    assert_array_equal(found[0].numpy(), near.sum(1))
    assert_array_equal(found[1].numpy(), near @ np.arange(len(points)) ** 2)


@pytest.mark.parametrize("dimension", [2, 3])
def test_each_neighbour_comes_once(t, dimension):
    check(t, vectors(0)[:, :dimension], vectors(1)[:, :dimension] * 1.2, 0.3)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("radius", [1e-6, 0.07, 10])
def test_any_scale_and_radius(native, scale, radius):
    check(native, vectors(0) * scale, vectors(0) * scale, radius * scale)


@pytest.mark.parametrize("offset", [0, -3, 2**21])
def test_points_at_exactly_the_radius_count(native, offset):
    lattice = np.stack(np.meshgrid(*[np.arange(6)] * 3), -1).reshape(-1, 3) * 0.75 + offset
    check(native, lattice, lattice, 0.75)


def test_duplicates_and_points_that_are_not_finite(native):
    points = vectors(0)
    points[:50], points[50:60, 0], points[60:70, 2], points[70:80] = 0, np.nan, np.inf, 3e38
    check(native, points, points, 0.3)


def test_no_points(t):
    check(t, np.zeros((0, 3)), vectors(1), 0.3)


def test_the_order_keeps_the_points_of_a_cell_together(native):
    cluster = np.random.default_rng(0).integers(3, size=len(vectors(0)))
    points = native.TensorXf(vectors(0) * 0.1 + cluster[:, None] + 0.5)
    order = geometry.NeighborGrid(points, 1).order.numpy()
    assert sorted(order) == list(range(len(cluster)))
    assert np.count_nonzero(np.diff(cluster[order])) == 2


def test_adjacent_cells_never_share_a_bucket():
    steps = [llvm.UInt32(x.ravel()) for x in np.indices((3, 3, 3))]
    for bits in range(grids._MIN_BUCKETS.bit_length() - 1, 32):
        assert len({*(grids._offset(steps, 1 << bits).numpy() % (1 << bits))}) == 27


def smoothed(points, radius):
    def add(total, j):
        offset = jc.gather(type(points), points, j) - points
        return total + (1 - jc.squared_norm(offset) / radius**2) ** 2

    return geometry.NeighborGrid(points, radius).fold(points, add, type(points.x)(0))


def test_derivatives_reach_the_query_and_the_neighbour(native):
    points = vectors(0)
    offsets = points[:, None] - points
    weights = np.maximum(1 - np.sum(offsets**2, axis=-1) / 0.16, 0)
    value, gradient = jc.value_and_grad(lambda x: smoothed(x, 0.4))(native.Array3f(points.T))
    assert_allclose(value.numpy(), np.sum(weights**2, axis=1), rtol=1e-5)
    want = -8 / 0.16 * np.sum(weights[..., None] * offsets, axis=1)
    assert_allclose(gradient.numpy().T, want, atol=1e-4)


def test_the_derivative_of_a_product_over_neighbours(native):
    points, factors = vectors(0), 1 + 0.1 * vectors(1)[:, 0]
    grid, p = geometry.NeighborGrid(native.TensorXf(points), 0.4), native.Array3f(points.T)

    def products(factors):
        return grid.fold(p, lambda total, j: total * factors[j], native.Float(1))

    near = within(points, points, 0.4)
    want = np.where(near, factors, 1).prod(1) @ near / factors
    assert_allclose(jc.value_and_grad(products)(native.Float(factors))[1].numpy(), want, rtol=1e-5)


def test_the_function_may_scatter_and_lanes_may_be_off(native):
    points, counts = vectors(0), jc.zeros(native.UInt32, len(vectors(0)))
    active = np.arange(len(points)) % 2 == 0
    grid = geometry.NeighborGrid(native.TensorXf(points), 0.4)
    grid.fold(points, lambda _, j: jc.scatter_add(counts, 1, j), None, active)
    assert_array_equal(counts.numpy(), within(points, points[active], 0.4).sum(0))


@pytest.mark.filterwarnings("error")
def test_a_frozen_step_builds_its_grid_anew(native):
    step = jc.freeze(smoothed)
    for seed, radius in enumerate([0.2, 0.3, 0.4]):
        squares = np.sum((vectors(seed)[:, None] - vectors(seed)) ** 2, axis=-1)
        want = np.sum(np.maximum(1 - squares / radius**2, 0) ** 2, axis=1)
        found = step(native.Array3f(vectors(seed).T), native.Float(radius))
        assert_allclose(found.numpy(), want, rtol=1e-5)
    assert step.n_recordings == 1


@pytest.mark.parametrize("radius", [0, -1, np.nan, np.inf])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises(ValueError, match="radius: expected a positive number"):
        geometry.NeighborGrid(vectors(0), radius)
