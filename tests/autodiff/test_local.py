"""Derivatives through local memory."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore.backends.interface import Device
from jitcore.backends.llvm.device import LLVMDevice
from jitcore.catalog import types_of
from tests.autodiff.support import check_derivatives, gradient_of, leaf, noise, read, tangent_of


def repeat(t, count, body, *state):
    """`state = body(i, *state)` for each i below a count, which may differ from lane to lane."""
    start = (t.UInt32(0), *state)
    return jc.while_loop(start, lambda i, *_: i < count, lambda i, *x: (i + 1, *body(i, *x)))[1:]


def straight(t, x, y):
    local, lane = jc.alloc_local(t.Float64, 3, y), jc.arange(t.UInt32, 3)
    early = local[1] * y
    local[lane] = x * x
    local[0] *= jc.sin(local[2 - lane])
    local.write(7.0, 1, lane == 1)
    return early, local[0] * local[1], jc.Local(local)[2]


def recurrence(t, x, y):
    local = jc.alloc_local(t.Float64, 4, x)

    def body(i):
        local[(i + 1) % 4] = jc.sin(local[i % 4]) * y + local[(i + 1) % 4]
        return ()

    repeat(t, t.UInt32(11, 0, 3), body)
    return local[0], local[3]


def stack(t, x, y):
    local = jc.alloc_local(t.Float64, 4)

    def push(top, value):
        local[top] = jc.cos(value) * y
        return top + 1, value * x

    def pop(top, value):
        return top - 1, value * local[top - 1]

    def body(i, top, value):
        return jc.if_stmt((top, value), (top == 0) | (t.UInt32(19, 5, 11) >> i & 1 == 1), push, pop)

    return repeat(t, 5, body, t.UInt32(0), x)[1:]


def insertion_sort(t, x, y):
    local = jc.alloc_local(t.Float64, 4)

    def insert(i):
        value = jc.sin(x * t.Float64(3 * i + 1) + y)

        def shift(j):
            local[j] = local[j - 1]
            return (j - 1,)

        (j,) = jc.while_loop(
            (i + 0,), lambda j: (j > 0) & (local.read(j - 1, j > 0) > value), shift
        )
        local[j] = value
        return ()

    repeat(t, 4, insert)
    return local[0], local[2] * local[3]


def inside_a_body(t, x, y):
    def body(i, value):
        local = jc.alloc_local(t.Float64, 2, value)
        repeat(t, i + 1, lambda j: local.write(local[j % 2] * local[1] + y, j % 2) or ())
        return (jc.tanh(local[0] + local[1]),)

    return repeat(t, t.UInt32(2, 1, 0), body, x)


def uniform_table(t, x, y):
    """The memory has one lane until it is looked up."""
    table = jc.alloc_local(t.Float64, 3, y)
    repeat(t, 2, lambda i: table.write(table[i] * y + 1, i + 1) or ())
    return table[2] * y, table[t.UInt32(2, 1, 2)] * x


def integers(t, x, y):
    """Only the indices lie in memory."""
    order = jc.alloc_local(t.UInt32, 3, t.UInt32(0, 1, 2))

    def body(i, value):
        order[i % 3] = (order[(i + 2) % 3] + 1) % 3
        return (jc.sin(value) * jc.gather(t.Float64, x, order[i % 3]) + y,)

    return repeat(t, 4, body, x)


PROGRAMS = [straight, recurrence, stack, insertion_sort, inside_a_body, uniform_table, integers]
POINT = noise(0, 3), noise(1, 1)


@pytest.fixture(autouse=True)
def short_logs(monkeypatch):
    """So that some loops here fill their logs several times."""
    for device in Device, LLVMDevice:
        monkeypatch.setattr(device, "logged_reads", 0)


@pytest.fixture
def t():
    """The rules only trace, so one back end does for most tests."""
    return SimpleNamespace(**types_of(jc.JitBackend.Reference))


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_derivatives(t, program):
    check_derivatives(t, partial(program, t), *POINT)


def test_evaluated_control_flow(t):
    with jc.scoped_set_flag(jc.JitFlag.SymbolicLoops, False):
        check_derivatives(t, partial(uniform_table, t), *POINT)


@pytest.mark.parametrize(("program", "first"), [(stack, tangent_of), (uniform_table, gradient_of)])
def test_second_derivatives(t, program, first):
    check_derivatives(t, first(partial(program, t)), *POINT)


def test_a_third_derivative(t):
    def slope(f):
        return lambda x: jc.value_and_grad(f)(x)[1]

    def fourth_power(x):
        local = jc.alloc_local(t.Float, 1, x)
        repeat(t, 2, lambda _: local.write(local[0] * local[0], 0) or ())
        return local[0]

    assert list(slope(slope(slope(fourth_power)))(t.Float(1, 2))) == [24, 48]


def test_a_tridiagonal_solve_has_the_gradient_of_a_linear_solve(native):
    t, n, lanes = native, 24, 3

    def solve(diagonal, right):
        upper, x = jc.alloc_local(t.Float, n), jc.alloc_local(t.Float, n)

        def eliminate(i):
            pivot = diagonal - upper.read(i - 1, i > 0)
            given = jc.gather(t.Float, right, jc.arange(t.UInt32, lanes) * n + i)
            upper[i], x[i] = 1 / pivot, (given - x.read(i - 1, i > 0)) / pivot
            return ()

        def substitute(i):
            x[n - 2 - i] -= upper[n - 2 - i] * x[n - 1 - i]
            return ()

        repeat(t, n, eliminate)
        repeat(t, n - 1, substitute)
        return x[0]

    diagonals, right = np.array([2.5, 3, 4]), noise(0, lanes, n)
    _, got = jc.value_and_grad(solve, (0, 1))(t.Float(diagonals), t.Float(right.ravel()))
    inverse = np.linalg.inv(
        np.multiply.outer(diagonals, np.eye(n)) + np.eye(n, k=1) + np.eye(n, k=-1)
    )
    slopes = -np.einsum("li,lij,lj->l", inverse[:, 0], inverse, right)
    for gradient, wanted in zip(read(got), (slopes, inverse[:, 0].ravel())):
        assert_allclose(gradient, wanted, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("wrap", [jc.fragment, jc.checkpoint, jc.freeze])
def test_wrapped_functions(t, wrap):
    def loss(x, y):
        return recurrence(t, x, y)[1]

    wanted = read(jc.value_and_grad(loss, (0, 1))(*map(t.Float64, POINT))[1])
    if wrap is jc.freeze:
        wrapped = wrap(jc.value_and_grad(loss, (0, 1)))
    else:
        wrapped = jc.value_and_grad(wrap(loss), (0, 1))
    for _ in range(2):
        for got, each in zip(read(wrapped(*map(t.Float64, POINT))[1]), wanted):
            assert_allclose(got, each)


def test_memory_from_before_a_block_or_a_checkpoint(t):
    x = leaf(t.Float, 1, 2)
    local = jc.alloc_local(t.Float, 3, x * x)
    with jc.suspend_grad():
        repeat(t, 1, lambda i: local.write(local[i] * 2, i) or ())
    y = jc.checkpoint(lambda: local.write(local[1] * x, 1) or local[1])()
    with jc.isolate_grad():
        jc.backward(local[0] + y + local[2])
    assert list(x.grad) == [5, 16]


def test_a_snapshot_that_no_derivative_reads_leaves_no_code(t, launches):
    local = jc.alloc_local(t.Float, 3, leaf(t.Float, 1, 2))
    repeat(t, 2, lambda i: local.write(local[i] * 2, i + 1) or ())
    assert list(local[2]) == [4, 8]
    assert launches()[-1]["ir"].count("= local") == 1


def test_what_is_refused(t):
    local = jc.alloc_local(t.Float, 2, x := leaf(t.Float, 1, 2))
    with pytest.raises(RuntimeError, match="local memory from outside it"):
        repeat(t, 2, lambda i: jc.backward(local[i]) or ())
    (y,) = repeat(t, 1, lambda _, y: repeat(t, 17, lambda _, y: [y * local[0]], y), t.Float(1))
    jc.backward(y)
    with pytest.raises(RuntimeError, match="more than 4 times"):
        x.grad.numpy()


def test_a_gpu_thread_keeps_a_few_kilobytes(t, launches, monkeypatch):
    monkeypatch.undo()  # The reference back end has the budget of a GPU.
    local = jc.alloc_local(t.Array3f, 16, x := leaf(t.Float, 1, 2))
    repeat(t, 15, lambda i: local.write(local[i] * local[0], i + 1) or ())
    jc.backward(local[2].x)
    assert list(x.grad) == [3, 12]
    sizes = re.findall(r"= local .* (\d+)$", launches()[-1]["ir"], re.MULTILINE)
    assert 0 < 4 * sum(map(int, sizes)) < 8 << 10


def test_a_loop_that_also_overwrites_an_array(t):
    lane = jc.arange(t.UInt32, 3)

    def function(x):
        memory, last = jc.alloc_local(t.Float, 2, x), jc.zeros(t.Float, 3)

        def body(i):
            memory[0] *= memory[1]
            jc.scatter(last, memory[0], lane)
            return (i + 1,)

        jc.while_loop((t.UInt32(0),), lambda i: i < lane, body)
        return last * last + memory[0]

    _, slope = jc.value_and_grad(function)(t.Float(2, 2, 2))
    assert list(slope) == [1, 4 * 2**3 + 2 * 2, 6 * 2**5 + 3 * 2**2]


def test_a_read_that_is_switched_off_for_good(t):
    def cube(x):
        memory = jc.alloc_local(t.Float, 2, x)
        return jc.if_stmt((x,), x > 1, lambda x: (x * x + memory.read(0, False)) * x, lambda x: x)

    _, curvature = jc.value_and_grad(lambda x: jc.value_and_grad(cube)(x)[1])(t.Float(1, 2))
    assert list(curvature) == [0, 12]
