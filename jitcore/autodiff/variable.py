"""The Variable: what every flat array and cooperative vector is made of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Self
from weakref import ref

from jitcore.tracing.node import Node, data

_new = object.__new__


class _Watch(threading.local):
    callback: Callable[[Variable], None] | None = None


watch = _Watch()
"""`callback` is told before a variable changes in place, so that control flow can see it."""


class Variable:
    """A node, and a `tape.Handle` on the vertex that tracks its derivative, if one does."""

    __slots__ = ("__weakref__", "_node", "_vertex")

    _node: Node
    _vertex: Any

    @classmethod
    def _of(cls, node: Node, vertex: Any = None) -> Self:
        variable = _new(cls)
        variable._node = node
        variable._vertex = vertex
        return variable

    @classmethod
    def _like(cls, source: Variable) -> Self:
        """An independent variable of this class, with the value and the derivative of `source`."""
        variable = _new(cls)
        variable._node = source._node
        variable._vertex = source._vertex
        return variable

    def _rebind(self, source: Variable) -> None:
        if watch.callback is not None:
            watch.callback(self)
        self._node, self._vertex = source._node, source._vertex


def isolate(*owners: Variable) -> bool:
    """Whether only these variables hold their evaluated node: it dies if they let go of it."""
    weak = ref(owners[0]._node)
    twin = data(owners[0]._node.device, owners[0]._node.buffer)
    try:
        for owner in owners:
            owner._node = twin
    finally:  # After Ctrl-C too, no two nodes may share a buffer.
        node = weak() or twin
        for owner in owners:
            owner._node = node
    return node is twin
