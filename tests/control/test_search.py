"""Binary search."""

import numpy as np
import pytest

import jitcore as jc

TABLE = np.arange(0, 200, 2, dtype=np.float32)
QUERIES = np.array([-1, 0, 0.5, 77, 78, 198, 500], np.float32)


def test_it_finds_what_searchsorted_finds_in_one_kernel(t, launches):
    table, queries = t.Float(TABLE), t.Float(QUERIES)
    found = jc.binary_search(0, len(table), lambda i: jc.gather(t.Float, table, i) < queries)
    np.testing.assert_array_equal(found.numpy(), np.searchsorted(TABLE, QUERIES))
    assert len(launches()) == 1


def test_bounds_may_differ_by_lane_and_be_huge(t):
    found = jc.binary_search(
        t.UInt32(0, 9, 5, 2**32 - 9), t.UInt32(9, 9, 7, 2**32 - 1), lambda i: i != 2**32 - 1
    )
    assert found.numpy().tolist() == [9, 9, 7, 2**32 - 1]
    assert jc.binary_search(t.Int32(-50, 3), 50, lambda i: i < -7).numpy().tolist() == [-7, 3]
    with pytest.raises(TypeError, match="integer"):
        jc.binary_search(t.Float(0), 5, lambda i: i < 2)


def test_queries_may_be_a_tensor(t):
    squares = t.TensorXi([[0, 10], [49, 50]])
    assert jc.binary_search(0, 99, lambda i: i * i < squares).numpy().tolist() == [[0, 4], [7, 8]]


def test_python_numbers_stay_on_the_host():
    assert [jc.binary_search(0, 10, lambda i, x=x: i < x) for x in (-1, 3, 30)] == [0, 3, 10]
