"""Indices that are linear in the lane, so that two scalars tell all of a packet's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32, Code

_LINEAR = {Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.SHL, Op.SELECT}
_COPIES = {Op.PIN, Op.BITCAST, Op.CAST, Op.BROADCAST}
_SOURCES = {Op.LANE, Op.SELECT}  # These can give a line though no operand has one.


def is_index(dtype: VarType) -> bool:
    return dtype.is_integer and dtype.bits == 32


class Line(NamedTuple):
    """Where it `holds`, a value has the bits of `origin + slope * lane`, in UInt32."""

    origin: Value
    slope: Value
    holds: Value

    @staticmethod
    def level(scalar: Value) -> Line:
        origin = scalar.bitcast(U32)
        return Line(origin, origin.like(0), origin.builder.literal(VarType.Bool, True))

    @staticmethod
    def rising(origin: Value) -> Line:
        return Line.level(origin)._replace(slope=origin.like(1))

    @staticmethod
    def either(condition: Value, a: Line, b: Line) -> Line:
        return Line(*(x if x.index == y.index else select(condition, x, y) for x, y in zip(a, b)))

    @property
    def step(self) -> int | None:
        """The slope with its sign, if that is certain."""
        if self.slope.bits is None or not self.holds.bits:
            return None
        return (self.slope.bits ^ 2**31) - 2**31

    def rises_by(self, step: int) -> Value:
        return self.holds & (self.slope == step % 2**32)

    def at(self, lane: Value) -> Value:
        return self.origin + self.slope * lane.cast(U32)


class Lines(dict[int, Line]):
    """The lines of a kernel's values, and the `scalars`: the values that all lanes share."""

    def __init__(self, code: Code, scalars: Mapping[int, Value] = {}) -> None:
        super().__init__()
        self.code, self.scalars = code, dict(scalars)

    def copy(self) -> Lines:
        lines = Lines(self.code, self.scalars)
        lines.update(self)
        return lines

    def of(self, value: int) -> Line | None:
        return Line.level(self.scalars[value]) if value in self.scalars else self.get(value)

    def derive(self, instr: Instr) -> Line | None:
        """The line of an instruction's result, if it follows from those of the operands."""
        op, args = instr.op, instr.args
        if op not in _SOURCES and self.keys().isdisjoint(args):
            return None
        if op is Op.LANE:
            return Line.rising(self.code.literal(U32, 0))
        if instr.length or not is_index(instr.dtype) or op not in _LINEAR | _COPIES:
            return None
        if op in _COPIES:
            return self.get(args[-1])
        a = Line.level(self.code.literal(U32, 0)) if op is Op.NEG else self.of(args[-2])
        b = self.of(args[-1])
        if op is Op.SELECT:
            if (condition := self.scalars.get(args[0])) is None or not (line := a or b):
                return None
            unknown = line._replace(holds=line.holds.like(False))
            return Line.either(condition, a or unknown, b or unknown)
        if not (a and b):
            return None
        if op is Op.MUL and a.step == 0:
            a, b = b, a
        if op in (Op.MUL, Op.SHL) and b.step != 0:
            return None
        op, other = Op.SUB if op is Op.NEG else op, b.origin if op in (Op.MUL, Op.SHL) else b.slope
        return Line(a.origin.apply(op, b.origin), a.slope.apply(op, other), a.holds & b.holds)
