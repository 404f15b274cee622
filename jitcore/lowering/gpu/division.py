"""Dividing vectors of Float32, correctly rounded. The instruction would branch for each element."""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.functions.floats import copysign, fma
from jitcore.ir.ops import Op

_MODERATE = 2.0**62  # No step overflows or underflows for operands within this factor of 1.


def _is_short(x: Value) -> bool:
    """Whether a Float16 holds it."""
    return x.builder.narrowed(x, VarType.Float16) is not None


def divide(builder: Builder, a: Value, b: Value) -> Value:
    """Steps of Newton's method refine the reciprocal and then the quotient."""
    inverse = builder.emit(Op.RECIPROCAL, b.dtype, (b,), None, b.length)
    if _is_short(a) and _is_short(b):  # The first guess is right for zeros, infinities and NaN.
        rest = fma(-b, guess := a * inverse, a)
        return select(abs(rest) > 0, fma(rest, inverse, guess), guess)
    inverse = fma(inverse, fma(-b, inverse, 1), inverse)
    quotient = copysign(fma(fma(-b, guess := a * inverse, a), inverse, guess), guess)
    small = ((a != 0) & (abs(a) < 1 / _MODERATE)) | (abs(b) < 1 / _MODERATE)
    extreme = small | ~(abs(a) < _MODERATE) | ~(abs(b) < _MODERATE)
    return builder.rarely(extreme, lambda a, b: [a / b], (a, b), [quotient])[0]
