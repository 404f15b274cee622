"""Keeping lazy state from growing without end.

A program that carries `x` from step to step, but evaluates only `f(x)`, would recompute its whole
history in every kernel. So once an evaluation repeats much earlier work, those of its new values
that are still alive afterwards are stored by the next kernel that computes them. What is merely
repeated, such as index arithmetic, does not grow, and stays lazy. Between the kernels of one
evaluation, `planning.py` sees to this.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from weakref import ref

from jitcore.ir.ops import Op
from jitcore.runtime.planning import is_storable
from jitcore.tracing.node import Node

KEEP = 2
"""`Node.runs` of a node to be stored. Otherwise it is 0, or 1 once a kernel has computed it."""

TOLERATED_REPEATS = 32
_CALL = Op.CALL


def candidates(nodes: Iterable[Node], repeats: list[Node]) -> list[ref[Node]]:
    """The new nodes of an evaluation, at each width at which it repeats much earlier work."""
    work: dict[int, int] = {}
    for node in repeats:
        work[node.width] = work.get(node.width, 0) + (node.attr.size if node.op is _CALL else 1)
    if max(work.values()) < TOLERATED_REPEATS:
        return []
    old = set(repeats)
    new = itertools.filterfalse(old.__contains__, nodes)
    return [ref(x) for x in new if x.args and work.get(x.width, 0) >= TOLERATED_REPEATS]


def keep_survivors(found: list[ref[Node]]) -> list[Node]:
    """Mark the candidates that outlived their kernel, unless another of them accounts for that.

    Returns those of width 1, which a wide kernel cannot store.
    """
    alive = [node for weak in found if (node := weak()) is not None]
    used = {arg for node in alive for arg in node.args}
    for node in alive:
        if is_storable(node) and node not in used:
            node.runs = KEEP
    return [node for node in alive if node.runs == KEEP and node.width == 1]
