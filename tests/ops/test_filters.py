"""Resampling against Pillow, and convolution against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy import ndimage

import jitcore as jc

IMAGE = np.random.default_rng(0).random((13, 9), np.float32)
FILTERS = {"box": "BOX", "linear": "BILINEAR", "cubic": "BICUBIC", "lanczos": "LANCZOS"}


@pytest.mark.parametrize("name", FILTERS)
def test_resampling_is_pillows(t, name):
    want = Image.fromarray(IMAGE).resize((20, 4), Image.Resampling[FILTERS[name]])
    assert_allclose(jc.resample(t.TensorXf(IMAGE), (4, 20), filter=name).numpy(), want, atol=1e-6)


@pytest.mark.parametrize("boundary", ["zero", "nearest", "wrap", "reflect", "mirror"])
def test_convolution_is_scipys_even_with_a_filter_longer_than_the_axis(t, boundary):
    weights = np.arange(21.0) - 4
    want = ndimage.convolve1d(IMAGE, weights, 1, mode=boundary.replace("zero", "constant"))
    got = jc.convolve(t.TensorXf(IMAGE), weights, axis=1, boundary=boundary)
    assert_allclose(got.numpy(), want, atol=1e-4)


def test_a_blur_keeps_a_constant_and_has_derivatives(t):
    jc.enable_grad(x := t.Float(3, 3, 3, 3))
    assert jc.allclose(jc.convolve(x, "gaussian", 2, normalize=True), 3)
    jc.backward(jc.convolve(x, [1, 2])[0:3])
    assert list(x.grad) == [3, 3, 1, 0]
    assert list(jc.resample(t.UInt8(0, 0, 255, 255), (8,)))[::7] == [0, 255]
    assert list(jc.convolve(t.Float(np.inf, 1, 2), [0, 1, 0])) == [np.inf, 1, 2]
    with pytest.raises(ValueError, match="needs a positive filter_radius"):
        jc.convolve(x, abs)


def test_the_weights_of_a_convolution_have_a_derivative_even_where_they_are_zero(t):
    weights = t.Float(0, 2, 3)
    jc.enable_grad(weights)
    jc.backward(jc.convolve(t.Float(1, 2, 4), weights))
    assert list(weights.grad) == [6, 7, 3]


def test_long_integers_are_filtered_exactly(t):
    assert list(jc.convolve(t.Int(2**24 + 1, 2), [1, 1])) == [2**24 + 1, 2**24 + 3]


def test_senseless_sizes_and_radii_are_refused(t):
    x = t.Float(1, 2, 3)
    for call in (
        lambda: jc.resample(x, (2.5,)),
        lambda: jc.resample(x, (2,), filter="linear", filter_radius=3),
        lambda: jc.convolve(x, []),
        lambda: jc.convolve(x, "gaussian", 0),
    ):
        with pytest.raises(ValueError, match=r"sizes|radius"):
            call()


def test_a_filter_or_a_radius_that_would_lose_a_derivative_is_refused(t):
    jc.enable_grad(x := t.Float(0, 1, 0), width := t.Float(1))
    for arguments in ("gaussian", width), ("box", width[0]), (lambda d: jc.exp(-d / width), 1):
        with pytest.raises(TypeError, match="carry no derivatives"):
            jc.convolve(x, *arguments)
