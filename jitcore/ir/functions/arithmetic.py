"""Exact operations: integer powers, bit counts and conversions."""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Op


def _multiply_in(product: Value, base: Value, exponent: Value) -> list[Value]:
    """One step of squaring and multiplying, and whether another follows."""
    product = select(exponent & 1 != 0, product * base, product)
    return [product, base * base, exponent >> 1, exponent > 1]


def integer_power(base: Value, exponent: Value) -> Value:
    """A negative exponent gives the reciprocal, truncated."""
    state = [base.like(1), base, exponent]
    if exponent.bits is not None:
        while (state[2] > 0).bits:
            state = _multiply_in(*state)[:3]
    elif (enter := (exponent > 0) & (base != 1)).bits is None:
        state = base.builder.loop(enter, state, _multiply_in)
    if not base.dtype.is_signed:
        return state[0]
    reciprocal = select(abs(base) == 1, select(exponent & 1 != 0, base, 1), 0)
    return select(exponent < 0, reciprocal, state[0])


def integer_fma(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


def fmin(a: Value, b: Value) -> Value:
    return select((a < b) | (b != b), a, b)


def fmax(a: Value, b: Value) -> Value:
    return select((a > b) | (b != b), a, b)


def copysign(a: Value, b: Value) -> Value:
    unsigned, sign = sized("u", a.dtype.bits), 1 << a.dtype.bits - 1
    return (a.bitcast(unsigned) & sign - 1 | b.bitcast(unsigned) & sign).bitcast(a.dtype)


def _low_bits(a: Value) -> Value:
    """The bits of a small integer, at the low end of a UInt32."""
    return a.cast(VarType.UInt32) & (1 << a.dtype.bits) - 1


def popcnt(a: Value) -> Value:
    return _low_bits(a).apply(Op.POPCNT).cast(a.dtype)


def lzcnt(a: Value) -> Value:
    return (_low_bits(a).apply(Op.LZCNT) - (32 - a.dtype.bits)).cast(a.dtype)


def brev(a: Value) -> Value:
    return (_low_bits(a).apply(Op.BREV) >> 32 - a.dtype.bits).cast(a.dtype)


def tzcnt(a: Value) -> Value:
    return (~a & a - 1).apply(Op.POPCNT)


def mul_hi(a: Value, b: Value) -> Value:
    if a.dtype.bits < 64:
        double = sized(a.dtype.kind, max(32, 2 * a.dtype.bits))
        return (a.cast(double) * b.cast(double) >> a.dtype.bits).cast(a.dtype)
    low = 2**32 - 1
    a0, a1, b0, b1 = a & low, a >> 32, b & low, b >> 32
    middle = a1 * b0 + (a0 * b0 >> 32 & low)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & low) >> 32)


def _round_to_odd(a: Value) -> Value:
    """A number as a Float32 whose last bit tells of any loss, so that it can be rounded again."""
    nearest = a.cast(VarType.Float32)
    back, bits = nearest.cast(a.dtype), nearest.bitcast(VarType.UInt32)
    truncated = select(abs(back) > abs(a), bits - 1, bits)
    return select(back == a, bits, truncated | 1).bitcast(VarType.Float32)


def _upper_half(a: Value, dtype: VarType) -> Value:
    """A Float32 as the nearest BFloat16, with ties to even."""
    bits = a.bitcast(VarType.UInt32)
    rounded = select(a == a, bits + 0x7FFF + (bits >> 16 & 1), bits | 1 << 22)
    return (rounded >> 16).cast(VarType.UInt16).bitcast(dtype)


def cast(a: Value, dtype: VarType) -> Value:
    """Conversions from and to Bool, and those of small types, by way of their wide ones.

    A target that lacks them for BFloat16 needs its bitcasts from and to UInt16.
    """
    if dtype is VarType.Bool:
        nonzero: Value = a != 0
        return nonzero
    if a.dtype is VarType.Bool:
        return select(a, a.builder.literal(dtype, 1), 0)
    if a.dtype.dropped and dtype is VarType.Float32:
        return (a.bitcast(VarType.UInt16).cast(VarType.UInt32) << 16).bitcast(dtype)
    if dtype.dropped and a.dtype is VarType.Float32:
        return _upper_half(a, dtype)
    if a.dtype.bits < 32:
        wide = a.cast(a.dtype.wide)
        return (wide.cast(VarType.Float32) if dtype.is_half else wide).cast(dtype)
    if dtype.is_half:
        # An integer that Float32 rounds is far beyond a narrow range.
        exact = a.dtype.is_integer and dtype.narrow_range
        return (a.cast(VarType.Float32) if exact else _round_to_odd(a)).cast(dtype)
    if a.dtype.is_float:
        low, high = dtype.limits
        return a.cast(VarType.Int32).apply(Op.MAX, low).apply(Op.MIN, high).cast(dtype)
    return a.cast(dtype.wide).cast(dtype)
