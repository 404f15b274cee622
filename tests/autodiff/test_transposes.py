"""The rules of memory accesses and of what looks across lanes."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

from .support import check_derivatives, check_second_derivatives, leaf, noise, read


def moves(t):
    index, active = t.UInt32(3, 0, 3, 1, 4, 3), t.Bool(True, True, True, False, True, True)

    def written(op, where):
        def function(table, values):
            result = jc.sin(table)
            jc.scatter_reduce(op, result, values * values, where, active)
            return result

        return function

    def overwritten(table, values):
        result = table * table
        jc.scatter(result, jc.exp(values), t.UInt32(3, 0, 2, 2, 4, 1), active)
        jc.scatter(result, 7, t.UInt32(4))
        return result

    def one_value(table, values):
        result = jc.zeros(t.Float64, 5)
        jc.scatter_add(result, jc.sum(values) * jc.gather(t.Float64, table, 2), index)
        return result

    return {
        "gather": lambda table, values: jc.gather(t.Float64, table * table, index, active) * values,
        "one element": lambda table, values: jc.gather(t.Float64, table, 3) * values,
        "scatter": overwritten,
        "one value in all lanes": one_value,
        **{op: written(getattr(jc.ReduceOp, op), index) for op in ("Add", "Min", "Max")},
        "reductions": lambda a, b: [
            f(a) * f(b) for f in (jc.sum, jc.prod, jc.min, jc.max, jc.mean)
        ],
        "normalised": lambda a, b: b / jc.sum(jc.exp(a)) + jc.max(b),
    }


CASES = ["gather", "one element", "scatter", "one value in all lanes", "Add", "Min", "Max"]
CASES += ["reductions", "normalised"]


@pytest.mark.parametrize("name", CASES)
def test_first_derivatives(t, name):
    check_derivatives(t, moves(t)[name], noise(0, 5), noise(1, 6))


@pytest.mark.parametrize("t", ["reference"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(t, name):
    check_second_derivatives(t, moves(t)[name], noise(0, 5), noise(1, 6))


def test_scans(t):
    check_derivatives(t, lambda x: [jc.cumsum(x * x), jc.prefix_sum(x)], noise(2, 70))


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_tensors(t):
    def function(a, b):
        c = jc.concat([a, a * b], axis=0)
        c[1:3, ::2] = b[:, :2]
        reduced = [f(c, axis=0) for f in (jc.sum, jc.max, jc.prod)]
        return [*reduced, jc.transpose(c) * 2, jc.cumsum(c, axis=1)]

    check_derivatives(t, function, noise(3, 3, 4), noise(4, 1, 4))


def test_only_the_winner_of_a_collision_gets_the_gradient(t):
    values, index = leaf(t.Float, np.arange(1.0, 101)), jc.arange(t.UInt32, 100) % 3
    target = leaf(t.Float, 0, 0, 0, 9)
    result = t.Float(target)
    jc.scatter(result, values, index)
    jc.backward(result)
    winners = result.numpy()[:3]
    assert_array_equal(values.grad.numpy(), np.isin(np.arange(1, 101), winners))
    assert_array_equal(target.grad.numpy(), [0, 0, 0, 1])


def test_colliding_records_have_one_winner_each(t):
    values, target = leaf(t.Array2f, [1, 2, 3], [4, 5, 6]), jc.zeros(t.Float, 4)
    jc.scatter(target, values, t.UInt32(1, 0, 1))
    jc.backward(target)
    assert_array_equal(values.grad.numpy(), np.isin(values.numpy(), target.numpy()))


def test_the_loss_is_computed_along_with_the_gradient(t, launches):
    table = leaf(t.Float, 1, 2)
    loss = jc.sum(jc.gather(t.Float, table, t.UInt32(0, 1, 1)) ** 2)
    jc.backward(loss * 2)
    assert_array_equal(table.grad.numpy(), [4, 16])
    assert loss.item() == 9
    assert len(launches()) == 1


def test_a_scatter_by_multiplication_is_refused(t):
    target = jc.ones(t.Float, 2)
    jc.scatter_reduce(jc.ReduceOp.Mul, target, leaf(t.Float, 2, 3), t.UInt32(0, 0))
    with pytest.raises(RuntimeError, match="Mul has no derivative"):
        jc.backward(target)


def test_products_with_zeros_and_extrema_with_ties(t):
    one, two, ties = leaf(t.Float, 2, 0, 3), leaf(t.Float, 0, 5, 0), leaf(t.Float, 4, 1, 4)
    jc.backward(jc.prod(one) + jc.prod(two) + jc.max(ties))
    assert_array_equal(read(jc.grad([one, two, ties])), [[0, 6, 0], [0, 0, 0], [0.5, 0, 0.5]])


def test_a_scatter_does_not_keep_the_old_array_alive(t):
    array = leaf(t.Float, np.ones(8)) * 2
    jc.eval(array)
    old = weakref.ref(array._node)
    jc.scatter(array, leaf(t.Float, 1, 2), t.UInt32(3, 5))
    jc.eval(array)
    assert old() is None


def test_many_gathers_and_shared_parameters_take_one_wide_kernel(t, launches):
    table, scale = leaf(t.Float16, np.ones(16, np.float16)), leaf(t.Float, 0.5)
    lane, count = jc.arange(t.UInt32, 64), 150 if t.name == "reference" else 10
    total = sum(t.Float(jc.gather(t.Float16, table, (lane + i) % 16)) for i in range(count))
    jc.backward(jc.mean(total * (scale * scale)) + scale)
    by_table, by_scale = read([table.grad, scale.grad])
    assert [kernel["size"] for kernel in launches()].count(64) == 1
    assert_allclose(by_table, count / 16 / 4, rtol=1e-3)
    assert_allclose(by_scale, count + 1)


def test_an_index_out_of_range_is_reported_by_the_gradient_too(t):
    table = leaf(t.Float, 1, 2)
    jc.backward(jc.gather(t.Float, table, t.UInt32(0, 7)))
    with pytest.raises(IndexError, match="7"):
        table.grad.numpy()
