"""Encodings as layers. `tests/tcnn` compares their values with those of tiny-cuda-nn."""

import pickle

import numpy as np
import pytest
from scipy.special import sph_harm_y

import jitcore as jc
from jitcore import nn
from jitcore.nn import special_function_unit
from jitcore.opt import Adam


def test_spherical_harmonics_of_a_high_degree_are_scipys(t):
    v = np.random.default_rng(0).normal(size=(3, 5))
    x, y, z = v = v / np.linalg.norm(v, axis=0)
    wanted = []
    for band in range(10):
        for m in range(-band, band + 1):
            value = sph_harm_y(band, abs(m), np.arccos(z), np.arctan2(y, x)) * (2**0.5 if m else 1)
            wanted.append(value.imag if m < 0 else value.real)
    got = nn.SphericalHarmonics(10)(t.TensorXf((v + 1) / 2))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("bins", [1, 3, 5])
def test_a_blob_has_mass_1_and_wraps_around(t, bins):
    y = nn.OneBlob(bins)(t.TensorXf([[0, 1, 0.5, 0.123]])).numpy()
    np.testing.assert_allclose(y.sum(0), 1, atol=1e-6)
    np.testing.assert_allclose(y[:, 0], y[:, 1], atol=1e-6)
    assert y[:, 2].argmax() == bins // 2


def test_a_tensor_may_have_more_features_than_a_vector(t):
    if t.name != "reference":
        pytest.skip("slow to compile")
    y = nn.TriangleWave(2)(t.TensorXf(np.zeros((520, 2, 3))))
    assert y.shape == (1040, 2, 3) and y[-2:, 0, 0].numpy().tolist() == [1, 0]


def test_a_composite_network_trains_is_saved_and_runs_in_a_loop(t, tmp_path):
    grid = nn.Grid(type="dense", n_levels=1, base_resolution=4, interpolation="smoothstep")
    encoding = nn.Composite((range(1), grid), (range(1, 2), nn.Frequency(1)))
    described = nn.Sequential(encoding, nn.Linear(-1, 1), nn.SiLU())
    with pytest.raises(RuntimeError, match="no table yet"):
        described(nn.CoopVec(t.Float(0), 0))
    net = nn.pack(described.alloc(t.TensorXf))
    assert list(net) == ["layers.0.layers.0.data", "weights"]
    x, adam = jc.linspace(t.Float, 0, 1, 9), Adam(0.05, net)
    for _ in range(30):
        jc.backward(loss := jc.mean(jc.square(net(nn.CoopVec(x, 0.5))[0] - x)))
        adam.step()
    assert loss.item() < 0.02

    net.save(path := tmp_path / "net.safetensors")
    other = pickle.loads(pickle.dumps(described.alloc(t.TensorXf).load(path)))
    state = t.UInt32(0), x
    _, y = jc.while_loop(
        state, lambda i, y: i < 1, lambda i, y: (i + 1, other(nn.CoopVec(y, 0.5))[0])
    )
    np.testing.assert_allclose(y, net(nn.CoopVec(x, 0.5))[0].numpy(), atol=1e-6)


def test_parts_that_do_not_fit_are_refused(t):
    x, first = nn.CoopVec(t.Float(0), 1), (range(1), nn.Frequency(1))
    with pytest.raises(ValueError, match="exceed the 2 inputs"):
        nn.Composite((range(1, 3), nn.Sine()))(x)
    with pytest.raises(ValueError, match=r"equally many features, got \[2, 1\]"):
        nn.Composite(first, (range(1), nn.Sine()), reduction="Sum")(x)
    with pytest.raises(ValueError, match="parts such as"):
        nn.Composite((3, nn.Sine()))
    with pytest.raises(ValueError, match="3 inputs, got 2"):
        nn.SphericalHarmonics()(x)


def test_powers_are_within_a_bit_of_the_exact_ones():
    x = np.arange(-300, 300) / 256
    got = [special_function_unit.exp2(each) for each in x]
    np.testing.assert_allclose(got, np.exp2(x), rtol=1.3 * 2**-23)
