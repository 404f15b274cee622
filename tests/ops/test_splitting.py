"""Cutting and joining tensors, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

VALUES = np.arange(42, dtype="f4").reshape(2, 7, 3) ** 2


@pytest.mark.parametrize("sections", [1, 3, 9, [2, 2, 5], [3, 99], np.array([1])], ids=str)
def test_array_split(t, sections):
    parts = jc.array_split(t.TensorXf(VALUES), sections, axis=-2)
    for got, want in zip(parts, np.array_split(VALUES, sections, -2), strict=True):
        assert_array_equal(got.numpy(), want, strict=True)


def test_split_refuses_unequal_sections(t):
    assert [list(x) for x in jc.split(t.Int(1, 2, 3, 4), 2)] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="3 sections do not divide an axis of 7"):
        jc.split(t.TensorXf(VALUES), 3, axis=1)


@pytest.mark.parametrize("name", ["hstack", "vstack", "dstack", "column_stack"])
def test_stacks_of_any_number_of_axes(t, name):
    for values in VALUES, VALUES[0], VALUES[0, 0], VALUES[0, 0, 1]:
        got = getattr(jc, name)([t.TensorXf(values), t.TensorXf(-values)])
        assert_array_equal(got.numpy(), getattr(np, name)([values, -values]), strict=True)


def test_taking_along_an_axis(t):
    x = t.TensorXf(VALUES)
    for index, want in (2, 2), (t.UInt32(2), 2), (t.UInt32(6, 0), [6, 0]):
        assert_array_equal(jc.take(x, index, 1).numpy(), VALUES.take(want, 1), strict=True)
    assert_allclose(jc.take_interp(x, 0.25).numpy(), 0.75 * VALUES[0] + 0.25 * VALUES[1])
    jc.enable_grad(position := t.Float(1.5, 6))
    found = jc.take_interp(x, position, axis=1)
    assert_allclose(found.numpy(), np.stack([VALUES[:, 1:3].mean(1), VALUES[:, 6]], 1))
    jc.backward(jc.sum(found))
    assert_allclose(position.grad.numpy(), np.diff(VALUES.sum((0, 2)))[[1, 5]])


def test_reversing_swapping_and_slicing(t):
    x, v = t.TensorXf(VALUES), t.Array2f([1, 2, 3], 9)
    assert_array_equal(jc.swapaxes(x, 0, -1).numpy(), VALUES.swapaxes(0, -1))
    assert_array_equal(jc.reverse(x, 1).numpy(), VALUES[:, ::-1])
    assert jc.reverse((1, 2)) == (2, 1) and jc.reverse(v).y[2] == 3
    number, lane = jc.slice([v.x, v], 2)
    assert number == 3 and type(lane) is jc.scalar.Array2f and list(lane) == [3, 9]
    assert jc.slice(v, t.UInt32(1, 0)).numpy().tolist() == [[2, 1], [9, 9]]
    shape, index = jc.slice_index(t.UInt32, (2, 3), (slice(None), jc.newaxis, 1))
    assert (shape, list(index)) == ((2, 1), [1, 4])


def test_take_interp_of_integers(t):
    assert jc.take_interp(t.TensorXi([0, 10]), 0.25).array[0] == 2.5
    assert jc.take_interp(t.TensorXf([0, 10]), t.Int(-1)).array[0] == -10


def test_in_a_slice_of_a_tree_one_lane_stands_for_all(t):
    assert jc.slice({"a": t.Float(1, 2), "b": t.Float(5)}, 1) == {"a": 2, "b": 5}
    with pytest.raises(IndexError):
        jc.slice(t.Float(5), 1)
