"""Exponentials and logarithms, and the powers made of them."""

from __future__ import annotations

import math

from jitcore.ir.builder import Value, select
from jitcore.ir.functions import arithmetic
from jitcore.ir.functions.floats import (
    Pair,
    bits_of,
    clamp,
    copysign,
    fma,
    from_bits,
    parts,
    polynomial,
    rounder,
)
from jitcore.ir.ops import Op

LN2, LOG2_E = math.log(2), 1 / math.log(2)


def _exponent_limit(x: Value) -> int:
    """Beyond this, a power of two is 0 or infinite."""
    return x.dtype.bias + x.dtype.mantissa + 4


def _scaling_magic(x: Value) -> float:
    return rounder(x) + 2 * x.dtype.bias


def _scale(x: Value, rounded: Value) -> Value:
    """`x 2^n`, given `n + _scaling_magic`. Two factors reach the subnormals and the infinities."""
    bits, mantissa = bits_of(rounded), x.dtype.mantissa
    first = bits >> 1 << mantissa
    return x * from_bits(first) * from_bits((bits << mantissa) - first)


def exp2(x: Value) -> Value:
    x = clamp(x, -_exponent_limit(x), _exponent_limit(x))
    rounded = x + _scaling_magic(x)
    rest = x - (rounded - _scaling_magic(x))
    return _scale(fma(rest, polynomial("exp2", rest), 1), rounded)


def _in_range(x: Value) -> Value:
    return clamp(x, -_exponent_limit(x) * LN2, _exponent_limit(x) * LN2)


def exp(x: Value, shift: int = 0) -> Value:
    """`e^x 2^shift`."""
    x, magic, (high, low) = _in_range(x), _scaling_magic(x) + shift, parts("ln2", x)
    rounded = fma(x, LOG2_E, magic)
    n = rounded - magic
    rest = fma(n, -low, fma(n, -high, x))
    return _scale(fma(rest, fma(rest, polynomial("expm1", rest), 1), 1), rounded)


def expm1_parts(x: Value) -> tuple[Value, Value]:
    """A power of two `s` and a small `q` with `e^x = s (1 + q)`, for x of moderate size.

    The error of q grows with x, which suits functions that level off.
    """
    magic = rounder(x) + x.dtype.bias
    rounded = fma(x, LOG2_E, magic)
    rest = fma(rounded - magic, -LN2, x)
    scale = from_bits(bits_of(rounded) << x.dtype.mantissa)
    return scale, fma(rest * rest, polynomial("expm1", rest), rest)


def _split(x: Value) -> tuple[Value, Value]:
    """The biased exponent and the `m` of a normal `x = 2^e m` with m in [sqrt(1/2), sqrt(2))."""
    lowest, mantissa = x.dtype.encode(math.sqrt(0.5)), x.dtype.mantissa
    bits = bits_of(x) + (x.dtype.encode(1) - lowest)
    return bits >> mantissa, from_bits((bits & (1 << mantissa) - 1) + lowest)


def _unbiased(field: Value, bias: Value) -> Value:
    """An exponent field as a float, less `bias`, which includes the magic number."""
    return from_bits(field | bias.dtype.encode(rounder(bias))) - bias


def split_normal(x: Value) -> tuple[Value, Value]:
    """`e` and `f` with `x = 2^e (1 + f)` and 1 + f in [sqrt(1/2), sqrt(2)), for a normal x > 0."""
    field, m = _split(x)
    return _unbiased(field, x.like(rounder(x) + x.dtype.bias)), m - 1


def split(x: Value) -> tuple[Value, Value]:
    """`split_normal` for subnormal numbers too."""
    mantissa, bias = x.dtype.mantissa, x.dtype.bias
    subnormal, offset = x < 2.0 ** (1 - bias), rounder(x) + bias
    field, m = _split(select(subnormal, x * 2.0**mantissa, x))
    return _unbiased(field, select(subnormal, x.like(offset + mantissa), offset)), m - 1


def logarithm_or_special(x: Value, logarithm: Value) -> Value:
    """`logarithm` where x is positive and finite, else what any logarithm gives there."""
    undefined = select(x == 0, x.like(-math.inf), math.nan)
    return select(x > 0, select(x < math.inf, logarithm, x), undefined)


def _natural(e: Value, f: Value) -> Value:
    return fma(e, LN2, fma(f * f, polynomial("log1p", f), f))


def log(x: Value) -> Value:
    return logarithm_or_special(x, _natural(*split(x)))


def log2(x: Value) -> Value:
    e, f = split(x)
    return logarithm_or_special(x, fma(f, polynomial("log2", f), e))


def log1p(x: Value, doublings: Value | int = 0) -> Value:
    """`log((1 + x) 2^doublings)`, for x from 0 to a quarter of the largest float."""
    mantissa, bias, whole = x.dtype.mantissa, x.dtype.bias, x + 1
    field, _ = _split(whole)
    # The sum has lost low bits of x, so the mantissa is computed anew.
    shrink = from_bits(2 * bias - field << mantissa)
    f = fma(x, shrink, shrink - 1)
    return select(x < math.inf, _natural(split_normal(whole)[0] + doublings, f), x)


def precise_log(x: Value) -> Pair:
    """The logarithm of a positive finite number, with 12 more bits than its type has."""
    e, f = split(x)
    # log(1 + f) = 2 atanh(s), where s = f / (2 + f).
    inverse = 1 / (f + 2)
    high = f * inverse
    s = Pair(high, fma(-high, f, fma(high, -2, f)) * inverse)
    z = s.times(s)
    thirds, rest = parts("two_thirds", x)
    series = Pair.sum(x.like(thirds), fma(z.high, polynomial("atanh", z.high), rest))
    fraction = Pair(s.high * 2, s.low * 2).plus(s.times(z).times(series))
    ln2_high, ln2_low = parts("ln2", x)
    whole = Pair.product(e, ln2_high)
    return Pair(whole.high, fma(e, ln2_low, whole.low)).plus(fraction)


def _precise_exp(x: Pair) -> Value:
    """A float to a power, accurate enough that exactly representable results come out exact."""
    high, magic = _in_range(x.high), _scaling_magic(x.high)
    ln2_high, ln2_low = parts("ln2", high)
    rounded = fma(high, LOG2_E, magic)
    n = rounded - magic
    rest, tail = fma(n, -ln2_high, high), fma(n, -ln2_low, select(high == x.high, x.low, 0))
    linear = Pair.sum(rest.like(1), rest)
    small = fma(rest * rest, polynomial("expm1", rest), linear.low)
    return _scale(linear.high + fma(linear.high + small, tail, small), rounded)


def power(x: Value, y: Value) -> Value:
    if not x.dtype.is_float:
        return arithmetic.integer_power(x, y)
    size = abs(x)
    logarithm = precise_log(size)
    high, low = Pair.product(y, logarithm_or_special(size, logarithm.high))
    result = _precise_exp(Pair(high, fma(y, logarithm.low, low)))
    result = select((size == 1) | (y == 0), 1, result)
    whole, half = y.apply(Op.FLOOR) == y, y * 0.5
    odd = whole & (half.apply(Op.FLOOR) != half)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(result, x), result))
