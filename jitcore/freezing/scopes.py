"""The snapshots of code: functions, with their cells and globals, and classes and modules."""

from __future__ import annotations

import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jitcore.freezing.purity import (
    Origin,
    is_native,
    is_trusted,
    is_value,
    is_wholly_pure,
    origin_of,
    origin_of_class,
    origin_of_code,
)
from jitcore.freezing.snapshots import Fixed, Link, Relevant, Snapshot, Use
from jitcore.freezing.usage import PROBES, Usage, imported
from jitcore.trees.kinds import ClassInfo, cells_of, global_names
from jitcore.trees.origins import package_of

WRAPPERS: list[tuple[ClassInfo, tuple[str, ...]]] = [
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget", "fset", "fdel")),
    (functools.cached_property, ("func",)),
]
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_PRESENTATION = {"__repr__", "__str__", "__annotate_func__"}


class Table(NamedTuple):
    """A dict that is used by name: the globals of a function, or `sys.modules`."""

    names: dict[str, object]


class Globals(Fixed):
    """The globals of a function. Its context is the names that the function uses."""

    def stored(self) -> dict[str, object]:
        return dict(self.item.names)

    def relevant(self, usage: Usage, context: Any) -> Relevant:
        return Relevant({name: Use.ACTIVE for name in context if name in self.attributes}, context)

    def context_of(self, name: str, context: object) -> object:
        return None if self.item.names is sys.modules else name


class Cell(Snapshot):
    def stored(self) -> dict[str, object]:
        try:
            return {"cell_contents": self.item.cell_contents}
        except ValueError:  # Not assigned yet.
            return {}

    def relevant(self, usage: Usage, context: object) -> Relevant:
        return Relevant(dict.fromkeys(self.attributes, Use.ACTIVE), None)

    def context_of(self, name: str, context: object) -> object:
        return context


class Module(Fixed):
    def stored(self) -> dict[str, object]:
        return dict(vars(self.item))

    def relevant(self, usage: Usage, context: Any) -> Relevant:
        names, own = usage.followers(context), str(self.attributes.get("__name__", ""))
        if usage.reflective and names is usage.attributes:  # It may have been given to getattr.
            if origin_of(own) is Origin.USER:
                names = names | {name for name in self.attributes if name[:2] != "__"}
            elif not usage.forecast and not is_wholly_pure(own):
                self.is_unknown = True
        if usage.forecast or _has_run(self.attributes.get("__getattr__"), usage):
            names = names | {"__getattr__"}
        return self._named(names)


class Class(Fixed):
    def stored(self) -> dict[str, object]:
        return dict(vars(self.item))

    def links(self, usage: Usage) -> list[Link]:
        kinds = (
            x for x in (*self.item.__mro__[1:], self.kind) if not (is_value(x) or is_native(x))
        )
        return [Link(None, "__class__", kind, "__class__") for kind in kinds]

    def relevant(self, usage: Usage, context: object) -> Relevant:
        ours = any(package_of(base.__module__) == "jitcore" for base in self.item.__mro__)
        guesses = usage.forecast and origin_of_class(self.item) is Origin.USER
        unlikely = _PRESENTATION | _CONSTRUCTORS if context == "__class__" else _PRESENTATION
        uses = {}
        for name, member in self.attributes.items():
            special = name[:2] == "__" or name == "_abc_impl"
            if _codes(member):
                is_expected = guesses and (special or ours) and name not in unlikely
                counts = is_expected or _has_run(member, usage)
            elif special:  # Nobody sees a method in C run.
                counts = callable(member) and not isinstance(member, type)
            elif not (counts := usage.reflective) and ours:
                uses[name] = Use.TRUSTED
            if counts or name in usage.attributes:
                uses[name] = Use.ACTIVE
        return Relevant(uses, usage.attributes)


class Function(Snapshot):
    """A function in Python. Unless it ran, only its code counts."""

    def __init__(
        self, item: types.FunctionType, table: Callable[[dict[str, object]], Table]
    ) -> None:
        super().__init__(item, operator.attrgetter("__code__"))
        self.origin = origin_of_code(self.detail, item.__globals__)
        self.is_fixed = self.origin is Origin.FOREIGN
        self.defaults = item.__defaults__, item.__kwdefaults__
        self.globals, self.modules = (
            table(item.__globals__),
            table(cast("dict[str, object]", sys.modules)),
        )

    def stored(self) -> dict[str, object]:
        return dict(self.item.__dict__)

    def relevant(self, usage: Usage, context: object) -> Relevant:
        if self.origin is not Origin.USER or not (self.attributes or usage.reflective):
            return Relevant({}, ())
        return self._named(
            usage.attributes | (self.attributes.keys() if usage.reflective else set())
        )

    def links(self, usage: Usage) -> list[Link]:
        function, code = self.item, self.detail
        cells = enumerate(cells_of(function).items())
        links = [Link(f"{{}}.__closure__[{i}]", name, cell, name) for i, (name, cell) in cells]
        if is_trusted(self.origin):
            return [link for link in links if not _is_cache(link.value)]
        if self.origin is Origin.FOREIGN:
            self.is_unknown = id(code) in usage.codes and not usage.forecast
            return []
        usage.expect(code)
        if id(code) not in usage.codes:
            return []
        # `super()` finds the class in a cell that no instruction names.
        links = [link for link in links if link.name in usage.variables or link.name == "__class__"]
        links.append(Link("{}.__defaults__", "__defaults__", self.defaults[0]))
        if code.co_kwonlyargcount:
            links.append(Link("{}.__kwdefaults__", "__kwdefaults__", self.defaults[1]))
        if names := tuple(name for name in global_names(code) if name in usage.variables):
            links.append(Link("{}.__globals__", "", self.globals, names))
        builtin = function.__builtins__
        harmless = PROBES - usage.probes
        unbound = [
            x for x in names if x in builtin and x not in self.globals.names and x not in harmless
        ]
        for name in unbound:  # A number that a program or a prompt has put there may change.
            source = None if callable(builtin[name]) else f"{{}}.__builtins__.get({name!r})"
            links.append(Link(source, name, builtin[name]))
        statements = imported(code, function.__globals__.get("__package__"))
        if modules := [name for each in [*usage.imports] for name in statements.get(each, ())]:
            links.append(Link(None, "", self.modules, tuple(modules)))
        return links


def _is_cache(cell: types.CellType) -> bool:
    """What a trusted function keeps in a table follows from its arguments."""
    return isinstance(Cell(cell).attributes.get("cell_contents"), dict | weakref.WeakKeyDictionary)


def _codes(member: object) -> list[types.CodeType]:
    """The code that runs when a method or a property is used."""
    if type(member) is types.FunctionType:
        return [member.__code__]
    fields = next((names for kinds, names in WRAPPERS if issubclass(type(member), kinds)), ())
    return [code for name in fields for code in _codes(getattr(member, name))]


def _has_run(member: object, usage: Usage) -> bool:
    return any(id(code) in usage.codes for code in _codes(member))
