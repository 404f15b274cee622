"""The types of values on the host, for constants, sizes and transforms.

They have the names of the array types. `Float`, `Int` and the like are Python's own numbers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jitcore import trees
from jitcore.array import scalars
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.flat import FlatArray
from jitcore.catalog import TYPES
from jitcore.ir.dtypes import VarType
from jitcore.ops.traits import scalar_t
from jitcore.runtime import commands
from jitcore.tracing import regions
from jitcore.tracing.node import literal

__all__ = [name for name in TYPES if name != "Event"]
_FLOAT = array_type(FlatArray, VarType.Float32, scalars.HOST)


class ScalarObject:
    """A random number generator or a texture whose methods take and give values on the host."""

    __slots__ = ("_inner", "_nesting")

    _inner: Any
    _nesting: int  # How many symbolic bodies were open when it was made.
    _traced: ClassVar[type]

    def __init__(self, *args: object, **keywords: object) -> None:
        self._hold(_call(self._traced, *args, **keywords)._inner)

    def _hold(self, inner: object) -> Self:
        object.__setattr__(self, "_inner", inner)
        object.__setattr__(self, "_nesting", len(regions.stack.frames))
        return self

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
    return object.__new__(__getattr__(type(inner).__name__))._hold(inner)


def _call(function: Callable[..., object], *args: object, **keywords: object) -> Any:
    def work() -> object:
        inner = [x._inner if isinstance(x, ScalarObject) else x for x in args]
        inner = [_FLOAT if x is float else x for x in inner]  # As in `next_float(scalar.Float)`.
        operands, values = scalars.converted((inner, [*keywords.values()]), scalars.HOST)
        result = function(*operands, **dict(zip(keywords, values)))
        is_object = hasattr(result, "_kind") and not isinstance(result, ArrayBase)
        # Or a generator would keep its whole history.
        for x in trees.variables(inner[:1] + [result] * is_object):
            if x._node.width == 1:
                x._node = literal(x._node.device, x._node.dtype, scalars.as_scalar_array(x))
        if is_object:
            return _wrapped(result)
        return trees.map_tree(scalars.as_scalar_array, result, ArrayBase)

    commands.forgo_replay("it uses a generator or a texture of jitcore.scalar")
    depth = len(regions.stack.frames)
    outer = [x for x in args if isinstance(x, ScalarObject) and x._nesting < depth]
    before = [(x, x._node) for own in outer for x in trees.variables(own._inner)]
    result = scalars.apart(work)
    if any(x._node is not node for x, node in before):
        raise scalars.changed_once(outer[0])
    return result._hold(result._inner) if isinstance(result, ScalarObject) else result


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
