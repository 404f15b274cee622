"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math
from itertools import pairwise

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import sized
from jitcore.ir.functions.coefficients import TWO_OVER_PI
from jitcore.ir.functions.floats import (
    bits_of,
    copysign,
    flip_sign,
    fma,
    odd_polynomial,
    parts,
    polynomial,
    rounder,
    sign_bit,
    sqrt,
)
from jitcore.ir.ops import Op

_LARGE = {32: 16, 64: 40}
"""From this exponent on, three floats are too few digits of pi / 2 to reduce an argument by."""


def _window(x: Value) -> list[Value]:
    """Three words of 2 / pi. The bits before them add only whole turns to `x * 2 / pi`."""
    mantissa, bias, width = x.dtype.mantissa, x.dtype.bias, x.dtype.bits
    # Zeros in front make the offset 0 at the lowest exponent that gets here.
    length = 8 * len(TWO_OVER_PI) + 2 + mantissa - _LARGE[width]
    digits, offset = int.from_bytes(TWO_OVER_PI), (bits_of(abs(x)) >> mantissa) - bias
    offset -= _LARGE[width]
    choices = (bias + 1) // width
    words = [offset.like((digits >> length - width * i) % 2**width) for i in range(1, choices + 4)]
    while choices := choices // 2:
        skip = offset & choices * width != 0
        words = [select(skip, far, near) for near, far in zip(words, words[choices:])]
    shift = offset & width - 1
    return [word << shift | after >> width - shift for word, after in pairwise(words)]


def _reduce_large(x: Value) -> list[Value]:
    """`_reduce` by Payne and Hanek's method: `x * 2 / pi` modulo 4, as a fixed-point number."""
    width, top = x.dtype.bits, 1 << x.dtype.mantissa
    signed, whole = sized("i", width), bits_of(x) & top - 1 | top
    first, second, third = _window(x)
    middle = whole * second
    low = middle + whole.apply(Op.MULHI, third)
    high = whole * first + whole.apply(Op.MULHI, second)
    high = select(low < middle, high + 1, high) + (low >> width - 1)  # `low` counts as signed.
    quadrant = high + (1 << width - 3) >> width - 2
    fraction = (high - (quadrant << width - 2)).bitcast(signed)
    head = fraction.cast(x.dtype)
    lost = (fraction - head.cast(signed)).cast(x.dtype)
    tail = fma(low.bitcast(signed).cast(x.dtype), 2.0**-width, lost)
    large, small, _ = (part * 2.0 ** (2 - width) for part in parts("half_pi", x))
    rest = fma(head, large, fma(head, small, tail * large))
    rest = fma(x, 0, flip_sign(rest, sign_bit(x)))  # An infinite x gives NaN.
    return [rest, select(x < 0, -quadrant, quadrant)]


def _bound(x: Value, depth: int = 4) -> float:
    """An upper bound on `abs(x)` that shows in how x is computed, as in `t - round(t)`."""
    op, dtype, _, attr, args = x.instr
    if op is Op.LITERAL:
        return abs(dtype.decode(attr))
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.FMA) or not depth:
        return math.inf
    operands = list(map(x.builder.value, args))
    last = operands[-1].instr
    if op is Op.SUB and last.op in (Op.ROUND, Op.FLOOR, Op.TRUNC) and last.args == args[:1]:
        return 1
    a, b, *c = (_bound(operand, depth - 1) for operand in operands)
    return a + b if op in (Op.ADD, Op.SUB) else a * b + sum(c)


def _reduce(x: Value) -> list[Value]:
    """`r` of at most about pi / 4, and an integer with the low bits of n, for x = r + n pi / 2."""
    rounded = fma(x, 2 / math.pi, rounder(x))
    n, rest = rounded - rounder(x), x
    for part in parts("half_pi", x):
        rest = fma(n, -part, rest)
    if _bound(x) < 2.0 ** (_LARGE[x.dtype.bits] - 1):
        return [rest, bits_of(rounded)]
    large = abs(x) >= 2.0 ** _LARGE[x.dtype.bits]
    return x.builder.rarely(large, _reduce_large, [x], [rest, bits_of(rounded)])


def _sine(rest: Value, quadrant: Value) -> Value:
    z, width = rest * rest, rest.dtype.bits
    result = select(
        quadrant & 1 != 0, fma(z, polynomial("cos", z), 1), odd_polynomial("sin", rest, z)
    )
    return flip_sign(result, quadrant << width - 2 & 1 << width - 1)


def sin(x: Value) -> Value:
    return _sine(*_reduce(x))


def cos(x: Value) -> Value:
    rest, quadrant = _reduce(x)
    return _sine(rest, quadrant + 1)


def tan(x: Value) -> Value:
    rest, quadrant = _reduce(x)
    excess = fma(rest * rest, polynomial("tan", rest * rest), 0)
    tangent = fma(excess, rest, rest)
    # One Newton step on the reciprocal makes up for the rounding of the tangent.
    lost, inverse = fma(excess, rest, rest - tangent), -1 / tangent
    refined = fma(inverse, fma(inverse, lost, fma(inverse, tangent, 1)), inverse)
    return select(quadrant & 1 != 0, refined, tangent)


def _quarter_turns(count: int, angle: Value, factor: float) -> Value:
    """`count * pi / 2 + factor * angle`."""
    high, low, _ = parts("half_pi", angle)
    return fma(angle, factor, count * low) + count * high


def _folded_asin(x: Value) -> tuple[Value, Value]:
    """Whether `abs(x)` is near 1, and then `acos(abs(x)) / 2`, or otherwise `asin(x)`."""
    near_end = abs(x) > 0.6
    z = select(near_end, fma(abs(x), -0.5, 0.5), x * x)
    return near_end, odd_polynomial("asin", select(near_end, sqrt(z), x), z)


def asin(x: Value) -> Value:
    near_end, angle = _folded_asin(x)
    return select(near_end, copysign(_quarter_turns(1, angle, -2), x), angle)


def acos(x: Value) -> Value:
    near_end, angle = _folded_asin(x)
    outer = select(x < 0, _quarter_turns(2, angle, -2), angle * 2)
    return select(near_end, outer, _quarter_turns(1, angle, -1))


def _first_quadrant(slope: Value, steep: Value) -> Value:
    """The angle of a slope of at most 1, or where `steep`, that of its inverse."""
    angle = odd_polynomial("atan", slope, slope * slope)
    return select(steep, _quarter_turns(1, angle, -1), angle)


def atan(x: Value) -> Value:
    size = abs(x)
    return copysign(_first_quadrant(select(size > 1, 1 / size, size), size > 1), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    # Two zeros or two infinities have no quotient.
    slope = select(rise == run, select(run == 0, run, 1), slope)
    angle = _first_quadrant(slope, steep)
    return copysign(select(sign_bit(x) != 0, _quarter_turns(2, angle, -1), angle), y)
