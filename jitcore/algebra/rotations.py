"""Rotations as quaternions, matrices and Euler angles, and the transforms that are built on them.

Euler angles turn about the fixed axes x, y and z, in that order.
"""

from __future__ import annotations

import functools
from typing import TypeVar, cast

from jitcore.algebra.algebras import Quaternion4
from jitcore.algebra.functions import cross, det, dot, frob, normalize
from jitcore.algebra.matrices import Matrix, Matrix3, Matrix4
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.nested.vectors import Array3, Nested
from jitcore.ops import mathematics as m
from jitcore.ops.constants import epsilon, pi, two_pi

K = TypeVar("K", bound=Nested)
M = TypeVar("M", bound=Matrix)
Q = TypeVar("Q", bound=Quaternion4)


def _make(kind: type[K], like: ArrayBase, *parts: object) -> K:
    return array_type(kind, like._dtype, like._backend)(*parts)


def _expect(kind: type[Nested], size: int, function: str, value: object) -> None:
    if not isinstance(value, kind) or len(value) != size:
        raise TypeError(f"{function}: expected a {kind.__name__}, got {type(value).__name__}")


def rotate(dtype: type[K], axis: Nested, angle: m.Leaf) -> K:
    """The quaternion, or the matrix, that turns by an angle about an axis of length 1."""
    sine, cosine = m.sincos(angle * 0.5)
    q = _make(Quaternion4, axis, *(x * sine for x in axis), cosine)
    return cast(K, quat_to_matrix(dtype, q)) if issubclass(dtype, Matrix) else dtype(q)


def quat_apply(q: Quaternion4, v: K, /) -> K:
    """A vector, turned by a quaternion of length 1."""
    twice = 2 * cross(q.imag, v)
    return cast(K, v + q.real * twice + cross(q.imag, twice))


def slerp(a: Q, b: Q, t: m.Leaf) -> Q:
    """The rotation that is a fraction `t` of the shorter way from one quaternion to another."""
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
    _expect(Quaternion4, 4, "quat_to_matrix", q)
    x, y, z, w = q
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return dtype(_make(Matrix3, q, rows))


def matrix_to_quat(matrix: Matrix, /) -> Quaternion4:
    """The quaternion of the rotation in a matrix's first three rows and columns."""
    _expect(Matrix, max(len(matrix), 3), "matrix_to_quat", matrix)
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
    _expect(Nested, 3, "euler_to_quat", angles)
    kind = array_type(Quaternion4, angles._dtype, angles._backend)
    axes = (_make(Array3, angles, [float(i == j) for j in range(3)]) for i in range(3))
    turns = [rotate(kind, axis, angle) for axis, angle in zip(axes, angles)]
    return functools.reduce(lambda first, second: second * first, turns)


def quat_to_euler(q: Quaternion4, /) -> Nested:
    """The Euler angles of a quaternion. The second is in [-pi/2, pi/2], the others in [-pi, pi]."""
    _expect(Quaternion4, 4, "quat_to_euler", q)
    x, y, z, w = q
    # Half of the sum and of the difference of the outer angles. Each is lost only where it has no
    # effect, so the result gives the rotation back even at the poles.
    mean, half = m.atan2(z + x, w - y), m.atan2(z - x, w + y)
    pitch = 2 * m.atan2(m.hypot(z - x, w + y), m.hypot(z + x, w - y)) - pi / 2
    roll, yaw = (angle - two_pi * m.round(angle / two_pi) for angle in (mean - half, mean + half))
    return _make(Array3, q, roll, pitch, yaw)


def polar_decomp(matrix: M, it: int = 10) -> tuple[M, M]:
    """An orthogonal `Q` and a positive definite `P` with `matrix = Q @ P`.

    It takes `it` steps of Newton's method. A singular matrix gives NaN.
    """
    _expect(Matrix, len(matrix), "polar_decomp", matrix)
    q = matrix
    for _ in range(it):
        inverse = (1 / q).T
        scale = m.sqrt(m.sqrt(frob(inverse) / frob(q)))
        q = q * (0.5 * scale) + inverse * (0.5 / scale)
    return q, q.T @ matrix


def transform_decompose(matrix: Matrix, it: int = 10) -> tuple[Matrix, Quaternion4, Nested]:
    """The scale, the rotation and the translation that an affine 4 x 4 matrix applies in turn.

    The scale is a symmetric matrix, which is negative definite if the transform mirrors.
    """
    _expect(Matrix4, 4, "transform_decompose", matrix)
    rotation, scale = polar_decomp(_make(Matrix3, matrix, matrix), it)
    sign, shift = m.sign(det(rotation)), _make(Array3, matrix, [row[3] for row in matrix][:3])
    return scale * sign, matrix_to_quat(rotation * sign), shift


def transform_compose(scale: Matrix, rotation: Quaternion4, translation: Nested, /) -> Matrix:
    """The 4 x 4 matrix that `transform_decompose` takes apart."""
    _expect(Matrix3, 3, "transform_compose", scale)
    linear = quat_to_matrix(type(scale), rotation) @ scale
    rows = [[*row, shift] for row, shift in zip(linear, translation, strict=True)]
    return _make(Matrix4, scale, [*rows, [0, 0, 0, 1]])
