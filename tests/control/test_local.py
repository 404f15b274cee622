import copy
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc


def test_each_lane_has_its_own_elements(t):
    local = jc.alloc_local(t.Float, 4, t.Float(7, 8, 9))
    local[t.UInt32(0, 1, 2)] = 1
    early, twin = local[1], jc.Local(local)
    local.write(t.Float(5), 1, active=t.Bool(True, True, False))
    masked = local.read(t.UInt32(1, 99, 2), t.Bool(True, False, True))
    assert (list(masked), list(early), list(twin[1])) == ([5, 0, 1], [7, 1, 9], [7, 1, 9])
    assert len(local) == 4 and repr(local) == "Local[Float32, 4]"


def test_elements_may_be_trees(t):
    @dataclass
    class Entry:
        point: t.Array2f
        tag: t.UInt32

    local = jc.alloc_local(Entry, 2)
    local[t.UInt32(0, 1)] = Entry(t.Array2f(1, 2), t.UInt32(3, 4))
    entry = local[1]
    jc.eval(entry)
    assert_array_equal(entry.point.numpy(), [[0, 1], [0, 2]])
    assert list(entry.tag) == [0, 4]
    with pytest.raises(RuntimeError, match=r"'value.tag' has type UInt32 .* Float32"):
        local[0] = Entry(t.Array2f(0), t.Float(0))


def test_insertion_sort_in_each_lane(t, mode):
    @jc.syntax
    def sort(rows):
        local = jc.alloc_local(t.Int32, len(rows))
        for position, row in enumerate(rows):
            local[position] = row
        i = t.UInt32(1)
        while i < len(local):
            j, value = t.UInt32(i), local[i]
            while (j > 0) & (local.read(j - 1, j > 0) > value):
                local[j] = local[j - 1]
                j -= 1
            local[j] = value
            i += 1
        return [local[position] for position in range(len(local))]

    values = np.random.default_rng(0).integers(0, 99, (4, 11))
    rows = sort([t.Int32(row) for row in values])
    jc.eval(rows)
    assert_array_equal([row.numpy() for row in rows], np.sort(values, axis=0))


def test_as_state_and_allocated_inside_a_body(t, mode):
    def body(i, local):
        scratch = jc.alloc_local(t.UInt32, 2, i)
        scratch[i % 2] += 10
        jc.if_stmt((), i != 1, lambda: local.write(scratch[0], i), lambda: None)
        return i + 1, local

    local = jc.alloc_local(t.UInt32, 3, 99)
    assert jc.while_loop((t.UInt32(0, 2), local), lambda i, _: i < 3, body)[1] is local
    assert [list(local[k]) for k in range(3)] == [[10, 99], [99, 99], [12, 12]]


def test_kernels_of_an_evaluated_loop_do_not_grow(t, launches):
    local = jc.alloc_local(t.UInt32, 3)

    def body(i):
        local[i % 3] += 1
        return (i + 1,)

    sizes = []
    for trips in 3, 9:
        jc.while_loop((t.UInt32(0, 1),), lambda i, n=trips: i < n, body, mode="evaluated")
        counts = list(local[0])
        sizes.append(max(launch["operation_count"] for launch in launches()))
    assert counts == [4, 2] and sizes[1] <= sizes[0] + 10


def test_an_index_out_of_range_is_reported(t):
    local = jc.alloc_local(t.Float, 3)
    with pytest.raises(IndexError, match=r"index 3 .* size 3"):
        local[3]
    with pytest.raises(IndexError, match=r"index 4 .* size 3"):
        local[t.UInt32(0, 4)].numpy()
    with pytest.raises(ValueError, match="got 0"):
        jc.alloc_local(t.Float, 0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(t, duplicate):
    local = jc.alloc_local(t.Float, 2, t.Float(7, 8))
    twin = duplicate(local)
    twin[0] += 1
    assert (list(local[0]), list(twin[0])) == ([7, 8], [8, 9])


def test_a_later_kernel_fills_the_memory_again_without_repeating_the_loops_writes(t):
    local, counts = jc.alloc_local(t.UInt32, 3), t.UInt32(0, 0)

    def body(i):
        local[i] = i + 10
        jc.scatter_add(counts, 1, t.UInt32(0, 1))
        return (i + 1,)

    jc.while_loop((t.UInt32(0),), lambda i: i < t.UInt32(3, 2), body)
    assert list(local[jc.gather(t.UInt32, counts, t.UInt32(0, 1)) - 1]) == [12, 11]
    assert list(counts) == [3, 2]
