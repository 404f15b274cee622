"""Launch plans, cached by the structure of an evaluation.

On a hit, an evaluation visits each node once, to build the key, and then only launches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import ref

from jitcore.ir.ops import Op
from jitcore.runtime import recomputation
from jitcore.runtime.planning import extent, operands, plan
from jitcore.runtime.recomputation import KEEP
from jitcore.runtime.walk import Code, Walk, code_of
from jitcore.tracing.node import FREE, LITERAL, LOAD, Node

CAPACITY, MAX_NODES = 1024, 1 << 20
"""The most plans that are kept, and the most nodes in all of them but the latest."""

_REGION = Op.REGION
_SINKS = {Op.REDUCE, Op.REDUCE_AXIS, Op.SCAN, Op.COMMIT}
# The op, the attribute and the operands of these say what their type is.
_IMPLIED = {op for op in Op if op.elementwise} - {Op.CAST, Op.BITCAST, Op.BROADCAST} | {Op.CALL}

_Picker = Callable[[list[Any]], list[Any]]


class Step(NamedTuple):
    """One launch. It names nodes by their places among those that the plan holds."""

    code: Code
    numbers: _Picker  # Picks its own from those of the plan.
    slots: list[int]  # What each buffer is read from, or -1.
    stored: list[tuple[int, int]]  # Nodes, with their slots.
    opened: list[tuple[int, int]]
    released: list[int]  # What no later step needs, and might keep a write from being in place.


class _Plan(NamedTuple):
    """It names nodes by the order in which `prepare` meets them."""

    steps: list[Step]
    held: _Picker
    size: int


_plans: dict[tuple[object, ...], _Plan] = {}  # The oldest first.


def _picker(places: list[int]) -> _Picker:
    start = places[0] if places else 0
    if places == [*range(start, start + len(places))]:
        return operator.itemgetter(slice(start, start + len(places)))
    pick = operator.itemgetter(*places)
    return lambda items: [*pick(items)]


def _make(roots: list[Node], order: dict[Node, int]) -> _Plan:
    steps: list[Step] = []
    numbers = {node: i for i, node in enumerate(x for x in order if x.op is LITERAL)}
    stored: set[Node] = set()
    places: dict[Node, int] = {}
    last_uses: dict[int, Step] = {}
    for group in plan(roots):
        if not (sinks := [node for node in group if node not in stored]):
            continue
        walk = Walk(sinks, stored)
        step = Step(walk.code, _picker([numbers[node] for node in walk.numbers]), [], [], [], [])
        for node in (*walk.buffers, *walk.outputs):
            last_uses[places.setdefault(node, len(places))] = step
        written = set(walk.outputs.values())
        for slot, node in enumerate(walk.buffers):
            step.slots.append(-1 if slot in written or node.op is Op.OPEN else places[node])
            if node.op is Op.OPEN:
                step.opened.append((places[node], slot))
        step.stored.extend((places[node], slot) for node, slot in walk.outputs.items())
        stored.update(walk.outputs)
        steps.append(step)
    for place, step in last_uses.items():
        if step.opened or step is not steps[-1]:
            step.released.append(place)
    return _Plan(steps, _picker([order[node] for node in places]), len(order))


def _keep(key: tuple[object, ...], made: _Plan) -> None:
    total = sum(kept.size for kept in _plans.values())
    while _plans and (len(_plans) >= CAPACITY or total > MAX_NODES):
        total -= _plans.pop(next(iter(_plans))).size
    _plans[key] = made


def forget() -> None:
    _plans.clear()
    code_of.cache_clear()


def prepare(roots: list[Node]) -> tuple[list[Step], list[Any], list[int], list[ref[Node]]]:
    """The steps that compute some nodes, and the nodes and the numbers that they name.

    Last come the candidates of `recomputation`. The list of roots is emptied.
    """
    key: list[object] = []
    order: dict[Node, int] = {}
    for node in roots:
        key += node.device, order.setdefault(node, len(order))
    widths: dict[Hashable, int] = {1: 0}  # A plan depends only on which of them are equal.
    edges: list[Node] = []
    nodes, numbers, repeats, width = [*order], [], [], 1
    for node in nodes:  # Which grows on the way.
        op, args = node.op, node.args
        if op is LITERAL:
            key.append(node.dtype)
            numbers.append(node.attr)
            continue
        if node.width != width:  # Most nodes are as wide as the one before.
            width = node.width
            key.append(widths.setdefault(width, len(widths)))
        if op is LOAD:
            key += op, node.dtype
            continue
        if not node.runs:
            node.runs = 1
        elif node.runs != FREE and args:
            repeats.append(node)
            if node.runs == KEEP:
                key.append(None)
        if op in _IMPLIED:
            key += op, node.attr
        else:
            attr = node.attr
            if op is _REGION:
                siblings = attr.siblings()
                attr, args = (attr.count, len(siblings)), (*operands(node), *siblings)
            elif op in _SINKS:
                attr = attr, widths.setdefault(extent(node), len(widths))
            key += op, node.dtype, node.length, attr, len(args)
        edges += args
        for arg in args:
            if arg not in order:
                order[arg] = len(nodes)
                nodes.append(arg)
    key.append((*map(order.get, edges),))
    found = _plans.get(structure := tuple(key))
    if found is None:
        _keep(structure, found := _make(roots, order))
    roots.clear()
    candidates = recomputation.candidates(nodes, repeats) if repeats else []
    return found.steps, found.held(nodes), numbers, candidates
