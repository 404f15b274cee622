"""What the float functions are built from: the bits of a float, polynomials, and pairs."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import Number, sized
from jitcore.ir.functions.coefficients import CENTRES, PARTS, POLYNOMIALS
from jitcore.ir.ops import Op

Operand = Value | Number


def rounder(x: Value) -> float:
    """Adding this rounds to a whole number, and leaves it in the low bits of the sum."""
    return 1.5 * 2.0**x.dtype.mantissa


def bits_of(x: Value) -> Value:
    return x.bitcast(sized("u", x.dtype.bits))


def from_bits(bits: Value) -> Value:
    return bits.bitcast(sized("f", bits.dtype.bits))


def sign_bit(x: Value) -> Value:
    return bits_of(x) & 1 << x.dtype.bits - 1


def flip_sign(x: Value, sign: Value) -> Value:
    """`-x` where `sign` is the sign bit, and `x` where it is 0."""
    return from_bits(bits_of(x) ^ sign)


def copysign(x: Value, sign: Value) -> Value:
    return x.apply(Op.COPYSIGN, sign)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.apply(Op.FMA, b, c)


def sqrt(x: Value) -> Value:
    return x.apply(Op.SQRT)


def at_most(x: Value, limit: Operand) -> Value:
    """The smaller one. NaN stays NaN."""
    return x.apply(Op.MIN, limit)


def clamp(x: Value, low: float, high: float) -> Value:
    return at_most(x.apply(Op.MAX, low), high)


def parts(name: str, like: Value) -> tuple[float, ...]:
    """A constant as a sum of numbers of the type of `like`."""
    return PARTS[name][like.dtype.bits]


def _horner(coefficients: tuple[float, ...], t: Value) -> Value:
    total = t.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, t, coefficient)
    return total


def polynomial(name: str, t: Value) -> Value:
    """The P(t) of that name in `coefficients.py`."""
    coefficients, t = POLYNOMIALS[name][t.dtype.bits], t - CENTRES.get(name, 0)
    if len(coefficients) < 8:
        return _horner(coefficients, t)
    # Two chains halve the time spent waiting for results. The largest terms still come last.
    odd, even = (_horner(coefficients[first::2], t * t) for first in (3, 2))
    return fma(fma(fma(odd, t, even), t, coefficients[1]), t, coefficients[0])


def odd_polynomial(name: str, x: Value, square: Value) -> Value:
    """`x + x^3 P(x^2)`."""
    # Adding 0 makes a product of -0 positive, so that the result has the sign of a zero x.
    return fma(fma(square, polynomial(name, square), 0), x, x)


class Pair(NamedTuple):
    """`high + low`, where `low` is much the smaller: a number with twice the digits of its type."""

    high: Value
    low: Value

    @staticmethod
    def sum(large: Value, small: Value) -> Pair:
        """The exact sum, if `large` is zero or has no lower exponent than `small`."""
        high = large + small
        return Pair(high, large - high + small)

    @staticmethod
    def product(a: Value, b: Operand) -> Pair:
        """The exact product."""
        high = a * b
        return Pair(high, fma(a, b, -high))

    def times(self, other: Pair) -> Pair:
        high, low = Pair.product(self.high, other.high)
        return Pair(high, fma(self.high, other.low, fma(self.low, other.high, low)))

    def plus(self, small: Pair) -> Pair:
        """The sum, under the condition of `Pair.sum`."""
        high, low = Pair.sum(self.high, small.high)
        return Pair(high, low + (self.low + small.low))
