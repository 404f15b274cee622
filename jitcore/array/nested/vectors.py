"""Nested arrays: a few components in each lane, with their subscripts and their names."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from jitcore.array.base import ArrayBase, array_type
from jitcore.array.indexing import temporaries
from jitcore.array.indexing.layout import checked_index, widened
from jitcore.array.kinds import Rank
from jitcore.array.nested import swaps
from jitcore.array.nested.components import Components, as_scalar, components_of, set_slot
from jitcore.ir.dtypes import VarType

K = TypeVar("K", bound="Nested")


class Nested(Components):
    """The base of vectors, matrices, complex numbers and quaternions.

    `v[0]` and `v.x` are the component itself, so that changing it in place changes `v`. Slices and
    swizzles such as `v.zyx` are copies.
    """

    __slots__ = ()

    _letters: ClassVar[str] = "xyzw"  # The components' names.

    def _position(self, key: object) -> int:
        if isinstance(key, ArrayBase) or not hasattr(key, "__index__"):
            raise TypeError(
                f"{type(self).__name__} takes an integer, a slice or a mask as its index, got "
                f"{type(key).__name__}. To pick a component per lane, use jitcore.select"
            )
        return checked_index(key, len(self), "the {} components of " + type(self).__name__)

    def _entries(self, key: object) -> tuple[object, ...]:
        """A subscript as one index for each of the leading axes."""
        entries = key if isinstance(key, tuple) else (key,)
        for at, entry in enumerate(entries):
            if entry is Ellipsis:
                rest = [slice(None)] * (self.ndim + 1 - len(entries))
                return self._entries((*entries[:at], *rest, *entries[at + 1 :]))
        if len(entries) > self._depth and 0 not in map(len, self._leaves()):
            self._widen()  # The last index counts lanes, of which a component may hold just one.
        return entries or (slice(None),)

    def _masks(self, key: object) -> Sequence[object]:
        """The mask of each component."""
        of_lanes = isinstance(key, np.ndarray) and key.ndim == 1
        masks = None if of_lanes else components_of(key, self._depth)
        if masks is not None and len(masks) != len(self):
            raise IndexError(
                f"{type(self).__name__} has {len(self)} components, got a mask of {len(masks)}"
            )
        return masks or [key] * len(self)

    def _vector(self, values: Sequence[Any]) -> Nested | list[Components]:
        """Copies of some components: in a nested array, or in a list if no type holds them."""
        if (kind := kind_holding(values)) is None:
            return temporaries.copied_from(values, [type(value)(value) for value in values])
        return temporaries.copied_from(values, array_type(kind, self._dtype, self._backend)(values))

    def __getitem__(self, key: object) -> Any:
        if type(key) is int and 0 <= key < len(parts := self._parts):
            return parts[key]
        if _is_mask(key := self._with_lanes(key)):
            return self._adopt([part[mask] for part, mask in zip(self._parts, self._masks(key))])
        head, *rest = self._entries(key)
        if isinstance(head, slice):
            return self._vector([_descend(part, rest) for part in self._parts[head]])
        return _descend(self._parts[self._position(head)], rest)

    @temporaries.assigns
    def __setitem__(self, key: object, value: object) -> None:
        key, value = self._with_lanes(key), self._with_lanes(value)
        if _is_mask(key):
            key = copy.copy(key)  # It might be one of these components.
            if isinstance(value, list | tuple):
                value = type(self)(value)  # It might list these very components.
            for mask, (part, new) in zip(self._masks(key), self._line_up((self, value))):
                part[mask] = new
            return
        head, *rest = self._entries(key)
        if isinstance(head, slice):
            widest = max(map(len, self._leaves()), default=0)
            self._store(range(len(self))[head], value, rest)
            if widest > 1 and max(map(len, self._leaves())) == 1:  # `v[:] = 0` keeps the lanes.
                self._assign(self._map(lambda leaf: widened(leaf, widest)))
        elif rest:
            self._parts[self._position(head)][_key(rest)] = value
        else:
            swaps.assign(self._parts, self._position(head), value)

    def _store(self, positions: Sequence[int], value: object, rest: Sequence[object] = ()) -> None:
        """Assign to several components, or to the same elements of each."""
        depth = self._depth - sum(not isinstance(entry, slice) for entry in rest)
        values = components_of(value, max(depth, 1))
        if values is None and self._depth == 1 and positions == range(len(self)):
            values = self._spread(as_scalar(value), len(self))
        elif values is None:
            values = [as_scalar(value)] * len(positions)
        if len(values) != len(positions):
            raise ValueError(f"cannot assign {len(values)} values to {len(positions)} components")
        for position, new in zip(positions, list(map(copy.copy, values))):
            self[(position, *rest)] = new

    def _swizzle(self, name: str) -> list[int]:
        positions = [self._letters.find(letter) for letter in name]
        if not positions or -1 in positions or max(positions) >= len(self._parts):
            raise AttributeError(f"{type(self).__name__} has no attribute or component {name!r}")
        return positions

    def __getattr__(self, name: str) -> Any:
        positions = self._swizzle(name)
        if len(positions) == 1:
            return self._parts[positions[0]]
        return self._vector([self._parts[position] for position in positions])

    @temporaries.assigns
    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(type(self), name):
            set_slot(self, name, value)
        elif len(name) == 1:
            self[self._swizzle(name)[0]] = value
        else:
            self._store(self._swizzle(name), value)


def _is_mask(key: object) -> bool:
    if isinstance(key, ArrayBase):
        return key._dtype is VarType.Bool
    return isinstance(key, bool) or (isinstance(key, np.ndarray) and key.dtype == bool)


def _key(entries: Sequence[object]) -> object:
    return entries[0] if len(entries) == 1 else tuple(entries)


def _descend(part: ArrayBase, entries: Sequence[object]) -> object:
    return part[_key(entries)] if entries else part


class Array0(Nested):
    """A vector of no components."""

    __slots__ = ()
    _size, _stem = 0, "Array0"


class Array1(Nested):
    """One flat array, as a vector."""

    __slots__ = ()
    _size, _stem = 1, "Array1"


class Array2(Nested):
    """A vector of two components `.x` and `.y` in each lane."""

    __slots__ = ()
    _size, _stem = 2, "Array2"


class Array3(Nested):
    """A vector of three components `.x`, `.y` and `.z` in each lane."""

    __slots__ = ()
    _size, _stem = 3, "Array3"


class Array4(Nested):
    """A vector of four components `.x`, `.y`, `.z` and `.w` in each lane."""

    __slots__ = ()
    _size, _stem = 4, "Array4"


class ArrayX(Nested):
    """A vector of any number of components in each lane."""

    __slots__ = ()
    _size, _stem, _rank = None, "ArrayX", Rank.DYNAMIC_VECTOR


class Rows(Nested):
    """Rows of vectors, with operators that work on each entry: what comparing matrices gives.

    The digits in a type's name are its sizes, so `Array34f` has three rows of type `Array4f`.
    """

    __slots__ = ()


VECTORS: dict[int, type[Nested]] = {1: Array1, 2: Array2, 3: Array3, 4: Array4}
SIZED: dict[tuple[int, ...], type[Nested]] = {(0,): Array0} | {(n,): VECTORS[n] for n in VECTORS}
"""The kinds without an algebra, by the number of their components at each depth."""


def sized_kind(base: type[K], stem: str, sizes: tuple[int, ...], **members: object) -> type[K]:
    """A subclass of `base` whose components have all of these sizes but the first."""
    members |= {"_stem": stem, "_size": sizes[0], "_element": SIZED[sizes[1:]]}
    members |= {"_depth": len(sizes), "__slots__": (), "__module__": base.__module__}
    return type(stem, (base,), {"__doc__": base.__doc__} | members)


for _digits in "22 33 44 34 41 43 334 441 443 444".split():  # noqa: SIM905
    _sizes = tuple(map(int, _digits))
    _rank = Rank.ROWS if len(_sizes) == 2 else Rank.ROWS_OF_VECTORS
    SIZED[_sizes] = sized_kind(Rows, f"Array{_digits}", _sizes, _rank=_rank)


def kind_holding(parts: Sequence[ArrayBase]) -> type[Nested] | None:
    """The kind without an algebra that has such components, if there is one."""
    if parts and isinstance(parts[0], Nested):
        return SIZED.get((len(parts), *parts[0].shape[:-1]))
    return VECTORS.get(len(parts), ArrayX)
