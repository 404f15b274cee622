"""Merging two loops that have the same trip count and compute much the same.

A derivative repeats its loop, to carry tangents along or to keep the states. Where the loop itself
is in the same kernel, one run then serves both.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

from jitcore.ir.fragments import in_order, redirected
from jitcore.ir.kernel import Kernel, Region
from jitcore.ir.ops import Op
from jitcore.ir.placement import Placement

_STRUCTURAL = Op.SCOPE, Op.PARAM, Op.REGION
_MAX_TRIED = 32  # Partners for one loop, which keeps the search linear.

Twins = dict[int, int]
"""Maps values of the second loop to those of the first that equal them in every iteration."""


class _Loops:
    """The loops of a kernel, and the search for pairs that can run as one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.placement = kernel, Placement(kernel)
        self.closers = {kernel.instrs[value].args[0]: value for value in kernel.find(Op.REGION)}
        self.regions = {region.scope: region for region in kernel.regions()}
        self.nexts = {p: n for r in self.regions.values() for p, n in zip(r.params, r.nexts)}
        self.bodies: dict[int, set[int]] = defaultdict(set)  # With the regions inside.
        for scope, block in self.placement.blocks.items():
            for outer in self.placement.ancestry(scope):
                self.bodies[outer].update(block)

    def candidates(self) -> Iterator[tuple[Region, Region]]:
        """Pairs of loops that the same lanes enter, where the second does not need the first."""
        alike = defaultdict(list)
        for loop in self.kernel.loops():
            alike[self.kernel.instrs[loop.scope].args].append(loop)
        needs: list[int] = []  # One bit for each region that a value depends on.
        bits = {closer: 1 << i for i, closer in enumerate(self.closers.values())}
        for value, instr in enumerate(self.kernel.instrs):
            needs.append(bits.get(value, 0))
            for arg in instr.args:
                needs[value] |= needs[arg]
        for loops in alike.values():
            for i, first in enumerate(loops):
                for second in loops[i + 1 : i + 1 + _MAX_TRIED]:
                    if not needs[self.closers[second.scope]] & bits[self.closers[first.scope]]:
                        yield first, second

    def matches(self, apart: bool) -> Iterator[Twins]:
        """The Twins of each pair that can merge. With `apart`, no two pairs overlap."""
        taken: set[int] = set()
        for first, second in self.candidates():
            both = self.bodies[first.scope], self.bodies[second.scope]
            if all(map(taken.isdisjoint, both)) and (twins := self.twins(first, second)):
                taken.update(*both if apart else ())
                yield twins

    def _operands(self, value: int) -> tuple[int, ...]:
        """A value's operands, including those that it gets from the previous iteration."""
        instr = self.kernel.instrs[value]
        if instr.op is Op.SCOPE:
            return (*instr.args, self.regions[value].again)
        if instr.op is Op.PARAM:
            return (*instr.args, self.nexts[value])
        return instr.args[:1] if instr.op is Op.REGION else instr.args

    def _matched(self, a: int, b: int, known: Twins, inside: set[int]) -> Twins | None:
        """Prove by induction that `a` equals `b`, and extend `known` by that. None on failure."""
        twins, todo, instrs = dict(known), [(a, b)], self.kernel.instrs
        while todo:
            a, b = todo.pop()
            if twins.get(b, b) == a:
                continue
            x, y = instrs[a], instrs[b]
            is_alike = x[:3] == y[:3] and (x.op is Op.REGION or x.attr == y.attr)
            operands = self._operands(a), self._operands(b)
            if b in twins or b not in inside or not is_alike or len(set(map(len, operands))) > 1:
                return None
            if x.op.unique and x.op not in _STRUCTURAL:
                return None
            twins[b] = a
            todo += zip(*operands)
        return twins

    def twins(self, first: Region, second: Region) -> Twins | None:
        """Match two loops. None unless they have one trip count and a third of one is shared."""
        bodies = self.bodies[first.scope], self.bodies[second.scope]
        twins = self._matched(first.scope, second.scope, {}, bodies[1])
        if twins is None:
            return None
        for b, a in itertools.product(second.params, first.params):
            twins = self._matched(a, b, twins, bodies[1]) or twins
        return twins if 3 * len(twins) >= min(map(len, bodies)) else None

    def merged(self, twins: Twins) -> Kernel | None:
        """The kernel with the matched loops merged, or None if that would create a cycle."""
        pairs = [(self.regions[a], self.regions[b]) for b, a in twins.items() if b in self.regions]
        if len({first for first, _ in pairs}) < len(pairs):
            return None
        twins = twins | {self.closers[b.scope]: self.closers[a.scope] for a, b in pairs}
        instrs = list(self.kernel.instrs)
        for a, b in pairs:
            added = [param for param in b.params if param not in twins]
            params = (*a.params, *added)
            args = (a.scope, a.again, *params, *map(self.nexts.__getitem__, params))
            closer = self.closers[a.scope]
            args += a.tokens + b.tokens
            instrs[closer] = instrs[closer]._replace(attr=len(params), args=args)
        graph = redirected(instrs, twins)
        try:
            graphlib.TopologicalSorter({v: instr.args for v, instr in graph.items()}).prepare()
        except graphlib.CycleError:
            return None
        return self.kernel._replace(instrs=tuple(in_order(graph, self.kernel.sinks())))


def merge_loops(kernel: Kernel) -> Kernel:
    """Merge pairs of loops until none is left that can be merged."""
    while len(kernel.loops()) > 1:
        loops = _Loops(kernel)
        if not (twins := {b: a for each in loops.matches(apart=True) for b, a in each.items()}):
            break
        singly = filter(None, map(loops.merged, loops.matches(apart=False)))
        if (merged := loops.merged(twins) or next(singly, None)) is None:
            break
        kernel = merged
    return kernel
