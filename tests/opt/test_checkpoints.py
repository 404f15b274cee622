"""Checkpoints resume bit for bit, or change nothing."""

import dataclasses
import random

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jitcore as jc
from jitcore import llvm as cpu
from jitcore import nn
from jitcore.opt import SGD, Adam, GradScaler, load_checkpoint, save_checkpoint


def session(t, seed):
    net = nn.pack(nn.Linear(1, 2).alloc(t.TensorXf16, rng=jc.rng(seed=seed)))
    opt = Adam(0.1 + seed, net, beta_1=0.5 + seed / 4)
    opt["shift"] = t.Array2f(seed, 0)
    scaler = GradScaler(4, growth_interval=2)
    return {
        "net": net,
        "opt": opt,
        "scaler": scaler,
        "rng": jc.rng(seed=seed),
        "pcg": t.PCG32(1, seed),
    }


def step(t, net, opt, scaler, rng, pcg):
    y = t.Array2f(net(nn.CoopVec(t.Float16(rng.random(t.Float, 1)))))
    jc.backward(scaler.scale(jc.squared_norm(y + opt["shift"] - pcg.next_float32())))
    scaler.step(opt)


def summary(state):
    return [x.numpy().tolist() for x in (*state["opt"].values(), state["net"]["weights"])]


@pytest.mark.parametrize("frozen", [False, True])
def test_training_resumes_bit_for_bit(t, tmp_path, frozen):
    first, function, path = session(t, 0), jc.freeze(step, enabled=frozen), tmp_path / "state"
    first["opt"].set_learning_rate(0.01, shift=t.Float(0.02))
    for _ in range(3):
        function(t, **first)
    save_checkpoint(path, **first, step=3, losses=[0.5, float("inf")])
    results = []
    for state, loads in (first, False), (session(t, 1), True), (first, True):
        if loads:
            found = load_checkpoint(path, **state)
            assert (found["step"], found["losses"]) == (3, [0.5, float("inf")])
        for _ in range(3):
            function(t, **state)
        results.append([summary(state), state["scaler"].scale_factor.item()])
    assert results[0] == results[1] == results[2]


@dataclasses.dataclass
class Progress:
    step: int
    best: tuple
    history: list
    counts: object
    shuffler: object
    opt: object


def progress(n):
    arrays = cpu.UInt32(range(n + 1)), np.arange(n + 2), cpu.Texture1f(cpu.TensorXf([[n]]))
    opt = SGD(n, {"points": jc.ones(cpu.TensorXf, (n + 1, 3)) * n}, momentum=0.5)
    opt.set_learning_rate(points=cpu.TensorXf([1, 2, n]))
    return Progress(n, (n, "x"), [n] * n, arrays, np.random.default_rng(n), opt)


def test_objects_are_filled_in_place_and_parameters_take_their_stored_shapes(tmp_path):
    save_checkpoint(tmp_path / "state", progress=progress(2))
    load_checkpoint(tmp_path / "state", progress=(got := progress(0)))
    assert (got.step, got.best, got.history) == (2, (2, "x"), [2, 2])
    assert [list(x) for x in got.counts[:2]] == [[0, 1, 2], [0, 1, 2, 3]]
    assert got.counts[2].tensor().item() == 2 == got.opt.lr
    assert got.shuffler.random() == np.random.default_rng(2).random()
    jc.backward(got.opt["points"] * 1)
    got.opt.step()
    assert got.opt["points"].numpy().tolist() == [[1, 0, 0]] * 3


def test_what_does_not_fit_changes_nothing(tmp_path):
    path, state = tmp_path / "state", session(cpu, 1)
    save_checkpoint(path, **session(cpu, 0))
    state["net"].save(tmp_path / "weights")
    with safe_open(path, "np") as file:
        tensors = load_file(path) | {"opt/shift/square": np.zeros(5, "f")}
        save_file(tensors, tmp_path / "damaged", file.metadata())
    before = summary(state)
    for name, changes, message in [
        ("state", {"opt": SGD(1, dict(state["opt"]))}, "Adam, not of SGD"),
        ("state", {"opt": Adam(1, {"x": cpu.Float(1)})}, "has the parameters"),
        ("state", {"rng": cpu.PCG32()}, "no pcg32 'rng'"),
        ("state", {"epoch": 0}, "no value 'epoch'"),
        ("damaged", {}, "shift/square"),
        ("weights", {}, "no checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(tmp_path / name, **state | changes)
    assert summary(state) == before
    with pytest.raises(ValueError, match="load_checkpoint"):
        state["net"].load(path)
    for unknown in print, {"inner": random.Random()}:
        with pytest.raises(TypeError, match="cannot hold"):
            save_checkpoint(path, thing=unknown)


def test_an_optimizer_inside_a_module_is_stored(tmp_path):
    first, second = nets = [nn.Linear(1, 1).alloc(cpu.TensorXf) for _ in range(2)]
    for rate, net in enumerate(nets):
        net.opt = SGD(rate, net)
    save_checkpoint(tmp_path / "state", net=second)
    load_checkpoint(tmp_path / "state", net=first)
    assert first.opt.lr == 1
