"""Random networks, trained under random control flow, agree with the reference back end."""

import itertools
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import jitcore as jc
from jitcore import coop
from jitcore.catalog import types_of
from jitcore.lowering.gpu import fitting
from tests.coop.support import noise, to_tensor, to_vector

SEEDS = range(round(9 * float(os.environ.get("JITCORE_FUZZ", 1))))
ACTIVATIONS = [
    lambda x, lane: jc.maximum(x, 0) * x,
    lambda x, lane: jc.tanh(x),
    lambda x, lane: jc.select(lane > 0, x, -0.5 * x) + lane,
    lambda x, lane: coop.CoopVec(list(x)[::-1]),
    lambda x, lane: coop.cast(jc.sqrt(1 + coop.cast(x, lane._as(jc.VarType.Float32)) ** 2), x.type),
]


def outputs_and_gradients(t, seed, hidden):
    random = np.random.default_rng(seed)
    dtype = [np.float16, bfloat16, np.float32][seed % 3]
    ends, lanes = int(random.integers(1, 20)), int(random.choice([5, 33, 256, 700]))
    sizes = [ends, *random.choice([3, 8, 17, 24, 47, 64], random.integers(1, 4)).tolist(), ends]
    sizes[1:-1] = hidden or sizes[1:-1]
    matrices = [noise(i, (o, i), dtype) / dtype(i**0.5) for i, o in itertools.pairwise(sizes)]
    parameters = [(to_tensor(t, w), to_tensor(t, w[:, 0].copy())) for w in matrices]
    steps = [(random.choice(ACTIVATIONS), random.random() < 0.7) for _ in matrices]
    if hidden:
        steps = [(ACTIVATIONS[2 - seed // 2 % 2], steps[0][1])] * len(steps)
    x, trips = (
        to_vector(t, noise(seed, (ends, lanes), dtype)),
        t.UInt32(random.integers(0, 3, lanes)),
    )
    jc.enable_grad(parameters)
    layers, lane = coop.pack(parameters) if random.random() < 0.7 else parameters, x[0]

    def network(x):
        for (A, b), (activation, biased) in zip(layers, steps):
            x = activation(coop.matvec(A, x, b if biased else None), lane)
        return x

    y = [
        lambda: network(x) + network(x * 0.5),
        lambda: jc.if_stmt((x,), trips > 0, network, lambda x: x * 2),
        lambda: jc.while_loop(
            (trips * 0, x),
            lambda i, x: i < trips,
            lambda i, x: (i + 1, network(x)),
            max_iterations=2,
        )[1],
    ][seed // 3 % 3]()
    jc.backward(sum(t.Float(element) ** 2 for element in y) / 16)
    gradients = [tensor.array for pair in jc.grad(parameters) for tensor in pair]
    jc.eval(y, gradients)
    return y.numpy(), np.concatenate([gradient.numpy() for gradient in gradients])


@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_and_gradients_agree(native, seed):
    compare(native, seed)


@pytest.mark.parametrize("native", ["cuda"], indirect=True)
def test_a_network_too_large_for_shared_memory(native):
    compare(native, 0, hidden=[128, 120, 128, 128, 100, 128, 128])


@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", SEEDS)
def test_networks_whose_vectors_lie_in_memory(native, seed, monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_CACHED_INSTRUCTIONS", 0)
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    compare(native, seed + 900, hidden=[40] * 5 if seed % 2 else None)


def compare(native, seed, hidden=None):
    reference = type(native)(**types_of(jc.JitBackend.Reference))
    for got, want in zip(*(outputs_and_gradients(t, seed, hidden) for t in (native, reference))):
        tolerance = {"float16": 1e-2, "bfloat16": 2e-2, "float32": 1e-5}[got.dtype.name]
        assert np.linalg.norm(got - want.astype(float)) <= tolerance * np.linalg.norm(
            want.astype(float)
        )
