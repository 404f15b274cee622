"""Finding code that a Python loop has repeated with other numbers, such as the levels of a grid.

The search starts from *series* of values: the elements of a vector, the stored values, a chain of
writes, or the partial sums of a long sum. A stretch of one that is periodic in shape is cut into
turns. The values that have the same role in each turn make a *column*.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jitcore.ir.builder import Builder
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op, Precision, ReduceOp
from jitcore.ir.placement import Placement

Column = tuple[int, ...]

MIN_SAVED = 200  # Instructions.
MIN_TURNS, MIN_ACCESSES = 3, 4  # With fewer accesses in a turn, their latencies would add up.
MIN_FUNCTIONS = 32  # Such as `sin`, in a sum that reads no memory.
_MAX_PERIOD = 256
_MAX_REDONE = 1.05  # What several turns share, each has to compute for itself.
_MAX_VISITS = 12  # Per instruction, which keeps the search linear.
_LINKS = {Op.ADD: 0, Op.FMA: 2, Op.WRITE: 0}  # The operand by which a chain goes on.
_FASTER_WITH_LITERALS = {Op.FLOORDIV, Op.MOD, Op.POW}


def count_functions(instrs: Iterable[Instr]) -> int:
    """How many are elementary functions, each of which becomes dozens of instructions."""
    inexact = (x for x in instrs if x.op.elementwise and not (x.op.exact or x.op is Op.FMA))
    return sum(not (x.attr and Precision.APPROXIMATE in x.attr) for x in inexact)


@dataclass(eq=False)
class Repeat:
    """Repeated code that can become a loop. Columns without a step are computed before it."""

    scope: int
    steps: dict[Column, tuple[Instr, list[Column]]]  # In topological order, with their operands.
    results: list[Column]  # The columns whose values are all needed after the loop.
    chains: dict[Column, Column]  # From a running sum or token before a turn to that after it.

    @property
    def turns(self) -> int:
        return len([*self.results, *self.chains][0])

    def values(self) -> set[int]:
        return set(itertools.chain(*self.steps))

    def inputs(self) -> set[Column]:
        used = {column for _, operands in self.steps.values() for column in operands}
        return (used | set(self.results)) - self.steps.keys() - self.chains.keys()

    def columns(self, *ops: Op) -> set[Column]:
        return {column for column, (instr, _) in self.steps.items() if instr.op in ops}


class Finder:
    """Searches a kernel for Repeats. It adds zeros to `builder` where a turn lacks an offset."""

    def __init__(self, kernel: Kernel, builder: Builder) -> None:
        self.kernel, self.builder, self.instrs = kernel, builder, builder.instrs
        self.scopes = Placement(kernel).scopes
        self.covered: set[int] = set()
        self._patience = _MAX_VISITS * len(kernel.instrs)
        self._names: dict[tuple[object, ...], int] = {}
        self.shapes: list[int] = []
        for value, instr in enumerate(kernel.instrs):
            self.shapes.append(self._shape(value, instr))

    def _offset(self, value: int) -> tuple[int, int] | None:
        """If a value is an integer plus a literal, those two. Folding has removed offsets of 0."""
        op, dtype, length, _, args = self.instrs[value]
        if op is not Op.ADD or not dtype.is_integer or length:
            return None
        a, b = args[::-1] if self.instrs[args[0]].op is Op.LITERAL else args
        return (a, b) if self.instrs[b].op is Op.LITERAL else None

    def _form(self, value: int) -> tuple[object, ...] | None:
        """The properties that all values of a column must share. None if it cannot be in a loop."""
        op, dtype, length, attr, args = self.instrs[value]
        if op is Op.GATHER:
            return op, dtype, attr, args[0]
        if op is Op.WRITE:
            return op, dtype, attr
        if length or not op.elementwise:
            return None
        last = self.instrs[args[-1]]
        fixed = op in _FASTER_WITH_LITERALS and (op, dtype) != (Op.MOD, VarType.UInt32)
        return op, dtype, attr, last.dtype, last if fixed and last.op is Op.LITERAL else None

    def _shape(self, value: int, instr: Instr, skipped: int = -1) -> int:
        """A number that is the same for expressions that differ only in their leaves."""
        if offset := self._offset(value):
            return self.shapes[offset[0]]
        key: tuple[object, ...] = (instr.dtype,)
        if (form := self._form(value)) is not None:
            key = (form, *[self.shapes[arg] for i, arg in enumerate(instr.args) if i != skipped])
        return self._names.setdefault(key, len(self._names))

    def _step(self, column: Column, scope: int) -> tuple[Instr, list[Column]] | None:
        if len(set(column)) == 1:
            return None
        first = self.instrs[column[0]]
        if any(offsets := list(map(self._offset, column))):
            zero = self.builder.literal(first.dtype, 0).index
            pairs = [offset or (value, zero) for value, offset in zip(column, offsets)]
            return Instr(Op.ADD, first.dtype, 0, None, ()), list(zip(*pairs))
        form = self._form(column[0])
        if form is None or any(self.scopes[v] != scope or self._form(v) != form for v in column):
            return None
        return first, list(zip(*(self.instrs[value].args for value in column)))

    def _align(self, repeat: Repeat) -> bool:
        """Match the turns' instructions to fill in `steps`. False if much would be done twice."""
        steps, seen = repeat.steps, set(repeat.chains)
        todo: list[tuple[Column, tuple[Instr, list[Column]] | None]] = [
            (c, None) for c in [*repeat.results, *repeat.chains.values()]
        ]
        total, distinct = 0, set[int]()
        while todo:
            column, step = todo.pop()
            if step is not None:
                steps[column] = step
            elif column not in seen:
                seen.add(column)
                self._patience -= len(column)
                if (step := self._step(column, repeat.scope)) is not None:
                    todo += (column, step), *((operand, None) for operand in step[1][::-1])
                    own = [v for v in column if self.instrs[v].op is step[0].op]
                    distinct.update(own)
                    if (total := total + len(own)) > _MAX_REDONE * len(distinct) + 2 * len(column):
                        return False
        return total <= _MAX_REDONE * len(distinct)

    def _pays(self, repeat: Repeat) -> bool:
        accesses = [repeat.steps[column][1][-2] for column in repeat.columns(Op.GATHER, Op.WRITE)]
        if repeat.chains and not accesses:
            if repeat.turns * count_functions(x for x, _ in repeat.steps.values()) < MIN_FUNCTIONS:
                return False
        elif len(accesses) < MIN_ACCESSES or (repeat.turns - 1) * len(repeat.steps) < MIN_SAVED:
            return False
        # Accesses at fixed distances from one index are better off as records.
        if any(len({(self._offset(v) or (v,))[0] for v in index}) == 1 for index in accesses):
            return False
        # Each turn moves about as many registers as all turns take in and give out.
        passed = [c for c in repeat.inputs() if any(self.instrs[v].op is not Op.LITERAL for v in c)]
        moves = sum(len(set(column)) - 1 for column in (*passed, *repeat.results))
        return moves <= 2 * len(repeat.steps)

    def _in_series(
        self, series: Sequence[int], shapes: list[int], start: int | None
    ) -> Iterator[Repeat]:
        """Find the Repeats in one series. For a chain, `start` is the value that it continues."""
        free = [True] * len(series)
        for period in range(1, min(len(series) // MIN_TURNS, _MAX_PERIOD) + 1):
            alike = (
                shapes[i] == shapes[i + period] and free[i] and free[i + period]
                for i in range(len(series) - period)
            )
            for first, length in _runs(list(alike), (MIN_TURNS - 1) * period):
                if self._patience < 0:
                    return
                stop = first + (length // period + 1) * period
                scopes = {self.scopes[value] for value in series[first:stop]}
                if len(scopes) > 1 or not all(free[first:stop]):
                    continue
                columns = [tuple(series[first + i : stop : period]) for i in range(period)]
                repeat = Repeat(scopes.pop(), {}, columns, {})
                if start is not None:
                    before = series[first - 1] if first else start
                    repeat.results, repeat.chains = [], {(before, *columns[-1][:-1]): columns[-1]}
                if not self._align(repeat):
                    continue
                if pays := self._pays(repeat) and all(c in repeat.steps for c in columns):
                    self.covered |= repeat.values()
                    yield repeat
                if pays or not repeat.columns(Op.GATHER, Op.WRITE):
                    free[first:stop] = [False] * (stop - first)

    def _chains(self) -> Iterator[list[int]]:
        """List the long sums and chains of writes. Later ones go first: they may hold others."""
        instrs, uses, origins = self.kernel.instrs, self.kernel.uses(), self.kernel.origins()

        def is_link(value: int) -> bool:
            op, dtype, length, attr, _ = instrs[value]
            if op is Op.WRITE:
                return (
                    attr.combine is not ReduceOp.Identity and instrs[origins[value]].op is Op.OPEN
                )
            return op in _LINKS and dtype.is_float and not length

        seen: set[int] = set()
        for last in filter(is_link, reversed(range(len(instrs)))):
            if last in seen or last in self.covered:
                continue
            chain = [last]
            while is_link(link := self._before(chain[-1])) and uses[link] == 1:
                chain.append(link)
            seen.update(chain)
            yield chain[::-1]

    def _before(self, link: int) -> int:
        instr = self.instrs[link]
        return instr.args[_LINKS[instr.op]]

    def repeats(self) -> Iterator[Repeat]:
        instrs = self.kernel.instrs
        stored = [instrs[value].args[0] for value in self.kernel.find(Op.STORE)]
        for series in *(instrs[value].args for value in self.kernel.find(Op.PACK)), stored:
            yield from self._in_series(series, [self.shapes[value] for value in series], None)
        for chain in self._chains():
            if len(chain) >= MIN_TURNS:
                shapes = [self._shape(v, instrs[v], _LINKS[instrs[v].op]) for v in chain]
                yield from self._in_series(chain, shapes, self._before(chain[0]))


def _runs(flags: list[bool], least: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each run of True that is long enough."""
    start = 0
    for flag, group in itertools.groupby(flags):
        length = len(list(group))
        if flag and length >= least:
            yield start, length
        start += length
