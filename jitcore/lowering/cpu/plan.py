"""What is known of a kernel before it is lowered, and the estimates of work that follow from it."""

from __future__ import annotations

import math
from collections import Counter

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
from jitcore.lowering.cpu.steps import find_steps
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.uniformity import varying_values

_ACCESSES = Op.GATHER, Op.READ, Op.WRITE, Op.UPDATE
_WEIGHTS = {
    **dict.fromkeys((Op.LOAD, Op.STORE, Op.REDUCE, Op.REDUCE_AXIS), 4),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.QUOTIENT, Op.FLOORDIV, Op.MOD), 8),
    Op.SCAN: 48,
    Op.REGION: 0,
    **dict.fromkeys(_ACCESSES, 64),
}
_REGULAR_WEIGHT, _ASSUMED_TRIPS = 12, 256


class Plan:
    """The analyses of a kernel that has been through the passes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.placement, self.origins = kernel, Placement(kernel), kernel.origins()
        self.varying = varying_values(kernel, self.placement)
        indexed = kernel.find(*_ACCESSES)
        self.steps = find_steps(kernel, self.varying) if indexed else {}
        self._regions = set(kernel.find(Op.REGION))
        self._loops = {loop.scope for loop in kernel.loops()}
        self._regular = {x for x in indexed if (step := self.step(x)) and abs(step) <= 16}
        moved = [*kernel.find(Op.LOAD, Op.STORE, Op.SCAN), *self._streams()]
        self.lane_bytes = sum(kernel.instrs[value].dtype.itemsize for value in moved)
        self.weights = [*map(self._weight, range(len(kernel.instrs)))]
        self.stores = len(kernel.find(Op.STORE, Op.SCAN, Op.WRITE))

    def _streams(self) -> set[int]:
        """The regular writes, and the arrays of regular reads, which share their lines."""
        instrs = self.kernel.instrs
        return {x if instrs[x].op is Op.WRITE else instrs[x].args[0] for x in self._regular}

    def origin(self, access: int) -> Instr:
        """The MEMORY, OPEN or LOCAL that an access names."""
        return self.kernel.instrs[self.origins[self.kernel.instrs[access].args[0]]]

    def step(self, access: int) -> int | None:
        return self.steps.get(self.kernel.instrs[access].args[-2])

    def diverges(self, value: int) -> bool:
        """Whether a value lies in a region that some lanes of a packet may have left."""
        scope = self.placement.scopes[value]
        return scope >= 0 and not self.kernel.is_rolled(scope)

    def _weight(self, value: int) -> int:
        """Roughly how many SIMD instructions it takes for each register of lanes."""
        op, _, length, attr, _ = self.kernel.instrs[value]
        if op.elementwise:
            return _WEIGHTS.get(op, 1) * max(length, 1)
        if op in (Op.MATVEC, Op.OUTER):
            return math.prod((attr if op is Op.OUTER else attr.matrix).shape)
        if op is Op.LOCAL:
            return int(attr)
        if value in self._regular and (op is Op.GATHER or attr.combine.value is None):
            return _REGULAR_WEIGHT
        return _WEIGHTS.get(op, 1) * max(length, 1)

    def cost(self, scope: int, trips: int = 1) -> int:
        """That of running a block once, if the outermost loops in it take so many turns."""
        instrs, values = self.kernel.instrs, self.placement.blocks[scope]
        inner = [instrs[value].args[0] for value in self._regions.intersection(values)]
        return sum(map(self.weights.__getitem__, values)) + sum(
            trips * self.cost(x) if x in self._loops else self.cost(x, trips) for x in inner
        )

    def total_cost(self) -> int:
        """Loops count as long, since idle threads cost more than a call."""
        return 1 + self.cost(ROOT, _ASSUMED_TRIPS)

    def _longest_turn(self) -> int:
        """The most instructions in one loop's body, with its branches but not its inner loops."""
        lengths = Counter[int | None]()  # What lies in no loop counts as one more.
        for scope, values in self.placement.blocks.items():
            loops = filter(self._loops.__contains__, self.placement.ancestry(scope))
            lengths[next(loops, None)] += len(values) * (scope != PROLOGUE)
        return max(lengths.values())

    def packet_width(self, target: Target) -> int:
        """The lanes that a thread computes at once. Several registers of them hide latencies."""
        kernel = self.kernel
        products = [kernel.instrs[value] for value in kernel.find(Op.MATVEC, Op.OUTER)]
        scattered = {*kernel.find(Op.WRITE)} - self._regular
        scatters = 0 < sum(kernel.instrs[x].attr.combine.value is not None for x in scattered) < 3
        if products:
            registers = target.registers // 8
            if any(instr.dtype is VarType.Float64 for instr in products):
                registers //= 2
        elif len(kernel.instrs) < 48 and scatters and not self._regions:
            # A short kernel would mostly enter and leave the loop over a write's lanes.
            registers = 4
        elif self._loops:  # Each turn costs a packet some scalar work, however wide it is.
            registers = 2 if self._longest_turn() < 400 else 1
        else:
            # With many values alive, a second register of each would only be spilled.
            computed = len(self.placement.blocks[ROOT]) - len(self._regular)
            registers = 2 if computed < 320 else 1
        return registers * target.vector_bytes // 4
