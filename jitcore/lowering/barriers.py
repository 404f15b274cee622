"""Placing barriers between the accesses to shared memory that different threads may make.

A barrier goes as late as it can: before the later of two accesses, or before the branch or loop
that holds it and not the earlier one. It is for a warp if both keep to the warp's own part.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.code import rearranged, touches
from jitcore.lowering.pointers import Mode, Touch

_NONE, _BLOCK = Vote.THREAD.value, Vote.BLOCK.value
_READS, _WRITES = (Mode.READ, Mode.ASYNC_READ), (Mode.WRITE, Mode.ARRIVAL)
_WAITS_FOR = {
    **dict.fromkeys(_READS, (*_WRITES, Mode.ATOMIC)),
    **dict.fromkeys((Mode.WRITE, Mode.COPY), (*_WRITES, *_READS, Mode.ATOMIC)),
    Mode.ATOMIC: (*_WRITES, *_READS),
    Mode.ARRIVAL: (),
}

_Accesses = dict[Touch, int]
"""Each with the widest barrier that lies between it and some point, as the value of a Vote."""


class _Effects(NamedTuple):
    """How a piece of code accesses shared memory, as far as that concerns the code around it."""

    first: _Accesses  # Seen from its start.
    last: _Accesses  # Seen from its end.
    barrier: int  # The widest that every way through it passes.


def conflict(earlier: Touch, later: Touch) -> bool:
    """Whether the order of two accesses matters."""
    (a, was), (b, mode) = earlier, later
    overlap = a.allocation == b.allocation and a.start < b.stop and b.start < a.stop
    both_write = was in _WRITES and mode in (Mode.WRITE, Mode.COPY)
    return overlap and was in _WAITS_FOR[mode] and not (both_write and a.view == b.view)


def _joined(near: _Accesses, barrier: int, far: _Accesses) -> _Accesses:
    """The accesses of two pieces of code, of which the second lies behind a barrier."""
    if barrier == _BLOCK:
        return near
    behind = {touch: max(passed, barrier) for touch, passed in far.items()}
    return behind | {touch: min(x, behind.get(touch, x)) for touch, x in near.items()}


class _Placer:
    """Works out the barriers that a program needs."""

    def __init__(self, instrs: Sequence[Instr]) -> None:
        self.barriers: dict[int, int] = {}  # By the position of the instruction that they precede.
        self._stream: Iterator[tuple[int, Instr]] = enumerate(instrs)
        self._sequence(self._parse(_BLOCK)[0], _BLOCK, {})

    def _parse(self, together: int) -> tuple[list[tuple[int, _Effects]], Op]:
        """The instructions and nested constructs up to the next ELSE or END, and which it is."""
        items: list[tuple[int, _Effects]] = []
        for position, instr in self._stream:
            if instr.op in (Op.ELSE, Op.END):
                return items, instr.op
            if instr.op in (Op.IF, Op.LOOP):
                inner = min(together, instr.attr.together.value)
                items.append((position, self._construct(instr.op, inner)))
            elif instr.op is Op.BARRIER:
                items.append((position, _Effects({}, {}, instr.attr.value)))
            elif touched := dict.fromkeys(touches(instr), _NONE):
                items.append((position, _Effects(touched, touched, _NONE)))
        return items, Op.END

    def _construct(self, op: Op, together: int) -> _Effects:
        """The effects of a loop or a branch, after placing the barriers inside it."""
        items, end = self._parse(together)
        effects = self._sequence(items, together, {})
        if op is Op.LOOP:  # A turn follows the one before it.
            self._sequence(items, together, effects.last)
            return self._sequence(items, together, {})
        other = self._sequence(self._parse(together)[0] if end is Op.ELSE else [], together, {})
        first, last = (_joined(a, _NONE, b) for a, b in zip(effects[:2], other[:2]))
        return _Effects(first, last, min(effects.barrier, other.barrier))

    def _sequence(
        self, items: list[tuple[int, _Effects]], together: int, last: _Accesses
    ) -> _Effects:
        """Place barriers among some items that follow the accesses `last`, and give their
        effects."""
        first: _Accesses = {}
        passed = _NONE
        for position, effects in items:
            barrier = self.barriers.get(position, _NONE)
            for earlier, since in last.items():
                for later, until in effects.first.items():
                    needed = max(earlier.area.owner.value, later.area.owner.value)
                    if needed > max(since, until, barrier) and conflict(earlier, later):
                        assert needed <= together, f"{earlier} and {later} race in divergent code"
                        barrier = self.barriers[position] = needed
            first = _joined(first, passed := max(passed, barrier), effects.first)
            last = _joined(effects.last, max(barrier, effects.barrier), last)
            passed = max(passed, effects.barrier)
        return _Effects(first, last, passed)


def place_barriers(instrs: Sequence[Instr]) -> list[Instr]:
    """Insert barriers, so that no two threads race for shared memory."""
    barriers, order = _Placer(instrs).barriers, list[int | Instr]()
    for position in range(len(instrs)):
        if position in barriers:
            order.append(Instr(Op.BARRIER, VarType.Bool, 0, Vote(barriers[position]), ()))
        order.append(position)
    return rearranged(instrs, order) if barriers else list(instrs)
