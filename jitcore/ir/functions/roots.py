"""Roots other than the square root."""

from __future__ import annotations

import math

from jitcore.ir.builder import Value, select
from jitcore.ir.functions.exponential import split
from jitcore.ir.functions.floats import bits_of, copysign, fma, from_bits, polynomial, rounder, sqrt


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    size, magic = abs(x), rounder(x) + x.dtype.bias
    e, f = split(size)
    third = fma(e, 1 / 3, magic)
    left = fma(third - magic, -3, e)  # -1, 0 or 1

    def by_exponent(factor: float) -> Value:
        return select(left < 0, 1 / factor, select(left > 0, x.like(factor), 1))

    guess = polynomial("cbrt", f) * by_exponent(2 ** (1 / 3))
    square = guess * guess
    root = guess - fma(square, guess, (f + 1) * -by_exponent(2)) / (square * 3)
    root *= from_bits(bits_of(third) << x.dtype.mantissa)
    return select((size > 0) & (size < math.inf), copysign(root, x), x)


def hypot(a: Value, b: Value) -> Value:
    a, b, bias = abs(a), abs(b), a.dtype.bias
    # Past the limit, the factor brings the square of any float into the normal range.
    limit, factor = 2.0 ** (bias * 2 // 5), 2.0 ** (bias * 5 // 7)
    large, small = select(a > b, a, b), select(a > b, b, a)

    def scale(up: float) -> Value:
        return select(large > limit, 1 / up, select(large < 1 / limit, a.like(up), 1))

    x, y = large * scale(factor), small * scale(factor)
    result = sqrt(fma(x, x, y * y)) * scale(1 / factor)
    return select((a == math.inf) | (b == math.inf), math.inf, result)
