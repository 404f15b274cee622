"""`Philox4x32`: the bijection behind `rng`, with a key and a counter of the user's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Self

from jitcore.array.base import Operand, Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.nested.vectors import Array2, Array4, Nested
from jitcore.ir.dtypes import VarType
from jitcore.ops.elementwise import named
from jitcore.ops.lifting import vector
from jitcore.ops.mathematics import select
from jitcore.random.generator import Words, normals, philox, random_bits, uniforms


def _integers(words: Words, dtype: VarType) -> Words:
    while True:
        yield random_bits(words, dtype)


def _draw(
    name: str, dtype: VarType, numbers: Callable[[Words, VarType], Words]
) -> Callable[..., Nested]:
    def method(self: Philox4x32, mask: Mask = True) -> Nested:
        words = philox(list(self.counter), list(self.seed), self.iterations)
        count = self.counter._parts[3]
        count._rebind(select(mask, count + 1, count))
        drawn = itertools.islice(numbers(reversed(words), dtype), 128 // dtype.wide.bits)
        return vector(list(drawn)[::-1])  # `rng` takes the same numbers from the other end.

    kind = "that are normally distributed" if "normal" in name else "that are uniform"
    return named(method, name, f"{dtype.name} numbers {kind}. Only lanes in `mask` advance.")


class Philox4x32(Typed):
    """Random numbers that depend only on a 64-bit seed, three counters and the draws so far."""

    def __init__(
        self,
        seed: Operand | Philox4x32,
        counter_0: Operand = 0,
        counter_1: Operand = 0,
        counter_2: Operand = 0,
        iterations: int = 7,
    ) -> None:
        pair, four = (array_type(x, VarType.UInt32, self._backend) for x in (Array2, Array4))
        self.seed: Nested
        self.counter: Nested
        self.iterations: int
        if isinstance(seed, Philox4x32):
            self.seed, self.counter = pair(seed.seed), four(seed.counter)
            self.iterations = seed.iterations
            return
        if iterations < 1:
            raise ValueError(f"Philox4x32: expected at least one iteration, got {iterations}")
        long = array_type(FlatArray, VarType.UInt64, self._backend)(seed)
        self.seed, self.iterations = pair(long >> 32, long), iterations
        self.counter = four(counter_0, counter_1, counter_2, 0)

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return "Philox4x32"

    def _split(self) -> tuple[Sequence[Nested], int]:
        return (self.seed, self.counter), self.iterations

    @classmethod
    def _join(cls, children: Sequence[Nested], iterations: int) -> Self:
        result = object.__new__(cls)
        (result.seed, result.counter), result.iterations = children, iterations
        return result

    next_uint32x4 = _draw("next_uint32x4", VarType.UInt32, _integers)
    next_uint64x2 = _draw("next_uint64x2", VarType.UInt64, _integers)
    next_float16x4 = _draw("next_float16x4", VarType.Float16, uniforms)
    next_float32x4 = _draw("next_float32x4", VarType.Float32, uniforms)
    next_float64x2 = _draw("next_float64x2", VarType.Float64, uniforms)
    next_float16x4_normal = _draw("next_float16x4_normal", VarType.Float16, normals)
    next_float32x4_normal = _draw("next_float32x4_normal", VarType.Float32, normals)
    next_float64x2_normal = _draw("next_float64x2_normal", VarType.Float64, normals)
