"""Evaluating trees of arrays."""

from __future__ import annotations

from jitcore.autodiff import compaction
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.runtime import scheduler
from jitcore.tracing.node import Node, make
from jitcore.trees import listed, variables


def _storable(trees: tuple[object, ...]) -> list[Node]:
    nodes: list[Node] = []
    for tree in trees:
        for variable in (tree,) if isinstance(tree, Variable) else variables(listed(tree)):
            node = variable._node
            if not node.length:
                nodes.append(node)
                continue
            if node.op is not Op.PACK:
                # A vector has no buffer: it becomes a pack of its elements, which do.
                parts = [make(Op.EXTRACT, node.dtype, (node,), i) for i in range(node.length)]
                variable._node = node = make(Op.PACK, node.dtype, tuple(parts), None, node.length)
            nodes += node.args
    return nodes


def schedule(*args: object) -> bool:
    """Have the next evaluation compute these arrays too. False if none of them needs it."""
    return any([scheduler.schedule(node) for node in _storable(args)])  # noqa: C419


def eval(*args: object) -> bool:
    """Compute these arrays, along with all scheduled ones and all writes that can still be read.

    Whatever has the same width goes into one kernel, as far as dependencies allow. Returns whether
    there was anything to compute.
    """
    if computed := scheduler.evaluate(_storable(args)):
        compaction.compact()
    return computed


def flush_thread() -> None:
    """Launch what this thread has scheduled, and its writes, without waiting for a GPU."""
    eval()


def make_opaque(*args: object) -> None:
    """Evaluate these arrays, and put literals into memory too."""
    eval(*(found := list(variables(list(map(listed, args))))))
    for variable in found:
        node = variable._node
        if node.length:
            elements = tuple(map(scheduler.opaque, node.args))
            variable._node = make(Op.PACK, node.dtype, elements, None, node.length)
        else:
            variable._node = scheduler.opaque(node)
