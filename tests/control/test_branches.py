import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import coop


def test_each_lane_gets_the_result_of_its_own_side(t, mode, launches):
    x, table = t.Float(-2, 1, 3), t.Float(1, 2, 3, 4, 5)
    result = jc.if_stmt(
        (x, table),
        x > 0,
        lambda x, table: {"y": x * 2, "v": t.Array2f(x, 1), "table": table, "tag": "a"},
        lambda x, table: {"tag": "a", "table": table, "v": t.Array2f(0, x), "y": t.Float(7)},
    )
    jc.eval(result)
    assert len(launches()) == 1
    assert list(result["y"]) == [7, 2, 6] and result["table"] is table and result["tag"] == "a"
    assert_array_equal(result["v"].numpy(), [[0, 1, 3], [-2, 1, 1]])


def test_a_python_condition_or_index_calls_one_function(t):
    assert jc.if_stmt((2,), np.False_, None, lambda x: x + 1) == 3
    assert jc.switch(1, [None, lambda x, y: x * y], 2, y=4) == 8
    with pytest.raises(IndexError, match="index -1 is out of range for 1 targets"):
        jc.switch(-1, [int])


def test_arms_guard_their_reads(t, mode):
    table, index = t.Float(10, 20), t.UInt32(1, 900, 0)

    def look_up(index, table):
        return jc.gather(t.Float, table * 2, index)

    assert list(jc.if_stmt((index, table), index < 2, look_up, lambda *_: t.Float(-1))) == [
        40,
        -1,
        20,
    ]


@pytest.mark.parametrize("size", [3, 5])
def test_writes_of_all_arms_and_levels_reach_the_caller(t, mode, size):
    target, lane = jc.zeros(t.Int32, size), jc.arange(t.UInt32, 3)

    def add(amount):
        def arm(target):
            jc.scatter_add(target, amount, 2 - lane)
            return target

        return arm

    def nested(passed):
        return jc.switch(lane, [add(1), add(2), add(3)], passed)

    assert jc.if_stmt((target,), lane > 0, nested, add(10)) is target
    jc.if_stmt((target,), lane == 0, lambda _: add(100)(target).ndim, lambda a: add(1000)(a).ndim)
    assert list(target)[:3] == [1003, 1002, 110]


def test_effects_run_once_however_the_results_are_evaluated(t, mode):
    counter, lane = t.UInt32(0), jc.arange(t.UInt32, 6)

    def ticket():
        return jc.scatter_inc(counter, t.UInt32(0)), lane * 2

    tickets, doubled = jc.if_stmt((), lane % 2 == 0, ticket, lambda: (t.UInt32(9), lane))
    assert list(doubled) == [0, 1, 4, 3, 8, 5]
    assert sorted(tickets) == [0, 1, 2, 9, 9, 9] and counter.item() == 3


def test_changes_in_place(t, mode):
    def bump(x, box):
        x += 10
        box["n"] = box["n"] + 1
        return x

    x, box, on = t.Float(1, 2), {"n": t.Int32(0)}, t.Bool(False, True)
    assert list(jc.switch(t.UInt32(on), [lambda x, _: x, bump], x, box)) == [1, 12]
    assert list(x) == [1, 2] and list(box["n"]) == [0, 1]
    assert jc.if_stmt((x, box), on, bump, lambda x, _: x) is x
    assert list(x) == [1, 12] and list(box["n"]) == [0, 2]


def test_a_generator_advances_only_in_the_lanes_that_draw(t, mode):
    rng, twin = t.PCG32(3), t.PCG32(3)
    first, second = (twin.next_uint32().numpy() for _ in range(2))
    targets = [lambda rng, active: rng.next_uint32(), lambda rng, active: t.UInt32(1)]
    drawn = jc.switch(t.UInt32(0, 1, 0), targets, rng, t.Bool(True, True, False))
    assert list(drawn) == [first[0], 1, 0]
    assert list(rng.next_uint32()) == [second[0], first[1], first[2]]


def test_inactive_lanes_of_a_switch_give_zero_and_write_nothing(t, mode):
    calls, index = t.UInt32(0), t.Int32(0, 1, -7, 1)

    def second(x, active):
        jc.scatter_add(calls, 1, 0, active)
        return x * 10, active

    targets, on = [lambda x, active: (x, active), second], t.Bool(True, True, False, False)
    y, seen = jc.switch(index, targets, t.Float(1, 2, 3, 4), active=on, label="shade")
    assert list(y) == [1, 20, 0, 0] and list(seen) == list(on) and calls.item() == 1


def test_a_switch_index_out_of_range_raises_once(t, mode):
    y = jc.switch(t.UInt32(0, 5, 1), [lambda: t.Float(1), lambda: t.Float(2)])
    with pytest.raises(IndexError, match=r"index 5 .* 2"):
        y.numpy()
    assert list(y) == [1, 0, 2]


def test_lanes_choose_their_matrix_inside_a_loop(t, mode):
    generator, lanes = np.random.default_rng(1), np.arange(19)
    matrices, x = generator.uniform(-1, 1, (2, 5, 5)), generator.uniform(-1, 1, (5, 19))
    views = coop.pack(*map(t.TensorXf, matrices))
    which, trips = t.UInt32(lanes % 2), t.UInt32(lanes % 3)
    layers = [lambda v, views, k=k: coop.matvec(views[k], v) for k in range(2)]
    _, y = jc.while_loop(
        (t.UInt32(0), coop.CoopVec(*map(t.Float, x))),
        lambda i, v: i < trips,
        lambda i, v: (i + 1, jc.switch(which, layers, v, views)),
    )
    want = [np.linalg.matrix_power(matrices[i % 2], i % 3) @ x[:, i] for i in lanes]
    assert_allclose(y.numpy(), np.transpose(want), atol=1e-5)


def test_modes_nest_in_any_order(t):
    x, hits = t.Int32(0, 1, 2, 3), t.Int32(0)

    def hit(x):
        jc.scatter_add(hits, 1, 0)
        return x * 10

    for outer, inner in ("symbolic", "evaluated"), ("evaluated", "symbolic"):

        def odd(x, inner=inner):
            return jc.if_stmt((x,), x > 1, hit, lambda x: -x, mode=inner)

        assert list(jc.if_stmt((x,), x % 2 == 1, odd, lambda x: x, mode=outer)) == [0, -1, 2, 30]
    assert hits.item() == 2


def test_evaluated_arms_may_reduce_and_change_captured_arrays(t):
    x, y = t.Float(1, 2, 3), t.Float(0, 0, 0)

    def scale(x):
        nonlocal y
        y += 1
        return x / jc.max(x).item() * 3 + 1

    assert list(jc.if_stmt((x,), x > 1, scale, lambda x: x, mode="evaluated")) == [1, 3, 4]
    assert list(y) == [0, 1, 1]
    with pytest.raises(RuntimeError, match="changed a captured Float32"):
        jc.if_stmt((), x > 1, lambda: y.__iadd__(1), lambda: y)


def test_arms_that_disagree_are_named(t, mode):
    on, one = t.Bool(True, False), t.Float(1)
    with pytest.raises(
        RuntimeError, match=r"'b' has type Float32 in true_fn, but .* Int32 in false"
    ):
        jc.if_stmt((), on, lambda: (one, one), lambda: (one, t.Int32(1)), rv_labels=("a", "b"))
    with pytest.raises(RuntimeError, match=r"'result' has length 1 in target 0, .* 2 in target 2"):
        jc.switch(t.UInt32(on), [lambda: [one], lambda: [one], lambda: [one, one]])
    with pytest.raises(RuntimeError, match="'result' has width 1 in true_fn, but has width 3"):
        jc.if_stmt((), on, lambda: one, lambda: t.Float(1, 2, 3))
    with pytest.raises(RuntimeError, match="'result' is 1 in true_fn, but is 2"):
        jc.if_stmt((), on, lambda: 1, lambda: 2)
    assert jc.if_stmt((), on, lambda: 1, lambda: 2, strict=False) == 2


def test_an_exception_in_the_second_arm_undoes_the_first(t):
    target = t.Float(0, 0, 0)
    with pytest.raises(ZeroDivisionError):
        jc.if_stmt((target,), t.Bool(True, False), lambda a: jc.scatter(a, 1, 0), lambda a: 1 / 0)
    assert list(target) == [0, 0, 0]


def test_the_mask_of_a_switch_counts_beside_a_python_index(t):
    targets, x = [lambda x, _: x, lambda x, _: x * 2], t.Float(1, 2)
    assert list(jc.switch(1, targets, x, t.Bool(False, True))) == [0, 4]
    assert list(jc.switch(1, targets, x, True)) == [2, 4]
    assert jc.switch(9, targets, x, False) is None


@pytest.mark.parametrize("strict", [True, False])
def test_lanes_cannot_choose_between_matrix_views(t, strict):
    a, b = coop.view(t.Float(1, 2)), coop.view(t.Float(3, 4))
    with pytest.raises(RuntimeError, match="is one MatrixView in true_fn, but is another"):
        jc.if_stmt((), t.Bool(True, False), lambda: a, lambda: b, strict=strict)
