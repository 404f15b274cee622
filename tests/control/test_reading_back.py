"""Loops and branches that read an array that they write."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

LANES, LENGTH = 5, 6


def repeat(t, count, body, *state, **options):
    def step(i, *state):
        body(i, *state)
        return i + 1, *state

    return jc.while_loop((t.UInt32(0), *state), lambda i, *_: i < count, step, **options)[1:]


def rows(t):
    return jc.arange(t.UInt32, LANES) * LENGTH


def test_a_recurrence_along_each_row_is_one_kernel_and_a_check(t, launches):
    values = np.arange(LANES * LENGTH, dtype=np.float32)
    x, lengths = t.Float(values), [5, 0, 3, 1, 5]
    copy = t.Float(x)

    def body(i):
        jc.scatter_add(x, jc.gather(t.Float, x, rows(t) + i), rows(t) + i + 1)

    repeat(t, t.UInt32(lengths), body)
    wanted = values.reshape(LANES, LENGTH).copy()
    for row, length in zip(wanted, lengths):
        row[: length + 1] = row[: length + 1].cumsum()
    assert_array_equal(x.numpy(), wanted.ravel())
    assert_array_equal(copy.numpy(), values)
    assert len(launches()) == 2


def test_a_tridiagonal_solve_in_a_tensor(t):
    @jc.syntax
    def solve(x, diagonal):
        upper, i = jc.alloc_local(t.Float, LENGTH, 1 / diagonal), t.UInt32(1)
        x[:, 0] /= diagonal
        while i < LENGTH:
            upper[i] = 1 / (diagonal - upper[i - 1])
            x[lane, i] = (x[lane, i] - x[lane, i - 1]) * upper[i]
            i += 1
        while i > 1:
            i -= 1
            x[lane, i - 1] -= upper[i - 1] * x[lane, i]
        return x

    right, lane = np.random.default_rng(0).random((LANES, LENGTH)), jc.arange(t.UInt32, LANES)
    matrix = 3 * np.eye(LENGTH) + np.eye(LENGTH, k=1) + np.eye(LENGTH, k=-1)
    got = solve(t.TensorXf(right), t.Float(3)).numpy()
    assert_allclose(got, np.linalg.solve(matrix, right.T).T, atol=1e-6)


@pytest.mark.parametrize("kind", ["Float", "Float16", "UInt8"])
def test_records_of_zeros_as_state_with_a_shared_element_that_nobody_writes(t, kind):
    kind, lane = getattr(t, kind), jc.arange(t.UInt32, LANES)

    def body(i, cells):
        pair = jc.gather(kind, cells, 2 * lane + 1) + jc.gather(kind, cells, 2 * LANES) + 1
        jc.if_stmt((), lane != i, lambda: jc.scatter(cells, pair, 2 * lane + 1), lambda: None)

    (cells,) = repeat(t, 3, body, jc.zeros(kind, 2 * LANES + 1))
    assert list(cells) == [0, 2, 0, 2, 0, 2, 0, 3, 0, 3, 0]


def test_one_lane_may_use_the_whole_array(t):
    x = t.UInt32(1, 1, 0, 0, 0, 0)
    at = lambda i: jc.gather(t.UInt32, x, i)  # noqa: E731
    repeat(t, 4, lambda i: jc.scatter(x, at(i) + at(i + 1), i + 2))
    assert list(x) == [1, 1, 2, 3, 5, 8]


@pytest.mark.parametrize("written", [[1, 2], [2, 2]])
def test_lanes_that_see_each_others_writes_are_reported(t, written):
    def run():
        scratch = t.Float(1, 2, 3)

        def body(i, total):
            total += jc.gather(t.Float, scratch, t.UInt32(0, 1))
            jc.scatter(scratch, total, t.UInt32(written))

        return repeat(t, 2, body, t.Float(0))[0]

    with pytest.raises(RuntimeError, match=f"writes element {written[0]} .* another lane"):
        run().numpy()


@pytest.mark.parametrize("make", [jc.zeros, jc.arange])
def test_reading_the_whole_array_is_refused_even_where_that_folds(t, make):
    x = make(t.UInt32, 3)
    with pytest.raises(RuntimeError, match="only by index"):
        repeat(t, 3, lambda i: jc.scatter(x, x + 1, jc.arange(t.UInt32, 3) + i * 0))


def test_an_array_that_each_iteration_makes_anew_is_refused(t):
    lane, seen = jc.arange(t.UInt32, 2), jc.zeros(t.UInt32, 2)

    def body(_):
        jc.scatter_add(scratch := jc.zeros(t.UInt32, 2), 1, lane)
        jc.scatter_add(seen, jc.gather(t.UInt32, scratch, lane), lane)

    with pytest.raises(RuntimeError, match="all iterations would share it"):
        repeat(t, 3, body)
    repeat(t, 3, body, mode="evaluated")
    assert list(seen) == [3, 3]


@pytest.mark.parametrize("copy", [jc.copy, jc.detach])
def test_a_copy_does_not_follow_later_writes(t, copy):
    x, lane = t.Float(1, 2), t.UInt32(0, 1)

    def body(_):
        old = copy(x)
        jc.scatter_add(x, 1, lane)
        jc.gather(t.Float, old, lane)

    with pytest.raises(RuntimeError, match="read a copy made before it"):
        repeat(t, 2, body)


def test_an_array_that_each_iteration_resets_is_refused(t):
    lane, kept = jc.arange(t.UInt32, 2), []

    def count(_, x):
        x[:] = 0
        jc.scatter_add(x, 1, lane)

    for start in jc.zeros(t.Float, 2), t.TensorXf([1, 2]):
        with pytest.raises(RuntimeError, match="both assigned and scattered to"):
            repeat(t, 3, count, start)
    repeat(t, 3, lambda i: kept.append(x := t.Float(1, 2)) or jc.scatter_add(x, 1, lane))
    with pytest.raises(RuntimeError, match="all iterations would share it"):
        kept[-1].numpy()


@pytest.mark.parametrize("kind", ["UInt8", "Int8"])
def test_small_integers_wrap_before_they_are_compared(t, kind):
    x = getattr(t, kind)(100, 101, 9)

    def body(i):
        jc.scatter_reduce(jc.ReduceOp.Mul, x, 2, i)
        jc.scatter_add(x, t.UInt32(100) + i, i)
        jc.scatter_reduce(jc.ReduceOp.Max, x, 50 - 10 * i, i)

    repeat(t, 2, body)
    assert list(x) == [50, 47, 9]


def test_a_fragment_sees_the_writes(t):
    x, lane = t.Float(1, 2), t.UInt32(0, 1)
    twice = jc.fragment(lambda x: 2 * jc.gather(t.Float, x, lane))
    repeat(t, t.UInt32(3, 1), lambda _: jc.scatter(x, twice(x), lane))
    assert list(x) == [8, 4]


def test_with_derivatives_the_loop_is_evaluated(t):
    def product(x, **options):
        total = t.Float(0)

        def body(i):
            nonlocal total
            total = total + (last := jc.gather(t.Float, x, first + i))
            jc.scatter(x, last * jc.gather(t.Float, x, first + i + 1), first + i + 1)

        repeat(t, t.UInt32(2, 1), body, **options)
        return total + jc.gather(t.Float, x, first + 2)

    start, first = t.Float(1, 2, 3, 4, 5, 6), t.UInt32(0, 3)
    value, slope = jc.value_and_grad(product)(start)
    assert (list(value), list(slope)) == ([9, 10], [9, 4, 2, 1, 0, 1])
    with pytest.raises(RuntimeError, match="has no derivative"):
        jc.value_and_grad(product)(start, mode="symbolic")


def test_an_evaluated_statement_repeats_no_effect_and_a_frozen_one_keeps_its_check(t):
    lane = jc.arange(t.UInt32, 2)

    @jc.syntax
    def square_twice(x, index):
        x, turns, i = t.Float(x), jc.alloc_local(t.Float, 1, t.Float(0, 0)), t.UInt32(0, 1)
        while i < 2:
            turns[0] += 1
            jc.scatter(x, jc.gather(t.Float, x, index) ** 2, lane)
            i += 1
        return x + turns[0]

    value, slope = jc.value_and_grad(square_twice)(t.Float(2, 3), lane)
    assert (list(value), list(slope)) == ([18, 10], [32, 6])
    frozen = jc.freeze(square_twice)
    for _ in range(3):
        assert list(frozen(t.Float(2, 3), t.UInt32(0, 1))) == [18, 10]
    with pytest.raises(RuntimeError, match="another lane"):
        frozen(t.Float(2, 3), t.UInt32(1, 0)).numpy()
