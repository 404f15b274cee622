"""Every element-wise op of the generated code against `semantics.py`, on special values."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import jitcore as jc
from jitcore.array.flat import wrap
from jitcore.autodiff import primitives
from jitcore.ir import semantics
from jitcore.ir.dtypes import VarType, kind_of
from jitcore.ir.functions import DECOMPOSITIONS
from jitcore.ir.ops import Op

FLOATS = [VarType.Float16, VarType.Float32, VarType.Float64]
CONVERSIONS = {Op.CAST, Op.BITCAST, Op.BROADCAST}
EXTREMES = {Op.MIN, Op.MAX, Op.FMIN, Op.FMAX}  # NumPy leaves open which of two zeros they give.


def named(dtype):
    return dtype.name


def special_values(dtype):
    if dtype is VarType.Bool:
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.limits
        values = [0, 1, 2, 3, 7, 100, dtype.bits - 1, dtype.bits, high // 3, high - 1, high]
        values += [-1, -2, -3, -7, low + 1, low] if dtype.is_signed else [high // 2 + 1]
        return np.array(values, dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    values = [0, info.smallest_subnormal, info.tiny * 0.75, info.tiny, 0.1, 0.5, 1 - info.epsneg]
    values += [1, 1.5, 2, 2.5, 3, 127.5, 355, 2.0**info.nmant + 1, info.max, math.inf]
    values += [2.0**31, 2.0**32, 2.0**63, 2.0**64] if dtype.bits > 16 else []
    return np.array([*values, *(-float(x) for x in values), math.nan], dtype.numpy)


def pairs(dtype):
    values = special_values(dtype)
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def ops_of(dtype):
    # QUOTIENT is reached through FLOORDIV, which keeps its divisor from trapping.
    skipped = CONVERSIONS | {Op.QUOTIENT}
    return [op for op in Op if op.elementwise and dtype.kind in op.kinds and op not in skipped]


def operands_of(op, a, b):
    if op is Op.SELECT:
        return [np.arange(len(a)) % 3 == 0, a, b]
    return [a, b, np.roll(a[::-1], 5)][: len(op.operands)]


def upload(types, values):
    dtype = next(dtype for dtype in VarType if dtype.numpy == values.dtype)
    return getattr(types, dtype.name)(values)


def agrees(got, want, op=Op.CAST):
    if kind_of(want.dtype) != "f":
        return got == want
    same = (got == want) & ((np.signbit(got) == np.signbit(want)) | (op in EXTREMES))
    same |= np.isnan(got) & np.isnan(want)
    if op.exact:
        return same
    info = ml_dtypes.finfo(want.dtype)
    with np.errstate(all="ignore"):
        least = 4 if op is Op.LGAMMA else float(info.tiny)
        size = np.maximum(np.abs(want.astype(np.float64)), least)
        close = np.abs(got.astype(np.float64) - want) <= 4 * float(info.eps) * size
    return same | close & np.isfinite(want) & (want != 0)


def assert_agrees(result, op, dtype, operands):
    got, want = result.numpy(), semantics.compute(op, dtype, *operands)
    wrong = np.flatnonzero(~agrees(got, want, op))[:4]
    cases = [([x[i] for x in operands], got[i], want[i]) for i in wrong]
    assert got.dtype == want.dtype and not cases, f"{op.name}: (operands, got, expected) {cases}"


def result_type(op, dtype):
    return VarType.Bool if op.comparison else dtype


def test_an_op_without_a_decomposition_is_one_that_all_targets_have():
    native = """NEG ABS ADD SUB MUL DIV QUOTIENT MIN MAX SQRT FLOOR CEIL ROUND TRUNC
        NOT AND OR XOR SHL SHR EQ NE LT LE SELECT BITCAST BROADCAST"""
    missing = {op.name for op in Op if op.elementwise and op not in DECOMPOSITIONS}
    assert missing == set(native.split())


@pytest.mark.parametrize("dtype", VarType, ids=named)
def test_every_op_means_what_numpy_means(native, dtype):
    a, b = pairs(dtype)
    cases = {op: operands_of(op, a, b) for op in ops_of(dtype)}
    results = {
        op: wrap(primitives.elementwise(op, *(upload(native, x) for x in operands)))
        for op, operands in cases.items()
    }
    jc.eval(results)
    for op, operands in cases.items():
        assert_agrees(results[op], op, result_type(op, dtype), operands)


@pytest.mark.parametrize("dtype", [VarType.Float16, VarType.Float32, VarType.Int32], ids=named)
def test_every_op_maps_over_the_elements_of_a_vector(native, dtype):
    a, b = pairs(dtype)
    cases = {op: (operands_of(op, a, b), operands_of(op, b, a)) for op in ops_of(dtype)}
    results = {}
    for op, elements in cases.items():
        vectors = [primitives.pack([upload(native, x) for x in xs]) for xs in zip(*elements)]
        vector = primitives.elementwise(op, *vectors)
        results[op] = [wrap(primitives.extract(vector, i)) for i in range(2)]
    jc.eval(results)
    for op, elements in cases.items():
        for result, operands in zip(results[op], elements):
            assert_agrees(result, op, result_type(op, dtype), operands)


@pytest.mark.parametrize("source", VarType, ids=named)
def test_every_conversion_means_what_numpy_means(native, source):
    values = special_values(source)
    if source is VarType.Float64:  # Rounding twice, by way of float32, would get these wrong.
        values = np.append(values, [1 + 2**-11 + 2**-40, 65520 - 2**-20, 2**-25 + 2**-70])
    cases = [(Op.CAST, dtype) for dtype in VarType if dtype is not source]
    cases += [
        (Op.BITCAST, dtype)
        for _, dtype in cases
        if dtype.bits == source.bits and VarType.Bool not in (dtype, source)
    ]
    convert = {Op.CAST: primitives.cast, Op.BITCAST: primitives.bitcast}
    array = upload(native, values)
    results = [wrap(convert[op](array, dtype)) for op, dtype in cases]
    jc.eval(results)
    for result, (op, dtype) in zip(results, cases):
        assert_agrees(result, op, dtype, [values])


@pytest.mark.parametrize("dtype", FLOATS, ids=named)
def test_floored_division_has_numpys_bits_for_any_exponents(native, dtype):
    rng = np.random.default_rng(0)
    wild = np.frombuffer(rng.bytes(4000 * dtype.itemsize), dtype.numpy).reshape(2, -1)
    divisors = rng.uniform(-3, 3, 4000).astype(dtype.numpy)
    multiples = divisors * np.rint(2 ** rng.uniform(0, dtype.bits - 3, 4000)).astype(dtype.numpy)
    a, b = np.concatenate([wild, [multiples, divisors]], axis=1)
    x, y = upload(native, a), upload(native, b)
    results = divmod(x, y)
    jc.eval(results)
    for result, op in zip(results, (Op.FLOORDIV, Op.MOD)):
        assert_agrees(result, op, dtype, [a, b])


@pytest.mark.parametrize("dtype", [VarType.Float16, VarType.Float32, VarType.Int32], ids=named)
def test_a_literal_operand_gives_the_bits_that_an_array_gives(native, dtype):
    array_type, values = getattr(native, dtype.name), special_values(dtype)
    x = array_type(values)
    numbers = [0, 1, -3, 13] if dtype.is_integer else [0, -3, 2.0**15, math.inf]
    results = []
    for number, op in itertools.product(numbers, (Op.POW, Op.MOD, Op.FLOORDIV)):
        for operand in array_type(number), array_type(np.full(len(values), number)):
            results.append([primitives.elementwise(op, *xs) for xs in ((x, operand), (operand, x))])
    for number, op in itertools.product(numbers, (Op.SIN, Op.EXP, Op.LGAMMA) * dtype.is_float):
        for operand in array_type(number), array_type([number] * len(values)):
            results.append([primitives.broadcast(primitives.elementwise(op, operand), len(x))])
    results = [[wrap(variable) for variable in row] for row in results]
    jc.eval(results)
    for literal, loaded in zip(results[::2], results[1::2]):
        for got, want in zip(literal, loaded):
            assert agrees(got.numpy(), want.numpy()).all()


def test_functions_with_branches_of_their_own_work_inside_a_loop(native):
    start = np.array([0.5, 1e9, 3e30, 7], np.float32)
    counts = np.array([0, 1, 2, 3], np.uint32)

    def body(i, x, total):
        return i + 1, x * 2, total + jc.sin(x) + x % 0.75 + native.Float(2 ** native.Int(i))

    state = native.UInt(0), native.Float(start), native.Float(0)
    limit = native.UInt(counts)
    total = jc.while_loop(state, lambda i, x, total: i < limit, body)[2]
    terms = [np.sin(x := start * 2.0**i) + x % 0.75 + 2**i for i in range(3)]
    want = sum(np.where(i < counts, term, 0) for i, term in enumerate(terms))
    np.testing.assert_allclose(total.numpy(), want, rtol=1e-6)
