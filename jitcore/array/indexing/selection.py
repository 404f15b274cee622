"""`x[mask]`, which selects the elements only when somebody looks at them.

Python runs `x[mask] += v` as `t = x[mask]; t += v; x[mask] = t`. Selecting would wait for a kernel
to count the elements, and is impossible in a symbolic region. So `t` starts as an instance of a
subclass, with empty slots, that updates all lanes. Any other use turns it into an ordinary array.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcore.array import algorithms
from jitcore.array.base import ArrayBase
from jitcore.array.indexing import layout
from jitcore.array.kinds import unshaped
from jitcore.tracing import regions

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def _selected(source: Any, mask: Any) -> Any:
    """The selected elements. Under per-lane control flow, each lane keeps its own."""
    array = unshaped(source)
    masks = regions.stack.masks
    if array._node.scope or mask._node.scope or (masks and masks[-1].width == len(mask)):
        return source
    width = len(array) if len(mask) == 1 else len(mask)
    index = algorithms.compress(layout.widened(mask, width))
    return layout.take(layout.widened(array, width), index)


def _settle(self: Any) -> None:
    """Become an ordinary array."""
    value = None
    with contextlib.suppress(AttributeError):  # One that is being constructed has no selection.
        value = object.__getattribute__(self, "_selection")
    value = value and _selected(*value)
    object.__setattr__(self, "__class__", type(self).__base__)
    self._selection = None
    if value is not None:
        self.__init__(value)


def _getattr(self: Any, name: str) -> Any:
    _settle(self)
    return getattr(self, name)


def _setattr(self: Any, name: str, value: Any) -> None:
    _settle(self)
    setattr(self, name, value)


def unselected(value: Any, mask: Any) -> Any:
    """The array `x`, if `value` is an `x[mask]` that nobody has looked at, and else `value`."""
    selection = getattr(value, "_selection", None)
    return selection[0] if selection and selection[1]._node is mask._node else value


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def operator(self: Any, other: Any) -> Any:
        source, mask = self._selection
        other = unselected(other, mask)
        shape = other.shape if isinstance(other, ArrayBase) else np.shape(other)
        if shape in ((), (1,), source.shape) or source.shape == (1,):
            result = getattr(source, f"__{name}__")(other)
            if type(result) is not type(source):
                return deferred(result, mask)
            source._assign(result)
            return self
        _settle(self)
        return getattr(self, f"__i{name}__")(other)

    return operator


@functools.cache
def _deferred_type(cls: type) -> type:
    members: dict[str, Any] = {f"__i{name}__": _in_place(name) for name in _OPERATORS.split()}
    members |= {"__getattr__": _getattr, "__setattr__": _setattr}
    return type(cls.__name__, (cls,), {"__slots__": (), "__module__": cls.__module__, **members})


def deferred(source: Any, mask: Any) -> Any:
    """`source[mask]`, for a flat array or a tensor, and a flat mask of its elements."""
    source, mask = source.__copy__(), mask.__copy__()
    result: Any = object.__new__(_deferred_type(source.__class__))
    object.__setattr__(result, "_selection", (source, mask))
    return result
