"""PTX's types, and the roundings that NumPy lacks."""

from fractions import Fraction

import numpy as np

TYPES = {
    **{f"{k}{8 * n}": np.dtype(f"{c}{n}") for k, c in zip("bus", "uui") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "f16x2": np.dtype("f2"),
    "bf16": np.dtype("u2"),
    "bf16x2": np.dtype("u2"),
    "tf32": np.dtype("f4"),
    "pred": np.dtype(bool),
}
"""How a register is viewed. A packed type gives two elements for each thread."""

PRED, U8, U16, U32, U64, S32, S64, F16, F32, F64 = (
    TYPES[name] for name in ("pred", "u8", "u16", "u32", "u64", "s32", "s64", "f16", "f32", "f64")
)
POISON = 0xFFF5FFF5FFF5FFF5


def unsigned(dtype):
    return TYPES[f"u{8 * dtype.itemsize}"]


def from_bits(bits, dtype):
    if dtype == PRED:
        return np.array(bool(bits))
    return np.array(bits % 256**dtype.itemsize, unsigned(dtype)).view(dtype)


def literal(text, dtype):
    if text[:2].lower() in ("0f", "0d"):
        value = from_bits(int(text[2:], 16), F32 if text[1] in "fF" else F64)
        return value.astype(dtype) if dtype.kind == "f" else value.view(dtype)
    if dtype.kind == "f":
        if "." not in text:
            raise ValueError(f"expected a float, got {text}")
        return np.array(float(text), dtype)
    return from_bits(int(text.rstrip("U"), 0), dtype)


def decode(values, kind):
    """The elements of a register as floats that NumPy computes with."""
    return (values.astype(U32) << 16).view(F32) if kind.startswith("bf16") else values


def encode(values, kind, rounding="rn"):
    """Floats of any width, rounded once to a type of PTX."""
    if kind.startswith("bf16"):
        bits = (values if values.dtype == F32 else _odd(values.astype(F64))).view(U32)
        negative = bits >> 31
        bias = {
            "rn": 0x7FFF + (bits >> 16 & 1),
            "rz": 0,
            "rm": negative * 0xFFFF,
            "rp": (1 - negative) * 0xFFFF,
        }[rounding]
        return np.where(values != values, 0x7FFF, (bits + bias) >> 16).astype(U16)
    nearest = values.astype(TYPES[kind], copy=False)
    if rounding == "rn":
        return nearest
    if rounding == "rz":
        return (nearest.view(unsigned(nearest.dtype)) - (abs(nearest) > abs(values))).view(
            nearest.dtype
        )
    wrong, limit = (nearest > values, -np.inf) if rounding == "rm" else (nearest < values, np.inf)
    return np.where(wrong, np.nextafter(nearest, nearest.dtype.type(limit)), nearest)


def _odd(values):
    """Float32 values that are odd wherever they are inexact, so that a second rounding is right."""
    truncated = encode(values, "f32", "rz")
    return (truncated.view(U32) | (truncated != values)).view(F32)


def flush(values):
    """Subnormals become zeros."""
    return np.where(abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a, b):
    """A sum of Float64 values, rounded to odd."""
    total, error = _two_sum(a, b)
    inexact = abs(error) > 0
    beyond = inexact & ((error < 0) != (total < 0))
    return ((total.view(U64) - beyond) | inexact).view(F64)


def fma(a, b, c):
    """`a * b + c` in Float64. For narrower operands, it can be rounded again without harm."""
    if a.dtype != F64:
        product = np.multiply(a, b, dtype=F64)
        total = product + c
        # A sum is exact if taking away either term leaves the other.
        inexact = (total - product != c) | (total - c != product)
        suspects = inexact & (total.view(U64) << 36 == 0)  # No other can have become a tie.
        return odd_sum(product, c.astype(F64)) if np.count_nonzero(suspects) else total
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    low = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    high, error = _two_sum(c, product)
    finite = np.isfinite(a) & np.isfinite(b)
    ordinary = finite & np.isfinite(c) & (a != 0) & (b != 0)
    plain = np.where(finite & np.isinf(c), c, high)
    result = np.where(ordinary, high + odd_sum(error, low), plain)
    for i in np.flatnonzero(ordinary & ~(np.isfinite(result) & (abs(product) > 2.0**-900))):
        exact = Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i])
        too_large = abs(exact) >= 2**1024 - 2**970
        result[i] = (np.inf if exact > 0 else -np.inf) if too_large else float(exact)
    return result


def _halves(values):
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high
