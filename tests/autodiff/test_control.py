"""Derivatives through loops and branches, and inside them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import coop

from .support import check_derivatives, check_second_derivatives, leaf, noise, read


def repeat(t, count, step, *state, **options):
    def body(k, *values):
        return k + 1, *step(k, *values)

    return jc.while_loop((t.UInt32(0), *state), lambda k, *_: k < count, body, **options)[1:]


class Programs:
    """Functions of six lanes, one number and a table of four."""

    def __init__(self, t, mode=None):
        self.t, self.mode = t, mode
        self.trips, self.lane = t.UInt32(0, 1, 2, 5, 3, 4), jc.arange(t.UInt32, 6)

    def repeat(self, step, *state, **options):
        return repeat(self.t, self.trips, step, *state, mode=self.mode, **options)

    def either(self, condition, first, second, *args):
        return jc.if_stmt(args, condition, first, second, mode=self.mode)

    def look_up(self, table, k):
        return jc.gather(self.t.Float64, table, (self.lane + k) % 4)

    def branch(self, x, s, table):
        return self.either(
            x > 0,
            lambda v: (jc.sqrt(v) * s, s),
            lambda v: (self.look_up(table, 1) * v, jc.log(-x)),
            x,
        )

    def switch(self, x, s, table):
        targets = [lambda v: v * s, lambda v: self.look_up(table * s, 0), lambda v: v]
        return jc.switch(self.lane % 3, targets, x * x, mode=self.mode)

    def recurrence(self, x, s, table):
        step = lambda k, y: [jc.sin(y * s + self.look_up(table, k)) * x]  # noqa: E731
        return self.repeat(step, x, max_iterations=5)

    def late(self, x, s, table):
        """The first parameter becomes differentiable in the third iteration."""
        one = self.t.Float64(1)
        return self.repeat(lambda k, a, b, c: [a * b, b + c, c * x + s], one, one * 2, one * 3)[0]

    def plain_sum(self, x, s, table):
        step = lambda k, y, z: [y + self.look_up(table, k) * x, z - jc.sum(table) * s]  # noqa: E731
        return self.repeat(step, x, s, max_iterations=-1)

    def no_sum(self, x, s, table):
        return self.repeat(lambda k, y, z: [y + z * x, s * x], x, s, max_iterations=-1)

    def inner_sums(self, x, s, table):
        """The inner loop is a plain sum, but the outer one uses what that adds to."""
        inner = lambda j, y, z: [y + x * s, z + self.look_up(table, j)]  # noqa: E731
        return self.repeat(lambda k, y, z: repeat(self.t, 2, inner, y, y + z), x, s)

    def outrun(self, x, s, table):
        return self.repeat(lambda k, y: [jc.cos(y) * s + x], x, max_iterations=2)

    def nested(self, x, s, table):
        def outer(k, y):
            inner = lambda j, z: [jc.sin(z) * y + self.look_up(table, j + k)]  # noqa: E731
            looped = lambda v: repeat(self.t, k + 1, inner, v, mode=self.mode)[0]  # noqa: E731
            return [self.either((self.lane + k) % 2 == 0, looped, lambda v: v * s, y)]

        return self.repeat(outer, x)

    def table_in_state(self, x, s, table):
        return self.repeat(lambda k, y, held: [y * self.look_up(held, k), held], x, table * s)[0]

    def scatter_add(self, x, s, table):
        bins = table * table

        def step(k, y):
            add = lambda: jc.scatter_add(bins, y * s, (self.lane + k) % 4)  # noqa: E731
            self.either(self.lane != k, add, lambda: None)
            jc.scatter_add(bins, x, k % 4)
            return [y * x]

        return [*self.repeat(step, x), bins]

    def overwrite(self, x, s, table):
        out = jc.tile(table, 3)

        def step(k, y):
            jc.scatter(out, 1, 2 * self.lane, self.lane == 3)
            jc.scatter(out, y * s, 2 * self.lane + k % 2, k < 3)
            return [y * x]

        self.repeat(step, x)
        return out

    def network(self, x, s, table):
        a, b = coop.pack(jc.reshape(self.t.TensorXf64(table), (2, 2)), self.t.TensorXf64(table)[:2])
        step = lambda k, v: [jc.tanh(coop.matvec(a, v, b)) * s]  # noqa: E731
        return list(self.repeat(step, coop.CoopVec(x, s), max_iterations=8)[0])


NAMES = ["branch", "switch", "recurrence", "late", "plain_sum", "no_sum", "outrun", "nested"]
NAMES += ["inner_sums", "table_in_state", "scatter_add", "network"]
POINT = np.array([0.5, -0.4, 0.9, 0.7, -0.8, 0.3]), [0.6], noise(0, 4)
reference = pytest.mark.parametrize("t", ["reference"], indirect=True)


@pytest.mark.parametrize("name", [*NAMES, "overwrite"])
def test_symbolic_control_flow(t, name):
    check_derivatives(t, getattr(Programs(t), name), *POINT)


@reference
@pytest.mark.parametrize("name", [*NAMES, "overwrite"])
def test_evaluated_control_flow(t, name):
    check_derivatives(t, getattr(Programs(t, "evaluated"), name), *POINT)


@reference
@pytest.mark.parametrize("name", ["branch", "late", "plain_sum", "scatter_add", "network"])
def test_second_derivatives(t, name):
    check_second_derivatives(t, getattr(Programs(t), name), *POINT)


def test_a_long_loop_without_a_bound(t):
    x = leaf(t.Float64, 1.01, 0.99)
    jc.backward(repeat(t, t.UInt32(200, 70), lambda k, y: [y * x], t.Float64(1)))
    assert_allclose(x.grad.numpy(), [200 * 1.01**199, 70 * 0.99**69])


def test_state_of_width_one_beside_wide_state(t):
    rate = leaf(t.Float, 0.5, -2, 3)
    step = lambda k, idle, y: [idle, y * rate + 1]  # noqa: E731
    _, y = repeat(t, 2, step, t.Float(9.5), t.Float(2), max_iterations=2)
    jc.backward(jc.sum(y))
    assert_array_equal(rate.grad.numpy(), [3, -7, 13])


def test_the_derivative_does_not_call_python_again_and_takes_one_kernel(t, launches):
    x, calls = leaf(t.Float, 1, 2, 3), []
    (y,) = repeat(t, 3, lambda k, y: [calls.append(k.state) or y * x], t.Float(1), max_iterations=3)
    jc.backward(y)
    assert_array_equal(read([y, x.grad]), [[1, 8, 27], [3, 12, 27]])
    assert len(calls) == len(launches()) == 1


def test_a_loop_of_width_one_whose_result_is_used_in_many_lanes(t):
    x = leaf(t.Float, 2)
    jc.backward(repeat(t, 3, lambda k, y: [y * x], t.Float(1))[0] * t.Float(1, 2, 3))
    assert x.grad.item() == 72


def test_a_body_that_only_detaches_its_state(t):
    x = leaf(t.Float, 2, 3)
    jc.backward(repeat(t, t.UInt32(3, 0), lambda k, y: [jc.detach(y)], x))
    assert_array_equal(x.grad.numpy(), [0, 1])


def test_a_body_that_cannot_be_repeated_is_refused(t):
    x, counter, out = leaf(t.Float, 2, 3), t.UInt32(0), jc.zeros(t.Float, 2)
    append = lambda: jc.scatter(out, x * x, jc.scatter_inc(counter, t.UInt32(0)))  # noqa: E731
    jc.if_stmt((), x > 2, append, lambda: None)
    with pytest.raises(RuntimeError, match="scatter_inc"):
        jc.backward(out)


def test_enabling_a_captured_array_too_late_is_refused(t):
    x = t.Float(1, 2)
    (y,) = repeat(t, 3, lambda k, y: jc.enable_grad(x) or [y * x], t.Float(1))
    with pytest.raises(RuntimeError, match="Call enable_grad before"):
        jc.backward(y)


def test_a_plain_sum_stores_nothing(t, monkeypatch):
    monkeypatch.delattr("jitcore.autodiff.states.Store")
    x = leaf(t.Float, 1, 2)
    inner = lambda j, y: [jc.select(j > 0, jc.fma(x, x, y), y)]  # noqa: E731
    jc.backward(repeat(t, 100, lambda k, y: repeat(t, 3, inner, y - x), t.Float(0)))
    assert_array_equal(x.grad.numpy(), [300, 700])


def test_state_that_depends_on_nothing_tracked_stays_constant(t):
    x = leaf(t.Float, 1, 2)
    y, z = repeat(t, 2, lambda k, y, z: [y * z, z * 2], x, t.Float(3))
    assert jc.grad_enabled(y)
    assert not jc.grad_enabled(z)


def test_lanes_that_overwrite_each_other_in_a_region_are_refused(t):
    x, out = leaf(t.Float, 1, 2, 3), jc.zeros(t.Float, 2)
    jc.if_stmt((), x > 1, lambda: jc.scatter(out, x, t.UInt32(0, 1, 1)), lambda: None)
    jc.backward(out)
    with pytest.raises(RuntimeError, match="several lanes write one element"):
        x.grad.numpy()


def test_an_extremum_scattered_in_a_region_is_refused(t):
    x, out = leaf(t.Float, 1, 2, 3), jc.zeros(t.Float, 1)
    repeat(t, 2, lambda k: jc.scatter_reduce(jc.ReduceOp.Max, out, x, 0) or [])
    with pytest.raises(RuntimeError, match=r"ReduceOp\.Max"):
        jc.backward(out)


def test_a_body_with_local_memory_of_its_own(t):
    def step(k, y):
        local = jc.alloc_local(t.Float, 3, t.Float(2))
        local[k] = t.Float(5)
        return [y * local[1]]

    x = leaf(t.Float, 1, 2)
    jc.backward(repeat(t, 3, step, x))
    assert_array_equal(x.grad.numpy(), [20, 20])


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_backward_inside_a_body(t, mode):
    x, s, table = leaf(t.Float, 1, 2, 3), leaf(t.Float, 2), leaf(t.Float, 1, 2)
    weights = leaf(t.TensorXf, np.ones((1, 2)))
    trips, squares, matrix, doubled = t.UInt32(0, 1, 3), table * table, coop.pack(weights), x * 2

    def step(k):
        jc.backward(doubled * s + jc.gather(t.Float, squares, k % 2))
        learn = lambda: jc.backward(coop.matvec(matrix, coop.CoopVec(t.Float(k), 1))[0])  # noqa: E731
        jc.if_stmt((), k > 0, learn, lambda: None, mode=mode)
        return []

    repeat(t, trips, step, mode=mode)
    got = read(jc.grad([x, s, table, weights]))
    for gradient, wanted in zip(got, [[0, 4, 12], [22], [6, 4], [[3, 2]]]):
        assert_array_equal(gradient, wanted)


@pytest.mark.parametrize("traverse", ["backward", "forward"])
def test_newtons_method_differentiates_inside_the_loop(t, traverse):
    def step(k, x):
        x = leaf(t.Float, x)
        y = x * x - t.Float(2, 9)
        jc.backward(y) if traverse == "backward" else jc.forward(x)
        return [jc.detach(x - y / (x.grad if traverse == "backward" else y.grad))]

    assert_allclose(repeat(t, 8, step, t.Float(1, 1))[0].numpy(), [2**0.5, 3], rtol=1e-6)


def test_backward_inside_a_loop_cannot_reach_earlier_iterations(t):
    x = leaf(t.Float, 1, 2)
    with pytest.raises(RuntimeError, match="other iterations"):
        repeat(t, 3, lambda k, y: jc.backward(y * x) or [y * x], t.Float(1))
    assert_array_equal(x.grad.numpy(), [0, 0])


def test_an_outer_gradient_cannot_be_read_while_a_region_sums_it(t):
    x = leaf(t.Float, 1, 2)
    with pytest.raises(RuntimeError, match="summed while"):
        repeat(t, 3, lambda k, y: jc.backward(x * x) or [x.grad], t.Float(1))


def test_a_body_selects_between_equal_values_with_different_derivatives(t):
    x = leaf(t.Float, 1, 2)

    def body(k, y):
        return k + 1, y + jc.select(k == 1, x, jc.detach(x))

    _, y = jc.while_loop((t.UInt32(0, 0), t.Float(0)), lambda k, y: k < 3, body)
    jc.backward(y)
    assert_array_equal(x.grad.numpy(), [1, 1])
