"""Finding and naming the arrays in a module, and making altered copies of it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from types import UnionType
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

from jitcore import trees
from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.coop import CoopVec, MatrixView
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32
from jitcore.textures.texture import Texture
from jitcore.trees import Place, Role

PACKED_NAME = "weights"
Path = tuple[object, ...]
Ties = tuple[tuple[Path, Path], ...]


class Network(Protocol):
    """An `nn.Module`, whose class is built on this package."""

    prefix: str

    def _is_allocated(self) -> bool: ...


M = TypeVar("M", bound=Network)


class Group(NamedTuple):
    """One parameter, and the places that hold it or a view of it. The first one names it."""

    array: Any
    places: list[Place]

    @property
    def is_packed(self) -> bool:
        return isinstance(self.places[0].value, MatrixView)

    @property
    def grid(self) -> Any:
        """The hash grid whose table this is, or None. A table comes in several widths."""
        first = self.places[0]
        return first.owner if first.key == "data" and hasattr(first.owner, "_layout") else None


def is_module(item: object) -> TypeGuard[Network]:
    return hasattr(type(item), "_map_matrices")


def array_at(place: Place) -> Any:
    return place.value.buffer if type(place.value) is MatrixView else place.value


def _is_hidden(place: Place) -> bool:
    """Whether an attribute is declared to hold no parameter."""
    owner = place.owner
    if is_module(owner):
        listed = getattr(owner, "DRJIT_STRUCT", None)  # How programs ported from Dr.Jit say so.
        return place.key[0] == "_" if listed is None else place.key not in listed
    return place.kind.role is Role.OBJECT and str(place.key)[0] == "_"


def _is_open(place: Place) -> bool:
    """Whether to look inside. Of our own objects, only modules and textures have parameters."""
    role = trees.kind_of(type(value := place.value)).role  # type: ignore[union-attr]
    if role is Role.SEALED:
        return is_module(value) or isinstance(value, Texture)
    return role is not Role.CODE


def _is_public(place: Place) -> bool:
    return _is_open(place) and not _is_hidden(place)


def contents(module: object, *, hidden: bool = False) -> list[Place]:
    """All places in a module, without or with those that are declared to hold no parameter."""
    if hidden:
        return list(trees.walk(module, _is_open))
    return [place for place in trees.walk(module, _is_public) if not _is_hidden(place)]


def is_parameter(value: object) -> bool:
    if isinstance(value, ArrayBase):
        return value._dtype.is_float and not isinstance(value, CoopVec)
    return type(value) is MatrixView


def parameters(module: object, *, hidden: bool = False) -> list[Place]:
    """Every float array and every matrix view."""
    return [place for place in contents(module, hidden=hidden) if is_parameter(place.value)]


def require_weights(action: str, module: Network) -> None:
    for part in module, *(place.value for place in contents(module)):
        if is_module(part) and not part._is_allocated():
            raise ValueError(f"{action}: {part} has no weights. Call net = net.alloc(...) first")


def path_of(place: Place) -> Path:
    """A texture's tensor goes by the name of the texture."""
    return place.path[:-1] if isinstance(place.owner, Texture) else place.path


def dotted(module: Network, path: Path) -> str:
    return ".".join(map(str, (module.prefix, *path) if module.prefix else path))


def named(module: Network, *, by_buffer: bool = True) -> dict[str, Group]:
    """The parameters by name. With `by_buffer`, the views of one buffer are one parameter."""
    groups: dict[int, Group] = {}
    for place in parameters(module):
        array = array_at(place)
        key = id(array if by_buffer else place.value)
        groups.setdefault(key, Group(array, [])).places.append(place)
    paths = [path_of(group.places[0]) for group in groups.values()]
    packed = [i for i, group in enumerate(groups.values()) if by_buffer and group.is_packed]
    for i in packed:
        paths[i] = _buffer_path(paths[i], [paths[j] for j in packed if j != i], paths)
    result = {dotted(module, path): group for path, group in zip(paths, groups.values())}
    if len(result) < len(paths):
        names = [dotted(module, path) for path in paths]
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two parameters of {type(module).__name__} are both called {twice!r}")
    return result


def with_aliases(module: Network) -> dict[str, Group]:
    """Like `named`, but with the hidden places that hold a parameter too, such as `_W = W.T`."""
    found = named(module)
    by_array = {id(group.array): group for group in found.values()}
    known = {(id(p.owner), p.key) for group in found.values() for p in group.places}
    for place in parameters(module, hidden=True):
        if (id(place.owner), place.key) not in known and id(array_at(place)) in by_array:
            by_array[id(array_at(place))].places.append(place)
    return found


def _buffer_path(path: Path, rivals: list[Path], taken: list[Path]) -> Path:
    """A buffer is the `weights` of the outermost part of the module that holds no other."""
    for depth in range(len(path)):
        stem = path[:depth]
        if (*stem, PACKED_NAME) not in taken and all(other[:depth] != stem for other in rivals):
            return (*stem, PACKED_NAME)
    return path


def spelled(keys: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """The key for each of the names that has one: the name itself, or PyTorch's form of it."""

    def plain(name: str) -> str:
        parts = (part for part in str(name).split(".") if part != "layers")
        return ".".join("weight" if part == "weights" else part for part in parts)

    given, wanted = dict.fromkeys(keys), dict.fromkeys(names)
    others = {plain(key): key for key in given if key not in wanted}
    found = {name: name if name in given else others.get(plain(name)) for name in wanted}
    return {name: key for name, key in found.items() if key is not None}


def rebuilt(module: M, function: Callable[[Place], object], stop: type | UnionType) -> M:
    """A module with `function(place)` for each value of the types `stop`. The rest is shared."""
    places = list(trees.walk(module, lambda p: not isinstance(p.value, stop) and _is_public(p)))
    new = {p: function(p) for p in places if isinstance(p.value, stop) and not _is_hidden(p)}
    changes = {p: x for p, x in new.items() if x is not p.value}
    return trees.places.rebuilt(module, places, changes)


def separate(module: M) -> M:
    """A copy that shares no array or generator with the original, and has the same ties within."""
    copies: dict[int, object] = {}

    def own(item: object) -> Any:
        if id(item) not in copies:
            if isinstance(item, MatrixView):
                copies[id(item)] = dataclasses.replace(item, buffer=own(item.buffer))
            else:
                is_array = isinstance(item, ArrayBase)
                copies[id(item)] = derivatives.detach(item) if is_array else copy.copy(item)
        return copies[id(item)]

    kinds = ArrayBase, MatrixView, Generator, PCG32
    public = {id(array_at(place)) for place in contents(module) if isinstance(place.value, kinds)}
    places = contents(module, hidden=True)
    new = {place: own(place.value) for place in places if id(array_at(place)) in public}
    return trees.places.rebuilt(module, places, new)


def untied(module: M) -> tuple[M, Ties]:
    """A module with None wherever it holds something a second time, and both paths to each such.

    A second view of a buffer stays, but is listed.
    """
    first: dict[int, Place] = {}
    ties, gaps = [], dict[Place, None]()
    for place in (places := contents(module, hidden=True)):
        value = place.value
        is_wanted = isinstance(value, ArrayBase | MatrixView | Texture | list | dict)
        if not (is_wanted or is_module(value)):
            continue
        if (earlier := first.setdefault(id(array_at(place)), place)) is not place:
            ties.append((_path_to_array(place), _path_to_array(earlier)))
            if type(value) is not MatrixView:
                gaps[place] = None
    return trees.places.rebuilt(module, places, gaps) if gaps else module, tuple(ties)


def _path_to_array(place: Place) -> Path:
    return (*place.path, "buffer") if type(place.value) is MatrixView else place.path
