"""Rays through grids, against dense sampling."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import ndimage

import jitcore as jc

VOLUME = np.random.default_rng(0).random((4, 5, 6))


def test_integrals_match_dense_samples_and_have_derivatives(t):
    origins, directions = np.random.default_rng(1).normal(size=(2, 3, 12)) * 0.8
    directions[:2, 0], directions[:, 1] = 0, [1, 1, 1]
    origins[:, :2] = [[0.3, -1], [0.1, -1], [-5, -1]]  # Along an axis, and through the corners.
    jc.enable_grad(volume := t.TensorXf64(VOLUME))
    rays = t.Array3f64(origins), t.Array3f64(directions), t.Float64(9)
    found = jc.dda.integrate(*rays, t.Array3f64(-1), t.Array3f64(1), volume)
    points = origins[..., None] + directions[..., None] * np.linspace(0, 9, 90_001)
    places = (points[::-1] + 1) / 2 * (np.array(VOLUME.shape)[:, None, None] - 1)
    samples = ndimage.map_coordinates(VOLUME, places, order=1)
    want = samples.sum(1) * 1e-4 * np.linalg.norm(directions, axis=0)
    assert_allclose(found.numpy(), want, atol=3e-4)
    jc.backward(found)
    assert_allclose((volume.grad.numpy() * VOLUME).sum(), found.numpy().sum())


def test_cells_come_in_order_until_the_function_stops_and_bad_rays_visit_none(t):
    def note(digits, cell, enters, leaves, active):
        return digits * 100 + cell[0] * 10 + cell[1] + 11, digits < 10_000

    rays = t.Array2f([-1, 0.5, np.nan, 0.5], 0.1), t.Array2f([1, 0, 1, 0], [0.3, -1, 0, 0])
    grid = t.Array2u(2, 4), t.Array2f(0), t.Array2f(1)
    assert list(jc.dda.dda(*rays, np.inf, *grid, note, t.UInt32(0))) == [11122223, 13, 0, 0]


def test_the_derivative_is_continuous_where_a_ray_starts_or_ends_on_the_face_of_a_cell(t):
    volume = t.TensorXf64(np.arange(9.0).reshape(3, 3) ** 2)
    origin = t.Array2f64([1, 1 + 1e-7, 0.5, 0.5 + 1e-7], 0.5)
    jc.enable_grad(origin)
    jc.backward(jc.dda.integrate(origin, [1, 0.3], 0.5, [0, 0], [2, 2], volume))
    assert_allclose(origin.grad.numpy()[:, ::2], origin.grad.numpy()[:, 1::2], rtol=1e-5)
    assert_allclose(jc.dda.integrate(t.Array2i(0, 0), [1, 0], 9, 0, 2, volume), [3])
