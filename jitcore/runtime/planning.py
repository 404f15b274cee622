"""Splitting an evaluation into as few kernels as its dependencies allow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from jitcore.ir.ops import Op
from jitcore.tracing.graph import is_loop, postorder
from jitcore.tracing.node import FREE, LITERAL, LOAD, STATE, Node

_REGION, _REDUCE_AXIS = Op.REGION, Op.REDUCE_AXIS
_INDEXING = {Op.MEMORY, Op.OPEN}
_FEW_KERNELS, _MAX_DEPTH = 6, 4


def extent(sink: Node) -> Hashable:
    """What sinks on one device must have in common to share a kernel."""
    if sink.op is _REDUCE_AXIS:
        value, size, inner, span = sink.args
        return value.width, size.attr, inner.attr, span.attr
    return (sink.args[0] if sink.op.sink else sink).width


def _kernel_of(sink: Node) -> Hashable:
    return sink.device, extent(sink)


def _is_plain(root: Node, known: set[Node]) -> bool:
    """Whether a value can be computed for lanes in any order: it needs no region and no vector."""

    def args(node: Node) -> list[Node]:
        is_stored = node.op.sink or node.op in _INDEXING
        return [] if is_stored else [arg for arg in node.args if arg not in known]

    nodes = postorder([root], args)
    steps = (x for node in nodes for x in (node.attr.own() if node.op is Op.CALL else (node,)))
    if any(step.length or step.op in (_REGION, Op.LOCAL) for step in steps):
        return False
    known.update(nodes)
    return True


def operands(node: Node) -> tuple[Node, ...]:
    """What a kernel needs in order to compute a node."""
    return (*node.args, *node.attr.tokens()) if node.op is _REGION else node.args


class _Graph:
    """The unevaluated nodes behind some roots, and which of them must be stored."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.sinks = sinks = dict.fromkeys(roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.missing: dict[Node, int] = {}  # How many operands each node is waiting for.
        self._once: set[Node] = set()
        self._readers: set[Node] = set()  # These need their operand in memory.
        plain: set[Node] = set()
        stateful = any(root.attr is STATE for root in sinks)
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
            elif node.op in _INDEXING or (
                node.op is _REDUCE_AXIS and not _is_plain(args[0], plain)
            ):
                self._readers.add(node)
            for arg in args:
                if arg.op is not LOAD and arg.op is not LITERAL:
                    count += 1
                    todo.append(arg)
                    users[arg].append(node)
                    if arg.op.sink or node in self._readers or (stateful and arg.attr is STATE):
                        sinks[arg] = None
            missing[node] = count

    def waiting(self, sink: Node) -> list[Node]:
        """Take out the users of a sink that have to be in a later kernel."""
        # A wider kernel would repeat the effects of a region of width 1 in every lane.
        if sink.op.sink or sink.attr is STATE or (sink.width == 1 and sink in self._once):
            return self.users.pop(sink, [])
        users = self.users[sink]
        self.users[sink] = [user for user in users if user not in self._readers]
        return [user for user in users if user in self._readers]


def plan(roots: Iterable[Node]) -> list[list[Node]]:
    """The nodes to store, grouped by kernel, in the order of launching."""
    graph = _Graph(roots)
    waiting = {sink: graph.waiting(sink) for sink in graph.sinks}
    order = {sink: position for position, sink in enumerate(graph.sinks)}
    unplanned = Counter(map(_kernel_of, order))
    ready: dict[Hashable, list[Node]] = defaultdict(list)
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
                    ready[_kernel_of(node)].append(node)
        # A kernel goes last if more nodes of its width are yet to become ready.
        complete = (shape for shape, sinks in ready.items() if len(sinks) == unplanned[shape])
        shape = next(complete, next(iter(ready)))
        groups.append(sorted(ready.pop(shape), key=order.__getitem__))
        unplanned[shape] -= len(groups[-1])
        for node in groups[-1]:
            served += waiting[node]
    if len(groups) > 1 and (looped := {*filter(_comes_from_loop, missing)}):
        _share_loops(groups, looped)
    return _without_chains(groups) if len(groups) > _FEW_KERNELS else groups


def is_storable(node: Node) -> bool:
    """Whether a kernel that computes a node on the way can store it as well."""
    is_value = node.op.elementwise or node.op in (Op.RESULT, Op.GATHER, Op.EXTRACT, Op.CALL)
    is_index = node.runs == FREE or (node.op is Op.BROADCAST and node.args[0].runs == FREE)
    return is_value and node.scope is None and not node.length and not is_index


def _comes_from_loop(node: Node) -> bool:
    if node.op is Op.CALL:
        return node.attr.has_loop and is_storable(node)
    return node.op is Op.RESULT and is_loop(node.args[0]) and is_storable(node)


def _share_loops(groups: list[list[Node]], looped: set[Node]) -> None:
    """Have the first kernel that runs a loop store those of its results that later ones need."""
    stored: set[Node] = set()
    first: dict[Node, list[Node]] = {}  # By the node that stands for the loop.

    def is_shared(node: Node) -> bool:
        return node in looped and first.get(loop_of(node), group) is not group

    def loop_of(node: Node) -> Node:
        return node if node.op is Op.CALL else node.args[0]

    for group in groups:
        nodes = postorder(group, lambda x: () if x in stored or is_shared(x) else operands(x))
        for node in (node for node in nodes if node in looped and node not in stored):
            if is_shared(node):
                first[loop_of(node)].append(node)
                stored.add(node)
            elif _kernel_of(node) == _kernel_of(group[0]):
                first[loop_of(node)] = group
        stored.update(group)


def _without_chains(groups: list[list[Node]]) -> list[list[Node]]:
    """Store more nodes, so that no kernel of a time loop recomputes all the steps before it.

    A lazy node's depth is how many kernels' work it repeats. The first kernel to use a node of an
    earlier one tolerates a depth of 1. Later ones, such as an adjoint's, would need many nodes
    stored, and tolerate `_MAX_DEPTH`.
    """
    stored = {node for group in groups for node in group}
    first: dict[Node, int] = {}  # The kernel that computes each first.
    depths: dict[Node, int] = {}  # How many kernels' work lies behind it.
    successors: dict[int, int] = {}
    kernels = [{_kernel_of(group[0]): group} for group in groups]
    for kernel, group in enumerate(groups):
        own, todo = set(group), [(node, False) for node in group]
        while todo:
            node, ready = todo.pop()
            args = [x for x in operands(node) if x.args and (x not in stored or x in own)]
            if not ready:
                if node not in first:
                    todo += [(node, True), *((arg, False) for arg in args if arg not in first)]
                continue
            first[node], depths[node] = kernel, 0
            for arg in args:
                earlier = first.get(arg, kernel)
                counts = arg.width != 1 or node.width == 1  # A scalar is no work for a lane.
                if earlier == kernel:
                    depths[node] = max(depths[node], depths.get(arg, 0) * counts)
                    continue
                limit = 1 if successors.setdefault(earlier, kernel) == kernel else _MAX_DEPTH
                if depths[arg] < limit or not is_storable(arg):
                    depths[node] = max(depths[node], (depths[arg] + 1) * counts)
                elif arg not in stored:
                    stored.add(arg)
                    kernels[earlier].setdefault(_kernel_of(arg), []).append(arg)
    return [group for alike in kernels for group in alike.values()]
