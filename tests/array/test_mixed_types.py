"""Operands of different types give NumPy's values, in every op and every sum."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

SIGNED, UNSIGNED = ("Int8", "Int32", "Int64"), ("UInt8", "UInt32", "UInt64")


def samples(name):
    low, high = (int(x) for x in (np.iinfo(name.lower()).min, np.iinfo(name.lower()).max))
    return [x for x in (low, low + 1, -7, -1, 0, 1, 3, 31, high - 1, high) if x >= low]


def shift(function):
    return lambda a, b: function(a, b if 0 <= b < 64 else 64)


def power(a, b):
    return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1)


EXACT = [
    (jc.minimum, min), (jc.maximum, max), (jc.fmin, min), (jc.fmax, max),
    (operator.floordiv, lambda a, b: b and a // b), (operator.mod, lambda a, b: b and a % b),
    (operator.rshift, shift(operator.rshift)), (operator.lt, operator.lt),
    (operator.eq, operator.eq),
    (lambda a, b: jc.select(a % 2 == 0, a, b), lambda a, b: b if a % 2 else a),
    (lambda a, b: jc.clip(a, b // 2, b), lambda a, b: min(max(a, b // 2), b)),
]  # fmt: skip
WRAPPING = [
    (operator.add, operator.add), (operator.mul, operator.mul), (operator.xor, operator.xor),
    (operator.lshift, shift(operator.lshift)), (operator.pow, power),
]  # fmt: skip


@pytest.mark.parametrize(("signed", "unsigned"), [*itertools.product(SIGNED, UNSIGNED)])
def test_signed_and_unsigned_combine_by_value(t, signed, unsigned):
    results, refusals = [], 0
    for names in (signed, unsigned), (unsigned, signed):
        pairs = list(itertools.product(*map(samples, names)))
        a, b = (getattr(t, name)(column) for name, column in zip(names, zip(*pairs)))
        for row in EXACT + WRAPPING:
            try:
                results.append((row[0](a, b), [row[1](*pair) for pair in pairs], row in WRAPPING))
            except TypeError as error:
                assert "no integer type holds" in str(error)
                refusals += 1
    assert refusals == (3 if unsigned == "UInt64" else 0)
    jc.eval(results)
    for result, wanted, wraps in results:
        got = result.numpy()
        if wraps:
            assert got.itemsize >= 4
            wanted = np.array([x % 2**64 for x in wanted], np.uint64).astype(got.dtype).tolist()
        assert got.tolist() == wanted


def test_index_arithmetic_stays_in_32_bits(t):
    i, offset, size = t.UInt32(5, 0), t.Int32(-2, -1), t.UInt32(4)
    results = i + offset, i * offset, offset % size, jc.clip(offset, size - 4, size), i << offset
    assert {type(result) for result in results} == {t.UInt32}
    assert (results[0][0], list(results[2]), list(results[3])) == (3, [2, 3], [0, 0])
    assert type(jc.minimum(i, offset)) is type(offset // size) is type(offset >> i) is t.Int32


def test_joining_keeps_every_value(t):
    signed, unsigned = t.Int32(-1), t.UInt32(2**32 - 1)
    assert list(jc.concat([signed, unsigned])) == [-1, 2**32 - 1]
    assert jc.stack([t.Int32(100_000), t.Float16(0.5)]).numpy().ravel().tolist() == [100_000, 0.5]
    assert (t.Array2i(-1, 1) * [1, t.UInt32(2)]).numpy().ravel().tolist() == [-1, 2]
    assert (t.TensorXf([[2], [2]]) * [t.Int32(1), 0.5]).numpy().ravel().tolist() == [2, 1]
    assert (jc.min([signed, unsigned])[0], jc.max([signed, unsigned])[0]) == (-1, 2**32 - 1)
    with pytest.raises(TypeError, match="no integer type holds"):
        jc.concat([signed, t.UInt64(1)])
    with pytest.raises(TypeError, match="Convert one"):
        jc.mul_hi(signed, unsigned)


def test_scattered_extrema_keep_the_order_of_another_type(t):
    highest, lowest = t.UInt32(1, 1), t.Int32(1, 1)
    jc.scatter_reduce(jc.ReduceOp.Max, highest, t.Int32(-1, 5), [0, 1])
    jc.scatter_reduce(jc.ReduceOp.Min, lowest, t.UInt32(2**32 - 1, 0), [0, 1])
    assert (list(highest), list(lowest)) == ([1, 5], [1, 0])


@pytest.mark.parametrize("name", ["Int32", "UInt64"])
def test_float16_beside_wide_integers_rounds_only_the_result(t, name):
    whole, half = np.array([100_000, 70_000, 2049]), np.float16([0.001, 60_000, 2048])
    a, b = getattr(t, name)(whole), t.Float16(half)
    for op in operator.mul, operator.sub, operator.truediv, operator.mod, operator.floordiv:
        for got, wanted in (op(a, b), op(whole, half)), (op(b, a), op(half, whole)):
            with np.errstate(over="ignore"):
                assert_allclose(got.numpy(), wanted.astype(np.float16), 1e-3, strict=True)
    assert list(jc.maximum(a, b)) == list(jc.select(a > b, a, b)) == whole.tolist()
    assert_allclose((jc.reshape(a, (1, 3)) @ t.Float16(0.125, 0.25, 0)).numpy(), [30_000])


def test_integers_and_floats_compare_by_value(t):
    n = t.Int32(2**24 + 1)
    assert (n > t.Float(2**24)).item() and (n != 2.0**24).item() and (n < t.Float16(jc.inf)).item()
    assert (t.UInt8(1) > 1 - 1e-12).item()


def test_lists_have_the_kind_of_their_entries(t):
    x = t.Int32(1, 2, 3, 4)
    for mask in [True, True, False, False], (np.True_, np.True_, np.False_, np.False_):
        assert list(x & mask) == list(t.Float(x) & mask) == [1, 2, 0, 0]
        assert list(jc.select(mask, x, 0)) == list(x * mask) == [1, 2, 0, 0]
    assert (t.TensorXi([[2, 3]]) & [[True, False]]).numpy().tolist() == [[2, 0]]
    assert list(x * [np.float32(0.5)] * 2) == [1, 2, 3, 4]
    assert list(t.Float16(0.5) * [100_000, 2]) == [50_000, 1]


@pytest.mark.parametrize("name", ["UInt8", "Int8", "Bool"])
def test_sums_of_bytes_do_not_wrap(t, name):
    values = np.resize([100, 127, 3, 90], 600).astype(name.lower())
    x, rows = getattr(t, name)(values), values.reshape(2, 300)
    tensor, wide = jc.reshape(x, (2, 300)), rows.astype(np.int64)
    cases = [
        (jc.sum(x), values.sum()), (jc.prod(x[:8]), values[:8].prod()),
        (jc.sum(tensor, 1), rows.sum(1)),
        (jc.cumsum(x), values.cumsum()), (jc.cumsum(tensor, 1), rows.cumsum(1)),
        (jc.prefix_sum(x), values.cumsum() - values), (jc.block_sum(x, 300), rows.sum(1)),
        (jc.sum([x, x, x]), 3 * wide), (jc.cumsum([x, x, x])[2], 3 * wide),
        (jc.segment_reduce(x, np.arange(600) // 300, 2, "sum"), rows.sum(1)),
        (jc.trace(tensor), rows.trace()),
    ]  # fmt: skip
    if name != "Bool":
        cases.append((tensor @ tensor.T, wide @ wide.T))
    for got, wanted in cases:
        assert_array_equal(got.numpy().ravel(), np.ravel(wanted))
    assert_allclose(jc.mean(x).item(), values.mean(), 1e-6)


def test_sums_of_bytes_pass_32_bits(native):
    assert jc.sum(jc.opaque(native.UInt8, 255, 17_000_000)).item() == 255 * 17_000_000
    assert jc.sum([native.Int8(-100), native.UInt8(20)]).item() == -80


def test_numbers_beyond_float16_are_not_rounded_first(t):
    x = t.Float16(2.0**-10, 2.0**12)
    assert list(x * 2**17) == list(2.0**17 * x) == [128, jc.inf]
    assert list(x / 2**17)[1] == list(x * 2.0**-30 * 2**13)[1] == 2**-5
    assert list(2**17 / x)[1] == 32 and jc.fma(x, 2**17, 1)[0] == 129
    assert (t.Array2f16(x) * 2**17).y[0] == (t.TensorXf16(x) * 2**17).array[0] == 128
    assert (t.Float16(jc.inf) > 1e5).item() and (t.Float16(0) < 1e-9).item()
    assert (t.Float16(1e-5) == 1e-5).item() and type(x * 1e5) is t.Float16


def test_booleans_and_unsigned_magnitudes_take_on_a_sign(t):
    mask, signed, size = t.Bool(True, True), t.Int(-5, 2), t.UInt32(2**32 - 1, 3)
    assert jc.dot(mask, signed).item() == -3 and list(jc.cumsum([mask, signed])[1]) == [-4, 3]
    assert list(jc.copysign(size, signed)) == list(jc.mulsign(size, signed)) == [1 - 2**32, 3]
    assert list(jc.mulsign(signed, size)) == [-5, 2]


def test_dot_products_of_bytes_do_not_wrap(t):
    a, b, mask = t.UInt8(200, 100), t.Int8(-100, 1), t.Bool(True, True)
    products = jc.dot(a, a), jc.squared_norm(b), jc.dot(a, b), jc.dot(mask, mask)
    assert [x.item() for x in products] == [50_000, 10_001, -19_900, 2]
