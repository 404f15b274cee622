"""Repeated code becomes a loop, and gives the same values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import coop, nn
from jitcore.backends.cuda import emitter, targets
from jitcore.catalog import types_of
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes.rolling import roll
from jitcore.runtime import cache

LANES = 333


class Reference:
    vars().update(types_of(jc.JitBackend.Reference))


def rolled_loops():
    """In the kernels that were compiled since the cache was flushed."""
    instrs = [instr for program in cache.programs() for instr in roll(program.kernel).instrs]
    return sum(instr.op is Op.SCOPE and instr.attr is Vote.UNANIMOUS for instr in instrs)


def compare(native, program, loops, tolerance=1e-5):
    """The reference back end runs no passes."""
    jc.flush_kernel_cache()
    jc.eval(got := program(native))
    assert rolled_loops() == loops
    jc.eval(wanted := program(Reference))
    for a, b in zip(got, wanted):
        a, b = a.numpy().astype("f8"), b.numpy().astype("f8")
        assert_allclose(a, b, atol=tolerance * abs(b).max())


def points(t, dimension, lanes=LANES):
    """Some lie outside the unit cube, and many next to each other."""
    values = np.random.default_rng(0).uniform(-0.2, 1.2, (dimension, lanes)).astype("f4")
    values[:, 100:200] = np.linspace(0.3, 0.4, 100)
    return [t.Float(row) for row in values]


@pytest.mark.parametrize(("tracked", "loops"), [(False, 1), (True, 0)])
def test_sums_of_waves_share_a_loop_unless_that_would_repeat_their_work(native, tracked, loops):
    def program(t):
        (x, y), heights, shifts = points(t, 2), 0, 0
        jc.set_grad_enabled(x, tracked)
        for a, u, v in np.random.default_rng(1).random((34, 3)).tolist():
            sine, cosine = jc.sincos(u * x + v * y)
            heights, shifts = heights + a * sine, shifts + a * u * cosine
        if tracked:
            jc.backward(heights)
        return [heights, x.grad if tracked else shifts]

    compare(native, program, loops)


def grid_of(t, kind, dimension, features, size):
    grid = nn.HashGridEncoding(
        getattr(t, kind),
        dimension,
        n_levels=4 * (5 - dimension),
        n_features_per_level=features,
        hashmap_size=size,
        base_resolution=3,
        per_level_scale=1.5,
        init_scale=1,
    )
    jc.enable_grad(grid.data)
    return grid


@pytest.mark.parametrize(
    ("kind", "dimension", "features", "size"),
    [("Float16", 3, 2, 1024), ("Float", 3, 1, 2000), ("Float16", 2, 8, 1 << 10)],
)
def test_the_levels_of_a_grid(native, kind, dimension, features, size):
    def program(t):
        grid, x = grid_of(t, kind, dimension, features, size), points(t, dimension)
        found = grid(x, x[0] < 1)
        jc.backward(sum(jc.square(t.Float(each) - x[0]) for each in found))
        return [*found, grid.data.grad]

    compare(native, program, loops=4, tolerance=2e-3 if kind == "Float16" else 1e-5)


def test_the_axes_of_a_gradient_by_the_position_share_a_loop(native):
    def program(t):
        grid, x = grid_of(t, "Float", 3, 2, 16), points(t, 3)
        jc.enable_grad(x)
        jc.backward(jc.sin(coop.CoopVec(grid(x))))
        return jc.grad(x)

    compare(native, program, loops=2)


@pytest.mark.parametrize("turns", [None, 2])
def test_a_grid_in_front_of_a_network(native, turns):
    """Alone, and in a loop that lanes leave at different times."""

    def program(t):
        grid, x = grid_of(t, "Float16", 3, 2, 16), points(t, 3)
        net = nn.Sequential(grid, nn.Linear(16, 1)).alloc(t.TensorXf16)
        jc.enable_grad(net)

        def step(k, total):
            position = coop.CoopVec(x[0] + t.Float(k) / 8, *x[1:])
            return k - 1, total + jc.square(t.Float(net(position)[0]))

        if turns:
            start = jc.arange(t.UInt32, LANES) % (turns + 1), t.Float(0)
            loss = jc.while_loop(start, lambda k, _: k > 0, step)[1]
        else:
            loss = step(t.UInt32(1), 0)[1]
        jc.backward(loss)
        return [jc.grad(array) for array in net.values()]

    compare(native, program, loops=2, tolerance=5e-3)


def test_writes_behind_a_network_that_are_too_many_for_the_cache(native, compiled):
    """A GPU postpones them, and with this many lanes more than once."""
    lanes, size = 300_001 if native.name == "cuda" else LANES, 1 << 20
    lane, target = jc.arange(native.UInt32, lanes), jc.zeros(native.Float, 8 * size)
    weights, x = np.arange(8, dtype="f2")[:, None], np.arange(lanes, dtype="u4")
    wanted = np.zeros(8 * size, "f4")
    for level, value in enumerate(coop.matvec(weights, coop.CoopVec(native.Float16(lane & 3)))):
        for corner in range(1, 7):
            got, exact = (
                ((i * (level + 2) ^ corner) * 7919) % size + level * size for i in (lane, x)
            )
            jc.scatter_add(target, native.Float(value) * (corner + 1), got, lane != 5)
            np.add.at(wanted, exact, (x & 3) * level * (corner + 1) * (x != 5))
    assert_array_equal(target.numpy(), wanted)
    if native.name == "llvm":
        assert "st.local" in emitter.generate(compiled[-1], targets.choose(13000, 90))[0]


def test_remainders_are_exact_for_every_divisor(native):
    divisors = [1, 2, 3, 7, 1000, 1 << 16, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1] * 2
    keys = np.random.default_rng(0).integers(0, 2**32, 500, np.uint32)
    keys[:6] = 0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1
    table, x = native.UInt32(np.arange(64)), native.UInt32(keys)
    jc.flush_kernel_cache()
    got, wanted = [], []
    for i, divisor in enumerate(divisors):
        rest, exact = (x ^ (i + 1)) % divisor, (keys ^ (i + 1)) % divisor
        got.append(rest + sum(jc.gather(native.UInt32, table, rest >> k & 63) for k in range(1, 5)))
        wanted.append(exact + sum(exact >> k & 63 for k in range(1, 5)))
    jc.eval(got)
    assert rolled_loops() == 1
    assert_array_equal([each.numpy() for each in got], wanted)


def test_turns_that_need_each_other_stay_as_they_are(native):
    def program(t):
        table, found = t.UInt32(np.arange(64)[::-1]), [jc.arange(t.UInt32, LANES)]
        for i in range(20):
            keys = [found[-1] * (i + 2) >> k & 63 for k in range(1, 5)]
            found.append(sum(jc.gather(t.UInt32, table, key) for key in keys))
        return found

    compare(native, program, loops=0, tolerance=0)


def test_rolled_writes_keep_subnormals_and_report_stray_indices(native):
    tiny, index = np.float32(2.0**-140), np.random.default_rng(0).integers(0, 5000, LANES)

    def scattered(size):
        target, x = native.Float(np.full(size, tiny)), native.UInt32(index)
        for i, k in np.ndindex(12, 4):
            value = native.Float(x & i + 1 & 3) * tiny
            jc.scatter_add(target, native.Array2f(value, value), x * (i + 2) ^ k + 1)
        return target.numpy()

    wanted = np.ones((1 << 16, 2))
    for i, k in np.ndindex(12, 4):
        np.add.at(wanted, index * (i + 2) ^ k + 1, (index & i + 1 & 3)[:, None])
    jc.flush_kernel_cache()
    assert_array_equal(scattered(wanted.size), wanted.ravel() * tiny)
    assert rolled_loops() == 1
    with pytest.raises(IndexError):
        scattered(1 << 16)


def test_rolled_records_may_straddle_the_end_of_a_private_copy(native):
    def program(t):
        target, x = jc.zeros(t.Float, 3 << 14), jc.arange(t.UInt32, LANES) + 500
        for i, k in np.ndindex(12, 4):
            value = t.Float(x & i + 1)
            jc.scatter_add(target, t.Array3f(value, value + 1, value + 2), x * (i + 1) ^ k + 1)
        return [target]

    compare(native, program, loops=1, tolerance=0)
