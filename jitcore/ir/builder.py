"""Writing kernels: the Builder that passes emit into, and its Values, which have operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import ClassVar

from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.identities import surviving_operand
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.operators import Operators
from jitcore.ir.ops import Op
from jitcore.ir.semantics import compute_bits

# Looking up a member of an enumeration is slow, and these are needed for every instruction.
_LITERAL, _BOOL, _SPECIAL_FOLDS = Op.LITERAL, VarType.Bool, {Op.BROADCAST, Op.AND, Op.CAST}
_BITS, _INDEX, _LENGTH = attrgetter("bits"), attrgetter("index"), attrgetter("length")


class Value(Operators):
    """The result of an instruction. A Python number beside it takes its type.

    `length` is the number of elements in a vector, and 0 for a scalar. `bits` are those of a
    literal, and None for any other value.
    """

    __slots__ = ("bits", "builder", "dtype", "index", "instr", "length")

    # Comparisons give Values too.
    __eq__: ClassVar[Callable[[object, object], Value]]
    __ne__: ClassVar[Callable[[object, object], Value]]
    __lt__: ClassVar[Callable[[object, object], Value]]
    __le__: ClassVar[Callable[[object, object], Value]]
    __gt__: ClassVar[Callable[[object, object], Value]]
    __ge__: ClassVar[Callable[[object, object], Value]]

    def __init__(self, builder: Builder, index: int, instr: Instr) -> None:
        self.builder, self.index, self.instr = builder, index, instr
        op, self.dtype, self.length, attr, _ = instr
        self.bits: int | None = attr if op is _LITERAL else None

    def _apply(self, op: Op, *operands: Value | Number) -> Value:
        values = map(self.like, operands)
        return self.builder.map(op, _BOOL if op.comparison else self.dtype, *values)

    def like(self, operand: Value | Number) -> Value:
        """`operand`, as a literal of this value's type if it is a number."""
        return operand if isinstance(operand, Value) else self.builder.literal(self.dtype, operand)

    def apply(self, op: Op, *others: Value | Number) -> Value:
        """An element-wise op that has no operator, with this value as its first operand."""
        return self._apply(op, self, *others)

    def cast(self, dtype: VarType) -> Value:
        return self if dtype is self.dtype else self.builder.map(Op.CAST, dtype, self)

    def bitcast(self, dtype: VarType) -> Value:
        return self if dtype is self.dtype else self.builder.map(Op.BITCAST, dtype, self)

    def __getitem__(self, key: int | slice) -> Value:
        """An element of a vector, or some adjacent ones. A scalar stands for each element."""
        if not self.length:
            return self
        if isinstance(key, int):
            return self.builder.extract(self, range(self.length)[key], 0)
        chosen = range(self.length)[key]
        return self.builder.extract(self, chosen.start, len(chosen))

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(max(self.length, 1)))

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth value while the kernel is being built")


def select(condition: Value, a: Value | Number, b: Value | Number) -> Value:
    """`a` where `condition` holds, else `b`. At least one of the two must be a Value."""
    typed = a if isinstance(a, Value) else b
    assert isinstance(typed, Value)
    return typed._apply(Op.SELECT, condition, a, b)


Body = Callable[..., Sequence[Value]]


class Builder:
    """Collects instructions. Each one is folded, then deduplicated, then appended."""

    def __init__(self, instrs: Sequence[Instr] = ()) -> None:
        self.instrs = list(instrs)
        self._known = {instr: value for value, instr in enumerate(instrs)}
        self._branches: dict[tuple[object, ...], list[int]] = {}

    def value(self, index: int) -> Value:
        return Value(self, index, self.instrs[index])

    def emit(
        self,
        op: Op,
        dtype: VarType,
        args: Sequence[Value] = (),
        attr: object = None,
        length: int = 0,
    ) -> Value:
        if op.elementwise and (folded := self._fold(op, dtype, args)) is not None:
            if folded.length == length:
                return folded
            op, args, attr = Op.BROADCAST, (folded,), None
        instr = tuple.__new__(Instr, (op, dtype, length, attr, tuple(map(_INDEX, args))))
        index = len(self.instrs)
        if not op.unique:
            index = self._known.setdefault(instr, index)
        if index == len(self.instrs):
            self.instrs.append(instr)
        return Value(self, index, instr)

    def _fold(self, op: Op, dtype: VarType, args: Sequence[Value]) -> Value | None:
        bits = [*map(_BITS, args)]
        if bits.count(None) == len(bits) and op not in _SPECIAL_FOLDS:
            return None
        if op is Op.BROADCAST:
            return args[0]
        if op is Op.AND and (args[0].index == args[1].index or self._contains(args[0], args[1])):
            return args[0]
        if op is Op.CAST and dtype.is_half and args[0].instr.op is Op.SELECT:
            condition, *arms = map(self.value, args[0].instr.args)
            narrow = [self.narrowed(arm, dtype) for arm in arms]
            if narrow[0] is not None and narrow[1] is not None:
                return select(condition, narrow[0], narrow[1])
        if op.exact and None not in bits:
            known = [(arg.dtype, arg.instr.attr) for arg in args]
            return self.emit(_LITERAL, dtype, attr=compute_bits(op, dtype, known))
        position = surviving_operand(op, dtype, bits)
        return None if position is None else args[position]

    def narrowed(self, value: Value, dtype: VarType) -> Value | None:
        """The same value in a 16-bit float type, or None unless that is known to be exact."""
        if not value.dtype.is_float or value.dtype.is_half:
            return None
        if value.bits is not None:
            return (
                short if (short := value.cast(dtype)).cast(value.dtype).bits == value.bits else None
            )
        source = self.value(value.instr.args[0]) if value.instr.op is Op.CAST else value
        return source if source.dtype is dtype else None

    @staticmethod
    def _contains(conjunction: Value, term: Value) -> bool:
        return conjunction.instr.op is Op.AND and term.index in conjunction.instr.args

    def map(self, op: Op, dtype: VarType, *args: Value) -> Value:
        """An element-wise op, on vectors if any operand is one."""
        return self.emit(op, dtype, args, None, max(map(_LENGTH, args)))

    def literal(self, dtype: VarType, number: Number) -> Value:
        return self.emit(_LITERAL, dtype, (), dtype.encode(number))

    def extract(self, vector: Value, start: int, length: int) -> Value:
        return self.emit(Op.EXTRACT, vector.dtype, (vector,), start, length)

    def copy(self, instr: Instr, args: Sequence[Value]) -> Value:
        """Emit a copy of an instruction, with new operands."""
        return self.emit(instr.op, instr.dtype, args, instr.attr, instr.length)

    def region(
        self,
        scope: Value,
        again: Value,
        params: Sequence[Value],
        nexts: Sequence[Value],
        tokens: Sequence[Value] = (),
    ) -> Value:
        return self.emit(
            Op.REGION, VarType.Bool, (scope, again, *params, *nexts, *tokens), len(params)
        )

    def inside(self, op: Op, scope: Value, value: Value) -> Value:
        """Emit a PARAM or PIN for a scope, or a RESULT for a region. It has the type of `value`."""
        return self.emit(op, value.dtype, (scope, value), length=value.instr.length)

    def loop(self, enter: Value, state: Sequence[Value], body: Body) -> list[Value]:
        """A loop over scalars. `body(*state)` returns the next state and then whether to go on.

        The loop is placed where `enter` is computed, so that must depend on all per-lane inputs.
        """
        scope = self.emit(Op.SCOPE, VarType.Bool, (enter, self.literal(VarType.Bool, True)))
        params = [self.inside(Op.PARAM, scope, value) for value in state]
        *nexts, again = body(*params)
        region = self.region(scope, again, params, nexts)
        return [self.inside(Op.RESULT, region, param) for param in params]

    def rarely(
        self, condition: Value, function: Body, inputs: Sequence[Value], usual: Sequence[Value]
    ) -> list[Value]:
        """Give `function(*inputs)` where `condition` holds and `usual` elsewhere, using a branch.

        As for `loop`, `condition` must depend on the inputs.
        """
        if condition.instr.length or condition.bits is not None:
            return [select(condition, a, b) for a, b in zip(function(*inputs), usual)]
        key = (function, *(value.index for value in (condition, *inputs, *usual)))
        if key not in self._branches:

            def body(*params: Value) -> list[Value]:
                scope = self.value(params[0].instr.args[0])
                results = function(*(self.inside(Op.PIN, scope, value) for value in inputs))
                return [*results, self.literal(VarType.Bool, False)]

            self._branches[key] = [value.index for value in self.loop(condition, usual, body)]
        return [self.value(index) for index in self._branches[key]]

    def finish(self, source: Kernel) -> Kernel:
        """What was emitted, as a kernel that takes the same buffers and arguments as `source`."""
        return source._replace(instrs=tuple(self.instrs))


Rewriter = Callable[[Builder, int, Instr, list[Value]], Value | None]


def rewrite(kernel: Kernel, rewriter: Rewriter, builder: Builder | None = None) -> Kernel:
    """Copy a kernel. `rewriter(builder, value, instr, new operands)` may give a replacement."""
    builder = builder or Builder()
    values: list[Value] = []
    for index, instr in enumerate(kernel.instrs):
        args = [*map(values.__getitem__, instr.args)]
        replacement = rewriter(builder, index, instr, args)
        values.append(builder.copy(instr, args) if replacement is None else replacement)
    return builder.finish(kernel)
