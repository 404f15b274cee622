"""Derivatives at the ends of the range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jitcore as jc
from jitcore import coop

from .support import check_derivatives, check_second_derivatives, leaf, noise, read

X = np.array([-800, -150, -95, -80, -60, -20, -9.5, -1, 0, 0.5, 6, 20, 60, 80, 95, 800])


def bell(x):
    return expit(x) * expit(-x)


def both_modes(f, x):
    return [jc.value_and_grad(f)(x)[1], jc.jvp(f, (x,), (1,))[1]]


EXACT = {
    "tanh": (jc.tanh, 4 * bell(2 * X)),
    "logistic": (lambda x: 1 / (1 + jc.exp(-x)), bell(X)),
    "rcp": (lambda x: jc.rcp(jc.exp(-x) + 1), bell(X)),
    "softplus": (lambda x: jc.log(1 + jc.exp(x)), expit(X)),
    "softplus in base 2": (lambda x: jc.log2(1 + jc.exp2(x)), expit(X * np.log(2))),
    "growth": (lambda x: 5 / (1 + 3 * jc.exp(-x)), 5 * bell(X - np.log(3))),
    "swish": (lambda x: x / (1 + jc.exp(-x)), expit(X) + X * bell(X)),
}
FINITE = {
    "power": (lambda x: (1 + jc.exp(-x)) ** -1, bell(X)),
    "squared": (lambda x: 1 / (1 + jc.exp(-x)) ** 2, 2 * expit(X) * bell(X)),
    "power of e": (lambda x: 1 / (1 + np.e**-x), bell(X)),
    "sech": (lambda x: 1 / jc.cosh(x), -np.tanh(X) * 2 * np.sqrt(bell(2 * X))),
    "gumbel": (lambda x: jc.exp(-jc.exp(x)), -np.exp(X - np.exp(np.minimum(X, 99)))),
    "gudermann": (lambda x: jc.atan(jc.exp(x)), np.sqrt(bell(2 * X))),
    "rsqrt": (lambda x: jc.rsqrt(1 + jc.exp(x)), -0.5 * np.sqrt(expit(-X)) * expit(X)),
}  # fmt: skip


def test_saturating_functions(t):
    for cases, floor in (EXACT, 1e-36), (FINITE, 1e-12):
        found = [both_modes(f, t.Float(X)) for f, _ in cases.values()]
        jc.eval(found)
        for (name, (_, wanted)), slopes in zip(cases.items(), found):
            assert_allclose(read(slopes), [wanted] * 2, 2e-5, floor, err_msg=name)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("kind", "rtol", "atol"), [("Float16", 1e-2, 2e-4), ("Float64", 1e-9, 1e-90)]
)
def test_other_types_and_vectors(t, kind, rtol, atol, vector):
    for name, (f, wanted) in EXACT.items():
        g = (lambda x, f=f: f(coop.CoopVec(x, x))[1]) if vector else f
        slopes = read(both_modes(g, getattr(t, kind)(X)))
        assert_allclose(slopes, [wanted] * 2, rtol, atol, err_msg=name)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_an_exponential_over_one_plus_itself(t):
    x = X[X < 88]
    for f in lambda x: jc.exp(x) / (1 + jc.exp(x)), lambda x: (e := jc.exp(x)) / (e + 1):
        assert_allclose(read(both_modes(f, t.Float(x))), [bell(x)] * 2, 1e-5, 1e-36)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_shortcuts_agree_with_differences_to_the_second_order(t):
    def functions(x):
        return [f(x) for f, _ in (EXACT | FINITE).values()] + [jc.exp(x) / (2 + jc.exp(x))]

    check_derivatives(t, functions, noise(0, 5) * 3)
    check_second_derivatives(t, functions, noise(1, 5) * 3)
    curvature = both_modes(lambda x: both_modes(EXACT["logistic"][0], x)[0], t.Float(X))
    assert_allclose(read(curvature), [-bell(X) * np.tanh(X / 2)] * 2, atol=1e-6)
    curvature = both_modes(lambda x: both_modes(jc.tanh, x)[0], t.Float(X))
    assert_allclose(read(curvature), [-8 * bell(2 * X) * np.tanh(X)] * 2, 2e-5, 1e-36)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_no_shortcut_passes_a_value_whose_derivative_is_asked_for(t):
    x = leaf(t.Float, 0)
    e = jc.exp(x)
    y = 1 / (1 + e)
    y.grad = 1
    assert_array_equal(read(jc.backward_to(e, x, flags=jc.ADFlag.ClearVertices)), [[-0.25]] * 2)
    x.grad, e.grad = 1, 1
    assert jc.forward_to(y).item() == -0.5


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_same_in_a_backward_pass_whose_derivative_is_kept(t):
    for f, wanted in [*EXACT.values(), *FINITE.values()] * 2:
        y = f(x := leaf(t.Float, X))
        for _ in range(16):
            y = -y
        jc.backward(y)
        assert_allclose(x.grad.numpy(), wanted, 2e-5, 1e-12)


def test_the_logistic_function_in_a_loop(t):
    def f(x):
        body = lambda k, y: (k + 1, y + 1 / (1 + jc.exp(-x * t.Float(k))))  # noqa: E731
        return jc.while_loop((t.UInt32(0), t.Float(0)), lambda k, y: k < 2, body)[1]

    assert_allclose(read(both_modes(f, t.Float(X))), [bell(X)] * 2, 1e-5, 1e-36)


LENGTHS = {
    "nested": lambda t, a, b: jc.norm(t.Array3f(a, b, 0)),
    "written out": lambda t, a, b: jc.sqrt(a * a + b**2),
    "fused": lambda t, a, b: jc.sqrt(jc.fma(a, a, (b - 0) * (b - 0))),
    "weighted": lambda t, a, b: jc.sqrt(4 * a * a + 4 * (b * b)) / 2,
    "as a power": lambda t, a, b: (a * a + b * b) ** 0.5,
    "hypot": lambda t, a, b: jc.hypot(a, b),
    "dot": lambda t, a, b: jc.sqrt(jc.dot(v := t.Array2f(a, b), v)),
    "columns": lambda t, a, b: jc.norm(jc.stack([a, b]), axis=0).array,
    "rows": lambda t, a, b: jc.norm(jc.stack([a, b], axis=1), axis=1).array,
    "long rows": lambda t, a, b: jc.norm(jc.pad(jc.stack([a, b], 1), ((0, 0), (0, 300))), 1).array,
    "mean": lambda t, a, b: jc.sqrt(2 * jc.mean(jc.square(jc.stack([a, b])), axis=0)).array,
    "vector": lambda t, a, b: jc.sqrt(sum(jc.square(coop.CoopVec(a, b)))),
    "complex": lambda t, a, b: abs(t.Complex2f(a, b)),
    "quaternion": lambda t, a, b: abs(t.Quaternion4f(a, b, 0, 0)),
}


@pytest.mark.parametrize("t", ["reference"], indirect=True)
@pytest.mark.parametrize("name", LENGTHS)
def test_the_length_of_a_zero_vector_has_the_slope_zero(t, name):
    def f(a):
        return LENGTHS[name](t, a, a * (4 / 3))

    assert_allclose(read(both_modes(f, t.Float(0, 3))), [[0, 5 / 3]] * 2, 1e-6)
    assert np.isfinite(read(both_modes(lambda a: both_modes(f, a)[0], t.Float(0, 3)))).all()


def test_the_norm_of_all_lanes_and_poles_that_stay(t):
    assert not jc.value_and_grad(jc.norm)(t.Float(0, 0))[1].numpy().any()
    assert not np.any(read(jc.value_and_grad(lambda x: jc.sqrt(x @ x))(t.TensorXf([0, 0])))[1])
    assert_array_equal(read(both_modes(lambda x: jc.sqrt(1 - x * x), t.Float(1))), [[-np.inf]] * 2)
    assert np.isnan(read(both_modes(lambda x: 1 / (1 / x), t.Float(0)))).all()


FAR = [
    (lambda x: jc.atan(x * 1e21) * 1e21, 1, 1),
    (lambda x: jc.rsqrt(x * x) * 1e-15, 1e-15, -1e15),
    (lambda x: jc.rsqrt(x * x) * 1e16, 1e16, -1e-16),
    (lambda x: jc.atan2(x, x * 0), 0, 0),
    (lambda x: jc.atan2(x, np.inf), 1, 0),
    (lambda x: jc.hypot(x, 1), -np.inf, -1),
    (lambda x: np.inf**x, -1, 0),
    (lambda x: 1 / jc.exp(x), -60, -np.exp(60)),
]


def test_no_slope_leaves_the_range_before_its_result(t):
    found = [both_modes(f, jc.opaque(t.Float, x, 2)) for f, x, _ in FAR]
    jc.eval(found)
    assert_allclose([read(pair) for pair in found], [np.full((2, 2), y) for *_, y in FAR], 1e-5)
