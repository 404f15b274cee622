"""The variables, attributes and items that some functions could assign.

The search follows only the names that their code mentions, and keeps only the objects that this
code has an instruction to assign to. So most bodies leave nothing to watch.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcore.ir.dtypes import NDArray
from jitcore.trees import ABSENT, Kind, Place, Role, kind_of, variables
from jitcore.trees.kinds import (
    FUNCTION,
    NAMESPACE,
    SEALED,
    TUPLE,
    Entries,
    Global,
    cells_of,
    global_names,
    remembered,
)
from jitcore.trees.origins import is_inert, is_library

_ITEMS, _ANYTHING = "[]", "*"
_MANY, _MAX_COMPARED = 256, 1 << 16  # Larger lists, and arrays of more bytes, are data.
_BY_CALL = {
    **dict.fromkeys(("update", "setdefault", "setitem", "__setitem__"), _ITEMS),
    **dict.fromkeys(("append", "appendleft", "extend", "insert", "pop"), _ITEMS),
    **dict.fromkeys(("popleft", "extendleft", "reverse", "rotate"), _ITEMS),
    **dict.fromkeys(("setattr", "__setattr__", "__dict__", "vars", "globals"), _ANYTHING),
}
PARAMETERS = Kind(Role.SEALED, lambda owner: dict(enumerate(variables(owner))), "")
"""The arrays of an optimizer or a module, which only its own methods can replace."""
_WRAPPERS = {property: ("fget", "fset"), staticmethod: ("__func__",), classmethod: ("__func__",)}


class _Usage(NamedTuple):
    mentioned: frozenset[str]
    assigned: frozenset[str]


@remembered
def _usage(code: types.CodeType) -> _Usage:
    """The names that some code and its inner functions mention, in strings too, and assign."""
    mentioned = {*code.co_names, *(text for text in code.co_consts if type(text) is str)}
    assigned = {_BY_CALL[name] for name in mentioned & _BY_CALL.keys()}
    for instruction in dis.get_instructions(code):
        verb, _, noun = instruction.opname.partition("_")
        if verb in ("STORE", "DELETE") and "FAST" not in noun:
            assigned.add(_ITEMS if noun in ("SUBSCR", "SLICE") else instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            mentioned |= _usage(inner).mentioned
            assigned |= _usage(inner).assigned
    own = set(code.co_cellvars) - set(code.co_names)
    return _Usage(frozenset(mentioned), frozenset(assigned - own))


def _wrapped(kind: type) -> tuple[str, ...]:
    """The attributes in which a decorator keeps its functions."""
    return _WRAPPERS.get(kind) or getattr(kind, "_depends_on", ())


@remembered
def _may_hold_user_code(kind: type) -> bool:
    """Whether an instance may hold, or be, a function, an object or state of the user's."""
    if issubclass(kind, type | types.ModuleType | np.ndarray | Iterator) or _wrapped(kind):
        return True
    row = kind_of(kind)
    return row is not None and (not _is_ours(kind) or hasattr(kind, "keys"))


def _is_ours(kind: type) -> bool:
    return kind_of(kind) is SEALED and is_inert(kind.__module__)


def _is_library_code(value: object) -> bool:
    """Whether this is a module, a class or a function in which no search would find anything."""
    if type(value) is types.ModuleType:
        return is_library(value.__name__)
    if type(value) is types.FunctionType:
        return is_inert(value.__globals__.get("__name__")) and "__wrapped__" not in vars(value)
    return isinstance(value, type) and is_inert(value.__module__)


def assigns_nothing(function: object, ignored: Collection[str], is_block: bool) -> bool:
    """A quick test for the usual body, which assigns nothing and calls only libraries."""
    if type(function) is not types.FunctionType:
        return not _may_hold_user_code(type(function))
    if function.__defaults__ or function.__kwdefaults__:
        return False
    code = function.__code__
    if not is_block and _usage(code).assigned:
        return False
    values = list(map(function.__globals__.get, global_names(code)))
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:  # noqa: SIM105
            values.append(None if name in ignored else cell.cell_contents)
        except ValueError:  # Not assigned yet.
            pass
    return all(_is_library_code(x) for x in values if _may_hold_user_code(type(x)))


def address(place: Place) -> tuple[int, object]:
    """A key that is equal for two ways to one place, such as a variable that functions share."""
    if place.value is ABSENT and isinstance(place.key, int):
        return id(place.owner), None  # The end of a list, wherever that is by now.
    if place.kind is not FUNCTION:
        return id(place.owner), place.key
    if type(place.key) is Global:
        return id(place.owner.__globals__), place.key.name
    return id(cells_of(place.owner).get(place.key)), None


class Assignments:
    """A snapshot of all that these functions, or the methods of these objects, could assign.

    It leaves `ignored` names alone. If they `are_blocks` of a rewritten statement, only what they
    call counts.
    """

    def __init__(
        self, functions: Sequence[object], ignored: Collection[str], are_blocks: bool
    ) -> None:
        self.ignored, self.blocks = ignored, functions if are_blocks else ()
        self.mentioned: set[str] = set()
        self.assigned: set[str] = set()
        self.owners: list[tuple[str, Kind, object, Entries]] = []
        self.waiting: dict[str, list[tuple[str, object]]] = {}  # Attributes not mentioned so far.
        self.containers: list[tuple[str, Kind, object]] = []
        self.buffers: list[tuple[str, NDArray, bytes]] = []  # NumPy arrays, and what they held.
        self.iterates = False  # Whether there is an iterator, which may or may not advance.
        self.classes: set[type] = set()
        self.todo = [("", function) for function in functions]
        seen = set()
        for label, item in self.todo:  # Which grows on the way.
            if (
                id(item) not in seen
                and _may_hold_user_code(type(item))
                and not _is_library_code(item)
            ):
                seen.add(id(item))
                self._enter(label, item)
        for label, kind, owner in self.containers:
            if kind is not TUPLE and self._may_assign(kind, None):
                self.owners.append((label, kind, owner, kind.entries(owner)))

    def _enter(self, label: str, item: object) -> None:
        kind = kind_of(type(item))
        if type(item) is types.FunctionType:
            self._enter_function(item)
        elif isinstance(item, np.ndarray):
            if item.nbytes <= _MAX_COMPARED:
                self.buffers.append((label, item, item.tobytes()))
        elif kind is None and isinstance(item, Iterator):
            self.iterates = self.iterates or not hasattr(item, "write")  # No file for `print`.
        elif _is_ours(type(item)):  # An optimizer or a module.
            self.containers.append((label, PARAMETERS, item))
            if hasattr(item, "_map_matrices"):
                self.mentioned.add("layers")
                self._add(label, SEALED, item)
        elif kind is not None:
            if kind.step == ".{}" and kind.role is not Role.CODE:
                self._add(label, kind, item)
            else:
                self._add_items(label, kind, item)
            self._enter_class(type(item), constructs=False)
        elif isinstance(item, type):
            self._enter_class(item, constructs=True)
        elif isinstance(item, types.ModuleType):
            self._add(label, NAMESPACE, item)
        else:
            self.todo += [(label, getattr(item, name)) for name in _wrapped(type(item))]

    def _enter_function(self, function: types.FunctionType) -> None:
        mentioned, assigned = _usage(function.__code__)
        self.mentioned |= mentioned
        if function not in self.blocks:
            self.assigned |= assigned
        for name in self.waiting.keys() & mentioned:
            self.todo += self.waiting.pop(name)
        if vars(function):
            self._add(function.__name__, NAMESPACE, function)
        entries = FUNCTION.entries(function)
        self.owners.append(("", FUNCTION, function, entries))
        for key, value in entries.items():
            if _may_hold_user_code(type(value)) and str(key) not in self.ignored:
                self.todo.append((str(key), value))

    def _enter_class(self, kind: type, constructs: bool) -> None:
        for base in kind.__mro__:
            if is_inert(base.__module__):
                continue
            if constructs and "__init__" in vars(base):
                self.todo.append(("", vars(base)["__init__"]))
            if base not in self.classes:
                self.classes.add(base)
                self._add(base.__name__, NAMESPACE, base)

    def _add(self, label: str, kind: Kind, owner: object) -> None:
        entries = kind.entries(owner)
        self.owners.append((label, kind, owner, entries))
        for name, value in entries.items():
            if _may_hold_user_code(type(value)) and name not in self.ignored:
                is_operator = name[:2] == "__" and callable(value) and name != "__init__"
                known = is_operator or name in self.mentioned
                found = self.todo if known else self.waiting.setdefault(name, [])
                found.append((f"{label}.{name}", value))

    def _add_items(self, label: str, kind: Kind, owner: Any) -> None:
        self.containers.append((label, kind, owner))
        if type(owner) in (list, tuple, dict) and len(owner) > _MANY:
            first = next(iter(owner.values() if type(owner) is dict else owner))
            if isinstance(first, np.ndarray) or not _may_hold_user_code(type(first)):
                return  # Data, among which nobody keeps a function.
        for key, value in kind.entries(owner).items():
            if _may_hold_user_code(type(value)):
                self.todo.append((label + kind.spell(key), value))

    def _may_assign(self, kind: Kind, key: object) -> bool:
        """Another thread may assign the rest in the meantime, which is none of our business."""
        name = str(key) if kind.step == ".{}" else _ITEMS
        return name not in self.ignored and not self.assigned.isdisjoint((name, _ANYTHING))

    def changed(self) -> Iterator[Place]:
        """The places that hold something else by now, with what they held."""
        seen = set()
        for label, kind, owner, before in self.owners if self.assigned else ():
            now = kind.entries(owner)
            for key in before | now:
                old = before.get(key, ABSENT)
                if now.get(key, ABSENT) is not old and self._may_assign(kind, key):
                    place = Place(label, kind, owner, key, old)
                    if (address(place), key) not in seen:
                        seen.add((address(place), key))
                        yield place
