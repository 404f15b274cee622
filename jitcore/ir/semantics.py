"""What each element-wise op means, in NumPy. Constant folding and the reference back end use it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jitcore.ir.dtypes import NDArray, VarType, kind_of, to_bits
from jitcore.ir.ops import Op

Function = Callable[..., Any]


def plain(values: NDArray) -> NDArray:
    """The same values in one of NumPy's own dtypes: bfloat16 becomes float32."""
    if values.dtype.kind == kind_of(values.dtype):
        return values
    with np.errstate(all="ignore"):
        return values.astype(np.float32)


def _round_to_odd(values: NDArray) -> NDArray:
    """As float32s whose last bit tells of any loss, so that they can be rounded again."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # Keep what a float64 holds, and of the other bits only whether there are any.
        low, small = values & 0x7FF, abs(values.astype(np.float64)) < 2**53
        values = np.where(small | (low == 0), values, values - low | 0x800)
    exact = values.astype(np.float64)
    nearest = exact.astype(np.float32)
    truncated = nearest.view(np.uint32) - (abs(nearest) > abs(exact))
    return np.asarray(truncated | (nearest != exact)).view(np.float32)


def cast(values: NDArray, dtype: VarType) -> NDArray:
    """Convert as `astype` does, but floats round once, saturate to integers, and NaN gives 0."""
    with np.errstate(all="ignore"):
        if values.dtype != dtype.numpy:
            values = plain(values)
            if dtype.dropped and values.dtype != np.float32:
                values = _round_to_odd(values)
        if values.dtype.kind != "f" or not dtype.is_integer:
            return values.astype(dtype.numpy)
        low, high = (np.array(limit, dtype.numpy) for limit in dtype.limits)
        wide = values.astype(np.float64)
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype.numpy)
        return np.where(wide >= high, high, np.where(wide <= low, low, inside))


def _per_integer(function: Function) -> Function:
    """Lift a function of a bit count and Python integers to arrays, wrapping its results."""

    def lifted(*arrays: NDArray) -> NDArray:
        dtype, bits = arrays[0].dtype, 8 * arrays[0].itemsize
        each = np.frompyfunc(lambda *xs: function(bits, *xs) % 2**bits, len(arrays), 1)
        return np.array(each(*arrays), np.uint64).astype(dtype)

    return lifted


def _per_float(function: Function) -> Function:
    return lambda *arrays: np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), np.float64)


def _in_double(function: Function) -> Function:
    return lambda *arrays: function(*(array.astype(np.float64) for array in arrays))


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: NDArray, b: NDArray, c: NDArray) -> object:
    if a.dtype == np.float64:
        return _per_float(_exact_fma)(a, b, c)
    return (a.astype(np.float64) if a.dtype.kind == "f" else a) * b + c


def _integer_power(bits: int, base: int, exponent: int) -> int:
    if exponent < 0:  # The reciprocal, truncated.
        return (base if exponent % 2 else 1) if abs(base) == 1 else 0
    return pow(base, exponent, 1 << bits)


def _power(a: NDArray, b: NDArray) -> object:
    # Full-size operands keep NumPy from its shortcut for 0.5, which differs at -inf.
    a, b = (np.array(x) for x in np.broadcast_arrays(a, b))
    return (_in_double(np.float_power) if a.dtype.kind == "f" else _per_integer(_integer_power))(
        a, b
    )


def _erfinv(y: float) -> float:
    if not 0 < abs(y) < 1:
        return y if y == 0 else y * math.inf if abs(y) == 1 else math.nan
    x = -statistics.NormalDist().inv_cdf((1 - abs(y)) / 2) / math.sqrt(2)
    if abs(y) < 0.5:  # 1 - y has lost the low bits of y, which one Newton step restores.
        x -= (math.erf(x) - abs(y)) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return math.copysign(x, y)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


SEMANTICS: dict[Op, Function] = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.remainder,
    Op.QUOTIENT: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.FMA: _fma,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.FMIN: np.fmin,
    Op.FMAX: np.fmax,
    Op.SQRT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.TRUNC: np.trunc,
    Op.COPYSIGN: np.copysign,
    Op.NOT: np.invert,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.POPCNT: _per_integer(lambda bits, a: (a % 2**bits).bit_count()),
    Op.LZCNT: _per_integer(lambda bits, a: bits - (a % 2**bits).bit_length()),
    Op.TZCNT: _per_integer(lambda bits, a: (a & -a).bit_length() - 1 if a else bits),
    Op.BREV: _per_integer(lambda bits, a: int(f"{a % 2**bits:0{bits}b}"[::-1], 2)),
    Op.MULHI: _per_integer(lambda bits, a, b: a * b >> bits),
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.SELECT: np.where,
    Op.CAST: lambda a: a,
    Op.BITCAST: lambda a: a,
    Op.BROADCAST: lambda a: a,
    Op.TRANSPOSED: lambda a, b: a,
    Op.POW: _power,
    Op.RSQRT: _in_double(lambda a: 1 / np.sqrt(a)),
    Op.CBRT: _in_double(np.cbrt),
    Op.HYPOT: _in_double(np.hypot),
    Op.EXP: _in_double(np.exp),
    Op.EXP2: _in_double(np.exp2),
    Op.LOG: _in_double(np.log),
    Op.LOG2: _in_double(np.log2),
    Op.SIN: _in_double(np.sin),
    Op.COS: _in_double(np.cos),
    Op.TAN: _in_double(np.tan),
    Op.ASIN: _in_double(np.arcsin),
    Op.ACOS: _in_double(np.arccos),
    Op.ATAN: _in_double(np.arctan),
    Op.ATAN2: _in_double(np.arctan2),
    Op.SINH: _in_double(np.sinh),
    Op.COSH: _in_double(np.cosh),
    Op.TANH: _in_double(np.tanh),
    Op.ASINH: _in_double(np.arcsinh),
    Op.ACOSH: _in_double(np.arccosh),
    Op.ATANH: _in_double(np.arctanh),
    Op.ERF: _per_float(math.erf),
    Op.ERFINV: _per_float(_erfinv),
    Op.LGAMMA: _per_float(_lgamma),
}


def compute(op: Op, dtype: VarType, *operands: NDArray) -> NDArray:
    """The result, of type `dtype`, of an element-wise op."""
    if op is Op.BITCAST:
        return operands[0].view(dtype.numpy)
    with np.errstate(all="ignore"):
        return cast(SEMANTICS[op](*map(plain, operands)), dtype)


def compute_bits(op: Op, dtype: VarType, operands: Sequence[tuple[VarType, int]]) -> int:
    """`compute` for single values, which are given and returned as bits."""
    return to_bits(compute(op, dtype, *(kind.from_bits(bits) for kind, bits in operands)))
