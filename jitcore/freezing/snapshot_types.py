"""The snapshot of each type that is no value. One in C that has no row here is unknown."""

from __future__ import annotations

import array
import collections
import enum
import functools
import gc
import hashlib
import logging
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcore.autodiff.variable import Variable
from jitcore.freezing.purity import Origin, is_native, is_reflective, origin_of_class
from jitcore.freezing.scopes import (
    WRAPPERS,
    Cell,
    Class,
    Function,
    Globals,
    Module,
    Table,
)
from jitcore.freezing.snapshots import (
    Array,
    Describer,
    Fixed,
    Instance,
    Link,
    Snapshot,
    Unknown,
    container_of,
)
from jitcore.freezing.usage import Usage
from jitcore.ir.dtypes import NDArray
from jitcore.tracing.memory import LocalMemory
from jitcore.trees.kinds import ClassInfo, remembered

_MAX_COPIED_BYTES = 1 << 16
_QUIET = {"debug", "info", "warning", "error", "log", "isEnabledFor", "getEffectiveLevel"}
_MEMORY = {"__array_interface__", "__cuda_array_interface__", "__array_struct__"}


class Weak(Snapshot):
    def __init__(self, item: weakref.ref[object]) -> None:
        super().__init__(item)
        self._links = [Link("{}()", "()", item())]


class Logger(Snapshot):
    """A logger, which counts as pure as long as its level lets no message through."""

    def __init__(self, item: object) -> None:
        super().__init__(item, lambda x: (x.getEffectiveLevel(), x.disabled, x.manager.disable))

    def links(self, usage: Usage) -> list[Link]:
        ran = (code.co_qualname.partition(".") for code in [*usage.codes.values()])
        self.is_unknown = any(owner == "Logger" and name not in _QUIET for owner, _, name in ran)
        return []


class Cache(Fixed):
    """A function under `functools.cache`, with all that it has kept."""

    def __init__(self, item: Any) -> None:
        super().__init__(item, lambda cache: cache.cache_info().misses)
        self._links = [
            Link("kept({})", "cache", kept(item)),
            Link(None, "__func__", item.__wrapped__),
        ]


def kept(cache: Any) -> list[object]:
    """The keys and results in a cache, which only the garbage collector is told of."""
    own = {*map(id, (cache.__wrapped__, vars(cache), type(cache), type(cache.cache_info())))}

    def is_index(x: object) -> bool:
        return type(x) is dict and type(next(iter(x.values()), 0)).__name__ == "_lru_list_elem"

    return [x for x in gc.get_referents(cache) if id(x) not in own and not is_index(x)]


def _digest(item: object) -> object:
    values = np.asarray(item)
    data = values.tobytes()
    small = len(data) <= _MAX_COPIED_BYTES
    return values.dtype, values.shape, data if small else hashlib.sha256(data).digest()


def _ndarray(item: NDArray) -> Snapshot:
    is_plain = type(item) is np.ndarray and not item.dtype.hasobject
    return Snapshot(item, _digest) if is_plain else Unknown(item)


def _builtin(item: types.BuiltinMethodType) -> Snapshot:
    if isinstance(item.__self__, types.ModuleType | None):
        return Unknown(item)
    return Snapshot(item, operator.attrgetter("__name__"), "__self__")


def _row(
    snapshot: type[Snapshot], describe: Describer | None, *fields: str
) -> Callable[[object], Snapshot]:
    return lambda item: snapshot(item, describe, *fields)


# The first row that matches counts.
_SNAPSHOTS: list[tuple[ClassInfo, Callable[..., Snapshot]]] = [
    (Variable, Array),
    (LocalMemory, Unknown),
    (Table, Globals),
    (types.CellType, Cell),
    (types.ModuleType, Module),
    (type, lambda item: Unknown(item) if is_native(item) else Class(item)),
    (types.MethodType, _row(Snapshot, None, "__func__", "__self__")),
    (types.BuiltinMethodType | types.MethodWrapperType, _builtin),
    (functools.partial, _row(Snapshot, None, "func", "args", "keywords")),
    *((kinds, _row(Snapshot, None, *names)) for kinds, names in WRAPPERS),
    (type(functools.cache(abs)), Cache),
    (slice, _row(Snapshot, None, "start", "stop", "step")),
    (weakref.ref, Weak),
    (np.ndarray, _ndarray),
    (bytearray | memoryview | array.array, _row(Snapshot, _digest)),
    (logging.Logger, Logger),
    (collections.deque, _row(Instance, operator.attrgetter("maxlen"))),
    (collections.defaultdict, _row(Instance, None, "default_factory")),
    (enum.Enum, _row(Instance, id, "_value_")),
    (types.SimpleNamespace, Instance),
]


@remembered
def _snapshot_of(kind: type) -> Callable[[object], Snapshot]:
    # A class of ours that has a cache lists the attributes that are none.
    if origin_of_class(kind) is Origin.OURS and hasattr(kind, "_depends_on"):
        return _row(Snapshot, None, *kind._depends_on)
    for kinds, snapshot in _SNAPSHOTS:
        if issubclass(kind, kinds):
            return snapshot
    bases = (base for base in kind.__mro__[:-1] if base.__module__ != "typing")
    if any(map(is_native, bases)):
        return Instance if container_of(kind) else Unknown
    is_ours = any(origin_of_class(base) is Origin.OURS for base in kind.__mro__)
    return Instance if is_ours or _MEMORY.isdisjoint(dir(kind)) else Unknown


def take_snapshot(item: object, table: Callable[[dict[str, object]], Table]) -> Snapshot:
    """The snapshot of an object. `table` gives the one `Table` that stands for a dict."""
    if is_reflective(item) and not isinstance(getattr(item, "__self__", None), str):
        return Fixed(item)
    if type(item) is types.FunctionType:
        return Function(item, table)
    return _snapshot_of(type(item))(item)
