"""Keeping lazy state from growing without end.

A program that carries `x` from step to step, but evaluates only `f(x)`, would recompute its whole
history in every kernel. So an evaluation that continues such a history also stores those of its new
values that the program holds, and so does each that goes on from one of them. What is merely
repeated, such as index arithmetic, does not grow, and stays lazy. Between the kernels of one
evaluation, `planning.py` sees to this.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection
from itertools import chain

from jitcore.runtime.planning import is_storable
from jitcore.tracing.graph import behind
from jitcore.tracing.node import STATE, Node

ONCE, CARRIED, SETTLED = 1, 2, 3
"""`Node.runs`, which starts at 0: one kernel has computed the node; that kernel went on from an
earlier one's lazy values; a later kernel has used it too."""

_FEW = 32  # More values than this are held by a tape, and not by the program's variables.
_LONG = 4  # How many times its own work an evaluation may repeat to spare storing those.


def _held(nodes: Collection[Node]) -> set[Node]:
    """Those to which anything refers but the collection and their users in it."""
    uses = Counter(map(id, chain.from_iterable([node.args for node in nodes])))
    counts = [*map(sys.getrefcount, nodes)]  # The call holds one reference too.
    return {node for node, count in zip(nodes, counts) if count - 2 > uses[id(node)]}


def state(nodes: Collection[Node], repeats: list[int], roots: list[Node]) -> list[Node]:
    """What an evaluation of `nodes` should store beside its roots.

    `repeats` are the positions of those that an earlier one has left lazy, or stored as CARRIED.
    """
    held, listed = _held(nodes), [*nodes]
    old = {*map(listed.__getitem__, repeats)}
    # What leads to a generator's first state has a kernel of its own, and runs no more after that.
    apart = old.union(behind({node for node in listed if node.attr is STATE}.difference(roots)))
    new = [node for node in listed if node.runs == ONCE and node not in apart]
    starts = old.intersection(chain.from_iterable([node.args for node in new]))
    widths = {node.width for node in starts if node.runs == CARRIED or node not in held}
    held.difference_update(roots)
    kept = [node for node in new if node in held and node.width in widths and is_storable(node)]
    if len(kept) > _FEW and len(listed) < _LONG * len(new):
        used = {*behind([arg for node in kept for arg in node.args], old)}
        kept = [node for node in kept if node not in used]
    is_lazy = any(node.args and node.runs != SETTLED for node in starts)
    for node in old:
        if kept or node.args:
            node.runs = SETTLED
    for node in kept or (held.intersection(new) if is_lazy else ()):
        node.runs = CARRIED
    return kept
