"""Running straight bytecode on a stack of syntax trees, which gives expressions and assignments."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

from jitcore.rewriting.bytecode import Step

NULL = object()
"""Stands beside a function that is no method."""
HIDDEN = object()
"""What a statement keeps below the values: an iterator, an exception or an `__exit__`."""

T = TypeVar("T")

_LOAD = ast.Load()
_SYMBOLS = "+ - * / // % ** @ << >> & | ^"
_COMPARED = "< <= == != > >=", (ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE)
_OPERATORS: dict[str, Any] = {
    **{text: ast.parse(f"a {text} b", mode="eval").body.op for text in _SYMBOLS.split()},  # type: ignore[attr-defined]
    **{text: kind() for text, kind in zip(_COMPARED[0].split(), _COMPARED[1])},
}
_CONVERSIONS = -1, ord("s"), ord("r"), ord("a")
_FUNCTION_PARTS = {8: "closure", 16: "annotations", 4: "annotations", 2: "keywords", 1: "defaults"}
_ticks = itertools.count()


@dataclass(eq=False)
class Slot:
    """A value that is only ever stored: an element of what is unpacked, or a loop's variable."""

    fill: Callable[[ast.expr], None]


class Function(ast.expr):
    """A function that has been made, and may yet be a def, a lambda or a comprehension."""

    def __init__(self, code: CodeType, parts: dict[str, ast.expr]) -> None:
        self.code, self.parts = code, parts


class Update(ast.BinOp):
    """An operator that works in place."""


def _name(name: str) -> ast.expr:
    return ast.Name(name, _LOAD)


def _constant(value: Any) -> ast.expr:
    if isinstance(value, slice):
        return _slice(*map(ast.Constant, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and slice in map(type, value):
        return ast.Tuple(list(map(_constant, value)), _LOAD)
    return Function(value, {}) if isinstance(value, CodeType) else ast.Constant(value)


def _bound(bound: ast.expr) -> ast.expr | None:
    value = bound.value if isinstance(bound, ast.Constant) else 0
    if type(value) is int and value < 0:  # As it was typed, or the whole slice would be folded.
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return None if value is None else bound


def _slice(*bounds: ast.expr) -> ast.expr:
    return ast.Slice(*map(_bound, bounds))


def _item(owner: ast.expr, key: ast.expr) -> ast.expr:
    return ast.Subscript(owner, key, _LOAD)


def _spread(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, ast.Constant) and isinstance(value.value, tuple | frozenset):
        return [ast.Constant(element) for element in value.value]
    return value.elts if isinstance(value, ast.Tuple) else [ast.Starred(value, _LOAD)]


def _binary(symbol: str, a: ast.expr, b: ast.expr) -> ast.expr:
    if symbol == "[]":
        return _item(a, b)
    return (Update if symbol.endswith("=") else ast.BinOp)(a, _OPERATORS[symbol.rstrip("=")], b)


def _compare(op: ast.cmpop, a: ast.expr, b: ast.expr) -> ast.expr:
    if (chain := getattr(a, "chain", None)) is not None:
        return ast.Compare(chain.left, [*chain.ops, op], [*chain.comparators, b])
    return ast.Compare(a, [op], [b])


def _formatted(conversion: int, value: ast.expr, spec: ast.expr | None = None) -> ast.expr:
    spec = ast.JoinedStr([spec]) if isinstance(spec, ast.Constant) else spec
    conversion = getattr(value, "conversion_to", conversion & 3)
    return ast.JoinedStr([ast.FormattedValue(value, _CONVERSIONS[conversion], spec)])


def _converted(conversion: int, value: ast.expr) -> ast.expr:
    vars(value)["conversion_to"] = conversion
    return value


def _call(values: list[ast.expr], names: tuple[str, ...] = ()) -> object:
    function, *args = (value for value in values if value is not NULL)
    count = len(args) - len(names)
    keywords = [ast.keyword(name, value) for name, value in zip(names, args[count:])]
    return HIDDEN if function is HIDDEN else ast.Call(function, args[:count], keywords)


def _call_spread(_: object, *values: ast.expr) -> ast.expr:
    function, args, *rest = (value for value in values if value is not NULL)
    named: Any = functools.reduce(functools.partial(_merged, None), rest, ast.Dict([], []))
    keywords = [ast.keyword(key and key.value, x) for key, x in zip(named.keys, named.values)]
    return ast.Call(function, _spread(args), keywords)


def _extended(_: object, display: ast.List, more: ast.expr) -> ast.List:
    constant = isinstance(more, ast.Constant) and not display.elts
    display.elts += _spread(more) if constant else [ast.Starred(more, _LOAD)]
    return display


def _merged(_: object, display: ast.Dict, more: ast.expr) -> ast.Dict:
    keys, values = (more.keys, more.values) if isinstance(more, ast.Dict) else ([None], [more])
    return ast.Dict([*display.keys, *keys], [*display.values, *values])


def _made(flags: int | None, *values: Any) -> Function:
    names = [name for bit, name in _FUNCTION_PARTS.items() if bit & (flags or 0)]
    return Function(values[-1].code, dict(zip(reversed(names), values)))


def _completed(flag: int, value: ast.expr, function: Function) -> Function:
    function.parts[_FUNCTION_PARTS[flag]] = value
    return function


def _super(arg: tuple[str, bool], function: ast.expr, *args: ast.expr) -> ast.expr:
    return ast.Attribute(ast.Call(function, list(args) * arg[1], []), arg[0], _LOAD)


def _unary(op: type[ast.unaryop]) -> tuple[int, Callable[..., ast.expr]]:
    return 1, lambda _, x: ast.UnaryOp(op(), x)


def _listed(_: object, display: ast.List) -> ast.expr:
    return ast.Tuple(display.elts, _LOAD)


_INTRINSICS = {"INTRINSIC_LIST_TO_TUPLE": _listed, "INTRINSIC_UNARY_POSITIVE": _unary(ast.UAdd)[1]}

_VALUES: dict[str, tuple[Any, Callable[..., Any]]] = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"), (0, _name)),
    "LOAD_CONST": (0, _constant),
    "LOAD_ASSERTION_ERROR": (0, lambda _: _name("<AssertionError>")),
    "LOAD_COMMON_CONSTANT": (0, lambda name: _name(f"<{name}>")),
    "PUSH_NULL": (0, lambda _: NULL),
    "LOAD_ATTR": (1, lambda name, x: ast.Attribute(x, name, _LOAD)),
    "LOAD_SUPER_ATTR": (3, _super),
    "BINARY_OP": (2, _binary),
    "BINARY_SUBSCR": (2, lambda _, x, key: _item(x, key)),
    "BINARY_SLICE": (3, lambda _, x, *bounds: _item(x, _slice(*bounds))),
    "COMPARE_OP": (2, lambda symbol, a, b: _compare(_OPERATORS[symbol], a, b)),
    "IS_OP": (2, lambda negated, a, b: _compare((ast.Is, ast.IsNot)[negated](), a, b)),
    "CONTAINS_OP": (2, lambda negated, a, b: _compare((ast.In, ast.NotIn)[negated](), a, b)),
    "UNARY_NEGATIVE": _unary(ast.USub),
    "UNARY_POSITIVE": _unary(ast.UAdd),
    "UNARY_INVERT": _unary(ast.Invert),
    "UNARY_NOT": _unary(ast.Not),
    "CALL_INTRINSIC_1": (1, lambda name, x: _INTRINSICS[name](None, x)),
    "BUILD_TUPLE": (int, lambda _, *xs: ast.Tuple(list(xs), _LOAD)),
    "BUILD_LIST": (int, lambda _, *xs: ast.List(list(xs), _LOAD)),
    "BUILD_SET": (int, lambda _, *xs: ast.Set(list(xs))),
    "BUILD_SLICE": (int, lambda _, *xs: _slice(*xs)),
    "BUILD_MAP": (lambda n: 2 * n, lambda _, *xs: ast.Dict(list(xs[::2]), list(xs[1::2]))),
    "BUILD_CONST_KEY_MAP": (
        lambda n: n + 1,
        lambda _, *xs: ast.Dict([*_spread(xs[-1])], [*xs[:-1]]),
    ),
    "LIST_TO_TUPLE": (1, _listed),
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE"), (2, _extended)),
    **dict.fromkeys(("DICT_MERGE", "DICT_UPDATE"), (2, _merged)),
    "FORMAT_VALUE": (lambda flags: 1 + (flags >> 2), _formatted),
    "FORMAT_WITH_SPEC": (2, lambda _, x, spec: _formatted(0, x, spec)),
    "CONVERT_VALUE": (1, _converted),
    "BUILD_STRING": (
        int,
        lambda _, *xs: ast.JoinedStr([part for x in xs for part in getattr(x, "values", [x])]),
    ),
    "CALL_KW": (lambda n: n + 3, lambda _, *xs: _call(list(xs[:-1]), xs[-1].value)),
    "CALL_FUNCTION_EX": (lambda flags: 4 if flags is None else 3 + flags, _call_spread),
    "MAKE_FUNCTION": (lambda flags: 1 + (flags or 0).bit_count(), _made),
    "SET_FUNCTION_ATTRIBUTE": (2, _completed),
    "GET_ITER": (1, lambda _, x: x),
    "YIELD_VALUE": (1, lambda _, x: ast.Yield(x)),
    "RETURN_GENERATOR": (0, lambda _: HIDDEN),
    "IMPORT_NAME": (2, lambda name, level, _: ast.ImportFrom(name, [], level.value)),
}
"""For each instruction that gives one value: how many it takes, and what it makes of them."""

_TARGETS = {
    **dict.fromkeys(("FAST", "DEREF", "GLOBAL"), (0, _name)),
    "ATTR": _VALUES["LOAD_ATTR"],
    "SUBSCR": _VALUES["BINARY_SUBSCR"],
    "SLICE": _VALUES["BINARY_SLICE"],
}
"""The same for what follows STORE_ or DELETE_."""


def located(node: T, step: Step) -> T:
    """A node on the line of a step, and younger than all earlier ones."""
    if isinstance(node, ast.AST) and not hasattr(node, "tick"):
        vars(node).update(lineno=step.line, end_lineno=step.line, tick=next(_ticks))
    return node


def _in_context(target: ast.expr, context: ast.expr_context) -> ast.expr:
    vars(target)["ctx"] = context
    return target


@dataclass
class Machine:
    """A stack of values, and the statements that have left it empty so far."""

    stack: list[Any] = field(default_factory=list)
    statements: list[ast.stmt] = field(default_factory=list)
    stores: list[tuple[Any, Any]] = field(default_factory=list)  # Of an unfinished assignment.
    names: tuple[str, ...] = ()  # The keywords of the next call.

    def pop(self, count: int) -> list[Any]:
        self.stack[:0] = [HIDDEN] * (count - len(self.stack))
        return [self.stack.pop() for _ in range(count)][::-1]

    @property
    def values(self) -> list[Any]:
        return [value for value in self.stack if value is not HIDDEN]

    def emit(self, statement: ast.stmt, step: Step) -> None:
        self.statements.append(located(statement, step))

    def run(self, step: Step) -> None:
        """Take a step that does not branch. One that is not known raises LookupError."""
        name, arg = step.name, step.arg
        verb, _, noun = name.partition("_")
        if name in _VALUES:
            count, make = _VALUES[name]
            operands = self.pop(count if isinstance(count, int) else count(arg))
            self.stack.append(located(make(arg, *operands), step))
        elif verb in ("STORE", "DELETE"):
            count, make = _TARGETS[noun]
            target = located(make(arg, *self.pop(count)), step)
            if verb == "STORE":
                self._store(_in_context(target, ast.Store()), step)
            else:
                self.emit(ast.Delete([_in_context(target, ast.Del())]), step)
        else:
            _OTHERS[name](self, step)

    def _store(self, target: ast.expr, step: Step) -> None:
        (value,) = self.pop(1)
        if isinstance(value, Slot):
            value.fill(target)
        elif isinstance(target, ast.Name) and self.stack and self.stack[-1] is value is not HIDDEN:
            self.stack[-1] = located(ast.NamedExpr(target, value), step)
        elif value is not HIDDEN:
            self.stores.append((target, value))
        if self.stores and not self.values and step.name.startswith("STORE"):
            self.emit(_assignment(self.stores), step)
            self.stores = []

    def _unpack(self, step: Step) -> None:
        starred = step.name == "UNPACK_EX"
        count = (step.arg & 255) + 1 + (step.arg >> 8) if starred else step.arg
        elements: list[Any] = [None] * count
        self._store(ast.Tuple(elements, ast.Store()), step)

        def slot(at: int) -> Slot:
            star = starred and at == step.arg & 255
            return Slot(lambda x: elements.__setitem__(at, ast.Starred(x, x.ctx) if star else x))  # type: ignore[attr-defined]

        self.stack += map(slot, reversed(range(count)))

    def _discard(self, step: Step) -> None:
        (value,) = self.pop(1)
        if isinstance(value, Slot):  # Python drops a store that the next one overwrites.
            value.fill(ast.Name(_next_stored(step), ast.Store()))
        elif isinstance(value, ast.ImportFrom) and self.stores:
            self.emit(_assignment(self.stores), step)
        elif isinstance(value, ast.expr) and not hasattr(value, "tested"):
            self.emit(ast.Expr(value), step)

    def _copy(self, step: Step) -> None:
        values = self.pop(step.arg)
        self.stack += [*values, values[0]]

    def _swap(self, step: Step) -> None:
        first, *between, last = self.pop(step.arg)
        self.stack += [last, *between, first]

    def _call(self, step: Step) -> None:
        self.stack.append(located(_call(self.pop(step.arg + 2), self.names), step))
        self.names = ()

    def _append(self, step: Step) -> None:
        """Add an entry to a display that is being built, or to the result of a comprehension."""
        entry = self.pop(2 if step.name == "MAP_ADD" else 1)
        if step.arg > 1:
            self.emit(ast.Expr(ast.Yield(ast.Tuple(entry) if entry[1:] else entry[0])), step)
        elif entry[1:]:
            self.stack[-1] = _merged(None, self.stack[-1], ast.Dict(entry[:1], entry[1:]))
        else:
            self.stack[-1].elts += entry

    def _import_from(self, step: Step) -> None:
        statement, alias = self.stack[-1], ast.alias(step.arg)
        statement.names.append(alias)
        if len(statement.names) == 1:
            self.emit(statement, step)
        self.stack.append(Slot(lambda target: setattr(alias, "asname", target.id)))  # type: ignore[attr-defined]


def _next_stored(step: Step) -> str:
    return step.arg if step.name == "STORE_FAST" else _next_stored(step.next)


def _assignment(stores: list[tuple[Any, Any]]) -> ast.stmt:
    target, value = stores[0]
    if isinstance(value, Update):
        return ast.AugAssign(target, value.op, value.right)
    if isinstance(value, ast.ImportFrom):
        name = value.module or ""
        return ast.Import([ast.alias(name, None if "." in name else target.id)])
    if all(other is value for _, other in stores):
        return ast.Assign([target for target, _ in stores], value)
    # Python may store them in any order, but it computes them from left to right.
    targets, values = zip(*sorted(stores, key=lambda store: store[1].tick))
    return ast.Assign([ast.Tuple(list(targets), ast.Store())], ast.Tuple(list(values), _LOAD))


_OTHERS: dict[str, Callable[[Machine, Step], None]] = {
    **dict.fromkeys(("UNPACK_SEQUENCE", "UNPACK_EX"), Machine._unpack),
    **dict.fromkeys(("LIST_APPEND", "SET_ADD", "MAP_ADD"), Machine._append),
    "POP_EXCEPT": Machine._discard,
    "POP_TOP": Machine._discard,
    "COPY": Machine._copy,
    "SWAP": Machine._swap,
    "CALL": Machine._call,
    "KW_NAMES": lambda machine, step: setattr(machine, "names", step.arg),
    "IMPORT_FROM": Machine._import_from,
    "LOAD_FAST_AND_CLEAR": lambda machine, step: machine.stack.append(HIDDEN),
}
