"""Schedules of the learning rate, averages of weights, reindexing, and Muon."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import nn, opt

SCHEDULES = [
    (opt.cosine_decay(2, 4, 1), [2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5, 1, 1, 1]),
    (opt.warm_up(opt.exponential_decay(4, 2, 1), 3), [1, 2, 3, 4, 2, 1, 1]),
    (opt.piecewise_constant(3, {5: 1, 2: 2}), [3, 3, 2, 2, 2, 1, 1]),
]


def descend(sgd):
    jc.backward(sgd["x"])
    sgd.step()


@pytest.mark.parametrize(("schedule", "rates"), SCHEDULES, ids=["cosine", "warm", "pieces"])
def test_a_frozen_step_follows_the_schedule(t, schedule, rates):
    sgd, step, found = opt.SGD(schedule, {"x": t.Float64(0, 0)}), jc.freeze(descend), []
    for _ in rates:
        found.append(sgd.lr)
        step(sgd)
    assert_allclose([found, list(map(schedule, range(7)))], [rates, rates])
    assert_allclose(sgd["x"].numpy(), -sum(rates))
    assert step.n_recordings == 1


def test_a_schedule_resumes_from_a_pickle_and_from_a_checkpoint(t, tmp_path):
    (schedule, rates), path = SCHEDULES[1], tmp_path / "run"
    sgd, fresh = (opt.SGD(0.5, {"x": t.Float64(0)}) for _ in range(2))
    sgd.set_learning_rate(x=schedule)
    descend(sgd)
    opt.save_checkpoint(path, sgd=sgd)
    opt.load_checkpoint(path, sgd=fresh)
    for each in fresh, pickle.loads(pickle.dumps(sgd)), copy.deepcopy(sgd):
        descend(each)
        assert (each["x"][0], each.learning_rate("x")) == pytest.approx((-3, rates[2]))
    with pytest.raises(ValueError, match="at least 1, got 0"):
        opt.cosine_decay(1, 0)


def test_the_average_of_a_packed_network_weighs_each_step(t, tmp_path):
    net = nn.pack(nn.Sequential(nn.Linear(2, 3)).alloc(t.TensorXf16), layout="training")
    sgd, average, x = opt.SGD(0.01, net), opt.EMA(net, decay=0.5), nn.CoopVec(t.Float16(1, 2), 1)

    @jc.freeze
    def step():
        jc.backward(sum(map(t.Float, net(x))))
        sgd.step()
        average.update()

    outputs = []
    for _ in range(5):
        step()
        outputs.append(net(x).numpy())
    want = np.average(outputs, 0, 2.0 ** np.arange(5))
    assert_allclose(average.average()(x).numpy(), want, atol=2e-3)
    assert step.n_recordings <= 2 and not jc.grad_enabled(average.average())
    assert_array_equal(net(x).numpy(), outputs[-1])
    opt.save_checkpoint(tmp_path / "run", average=average)
    opt.load_checkpoint(tmp_path / "run", average=(other := opt.EMA(net, 0.5)))
    assert_array_equal(other.average()(x).numpy(), average.average()(x).numpy())


def test_reindexing_carries_the_momentum_the_rates_and_the_gradient(t):
    start, index = np.arange(1, 9, dtype="f4").reshape(4, 2), [3, 3, 0]

    def trained(rows, late):
        values = {"v": t.Array2f(start[rows].T), "t": t.TensorXf16(start[rows])}
        adam = opt.Adam(0.1, values)
        adam.set_learning_rate(v=t.Float(start[rows, 0] / 10))
        for i in range(4):
            jc.backward(jc.sum(adam["v"] ** 2, None) + jc.sum(t.TensorXf(adam["t"]) ** 2).array)
            if late and i == 2:
                adam.reindex(["v", "t"], t.UInt32(index))
            adam.step()
        return adam

    got, want = trained(slice(None), True), trained(index, False)
    for key in "vt":
        assert_allclose(got[key].numpy(), want[key].numpy(), 1e-6)
    got.reindex("t", t.Bool(True, False, True))
    with pytest.raises(IndexError):
        got.reindex(["v", "t"], t.UInt32(2, 0))
    assert (got["v"].shape, got["t"].shape) == ((2, 3), (2, 2))


def test_muon_steps_along_the_orthogonal_factor_of_a_modules_matrices(t):
    net = nn.Sequential(nn.Linear(3, 6)).alloc(t.TensorXf)
    muon, gradient = opt.Muon(0.1, net), np.random.default_rng(0).normal(size=(6, 3))
    (key,), before = muon, net.layers[0].weights.numpy()
    jc.backward(jc.sum(net[key] * t.TensorXf(gradient)))
    muon.step()
    u, _, vt = np.linalg.svd(gradient, full_matrices=False)
    step = u.T @ (before - net[key].numpy()) @ vt.T / (0.1 * 2**0.5)
    assert_allclose(step, np.eye(3), atol=0.35)
    assert_allclose(step, np.diag(np.diag(step)), atol=1e-4)
    with pytest.raises(ValueError, match="two axes"):
        muon["x"] = t.Float(1, 2)


def test_an_average_follows_the_rows_that_its_optimizer_chooses(t):
    sgd = opt.SGD(0.1, {"x": t.Float(1, 100)})
    average = opt.EMA(sgd, 0.5)
    average.update()
    sgd, average = pickle.loads(pickle.dumps((sgd, average)))
    sgd["x"] = t.Float(4, 400)
    sgd.reindex("x", t.UInt(1, 0))
    average.update()
    assert_allclose(average.average()["x"], [300, 3], rtol=1e-6)
    with pytest.raises(TypeError, match="a dict of arrays"):
        opt.EMA(t.Float(1))
    with pytest.raises(ValueError, match="at least 0"):
        opt.piecewise_constant(1, {2: -1})
