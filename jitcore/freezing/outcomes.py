"""What a call did to the objects that it could reach, and what it returned, to be done again."""

from __future__ import annotations

import collections
import copy
import enum
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitcore.autodiff.variable import Variable
from jitcore.freezing.guards import Guard, own_slots, table_of
from jitcore.freezing.purity import is_value, same
from jitcore.freezing.reach import Image, Reach, Used
from jitcore.freezing.scopes import Class, Function
from jitcore.freezing.snapshots import Instance, Snapshot, items_of
from jitcore.runtime.script import listed
from jitcore.trees import ABSENT
from jitcore.trees.kinds import Entries


class Unrepeatable(Exception):
    """No replay can do this. The message says what it is."""


def _is_changed(old: object, new: object) -> bool:
    return old is not new and not (is_value(old) and same(new, old))


class Outcome:
    """Writes the difference between an image and the present into a script."""

    def __init__(self, reach: Reach, guard: Guard) -> None:
        self._reach, self._guard, self._names = reach, guard, dict(guard.names)
        self._made: list[object] = []  # Which keeps their ids from being reused.
        self.new_variables: dict[str, Variable] = {}  # The script leaves them empty.
        self.changes: set[str] = set()  # The labels of the Python values that differ now.

    def write(self, result: object) -> str:
        """Write the changes, and return an expression for the result."""
        try:
            for used in self._reach.used.values():
                self._edit(used)
            return self.name(result)
        except RecursionError:
            raise Unrepeatable("what it returns or stores is nested too deeply") from None

    def held(self) -> Iterator[Variable]:
        """The arrays that the call can still reach, now that it is over."""
        image = self._reach.image
        yield from Image(image.roots, self._reach.usage, image.constants).variables

    def _edit(self, used: Used) -> None:
        snapshot, target = used.snapshot, self._names[id(used.snapshot.item)]
        item, is_plain = snapshot.item, not isinstance(snapshot.item, Variable)
        if (is_plain and type(item) is not snapshot.kind) or (
            snapshot.describe and snapshot.describe(item) != snapshot.detail
        ):
            raise Unrepeatable(f"it changes {used.label}, which is on the host")
        if snapshot.container is not None:
            self._edit_items(
                used.label, snapshot, target, snapshot.items, items_of(snapshot.container, item)
            )
        before, after = snapshot.attributes, snapshot.stored()
        # What else differs is the work of another thread. A function has few attributes, or none.
        named = None if isinstance(snapshot, Function) else used.names
        for name in before | after:
            if named is not None and name not in named and name not in used.attributes:
                continue
            old, new = before.get(name, ABSENT), after.get(name, ABSENT)
            if _is_changed(old, new):
                self._set_attribute(snapshot, target, name, new)
                if is_value(new):
                    self.changes.add(used.label_of(name))

    def _set_attribute(self, snapshot: Snapshot, target: str, name: str, value: object) -> None:
        script, is_class = self._guard, isinstance(snapshot, Class)
        if is_class or name in own_slots(snapshot):
            base: object = type if is_class else object
            if value is ABSENT:
                line = script.call(base.__delattr__, target, repr(name))
            else:
                line = script.call(base.__setattr__, target, repr(name), self.name(value))
        else:
            entry = f"{table_of(script, snapshot, target)}[{name!r}]"
            line = f"del {entry}" if value is ABSENT else f"{entry} = {self.name(value)}"
        script.lines.append(line)

    def _edit_items(
        self, label: str, snapshot: Snapshot, target: str, before: Entries, after: Entries
    ) -> None:
        """Write the changes to a container's items, bypassing the methods of a subclass."""
        script, base = self._guard, _container_base(snapshot.kind)
        if len(before) == len(after) and not any(map(_is_changed, before, after)):
            changed = [key for key in after if _is_changed(before[key], after[key])]
            if not changed:
                return
            if base in (list, dict, collections.deque, collections.OrderedDict):
                for key in changed:
                    arguments = target, self.name(key), self.name(after[key])
                    script.lines.append(script.call(base.__setitem__, *arguments))
                    if is_value(after[key]):
                        self.changes |= {label, f"{label}[{key!r}]" if is_value(key) else label}
                return
        if base is None:
            raise Unrepeatable(f"it changes {label}, a {snapshot.kind.__name__}")
        self.changes.add(label)
        self._fill(base, target, after, is_new=False)

    def _fill(self, base: Any, target: str, items: Entries, is_new: bool) -> None:
        script = self._guard
        if issubclass(base, dict):
            pairs = [(self.name(key), self.name(value)) for key, value in items.items()]
            lines = [script.call(base.__setitem__, target, *pair) for pair in pairs]
        else:
            values = tuple(items.values())
            contents = (
                script.constant(values) if is_value(values) else listed(map(self.name, values))
            )
            lines = [script.call(set.update if base is set else base.extend, target, contents)]
        script.lines += lines if is_new else [script.call(base.clear, target), *lines]

    def name(self, item: object) -> str:
        """What the script calls its counterpart of an object, after making one if need be."""
        script = self._guard
        if id(item) in self._names:
            return self._names[id(item)]
        if is_value(item) or isinstance(item, enum.Enum):
            return script.constant(item)
        self._made.append(item)
        snapshot = self._reach.image.take_snapshot(item)
        maker = self._maker(item, snapshot)
        if id(item) in self._names:  # It is part of a cycle, and was made on the way.
            return self._names[id(item)]
        self._names[id(item)] = name = script.local(maker)
        if isinstance(item, Variable):
            self.new_variables[name] = item
        if snapshot.items and (base := _container_base(snapshot.kind)):
            self._fill(base, name, snapshot.items, is_new=True)
        for key, value in snapshot.attributes.items():
            self._set_attribute(snapshot, name, key, value)
        return name

    def _maker(self, item: Any, snapshot: Snapshot) -> str:
        """An expression for a new object like this one, still empty if it is mutable."""
        kind, call, constant = type(item), self._guard.call, self._guard.constant
        base = _container_base(kind)
        is_new_class = "<locals>" in kind.__qualname__ and id(kind) not in self._names
        if isinstance(item, Variable):
            return call(object.__new__, constant(kind))
        if id(item) in self._reach.image.snapshots or (is_new_class and not is_value(kind)):
            pass
        elif isinstance(item, tuple | frozenset) and isinstance(snapshot, Instance):
            new = tuple.__new__ if isinstance(item, tuple) else frozenset.__new__
            return call(new, constant(kind), listed(map(self.name, snapshot.items.values())))
        elif kind is collections.deque:
            return call(kind, "()", constant(item.maxlen))
        elif kind is collections.defaultdict:
            return call(kind, self.name(item.default_factory))
        elif base and not isinstance(item, collections.deque | collections.defaultdict):
            return call(base.__new__, constant(kind))
        elif isinstance(snapshot, Instance) and snapshot.container is None:
            is_namespace = isinstance(item, types.SimpleNamespace)
            return call((types.SimpleNamespace if is_namespace else object).__new__, constant(kind))
        elif kind in (slice, weakref.ref, types.MethodType):
            return call(
                kind, *(self.name(link.value) for link in snapshot.links(self._reach.usage))
            )
        elif kind in (bytearray, np.ndarray) and not (snapshot.is_unknown or self._is_view(item)):
            return call(copy.copy, constant(copy.copy(item)))
        raise Unrepeatable(f"it returns or stores a {kind.__name__}, which no replay can make anew")

    def _is_view(self, item: object) -> bool:
        """Whether a new array may share its memory with another that the caller can reach."""
        others = [
            *self._made,
            *(snapshot.item for snapshot in self._reach.image.snapshots.values()),
        ]
        arrays = (x for x in others if type(x) is np.ndarray and x is not item)
        return any(np.may_share_memory(item, other) for other in arrays)


def _container_base(kind: type) -> Any:
    """The mutable container type that a class is, or derives from."""
    bases = collections.OrderedDict, dict, list, collections.deque, set
    return next((base for base in bases if issubclass(kind, base)), None)
