"""From PTX text to functions, whose instructions have their meaning looked up once."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.ptx.memory import SHARED_START
from tests.ptx.numbers import TYPES, literal
from tests.ptx.table import Address, Architecture, Fault, Meaning, meaning

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_HEADER = re.compile(
    r"(?:\.visible\s+|\.weak\s+)?\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?"
    r"([^{;]*)\{"
)
_VARIABLE = re.compile(
    r"(\.extern\s+)?\.(shared|local|const|param)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+([\w$]+)"
    r"(?:\[(\d*)\])?(?:\s*=\s*\{?([^}]*)\}?)?"
)
_LABEL = re.compile(r"([\w$]+):(?!:)\s*")
_OPERAND = re.compile(r"\{([^}]*)\}|\(([^)]*)\)|\[([^\]]*)\]|([^,\s]+)")
_ADDRESS = re.compile(r"\s*([^+\s]+)\s*(?:\+\s*(\S+))?\s*")
_JUMPS = {"bra": "bra", "bra.uni": "bra", "ret": "ret", "exit": "ret"}


class Instruction(NamedTuple):
    step: object  # Or "bra" or "ret".
    ready: object
    guard: str | None
    operands: tuple
    text: str


@dataclass
class Function:
    results: list[str]
    parameters: list[str]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    types: dict[str, np.dtype] = field(default_factory=dict)  # By register, or by its prefix.
    directives: dict[str, int] = field(default_factory=dict)

    def declare(self, declaration):
        """Gives the names in `.reg .b32 a, b<3>`."""
        space, kind, names = declaration.split(None, 2)
        if space != ".reg":
            raise Fault(f"the interpreter passes only registers to functions: {declaration}")
        names = [name.partition("<")[0].strip() for name in names.split(",")]
        stored = np.dtype(f"u{4 if kind.endswith('x2') else TYPES[kind[1:]].itemsize}")
        self.types.update(dict.fromkeys(names, TYPES["pred"] if kind == ".pred" else stored))
        return names

    def type_of(self, register):
        found = self.types.get(register)
        return self.types.get(register.rstrip("0123456789")) if found is None else found


def _operands(text):
    if "[" not in text and "{" not in text and "(" not in text:
        return tuple(text.replace(",", " ").split())
    operands = []
    for vector, arguments, address, plain in _OPERAND.findall(text):
        if "," in address:  # A tensor map with coordinates.
            operands.append(_operands(address))
        elif address:
            base, offset = _ADDRESS.fullmatch(address).groups()
            operands.append(Address(base, int(offset or "0", 0)))
        else:
            operands.append(plain or tuple((vector or arguments).replace(",", " ").split()))
    return tuple(operands)


class Module:
    """`symbols` has each variable's address within its space, and `sizes` each space's extent."""

    def __init__(self, text):
        self.text, text = text, _COMMENT.sub("", text)
        sm, specific = re.search(r"\.target\s+sm_(\d+)(a?)", text).groups()
        self.architecture = Architecture(int(sm), bool(specific))
        self.functions, self.symbols, self.opcodes = {}, {}, {}
        self.sizes = {"shared": SHARED_START, "local": 0, "const": 0, "param": 0}
        self.parameters, self.constants, self._dynamic = [], bytearray(), {}
        headers = list(_HEADER.finditer(text))
        self._statements(
            None, re.sub(r"\.(version|target|address_size).*", "", text[: headers[0].start()])
        )
        for header, end in zip(headers, [*(h.start() for h in headers[1:]), len(text)]):
            self._statements(self._function(*header.groups()), text[header.end() : end])
        alignment = max(self._dynamic.values(), default=1)
        self.sizes["shared"] += -self.sizes["shared"] % alignment
        self.symbols |= dict.fromkeys(self._dynamic, self.sizes["shared"])

    def _function(self, kind, results, name, parameters, directives):
        function = self.functions[name] = Function([], [])
        for directive, numbers in re.findall(r"\.(\w+)([\d,\s]*)", directives):
            function.directives[directive] = math.prod(map(int, re.findall(r"\d+", numbers)))
        for names, declarations in (function.results, results), (function.parameters, parameters):
            for declaration in filter(None, map(str.strip, (declarations or "").split(","))):
                if kind == "entry":
                    self.parameters.append(self._variable(declaration))
                else:
                    names += function.declare(declaration)
        return function

    def _variable(self, declaration):
        """Gives its address and its size."""
        if not (match := _VARIABLE.fullmatch(declaration)):
            raise Fault(f"the interpreter does not know the declaration {declaration:.200}")
        extern, space, alignment, kind, name, count, values = match.groups()
        alignment = int(alignment or TYPES[kind].itemsize)
        if extern:
            self._dynamic[name] = alignment
            return None
        start = self.symbols[name] = self.sizes[space] + -self.sizes[space] % alignment
        nbytes = int(count or 1) * TYPES[kind].itemsize
        self.sizes[space] = start + nbytes
        if space == "const":
            data = b"".join(literal(x.strip(), TYPES[kind]).tobytes() for x in values.split(","))
            self.constants = self.constants.ljust(start, b"\0") + data.ljust(nbytes, b"\0")
        return start, nbytes

    def _statements(self, function, text):
        for statement in text.split(";"):
            statement = statement.lstrip("{} \t\n")
            while ":" in statement and (label := _LABEL.match(statement)):
                function.labels[label[1]] = len(function.code)
                statement = statement[label.end() :].lstrip("{} \t\n")
            if not statement or statement.startswith(".pragma"):
                continue
            if statement.startswith(".reg"):
                function.declare(statement)
            elif statement[0] == ".":
                self._variable(statement.strip())
            else:
                function.code.append(self._instruction(statement))

    def _instruction(self, text):
        guard, rest = text[1:].split(None, 1) if text[0] == "@" else (None, text)
        opcode, *rest = rest.split(None, 1)
        if opcode not in self.opcodes:
            try:
                self.opcodes[opcode] = (
                    Meaning(_JUMPS[opcode], None)
                    if opcode in _JUMPS
                    else meaning(opcode, self.architecture)
                )
            except Fault as fault:
                raise Fault(f"{fault}\n    {text}") from None
        return Instruction(*self.opcodes[opcode], guard, _operands(rest[0]) if rest else (), text)
