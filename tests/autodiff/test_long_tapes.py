"""Reverse mode over many steps costs the same for each, and repeats no tracing."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import nn
from jitcore.autodiff import compaction, outlining, tape, transposes
from jitcore.ir.ops import Op
from jitcore.ir.passes import merging
from jitcore.runtime import cache


def particles(t, x, v):
    """A step that scatters and gathers."""
    grid, cell = jc.zeros(t.Float64, 8), t.UInt32(x) % 8
    jc.scatter_add(grid, v * jc.cos(x), cell)
    v = 0.9 * v + 0.01 * jc.gather(t.Float64, grid, cell) * jc.sin(x)
    return x + 0.01 * v, v


def pendulums(t, x, v):
    v = v - 0.01 * jc.sin(x)
    return x + 0.01 * v, v


def rollout(t, step, steps, speed, evaluate):
    x, v = jc.linspace(t.Float64, 0.5, 20.5, 21), speed * jc.linspace(t.Float64, 0, 1, 21)
    for _ in range(steps):
        x, v = step(t, x, v)
        if evaluate:
            jc.eval(x, v)
    return jc.sum(x * x)


@pytest.mark.parametrize(("step", "evaluate"), [(particles, 1), (particles, 0), (pendulums, 1)])
@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_adjoint_of_a_time_loop_is_a_few_small_kernels(t, launches, step, evaluate):
    def kernels(steps):
        speed = jc.opaque(t.Float64, 1)
        jc.enable_grad(speed)
        jc.backward(rollout(t, step, steps, speed, evaluate))
        slope, records = speed.grad.item(), launches()
        up, down = (rollout(t, step, steps, 1 + h, True).item() for h in (1e-7, -1e-7))
        assert slope == pytest.approx((up - down) / 2e-7, rel=1e-4)
        launches()
        return {record["hash"]: record["operation_count"] for record in records}

    short, long = kernels(30), kernels(90)
    assert len(long) <= len(short) + 2 < 24
    assert max(long.values()) <= 1.2 * max(short.values())


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_time_loop_that_never_evaluates_loads_no_kernel_for_each_step(t):
    speed = jc.opaque(t.Float64, 1)
    jc.enable_grad(speed)
    jc.flush_kernel_cache()
    jc.backward(rollout(t, particles, 40, speed, False))
    jc.eval(speed.grad)
    assert len(cache.programs()) < 20


@pytest.mark.parametrize("step", [particles, pendulums])
@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_second_derivative_of_a_time_loop_is_small_kernels_too(t, launches, step):
    def slope(at, create_graph=False):
        jc.enable_grad(speed := jc.opaque(t.Float64, at))
        jc.backward(rollout(t, step, 30, speed, True), create_graph=create_graph)
        return speed, speed.grad

    speed, first = slope(1, create_graph=True)
    jc.clear_grad(speed)
    jc.backward(first)
    second = speed.grad.item()
    assert max(record["operation_count"] for record in launches()) < 400
    up, down = (slope(1 + h)[1].item() for h in (1e-7, -1e-7))
    assert second == pytest.approx((up - down) / 2e-7, rel=1e-4)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_forward_mode_over_a_time_loop_is_small_kernels(t, launches):
    jc.enable_grad(speed := jc.opaque(t.Float64, 1))
    loss = rollout(t, pendulums, 90, speed, True)
    jc.forward(speed)
    slope = loss.grad.item()
    assert max(record["operation_count"] for record in launches()) < 200
    up, down = (rollout(t, pendulums, 90, 1 + h, True).item() for h in (1e-7, -1e-7))
    assert slope == pytest.approx((up - down) / 2e-7, rel=1e-4)


def test_a_table_that_each_step_reads_gets_every_gradient(t):
    table, x = t.Float(1, 2, 3), t.Float(0, 0)
    jc.enable_grad(table)
    for step in range(60):
        x = x + jc.gather(t.Float, table, t.UInt32(0, 1) + step % 2) * 2
        jc.eval(x)
    jc.backward(x)
    assert list(table.grad) == [60, 120, 60]


def tangled(t, x, v):
    """A step that is long enough to be compacted, and whose results depend on each other."""
    for _ in range(5):
        x, v = particles(t, x, v)
        v = v + 0.01 * jc.sqrt(x * x + 1) / (1 + jc.exp(-v)) - 0.001 * jc.sum(v)
    return x, v


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_an_evaluated_step_leaves_a_few_vertices_unless_somebody_holds_one(t):
    x, v = jc.linspace(t.Float64, 0.5, 20.5, 21), jc.zeros(t.Float64, 21)
    jc.enable_grad(v)
    sizes = []
    for step in range(4):
        x, v = tangled(t, x, v)
        with jc.suspend_grad(*[x] * (step == 3)):  # This remembers a vertex.
            jc.eval(x, v)
        sizes.append(len(tape.ancestors([tape.vertex_of(x)])))
    assert sizes[2] - sizes[1] < 8 < compaction.MIN_VERTICES < sizes[3] - sizes[2]


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_derivatives_of_a_scatter_of_many_entries_are_a_few_kernels(t, launches):
    def interleaved(x):
        return jc.ravel(t.ArrayXf([x * k for k in range(12)]))

    x = t.Float(1, 2, 3)
    _, tangent = jc.jvp(interleaved, (x,), (x,))
    assert tangent.numpy().tolist() == [k * i for i in (1, 2, 3) for k in range(12)]
    assert jc.vjp(interleaved, x)[1](tangent)[0].numpy().tolist() == [506, 1012, 1518]
    assert len(launches()) <= 5


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_backward_pass_that_was_seen_before_applies_no_rule(t, monkeypatch):
    def gradient(start, rate):
        x = t.Float64(start, 1)
        jc.enable_grad(x)
        step = lambda k, y: (k + 1, jc.sin(y) * x * rate)  # noqa: E731
        jc.backward(jc.while_loop((t.UInt32(0), x), lambda k, y: k < 2, step)[1])
        return x.grad.numpy()

    outlining.functions.clear()
    wanted = gradient(0.3, 0.7)
    outlining.functions.clear()
    gradient(0.9, 0.2)
    monkeypatch.setattr(transposes, "_chain", None)
    assert_allclose(gradient(0.3, 0.7), wanted, rtol=1e-12)


@pytest.mark.parametrize("bound", [None, 2, 4, 16])
def test_loops_of_any_length_need_no_bound(native, bound):
    t, trips = native, np.random.default_rng(0).integers(0, 40 if bound else 1500, 70)
    limit, rate = t.UInt32(trips), jc.opaque(t.Float64, 1.001, 70)
    jc.enable_grad(rate)
    step = lambda k, y: (k + 1, y * rate)  # noqa: E731
    start = t.UInt32(0), t.Float64(1)
    jc.backward(jc.while_loop(start, lambda k, y: k < limit, step, max_iterations=bound)[1])
    assert_allclose(rate.grad.numpy(), trips * 1.001 ** (trips - 1.0), rtol=1e-10)


@pytest.mark.parametrize(("bound", "debug"), [(None, False), (4, False), (32, True)])
def test_a_loop_around_vectors_may_go_forward_in_a_kernel_of_its_own(
    native, launches, monkeypatch, bound, debug
):
    t, trips = native, np.random.default_rng(0).integers(0, 150, 70)
    limit, rate = t.UInt32(trips), jc.opaque(t.Float64, 1.001, 70)
    monkeypatch.setattr(type(rate._node.device), "splits_adjoints", True)
    jc.enable_grad(rate)
    step = lambda k, on, y: (k + 1, k + 1 < limit, y * rate)  # noqa: E731
    start = t.UInt32(0), limit > 0, nn.CoopVec(t.Float64(1), 2)
    *_, (a, b) = jc.while_loop(start, lambda k, on, y: on, step, max_iterations=bound)
    with jc.scoped_set_flag(jc.JitFlag.Debug, debug):  # Which applies the rules one by one.
        jc.backward(a * b)
    assert_allclose(rate.grad.numpy(), 4 * trips * 1.001 ** (2 * trips - 1.0), rtol=1e-10)
    assert len(launches()) == 2


def test_a_loop_runs_forward_once_and_keeps_only_the_states_that_its_adjoint_reads(native):
    t, x = native, native.Float(0.5, 0.7)
    jc.enable_grad(x)
    step = lambda k, y, total: (k + 1, y * y, total + y)  # noqa: E731
    *_, total = jc.while_loop((t.UInt32(0), x, t.Float(0)), lambda k, y, _: y > 0.1, step)
    jc.flush_kernel_cache()
    jc.backward(total * total)
    assert x.grad[0] == pytest.approx(2 * 0.75 * 2)
    (program,) = cache.programs()
    kernel = x._node.device.lower(program.kernel)
    assert len(kernel.loops()) == 4  # Forward, and for each stretch: back, and forward again.
    assert len(kernel.find(Op.LOCAL)) == 2  # The latest values of y, and its checkpoints.


def test_many_loops_merge_in_a_few_rounds(native, monkeypatch):
    t, trips, rounds = native, native.UInt32(1, 2), mock.Mock(wraps=merging._Loops)
    monkeypatch.setattr(merging, "_Loops", rounds)
    step = lambda k, y: (k + 1, y * 2)  # noqa: E731
    starts = [(t.UInt32(0), t.Float(i, i)) for i in range(32)]
    total = sum(jc.while_loop(start, lambda k, y: k < trips, step)[1] for start in starts)
    jc.flush_kernel_cache()
    jc.eval(total)
    (program,) = cache.programs()
    rounds.reset_mock()
    assert len(total._node.device.lower(program.kernel).loops()) < 16 and rounds.call_count < 8
    assert list(total) == [992, 1984]


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_filling_a_table_row_by_row_takes_linear_work(t):
    rows, size = 40, 2048
    rate = t.TensorXf(np.full(size, 1.01))
    jc.enable_grad(rate)
    with jc.scoped_set_flag(jc.JitFlag.KernelHistory):
        table = jc.ones(t.TensorXf, (rows, size))
        for row in range(1, rows):
            table[row] = table[row - 1] * rate
        jc.backward(jc.sum(table))
        slopes = rate.grad.numpy()
    assert np.allclose(slopes, sum(k * 1.01 ** (k - 1) for k in range(rows)), rtol=1e-4)
    assert sum(launch["size"] for launch in jc.kernel_history()) < 12 * rows * size


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_first_step_back_adds_to_a_parameters_gradient_as_the_others_do(t, launches):
    x, rate, index = t.Float(1, 2, 3), t.Float(0.5, 0.25, 0.125), t.UInt32(1, 2, 0)
    jc.enable_grad(x, rate)
    for _ in range(6):
        y = jc.gather(t.Float, x, index)
        for _ in range(12):
            y = jc.sin(y) * rate
        x = jc.zeros(t.Float, 3)
        jc.scatter_add(x, y, index)
        jc.eval(x)
    x.grad = t.Float(1, 2, 3)
    launches()
    jc.backward_from(x)
    steps = [kernel["hash"] for kernel in launches() if kernel["operation_count"] > 50]
    assert len(steps) == 5 and len(set(steps)) == 1
