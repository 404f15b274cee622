"""A frozen function does what the function would do, without tracing it again."""

import collections
import contextvars
import copy
import dataclasses
import functools
import logging
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore import coop, opt

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
Memcpy = jc.KernelType.Memcpy
OFFSET = None


def test_a_replay_launches_without_tracing(t, launches, monkeypatch):
    normalized = jc.freeze(lambda x: x / jc.sum(x) + t.Float(10, 20))
    for first in 1, 2, 3:
        assert list(normalized(t.Float(first, 4 - first))) == [10 + first / 4, 21 - first / 4]
        monkeypatch.setattr(t.Float, "__truediv__", None)
    assert normalized.n_recordings == 1
    assert [record["cache_hit"] for record in launches()[2:]] == [True] * 4


def test_literals_and_lazy_arguments_share_one_recording(t):
    scale = jc.freeze(lambda x, factor: x * factor)
    for i, x in enumerate([t.Float(3, 3), jc.full(t.Float, 3, 2), t.Float(1, 1) + 2]):
        assert list(scale(x, t.Float(i))) == [3 * i, 3 * i]
    assert scale.n_recordings == 1


def test_whatever_else_differs_records_again(t):
    add = jc.freeze(
        lambda a, b=0.0: a + (b[0] if isinstance(b, list | tuple) else b), warn_after=99
    )
    x, y = t.Float(-0.0, 2), t.Float(3, 4)
    calls = [(x,), (x, -0.0), (x, 1), (x, y), (x, x), (x, t.Float(x)), (x, [y]), (x, (y,))]
    calls += [(t.Float(1, 2, 3),), (t.Int32(1, 2), 1), (x, np.ones(2, "f")), (x, np.zeros(2, "f"))]
    for args in 2 * calls:
        assert repr(add(*args).numpy()) == repr(add.__wrapped__(*args).numpy())
    with jc.scoped_set_flag(jc.JitFlag.FastMath):
        add(x)
    assert add.n_recordings == len(calls) + 1
    add.clear()
    assert add.n_recordings == add.n_cached_recordings == 0


@dataclasses.dataclass(frozen=True)
class Box:
    content: Any


class Pair(NamedTuple):
    left: Any
    right: Any


def test_results_are_new_trees_with_the_same_aliasing(t):
    @jc.freeze
    def build(x):
        y = x + 1
        tensor, vector = t.TensorXf(y, (2, 1)), coop.CoopVec(y, 5) * 2
        return {"box": Box([y, y]), "pair": Pair(x, "text"), "more": (tensor, vector, t.Float(7))}

    results = [(x, build(x)) for x in (t.Float(1, 2), t.Float(3, 4), t.Float(5, 6))]
    for x, result in results:
        y, (tensor, vector, seven) = x.numpy() + 1, result["more"]
        first, second = result["box"].content
        assert first is second and result["pair"].left is x and result["pair"].right == "text"
        assert_array_equal(first.numpy(), y)
        assert_array_equal(tensor.numpy(), y[:, None])
        assert_array_equal(vector.numpy(), [2 * y, [10, 10]])
        assert seven.item() == 7
    assert build.n_recordings == 1


class Simulation:
    gain = 2

    def __init__(self, t):
        self.position, self.steps = t.Float(1, 2), t.UInt32(0)
        self.history = {"last": [t.Float(0, 0)]}
        self.frame, self.log = 0, logging.getLogger("simulation")

    def force(self):
        return self.position * self.gain

    @jc.freeze
    def step(self):
        self.log.debug("step")
        self.history["last"][0] = self.position
        self.position = self.position + self.force()
        self.steps += 1


def test_a_method_changes_what_its_object_holds(t, monkeypatch):
    a, b = Simulation(t), Simulation(t)
    Simulation.step.clear()
    start = a.position
    for simulation in a, a, b, a:
        simulation.frame += 1
        simulation.step()
    assert (list(a.position), list(a.history["last"][0]), a.steps[0]) == ([27, 54], [9, 18], 3)
    assert (list(b.position), list(start)) == ([3, 6], [1, 2])
    assert a.step.n_recordings == 1
    monkeypatch.setattr(Simulation, "gain", 1)
    b.step()
    assert list(b.position) == [6, 12]
    Simulation.step.clear()


def test_entries_come_and_go(t):
    @jc.freeze
    def move(state):
        state["done"].append(state.pop("todo") * 2)

    for i in range(3):
        state = {"todo": t.Float(i, 1), "done": []}
        move(state)
        assert list(state) == ["done"] and [list(x) for x in state["done"]] == [[2 * i, 2]]
    assert move.n_recordings == 1


def shifted(x):
    return x + OFFSET


def test_captured_arrays_and_numbers_are_never_stale(t, monkeypatch):
    scale, settings = t.Float(2), types.SimpleNamespace(power=1)
    table = np.ones(2, np.float32)
    helper = functools.partial(lambda weights, x: x * t.Float(weights), table)

    def function(x):
        return helper(shifted(x) * scale) ** settings.power

    frozen, x = jc.freeze(function), t.Float(1, 2)

    def recordings():
        assert list(frozen(x)) == list(function(x))
        return frozen.n_recordings

    for i in range(3):
        monkeypatch.setitem(globals(), "OFFSET", t.Float(i, 5))
        assert recordings() == 1
        scale += 1
        assert recordings() == 1
        scale = t.Float(i)
        assert recordings() == 1
    settings.power = 2
    assert recordings() == 2
    table[0] = 3
    assert recordings() == 3
    monkeypatch.undo()


def test_a_captured_index_is_no_mere_counter(t):
    @jc.freeze
    def count(bins):
        bins[which] += 1

    bins = [t.Float(0, 0), t.Float(0, 0)]
    for which in 0, 1, 1:  # noqa: B007
        count(bins)
    assert [x[0] for x in bins] == [1, 2]


def test_captured_state_is_assigned(t):
    total, latest, seen = t.Float(0, 0), None, []

    @jc.freeze
    def add(x):
        nonlocal total, latest
        total, latest = total + x, x * 2
        seen.append(x + 1)

    for i in range(5):
        seen.clear()
        add(t.Float(i, 1))
        assert (list(latest), list(seen[0])) == ([2 * i, 2], [i + 1, 2])
    assert (list(total), add.n_recordings) == ([10, 5], 2)


def test_generators_advance(t):
    draw = jc.freeze(lambda generator: generator.next_float32())
    frozen, plain = t.PCG32(5), t.PCG32(5)
    for _ in range(4):
        assert list(draw(frozen)) == list(plain.next_float32())
    assert draw.n_recordings <= 2

    draw = jc.freeze(lambda generator: generator.random(t.Float, 5))
    frozen, plain = jc.rng(seed=1), jc.rng(seed=1)
    for _ in range(4):
        assert list(draw(frozen)) == list(plain.random(t.Float, 5))
    assert draw.n_recordings <= 2


def test_an_array_in_a_cache_is_followed(t):
    hidden = functools.cache(lambda: t.Float(1, 2))
    hidden()
    add = jc.freeze(lambda x: x + hidden())
    for i in range(3):
        hidden()[0] = i
        assert list(add(t.Float(3, 4))) == [3 + i, 6]
    assert add.n_recordings == 1


def test_an_array_out_of_reach_can_come_from_state_fn(t):
    array = t.Float(1, 2)
    hidden = contextvars.ContextVar("hidden", default=array)
    blind = jc.freeze(lambda x: x + hidden.get(), constants=[hidden])
    add = jc.freeze(blind.__wrapped__, constants=[hidden], state_fn=lambda x: hidden.get())
    with pytest.warns(RuntimeWarning, match=r"Float32 array of width 2 .* state_fn"):
        for i in range(3):
            array[0] = i
            jc.eval(array)
            assert list(add(t.Float(3, 4))) == list(blind(t.Float(3, 4))) == [3 + i, 6]
    assert add.n_cached_recordings == add.n_recordings == 1


def test_a_replay_writes_in_place_only_where_nobody_else_looks(t, launches):
    @jc.freeze
    def bump(target, index):
        scratch = t.Float(1, 1, 1)
        for _ in range(2):
            jc.scatter(scratch, jc.sum(scratch), t.UInt32(0))
        jc.scatter_add(target, jc.sum(scratch), index)

    target, index = t.Float(0, 0, 0, 0), t.UInt32(1, 2)
    bump(target, index)
    launches()
    bump(target, index)
    assert [record["size"] for record in launches(Memcpy)] == [3]
    copy, lazy = t.Float(target), target * 2
    bump(target, index)
    assert [record["size"] for record in launches(Memcpy)] == [3, 4]
    assert (list(target), list(copy), lazy[1]) == ([0, 21, 21, 0], [0, 14, 14, 0], 28)


def test_a_write_to_a_copy_of_an_argument_leaves_the_argument(t):
    @jc.freeze
    def marked(x):
        y = t.Float(x)
        jc.scatter(y, -1, t.UInt32(0))
        return y

    x = t.Float(1, 2)
    assert [list(marked(x)) for _ in range(3)] + [list(x)] == [[-1, 2]] * 3 + [[1, 2]]


def test_a_replay_frees_intermediates_early(t):
    @jc.freeze
    def long(x):
        for _ in range(20):
            jc.eval(x := x + 1)
        return x

    x, pool = t.Float(np.zeros(1 << 16)), t.Float._device().pool
    long(x)
    jc.flush_malloc_cache()
    before = pool.reserved
    assert long(x)[0] == 20
    assert pool.reserved - before <= 2 << 18


def test_faults_are_reported_from_a_replay(t):
    look_up = jc.freeze(lambda index: jc.gather(t.Float, t.Float(5, 6), index))
    assert list(look_up(t.UInt32(1, 0))) == [6, 5]
    with pytest.raises(IndexError, match="index 2"):
        look_up(t.UInt32(1, 2)).numpy()


def test_inside_a_loop_or_a_recording_a_frozen_function_is_traced(t):
    double = jc.freeze(lambda x: x * 2)

    @jc.freeze
    def grow(x):
        return double(jc.while_loop((x,), lambda x: x < 10, lambda x: (double(x),))[0])

    assert [list(grow(t.Float(i, 11))) for i in (1, 3)] == [[32, 22], [24, 22]]
    assert (grow.n_recordings, double.n_recordings) == (1, 0)


def test_a_warning_names_what_keeps_changing(t):
    scale = jc.freeze(warn_after=2)(lambda x, options: x * options["rate"])
    for rate in 1, 2:
        scale(t.Float(1, 2), {"rate": rate})
    with pytest.warns(RuntimeWarning, match=r"options\['rate'\] changes") as caught:
        scale(t.Float(1, 2), {"rate": 3})
    assert caught[0].filename == __file__


def test_the_limit_drops_the_recording_used_least_recently(t):
    add, x = jc.freeze(lambda x, k: x + k, limit=2), t.Float(1, 2)
    assert [add(x, k)[0] for k in (1, 2, 1, 3, 1, 2)] == [2, 3, 2, 4, 2, 3]
    assert (add.n_recordings, add.n_cached_recordings) == (4, 2)


def test_freezing_can_be_switched_off(t):
    first = jc.freeze(lambda x: x[0], enabled=False)
    assert first(t.Float(4, 5)) == 4
    first.enabled = True
    with jc.scoped_set_flag(jc.JitFlag.KernelFreezing, False):
        assert first(t.Float(4, 5)) == 4
    assert first.n_recordings == 0


def test_gradients_of_arguments_are_read_and_left_behind(t):
    @jc.freeze
    def accumulate(x, index):
        loss = jc.sum(jc.gather(t.Float, x, index) ** 2) + jc.sum(x)
        jc.backward(loss)
        return loss

    x = t.Float(1, 2, 3)
    jc.enable_grad(x)
    for count in range(1, 5):
        loss = accumulate(x, t.UInt32(2, 2))
        assert (loss.item(), list(jc.grad(x))) == (24, [count, count, 13 * count])
        with pytest.raises(RuntimeError, match="cleared"):
            jc.backward(loss * 2)
    assert accumulate.n_recordings == 2


def test_a_training_step_replaces_its_parameters(t):
    def step(state, target):
        jc.backward((state["x"] - target) ** 2)
        state["momentum"] = state["momentum"] * 0.5 + jc.grad(state["x"])
        state["unused"] = state["x"] * 2
        state["x"] = jc.detach(state["x"]) - state["momentum"] * 0.125
        jc.enable_grad(state["x"])

    frozen = jc.freeze(step)
    plain, replayed = ({"x": t.Float(1, 2), "momentum": t.Float(0, 0)} for _ in range(2))
    jc.enable_grad(plain["x"], replayed["x"])
    for i in range(6):
        step(plain, t.Float(i))
        frozen(replayed, t.Float(i))
        assert list(replayed["x"]) == list(plain["x"]) and jc.grad_enabled(replayed["x"])
    assert frozen.n_recordings == 2


def test_forward_mode_reads_the_seed_of_each_call(t):
    @jc.freeze
    def tangent(x):
        return jc.forward_to(x * x)

    for seed in 1, 2, 3:
        x = t.Float(1, 2)
        jc.enable_grad(x)
        jc.set_grad(x, seed)
        assert list(tangent(x)) == [2 * seed, 4 * seed]
    assert tangent.n_recordings == 1


CROSSINGS = {
    "result": (lambda x: x * x, lambda f, x: (jc.backward(f(x)), jc.grad(x))[1]),
    "argument": (lambda y: jc.backward(y), lambda f, x: (f(x * x), jc.grad(x))[1]),
    "forward": (lambda x: jc.forward(x), lambda f, x: jc.grad((x * x, f(x))[0])),
}


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_derivatives_that_cross_the_call_are_right(t, crossing):
    function, derivative = CROSSINGS[crossing]
    frozen = jc.freeze(function)
    with pytest.warns(RuntimeWarning, match="without replay"):
        for i in range(3):
            x = t.Float(i, 5)
            jc.enable_grad(x)
            assert list(derivative(frozen, x)) == [2 * i, 10]


def test_tracked_results_that_nobody_differentiates_allow_a_replay(t):
    descent = opt.SGD(0.25, {"x": t.Float(8, 16)})

    @jc.freeze
    def step():
        jc.backward(descent["x"] ** 2)
        descent.step()
        return jc.sum(descent["x"])

    assert [step().numpy()[0] for _ in range(4)] == [12, 6, 3, 1.5]
    assert step.n_recordings == 1


TRAVERSALS = {
    "backward": lambda x, a, b: jc.backward(b + x),
    "forward": lambda x, a, b: jc.forward(x),
    "between results": lambda x, a, b: jc.forward(a),
    "enabled again": lambda x, a, b: (jc.enable_grad(b), jc.backward(b * 2)),
}


@pytest.mark.parametrize("traversal", TRAVERSALS)
def test_replayed_results_refuse_derivatives(t, traversal):
    powers, x = jc.freeze(lambda x: ((square := x * x) * square, square)), t.Float(3, 4)
    jc.enable_grad(x)
    powers(x)
    b, a = powers(x)
    assert (list(b), powers.n_recordings) == ([81, 256], 1)
    with pytest.raises(RuntimeError, match="through a replay"):
        TRAVERSALS[traversal](x, a, b)


@pytest.mark.parametrize("pick", [lambda x: x[x > 1], lambda x: x[jc.compress(x > 1)]])
def test_widths_that_depend_on_data_run_without_replay(t, pick):
    large = jc.freeze(pick)
    assert list(large(t.Float(1, 2, 3))) == [2, 3]
    with pytest.warns(RuntimeWarning, match="without replay, because compress"):
        assert list(large(t.Float(5, 0, 0))) == [5]


def test_a_schedule_that_reads_its_rate_runs_without_replay(t):
    descent = opt.SGD(1, {"x": t.Float(1)})
    decay = jc.freeze(lambda: descent.set_learning_rate(descent.learning_rate() / 2))
    with pytest.warns(RuntimeWarning, match="reads a learning rate"):
        decay(), decay(), decay()
    assert descent.lr == 0.125


def test_captured_local_memory_is_never_stale(t):
    local = jc.alloc_local(t.Float, 2)

    @jc.freeze
    def bump():
        local[0] += 1
        return local[0]

    with pytest.warns(RuntimeWarning, match="LocalMemory"):
        assert [bump().item() for _ in range(3)] == [1, 2, 3]


def test_suspended_derivatives_allow_a_replay(t):
    square, x = jc.freeze(lambda x: x * x), t.Float(3, 4)
    jc.enable_grad(x)
    with jc.suspend_grad():
        assert [square(x)[0] for _ in range(3)] == [9] * 3
    jc.backward(square(x))
    assert (list(jc.grad(x)), square.n_recordings) == ([6, 8], 2)


def test_a_frozen_dataclass_does_not_bring_unused_host_data_into_reach(t):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        gain: float = 2.0

    class Model:
        def __init__(self):
            self.settings, self.host = Settings(), np.zeros(3)
            self.x = t.Float(self.host + 1)

    model = Model()
    step = jc.freeze(lambda: model.x * model.settings.gain)
    for _ in range(3):
        model.host[0] += 1
        assert list(step()) == [2, 2, 2]
    assert step.n_recordings == 1


def test_a_replay_leaves_containers_as_the_function_would(t):
    @jc.freeze
    def rotate(queue, window):
        key = next(iter(queue))
        queue[key] = queue.pop(key) * 2
        window.append(queue[key])

    queue = {"a": t.Float(1), "b": t.Float(3)}
    for i in range(12):
        window = collections.deque([0], maxlen=1 + i // 6)
        rotate(queue, window)
        assert len(window) == window.maxlen
    assert [(key, x.item()) for key, x in queue.items()] == [("a", 64), ("b", 192)]


@pytest.mark.parametrize(
    ("make", "change", "look"),
    [
        (lambda: np.zeros(2), lambda host: host.fill(1), np.sum),
        (bytearray, lambda host: host.append(1), len),
        (lambda: np.random.default_rng(0), lambda host: host.random(), lambda host: host.random()),
    ],
)
def test_changes_to_host_data_are_made_in_every_call(t, make, change, look):
    @jc.freeze
    def double(x, host):
        change(host)
        return x * 2

    change(expected := make())
    want = look(expected)
    with pytest.warns(RuntimeWarning, match="it (changes|uses) host,"):
        for _ in range(3):
            assert double(t.Float(1), host := make()).item() == 2 and look(host) == want


def test_a_function_that_calls_pytorch_runs_without_replay(t):
    torch = pytest.importorskip("torch")
    negative = jc.freeze(jc.wrap("jitcore", "torch")(torch.neg))
    with pytest.warns(RuntimeWarning, match="exchanges arrays with torch"):
        assert [negative(t.Float(i, 5)).array[0] for i in range(3)] == [0, -1, -2]


def test_replays_in_several_threads_lose_no_update(t):
    total = t.Float(0, 0)
    bump = jc.freeze(lambda x: x.__iadd__(1))
    bump(total)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [bump(total) for _ in range(100)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert list(total) == [401, 401]


def test_frozen_functions_pickle_and_copy(t):
    assert pickle.loads(pickle.dumps(Simulation.step)) is Simulation.step
    simulation = Simulation(t)
    simulation.pull = jc.freeze(simulation.force)
    simulation.pull()
    for twin in copy.deepcopy(simulation), pickle.loads(pickle.dumps(simulation)):
        twin.position += 1
        assert (list(twin.pull()), list(simulation.pull())) == ([4, 6], [2, 4])


def _allocations(function, x, monkeypatch):
    """The result of a replay, and the bytes that were in use after each of its allocations."""
    pool, used = x._node.device.pool, []
    allocate, before = pool.allocate, pool.used

    def counted(*args):
        buffer = allocate(*args)
        used.append(pool.used - before)
        return buffer

    with monkeypatch.context() as patch:
        patch.setattr(pool, "allocate", counted)
        return function(x), used


def test_a_replay_of_many_steps_allocates_for_the_first_ones_only(t, monkeypatch):
    def steps(x):
        for _ in range(12):
            total = jc.zeros(t.Float, 4)
            jc.scatter_add(total, x, t.UInt32(3) - jc.arange(t.UInt32, 4))
            jc.eval(x := total + 1)
        return x

    frozen, x = jc.freeze(steps), t.Float(1, 2, 3, 4)
    first = frozen(x)
    second, used = _allocations(frozen, t.Float(5, 6, 7, 8), monkeypatch)
    assert (list(first), list(second), frozen.n_recordings) == (
        [13, 14, 15, 16],
        [17, 18, 19, 20],
        1,
    )
    assert len(used) <= 3


def test_a_replay_keeps_no_dead_buffer_while_it_allocates_another(t, monkeypatch):
    def steps(x):
        for dtype in t.Float, t.Int, t.UInt32, t.Float, t.Int:
            jc.eval(x := dtype(x) + 1)
        return x

    frozen, x = jc.freeze(steps), t.Float(np.zeros(256))
    frozen(x)
    result, used = _allocations(frozen, x, monkeypatch)
    assert result[255] == 5 and max(used) == 2 * 1024
