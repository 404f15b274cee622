"""Where the lanes of a packet access memory, and whether one plain access does for them all."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.ops import Op
from jitcore.lowering.cpu.lines import Line
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.pointers import Pointer


class Run(NamedTuple):
    """If it `holds`, the lanes access evenly spaced elements from `place` on."""

    holds: Value
    place: Pointer


class Site(NamedTuple):
    """The lanes of `mask` access the elements from the index `at` on, among `size` at `base`."""

    packet: Packet
    base: Pointer
    size: Value
    at: Value
    mask: Value
    line: Line | None  # That of the index.
    step: int | None  # The likely distance between the indices of neighbouring lanes.
    lenient: bool  # Whether the step is likely enough for a slower test, which skips idle lanes.

    def adjacent(self) -> Run | None:
        """Adjacent elements that all active lanes access, or none, and so need no test of range."""
        packet, line = self.packet, self.line
        if not line or self.step != 1 or packet.condition(self.mask) is None:
            return None
        if packet.end is not None and not packet.code.target.masks(self.base.dtype.itemsize):
            return None
        if packet.begin is None or packet.end is None:
            return Run(line.rises_by(1), self.base + line.at(packet.start))
        # The indices of inactive lanes may have wrapped around. A single lane has any slope.
        place = self.base + line.at(packet.begin) + (packet.start - packet.begin)
        return Run(line.rises_by(1) | line.holds & (packet.begin + 1 == packet.end), place)

    def spaced(self, step: int) -> tuple[Value, Value]:
        """Whether the indices are `start + step * lane`, and that start."""
        code = self.packet.code
        if self.line:
            return self.line.rises_by(step), self.line.at(self.packet.start)
        rising = code.sequence([step * lane % 2**32 for lane in range(code.width)])
        starts = self.at - rising if step else self.at
        if not self.lenient:
            return code.all(starts == starts[0]), starts[0]
        start = code.fold(Op.OR, select(self.mask, starts, 0))
        return ~code.any((starts != start) & self.mask), start

    def run(self, step: int, count: int) -> Run:
        """Where `count` elements for each lane of the packet all exist, from the lowest one on."""
        holds, start = self.spaced(step)
        reach = abs(step) * (self.packet.code.width - 1)
        lowest, last = start - reach * (step < 0), reach + count - 1
        return Run(holds & (lowest < self.size.apply(Op.MAX, last) - last), self.base + lowest)
