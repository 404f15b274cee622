"""Where the reverse-mode derivative of a loop keeps the loop's states."""

from __future__ import annotations

from jitcore.autodiff import primitives
from jitcore.autodiff.bodies import Body, Loan
from jitcore.autodiff.tape import Vertex
from jitcore.autodiff.terms import Term, constant, lane
from jitcore.ir.ops import Op
from jitcore.tracing import memory
from jitcore.tracing.node import Node, blank, cast

MAX_LOCAL = 4096
"""The most numbers that one lane keeps of a loop's latest states."""

MAX_GLOBAL = 1 << 29
"""The most numbers that all lanes together keep of them in arrays."""

_DEFAULT_LOCAL, _FEWEST_STATES, _MOST_STATES = 2048, 64, 512  # Without `max_iterations`.


def _size(body: Body) -> int:
    return max(1, sum(param.length or 1 for param in body.params))


def _rounded_down(count: int) -> int:
    """To a power of two, or 0."""
    return 1 << count.bit_length() >> 1


def room(body: Body, logged: int = 0) -> int:
    """How many of the latest states to keep: a power of two. A short log needs few of them."""
    bound, size = body.max_iterations, _size(body)
    if bound is None or bound <= 0:
        bound = min(max(_FEWEST_STATES, _rounded_down(_DEFAULT_LOCAL // size)), _MOST_STATES)
    if logged:
        bound = min(bound, max(_FEWEST_STATES, logged // 8))
    return min(1 << (bound - 1).bit_length(), _rounded_down(MAX_LOCAL // size))


def log_room(loan: Loan, memories: int) -> int:
    """How many reads of one of a loop's memories to log.

    A GPU sets local memory aside for all threads that it can hold, so they share a small budget.
    """
    token, reads = loan.last, 0
    while token is not loan.first:
        token, reads = token.args[0], reads + (token.args[1].op is Op.READ)
    share = loan.origin.device.logged_reads // memories
    return max(share, min(4 * loan.origin.attr, 2 * MAX_LOCAL), 2 * reads)


def _has_vectors(body: Body) -> bool:
    return any(x.length or (x.op is Op.REGION and _has_vectors(x.attr)) for x in body.steps)


def is_split(whole: Vertex) -> bool:
    """Whether a loop is worth running forward in a kernel of its own, with its states in arrays.

    The adjoint of a network leaves a GPU room for few threads, and its writes evict the tables
    that the forward pass reads from the cache.
    """
    body: Body = whole.attr
    fits = whole.width * room(body) * _size(body) <= MAX_GLOBAL
    return whole.device.splits_adjoints and body.again is not None and fits and _has_vectors(body)


class _Column:
    """`size` numbers for each lane, in an array. It is used like local memory, but by 2 kernels."""

    def __init__(self, size: int, like: Node) -> None:
        self._like, self._node = like, blank(like.device, like.dtype.wide, size * like.width)

    def _index(self, index: Node) -> Node:
        width = self._like.width
        position: Term = Term._of(index) * width + lane(index, width)
        return position._node

    def write(self, value: Node, index: Node, mask: Node) -> None:
        memory.scatter(self, [(value, self._index(index))], mask)

    def read(self, index: Node, mask: Node) -> Node:
        return cast(memory.gather(self._node, self._index(index), mask), self._like.dtype)


class Store:
    """`room` states of a loop. A kernel drops the parts of them that nothing reads."""

    def __init__(self, like: list[Term], room: int, in_arrays: bool = False) -> None:
        def column(node: Node) -> _Column | memory.LocalMemory:
            zero = constant(node, node.dtype, 0)._node
            return _Column(room, node) if in_arrays else memory.LocalMemory(room, zero, fill=False)

        self.nodes, self.room = [value._node for value in like], room
        self.memories = [[column(x) for _ in range(x.length or 1)] for x in self.nodes]

    def write(self, index: Term, state: list[Term], mask: Term) -> None:
        for memories, value in zip(self.memories, state):
            for local, element in zip(memories, value.elements()):
                local.write(element._node, index._node, mask._node)

    def read(self, index: Term, mask: Term) -> list[Term]:
        state = []
        for memories, node in zip(self.memories, self.nodes):
            elements = [Term._of(local.read(index._node, mask._node)) for local in memories]
            state.append(Term._like(primitives.pack(elements)) if node.length else elements[0])
        return state
