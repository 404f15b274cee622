"""A fragment gives what the plain call gives, and is traced once."""

import pickle
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore import llvm, nn, opt
from jitcore.autodiff import memo
from jitcore.ir.ops import Op
from jitcore.tracing import templates
from tests.autodiff import test_generated as generated
from tests.autodiff.support import check_derivatives, check_second_derivatives

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def tracked(array):
    jc.enable_grad(array)
    return array


def pending_nodes(*arrays):
    return len(templates.behind(x._node for x in jc.trees.variables(arrays)))


def polynomial(x, steps=50):
    for i in range(steps):
        x = x * 0.5 + i
    return x


def test_a_call_is_one_node_and_python_runs_once_for_each_signature(t):
    calls, count = [], 0

    @jc.fragment
    def f(x):
        nonlocal count
        count += 1
        calls.append(len(x))
        return polynomial(x)

    for x in t.Float(1, 2), t.Float(3, 4), t.Float(1, 2, 3), t.Float64(1, 2), t.Float(5, 6):
        y = f(x)
        assert pending_nodes(y) == 2
        assert_allclose(y.numpy(), polynomial(x.numpy()), rtol=1e-6)
    assert calls == [2, 3, 2] and f.n_traces == count == 3


def test_it_fuses_with_the_code_around_it_and_with_its_adjoint(t, launches):
    f, x = jc.fragment(lambda x: jc.sin(x) * x), tracked(t.Float(1, 2))
    y = f(x + 1) * 2
    jc.backward(y)
    jc.eval(y, x.grad)
    assert len(launches()) == 1
    assert_allclose(x.grad.numpy(), 2 * (np.cos([2, 3]) * [2, 3] + np.sin([2, 3])), rtol=1e-5)


GAIN = 1


def test_it_follows_what_it_captures(t, monkeypatch):
    scene = types.SimpleNamespace(table=t.Float(1, 2), offset=0)
    f = jc.fragment(lambda i: jc.gather(t.Float, scene.table, i) * GAIN + scene.offset)
    index = t.UInt32(1, 0)
    assert list(f(index)) == [2, 1]
    scene.table = t.Float(5, 6)
    assert list(f(index)) == [6, 5] and f.n_traces == 1
    scene.offset = 1
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert list(f(index)) == [13, 11]
    for _ in range(2):
        scene.table = tracked(t.Float(5, 6))
        jc.backward(f(t.UInt32(1, 1)))
        assert list(scene.table.grad) == [0, 4]


def test_a_changing_number_compiles_a_few_kernels(t, launches):
    f, x = jc.fragment(lambda x, time: x * time + time / 7), t.Float(1, 2)
    with pytest.warns(RuntimeWarning, match="differ in every call"):
        for i in range(2, 40):
            assert_allclose(f(x, i / 3).numpy(), np.array([1, 2]) * i / 3 + i / 21, rtol=1e-6)
    assert len({record["hash"] for record in launches()}) <= 6


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_width_that_keeps_changing_is_seldom_traced_beside_one_that_stays(t):
    f = jc.fragment(lambda x: x * 2)
    with pytest.warns(RuntimeWarning, match="differ in every call"):
        for width in range(2, 80):
            assert [len(f(jc.zeros(t.Float, n))) for n in (1, width)] == [1, width]
    assert f.n_traces < 25


def test_changes_in_place_reach_the_caller(t):
    def draw(rng, bins, x):
        x += rng.next_float32()
        jc.scatter_add(bins, x, rng.next_uint32() % 3)

    def run(f):
        state = t.PCG32(4), jc.zeros(t.Float, 3), t.Float(1, 2, 3, 4)
        for _ in range(4):
            f(*state)
        return np.concatenate([state[0].next_float32(), *state[1:]])

    assert_allclose(run(jc.fragment(draw)), run(draw), rtol=1e-6)


def test_a_result_is_the_very_array_that_the_function_returns(t):
    f = jc.fragment(lambda x: (x, y := x * 2, y, t.Float(x)))
    for x in t.Float(1, 2), t.Float(3, 4):
        same, y, again, copy = f(x)
        assert same is x and again is y and copy is not x


def test_a_loop_may_write_to_an_array_that_it_reaches_and_does_not_use(t):
    scene = {"gain": t.Float(2), "bins": jc.zeros(t.Float, 2)}
    f = jc.fragment(lambda x: x * scene["gain"])

    def body(i, x):
        jc.scatter_add(scene["bins"], x, i)
        return i + 1, f(x)

    jc.while_loop((t.UInt32(0, 1), t.Float(1, 5)), lambda i, x: i < 2, body)
    assert list(scene["bins"]) == [1, 7]


@pytest.mark.parametrize("wrap", [jc.fragment, lambda f: f])
@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_one_backward_pass_serves_two_devices(t, wrap):
    def last(x):
        return polynomial(jc.gather(type(x), x, jc.uint32_array_t(x)(1, 1)), 8)

    a, b = tracked(t.Float(1, 2)), tracked(llvm.Float(1, 2))
    jc.backward(wrap(lambda a, b: (last(a), last(b)))(a, b))
    assert list(a.grad) == list(b.grad) == [0, 2 / 256]


def test_a_trace_holds_no_node_of_the_programs(t):
    ramp = jc.arange(t.Float, 5) * 2
    f = jc.fragment(lambda x: x * (jc.arange(t.Float, 5) * 2))
    jc.backward(f(x := tracked(t.Float(1, 1, 1, 1, 1))))
    assert list(x.grad) == list(ramp)
    weak = weakref.ref(ramp._node)
    del ramp
    assert weak() is None


def test_a_result_that_nobody_holds_is_not_computed(t, launches):
    @jc.fragment
    def f(x):
        bins = jc.zeros(t.Float, 7)
        jc.scatter_add(bins, x, t.UInt32(x))
        return x + 1, bins

    assert list(f(t.Float(1, 2))[0]) == [2, 3]
    assert [record["size"] for record in launches(*jc.KernelType)] == [2]


def test_results_have_separate_derivatives(t):
    f = jc.fragment(lambda x, y: (a := x * x, a * y, y * 3, jc.detach(x) + 1))
    x, y = tracked(t.Float(2)), tracked(t.Float(5))
    a, b, c, d = f(x, y)
    assert not jc.grad_enabled(d)
    jc.backward(c)
    jc.set_grad(b, 1)
    assert jc.backward_to(a).item() == 5 and y.grad.item() == 3


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_it_reads_only_in_the_lanes_that_run_a_loop(t, mode):
    table, trips = tracked(t.Float(1, 2, 3)), t.UInt32(3, 0, 2)
    f = jc.fragment(lambda y, i: y * jc.gather(t.Float, table, i))
    start = t.UInt32(0, 9, 1), t.UInt32(0), t.Float(1)
    body = lambda i, k, y: (i + 1, k + 1, f(y, i))  # noqa: E731
    *_, y = jc.while_loop(start, lambda i, k, y: k < trips, body, mode=mode)
    jc.backward(y)
    assert list(y) == [6, 1, 6] and list(table.grad) == [6, 6, 4]


def test_it_is_traced_once_in_a_loop_with_a_search_of_its_own(t):
    table = t.Float(0.5, 1.5, 2.5, 3.5)

    def weighted(x):
        seen = jc.alloc_local(t.Float, 4)

        def visit(i):
            seen[i] = jc.gather(t.Float, table, i)  # Out of range in the lanes that are off.
            return (i + 1,)

        (i,) = jc.while_loop((t.UInt32(0),), lambda i: i < jc.detach(x), visit)
        return x * x * seen[i - 1] / 8 + 1

    def slopes(f):
        x, turns = t.Float(1.5, 3.25, 9, 2), t.UInt32(3, 1, 0, 2)
        jc.enable_grad(x)
        _, y = jc.while_loop((t.UInt32(0), x), lambda k, _: k < turns, lambda k, y: (k + 1, f(y)))
        jc.backward(y)
        return np.array([y.numpy(), x.grad.numpy()])

    once, expected = jc.fragment(weighted), slopes(weighted)
    assert_allclose(slopes(once), expected, rtol=1e-6)
    count = once.n_traces
    assert_allclose(slopes(once), expected, rtol=1e-6)
    assert once.n_traces == count


def test_slopes_stay_finite_across_its_boundary(t):
    def slope(first, second, at):
        x = tracked(t.Float(at, 1))
        jc.backward(second(first(x)))
        return x.grad.numpy()

    for first, second, at in (jc.exp, lambda e: 1 / (1 + e), 200), (jc.square, jc.sqrt, 0):
        wanted = slope(first, second, at)
        assert wanted[0] == 0
        assert_allclose(slope(jc.fragment(first), second, at), wanted, rtol=1e-5)
        assert_allclose(slope(first, jc.fragment(second), at), wanted, rtol=1e-5)


def read_back(x, state):
    return x * x[0]


def replace(x, state):
    state["total"] = state["total"] + x
    state["history"].append(x * 2)
    return state["total"]


def read_gradient(x, state):
    return x + state["weight"].grad


def differentiate(x, state):
    jc.backward(state["weight"] * x)
    return x


def advance_clock(x, state):
    state["clock"].time += 1
    return x * state["clock"].time


def take_next(x, state):
    return x * state["gains"].pop()


def count_and_read_back(x, state):
    state["clock"].time += 1
    return x * x[0] * state["clock"].time


def reshape(x, state):
    state["image"] += type(state["image"])(x, (2, 1))
    return state["image"].array


def use_local(x, state):
    state["local"].write(x + state["local"].read(0), 0)
    return state["local"].read(0)


IMPURE = [read_back, replace, read_gradient, differentiate, count_and_read_back, use_local]


@pytest.mark.parametrize("function", [*IMPURE, advance_clock, take_next, reshape])
def test_what_no_trace_can_stand_for_runs_as_it_is(t, function):
    def run(f):
        state = {"total": t.Float(0, 0), "history": [], "weight": tracked(t.Float(2, 2))}
        state["weight"].grad = 7
        state |= {"clock": types.SimpleNamespace(time=0), "gains": [*range(2, 9)]}
        state["image"] = t.TensorXf([1, 2, 3])
        if function is use_local:
            state["local"] = jc.alloc_local(t.Float, 2, t.Float(1, 2))
        results = [f(t.Float(i, 2), state) for i in range(6)]
        return np.concatenate([*results, *state["history"], state["weight"].grad]).tolist()

    with pytest.warns(RuntimeWarning, match="traced in every call"):
        assert run(jc.fragment(function)) == run(function)


def test_a_mistake_raises_as_it_would_and_leaves_the_arrays_alone(t):
    x = t.Float(1, 2)
    with pytest.raises(ValueError, match="widths 2 and 3"):
        jc.fragment(lambda y: x + y)(t.Float(1, 2, 3))
    assert list(x) == [1, 2]


def test_a_frozen_function_sees_through_it(t):
    box = [t.Float(1, 2)]
    f = jc.fragment(lambda x: x * box[0] + t.Float(1, 3))
    frozen = jc.freeze(lambda x: f(x))
    for i in range(3):
        box[0] = t.Float(i, 1)
        assert list(f(t.Float(2, 2))) == list(frozen(t.Float(2, 2))) == [2 * i + 1, 5]
    assert frozen.n_recordings == 1


def test_another_thread_never_sees_a_placeholder(t):
    x, started, done = t.Float(1, 2), threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (jc.eval(x + 1), started.set(), done.wait()))
    thread.start()
    started.wait()
    f = jc.fragment(lambda: x * 2)
    with pytest.warns(RuntimeWarning, match="another thread"):
        assert list(f()) == [2, 4] and f.n_traces == 0
    done.set()
    thread.join()


def test_it_pickles():
    assert pickle.loads(pickle.dumps(jc.fragment(polynomial))).__wrapped__ is polynomial


@pytest.mark.parametrize("t", ["reference"], indirect=True)
@pytest.mark.parametrize(
    ("check", "count"), [(check_derivatives, 9), (check_second_derivatives, 2)]
)
def test_derivatives_of_generated_programs(t, check, count):
    @settings(max_examples=count)
    @given(generated.PROGRAMS)
    def run(program):
        check(t, jc.fragment(generated.function_of(t, program)), *generated.POINT)

    with warnings.catch_warnings(action="ignore"):  # Some write in loops.
        run()


# The library's own


def field(t, levels):
    grid = nn.HashGridEncoding(t.Float, 2, n_levels=levels, hashmap_size=64, init_scale=1)
    layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 4), nn.Tanh(), nn.Linear(-1, 1)
    return nn.pack(nn.Sequential(*layers).alloc(t.TensorXf))


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_training_step_has_as_many_nodes_whatever_the_network(t):
    def nodes(levels):
        net = field(t, levels)
        adam = opt.Adam(0.01, net)
        jc.backward(jc.mean(net(nn.CoopVec(t.Float(0.1, 0.6), t.Float(0.3, 0.2)))[0]))
        adam.step(eval=False)
        return pending_nodes(dict(adam))

    assert nodes(1) == nodes(8) < 40


def test_one_trace_of_a_network_serves_every_width_and_follows_its_settings(t, launches):
    net = nn.Sequential(nn.ScaleAdd(2.0), nn.LeakyReLU(0.5))
    for width in 3, 1, 0, 5:
        (y,) = net(nn.CoopVec(jc.opaque(t.Float, -1, width)))
        assert list(y) == [-1] * width
    net.layers[1].negative_slope = 0.25
    assert list(net(nn.CoopVec(t.Float(-1, 1)))[0]) == [-0.5, 2]


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_setting_that_keeps_changing_is_traced_only_once_it_stays(t):
    net, x = nn.Sequential(nn.ScaleAdd(2.0), nn.LeakyReLU(0.5)), nn.CoopVec(t.Float(-1, 1))

    def is_traced(slope):
        net.layers[1].negative_slope = slope
        y = net(x)
        assert list(y[0]) == [-2 * slope, 2]
        return pending_nodes(y) < 6

    assert sum(is_traced(i / 64) for i in range(2, 40)) == memo.PATIENCE
    assert [is_traced(0.75) for _ in range(3)] == [False, True, True]


def test_a_layer_of_the_users_runs_in_every_call(t):
    gains = iter([2, 3])

    class Gain(nn.Module):
        def __call__(self, x):
            return x * next(gains)

    net = nn.Sequential(nn.ReLU(), nn.Sequential(Gain()))
    assert [net(nn.CoopVec(t.Float(1, 1)))[0][0] for _ in range(2)] == [2, 3]


def eikonal_gradients(t, layers, batches):
    net = nn.Sequential(*layers).alloc(t.TensorXf, 2)
    adam, rng, loss = opt.Adam(0.1, net), np.random.default_rng(0), 0
    inputs = [tracked(t.Array2f(rng.random((2, 40), np.float32))) for _ in range(batches)]
    for p in inputs:
        (d,) = net(nn.CoopVec(p))
        jc.set_grad(d, 1)
        slope = jc.backward_to(p, create_graph=True)
        loss += jc.mean(jc.sin(3 * d) + d * jc.square(jc.norm(slope) - 1))
    jc.clear_grad(inputs)
    jc.backward(loss)
    found = [jc.grad(x) for x in (*inputs, *adam.values())]
    jc.eval(found)
    return [x.numpy() for x in found]


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("last", [[], [nn.Tanh()]])
def test_a_call_and_its_derivative_share_their_way_back(t, monkeypatch, last, batches):
    layers = [nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.Softplus(), nn.Linear(5, 1), *last]
    counts, load = [], (device := t.Float(0)._node.device).load
    count = lambda kernel: counts.append(len(kernel.find(Op.OUTER)))  # noqa: E731
    monkeypatch.setattr(device, "load", lambda kernel, code: count(kernel) or load(kernel, code))
    with jc.scoped_set_flag(jc.JitFlag.Debug):  # Which makes no fragments.
        wanted = eikonal_gradients(t, layers, batches)
    jc.flush_kernel_cache()
    counts.clear()
    for got, want in zip(eikonal_gradients(t, layers, batches), wanted):
        assert_allclose(got, want, rtol=1e-4, atol=1e-6)
    assert sum(counts) == 9 * batches  # Two for each matrix, and one for each bias.


def test_a_frozen_step_that_draws_numbers_compiles_in_its_first_call_only(t, launches):
    rng = jc.rng(5)
    step = jc.freeze(lambda: jc.sin(rng.random(t.Float, 10)))
    first, kernels = step().numpy(), {k["hash"] for k in launches()}
    drawn = [first, step().numpy(), step().numpy()]
    assert {k["hash"] for k in launches()} <= kernels
    plain = jc.rng(5)
    assert_allclose(drawn, [jc.sin(plain.random(t.Float, 10)).numpy() for _ in drawn])


def test_a_fragment_that_moves_lanes_takes_a_cotangent_under_one_mask_for_all(t):
    rolled = jc.fragment(lambda x: jc.roll(t.TensorXf(x), 1, 0).array)
    jc.enable_grad(x := t.Float(1, 2, 3))
    jc.backward(jc.select(jc.opaque(t.Bool, True), rolled(x), 0) * t.Float(4, 5, 6))
    assert list(x.grad) == [5, 6, 4]
