"""The state that a call can reach: looked at before the call, and narrowed down after it.

Python code gets at an object only through its arguments, the names that it mentions, and the
objects that it has already. So if the lines that ran lead to nothing unknown, the call is pure, and
another one that finds the same along these ways will do the same.

Which lines run is known only afterwards, when the call may have changed things. So an `Image` holds
all that a forecast says it may use. A wrong forecast costs a recording, and never a result.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jitcore.autodiff.variable import Variable
from jitcore.freezing.looking import look
from jitcore.freezing.purity import Origin, is_reflective, is_value
from jitcore.freezing.scopes import Cell, Function, Table
from jitcore.freezing.sights import Array, Fixed, Link, Sight, Use
from jitcore.freezing.usage import Usage, nested


@dataclass(eq=False)
class Used:
    """What counts of one object."""

    sight: Sight
    label: str
    links: list[Link]
    attributes: dict[str, Use] = field(default_factory=dict)
    names: set[str] | None = field(default_factory=set)  # As in `Asked`.

    def label_of(self, name: str) -> str:
        """What the user would call an attribute."""
        if isinstance(self.sight, Cell):
            return self.label
        return f"{self.label}.{name}" if self.label else name


class Image:
    """The objects behind `roots`, as they are before a call."""

    def __init__(self, roots: dict[str, Any], forecast: Usage, constants: Iterable[Any]) -> None:
        self.roots = roots
        self.constants: list[Any] = []
        self.sights: dict[int, Sight] = {}
        self._tables: dict[int, Table] = {}
        self._declare(constants)
        reach = Reach(self, forecast, grows=True)
        # What another frozen function takes on trust holds for its caller too.
        inner = [x.item for x in self.sights.values() if hasattr(x.kind, "_depends_on")]
        if inherited := [item for each in inner for item in getattr(each, "_constants", ())]:
            self._declare(inherited)
            reach = Reach(self, forecast, grows=True)
        self.variables = reach.variables

    def _declare(self, constants: Iterable[Any]) -> None:
        for item in constants:
            # A method is made anew each time that it is looked up.
            owner = getattr(item, "__self__", None) if callable(item) else None
            item = item if isinstance(owner, types.ModuleType | None) else owner
            if not isinstance(item, Variable):
                self.constants.append(item)
                self.sights[id(item)] = Fixed(item)

    def look(self, item: Any) -> Sight:
        return look(item, lambda names: self._tables.setdefault(id(names), Table(names)))


class Reach:
    """The part of an image that some usage leads to. With `grows`, it adds to the image."""

    def __init__(self, image: Image, usage: Usage, grows: bool = False) -> None:
        self.image, self.usage, self._grows = image, usage, grows
        # Code that is met late may name attributes of an object that was met early.
        size = None
        while size != usage.size():
            size = usage.size()
            self._explore()
        sights = (used.sight for used in self.used.values())
        self.variables: list[Variable] = [x.item for x in sights if isinstance(x, Array)]

    def _explore(self) -> None:
        self.used: dict[int, Used] = {}
        self.unknown: Used | None = None  # The first thing that makes the call impure.
        self.missed: str | None = None  # The first that the image lacks.
        roots = self.image.roots.items()
        todo = collections.deque((value, label, None, Use.ACTIVE) for label, value in roots)
        seen = set()
        while todo:
            item, label, context, use = todo.popleft()
            if use is Use.TYPE or is_value(item):
                continue
            if (used := self.used.get(id(item)) or self._add(item, label)) is None:
                continue
            sight = used.sight
            visit = id(item), use, context if sight.is_fixed or isinstance(sight, Cell) else None
            if visit not in seen:
                seen.add(visit)
                todo += self._inside(used, context, use)
                if sight.is_unknown and (use is Use.ACTIVE or isinstance(sight, Function)):
                    self.unknown = self.unknown or used

    def _add(self, item: Any, label: str) -> Used | None:
        sight = self.image.sights.get(id(item))
        if sight is None:
            sight = self.image.look(item)
            if not (self._grows or sight.is_unknown or _is_stateless(sight)):
                self.missed = self.missed or label
                return None
            self.image.sights[id(item)] = sight
        self.usage.reflective |= is_reflective(item)
        used = self.used[id(item)] = Used(sight, label, sight.links(self.usage))
        return used

    def _inside(self, used: Used, context: Any, use: Use) -> Iterable[tuple[Any, str, Any, Use]]:
        sight, label = used.sight, used.label
        for key, value in () if sight.is_flat else sight.items.items():
            if not is_value(key):
                yield key, f"a key of {label}", None, use
            if not is_value(value):
                yield value, f"{label}[{key!r}]" if is_value(key) else f"{label}[...]", None, use
        uses, names = sight.asked(self.usage, context)
        used.names = None if names is None or used.names is None else used.names.union(names)
        for name, own in uses.items():
            used.attributes[name] = max(own, used.attributes.get(name, own))
            own = own if name in self.usage.attributes or sight.is_fixed else min(own, use)
            yield sight.attributes[name], used.label_of(name), sight.context_of(name, context), own
        if isinstance(sight, Function):
            use = Use.IDLE if sight.origin is Origin.OURS else Use.ACTIVE
        for link in used.links:
            yield link.value, label_of_link(used, link), link.context, use

    def strangers(self, codes: Iterable[types.CodeType]) -> list[types.CodeType]:
        """Those of the `codes` that belong to no function in reach."""
        functions = [used.sight for used in self.used.values() if isinstance(used.sight, Function)]
        own = {id(code) for function in functions for code in nested(function.detail)}
        return [code for code in codes if id(code) not in own]


def label_of_link(used: Used, link: Link) -> str:
    if isinstance(used.sight, Function) and link.name[:2] != "__":
        return link.name
    if link.name == "__class__":
        return used.label if link.source else str(link.value.__name__)
    return used.label if link.name in ("__func__", "__self__") else used.label_of(link.name)


def _is_stateless(sight: Sight) -> bool:
    """Whether a call can have changed nothing that matters about an object."""
    return type(sight) is Fixed or (isinstance(sight, Function) and sight.is_fixed)
