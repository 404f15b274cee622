"""Packing, unpacking and element-wise arithmetic of cooperative vectors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore import coop
from tests.coop.support import FLOATS, assert_close, flat_type, noise, to_vector


def through_a_product(t, values):
    """The vector of `values`, in whatever form a product leaves it."""
    return coop.matvec(np.eye(len(values)), to_vector(t, values))


def test_elements_broadcast_and_promote(t):
    x = coop.CoopVec(t.Float16(1, 2), 3, [t.Float(4), 5.5], coop.CoopVec(t.Int(6, 7)))
    assert (len(x), x.shape, x.type) == (5, (5, 2), t.Float32)
    assert [len(element) for element in x] == [2] * 5
    assert_array_equal(x.numpy(), [[1, 2], [3, 3], [4, 4], [5.5, 5.5], [6, 7]])


def test_a_lane_value_takes_the_type_of_the_vector(t):
    assert (coop.CoopVec(t.Float16(1)) * t.Float64(2, 3)).type is t.Float16


def test_tensors_and_nested_arrays_convert_both_ways(t):
    values = noise(1, (3, 5), np.float32)
    x = coop.CoopVec(t.TensorXf(values)) * 2
    assert_array_equal(t.TensorXf(x).numpy(), values * 2)
    assert_array_equal(coop.CoopVec(t.Array3f(x), 1).numpy(), [*values * 2, np.ones(5)])


def test_indexing_and_assignment(t):
    x = coop.CoopVec(t.Float(1, 2), 3, 4, 5)
    copy = coop.CoopVec(x)
    x[-1], x[1:3] = x[0] * 10, (7, t.Float(8, 9))
    assert_array_equal(x.numpy(), [[1, 2], [7, 7], [8, 9], [10, 20]])
    assert_array_equal(copy[::-2].numpy(), [[5, 5], [3, 3]])
    x[x > 8] = 0
    assert_array_equal(x.numpy(), [[1, 2], [7, 7], [8, 0], [0, 0]])
    with pytest.raises(IndexError, match=r"4 .* length 4"):
        x[4]


@pytest.mark.parametrize("make", [to_vector, through_a_product])
@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_mixes_vectors_lane_values_and_numbers(t, dtype, make):
    a, b, s = noise(1, (11, 45), dtype), noise(2, (11, 45), dtype), noise(3, 45, dtype)
    formulas = [
        lambda xp, x, y, s: x + y * s - 0.5,
        lambda xp, x, y, s: -abs(x) / (y + 3),
        lambda xp, x, y, s: xp.minimum(xp.maximum(x, y), s),
        lambda xp, x, y, s: getattr(xp, "where", jc.select)(x > y, x, s),
        lambda xp, x, y, s: getattr(xp, "where", jc.select)((x <= 0) ^ (s > 0), 2, y),
        lambda xp, x, y, s: xp.sqrt(abs(x)) + xp.floor(y * 4),
        lambda xp, x, y, s: xp.tanh(x) + xp.exp2(x) * xp.sin(x) + xp.log2(x + 2),
    ]
    x, y, lane_value = make(t, a), to_vector(t, b), flat_type(t, dtype)(s)
    results = [formula(jc, x, y, lane_value) for formula in formulas]
    jc.eval(results)
    for formula, result in zip(formulas, results):
        assert result.type is flat_type(t, dtype)
        assert_close(result, formula(np, a, b, s))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("length", [3, 40])
def test_vectors_swap_places_in_a_divergent_loop(t, dtype, length):
    a, b, w = noise(1, (length, 70), dtype), noise(2, (length, 70), dtype), np.eye(length)[::-1]
    trips, total = np.arange(70) % 4, t.TensorXf(np.zeros((length, length)))

    def body(i, x, y):
        coop.outer_product_accumulate(total, x, y)
        return i + 1, jc.select(y > 0, coop.matvec(w, y), y * 0.5), x

    state = t.UInt32(trips) * 0, to_vector(t, a), to_vector(t, b)
    _, x, y = jc.while_loop(state, lambda i, x, y: i < t.UInt32(trips), body)
    jc.eval(x, y)
    want = 0
    for i in range(3):
        want += (a * (i < trips)).astype(float) @ b.T
        a, b = np.where(i < trips, [np.where(b > 0, b[::-1], b / 2), a], [a, b])
    assert_close(x, a)
    assert_close(y, b)
    assert_close(total, want)


@pytest.mark.parametrize("make", [to_vector, through_a_product])
def test_casts_to_every_type_and_back(t, make):
    values = np.random.default_rng(0).integers(0, 50, (5, 37)).astype(np.float16)
    x, results = make(t, values), {}
    for dtype in ("bool", "int8", "uint8", "int32", "uint64", "float32", "float64"):
        other = to_vector(t, values[::-1].astype(dtype))
        mixed = jc.maximum(coop.cast(x, flat_type(t, dtype)), other)
        results[dtype] = mixed, coop.matvec(np.eye(5), coop.cast(mixed, t.Float16))
    jc.eval(results)
    for dtype, (mixed, back) in results.items():
        want = np.maximum(values.astype(dtype), values[::-1].astype(dtype))
        assert_array_equal(mixed.numpy(), want, strict=True)
        assert_array_equal(back.numpy(), want)


def test_an_evaluated_vector_is_not_computed_again(t, launches):
    x = coop.CoopVec(t.Float(1, 2, 3), 4) * 2
    jc.eval(x)
    assert len(launches()) == 1
    assert_array_equal(x.numpy(), [[2, 4, 6], [8, 8, 8]])
    assert x.state is jc.VarState.Evaluated
    assert launches() == []


def test_errors_name_both_sides(t):
    x = coop.CoopVec(t.Float(1, 2), 3)
    with pytest.raises(ValueError, match="lengths 2 and 3"):
        x + coop.CoopVec(x, 1)
    with pytest.raises(ValueError, match="widths 2 and 3"):
        coop.CoopVec(x, t.Float(1, 2, 3))
    with pytest.raises(TypeError, match="Float32 and of Float16"):
        x + coop.cast(x, t.Float16)
    with pytest.raises(ValueError, match="got 0"):
        coop.CoopVec()
    with pytest.raises(TypeError, match="must be an array"):
        coop.CoopVec(1, 2)
    with pytest.raises(TypeError, match="got str"):
        coop.CoopVec(x, "3")


def test_any_tree_makes_a_vector(t):
    vector = coop.CoopVec({"a": t.Float(1), "b": (t.Float(2), 3)})
    assert vector.numpy().tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_division_is_correctly_rounded_for_any_bits(native, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    a, b = np.frombuffer(random.bytes(2 * 8 * 256 * info.bits // 8), dtype).reshape(2, 8, -1).copy()
    edges = [0, -0.0, 1, -3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    a[0, :81], b[0, :81] = np.repeat(edges, 9), np.tile(edges, 9)
    with np.errstate(all="ignore"):
        want = a / b
    got = (to_vector(native, a) / to_vector(native, b)).numpy()
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
