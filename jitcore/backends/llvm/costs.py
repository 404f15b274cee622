"""Estimates of a kernel's work, which decide its packet width and how its lanes are shared out."""

from __future__ import annotations

import math
from collections import Counter

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.ir.placement import PROLOGUE, Placement
from jitcore.lowering.cpu.target import Target

_WEIGHTS = {
    **dict.fromkeys((Op.LOAD, Op.STORE, Op.REDUCE), 4),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.QUOTIENT), 8),
    Op.SCAN: 48,
    Op.MATMUL: 1 << 20,
    **dict.fromkeys((Op.GATHER, Op.READ, Op.WRITE, Op.INCREMENT), 64),
}
_ASSUMED_TRIPS = 256


def cost(instr: Instr) -> int:
    """Roughly how many SIMD instructions it takes for each register of lanes."""
    if instr.op in (Op.MATVEC, Op.OUTER):
        return math.prod((instr.attr if instr.op is Op.OUTER else instr.attr.matrix).shape)
    if instr.op is Op.LOCAL:
        return int(instr.attr)
    return _WEIGHTS.get(instr.op, 1) * max(instr.length, 1)


def total_cost(kernel: Kernel, placement: Placement) -> int:
    """The cost of a whole kernel. Loops count as long, since idle threads cost more than a call."""
    loops, total = {loop.scope for loop in kernel.loops()}, 1
    for scope, values in placement.blocks.items():
        if scope != PROLOGUE:
            trips = _ASSUMED_TRIPS if loops.intersection(placement.ancestry(scope)) else 1
            total += trips * sum(cost(kernel.instrs[value]) for value in values)
    return total


def _longest_turn(kernel: Kernel) -> int:
    """The most instructions in the body of one loop, with its branches but not its inner loops."""
    placement, loops = Placement(kernel), {loop.scope for loop in kernel.loops()}
    lengths = Counter[int | None]()  # What lies in no loop counts as one more.
    for scope, values in placement.blocks.items():
        if scope != PROLOGUE:
            lengths[next(filter(loops.__contains__, placement.ancestry(scope)), None)] += len(
                values
            )
    return max(lengths.values())


def packet_width(kernel: Kernel, target: Target) -> int:
    """The lanes that a thread computes at once. Several registers of them hide latencies."""
    if kernel.find(Op.MATMUL):
        return 1
    products = [kernel.instrs[value] for value in kernel.find(Op.MATVEC, Op.OUTER)]
    if products:
        registers = target.registers // 8
        if any(instr.dtype is VarType.Float64 for instr in products):
            registers //= 2
    elif len(kernel.instrs) < 48 and kernel.find(Op.WRITE) and not kernel.find(Op.REGION):
        registers = 4  # A short kernel would mostly enter and leave the loop over a write's lanes.
    elif kernel.loops():  # Each turn costs a packet some scalar work, however wide it is.
        registers = 2 if _longest_turn(kernel) < 400 else 1
    else:
        # With many values alive, a second register of each would only be spilled.
        registers = 2 if len(kernel.instrs) < 400 and len(kernel.find(Op.LOAD)) < 8 else 1
    return registers * target.vector_bytes // 4
