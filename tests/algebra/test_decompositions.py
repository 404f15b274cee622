"""Decompositions of small matrices against NumPy, and their derivatives against differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import llvm


def samples(size, scales):
    """Random matrices, and those with repeated, vanishing and widely spread singular values."""
    random = np.random.default_rng(size)
    u, _, vt = np.linalg.svd(plain := random.normal(size=(200, size, size)))
    values = random.choice([0, 1e-6, 1, 1, 1 + 1e-6, 3], (200, 1, size))
    special = [np.eye(size), -np.eye(size), np.eye(size)[::-1], np.ones((size, size)), 0 * plain[0]]
    return np.concatenate([plain, (u * values) @ vt, special, *(plain[:5] * x for x in scales)])


def lanes(t, values, suffix="f64"):
    return getattr(t, f"Matrix{values.shape[-1]}{suffix}")(np.moveaxis(values, 0, -1))


def host(*arrays):
    jc.eval(arrays)
    return [np.moveaxis(x.numpy(), -1, 0).astype(float) for x in arrays]


@pytest.mark.parametrize(("size", "suffix"), [(2, "f"), (3, "f"), (3, "f64"), (4, "f")])
def test_singular_values_and_eigenvalues(native, size, suffix):
    a, close = samples(size, (1e-30, 1e30)), {"atol": 4e-6 if suffix == "f" else 1e-14, "rtol": 0}
    scale, unit = np.abs(a).max((1, 2))[:, None] * size + 1e-300, np.eye(size) + 0 * a
    u, s, vt = host(*jc.svd(lanes(native, a, suffix)))
    assert_allclose(s / scale, np.linalg.svd(a, compute_uv=False) / scale, **close)
    assert_allclose((u * s[:, None] @ vt - a) / scale[..., None], 0, **close)
    assert_allclose([u @ u.mT, vt @ vt.mT], [unit, unit], **close)
    values, v = host(*jc.eigh(lanes(native, a := a + a.mT, suffix)))
    assert np.diff(s, append=0).max() <= 0 <= np.diff(values).min()
    assert_allclose(values / scale / 2, np.linalg.eigvalsh(a) / scale / 2, **close)
    assert_allclose((a @ v - v * values[:, None]) / scale[..., None] / 2, 0, **close)


def test_rotations_leave_the_sign_to_the_last_value(t):
    a = samples(3, ())[:50]
    u, s, vt = host(*jc.svd(lanes(t, a), rotations=True))
    assert_allclose(np.linalg.det([u, vt]), 1)
    assert_allclose(s.prod(1), np.linalg.det(a))


def energy(a):
    (u, s, vt), (values, v) = jc.svd(a, rotations=True), jc.eigh(a)
    return (
        (u @ vt)[0, 1]
        + jc.dot(s, s * s)
        + (u @ jc.diag(s * s) @ vt)[1, 0]
        + values[0] * v[0, 0] ** 2
    )


def test_first_and_second_derivatives_match_differences():
    a, direction = np.random.default_rng(0).normal(size=(2, 9, 2, 2))

    def derivative(function):
        return lambda x: jc.jvp(function, (x,), (lanes(llvm, direction),))[1]

    for function in energy, derivative(energy):
        above, below = (function(lanes(llvm, a + h * direction)).numpy() for h in (1e-6, -1e-6))
        assert_allclose(derivative(function)(lanes(llvm, a)).numpy(), (above - below) / 2e-6, 1e-5)


def test_derivatives_at_repeated_and_vanishing_values(t):
    jc.enable_grad(a := lanes(t, np.array([np.eye(3), 0 * np.eye(3), np.ones((3, 3))]), "f"))
    (u, s, vt), (values, v) = jc.svd(a), jc.eigh(a)
    jc.backward((u @ vt)[0, 1] + jc.sum(s) + jc.sum(values) + 0 * v[0, 1])
    (gradient,) = host(a.grad)
    assert np.isfinite(gradient).all()
    assert_allclose(gradient[0], [[2, 0.5, 0], [-0.5, 2, 0], [0, 0, 2]], atol=1e-6)


def test_the_rotation_of_a_material_that_is_nearly_at_rest(t):
    strain = (
        np.random.default_rng(0).normal(size=(50, 2, 2)) * np.logspace(-7, -3, 50)[:, None, None]
    )
    jc.enable_grad(a := lanes(t, np.eye(2) + strain, "f"))
    u, _, vt = jc.svd(a)
    jc.backward((u @ vt)[0, 1])
    assert_allclose(host(a.grad)[0], [[0, 0.5], [-0.5, 0]] + 0 * strain, atol=0.02)


def test_solve_pivots_and_outer_multiplies(t):
    a, b = np.random.default_rng(0).normal(size=(2, 30, 3, 3))
    a[:, 0, 0] = 0
    matrix, sides = lanes(t, a), lanes(t, b)
    whole, one, product = host(
        jc.solve(matrix, sides), jc.solve(matrix, sides.T[0]), jc.outer(matrix[0], sides[1])
    )
    assert_allclose(whole, np.linalg.solve(a, b), 1e-9)
    assert_allclose(one, whole[..., 0])
    assert_allclose(product, a[:, 0, :, None] * b[:, 1, None])
    with pytest.raises(TypeError, match="matrix of 3 rows, got Array2f"):
        jc.solve(matrix, t.Array2f(1))
    with pytest.raises(TypeError, match="svd: expected a matrix such as Matrix3f, got TensorXf"):
        jc.svd(t.TensorXf(a[0]))
