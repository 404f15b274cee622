"""An object as it was before a call, and which parts of it the call can have used."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jitcore.freezing.purity import is_native, is_trusted, is_value, origin_of_class
from jitcore.freezing.usage import COMPARISONS, Usage
from jitcore.trees import Role, attributes, holds_arrays, kind_of
from jitcore.trees.kinds import Entries, remembered

Describer = Callable[[Any], object]


class Use(enum.IntEnum):
    """How an entry counts."""

    TYPE = 0  # By its type alone.
    TRUSTED = 1  # In full, but only trusted code looks at it, so it does no harm if it is unknown.
    ACTIVE = 2


class Link(NamedTuple):
    """Something that an object holds, and that no call replaces."""

    source: str | None  # The expression for it, with a gap for the owner. None if it is fixed.
    name: str
    value: Any
    context: object = None  # For its `Snapshot.relevant`.


class Relevant(NamedTuple):
    """The attributes that count, and the names that must not appear. With None, no name must."""

    uses: dict[str, Use]
    names: Collection[str] | None


class Snapshot:
    """An object's items, attributes and links. `describe` gives a detail that they leave out."""

    is_fixed = False  # Whether only this very object will do.
    is_unknown = False
    container: type | None = None

    def __init__(self, item: Any, describe: Describer | None = None, *fields: str) -> None:
        self.item, self.kind, self.describe = item, type(item), describe
        self.detail: Any = describe and describe(item)
        self.items = items_of(self.container, item) if self.container else {}
        self.is_flat = all(map(is_value, itertools.chain(self.items, self.items.values())))
        self.attributes = self.stored()
        self._links = [Link(f"{{}}.{name}", name, getattr(item, name)) for name in fields]

    def stored(self) -> dict[str, object]:
        """The attributes that it has now."""
        return {}

    def links(self, usage: Usage) -> list[Link]:
        return self._links

    def relevant(self, usage: Usage, context: object) -> Relevant:
        """The attributes that a call can have used. `context` is the name that led here."""
        return Relevant({}, ())

    def context_of(self, name: str, context: object) -> object:
        """The context of an attribute, given the context of this object."""
        return f".{name}"

    def _named(self, names: Collection[str]) -> Relevant:
        return Relevant({name: Use.ACTIVE for name in self.attributes if name in names}, names)


class Fixed(Snapshot):
    is_fixed = True


class Unknown(Snapshot):
    is_unknown = True


class Instance(Snapshot):
    """A container, or an object whose attributes are all that there is to it, or both."""

    def __init__(self, item: object, describe: Describer | None = None, *fields: str) -> None:
        self.container = container_of(type(item))
        super().__init__(item, describe, *fields)
        if not is_value(self.kind):
            self._links.append(Link(None, "__class__", self.kind, "__class__"))

    def stored(self) -> dict[str, object]:
        return attributes(self.item)

    def relevant(self, usage: Usage, context: object) -> Relevant:
        named, kind = self._named(usage.attributes), self.kind
        is_namespace = issubclass(kind, types.SimpleNamespace)
        if usage.reflective or (is_trusted(origin_of_class(kind)) and not is_namespace):
            return Relevant(dict.fromkeys(self.attributes, Use.ACTIVE), None)
        is_read = usage.variables & COMPARISONS if is_namespace else _is_read_whole(kind)
        if is_read or kind in usage.mapped:
            return Relevant(dict.fromkeys(self.attributes, Use.TRUSTED) | named.uses, None)
        if kind in usage.walked:
            uses = {name: Use(holds_arrays(value)) for name, value in self.attributes.items()}
            return Relevant(uses | named.uses, None)
        return named


class Array(Instance):
    """An array, less its value and its derivative, which `boundaries.py` checks."""

    def stored(self) -> dict[str, object]:
        return dict(getattr(self.item, "__dict__", ()))


@remembered
def container_of(kind: type) -> type | None:
    """The container type in C that a class is, or derives from."""
    native = next(base for base in kind.__mro__ if is_native(base))
    row = kind_of(native)
    return native if row and (row.role is Role.CONTAINER or native in (set, frozenset)) else None


def items_of(container: Any, item: object) -> Entries:
    """What a container holds, whatever the methods of a subclass say."""
    is_mapping = issubclass(container, Mapping)
    return dict(container.items(item) if is_mapping else enumerate(container.__iter__(item)))


@remembered
def _is_read_whole(kind: type) -> bool:
    """Whether trusted code may read the attributes of an instance."""
    row = kind_of(kind)
    if (row is not None and row.role is not Role.OBJECT) or dataclasses.is_dataclass(kind):
        return True
    stateless = "builtins", "abc", "typing", "enum"
    bases = (base for base in kind.__mro__ if base.__module__ not in stateless)
    return any(is_trusted(origin_of_class(base)) for base in bases)
