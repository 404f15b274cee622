import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import nn


@pytest.mark.parametrize("dimension", [1, 3, 8])
def test_a_linear_function_and_its_slope_come_back(t, dimension):
    grid = nn.PermutoEncoding(
        t.Float,
        dimension,
        n_levels=1,
        n_features_per_level=1,
        base_resolution=3,
        align_corners=True,
    )
    slopes = np.arange(1.0, dimension + 1)
    grid.params = (np.indices([3] * dimension)[::-1].reshape(dimension, -1).T @ slopes) / 2
    points = np.random.default_rng(0).random((dimension, 5))
    points[:, 0] = 0.25  # All fractions are equal.
    position = t.ArrayXf(points)
    jc.enable_grad(position)
    (feature,) = pickle.loads(pickle.dumps(grid))(position)
    assert_allclose(feature, slopes @ points, rtol=1e-5)
    jc.backward(feature)
    assert_allclose(position.grad.numpy().T, [slopes] * 5, rtol=1e-5)


def test_a_hashed_level_reads_the_entries_that_drjit_reads(t):
    grid = nn.PermutoEncoding(t.Float, 2, n_levels=1, hashmap_size=16, base_resolution=5)
    jc.enable_grad(grid.data)
    jc.backward(grid(t.Array2f(0.3, 0.46))[0])
    expected = np.zeros(16)
    expected[[15, 8, 11]] = 0.3, 0.36, 0.34
    assert_allclose(grid.data.grad.numpy()[::2], expected, atol=1e-6)
