"""The types of values on the host, for constants, sizes and transforms.

They have the names of the array types. `Float`, `Int` and the like are Python's own numbers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from jitcore import trees
from jitcore.array import scalars
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.flat import FlatArray
from jitcore.catalog import TYPES
from jitcore.ir.dtypes import VarType
from jitcore.ops.traits import scalar_t
from jitcore.runtime import commands
from jitcore.tracing.node import literal

__all__ = [name for name in TYPES if name != "Event"]
_FLOAT = array_type(FlatArray, VarType.Float32, scalars.HOST)


class ScalarObject:
    """A random number generator or a texture whose methods take and give values on the host."""

    __slots__ = ("_inner",)

    _inner: Any
    _traced: ClassVar[type]

    def __init__(self, *args: object, **keywords: object) -> None:
        object.__setattr__(self, "_inner", _call(self._traced, *args, **keywords)._inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        if callable(method := getattr(self._traced, name, None)):
            return functools.partial(_call, method, self)
        return _call(getattr, self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _call(lambda own: own._assign(type(own)(value)), getattr(self._inner, name))

    def __reduce__(self) -> tuple[object, ...]:
        return _wrapped, (self._inner,)

    def __copy__(self) -> ScalarObject:
        return _wrapped(trees.map_tree(FlatArray.__copy__, self._inner))

    def __add__(self, other: object) -> object:
        return _call(operator.add, self, other)

    def __sub__(self, other: object) -> object:
        return _call(operator.sub, self, other)

    def __iadd__(self, other: object) -> ScalarObject:
        _call(operator.iadd, self, other)
        return self

    def __isub__(self, other: object) -> ScalarObject:
        _call(operator.isub, self, other)
        return self

    def __repr__(self) -> str:
        return repr(self._inner)


def _wrapped(inner: object) -> ScalarObject:
    result = object.__new__(__getattr__(type(inner).__name__))
    object.__setattr__(result, "_inner", inner)
    return result


def _call(function: Callable[..., object], *args: object, **keywords: object) -> Any:
    def work() -> object:
        inner = [x._inner if isinstance(x, ScalarObject) else x for x in args]
        inner = [_FLOAT if x is float else x for x in inner]  # As in `next_float(scalar.Float)`.
        operands, values = scalars.converted((inner, [*keywords.values()]), scalars.HOST)
        result = function(*operands, **dict(zip(keywords, values)))
        for x in trees.variables(inner[:1]):  # Or a generator would keep its whole history.
            if x._node.width == 1:
                x._node = literal(x._node.device, x._node.dtype, scalars.as_scalar_array(x))
        if hasattr(result, "_kind") and not isinstance(result, ArrayBase):
            return _wrapped(result)
        return trees.map_tree(scalars.as_scalar_array, result, ArrayBase)

    commands.forgo_replay("it uses a generator or a texture of jitcore.scalar")
    return scalars.apart(work)


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module 'jitcore.scalar' has no attribute {name!r}")
    kind, dtype = TYPES[name]
    traced = array_type(kind, dtype, scalars.HOST)
    if kind is FlatArray:
        return scalar_t(traced)
    if issubclass(kind, ArrayBase):
        return scalars.scalar_type(kind, dtype)
    members = {"_traced": traced, "__slots__": (), "__module__": __name__, "__doc__": kind.__doc__}
    found: type = globals().setdefault(name, type(name, (ScalarObject,), members))
    return found


def __dir__() -> list[str]:
    return __all__
