"""Predication: lanes that must stay together run a region while any of them has to, under masks."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.builder import Builder, Value, rewrite, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Op, Vote
from jitcore.ir.placement import ROOT, Placement

Voting = Callable[[Kernel, Instr], Vote | None]
"""Which lanes a target needs to reach an instruction together. None: each may go its own way."""


def _votes(kernel: Kernel, placement: Placement, voting: Voting) -> dict[int, Vote]:
    votes: dict[int, Vote] = {}
    for instr, scope in zip(kernel.instrs, placement.scopes):
        if scope >= 0 and (vote := voting(kernel, instr)):
            for outer in placement.ancestry(scope):
                votes[outer] = max(vote, votes.get(outer, vote), key=lambda v: v.value)
    return {scope: vote for scope, vote in votes.items() if not kernel.is_rolled(scope)}


class _Predicator:
    """Copies a kernel, and adds the mask of its scope to each access."""

    def __init__(self, kernel: Kernel, voting: Voting) -> None:
        self.kernel = kernel
        self.placement = Placement(kernel)
        self.votes = _votes(kernel, self.placement, voting)
        self.exported = {kernel.instrs[value].args[1] for value in kernel.find(Op.RESULT)}
        self.loops = {loop.scope for loop in kernel.loops()}
        self.builder = Builder()
        self.masks = {ROOT: self.builder.emit(Op.ACTIVE, VarType.Bool)}
        self.scopes = {ROOT: self.builder.literal(VarType.Bool, True)}

    def __call__(self, builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value:
        if instr.op is Op.SCOPE:
            return self._open(value, args[0])
        if instr.op is Op.REGION:
            return self._close(instr, args)
        if instr.op in (Op.PARAM, Op.PIN):
            args[0] = self.scopes[instr.args[0]]
        if instr.op.masked:
            args[-1] &= self.masks[self.placement.scopes[value]]
        return builder.copy(instr, args)

    def _open(self, old: int, enter: Value) -> Value:
        """Emit a scope. Return its mask, which replaces the scope wherever that is read as Bool."""
        parent, vote = self.placement.parents[old], self.votes.get(old)
        if self.kernel.is_rolled(old):
            operands = enter, self.scopes[parent]
            self.scopes[old] = self.builder.emit(Op.SCOPE, VarType.Bool, operands, Vote.UNANIMOUS)
            self.masks[old] = self.builder.inside(Op.PIN, self.scopes[old], self.masks[parent])
            return self.masks[old]
        enter &= self.masks[parent]
        mask = scope = self.builder.emit(Op.SCOPE, VarType.Bool, (enter, self.scopes[parent]), vote)
        if vote:
            mask = self.builder.inside(Op.PARAM if old in self.loops else Op.PIN, scope, enter)
        self.scopes[old], self.masks[old] = scope, mask
        return mask

    def _close(self, instr: Instr, args: list[Value]) -> Value:
        old, count = Region.of(instr), instr.attr
        mask, again, *rest = args
        params, nexts, tokens = rest[:count], rest[count : 2 * count], rest[2 * count :]
        if old.scope in self.votes:
            # State that is not read after the region may run on in lanes that have finished.
            nexts = [
                select(mask, following, param) if name in self.exported else following
                for name, param, following in zip(old.params, params, nexts)
            ]
            if old.scope in self.loops:
                again &= mask
                params, nexts = [*params, mask], [*nexts, again]
        return self.builder.region(self.scopes[old.scope], again, params, nexts, tokens)


def predicate(kernel: Kernel, voting: Voting) -> Kernel:
    """Mask every access with the lanes that are active, and give regions their Vote."""
    predicator = _Predicator(kernel, voting)
    return rewrite(kernel, predicator, predicator.builder)
