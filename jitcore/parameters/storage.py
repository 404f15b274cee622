"""The arrays of a module as the contents of a file, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcore import trees
from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.flat import flat_type
from jitcore.array.kinds import ScalarBase
from jitcore.coop import CoopVec, MatrixView
from jitcore.interop.exchange import as_tensor
from jitcore.ir.dtypes import LABELLED, NDArray, from_numpy
from jitcore.parameters import assignment, links, naming
from jitcore.parameters.files import NAMES, PARTS_KEY, VERSION_KEY, Contents
from jitcore.parameters.naming import Group, Network
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32
from jitcore.trees import Place

ENLARGED_KEY = "jitcore.enlarged_levels."
Change = Callable[[], None]
"""Loading first checks everything, and gives these. None of them can fail."""


class _Entry(NamedTuple):
    group: Group
    is_hidden: bool = False  # It may be a cache: a file need not have it, or in this shape.
    part: str = ""  # If the group has a generator in place of an array, one of its attributes.

    @property
    def is_of_version_1(self) -> bool:
        """Whether version 1 has it: a float array in modules, tuples, lists, dicts and fields."""
        is_float = isinstance(self.group.array, ArrayBase) and self.group.array._dtype.is_float
        if self.is_hidden or not is_float or isinstance(self.group.array, CoopVec):
            return False
        return all(map(_is_classic, self.group.places[0]._lineage()))


def _is_classic(place: Place) -> bool:
    if isinstance(place.owner, tuple | list | dict):
        return not isinstance(place.key, trees.kinds.Attribute)
    is_field = place.kind is trees.kinds.RECORD and place.key in trees.kinds.attributes(place.owner)
    declared = getattr(
        place.owner, "__dataclass_fields__", getattr(place.owner, "DRJIT_STRUCT", ())
    )
    return naming.is_module(place.owner) or (is_field and place.key in declared)


def generator_parts(generator: Generator | PCG32) -> dict[str, str]:
    """The attributes that hold its state, by their names in a file."""
    names = ("state", "inc") if isinstance(generator, PCG32) else ("_seed", "_counter")
    return {name.lstrip("_"): name for name in names}


def download_part(generator: Generator | PCG32, part: str) -> NDArray:
    state = getattr(generator, part)
    return np.array([state], np.uint64) if isinstance(state, int) else download(state)


def change_to_part(generator: Generator | PCG32, part: str, values: NDArray, what: str) -> Change:
    """A generator takes any width. One that has not met a back end yet chooses none for this."""
    if values.dtype != np.uint64 or values.ndim != 1:
        raise ValueError(f"{what} is no state of a generator, which is a list of U64")

    def change() -> None:
        if isinstance(getattr(generator, part), int) and len(values) == 1:
            return setattr(generator, part, values.item())
        generator._split()  # Puts it on a back end.
        state = getattr(generator, part)
        state._assign(type(state)(values))

    return change


def _entries(module: Network) -> dict[str, _Entry]:
    """The parameters of the unpacked module, and then all other arrays and generators in it."""
    entries = {name: _Entry(g) for name, g in naming.named(module, by_buffer=False).items()}
    parameters = {id(entry.group.array) for entry in entries.values()}
    others: dict[int, Group] = {}
    for hidden in False, True:
        for place in naming.contents(module, hidden=hidden):
            value, name = place.value, naming.dotted(module, naming.path_of(place))
            if id(naming.array_at(place)) in parameters:
                continue
            if id(value) in others:
                others[id(value)].places.append(place)
            elif isinstance(value, Generator | PCG32):
                others[id(value)] = Group(value, [])
                for short, part in generator_parts(value).items():
                    entries[f"{name}.{short}"] = _Entry(Group(value, [place]), hidden, part)
            elif _is_storable(value):
                others[id(value)] = Group(naming.array_at(place), [place])
                entries[name] = _Entry(others[id(value)], hidden)
            elif not hidden and (
                hasattr(type(value), "__dlpack__") or isinstance(value, np.ndarray)
            ):
                raise TypeError(
                    f"cannot store {name!r}, a {type(value).__name__} of {value.dtype}. Make it a "
                    "jitcore array, or start its name with an underscore to leave it out"
                )
    return entries


def _is_storable(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.name in LABELLED
    if isinstance(value, ArrayBase):
        return all(leaf._node.scope is None for leaf in trees.variables(value))
    return isinstance(value, MatrixView | ScalarBase)


def download(array: object) -> NDArray:
    """A copy of the elements of an array of any kind, in the array's shape."""
    if isinstance(array, ArrayBase):
        array = as_tensor(derivatives.detach(array)).numpy()
    return np.array(array, order="C")


def upload(like: Any, values: NDArray) -> Any:
    """The inverse of `download`."""
    if isinstance(like, CoopVec):
        return CoopVec(*map(flat_type(like), values))
    return values if isinstance(like, np.ndarray) else type(like)(values)


def _positions(place: Place) -> NDArray:
    """Where the elements of a view are in its buffer, in the shape in which they are stored."""
    matrix = place.value._matrix()
    positions: NDArray = place.value._index(*np.indices(matrix.shape))
    is_vector = matrix.cols.size == 1 and place.key != "weights"
    return positions[:, 0] if is_vector else positions


def _buffers(entries: dict[str, _Entry]) -> dict[int, NDArray]:
    """The elements of the buffers behind views, by id."""
    arrays = {id(e.group.array): e.group.array for e in entries.values() if e.group.is_packed}
    return {key: download(array) for key, array in arrays.items()}


def contents_of(module: Network) -> Contents:
    """They have the lowest version that can say what they mean."""
    entries = _entries(module)
    buffers, tensors, metadata = _buffers(entries), {}, {}
    for name, (group, _, part) in entries.items():
        if part:
            tensors[name] = download_part(group.array, part)
        elif group.is_packed:
            tensors[name] = buffers[id(group.array)][_positions(group.places[0])]
        else:
            tensors[name] = download(group.array)
        if group.grid is not None and (enlarged := group.grid._layout(len(group.array)).enlarged):
            metadata[ENLARGED_KEY + name] = str(enlarged)
    is_plain = not metadata and all(entry.is_of_version_1 for entry in entries.values())
    is_plain &= not any(from_numpy(values.dtype).dropped for values in tensors.values())
    return Contents(tensors, metadata | {VERSION_KEY: "1" if is_plain else "2"})


def _matched(entries: dict[str, _Entry], contents: Contents, source: str) -> dict[str, str]:
    """The key in the file of each entry that it has."""
    version, keys = contents.metadata.get(VERSION_KEY), contents.tensors
    if PARTS_KEY in contents.metadata:
        raise ValueError(f"{source} is a checkpoint. Read it with jitcore.opt.load_checkpoint")
    found = {n: n for n in entries if n in keys} if version else naming.spelled(keys, entries)
    needed = (
        n for n, e in entries.items() if (not e.is_hidden if version == "2" else e.is_of_version_1)
    )
    missing, used = [name for name in needed if name not in found], set(found.values())
    extra = [key for key in keys if key not in used and not (version and "._" in f".{key}")]
    faults = [f"it lacks {missing}"] if missing else []
    faults += [f"it has the extra {extra}"] if extra else []
    if faults:
        raise ValueError(f"{source} does not fit the module: {' and '.join(faults)}")
    return found


def converted(
    what: str, values: NDArray, like: ArrayBase | NDArray, shape: Sequence[int] | None
) -> NDArray:
    """Stored values with the elements of an array and this shape, or else any of as many axes."""
    like = np.asarray(like) if isinstance(like, ScalarBase) else like
    dtype = like.dtype if isinstance(like, np.ndarray) else like._dtype.numpy
    if (stored := from_numpy(values.dtype)).is_float != from_numpy(dtype).is_float:
        raise ValueError(f"{what} is {NAMES[stored]}, but {dtype} is needed")
    if shape is None:
        is_free = isinstance(like, np.ndarray) or hasattr(like, "_shape")
        fits = is_free or (values.ndim, values.shape[:-1]) == (len(like.shape), like.shape[:-1])
    else:
        fits = assignment.fits(values.shape, tuple(shape))
    if not fits:
        needed = like.shape if shape is None else shape
        raise ValueError(f"{what} has the shape {values.shape}, but {needed} is needed")
    result = assignment.narrowed(what, values, dtype)
    return result if shape is None else result.reshape(shape)


def _table_layout(name: str, grid: Any, size: int, contents: Contents, source: str) -> Any:
    try:
        layout = grid._layout(size)
        if VERSION_KEY in contents.metadata:
            enlarged = int(contents.metadata.get(ENLARGED_KEY + name, 0))
            layout = layout._replace(enlarged=enlarged)
        return layout
    except ValueError as error:
        raise ValueError(f"{name!r} in {source} does not fit: {error}") from None


def changes_to(module: Network, contents: Contents, source: str) -> list[Change]:
    """What makes a module like the one that was stored. `source` names the file in errors."""
    entries, changes = _entries(module), list[Change]()
    groups = {id(group.array): group for group in naming.with_aliases(module).values()}
    buffers, new = _buffers(entries), {}
    for name, key in _matched(entries, contents, source).items():
        (group, is_hidden, part), values = entries[name], contents.tensors[key]
        what, old = f"{name!r} in {source}", group.array
        if part:
            changes.append(change_to_part(old, part, values, what))
            continue
        if group.is_packed:
            where = _positions(group.places[0])
            buffers[id(old)][where] = converted(what, values, old, where.shape)
            new[id(old)] = buffers[id(old)]
            groups.setdefault(id(old), Group(old, []))
            groups[id(old)].places.extend(group.places)
            continue
        shape = None if is_hidden else old.shape
        if group.grid is not None:
            layout = _table_layout(name, group.grid, values.size, contents, source)
            changes.append(functools.partial(setattr, group.grid, "_enlarged", layout.enlarged))
            shape = (layout.n_params,)
        new[id(old)] = converted(what, values, old, shape)
        groups.setdefault(id(old), group)
    for identity, values in new.items():
        old, held = groups[identity]
        array = upload(old, values)
        array = links.as_leaf(array) if any(links.vertices(old)) else array
        changes.append(functools.partial(links.assign, links.to_all(held), array))
    return changes
