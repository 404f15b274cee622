"""Sorting and finding extremes, against NumPy."""

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest

import jitcore as jc
from tests.array.test_indexing import check, same


def awkward(dtype):
    """Shuffled values with ties and the type's special ones."""
    special = [False, True] if dtype.kind == "b" else [0, 1, 5, *dtype.limits]
    if dtype.is_float:
        special += [-0.0, np.nan, -np.nan, -1.5, dtype.decode(1)]
    return np.random.default_rng(0).choice(np.array(special, dtype.numpy), 75)


@pytest.mark.parametrize("dtype", list(jc.VarType))
def test_every_type_sorts_stably_with_nan_last(t, dtype):
    values = awkward(dtype)
    x = getattr(t, dtype.name)(values)
    values = values.astype(float) if dtype.is_float else values  # NumPy misorders a bfloat16 NaN.
    same(jc.argsort(x), np.argsort(values, kind="stable"))
    assert type(jc.sort(x)) is type(x)
    np.testing.assert_array_equal(jc.sort(x).numpy().astype(values.dtype), np.sort(values))
    opposite = -values if dtype.is_float else ~values
    same(jc.argsort(x, descending=True), np.argsort(opposite, kind="stable"))
    assert (jc.argmin(x).item(), jc.argmax(x).item()) == (values.argmin(), values.argmax())


def test_tensors_sort_along_any_axis(t):
    def test(case):
        shape, axis = case
        values, axis = np.random.default_rng(0).integers(-4, 4, shape), axis % len(shape)
        x = t.TensorXi(values)
        same(jc.argsort(x, axis), np.argsort(values, axis, kind="stable"))
        same(jc.sort(x, axis, descending=True), -np.sort(-values, axis))
        if shape[axis]:
            same(jc.argmin(x, axis), values.argmin(axis))
            same(
                jc.argmax(t.TensorXf64(x), axis, keepdims=True), values.argmax(axis, keepdims=True)
            )

    shapes = hnp.array_shapes(max_dims=3, min_side=0, max_side=11)
    check(t, st.tuples(shapes, st.integers(0, 2)), test, reference=20, native=3)


@pytest.mark.parametrize("shape", [(37, 5), (17, 70), (19, 600), (2, 700), (1, 4097), (2, 26_000)])
@pytest.mark.parametrize("dtype", [jc.VarType.Float32, jc.VarType.Int16])
def test_rows_of_any_length_keep_the_order_and_the_bits_of_ties(native, shape, dtype):
    rng = np.random.default_rng(0)
    values = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype.numpy).reshape(shape)
    values = np.where(rng.random(shape) < 0.5, values, rng.choice(awkward(dtype), shape))
    x = getattr(native, f"TensorX{dtype.suffix}")(values)
    order = np.argsort(values, kind="stable")
    assert jc.sort(x).numpy().tobytes() == np.take_along_axis(values, order, 1).tobytes()
    opposite = -values if dtype.is_float else ~values
    same(jc.argsort(x, descending=True), np.argsort(opposite, kind="stable"))


def test_sizes_and_directions_share_the_kernels_of_a_long_sort(native, launches):
    for size, sign in (25_000, 1), (25_001, -1):
        values = np.random.default_rng(0).normal(size=size).astype(np.float16)
        same(jc.sort(native.Float16(values), descending=sign < 0), sign * np.sort(sign * values))
    kernels = [kernel["ir"] for kernel in launches()]
    assert (len(kernels), len(set(kernels))) == ((6, 2) if native.name == "cuda" else (8, 1))


@pytest.mark.parametrize("native", ["llvm"], indirect=True)
def test_skewed_keys_sort_stably(native):
    rng, size = np.random.default_rng(0), 150_001
    sampled = (np.arange(1024) * 0x9E3779B9 % 2**32 * size) >> 32
    unforeseen = rng.integers(-(2**63), 2**63, size)
    unforeseen[sampled] = 7  # Which leaves two buckets too large for scratch memory.
    frequent = np.where(rng.random(size) < 0.9, 2**63 - 1, rng.integers(-9, 9, size))
    for values in unforeseen, frequent, rng.integers(0, 2**62, size) >> rng.integers(0, 62, size):
        same(jc.argsort(native.Int64(values)), np.argsort(values, kind="stable"))


def test_a_literal_is_sorted_already(native):
    for size in 5, 3000:
        same(jc.argsort(jc.zeros(native.UInt32, size)), np.arange(size))


def test_long_rows_sort_stably(native):
    values = np.random.default_rng(0).normal(size=(3, 2500)).round(2)
    values[1, ::7] = np.nan
    same(jc.argsort(native.TensorXf64(values)), np.argsort(values, kind="stable"))


def test_nested_arrays_have_an_order_along_either_axis(t):
    values = np.array([[3, 1, 2], [2, 2, 2], [1, np.nan, 0]])
    x = t.Array3f(values[0], 2, values[2])
    for axis in 0, 1:
        assert type(jc.sort(x, axis)) is t.Array3f
        same(jc.sort(x, axis), np.sort(values, axis))
        np.testing.assert_array_equal(jc.argmin(x, axis).numpy().ravel(), values.argmin(axis))
    same(jc.argmax(x), [7])


def test_an_empty_array_has_no_extreme(t):
    with pytest.raises(ValueError, match="empty"):
        jc.argmin(t.Float())


def test_sort_is_differentiable(t):
    x = t.Float(3, 1, 2)
    jc.enable_grad(x)
    jc.backward(jc.sum(jc.sort(x) * t.Float(10, 20, 30)))
    same(jc.grad(x), [30, 10, 20])


@pytest.mark.parametrize("size", [1, 50, 25_000])
def test_a_frozen_function_replays_a_sort(t, size):
    frozen = jc.freeze(lambda x: jc.argsort(x))
    for values in np.random.default_rng(0).integers(0, 99, (3, size)):
        same(frozen(t.UInt8(values)), np.argsort(values, kind="stable"))
    assert frozen.n_recordings == 1
