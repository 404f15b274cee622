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

from jitcore.autodiff.variable import Variable
from jitcore.freezing.purity import Origin, is_reflective, is_value
from jitcore.freezing.scopes import Cell, Function, Table
from jitcore.freezing.snapshot_types import take_snapshot
from jitcore.freezing.snapshots import Array, Fixed, Link, Snapshot, Use
from jitcore.freezing.usage import Usage, nested
from jitcore.rewriting.rewriter import rewritten

_Step = tuple[object, str, object, Use]  # An object, its label, its context, and how it counts.


@dataclass(eq=False)
class Used:
    """What counts of one object."""

    snapshot: Snapshot
    label: str
    links: list[Link]
    attributes: dict[str, Use] = field(default_factory=dict)
    names: set[str] | None = field(default_factory=set)  # As in `Relevant`.

    def label_of(self, name: str) -> str:
        """What the user would call an attribute."""
        if isinstance(self.snapshot, Cell):
            return self.label
        return f"{self.label}.{name}" if self.label else name


class Image:
    """The objects behind `roots`, as they are before a call."""

    def __init__(
        self, roots: dict[str, object], forecast: Usage, constants: Iterable[object]
    ) -> None:
        self.roots = roots
        self.constants: list[object] = []
        self.snapshots: dict[int, Snapshot] = {}
        self._tables: dict[int, Table] = {}
        self._declare(constants)
        reach = Reach(self, forecast, grows=True)
        # What another frozen function takes on trust holds for its caller too.
        inner = [x.item for x in self.snapshots.values() if hasattr(x.kind, "_depends_on")]
        if inherited := [item for each in inner for item in getattr(each, "_constants", ())]:
            self._declare(inherited)
            reach = Reach(self, forecast, grows=True)
        self.variables = reach.variables

    def _declare(self, constants: Iterable[object]) -> None:
        for item in constants:
            # A method is made anew each time that it is looked up.
            owner = getattr(item, "__self__", None) if callable(item) else None
            item = item if isinstance(owner, types.ModuleType | None) else owner
            if not isinstance(item, Variable):
                self.constants.append(item)
                self.snapshots[id(item)] = Fixed(item)

    def take_snapshot(self, item: object) -> Snapshot:
        return take_snapshot(item, lambda names: self._tables.setdefault(id(names), Table(names)))


class Reach:
    """The part of an image that some usage leads to. With `grows`, it adds to the image."""

    def __init__(self, image: Image, usage: Usage, grows: bool = False) -> None:
        self.image, self.usage, self._grows = image, usage, grows
        # Code that is met late may name attributes of an object that was met early.
        size = None
        while size != usage.size():
            size = usage.size()
            self._explore()
        snapshots = (used.snapshot for used in self.used.values())
        self.variables: list[Variable] = [x.item for x in snapshots if isinstance(x, Array)]

    def _explore(self) -> None:
        self.used: dict[int, Used] = {}
        self.unknown: Used | None = None  # The first thing that makes the call impure.
        self.missed: str | None = None  # The first that the image lacks.
        roots = self.image.roots.items()
        todo = collections.deque[_Step]((x, label, None, Use.ACTIVE) for label, x in roots)
        seen = set()
        while todo:
            item, label, context, use = todo.popleft()
            if use is Use.TYPE or is_value(item):
                continue
            if (used := self.used.get(id(item)) or self._add(item, label)) is None:
                continue
            snapshot = used.snapshot
            visit = (
                id(item),
                use,
                context if snapshot.is_fixed or isinstance(snapshot, Cell) else None,
            )
            if visit not in seen:
                seen.add(visit)
                todo += self._inside(used, context, use)
                if snapshot.is_unknown and (use is Use.ACTIVE or isinstance(snapshot, Function)):
                    self.unknown = self.unknown or used

    def _add(self, item: object, label: str) -> Used | None:
        snapshot = self.image.snapshots.get(id(item))
        if snapshot is None:
            snapshot = self.image.take_snapshot(item)
            if not (self._grows or snapshot.is_unknown or _is_stateless(snapshot)):
                self.missed = self.missed or label
                return None
            self.image.snapshots[id(item)] = snapshot
        self.usage.reflective |= is_reflective(item)
        used = self.used[id(item)] = Used(snapshot, label, snapshot.links(self.usage))
        return used

    def _inside(self, used: Used, context: object, use: Use) -> Iterable[_Step]:
        snapshot, label = used.snapshot, used.label
        for key, value in () if snapshot.is_flat else snapshot.items.items():
            if not is_value(key):
                yield key, f"a key of {label}", None, use
            if not is_value(value):
                yield value, f"{label}[{key!r}]" if is_value(key) else f"{label}[...]", None, use
        uses, names = snapshot.relevant(self.usage, context)
        used.names = None if names is None or used.names is None else used.names.union(names)
        for name, own in uses.items():
            used.attributes[name] = max(own, used.attributes.get(name, own))
            own = own if name in self.usage.attributes or snapshot.is_fixed else min(own, use)
            yield (
                snapshot.attributes[name],
                used.label_of(name),
                snapshot.context_of(name, context),
                own,
            )
        if isinstance(snapshot, Function):
            use = Use.TRUSTED if snapshot.origin is Origin.OURS else Use.ACTIVE
        for link in used.links:
            yield link.value, label_of_link(used, link), link.context, use

    def unreached(self, codes: Iterable[types.CodeType]) -> list[types.CodeType]:
        """The `codes` that belong to no function in reach."""
        functions = [
            used.snapshot for used in self.used.values() if isinstance(used.snapshot, Function)
        ]
        todo, own = [function.detail for function in functions], set()
        while todo:
            for code in nested(todo.pop()):
                own.add(id(code))
                todo += [version for version in rewritten(code) if id(version) not in own]
        return [code for code in codes if id(code) not in own]


def label_of_link(used: Used, link: Link) -> str:
    if isinstance(used.snapshot, Function) and link.name[:2] != "__":
        return link.name
    if link.name == "__class__":
        return used.label if link.source else str(link.value.__name__)
    return used.label if link.name in ("__func__", "__self__") else used.label_of(link.name)


def _is_stateless(snapshot: Snapshot) -> bool:
    """Whether a call can have changed nothing that matters about an object."""
    return type(snapshot) is Fixed or (isinstance(snapshot, Function) and snapshot.is_fixed)
