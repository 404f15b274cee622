"""Variances, medians, and reductions and scans by any op, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import ReduceOp

VALUES = np.random.default_rng(0).normal(size=(3, 5, 7))
UFUNCS = {ReduceOp.Add: np.add, ReduceOp.Mul: np.multiply, ReduceOp.Min: np.minimum}
UFUNCS |= {ReduceOp.Max: np.maximum, ReduceOp.And: np.bitwise_and, ReduceOp.Or: np.bitwise_or}


@pytest.mark.parametrize("axis", [None, 1, (0, 2)], ids=str)
def test_variances_and_medians_along_axes(t, axis):
    x = t.TensorXf64(VALUES + 1e6)
    assert_allclose(jc.var(x, axis, ddof=1).numpy(), VALUES.var(axis, ddof=1), 1e-8)
    assert_allclose(jc.std(x, axis, keepdims=True).numpy(), VALUES.std(axis, keepdims=True), 1e-8)
    assert_array_equal(jc.median(x, axis).numpy(), np.median(VALUES + 1e6, axis), strict=True)


def test_statistics_of_flat_and_nested_arrays(t):
    assert jc.var(t.UInt32(1, 3))[0] == 1 and jc.std(t.Float16(-6e4, 6e4))[0] == 6e4
    assert list(jc.var(t.Array2f([1, 2], 4))) == [2.25, 1]
    value, index = jc.median(t.Float(4, 1, 3, 2), return_index=True)
    assert (value[0], index[0]) == (2, 3) and np.isnan(jc.median(t.Float(1, np.nan, 2))[0])
    with pytest.raises(ValueError, match="expected elements"):
        jc.median(t.Float())


@pytest.mark.parametrize("op", UFUNCS, ids=lambda op: op.name)
def test_reductions_and_scans_by_any_op(t, op):
    values, ufunc = np.random.default_rng(1).integers(-99, 99, 150, np.int32) | 1, UFUNCS[op]
    x, blocks = t.Int32(values), np.array_split(values, range(20, 150, 20))

    def scan(row):
        return ufunc.accumulate(row, dtype=np.int32)

    assert jc.reduce(op, x)[0] == scan(values)[-1]
    assert jc.reduce(op, [x, 6])[0] == ufunc(values[0], 6)
    assert_array_equal(jc.prefix_reduce(op, x, exclusive=False).numpy(), scan(values))
    after = jc.prefix_reduce(op, x, reverse=True).numpy()
    assert_array_equal(ufunc(after, values), scan(values[::-1])[::-1])
    assert_array_equal(jc.block_reduce(op, x, 20).numpy(), [scan(row)[-1] for row in blocks])
    got = jc.block_prefix_reduce(op, x, 20, exclusive=False, reverse=True)
    assert_array_equal(got.numpy(), np.concatenate([scan(row[::-1])[::-1] for row in blocks]))
    first, second = jc.prefix_reduce(op, t.Array2i(x, 5))
    assert_array_equal([ufunc(first.numpy(), values), second.numpy()], [values, values])


def test_a_running_product_has_derivatives_at_zero(t):
    jc.enable_grad(x := t.Float(2, 0, 3, *[1] * 8))
    jc.backward(jc.sum(jc.prefix_reduce(ReduceOp.Mul, x, exclusive=False)))
    assert list(x.grad) == [1, 2 + 6 * 9, *[0] * 9]
    assert list(jc.block_prefix_sum(x[:5], 2)) == [0, 2, 0, 3, 0]


def test_ops_that_cannot_combine_are_refused(t):
    with pytest.raises(TypeError, match="need integers or Booleans, got Float32"):
        jc.reduce(ReduceOp.And, t.Float(1, 2))
    with pytest.raises(ValueError, match="combines elements"):
        jc.prefix_reduce(ReduceOp.Identity, t.Float(1, 2))


def test_statistics_of_components_in_a_symbolic_branch(t):
    data = np.float32([[3, 1, 2, 1], [1, 1, np.nan, 7], [2, 0, 5, 7], [9, 1, 4, 3]])
    spread, middle, index = jc.if_stmt(
        (t.Array4f(data),),
        t.Float(data[0]) > 0,
        lambda v: (jc.var(v), *jc.median(v, axis=0, return_index=True)),
        lambda v: (v.x, v.x, t.UInt(0)),
    )
    assert_allclose(spread, data.var(0), rtol=1e-6)
    assert_array_equal(middle, [2, 1, np.nan, 3])
    assert list(index) == [2, 0, 1, 3]
    assert type(jc.median(t.Array4f(data))) is t.Array4f
