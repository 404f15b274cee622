"""Which cooperative vectors have to be kept, and for how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import PROLOGUE, ROOT, Placement

COSTLY = 13
"""About how many instructions an elementary function takes."""
_COSTS = {Op.DIV: COSTLY, Op.TANH: 19, Op.ERF: 19}


def cost(instr: Instr) -> int:
    """About how many instructions an element-wise op takes for each element."""
    return _COSTS.get(instr.op, 1 if instr.op.exact else COSTLY)


def _roots(kernel: Kernel) -> dict[int, int]:
    """For each vector, the one other that it is an element-wise function of, or else itself."""
    roots: dict[int, int] = {}
    for value, (op, _, length, _, args) in enumerate(kernel.instrs):
        if length:
            found = {roots[arg] for arg in args if arg in roots}
            roots[value] = found.pop() if op.elementwise and len(found) == 1 else value
    return roots


class Lifetimes:
    """A *lazy* vector is computed where it is used: a comparison, a pin, a few constants, or a
    factor that is scaled just for outer products. So are the steps of an activation on a vector
    beyond the `longest`, which a derivative computes again rather than load. The `readers` of a
    lazy vector count as those of its operands, and its cost among the `costs` of its readers.

    Adjacent OUTERs that have the same first factor and mask, as for a matrix and its bias, are one
    of the `groups`, which are listed under their last member.

    `times` counts values in the order of their code. `ends` has when each vector is last read, or
    if that is in a loop or a branch that it was made outside of, when that ends.
    """

    def __init__(self, kernel: Kernel, placement: Placement, longest: int) -> None:
        instrs, scopes = kernel.instrs, placement.scopes

        def in_order(scope: int) -> Iterator[int]:
            for value in placement.blocks[scope]:
                if instrs[value].op is Op.REGION:
                    yield from in_order(instrs[value].args[0])
                yield value

        self.times = {v: time for time, v in enumerate((*in_order(PROLOGUE), *in_order(ROOT)))}
        regions = {instrs[value].args[0]: value for value in kernel.find(Op.REGION)}
        self.groups: dict[int, list[int]] = {}
        for outer in kernel.find(Op.OUTER):
            shared = ({instrs[x].args[i] for x in (outer - 1, outer)} for i in (2, -1))
            joins = outer - 1 in self.groups and all(len(found) == 1 for found in shared)
            self.groups[outer] = [*(self.groups.pop(outer - 1) if joins else ()), outer]
        self.longest, roots = longest, _roots(kernel)
        self.lazy: set[int] = set()
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.ends: dict[int, int] = {}
        for value in reversed(range(len(instrs))):
            op, _, length, _, args = instrs[value]
            if length:
                readers, around = self.readers[value], placement.ancestry(scopes[value])
                for_outers = op is Op.MUL and all(instrs[each].op is Op.OUTER for each in readers)
                constant = (
                    op is Op.PACK and length <= TILE and {scopes[x] for x in args} == {PROLOGUE}
                )
                step = roots[value] != value and all(instrs[x].op.elementwise for x in readers)
                if (
                    op.comparison
                    or op is Op.PIN
                    or for_outers
                    or constant
                    or (step and length > longest)
                ):
                    self.lazy.add(value)
                self.ends[value] = self.times[value]
                for reader in readers:
                    inner = [x for x in placement.ancestry(scopes[reader]) if x not in around]
                    end = self.times[regions[inner[-1]] if inner else reader]
                    self.ends[value] = max(self.ends[value], end)
            for arg in args:
                if instrs[arg].length:
                    self.readers[arg] |= self.readers[value] if value in self.lazy else {value}
        self.costs: dict[int, int] = defaultdict(int)
        for value, instr in enumerate(instrs):
            if instr.length and instr.op.elementwise:
                for payer in self.readers[value] if value in self.lazy else [value]:
                    self.costs[payer] += cost(instr)
