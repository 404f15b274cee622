"""Places: the entries of objects that keep their identity, and may be shared or form cycles."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from jitcore.autodiff.variable import Variable
from jitcore.trees.kinds import ABSENT, FUNCTION, ClassInfo, Kind, Role, duplicate, kind_of, readers
from jitcore.trees.origins import is_inert

T = TypeVar("T")


class Place:
    """The entry `key` of `owner`, which held `value` when it was found inside of `parent`."""

    __slots__ = ("key", "kind", "owner", "parent", "value")

    def __init__(self, parent: Place | str, kind: Kind, owner: Any, key: Any, value: Any) -> None:
        self.parent, self.kind, self.owner, self.key, self.value = parent, kind, owner, key, value

    def _lineage(self) -> list[Place]:
        places = [self]
        while isinstance(parent := places[-1].parent, Place):
            places.append(parent)
        return places[::-1]

    @property
    def path(self) -> tuple[object, ...]:
        """The keys that lead here from the root."""
        return tuple(place.key for place in self._lineage())

    @property
    def label(self) -> str:
        """What the user would call it, such as `net.layers[0].bias`."""
        places = self._lineage()
        steps = "".join(place.kind.spell(place.key) for place in places)
        return f"{places[0].parent}{steps}".removeprefix(".")

    @property
    def can_set(self) -> bool:
        return self.kind.put is not None

    def get(self) -> object:
        """What is there now, or ABSENT."""
        if type(self.owner) is list:
            return self.owner[self.key] if self.key < len(self.owner) else ABSENT
        entries = self.owner if type(self.owner) is dict else self.kind.entries(self.owner)
        return entries.get(self.key, ABSENT)

    def set(self, value: object) -> None:
        """Put a value there, or with ABSENT remove the entry."""
        if self.kind.put is None or self.kind.remove is None:
            raise TypeError(f"cannot assign '{self.label}', part of a {type(self.owner).__name__}")
        if value is not ABSENT:
            self.kind.put(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            self.kind.remove(self.owner, self.key)


def is_data(place: Place) -> bool:
    """Anything but a function, a bound method or a partial."""
    kind = kind_of(type(place.value))
    return kind is not None and kind.role is not Role.CODE


def is_reachable(place: Place) -> bool:
    """Anything but a function of Python's, NumPy's or ours."""
    return kind_of(type(place.value)) is not FUNCTION or not is_inert(place.value.__module__)


def _inside(parent: Place | str, item: object, enter: object) -> list[Place]:
    if (kind := kind_of(type(item))) is None:
        return []
    if enter is not is_reachable:  # That is a search for what some code may touch by itself.
        readers.tell(item, whole=False)
    return [Place(parent, kind, item, *entry) for entry in reversed(kind.entries(item).items())]


def walk(
    root: object, enter: Callable[[Place], bool] = is_data, label: str = ""
) -> Iterator[Place]:
    """All places in `root`, depth first. An object that several of them hold is entered once.

    `enter` is asked about each value that has entries, a tensor or a nested array included.
    """
    todo, entered = _inside(label, root, enter), {id(root): root}
    while todo:
        yield (place := todo.pop())
        value = place.value
        if kind_of(type(value)) and id(value) not in entered and enter(place):
            entered[id(value)] = value
            todo += _inside(place, value, enter)


def holds_arrays(root: object, enter: Callable[[Place], bool] = is_data) -> bool:
    return isinstance(root, Variable) or any(
        isinstance(place.value, Variable) for place in walk(root, enter)
    )


def owners(places: list[Place], ends: list[Place]) -> dict[int, object]:
    """The objects, by their ids, from which the `places` of a walk lead to one of `ends`."""
    holders = collections.defaultdict(list)
    for place in places:
        holders[id(place.value)].append(place.owner)
    found, todo = {}, [place.owner for place in ends]
    while todo:
        if id(owner := todo.pop()) not in found:
            found[id(owner)] = owner
            todo += holders[id(owner)]
    return found


def rebuilt(root: T, places: list[Place], new: Mapping[Place, object]) -> T:
    """A copy of `root` with new values in some `places` of a walk. It shares all that it can."""
    changed = owners(places, list(new))
    contents: dict[int, list[Place]] = {key: [] for key in changed}
    for place in places:
        contents.get(id(place.owner), []).append(place)
    # Mutable objects exist before they are filled, so that cycles close.
    mutable = [own[0] for own in contents.values() if own[0].can_set]
    copies = {id(p.owner): duplicate(p.owner) for p in mutable if p.kind.role is not Role.CODE}
    copier = _Copier(contents, new, copies)
    for key, copy in list(copies.items()):
        for place in contents[key]:
            place.kind.put(copy, place.key, copier.value(place))  # type: ignore[misc]
    return cast(T, copier.counterpart(root))


class _Copier(NamedTuple):
    contents: dict[int, list[Place]]  # Of each object that changes, by its id.
    new: Mapping[Place, object]
    copies: dict[int, object]

    def value(self, place: Place) -> object:
        return self.new[place] if place in self.new else self.counterpart(place.value)

    def counterpart(self, item: object) -> object:
        if id(item) not in self.copies and (own := self.contents.get(id(item))):
            self.copies[id(item)] = own[0].kind.rebuild(item, {p.key: self.value(p) for p in own})
        return self.copies.get(id(item), item)


def replaced(
    root: T,
    function: Callable[[Any], object],
    stop: ClassInfo,
    enter: Callable[[Place], bool] = is_data,
) -> T:
    """`root` with `function(x)` for each `x` of the type or types `stop` inside it.

    Only the objects that lead to a change are copied. Shared ones stay shared.
    """
    places = list(walk(root, lambda place: not isinstance(place.value, stop) and enter(place)))
    results = {place: function(place.value) for place in places if isinstance(place.value, stop)}
    return rebuilt(root, places, {p: new for p, new in results.items() if new is not p.value})
