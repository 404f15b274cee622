"""Snapshots of trees, which remember the objects that they were taken of."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from jitcore.array import trees
from jitcore.array.base import ArrayBase
from jitcore.autodiff.variable import Variable
from jitcore.tracing.regions import WRITTEN

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda _: "<unbound>"})()
"""The value of a Python variable that has none."""


def _branch(tree: Any) -> trees.Branch | None:
    """Like `trees.branch`, with the attributes that a dataclass has besides its fields."""
    level = trees.branch(tree)
    if level is None or hasattr(tree, "_split") or isinstance(tree, tuple | list | dict):
        return level
    attributes = getattr(tree, "__dict__", {})
    others = [n for n in sorted(attributes.keys() - level.extra) if not _is_cached(tree, n)]
    if not others:
        return level
    names = (*level.extra, *others)

    def join(children: Sequence[Any]) -> Any:
        result = level.join(children)
        refill(result, names, children)
        return result

    return trees.Branch([getattr(tree, name) for name in names], names, join)


def _is_cached(tree: Any, name: str) -> bool:
    return isinstance(getattr(type(tree), name, None), functools.cached_property)


def is_memory(thing: Any) -> bool:
    """Whether an object is handed on as it is, since its arrays are no per-lane values."""
    return getattr(type(thing), "_is_memory", False)


class Part:
    """A snapshot of one object in a tree: an array's value, a container's children, or a leaf."""

    __slots__ = ("children", "is_variable", "level", "origin", "path", "source", "value")

    value: Variable  # Only of a Variable.

    def __init__(self, source: Any, path: str, ancestors: tuple[int, ...] = ()) -> None:
        self.source, self.path = source, path
        self.children: list[Part] = []
        self.origin: Part | None = None  # The input that this object is the body's copy of.
        self.level: trees.Branch | None = None
        self.is_variable = isinstance(source, Variable)
        if self.is_variable:
            self.value = Variable._like(source)
        elif id(source) not in ancestors and not is_memory(source):
            self.level = _branch(source)
        if self.level is not None:
            ancestors = (*ancestors, id(source))
            for step, child in zip(self._steps(self.level), self.level.children):
                self.children.append(Part(child, path + step, ancestors))

    def _steps(self, level: trees.Branch) -> list[str]:
        if isinstance(self.source, dict):
            return [f"[{key!r}]" for key in level.extra]
        if isinstance(self.source, tuple | list) or self.is_sealed:
            return [f"[{position}]" for position in range(len(level.children))]
        return [f".{name}" for name in level.extra]

    @property
    def is_sealed(self) -> bool:
        """Whether this is a class of our own, whose children can only be changed in place."""
        return hasattr(type(self.source), "_split")

    @property
    def has_identity(self) -> bool:
        """Whether this is a mutable container. Arrays and tuples are values."""
        return self.level is not None and not isinstance(self.source, ArrayBase | tuple)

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
        now, before = _branch(self.source), [child.source for child in self.children]
        if now and now.extra == self.level.extra and all(map(operator.is_, now.children, before)):
            return changed
        refill(self.source, self.level.extra, before)
        return True

    def build(self, built: dict[int, Any] | None = None) -> Any:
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


def identity(variable: Variable) -> tuple[int, int]:
    """A key that variables share if they are the `same`."""
    return id(variable._node), id(variable._vertex)


def is_written(variable: Variable) -> bool:
    """Whether an open region writes to this array, which nobody may read until it closes."""
    return variable._node.scope is WRITTEN


def overwrite(target: Variable, source: Variable) -> None:
    """Like `_rebind`, but no change that a surrounding body has made."""
    target._node, target._vertex = source._node, source._vertex


def refill(target: Any, keys: Any, children: Sequence[Any]) -> None:
    """Give a list, a dict or a record other children, in place."""
    if isinstance(target, list):
        target[:] = children
    elif isinstance(target, dict):
        for key in target.keys() - set(keys):
            del target[key]
        target.update(zip(keys, children))
    else:
        for name, child in zip(keys, children):
            object.__setattr__(target, name, child)
