"""Cases in which a back end decides at run time how to launch."""

import functools
import multiprocessing
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

UFUNCS = {"Add": np.add, "Min": np.minimum, "Max": np.maximum, "Or": np.bitwise_or}


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("Add", "Float32"), ("Add", "Int64"), ("Min", "Float64"), ("Max", "Int32"), ("Or", "UInt32")],
)
def test_scatters_agree_with_and_without_private_copies(native, op, dtype):
    random, kind = np.random.default_rng(0), getattr(native, dtype)
    for size, lanes in [(1, 100_000), (3, 5), (256, 1_000_000), (5000, 3_000_000), (300_000, 9000)]:
        want = random.integers(0, 9, size).astype(dtype.lower())
        values, index = (
            random.integers(0, 17, lanes).astype(want.dtype),
            random.integers(0, size, lanes),
        )
        target = kind(want)
        jc.scatter_reduce(jc.ReduceOp[op], target, kind(values), native.UInt32(index))
        UFUNCS[op].at(want, index, values)
        assert_array_equal(target.numpy(), want)


@pytest.mark.parametrize("size", [3000, 1 << 17])
@pytest.mark.parametrize(
    ("op", "dtype"), [("Add", "Float32"), ("Add", "Int64"), ("Max", "Float64"), ("Min", "Int32")]
)
@pytest.mark.parametrize("divergent", [False, True])
def test_runs_of_equal_indices_count_every_lane(native, size, op, dtype, divergent):
    t, kind, rng = native, getattr(native, dtype), np.random.default_rng(0)
    lengths = np.concatenate([rng.integers(1, top, 400) for top in (2, 4, 9, 40, 200)])
    index = np.repeat(rng.integers(0, size, len(lengths)), lengths)
    values, keep = rng.integers(-50, 50, len(index)), rng.random(len(index)) < 0.93
    target, want = jc.zeros(kind, size), np.zeros(size)
    write = functools.partial(jc.scatter_reduce, jc.ReduceOp[op], target, kind(values))
    where, active = t.UInt32(index), t.Bool(keep)
    if divergent:
        jc.while_loop((active,), lambda on: on, lambda on: (write(where) or ~on,))
    else:
        write(where, active)
    UFUNCS[op].at(want, index[keep], values[keep])
    np.testing.assert_array_equal(target.numpy(), want)


@pytest.mark.parametrize(
    ("suffix", "length"),
    [("f", 2), ("f", 3), ("f", 6), ("f16", 2), ("f16", 8), ("f64", 4), ("b", 4)],
)
def test_records_move_whole_at_any_alignment(native, suffix, length):
    record, rng = getattr(native, f"ArrayX{suffix}"), np.random.default_rng(0)
    flat, index, keep = jc.value_t(record), rng.permutation(1500), rng.random(1500) < 0.9
    values = flat(rng.integers(0, 9, 1500 * length)).numpy().reshape(-1, length)
    source, target = flat(values.ravel()), jc.zeros(flat, values.size)
    where, active = native.UInt32(index), native.Bool(keep)
    got = jc.gather(record, source, where, active, shape=(length, 1500))
    jc.scatter(target, got, where, active)
    jc.eval(got, target)
    assert_array_equal(got.numpy(), values[index].T * keep)
    assert_array_equal(target.numpy().reshape(-1, length)[index], values[index] * keep[:, None])
    inner = jc.gather(record, source, where, shape=(length, 1500))  # Without its first field.
    assert_array_equal(jc.max(list(inner)[1:]), values[index, 1:].max(1))


@pytest.mark.parametrize("size", [50, 1 << 16])
@pytest.mark.parametrize("run", [1, 7])
def test_sums_of_records_keep_zeros_and_subnormals(native, size, run):
    rng, tiny = np.random.default_rng(0), np.float32(2.0**-140)
    index = np.repeat(rng.integers(0, size, 3000), run)
    scales = np.where(np.arange(size)[:, None] % 3 == np.arange(4) % 3, tiny, 1)
    scales[::2] = 1
    values = (rng.integers(0, 9, (len(index), 4)) * scales[index]).astype(np.float32)
    target, want = native.Float(scales.ravel()), scales.copy()
    jc.scatter_add(target, native.Array4f(values.T), native.UInt32(index))
    np.add.at(want, index, values)
    assert_array_equal(target.numpy(), want.ravel())


def test_very_many_blocks_keep_their_rounds_apart(native):
    t, rng, lanes = native, np.random.default_rng(0), (1 << 22) + 300
    lane, own = jc.arange(t.UInt32, lanes), jc.alloc_local(t.UInt32, 2, value=t.UInt32(7))
    own[lane % 2] = lane
    assert_array_equal(own[0].numpy(), np.where(np.arange(lanes) % 2, 7, np.arange(lanes)))
    a, b = rng.integers(-2, 3, (2, 16_500, 24, 24), np.int8).astype("f")
    assert_array_equal(jc.matmul(t.TensorXf(a), t.TensorXf(b)).numpy(), a @ b)


def test_scatter_adds_keep_subnormals(native):
    tiny = np.float32(2.0**-140)
    target = native.Float(np.full(100_000, tiny))
    jc.scatter_add(target, native.Float(tiny, tiny, 0, 1), native.UInt32(0, 0, 1, 2))
    assert_array_equal(target.numpy()[:4], [3 * tiny, tiny, 1, tiny])


def test_many_reductions_over_many_blocks(native):
    lanes = (1 << 26) + 3
    lane = jc.arange(native.UInt32, lanes)
    tenths, total, top = (
        jc.sum(0.1 + 0 * native.Float(lane)),
        jc.sum(native.UInt64(lane)),
        jc.max(lane),
    )
    jc.eval(tenths, total, top)
    assert_allclose(tenths.item(), 0.1 * lanes, rtol=1e-5)
    assert (total.item(), top.item()) == (lanes * (lanes - 1) // 2, lanes - 1)


def test_hundreds_of_buffers_and_changing_numbers(native):
    arrays = [native.Float(i, -i) for i in range(300)]
    for step in range(3):
        total = sum(array * (step + 2.0) for array in arrays)
        assert_array_equal(total.numpy(), np.array([1, -1]) * 44850 * (step + 2))


@pytest.mark.parametrize("dtype", ["Bool", "Int8", "Float16", "Float32", "Int64", "Float64"])
def test_a_literal_target_is_filled(native, dtype):
    target = jc.full(getattr(native, dtype), -3, 100_001)
    jc.scatter(target, 0, 7)
    assert_array_equal(
        target.numpy(), np.where(np.arange(100_001) == 7, 0, -3).astype(dtype.lower())
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_refuses_the_gpu_and_keeps_the_cpu():
    if not jc.has_backend(jc.JitBackend.CUDA):
        pytest.skip("needs a GPU")

    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            (jc.cuda.Float(1, 2) + 1).numpy()
        assert list(jc.llvm.Float(1, 2) + 1) == [2, 3]

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_division_by_a_constant_is_exact_at_the_edges(native):
    divisors = [2, 3, 7, 10, 641, 65537, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1]
    near = [d * k + e for d in divisors for k in (0, 1, 2**32 // d) for e in (-1, 0, 1)]
    values = np.clip([*near, 2**32 - 1], 0, 2**32 - 1).astype(np.uint32)
    results = [divmod(native.UInt32(values), divisor) for divisor in divisors]
    jc.eval(results)
    for divisor, result in zip(divisors, results):
        assert_array_equal([part.numpy() for part in result], divmod(values, divisor))
