"""Shorter forms for Float16, which neural networks compute on whole vectors.

Each takes a Float32 that was a Float16, and gives one that is about to be rounded to Float16. Such
an argument is never subnormal or huge, and the result needs only 14 bits.
"""

from __future__ import annotations

import math

from jitcore.ir.builder import Value
from jitcore.ir.functions.exponential import LN2, LOG2_E, logarithm_or_special, split_normal
from jitcore.ir.functions.floats import (
    at_most,
    bits_of,
    clamp,
    copysign,
    flip_sign,
    fma,
    from_bits,
    parts,
    polynomial,
    rounder,
)


def exp2(x: Value) -> Value:
    x, magic = clamp(x, -26, 17), rounder(x) + x.dtype.bias
    rounded = x + magic
    rest = x - (rounded - magic)
    scale = from_bits(bits_of(rounded) << x.dtype.mantissa)
    return fma(rest, polynomial("half_exp2", rest), 1) * scale


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def log2(x: Value) -> Value:
    e, f = split_normal(x)
    return logarithm_or_special(x, fma(f, polynomial("half_log2", f), e))


def log(x: Value) -> Value:
    return log2(x) * LN2


def _sine(x: Value, half_turns: Value, rounded: Value) -> Value:
    """The sine of `x - half_turns * pi`, negated where `rounded` holds an odd number."""
    for part in parts("half_pi", x)[:2]:
        x = fma(half_turns, -2 * part, x)
    return flip_sign(x * polynomial("half_sin", x * x), bits_of(rounded) << 31)


def sin(x: Value) -> Value:
    rounded = fma(x, 1 / math.pi, rounder(x))
    return _sine(x, rounded - rounder(x), rounded)


def cos(x: Value) -> Value:
    rounded = fma(x, 1 / math.pi, 0.5) + rounder(x)
    return _sine(x, rounded - rounder(x) - 0.5, rounded)


def tanh(x: Value) -> Value:
    size = at_most(abs(x), 5)
    return copysign(size * polynomial("half_tanh", size), x)


def erf(x: Value) -> Value:
    size = at_most(abs(x), 2.8)
    return copysign(size * polynomial("half_erf", size), x)
