"""What a body assigns outside its state counts in every lane and iteration, in both modes."""

import dataclasses
import functools
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitcore as jc
from jitcore import opt

TOTAL = None
MODES = pytest.mark.parametrize("mode", ["symbolic", "evaluated"])


def repeat(t, mode, step, counts=(3, 0, 1)):
    limit = t.UInt32(counts)

    def body(i):
        step(i)
        return (i + 1,)

    jc.while_loop((t.UInt32(0),), lambda i: i < limit, body, mode=mode)


def add_to_global(x):
    global TOTAL
    TOTAL = TOTAL + x


def take_global():
    global TOTAL
    value, TOTAL = TOTAL, None
    return value


@dataclasses.dataclass
class Meter:
    total: object

    def add(self, x):
        self.total = self.total + x

    def __call__(self, x):
        add_to_global(x)


@MODES
def test_variables_attributes_and_items(t, mode):
    global TOTAL
    x, zero = t.Float(1, 2, 3), t.Float(0)
    total, count, pair, TOTAL = zero, 0, (zero, t.Array2f(0)), zero
    meter, items, table = Meter(zero), [zero, [0.0]], {"a": zero}
    space = types.SimpleNamespace(inner=types.SimpleNamespace(total=zero))
    bound, stats = functools.partial(meter.add, x), type("Stats", (), {"total": zero})

    def step(i):
        nonlocal total, count, pair
        total, count, pair = total + x, count + t.Float(1), (pair[0] + i, pair[1] + [0, x])
        items[0], items[1][0] = items[0] + x, items[1][0] + x
        table.update(a=table["a"] + x)
        space.inner.total, stats.total = space.inner.total + x, stats.total + x
        bound()
        meter(x)

    repeat(t, mode, step)
    sums = total, pair[1].y, items[0], items[1][0], table["a"], space.inner.total, meter.total
    assert [list(y) for y in (*sums, stats.total, take_global())] == [[3, 0, 3]] * 9
    assert (list(count), list(pair[0]), list(zero)) == ([3, 0, 1], [3, 0, 0], [0])


@MODES
def test_a_replaced_array_feeds_the_next_iteration_and_the_condition(t, mode):
    x = t.Float(1, 3, 20)

    def body(n):
        nonlocal x
        x = x * 2
        return (n + 1,)

    (n,) = jc.while_loop((t.Int32(0),), lambda n: x < 10, body, mode=mode)
    assert (list(n), list(x)) == ([4, 2, 0], [16, 12, 20])


@MODES
def test_branches_and_nesting(t, mode):
    x, total, picked, first = t.Float(1, 2, 3), t.Float(0), t.Float(-1), None

    def add(value):
        nonlocal total, first
        total, first = total + value, value

    def pick():
        nonlocal picked
        picked = x

    def choose(i):
        jc.if_stmt((), i == 1, lambda: add(x * 10), lambda: add(x), mode=mode)

    jc.if_stmt((), x > 1, lambda: add(x), lambda: add(-x), mode=mode)
    jc.switch(t.UInt32(1, 0, 1), [lambda: None, pick], mode=mode)
    assert (list(total), list(first), list(picked)) == ([-1, 2, 3], [-1, 2, 3], [1, -1, 3])
    repeat(t, mode, lambda _: repeat(t, mode, choose, 2))
    assert list(total) == [32, 2, 36]


@MODES
def test_a_helper_under_syntax_assigns_a_global(t, mode):
    @jc.syntax
    def run(n):
        while jc.hint(n > 0, mode=mode):
            if jc.hint(n != 2, mode=mode):
                add_to_global(t.Float(1))
            n -= 1

    sys.modules[__name__].TOTAL = t.Float(0)
    run(t.Int32(3, 0, 1))
    assert list(take_global()) == [2, 0, 1]


@MODES
def test_a_method_of_the_state_assigns_a_global(t, mode):
    def body(n, meter):
        meter(meter.total)
        return n - 1, meter

    sys.modules[__name__].TOTAL = t.Float(0)
    jc.while_loop((t.Int32(3, 0), Meter(t.Float(2))), lambda n, _: n > 0, body, mode=mode)
    assert list(take_global()) == [6, 0]


@MODES
def test_derivatives_flow_through_a_replaced_array(t, mode):
    x, meter = t.Float(1, 2, 3), Meter(t.Float(0))
    jc.enable_grad(x)
    repeat(t, mode, lambda _: meter.add(x * x))
    jc.backward(meter.total)
    assert list(x.grad) == [6, 0, 6]


def test_a_cache_may_be_filled_but_a_sum_needs_a_start(t):
    x, cache, sums, scratch = t.Float(1, 2, 3), {}, {}, [t.Float(1, 2)]

    def cached(i):
        if "table" not in cache:
            cache["table"] = t.Float(np.arange(5))
        scratch[0] = x * i

    def summed(_):
        sums["x"] = sums.get("x", 0) + x

    for _ in range(2):
        repeat(t, "symbolic", cached)
    assert list(cache["table"]) == [0, 1, 2, 3, 4]
    with pytest.raises(RuntimeError, match=r"sums\['x'\]' in every iteration"):
        repeat(t, "symbolic", summed)
    sums.clear()
    repeat(t, "evaluated", summed)
    assert list(sums["x"]) == [3, 0, 3]
    history = [x]
    with pytest.raises(RuntimeError, match=r"history\[2\]' in every iteration"):
        repeat(t, "symbolic", lambda _: history.append(history[-1] + x))


def test_a_captured_optimizer_cannot_be_assigned_to(t):
    sgd, sums = opt.SGD(0.1, {"x": t.Float(1, 2, 3)}), [t.Float(0)]

    def read(_):
        sums[0] = sums[0] + jc.detach(sgd["x"])

    def assign(_):
        sgd["x"] = sgd["x"] + 1

    repeat(t, "symbolic", read)
    assert list(sums[0]) == [3, 0, 3]
    with pytest.raises(RuntimeError, match="parameter of the captured 'sgd'"):
        repeat(t, "symbolic", assign)


@MODES
def test_a_replaced_array_keeps_its_type(t, mode):
    meter = Meter(t.Int32(0))
    with pytest.raises(RuntimeError, match=r"'meter\.total' has type Int32"):
        repeat(t, mode, lambda _: meter.add(0.5))


@MODES
def test_a_write_of_width_one_counts_in_every_lane(t, mode):
    x, uniform = t.Float(1, 2, 4), lambda i, y, _: i < 2

    def count(start, cond, step, passed=False, inner=False):
        total = t.Float(0)

        def body(i, y, own):
            def write():
                jc.scatter_add(own if passed else total, 1, 0)

            jc.if_stmt((), i < 9, write, lambda: None, mode=mode) if inner else write()
            return i + 1, step(y), own

        jc.while_loop((t.UInt32(0), start, total if passed else None), cond, body, mode=mode)
        return total.item()

    assert count(x, uniform, lambda y: y * 2) == count(x, uniform, lambda y: y * 2, True) == 6
    assert count(t.Float(0), uniform, lambda y: y + x, inner=True) == 6
    assert count(t.Float(0), lambda i, y, _: y < 4, lambda y: y + x) == 4 + 2 + 1
    assert count(x, uniform, lambda y: y) == count(t.Float(1), uniform, lambda y: y * 2) == 2


def test_an_evaluated_loop_that_reduces_writes_its_result_once(t):
    history, counter = jc.zeros(t.Float, 2), t.UInt32(0)

    def log(i, y):
        jc.scatter_add(history, jc.sum(y), i)
        return i + 1, y * 2

    def draw(i, y):
        return i + 1, y + jc.scatter_inc(counter, 0)

    state = t.UInt32(0), t.Float(1, 2)
    jc.while_loop(state, lambda i, y: i < 2, log, mode="evaluated")
    assert list(history) == [3, 6]
    with pytest.raises(RuntimeError, match="once in each of 2 lanes"):
        jc.while_loop(state, lambda i, y: i < 2, draw, mode="evaluated")


@MODES
def test_a_tensor_of_one_element_widens(t, mode):
    start = t.TensorXf([[0, 1], [5, 1]])

    def body(i, n, total, same):
        return i + 1, n + 1, total + i, same

    state = start, t.TensorXf(0), t.TensorXf([0]), t.TensorXf(7)
    _, n, total, same = jc.while_loop(state, lambda i, *_: i < 2, body, mode=mode)
    assert (n.numpy().tolist(), total.numpy().tolist()) == ([[2, 1], [0, 1]], [[1, 1], [0, 1]])
    assert same.shape == () and state[1].item() == 0
    (late,) = jc.while_loop(
        (t.TensorXf(0),), lambda y: y < 3, lambda y: (y + start + 1,), mode=mode
    )
    assert late.numpy().tolist() == [[3, 4], [6, 4]]
    one, two = (lambda: t.TensorXf(1)), (lambda: t.TensorXf(2))
    assert jc.if_stmt((), start > 0, one, two, mode=mode).numpy().tolist() == [[2, 1], [1, 1]]
    assert jc.if_stmt((), start > 0, two, lambda: start, mode=mode).numpy().tolist() == [
        [0, 2],
        [2, 2],
    ]


def test_a_frozen_helper_may_replace_an_array(t, mode):
    box = [t.Float(0)]

    @jc.freeze
    def add(_):
        box[0] = box[0] + 1

    repeat(t, mode, add)
    assert list(box[0]) == [3, 0, 1]


def test_a_body_may_replace_the_weights_of_a_layer(t, mode):
    net = jc.nn.Sequential(jc.nn.Linear(1, 1)).alloc(t.TensorXf)

    def shift(_):
        net.layers[0].bias = net.layers[0].bias + 1

    repeat(t, mode, shift, counts=3)
    assert net.layers[0].bias.item() == 3


def test_only_the_lanes_that_run_assign_to_an_optimizer(t):
    opt = jc.opt.SGD(0.1, {"x": t.Float(0, 0, 0)})

    def add(_):
        opt["x"] = opt["x"] + 1

    repeat(t, "evaluated", add)
    assert opt["x"].numpy().tolist() == [3, 0, 1]


def test_a_predicate_may_replace_an_array(t):
    probes = t.UInt32(0)

    def is_below(i):
        nonlocal probes
        probes = probes + 1
        return i < 1

    assert list(jc.binary_search(t.UInt32(0), t.UInt32(1, 7), is_below)) == [1, 1]
    assert list(probes) == [1, 3]


def test_threads_share_a_generator_in_the_state_of_their_loops(t):
    rng = jc.rng(1)

    def body(i, rng, x):
        time.sleep(1e-3)
        return i + 1, rng, rng.random(t.Float64, 1)

    def draw(_):
        return jc.while_loop((t.UInt32(0), rng, t.Float64(0)), lambda i, *_: i < 2, body)[2].item()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw, range(8)))) == 8


def test_an_evaluated_loop_refuses_to_repeat_random_numbers(t):
    rng = t.PCG32(1)

    def body(i, own):
        own.next_uint32(), own.next_uint32(), rng.next_uint32()
        return i + 1, own

    with pytest.raises(RuntimeError, match="repeated its numbers"):
        jc.while_loop((t.UInt32(0), rng), lambda i, _: i < 1, body, mode="evaluated")


def test_python_state_that_steers_the_trace_is_refused(t):
    x, clock, numbers, stack, table = t.Float(0), 0.0, iter(range(9)), [3, 2, 1], np.zeros(3)

    def tick():
        nonlocal clock
        clock += 0.5
        return clock

    def fill():
        table[:] += 1
        return t.Float(table)

    sources = {"clock": tick, "an iterator": lambda: next(numbers), "table": fill}
    for name, source in (sources | {"stack": lambda: stack.pop()}).items():
        with pytest.raises(RuntimeError, match=f"the body changes .*{name}"):
            jc.while_loop((x,), lambda x: x < 3, lambda x, source=source: (x + source(),))
    with pytest.raises(RuntimeError, match="changes the NumPy array"):
        jc.if_stmt((table,), x > 0, lambda table: table.fill(7), lambda _: None)


@pytest.mark.parametrize("value", [np.ones(3), jc.scalar.ArrayXf(1, 1, 1)])
def test_an_array_on_the_host_may_be_assigned_but_not_advanced(t, value):
    state = types.SimpleNamespace(value=value, total=t.Float(0))

    def add(make):
        state.value = make()
        state.total = state.total + t.Float(state.value)

    repeat(t, "symbolic", lambda _: add(lambda: value * 2))
    assert list(state.total) == [6, 0, 2]
    with pytest.raises(RuntimeError, match=r"changes .*value', but Python"):
        repeat(t, "symbolic", lambda _: add(lambda: state.value * 2))


def test_buffers_that_take_turns(t):
    arrays, memories = [t.Float(1), t.Float(2)], [jc.alloc_local(t.Float, 2) for _ in range(2)]
    repeat(t, "symbolic", lambda _: arrays.reverse(), (2, 0, 1))
    assert list(arrays[0]) == [1, 1, 2]
    with pytest.raises(RuntimeError, match="other local memory"):
        repeat(t, "symbolic", lambda _: memories.reverse())


def test_a_python_counter_that_only_counts_gets_a_warning(t):
    meter = Meter(0)
    with pytest.warns(RuntimeWarning, match="'meter.total', but Python does not run it for each"):
        repeat(t, "symbolic", lambda _: meter.add(1))
    assert meter.total == 1


@pytest.mark.filterwarnings("ignore:the fragment")
@pytest.mark.parametrize("function", [jc.sort, jc.flip, jc.fragment(lambda x: jc.sum(x))])
def test_state_that_is_about_to_widen_is_not_taken_for_one_lane(t, function):
    with pytest.raises(RuntimeError, match="belongs to a symbolic loop"):
        jc.while_loop((t.Float(0),), lambda x: x < 9, lambda x: (function(x) + t.Float(1, 2),))


def test_accumulating_a_gradient_counts_in_the_lanes_that_run(t, mode):
    x, scale = t.Float(1, 2, 3), t.Float(1)
    jc.enable_grad(x, scale)
    repeat(t, mode, lambda _: jc.accum_grad([x, scale], 1))
    assert (list(x.grad), list(scale.grad)) == ([3, 0, 1], [4])
