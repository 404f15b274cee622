"""The names on some lines of code, which bound the state that these lines can read and write."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Container, Iterator
from importlib.util import resolve_name
from types import CodeType
from typing import NamedTuple

from jitcore.freezing.purity import REFLECTIVE_NAMES
from jitcore.trees.kinds import remembered

_ATTRIBUTES = "_ATTR", "LOAD_METHOD", "IMPORT_FROM"
_VARIABLES = "_GLOBAL", "_DEREF", "_CLASSDEREF", "_GLOBALS", "LOAD_NAME"
PROBES = {"getattr", "hasattr"}
COMPARISONS = {"==", "format", "repr", "str"}
"""The variables of code that may compare or describe objects, which a type in C does unseen."""


class _Mention(NamedTuple):
    line: int | None
    sort: str  # The set of a `Usage` that it goes into.
    name: str
    follower: str | None = None  # The attribute that is taken of its value right away.


def _probed(steps: list[dis.Instruction]) -> str | None:
    """The name, if these instructions are the arguments `(x.y, "name")` or `(x.y, "name", z)`."""
    rest = [*itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps[1:])]
    for count, call in enumerate(rest[1:3], 2):
        if call.opname in ("PRECALL", "CALL") and call.arg == count:
            loads = steps[0], *rest[: count - 1]
            if all(s.opname.count("LOAD_") == 1 and s.opname != "LOAD_ATTR" for s in loads):
                is_name = rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)
                return rest[0].argval if is_name else None
    return None


@remembered
def _mentions(code: CodeType, _lines: bytes) -> list[_Mention]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    assigns_by_name = "__setattr__" in code.co_names or "__delattr__" in code.co_names
    found = []
    for position, (step, after) in enumerate(itertools.pairwise(steps)):
        line, name = step.positions and step.positions.lineno, step.argval
        if step.opname == "IMPORT_NAME":
            found.append(_Mention(line, "imports", "." * steps[position - 2].argval + name))
        elif step.opname.endswith(_ATTRIBUTES + _VARIABLES):
            sort = "attributes" if step.opname.endswith(_ATTRIBUTES) else "variables"
            follows = after.opname.endswith(_ATTRIBUTES[:2]) and "LOAD" in step.opname
            found.append(_Mention(line, sort, name, after.argval if follows else None))
            if sort == "variables" and name in PROBES:
                probed = _probed(steps[position + 1 :])
                found.append(_Mention(line, "attributes" if probed else "probes", probed or name))
        elif step.opname.startswith(("FORMAT_", "CONVERT_VALUE")):
            found.append(_Mention(line, "variables", "format"))
        elif step.argrepr.endswith(("==", "!=", "==)", "!=)")) and step.opname == "COMPARE_OP":
            if not steps[position - 1].opname.endswith(("_CONST", "_INT")):
                found.append(_Mention(line, "variables", "=="))
        elif step.opname == "MATCH_CLASS":
            found.append(_Mention(line, "attributes", "__dict__"))
        elif step.opname == "LOAD_CONST" and assigns_by_name and isinstance(name, str):
            found.append(_Mention(line, "attributes", name))
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def imported(code: CodeType, package: str | None) -> dict[str, list[str]]:
    """For each import statement, the absolute names of its module and of the packages around it."""
    found = {}
    for each in nested(code):
        for _, sort, name, _ in _mentions(each, each.co_linetable):
            if sort == "imports" and (package or name[0] != "."):
                full = resolve_name(name, package)
                found[name] = [full.rsplit(".", i)[0] for i in range(full.count(".") + 1)]
    return found


class Usage:
    """What some code uses: all that it might, if this is a `forecast`, or else all that it did."""

    def __init__(self, forecast: bool = False) -> None:
        self.forecast = forecast
        # Code goes by its id, since its hash is slow. Holding it keeps the id from being reused.
        self.codes: dict[int, CodeType] = {}
        self.variables: set[str] = set()
        self.attributes: set[str] = set()
        self.imports: set[str] = set()
        self.probes: set[str] = set()  # The PROBES that are given a name that is computed.
        self.chains: dict[str, set[str | None]] = {}  # The followers of `name` and of `.name`.
        self.reflective = False  # Whether it may also reach attributes that it does not name.
        self.walked: set[type] = set()  # Classes whose instances were searched for arrays,
        self.mapped: set[type] = set()  # and those of which all attributes were read.

    def size(self) -> int:
        return len(self.codes) + self.reflective

    def add(self, code: CodeType, lines: Container[int] | None = None) -> None:
        """Count some lines of a function, or all."""
        self.codes[id(code)] = code
        for line, sort, name, follower in _mentions(code, code.co_linetable):
            if lines is None or not line or line in lines:
                getattr(self, sort).add(name)
                chain = f".{name}" if sort == "attributes" else name
                self.chains.setdefault(chain, set()).add(follower)
                self.reflective |= sort == "attributes" and name in REFLECTIVE_NAMES

    def expect(self, code: CodeType) -> None:
        """Have a forecast count a function."""
        if self.forecast and id(code) not in self.codes:
            for each in nested(code):
                self.add(each)

    def followers(self, name: str | None) -> set[str]:
        """The attributes that may be taken of whatever goes by `name`, or by `.name`."""
        found = set(self.chains.get(name or "", ()))
        if None in found or not found or (self.reflective and f"{name}"[0] == "."):
            return self.attributes
        return {follower for follower in found if follower}
