"""PTX text: registers and instructions.

A value is a list of registers. A vector of 16-bit elements has two in each, and an 8-bit integer is
kept extended to 32 bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from jitcore.ir.dtypes import VarType
from jitcore.lowering.gpu.target import Target

Operand = str | int
Registers = list[str]

PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d"}
_KINDS = {prefix: name for name, prefix in PREFIXES.items()}


def kind(dtype: VarType) -> str:
    """The type of a scalar's register."""
    return "pred" if dtype is VarType.Bool else f"b{dtype.bits if dtype.bits > 8 else 32}"


def kind_of(register: str) -> str:
    """The type of a register. An operand that is a number is a 32-bit integer."""
    return _KINDS.get(register[:2], "b32")


def suffix(dtype: VarType) -> str:
    """The type that an arithmetic instruction names."""
    letter = "s" if dtype.is_signed else "bf" if dtype is VarType.BFloat16 else dtype.kind
    return f"{letter}{dtype.bits}"


def braces(registers: Iterable[Operand]) -> str:
    return "{" + ", ".join(map(str, registers)) + "}"


class Assembly:
    """The lines of a kernel, and its declarations."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self._counts: Counter[str] = Counter()

    def fresh(self, prefix: str) -> str:
        number = self._counts[prefix]
        self._counts[prefix] = number + 1
        return f"{prefix}{number}"

    def register(self, kind: str) -> str:
        return self.fresh(PREFIXES[kind])

    def registers(self, dtype: VarType, length: int) -> Registers:
        """New registers for a value."""
        if length and dtype.bits == 16:
            return [self.register("b32") for _ in range(0, length, 2)]
        return [self.register(kind(dtype)) for _ in range(max(length, 1))]

    def do(self, name: str, *operands: Operand, when: str | None = None) -> None:
        """Append an instruction, under the predicate `when` (or "!predicate")."""
        guard = f"@{when} " if when else ""
        self.lines.append(f"    {guard}{name} {', '.join(map(str, operands))};")

    def make(self, kind: str, name: str, *operands: Operand) -> str:
        """Append an instruction that writes a new register."""
        self.do(name, result := self.register(kind), *operands)
        return result

    def assign(self, register: str, source: Operand, when: str | None = None) -> None:
        self.do(f"mov.{kind_of(register)}", register, source, when=when)

    def copy(self, source: Operand, kind: str | None = None) -> str:
        kind = kind or kind_of(str(source))
        return self.make(kind, f"mov.{kind}", source)

    def select(self, condition: str, a: str, b: Operand) -> str:
        if (kind := kind_of(a)) != "pred":
            return self.make(kind, f"selp.{kind}", a, b, condition)
        self.assign(result := self.copy(b, kind), a, when=condition)
        return result

    def split(self, register: str, kind: str) -> Registers:
        """The low and the high half of a register."""
        halves = [self.register(kind), self.register(kind)]
        source = register if register[0] == "%" else self.copy(register)
        self.do(f"mov.{kind_of(register)}", braces(halves), source)
        return halves

    def join(self, kind: str, low: str, high: str) -> str:
        return self.make(kind, f"mov.{kind}", braces((low, high)))

    def elements(self, registers: Registers, dtype: VarType, length: int) -> Registers:
        """One register for each element of a value."""
        if not length or dtype.bits != 16:
            return registers
        return [half for pair in registers for half in self.split(pair, "b16")][:length]

    def packed(self, elements: Sequence[str], dtype: VarType) -> Registers:
        """The registers of a vector with these elements."""
        if dtype.bits != 16:
            return list(elements)
        pairs = list(zip(elements[::2], [*elements[1::2], elements[-1]]))
        joined = {pair: self.join("b32", *pair) for pair in dict.fromkeys(pairs)}
        return [joined[pair] for pair in pairs]

    def to_words(self, register: str) -> Registers:
        """A register as 32-bit ones, which is what moves between threads."""
        kind = kind_of(register)
        if kind == "b64":
            return self.split(register, "b32")
        if kind == "pred":
            return [self.make("b32", "selp.b32", 1, 0, register)]
        return [register if kind == "b32" else self.make("b32", "cvt.u32.u16", register)]

    def from_words(self, kind: str, words: Sequence[str]) -> str:
        if kind == "b64":
            return self.join(kind, *words)
        if kind == "pred":
            return self.make(kind, "setp.ne.u32", words[0], 0)
        return words[0] if kind == "b32" else self.make(kind, "cvt.u16.u32", words[0])

    def hide(self, register: str) -> str:
        """A copy, of whose bits the assembler knows none unless it is a predicate.

        Grids have one dimension, so `%ctaid.y` is a zero that it does not know.
        """
        if (kind := kind_of(register)) == "pred":
            return register
        zero = self.make("b32", "neg.s32", self.copy("%ctaid.y", "b32"))
        return self.make(kind, f"xor.{kind}", register, self.from_words(kind, [zero, zero]))

    def body(self, declarations: Sequence[str] = ()) -> list[str]:
        registers = [
            f"    .reg .{kind} {prefix}<{self._counts[prefix] + 1}>;"
            for kind, prefix in PREFIXES.items()
        ]
        return ["{", *registers, *declarations, *self.lines, "    ret;", "}"]
