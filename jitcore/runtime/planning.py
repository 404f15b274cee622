"""Splitting an evaluation into as few kernels as its dependencies allow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from jitcore.backends.interface import Device
from jitcore.ir.ops import Op
from jitcore.tracing.node import LITERAL, LOAD, Node

_REGION = Op.REGION
_INDEXING = {Op.MEMORY, Op.OPEN}


def launch_shape(sink: Node) -> tuple[Device, int]:
    """The device and the lane count of the kernel that computes a node."""
    return sink.device, (sink.args[0] if sink.op.sink else sink).width


def operands(node: Node) -> tuple[Node, ...]:
    """What a kernel needs in order to compute a node."""
    return (*node.args, *node.attr.tokens()) if node.op is _REGION else node.args


class _Graph:
    """The unevaluated nodes behind some roots, and which of them must be stored."""

    def __init__(self, roots: Iterable[Node], independent: Iterable[Node]) -> None:
        self.sinks = sinks = dict.fromkeys(roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.missing = dict.fromkeys(independent, 0)  # How many operands each node is waiting for.
        self._once: set[Node] = set()
        users, missing, todo = self.users, self.missing, list(sinks)
        while todo:
            node = todo.pop()
            if node in missing:
                continue
            count, args = 0, node.args
            if node.op is _REGION:
                args, siblings = operands(node), node.attr.siblings()
                sinks.update(dict.fromkeys(siblings))
                self._once.update(siblings)
                todo += siblings
            for arg in args:
                if arg.op is not LOAD and arg.op is not LITERAL:
                    count += 1
                    todo.append(arg)
                    users[arg].append(node)
                    if arg.op.sink or node.op in _INDEXING:
                        sinks[arg] = None
            missing[node] = count

    def waiting(self, sink: Node) -> list[Node]:
        """Take out the users of a sink that have to be in a later kernel."""
        # A wider kernel would repeat the effects of a region of width 1 in every lane.
        if sink.op.sink or (sink.width == 1 and sink in self._once):
            return self.users.pop(sink, [])
        users = self.users[sink]
        self.users[sink] = [user for user in users if user.op not in _INDEXING]
        return [user for user in users if user.op in _INDEXING]


def plan(roots: Iterable[Node], independent: Iterable[Node] = ()) -> list[list[Node]]:
    """The nodes to store, grouped by kernel, in the order of launching.

    Of the `independent` roots, it is known that they need no kernel before their own.
    """
    graph = _Graph(roots, independent)
    waiting = {sink: graph.waiting(sink) for sink in graph.sinks}
    order = {sink: position for position, sink in enumerate(graph.sinks)}
    unplanned = Counter(map(launch_shape, order))
    ready: dict[tuple[Device, int], list[Node]] = defaultdict(list)
    users, missing = graph.users, graph.missing
    # Each entry stands for an operand that a node no longer waits for. Leaves get a pretend one.
    served = [node for node, count in missing.items() if not count]
    groups = []
    while served or ready:
        while served:
            node = served.pop()
            missing[node] -= 1
            if missing[node] <= 0:
                served += users.get(node, ())
                if node in order:
                    ready[launch_shape(node)].append(node)
        # A kernel that still has company to wait for goes last.
        complete = (shape for shape, sinks in ready.items() if len(sinks) == unplanned[shape])
        shape = next(complete, next(iter(ready)))
        groups.append(sorted(ready.pop(shape), key=order.__getitem__))
        unplanned[shape] -= len(groups[-1])
        for node in groups[-1]:
            served += waiting[node]
    return groups
