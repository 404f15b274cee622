"""The table of instructions.

A row is a pattern for an opcode, and a function that takes the pattern's named groups and gives a
*step*. A step is called as `step(machine, mask, *operands)`, where the mask says which threads
execute it, and is None if all do. An operand is a name or a number as it was written, a tuple of
those for braces or parentheses, or an `Address`.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple


class Fault(AssertionError):
    """A kernel did what PTX forbids or leaves undefined, or what the interpreter does not know."""


class Exhausted(BaseException):
    """A card has done all the work that it was allowed."""


class Address(NamedTuple):
    base: str
    offset: int


class Row(NamedTuple):
    pattern: re.Pattern
    build: Callable
    since: int  # The first compute capability to have it.
    ready: Callable | None


class Meaning(NamedTuple):
    step: Callable
    # For an instruction that waits: called like a step, it gives the threads that may execute it.
    ready: Callable | None


class Architecture(NamedTuple):
    sm: int
    specific: bool = False  # As sm_90a is.


ROWS: list[Row] = []


def row(pattern, since=0, ready=None):
    """Add a row. If its function has a parameter `require`, that checks a compute capability."""

    def add(build):
        ROWS.append(Row(re.compile(pattern), build, since, ready))
        return build

    return add


@functools.cache
def meaning(opcode, architecture):
    def require(sm, specific=False):
        if architecture.sm < sm or (specific and architecture != (sm, True)):
            raise Fault(f"{opcode} needs sm_{sm}{'a' * specific}")

    for pattern, build, since, ready in ROWS:
        if match := pattern.fullmatch(opcode):
            require(since)
            groups, code = match.groupdict(), build.__code__
            if "require" in code.co_varnames[: code.co_argcount]:
                groups["require"] = require
            return Meaning(build(**groups), ready)
    raise Fault(f"the interpreter has no row for {opcode}: add one in tests/ptx")
