"""zeros, full, arange, linspace and their kin."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc


def test_filled_arrays_are_literals_of_any_kind(t, launches):
    made = [
        (jc.zeros(t.Float, 3), np.zeros(3, "f")),
        (jc.ones(t.Int8, shape=(2,)), np.ones(2, "b")),
        (jc.full(t.Bool, True, np.int64(2)), np.ones(2, bool)),
        (jc.zeros(t.UInt32, 0), np.zeros(0, "I")),
        (jc.full(t.Array3f, [1, 2, 3], 2), np.float32([[1, 1], [2, 2], [3, 3]])),
        (jc.ones(t.Array2i, (2, 3)), np.ones((2, 3), "i")),
        (jc.full(t.ArrayXf, 7, (5, 2)), np.full((5, 2), 7, "f")),
        (jc.ones(t.Matrix2f), np.ones((2, 2, 1), "f")),
        (jc.ones(t.Complex2f, 2), np.ones(2, "F")),
        (jc.ones(t.Quaternion4f), np.float32([[0], [0], [0], [1]])),
        (jc.full(t.TensorXf16, 2, (2, 3)), np.full((2, 3), 2, "e")),
        (jc.zeros(t.TensorXf, ()), np.zeros((), "f")),
    ]
    for array, expected in made:
        assert array.state is jc.VarState.Literal
        assert_array_equal(array.numpy(), expected, strict=True)
        assert_array_equal(jc.zeros_like(array).numpy(), np.zeros_like(expected), strict=True)
    assert jc.empty(t.Array3f, 4).shape == (3, 4)
    assert not launches()


def test_records_and_numbers_are_filled_field_by_field(t):
    class Ray:
        DRJIT_STRUCT = {"origin": t.Array3f, "time": t.Float}  # noqa: RUF012

    @dataclasses.dataclass(frozen=True)
    class Hit:
        ray: Ray
        depth: int
        pair: tuple[t.Float, t.Bool]
        name: str = "hit"

    hit = jc.ones(Hit, 2)
    assert (hit.ray.origin.shape, hit.depth, hit.name) == ((3, 2), 1, "hit")
    assert list(hit.pair[1]) == [True, True]
    cleared = jc.zeros_like({"hit": hit})["hit"]
    assert (list(cleared.ray.time), cleared.depth) == ([0, 0], 0)
    assert [jc.zeros(float), jc.ones(bool), jc.full(int, 3, 5)] == [0.0, True, 3]
    assert jc.zeros(t.PCG32, 3).state.shape == (3,)


def test_opaque_values_are_in_memory(t):
    literal = t.Float(2)
    for array in jc.opaque(t.Float, 2), jc.opaque(t.Array2f, 2, shape=3), jc.opaque(literal):
        assert array.state is jc.VarState.Evaluated
        assert (array.numpy() == 2).all()
    assert literal.state is jc.VarState.Literal


def test_bad_shapes_and_types_are_refused(t):
    with pytest.raises(ValueError, match="negative"):
        jc.zeros(t.Float, -1)
    with pytest.raises(TypeError, match=r"2\.5"):
        jc.zeros(t.Float, 2.5)
    with pytest.raises(ValueError, match=r"\(3, n\), got \(2, 5\)"):
        jc.zeros(t.Array3f, (2, 5))
    with pytest.raises(ValueError, match=r"width 2 .* width 3"):
        jc.full(t.Float, t.Float(1, 2), 3)
    with pytest.raises(TypeError, match="array type"):
        jc.zeros(5)
    with pytest.raises(OverflowError, match="UInt8"):
        jc.arange(t.UInt8, 300)
    with pytest.raises(ValueError, match="step"):
        jc.arange(t.Int, 0, 5, 0)


def test_arange_rounds_once_and_does_not_wrap(t):
    cases = [
        (t.UInt32, (10, 0, -2)),
        (t.Int8, (-120, 120, 50)),
        (t.Int32, (-(2**31), 2**31, 10**9)),
        (t.Int64, (2**62, 2**62 + 5)),
        (t.UInt64, (2**63, 2**63 + 5)),
        (t.Float, (2**24 + 1, 2**24 + 6)),
        (t.Float64, (-(2**40), 2**40, 2**39 - 1)),
        (t.Float16, (2049, 2054)),
        (t.TensorXi, (5,)),
        (t.Float, (5, 0)),
    ]
    arrays = [jc.arange(kind, *bounds) for kind, bounds in cases]
    jc.eval(arrays)
    for array, (_, bounds) in zip(arrays, cases):
        values = array.numpy()
        assert_array_equal(values, np.array(list(range(*bounds)), values.dtype))
    assert_array_equal(jc.arange(t.Float, 0, 1, 0.1), np.arange(0, 1, 0.1).astype("f"))
    assert list(jc.arange(t.Int, size=2)) + list(jc.arange(t.Int, start=2, stop=3)) == [0, 1, 2]


def test_linspace_is_numpys(t):
    cases = [
        (kind, bounds, endpoint)
        for kind in (t.Float16, t.Float, t.Float64, t.Int)
        for bounds, endpoint in [((-1, 1), True), ((1000.1, 0), True), ((0.3, 7), False)]
    ]
    arrays = [jc.linspace(kind, *bounds, 3001, endpoint) for kind, bounds, endpoint in cases]
    jc.eval(arrays)
    for array, (_, bounds, endpoint) in zip(arrays, cases):
        values = array.numpy()
        assert_array_equal(values, np.linspace(*bounds, 3001, endpoint, dtype=values.dtype))
    assert list(jc.linspace(t.Float, 2, 3, 1)) == [2]
    assert jc.linspace(t.TensorXf, 2, 3, 0).shape == (0,)


def test_changing_bounds_stop_compiling(t, launches):
    for step in range(8):
        size = 10 + step
        ramp = jc.linspace(t.Float, step + 2.5, 100, size)
        jc.eval(
            ramp + jc.arange(t.Int, step + 2, step + 2 + size) + jc.full(t.Float, step + 2, size)
        )
    assert [kernel["cache_hit"] for kernel in launches()][3:] == [True] * 5


@pytest.mark.parametrize("indexing", ["xy", "ij"])
def test_meshgrid_is_numpys(t, indexing):
    axes = [[1, 2], [3, 4, 5], [6, 7]]
    grids = jc.meshgrid(*map(t.Float, axes), indexing=indexing)
    tensors = jc.meshgrid(*map(t.TensorXf, axes), indexing=indexing)
    jc.eval(grids, tensors)
    for grid, tensor, expected in zip(grids, tensors, np.meshgrid(*axes, indexing=indexing)):
        assert_array_equal(grid, expected.ravel())
        assert_array_equal(tensor, expected)
    assert [len(grid) for grid in jc.meshgrid(t.Float(), t.Float(1, 2))] == [0, 0]
