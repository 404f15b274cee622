"""Matrix-vector products against float64 NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import coop
from tests.coop.support import FLOATS, assert_close, noise, to_tensor, to_vector

SHAPES = [(1, 1), (2, 16), (3, 17), (13, 5), (16, 8), (24, 40), (64, 64), (65, 31)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_shape_with_bias_and_transpose(t, dtype, shape):
    w, b, x = noise(1, shape, dtype), noise(2, shape[0], dtype), noise(3, (shape[1], 77), dtype)
    A, bias = coop.pack(to_tensor(t, w), to_tensor(t, b))
    y = coop.matvec(A, to_vector(t, x), bias)
    back = coop.matvec(A, y, transpose=True)
    jc.eval(y, back)
    assert_close(y, w.astype(float) @ x + b[:, None])
    assert_close(back, w.T.astype(float) @ y.numpy())


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_matrices_too_large_for_shared_memory(t, dtype):
    w = [noise(seed, (256, 256), dtype) / 8 for seed in (1, 2)]
    x = noise(3, (256, 40), dtype)
    A, B = coop.pack(to_tensor(t, w[0]), to_tensor(t, w[1]))
    y = coop.matvec(B, coop.matvec(A, to_vector(t, x)), transpose=True)
    assert_close(y, w[1].T.astype(float) @ w[0] @ x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_lane_counts_that_fill_no_warp_or_block(t, dtype):
    w = noise(1, (5, 3), dtype)
    A = coop.pack(to_tensor(t, w))
    for lanes in (0, 1, 2, 31, 33, 255, 257, 100_003):
        x = noise(lanes, (3, lanes), dtype)
        assert_close(coop.matvec(A, to_vector(t, x)), w.astype(float) @ x)


@pytest.mark.parametrize("wide", [False, True])
def test_a_network_is_one_kernel(t, launches, wide):
    sizes = [4, 64, 48, 64, 3]
    w = [noise(i, (o, i), np.float16) * (3 / i) ** 0.5 for i, o in itertools.pairwise(sizes)]
    b = [noise(o, o, np.float16) for o in sizes[1:]]
    want = noise(0, (4, 1000), np.float16)
    x = to_vector(t, want)
    weights, biases = coop.pack([to_tensor(t, m) for m in w], [to_tensor(t, v) for v in b])
    launches()
    with jc.scoped_set_flag(jc.JitFlag.Float32Products, wide):
        for layer in range(4):
            x = jc.maximum(coop.matvec(weights[layer], x, biases[layer]), 0)
            want = np.maximum(w[layer].astype(float) @ want + b[layer][:, None], 0)
    assert launches() == []
    assert_close(x, want)
    (kernel,) = launches()
    assert ("mma" in kernel["ir"]) == (t.name == "cuda")


def test_float32_products_do_not_overflow_on_the_way(t):
    w = np.float16([[60000] * 32 + [-60000] * 31 + [0]])
    with jc.scoped_set_flag(jc.JitFlag.Float32Products):
        y = coop.matvec(w, to_vector(t, np.ones((64, 3), np.float16)))
    assert_array_equal(y.numpy(), [[60000] * 3])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("cols", [5, 10, 16])
def test_aligned_rows_are_not_read_or_written_past_the_view(t, dtype, cols):
    w, x = np.full((4, 24), np.nan, dtype), noise(2, (cols, 19), dtype)
    w[1:, 8 : 8 + cols] = inside = noise(1, (3, cols), dtype)
    A, sums = coop.view(to_tensor(t, w))[1:, 8 : 8 + cols], jc.zeros(t.TensorXf, w.shape)
    y = coop.matvec(A, vector := to_vector(t, x))
    coop.outer_product_accumulate(coop.view(sums)[1:, 8 : 8 + cols], y, vector)
    assert_close(y, inside.astype(float) @ x)
    w[1:, 8 : 8 + cols] = y.numpy().astype(float) @ x.T
    assert_close(sums, np.nan_to_num(w), dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_views_slices_tensors_and_ndarrays_as_matrices(t, dtype):
    w, x = noise(1, (11, 21), dtype), noise(2, (7, 19), dtype)
    whole, vector = coop.view(to_tensor(t, w)), to_vector(t, x)
    cases = [
        (coop.matvec(whole[1:10:2, 3:10], vector, whole[2:7, 4]), w[1:10:2, 3:10], w[2:7, 4]),
        (coop.matvec(whole[:3, ::3], vector, whole[5, 1:4]), w[:3, ::3], w[5, 1:4]),
        (coop.matvec(whole[4:].T, vector), w[4:].T, 0 * w[0]),
        (coop.matvec(w[:, :7], vector, w[:, 9]), w[:, :7], w[:, 9]),
        (coop.matvec(to_tensor(t, w[:7, :7]), vector, vector) - vector, w[:7, :7], 0 * w[0, :7]),
    ]
    jc.eval([y for y, _, _ in cases])
    for y, matrix, bias in cases:
        assert_close(y, matrix.astype(float) @ x + bias[:, None])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_padding_never_reaches_a_result(t, dtype):
    """Not from the buffer, and not from an op that turns a vector's padding into infinity."""
    w, x = np.abs(noise(1, (5, 5), dtype)) + 1, np.abs(noise(2, (5, 9), dtype)) + 1
    A = coop.pack(to_tensor(t, w))
    A.buffer = jc.select(A.buffer == 0, np.nan, A.buffer)
    y = coop.matvec(A, 1 / coop.matvec(A, to_vector(t, x)), transpose=True)
    assert_close(y, w.T @ (1 / (w.astype(float) @ x)))


def test_nan_stays_in_its_lane(t):
    x = noise(1, (3, 40), np.float16)
    x[1, 17] = np.nan
    y = jc.maximum(coop.matvec(noise(2, (9, 3), np.float16), to_vector(t, x)), 0).numpy()
    assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(40) == 17, (9, 40)))


def test_a_product_reads_the_weights_as_they_were(t):
    A = coop.view(t.TensorXf(np.eye(2)))
    x = coop.CoopVec(t.Float(1, 2), 10)
    before = coop.matvec(A, x)
    jc.scatter(A.buffer, 5, 1)
    assert_allclose(coop.matvec(A, x).numpy(), [[51, 52], [10, 10]])
    assert_allclose(before.numpy(), [[1, 2], [10, 10]])


def test_errors_name_both_sides(t):
    A, b = coop.pack(t.TensorXf16(np.ones((3, 16))), t.TensorXf16(np.ones(4)))
    x = coop.CoopVec([t.Float16(1)] * 16)
    with pytest.raises(ValueError, match=r"3 x 16 .* 16 elements, got 3.*transpose=True"):
        coop.matvec(A, x[:3])
    with pytest.raises(ValueError, match="bias must have 3 elements, got 4"):
        coop.matvec(A, x, b)
    with pytest.raises(TypeError, match=r"Float16 .* Float32"):
        coop.matvec(A, coop.cast(x, t.Float))
    with pytest.raises(TypeError, match="expected a CoopVec, got Float16"):
        coop.matvec(A, t.Float16(1))
    A.buffer = t.Float16(1, 2)
    with pytest.raises(ValueError, match="does not fit in a buffer of 2"):
        coop.matvec(A, x)


def test_back_ends_do_not_mix(native, t):
    if native.backend is t.backend:
        pytest.skip("needs two back ends")
    with pytest.raises(TypeError, match=f"{native.name}.* {t.name}"):
        coop.matvec(native.TensorXf(np.eye(1)), coop.CoopVec(t.Float(1, 2)))


def test_float32_products_keep_24_bits_at_any_magnitude(t):
    w, x = noise(0, (9, 40), np.float32), noise(1, (40, 5), np.float32)
    x *= np.float32([1e-30, 1e-10, 1, 1e20, 1e37])
    got, want = coop.matvec(w, to_vector(t, x)).numpy(), w.astype(float) @ x
    assert (np.abs(got - want) <= 3e-7 * (np.abs(w) @ np.abs(x).astype(float))).all()


def test_float32_products_give_infinities_as_numpy_does(t):
    w = np.float32([[1, 0.5], [-1 / 3, 0], [0, 1]])
    x = np.float32([[np.inf, np.finfo(np.float32).max], [1, 0]])
    got = coop.matvec(w, to_vector(t, x)).numpy()
    np.testing.assert_array_equal(got[:, 0], [np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(got[:, 1], w[:, 0] * x[0, 1], 1e-6)
