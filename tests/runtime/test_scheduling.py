"""What shares a kernel, what is never launched, and which writes copy."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore.autodiff import region_tracing
from jitcore.runtime import cache, planning, walk

Memcpy, JIT = jc.KernelType.Memcpy, jc.KernelType.JIT


def ramp(t, n=10):
    return t.Float(np.arange(n))


def sizes(records):
    return [record["size"] for record in records]


def test_one_kernel_per_width(t, launches):
    a, b = ramp(t, 10), ramp(t, 7)
    results = a + 1, b * 2, a - 3, jc.sum(a * a), b + b
    assert not launches()
    assert jc.eval(results)
    assert sorted(sizes(launches())) == [7, 10]
    assert not jc.eval(results)
    assert results[3].item() == 285


def test_scheduled_arrays_join_the_next_kernel_while_they_live(t, launches):
    a = ramp(t)
    kept, dropped = a + 1, ramp(t, 5) + 1
    assert jc.schedule({"both": [kept, dropped]})
    assert not jc.schedule(a, t.Float(3))
    del dropped
    (a * 2).numpy()
    assert sizes(launches()) == [10]
    assert kept.state is jc.VarState.Evaluated


def test_a_kernel_waits_for_company(t, launches):
    a, b = ramp(t, 10), ramp(t, 7)
    jc.eval(a + 1, a + jc.sum(b))
    assert sizes(launches()) == [7, 10]


def test_reductions_store_no_operand(t, launches):
    x = ramp(t, 1 << 16)
    pool = t.Float._device().pool
    operand = x * 2 + 1
    before = pool.used
    total = jc.max(operand)
    assert total.item() == (1 << 17) - 1
    assert operand.state is jc.VarState.Unevaluated
    assert pool.used - before < 1 << 16
    assert sizes(launches()) == [1 << 16]


def test_a_dead_scatter_launches_nothing(t, launches):
    target, index = ramp(t), t.UInt32(1, 99)
    jc.scatter(target, jc.sum(ramp(t) * 2), index)
    jc.scatter_add(target, 1, index)
    del target
    assert not jc.eval()
    assert not launches(JIT, Memcpy, jc.KernelType.Memset)


def count_to_three(t, *targets):
    def body(state):
        i = t.UInt32._like(state[0])
        for target in targets:
            jc.scatter_add(target, 1, i)
        return [i + 1], i + 1 < 3

    return t.UInt32._like(region_tracing.region(t.Bool(True, True), [t.UInt32(0, 1)], body)[0])


def test_a_dead_scatter_in_a_loop_is_left_out(t, launches):
    dead = ramp(t)
    count_to_three(t, dead)
    del dead
    assert not jc.eval()

    kept, dead, too_short = ramp(t, 4), ramp(t), t.Float(0, 0)
    copy = t.Float(dead)
    count = count_to_three(t, kept, dead, too_short)
    del dead, too_short
    assert_array_equal(count.numpy(), [3, 3])
    assert_array_equal(kept.numpy(), [1, 3, 4, 3])
    assert [record["type"] for record in launches(JIT, Memcpy)] == [JIT]
    assert_array_equal(copy.numpy(), np.arange(10))


def test_a_loop_with_writes_runs_once(t, launches):
    target = ramp(t, 4)
    count = count_to_three(t, target)
    assert_array_equal(target.numpy(), [1, 3, 4, 3])
    assert count.state is jc.VarState.Evaluated
    assert len(launches()) == 1


def test_a_write_is_in_place_unless_somebody_can_read_the_old_values(t, launches):
    target, index = ramp(t, 1000), t.UInt32(1, 2)
    address = target._node.buffer.address
    for value in 5, 6, 7:
        jc.scatter(target, value, index)
    jc.eval()
    assert not launches(Memcpy)
    assert target._node.buffer.address == address

    for reader in t.Float, lambda x: x * 2, lambda x: jc.gather(t.Float, x, index):
        expected = reader(target).numpy()
        old = reader(target)
        jc.scatter_add(target, 1, index)
        jc.eval()
        assert sizes(launches(Memcpy)) == [1000]
        assert_array_equal(old.numpy(), expected)


def test_a_reader_that_has_run_no_longer_forces_a_copy(t, launches):
    target = ramp(t)
    total = jc.sum(target)
    jc.scatter(target, total, t.UInt32(0, 1))
    assert_array_equal(target.numpy()[:3], [45, 45, 2])
    assert not launches(Memcpy)


def test_a_write_that_reads_its_own_target_sees_the_old_values(t):
    target, lane = ramp(t, 300), jc.arange(t.UInt32, 300)
    jc.scatter(target, target, 299 - lane)
    assert_array_equal(target.numpy(), np.arange(300)[::-1])


def test_two_copies_of_one_array_are_written_apart(t):
    a = ramp(t, 3)
    b = t.Float(a)
    jc.scatter(a, 7, t.UInt32(0, 1))
    jc.scatter(b, 8, t.UInt32(1, 2))
    assert (list(a), list(b)) == ([7, 7, 2], [0, 8, 8])


def test_scatter_adds_share_a_kernel_until_somebody_looks(t, launches):
    target, index = ramp(t, 4), t.UInt32(0, 0, 3)
    for value in 1, 2, 3:
        jc.scatter_add(target, value, index)
    seen = t.Float(target)
    jc.scatter_add(target, 10, index)
    jc.scatter_reduce(jc.ReduceOp.Min, target, 20, index)
    assert (list(target), list(seen)) == ([20, 1, 2, 19], [12, 1, 2, 9])
    assert len(launches()) == 3


def test_float16_sums_do_not_stall(t):
    ones = t.Float16(np.ones(10_000))
    target = jc.zeros(t.Float16, 2)
    jc.scatter_add(target, ones, jc.arange(t.UInt32, 10_000) % 2)
    assert (list(target), jc.sum(ones).item()) == ([5000, 5000], 10_000)


@pytest.mark.parametrize("remembers", [False, True])
@pytest.mark.parametrize("axis", [None, 0])
def test_lazy_state_is_computed_once_after_the_first_steps(t, launches, axis, remembers):
    x, history, work = t.TensorXf(np.zeros((5, 2))), [], []
    for step in range(1, 8):
        x = x + 1
        error = x * x  # The program holds this too, but no step goes on from it.
        history += [x] * remembers
        assert jc.sum(error, axis=axis).numpy().sum() == 10 * step**2
        work.append(sum(record["operation_count"] for record in launches()))
    assert len({*work[3:]}) == 1
    assert x.state is jc.VarState.Evaluated


@pytest.mark.parametrize("width", [1, 10])
def test_kernels_of_one_evaluation_do_not_grow_either(t, launches, width):
    x, state = ramp(t), jc.zeros(t.Float, width)
    for _ in range(60):
        state = (state + 1) * 2 - jc.max(x + state) + 9
    assert state[0] == 120
    counts = [record["operation_count"] for record in launches()]
    assert max(counts[30:]) <= max(counts[:30])


@pytest.mark.parametrize("wrap", [lambda f: f, jc.fragment])
def test_a_loop_runs_in_one_kernel_of_an_evaluation(t, wrap):
    def weighted(x):
        (count,) = jc.while_loop((t.UInt32(0),), lambda k: k < x, lambda k: (k + 1,))
        return x * t.Float(count)

    x = ramp(t)
    jc.enable_grad(x)
    jc.flush_kernel_cache()
    jc.backward(jc.sum(wrap(weighted)(x)) ** 2)
    assert_array_equal(x.grad.numpy(), 2 * np.sum(x.numpy() ** 2) * x.numpy())
    assert sum(program.has_regions for program in cache.programs()) == 1


def test_lazy_state_does_not_grow_if_a_step_evaluates_twice(t, launches):
    x, work = ramp(t), []
    for _ in range(6):
        x = x + 1
        jc.eval(x * 2)
        jc.eval(x * 3)
        work.append(sum(record["operation_count"] for record in launches()))
    assert len({*work[2:]}) == 1


def test_a_first_evaluation_in_two_kernels_stores_nothing_extra(t):
    x = ramp(t)
    for _ in range(40):
        x = x + 1
    jc.eval(x + jc.sum(ramp(t, 5)))
    jc.eval(x * 2)
    assert x.state is jc.VarState.Unevaluated


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_long_traces_need_no_recursion(t):
    x = y = t.Int32(0, 1)
    for _ in range(100_000):
        y = y + x
    assert len(walk.Walk([y._node], ()).buffers) == 2
    assert len(planning.plan([y._node])) == 1


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_long_chain_of_writes_costs_the_same_per_write(t, launches):
    target = ramp(t, 3000)
    for i in range(3000):
        jc.scatter(target, -1, t.UInt32(i))
    assert (target.numpy() == -1).all()
    records = launches(JIT, Memcpy)
    assert len(records) == 3000
    assert max(record["operation_count"] for record in records) < 10


def test_memory_is_freed_without_the_cycle_collector(t):
    pool = t.Float._device().pool
    gc.disable()
    try:
        before = pool.used
        target = ramp(t, 4)
        count = count_to_three(t, target)
        lazy = jc.gather(t.Float, target * 2, count) / jc.sum(target)
        assert_array_equal(lazy.numpy(), np.float32(6) / np.float32(11))
        count_to_three(t, target)
        del target, count, lazy
        assert pool.used == before
    finally:
        gc.enable()


def test_threads_trace_and_evaluate_at_once(t):
    shared, results = ramp(t, 100) * 2, {}

    def work(number):
        total = jc.zeros(t.Float, 100)
        for _ in range(30):
            jc.scatter_add(total, shared + number, jc.arange(t.UInt32, 100))
            jc.eval(total, shared)
        results[number] = total.numpy()

    threads = [threading.Thread(target=work, args=(number,)) for number in (2, 3, 4, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in 2, 3, 4, 5:
        assert_array_equal(results[number], 30 * (np.arange(100) * 2 + number))


def test_a_write_shares_its_kernel_with_what_a_later_one_needs_stored(t, launches):
    x, target = t.Float(1, 2, 3), jc.zeros(t.Float, 5)
    jc.scatter(target, x * 2, t.UInt32(4, 0, 2))
    picked = jc.gather(t.Float, x * 2 + 1, t.UInt32(2, 0))
    jc.eval(picked)
    assert [record["size"] for record in launches()] == [3, 2]
    assert (list(target), list(picked)) == ([4, 0, 6, 0, 2], [7, 3])
