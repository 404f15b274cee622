"""`@syntax`: compiling a function again, with its `while` and `if` statements as calls.

The blocks of a statement become functions without parameters, which share all variables with the
function around them. `statements.py` calls them: as Python would on a Python condition, and as the
bodies of a loop or a branch on an array.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from jitcore.control.bodies import Mode
from jitcore.rewriting import analysis, statements
from jitcore.rewriting.recompilation import (
    PREFIX,
    RUNTIME,
    SITES,
    Source,
    is_wrapper,
    replace_wrapped,
    with_code,
)
from jitcore.rewriting.sites import Site

T = TypeVar("T")
_Version = tuple[types.CodeType, list[Site]]

_rewritten = weakref.WeakKeyDictionary[types.CodeType, dict[tuple[str, str, bool], _Version]]()


def hint(
    arg: T,
    /,
    *,
    mode: Mode = None,
    max_iterations: int | None = None,
    label: str | None = None,
    include: Sequence[object] | None = None,
    exclude: Sequence[object] | None = None,
    strict: bool = True,
    compress: bool | None = None,
) -> T:
    """Return `arg`. Around a condition under `@syntax`, the keywords steer its loop or branch.

    `include` and `exclude` are literal lists of variables to add to its state, or to leave out.
    `mode='scalar'` leaves the statement to Python. The others are those of `while_loop`.
    """
    return arg


@overload
def syntax(f: T, *, recursive: bool = ..., print_ast: bool = ..., print_code: bool = ...) -> T: ...
@overload
def syntax(
    *, recursive: bool = ..., print_ast: bool = ..., print_code: bool = ...
) -> Callable[[T], T]: ...
def syntax(
    f: Any = None, *, recursive: bool = False, print_ast: bool = False, print_code: bool = False
) -> object:
    """Let a function's `while` and `if` statements take arrays as conditions.

    They then act as `while_loop` and `if_stmt`, on all the variables and objects that they mention,
    and cannot contain `break`, `continue` or `return`. On any other condition they stay Python's.

    `recursive` also rewrites the functions defined inside. `print_ast` and `print_code` show the
    function before and after.
    """
    again = functools.partial(
        syntax, recursive=recursive, print_ast=print_ast, print_code=print_code
    )
    if f is None:
        return again
    if isinstance(f, staticmethod | classmethod):
        return type(f)(again(f.__func__))
    if isinstance(f, types.MethodType):
        return types.MethodType(again(f.__func__), f.__self__)
    if is_wrapper(f):
        return replace_wrapped(f, again(f.__wrapped__))
    if not isinstance(f, types.FunctionType):
        raise TypeError(
            f"syntax: expected a function, got {type(f).__name__}. "
            "Put @jitcore.syntax directly above the def"
        )
    if f.__code__.co_name == "<lambda>" or RUNTIME in f.__code__.co_freevars:
        return f
    printers: list[Callable[[ast.AST], str]] = [functools.partial(ast.dump, indent=2)] * print_ast
    printers += [ast.unparse] * print_code
    # A def inside another function is decorated again in every call of that.
    versions = _rewritten.setdefault(f.__code__, {})
    key = f.__code__.co_filename, f.__code__.co_qualname, recursive
    if printers or key not in versions:
        versions[key] = _rewrite(Source(f), recursive, printers)
    code, sites = versions[key]
    return with_code(f, code, {RUNTIME: statements, SITES: sites})


def rewritten(code: types.CodeType) -> list[types.CodeType]:
    """What `syntax` has made of some code."""
    return [version for version, _ in _rewritten.get(code, {}).values()]


def _rewrite(source: Source, recursive: bool, printers: list[Callable[[ast.AST], str]]) -> _Version:
    for printer in printers:
        print(f"Before @syntax:\n{printer(source.tree)}\n")
    sites: list[Site] = []
    _Rewriter(source.tree, _Context(source, recursive, sites), source.class_name).rewrite()
    for printer in printers:
        print(f"After @syntax:\n{printer(ast.fix_missing_locations(source.tree))}\n")
    return source.compile([RUNTIME, SITES]), sites


@dataclass
class _Context:
    """What the rewriters of a function and of those inside it share."""

    source: Source
    recursive: bool
    sites: list[Site]

    def unhinted(self, test: ast.expr) -> tuple[ast.expr, dict[str | None, ast.keyword]]:
        """A condition without the `hint` around it, and the keywords of that."""
        if isinstance(test, ast.Call) and len(test.args) == 1 and self._is_hint(test.func):
            return test.args[0], {keyword.arg: keyword for keyword in test.keywords}
        return test, {}

    def _is_hint(self, node: ast.expr) -> bool:
        path = analysis.dotted(node)
        if not path:
            return False
        with contextlib.suppress(KeyError, AttributeError):
            owner = self.source.look_up(path[0])
            return functools.reduce(inspect.getattr_static, path[1:], owner) is hint
        return path[-1] == "hint"  # Imported inside the function, or after it.


def _template(text: str, like: ast.AST) -> Any:
    """A statement that tracebacks attribute to `like`."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


class _Rewriter(ast.NodeTransformer):
    """Rewrites the statements of one function."""

    def __init__(
        self, function: ast.FunctionDef | ast.AsyncFunctionDef, context: _Context, owner: str | None
    ) -> None:
        self.function, self.context, self.owner = function, context, owner
        self.liveness = analysis.Liveness(function.body)
        self.globals = analysis.declared(function.body, ast.Global)
        self.nonlocals = analysis.declared(function.body, ast.Nonlocal)
        self.parameters = [arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)]
        self.locals = analysis.bound(function.body) - self.globals - self.nonlocals

    def rewrite(self) -> None:
        # An annotation keeps a variable local, even if all its assignments move into blocks.
        lines = [f"{name}: ..." for name in sorted(self.locals)]
        lines += self._declarations(self.globals | self.nonlocals)
        body = self.function.body
        start = int(ast.get_docstring(self.function) is not None)
        header = [_template(line, body[0]) for line in lines]
        self.function.body = body[:start] + header + self._visit_all(body[start:])

    def _declarations(self, names: analysis.Names) -> list[str]:
        groups = ("global", names & self.globals), ("nonlocal", names - self.globals)
        return [f"{keyword} {', '.join(sorted(group))}" for keyword, group in groups if group]

    def _visit_all(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(list(body), [])
        self.generic_visit(module)
        return module.body

    def _drop(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Global = visit_Nonlocal = _drop

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        # A nonlocal variable cannot be annotated.
        if node.value is None:
            return self._drop(node)
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        # `super()` finds its object in the first parameter, which a block does not have.
        parameters = [*self.function.args.posonlyargs, *self.function.args.args]
        if analysis.dotted(node.func) == ("super",) and not node.args and parameters and self.owner:
            return _template(f"super(__class__, {parameters[0].arg})", node).value  # type: ignore[no-any-return]
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        if self.context.recursive:
            _Rewriter(node, self.context, self.owner).rewrite()
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for member in node.body if self.context.recursive else ():
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                _Rewriter(member, self.context, node.name).rewrite()
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST | list[ast.stmt]:
        test, options = self.context.unhinted(node.test)
        mode = options["mode"].value if "mode" in options else None
        if isinstance(mode, ast.Constant) and mode.value == "scalar":
            return self.generic_visit(node)
        include, exclude = (self._listed(options.pop(key, None)) for key in ("include", "exclude"))
        is_loop = isinstance(node, ast.While)
        moved: list[ast.AST] = [*node.body, *([test] if is_loop else node.orelse)]
        site = self._site(node, moved, include, exclude)
        hints = [self._hints(options.values(), node.test)] if options else []

        def call(function: str, *args: ast.expr) -> ast.Expr:
            statement = _template(f"{RUNTIME}.{function}({site})", node.test)
            statement.value.args += [*args, *hints]
            return cast(ast.Expr, statement)

        if analysis.find_jump(moved):
            self.generic_visit(node)
            node.test = call("python_condition", self.visit(test)).value
            return node
        included = {path[0] for path in include}
        if is_loop:
            returned = ast.copy_location(ast.Return(test), test)
            blocks = [self._block("cond", [returned], node), self._block("body", node.body, node)]
        else:
            blocks = [self._block("then", node.body, node), self._block("else", node.orelse, node)]
        # Naming a variable puts it in the block's closure, where the search for places finds it.
        blocks[0].body += [_template(f"if False: {name}", node) for name in sorted(included)]
        names = [_template(block.name, node.test).value for block in blocks]
        if is_loop:
            return [*blocks, call("run_while", *names), *self._visit_all(node.orelse)]
        return [*blocks, call("run_if", self.visit(test), *names)]

    visit_While = visit_If

    def _hints(self, keywords: Iterable[ast.keyword], like: ast.AST) -> ast.expr:
        call: ast.Call = _template(f"{RUNTIME}.Hints()", like).value
        call.keywords = [self.visit(keyword) for keyword in keywords]
        return call

    def _block(
        self, role: str, body: Sequence[ast.stmt], like: ast.If | ast.While
    ) -> ast.FunctionDef:
        block: ast.FunctionDef = _template(f"def {PREFIX}{role}__(): pass", like.test)
        block.lineno = self.function.lineno  # Notebooks count a traceback's lines from a def.
        lines = self._declarations(analysis.bound(body) | (analysis.reads(body) & self.globals))
        block.body = [_template(line, like.test) for line in lines] + self._visit_all(body)
        block.body = block.body or [_template("pass", like.test)]
        return block

    def _listed(self, keyword: ast.keyword | None) -> set[tuple[str, ...]]:
        if keyword is None or (isinstance(keyword.value, ast.Constant) and not keyword.value.value):
            return set()
        elements = getattr(keyword.value, "elts", None)
        paths = set(map(analysis.dotted, elements or ()))
        if elements is None or () in paths:
            raise SyntaxError(
                f"hint: expected a literal list of variables as '{keyword.arg}', "
                f"got {ast.unparse(keyword.value)}",
                (self.context.source.filename, keyword.lineno, None, None),
            )
        return paths

    def _site(
        self,
        node: ast.If | ast.While,
        moved: list[ast.AST],
        include: set[tuple[str, ...]],
        exclude: set[tuple[str, ...]],
    ) -> str:
        """Describe a statement for the time when it runs. Returns an expression for that."""
        assigned = analysis.bound(moved)
        mentioned = assigned | analysis.reads(moved) | {path[0] for path in include}
        # `x += 1` matters even if nobody reads `x` again: the array may have other names.
        replaced = analysis.bound(
            child
            for child in analysis.own_nodes(moved)
            if isinstance(child, ast.Assign | ast.AnnAssign | ast.For | ast.NamedExpr)
        )
        augmented = analysis.bound(
            child.target for child in analysis.own_nodes(moved) if isinstance(child, ast.AugAssign)
        )
        temporary = assigned - self.liveness.needed[node] - (augmented - replaced)

        def mangled(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(map(self._mangle, names))

        site = Site(
            self.context.source.filename,
            node.lineno,
            names=mangled(sorted(mentioned)),
            local=frozenset(mangled(self.locals | {arg.arg for arg in self.parameters})),
            assigned=frozenset(mangled(assigned)),
            temporary=frozenset(mangled(temporary)),
            stored=tuple(map(mangled, sorted(analysis.stores(moved) | include))),
            excluded=frozenset(".".join(mangled(path)) for path in exclude),
            jump=analysis.find_jump(moved),
        )
        self.context.sites.append(site)
        return f"{SITES}[{len(self.context.sites) - 1}]"

    def _mangle(self, name: str) -> str:
        owner = (self.owner or "").lstrip("_")
        private = owner and name.startswith("__") and not name.endswith("__")
        return f"_{owner}{name}" if private else name
