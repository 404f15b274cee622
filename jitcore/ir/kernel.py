"""The Kernel: what one launch computes for each lane."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, Vote


class Instr(NamedTuple):
    """One operation. Its value is named by its position in the kernel."""

    op: Op
    dtype: VarType
    length: int  # Of a cooperative vector; 0 for a scalar.
    attr: Any
    args: tuple[int, ...]


class Routine(Protocol):
    """The attribute of an op such as SORT, for which each device writes a whole program."""

    def written(self, buffers: int) -> Sequence[int]:
        """The slots that the program writes to, given the number of buffers in the launch."""


class Region(NamedTuple):
    """The operands of a REGION, which is both the loop and the branch:

        params = their initial values
        if the scope's `enter`:
            do: params = nexts
            while `again`

    A branch has the literal False for `again`. The body is not listed: it is whatever depends on
    the scope, as `placement.py` works out. `tokens` are the last tokens of the writes in it.
    """

    scope: int
    again: int
    params: tuple[int, ...]
    nexts: tuple[int, ...]
    tokens: tuple[int, ...]

    @staticmethod
    def of(instr: Instr) -> Region:
        args, middle, end = instr.args, 2 + instr.attr, 2 + 2 * instr.attr
        return Region(args[0], args[1], args[2:middle], args[middle:end], args[end:])


class Kernel(NamedTuple):
    """Instructions, each after its operands.

    Lane counts, addresses and sizes are no part of it: a launch passes `buffers` buffers and
    `arguments` numbers.
    """

    instrs: tuple[Instr, ...]
    buffers: int
    arguments: int

    def uses(self) -> Counter[int]:
        """How often each value is an operand."""
        return Counter(arg for instr in self.instrs for arg in instr.args)

    def find(self, *ops: Op) -> list[int]:
        """The values of the instructions that have one of these ops."""
        return [value for value, instr in enumerate(self.instrs) if instr.op in ops]

    def sinks(self) -> list[int]:
        """The values for whose sake the kernel runs."""
        return [value for value, instr in enumerate(self.instrs) if instr.op.sink]

    def regions(self) -> list[Region]:
        return [Region.of(instr) for instr in self.instrs if instr.op is Op.REGION]

    def loops(self) -> list[Region]:
        return [region for region in self.regions() if self.repeats(region)]

    def origins(self) -> dict[int, int]:
        """Map each token and ordered access to the OPEN, LOCAL or MEMORY that it starts from."""
        origins: dict[int, int] = {}
        for value, instr in enumerate(self.instrs):
            if instr.op in (Op.OPEN, Op.LOCAL, Op.SNAPSHOT, Op.MEMORY):
                origins[value] = value
            elif instr.op.ordered:
                origins[value] = origins[instr.args[0]]
        return origins

    def gathered(self) -> set[int]:
        """The OPENs that a READ names. Only one lane accesses each element that is written."""
        origins = self.origins() if (reads := self.find(Op.READ)) else {}
        return {origins[x] for x in reads if self.instrs[origins[x]].op is Op.OPEN}

    def literal(self, value: int) -> int | None:
        """The bits of a value, if it is a literal."""
        instr = self.instrs[value]
        return instr.attr if instr.op is Op.LITERAL else None

    def is_rolled(self, scope: int) -> bool:
        """Whether a scope belongs to a loop that the pass `roll` made from repeated code."""
        return scope >= 0 and self.instrs[scope].attr is Vote.UNANIMOUS

    def repeats(self, region: Region) -> bool:
        """Whether a region is a loop rather than a branch."""
        return self.literal(region.again) != 0
