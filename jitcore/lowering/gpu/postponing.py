"""Postponing the rolled loops that only add to memory, such as those of a grid's gradient.

A table and its gradient may not fit in the cache together. So a block saves in local memory what
such a loop needs, for several rounds of lanes. Then it takes each turn for all of them. As all
blocks keep about the same pace, the device works on one level of one array at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Region
from jitcore.ir.ops import Op, Vote
from jitcore.ir.placement import ROOT
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.pointers import Pointer

_MAX_ROUNDS = 8
_MAX_BYTES = 1024  # The driver sets this much aside for each thread anyway.


class _Loop(NamedTuple):
    """A postponed loop, and where its operands lie in the record of a round."""

    region: Region
    turns: int
    inputs: dict[int, int]  # Their offsets in a record.
    choices: dict[int, int]  # The offsets of their first options.
    stride: int  # From one option to the next.


class Postponed:
    """Lowers the postponed loops of a kernel."""

    def __init__(self, context: Context) -> None:
        self.context, self.block, instrs = context, context.block, context.instrs
        self._size, self._inputs = 0, dict[int, int]()
        self.loops = {v: self._lay_out(Region.of(instrs[v])) for v in context.resources.postponed}
        self._size += -self._size % 8
        self._rounds = min(_MAX_ROUNDS, _MAX_BYTES // max(self._size, 1))
        if self._rounds < 2:
            self.loops = {}

    def _reserve(self, values: list[int]) -> dict[int, int]:
        """Give these values aligned offsets in the record."""
        offsets = {}
        for value in sorted(values, key=lambda value: -self.context.instrs[value].dtype.itemsize):
            size = self.context.instrs[value].dtype.itemsize
            offsets[value] = self._size + -self._size % size
            self._size = offsets[value] + size
        return offsets

    def _lay_out(self, region: Region) -> _Loop:
        instrs, scopes = self.context.instrs, self.context.placement.scopes
        inputs, choices = {}, []
        for value in self.context.placement.blocks[region.scope]:
            op, _, _, _, args = instrs[value]
            outside = [arg for arg in args[op.ordered :] if scopes[arg] == ROOT]
            if op is not Op.CHOOSE:
                inputs.update(dict.fromkeys(outside))
            elif outside:
                choices.append(value)
        self._inputs |= self._reserve([value for value in inputs if value not in self._inputs])
        turns = self.context.kernel.literal(instrs[region.again].args[1]) or 0
        start, offsets = self._size, self._reserve(choices)
        start = min(offsets.values(), default=start)
        unit = max((instrs[choice].dtype.itemsize for choice in choices), default=1)
        stride = -(-(self._size - start) // unit) * unit
        self._size = start + turns * stride
        return _Loop(region, turns, {x: self._inputs[x] for x in inputs}, offsets, stride)

    def begin(self) -> None:
        if self.loops:
            self._records = self.block.private(VarType.UInt8, self._rounds * self._size)
            self._count = self.block.variable(0)

    def save(self, value: int) -> None:
        """In place of running a loop, store its operands in the record of this round."""
        context, loop = self.context, self.loops[value]
        record, places = self._records.step(self._count.value, self._size), [*loop.inputs.items()]
        for choice, offset in loop.choices.items():
            options = enumerate(context.instrs[choice].args[1:])
            places += [(option, offset + turn * loop.stride) for turn, option in options]
        for each, offset in places:
            (record + offset).view(context.instrs[each].dtype).store(context.scalar(each))

    def end_round(self, is_last: Value, body: Callable[[int, set[int]], None]) -> None:
        """Run the loops for all saved rounds, if the records are full or this round is the last.

        `body` lowers a scope without the values that it is given.
        """
        block = self.block
        self._count.value = count = self._count.value + 1
        with block.when((count == self._rounds) | is_last, Vote.BLOCK):
            for loop in self.loops.values():
                with block.count(0, loop.turns) as turn, block.count(0, count, 1, Vote.BLOCK) as i:
                    self._restore(loop, turn, self._records.step(i, self._size))
                    body(loop.region.scope, set(loop.choices))
            self._count.value = block.index(0)

    def _restore(self, loop: _Loop, turn: Value, record: Pointer) -> None:
        """Load the operands of one turn of a loop from a record."""
        context = self.context
        context.scalars[loop.region.params[0]] = [turn]
        for base, offsets in (record, loop.inputs), (record.step(turn, loop.stride), loop.choices):
            for value, offset in offsets.items():
                context.scalars[value] = [(base + offset).view(context.instrs[value].dtype).load()]
