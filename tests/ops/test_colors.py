"""Colour spaces, against the values that their definitions give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc


def test_the_srgb_curve_inverts_and_has_a_derivative_at_zero(t):
    jc.enable_grad(x := t.Float(-0.5, 0, 0.001, 0.5, 2))
    encoded = jc.linear_to_srgb(x, clip=False)
    assert_allclose(encoded.numpy(), [-0.735357, 0, 0.01292, 0.735357, 1.35326], 1e-5)
    assert_allclose(jc.srgb_to_linear(encoded).numpy(), [0, 0, 0.001, 0.5, 1], 1e-5)
    jc.backward(encoded)
    assert x.grad[1] == np.float32(12.92) and jc.srgb_to_linear(0.5) == pytest.approx(0.2140411)


def test_oklab_keeps_alpha_and_inverts(t):
    lab = jc.linear_srgb_to_oklab(t.Array4f(1, 0.5, 0.2, 0.3))
    assert_allclose(lab.numpy().ravel(), [0.842595, 0.0495245, 0.100651, 0.3], 1e-4)
    image = t.TensorXf64(np.random.default_rng(0).random((2, 5, 3)))
    assert jc.allclose(jc.oklab_to_linear_srgb(jc.linear_srgb_to_oklab(image)), image, 1e-12)
    with pytest.raises(ValueError, match=r"RGB or RGBA.*\(2, 5\)"):
        jc.linear_srgb_to_oklab(image[..., 0])


def test_the_derivative_of_oklab_is_finite_at_black(t):
    color = t.Array3f(0, 0, 0)
    jc.enable_grad(color)
    jc.backward(jc.linear_srgb_to_oklab(color))
    assert not color.grad.numpy().any()
