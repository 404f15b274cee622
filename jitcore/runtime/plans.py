"""Launch plans, cached by the structure of an evaluation.

On a hit, an evaluation visits each node once, to build the key, and then only launches. It does not
enter the index arithmetic of views, which never changes, and so is described only once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jitcore.ir.ops import Op
from jitcore.runtime import recomputation
from jitcore.runtime.planning import extent, operands, plan
from jitcore.runtime.recomputation import CARRIED, ONCE
from jitcore.runtime.walk import Code, Walk, code_of
from jitcore.tracing.graph import behind
from jitcore.tracing.node import FREE, LITERAL, LOAD, Node, caches

CAPACITY, MAX_NODES = 1024, 1 << 20
"""The most plans that are kept, and the most nodes in all of them but the latest."""

_REGION, _device_of = Op.REGION, operator.attrgetter("device")
_SINKS = {Op.REDUCE, Op.REDUCE_AXIS, Op.SCAN, Op.COMMIT}
# The op, the attribute and the operands of these say what their type is.
_IMPLIED = {op for op in Op if op.elementwise} - {Op.CAST, Op.BITCAST, Op.BROADCAST} | {Op.CALL}

_Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class Step(NamedTuple):
    """One launch. It names nodes by their places among those that the plan holds."""

    code: Code
    numbers: _Picker  # Picks a tuple of its own from those of the plan.
    slots: int
    loaded: list[tuple[int, int]]  # Nodes, with their slots.
    stored: list[tuple[int, int]]
    opened: list[tuple[int, int]]
    released: list[int]  # What no later step needs, and might keep a write from being in place.


class _Plan(NamedTuple):
    """It names nodes by the order in which `_describe` meets them."""

    steps: list[Step]
    held: _Picker
    size: int


class _Indices(NamedTuple):
    """The index arithmetic behind some nodes. Equal structures have the same `token`."""

    token: object
    literals: list[Node]
    numbers: list[int]


_plans: dict[tuple[object, ...], _Plan] = {}  # The oldest first.
_indices: dict[tuple[Node, ...], _Indices] = {}
caches.append(_indices)


@functools.lru_cache(CAPACITY)
def _token(structure: Hashable) -> object:
    return object()


def _describe_indices(roots: tuple[Node, ...]) -> _Indices:
    order = {node: i for i, node in enumerate(behind(roots))}
    rows = [(node.op, node.dtype, *map(order.get, node.args)) for node in order]
    literals = [node for node in order if node.op is LITERAL]
    token = _token((*rows, *map(order.get, roots)))
    if len(_indices) >= CAPACITY:
        _indices.clear()
    return _indices.setdefault(roots, _Indices(token, literals, [x.attr for x in literals]))


def _picker(places: list[int]) -> _Picker:
    """What takes a tuple out of a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _make(roots: list[Node], order: dict[Node, int], literals: list[Node]) -> _Plan:
    steps: list[Step] = []
    numbers = {node: i for i, node in enumerate(literals)}
    stored: set[Node] = set()
    places: dict[Node, int] = {}
    last_uses: dict[int, Step] = {}
    for group in plan(roots):
        if not (sinks := [node for node in group if node not in stored]):
            continue
        walk = Walk(sinks, stored)
        pick = _picker([numbers[node] for node in walk.numbers])
        step = Step(walk.code, pick, len(walk.buffers), [], [], [], [])
        for node in (*walk.buffers, *walk.outputs):
            last_uses[places.setdefault(node, len(places))] = step
        written = set(walk.outputs.values())
        for slot, node in enumerate(walk.buffers):
            if node.op is Op.OPEN:
                step.opened.append((places[node], slot))
            elif slot not in written:
                step.loaded.append((places[node], slot))
        step.stored.extend((places[node], slot) for node, slot in walk.outputs.items())
        stored.update(walk.outputs, (x for x in walk.buffers if x.op is Op.OPEN))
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


def _describe(
    roots: list[Node],
) -> tuple[list[object], dict[Node, int], list[int], tuple[Node, ...], list[int]]:
    """A key for the structure behind some roots, and its nodes, numbers and index arithmetic.

    Last come the positions of the nodes that matter to `recomputation`.
    """
    key: list[object] = [*map(_device_of, roots)]
    order: dict[Node, int] = {}
    widths: dict[Hashable, int] = {1: 0}  # A plan depends only on which of them are equal.
    edges, numbers, indices, repeats, width = [*roots], [], [], [], 1
    for node in edges:  # Which grow on the way.
        if node in order:
            continue
        order[node] = len(order)
        op = node.op
        if op is LITERAL and node.runs != FREE:
            key.append(node.dtype)
            numbers.append(node.attr)
            continue
        if node.width != width:  # Most nodes are as wide as the one before.
            width = node.width
            key.append(widths.setdefault(width, len(widths)))
        if op is LOAD:
            key += op, node.dtype
            if node.runs == CARRIED:
                repeats.append(order[node])
            continue
        if not node.runs:
            node.runs = ONCE
        elif node.runs == FREE:
            key.append(_Indices)
            indices.append(node)
            continue
        elif node.args:
            repeats.append(order[node])
        if op in _IMPLIED:
            key += op, node.attr
            edges += node.args
            continue
        attr, args = node.attr, node.args
        if op is _REGION:
            siblings = attr.siblings()
            attr, args = (attr.count, len(siblings)), (*operands(node), *siblings)
        elif op in _SINKS:
            attr = attr, widths.setdefault(extent(node), len(widths))
        key += op, node.dtype, node.length, attr, len(args)
        edges += args
    key.append(operator.itemgetter(*edges)(order))
    return key, order, numbers, tuple(indices), repeats


def prepare(roots: list[Node]) -> tuple[list[Step], list[Any], tuple[int, ...]]:
    """The steps that compute some nodes, and the nodes and the numbers that they name.

    The list of roots is emptied.
    """
    key, order, numbers, indices, repeats = _describe(roots)
    if repeats and (state := recomputation.state(order, repeats, roots)):
        roots += state
        key, order, numbers, indices, _ = _describe(roots)
    if indices:
        kept = _indices.get(indices) or _describe_indices(indices)
        key.append(kept.token)
        numbers += kept.numbers
    found = _plans.get(structure := tuple(key))
    if found is None:
        literals = [node for node in order if node.op is LITERAL and node.runs != FREE]
        found = _make(roots, order, literals + kept.literals if indices else literals)
        _keep(structure, found)
    roots.clear()
    return found.steps, [*found.held((*order,))], tuple(numbers)
