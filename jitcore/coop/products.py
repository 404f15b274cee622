"""Products of cooperative vectors with matrices, and sums of their outer products."""

from __future__ import annotations

import numpy as np

from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.protocols import implements
from jitcore.array.tensor import tensor_type
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.coop.vector import CoopVec, Flat, checked_length, vector
from jitcore.coop.views import MatrixView, Viewable, view
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.ops import Matrix, Product
from jitcore.tracing.flags import JitFlag, flags
from jitcore.tracing.node import common_device

_WIDE_PRODUCTS, _FAST_MATH = JitFlag.Float32Products, JitFlag.FastMath


def _require_vector(name: str, x: object) -> None:
    if not isinstance(x, CoopVec):
        raise TypeError(f"{name}: expected a CoopVec, got {type(x).__name__}")
    if not x._dtype.is_float:
        raise TypeError(f"{name}: expected a vector of floats, got one of {x._dtype.name}")


def _require_match(
    name: str, role: str, other: FlatArray | CoopVec, x: CoopVec, *also: VarType
) -> None:
    if other._node.device is not x._node.device:
        common_device((other._node, x._node))
    if other._dtype is not x._dtype and other._dtype not in also:
        raise TypeError(
            f"{name}: the {role} is {other._dtype.name} but the vector is {x._dtype.name}. "
            "Convert the vector with coop.cast"
        )


def _operand(role: str, source: Viewable | NDArray, x: CoopVec) -> MatrixView:
    if isinstance(source, np.ndarray):
        source = tensor_type(x)(source)
    found = source if isinstance(source, MatrixView) else view(source)
    _require_match("matvec", role, found.buffer, x)
    return found


def _column(name: str, role: str, found: MatrixView, length: int) -> Matrix:
    """A view of one row or one column, as a column."""
    matrix = found._matrix()
    rows, cols = matrix.rows.size, matrix.cols.size
    if (rows, cols) not in ((length, 1), (1, length)):
        got = f"{rows * cols}" if 1 in (rows, cols) else f"a {rows} x {cols} matrix"
        raise ValueError(f"{name}: the {role} must have {length} elements, got {got}")
    return matrix if cols == 1 else matrix.transposed()


@implements("matvec")
def matvec(
    A: Viewable | NDArray,
    x: CoopVec[Flat],
    b: Viewable | NDArray | CoopVec | None = None,
    /,
    transpose: bool = False,
) -> CoopVec[Flat]:
    """`A x + b` in every lane, or `A^T x + b` with `transpose`.

    `A` and `b` are MatrixViews, tensors or NumPy arrays, and `b` may be a CoopVec too. On a GPU
    it runs on tensor cores. There Float16 sums in float16 unless `JitFlag.Float32Products` is set,
    and Float32 keeps its accuracy unless `JitFlag.FastMath` is.
    """
    _require_vector("matvec", x)
    weights = _operand("matrix", A, x)
    given = weights._matrix()
    matrix = given.transposed() if transpose else given
    rows, cols = matrix.shape
    if x._node.length != cols:
        kind = "transposed " if transpose else ""
        advice = f". Did you mean transpose={not transpose}?" if len(x) == rows else ""
        raise ValueError(
            f"matvec: a {kind}{given.rows.size} x {given.cols.size} matrix needs a vector of "
            f"{cols} elements, got {len(x)}{advice}"
        )
    checked_length(rows)
    addend: Variable | None = None
    if isinstance(b, CoopVec):
        addend = b
        _require_match("matvec", "bias", b, x)
        if len(b) != rows:
            raise ValueError(f"matvec: the bias must have {rows} elements, got {len(b)}")
    elif b is not None:
        bias = _operand("bias", b, x)
        column = _column("matvec", "bias", bias, rows)
        addend = primitives.load_vector(bias.buffer, bias.offset, column)
    product = Product(matrix, _WIDE_PRODUCTS in flags.enabled, _FAST_MATH in flags.enabled)
    return vector(primitives.matvec(weights.buffer, weights.offset, product, x, addend))


def _add(
    name: str, target: MatrixView, matrix: Matrix, a: CoopVec, b: CoopVec, active: Mask
) -> None:
    _require_match(name, "target", target.buffer, a, a._dtype.wide)
    if isinstance(active, FlatArray) and active._dtype is not VarType.Bool:
        raise TypeError(f"{name}: expected Bool for active, got {active._dtype.name}")
    mask = active if isinstance(active, FlatArray) else a.type._as(VarType.Bool)(active)
    primitives.add_outer_product(target.buffer, target.offset, matrix, a, b, mask)


def outer_product_accumulate(target: Viewable, a: CoopVec, b: CoopVec, active: Mask = True) -> None:
    """`target += a b^T`, summed over the active lanes, in float32 or better.

    `target` is a MatrixView of the vectors' type, or of Float32 for vectors of 16 bits.
    """
    name = "outer_product_accumulate"
    _require_vector(name, a)
    _require_vector(name, b)
    _require_match(name, "second factor", b, a)
    target = view(target)
    matrix = target._matrix()
    if matrix.shape != (len(a), len(b)):
        raise ValueError(
            f"{name}: vectors of {len(a)} and {len(b)} elements need a {len(a)} x {len(b)} target, "
            f"got {matrix.rows.size} x {matrix.cols.size}"
        )
    _add(name, target, matrix, a, b, active)


def accumulate(target: Viewable, a: CoopVec, active: Mask = True) -> None:
    """`target += a`, summed over the active lanes, in float32 or better."""
    _require_vector("accumulate", a)
    target = view(target)
    column = _column("accumulate", "target", target, len(a))
    _add("accumulate", target, column, a, CoopVec(a.type(1)), active)
