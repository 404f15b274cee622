"""Where each instruction runs: in the innermost scope that any of its operands belongs to.

That hoists whatever a loop does not change, and gives back ends the nested form of a kernel.
"""

from __future__ import annotations

from collections import defaultdict

from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op

PROLOGUE = -2
"""The scope of scalars that are the same in every lane. It runs once per thread."""
ROOT = -1
"""The scope that runs once for every lane. Any other scope is named by its SCOPE value."""

_LANE_INDEPENDENT = {Op.LITERAL, Op.ARGUMENT, Op.UNIFORM, Op.MEMORY, Op.OPEN, Op.SIZE, Op.AFTER}


class Placement:
    """`scopes[value]` holds a value, and `blocks[scope]` lists a scope's values in order.

    A SCOPE and its PARAMs are in their own block; the REGION and its RESULTs are in the parent's.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.scopes: list[int] = []
        self.blocks: dict[int, list[int]] = defaultdict(list)
        self.parents: dict[int, int] = {}
        self.depths = {PROLOGUE: -1, ROOT: 0}
        self._origins = kernel.origins()
        for value, instr in enumerate(kernel.instrs):
            scope = self._place(instr)
            if instr.op is Op.SCOPE:
                self.parents[value], self.depths[value] = scope, self.depths[scope] + 1
                scope = value
            self.scopes.append(scope)
            self.blocks[scope].append(value)

    def _place(self, instr: Instr) -> int:
        op, args = instr.op, instr.args
        if op.elementwise:
            return self._innermost(ROOT if instr.length else PROLOGUE, args)
        if op in _LANE_INDEPENDENT:
            return PROLOGUE
        if op is Op.REGION:
            return self.parents[args[0]]
        if op in (Op.RESULT, Op.PARAM, Op.PIN):
            return self.scopes[args[0]]
        if op is Op.COMMIT:
            return ROOT
        # A token may come from any scope. The mask is what holds an access inside its region,
        # and if that folds to false, the access still must not leave the scope of its memory.
        if op.ordered:
            args = (self._origins[args[0]], *args[1:])
        return self._innermost(ROOT, args)

    def _innermost(self, found: int, values: tuple[int, ...]) -> int:
        for value in values:
            if self.depths[scope := self.scopes[value]] > self.depths[found]:
                found = scope
        return found

    def ancestry(self, scope: int) -> list[int]:
        """A scope and those around it, innermost first, without ROOT."""
        chain = []
        while scope >= 0:
            chain.append(scope)
            scope = self.parents[scope]
        return chain
