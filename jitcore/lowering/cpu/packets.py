"""A packet: the adjacent lanes that a thread computes at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.lines import Lines
from jitcore.lowering.cpu.worker import Worker, held_as


@dataclass(eq=False)
class Packet:
    """The lanes from `start` on. Those from `begin` to `end` are active, where these are given."""

    code: Worker
    lines: Lines  # What holds for the active lanes.
    start: Value
    begin: Value | None
    end: Value | None
    whole: Packet | None = None  # If it is computed in several parts: the packet of them all.

    def __post_init__(self) -> None:
        code, start, begin, end = self.code, self.start, self.begin, self.end
        if end is None:
            self.active = code.literal(VarType.Bool, True)
        elif begin is None:  # AVX2 compares only signed numbers.
            self.active = code.lane.bitcast(VarType.Int32) < (end - start).cast(VarType.Int32)
        else:
            self.active = code.lane + (start - begin).cast(U32) < (end - begin).cast(U32)

    def condition(self, mask: Value) -> Value | None:
        """The scalar that gives this mask as `active & scalar`, if there is one."""
        if not mask.length:
            return mask
        if mask.instr.op is not Op.AND:
            return mask.like(True) if mask.index == self.active.index else None
        a, b = map(self.code.value, mask.instr.args)
        if (first := self.condition(a)) is None or (second := self.condition(b)) is None:
            return None
        return first & second

    def any(self, mask: Value) -> Value:
        condition = self.condition(mask)
        return self.code.any(mask) if condition is None else condition

    @property
    def is_full(self) -> Value:
        full = self.code.literal(VarType.Bool, True)
        if self.begin is not None:
            full &= self.begin <= self.start
        return full if self.end is None else full & (self.start + self.code.width <= self.end)

    def complete(self, parts: Sequence[Value], use: Callable[..., None]) -> None:
        """Call `use(whole packet, *values)`, once the values of all its lanes are known.

        Storing a part of a line would wait for the line to be read from memory.
        """
        code, whole = self.code, self.whole
        if whole is None or self.end is None:
            return use(self, *parts)
        kept = (code.scratch(held_as(part.dtype), code.width) for part in parts)
        values = [code.blend(place, self.active, part) for place, part in zip(kept, parts)]
        with code.when((self.start + code.width <= self.end) | (self.end == whole.end)):
            use(whole, *values)
