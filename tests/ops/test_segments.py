"""Reductions over segments of rows, and over diagonals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from tests.autodiff.support import check_derivatives, check_second_derivatives, leaf, noise

ALL = ["sum", "mean", "min", "max"]


def expected(x, index, size, names):
    def reduced(name, rows):
        return getattr(np, name)(rows, axis=0) if len(rows) else np.zeros(x.shape[1])

    rows = [np.hstack([reduced(name, x[index == i]) for name in names]) for i in range(size)]
    return np.reshape(rows, (size, x.shape[1] * len(names)))


@settings(max_examples=12)
@given(
    rows=st.sampled_from([300, 37, 1, 0]),
    features=st.sampled_from([5, 32, 1, 0]),
    size=st.sampled_from([7, 100, 1]),
    names=st.lists(st.sampled_from(ALL), min_size=1, max_size=5),
)
def test_any_list_of_reductions(t, rows, features, size, names):
    x, index = (
        noise(0, rows, features).astype("f"),
        np.random.default_rng(1).integers(0, size, rows),
    )
    got = jc.segment_reduce(t.TensorXf(x), t.UInt32(index), size, names)
    assert got.shape == (size, features * len(names))
    assert_allclose(got.numpy(), expected(x, index, size, names), atol=2e-5)


@pytest.mark.parametrize("kind", ["TensorXf16", "TensorXf", "TensorXf64"])
def test_extrema_of_special_values(t, kind):
    pairs = [(np.inf, 1), (-np.inf, -2), (np.nan, 3), (-np.nan, -np.inf), (-1, -2), (2**-24, 0)]
    x, index = np.reshape(pairs, (-1, 1)), np.arange(12) // 2
    got = jc.segment_reduce(getattr(t, kind)(x), index, 7, ALL[::-1])
    assert type(got) is getattr(t, kind)
    want = expected(x, index, 7, ALL[::-1]).astype(got.numpy().dtype)
    assert_array_equal(got.numpy(), want)


def test_types_of_results(t):
    x, index = np.array([[2**24 + 1], [-7], [2]]), np.array([0, 2, 2])
    got = jc.segment_reduce(t.TensorXi(x), t.TensorXi(index), 3, ["sum", "min", "max"])
    assert type(got) is t.TensorXi
    assert_array_equal(got.numpy(), expected(x, index, 3, ["sum", "min", "max"]))
    assert jc.segment_reduce(t.Int32(1, 2), [0, 0], 1, "mean").numpy().tolist() == [[1.5]]
    assert jc.segment_reduce(t.Bool(True, True), [0, 0], 1, "sum").numpy().tolist() == [[2]]
    ones = jc.ones(t.TensorXf16, (70000, 1))
    assert jc.segment_reduce(ones, jc.zeros(t.UInt32, 70000), 1, ["mean"]).item() == 1


def test_one_kernel_reads_the_rows(t, launches):
    x, index = t.TensorXf(noise(0, 500, 3)), t.UInt32(np.arange(500) % 7)
    jc.eval(jc.segment_reduce(x * 2, index, 9, ALL))
    assert [launch["size"] for launch in launches()] == [1500, 9 * 12]


def test_a_repeated_call_reads_its_own_operands(t):
    for seed in range(3):
        x, index = noise(seed, 20, 2), np.random.default_rng(seed).integers(0, 9, 20)
        got = jc.segment_reduce(t.TensorXf64(x), t.UInt32(index), 9, ALL)
        assert_allclose(got.numpy(), expected(x, index, 9, ALL))
    with pytest.raises(IndexError, match="9"):
        jc.segment_reduce(t.TensorXf64(x), t.UInt32(np.full(20, 9)), 9, ALL).numpy()
    both = t.UInt32(1, 1, 2)
    assert jc.segment_reduce(both, both, 3, "sum").numpy().tolist() == [[0], [2], [2]]


@pytest.mark.parametrize("stray", [4, -1, 2**31])
def test_a_stray_index_raises(t, stray):
    x = t.TensorXf(np.ones((3, 2)))
    with pytest.raises(IndexError, match=f"{stray}.* 4"):
        jc.segment_reduce(x, t.Int64(0, stray, 1), 4, ALL).numpy()


def test_bad_arguments_are_named(t):
    x, index = t.TensorXf(np.ones((3, 2))), t.UInt32(0, 1, 0)
    with pytest.raises(ValueError, match=r"\(3, 2\), \(2,\)"):
        jc.segment_reduce(x, t.UInt32(0, 1), 2, ALL)
    with pytest.raises(ValueError, match="median"):
        jc.segment_reduce(x, index, 2, ["median"])
    with pytest.raises(TypeError, match="Float32"):
        jc.segment_reduce(x, t.Float(index), 2, ALL)
    with pytest.raises(IndexError):
        jc.segment_reduce(x, index, 0, ALL)


def test_derivatives_of_segments(t):
    def function(x):
        return jc.segment_reduce(jc.sin(x), t.UInt32(3, 0, 3, 3, 1, 0), 5, ALL)

    check_derivatives(t, function, noise(0, 6, 2))
    if t.name == "reference":
        check_second_derivatives(t, function, noise(0, 6, 2))


def test_ties_share_the_derivative(t):
    x = leaf(t.TensorXf, [[1], [3], [3], [-np.inf]])
    jc.backward(jc.segment_reduce(x, [0, 0, 0, 1], 3, ["max"]))
    assert x.grad.numpy().ravel().tolist() == [0, 0.5, 0.5, 1]


def test_frozen_segments_and_traces_replay(t):
    frozen = jc.freeze(lambda x, index: (jc.segment_reduce(x, index, 4, ALL), jc.trace(x, 1)))
    for seed in range(3):
        x, index = noise(seed, 9, 3), np.random.default_rng(seed).integers(0, 4, 9)
        segments, trace = frozen(t.TensorXf64(x), t.UInt32(index))
        assert_allclose(segments.numpy(), expected(x, index, 4, ALL))
        assert_allclose(trace.numpy(), np.trace(x, 1))
    assert frozen.n_recordings == 1


@pytest.mark.parametrize("kind", ["TensorXf16", "TensorXf", "TensorXi", "TensorXb"])
def test_traces_of_any_diagonal(t, kind):
    for shape in (5, 8), (7, 1), (0, 3), (2, 4, 3):
        tensor = getattr(t, kind)(np.random.default_rng(0).integers(-2, 3, shape))
        cases = [(x, offset) for x in (tensor, tensor.mT) for offset in (0, 2, -3, 9, -9)]
        jc.eval(traces := [jc.trace(x, offset=offset) for x, offset in cases])
        for got, (x, offset) in zip(traces, cases):
            assert got.shape == shape[:-2]
            assert_array_equal(got.numpy(), np.trace(x.numpy(), offset, -2, -1))


def test_a_trace_reads_only_the_diagonal(t, launches):
    x = t.TensorXf(np.arange(300 * 200).reshape(300, 200) % 7)
    assert jc.trace(x.T * 2, -5).item() == 2 * np.trace(x.numpy().T, -5)
    assert [launch["size"] for launch in launches()] == [195]
    check_derivatives(t, lambda x: jc.trace(x @ x.T, 1) * t.TensorXf64([1]), noise(0, 3, 4))
