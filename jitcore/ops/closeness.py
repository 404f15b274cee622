"""Comparing arrays and trees within a tolerance."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitcore.array.base import ArrayBase, highest_ranked
from jitcore.array.flat import FlatArray
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType, kind_of
from jitcore.ir.ops import ReduceOp
from jitcore.ops.elementwise import aligned_children
from jitcore.trees.evaluation import eval

_TOLERANCES = {2: (1e-1, 1e-2), 4: (1e-3, 1e-5), 8: (1e-5, 1e-8)}
"""The default `rtol` and `atol`, by the bytes of the least precise float."""


def _float_size(x: object) -> int:
    dtype = x._dtype.numpy if isinstance(x, ArrayBase) else getattr(x, "dtype", None)
    return min(dtype.itemsize, 8) if isinstance(dtype, np.dtype) and kind_of(dtype) == "f" else 8


def _widened(x: object) -> Any:
    """A variable in a type in which differences neither wrap nor fall below the tolerances."""
    if not (isinstance(x, ArrayBase) and isinstance(x, Variable)):
        return x
    wide = x._dtype.wide if x._dtype.is_float else VarType.Float64
    return x._as(wide)._like(primitives.cast(x, wide))


def _close(a: object, b: object, rtol: float, atol: float, equal_nan: bool) -> FlatArray:
    x, y = _widened(a), _widened(b)
    gap = abs(x - y)
    close: FlatArray = (gap <= abs(y) * rtol + atol) & (gap < math.inf) | (x == y)
    return close | (x != x) & (y != y) if equal_nan else close


def allclose(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> bool:
    """Whether `abs(a - b) <= abs(b) * rtol + atol` in every element. Equal infinities are close.

    `a` and `b` are arrays, numbers, NumPy arrays or trees, and broadcast as in `a - b`. The default
    `(rtol, atol)` follow the less precise one: (1e-1, 1e-2) for 16 bits, (1e-3, 1e-5) for float32
    and (1e-5, 1e-8) for anything else.
    """
    a, b = (
        list(x) if isinstance(x, np.ndarray) and x.ndim and isinstance(other, list | tuple) else x
        for x, other in ((a, b), (b, a))
    )
    if found := aligned_children("allclose", (a, b)):
        _, pairs = found
        return all(allclose(x, y, rtol, atol, equal_nan) for x, y in pairs)
    if isinstance(a, str | None) or isinstance(b, str | None):
        return type(a) is type(b) and a == b
    defaults = _TOLERANCES[min(_float_size(a), _float_size(b))]
    limits = defaults[0] if rtol is None else rtol, defaults[1] if atol is None else atol
    highest = highest_ranked((a, b))
    if highest is None:
        return bool(np.allclose(a, b, *limits, equal_nan))
    masks: list[FlatArray] = []

    def compare(x: object, y: object) -> FlatArray:
        masks.append(_close(x, y, *limits, equal_nan))
        return masks[-1]

    highest._lift(compare, (a, b))
    verdicts = [_everywhere(mask) for mask in masks]
    eval(verdicts)
    return all(verdict.numpy().all() for verdict in verdicts)


def _everywhere(mask: FlatArray) -> FlatArray:
    """A mask reduced across its lanes. That of a cooperative vector is left to the host."""
    if mask._node.length or not mask._node.width:
        return mask
    return type(mask)._like(primitives.reduce(ReduceOp.And, mask))
