"""From a function to its syntax tree and back, keeping its file, lines, globals and closure."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Iterable
from typing import Any

from jitcore.rewriting.bytecode import equivalent
from jitcore.rewriting.decompiler import decompile
from jitcore.trees.kinds import cells_of

Definition = ast.FunctionDef | ast.AsyncFunctionDef

PREFIX = "__jitcore_"
"""Starts the names that rewriting adds. They also end in two underscores, so none is mangled."""

RUNTIME, SITES, _FUNCTION = (f"{PREFIX}{name}__" for name in ("statements", "sites", "function"))


class Source:
    """The syntax tree of a function, with the lines that it has in its file."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function, code = function, function.__code__
        self.filename = code.co_filename
        self.cells = cells_of(function)
        self.class_name = _class_name(code)
        # Pytest compiles other code for `assert` than the source says.
        rewritten = "@pytest_ar" in function.__globals__
        self.tree = copy.deepcopy(_tree(code, code.co_qualname, rewritten))

    def look_up(self, name: str) -> object:
        """The present value of a free or global variable. Raises KeyError if there is none."""
        if name not in self.cells:
            return self.function.__globals__[name]
        try:
            return self.cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def compile(self, variables: Iterable[str]) -> types.CodeType:
        """The code of the tree, which may also read these variables."""
        return _compiled(self.tree, self.function.__code__, [*self.cells, *variables])


def with_code(
    function: types.FunctionType, code: types.CodeType, variables: dict[str, object]
) -> types.FunctionType:
    """A function like this one, with what `Source.compile` gave and the values for that."""
    cells = cells_of(function) | {name: types.CellType(x) for name, x in variables.items()}
    closure = tuple(cells.get(name) or types.CellType() for name in code.co_freevars)
    return _like(function, code, closure)


def _class_name(code: types.CodeType) -> str | None:
    # A class is whatever encloses something without being followed by <locals>.
    path = code.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(path) if "<locals>" not in (a, b)]
    return classes[-1] if classes else None


def _compiled(tree: Definition, old: types.CodeType, free: Iterable[str]) -> types.CodeType:
    """The code of a tree that stands where `old` was defined, among these variables."""
    # The wrappers never run. They only tell the compiler what is free, and how to mangle.
    module = ast.parse(f"def {PREFIX}scope__({', '.join(free)}):\n class _: pass")
    scope: Any = module.body[0]
    tree = copy.copy(tree)
    tree.name = _FUNCTION
    if getattr(tree, "type_params", None):
        setattr(tree, "type_params", [])  # noqa: B010  They are among the cells.
    if (class_name := _class_name(old)) is None:
        scope.body = [tree]
    else:
        # Mangling ignores leading underscores, and with them the name shadows no variable.
        scope.body[0].name, scope.body[0].body = f"___{class_name}", [tree]
    flags = old.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), old.co_filename, "exec", flags, True)
    return _named(_find(compiled)[0], old.co_name, old.co_qualname)


def _parsed(code: types.CodeType) -> Definition:
    """What the file, or whatever stands for it, has by now where the function was."""
    lines, first = inspect.getsourcelines(code)
    indented = lines[0][0].isspace()
    module: Any = ast.parse("if 1:\n" * indented + "".join(lines))
    ast.increment_lineno(module, first - 1 - indented)
    tree: Definition = module.body[0].body[0] if indented else module.body[0]
    return tree


def _typed(code: types.CodeType) -> Definition:
    """The function in the text of `python -c`, or in one that a caller is running, as cells are."""
    texts = [*sys.orig_argv]
    for frame, _ in traceback.walk_stack(None):
        texts += [value for value in frame.f_locals.values() if isinstance(value, str)]
    for text in texts:
        with contextlib.suppress(SyntaxError):
            for tree in ast.walk(ast.parse(text if f"def {code.co_name}" in text else "")):
                if isinstance(tree, Definition) and tree.name == code.co_name:
                    first = min(node.lineno for node in (tree, *tree.decorator_list))
                    if first == code.co_firstlineno:
                        return tree
    raise LookupError(code.co_name)


@functools.lru_cache(256)
def _tree(code: types.CodeType, name: str, other_asserts: bool) -> Definition:
    """A tree that compiles to this code: from a source that still does, or decompiled."""
    failure = None
    for find in _parsed, decompile, _typed:
        try:
            tree = find(code)
            asserts = [x for x in ast.walk(tree) if isinstance(x, ast.Assert) and other_asserts]
            skipped = {n for x in asserts for n in range(x.lineno, (x.end_lineno or 0) + 1)}
            if equivalent(code, _compiled(tree, code, code.co_freevars), skipped):
                return tree
        except Exception as error:  # None of them can know what it is given.
            failure = error
    raise RuntimeError(
        f"syntax: {code.co_filename} does not hold the source of '{name}', and its bytecode has a "
        "statement that cannot be rebuilt, such as `match`, `class` or a jump through `finally`. "
        "Move that into a function of its own, or define this one in a file and import it anew"
    ) from failure


def _find(code: types.CodeType) -> list[types.CodeType]:
    if code.co_name == _FUNCTION:
        return [code]
    return [found for c in code.co_consts if isinstance(c, types.CodeType) for found in _find(c)]


def _named(code: types.CodeType, name: str, qualified: str) -> types.CodeType:
    """Code whose blocks go by the name of their function, in tracebacks too."""

    def rename(inner: object) -> object:
        if not isinstance(inner, types.CodeType):
            return inner
        if inner.co_name.startswith(PREFIX):
            return _named(inner, name, qualified)
        step = ".<locals>." if code.co_flags & inspect.CO_OPTIMIZED else "."
        return _named(inner, inner.co_name, qualified + step + inner.co_name)

    constants = tuple(map(rename, code.co_consts))
    return code.replace(co_name=name, co_qualname=qualified, co_consts=constants)


def _like(
    function: types.FunctionType, code: types.CodeType, closure: tuple[types.CellType, ...]
) -> types.FunctionType:
    result = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(result, name, getattr(function, name))
    result.__dict__.update(function.__dict__)
    return result


def is_wrapper(function: object) -> bool:
    """Whether this is what a decorator made of a def, and not itself a def under `@syntax`."""
    if not hasattr(function, "__wrapped__"):
        return False
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    code = getattr(function, "__code__", None)
    return not any(constant is code for constant in frame.f_code.co_consts)


def _holds(cell: types.CellType, thing: object) -> bool:
    try:
        return cell.cell_contents is thing
    except ValueError:
        return False


def replace_wrapped(wrapper: Any, inner: object) -> object:
    """A copy of a decorator's wrapper that calls `inner` in place of the function it wrapped."""
    cells = getattr(wrapper, "__closure__", None) or ()
    holders = [_holds(cell, wrapper.__wrapped__) for cell in cells]
    if not isinstance(wrapper, types.FunctionType) or not any(holders):
        raise TypeError(
            f"syntax: cannot reach the function inside this {type(wrapper).__name__}. "
            "Put @jitcore.syntax directly above the def, below other decorators"
        )
    closure = tuple(types.CellType(inner) if held else c for c, held in zip(cells, holders))
    result = _like(wrapper, wrapper.__code__, closure)
    result.__dict__["__wrapped__"] = inner
    return result
