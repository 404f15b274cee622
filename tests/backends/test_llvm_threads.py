"""Several threads give the results of one, and survive signals and forks."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop
from jitcore.llvm import Float, Int64, TensorXf, UInt32
from jitcore.runtime import scheduler
from jitcore.tracing import lanes

LANES = 400_003
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and interval timers")


@pytest.fixture(autouse=True)
def five_threads():
    before = jc.thread_count()
    jc.set_thread_count(5)
    yield
    jc.set_thread_count(before)


def test_the_thread_count_is_checked():
    assert jc.thread_count() == 5
    jc.set_thread_count(0)
    assert jc.thread_count() == 1
    with pytest.raises(ValueError, match="got -1"):
        jc.set_thread_count(-1)
    with pytest.raises(TypeError):
        jc.set_thread_count(1.5)


def test_a_sum_does_not_depend_on_the_thread_count():
    values = np.random.default_rng(0).normal(size=5 * LANES)
    x, sums = jc.llvm.Float64(values), set()
    for threads in 1, 2, 5, 3:
        jc.set_thread_count(threads)
        sums.add(jc.sum(x).item())
    assert list(sums) == [pytest.approx(values.sum(), rel=1e-10)]


def test_scans_share_a_kernel_and_do_not_depend_on_the_thread_count(launches):
    values = np.random.default_rng(0).random(LANES, np.float32)
    x, counts, results = Float(values), (values * 2**32).astype(np.uint32), []
    for threads in 1, 5:
        jc.set_thread_count(threads)
        nodes = [lanes.scan(x._node, False), lanes.scan(UInt32(x * 2**32)._node, True)]
        nodes.append(lanes.reduce(jc.ReduceOp.Max, x._node, (1, len(x), 1)))
        scheduler.evaluate(nodes)
        assert len(launches()) == 1
        results.append([scheduler.read(node) for node in nodes])
    np.testing.assert_equal(*results)
    sums, wrapped, largest = results[0]
    np.testing.assert_allclose(sums, np.cumsum(values, dtype=np.float64), rtol=6e-8)
    np.testing.assert_array_equal(wrapped, np.cumsum(counts, dtype=np.uint32) - counts)
    assert largest == values.max()


def test_results_that_bypass_the_caches_are_complete():
    size = 3_000_001
    lane = jc.arange(Int64, size)
    wide, narrow = lane * 3, UInt32(lane)
    jc.eval(wide, narrow)
    np.testing.assert_array_equal(wide.numpy(), np.arange(size) * 3)
    np.testing.assert_array_equal(narrow.numpy(), np.arange(size))


@pytest.mark.parametrize("size", [37, 3_000_000], ids=["copies", "atomics"])
def test_colliding_writes_all_count(size):
    rng = np.random.default_rng(0)
    index, signs = rng.integers(0, 36, LANES), rng.choice([-1, 1], LANES)
    noisy = rng.normal(size=LANES).astype(np.float32)
    noisy[LANES // 2] = np.nan
    cases = [
        (Float, jc.ReduceOp.Add, np.add, np.float32(signs)),
        (Float, jc.ReduceOp.Max, np.maximum, noisy),
        (Float, jc.ReduceOp.Mul, np.multiply, np.float32(signs)),
        (Int64, jc.ReduceOp.Min, np.minimum, rng.integers(-(2**40), 2**40, LANES)),
        (UInt32, jc.ReduceOp.Or, np.bitwise_or, np.uint32(1) << np.uint32(np.arange(LANES) >> 14)),
    ]
    targets, positions = [jc.full(cls, 2, size) for cls, *_ in cases], UInt32(index)
    for target, (cls, combine, _, values) in zip(targets, cases):
        jc.scatter_reduce(combine, target, cls(values), positions)
    jc.eval(targets)
    for target, (_, _, ufunc, values) in zip(targets, cases):
        want = np.full(size, 2, values.dtype)
        with np.errstate(invalid="ignore"):
            ufunc.at(want, index, values)
        np.testing.assert_array_equal(target.numpy(), want)


def test_writes_to_one_element_combine_only_the_active_lanes():
    lane, total, lowest = jc.arange(UInt32, LANES), Float(0, 1), Int64(7, LANES)
    jc.scatter_add(total, Float(lane % 4), 1, lane % 4 != 2)
    jc.scatter_reduce(jc.ReduceOp.Min, lowest, Int64(lane), 1, lane > 1000)
    jc.eval(total, lowest)
    assert list(total) == [0, 1 + LANES // 4 * 4 + 1]
    assert list(lowest) == [7, 1001]


@pytest.mark.parametrize("counters", [1, 3])
def test_increments_hand_out_each_number_once(counters):
    lane, counts = jc.arange(UInt32, LANES), jc.zeros(UInt32, counters)
    index = lane % counters if counters > 1 else UInt32(0)
    tickets = jc.scatter_inc(counts, index, lane % 7 != 0).numpy()
    i = np.arange(LANES)
    for counter, count in enumerate(counts.numpy()):
        mine = tickets[(i % counters == counter) & (i % 7 != 0)]
        np.testing.assert_array_equal(np.sort(mine), np.arange(count))


def test_each_threads_outer_products_are_merged():
    xs = np.random.default_rng(0).integers(-2, 3, (20, LANES // 4))
    x, total = coop.CoopVec(*map(Float, xs)), coop.view(jc.zeros(TensorXf, (20, 20)))
    coop.outer_product_accumulate(total, x, x)
    np.testing.assert_array_equal(total.buffer.numpy().reshape(20, 20), xs @ xs.T)


def run_script(body):
    prelude = """
        import os, signal, sys
        import jitcore as jc
        from jitcore.llvm import UInt32
        jc.set_thread_count(3)

        def works():
            return jc.sum(jc.arange(UInt32, 1 << 22) & 1).item() == 1 << 21

        def spin(lanes, stuck):
            lane = jc.arange(UInt32, lanes)
            jc.eval(jc.while_loop((lane,), lambda i: i >= stuck, lambda i: (i | 1,)))
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(body)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@posix
def test_a_signal_stops_an_endless_kernel_and_its_handler_may_launch_others():
    output = run_script("""
        def interrupt(number, frame):
            if "launcher" not in frame.f_code.co_filename:  # Still tracing or compiling.
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                return
            print(works())
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        # One thread, all threads, and whichever takes the last chunk.
        for lanes, stuck in (3, 0), (1 << 20, 0), (1 << 20, (1 << 20) - 1):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                spin(lanes, stuck)
            except KeyboardInterrupt:
                print(works())
    """)
    assert output == ["True"] * 6


@posix
def test_a_forked_child_has_workers_of_its_own():
    output = run_script("""
        from jitcore.backends.llvm import thread_pool
        assert works()
        if os.fork() == 0:
            assert not thread_pool.idle
            print(works(), thread_pool.idle[0].size, flush=True)
            os._exit(0)
        print(os.wait()[1], works())
    """)
    assert output == ["True", "3", "0", "True"]


@posix
def test_workers_that_yield_as_on_windows_keep_the_order_of_a_scan():
    output = run_script("""
        import ctypes
        from jitcore.backends.llvm import thread_pool, engine
        address = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        engine.define("SwitchToThread", address)
        thread_pool._NAP = thread_pool._YIELD
        jc.set_thread_count(16)
        print(jc.cumsum(jc.arange(UInt32, 1 << 24) & 1)[-1])
    """)
    assert output == [str(1 << 23)]


def test_importing_the_package_does_not_load_llvm():
    assert run_script("print('llvmlite' in sys.modules)") == ["False"]
