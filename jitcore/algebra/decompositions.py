"""Singular values, eigenvalues and linear systems of the small matrix in each lane.

Jacobi's rotations find the factors without derivatives, which they would lose wherever two values
meet. Steps of Newton's method, after Ogita and Aishima, then leave the factors as they are and give
them the right derivatives: two steps, up to the third order.
"""

from __future__ import annotations

import functools
import itertools
from typing import TypeVar, cast

from jitcore.algebra.functions import diag, dot, identity
from jitcore.algebra.matrices import MATRICES, Matrix
from jitcore.array.base import array_type
from jitcore.array.derivatives import detach, grad_enabled, replace_grad
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Nested
from jitcore.ops import mathematics as m
from jitcore.ops.constants import epsilon, smallest
from jitcore.ops.creation import zeros_like
from jitcore.ops.fragments import traced_once

M = TypeVar("M", bound=Matrix)
K = TypeVar("K", bound=Nested)
Factors = tuple[Matrix, Nested, Matrix]
"""U, S and V with `A = U diag(S) V^T`."""

_SWEEPS = {2: 2, 3: 5, 4: 6}  # For Float32. Float64 takes one more.


def _checked(function: str, matrix: object) -> Matrix:
    if not isinstance(matrix, Matrix):
        got = type(matrix).__name__
        raise TypeError(f"{function}: expected a matrix such as Matrix3f, got {got}")
    return matrix._astype(matrix._dtype.wide)


def _largest(matrix: Matrix) -> FlatArray:
    entries = (abs(entry) for row in detach(matrix) for entry in row)
    return cast(FlatArray, m.maximum(functools.reduce(m.maximum, entries), smallest(matrix)))


def _turn(lists: list[list[Nested]], i: int, j: int, cosine: FlatArray, sine: FlatArray) -> None:
    for x in lists:
        x[i], x[j] = x[i] * cosine - x[j] * sine, x[i] * sine + x[j] * cosine


def _orthogonal_columns(matrix: Matrix) -> tuple[list[Nested], list[Nested]]:
    """The orthogonal columns of `A V` by falling length, and those of the rotation V."""
    columns, axes = list(matrix.T), list(identity(type(matrix)))
    pairs = list(itertools.combinations(range(len(matrix)), 2))
    for i, j in pairs * (_SWEEPS[len(matrix)] + (matrix._dtype.bits == 64)):
        twice = 2 * dot(columns[i], columns[j])
        gap = dot(columns[j], columns[j]) - dot(columns[i], columns[i])
        length = m.maximum(m.sqrt(gap * gap + twice * twice), abs(twice) + smallest(matrix))
        tangent = twice / (gap + m.copysign(length, gap))
        cosine = m.rsqrt(1 + tangent * tangent)
        _turn([columns, axes], i, j, cosine, cosine * tangent)
    for i, j in pairs:
        shorter = dot(columns[i], columns[i]) < dot(columns[j], columns[j])
        for x in columns, axes:
            x[i], x[j] = m.select(shorter, x[j], x[i]), m.select(shorter, -x[i], x[j])
    return columns, axes


def _jacobi(matrix: Matrix) -> Factors:
    """U and V are rotations, so the last value has the determinant's sign."""
    kind, size = type(matrix), _largest(matrix)
    columns, axes = _orthogonal_columns(matrix / size)
    # Givens rotations find U even where columns vanish.
    rows, left = list(kind(columns).T), list(identity(kind))
    for i, j in itertools.combinations(range(len(matrix)), 2):
        length = m.hypot(rows[i][i], rows[j][i])
        tiny = length < smallest(matrix)
        cosine, sine = (
            m.select(tiny, 1, rows[i][i] / length),
            m.select(tiny, 0, -rows[j][i] / length),
        )
        _turn([rows, left], i, j, cosine, sine)
    *others, last = diag(kind(rows)) * size
    # Rounding may have put equal values out of order.
    values: list[FlatArray] = [*itertools.accumulate(map(abs, (*others, last)), m.minimum)]
    return kind(left).T, rows[0]._adopt([*values[:-1], m.copysign(values[-1], last)]), kind(axes).T


def _change(residual: Matrix) -> Matrix:
    """Zeros with its derivatives. Its rounding errors would grow when divided by a narrow gap."""
    return cast(Matrix, replace_grad(zeros_like(residual), residual))


def _refined(matrix: Matrix, factors: Factors) -> Factors:
    """A step of Newton's method. Where two values are close, it leaves their plane as it is.

    The squares of its corrections keep the factors orthogonal to the second order.
    """
    (u, _, v), least = factors, 8 * epsilon(matrix) * _largest(matrix)
    r, s, t = _change(-u.T @ u), _change(-v.T @ v), u.T @ matrix @ v
    values, t = diag(t) / (1 - 0.5 * diag(r + s)), _change(t)
    f, g = r * 0.5, s * 0.5
    for i, j in itertools.combinations(range(len(matrix)), 2):
        # U and V turn by 1 / gap, which has to cancel in their products with digits to spare.
        close = least + epsilon(matrix) ** (2 / 3) * m.maximum(abs(values[i]), abs(values[j]))
        turns = []
        for sign in 1, -1:
            gap, mean = values[j] - sign * values[i], 0.5 * (values[j] + sign * values[i])
            shear = t[i, j] + sign * t[j, i] + mean * (r[i, j] + sign * s[i, j])
            apart = abs(gap) > close
            turns.append(m.select(apart, 0.5 * shear / m.select(apart, gap, 1), 0))
        for x, turn in (f, turns[0] + turns[1]), (g, turns[0] - turns[1]):
            x[i, j], x[j, i] = x[i, j] + turn, x[j, i] - turn
    return u + u @ (f + f @ f * 0.5), values, v + v @ (g + g @ g * 0.5)


def _differentiable(matrix: Matrix, factors: Factors) -> Factors:
    if not grad_enabled(matrix):
        return factors
    return cast(Factors, replace_grad(factors, _refined(matrix, _refined(matrix, factors))))


@traced_once
def _factors(symmetric: bool, matrix: Matrix) -> Factors:
    if not symmetric:
        return _differentiable(matrix, _jacobi(detach(matrix)))
    # A shift makes the matrix definite, and its singular vectors those of rising eigenvalues.
    matrix = matrix * 0.5 + matrix.T * 0.5
    v = type(matrix)(_orthogonal_columns(len(matrix) - detach(matrix) / _largest(matrix))[1]).T
    values: list[FlatArray] = [*itertools.accumulate(diag(v.T @ detach(matrix) @ v), m.maximum)]
    return _differentiable(matrix, (v, v[0]._adopt(values), v))


def svd(matrix: M, /, rotations: bool = False) -> tuple[M, Nested, M]:
    """`U`, the singular values `S` in falling order, and `Vt` with `matrix = U @ diag(S) @ Vt`.

    With `rotations`, neither factor mirrors, and the last value has the determinant's sign. Where
    two values are equal, the derivative does not turn their vectors within their plane.
    """
    u, values, v = _factors(False, _checked("svd", matrix))
    if not rotations:
        signs = type(values)([1] * (len(values) - 1) + [m.sign(values[-1])])
        u, values = type(u)([row * signs for row in u]), values * signs
    return type(matrix)(u), values._astype(matrix._dtype), type(matrix)(v.T)


def eigh(matrix: M, /) -> tuple[Nested, M]:
    """The rising eigenvalues of a matrix's symmetric part, and its eigenvectors as columns.

    Where two values are equal, the derivative does not turn their vectors within their plane.
    """
    vectors, values, _ = _factors(True, _checked("eigh", matrix))
    return values._astype(matrix._dtype), type(matrix)(vectors)


def solve(matrix: Matrix, b: K, /) -> K:
    """The vector or matrix `x` with `matrix @ x = b`, by elimination with pivoting.

    A singular matrix gives infinities or NaN.
    """
    rows, size = list(_checked("solve", matrix)), len(matrix)
    if not isinstance(b, Nested) or len(b) != size:
        got = type(b).__name__
        raise TypeError(f"solve: expected a vector or a matrix of {size} rows, got {got}")
    sides = [part._astype(rows[0]._dtype) if b._dtype.bits < 32 else part for part in b]
    for i in range(size):
        for j in range(i + 1, size):
            better = abs(rows[j][i]) > abs(rows[i][i])
            for x in rows, sides:
                x[i], x[j] = m.select(better, x[j], x[i]), m.select(better, x[i], x[j])
        for j in range(i + 1, size):
            factor = rows[j][i] / rows[i][i]
            rows[j], sides[j] = rows[j] - rows[i] * factor, sides[j] - sides[i] * factor
    for i in reversed(range(size)):
        for j in range(i + 1, size):
            sides[i] = sides[i] - sides[j] * rows[i][j]
        sides[i] = sides[i] / rows[i][i]
    return b._adopt(sides)._astype((b[0] * matrix[0, 0])._dtype)


def outer(a: Nested, b: Nested, /) -> Matrix:
    """The matrix `a b^T` of two vectors of 2, 3 or 4 components."""
    vectors = all(isinstance(x, Nested) and x._depth == 1 for x in (a, b))
    if not vectors or len(a) != len(b) or len(a) not in MATRICES:
        got = f"{type(a).__name__} and {type(b).__name__}"
        raise TypeError(f"outer: expected two vectors of 2, 3 or 4 components, got {got}")
    rows = [[x * y for y in b] for x in a]
    first = rows[0][0] if rows[0][0]._dtype.is_float else rows[0][0] / 1
    return array_type(MATRICES[len(a)], first._dtype, first._backend)(rows)
