"""What the sorts of both devices share: the arguments of a SORT, and the order of its keys."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Op
from jitcore.ir.sort import DIGIT_BITS, DIGITS, Argument


class Keys:
    """Keys are held as their bits, in unsigned integers of at least 32 bits."""

    def __init__(self, dtype: VarType, argument: Callable[[int, VarType], Value]) -> None:
        self.rows, self.size, descending, self.chunk, self.shift = (
            argument(position, VarType.UInt32) for position in Argument
        )
        self.dtype, self.stored = dtype, sized("u", dtype.bits)
        self.held = self.stored.wide
        self._sign, self.highest = 1 << dtype.bits - 1, (1 << dtype.bits) - 1
        ascending = self._sign * (not dtype.is_float and dtype.is_signed)
        inverted = self._sign if dtype.is_float else self.highest
        self._flip = descending.cast(self.held) * inverted ^ ascending

    def ordinal(self, bits: Value) -> Value:
        """An unsigned number that is lower for a key that comes earlier, and equal for a tie."""
        if not self.dtype.is_float:
            return bits ^ self._flip
        magnitude, negative = bits & self._sign - 1, (bits ^ self._flip) >= self._sign
        ordinal = select(negative, self._sign - magnitude, self._sign + magnitude)
        return select(self._is_nan(bits), self.highest, ordinal)

    def _is_nan(self, bits: Value) -> Value:
        return bits & self._sign - 1 > self.dtype.encode(float("inf"))

    def is_ambiguous(self, bits: Value) -> Value:
        """Whether `bits_of` would not bring a float back from its ordinal."""
        return self._is_nan(bits) | (bits == self._sign)

    def bits_of(self, ordinal: Value) -> Value:
        if not self.dtype.is_float:
            return ordinal ^ self._flip
        bits = select(ordinal < self._sign, self._sign - ordinal | self._sign, ordinal ^ self._sign)
        return select(ordinal == self._sign, 0, bits ^ self._flip)

    def last(self) -> Value:
        """The bits of a key that no other comes after."""
        return self._flip.like(self.highest) if self.dtype.is_float else self._flip ^ self.highest

    def digit(self, bits: Value, shift: Value) -> Value:
        return (self.ordinal(bits) >> shift.cast(self.held)).cast(VarType.UInt32) & DIGITS - 1

    def is_last(self, shift: Value) -> Value:
        return shift == self.dtype.bits - DIGIT_BITS

    def locate(self, lane: Value) -> tuple[Value, Value, Value, Value]:
        """A lane's row, its chunk's number there, the chunks in a row, and its number of keys."""
        chunks = (self.size - 1).apply(Op.QUOTIENT, self.chunk) + 1
        row = lane.apply(Op.QUOTIENT, chunks)
        number = lane - row * chunks
        return row, number, chunks, self.chunk.apply(Op.MIN, self.size - number * self.chunk)
