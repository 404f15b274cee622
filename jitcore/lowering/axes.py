"""What the reductions along an axis share on both devices."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import Code


def quotient(a: Value, b: Value | int) -> Value:
    return a if a.like(b).bits == 1 else a.apply(Op.QUOTIENT, b)


def pieces(whole: Value, piece: Value | int) -> Value:
    """How many it takes to cover something that is not empty."""
    return quotient(whole - 1, piece) + 1


class Sink:
    """A REDUCE or a REDUCE_AXIS."""

    def __init__(self, code: Code, instr: Instr) -> None:
        (self.slot, combine), self.dtype, self.operand = instr.attr, instr.dtype, instr.args[0]
        self.op, self.neutral = combine.op, code.literal(self.dtype, combine.neutral(self.dtype))

    def combined(self, *terms: Value) -> Value:
        """Pairwise."""
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        return self.combined(*terms[:half]).apply(self.op, self.combined(*terms[half:]))

    def added(self, total: Value, terms: list[Value], masks: list[Value]) -> Value:
        """A total with those of the terms whose masks hold."""
        chosen = [select(mask, term, self.neutral) for mask, term in zip(masks, terms)]
        return self.combined(total, self.combined(*chosen))


class Segments(NamedTuple):
    """The lanes as segments, one after the other. Each is a matrix of at most `span` rows and
    `inner` columns, and gives one row of the result."""

    lanes: Value
    size: Value
    inner: Value
    span: Value

    @property
    def total(self) -> Value:
        return quotient(self.lanes, self.size * self.inner) * pieces(self.size, self.span)

    def locate(self, segment: Value) -> tuple[Value, Value]:
        """Its first lane, and its number of rows."""
        parts = pieces(self.size, self.span)
        outer = quotient(segment, parts)
        top = (segment - outer * parts) * self.span if parts.bits != 1 else segment.like(0)
        return (outer * self.size + top) * self.inner, self.span.apply(Op.MIN, self.size - top)
