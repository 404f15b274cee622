"""Placing the waits for asynchronous products, each as late as it can be.

A group of products is awaited before its totals are used, before the shared memory that it reads is
written, and before the end of the branch or loop that started it. Groups finish in their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.barriers import conflict
from jitcore.lowering.code import rearranged, touches
from jitcore.lowering.gpu.block import Step, Sync
from jitcore.lowering.pointers import Touch


class _Group(NamedTuple):
    """Asynchronous products that were committed together."""

    totals: set[int]
    reads: set[Touch]
    depth: int  # How many branches and loops were open.

    def blocks(self, instr: Instr, depth: int) -> bool:
        """Whether an instruction has to wait for this group."""
        if instr.op in (Op.GET, Op.SET):
            return instr.args[0] in self.totals
        if instr.op in (Op.ELSE, Op.END):
            return self.depth == depth
        return any(conflict(read, touch) for touch in touches(instr) for read in self.reads)


def place_waits(instrs: Sequence[Instr]) -> list[Instr]:
    """Insert a wait for each group of products that ends with RELEASE_PRODUCTS."""
    waits: dict[int, list[Instr]] = {}
    in_flight: list[_Group] = []
    starts: list[int] = []  # Of the open branches and loops.
    totals, reads = set[int](), set[Touch]()
    for position, instr in enumerate(instrs):
        while due := [i for i, group in enumerate(in_flight) if group.blocks(instr, len(starts))]:
            done, later, depth = (
                in_flight[: due[-1] + 1],
                in_flight[due[-1] + 1 :],
                in_flight[due[-1]].depth,
            )
            touched = tuple(read for group in done for read in group.reads)
            wait = Sync(Step.AWAIT_PRODUCTS, sum(x.depth == depth for x in later), touched)
            place = [*starts, position][depth]  # Outside of what was entered since.
            waits.setdefault(place, []).append(Instr(Op.SYNC, VarType.Bool, 0, wait, ()))
            in_flight = [group for group in done if group.depth < depth] + later
        if instr.op in (Op.IF, Op.LOOP):
            starts.append(position)
        elif instr.op is Op.END:
            starts.pop()
        elif instr.op is Op.MMA_ASYNC:
            totals.add(instr.args[0])
            reads.update(touches(instr))
        elif instr.op is Op.SYNC and instr.attr.step is Step.RELEASE_PRODUCTS:
            in_flight.append(_Group(totals, reads, len(starts)))
            totals, reads = set(), set()
    order = [x for position in range(len(instrs)) for x in (*waits.get(position, ()), position)]
    return rearranged(instrs, order) if waits else list(instrs)
