"""Trees: containers and objects as values, with Variables and anything else as leaves.

A class of our own takes part through two methods: `_split()` gives its children and some hashable
extra data, and the class method `_join(children, extra)` puts an instance together from them.

Any other object may be part of a cycle. So it is one level together with all that it holds, whose
children are the arrays in it and the numbers beside them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import NDArray
from jitcore.trees.kinds import (
    MAPPING,
    RECORD,
    SEALED,
    TUPLE,
    Attribute,
    ClassInfo,
    Kind,
    Role,
    duplicate,
    kind_of,
    readers,
)
from jitcore.trees.origins import package_of
from jitcore.trees.places import Place, holds_arrays, is_data, owners, rebuilt, walk

T = TypeVar("T")


class Branch(NamedTuple):
    """One level of a tree."""

    children: Sequence[Any]
    extra: Any  # The length, the keys or the names, or what `_split` gave.
    join: Callable[[Sequence[object]], Any]  # A tree like this one, with other children.


def _sequence(tree: list[object] | tuple[object, ...]) -> Branch:
    return Branch(tree, len(tree), type(tree))


def _named_tuple(tree: Any) -> Branch:
    return Branch(tree, len(tree), tree._make)


def _dict(tree: dict[object, object]) -> Branch:
    keys = tuple(tree)
    return Branch(list(tree.values()), keys, lambda new: dict(zip(keys, new)))


def _ndarray(tree: NDArray) -> Branch | None:
    if tree.dtype != object or not holds_arrays(children := list(tree.flat)):
        return None
    return Branch(children, tree.shape, lambda new: np.fromiter(new, object).reshape(tree.shape))


def _sealed(tree: Any) -> Branch:
    kind, (children, extra) = type(tree), tree._split()
    return Branch(children, extra, lambda new: kind._join(new, extra))


def _container(kind: Kind, tree: object) -> Branch | None:
    entries = kind.entries(tree)
    extras = [key for key in entries if type(key) is Attribute]
    if extras and holds_arrays([entries[key] for key in extras]):
        return _object(tree)
    keys = tuple(entries)[: len(entries) - len(extras)]
    extra = keys if kind.entries is MAPPING.entries or isinstance(tree, dict) else len(keys)
    children = [entries[key] for key in keys]
    return Branch(children, extra, lambda new: kind.rebuild(tree, entries | dict(zip(keys, new))))


def _record(names: tuple[str, ...], declared: frozenset[str], tree: object) -> Branch | None:
    if not declared.issuperset(getattr(tree, "__dict__", ())):
        extras = [value for name, value in RECORD.entries(tree).items() if name not in declared]
        if holds_arrays(extras):
            return _object(tree)

    def join(children: Sequence[object]) -> object:
        result = duplicate(tree)
        for name, child in zip(names, children):
            object.__setattr__(result, name, child)  # A frozen dataclass has no other way.
        return result

    return Branch([getattr(tree, name) for name in names], names, join)


def _is_closed(item: object) -> bool:
    """Whether this is an object of ours from which no way leads back to one of the user's."""
    return kind_of(type(item)) is SEALED and not any(
        (kind := kind_of(type(place.value))) and (kind.role is Role.OBJECT or kind is RECORD)
        for place in walk(item)
    )


def _object(tree: object, wanted: ClassInfo = Variable, numbers: bool = True) -> Branch | None:
    places = list(walk(tree, lambda place: is_data(place) and not _is_closed(place.value)))
    ends = [p for p in places if isinstance(p.value, wanted) or _is_closed(p.value)]
    if not ends:
        return None
    holders, arrays = owners(places, ends), set(ends)
    for holder in holders.values():
        readers.tell(holder, whole=numbers)

    def is_number(place: Place) -> bool:
        own = numbers and id(place.owner) in holders and place.kind is not SEALED
        return own and type(place.value) in (bool, int, float)

    chosen = [place for place in places if place in arrays or is_number(place)]
    children, names = [p.value for p in chosen], tuple(p.label for p in chosen)
    return Branch(children, names, lambda new: rebuilt(tree, places, dict(zip(chosen, new))))


def _plain(tree: object) -> Branch | None:
    """The items of an iterable need not be its attributes."""
    return (
        None if hasattr(type(tree), "__iter__") and not isinstance(tree, Mapping) else _object(tree)
    )


def _declared(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(getattr(kind, "DRJIT_STRUCT", ()))


_Splitter = Callable[..., Branch | None]


class _Splitters(dict[type, _Splitter | None]):
    """For each type, what takes its instances apart."""

    def __missing__(self, of: type) -> _Splitter | None:
        if len(self) > 1024:  # Or classes that are made on the fly would never die.
            self.clear()
        kind = kind_of(of)
        split: _Splitter | None = None
        if of in (tuple, list, dict):
            split = _dict if of is dict else _sequence
        elif of is np.ndarray:
            split = _ndarray
        elif kind is TUPLE and hasattr(of, "_make"):
            split = _named_tuple
        elif kind is RECORD:
            names = _declared(of)
            split = functools.partial(_record, names, frozenset(names))
        elif kind is not None:
            container = functools.partial(_container, kind)
            others: dict[Role, _Splitter] = {Role.SEALED: _sealed, Role.OBJECT: _plain}
            split = container if kind.role is Role.CONTAINER else others.get(kind.role)
        return self.setdefault(of, split)


_splitters = _Splitters()


def branch(tree: object, of_iterables: bool = False) -> Branch | None:
    """The top level of a tree, or None for a leaf.

    An object that can be iterated is a leaf to those who want its items, unless `of_iterables`.
    """
    split = _splitters[type(tree)]
    return _object(tree) if of_iterables and split is _plain else split and split(tree)


def entry_branch(tree: object) -> Branch | None:
    """Like `branch`, but each object is a level of its own, with all of its entries."""
    kind = kind_of(type(tree))
    if kind is None or kind.role is Role.CODE:
        return None
    if kind.role is Role.SEALED or type(tree) in (tuple, list, dict):
        return branch(tree)
    readers.tell(tree, whole=True)
    entries = kind.entries(tree)
    # The order in which attributes were first assigned means nothing.
    keys = tuple(sorted(entries) if kind.step == ".{}" else entries)
    children = [entries[key] for key in keys]
    return Branch(children, keys, lambda new: kind.rebuild(tree, dict(zip(keys, new))))


def listed(tree: Any) -> Any:
    """An iterator as a list. That uses it up, so only a whole argument may be one."""
    return list(tree) if hasattr(type(tree), "__next__") and not _splitters[type(tree)] else tree


def field_names(tree: object) -> tuple[str, ...]:
    """The names of the children of a record or an object. Empty for any other tree."""
    kind = kind_of(type(tree))
    if kind is not None and (kind is RECORD or kind.role is Role.OBJECT):
        return level.extra if (level := branch(tree)) else ()
    return tuple(getattr(type(tree), "_fields", None) or getattr(type(tree), "DRJIT_STRUCT", ()))


def variables(tree: object) -> Iterator[Variable]:
    """The flat arrays and cooperative vectors in a tree."""
    return iter(_collect((tree,), []))


def _collect(trees: Iterable[Any], found: list[Variable]) -> list[Variable]:
    for tree in trees:
        if isinstance(tree, Variable):
            found.append(tree)
        elif (split := _splitters[type(tree)]) is _sealed:  # These four need no `Branch`.
            _collect(tree._split()[0], found)
        elif split is _sequence or split is _named_tuple:
            _collect(tree, found)
        elif split is _dict:
            _collect([*tree.values()], found)
        elif split is None:
            continue
        elif level := _object(tree, numbers=False) if split is _plain else split(tree):
            _collect(level.children, found)
    return found


def map_tree(function: Callable[[Any], object], tree: T, stop: ClassInfo = Variable) -> T:
    """A tree with `function(x)` in place of each instance `x` of the type or types `stop`."""
    if isinstance(tree, stop):
        return function(tree)  # type: ignore[return-value]
    split = _splitters[type(tree)]
    if split is _plain:
        # A placeholder of ours may stand where an array was.
        is_ours = isinstance(stop, type) and package_of(stop.__module__) == "jitcore"
        level = _object(tree, (Variable, stop) if is_ours else Variable)
    else:
        level = split and split(tree)
    if level is None:
        return tree
    mapped: T = level.join([map_tree(function, child, stop) for child in level.children])
    return mapped
