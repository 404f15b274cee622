"""`x[i]` of a tracked array is a float that keeps its derivative."""

import copy
import gc
import json
import math
import pickle
import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import coop
from jitcore.autodiff.tape import Vertex
from jitcore.tracing.node import Node

from .support import leaf, read

pytestmark = pytest.mark.parametrize("t", ["reference"], indirect=True)

USES = {
    "x[0] * x[-1]": [4, 3],
    "sum(x * x)": [6, 8],
    "max(x) - 2 * min(x)": [-2, 1],
    "math.prod(x) / 2 ** x[0]": [0.5 - 1.5 * math.log(2), 3 / 8],
    "abs(-x[0]) % 2 + x[1].real": [1, 1],
    "jc.sin(x[0]) + np.log(x[1])": [math.cos(3), 0.25],
    "np.float32(2) * np.clip(x[0], 0, 5)": [2, 0],
    "np.ones(3) * x[0]": [3, 0],
    "t.Float16(1, 1) * x[0] + t.UInt32(1) * x[1]": [2, 2],
    "t.Float(x[1], 2, x[0] * 3, x[1])": [3, 2],
    "t.Float(v * v for v in x)": [6, 8],
    "t.Array2f(x, x * 2)[:, 0] * [x[1], 1]": [6, 3],
    "t.TensorXf([1, 2]) * [x[0], x[1]] + x[0]": [3, 2],
    "coop.CoopVec(x[0], t.Float(1)) * x[1]": [4, 4],
    "jc.norm(list(x))": [0.6, 0.8],
    "jc.full(t.Float, copy.deepcopy(x[1]), 3)": [0, 3],
    "x[0] * float(x[1]) + jc.detach(x[1])": [4, 0],
}


@pytest.mark.parametrize("use", USES)
def test_the_derivative_is_kept(t, use):
    f = eval(
        f"lambda x: {use}", {"t": t, "jc": jc, "np": np, "math": math, "coop": coop, "copy": copy}
    )
    x = leaf(t.Float, 3, 4)
    jc.backward(f(x))
    assert_allclose(x.grad.numpy(), USES[use], 1e-6)
    slope = jc.jvp(f, x, t.Float(1, 10))[1].numpy().sum()
    assert_allclose(slope, np.dot(USES[use], [1, 10]), 1e-6)


def test_second_derivatives_and_long_sums(t):
    def gradient(x):
        return jc.value_and_grad(lambda x: x[0] ** 3 * x[1])(x)[1]

    assert_allclose(read(jc.jvp(gradient, t.Float(2, 5), t.Float(1, 0))), [[60, 8], [60, 12]])
    x = leaf(t.Float, np.ones(3000))
    before = count()
    total = t.Float(sum(x))
    assert count() - before < 30
    jc.backward(total)
    assert (x.grad.numpy() == 1).all()


def test_it_is_a_float_to_all_that_looks_at_it(t):
    x = leaf(t.Float, 3, 4)
    assert list(x) == [3, 4] == pytest.approx(list(x)) and {x[0]: 1}[3] == 1
    assert json.dumps({"x": list(x)}) == '{"x": [3.0, 4.0]}'
    assert f"{x[0] / 2:.3f} {x[1]!r} {round(x[0], 1)} {math.sqrt(x[1])}" == "1.500 4.0 3.0 2.0"
    assert (
        type(pickle.loads(pickle.dumps(x[0]))) is type(float(x[0])) is type(x[:1].item()) is float
    )
    assert statistics.mean(x) == np.mean(list(x)) == 3.5
    with jc.suspend_grad():
        assert type(x[0]) is float


def count():
    return sum(type(x) in (Vertex, Node) for x in gc.get_objects())


@pytest.mark.parametrize("trains", [False, True])
def test_a_log_of_losses_holds_no_graphs(t, trains):
    w, log, total, sizes = leaf(t.Float, 1, 2), [], 0, []
    for step in range(41):
        loss = jc.sum(jc.square(w * t.Float(1, 3)))
        log.append(loss[0])
        total += loss[0]
        if trains:
            jc.backward(loss)
            jc.eval(w.grad)
        if step in (20, 40):
            sizes.append(count())
    assert sizes[0] == sizes[1]
    assert total == sum(log) == 41 * 37
    if trains:
        assert not jc.grad_enabled(t.Float(1) / log[0], t.Float(total))
    else:
        with pytest.raises(RuntimeError, match="whose graph is gone"):
            jc.backward(w * total)


def test_what_cannot_keep_the_derivative_refuses(t):
    x = leaf(t.Float, 3, 4)
    with pytest.raises(TypeError, match="holds no gradient"):
        jc.set_grad(x[0], 1)
    with pytest.raises(RuntimeError, match="outside jitcore"):
        jc.backward(x * statistics.mean(x))
