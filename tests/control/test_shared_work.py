"""Loops whose condition and body compute the same things, which a pass then computes once."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore import coop
from jitcore.ir.ops import Op
from jitcore.ir.placement import Placement
from jitcore.runtime import cache

LANES, PERIOD = 70, 16


def random_function(t, rng):
    """Of two whole numbers, and exact in any order of evaluation. Gives all that it computes."""
    table = t.Float([rng.randrange(PERIOD) for _ in range(PERIOD)])
    outer = t.Float([rng.randrange(PERIOD) for _ in range(LANES)])
    matrix = t.TensorXf16(np.array([[1, 2], [0, 1], [3, 1]]))

    def inner_loop(a, b):
        return jc.while_loop((a, b), lambda a, b: a * 2 < b, lambda a, b: (a * 2 + 1, b))[0]

    steps = [
        lambda a, b: a + b,
        lambda a, b: a * b + 1,
        lambda a, b: a + outer,
        lambda a, b: jc.select(a < b, a + 3, b),
        lambda a, b: jc.gather(t.Float, table, t.UInt32(a)),
        lambda a, b: jc.gather(t.Float, table, t.UInt32(a + b), a + b < PERIOD),
        lambda a, b: t.Float(coop.matvec(matrix, coop.cast(coop.CoopVec(a, b), t.Float16))[2]),
        inner_loop,
    ]
    plan = [(rng.choice(steps), rng.randrange(n), rng.randrange(n)) for n in range(2, 7)]

    def function(*values):
        for step, i, j in plan:
            result = step(values[i], values[j])
            values += (result - jc.floor(result / PERIOD) * PERIOD,)
        return values

    return function


@pytest.mark.parametrize("seed", range(8 * int(os.environ.get("JITCORE_FUZZ", "1"))))
def test_generated_loops_agree_with_their_evaluated_form(native, seed):
    t, rng = native, random.Random(seed)
    f = random_function(t, rng)
    tested, *kept = (rng.randrange(7) for _ in range(3))
    start = [t.Float([rng.randrange(PERIOD) for _ in range(LANES)]), t.Float(rng.randrange(4))]

    def march(x, y, mode):
        return jc.while_loop(
            (t.UInt32(0), t.Float(x), t.Float(y)),
            lambda i, x, y: (i < 5) & (f(x, y)[-1] + f(x, y)[tested] > 5),
            lambda i, x, y: (i + 1, *(f(x, y)[k] for k in kept)),
            mode=mode,
        )

    def run(mode):
        if seed % 2:
            return march(*start, mode)
        again = lambda i, x, y: (i + 1, *march(y, x, mode)[1:])  # noqa: E731
        limit = t.UInt32(np.arange(LANES) % 3)
        state = t.UInt32(0), *map(t.Float, start)
        return jc.while_loop(state, lambda i, *_: i < limit, again, mode=mode)

    got, want = run("symbolic"), run("evaluated")
    jc.eval(got)
    for a, b in zip(got, want):
        assert_array_equal(*np.broadcast_arrays(a.numpy(), b.numpy()))


def test_lanes_that_never_enter_read_nothing(native):
    t = native
    links, start = t.UInt32(1, 2, 3, 0), t.UInt32(0, 2, 1000)

    def body(i, on):
        following = jc.gather(t.UInt32, links, i)
        return following, jc.gather(t.UInt32, links, following) != 0

    assert list(jc.while_loop((start, start < 4), lambda i, on: on, body)[0]) == [3, 3, 1000]


def test_a_ray_marcher_evaluates_its_scene_once_per_step_while_time_passes(native):
    x = native.Float(0, 1, 2)
    jc.flush_kernel_cache()

    def march(time):
        def distance(x):
            return jc.sqrt(jc.abs(x - time)) * 0.5

        return jc.while_loop((+x,), lambda x: distance(x) > 0.3, lambda x: (x + distance(x),))[0]

    for time in 3.0, 4.0, 5.0:
        assert np.all(abs(march(time).numpy() - time) <= 0.36)
    for program in cache.programs():
        kernel = x._device().lower(program.kernel)
        assert sum(Placement(kernel).scopes[value] >= 0 for value in kernel.find(Op.SQRT)) == 1
    assert len(cache.programs()) == 2
