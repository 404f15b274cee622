"""Activations and wave encodings, with their derivatives."""

import numpy as np
import pytest
from scipy.special import expit

import jitcore as jc
from jitcore import nn


def bell(x):
    return expit(x) * expit(-x)


# Each layer with its value and two derivatives.
SMOOTH = {
    "sigmoid": (nn.Sigmoid(), expit, bell, lambda x: -bell(x) * np.tanh(x / 2)),
    "softplus": (nn.Softplus(), lambda x: np.logaddexp(0, x), expit, bell),
    "sharp softplus": (
        nn.Softplus(beta=4),
        lambda x: np.logaddexp(0, 4 * x) / 4,
        lambda x: expit(4 * x),
        lambda x: 4 * bell(4 * x),
    ),
    "squareplus": (
        nn.Squareplus(beta=2),
        lambda x: np.exp(np.arcsinh(x)) / 2,
        lambda x: expit(2 * np.arcsinh(x)),
        lambda x: (x * x + 1) ** -1.5 / 2,
    ),
    "tanh": (
        nn.Tanh(),
        np.tanh,
        lambda x: 4 * bell(2 * x),
        lambda x: -8 * bell(2 * x) * np.tanh(x),
    ),
}
EXTREMES = np.array([-np.inf, -60000, -200, -12, -2, -0.25, 0, 0.25, 2, 12, 200, 60000, np.inf])


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(("kind", "tolerance"), [("Float16", 3e-3), ("Float32", 1e-6)])
def test_values_and_two_derivatives_are_right_at_zero_and_at_extremes(t, name, kind, tolerance):
    layer, *formulas = SMOOTH[name]
    x = getattr(t, kind)(EXTREMES)
    jc.enable_grad(x)
    (y,) = layer(nn.CoopVec(x))
    jc.backward(y, create_graph=True)
    first = jc.grad(x)
    jc.clear_grad(x)
    jc.backward(first)
    results = y, first, jc.grad(x)
    jc.eval(results)
    for got, formula in zip(results, formulas):
        np.testing.assert_allclose(got, formula(EXTREMES), rtol=tolerance, atol=tolerance)


def test_tails_keep_their_relative_accuracy_and_nan_stays(t):
    x = np.array([-80, -30, -16, -10, -3])
    for name in "sigmoid", "softplus", "squareplus":
        layer, formula, *_ = SMOOTH[name]
        np.testing.assert_allclose(
            layer(t.TensorXf([*x, np.nan])), [*formula(x), np.nan], rtol=1e-6
        )


def test_the_other_element_wise_layers(t):
    x = np.array([[-2, 0, 0.5], [3, -1, 1]])
    cases = [
        (nn.ReLU(), np.maximum(x, 0)),
        (nn.LeakyReLU(), np.where(x < 0, x / 100, x)),
        (nn.LeakyReLU(t.Float(2)), np.where(x < 0, x * 2, x)),
        (nn.SiLU(), x * expit(x)),
        (nn.Sine(), np.sin(x)),
        (nn.Exp(), np.exp(x)),
        (nn.Exp2(), np.exp2(x)),
        (nn.ScaleAdd(2, t.Float(1)), 2 * x + 1),
        (nn.ScaleAdd(offset=3), x + 3),
        (nn.Cast(t.Float16), x),
    ]
    tensor = t.TensorXf(x)
    results = [(layer(tensor), layer(nn.CoopVec(tensor))) for layer, _ in cases]
    jc.eval(results)
    for (a, b), (_, want) in zip(results, cases):
        np.testing.assert_allclose([a.numpy(), b.numpy()], [want, want], rtol=1e-6)
    assert type(results[-1][0]) is t.TensorXf16 and results[-1][1].type is t.Float16


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.SinEncode, lambda y: y), (nn.TriEncode, lambda y: np.arcsin(y) * 2 / np.pi)],
)
@pytest.mark.parametrize(("suffix", "tolerance"), [("f16", 1e-3), ("f", 2e-6)])
def test_waves_are_right_in_high_octaves(t, layer, shape, suffix, tolerance):
    tensor = getattr(t, "TensorX" + suffix)
    x = tensor([[0.03, -0.4, 0.77], [0.5, 0, 3.3]])
    phases = [row * 2**i + i * 0.1 for row in x.numpy().astype(float) for i in range(9)]
    want = [shape(wave(2 * np.pi * phase)) for phase in phases for wave in (np.sin, np.cos)]
    got = layer(9, shift=0.1)(x)
    assert type(got) is tensor
    np.testing.assert_allclose(got, want, atol=tolerance)
    assert nn.Sequential(layer(3), nn.Linear()).alloc(tensor, 2).layers[1].config == (12, 12, True)


def test_waves_have_derivatives(t):
    x = t.Float(0.1, 0.3)
    jc.enable_grad(x)
    jc.backward(nn.SinEncode(2)(nn.CoopVec(x))[2] + nn.TriEncode(2)(nn.CoopVec(x))[3])
    want = 4 * np.pi * np.cos(4 * np.pi * x.numpy()) + [-8, 8]
    np.testing.assert_allclose(jc.grad(x), want, rtol=1e-5)
