"""Snapshots of trees, which remember the objects that they were taken of."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jitcore import trees
from jitcore.array.base import ArrayBase
from jitcore.autodiff.variable import Variable
from jitcore.tracing.regions import WRITTEN
from jitcore.trees import Place, Role
from jitcore.trees.kinds import SEALED, Global

UNBOUND = trees.ABSENT


def is_object(thing: object) -> bool:
    """Whether this is an object of the user's that is no container and no record."""
    kind = trees.kind_of(type(thing))
    return kind is not None and kind.role is Role.OBJECT


def _is_local(place: Place) -> bool:
    return type(place.key) is not Global and trees.is_reachable(place)


def _can_be_copied(thing: object) -> bool:
    """Whether an object holds arrays, and nothing in it would go on referring to the original."""
    if isinstance(thing, set | frozenset) or not trees.holds_arrays(thing):
        return False
    inside = trees.walk(thing, _is_local)
    return not any(place.value is thing and type(place.key) is not Global for place in inside)


def is_memory(thing: object) -> bool:
    """Whether an object is handed on as it is, since its arrays are no per-lane values."""
    return getattr(type(thing), "_is_memory", False)


class Part:
    """A snapshot of one object in a tree: an array's value, a container's children, or a leaf.

    Without `objects`, only containers, records and our own classes are looked into.
    """

    __slots__ = ("children", "is_variable", "level", "origin", "path", "source", "value")

    value: Variable  # Only of a Variable.

    def __init__(
        self, source: Any, path: str, ancestors: tuple[int, ...] = (), objects: bool = True
    ) -> None:
        self.source, self.path = source, path
        self.children: list[Part] = []
        self.origin: Part | None = None  # The input that this object is the body's copy of.
        self.level: trees.Branch | None = None
        self.is_variable = isinstance(source, Variable)
        if self.is_variable:
            self.value = Variable._like(source)
        elif id(source) not in ancestors and not is_memory(source):
            is_leaf = is_object(source) and not (objects and _can_be_copied(source))
            self.level = None if is_leaf else trees.entry_branch(source)
        if self.level is not None:
            ancestors = (*ancestors, id(source))
            for step, child in zip(self._steps(self.level), self.level.children):
                self.children.append(Part(child, path + step, ancestors, objects))

    def _steps(self, level: trees.Branch) -> list[str]:
        kind = trees.kind_of(type(self.source))
        if kind is None or kind.role is Role.SEALED or isinstance(level.extra, int):
            return [f"[{position}]" for position in range(len(level.children))]
        return [kind.spell(key) for key in level.extra]

    @property
    def is_sealed(self) -> bool:
        """Whether this is a class of our own, whose children can only be changed in place."""
        return trees.kind_of(type(self.source)) is SEALED

    @property
    def has_identity(self) -> bool:
        """Whether this is a mutable container. Arrays and tuples are values."""
        if self.level is None or isinstance(self.source, ArrayBase):
            return False
        kind = trees.kind_of(type(self.source))
        return kind is not None and kind.put is not None

    def walk(self) -> list[Part]:
        """This part and all below it, depth first."""
        parts = [self]
        for child in self.children:
            parts += child.walk()
        return parts

    def revert(self) -> bool:
        """Undo all changes since the snapshot but scatters. Returns whether there were any."""
        changed = any([child.revert() for child in self.children])  # noqa: C419
        if self.is_variable and not (same(self.source, self.value) or is_written(self.source)):
            overwrite(self.source, self.value)
            return True
        if self.level is None or self.is_sealed or not self.has_identity:
            return changed
        now, before = trees.entry_branch(self.source), [child.source for child in self.children]
        if now and now.extra == self.level.extra and all(map(operator.is_, now.children, before)):
            return changed
        refill(self.source, self.level.extra, before)
        return True

    def build(self, built: dict[int, object] | None = None) -> Any:
        """A new tree. With `built`, a container that occurs twice is copied once."""
        if self.is_variable:
            # Constructors refuse a stand-in.
            node = self.value._node
            node = node.args[0] if node.scope is WRITTEN else node
            return type(self.source)._of(node, self.value._vertex)
        if self.level is None:
            return self.source
        if built is None or not self.has_identity:
            return self.level.join([child.build(built) for child in self.children])
        if id(self.source) not in built:
            built[id(self.source)] = self.level.join([c.build(built) for c in self.children])
        return built[id(self.source)]


def leaves(parts: Sequence[Part]) -> list[Part]:
    """The flat arrays and cooperative vectors."""
    found = []
    for part in parts:
        found += [part] if part.is_variable else leaves(part.children)
    return found


def same(a: Variable, b: Variable) -> bool:
    return a._node is b._node and a._vertex is b._vertex


def same_arrays(old: Part, new: Part) -> bool:
    before, after = leaves([old]), leaves([new])
    return len(before) == len(after) and all(same(a.value, b.value) for a, b in zip(before, after))


def identity(variable: Variable) -> tuple[int, int]:
    """A key that variables share if they are the `same`."""
    return id(variable._node), id(variable._vertex)


def is_written(variable: Variable) -> bool:
    """Whether an open region writes to this array, which nobody may read until it closes."""
    return variable._node.scope is WRITTEN


def overwrite(target: Variable, source: Variable) -> None:
    """Give `target` the value of `source`, without telling a surrounding loop or branch."""
    target._node, target._vertex = source._node, source._vertex


def refill(target: object, keys: int | Iterable[object], children: Sequence[object]) -> None:
    """Give a mutable container or an object other children, in place."""
    kind = trees.kind_of(type(target))
    assert kind is not None
    kind.refill(target, dict(enumerate(children) if isinstance(keys, int) else zip(keys, children)))
