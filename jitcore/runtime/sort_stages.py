"""Launching the stages of a sort."""

from __future__ import annotations

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.ir.sort import Stage
from jitcore.runtime import commands, hooks, routines, scheduler
from jitcore.tracing.node import Node, data, lock

_SORT, _U32 = Op.SORT, VarType.UInt32


def sort_rows(node: Node, size: int, descending: bool, indexed: bool) -> Node:
    """The elements with each row of `size` sorted or, if `indexed`, the columns that do so."""
    device, dtype, width = node.device, node.dtype, node.width
    launches, count = device.plan_sort(width // size, size, dtype, indexed)
    with lock:
        keys = order = counts = scheduler.stored((node,))[0].buffer
        if count:
            tallies = launches[0].sort.stage is Stage.TALLY
            counts = commands.allocate(device, _U32, count, 0 if tallies else None)
        for launch in launches:
            (sort, lanes, chunk, shift, in_place), buffers = launch, [keys, order, counts]
            if sort.stage is not Stage.TALLY and not in_place:
                if not (indexed and launch is launches[-1]):
                    keys = commands.allocate(device, dtype, width)
                order = commands.allocate(device, _U32, width) if indexed else keys
            arguments = width // size, size, int(descending), chunk, shift
            routines.launch(device, _SORT, dtype, sort, lanes, [*buffers, keys, order], arguments)
        hooks.raise_failure()
        return data(device, order)
