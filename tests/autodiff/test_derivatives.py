"""The element-wise rules."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore.autodiff import derivatives, traversal
from jitcore.ir.ops import Op

from .support import check_derivatives, check_second_derivatives, leaf, noise, read

UNARY = [
    "abs", "sqrt", "cbrt", "rcp", "rsqrt", "square", "exp", "exp2", "log", "log2", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh", "erf", "erfinv",
    "lgamma", "safe_sqrt", "safe_acos", "safe_asin", "floor", "ceil", "round", "trunc",
]  # fmt: skip
BINARY = ["minimum", "maximum", "fmin", "fmax", "copysign", "hypot", "atan2"]


def unary(x):
    return [-x, jc.acosh(x + 1), jc.cbrt(-x), *(getattr(jc, name)(x) for name in UNARY)]


def binary(x, y):
    arithmetic = [x + y, x - y, x * y, x / y, x % y, x // y, abs(x) ** y, jc.fma(x, y, x)]
    chosen = [jc.select(x > 0, x, y), jc.clip(x, -0.5, y), jc.lerp(x, y, x)]
    return [*arithmetic, *chosen, *(getattr(jc, name)(x, y) for name in BINARY)]


def test_every_op_that_computes_floats_has_a_rule():
    no_values = {Op.MEMORY, Op.OPEN, Op.SIZE, Op.AFTER, Op.SCOPE, Op.STORE, Op.COMMIT, Op.CHECK}
    constants = {Op.LITERAL, Op.ARGUMENT, Op.LANE, Op.ACTIVE, Op.LOAD, Op.UNIFORM}
    refused = {Op.REDUCE_AXIS, Op.UPDATE, Op.INPUT, Op.CALL_WRITES, Op.UNIT, Op.CHOOSE}
    floats = {op for op in Op if "f" in op.kinds and not op.comparison}
    floats -= {op for op in Op if op.lower or op.routine}
    assert floats - no_values - constants - refused <= traversal.RULES.keys()
    for op, rules in derivatives.DERIVATIVES.items():
        assert len(rules) == len(op.operands) or op in (Op.PIN, Op.PARAM)


def test_unary_functions(t):
    check_derivatives(t, unary, noise(0, 9, low=0.1, high=0.9))


def test_binary_functions(t):
    check_derivatives(t, binary, noise(1, 11), noise(2, 11) * 2)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_second_derivatives(t):
    check_second_derivatives(t, unary, noise(0, 9, low=0.2, high=0.8))
    check_second_derivatives(t, binary, noise(1, 11), noise(2, 11) * 2)


def test_an_operand_of_width_one_gets_the_sum_over_the_lanes(t):
    check_derivatives(t, lambda x, s: [x * jc.exp(s), x + s, s * s], noise(3, 7), [0.3])


def test_digamma_on_both_sides_of_zero(t):
    points = np.array([-7.3, -0.5, -0.01, 1e-3, 0.5, 1, 4, 30, 1e6])
    x = leaf(t.Float64, points)
    jc.backward(jc.lgamma(x))
    assert_allclose(x.grad.numpy(), scipy.special.digamma(points), rtol=1e-12)


def test_powers_of_zero_and_of_negative_bases(t):
    base, exponent = leaf(t.Float, 0, 0, 0, -2, -2), leaf(t.Float, 0, 1, 2.5, 3, -2)
    jc.backward(base**exponent)
    by_base, by_exponent = read([base.grad, exponent.grad])
    assert_allclose(by_base, [0, 1, 0, 12, 0.25], rtol=1e-6)
    assert_array_equal(by_exponent, [0, 0, 0, np.nan, np.nan])


DISCARDING = {
    "select": lambda x: jc.select(x > 0, jc.sqrt(x), 0),
    "else": lambda x: jc.select(x <= 0, 0 * x, jc.sqrt(x)),
    "nested": lambda x: jc.select(x > -0.5, jc.select(x > 0, jc.exp(jc.log(x) / 2), 1), 2),
    "guarded operand": lambda x: jc.sqrt(jc.select(x > 0, x, 0)),
    "maximum": lambda x: jc.sqrt(jc.maximum(x, 0)),
    "gather": lambda x: jc.gather(type(x), jc.sqrt(x), jc.arange(jc.uint32_array_t(x), 3), x > 0),
    "sum": lambda x: jc.select(x > 0, jc.sum(jc.select(x > 0, jc.sqrt(x), 0)), 0),
}


@pytest.mark.parametrize("name", DISCARDING)
def test_a_discarded_lane_contributes_zero(t, name):
    x = leaf(t.Float, -1, 0, 4)
    y = DISCARDING[name](x)
    jc.forward(x, flags=jc.ADFlag.ClearVertices)
    tangent = y.grad
    jc.backward(y)
    assert_allclose(read([tangent, x.grad]), [[0, 0, 0.25]] * 2, rtol=1e-6)


def test_a_discarded_lane_does_not_spoil_a_shared_parameter(t):
    scale, x = leaf(t.Float, 1), t.Float(np.nan, 0, 4)
    jc.backward(jc.select(x > 0, jc.sqrt(x * scale), 0))
    assert scale.grad.item() == 1


def test_genuine_infinities_and_nans_stay(t):
    x, y = leaf(t.Float, -1, 0, 4), leaf(t.Float, 0, 4)
    jc.backward(jc.sqrt(x))
    jc.backward(jc.sqrt(y) ** 2)
    assert_array_equal(x.grad.numpy(), [np.nan, np.inf, 0.25])
    assert_array_equal(y.grad.numpy(), [np.nan, 1])


def test_a_second_derivative_survives_where_the_first_is_zero(t):
    x = leaf(t.Float, 0, 1)
    jc.backward(jc.sin(x) ** 2, create_graph=True)
    slope = x.grad
    jc.clear_grad(x)
    jc.backward(slope)
    assert_allclose(x.grad.numpy(), 2 * np.cos([0, 2]), rtol=1e-5)


def test_casts_between_float_types_pass_derivatives_and_others_stop_them(t):
    x = leaf(t.Float, 1.5, 2.5)
    assert not jc.grad_enabled(t.Float(t.Int32(x)), jc.reinterpret_array(t.UInt32, x), x > 0)
    jc.backward(t.Float64(t.Float16(x)) ** 2)
    assert type(x.grad) is t.Float
    assert_array_equal(x.grad.numpy(), [3, 5])


def test_half_gradients_round_once(t):
    x = leaf(t.Float16, 1, 1)
    jc.backward(x * 2048)
    for _ in range(4):
        jc.backward(x * 1)
    assert type(x.grad) is t.Float16
    assert_array_equal(x.grad.numpy(), [2052, 2052])


def test_the_masks_of_discarded_lanes_cost_the_same_after_a_chain_of_any_length(t, launches):
    def operations(steps, is_masked):
        jc.enable_grad(x := t.Float(0.5, -1), y := t.Float(2, 3))
        a, b = x, y
        for _ in range(steps):
            a, b = a * b, a - b
        jc.backward(jc.select(x > 0, a, 0) + jc.select(y > 2, b, 0) if is_masked else a + b)
        jc.eval(x.grad)
        return launches()[-1]["operation_count"]

    assert operations(20, True) < operations(20, False) + 30
