"""Expressions on which the GPU's assembler takes a wrong shortcut, unless it is kept from it."""

import numpy as np
import pytest

import jitcore as jc
from jitcore.coop import CoopVec

TINY = 2.0**-149


def mask(t):
    return t.Bool(True, False)


def either(t, dtype, a, b):
    return jc.select(mask(t), dtype(a), dtype(b))


def either_vector(t, step=lambda x: x):
    return jc.select(mask(t), step(CoopVec(t.Float(TINY), 0)), CoopVec(t.Float(0), 0))


def left_over(t, same=lambda x: x):
    x = t.UInt32(3, 4)
    return jc.trunc(jc.reinterpret_array(t.Float, jc.select(mask(t), same(x + 1) - x, 0)))


def by_way_of_a_float(x):
    negated = -jc.reinterpret_array(jc.float32_array_t(x), x)
    return jc.reinterpret_array(type(x), -negated)


def assigned_in_a_loop(t):
    state = t.UInt32(0), t.Float(0)
    trips = t.UInt32(1, 0)
    return jc.while_loop(state, lambda i, x: i < trips, lambda i, x: (i + 1, t.Float(TINY)))[1]


def products_of_opposites(t):
    a, b, c = (CoopVec(x, -x) for x in (t.Float16(2, 3), t.Float16(5, 7), t.Float16(1, 1)))
    return jc.select(mask(t), *jc.fma(a, b, c))


CASES = {
    "a negated half zero": (lambda t: -t.Float16(t.Int32(mask(t))), [-1.0, -0.0]),
    "a negated double zero": (lambda t: -t.Float64(t.Int32(mask(t))), [-1.0, -0.0]),
    "the bits 1 as a float": (lambda t: t.Float64(either(t, t.Float, TINY, 0)), [TINY, 0.0]),
    "the bits 1 as a half": (lambda t: jc.floor(either(t, t.Float16, 2.0**-24, 0)), [0.0, 0.0]),
    "the bits 1 from a loop": (lambda t: jc.trunc(assigned_in_a_loop(t)), [0.0, 0.0]),
    "the bits 1 in a vector": (lambda t: jc.trunc(either_vector(t))[0], [0.0, 0.0]),
    "the bits 1 from a vector": (lambda t: -either_vector(t)[0], [-TINY, -0.0]),
    "the bits 1 worked out": (lambda t: jc.floor(either_vector(t, abs)[0]), [0.0, 0.0]),
    "the bits 1 left over": (left_over, [0.0, 0.0]),
    "the bits 1 after a maximum": (lambda t: left_over(t, lambda x: jc.maximum(x, x)), [0.0, 0.0]),
    "the bits 1 after packing": (lambda t: left_over(t, lambda x: (~CoopVec(~x))[0]), [0.0, 0.0]),
    "the bits 1 after a float": (lambda t: left_over(t, by_way_of_a_float), [0.0, 0.0]),
    "all bits below zero": (lambda t: either(t, t.UInt32, 2**32 - 1, 0) < 0, [False, False]),
    "a choice shifted by 64": (lambda t: either(t, t.UInt64, 1, 2) << 64, [0, 0]),
    "a product shifted by 64": (lambda t: t.UInt64(27, 1) * 32 << 64, [0, 0]),
    "the size of NaN": (lambda t: abs(t.Float(np.nan, -1)) >= 0, [False, True]),
    "the size of NaN and -1": (lambda t: abs(t.Float(np.nan, -1)) > -1, [False, True]),
    "the size of the lowest Int32": (lambda t: abs(t.Int32(-(2**31), -1)) >= 0, [False, True]),
    "the size of the lowest Int64": (lambda t: abs(t.Int64(-(2**63), -1)) >= 0, [False, True]),
    "an unsigned size": (lambda t: t.Float(t.UInt32(abs(t.Int32(-(2**31), -1)))), [2.0**31, 1.0]),
    "an unsigned byte": (lambda t: t.Float64(t.UInt32(t.Int8(-1, 1) * 2)), [2.0**32 - 2, 2.0]),
    "products of opposites": (products_of_opposites, [11.0, 20.0]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_exact(t, name):
    compute, want = CASES[name]
    assert repr(compute(t).numpy().tolist()) == repr(want)  # Which tells the zeros apart.
