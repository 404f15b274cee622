"""Rotations, transforms and spherical harmonics against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special
from scipy.spatial.transform import Rotation, Slerp

import jitcore as jc

POLES = [[0.3, np.pi / 2, -1], [2, -np.pi / 2, 0.5], [np.pi, 0, 0], [0, 0, np.pi], [0, 0, 0]]
TURNS = Rotation.concatenate([Rotation.random(40, 0), Rotation.from_euler("xyz", POLES)])
POINTS = np.random.default_rng(0).normal(size=(3, len(TURNS)))


def matrices(value):
    return np.moveaxis(value.numpy(), -1, 0)


def assert_same_rotations(q, want=TURNS):
    assert (Rotation.from_quat(q.numpy().T) * want.inv()).magnitude().max() < 1e-7


def test_conversions_agree_even_at_half_turns_and_poles(t):
    q = t.Quaternion4f64(TURNS.as_quat().T)
    matrix, angles = jc.quat_to_matrix(t.Matrix4f64, q), jc.quat_to_euler(q)
    assert_allclose(matrices(matrix)[:, :3, :3], TURNS.as_matrix(), atol=1e-14)
    assert_allclose(angles.numpy().T[:40], TURNS[:40].as_euler("xyz"), atol=1e-12)
    assert_same_rotations(jc.matrix_to_quat(matrix))
    assert_same_rotations(jc.euler_to_quat(angles))
    assert_allclose(jc.quat_apply(q, t.Array3f64(POINTS)).numpy().T, TURNS.apply(POINTS.T))


def test_rotate_gives_a_quaternion_or_a_matrix(t):
    axis = t.Array3f(0, 0, 1)
    assert jc.allclose(jc.rotate(t.Quaternion4f, axis, 1.0), [0, 0, np.sin(0.5), np.cos(0.5)])
    turned = jc.rotate(t.Matrix3f, axis, t.Float(np.pi / 2)) @ t.Array3f(1, 0, 0)
    assert jc.allclose(turned, [0, 1, 0], atol=1e-6)
    with pytest.raises(TypeError, match="expected a quaternion, got Array3f"):
        jc.quat_to_euler(axis)


@pytest.mark.parametrize("angle", [0, 1e-9, 1e-4, 2, 3.1])
def test_slerp_takes_the_shorter_way_and_has_a_derivative_at_any_distance(t, angle):
    ends = Rotation.concatenate([TURNS[0], Rotation.from_rotvec([angle, 0, 0]) * TURNS[0]])
    a, b = (t.Quaternion4f64(x[:, None]) for x in ends.as_quat())
    jc.enable_grad(a)
    between = jc.slerp(a, -b, t.Float64(0, 0.3, 1))
    assert_same_rotations(between, Slerp([0, 1], ends)([0, 0.3, 1]))
    assert_allclose(np.linalg.norm(between.numpy(), axis=0), 1, 1e-14)
    jc.backward(between.w)
    assert np.isfinite(a.grad.numpy()).all()


def test_a_transform_comes_apart_and_together(t):
    affine = np.random.default_rng(1).normal(size=(20, 4, 4))
    affine[:, 3] = 0, 0, 0, 1
    matrix = t.Matrix4f64(np.moveaxis(affine, 0, -1))
    scale, rotation, shift = jc.transform_decompose(matrix)
    assert_allclose(matrices(jc.transform_compose(scale, rotation, shift)), affine, atol=1e-12)
    signs = np.sign(np.linalg.det(affine))[:, None, None]
    want = [linalg.polar(each[:3, :3])[1] for each in affine]
    assert_allclose(matrices(scale) * signs, want, atol=1e-12)


def test_directions_their_angles_and_their_harmonics(t):
    theta, phi = np.array([[1e-9, 1, 3], [0.2, -2, 4]])
    d = jc.sphdir(t.Float64(theta), t.Float64(phi))
    assert_allclose(jc.unit_angle(d, t.Array3f64(0, 0, 1)).numpy(), theta, 1e-12)
    want = []
    for band in range(6):
        for m in range(-band, band + 1):
            y = special.sph_harm_y(band, abs(m), theta, phi) * (2**0.5 if m else 1)
            want.append(y.imag if m < 0 else y.real)
    assert_allclose(t.ArrayXf64(jc.sh_eval(d, 5)).numpy(), want, atol=1e-8)


def test_parts_of_complex_numbers_and_matrices(t):
    z, m = t.Complex2f64(3, -4), t.Matrix2f(1, 2, 3, 4)
    assert (jc.conj(z).item(), jc.real(z)[0], jc.imag(z)[0]) == (3 + 4j, 3, -4)
    assert jc.allclose([jc.arg(z), jc.arg(t.Float64(-1))], [np.angle(3 - 4j), np.pi])
    part = jc.real(z)
    part += 1
    assert z.item() == 3 - 4j
    assert jc.frob(m)[0] == 30 and jc.abs_dot(m[0], -m[1])[0] == 11
    assert matrices(jc.diag(jc.diag(m))).tolist() == [[[1, 0], [0, 4]]]
    assert matrices(jc.identity(t.Matrix2f, 2)).tolist() == [[[1, 0], [0, 1]]] * 2
    assert jc.identity(t.Quaternion4f).numpy().ravel().tolist() == [0, 0, 0, 1]


def test_integers_and_python_numbers_count_as_floats(t):
    expected = Rotation.from_rotvec([0, 0, 1]).as_quat()[:, None]
    for axis in [0, 0, 1], t.Array3i(0, 0, 1):
        assert_allclose(jc.rotate(t.Quaternion4f, axis, 1), expected, rtol=1e-6)
        harmonics = np.ravel(jc.sh_eval(axis, 1))
        assert_allclose(harmonics, [0.2820948, 0, 0.4886025, 0], rtol=1e-6)
    assert_allclose(jc.euler_to_quat(t.Array3i(0, 0, 1)), expected, rtol=1e-6)
    assert jc.rotate(t.Quaternion4f64, t.Array3f(0, 0, 1), 1).w[0] == np.cos(0.5)
    with pytest.raises(TypeError, match="3 x 3 or 4 x 4"):
        jc.rotate(t.Matrix2f, [1, 0, 0], 1)
    with pytest.raises(TypeError, match="expected a quaternion, got Array3f"):
        jc.quat_apply(t.Array3f(1), t.Array3f(1))


@pytest.mark.parametrize(("kind", "scale"), [("f", 1e20), ("f", 1e-20), ("f16", 300)])
def test_the_polar_decomposition_at_any_scale(t, kind, scale):
    matrix = np.array([[2.0, 1], [-1, 3]]) * scale
    found = jc.polar_decomp(getattr(t, f"Matrix2{kind}")(matrix.tolist()), 4)
    for factor, expected in zip(found, linalg.polar(matrix)):
        assert_allclose(factor.numpy()[..., 0], expected, rtol=2e-3)


def test_the_polar_decomposition_of_a_nearly_flat_matrix(t):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(3, 3)))
    rotation, stretch = jc.polar_decomp(t.Matrix3f64((u * [1, 1e-10, 1e-11] @ vt).tolist()))
    assert_allclose(rotation.numpy()[..., 0], u @ vt, atol=1e-5)
    assert_allclose(stretch.numpy(), stretch.T.numpy(), atol=1e-14)
