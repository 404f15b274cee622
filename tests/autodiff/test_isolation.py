import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc


@pytest.mark.parametrize("depth", [1, 100])
def test_several_losses_share_one_pass_through_what_came_before(t, depth):
    x = t.Float(1, 2)
    jc.enable_grad(x)
    y = x * x
    for _ in range(depth):
        y = y + x
    with jc.isolate_grad():
        for scale in 1, 2:
            loss = jc.gather(t.Float, y, t.UInt(0, 1, 1)) * scale
            jc.eval(loss)
            jc.backward(loss)
        del y
        assert list(x.grad) == [0, 0]
    assert list(x.grad) == [3 * (2 + depth), 6 * (4 + depth)]


def test_blocks_nest_and_can_be_switched_off(t):
    x = t.Float(1, 2)
    jc.enable_grad(x)
    with jc.isolate_grad(when=False):
        jc.backward(x * 3)
        assert list(x.grad) == [3, 3]
    y = jc.exp(x)
    with jc.isolate_grad():
        w = t.Float(5, 6)
        jc.enable_grad(w)
        z = y * w
        with jc.isolate_grad():
            jc.backward(z * y)
            jc.backward(z)
            assert list(w.grad) == [0, 0]
        e = np.exp([1, 2])
        assert_allclose(w.grad, e * e + e, rtol=1e-6)
        assert list(x.grad) == [3, 3]
    assert_allclose(x.grad, 3 + (2 * e * e + e) * [5, 6], rtol=1e-6)


def test_a_frozen_function_holds_a_block_or_lies_in_one(t):
    @jc.freeze
    def holds(x):
        jc.enable_grad(x := t.Float(x))
        y = x * x
        with jc.isolate_grad():
            jc.backward(y * 2)
            jc.backward(y * 3)
        return x.grad

    @jc.freeze
    def lies(x):
        jc.backward(x * x)

    for value in range(1, 5):
        x = t.Float(value, 1)
        assert list(holds(x)) == [10 * value, 10]
        jc.enable_grad(x)
        with jc.isolate_grad():
            lies(x)
        assert list(x.grad) == [2 * value, 2]
