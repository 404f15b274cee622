"""Products and lengths of vectors, and the invariants of matrices."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeGuard, cast, overload

import numpy as np

from jitcore.algebra.algebras import Algebra, Hypercomplex, Quaternion4
from jitcore.algebra.matrices import SIZED_MATRICES, Matrix, determinant
from jitcore.array.base import ArrayBase, array_type, highest_ranked
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.hints import (
    A,
    Axes,
    Component,
    Floats,
    Numeric,
    Reducible,
    T,
    Vector,
    dot_product,
    reduces,
)
from jitcore.array.kinds import is_subtype, is_tensor
from jitcore.array.nested.components import total
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import arithmetic_dtype, quotient_dtype
from jitcore.array.tensor import Tensor
from jitcore.ir.dtypes import VarType
from jitcore.ops import mathematics, reductions
from jitcore.ops.creation import ones, zeros
from jitcore.ops.elementwise import over_trees
from jitcore.ops.lifting import vector
from jitcore.trees import branch, map_tree


def _factor(value: object) -> Any:
    """An array whose `*` works on each element, in a type that is wide enough for their sum."""
    if isinstance(value, Nested):
        value = value.array
    if isinstance(value, ArrayBase) and value._dtype.is_half:
        return value._astype(value._dtype.wide)
    if isinstance(value, ArrayBase) and value._dtype.bits < 32:
        return value._astype(VarType.UInt32 if value._dtype.kind == "b" else VarType.Int64)
    return value


def _counted(value: ArrayBase, other: ArrayBase) -> ArrayBase:
    """Booleans in the type of the other factor. As UInt32 they would make a signed one wrap."""
    return value._astype(other._dtype) if value._dtype is VarType.Bool else value


def _real(tree: object) -> Any:
    """Floats in place of integers, whose squares would wrap."""
    arrays = ArrayBase, np.ndarray
    return map_tree(lambda x: x if mathematics.is_float(x) else x / 1, tree, arrays)


def _narrowed(result: Any, *operands: object) -> object:
    """A result in 16 bits again, if only `_factor` made it wider."""
    dtype = arithmetic_dtype([x._dtype for x in operands if isinstance(x, ArrayBase)])
    return result._astype(dtype) if dtype.is_half and result._dtype is dtype.wide else result


def _sum(
    value: Numeric, axis: Axes | EllipsisType, mode: str | None = None, keepdims: bool = False
) -> object:
    """`reductions.sum`, which a vector of floats does not need."""
    whole = axis in (0, ...) and not keepdims
    if whole and isinstance(value, Nested) and value._dtype.is_float and len(value) > 1:
        return total(value._parts)
    return reductions.sum(value, axis, mode, keepdims)


@dot_product
def dot(a: Numeric, b: Numeric, /) -> object:
    """The sum of `a[i] * b[i]`: over the components of vectors, or the lanes of flat arrays."""
    highest = highest_ranked((a, b))
    if not isinstance(highest, FlatArray | Nested | Tensor):
        a, b = (x if branch(x) else list(cast(Iterable[object], x)) for x in (a, b))
        return reductions.sum(over_trees(operator.mul)(a, b), 0)
    if isinstance(a, ArrayBase) and isinstance(b, ArrayBase) and a._dtype is not b._dtype:
        a, b = _counted(a, b), _counted(b, a)
    if isinstance(a, Nested) and isinstance(b, Nested) and a._depth != b._depth:
        return _narrowed(total(x * y for x, y in zip(_factor(a), _factor(b), strict=True)), a, b)
    return _narrowed(_sum(_factor(a) * _factor(b), 0), a, b)


def _sum_of_squares(
    value: object, axis: Axes | EllipsisType, mode: str | None, keepdims: bool
) -> Any:
    factor = _factor(value)
    squares = factor * factor if isinstance(factor, ArrayBase) else mathematics.square(factor)
    return _sum(squares, axis, mode, keepdims)


@reduces
def squared_norm(
    value: Numeric, axis: Axes | EllipsisType = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The sum of the squares, along the axes that `sum` takes."""
    return _narrowed(_sum_of_squares(value, axis, mode, keepdims), value)


@reduces
def norm(
    value: Numeric, axis: Axes | EllipsisType = ..., mode: str | None = None, keepdims: bool = False
) -> object:
    """The Euclidean length, along the axes that `sum` takes."""
    squares = _sum_of_squares(_real(value), axis, mode, keepdims)
    return _narrowed(mathematics.sqrt(squares), value)


@overload
def normalize(arg: Vector[T, Component] | Floats[T], /) -> T: ...
@overload
def normalize(arg: Reducible, /) -> Any: ...
def normalize(arg: Any, /) -> object:
    """`arg / norm(arg)`. A vector of length 0 gives NaN."""
    if not isinstance(arg, ArrayBase) and branch(arg):
        length = norm(arg)
        return over_trees(lambda x: x / length)(arg)
    if isinstance(arg, Matrix):
        return type(arg)(normalize(arg.array))
    squares = _sum_of_squares(_real(arg), ..., None, False)
    return _narrowed(arg * mathematics.rsqrt(squares), arg)


def _is_vector(value: object) -> TypeGuard[Sequence[ArrayBase]]:
    """Whether this has components. Other libraries' arrays are known by their strides."""
    return isinstance(value, Nested | list | tuple) or hasattr(value, "strides")


@overload
def cross(a: Vector[T, Component], b: Vector[T, Component], /) -> T: ...
@overload
def cross(a: object, b: object, /) -> Any: ...
@over_trees
def cross(a: object, b: object, /) -> object:
    """The cross product of two vectors of three components."""
    highest = highest_ranked((a, b))
    vectors = [x for x in (a, b) if _is_vector(x)]
    if not isinstance(highest, Nested) or [len(x) for x in vectors] != [3, 3] or highest._depth > 1:
        raise TypeError(
            "cross: expected nested arrays of three components, got "
            f"{type(a).__name__} and {type(b).__name__}"
        )
    (x, y, z), (u, v, w) = vectors
    return highest._adopt([y * w - z * v, z * u - x * w, x * v - y * u])


def _square_matrix(function: str, arg: object) -> Nested:
    if not isinstance(arg, Nested) or arg._sizes()[1:2] != (len(arg),):
        raise TypeError(f"{function}: expected a matrix such as Matrix3f, got {type(arg).__name__}")
    return arg


@over_trees
def det(arg: Numeric, /) -> FlatArray:
    """The determinant of a `Matrix2f`, `Matrix3f` or `Matrix4f`."""
    return determinant(_square_matrix("det", arg))


@over_trees
def trace(arg: Any, /, offset: int = 0) -> Any:
    """The sum of a diagonal: the main one, or that `offset` places above it.

    A tensor's matrices lie along its last two axes.
    """
    if is_tensor(arg):
        if arg.ndim < 2:
            raise ValueError(f"trace: expected at least two axes, got the shape {arg.shape}")
        *batch, rows, cols = arg.shape
        row, col = max(-offset, 0), max(offset, 0)
        count = max(min(rows - row, cols - col), 0)
        first = row * cols + col
        lines = type(arg)(arg.array, (*batch, rows * cols))
        return reductions.sum(lines[..., first : first + count * (cols + 1) : cols + 1], axis=-1)
    span = range(len(_square_matrix("trace", arg)))
    diagonal = [arg[row, row + offset] for row in span if row + offset in span]
    return +total(diagonal) if diagonal else zeros(type(arg[0, 0]), arg.shape[-1])


@dot_product
def abs_dot(a: Numeric, b: Numeric, /) -> object:
    """`abs(dot(a, b))`."""
    return mathematics.abs(dot(a, b))


def frob(matrix: Nested, /) -> FlatArray:
    """The sum of the squares of a matrix's entries."""
    return cast(FlatArray, total(map(squared_norm, _square_matrix("frob", matrix))))


def diag(arg: Nested, /) -> Nested:
    """The diagonal of a matrix, or the matrix that has a vector on its diagonal."""
    if isinstance(arg, Nested) and arg._sizes()[1:2] == (len(arg),):
        return vector([arg[i, i] for i in range(len(arg))])
    sizes = (len(arg), *arg.shape[:-1]) if isinstance(arg, Nested) else ()
    if sizes not in SIZED_MATRICES:
        raise TypeError(f"diag: expected a matrix or 2 to 4 components, got {type(arg).__name__}")
    kind = array_type(SIZED_MATRICES[sizes], quotient_dtype(arg._dtype), arg._backend)
    return kind([[x if i == j else 0 for j in range(len(arg))] for i, x in enumerate(arg)])


def identity(dtype: type[A], size: int = 1) -> A:
    """What changes nothing in a product: a unit matrix, or ones, with so many lanes."""
    if not is_subtype(dtype, Algebra):
        return ones(dtype, size)
    return dtype(ones(flat_type(dtype), size))


@over_trees
def real(z: ArrayBase | complex, /) -> Any:
    """The real part of a complex number or a quaternion. Any other array is its own."""
    return copy.copy(z.real)


@over_trees
def imag(z: ArrayBase | complex, /) -> Any:
    """The imaginary part: three components for a quaternion, and zeros for a real array."""
    return copy.copy(z.imag)


@over_trees
def conj(z: A, /) -> A:
    """A complex number or a quaternion with its imaginary part negated."""
    if isinstance(z, Hypercomplex):
        return z._adopt([+x if at == z._real else -x for at, x in enumerate(z._parts)])
    return copy.copy(z) if isinstance(z, ArrayBase) else z.conjugate()


@over_trees
def arg(z: ArrayBase | complex, /) -> Any:
    """The angle of a complex number, in [-pi, pi]. That of a real one is 0 or pi."""
    if isinstance(z, Quaternion4):
        raise TypeError(f"arg: expected a complex or a real number, got {type(z).__name__}")
    return mathematics.atan2(_real(z.imag), _real(z.real))
