"""Links: how an optimizer puts each new value of a parameter into the modules that compute with it.

A module and its optimizer hold one and the same array, and either may replace it. The optimizer
does so through its links. A module just takes a new leaf of the tape, which the optimizer adopts
when it next looks. So a module refers to no optimizer, and an array that was handed out keeps its
values. The weak tables here decide nothing that a replay of a frozen function would have to repeat.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

from jitcore import trees
from jitcore.array import derivatives
from jitcore.autodiff import tape
from jitcore.autodiff.tape import Vertex
from jitcore.autodiff.variable import Variable
from jitcore.coop import MatrixView
from jitcore.parameters import naming
from jitcore.parameters.naming import Network, Path
from jitcore.trees import Place

T = TypeVar("T")


@dataclass(eq=False)
class Link:
    """The entry `key` of `owner`, or what the keys `inner` lead to in an immutable entry."""

    owner: Any
    key: object
    inner: Path = ()

    @classmethod
    def to(cls, place: Place) -> Link:
        """The link to the array in a place. There is only one at a time."""
        link = cls(place.value, "buffer") if type(place.value) is MatrixView else cls.at(place)
        return _links.setdefault((id(link.owner), link.key, link.inner), link)

    @classmethod
    def at(cls, place: Place) -> Link:
        inner: Path = ()
        while not place.can_set and isinstance(place.parent, Place):
            place, inner = place.parent, (place.key, *inner)
        return cls(place.owner, place.key, inner)

    def get(self) -> Any:
        """What is there now, or None."""
        if type(self.owner) is MatrixView:
            return self.owner.buffer
        return _follow(self.owner, (self.key, *self.inner))

    def set(self, value: object) -> None:
        if self.inner:
            value = _with(_follow(self.owner, (self.key,)), self.inner, value)
        _kind(self.owner).put(self.owner, self.key, value)

    @property
    def is_trained(self) -> bool:
        return self in _networks

    @property
    def is_abandoned(self) -> bool:
        """Whether the network that was given to the optimizer is gone."""
        return self in _networks and _networks[self][0]() is None

    def belongs_to(self, module: object) -> bool:
        return module is not None and self in _networks and _networks[self][0]() is module

    def starts_at(self, module: object) -> bool:
        """Whether this module was given to the optimizer, and still has this place."""
        return self.belongs_to(module) and _follow(module, _networks[self][1]) is self.owner


_links: WeakValueDictionary[tuple[int, object, Path], Link] = WeakValueDictionary()
_networks: WeakKeyDictionary[Link, tuple[ref[Network], Path]] = WeakKeyDictionary()
"""For the links of optimizers, the outermost module, and the way from it to the owner."""
modules: WeakValueDictionary[int, Network] = WeakValueDictionary()
"""By id. An optimizer that is given a bare array looks here for who computes with it."""
lent: WeakSet[Link] = WeakSet()
"""Those whose array was last fetched from the optimizer, and not from the module."""
stand_ins: WeakKeyDictionary[Link, ref[Variable]] = WeakKeyDictionary()
"""What was computed from such an array and then put in its place, until the next step."""
packed: WeakKeyDictionary[Link, tuple[ref[Network], Path]] = WeakKeyDictionary()
"""The latest packed copy of a trained matrix: its module, and the way from that to the view."""


def _kind(item: object) -> Any:
    return trees.kind_of(type(item))


def _follow(item: Any, path: Path) -> Any:
    for key in path:
        if type(item) is tuple and type(key) is int and key < len(item):
            item = item[key]
        elif (kind := _kind(item)) and kind.role is trees.Role.SEALED and hasattr(item, "__dict__"):
            item = vars(item).get(key)  # A module, through which each step looks.
        else:
            item = kind.entries(item).get(key) if kind else None
    return item


def _with(item: object, path: Path, value: object) -> object:
    if not path:
        return value
    entries = _kind(item).entries(item)
    return _kind(item).rebuild(item, entries | {path[0]: _with(entries[path[0]], path[1:], value)})


def tie(module: object, path: Path, earlier: Path) -> None:
    """Make a path lead to the same object as another."""
    for depth in reversed(range(len(path))):
        owner = _follow(module, path[:depth])
        if _kind(owner).put is not None:
            return Link(owner, path[depth], path[depth + 1 :]).set(_follow(module, earlier))


def to_all(found: Iterable[Place]) -> tuple[Link, ...]:
    return tuple(dict.fromkeys(map(Link.to, found)))


def joined(first: Sequence[Link], second: Sequence[Link]) -> tuple[Link, ...]:
    return tuple(dict.fromkeys((*first, *second)))


def for_training(module: Network, found: Sequence[Place]) -> tuple[Link, ...]:
    """Links to places in a module, for an optimizer to keep."""
    links = [Link.to(place) for place in found]
    for link, place in zip(links, found):
        path = place.path if link.owner is place.value else place.path[: -1 - len(link.inner)]
        if not link.is_trained or link.is_abandoned or len(path) > len(_networks[link][1]):
            _networks[link] = ref(module), path
    return tuple(dict.fromkeys(links))


def holders(arrays: Iterable[object]) -> dict[int, tuple[Link, ...]]:
    """By their ids, links to wherever a module has one of these very arrays as a parameter."""
    found: dict[int, tuple[Link, ...]] = dict.fromkeys(map(id, arrays), ())
    for weak in modules.valuerefs() if found else ():
        module = weak()
        if module is not None and any(
            id(naming.array_at(p)) in found for p in naming.parameters(module)
        ):
            for array, held in naming.with_aliases(module).values():
                if id(array) in found:
                    found[id(array)] = joined(found[id(array)], for_training(module, held))
    return found


def note_packing(source: Network, copy: Network) -> None:
    for place in naming.parameters(source) if _networks else ():
        is_new = type(_follow(copy, place.path)) is MatrixView is not type(place.value)
        if is_new and (link := Link.to(place)).is_trained:
            packed[link] = ref(copy), place.path


def packed_view(link: Link) -> tuple[Network | None, MatrixView | None]:
    """The module and the view that an abandoned matrix lives on in, or None twice."""
    weak, path = packed.get(link, (None, ()))
    module = weak() if weak and link.is_abandoned else None
    return module, _follow(module, path)


def vertices(array: object) -> list[Vertex | None]:
    if isinstance(array, Variable):
        return [tape.vertex_of(array)]
    return [tape.vertex_of(leaf) for leaf in trees.variables(array)]


def is_leaf(array: object) -> bool:
    """Whether gradients stay with an array."""
    return all(vertex is not None and vertex.op is tape.Mark.LEAF for vertex in vertices(array))


def as_leaf(array: T) -> T:
    """A copy that collects gradients of its own, even while tracking is suspended."""
    with derivatives.resume_grad():
        derivatives.enable_grad(result := derivatives.detach(array))
    return result


def _is_taken(array: object) -> bool:
    """Whether a leaf has a gradient already, or is a parameter that some optimizer trains."""
    own = set(vertices(array))
    trained = (vertex for link in list(_networks) for vertex in vertices(link.get()))
    return any(v and v.grad is not None for v in own) or not own.isdisjoint(trained)


def _is_borrowed(array: object) -> bool:
    """Whether a leaf comes from a module in training, whose gradient a copy must not add to."""
    own = vertices(array)
    return any(link not in lent and vertices(link.get()) == own for link in list(_networks))


def assign(links: Sequence[Link], array: object) -> None:
    """Give a parameter of a module a new value, from which its optimizer, if any, trains on."""
    if any(link.is_trained for link in links) and any(vertices(links[0].get())):
        if is_leaf(array):
            array = as_leaf(array) if _is_taken(array) else array
        elif any(vertices(array)) and not lent.isdisjoint(links):
            stand_ins.update(dict.fromkeys(links, ref(next(trees.variables(array)))))
        else:
            array = as_leaf(array)
    elif is_leaf(array) and _is_borrowed(array):
        array = derivatives.detach(array)
    for link in links:
        link.set(array)


def trained_at(module: Network, name: str) -> Link | None:
    """The link of an optimizer to an attribute of a module."""
    link = _links.get((id(module), name, ()))
    return link if link is not None and link.is_trained else None


def stands_in(link: Link, array: object) -> bool:
    return link in stand_ins and stand_ins[link]() is next(trees.variables(array), None)
