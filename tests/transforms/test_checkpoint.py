"""`checkpoint` gives the derivatives of the plain call, in less memory."""

import itertools
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import nn
from jitcore.catalog import types_of
from tests.autodiff.support import check_derivatives, check_second_derivatives, leaf, noise, read

reference = pytest.mark.parametrize("t", ["reference"], indirect=True)


def advect(x, v):
    grid, cell = jc.zeros(type(x), 8), jc.uint32_array_t(x)(abs(x) * 3) % 8
    jc.scatter_add(grid, v * jc.cos(x), cell)
    v = 0.9 * v + 0.01 * jc.gather(type(x), grid, cell) * jc.sin(x)
    x = x + 0.1 * v
    jc.eval(x, v)
    return x, v


def repeated(step, count):
    def run(*state):
        for _ in range(count):
            state = step(*state)
        return state

    return run


def test_both_modes_with_captured_arrays(t):
    def f(x, v, rate):
        return repeated(jc.checkpoint(lambda x, v: advect(x, v * rate)), 3)(x, v)

    check_derivatives(t, f, noise(0, 5), noise(1, 5), [0.7])


@reference
def test_nested_and_to_the_second_order(t):
    f = jc.checkpoint(repeated(jc.checkpoint(advect), 2))
    check_derivatives(t, f, noise(0, 5), noise(1, 5))
    check_second_derivatives(t, f, noise(0, 5), noise(1, 5))


def test_it_lowers_the_bytes_held(t):
    def measure(wrap):
        x, v = t.Float(noise(0, 4096)), leaf(t.Float, noise(1, 4096))
        pool, peak = x._node.device.pool, []
        before = pool.used
        loss = jc.sum(repeated(wrap(repeated(advect, 6)), 6)(x, v)[0])
        held = pool.used - before
        hook = jc.launch_hooks.add(after=lambda _: peak.append(pool.used - before))
        try:
            jc.backward(loss)
            return held, v.grad.numpy(), max(peak)
        finally:
            hook.remove()

    (plain, wanted, plain_peak), (held, got, peak) = measure(lambda f: f), measure(jc.checkpoint)
    assert held < plain / 4 and peak < plain_peak * 0.6
    assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def outcomes(t, program):
    """The result and the gradient of `program(wrap, x)`, without and with a checkpoint."""
    for wrap in lambda f: f, jc.checkpoint:
        x = leaf(t.Float, 0, 2)
        y, *others = program(wrap, x)
        jc.backward(y)
        yield [*read([y, x.grad]), *(other() for other in others)]


def loop_variable(wrap, x):
    for k in 2, 3, 4:
        x = wrap(lambda x: x * k)(x)  # noqa: B023
    return [x]


def changed_later(wrap, x):
    class Settings:
        shared = 2

        def scaled(self, x):
            return x * self.shared * self.own["gain"] * type(x)(self.host) * self.array * module.dt

    module, settings = types.ModuleType("settings"), Settings()
    settings.own, settings.host, settings.array, module.dt = {"gain": 3}, np.ones(2), x + 1, 0.5
    y = wrap(settings.scaled)(x)
    Settings.shared, settings.own["gain"], settings.host[0], module.dt = 7, 7, 7, 7
    settings.array *= 7
    return y, lambda: [Settings.shared, settings.own["gain"], settings.host[0], module.dt]


def generators(wrap, x):
    rng, pcg = jc.rng(seed=3), types_of(x._backend)["PCG32"](2)
    step = wrap(lambda x, rng: jc.sin(x + rng.random(type(x), 2)) * pcg.next_float32())
    y = step(step(x, rng), rng)
    return y, lambda: rng.random(type(x), 2).numpy(), lambda: pcg.next_float32().numpy()


def effects(wrap, x):
    state, counts = types.SimpleNamespace(x=x * 1, steps=0, log=[]), jc.zeros(type(x), 1)

    @wrap
    def step(scale):
        scale *= state.x + 1
        state.x, state.steps = jc.sin(state.x) * scale, state.steps + 1
        state.log.append(state.steps)
        jc.scatter_add(counts, 1, 0)

    step(scale := x + 1)
    step(scale)
    return state.x + scale, lambda: [state.steps, *state.log, counts[0]]


def traversal_inside(wrap, x):
    return [wrap(lambda y: (jc.backward(x * 3), y * y)[1])(x + 1)]


def in_loops(wrap, x):
    step, counter = wrap(lambda k, y: (k + 1, jc.sin(y) * x)), jc.uint32_array_t(x)
    for mode in "symbolic", "evaluated":
        y = jc.while_loop((counter(0, 1), x + 1), lambda k, y: k < 3, step, mode=mode)[1]
        x = x + wrap(lambda y: jc.while_loop((counter(0), y), lambda k, y: k < 2, step)[1])(y)
    return [x]


def network(wrap, x):
    net = nn.pack(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).alloc(jc.tensor_t(x)))
    jc.enable_grad(net)
    return wrap(net)(nn.CoopVec(x))[0], lambda: net["weights"].grad.numpy()


def functional(wrap, x):
    inner = wrap(lambda y: jc.value_and_grad(wrap(lambda z: z**3 * y))(x)[1])
    return [jc.jvp(inner, x, x)[1]]


def suspended(wrap, x):
    w = x + 1
    with jc.suspend_grad(w):
        return [wrap(lambda y: y * w)(x)]


PROGRAMS = [
    loop_variable, changed_later, generators, effects, traversal_inside, in_loops, network,
    functional, suspended,
]  # fmt: skip


@reference
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_what_it_gives_without(t, program):
    for wanted, got in zip(*outcomes(t, program), strict=True):
        assert_allclose(got, wanted, rtol=1e-6)


@reference
def test_state_that_cannot_be_rewound_is_refused(t):
    for source in itertools.count(2).__next__, np.random.default_rng(0).random:
        x = leaf(t.Float, 1, 2)
        for noise_of in lambda f: f(), lambda f: t.Float(f(), f()):
            y = jc.checkpoint(lambda x: x + 1e-6 * x * noise_of(source))(x)  # noqa: B023
            with pytest.raises(RuntimeError, match="gave another result"):
                jc.backward(y)
        assert_array_equal(x.grad.numpy(), [0, 0])


@reference
@pytest.mark.filterwarnings("ignore:the frozen function")
def test_around_a_frozen_function(t):
    gradient = jc.value_and_grad(jc.checkpoint(jc.freeze(lambda x: x**3)))
    assert [gradient(t.Float(x))[1].item() for x in (1, 2, 3)] == [3, 12, 27]


def test_in_a_frozen_function(t):
    def gradient(step):
        return lambda x, v: jc.value_and_grad(lambda v: repeated(step, 2)(x, v)[0])(v)[1]

    frozen = jc.freeze(gradient(jc.checkpoint(advect)))
    for seed in range(3):
        x, v = map(t.Float, noise(seed, 2, 5))
        assert_allclose(frozen(x, v).numpy(), gradient(advect)(x, v).numpy(), rtol=1e-5)
    assert frozen.n_recordings == frozen.n_cached_recordings == 1
