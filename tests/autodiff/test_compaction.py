"""Generated time loops have the same derivatives whether or not their steps are outlined."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import nn
from jitcore.autodiff import compaction, outlining, segments
from jitcore.autodiff.calls import Group

N = 7


def operations(t):
    lanes, both = jc.arange(t.UInt32, N), jc.fragment(lambda a, b: (jc.sin(a) * b, a - b))

    def wide(a):
        return a + jc.zeros(t.Float64, N)

    def scattered(scatter, a, b, index):
        scatter(target := wide(a), b, index, index < 4)
        return target

    return [
        lambda a, b, k: jc.sin(a * b) - 0.1 * k,
        lambda a, b, k: jc.detach(a) / (1 + jc.exp(-b)),
        lambda a, b, k: jc.select(a > 0.31, jc.sqrt(a * a + b * b), b * 0.5),
        lambda a, b, k: (jc.sum, jc.max, jc.cumsum)[k % 3](a) * 0.1,
        lambda a, b, k: jc.gather(t.Float64, wide(a), (lanes * 3 + k) % N) * b,
        lambda a, b, k: scattered(jc.scatter_add, a, b, (lanes + k) // 2),
        lambda a, b, k: scattered(jc.scatter, a, b, (lanes * 2 + k) % N),
        lambda a, b, k: jc.roll(t.TensorXf64(wide(a)), k, 0).array,
        lambda a, b, k: jc.ravel(t.Array2f64(wide(a), b))[k : k + N] * a,
        lambda a, b, k: both(a, b)[k % 2],
        lambda a, b, k: jc.sin(nn.CoopVec(a, b) * b)[k % 2],
    ]


def derivatives(t, seed, mode):
    rng, known, kept = random.Random(seed), operations(t), []
    body = [(rng.choice(known), rng.random(), rng.random(), rng.randrange(N)) for _ in range(9)]
    p, q = t.Float64([rng.random() for _ in range(N)]), jc.opaque(t.Float64, 0.7)

    def step(state):
        values = [*state, p, q]
        for operation, *places, k in body:
            values.append(operation(*(values[int(x**0.5 * len(values))] for x in places), k))
        kept.append(values[-5])
        return values[-3:]

    jc.enable_grad(p, q)
    state = [p * 2, jc.cos(p), p * q]
    for _ in range(3):
        state = step(state)
        jc.eval(state[1:])
    loss = jc.sum(state[0] * state[1] + state[2] + p * q)
    if mode == "forward":
        jc.forward(p)
        return [loss.grad]
    if mode == "interior":
        jc.set_grad(loss, 1)
        return jc.backward_to(kept[1], q)
    jc.backward(loss, create_graph=mode == "second")
    if mode == "second":
        slope = p.grad
        jc.clear_grad(p, q)
        jc.backward(slope * slope + q)
    return [p.grad, q.grad]


@pytest.mark.parametrize("mode", ["reverse", "forward", "interior", "second"])
@pytest.mark.parametrize("seed", range(3 * int(os.environ.get("JITCORE_FUZZ", 1))))
@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_outlining_changes_no_derivative(t, seed, mode, monkeypatch):
    results = []
    for fewest in 1 << 30, 1:
        monkeypatch.setattr(compaction, "MIN_VERTICES", fewest)
        monkeypatch.setattr(segments, "MIN_SEGMENT", fewest)
        outlining.functions.clear()
        results.append(np.concatenate([x.numpy() for x in derivatives(t, seed, mode)]))
    assert_allclose(*results, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_step_of_many_different_slices_is_no_time_loop(t, monkeypatch):
    made = []
    monkeypatch.setattr(outlining, "Group", lambda *a, **k: made.append(1) or Group(*a, **k))
    x = start = t.TensorXf(np.arange(24.0))
    jc.enable_grad(start)
    for shift in range(1, 21):
        x = jc.roll(x, shift) * 2
    jc.backward(x * start)
    assert made
    assert_allclose(start.grad, (np.roll(range(24), 210) + np.roll(range(24), -210)) * 2.0**20)
