"""Writing LLVM text: typed registers, instructions and basic blocks."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

SIZES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8, "ptr": 8}
"""The bytes in an element of each kind."""

_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'


def type_name(kind: str, width: int) -> str:
    return f"<{width} x {kind}>" if width else kind


class Reg:
    """A register or a constant: `width` elements of one `kind`, or a scalar if `width` is 0.

    The operators are those of integers. A scalar or a Python number beside a vector is repeated.
    """

    __slots__ = ("code", "kind", "name", "type", "width")

    def __init__(self, code: Function, kind: str, width: int, name: str) -> None:
        self.code, self.kind, self.width, self.name = code, kind, width, name
        self.type = f"<{width} x {kind}>" if width else kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        return (f"v{self.width}" if self.width else "") + _SUFFIXES.get(self.kind, self.kind)

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"

    def __add__(self, other: Operand) -> Reg:
        return self if other == 0 else self.op("add", other)

    def __sub__(self, other: Operand) -> Reg:
        return self.op("sub", other)

    def __mul__(self, other: Operand) -> Reg:
        return self if other == 1 else self.op("mul", other)

    def __and__(self, other: Operand) -> Reg:
        return self.op("and", other)

    def __or__(self, other: Operand) -> Reg:
        return self.op("or", other)

    def like(self, other: Operand) -> Reg:
        return other if isinstance(other, Reg) else self.code.constant(self.kind, other)

    def splat(self, width: int) -> Reg:
        """A scalar in each of `width` elements. A vector stays as it is."""
        if self.width or not width:
            return self
        if self.is_constant:
            return Reg(self.code, self.kind, width, f"splat ({self})")
        if self.kind == "i1":  # LLVM would spread it by way of bytes and words.
            return self.to("sext", "i32").splat(width).test("slt", 0)
        one = self.code.assign(
            self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0"
        )
        spread = f"shufflevector {one}, {one.type} poison, <{width} x i32> zeroinitializer"
        return self.code.assign(self.kind, width, spread)

    def _matched(self, *others: Operand) -> list[Reg]:
        regs = [self, *map(self.like, others)]
        for reg in regs:
            if reg.width != self.width:
                return [x.splat(reg.width or self.width) for x in regs]
        return regs

    def op(self, opcode: str, other: Operand) -> Reg:
        a, b = self._matched(other)
        return self.code.assign(a.kind, a.width, f"{opcode} {a}, {b.name}")

    def test(self, predicate: str, other: Operand) -> Reg:
        a, b = self._matched(other)
        opcode = "icmp" if a.kind[0] == "i" else "fcmp"
        return self.code.assign("i1", a.width, f"{opcode} {predicate} {a}, {b.name}")

    def select(self, chosen: Reg, otherwise: Operand) -> Reg:
        condition, a, b = self._matched(chosen, chosen.like(otherwise))
        return self.code.assign(a.kind, a.width, f"select {condition}, {a}, {b}")

    def to(self, opcode: str, kind: str) -> Reg:
        """Convert each element, unless it is of that kind already."""
        if kind == self.kind:
            return self
        return self.code.assign(
            kind, self.width, f"{opcode} {self} to {type_name(kind, self.width)}"
        )

    def resized(self, kind: str) -> Reg:
        """A float or an unsigned integer, as one of another size."""
        if kind[0] != "i":
            return self.to("fpext" if kind == "double" else "fptrunc", kind)
        return self.to("zext" if int(kind[1:]) > int(self.kind[1:]) else "trunc", kind)

    def reinterpreted(self, kind: str, width: int) -> Reg:
        return self.code.assign(kind, width, f"bitcast {self} to {type_name(kind, width)}")

    def intrinsic(self, name: str, *others: Operand, flags: Sequence[Reg] = ()) -> Reg:
        """An element-wise intrinsic, whose operands and result all have one type."""
        first, *rest = self._matched(*others)
        function = f"llvm.{name}.{first.suffix}"
        return self.code.call(first.kind, first.width, function, first, *rest, *flags)

    def element(self, position: Reg | int) -> Reg:
        if not self.width:
            return self
        return self.code.assign(self.kind, 0, f"extractelement {self}, {self.code.index(position)}")

    def shuffle(self, other: Reg, positions: Sequence[int]) -> Reg:
        """The elements at these positions, where those of `other` follow this vector's."""
        chosen = self.code.sequence(positions)
        return self.code.assign(self.kind, chosen.width, f"shufflevector {self}, {other}, {chosen}")

    def at(self, kind: str, index: Reg | int) -> Reg:
        """The address that lies `index` elements past this one."""
        index = self.code.index(index)
        return self.code.assign(
            "ptr", self.width or index.width, f"getelementptr {kind}, {self}, {index}"
        )


Operand = Reg | int | float


class Function:
    """The text of one function, and of the functions that it calls."""

    def __init__(self, caller: Function | None = None) -> None:
        self.lines = ["entry:"]
        self.block = "entry"
        self.nesting: dict[str, int] = {}  # How far an AND or an OR is from any other instruction.
        self._numbers = itertools.count()
        self._declarations: dict[str, str] = caller._declarations if caller else {}
        self._helpers: dict[str, str] = caller._helpers if caller else {}

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def fresh(self, kind: str, width: int) -> Reg:
        return Reg(self, kind, width, f"%r{next(self._numbers)}")

    def assign(self, kind: str, width: int, text: str) -> Reg:
        reg = Reg(self, kind, width, f"%r{next(self._numbers)}")
        self.lines.append(f"  {reg.name} = {text}")
        return reg

    def constant(self, kind: str, number: float) -> Reg:
        if kind[0] == "i":
            return Reg(self, kind, 0, str(int(number)))
        return Reg(self, kind, 0, "0x" + struct.pack(">d", number).hex())

    def index(self, position: Reg | int) -> Reg:
        return position if isinstance(position, Reg) else self.constant("i64", position)

    def sequence(self, numbers: Sequence[int]) -> Reg:
        return Reg(self, "i32", len(numbers), f"<{', '.join(f'i32 {n}' for n in numbers)}>")

    def declare(self, result: str, function: str, params: Sequence[str]) -> None:
        self._declarations[function] = f"declare {result} @{function}({', '.join(params)})"

    def call(self, kind: str, width: int, function: str, *args: Reg) -> Reg:
        result = type_name(kind, width)
        self.declare(result, function, [arg.type for arg in args])
        return self.assign(kind, width, f"call {result} @{function}({', '.join(map(str, args))})")

    def call_void(self, function: str, *args: Reg) -> None:
        self.declare("void", function, [arg.type for arg in args])
        self.line(f"call void @{function}({', '.join(map(str, args))})")

    def _definition(self, params: Sequence[Reg]) -> str:
        return "\n".join([f"({', '.join(map(str, params))}) nounwind {{", *self.lines, "}"])

    def module(self, name: str, params: Sequence[Reg]) -> str:
        helpers = [f"define internal void @{name}{text}" for text, name in self._helpers.items()]
        parts = [f"define void @{name}{self._definition(params)}", *helpers]
        return "\n\n".join([*parts, "\n".join(self._declarations.values())]) + "\n"

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> str:
        """End the block, and return its name."""
        self.line(f"br label %{label}")
        return self.block

    def fork(self, condition: Reg, then: str, otherwise: str, rare: bool = False) -> str:
        self.line(f"br {condition}, label %{then}, label %{otherwise}{_UNLIKELY if rare else ''}")
        return self.block

    @contextmanager
    def when(self, condition: Reg, rare: bool = False) -> Iterator[None]:
        then, after = self.label(), self.label()
        self.fork(condition, then, after, rare)
        self.start(then)
        yield
        self.jump(after)
        self.start(after)
