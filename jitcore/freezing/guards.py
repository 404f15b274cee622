"""Recognising a recorded call's state again: its `Reach`, written out as straight-line checks."""

from __future__ import annotations

import collections
import itertools
import keyword
import types
from collections.abc import Collection, Iterable, Sized

from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.freezing.purity import is_value, same, same_items
from jitcore.freezing.reach import Reach, Used, label_of_link
from jitcore.freezing.scopes import Cell, Function, Globals, Table
from jitcore.freezing.snapshot_types import kept
from jitcore.freezing.snapshots import Snapshot, Use, items_of
from jitcore.runtime.script import Script, listed
from jitcore.trees.kinds import slots

_FEW = 16  # Up to this many values are compared one by one.


class Miss:
    """What a replay returns if the state is another. `label` names the first difference."""

    __slots__ = ("label",)

    def __init__(self, label: str) -> None:
        self.label = label


class Guard(Script):
    """A script that starts with checks. It keeps none of the user's arrays alive."""

    def __init__(self) -> None:
        super().__init__(same=same, same_items=same_items, kept=kept)
        self.names: dict[int, str] = {}  # What it calls the counterpart of each object, by id.
        self._todo: collections.deque[Used] = collections.deque()

    def refuse(self, condition: str, label: str) -> None:
        self.lines.append(f"if {condition}: return {self.constant(Miss(label or 'a global'))}")

    def refuse_aliases(self, expressions: list[str]) -> None:
        if len(expressions) > 1:
            condition = f"len({{{', '.join(expressions)}}}) != {len(expressions)}"
            self.refuse(condition, "which objects are the same")

    def unpack(self, sequence: str, count: int) -> list[str]:
        parts = [f"v{len(self.lines)}_{i}" for i in range(count)]
        self.lines.append(f"{listed(parts)} = {sequence}")
        return parts

    def check_call(self, args: Sized, kwargs: Collection[str]) -> list[str]:
        """Check the form of a call's `args` and `kwargs`, and the devices for its new arrays.

        Returns an expression for each argument.
        """
        keywords = f"(*kwargs,) != {self.constant(tuple(kwargs))}" if kwargs else "kwargs"
        self.refuse(f"len(args) != {len(args)} or {keywords}", "the list of arguments")
        defaults = self.constant(devices.defaults())
        self.refuse(f"{self.call(devices.defaults)} != {defaults}", "the back end or the GPU")
        return [*self.unpack("args", len(args)), *(f"kwargs[{name!r}]" for name in kwargs)]

    def check(self, reach: Reach, sources: list[str], widths: dict[int, int]) -> None:
        """Check the roots, which `sources` give. `widths` has those of arrays, by their ids."""
        start = len(self.lines)
        for source, (label, item) in zip(sources, reach.image.roots.items()):
            self._entry(reach, source, item, label)
        alike = collections.defaultdict(list)
        while self._todo:
            used = self._todo.popleft()
            snapshot, name = used.snapshot, self.names[id(used.snapshot.item)]
            if id(snapshot.item) in widths:  # Early, as this tells most recordings apart.
                self.refuse(f"{name}._node.width != {widths[id(snapshot.item)]}", used.label)
            self._contents(reach, used, name)
            is_told_by_node = id(snapshot.item) in widths
            if not (
                snapshot.is_fixed
                or snapshot.is_unknown
                or is_told_by_node
                or snapshot.kind is tuple
            ):
                is_function = isinstance(snapshot, Function)
                alike[snapshot.detail if is_function else snapshot.kind].append(f"id({name})")
        self.refuse_aliases([each for group in alike.values() if len(group) > 1 for each in group])
        # What is missing raises. So does a real error, which the next recording meets again.
        miss = self.constant(Miss("the structure of its state"))
        checks = [f" {line}" for line in self.lines[start:]]
        self.lines[start:] = ["try:", " pass", *checks, f"except Exception: return {miss}"]

    def _entry(self, reach: Reach, source: str | None, item: object, label: str) -> None:
        """Check one object where it is met, and later its contents. A fixed one has no source."""
        if is_value(item):
            if source is not None:
                value = self.constant(item)
                equal = (
                    "" if item is None or callable(item) else f" and not same({source}, {value})"
                )
                self.refuse(f"{source} is not {value}{equal}", label)
            return
        used, name = reach.used.get(id(item)), self.names.get(id(item))
        if name is None:
            fixed = source is None or (used is not None and used.snapshot.is_fixed)
            name = (
                self.constant(item.names if isinstance(item, Table) else item)
                if fixed
                else f"{source}"
            )
            self.names[id(item)] = name = name if name.isidentifier() else self.local(name)
            self._todo += [used] if used else []
            if not fixed:
                kind = used.snapshot.kind if used and not isinstance(item, Variable) else type(item)
                if kind is not types.CellType:
                    self.refuse(f"type({name}) is not {self.constant(kind)}", label)
                return
        if source is not None:
            self.refuse(f"{source} is not {name}", label)

    def _contents(self, reach: Reach, used: Used, name: str) -> None:
        snapshot = used.snapshot
        if isinstance(snapshot, Function):
            self.refuse(f"{name}.__code__ is not {self.constant(snapshot.detail)}", used.label)
        elif snapshot.describe is not None:
            detail = self.constant(snapshot.detail)
            self.refuse(f"{self.call(snapshot.describe, name)} != {detail}", used.label)
        if snapshot.container is not None:
            self._items(reach, used, name)
        self._attributes(reach, used, name)
        for link in used.links:
            source = link.source and link.source.format(name)
            self._entry(reach, source, link.value, label_of_link(used, link))

    def _items(self, reach: Reach, used: Used, name: str) -> None:
        snapshot, label = used.snapshot, used.label
        keys, values = tuple(snapshot.items), tuple(snapshot.items.values())
        is_mapping = issubclass(snapshot.kind, dict | types.MappingProxyType)
        if snapshot.kind not in (tuple, list, dict):  # Past the methods of a subclass.
            name = self.local(self.call(items_of, self.constant(snapshot.container), name))
            name = name if is_mapping else self.local(f"[*{name}.values()]")
        if is_mapping and all(type(key) is str for key in keys):
            self.refuse(f"(*{name},) != {self.constant(keys)}", label)
        else:
            self.refuse(f"len({name}) != {len(keys)}", label)
            if is_mapping:
                self._sequence(reach, name, keys, label, itertools.repeat(label))
        labels = (f"{label}[{key!r}]" if is_value(key) else label for key in keys)
        self._sequence(reach, f"{name}.values()" if is_mapping else name, values, label, labels)

    def _sequence(
        self,
        reach: Reach,
        source: str,
        items: tuple[object, ...],
        label: str,
        labels: Iterable[str],
    ) -> None:
        if len(items) > _FEW and is_value(items):
            self.refuse(f"not same_items({source}, {self.constant(items)})", label)
        elif items:
            for name, item, own in zip(self.unpack(source, len(items)), items, labels):
                self._entry(reach, name, item, own)

    def _attributes(self, reach: Reach, used: Used, name: str) -> None:
        snapshot = used.snapshot
        own = own_slots(snapshot)
        absent = set(own if used.names is None else used.names) - snapshot.attributes.keys()
        for slot in absent.intersection(own):
            self.refuse(self.call(_has_slot, name, repr(slot)), used.label_of(slot))
        table = table_of(self, snapshot, name)
        if table and (used.attributes or absent or used.names is None):
            table = table if table.isidentifier() else self.local(table)
            if used.names is None:
                self.refuse(f"len({table}) != {len(snapshot.attributes.keys() - own)}", used.label)
            elif absent:
                test = f"{table}.keys().isdisjoint({self.constant(frozenset(absent))})"
                self.refuse(f"not {test}", used.label)
        for key, use in used.attributes.items():
            source = f"{table}[{key!r}]" if key not in own else self._slot(snapshot, name, key)
            item = snapshot.attributes[key]
            if use is Use.TYPE:
                self.refuse(
                    f"type({source}) is not {self.constant(type(item))}", used.label_of(key)
                )
            else:
                self._entry(reach, source, item, used.label_of(key))

    def _slot(self, snapshot: Snapshot, name: str, key: str) -> str:
        if _is_intercepted(snapshot) or keyword.iskeyword(key):
            return self.call(object.__getattribute__, name, repr(key))
        return f"{name}.{key}"


def own_slots(snapshot: Snapshot) -> tuple[str, ...]:
    """The attributes that are not in the object's table."""
    if isinstance(snapshot, Cell):
        return ("cell_contents",)
    return () if snapshot.is_fixed or isinstance(snapshot.item, Variable) else slots(snapshot.kind)


def table_of(script: Script, snapshot: Snapshot, name: str) -> str | None:
    """An expression for the mapping in which an object keeps its attributes."""
    if isinstance(snapshot, Globals):
        return name
    if not snapshot.kind.__dictoffset__:
        return None
    if snapshot.is_fixed:
        return script.constant(vars(snapshot.item)) if snapshot.attributes else None
    if _is_intercepted(snapshot):
        return script.call(object.__getattribute__, name, "'__dict__'")
    return f"{name}.__dict__"


def _is_intercepted(snapshot: Snapshot) -> bool:
    return type(snapshot.kind.__getattribute__) is types.FunctionType


def _has_slot(item: object, name: str) -> bool:
    try:
        object.__getattribute__(item, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return False
    return True
