"""Rotations as quaternions, matrices and Euler angles, and the transforms that are built on them.

Euler angles turn about the fixed axes x, y and z, in that order.
"""

from __future__ import annotations

import functools
from typing import TypeVar, cast

from jitcore.algebra.algebras import Quaternion4
from jitcore.algebra.decompositions import solve
from jitcore.algebra.functions import cross, det, dot, frob, identity, normalize
from jitcore.algebra.matrices import Matrix, Matrix3, Matrix4
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.derivatives import detach
from jitcore.array.kinds import is_subtype
from jitcore.array.nested.vectors import Array3, Nested
from jitcore.array.promotion import quotient_dtype
from jitcore.ops import mathematics as m
from jitcore.ops.constants import epsilon, pi, two_pi
from jitcore.ops.fragments import traced_once

K = TypeVar("K", bound=Nested)
M = TypeVar("M", bound=Matrix)
Q = TypeVar("Q", bound=Quaternion4)


def _make(kind: type[K], like: ArrayBase | type[ArrayBase], *parts: object) -> K:
    return array_type(kind, quotient_dtype(like._dtype), like._backend)(*parts)


_EXPECTED: dict[str, tuple[type[Nested], tuple[int, ...]]] = {
    "a quaternion": (Quaternion4, (4,)),
    "a vector of 3 components": (Nested, (3,)),
    "a matrix": (Matrix, (2, 3, 4)),
    "a 3 x 3 matrix": (Matrix, (3,)),
    "a 4 x 4 matrix": (Matrix, (4,)),
    "a 3 x 3 or 4 x 4 matrix": (Matrix, (3, 4)),
}


def _expect(what: str, function: str, *values: object) -> None:
    kind, sizes = _EXPECTED[what]
    for value in values:
        if not isinstance(value, kind) or len(value) not in sizes:
            raise TypeError(f"{function}: expected {what}, got {type(value).__name__}")


def rotate(dtype: type[K], axis: Nested, angle: m.Leaf) -> K:
    """The quaternion, or the matrix, that turns by an angle about an axis of length 1."""
    if not is_subtype(dtype, Quaternion4) and not is_subtype(dtype, Matrix):
        raise TypeError(f"rotate: expected a quaternion type or a matrix type, got {dtype!r}")
    sine, cosine = m.sincos(angle * 0.5)
    q = _make(Quaternion4, dtype, *(_make(Array3, dtype, axis) * sine), cosine)
    return cast(K, quat_to_matrix(dtype, q) if issubclass(dtype, Matrix) else q)


def quat_apply(q: Quaternion4, v: K, /) -> K:
    """A vector, turned by a quaternion of length 1."""
    _expect("a quaternion", "quat_apply", q)
    twice = 2 * cross(q.imag, v)
    return cast(K, v + q.real * twice + cross(q.imag, twice))


def slerp(a: Q, b: Q, t: m.Leaf) -> Q:
    """The rotation that is a fraction `t` of the shorter way from one quaternion to another."""
    _expect("a quaternion", "slerp", a, b)
    start, end = a.array, m.select(dot(a, b) < 0, -b.array, b.array)
    chord = dot(start - end, start - end)
    # For close quaternions, a series in the squared chord stands for sin(s angle) / sin(angle).
    close = chord < epsilon(a) ** 0.5
    angle = 2 * m.asin(0.5 * m.sqrt(m.select(close, 1, chord)))
    weights = (
        m.select(close, s + s * (1 - s * s) * chord / 6, m.sin(s * angle) / m.sin(angle))
        for s in (1 - t, t)
    )
    return type(a)(start * next(weights) + end * next(weights))


def quat_to_matrix(dtype: type[M], q: Quaternion4) -> M:
    """The 3 x 3 or 4 x 4 matrix of a quaternion of length 1."""
    _expect("a quaternion", "quat_to_matrix", q)
    x, y, z, w = q
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    if not is_subtype(dtype, Matrix3) and not is_subtype(dtype, Matrix4):
        raise TypeError(f"expected the type of a 3 x 3 or 4 x 4 matrix, got {dtype!r}")
    return dtype(_make(Matrix3, q, rows))


def matrix_to_quat(matrix: Matrix, /) -> Quaternion4:
    """The quaternion of the rotation in a matrix's first three rows and columns."""
    _expect("a 3 x 3 or 4 x 4 matrix", "matrix_to_quat", matrix)
    (a, b, c), (d, e, f), (g, h, i) = _make(Matrix3, matrix, matrix)
    # The rows of 4 q q^T are multiples of q. That with the greatest diagonal entry is accurate.
    rows = [
        (1 + a - e - i, b + d, c + g, h - f),
        (b + d, 1 - a + e - i, f + h, c - g),
        (c + g, f + h, 1 - a - e + i, d - b),
        (h - f, c - g, d - b, 1 + a + e + i),
    ]
    best, size = rows[3], rows[3][3]
    for at, row in enumerate(rows[:3]):
        best, size = m.select(row[at] > size, (row, row[at]), (best, size))
    return cast(Quaternion4, normalize(_make(Quaternion4, matrix, *best)))


def euler_to_quat(angles: Nested, /) -> Quaternion4:
    """The quaternion of three Euler angles."""
    _expect("a vector of 3 components", "euler_to_quat", angles)
    kind = array_type(Quaternion4, quotient_dtype(angles._dtype), angles._backend)
    axes = (_make(Array3, angles, [float(i == j) for j in range(3)]) for i in range(3))
    turns = [rotate(kind, axis, angle) for axis, angle in zip(axes, angles)]
    return functools.reduce(lambda first, second: second * first, turns)


def quat_to_euler(q: Quaternion4, /) -> Nested:
    """The Euler angles of a quaternion. The second is in [-pi/2, pi/2], the others in [-pi, pi]."""
    _expect("a quaternion", "quat_to_euler", q)
    x, y, z, w = q
    # Half of the sum and of the difference of the outer angles. Each is lost only where it has no
    # effect, so the result gives the rotation back even at the poles.
    mean, half = m.atan2(z + x, w - y), m.atan2(z - x, w + y)
    pitch = 2 * m.atan2(m.hypot(z - x, w + y), m.hypot(z + x, w - y)) - pi / 2
    roll, yaw = (angle - two_pi * m.round(angle / two_pi) for angle in (mean - half, mean + half))
    return _make(Array3, q, roll, pitch, yaw)


def polar_decomp(arg: M, it: int = 10) -> tuple[M, M]:
    """An orthogonal `Q` and a positive definite `P` with `arg = Q @ P`.

    It takes `it` steps of Newton's method. A singular matrix gives NaN.
    """
    _expect("a matrix", "polar_decomp", arg)
    return _polar(it, arg)


@traced_once
def _polar(it: int, arg: M) -> tuple[M, M]:
    wide = arg._astype(arg._dtype.wide)
    # Q is the same at any scale, and with entries up to 1 the determinant stays in range.
    q = wide / functools.reduce(m.maximum, (abs(x) for row in detach(wide) for x in row))
    for _ in range(it):
        inverse = solve(q, identity(type(q))).T  # Cofactors would cancel if it is nearly flat.
        scale = m.sqrt(m.sqrt(frob(inverse) / frob(q)))
        q = q * (0.5 * scale) + inverse * (0.5 / scale)
    return type(arg)(q), type(arg)(q.T @ wide)


def transform_decompose(a: Matrix, it: int = 10) -> tuple[Matrix, Quaternion4, Nested]:
    """The scale, the rotation and the translation that an affine 4 x 4 matrix applies in turn.

    The scale is a symmetric matrix, which is negative definite if the transform mirrors.
    """
    _expect("a 4 x 4 matrix", "transform_decompose", a)
    rotation, scale = polar_decomp(_make(Matrix3, a, a), it)
    sign, shift = m.sign(det(rotation)), _make(Array3, a, [row[3] for row in a][:3])
    return scale * sign, matrix_to_quat(rotation * sign), shift


def transform_compose(scale: Matrix, rotation: Quaternion4, translation: Nested, /) -> Matrix:
    """The 4 x 4 matrix that `transform_decompose` takes apart."""
    _expect("a 3 x 3 matrix", "transform_compose", scale)
    linear = quat_to_matrix(type(scale), rotation) @ scale
    rows = [[*row, shift] for row, shift in zip(linear, _make(Array3, scale, translation))]
    return _make(Matrix4, scale, [*rows, [0, 0, 0, 1]])
