"""Launch plans, and the cache that spares an evaluation whose structure was seen before.

Such an evaluation takes one look at each node, and then only launches.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import ref

from jitcore.ir.ops import Op
from jitcore.runtime import recomputation
from jitcore.runtime.planning import operands, plan
from jitcore.runtime.recomputation import KEEP
from jitcore.runtime.walk import Code, Walk
from jitcore.tracing.node import LITERAL, Node

CAPACITY, MAX_NODES = 1024, 1 << 20
"""The most plans that are kept, and the most nodes in all of them but the latest."""

_REGION = Op.REGION
_SPECIAL = {_REGION, Op.REDUCE, Op.SCAN, Op.COMMIT}


class Step(NamedTuple):
    """One launch. It names nodes by their places among those that the plan holds."""

    code: Code
    slots: list[int]  # What each buffer is read from, or -1.
    stored: list[tuple[int, int]]  # Nodes, with their slots.
    opened: list[tuple[int, int]]
    released: list[int]  # What no later step needs.


class _Plan(NamedTuple):
    """It names nodes by the order in which `prepare` meets them."""

    steps: list[Step]
    held: list[int]
    numbers: list[list[tuple[int, int]]]  # For each step: nodes, and which operand of each.
    size: int


_plans: dict[tuple[Any, ...], _Plan] = {}  # The oldest first.
_codes: dict[Code, Code] = {}  # Equal ones are one object, which the kernel cache finds faster.


def _make(roots: list[Node], order: dict[Node, int]) -> _Plan:
    steps: list[Step] = []
    numbers = []
    stored: set[Node] = set()
    places: dict[Node, int] = {}
    last_uses: dict[int, Step] = {}
    for group in plan(roots):
        if not (sinks := [node for node in group if node not in stored]):
            continue
        walk = Walk(sinks, stored)
        step = Step(_codes.setdefault(walk.code, walk.code), [], [], [], [])
        for node in (*walk.buffers, *walk.outputs):
            last_uses[places.setdefault(node, len(places))] = step
        written = set(walk.outputs.values())
        for slot, node in enumerate(walk.buffers):
            step.slots.append(-1 if slot in written or node.op is Op.OPEN else places[node])
            if node.op is Op.OPEN:
                step.opened.append((places[node], slot))
        step.stored.extend((places[node], slot) for node, slot in walk.outputs.items())
        numbers.append([(order[user], position) for user, position in walk.numbers])
        stored.update(walk.outputs)
        steps.append(step)
    for place, step in last_uses.items():
        step.released.append(place)
    return _Plan(steps, [order[node] for node in places], numbers, len(order))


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


def prepare(roots: list[Node]) -> tuple[list[Step], list[Any], list[list[int]], list[ref[Node]]]:
    """The steps that compute some nodes, the nodes that they name, and the numbers for each.

    Last come the suspects of `recomputation`. The list of roots is emptied.
    """
    key: list[Any] = [node.device for node in roots]
    order: dict[Node, int] = {}
    widths = {1: 0}  # A plan depends on which widths are equal, and on nothing else of them.
    repeats = []
    todo = roots.copy()
    while todo:
        node = todo.pop()
        op = node.op
        if op is LITERAL:
            key.append(node.dtype)
        elif node in order:
            key.append(order[node])
        else:
            order[node] = len(order)
            attr, args = node.attr, node.args
            if op is _REGION:
                args = (*operands(node), *(siblings := attr.siblings()))
                attr = attr.count, len(siblings)
            elif op in _SPECIAL:
                attr = attr, widths.setdefault(args[0].width, len(widths))
            if (width := widths.get(node.width)) is None:
                width = widths[node.width] = len(widths)
            if not node.runs:
                node.runs = 1
            elif args:
                repeats.append(node)
                width = ~width if node.runs == KEEP else width
            key += op, node.dtype, node.length, attr, len(args), width
            todo += args
    found = _plans.get(structure := tuple(key))
    if found is None:
        _keep(structure, found := _make(list(dict.fromkeys(roots)), order))
    roots.clear()
    nodes = [*order]
    numbers = [[nodes[at].args[i].attr for at, i in own] for own in found.numbers]
    suspects = recomputation.suspects(nodes, repeats) if repeats else []
    return found.steps, [nodes[at] for at in found.held], numbers, suspects
