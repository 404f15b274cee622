"""Values that all lanes of a packet share, such as a loop's counter. They stay scalars."""

from __future__ import annotations

from collections import defaultdict

from jitcore.ir.kernel import Kernel, Region
from jitcore.ir.ops import Op
from jitcore.ir.placement import PROLOGUE, Placement


def varying_values(kernel: Kernel, placement: Placement) -> set[int]:
    """The values that may differ between lanes: those that any such value flows into.

    Regions run for the whole packet, and predication has made explicit selects of their masks.
    """
    users: dict[int, list[int]] = defaultdict(list)
    todo = []
    for value, instr in enumerate(kernel.instrs):
        if instr.op is Op.REGION:
            region = Region.of(instr)
            for param, following in zip(region.params, region.nexts):
                users[following].append(param)
        if instr.op in (Op.PARAM, Op.PIN, Op.RESULT) and not instr.length:
            users[instr.args[1]].append(value)
        elif (instr.op.elementwise or instr.op is Op.CHOOSE) and not instr.length:
            for arg in instr.args:
                users[arg].append(value)
        elif placement.scopes[value] != PROLOGUE and instr.op is not Op.LARGEST:
            todo.append(value)
    varying: set[int] = set()
    while todo:
        if (value := todo.pop()) not in varying:
            varying.add(value)
            todo += users[value]
    return varying
