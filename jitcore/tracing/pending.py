"""What the next evaluation takes along: scheduled nodes and writes, as long as they live."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable
from weakref import WeakSet, ref

from jitcore.tracing.node import LOAD, Node

tracers: WeakSet[threading.Thread] = WeakSet()
"""The threads that have evaluated or differentiated something."""
_threads = itertools.count()


class _Pending(threading.local):
    def __init__(self) -> None:
        tracers.add(threading.current_thread())
        self.nodes: list[ref[Node]] = []
        self.reports: list[Callable[[], object]] = []  # Called once the nodes are evaluated.
        self.evaluations = next(_threads) << 40  # So far, counted from a start of its own.
        self.held: list[Node] = []  # Those of the nodes that nothing else keeps alive.
        self._prune_at = 1024

    def leave_if_foreign(self) -> None:
        """Stop counting another library's thread, which runs only while its caller waits."""
        if isinstance(thread := threading.current_thread(), threading._DummyThread):
            tracers.discard(thread)

    def add(self, node: Node) -> None:
        self.nodes.append(ref(node))
        if len(self.nodes) > self._prune_at:
            held = self.held
            self.nodes, self.held = [ref(node) for node in self.take()], held
            self._prune_at = max(1024, 2 * len(self.nodes))

    def hold(self, node: Node) -> None:
        """Add a node, and keep it alive until then."""
        self.held.append(node)
        self.add(node)

    def take(self) -> list[Node]:
        """Forget all entries, and return those that are still to be computed."""
        # Each where it was added last, so that the program's own order decides that of a kernel.
        alive, self.nodes = dict.fromkeys(map(operator.call, reversed(self.nodes))), []
        self.held = []
        return [node for node in reversed(alive) if node is not None and node.op is not LOAD]


pending = _Pending()
