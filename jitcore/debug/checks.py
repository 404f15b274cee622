"""Assertions for tests and for debugging."""

from __future__ import annotations

import numpy as np

from jitcore.array.base import ArrayBase, Operand
from jitcore.array.hints import Mask, Numeric
from jitcore.debug.printing import assert_true, format
from jitcore.ops.closeness import allclose
from jitcore.ops.elementwise import over_trees


def assert_false(cond: Mask, fmt: str | None = None, *args: object, **kwargs: object) -> None:
    """`assert_true` for the opposite condition."""
    flipped = ~cond if isinstance(cond, ArrayBase) else np.logical_not(cond)
    assert_true(flipped, fmt, *args, **kwargs)  # type: ignore[arg-type]


def assert_equal(
    a: Operand, b: Operand, fmt: str | None = None, *args: object, **kwargs: object
) -> None:
    """`assert_true` for `a == b`, in each pair of leaves if they are trees."""
    conditions: list[Mask] = []
    over_trees(lambda x, y: conditions.append(x == y))(a, b)
    for cond in conditions:
        assert_true(cond, fmt, *args, **kwargs)  # type: ignore[arg-type]


def assert_allclose(
    actual: Numeric,
    desired: Numeric,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    err_msg: str = "",
) -> None:
    """Raise AssertionError, with both values, unless `allclose` holds. It needs no flag."""
    if not allclose(actual, desired, rtol, atol, equal_nan):
        values = format("Not close.\n  actual: {}\n desired: {}", actual, desired)
        raise AssertionError(f"{err_msg}\n{values}".strip())
