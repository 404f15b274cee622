"""Derivatives through Float16 networks are as good at any size as they are near 1."""

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop

from .support import leaf, noise, read

LANES = 300
SIZES = [1e-25, 1e-9, 1e9]


class Net:
    """The same weights, which Float16 holds exactly, in either type."""

    def __init__(self, t, half, depth=1, gain=0.25):
        shapes = [(16, 2), (16,), *[(16, 16)] * depth, (2, 16)]
        tensors = [(noise(i, *shape) * gain).astype("f2") for i, shape in enumerate(shapes)]
        self.t, self.kind = t, t.Float16 if half else t.Float
        self.weights = leaf(t.Float, np.concatenate([x.ravel() for x in tensors]).astype("f4"))
        starts = np.cumsum([0, *(x.size for x in tensors)]).tolist()
        buffer = self.kind(self.weights)
        self.views = [
            coop.view(jc.reshape((t.TensorXf16 if half else t.TensorXf)(buffer[a:b]), shape))
            for a, b, shape in zip(starts, starts[1:], shapes)
        ]
        self.x = leaf(t.Float, noise(20, LANES).astype("f2").astype("f4"))

    def vector(self, x):
        first, bias, *others, last = self.views
        v = jc.tanh(coop.matvec(first, coop.CoopVec(self.kind(x), 1), bias))
        for matrix in others:
            v = jc.tanh(coop.matvec(matrix, v))
        return coop.matvec(last, v)

    def __call__(self, x):
        a, b = self.vector(x)
        return self.t.Float(a) + 2 * self.t.Float(b)

    def gradients(self):
        return [self.weights.grad, self.x.grad]


def compare(t, derive, **settings):
    for got, wanted in zip(*(read(derive(Net(t, half, **settings))) for half in (True, False))):
        got, wanted = got.astype("f8"), wanted.astype("f8")
        assert np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted)


def squares(net, size):
    jc.backward(jc.mean(jc.square(net(net.x) - 1)) * size)
    return net.gradients()


def seeded(net, size):
    y = net(net.x)
    jc.set_grad(y, net.t.Float(noise(21, LANES) * size))
    return jc.backward_to(net.weights, net.x)


def on_vectors(net, size):
    jc.backward(coop.cast(jc.square(net.vector(net.x) - 1), net.t.Float) * size)
    return net.gradients()


def used_twice(net, size):
    jc.backward(jc.sum(net(net.x) * size) + jc.sum(jc.square(net(-net.x)) * (size * 8)))
    return net.gradients()


def in_a_loop(net, size):
    counts = net.t.UInt32(np.arange(LANES) % 4)
    _, y = jc.while_loop((counts, net.x), lambda k, y: k > 0, lambda k, y: (k - 1, y + net(y)))
    jc.backward(jc.sum(y) * size)
    return net.gradients()


def tangents(net, size):
    y = net(net.x)
    jc.set_grad(net.x, size)
    jc.set_grad(net.weights, net.t.Float(noise(22, len(net.weights)) * size))
    return [jc.forward_to(y)]


def second(net, size):
    y = net(net.x)
    jc.set_grad(y, 2.0**-30)
    slope = jc.backward_to(net.x, create_graph=True) * 2.0**30
    jc.clear_grad(net.x, net.weights)
    jc.backward(jc.mean(jc.square(slope - 1)) * size)
    return net.gradients()


@pytest.mark.parametrize(
    "derive", [squares, seeded, on_vectors, used_twice, in_a_loop, tangents, second]
)
def test_derivatives_of_any_size(t, derive):
    for size in SIZES:
        compare(t, lambda net, size=size: derive(net, jc.opaque(t.Float, size)))


def test_each_lane_has_a_range_of_its_own(t):
    sizes = 10.0 ** np.linspace(-20, 20, LANES)

    def derive(net):
        jc.backward(net(net.x) * t.Float(sizes))
        return [net.weights.grad, net.x.grad / t.Float(sizes)]

    compare(t, derive)


def test_lanes_that_are_discarded_or_zero_do_not_set_the_range(t):
    sizes = np.resize([1e-12, 0, 1e12, np.nan], LANES)

    def derive(net):
        kept = t.Bool(sizes < 1)
        jc.backward(jc.select(kept, net(net.x) * t.Float(sizes), 0))
        return net.gradients()

    compare(t, derive)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_deep_network_keeps_its_range(t):
    def derive(net):
        jc.backward(net(net.x))
        return [net.x.grad]

    compare(t, derive, depth=20, gain=0.2)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_second_derivative_at_a_minimum(t):
    def derive(net):
        y = net(net.x)
        jc.set_grad(loss := jc.square(y - jc.detach(y)), 1)
        slope = jc.backward_to(net.x, create_graph=True)
        jc.clear_grad(loss, net.x)
        jc.backward(slope * 1e-6)
        return [net.x.grad]

    compare(t, derive)


def test_sizes_that_change_from_one_round_of_lanes_to_the_next(native):
    lanes = 1 << 18
    sizes = 2.0 ** np.repeat(np.resize([-100, -30, -33, -28, -120], lanes >> 8), 256)
    weights = leaf(native.Float, 1, 1)
    matrix = coop.view(native.TensorXf16(native.Float16(weights), (2, 1)))
    y = coop.matvec(matrix, coop.CoopVec(jc.opaque(native.Float16, 1, lanes)))
    jc.backward(native.Float(y[0]) * native.Float(sizes))
    np.testing.assert_allclose(weights.grad.numpy(), [sizes.sum(), 0], rtol=1e-4)
