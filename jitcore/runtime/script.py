"""Straight-line Python, for steps that are worked out once and then repeated many times."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast


class Script:
    """The body of a function that is being written. It can name `constants`."""

    def __init__(self, **constants: object) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = {"__name__": __name__, **constants}
        self._names: dict[int, str] = {}
        self._locals = map("v{}".format, itertools.count())

    def constant(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def local(self, expression: str) -> str:
        name = next(self._locals)
        self.lines.append(f"{name} = {expression}")
        return name

    def call(self, function: Callable[..., object], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def compile(self, name: str, parameters: str) -> Callable[..., Any]:
        source = "\n ".join([f"def {name}({parameters}):", *self.lines])
        exec(compile(source, f"<{name} of a frozen function>", "exec"), self.constants)
        function = self.constants.pop(name)  # Or the two would form a cycle.
        return cast("Callable[..., Any]", function)


def listed(expressions: Iterable[str]) -> str:
    return f"[{', '.join(expressions)}]"
