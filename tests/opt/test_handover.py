"""Gradients and weights that pass between networks, optimizers and files by less usual ways."""

import collections

import numpy as np
import pytest

import jitcore as jc
from jitcore import nn
from jitcore.opt import SGD, GradScaler, load_checkpoint, save_checkpoint


def network(t):
    layers = nn.Cast(t.Float), nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)
    return nn.pack(nn.Sequential(*layers).alloc(t.TensorXf))


def loss_of(t):
    return lambda net: jc.sum((net(nn.CoopVec(t.Float(0.5, -1)))[0] - 1) ** 2)


def weights_after(t, step):
    net = network(t)
    opt = SGD(0.1, net)
    for _ in range(3):
        step(net, opt, loss_of(t))
        opt.step()
    return net["weights"].numpy()


def assigning(net, opt, loss):
    jc.backward(loss(net))
    opt.update(net)
    net.update({"weights": net["weights"].numpy()})


def with_a_target_network(net, opt, loss):
    first, second = jc.detach(net), jc.detach(net)
    first.update(net), second.update(dict(net))
    jc.backward(loss(net) + loss(first) + loss(second))


STEPS = {
    "set": lambda net, opt, loss: jc.set_grad(net, jc.value_and_grad(loss)(net)[1]),
    "added": lambda net, opt, loss: jc.accum_grad(net, jc.value_and_grad(loss)(net)[1]),
    "by name": lambda net, opt, loss: jc.set_grad(opt, dict(jc.value_and_grad(loss)(net)[1])),
    "with a graph": lambda net, opt, loss: jc.backward(loss(net), create_graph=True),
    "assigned before the step": assigning,
    "beside copies": with_a_target_network,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_gradient_reaches_its_step_once(native, step):
    plain = weights_after(native, lambda net, opt, loss: jc.backward(loss(net)))
    assert np.allclose(weights_after(native, STEPS[step]), plain, atol=1e-5)


def test_a_packed_network_has_its_tangent_once(native):
    net, loss = network(native), loss_of(native)
    gradient = jc.value_and_grad(loss)(net)[1]
    slope = jc.jvp(loss, (net,), (gradient,))[1]
    assert slope.item() == pytest.approx((gradient["weights"].numpy() ** 2).sum(), rel=1e-4)


def test_an_assignment_keeps_a_gradient_only_until_another_comes(t):
    opt = SGD(1, {"x": t.Float(1)})
    jc.backward(opt["x"] * 3)
    opt["x"] = opt["x"] / 2
    opt.step(), opt.step()
    assert opt["x"].item() == -2.5
    jc.backward(opt["x"] * 3)
    opt["x"] = t.Float(0)
    jc.backward(opt["x"] * 5)
    opt.step()
    assert opt["x"].item() == -5


def test_a_frozen_step_may_set_its_own_gradients(t):
    opt = SGD(0.25, {"x": t.Float(8, 16)})

    @jc.freeze
    def step():
        jc.set_grad(opt, jc.value_and_grad(lambda p: p["x"] ** 2)(opt)[1])
        opt.step()

    step(), step(), step()
    assert opt["x"].numpy().tolist() == [1, 2] and step.n_cached_recordings == 1


def test_a_layer_keeps_its_new_weights_after_the_optimizer_was_read(t):
    layer = nn.Linear(1, 1).alloc(t.TensorXf)
    opt = SGD(0, layer)
    before = opt["weights"].numpy()
    layer.weights = layer.weights * 2
    opt.step()
    assert layer.weights.numpy() == 2 * before
    layer.weights = opt["weights"] * 2  # This only stands in for the parameter.
    opt.step()
    assert layer.weights.numpy() == 2 * before


def test_a_checkpoint_holds_histories_and_counters(t, tmp_path):
    class Counting(nn.Module):
        def __init__(self, steps):
            self.gain, self.steps = t.Float(1), steps

    log, config = [(1, 0.5), (2, 0.25)], {"size": (4, 4), 7: {"a"}}
    state = {"log": log, "config": config, "recent": collections.deque([1, 2])}
    save_checkpoint(tmp_path / "run", net=Counting(9), **state)
    net, recent = Counting(0), collections.deque(maxlen=2)
    loaded = load_checkpoint(tmp_path / "run", net=net, log=[], recent=recent)
    assert loaded == state | {"net": net} and net.steps == 9 and loaded["recent"] is recent


@pytest.mark.parametrize("order", ["before", "beside", "after"])
def test_a_scaler_refuses_a_loss_that_is_scaled_in_part(t, order):
    opt, scaler = SGD(1, {"x": t.Float(1)}), GradScaler()
    for _ in range(2):
        jc.backward(scaler.scale(opt["x"] * 2) + scaler.scale(opt["x"] * 3))
    scaler.step(opt)
    assert opt["x"].item() == -9
    scaled, plain = scaler.scale(opt["x"] * 2), opt["x"] * 3
    losses = [scaled + plain] if order == "beside" else [scaled, plain]
    for loss in reversed(losses) if order == "before" else losses:
        jc.backward(loss)
    with pytest.raises(RuntimeError, match="Scale all terms"):
        scaler.step(opt)


def test_the_learning_rate_is_no_attribute():
    with pytest.raises(AttributeError, match="set_learning_rate"):
        SGD(1).learning_rate = 0.5


def test_a_step_refuses_a_loss_of_the_array_that_it_copied(t):
    jc.enable_grad(w := t.Float(1))
    opt = SGD(0.1, {"w": w})
    jc.backward(w * w)
    with pytest.raises(RuntimeError, match="copied from"):
        opt.step()


def test_a_step_refuses_to_train_nothing(t):
    with pytest.raises(RuntimeError, match="no parameters"):
        SGD(0.1).step()
    with pytest.raises(RuntimeError, match="is gone"):
        SGD(0.1, network(t)).step()
    opt = SGD(0.1, layer := nn.Linear(1, 1).alloc(t.TensorXf))
    with jc.suspend_grad():
        packed = nn.pack(layer)
    with pytest.raises(RuntimeError, match="outside suspend_grad"):
        opt.step()
    assert not jc.grad_enabled(packed)
