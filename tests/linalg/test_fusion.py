"""The element-wise code after a matrix product runs in the product's kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import erf

import jitcore as jc
from jitcore import nn
from tests.autodiff.support import leaf
from tests.linalg.test_matmul import whole


def uploaded(kind, *arrays):
    jc.eval(tensors := [kind(x) for x in arrays])
    return tensors


def products(launches):
    return [launch["name"].startswith("matmul") for launch in launches()]


@pytest.mark.parametrize("cols", [24, 21])
@pytest.mark.parametrize(
    "function",
    [
        lambda f, p, row, col, whole: f.maximum(p + row, 0),
        lambda f, p, row, col, whole: f.tanh(p * col / 64) + whole,
        lambda f, p, row, col, whole: (p - row[::-1]) * (1 + f.erf((p - whole[0]) / 8)),
        lambda f, p, row, col, whole: p > whole.mT.mT,
    ],
)
def test_one_kernel_stores_only_the_result(t, launches, function, cols):
    a, b, *others = (
        whole(2, 19, 9),
        whole(2, 9, cols),
        whole(cols),
        whole(19, 1),
        whole(2, 19, cols),
    )
    x, y, *tensors = uploaded(t.TensorXf, a, b, *others)
    launches()
    result, pool = function(jc, x @ y, *tensors), x.array._node.device.pool
    jc.eval(result)
    assert products(launches) == [True]
    used, got = pool.used, result.numpy()
    del result
    assert used - pool.used < got.nbytes + 1024
    host = type("host", (), {"maximum": np.maximum, "tanh": np.tanh, "erf": erf})
    assert_allclose(got, function(host, a @ b, *others), rtol=1e-5, atol=1e-5)


def test_halves_round_where_the_program_does(t, launches):
    a, b = np.full((8, 2049), 1.0), np.full((2049, 8), 1.0)
    x, y = uploaded(t.TensorXf16, a, b)
    assert_array_equal((t.TensorXf(x @ y) - 2048).numpy(), np.zeros((8, 8)))
    assert products(launches) == [True]


def test_a_product_with_several_readers_runs_once(t, launches):
    a, b = whole(9, 5), whole(5, 7)
    x, y = uploaded(t.TensorXf, a, b)
    shifted = x @ y + 1
    first, second = jc.maximum(shifted, 0), shifted * 2
    del shifted
    assert_array_equal(first.numpy(), np.maximum(a @ b + 1, 0))
    assert_array_equal(second.numpy(), 2 * a @ b + 2)
    assert products(launches) == [True, False]
    p = x @ y
    assert_array_equal((p - jc.max(p, axis=0) + p.T.T).numpy(), 2 * a @ b - (a @ b).max(0))
    assert sum(products(launches)) == 1
    assert_array_equal(((x @ y) * (x @ (y + 1))).numpy(), a @ b * (a @ (b + 1)))
    assert products(launches) == [False, True, True]


def test_a_lazy_product_keeps_its_operands(t):
    a = whole(4, 4)
    (x,) = uploaded(t.TensorXf, a)
    product = x @ x
    x[1] = 7
    jc.eval(x)
    assert_array_equal(product.numpy(), a @ a)


def test_shapes_and_numbers_share_a_kernel(t, launches):
    for m, k, n in (3, 5, 7), (8, 8, 8), (33, 17, 20), (40, 64, 9), (5, 2, 48):
        a, b, c = whole(m, k), whole(k, n), whole(n)
        x, y, z = uploaded(t.TensorXf, a, b, c)
        assert_array_equal(jc.maximum(x @ y + z, 0).numpy(), np.maximum(a @ b + c, 0))
    assert len({launch["hash"] for launch in launches()}) == 1


def test_derivatives_repeat_no_product(t, launches):
    a, b, c = whole(6, 5), whole(5, 4), whole(4) + 0.5
    x, y, z = (leaf(t.TensorXf, each) for each in (a, b, c))
    jc.eval(hidden := jc.maximum(x @ y + z, 0))
    jc.backward(jc.sum(hidden))
    active = (a @ b + c > 0) * 1.0
    for got, want in (x, active @ b.T), (y, a.T @ active), (z, active.sum(0)):
        assert_array_equal(got.grad.numpy(), want)
    assert sum(products(launches)) == 3


def test_layers_and_fragments_follow_a_product(t, launches):
    a, b = whole(6, 5), whole(5, 4)
    x, y = uploaded(t.TensorXf, a, b)
    square = jc.fragment(lambda p: p * p + 1)
    for _ in range(3):
        assert_array_equal(square(nn.ReLU()(x @ y)).numpy(), np.maximum(a @ b, 0) ** 2 + 1)
        assert products(launches) == [True]


def test_fragments_and_frozen_functions_hold_products(t):
    b = whole(5, 5)
    (y,) = uploaded(t.TensorXf, b)
    square = y @ y
    shifted = jc.fragment(lambda x: x + square)
    layer = jc.freeze(lambda x: jc.maximum(x @ y + 1, 0) + square)
    for seed in range(3):
        a = whole(5, 5, seed=seed)
        assert_array_equal(shifted(t.TensorXf(a)).numpy(), a + b @ b)
        assert_array_equal(layer(t.TensorXf(a)).numpy(), np.maximum(a @ b + 1, 0) + b @ b)
    assert layer.n_recordings == 1


def test_views_are_read_in_place(t, launches):
    a = whole(2, 9, 3, 8)
    (x,) = uploaded(t.TensorXf, a)
    heads, want = jc.transpose(x, (0, 2, 1, 3)), a.transpose(0, 2, 1, 3)
    assert_array_equal((heads @ heads.mT).numpy(), want @ want.mT)
    assert_array_equal((x[1, 2:, 1, 1:4] @ x[0, 3:6, 2]).numpy(), a[1, 2:, 1, 1:4] @ a[0, 3:6, 2])
    assert products(launches) == [True, True]
    assert_array_equal((x[0, ::-1, 0, ::2] @ x[0, :4, 0]).numpy(), a[0, ::-1, 0, ::2] @ a[0, :4, 0])
