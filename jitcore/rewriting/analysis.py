"""What a piece of Python syntax reads, assigns and jumps out of, and which variables are live."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
SCOPES = (*FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_LOOPS = ast.While, ast.For, ast.AsyncFor
_EXITS = {
    ast.Return: "return",
    ast.Yield: "yield",
    ast.YieldFrom: "yield from",
    ast.Await: "await",
    ast.AsyncFor: "async for",
    ast.AsyncWith: "async with",
}
# The field in which a node other than a Name holds a variable that it binds.
_BINDERS = {
    ast.FunctionDef: "name",
    ast.AsyncFunctionDef: "name",
    ast.ClassDef: "name",
    ast.ExceptHandler: "name",
    ast.MatchAs: "name",
    ast.MatchStar: "name",
    ast.MatchMapping: "rest",
}

Names = frozenset[str]


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All nodes but those in nested functions and classes, and comprehensions' targets."""
    todo = list(roots)
    while todo:
        node = todo.pop()
        yield node
        if isinstance(node, ast.comprehension):
            todo += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            todo += ast.iter_child_nodes(node)


def bound(roots: Iterable[ast.AST]) -> Names:
    """The variables that are assigned or deleted."""
    names = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif type(node) in _BINDERS and (name := getattr(node, _BINDERS[type(node)])):
            names.add(name)
    return frozenset(names)


def declared(roots: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> Names:
    return frozenset(n for node in own_nodes(roots) if isinstance(node, kind) for n in node.names)


def reads(roots: Iterable[ast.AST]) -> Names:
    """The variables whose values are needed, by nested functions too."""
    names: set[str] = set()
    todo = list(roots)
    while todo:
        node = todo.pop()
        if isinstance(node, (*FUNCTIONS, *_COMPREHENSIONS)):
            names |= _free(node)
            continue
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        todo += ast.iter_child_nodes(node)
    return frozenset(names)


def _free(node: ast.AST) -> Names:
    """What a function or a comprehension needs from around it."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _COMPREHENSIONS):
        own = bound(generator.target for generator in node.generators)
        return (reads(children) - own) | reads([node.generators[0].iter])
    assert isinstance(node, FUNCTIONS)
    body = node.body if isinstance(node.body, list) else [node.body]
    own = bound(body) | {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
    header = [child for child in children if child not in body]
    return (reads(body) - own) | reads(header) | declared(body, ast.Nonlocal)


def dotted(node: ast.AST) -> tuple[str, ...]:
    """The variable and the attributes in `a.b.c`, up to any subscript. Empty for other syntax."""
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names = [node.attr, *names] if isinstance(node, ast.Attribute) else []
        node = node.value
    return (node.id, *names) if isinstance(node, ast.Name) else ()


def stores(roots: Iterable[ast.AST]) -> set[tuple[str, ...]]:
    """The paths that assignments to attributes and items go through."""
    return {
        path
        for node in own_nodes(roots)
        if isinstance(node, ast.Attribute | ast.Subscript)
        and not isinstance(node.ctx, ast.Load)
        and (path := dotted(node))
    }


class Jump(NamedTuple):
    keyword: str
    line: int


def find_jump(nodes: Iterable[ast.AST], in_loop: bool = False) -> Jump | None:
    """The first thing that would mean something else if these nodes were a function's body."""
    for node in nodes:
        if type(node) in _EXITS:
            return Jump(_EXITS[type(node)], node.lineno)  # type: ignore[attr-defined]
        if isinstance(node, ast.Break | ast.Continue) and not in_loop:
            return Jump(type(node).__name__.lower(), node.lineno)
        if isinstance(node, SCOPES):
            continue
        looped = node.body if isinstance(node, _LOOPS) else []
        others = [child for child in ast.iter_child_nodes(node) if child not in looped]
        if jump := find_jump(looped, True) or find_jump(others, in_loop):
            return jump
    return None


class Liveness:
    """Which variables of a function may be read before they are next assigned.

    `needed[statement]` has those that are live after an `if`, or at the head of a `while`.
    """

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.needed: dict[ast.stmt, Names] = {}
        closures = [n for n in own_nodes(body) if isinstance(n, (*SCOPES, ast.GeneratorExp))]
        always = reads(closures) | declared(body, ast.Global) | declared(body, ast.Nonlocal)
        self._block(body, always, always, frozenset())

    def _block(self, body: Sequence[ast.stmt], live: Names, always: Names, head: Names) -> Names:
        """What is live before a block, given what is live after it, throughout, and at a jump."""
        for statement in reversed(body):
            live = self._statement(statement, live | always, always, head)
        return live | always

    def _statement(self, node: ast.stmt, live: Names, always: Names, head: Names) -> Names:
        if isinstance(node, ast.If):
            self.needed[node] = live
            sides = [self._block(side, live, always, head) for side in (node.body, node.orelse)]
            return reads([node.test]).union(*sides)
        if isinstance(node, _LOOPS):
            return self._loop(node, live, always, head)
        if isinstance(node, ast.Break | ast.Continue):
            return head
        if isinstance(node, ast.Return):
            return reads([node])
        if isinstance(node, ast.With):
            return reads(node.items) | self._block(node.body, live, always, head)
        if isinstance(node, ast.Try | ast.TryStar | ast.Match | ast.AsyncWith):
            # Control may pass from any of their statements to any other.
            live |= reads([node])
            for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in "body", "orelse", "finalbody":
                    self._block(getattr(part, field, ()), live, live, head)
            return live | head
        if isinstance(node, ast.Assign):
            live -= bound(node.targets)
        elif isinstance(node, ast.AnnAssign) and node.value is not None:
            live -= bound([node.target])
        elif isinstance(node, (ast.Import, ast.ImportFrom, *SCOPES)):
            live -= bound([node])
        return live | reads([node])

    def _loop(
        self, node: ast.While | ast.For | ast.AsyncFor, live: Names, always: Names, outer: Names
    ) -> Names:
        nothing: Names = frozenset()
        exposed = self._block(node.body, nothing, always, nothing)
        if isinstance(node, ast.While):
            exposed |= reads([node.test])
        else:
            exposed = (exposed - bound([node.target])) | reads([node.target])
        self.needed[node] = head = self._block(node.orelse, live, always, outer) | live | exposed
        self._block(node.body, head, always, head)
        return head if isinstance(node, ast.While) else head | reads([node.iter])
