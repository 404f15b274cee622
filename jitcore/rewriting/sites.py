"""Finding the state of a rewritten statement: the places that hold what it can reach.

A place is a variable, or an attribute of an object that is no tree. The search starts from the
variables that the statement mentions, and goes on through objects, bound methods and closures.
"""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitcore.control.parts import UNBOUND, Part, is_object, leaves
from jitcore.rewriting.analysis import Jump
from jitcore.rewriting.recompilation import PREFIX
from jitcore.trees.kinds import OBJECT, RECORD, Role, cells_of, kind_of
from jitcore.trees.origins import is_inert

_CELL = "cell_contents"


@dataclass(frozen=True)
class Site:
    """What the source says about one `while` or `if` statement."""

    filename: str
    line: int
    names: tuple[str, ...]  # The variables that it mentions.
    local: frozenset[str]  # The function's own, which no other thread sees.
    assigned: frozenset[str]
    temporary: frozenset[str]  # Assigned, and no later iteration or statement reads them.
    stored: tuple[tuple[str, ...], ...]  # The paths of its assignments to attributes and items.
    excluded: frozenset[str]
    jump: Jump | None
    changing: set[str] = field(default_factory=set)  # Places that earlier runs saw it change.


@dataclass(eq=False)
class Place:
    """An attribute of `owner`, or an entry if `owner` is a dict of globals."""

    label: str
    owner: Any
    key: str
    assigned: bool = False  # By the statement itself, as a whole.
    stored: bool = False  # Or in part.
    is_variable: bool = False

    def get(self) -> object:
        if isinstance(self.owner, dict):
            return self.owner.get(self.key, UNBOUND)
        try:
            return object.__getattribute__(self.owner, self.key)
        except (AttributeError, ValueError):  # An empty cell raises the latter.
            return UNBOUND

    def set(self, value: object) -> None:
        if value is self.get():
            return
        is_dict = isinstance(self.owner, dict)
        if value is UNBOUND:
            (dict.__delitem__ if is_dict else object.__delattr__)(self.owner, self.key)
        else:
            (dict.__setitem__ if is_dict else object.__setattr__)(self.owner, self.key, value)


def find_places(site: Site, blocks: Sequence[types.FunctionType]) -> dict[Place, Part]:
    """The places that a statement assigns, and those from which it can reach an array.

    Each comes with a snapshot of what it holds.
    """
    search = _Search(site)
    cells = dict(pair for block in blocks for pair in _cells(block))
    namespace, roots = blocks[0].__globals__, {}
    for name in site.names:
        owner, key = (cells[name], _CELL) if name in cells else (namespace, name)
        roots[name] = search.add(Place(name, owner, key, name in site.assigned, is_variable=True))
    for name, *attributes in site.stored:
        search.mark_stored(roots[name], attributes)
    return search.run()


def _cells(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    pairs = cells_of(function).items()
    return ((name, cell) for name, cell in pairs if not name.startswith(PREFIX))


class _Search:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.places: dict[tuple[int, str], Place] = {}
        self.todo: list[Place] = []
        self.visited: set[int] = set()

    def add(self, place: Place) -> Place:
        known = self.places.setdefault((id(place.owner), place.key), place)
        if known is place and place.label not in self.site.excluded:
            self.todo.append(place)
        return known

    def mark_stored(self, place: Place, attributes: list[str]) -> None:
        """Follow a path to the place that holds what is assigned, even if that is new."""
        for name in attributes:
            owner = place.get()
            if kind_of(type(owner)) is not OBJECT:
                break
            if isinstance(getattr(type(owner), name, None), property):
                return  # What its setter assigns is found with the rest of the object.
            place = self.add(Place(f"{place.label}.{name}", owner, name))
        place.stored = True

    def run(self) -> dict[Place, Part]:
        found = {}
        for place in self.todo:  # Which grows on the way.
            root = Part(place.get(), place.label, objects=False)
            if place.assigned or place.stored or leaves([root]):
                # It may become state as a whole, and so may the objects in it.
                if any(is_object(part.source) for part in root.walk()):
                    root = Part(root.source, place.label)
                found[place] = root
            for part in root.walk():
                if part.level is None and not part.is_variable:
                    self._enter(part.source, part.path)
        return found

    def _enter(self, thing: object, path: str) -> None:
        kind = kind_of(type(thing))
        if kind is None or id(thing) in self.visited:
            return
        self.visited.add(id(thing))
        if type(thing) is types.FunctionType:
            for name, cell in () if is_inert(thing.__module__) else _cells(thing):
                self.add(Place(f"{name} in {path}", cell, _CELL))
        elif kind is OBJECT or kind is RECORD:
            for name in kind.entries(thing):
                self.add(Place(f"{path}.{name}", thing, name))
        elif kind.role is not Role.SEALED:
            for key, value in kind.entries(thing).items():
                self._enter(value, path + kind.spell(key))
