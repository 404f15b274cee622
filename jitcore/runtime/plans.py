"""Launch plans, and the cache that spares an evaluation whose structure was seen before.

Such an evaluation takes one look at each node, and then only launches.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import ref

from jitcore.ir.ops import Op
from jitcore.runtime import recomputation
from jitcore.runtime.planning import extent, operands, plan
from jitcore.runtime.recomputation import KEEP
from jitcore.runtime.walk import Code, Walk
from jitcore.tracing.node import FREE, LITERAL, LOAD, Node

CAPACITY, MAX_NODES = 1024, 1 << 20
"""The most plans that are kept, and the most nodes in all of them but the latest."""

_REGION, _CALLS = Op.REGION, {Op.CALL, Op.CALL_WRITES}
_SINKS = {Op.REDUCE, Op.REDUCE_AXIS, Op.SCAN, Op.COMMIT}
# The operands of these say what their type is, and the op how many there are.
_ARITHMETIC = {op for op in Op if op.elementwise} - {Op.CAST, Op.BITCAST, Op.BROADCAST}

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


_plans: dict[tuple[Any, ...], _Plan] = {}  # The oldest first.
_codes: dict[Code, Code] = {}  # Equal ones are one object, which the kernel cache finds faster.


def _followed(node: Node) -> tuple[Node, ...]:
    return (*operands(node), *node.attr.siblings()) if node.op is _REGION else node.args


def _number_places(roots: list[Node]) -> dict[tuple[Node, int], int]:
    """For each operand of a node that is a number, how many `prepare` meets before it."""
    places: dict[tuple[Node, int], int] = {}
    passed: dict[Node, int] = {}  # To calls, all of which together have each number once.
    count, seen, todo = itertools.count(), set(), [(root, root, 0) for root in roots]
    while todo:
        node, user, position = todo.pop()
        if node.op is LITERAL:
            places[user, position] = next(count)
        elif node not in seen:
            seen.add(node)
            for i, arg in enumerate(_followed(node)):
                if node.op in _CALLS and arg.op is LITERAL:
                    places[node, i] = passed[arg] if arg in passed else next(count)
                    passed[arg] = places[node, i]
                else:
                    todo.append((arg, node, i))
    return places


def _picker(places: list[int]) -> _Picker:
    start = places[0] if places else 0
    if places == [*range(start, start + len(places))]:
        return operator.itemgetter(slice(start, start + len(places)))
    pick = operator.itemgetter(*places)
    return lambda items: [*pick(items)]


def _make(roots: list[Node], order: dict[Node, int]) -> _Plan:
    steps: list[Step] = []
    numbers = _number_places(roots)
    stored: set[Node] = set()
    places: dict[Node, int] = {}
    last_uses: dict[int, Step] = {}
    for group in plan(roots):
        if not (sinks := [node for node in group if node not in stored]):
            continue
        walk = Walk(sinks, stored)
        own = _picker([numbers[operand] for operand in walk.numbers])
        step = Step(_codes.setdefault(walk.code, walk.code), own, [], [], [], [])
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


def _keep(key: tuple[Any, ...], made: _Plan) -> None:
    total = sum(kept.size for kept in _plans.values())
    while _plans and (len(_plans) >= CAPACITY or total > MAX_NODES):
        total -= _plans.pop(next(iter(_plans))).size
    if len(_codes) > CAPACITY:
        _codes.clear()
    _plans[key] = made


def forget() -> None:
    _plans.clear()
    _codes.clear()


def prepare(roots: list[Node]) -> tuple[list[Step], list[Any], list[int], list[ref[Node]]]:
    """The steps that compute some nodes, and the nodes and the numbers that they name.

    Last come the suspects of `recomputation`. The list of roots is emptied.
    """
    key: list[Any] = []
    for node in roots:
        key.append(node.device)
    order: dict[Node, int] = {}
    widths: dict[Hashable, int] = {1: 0}  # A plan depends only on which of them are equal.
    numbers, repeats, width = [], [], 1
    todo = roots.copy()
    while todo:
        node = todo.pop()
        op = node.op
        if op is LITERAL:
            key.append(node.dtype)
            numbers.append(node.attr)
        elif node in order:
            key.append(order[node])
        else:
            order[node] = len(order)
            if node.width != width:  # Most nodes are as wide as the one before.
                width = node.width
                key.append(~widths.setdefault(width, len(widths)))
            if not node.runs:
                node.runs = 1
            elif node.runs != FREE and node.args:
                repeats.append(node)
                if node.runs == KEEP:
                    key.append(None)
            if op in _ARITHMETIC:
                key += op, node.attr
                todo += node.args
            elif op is LOAD:
                key += op, node.dtype
            elif op in _CALLS:  # It may have hundreds of operands, and shares most with others.
                key += op, node.attr
                for arg in itertools.filterfalse(order.__contains__, node.args):
                    if arg.op is LITERAL:
                        order[arg] = len(order)
                        key.append(arg.dtype)
                        numbers.append(arg.attr)
                    else:
                        todo.append(arg)
                key.append((*map(order.get, node.args),))
            else:
                attr, args = node.attr, node.args
                if op is _REGION:
                    attr, args = (attr.count, len(attr.siblings())), _followed(node)
                elif op in _SINKS:
                    attr = attr, widths.setdefault(extent(node), len(widths))
                key += op, node.dtype, node.length, attr, len(args)
                todo += args
    found = _plans.get(structure := tuple(key))
    if found is None:
        _keep(structure, found := _make(roots, order))
    roots.clear()
    nodes = [*order]
    suspects = recomputation.suspects(nodes, repeats) if repeats else []
    return found.steps, found.held(nodes), numbers, suspects
