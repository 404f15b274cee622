"""PTX text: registers, instructions and structured jumps."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from jitcore.ir.dtypes import VarType
from jitcore.lowering.gpu.target import Target

Operand = str | int
WARP = 32
ALL_LANES = "0xffffffff"
MAX_LOCAL_BYTES = 500 << 10  # Of 512 KiB; the assembler needs some for spills.

_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d"}


def kind(dtype: VarType) -> str:
    """The type of a value's register. An 8-bit integer is kept extended to 32 bits."""
    if dtype is VarType.Bool:
        return "pred"
    return f"b{dtype.bits if dtype.is_float else dtype.wide.bits}"


def kind_of(register: str) -> str:
    return next(name for name, prefix in _PREFIXES.items() if register.startswith(prefix))


def suffix(dtype: VarType) -> str:
    """The type that an arithmetic instruction names."""
    return f"{'s' if dtype.is_signed else dtype.kind}{dtype.bits}"


def braces(registers: Iterable[Operand]) -> str:
    return "{" + ", ".join(map(str, registers)) + "}"


def at(address: str, offset: int = 0) -> str:
    return f"[{address}+{offset}]" if offset else f"[{address}]"


class Assembly:
    """The body of one kernel."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.shared_bytes = self._local_bytes = 0
        self._lines: list[str] = []
        self._declarations: list[str] = []
        self._globals: list[str] = []
        self._functions: dict[tuple[object, ...], str] = {}
        self._counts: Counter[str] = Counter()

    def _fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def register(self, kind: str) -> str:
        return self._fresh(_PREFIXES[kind])

    def do(self, name: str, *operands: Operand, when: str | None = None) -> None:
        """Append an instruction, under the predicate `when` (or "!predicate")."""
        guard = f"@{when} " if when else ""
        self._lines.append(f"    {guard}{name} {', '.join(map(str, operands))};")

    def make(self, kind: str, name: str, *operands: Operand, when: str | None = None) -> str:
        """Append an instruction that writes a new register, which is 0 where `when` is false."""
        result = self.copy(0, kind) if when else self.register(kind)
        self.do(name, result, *operands, when=when)
        return result

    def make_many(
        self, kind: str, count: int, name: str, *operands: Operand, when: str | None = None
    ) -> list[str]:
        """Like `make`, for an instruction that writes a vector of registers."""
        results = [self.copy(0, kind) if when else self.register(kind) for _ in range(count)]
        self.do(name, braces(results), *operands, when=when)
        return results

    def copy(self, source: Operand, kind: str | None = None) -> str:
        kind = kind or kind_of(str(source))
        return self.make(kind, f"mov.{kind}", source)

    def assign(self, register: str, source: Operand, when: str | None = None) -> None:
        self.do(f"mov.{kind_of(register)}", register, source, when=when)

    def u32(self, name: str, *operands: Operand) -> str:
        """Index arithmetic."""
        logical = name in ("and", "or", "xor", "shl")
        return self.make("b32", f"{name}.{'b32' if logical else 'u32'}", *operands)

    def divide(self, index: str, divisor: int) -> str:
        """Division by a constant, which the assembler would do as slowly as any other."""
        if divisor.bit_count() == 1:
            return self.u32("shr", index, divisor.bit_length() - 1)
        # A reciprocal of 64 bits, rounded up, is exact for all dividends of 32.
        wide, reciprocal = self.make("b64", "cvt.u64.u32", index), hex(2**64 // divisor + 1)
        return self.make("b32", "cvt.u32.u64", self.make("b64", "mul.hi.u64", wide, reciprocal))

    def remainder(self, index: str, divisor: int) -> str:
        if divisor.bit_count() == 1:
            return self.u32("and", index, divisor - 1)
        return self.u32("sub", index, self.u32("mul.lo", self.divide(index, divisor), divisor))

    def test(self, relation: str, a: Operand, b: Operand, also: str | None = None) -> str:
        """A comparison of indices, and with another predicate if given."""
        if also:
            return self.make("pred", f"setp.{relation}.and.u32", a, b, also)
        return self.make("pred", f"setp.{relation}.u32", a, b)

    def element(self, base: str, index: Operand, itemsize: int) -> str:
        """The address of an element in global or local memory."""
        # The assembler makes one instruction of these two, and four of a `mad.wide`.
        return self.make("b64", "add.s64", base, self.make("b64", "mul.wide.u32", index, itemsize))

    def select(self, condition: str, a: str, b: Operand) -> str:
        kind = kind_of(a)
        if kind != "pred":
            return self.make(kind, f"selp.{kind}", a, b, condition)
        result = self.copy(b, kind)
        self.assign(result, a, when=condition)
        return result

    def to_words(self, register: str) -> list[str]:
        """A value as 32-bit registers, which is what moves between threads."""
        kind = kind_of(register)
        if kind == "b64":
            return self.make_many("b32", 2, "mov.b64", register)
        if kind == "pred":
            return [self.make("b32", "selp.b32", 1, 0, register)]
        return [register if kind == "b32" else self.make("b32", "cvt.u32.u16", register)]

    def from_words(self, kind: str, words: list[str]) -> str:
        if kind == "b64":
            return self.make(kind, "mov.b64", braces(words))
        if kind == "pred":
            return self.test("ne", words[0], 0)
        return words[0] if kind == "b32" else self.make(kind, "cvt.u16.u32", words[0])

    def shuffle(self, mode: str, register: str, lane: Operand, among: str = ALL_LANES) -> str:
        """The value that another thread of the warp holds."""
        bound = 0 if mode == "up" else WARP - 1
        name, words = f"shfl.sync.{mode}.b32", self.to_words(register)
        moved = [self.make("b32", name, word, lane, bound, among) for word in words]
        return self.from_words(kind_of(register), moved)

    def sync_warp(self) -> None:
        self.do("bar.warp.sync", ALL_LANES)

    def sync_block(self) -> None:
        self.do("bar.sync", 0)

    def label(self, unrolled: bool = True) -> str:
        """A new label, here. `unrolled` leaves the assembler free to unroll the loop it heads."""
        name = self._fresh("L")
        self._lines += [f"{name}:", *['    .pragma "nounroll";'] * (not unrolled)]
        return name

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        end = self._fresh("L")
        self.do("bra", end, when=f"!{condition}")
        yield
        self._lines.append(f"{end}:")

    @contextlib.contextmanager
    def count(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[str]:
        """A loop that is not unrolled. Gives its counter."""
        counter = self.copy(start, "b32")
        sure = isinstance(start, int) and isinstance(stop, int) and start < stop
        with contextlib.nullcontext() if sure else self.only_if(self.test("lt", counter, stop)):
            head = self.label(unrolled=False)
            yield counter
            self.do("add.u32", counter, counter, step)
            self.do("bra", head, when=self.test("lt", counter, stop))

    def call(
        self, body: Callable[..., None], settings: tuple[object, ...], args: Sequence[str]
    ) -> None:
        """Call the function that `body(*settings, *args)` writes. It sees no other registers."""
        kinds = list(map(kind_of, args))
        if (key := (body, *settings, *kinds)) not in self._functions:
            outside, self._lines = self._lines, []
            params = [f"{_PREFIXES[kind]}_in{i}" for i, kind in enumerate(kinds)]
            body(*settings, *params)
            name = self._functions[key] = self._fresh("function")
            declared = ", ".join(f".reg .{kind} {param}" for kind, param in zip(kinds, params))
            self._globals += [f".func {name}({declared})", *self._body([])]
            self._lines = outside
        self.do("call", self._functions[key], f"({', '.join(args)})")

    def reserve_shared(self, nbytes: int) -> str:
        """The address of new shared memory, aligned for matrix loads."""
        address = self.u32("add", self.copy("shared", "b32"), self.shared_bytes)
        self.shared_bytes += -(-nbytes // 128) * 128
        return address

    def reserve_local(self, nbytes: int) -> str:
        """The name of new memory that each thread has to itself."""
        self._local_bytes += nbytes
        if self._local_bytes > MAX_LOCAL_BYTES:
            raise MemoryError(
                f"a GPU thread has {MAX_LOCAL_BYTES} bytes of local memory, and this kernel needs "
                "more. Use smaller local arrays, or evaluate in between"
            )
        name = self._fresh("local")
        self._declarations.append(f"    .local .align 16 .b8 {name}[{nbytes}];")
        return name

    def constants(self, bits: int, numbers: Sequence[int | None]) -> str:
        """The name of a table in constant memory."""
        name = self._fresh("table")
        self._globals.append(
            f".const .b{bits} {name}[{len(numbers)}] = {braces(map(str, numbers))};"
        )
        return name

    def _body(self, declarations: list[str]) -> list[str]:
        registers = [
            f"    .reg .{kind} {prefix}<{self._counts[prefix] + 1}>;"
            for kind, prefix in _PREFIXES.items()
        ]
        return ["{", *registers, *declarations, *self._lines, "    ret;", "}"]

    def text(self, parameter_bytes: int, directives: list[str]) -> str:
        header = [
            ".version {}.{}".format(*self.target.ptx),
            f".target {self.target.architecture}",
            ".address_size 64",
            ".extern .shared .align 1024 .b8 shared[];",
            *self._globals,
            f".visible .entry kernel(.param .align 8 .b8 words[{parameter_bytes}])",
        ]
        return "\n".join([*header, *directives, *self._body(self._declarations), ""])
