from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import coop


@dataclass
class Particle:
    position: object
    bounces: object
    name: str = "p"


class Pair(NamedTuple):
    a: object
    b: object


def times(t, trips, body, *state, **options):
    """The state after each lane has applied `body` its own number of times."""
    limit = t.UInt32(trips)
    return jc.while_loop(
        (t.UInt32(0), *state),
        lambda i, *_: i < limit,
        lambda i, *rest: (i + 1, *body(*rest)),
        **options,
    )[1:]


def test_each_lane_runs_its_own_number_of_times(t, mode):
    n, steps = jc.while_loop(
        (t.UInt32(1, 2, 3, 6, 5), t.UInt32(0)),
        lambda n, steps: n != 1,
        lambda n, steps: (jc.select(n % 2 == 0, n // 2, 3 * n + 1), steps + 1),
    )
    assert list(steps) == [0, 1, 7, 8, 5] and list(n) == [1] * 5


def test_a_symbolic_loop_is_one_kernel(t, launches):
    a, b = times(t, [1, 20, 3], lambda a, b: (b, a + b), t.Int32(0), t.Int32(1))
    jc.eval(a, b)
    assert len(launches()) == 1
    assert list(a) == [1, 6765, 2]


def test_a_python_condition_is_a_python_loop_until_it_becomes_an_array(t):
    assert jc.while_loop((1, "a"), lambda i, s: i < 3, lambda i, s: (i + 1, s * 2)) == (3, "aaaa")
    _, x = jc.while_loop((True, t.Float(1, 5)), lambda go, x: go, lambda go, x: (x < 3, x + 1))
    assert list(x) == [4, 6]
    (y,) = jc.while_loop((t.Float(1),), lambda y: y < 3, lambda y: (y + 1,), mode="scalar")
    assert y.item() == 3


def test_state_is_any_tree(t, mode):
    def body(p, d, pair):
        moved = Particle(p.position + t.Array3f(1, 0, 2), p.bounces + 1)
        return moved, {"z": None, "k": [d["k"][0] * 2, 7]}, Pair(pair.b, pair.a)

    start = Particle(t.Array3f(0), t.UInt32(0))
    entries, pair = {"k": [t.Float(1), 7], "z": None}, Pair(t.Int32(1), t.Int32(2))
    p, d, pair = times(t, [0, 1, 2], body, start, entries, pair)
    jc.eval(p, d, pair)
    assert_array_equal(p.position.numpy(), [[0, 1, 2], [0, 0, 0], [0, 2, 4]])
    assert list(d["k"][0]) == [1, 2, 4] and d["k"][1] == 7 and list(pair.a) == [1, 2, 1]
    assert list(start.bounces) == [0] and list(entries["k"][0]) == [1]


def test_what_the_body_changes_in_place_changes_for_the_caller(t, mode):
    def body(x, y, p, items):
        x += 1
        p.position.y += 2
        p.bounces = p.bounces + 1
        items[0] = items[0] * 2
        return x, y + 1, p, items

    state = t.Float(0), t.Float(0), Particle(t.Array3f(0), t.UInt32(0)), [t.Float(1)]
    result = times(t, [0, 1, 2], body, *state)
    assert [a is b for a, b in zip(result, state)] == [True, False, True, True]
    x, y, p, items = state
    jc.eval(state)
    assert list(x) == [0, 1, 2] and list(y) == [0] and list(items[0]) == [1, 2, 4]
    assert list(p.position.y) == [0, 2, 4] and list(p.bounces) == [0, 1, 2]


def test_a_generator_advances_once_per_iteration_of_its_lane(t, mode):
    rng, twin = t.PCG32(3), t.PCG32(3)
    draws = np.array([twin.next_uint32().numpy() for _ in range(3)])
    _, last = times(t, [1, 2, 0], lambda rng, x: (rng, rng.next_uint32()), rng, t.UInt32(0))
    assert list(last) == [draws[0, 0], draws[1, 1], 0]
    assert list(rng.next_uint32()) == [draws[1, 0], draws[2, 1], draws[0, 2]]


def test_one_object_in_two_slots_is_two_variables(t, mode):
    def body(a, b, p, q):
        a *= 2
        b -= 1
        p.bounces += 1
        q.bounces += 10
        return a, b, p, q

    seed, shared = t.Float(1, 2), Particle(None, t.UInt32(0))
    a, b, p, q = times(t, [3, 1], body, seed, seed, shared, shared)
    assert (list(a), list(b), list(seed)) == ([8, 4], [-2, 1], [1, 2])
    assert (list(p.bounces), list(q.bounces)) == ([3, 1], [30, 10])


def test_a_captured_initial_value_keeps_its_value(t, mode):
    x = t.Float(1, 2)
    assert list(times(t, [2, 3], lambda y: (y + x,), x)[0]) == [3, 8]


def test_a_single_counter_scatters_on_every_lane(t, mode):
    keys, bins = np.array([4, 0, 4, 2, 1]), jc.zeros(t.Int32, 5)
    where = t.UInt32(keys)

    def body(k):
        jc.scatter_add(bins, 1, (where + k) % 5)
        return (k + 1,)

    jc.while_loop((t.UInt32(0),), lambda k: k < 3, body)
    assert_array_equal(bins.numpy(), np.bincount((keys[:, None] + np.arange(3)).ravel() % 5))


@pytest.mark.parametrize("size", [3, 4])
def test_state_can_be_a_table_or_a_target_at_any_depth(t, mode, size):
    lane = jc.arange(t.UInt32, 3)

    def inner(table, target):
        jc.scatter_add(target, jc.gather(t.Float, table, lane), 2 - lane)
        return table, target

    def outer(table, target):
        jc.scatter_add(target, 100, 0)
        return times(t, [2, 0, 1], inner, table, target)

    table, target = jc.arange(t.Float, size) + 1, jc.zeros(t.Float, size)
    earlier = t.Float(target)
    result = times(t, [1, 2, 3], outer, table, target)
    assert result[0] is table and result[1] is target
    assert list(target)[:3] == [609, 0, 2] and not any(earlier)


def test_constant_and_unused_state_leave_no_code(native, launches):
    t, counts = native, []
    for extra in [], [t.Float(1, 2), t.Float(3, 4)]:
        x, *_ = times(
            t, [1, 2], lambda x, *e: (x * 3, *e[:1], *[v * v for v in e[1:]]), t.Float(1), *extra
        )
        jc.eval(x)
        counts.append(launches()[-1]["ir"].count("\n"))
    assert counts[0] == counts[1]


def test_tensors_as_state_and_as_condition(t, mode):
    start = np.array([[1, 2], [3, 9]], np.float32)
    (grown,) = jc.while_loop((t.TensorXf(start),), lambda a: a < 5, lambda a: (a * 2,))
    assert_array_equal(grown.numpy(), [[8, 8], [6, 9]])
    assert_array_equal(times(t, [2], lambda a: (a * a,), t.TensorXf(start))[0].numpy(), start**4)


def test_products_and_accumulations_under_divergence(t, mode):
    generator, trips = np.random.default_rng(0), np.arange(37) % 4
    w, x = generator.uniform(-1, 1, (3, 3)), generator.uniform(-1, 1, (3, 37))
    matrix, bias = coop.pack(t.TensorXf(w), t.TensorXf(np.zeros(3)), layout="training")
    sums = coop.zeros_like(matrix, bias)

    def body(v, matrix, sums):
        y = coop.matvec(matrix, v)
        coop.outer_product_accumulate(sums[0], y, v)
        coop.accumulate(sums[1], y)
        return y, matrix, sums

    v, *_ = times(t, trips, body, coop.CoopVec(*map(t.Float, x)), matrix, sums)
    outer, total = np.zeros((3, 3)), np.zeros(3)
    for step in range(3):
        on = trips > step
        outer, total = outer + w @ x[:, on] @ x[:, on].T, total + (w @ x[:, on]).sum(1)
        x = np.where(on, w @ x, x)
    assert_allclose(v.numpy(), x, atol=1e-5)
    for view, want in zip(coop.unpack(*sums), (outer, total)):
        assert_allclose(view.numpy().reshape(want.shape), want, atol=1e-4)


def test_an_evaluated_body_may_reduce_read_back_and_read_its_writes(t):
    seen, cells = [], t.Float(1, 0, 0, 0)

    def body(i, x):
        seen.append(jc.sum(x).item())
        jc.scatter(cells, jc.gather(t.Float, cells, i) * 2, i + 1)
        return i + 1, x + 1

    jc.while_loop((t.UInt32(0), t.Float(0, 1)), lambda i, x: i < 3, body, mode="evaluated")
    assert seen == [1, 3, 5] and list(cells) == [1, 2, 4, 8]


def test_lanes_that_an_evaluated_loop_has_left_do_not_enter_inner_loops(t, mode):
    def count_down(i, n):
        _, n = jc.while_loop((2 - i, n), lambda k, n: k != 0, lambda k, n: (k - 1, n + 1))
        return i + 1, n

    state = t.Int32(0, 1, 5), t.Int32(0)
    _, n = jc.while_loop(state, lambda i, n: i < 2, count_down, mode="evaluated")
    assert list(n) == [3, 1, 0]


def test_no_lanes_at_all(t, mode):
    (x,) = jc.while_loop((jc.zeros(t.Float, 0),), lambda x: x < 1, lambda x: (x + 1,))
    assert x.numpy().shape == (0,)


CHANGES = {
    "'x' has type Int32 before .* type Float32 after": (lambda t: t.Int32(0), lambda t: t.Float(0)),
    "'x' has type float before .* type Float32 after": (lambda t: 0.0, lambda t: t.Float(0)),
    "'x' is 0 before .* is 1 after": (lambda t: 0, lambda t: 1),
    "'x' has length 1 before .* length 2 after": (lambda t: [1], lambda t: [1, 2]),
    r"'x' has the keys \['a'\] .* \['b'\]": (lambda t: {"a": 1}, lambda t: {"b": 1}),
    "'x' has width 2 before .* width 3 after": (
        lambda t: t.Float(1, 2),
        lambda t: t.Float(1, 2, 3),
    ),
    r"'x.bounces\[0\]' has type int": (lambda t: Particle(1, [1]), lambda t: Particle(1, [""])),
    "'x' has 1 Float32 elements .* 2 Float32": (
        lambda t: coop.CoopVec(t.Float(1)),
        lambda t: coop.CoopVec(t.Float(1), t.Float(1)),
    ),
    r"'x' has shape \(2,\) .* \(1, 2\)": (
        lambda t: t.TensorXf([1, 2]),
        lambda t: t.TensorXf([[1, 2]]),
    ),
}


def test_a_change_of_type_or_structure_names_the_variable_and_both_sides(t, mode):
    for message, (before, after) in CHANGES.items():
        with pytest.raises(RuntimeError, match=f"while_loop 'march': {message}"):
            times(
                t, [1, 2], lambda _, f=after: (f(t),), before(t), labels=("i", "x"), label="march"
            )
    assert times(t, [1, 1], lambda k: (k + 1,), 0, strict=False) == (1,)


def test_misuse_is_explained(t):
    state = (t.Float(1, 2),)
    with pytest.raises(TypeError, match="a tuple of length 1, but returned Float32"):
        jc.while_loop(state, lambda x: x < 3, lambda x: x + 1)
    with pytest.raises(RuntimeError, match="length 1, but returned one of length 2"):
        jc.while_loop(state, lambda x: x < 3, lambda x: (x, x))
    with pytest.raises(TypeError, match=r"Bool array .* got Float32"):
        jc.while_loop(state, lambda x: x, lambda x: (x,))
    with pytest.raises(ValueError, match="got 'eager'"):
        jc.while_loop(state, lambda x: x < 3, lambda x: (x,), mode="eager")
    with pytest.raises(RuntimeError, match="evaluated loop cannot run inside"):
        times(t, [1, 2], lambda: times(t, [1], tuple, mode="evaluated"))


def test_an_exception_in_the_body_undoes_its_work(t):
    passed, captured, x = t.Float(0, 0), t.Float(0, 0), t.Float(1, 2)

    def inner(passed):
        jc.scatter(passed, 1, 0)
        jc.scatter(captured, 1, 0)
        return (passed,)

    def body(passed, x):
        x += 1
        times(t, [1, 1], inner, passed)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        times(t, [1, 2], body, passed, x)
    assert (list(passed), list(captured), list(x)) == ([0, 0], [0, 0], [1, 2])
    assert list(times(t, [1, 2], lambda x: (x * 2,), x)[0]) == [2, 8]


def test_nothing_escapes_a_symbolic_body_unnoticed(t):
    total, rng, leaked = t.Float(5), t.PCG32(2), []

    def count():
        nonlocal total
        total += 1
        return ()

    for body, state in (count, ()), (lambda x: (x + rng.next_float32(),), (t.Float(0),)):
        with pytest.raises(RuntimeError, match=r"changed a captured .* in place"):
            times(t, [1, 2], body, *state)
    assert total.item() == 5 and list(rng.next_uint32()) == list(t.PCG32(2).next_uint32())
    times(t, [1, 2], lambda x: (leaked.append(x + 1) or x,), t.Float(1, 2))
    with pytest.raises(RuntimeError, match="does not exist outside"):
        leaked[0].numpy()


def test_a_temporary_may_change_in_place(t, mode):
    def body(x):
        step = t.Float(1)
        step += x
        return (step,)

    assert list(times(t, [1, 2], body, t.Float(0))[0]) == [1, 2]


def test_a_counter_based_generator_gives_new_numbers_in_each_iteration(t, mode):
    def body(rng, old, new):
        return rng, new, rng.random(t.Float, 3)

    rng = jc.rng(1)
    _, old, new = times(t, [2, 2, 2], body, rng, t.Float(0), t.Float(0))
    assert len({*old, *new, *rng.random(t.Float, 3)}) == 9


def test_an_evaluated_body_may_work_at_another_width(t):
    table, total, grid = t.Float(1, 2, 3), t.Float(0), jc.zeros(t.TensorXf, (2, 3))
    jc.enable_grad(table)

    def body(k):
        values = jc.gather(t.Float, table, t.UInt32(0, 0, 2))
        jc.scatter_add(total, values, 0)
        grid[1, t.UInt32(0, 2)] += 1
        jc.if_stmt((), k > 9, lambda: jc.scatter_add(total, values, 0), lambda: None, mode=mode)
        return (k + 1,)

    mode = "evaluated"
    jc.while_loop((t.UInt32(0, 1, 2, 3),), lambda k: k < 2, body, mode=mode)
    jc.backward(+total)
    assert total[0] == 10 and list(table.grad) == [4, 0, 2]
    assert list(grid.array) == [0, 0, 0, 2, 0, 2]


def test_a_bound_that_is_no_count_is_refused(t):
    for bound, error in (-5, ValueError), ("a", TypeError):
        with pytest.raises(error):
            jc.while_loop((t.Int32(0),), lambda i: i < 2, lambda i: (i + 1,), max_iterations=bound)


def test_a_condition_that_lacks_its_return_is_refused(t):
    with pytest.raises(TypeError, match="while_loop: expected a condition, got None"):
        jc.while_loop((t.Int32(0),), lambda i: None, lambda i: (i + 1,))
    with pytest.raises(TypeError, match="if_stmt: expected a condition, got None"):
        jc.if_stmt((), None, lambda: 1, lambda: 2)
