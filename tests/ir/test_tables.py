"""The tables that are keyed by op agree with each other."""

import itertools

import numpy as np
import pytest

from jitcore.backends.reference.interpreter import HANDLERS
from jitcore.ir.dtypes import VarType, to_bits
from jitcore.ir.identities import surviving_operand
from jitcore.ir.ops import Op, ReduceOp
from jitcore.ir.semantics import SEMANTICS, cast, compute


def samples(dtype):
    return cast(np.array([0.0, -0.0, 1, -1, 3, 0.5, -7, np.inf, -np.inf, np.nan]), dtype)


def same(a, b):
    return repr(a.tolist()) == repr(b.tolist())


def test_every_op_has_a_meaning():
    assert set(SEMANTICS) == {op for op in Op if op.elementwise}
    structural = {Op.SCOPE, Op.PARAM, Op.AFTER, Op.COMMIT}
    inlined = {Op.INPUT, Op.CALL, Op.CALL_WRITES, Op.SNAPSHOT}
    assert set(HANDLERS) | structural | inlined == {
        op for op in Op if not (op.elementwise or op.lower)
    }


@pytest.mark.parametrize("dtype", VarType)
def test_identities_hold_for_special_values(dtype):
    values, checked = samples(dtype), 0
    binary = [op for op in SEMANTICS if len(op.operands) == 2 and dtype.kind in op.kinds]
    for op, number, side in itertools.product(binary, values, (0, 1)):
        operands, bits = [values, values], [None, None]
        operands[side] = np.full_like(values, number)
        bits[side] = to_bits(operands[side])
        if (position := surviving_operand(op, dtype, bits)) is not None:
            assert same(compute(op, dtype, *operands), operands[position]), (op, number)
            checked += 1
    assert checked


@pytest.mark.parametrize("dtype", VarType)
def test_neutral_elements_change_nothing(dtype):
    values = samples(dtype)
    for combine in set(ReduceOp) - {ReduceOp.Identity}:
        if dtype.kind in combine.op.kinds:
            neutral = dtype.from_bits(dtype.encode(combine.neutral(dtype)))
            found = compute(combine.op, dtype, values, neutral)
            assert np.array_equal(found, values, equal_nan=True)
