"""The elementary functions of a complex array `z`, on their principal branches."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Nested
from jitcore.ir.ops import Op
from jitcore.ops import mathematics as m


def _turned(function: Callable[[Nested], Nested]) -> Callable[[Nested], Nested]:
    """`f(iz) / i`, which takes an odd hyperbolic function to its circular twin, and back."""

    def twin(z: Nested) -> Nested:
        real, imag = function(type(z)(-z.imag, z.real))
        return type(z)(imag, -real)

    return twin


def _polar(z: Nested, real: FlatArray, imag: FlatArray) -> Nested:
    """`real cos y + i imag sin y` for y = `z.imag`. Where y is 0, even an overflow is real."""
    imag = m.select(m.isinf(imag) & (z.imag == 0), m.sign(imag), imag)
    return type(z)(real * m.cos(z.imag), imag * m.sin(z.imag))


def _exp(z: Nested) -> Nested:
    length = m.exp(z.real)
    return _polar(z, length, length)


def _log(z: Nested) -> Nested:
    return type(z)(m.log(abs(z)), m.atan2(z.imag, z.real))


def _sqrt(z: Nested) -> Nested:
    x, y = z
    right, side = x >= 0, m.copysign(1, y)
    # The greater part needs no subtraction, and gives the other by a division.
    greater = m.sqrt(0.5 * abs(z) + 0.5 * m.select(right, x, -x))
    lesser = y / m.select(greater == 0, 1, 2 * greater)
    root: Nested = m.select(right, type(z)(greater, lesser), type(z)(lesser * side, greater * side))
    return root


def _sinh(z: Nested) -> Nested:
    return _polar(z, m.sinh(z.real), m.cosh(z.real))


def _cosh(z: Nested) -> Nested:
    return _polar(z, m.cosh(z.real), m.sinh(z.real))


def _tanh(z: Nested) -> Nested:
    a, b = m.tanh(z.real), m.tan(z.imag)
    return type(z)(a, b) / type(z)(1, a * b)


# These products of square roots do not cancel, and put signed zeros on the right side of the cuts.


def _roots(z: Nested) -> tuple[Nested, Nested]:
    return _sqrt(type(z)(1 - z.real, -z.imag)), _sqrt(type(z)(1 + z.real, z.imag))


def _asin(z: Nested) -> Nested:
    (a, b), (c, d) = _roots(z)
    return type(z)(m.atan2(z.real, a * c - b * d), m.asinh(a * d - b * c))


def _acos(z: Nested) -> Nested:
    (a, b), (c, d) = _roots(z)
    return type(z)(2 * m.atan2(a, c), m.asinh(b * c - a * d))


def _acosh(z: Nested) -> Nested:
    (a, b), (c, d) = _sqrt(type(z)(z.real - 1, z.imag)), _sqrt(type(z)(z.real + 1, z.imag))
    return type(z)(m.asinh(a * c + b * d), 2 * m.atan2(b, c))


def _atanh(z: Nested) -> Nested:
    x, y = z
    ratio = 2 * x / (1 + x * x + y * y)
    # The logarithm loses small results, and atanh those near its poles.
    near_pole = abs(ratio) > 0.5
    logarithm = m.log(m.hypot(1 + x, y) / m.hypot(1 - x, y))
    real = m.select(near_pole, logarithm, m.atanh(m.select(near_pole, 0, ratio)))
    return type(z)(real, m.atan2(2 * y, (1 - x) * (1 + x) - y * y)) * 0.5


FUNCTIONS: dict[Op, Callable[[Nested], Nested]] = {
    Op.SQRT: _sqrt,
    Op.RSQRT: lambda z: 1 / _sqrt(z),
    Op.EXP: _exp,
    Op.EXP2: lambda z: _exp(z * math.log(2)),
    Op.LOG: _log,
    Op.LOG2: lambda z: _log(z) * (1 / math.log(2)),
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.TANH: _tanh,
    Op.SIN: _turned(_sinh),
    Op.COS: lambda z: _cosh(type(z)(-z.imag, z.real)),
    Op.TAN: _turned(_tanh),
    Op.ASIN: _asin,
    Op.ACOS: _acos,
    Op.ATAN: _turned(_atanh),
    Op.ASINH: _turned(_asin),
    Op.ACOSH: _acosh,
    Op.ATANH: _atanh,
}
