"""Trees: tuples, lists, dicts and dataclasses, with Variables and anything else as leaves.

A class of our own takes part through two methods: `_split()` gives its children and some hashable
extra data, and the class method `_join(children, extra)` puts an instance together from them.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jitcore.autodiff.variable import Variable


class Branch(NamedTuple):
    """One level of a tree."""

    children: Sequence[Any]
    extra: Any  # The keys or field names, or what `_split` gave.
    join: Callable[[Sequence[Any]], Any]  # A tree like this one, with other children.


def _fields(tree: Any, names: tuple[str, ...]) -> Branch:
    def join(children: Sequence[Any]) -> Any:
        result = copy.copy(tree)
        for name, child in zip(names, children):
            object.__setattr__(result, name, child)  # A frozen dataclass has no other way.
        return result

    return Branch([getattr(tree, name) for name in names], names, join)


def _items(tree: dict[Any, Any]) -> Branch:
    keys = tuple(tree)

    def join(children: Sequence[Any]) -> Any:
        result = copy.copy(tree)
        result.update(zip(keys, children))
        return result

    return Branch(list(tree.values()), keys, join)


def branch(tree: Any) -> Branch | None:
    """The top level of a tree, or None for a leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return Branch(tree, len(tree), kind)
    if isinstance(tree, Variable):
        return None
    if hasattr(kind, "_split") and hasattr(kind, "_join"):
        children, extra = tree._split()
        return Branch(children, extra, lambda new: kind._join(new, extra))
    if isinstance(tree, tuple | list):
        return Branch(tree, len(tree), getattr(kind, "_make", kind))
    if isinstance(tree, dict):
        return _items(tree)
    if dataclasses.is_dataclass(kind):
        return _fields(tree, tuple(field.name for field in dataclasses.fields(kind)))
    if hasattr(kind, "DRJIT_STRUCT"):  # How programs ported from Dr.Jit list their fields.
        return _fields(tree, tuple(kind.DRJIT_STRUCT))
    return None


def field_names(tree: Any) -> tuple[str, ...]:
    """The names of a record's children. Empty for any other tree."""
    if dataclasses.is_dataclass(tree) and not hasattr(tree, "_split"):
        return tuple(field.name for field in dataclasses.fields(tree))
    return tuple(getattr(type(tree), "_fields", None) or getattr(type(tree), "DRJIT_STRUCT", ()))


def variables(tree: Any) -> Iterator[Variable]:
    """The flat arrays and cooperative vectors in a tree."""
    if isinstance(tree, Variable):
        yield tree
    elif (level := branch(tree)) is not None:
        for child in level.children:
            if isinstance(child, Variable):
                yield child
            else:
                yield from variables(child)


def map_tree(function: Callable[[Any], Any], tree: Any, stop: Any = Variable) -> Any:
    """A tree with `function(x)` in place of each instance `x` of the type or types `stop`."""
    if isinstance(tree, stop):
        return function(tree)
    level = branch(tree)
    if level is None:
        return tree
    return level.join([map_tree(function, child, stop) for child in level.children])
