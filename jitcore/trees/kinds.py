"""The table of what each kind of object holds, and of how to name, replace and rebuild that."""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import operator
import threading
import types
from collections.abc import Callable, Hashable, ItemsView, Iterable, MutableSequence, ValuesView
from typing import Any, NamedTuple, TypeVar, cast

from jitcore.autodiff.variable import Variable
from jitcore.trees.origins import is_inert, is_library

T = TypeVar("T")
Entries = dict[Any, Any]
ClassInfo = type | types.UnionType | tuple["ClassInfo", ...]
"""What `isinstance` takes."""
_Change = Callable[..., None]
F = TypeVar("F", bound=Callable[..., object])

ABSENT: object = type("Unbound", (), {"__repr__": lambda _: "<unbound>"})()
"""The value of an entry, or of a Python variable, that has none."""


def remembered(function: F) -> F:
    """Memoise a function in a bounded cache, so that classes which are made on the fly can die."""
    return cast(F, functools.lru_cache(1024)(function))


class _Readers(threading.local):
    callback: Callable[[object, bool], None] | None = None

    def tell(self, item: object, whole: bool) -> None:
        if self.callback is not None:
            self.callback(item, whole)


readers = _Readers()
"""`callback` hears of each object that is searched for arrays, or else is read `whole`.

That is how `freeze` knows of attributes that a function depends on without naming them.
"""


class Role(enum.Enum):
    """What a kind of object is to a tree."""

    CONTAINER = enum.auto()  # A level, whose children are its entries.
    SEALED = enum.auto()  # A class of ours, which has the methods `_split` and `_join`.
    OBJECT = enum.auto()  # A level if it holds arrays, however deep, and otherwise a leaf.
    CODE = enum.auto()  # A leaf.


class Attribute(NamedTuple):
    """The key of an attribute that a container has besides its items."""

    name: str

    def __str__(self) -> str:
        return self.name


class Global(Attribute):
    """The key of a global variable among the entries of a function."""

    __slots__ = ()


class Kind(NamedTuple):
    """One row of the table. An immutable kind has neither `put` nor `remove`."""

    role: Role
    entries: Callable[[Any], Entries]
    step: str  # How a key is spelled after the name of its owner.
    put: _Change | None = None  # Takes an object, a key and a value.
    remove: _Change | None = None  # Takes an object and a key.
    make: Callable[[Any, list[object]], Any] | None = None  # An immutable one with other values.

    def spell(self, key: object) -> str:
        return f".{key}" if isinstance(key, Attribute) else self.step.format(key)

    def rebuild(self, item: T, entries: Entries) -> T:
        """An object like `item`, with these values for all of its entries."""
        if self.put is not None and self.role is not Role.CODE:
            result = duplicate(item)
            for key, value in entries.items():
                self.put(result, key, value)
            return result
        if self.make is None:
            raise TypeError(
                f"cannot make a copy of a {type(item).__name__} with other arrays in it. "
                "Hold them in a tuple, a list, a dict or an object of your own"
            )
        extras = {key.name: value for key, value in entries.items() if type(key) is Attribute}
        result = self.make(item, [*entries.values()][: len(entries) - len(extras)])
        for name, value in extras.items():
            object.__setattr__(result, name, value)
        return result

    def refill(self, item: object, entries: Entries) -> None:
        """Give a mutable object just these entries, in place. Those that it has are left alone."""
        assert self.put is not None and self.remove is not None
        now = self.entries(item)
        for key in reversed(now):
            if key not in entries:
                self.remove(item, key)
        for key, value in entries.items():
            if key not in now or now[key] is not value:
                self.put(item, key, value)


@remembered
def slots(kind: type) -> tuple[str, ...]:
    """The attributes that instances store outside their `__dict__`."""
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


@remembered
def _cached_properties(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, functools.cached_property))


def attributes(item: object) -> Entries:
    """Everything that an object stores itself. None of its code runs."""
    kind: type = type(item)
    entries = dict(object.__getattribute__(item, "__dict__")) if kind.__dictoffset__ else {}
    for name in slots(kind):
        try:  # noqa: SIM105
            entries[name] = object.__getattribute__(item, name)
        except AttributeError:
            pass
    return entries


def _state(item: object) -> Entries:
    """The attributes, but for those that are only derived from the others."""
    entries = attributes(item)
    for name in _cached_properties(type(item)):
        entries.pop(name, None)
    return entries


def _set_attribute(item: object, name: str, value: object) -> None:
    """Set an attribute, bypassing properties and `__setattr__`, as a frozen dataclass needs."""
    if type(item).__dictoffset__ and name not in slots(type(item)):
        object.__getattribute__(item, "__dict__")[name] = value
    else:
        object.__setattr__(item, name, value)


def duplicate(item: T) -> T:
    """A shallow copy of a mutable object, whose cached properties are yet to be computed."""
    readers.tell(item, whole=True)
    try:
        result = object.__new__(type(item))
    except TypeError:  # Its base is written in C, and has contents of its own.
        return copy.copy(item)
    for name, value in _state(item).items():
        _set_attribute(result, name, value)
    return result


@remembered
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that some code, or a function inside it, reads or assigns."""
    names = [
        s.argval for s in dis.get_instructions(code) if s.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    ]
    for constant in code.co_consts:
        names += global_names(constant) if isinstance(constant, types.CodeType) else ()
    return tuple(dict.fromkeys(names))


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """The closure, by the names of its variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _captured(function: types.FunctionType) -> Entries:
    entries: Entries = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            entries[name] = cell.cell_contents
    namespace = function.__globals__
    if not is_library(namespace.get("__name__")):
        names = global_names(function.__code__)
        entries |= {Global(name): namespace[name] for name in names if name in namespace}
    defaults = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
    return entries | {Attribute(name): value for name, value in defaults.items() if value}


def _capture(function: types.FunctionType, key: Hashable, value: object) -> None:
    if type(key) is Global:
        function.__globals__[key.name] = value
    elif type(key) is Attribute:
        setattr(function, key.name, value)
    else:
        cells_of(function)[str(key)].cell_contents = value


def _release(function: types.FunctionType, key: Hashable) -> None:
    if type(key) is Global:
        del function.__globals__[key.name]
    else:
        del cells_of(function)[str(key)].cell_contents


def _namespace(item: object) -> Entries:
    return {name: x for name, x in vars(item).items() if not name.startswith("_abc_")}


def _by_position(sequence: Iterable[object]) -> Entries:
    return dict(enumerate(sequence))


def _set_position(sequence: MutableSequence[object], position: int, value: object) -> None:
    if position == len(sequence):
        sequence.append(value)
    else:
        sequence[position] = value


def _like_tuple(item: tuple[object, ...], values: list[object]) -> object:
    return getattr(type(item), "_make", type(item))(values)


def _like_proxy(item: Iterable[object], values: list[object]) -> object:
    return types.MappingProxyType(dict(zip(item, values)))


def _fields(*names: str) -> Kind:
    return Kind(Role.CODE, lambda item: {name: getattr(item, name) for name in names}, ".{}")


_ITEM = "[{!r}]"
TUPLE = Kind(Role.CONTAINER, _by_position, _ITEM, make=_like_tuple)
SEQUENCE = Kind(Role.CONTAINER, _by_position, _ITEM, _set_position, operator.delitem)
MAPPING = Kind(Role.CONTAINER, dict, _ITEM, operator.setitem, operator.delitem)
OBJECT = Kind(Role.OBJECT, _state, ".{}", _set_attribute, object.__delattr__)
RECORD = OBJECT._replace(role=Role.CONTAINER)
SEALED = OBJECT._replace(role=Role.SEALED)
FUNCTION = Kind(Role.CODE, _captured, ".{}", _capture, _release)
NAMESPACE = Kind(Role.OBJECT, _namespace, ".{}", setattr, delattr)
"""A class or a module. To a tree these are leaves, but code can assign to them."""

_CONTAINERS: list[tuple[ClassInfo, Kind]] = [
    (tuple, TUPLE),
    (list | collections.deque, SEQUENCE),
    (dict, MAPPING),
    (types.MappingProxyType, Kind(Role.CONTAINER, dict, _ITEM, make=_like_proxy)),
    (ValuesView | ItemsView, TUPLE._replace(make=lambda _, values: values)),
    (set | frozenset, Kind(Role.OBJECT, _by_position, _ITEM)),  # A copy has another order.
]
_OTHERS: list[tuple[ClassInfo, Kind | None]] = [
    (type | types.ModuleType | enum.Enum | int | float | str | bytes, None),
    (types.FunctionType, FUNCTION),
    (types.MethodType, _fields("__func__", "__self__")),
    (functools.partial, _fields("func", "args", "keywords")),
    (types.SimpleNamespace | argparse.Namespace | collections.ChainMap, OBJECT),
    (collections.UserDict | collections.UserList, OBJECT),
]


def _with_attributes(base: Kind) -> Kind:
    """The kind of a subclass of a container, whose instances may have attributes too."""

    def entries(item: object) -> Entries:
        extras = {} if getattr(item, "__dict__", None) is item else _state(item)
        return base.entries(item) | {Attribute(name): value for name, value in extras.items()}

    def either(of_attribute: _Change, of_item: _Change | None) -> _Change | None:
        if of_item is None:
            return None

        def change(item: object, key: object, *value: object) -> None:
            if type(key) is Attribute:
                of_attribute(item, key.name, *value)
            else:
                of_item(item, key, *value)

        return change

    put, remove = either(_set_attribute, base.put), either(object.__delattr__, base.remove)
    return base._replace(entries=entries, put=put, remove=remove)


@remembered
def kind_of(kind: type) -> Kind | None:
    """The row for a type. None if it is a flat array, or nothing can be seen in its instances."""
    if issubclass(kind, Variable):
        return None
    if hasattr(kind, "_split") and hasattr(kind, "_join"):
        return SEALED
    for kinds, row in _CONTAINERS:
        if issubclass(kind, kinds):
            is_extended = kind.__dictoffset__ and not is_inert(kind.__module__)
            return _with_attributes(row) if is_extended else row
    # DRJIT_STRUCT is how programs ported from Dr.Jit list their fields.
    if dataclasses.is_dataclass(kind) or hasattr(kind, "DRJIT_STRUCT"):
        return RECORD
    for kinds, other in _OTHERS:
        if issubclass(kind, kinds):
            return other
    has_attributes = kind.__dictoffset__ or slots(kind)
    return OBJECT if has_attributes and not is_inert(kind.__module__) else None
