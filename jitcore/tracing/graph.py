"""Walking the graph of nodes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from jitcore.ir.ops import Op
from jitcore.tracing.node import Node


def postorder(roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """The roots and all that `operands` leads to, each after its operands, first ones first."""
    order: dict[Node, None] = {}
    todo = [(root, False) for root in roots][::-1]
    while todo:
        node, is_ready = todo.pop()
        if is_ready:
            order[node] = None
        elif node not in order:
            todo.append((node, True))
            todo += [(arg, False) for arg in operands(node)[::-1] if arg not in order]
    return [*order]


def origin_of(token: Node) -> Node:
    """The OPEN or the LOCAL from which a chain of accesses starts."""
    while token.op.ordered:
        token = token.args[0]
    return token


def is_loop(node: Node) -> bool:
    """Whether a node is a region that may run more than once."""
    return node.op is Op.REGION and (node.args[1].op is not Op.LITERAL or bool(node.args[1].attr))


def behind(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The roots and all that they are computed from, as far as `stop`, in postorder."""
    return postorder(roots, lambda node: () if node in stop else node.args)


class Outline(NamedTuple):
    """What tells two traces apart, but for the contents of memory."""

    ops: list[Op]
    numbers: list[int]

    @staticmethod
    def of(roots: Iterable[Node], stop: Container[Node] = ()) -> Outline:
        nodes = [node for node in behind(roots, stop) if node not in stop]
        return Outline([x.op for x in nodes], [x.attr for x in nodes if x.op is Op.LITERAL])
