"""Writing the lower level: the program of one thread, as instructions that run in their order.

It has the Values and the element-wise ops of a kernel, and adds pointers, variables, structured
jumps, and what the threads of a warp or a block do together. A value never changes, and is known up
to the end of the branch or loop that computes it. A vector is several registers on a GPU, and one
SIMD register or more on a CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import Number, Symbol, VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes.decomposition import Decomposer, Supports
from jitcore.lowering.pointers import Pointer, Space, Touch

U32 = VarType.UInt32
Index = Value | int
_DIVISIONS = Op.MOD, Op.FLOORDIV


class Flow(NamedTuple):
    """The attribute of an IF or a LOOP."""

    together: Vote  # The threads that all take the same way. Only those may meet at a barrier.
    rare: bool = False
    unrolled: bool = False  # Whether the assembler is free to unroll it.


class Shuffle(Symbol):
    """Whose value a lane gets. Where there is no such lane, it keeps its own."""

    FROM = 0  # That of the lane with the given number.
    UP = 1  # That of the lane so many below it.
    DOWN = 2
    XOR = 3


@dataclass(frozen=True, eq=False)
class Function:
    """The attribute of an INVOKE: the body of a function, and how it accesses shared memory."""

    instrs: list[Instr]
    touches: tuple[Touch, ...]


class Variable:
    """A register that can be set again, which is how a value leaves a branch or a loop."""

    def __init__(self, code: Code, declared: Value, initial: Value | None = None) -> None:
        self.code, self.declared = code, declared
        self._latest = code.effects, initial  # It holds until the next jump or other effect.

    @property
    def value(self) -> Value:
        declared, (effects, latest) = self.declared, self._latest
        if latest is None or effects != self.code.effects:
            latest = self.code.emit(Op.GET, declared.dtype, (declared,), None, declared.length)
        return latest

    @value.setter
    def value(self, value: Value) -> None:
        code, declared = self.code, self.declared
        assert value.dtype is declared.dtype, f"setting {declared.dtype} to {value.dtype}"
        value = code.splat(value, declared.length)
        code.emit(Op.SET, value.dtype, (declared, value), None, declared.length)
        self._latest = code.effects, value


class Code(Decomposer):
    """A program while it is being written. Ops that the target lacks are expanded on the way."""

    def __init__(self, supports: Supports) -> None:
        super().__init__(supports)
        self.effects = 0
        self._functions: dict[Hashable, Function] = {}

    def _fold(self, op: Op, dtype: VarType, args: Sequence[Value]) -> Value | None:
        divisor = args[1].bits if op in _DIVISIONS and dtype.kind == "u" else None
        if divisor and divisor.bit_count() == 1:
            return args[0] & divisor - 1 if op is Op.MOD else args[0] >> divisor.bit_length() - 1
        return super()._fold(op, dtype, args)

    def index(self, number: Index) -> Value:
        """A value as it is, or a number as a UInt32."""
        return number if isinstance(number, Value) else self.literal(U32, number)

    def full(self, dtype: VarType, length: int, number: Number = 0) -> Value:
        """A vector of one number."""
        return self.splat(self.literal(dtype, number), length)

    def splat(self, value: Value, length: int) -> Value:
        """A scalar as every element of a vector."""
        return self.emit(Op.BROADCAST, value.dtype, (value,), None, length)

    def pack(self, parts: Sequence[Value]) -> Value:
        """The vector of these scalars and vectors, one after the other."""
        if len(parts) == 1 and parts[0].length:
            return parts[0]
        length = sum([part.instr.length or 1 for part in parts])
        return self.emit(Op.PACK, parts[0].dtype, parts, None, length)

    def extract(self, vector: Value, start: int, length: int) -> Value:
        op, _, whole, attr, args = vector.instr
        if length == whole:
            return vector
        if op is Op.EXTRACT:
            return self.extract(self.value(args[0]), attr + start, length)
        if op in (Op.PACK, Op.BROADCAST):
            first = start
            for part in map(self.value, args):
                size = part.length or (1 if op is Op.PACK else whole)
                if 0 <= first <= size - max(length, 1):
                    found = self.extract(part, first, length) if part.length else part
                    return self.splat(found, length)
                first -= size
        return super().extract(vector, start, length)

    def regroup(self, value: Value, dtype: VarType) -> Value:
        """The bytes of a value as a vector of another type."""
        length = max(value.length, 1) * value.dtype.itemsize // dtype.itemsize
        if value.instr.op is Op.REGROUP:
            value = self.value(value.instr.args[0])
        if (value.dtype, value.length) == (dtype, length):
            return value
        return self.emit(Op.REGROUP, dtype, (value,), None, length)

    def word(self, position: Index, dtype: VarType = VarType.UInt64) -> Value:
        """One of the 64-bit words that the launch passes, or its low bytes."""
        return self.emit(Op.WORD, dtype, (self.index(position),))

    def pointer(self, position: Index, dtype: VarType, space: Space = Space.GLOBAL) -> Pointer:
        """A word that is an address."""
        return Pointer(self.emit(Op.BUFFER, VarType.UInt64, (self.index(position),)), dtype, space)

    def private(self, dtype: VarType, count: int) -> Pointer:
        """New memory that only this thread reaches."""
        address = self.emit(Op.PRIVATE, VarType.UInt64, (), count * dtype.itemsize)
        return Pointer(address, dtype, Space.PRIVATE)

    def table(self, dtype: VarType, bits: Sequence[int]) -> Pointer:
        """A table in constant memory, given the bits of its entries."""
        address = self.emit(Op.TABLE, VarType.UInt64, (), (dtype, tuple(bits)))
        return Pointer(address, dtype, Space.CONSTANT)

    def variable(self, initial: Index) -> Variable:
        initial = self.index(initial)
        declared = self.emit(Op.VARIABLE, initial.dtype, (initial,), None, initial.length)
        return Variable(self, declared, initial)

    def effect(self, op: Op, args: Sequence[Value] = (), attr: object = None) -> None:
        """An instruction without a result."""
        self.effects += 1
        self.emit(op, VarType.Bool, args, attr)

    def restart(self) -> None:
        """Drop all instructions."""
        self.instrs, self._known = [], {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget the values of the `with` block at its end, so that later code computes them
        again."""
        outside = len(self._known)
        yield
        while len(self._known) > outside:
            self._known.popitem()

    @contextlib.contextmanager
    def when(
        self, condition: Value, together: Vote = Vote.THREAD, rare: bool = False
    ) -> Iterator[None]:
        """What is written in the block runs only if the condition holds."""
        if condition.bits == 1:
            yield
            return
        self.effect(Op.IF, (condition,), Flow(together, rare))
        with self.scope():
            yield
        self.effect(Op.END)

    def either(
        self, condition: Value, then: Arm, otherwise: Arm, together: Vote = Vote.THREAD
    ) -> list[Value]:
        """Write a branch with two arms, and give the results of the one that runs."""
        if condition.bits is not None:
            return list((then if condition.bits else otherwise)() or ())
        results: list[Variable] = []
        for op, arm in (Op.IF, then), (Op.ELSE, otherwise):
            self.effect(op, (condition,) * (op is Op.IF), Flow(together))
            with self.scope():
                for position, value in enumerate(arm() or ()):
                    if op is Op.IF:  # Without an initial value, it needs no place before the IF.
                        declared = self.emit(Op.VARIABLE, value.dtype, (), None, value.length)
                        results.append(Variable(self, declared))
                    results[position].value = value
        self.effect(Op.END)
        return [result.value for result in results]

    @contextlib.contextmanager
    def repeat(
        self, together: Vote = Vote.THREAD, unrolled: bool = False
    ) -> Iterator[Callable[[Value], None]]:
        """A loop that runs at least once. Gives the function to tell whether it goes on."""
        again: list[Value] = []
        self.effect(Op.LOOP, (), Flow(together, unrolled=unrolled))
        with self.scope():
            yield again.append
        self.effect(Op.END, again)

    @contextlib.contextmanager
    def count(
        self, start: Index, stop: Index, step: Index = 1, together: Vote | None = None
    ) -> Iterator[Value]:
        """A loop over `range(start, stop, step)`. With numbers alone, a block takes it together."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            together = together or Vote.BLOCK
            if start < stop <= start + step:
                yield self.index(start)
                return
        typed = next((x for x in (start, stop, step) if isinstance(x, Value)), self.index(0))
        counter, together = self.variable(first := typed.like(start)), together or Vote.THREAD
        with self.when(first < stop, together), self.repeat(together) as again:
            yield (current := counter.value)
            counter.value = following = current + step
            again(following < stop)

    def call(self, body: Callable[..., None], *args: Hashable) -> None:
        """`body(code, *args)` as a function, which is compiled once however often it is called.

        It sees no values but the Values and Pointers among the arguments.
        """

        def signature(arg: Hashable) -> Hashable:
            if isinstance(arg, Pointer):
                return arg.dtype, arg.space, arg.offset, arg.area
            return (arg.dtype, arg.length) if isinstance(arg, Value) else arg

        def parameter(arg: Hashable) -> Hashable:
            if isinstance(arg, Pointer):
                return replace(arg, address=self._parameter(arg.address))
            return self._parameter(arg) if isinstance(arg, Value) else arg

        if (key := (body, *map(signature, args))) not in self._functions:
            outside, self.instrs, self._known = (self.instrs, self._known), [], {}
            body(self, *map(parameter, args))
            touched = {touch for instr in self.instrs for touch in touches(instr)}
            self._functions[key] = Function(without_dead(self.instrs), tuple(touched))
            self.instrs, self._known = outside
        values = [arg.address if isinstance(arg, Pointer) else arg for arg in args]
        self.effect(Op.INVOKE, [x for x in values if isinstance(x, Value)], self._functions[key])

    def _parameter(self, like: Value) -> Value:
        return self.emit(Op.PARAMETER, like.dtype, (), None, like.length)


Arm = Callable[[], Sequence[Value] | None]


def touches(instr: Instr) -> tuple[Touch, ...]:
    """How an instruction accesses shared memory."""
    return getattr(instr.attr, "touches", ())


def rearranged(instrs: Sequence[Instr], order: Sequence[int | Instr]) -> list[Instr]:
    """The instructions at these positions, with new ones that have no operands in between."""
    renamed = {old: new for new, old in enumerate(order) if isinstance(old, int)}
    chosen = (instrs[old] if isinstance(old, int) else old for old in order)
    new, rename = tuple.__new__, renamed.__getitem__
    return [new(Instr, (*instr[:4], tuple(map(rename, instr.args)))) for instr in chosen]


def without_dead(instrs: Sequence[Instr]) -> list[Instr]:
    """The instructions that have an effect, and those whose values they need."""
    setter = Op.SET
    read = {arg for instr in instrs for arg in instr.args[instr.op is setter :]}
    live = [op.sink and (op is not setter or args[0] in read) for op, _, _, _, args in instrs]
    for value in reversed(range(len(instrs))):
        if live[value]:
            for arg in instrs[value].args:
                live[arg] = True
    return rearranged(instrs, [value for value, is_live in enumerate(live) if is_live])
