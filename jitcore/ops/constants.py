"""Mathematical constants, and the limits of the float types."""

from __future__ import annotations

import math

from jitcore.ir.dtypes import VarType
from jitcore.ops.traits import type_v

pi, two_pi, four_pi, e, log_two = math.pi, math.tau, 2 * math.tau, math.e, math.log(2)
inv_pi, inv_two_pi, inv_four_pi, inv_log_two = (1 / x for x in (pi, two_pi, four_pi, log_two))
sqrt_two, sqrt_pi, sqrt_two_pi, sqrt_four_pi = map(math.sqrt, (2, pi, two_pi, four_pi))
inv_sqrt_two, inv_sqrt_pi = math.sqrt(0.5), 1 / sqrt_pi
inv_sqrt_two_pi, inv_sqrt_four_pi = 1 / sqrt_two_pi, 1 / sqrt_four_pi
inf, nan, newaxis = math.inf, math.nan, None


def _float_type(arg: object) -> VarType:
    dtype = VarType.Float64 if arg is float or isinstance(arg, float) else type_v(arg)
    if dtype is None or not dtype.is_float:
        name = getattr(arg, "__name__", type(arg).__name__)
        raise TypeError(f"expected an array of floats or its type, got {name}")
    return dtype


def epsilon(arg: object, /) -> float:
    """The largest relative error of rounding to a float type: half of NumPy's `eps`."""
    return math.ldexp(0.5, -_float_type(arg).mantissa)


def one_minus_epsilon(arg: object, /) -> float:
    """The greatest number below 1 in a float type."""
    return 1 - epsilon(arg)


def smallest(arg: object, /) -> float:
    """The least positive normal number of a float type."""
    return math.ldexp(2, -_float_type(arg).bias)


def largest(arg: object, /) -> float:
    """The greatest finite number of a float type."""
    return math.ldexp(2 * one_minus_epsilon(arg), _float_type(arg).bias)


def recip_overflow(arg: object, /) -> float:
    """The greatest number of a float type whose reciprocal overflows."""
    return smallest(arg) / 4
