"""Reductions of every kind of array, against NumPy."""

import dataclasses
import warnings

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest

import jitcore as jc
from tests.array.test_indexing import check, numbered, same

NUMPY = {
    jc.sum: np.sum,
    jc.prod: lambda x, **k: np.prod(x, dtype=x.dtype, **k),
    jc.min: lambda x, **k: np.min(x, initial=2**31 - 1, **k),
    jc.max: lambda x, **k: np.max(x, initial=-(2**31), **k),
    jc.mean: np.mean,
    jc.all: np.all,
    jc.any: np.any,
    jc.none: lambda x, **k: ~np.any(x, **k),
    jc.count: np.count_nonzero,
}


def agree(functions, array, values, **keywords):
    results = [function(array, **keywords) for function in functions]
    jc.eval(results)
    for function, result in zip(functions, results):
        with warnings.catch_warnings(action="ignore"):
            expected = np.asarray(NUMPY[function](values, **keywords))
        yield result.numpy(), expected


@st.composite
def cases(draw):
    sides = st.sampled_from([1, 2, 3, 0, 5, 17, 70])
    shape = draw(st.lists(sides, max_size=4).filter(lambda shape: np.prod(shape) < 30000))
    axis = draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    return tuple(shape), axis, draw(st.booleans())


def test_tensor_reductions_agree_with_numpy(t):
    def test(case):
        shape, axis, keepdims = case
        values = np.random.default_rng(0).integers(-2, 4, shape, np.int32)
        array = t.TensorXi(values - 1) + 1
        for result, expected in agree(NUMPY, array, values, axis=axis, keepdims=keepdims):
            assert result.shape == expected.shape
            np.testing.assert_allclose(result, expected, rtol=1e-6)

    check(t, cases(), test, reference=40, native=6)


@pytest.mark.parametrize(
    "shape, axis",
    [((3, 5000), 1), ((5000, 3), 0), ((2, 300, 20), 1), ((3, 128), 1), ((2, 300_001), 1)],
)
def test_long_axes_are_reduced_in_levels(t, shape, axis):
    values = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
    for result, expected in agree([jc.sum, jc.max], t.TensorXi(values), values, axis=axis):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("length", [6, 13, 16, 80, 100])
def test_many_short_rows_are_reduced(native, length):
    values = np.random.default_rng(0).integers(-99, 99, (300_000 // length + 1, length), np.int32)
    np.testing.assert_array_equal(jc.sum(native.TensorXi(values), axis=1), values.sum(1))


@pytest.mark.parametrize("axis", [0, 1, -1, None, (0, 1)])
def test_nested_reductions_agree_with_numpy(t, axis):
    values = np.array([[1, 0, 3, 4], [2, 2, 2, 2], [0, 0, -1, 5]], np.int32)
    array = t.Array3i(values[0], 2, values[2])
    for result, expected in agree(NUMPY, array, values, axis=axis):
        np.testing.assert_allclose(result.ravel(), expected.ravel(), rtol=1e-6)


def test_the_default_axis_and_the_type_of_the_result(t):
    vectors, matrix = t.Array3f([1, 2], [3, 4], [5, 6]), t.Matrix2f(1, 2, 3, [4, 5])
    same(jc.sum(vectors), [9, 12])
    same(jc.sum(vectors, keepdims=True), [[9, 12]])
    same(jc.sum(matrix), [[4, 4], [6, 7]])
    same(jc.max(matrix, axis=1), [[2, 2], [4, 5]])
    same(jc.sum(matrix, axis=None), [21])
    same(jc.sum(t.TensorXf(vectors)), 21)
    assert type(jc.sum(vectors, axis=1)) is t.Array3f
    assert type(jc.sum(t.Bool(True, True))) is type(jc.count(vectors > 1)) is t.UInt32
    assert type(jc.mean(t.Int32(1, 2))) is t.Float
    with pytest.raises(IndexError, match=r"axis 2 .* 2 dim"):
        jc.sum(vectors, axis=2)
    with pytest.raises(ValueError, match="once"):
        jc.sum(vectors, axis=(1, -1))


def test_an_algebra_is_not_reduced_as_if_it_had_none(t):
    z = t.Complex2f([1, 2], [3, 4])
    for function, value in (jc.prod, z), (jc.max, z), (jc.prod, t.Matrix2f(1, 2, 3, [4, 5])):
        with pytest.raises(TypeError, match="array"):
            function(value, axis=-1)
    same(jc.prod(z.array, axis=1), [[2], [12]])


def test_sequences_and_trees_reduce_over_their_entries(t):
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    x = t.Float(1, 2)
    assert (jc.sum([1, 2, 3]), jc.sum([]), jc.prod(i for i in (2, 3)), jc.sum(4)) == (6, 0, 6, 4)
    assert (jc.max([1, 2.5]), jc.mean([1, 2]), jc.count([True, False, 2])) == (2.5, 1.5, 2)
    assert (jc.all([]), jc.any([False, True]), jc.none([False]), jc.all(0)) == (1, 1, 1, 0)
    same(jc.sum([x, x, 1]), [3, 5])
    same(jc.min({"a": x, "b": 1.5}), [1, 1.5])
    same(jc.count((x > 1, x > 0)), [1, 2])
    same(jc.sum(Pair(x, [t.Float(1, 2, 3)]), axis=None), [9])
    with pytest.raises(TypeError, match="NoneType"):
        jc.sum(None)


def test_empty_arrays_give_the_neutral_element(t):
    results = [f(t.Float()).item() for f in (jc.sum, jc.prod, jc.min, jc.max, jc.mean)]
    np.testing.assert_array_equal(results, [0, 1, np.inf, -np.inf, np.nan])
    assert jc.all(t.Bool()) and not jc.any(t.Bool())
    assert jc.min(t.Int8()).item() == 127


def test_nan_wins(t):
    values = np.ones((2, 9), np.float32)
    values[1, 4] = np.nan
    for function in jc.min, jc.max:
        same(function(t.TensorXf(values), axis=1), [1, np.nan])
        same(function(t.Float(values[1])), [np.nan])


def test_sums_keep_their_accuracy(t):
    same(jc.mean(jc.full(t.Float16, 1000, 70000)), [1000])
    rows = t.TensorXf16(np.full((2, 5000), 100))
    same(jc.mean(rows, axis=1), [100, 100])
    same(jc.sum(rows / 100, axis=1), [5000, 5000])
    columns = t.TensorXf(np.full((200_000, 2), 0.1))
    np.testing.assert_allclose(jc.sum(columns, axis=0).numpy(), 20000, rtol=3e-6)


def test_a_reduction_fuses_with_its_operand(t, launches):
    a, b = numbered((6, 40)), numbered((5, 40))
    x, y = t.TensorXi(a), t.TensorXi(b)
    same(jc.sum(x * x + 1), (a * a + 1).sum())
    same(jc.sum((x[:, None] - y) ** 2, axis=-1), ((a[:, None] - b) ** 2).sum(-1))
    assert [kernel["size"] for kernel in launches()] == [240, 1200]


def test_reductions_share_a_kernel_only_along_the_same_axis(t, launches):
    for shape in (6, 7, 6), (7, 6, 6):
        a, b = numbered((6, 7, 6)), numbered(shape)
        x, y = t.TensorXi(a), t.TensorXi(b)
        axis = shape.index(7)
        jc.eval(results := [jc.sum(x, 1), jc.max(x * x, 1), jc.sum(y, axis)])
        for result, want in zip(results, [a.sum(1), (a * a).max(1), b.sum(axis)]):
            same(result, want)
        assert len(launches()) == 2 - axis


@pytest.mark.parametrize(
    "shape", [(300, 5, 1), (3, 1025, 1), (2, 17_001, 1), (1, 6000, 3), (3, 70, 33), (1, 520, 515)]
)
def test_rows_and_columns_of_any_length_are_reduced(native, shape):
    values = np.random.default_rng(0).integers(-9, 9, shape)
    weights = np.arange(shape[1])[:, None] % 7
    x = native.TensorXi(values)
    total, lowest = jc.sum(x * native.TensorXi(weights), 1), jc.min(native.TensorXf64(x) + 20, 1)
    jc.eval(total, lowest)
    same(total, (values * weights).sum(1))
    same(lowest, values.min(1) + 20)


def test_a_loop_with_effects_runs_once_before_its_result_is_reduced(t):
    counter = t.UInt32(0)
    tickets = jc.scatter_inc(counter, jc.zeros(t.UInt32, 30))
    assert jc.sum(t.TensorXu(tickets, (3, 10)), axis=1).numpy().sum() == sum(range(30))
    assert counter.item() == 30


@pytest.mark.parametrize("length", [3, 6])
def test_ties_along_an_axis_share_the_derivative(t, length):
    values = np.array([[2, 2, 2, 0, 1, 0], [0, 3, 1, 0, 0, 0]])[:, :length]
    x = t.TensorXf(values)
    jc.enable_grad(x)
    jc.backward(jc.sum(jc.max(x * 3, axis=1)))
    same(jc.grad(x), np.array([[1, 1, 1, 0, 0, 0], [0, 3, 0, 0, 0, 0]])[:, :length])


def test_an_outer_tensor_can_be_reduced_inside_a_loop(t):
    table = t.TensorXi(numbered((3, 8)))

    def body(i, total):
        return i + 1, total + jc.gather(t.Int32, jc.sum(table, axis=1).array, i)

    same(jc.while_loop((t.UInt32(0, 2), t.Int32(0)), lambda i, _: i < 3, body)[1], [300, 164])


def test_derivatives_of_reductions_along_axes(t):
    values = np.random.default_rng(0).random((3, 70), np.float32)
    x = t.TensorXf(values)
    jc.enable_grad(x)
    jc.backward(jc.sum(jc.mean(x * x, axis=1)) + jc.sum(jc.max(x[:, :9], axis=1)))
    expected = values / 35
    expected[range(3), values[:, :9].argmax(1)] += 1
    np.testing.assert_allclose(jc.grad(x).numpy(), expected, rtol=1e-5)


def test_derivatives_of_products_and_of_outer_reductions(t):
    x = t.TensorXf([[1, 2, 3, 0, 1, 2], [1, 1, 2, 2, 1, 1]])
    jc.enable_grad(x)
    jc.backward(jc.sum(jc.prod(x, axis=1)))
    same(jc.grad(x), [[0, 0, 0, 12, 0, 0], [4, 4, 2, 2, 4, 4]])
    jc.clear_grad(x)

    def body(i, total):
        return i + 1, total + jc.gather(t.Float, jc.sum(x, axis=1).array, i)

    state = t.UInt32(0, 1, 1), t.Float(0)
    jc.backward(jc.sum(jc.while_loop(state, lambda i, _: i < 2, body, max_iterations=2)[1]))
    same(jc.grad(x), [[1] * 6, [3] * 6])
