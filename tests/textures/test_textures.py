"""Textures against SciPy's splines."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import jitcore as jc
from jitcore import FilterMode, WrapMode

MODES = {WrapMode.Repeat: "wrap", WrapMode.Clamp: "edge", WrapMode.Mirror: "symmetric"}


def sample(texels, points, order, wrap=WrapMode.Clamp):
    sizes, margin = np.array(texels.shape[:-1])[:, None], 12
    where = points[::-1] * sizes - 0.5 + margin
    padded = [np.pad(channel, margin, MODES[wrap]) for channel in np.moveaxis(texels, -1, 0)]
    return np.array(
        [ndimage.map_coordinates(c, where, order=order, prefilter=False) for c in padded]
    )


@pytest.mark.parametrize("wrap", WrapMode)
@pytest.mark.parametrize("shape", [(5, 3), (3, 4, 2), (2, 3, 4, 1)])
def test_filters_and_wrap_modes(t, launches, shape, wrap):
    random, dimension = np.random.default_rng(0), len(shape) - 1
    texels, points = random.random(shape), random.uniform(-1.2, 2.2, (dimension, 40))
    kind, pos = getattr(t, f"Texture{dimension}f"), t.ArrayXf(points)
    linear = kind(t.TensorXf(texels), wrap_mode=wrap)
    nearest = kind(t.TensorXf(texels), False, False, FilterMode.Nearest, wrap)
    results = {0: nearest.eval(pos), 1: linear.eval(pos), 3: linear.eval_cubic(pos)}
    jc.eval(results)
    assert len(launches()) == 1
    for order, result in results.items():
        assert_allclose(result.numpy(), sample(texels, points, order, wrap), atol=1e-5)


def test_cubic_derivatives_match_differences(t):
    random = np.random.default_rng(1)
    texels, points = random.random((3, 5, 2)), random.random((2, 6))
    _, gradients, hessians = t.Texture2f(texels).eval_cubic_hessian(t.Array2f(points))
    jc.eval(gradients, hessians)
    steps = 1e-4 * np.eye(2)[..., None]

    def slopes(function, at):
        return np.stack([(function(at + h) - function(at - h)) / 2e-4 for h in steps], 1)

    def gradient(at):
        return slopes(lambda p: sample(texels, p, 3), at)

    assert_allclose(np.array([x.numpy() for x in gradients]), gradient(points), atol=1e-3)
    assert_allclose(np.array([x.numpy() for x in hessians]), slopes(gradient, points), atol=1e-2)


def test_fetch_masks_and_wild_positions(t):
    texture = t.Texture2f(np.arange(12).reshape(2, 3, 2))
    assert [texel.x[0] for texel in texture.eval_fetch([0.4, 0.6])] == [0, 2, 6, 8]
    pos = t.Array2f([np.nan, 1e30, -1e30], 0)
    assert list(texture.eval(pos, t.Bool(False, True, True)).y) == [0, 5, 1]
    assert type(texture.eval(t.Array2f16(0.5))) is t.Array2f16
    assert_array_equal(texture.wrap(t.Array2i(-1, 7)), [[0], [1]])


def test_texels_can_be_replaced_and_written(t):
    texture = t.Texture2f([1, 2], 1, writable=True)
    texture.set_value(t.Float(1, 3))
    assert texture.eval(0.5)[0][0] == 2
    texture.write(t.Array2u(1, 0), [5])
    assert list(texture.value()) == [1, 5]
    with pytest.raises(IndexError):
        texture.write(t.Array2u(2, 0), [5])
    source = t.TensorXf(np.ones((2, 2, 3)))
    texture.set_tensor(source)
    source *= 2
    assert (texture.shape, texture.channel_count()) == ((2, 2, 3), 3)
    assert_array_equal(texture.eval(0.5), [[1]] * 3)
    with pytest.raises(ValueError, match=r"\(height, width, channels\).*\(2, 2\)"):
        texture.set_tensor(np.ones((2, 2)))
    with pytest.raises(ValueError, match="2 elements"):
        texture.set_value(t.Float(1, 2))


def test_derivatives_reach_texels_and_positions(t):
    texels, pos = t.TensorXf([[1], [3], [7], [8]]), t.Float(0.4375)
    jc.enable_grad(texels, pos)
    jc.backward(t.Texture1f(texels).eval(pos).x)
    assert_array_equal(texels.grad, [[0], [0.75], [0.25], [0]])
    assert pos.grad[0] == 16


def test_a_texture_takes_gradients_and_labels_like_any_tree(t):
    texture = t.Texture1f(t.TensorXf([[1], [3]]))
    jc.enable_grad(texture)
    jc.set_grad(texture, 2)
    jc.accum_grad(texture, texture)
    assert list(jc.grad(texture).value()) == [3, 5]
    jc.set_label(texture, "image")
    assert texture.tensor().label == "image_0"


def test_a_texture_is_sampled_inside_a_loop(t):
    texture = t.Texture1f(t.TensorXf([[1], [3]]))

    def body(x, total, texture):
        return x + 0.25, total + texture.eval(x).x, texture

    state = t.Float(0.25, 0.75), t.Float(0), texture
    assert list(jc.while_loop(state, lambda x, *_: x < 1, body)[1]) == [6, 3]


def test_positions_far_outside_a_clamped_texture_give_its_edges(t):
    texture, far = t.Texture1f(t.TensorXf([[1], [2], [4]])), t.Float(1e12, -1e12, np.inf, -np.inf)
    for result in texture.eval(far), texture.eval_cubic(far), *texture.eval_fetch(far):
        assert_allclose(result[0].numpy(), [4, 1, 4, 1], rtol=1e-6)


@pytest.mark.parametrize("srgb", [False, True])
def test_bytes_are_decoded_before_they_are_blended(t, srgb):
    stored = np.uint8([[0, 50, 100, 150, 5], [200, 250, 255, 20, 90]])
    linear = stored / 255
    if srgb:
        curved = np.where(linear <= 0.04045, linear / 12.92, ((linear + 0.055) / 1.055) ** 2.4)
        linear = np.where(np.arange(5) == 3, linear, curved)
    texture = pickle.loads(pickle.dumps(t.Texture1f8u(t.TensorXu8(stored), srgb=srgb)))
    assert texture.srgb() is srgb
    assert_allclose(texture.eval([0.4]).numpy()[:, 0], [0.7, 0.3] @ linear, rtol=1e-5)
    written = t.Texture1f8u((2,), 5, writable=True, srgb=srgb)
    written.write([t.UInt(0, 1)], t.ArrayXf(linear.T))
    assert_array_equal(written.tensor(), stored)
    with pytest.raises(TypeError, match="0 to 255"):
        written.set_tensor(linear)
