"""The trace folds and deduplicates, but only where every bit stays the same."""

import math

import numpy as np
import pytest

import jitcore as jc
from jitcore.tracing import node

SPECIAL = np.array([0.0, -0.0, 1.5, math.inf, -math.inf, math.nan], np.float32)


def test_literals_fold_without_a_launch(t, launches):
    result = (jc.full(t.Int32, 7, 5) * 3 - 1) // 6
    assert result.state is jc.VarState.Literal
    assert list(result) == [3] * 5
    assert (t.Int32(2**31 - 1) + 1).item() == -(2**31)
    assert (t.Int32(5) // 0).item() == 0
    assert t.UInt8(t.Float(1e9)).item() == 255
    assert (t.Float16(2048) + 1).item() == 2048
    assert not launches()


def test_identities_give_back_the_operand(t):
    x, k, mask = t.Float(SPECIAL), t.Int32(1, 2), t.Bool(True, False)
    for result in x * 1, 1 * x, x / 1, x - 0.0, x + -0.0, jc.select(True, x, 5), t.Float(x):
        assert result._node is x._node
    for result in k + 0, k | 0, k & -1, k << 0, k // 1, jc.select(mask, k, k):
        assert result._node is k._node
    assert (k * 0).state is jc.VarState.Literal
    assert (len(k * 0), len(t.Float(5) * jc.full(t.Float, 1, 9))) == (2, 9)


def test_float_identities_that_fail_for_special_values_are_not_used(t):
    forms = [lambda x: x + 0.0, lambda x: x * 0.0, lambda x: x - x, lambda x: 0 - x]
    forms += [lambda x: x - -0.0, lambda x: x / x, lambda x: x // 1]
    x = t.Float(SPECIAL)
    results = [form(x) for form in forms]
    jc.eval(results)
    with np.errstate(all="ignore"):
        assert [repr(r.numpy()) for r in results] == [repr(form(SPECIAL)) for form in forms]


def test_equal_expressions_are_one_node(t):
    x = t.Float(1, 2)
    assert (x * 2 + x)._node is (x * 2.0 + t.Float(x))._node
    assert (x * 0.0)._node is not (x * -0.0)._node
    assert t.Int32(1)._node is not t.UInt32(1)._node
    exact = jc.sqrt(x)
    with jc.scoped_set_flag(jc.JitFlag.FastMath):
        assert jc.sqrt(x)._node is not exact._node


def test_a_reused_id_does_not_revive_an_old_result(t):
    results = []
    for i in range(50):
        results.append(t.Int32(i, 0) + 3)
        jc.eval(results[-1])
    assert [result[0] for result in results] == list(range(3, 53))


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_the_table_forgets_dead_nodes(t):
    x = t.Float(1, 2)
    for i in range(max(20_000, 2 * node._sweep_at)):
        x + (i + 0.5)
    assert len(node._table) < 20_000


def test_a_lane_index_of_width_one_broadcasts_as_zero(t):
    assert list(jc.arange(t.UInt32, 1) + t.UInt32(5, 6, 7)) == [5, 6, 7]


def test_equal_nodes_are_one_whichever_operand_has_had_users(t):
    a, b, c = (t.Float(i, 2 * i) for i in (1, 2, 3))
    forms = [lambda: a * b, lambda: a * c, lambda: c * b, lambda: a + b, lambda: 3 * a, lambda: -a]
    kept = [form() for form in forms]
    del kept[0]  # Which leaves a vacancy in both of its operands.
    kept.insert(0, forms[0]())
    assert all(form()._node is first._node for form, first in zip(forms, kept))
    assert len({x._node for x in kept}) == len(forms)
