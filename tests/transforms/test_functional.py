"""`vjp`, `jvp` and `value_and_grad`."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import nn
from tests.autodiff.support import leaf, read

pytestmark = pytest.mark.parametrize("t", ["reference"], indirect=True)

MODES = {
    "grad": lambda f: lambda x: jc.value_and_grad(f)(x)[1],
    "vjp": lambda f: lambda x: jc.vjp(f, x)[1](1)[0],
    "jvp": lambda f: lambda x: jc.jvp(f, (x,), (1,))[1],
}
grad = MODES["grad"]


def test_any_mix_to_the_third_order(t):
    for modes in itertools.product(MODES.values(), repeat=3):
        f = lambda x: x**5 + jc.sin(x)  # noqa: E731
        for mode in modes:
            f = mode(f)
        result = f(t.Float(0, 2))
        assert not jc.grad_enabled(result)
        assert_allclose(result.numpy(), [-1, 240 - np.cos(2)], rtol=1e-6)


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
def test_nested_calls_do_not_confuse_their_perturbations(t, outer, inner):
    d, e, x = MODES[outer], MODES[inner], t.Float(3)
    assert d(lambda x: x * e(lambda y: x + y)(x))(x).item() == 1
    assert d(lambda x: x * e(lambda y: x * y)(t.Float(2)))(x).item() == 6
    assert d(lambda x: e(lambda y: x)(x))(x).item() == 0
    with jc.suspend_grad():
        assert d(lambda x: x * e(lambda y: x * y * y)(x))(x).item() == 54


def test_trees_and_a_pullback_that_is_called_again(t):
    def f(p, scale, count):
        return {"a": p["v"].x * scale * count, "b": (p["m"] * p["m"], t.UInt32(1))}

    p = {"v": t.Array2f([1, 2], 3), "m": t.TensorXf([[1, 2]]), "name": "p"}
    y, pullback = jc.vjp(f, p, t.Float(5), 2)
    assert not jc.grad_enabled(y, p)
    for weight in 1, 2:
        by_p, by_scale, by_count = pullback({"b": (weight, 0), "a": t.Float(1, 10)})
        assert_array_equal(by_p["v"].numpy(), [[10, 100], [0, 0]])
        assert_array_equal(by_p["m"].numpy(), [[2 * weight, 4 * weight]])
        assert (by_scale.item(), by_count, by_p["name"]) == (42, 0, "p")


def test_a_cotangent_or_a_tangent_can_be_differentiated(t):
    _, pullback = jc.vjp(lambda x: x * x, t.Float(3))
    assert grad(lambda dy: pullback(dy)[0])(t.Float(0)).item() == 6
    assert grad(lambda dx: jc.jvp(jc.square, t.Float(3), dx)[1])(t.Float(0)).item() == 6


@pytest.mark.parametrize("mode", MODES)
def test_stored_gradients_and_graphs_are_left_alone(t, mode):
    x, w = leaf(t.Float, 2), leaf(t.Float, 3)
    h = w * w
    x.grad, h.grad = 7, 5
    slope = MODES[mode](lambda x: h * x * x)(x)
    assert_array_equal(read([slope, x.grad, h.grad, w.grad]), [[36], [7], [5], [0]])
    jc.clear_grad(x, h)
    jc.backward(slope)
    assert_array_equal(read([x.grad, w.grad]), [[18], [24]])
    with jc.suspend_grad():
        slope = MODES[mode](lambda x: w * x * x)(x)
    assert slope.item() == 12
    assert not jc.grad_enabled(slope)


def test_one_array_as_two_arguments_and_one_changed_in_place(t):
    def f(a, b, *, power):
        a *= b**power
        return a, "aux"

    x = t.Float(2)
    (y, aux), grads = jc.value_and_grad(f, (1, 0), has_aux=True)(x, x, power=3)
    assert (y.item(), aux, x.item()) == (16, "aux", 2)
    assert_array_equal(read(grads), [[24], [8]])


def test_a_generator_among_the_arguments_advances(t):
    rng, _logged = jc.rng(seed=t.UInt64(1)), leaf(t.Float, 1)[0]
    draws = [jc.vjp(lambda x, rng: x * rng.random(t.Float, 1), t.Float(1), rng)[0] for _ in "ab"]
    assert draws[0].item() != draws[1].item()


@pytest.mark.parametrize("prepare", [lambda net: net, nn.pack])
def test_a_module_as_the_argument(t, prepare):
    net = prepare(nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)).alloc(t.TensorXf))

    def loss(net):
        return jc.sum(net(nn.CoopVec(t.Float(1, 2)))[0] ** 2)

    _, grads = jc.value_and_grad(loss)(net)
    _, slope = jc.jvp(loss, (net,), (grads,))
    assert not jc.grad_enabled(net)
    jc.enable_grad(net)
    jc.backward(loss(net))
    for name in net:
        assert_allclose(grads[name].numpy(), net[name].grad.numpy(), rtol=1e-6)
    assert_allclose(slope.item(), sum((g.numpy() ** 2).sum() for g in grads.values()), rtol=1e-5)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("control", ["symbolic", "evaluated"])
@pytest.mark.parametrize("mode", MODES)
def test_newtons_method_in_a_loop(t, mode, control, tracked):
    a = leaf(t.Float, 4, 9) if tracked else t.Float(4, 9)

    def f(x):
        return x * x - a

    def body(k, x):
        return k + 1, x - f(x) / MODES[mode](f)(x)

    _, root = jc.while_loop((t.UInt32(0, 0), t.Float(1)), lambda k, x: k < 7, body, mode=control)
    assert_allclose(root.numpy(), [2, 3], rtol=1e-6)
    assert jc.grad_enabled(root) == tracked
    if tracked:
        jc.backward(root)
        assert_allclose(a.grad.numpy(), [1 / 4, 1 / 6], rtol=1e-5)


def test_a_function_with_a_loop_and_a_table(t):
    def f(x):
        body = lambda k, y: (k + 1, y * jc.gather(t.Float, x, k))  # noqa: E731
        return jc.while_loop((t.UInt32(0), t.Float(1)), lambda k, y: k < 3, body)[1]

    x = t.Float(2, 3, 4)
    assert_array_equal(read(jc.jvp(grad(f), x, t.Float(1, 0, 0))), [[12, 8, 6], [0, 4, 3]])


def test_a_loop_costs_no_more_for_a_tracked_argument_until_that_is_differentiated(t, launches):
    def cube(x):
        body = lambda k, y: (k + 1, y * x)  # noqa: E731
        return jc.while_loop((t.UInt32(0), t.Float(1)), lambda k, y: k < 3, body)[1]

    x = leaf(t.Float, 2, 5)
    assert_array_equal([grad(cube)(v).numpy() for v in (jc.detach(x), x)], [[12, 75]] * 2)
    plain, tracked = launches()
    assert plain["hash"] == tracked["hash"]
    jc.backward(grad(cube)(x))
    assert_array_equal(x.grad.numpy(), [12, 30])
    for second, third in itertools.product(MODES.values(), repeat=2):
        assert_array_equal(third(second(grad(cube)))(t.Float(2, 5)).numpy(), [6, 6])


def test_a_symbolic_body_refuses_the_gradient_of_a_table(t):
    def body(k):
        grad(lambda table: jc.gather(t.Float, table, k))(t.Float(1, 2))
        return (k + 1,)

    with pytest.raises(RuntimeError, match="each lane has a gradient of its own"):
        jc.while_loop((t.UInt32(0, 1),), lambda k: k < 2, body)


@pytest.mark.filterwarnings("ignore:the frozen function")
def test_inside_and_around_a_frozen_function(t):
    step = jc.freeze(lambda x: x - 0.25 * jc.value_and_grad(lambda x: jc.sum(x * x))(x)[1])
    x, cube = t.Float(8, 16), jc.freeze(lambda x: x * x * x)
    for _ in range(3):
        x = step(x)
        assert_array_equal(grad(cube)(x).numpy(), 3 * x.numpy() ** 2)
    assert (x.numpy().tolist(), step.n_recordings) == ([1, 2], 1)


def test_what_has_no_derivative_is_refused(t):
    with pytest.raises(TypeError, match="got a float"):
        jc.vjp(lambda p: p[0] * p[1], [t.Float(1), 2.0])
    with pytest.raises(TypeError, match="float array as the result"):
        grad(lambda x: x.item())(t.Float(1))
    with pytest.raises(ValueError, match="2 tangents"):
        jc.jvp(jc.hypot, (t.Float(1), t.Float(1)), (1,))
    with pytest.raises(RuntimeError, match="has cleared"):
        grad(lambda x: (y := x * x, jc.backward(y))[0])(t.Float(1))
