"""The names that users give to arrays, and their numbers. Neither reaches a kernel."""

from __future__ import annotations

import itertools
from weakref import WeakKeyDictionary

from jitcore import trees
from jitcore.array.kinds import unshaped
from jitcore.autodiff.variable import Variable
from jitcore.tracing.node import LITERAL, Node, fresh

labels: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
_numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_unused = itertools.count(1)


def number_of(item: object) -> int:
    """The number of a node or a vertex, given out when it is first asked for. None has 0."""
    return 0 if item is None else _numbers.get(item) or _numbers.setdefault(item, next(_unused))


def set_label(value: object = None, label: str | None = None, /, **named: object) -> None:
    """Name an array for `whos` and `graphviz`: `set_label(x, "x")`, or `set_label(x=x, y=y)`.

    The arrays in a tree get their keys or positions appended. A label belongs to the value, so
    copies share it and `x += 1` loses it. None removes it.
    """
    if not isinstance(label, str | None):
        raise TypeError(f"set_label: expected a string as the label, got {type(label).__name__}")
    for name, tree in named.items():
        set_label(tree, name)
    value = unshaped(value)
    if isinstance(value, Variable):
        node = value._node
        if node.op is LITERAL:  # All equal literals are one node, which must not get the label.
            node = fresh(LITERAL, node.dtype, 0, node.attr, (), node.width, node.device, None)
            value._node = node
        labels.pop(node, None)
        if label is not None:
            labels[node] = label
    elif (level := trees.branch(value)) is not None:
        keys = list(value) if isinstance(value, dict) else trees.field_names(value)
        for key, child in zip(keys or range(len(level.children)), level.children):
            set_label(child, label if label is None else f"{label}_{key}")


def label_of(array: object) -> str | None:
    """The label of an array of any kind. A nested one takes it from its first component."""
    own = unshaped(array)
    if isinstance(own, Variable):
        return labels.get(own._node)
    first = label_of(own[0]) if len(own) else None
    return first[:-2] if first is not None and first.endswith("_0") else None
