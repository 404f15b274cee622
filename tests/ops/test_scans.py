"""Running sums, block sums and compaction."""

import hypothesis.strategies as st
import numpy as np
import pytest

import jitcore as jc
from tests.array.test_indexing import check, numbered, same


@pytest.mark.parametrize("size", [0, 1, 2, 31, 32, 33, 1024, 1025, 40_000])
def test_flat_scans_and_compaction(t, size):
    values = np.random.default_rng(size).integers(0, 8, size, np.uint32)
    x = t.UInt32(values)
    same(jc.prefix_sum(x), np.cumsum(values) - values)
    same(jc.cumsum(x, reverse=True), np.cumsum(values[::-1])[::-1])
    same(jc.compress(x > 4), np.flatnonzero(values > 4))


def test_tensor_scans_agree_with_numpy(t):
    def test(case):
        shape, axis, reverse = case
        values, axis = numbered(shape) % 7, axis % len(shape)
        flipped = (lambda x: np.flip(x, axis)) if reverse else np.asarray
        expected = flipped(np.cumsum(flipped(values), axis))
        same(jc.cumsum(t.TensorXi(values), axis, reverse), expected)
        same(jc.prefix_sum(t.TensorXi(values), axis, reverse), expected - values)

    sides = st.sampled_from([3, 1, 2, 0, 16, 33, 64, 1100])
    shapes = st.lists(sides, min_size=1, max_size=3).filter(lambda shape: np.prod(shape) < 40000)
    check(t, st.tuples(shapes, st.integers(0, 2), st.booleans()), test, reference=40, native=6)


def test_scans_of_other_kinds(t):
    vectors = t.Array3f([1, 2], 3, [5, 6])
    same(jc.cumsum(vectors), [[1, 2], [4, 5], [9, 11]])
    same(jc.prefix_sum(vectors, reverse=True), [[8, 9], [5, 6], [0, 0]])
    same(jc.cumsum(vectors, axis=1), [[1, 3], [3, 6], [5, 11]])
    same(jc.cumsum(t.TensorXi(numbered((2, 2))), axis=(0, 1)), [[1, 3], [4, 10]])
    same(jc.cumsum(t.TensorXi(numbered((2, 2))), axis=None), [1, 3, 6, 10])
    same(jc.cumsum(t.Bool(True, False, True)), [1, 1, 2])
    assert jc.prefix_sum([1, 2, 3]) == [0, 1, 3]


def test_scans_neither_stall_nor_cancel(t):
    same(jc.cumsum(jc.full(t.Float16, 1, 5000)), np.arange(1, 5001).astype(np.float16))
    same(jc.prefix_sum(t.Float(1, 1e30, np.inf, 1)), np.float32([0, 1, 1e30, np.inf]))
    same(jc.cumsum(t.UInt64(2**63, 1, 2)), np.uint64([2**63, 2**63 + 1, 2**63 + 3]))


def test_a_scan_runs_in_the_kernel_of_its_operand(t, launches):
    jc.eval(jc.prefix_sum(t.UInt32(range(32**3)) * 3))
    assert [kernel["size"] for kernel in launches()] == [32**3]


@pytest.mark.parametrize("size, block", [(0, 3), (7, 1), (7, 3), (7, 9), (100, 10), (1000, 300)])
def test_block_sum(t, size, block):
    values = numbered(size)
    expected = [values[start : start + block].sum() for start in range(0, size, block)]
    same(jc.block_sum(t.Int32(values - 1) + 1, block), expected)


def test_block_sum_of_other_kinds(t):
    same(jc.block_sum({"a": t.Array2f([1, 2, 3], 1)}, 2)["a"], [[3, 3], [2, 1]])
    same(jc.block_sum(t.TensorXf(numbered((2, 3))), 3), [6, 15])
    with pytest.raises(ValueError, match="at least 1"):
        jc.block_sum(t.Float(1, 2), 0)
    with pytest.raises(TypeError, match="Bool"):
        jc.compress(t.Float(1, 2))


def test_derivatives_of_scans(t):
    x = t.Float(np.ones(70))
    jc.enable_grad(x)
    jc.backward(jc.sum(jc.prefix_sum(x)) + jc.sum(jc.block_sum(x, 8) ** 2))
    same(jc.grad(x), np.arange(70)[::-1] + np.where(np.arange(70) < 64, 16, 12))


def test_a_scan_in_blocks_keeps_the_shape_of_a_tensor(t):
    totals = jc.block_prefix_sum(t.TensorXi([[1, 2], [3, 4]]), 3, exclusive=False)
    assert totals.numpy().tolist() == [[1, 3], [6, 4]]
