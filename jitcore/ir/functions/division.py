"""Floored division and its remainder, with NumPy's results bit for bit."""

from __future__ import annotations

import math

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import sized
from jitcore.ir.functions.floats import copysign, fma
from jitcore.ir.ops import Op


def _integer_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    if b.dtype.is_signed and b.bits and b.bits <= b.dtype.limits[1]:
        # Flooring is symmetric under complement, and unsigned division needs no corrections.
        sign, unsigned = a >> a.dtype.bits - 1, sized("u", a.dtype.bits)
        quotient = (a ^ sign).bitcast(unsigned).apply(Op.QUOTIENT, b.bits).bitcast(a.dtype) ^ sign
        quotient = a >> b.bits.bit_length() - 1 if b.bits.bit_count() == 1 else quotient
        return quotient, a - quotient * b
    # A divisor of 0 would trap, and so would -1 under the lowest integer, in unused lanes too.
    special = (b == 0) | (b == -1) if b.dtype.is_signed else b == 0
    divisor = select(special, 1, b)
    quotient = a.apply(Op.QUOTIENT, divisor)
    rest = a - quotient * divisor
    if b.dtype.is_signed:
        overshot = (rest != 0) & ((rest ^ divisor) < 0)
        quotient = select(overshot, quotient - 1, quotient)
        rest = select(overshot, rest + divisor, rest)
    return select(special, a * b, quotient), rest


def _short_fmod(a: Value, b: Value) -> tuple[Value, Value]:
    """The exact remainder of positive numbers, and whether their quotient is too long for that."""
    quotient = (a / b).apply(Op.TRUNC)  # Rounding may have made it one too large.
    rest = fma(-quotient, b, a)
    return select(rest < 0, rest + b, rest), quotient >= 2.0**a.dtype.mantissa


def _long_fmod(a: Value, b: Value) -> list[Value]:
    """Long division: scale the divisor up until the quotient is short, then step it down again."""
    digit = 2.0 ** (a.dtype.mantissa - 1)

    def step(rest: Value, divisor: Value) -> list[Value]:
        smaller, too_long = _short_fmod(rest, divisor)
        following = divisor * select(too_long, a.like(digit), 1 / digit)
        return [select(too_long, rest, smaller), following, too_long | (divisor > b)]

    # A zero divisor or an infinite dividend, which would loop for ever, gives NaN.
    defined = (a < math.inf) & (b > 0)
    return a.builder.loop(defined, [select(defined, a, math.nan), b], step)[:1]


def _fmod(a: Value, b: Value) -> Value:
    """C's `fmod`: the exact remainder, with the sign of `a`."""
    size, divisor = abs(a), abs(b)
    rest, too_long = _short_fmod(size, divisor)
    rest = select(size < divisor, size, rest)  # The divisor may be infinite.
    return copysign(a.builder.rarely(too_long, _long_fmod, [size, divisor], [rest])[0], a)


def _float_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = _fmod(a, b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b
    quotient = select(overshot, quotient - 1, quotient)
    whole = quotient.apply(Op.FLOOR)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    rest = select(overshot, rest + b, rest)
    return select(b == 0, a / b, copysign(whole, a / b)), copysign(rest, b)


def floor_divide(a: Value, b: Value) -> Value:
    return (_float_divmod if a.dtype.is_float else _integer_divmod)(a, b)[0]


def remainder(a: Value, b: Value) -> Value:
    return (_float_divmod if a.dtype.is_float else _integer_divmod)(a, b)[1]
