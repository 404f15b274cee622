"""Rolling repeated code up into loops, which compile faster and keep fewer values alive."""

from __future__ import annotations

from collections.abc import Iterable

from jitcore.ir.builder import Builder, Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.fragments import in_order, redirected
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.repeats import (
    MIN_ACCESSES,
    MIN_FUNCTIONS,
    MIN_SAVED,
    MIN_TURNS,
    Column,
    Finder,
    Repeat,
    count_functions,
)

_MAX_OPTIONS = 4096  # Of all CHOOSEs. A GPU keeps them in its 64 KiB of constant memory.


def _size(repeat: Repeat) -> int:
    return len(repeat.results) + len(repeat.chains)


def _joined(repeats: Iterable[Repeat]) -> list[Repeat]:
    """Add the unions of Repeats that read, or else compute, the same in each turn. Sort by size."""
    joined: list[Repeat] = []
    for repeat in repeats:
        reads = repeat.columns(Op.GATHER) or set(repeat.steps)
        fitting = [r for r in joined if r.scope == repeat.scope and not reads.isdisjoint(r.steps)]
        if other := max(fitting, key=_size, default=None):
            # Its parts stay, in case it turns out to need its own results.
            steps, results = other.steps | repeat.steps, other.results + repeat.results
            joined.append(Repeat(repeat.scope, steps, results, other.chains | repeat.chains))
        joined.append(repeat)
    return sorted(joined, key=_size, reverse=True)


def _outputs(repeat: Repeat) -> set[int]:
    ends = {column[-1] for column in repeat.chains.values()}
    return ends.union(*repeat.results)


def _needs(repeat: Repeat) -> set[int]:
    return {column[0] for column in repeat.chains}.union(*repeat.inputs())


def _reached(instrs: list[Instr], roots: Iterable[int], loops: dict[int, Repeat]) -> set[int]:
    """The values that the roots depend on, where `loops` maps a value to the loop that gives it."""
    found, todo, entered = set[int](), list(roots), set[Repeat]()
    while todo:
        if (value := todo.pop()) not in found:
            found.add(value)
            if (loop := loops.get(value)) is None:
                todo += instrs[value].args
            elif loop not in entered:
                entered.add(loop)
                todo += _needs(loop)
    return found


def _chosen(instrs: list[Instr], sinks: list[int], repeats: list[Repeat]) -> list[Repeat]:
    """Pick the Repeats that need none of their own results, and replace most of their reads."""
    loops: dict[int, Repeat] = {}
    room = _MAX_OPTIONS
    for repeat in repeats:
        outputs = _outputs(repeat)
        options = sum(len(column) for column in repeat.inputs() if len(set(column)) > 1)
        fits = options <= room and outputs.isdisjoint(loops)
        if fits and outputs.isdisjoint(_reached(instrs, _needs(repeat), loops)):
            loops, room = loops | dict.fromkeys(outputs, repeat), room - options
    alive, chosen = _reached(instrs, sinks, loops), dict.fromkeys(loops.values())

    def replaces(repeat: Repeat) -> bool:
        if repeat.columns(Op.GATHER, Op.WRITE):
            reads = {value for column in repeat.columns(Op.GATHER) for value in column}
            return 2 * len(reads & alive) <= len(reads)
        # A sine and its derivative share most of their work, unless they are in different loops.
        elsewhere = alive.union(*(other.values() for other in chosen if other is not repeat))
        return elsewhere.isdisjoint(repeat.values() - _outputs(repeat))

    return list(filter(replaces, chosen))


class _Loop:
    """Emits the loop that replaces one Repeat."""

    def __init__(self, builder: Builder, repeat: Repeat) -> None:
        self.builder, self.repeat, always = builder, repeat, builder.literal(VarType.Bool, True)
        parent = always if repeat.scope < 0 else builder.value(repeat.scope)
        self.scope = builder.emit(Op.SCOPE, VarType.Bool, (always, parent), Vote.UNANIMOUS)
        self.turn = self._param(builder.literal(VarType.UInt32, 0))
        self.values: dict[Column, Value] = {}

    def _param(self, initial: Value) -> Value:
        return self.builder.inside(Op.PARAM, self.scope, initial)

    def _choice(self, options: list[Value]) -> Value:
        if len({option.index for option in options}) == 1:
            return options[0]
        return self.builder.emit(Op.CHOOSE, options[0].dtype, (self.turn, *options))

    def _value(self, column: Column) -> Value:
        if column in self.values:
            return self.values[column]
        return self._choice(list(map(self.builder.value, column)))

    def _remainder(self, a: Value, divisors: list[int]) -> Value:
        """Compute `a` modulo this turn's divisor. Dividing by a variable would be slow."""

        def choice(numbers: Iterable[int]) -> Value:
            return self._choice(list(map(a.like, numbers)))

        if all(divisor.bit_count() == 1 for divisor in divisors):
            return a._apply(Op.AND, a, choice(divisor - 1 for divisor in divisors))
        # With a reciprocal that is rounded down, the quotient may be one too small.
        quotient = a.apply(Op.MULHI, choice((2**32 - 1) // divisor for divisor in divisors))
        rest: Value = a - quotient * choice(divisors)
        return rest.apply(Op.MIN, rest - choice(divisors))

    def _step(self, instr: Instr, operands: list[Column]) -> Value:
        if (instr.op, instr.dtype) == (Op.MOD, VarType.UInt32):
            divisors = [self.builder.value(value).bits or 0 for value in operands[1]]
            if all(divisors):
                return self._remainder(self._value(operands[0]), divisors)
        args = list(map(self._value, operands))
        if instr.op is Op.WRITE:
            args[-1] &= self.scope
        return self.builder.copy(instr, args)

    def emit(self) -> dict[int, int]:
        """Emit the loop, and map each value that it replaces to the new one."""
        builder, repeat = self.builder, self.repeat
        params, nexts = [self.turn], [self.turn + 1]
        sums, tokens = dict[Column, Value](), dict[Column, Value]()
        for before, after in repeat.chains.items():
            start = builder.value(before[0])
            is_sum = repeat.steps[after][0].op is not Op.WRITE
            self.values[before] = self._param(start) if is_sum else start
            (sums if is_sum else tokens)[after] = self.values[before]
        for column, step in repeat.steps.items():
            self.values[column] = self._step(*step)
        kept = {after[-1]: param for after, param in sums.items()}
        params += sums.values()
        nexts += map(self._value, sums)
        for column in repeat.results:  # Each turn's result moves down a row of parameters.
            value = self._value(column)
            row = [self._param(value.like(0)) for _ in column]
            kept.update(zip(column, row))
            params, nexts = params + row, [*nexts, *row[1:], value]
        last = list(map(self._value, tokens))
        region = builder.region(self.scope, nexts[0] < repeat.turns, params, nexts, last)
        outputs = {old: builder.inside(Op.RESULT, region, param) for old, param in kept.items()}
        for after, token in zip(tokens, last):
            outputs[after[-1]] = builder.emit(Op.AFTER, token.dtype, (token, region))
        return {old: new.index for old, new in outputs.items()}


def roll(kernel: Kernel) -> Kernel:
    """Replace repeated code by loops. All values stay the same, bit for bit."""
    accesses = len(kernel.find(Op.GATHER, Op.WRITE))
    is_long = len(kernel.instrs) >= MIN_SAVED and accesses >= MIN_TURNS * MIN_ACCESSES
    if not is_long and count_functions(kernel.instrs) < MIN_FUNCTIONS:
        return kernel
    builder = Builder(kernel.instrs)
    sinks = kernel.sinks()
    repeats = _joined(Finder(kernel, builder).repeats())
    renamed: dict[int, int] = {}
    for repeat in _chosen(builder.instrs, sinks, repeats) if repeats else ():
        renamed |= _Loop(builder, repeat).emit()
    if not renamed:
        return kernel
    return kernel._replace(instrs=tuple(in_order(redirected(builder.instrs, renamed), sinks)))
