"""The code that is known to be pure, and the objects that are known never to change.

Whatever these tables do not list is unknown, and a call that uses it is not replayed.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import operator
import re
import struct
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from jitcore.autodiff.local import Local
from jitcore.autodiff.variable import Variable
from jitcore.tracing.memory import LocalMemory
from jitcore.trees.kinds import remembered
from jitcore.trees.origins import is_library, is_standard, package_of


class Origin(enum.Enum):
    """Whose some code is."""

    USER = enum.auto()  # It is watched, line by line.
    OURS = enum.auto()  # It reads only its arguments, and changes only those.
    PURE = enum.auto()  # Likewise.
    FOREIGN = enum.auto()  # It may do anything.


_PURE_MODULES = """
    abc bisect builtins cmath collections colorsys contextlib copy copyreg dataclasses enum
    fractions functools heapq itertools math ml_dtypes numbers numpy operator re statistics string
    struct types typing weakref weakrefset
"""
_IMPURE_MODULES = "numpy.random", "numpy.ctypeslib", "numpy.testing", "numpy.f2py"
_IMPURE_NAMES = {
    "builtins": "__import__ breakpoint compile eval exec globals hash id input print",
    "contextlib": "chdir redirect_stderr redirect_stdout",
    "numpy": """
        DataSource datetime64 fromfile fromregex genfromtxt info load loadtxt memmap open_memmap
        save savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall
    """,
    "statistics": "NormalDist kde_random",
    "weakref": "finalize",
}
EFFECTS = {
    "LaunchHooks.add", "add_nvtx", "flush_kernel_cache", "graphviz", "kernel_history",
    "kernel_history_clear", "load", "load_checkpoint", "save", "save_checkpoint", "set_backend",
    "set_device", "set_thread_count", "thread_count", "whos",
}  # fmt: skip
"""Our own functions that use files, or the state of the process."""

ESCAPES = {
    "__builtins__", "__closure__", "__globals__", "__subclasses__", "cache_clear", "cache_info",
    "ctypes", "dump", "f_back", "f_globals", "tofile",
}  # fmt: skip
"""Attributes that lead from an object that is known to something that is not."""

REFLECTIVE_NAMES = {"__dict__", "__getattribute__", "__getstate__", "format", "format_map"}
_REFLECTIVE = getattr, setattr, delattr, hasattr, vars, dir, copy.copy, copy.deepcopy
_REFLECTIVE_IDS = {*map(id, _REFLECTIVE), id(dataclasses.asdict), id(operator.attrgetter)}
_REFLECTIVE_IDS |= {id(operator.methodcaller), id(dataclasses.astuple)}

_INTERNAL = (
    "jitcore.ir", "jitcore.backends", "jitcore.tracing", "jitcore.runtime", "jitcore.autodiff",
    "jitcore.rewriting", "typing", "dataclasses",
)  # fmt: skip
_IMMUTABLE = (
    types.NoneType, types.EllipsisType, types.NotImplementedType, types.GenericAlias,
    types.UnionType, types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType,
    re.Pattern, struct.Struct, operator.itemgetter, np.dtype, np.generic,
)  # fmt: skip
_DESCRIPTORS = types.MethodDescriptorType | types.WrapperDescriptorType
_DISPATCHER, _FIELD = type(np.sum), type(functools._CacheInfo.hits)


@functools.cache
def _uses_us(package: str) -> bool:
    """Whether an installed package is built on jitcore, and so is a program like any other."""
    modules = [m for name, m in list(sys.modules.items()) if package_of(name) == package]
    entries = (x for module in modules for x in list(getattr(module, "__dict__", {}).items()))
    # `torch.compile` puts the modules that it has read into PyTorch's own, under such names.
    for value in (value for key, value in entries if not f"{key}".startswith("__")):
        if type(value) is types.ModuleType:
            name = vars(value).get("__name__")
        else:
            name = value.__module__ if issubclass(type(value), type | types.FunctionType) else None
        if isinstance(name, str) and package_of(name) == "jitcore":
            return True
    return False


@remembered
def origin_of(module: str | None, name: str = "") -> Origin:
    """Of the function or class with this name in a module."""
    package = package_of(module)
    if package == "jitcore":
        return Origin.OURS
    if package.startswith("namedtuple_"):  # Where the constructor of a named tuple is compiled.
        return Origin.PURE
    if not is_library(module):
        return Origin.USER
    if is_standard(module):  # Its parts in C are called `_operator` or `_collections_abc`.
        package = package.removeprefix("_").removesuffix("_abc")
    elif package not in ("numpy", "ml_dtypes"):
        return Origin.USER if _uses_us(package) else Origin.FOREIGN
    impure = name in _IMPURE_NAMES.get(package, "").split() or f"{module}".startswith(
        _IMPURE_MODULES
    )
    return Origin.PURE if package in _PURE_MODULES.split() and not impure else Origin.FOREIGN


def is_wholly_pure(module: str | None) -> bool:
    return origin_of(module) is Origin.PURE and package_of(module) not in _IMPURE_NAMES


def origin_of_code(code: types.CodeType, namespace: dict[str, object]) -> Origin:
    name = namespace.get("__name__")
    return origin_of(name if isinstance(name, str) and name != "builtins" else None, code.co_name)


def origin_of_class(kind: type) -> Origin:
    # What `exec` defines without a module name claims to be a builtin.
    if kind.__module__ == "builtins" and not is_native(kind):
        return Origin.USER
    return origin_of(kind.__module__, kind.__name__)


def is_trusted(origin: Origin) -> bool:
    return origin is Origin.OURS or origin is Origin.PURE


@remembered
def is_native(kind: type) -> bool:
    """Whether a class is written in C, so that nobody sees what it stores or when it runs."""
    if not kind.__flags__ & 1 << 9:  # Py_TPFLAGS_HEAPTYPE, which every class statement sets.
        return True
    return any(
        (isinstance(member, _DESCRIPTORS) and member.__objclass__ is kind)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is kind)
        for member in vars(kind).values()
    )


def is_reflective(item: Any) -> bool:
    """Whether this reads attributes that no code names."""
    named = type(item) is types.BuiltinMethodType or isinstance(item, _DESCRIPTORS)
    if named and item.__name__ in REFLECTIVE_NAMES and item is not format:
        return True
    return id(item) in _REFLECTIVE_IDS or type(item) is operator.attrgetter


def _is_pure_function(function: types.FunctionType) -> bool:
    """Whether it is trusted, and has nothing of the user's in its closure."""
    if not is_trusted(origin_of_code(function.__code__, function.__globals__)):
        return False
    inner = function.__dict__.get("__wrapped__")
    return not function.__closure__ or (inner is not None and is_value(inner))


def _is_pure_builtin(function: Any) -> bool:
    if not isinstance(getattr(function, "__self__", None), types.ModuleType | None):
        return False
    return is_trusted(origin_of(function.__module__, function.__name__))


def _all_values(items: Iterable[object]) -> bool:
    return all(map(is_value, items))


@remembered
def _value_test(kind: type) -> Callable[[Any], bool] | bool:
    if kind in (bool, int, float, complex, str, bytes, range, object, _FIELD):
        return True
    if kind is tuple or kind is frozenset:
        return _all_values
    if kind is types.FunctionType:
        return _is_pure_function
    if kind is types.BuiltinFunctionType or kind is _DISPATCHER:
        return _is_pure_builtin
    if kind is types.ModuleType:
        return lambda module: origin_of(vars(module).get("__name__")) is Origin.OURS
    if kind is np.ufunc:
        return lambda ufunc: not ufunc.__name__.endswith("(vectorized)")
    if issubclass(kind, type):
        return lambda of: is_trusted(origin_of_class(of))
    if issubclass(kind, _DESCRIPTORS):
        return lambda method: is_trusted(origin_of_class(method.__objclass__))
    if issubclass(kind, enum.Enum):
        return origin_of_class(kind) is not Origin.USER
    if kind.__module__.startswith(_INTERNAL) and is_trusted(origin_of_class(kind)):
        return not issubclass(kind, Variable | Local | LocalMemory)
    return issubclass(kind, _IMMUTABLE) and not issubclass(kind, np.void)


def is_value(item: object) -> bool:
    """Whether an object never changes, leads to nothing that does, and is pure if it is called."""
    test = _value_test(type(item))
    return test if isinstance(test, bool) else test(item) and not is_reflective(item)


def same(item: Any, value: Any) -> bool:
    """Whether anything can stand for a value. 1 is not 1.0, -0.0 is not 0.0, and NaN is NaN."""
    kind = type(value)
    if item is value or type(item) is not kind:
        return item is value
    if kind is tuple or kind is frozenset:
        return same_items(item, value)
    if kind is float or kind is complex or issubclass(kind, np.inexact):
        return (item == value and (kind is float and value != 0)) or repr(item) == repr(value)
    return bool(item == value)


def same_items(items: Collection[object], values: Collection[object]) -> bool:
    if len(items) != len(values):
        return False
    return all(map(operator.is_, items, values)) or all(map(same, items, values))
