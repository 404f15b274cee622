"""`x[mask]`, which selects the elements only when they are used.

Python runs `x[mask] += v` as `t = x[mask]; t += v; x[mask] = t`. Selecting would wait for a kernel
to count the elements, and is impossible in a symbolic region. So `t` starts as an instance of a
subclass, with empty slots, that updates all lanes. Any other use turns it into an ordinary array.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TypeVar

import numpy as np

from jitcore.array.base import ArrayBase, FlatBase
from jitcore.array.indexing import layout
from jitcore.array.kinds import unshaped
from jitcore.tracing import regions

T = TypeVar("T")


def _selected(source: ArrayBase, mask: FlatBase) -> ArrayBase:
    """The selected elements. Under per-lane control flow, each lane keeps its own."""
    array: FlatBase = unshaped(source)
    masks = regions.stack.masks
    if array._node.scope or mask._node.scope or (masks and masks[-1].width == len(mask)):
        return source
    width = len(array) if len(mask) == 1 else len(mask)
    index = layout.compress(layout.widened(mask, width))
    return layout.take(layout.widened(array, width), index)


class Deferred(ArrayBase):
    """Mixed into the type of an `x[mask]` that has not been used yet, whose slots are empty.

    The first use selects the elements, and takes this class away again. A `__getattr__` on the
    array types themselves would do without that, but slows all tracing by a tenth in Python 3.11.
    """

    __slots__ = ()
    _selection: tuple[ArrayBase, FlatBase]  # `x` and `mask`

    def _select(self) -> None:
        selection = None
        with contextlib.suppress(AttributeError):  # `type(x[mask])(...)` has none.
            selection = object.__getattribute__(self, "_selection")
        value = selection and _selected(*selection)
        plain = type(self).__bases__[1]
        object.__setattr__(self, "__class__", plain)
        object.__setattr__(self, "_selection", None)
        if value is not None:
            plain.__init__(self, value)  # type: ignore[misc]

    def __getattr__(self, name: str) -> object:
        self._select()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._select()
        setattr(self, name, value)

    def _update(self, name: str, other: Any) -> ArrayBase:
        """An in-place operator works on all lanes, unless `other` has a value per true element."""
        source, mask = self._selection
        other = unselected(other, mask)
        shape = other.shape if isinstance(other, ArrayBase) else np.shape(other)
        if name == "__matmul__" or not (shape in ((), (1,), source.shape) or source.shape == (1,)):
            self._select()
            return self._update(name, other)
        result = getattr(source, name)(other)
        if type(result) is not type(source):
            return deferred(result, mask)
        source._assign(result)
        return self


@functools.cache
def _deferred_type(cls: type) -> type[Deferred]:
    return type(cls.__name__, (Deferred, cls), {"__slots__": (), "__module__": cls.__module__})


def deferred(source: ArrayBase, mask: FlatBase) -> ArrayBase:
    """`source[mask]`, for a flat array or a tensor, and a flat mask of its elements."""
    source, mask = source.__copy__(), mask.__copy__()
    kind: type = source.__class__
    result = object.__new__(_deferred_type(kind))
    object.__setattr__(result, "_selection", (source, mask))
    return result


def unselected(value: T, mask: FlatBase) -> T:
    """The array `x`, if `value` is an `x[mask]` that has not been used, and else `value`."""
    selection = getattr(value, "_selection", None)
    return selection[0] if selection and selection[1]._node is mask._node else value
