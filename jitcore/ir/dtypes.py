"""Element types, and the bit patterns of their values."""

from __future__ import annotations

import functools
import math
import struct
from enum import Enum
from typing import Any

import numpy as np
import numpy.typing as npt

Number = bool | int | float
NDArray = npt.NDArray[Any]


class Symbol(Enum):
    """An enumeration that hashes at native speed, since its members fill the cache keys."""

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class VarType(Symbol):
    """The type of an array's elements. In mixed arithmetic the higher `rank` wins."""

    # NumPy's name, its kind, the size in bits, the rank, how the names of nested and tensor types
    # end, the `struct` code, and for a float the number of bits after the point.
    Bool = "bool", "b", 8, 0, "b", "?"
    Int8 = "int8", "i", 8, 1, "i8", "b"
    UInt8 = "uint8", "u", 8, 2, "u8", "B"
    Int16 = "int16", "i", 16, 3, "i16", "h"
    UInt16 = "uint16", "u", 16, 4, "u16", "H"
    Int32 = "int32", "i", 32, 5, "i", "i"
    UInt32 = "uint32", "u", 32, 6, "u", "I"
    Int64 = "int64", "i", 64, 7, "i64", "q"
    UInt64 = "uint64", "u", 64, 8, "u64", "Q"
    Float16 = "float16", "f", 16, 9, "f16", "e", 10
    BFloat16 = "bfloat16", "f", 16, 9, "bf16", "f", 7
    Float32 = "float32", "f", 32, 10, "f", "f", 23
    Float64 = "float64", "f", 64, 11, "f64", "d", 52

    def __init__(
        self, label: str, kind: str, bits: int, rank: int, suffix: str, code: str, mantissa: int = 0
    ) -> None:
        self.label, self.kind, self.bits, self.rank, self.suffix = label, kind, bits, rank, suffix
        self.itemsize = bits // 8
        self.is_float, self.is_integer, self.is_signed = kind == "f", kind in "iu", kind == "i"
        self.is_half = self.is_float and bits == 16
        self.mantissa = mantissa
        self.bias = (1 << bits - mantissa - 2) - 1 if self.is_float else 0
        """Of a float, the largest exponent. The smallest normal one is `1 - bias`."""
        self.narrow_range = 0 < self.bias < 127
        """Whether this float lacks the range of Float32, so that gradients need scales."""
        self._struct = struct.Struct("<" + code)
        self.dropped = 8 * self._struct.size - bits
        """For a float that is the upper part of a wider one, how many bits it leaves out."""

    @classmethod
    def _missing_(cls, value: object) -> VarType | None:
        # A pickle holds a member's whole row, of which only the first entry is sure to last.
        return LABELLED.get(value[0]) if isinstance(value, tuple) and value else None

    @functools.cached_property
    def numpy(self) -> np.dtype:
        """The NumPy dtype of the same bits."""
        if not hasattr(np, self.label):  # Its import is slow, and most programs do without it.
            import ml_dtypes  # noqa: F401
        return np.dtype(self.label)

    @functools.cached_property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and the highest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self.is_integer:
            low = -self.is_signed << self.bits - 1
            return low, low + (1 << self.bits) - 1
        return False, True

    @functools.cached_property
    def wide(self) -> VarType:
        """The type of at least 32 bits in which values of this type are summed."""
        return self if self.bits >= 32 else sized("u" if self.kind == "b" else self.kind, 32)

    def encode(self, value: Number) -> int:
        """The bits of `value` in this type. Floats round or saturate; integers must fit."""
        if self.is_integer and isinstance(value, float):
            low, high = self.limits
            value = 0 if math.isnan(value) else int(min(max(value, low), high))
        try:
            packed = self._struct.pack(self._nearest(value) if self.dropped else value)
        except (struct.error, OverflowError):
            if not self.is_float:
                raise OverflowError(f"the integer {value} does not fit in {self.name}") from None
            packed = self._struct.pack(math.inf if value > 0 else -math.inf)
        return int.from_bytes(packed, "little") >> self.dropped

    def _nearest(self, value: Number) -> float:
        if not math.isfinite(value):
            return float(value)
        last_place = max(math.frexp(value)[1] - 1, 1 - self.bias) - self.mantissa
        return math.copysign(math.ldexp(round(math.ldexp(value, -last_place)), last_place), value)

    def decode(self, bits: int) -> Number:
        """The Python number that has these bits."""
        packed = (bits << self.dropped).to_bytes(self._struct.size, "little")
        value: Number = self._struct.unpack(packed)[0]
        return value

    def from_bits(self, bits: int) -> NDArray:
        """A NumPy array of one element that has these bits."""
        return np.array([bits], f"u{self.itemsize}").view(self.numpy)


_SIZED = {(dtype.kind, dtype.bits): dtype for dtype in VarType if not dtype.dropped}
LABELLED = {dtype.label: dtype for dtype in VarType}
"""The types by the names that NumPy, PyTorch and JAX have for them."""


def sized(kind: str, bits: int) -> VarType:
    """The type of a NumPy kind ("b", "i", "u" or "f") and a size."""
    return _SIZED[kind, bits]


def kind_of(dtype: np.dtype) -> str:
    """The kind of a NumPy dtype. NumPy itself does not know that bfloat16 is a float."""
    return "f" if dtype.kind == "V" and dtype.name in LABELLED else dtype.kind


@functools.cache
def from_numpy(dtype: np.dtype) -> VarType:
    """The type that holds the values of a NumPy dtype, or else the widest of its kind."""
    if kind_of(dtype) not in "biuf":
        raise TypeError(f"expected booleans, integers or floats, got NumPy dtype {dtype}")
    return LABELLED.get(dtype.name) or sized(dtype.kind, 64)


def to_bits(values: NDArray) -> int:
    """The bits of the first element of a NumPy array."""
    return int.from_bytes(values[:1].tobytes(), "little")
