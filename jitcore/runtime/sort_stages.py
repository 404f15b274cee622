"""Launching the stages of a sort."""

from __future__ import annotations

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.ir.sort import DIGIT_BITS, DIGITS, Sort, Stage
from jitcore.runtime import commands, hooks, routines
from jitcore.tracing.node import Node, data, lock

_SORT, _U32 = Op.SORT, VarType.UInt32


def sort_rows(node: Node, size: int, descending: bool, indexed: bool) -> Node:
    """The elements with each row of `size` sorted or, if `indexed`, the columns that do so."""
    device, dtype, width = node.device, node.dtype, node.width
    plan = device.plan_sort(width // size, size, dtype, indexed)
    steps = [(Sort(plan.stage, indexed, plan.room), 0)]
    if plan.stage is Stage.COUNT:
        both = Sort(Stage.COUNT, indexed and plan.presorts), Sort(Stage.MOVE, indexed)
        steps = [(sort, shift) for shift in range(0, dtype.bits, DIGIT_BITS) for sort in both]
    with lock:
        keys = order = counts = routines.stored((node,))[0]
        if plan.tiles:
            counts = commands.allocate(device, _U32, plan.tiles * DIGITS)
        for step in steps:
            (sort, shift), buffers = step, [keys, order, counts]
            if sort.stage is not Stage.COUNT or plan.presorts:
                if not (indexed and step is steps[-1]):
                    keys = commands.allocate(device, dtype, width)
                order = commands.allocate(device, _U32, width) if indexed else keys
            arguments = width // size, size, int(descending), plan.chunk, shift
            buffers += keys, order
            routines.launch(device, _SORT, dtype, sort, plan.lanes, buffers, arguments)
        hooks.raise_failure()
        return data(device, order)
