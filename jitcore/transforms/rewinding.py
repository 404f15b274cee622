"""The state that a call can reach, kept so that the call can be repeated as it was."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator

import numpy as np

from jitcore.array.scalars import ScalarArray
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import NDArray
from jitcore.trees import Kind, kind_of
from jitcore.trees.kinds import NAMESPACE, Entries
from jitcore.trees.origins import is_inert, is_library

_MAX_COPIED = 1 << 16  # The bytes of a NumPy array. Larger ones are data sets rather than settings.


def _kind(item: object) -> Kind | None:
    """An object's kind. The user's classes and modules have one, and our functions none."""
    if isinstance(item, type):
        return None if is_library(item.__module__) else NAMESPACE
    if isinstance(item, types.ModuleType):
        return None if is_library(item.__name__) else NAMESPACE
    if isinstance(item, types.FunctionType) and is_inert(item.__globals__.get("__name__")):
        return None
    return kind_of(type(item))


def reached(*roots: object) -> list[object]:
    """The arrays, and the objects with entries, that can be reached. The order is repeatable."""
    found: dict[int, object] = {}
    todo = list(roots)
    while todo:
        item = todo.pop()
        if type(item) in (float, int, str) or id(item) in found:
            continue
        found[id(item)] = item
        if isinstance(item, ScalarArray):
            todo.append(item._values)
        elif (kind := _kind(item)) is None:
            todo += [vars(item).get("__wrapped__")] if callable(item) and _has_dict(item) else []
        elif not isinstance(item, types.ModuleType):  # Which would lead to the whole program.
            todo += kind.entries(item).values()
            todo += item.__bases__ if isinstance(item, type) else [type(item)]
    return list(found.values())


def _has_dict(item: object) -> bool:
    return bool(type(item).__dictoffset__) and not isinstance(item, type)


class State:
    """What some objects hold at one time."""

    def __init__(self, objects: Iterable[object]) -> None:
        self.arrays: list[tuple[Variable, Variable]] = []
        self._buffers: list[tuple[NDArray, NDArray]] = []
        self._entries: list[tuple[object, Kind, Entries]] = []
        for item in objects:
            if isinstance(item, Variable):
                self.arrays.append((item, Variable._like(item)))
            elif type(item) is np.ndarray and item.flags.writeable and item.nbytes <= _MAX_COPIED:
                self._buffers.append((item, item.copy()))
            elif (kind := _kind(item)) is not None and kind.put is not None:
                self._entries.append((item, kind, kind.entries(item)))

    def _restore(self) -> None:
        for array, value in self.arrays:
            array._node, array._vertex = value._node, value._vertex
        for buffer, values in self._buffers:
            buffer[...] = values
        for item, kind, entries in self._entries:
            kind.refill(item, entries)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to that time for one block. Whatever the block changes is undone after it."""
        present = State(row[0] for row in (*self.arrays, *self._buffers, *self._entries))
        try:
            self._restore()
            yield
        finally:
            present._restore()
