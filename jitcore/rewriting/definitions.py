"""The functions and comprehensions in a decompiled tree."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, cast

from jitcore.rewriting.expressions import Function

Statements = Callable[[CodeType], list[Any]]


def comprehension(kind: str, loop: Any) -> Any:
    """The comprehension that runs as this loop, whose innermost statement yields an element."""
    generators: list[ast.comprehension] = []
    while not isinstance(loop, ast.Expr):
        if isinstance(loop, ast.For):
            generators.append(ast.comprehension(loop.target, loop.iter, [], 0))
        else:
            generators[-1].ifs.append(loop.test)
        (loop,) = loop.body
    element = loop.value.value  # type: ignore[attr-defined]
    return getattr(ast, kind)(*(element.elts if kind == "DictComp" else [element]), generators)


def _entries(display: Any) -> list[Any]:
    if isinstance(display, ast.Constant):
        return [ast.Constant(value) for value in display.value]  # type: ignore[union-attr]
    return display.elts if display else []


def _named(display: Any) -> dict[str, Any]:
    return {key.value: value for key, value in zip(display.keys, display.values)} if display else {}


def _arguments(
    code: CodeType, parts: dict[str, ast.expr], notes: dict[str, ast.expr]
) -> ast.arguments:
    names = iter(ast.arg(name, notes.get(name)) for name in code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    flags = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS
    star, stars = (next(names) if code.co_flags & flag else None for flag in flags)
    only, given = code.co_posonlyargcount, _named(parts.get("keywords"))
    defaults = [given.get(keyword.arg) for keyword in keywords]
    rest = star, keywords, defaults, stars, _entries(parts.get("defaults"))
    return ast.arguments(positional[:only], positional[only:], *rest)


def _declarations(code: CodeType) -> list[ast.stmt]:
    changes = [x for x in dis.get_instructions(code) if x.opname.startswith(("STORE", "DELETE"))]
    names = sorted({x.argval for x in changes if x.opname.endswith("GLOBAL")})
    cells = {x.argval for x in changes if x.opname.endswith("DEREF")}
    groups = (ast.Global, names), (ast.Nonlocal, sorted(cells & set(code.co_freevars)))
    return [kind(group) for kind, group in groups if group]


def define(
    code: CodeType, statements: Statements, parts: dict[str, ast.expr] | None = None
) -> ast.FunctionDef:
    """The def that has this code, and the defaults and annotations among `parts`."""
    given = (parts or {}).get("annotations")
    if isinstance(given, Function):
        notes = _named(statements(given.code)[-1].value)
    else:
        notes = {key.value: x for key, x in zip(_entries(given)[::2], _entries(given)[1::2])}
    if code.co_flags & __future__.annotations.compiler_flag:
        notes = {key: ast.parse(text.value, mode="eval").body for key, text in notes.items()}
    tree = cast(ast.FunctionDef, ast.parse("def _(): pass").body[0])
    tree.name, tree.args = code.co_name, _arguments(code, parts or {}, notes)
    tree.body, tree.returns = _declarations(code) + statements(code), notes.get("return")
    tree.lineno = tree.end_lineno = code.co_firstlineno
    _Finisher(statements).visit(tree)
    return tree


class _Finisher(ast.NodeTransformer):
    """Gives each `Function` its syntax, and each block a statement."""

    def __init__(self, statements: Statements) -> None:
        self.statements = statements

    def generic_visit(self, node: Any) -> ast.AST:
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]
        if hasattr(node, "lineno"):
            node.end_lineno, node.col_offset, node.end_col_offset = node.lineno, 0, 0
        return super().generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        value, decorators = node.value, []
        while isinstance(value, ast.Call) and len(value.args) == 1 and not value.keywords:
            decorators.append(value.func)
            value = value.args[0]
        if not isinstance(value, Function) or value.code.co_name.startswith("<"):
            return self.generic_visit(node)
        tree = define(value.code, self.statements, value.parts)
        tree.decorator_list = list(map(self.visit, decorators))
        return tree

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, Function) or node.func.code.co_name == "<lambda>":
            return self.generic_visit(node)
        (only,) = self.statements(node.func.code)
        result = comprehension("GeneratorExp", only) if isinstance(only, ast.For) else only.value
        result.generators[0].iter = node.args[0]
        return cast(ast.expr, self.visit(result))

    def visit_Function(self, node: Function) -> ast.AST:
        tree = define(node.code, self.statements, node.parts)
        return ast.copy_location(ast.Lambda(tree.args, _returned(tree.body)), tree)


def _returned(statements: list[ast.stmt]) -> ast.expr:
    """The expression of a lambda. A choice that ends in None looks like a statement."""
    first = statements[0] if statements else None
    if isinstance(first, ast.If):
        return ast.IfExp(
            first.test, _returned(first.body), _returned(first.orelse + statements[1:])
        )
    return getattr(first, "value", None) or ast.Constant(None)
