"""Walking a BVH, in a symbolic loop with a stack for each lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jitcore.array.flat import FlatArray, wrap
from jitcore.array.nested.vectors import Nested
from jitcore.autodiff.variable import Variable
from jitcore.control.branches import if_stmt
from jitcore.control.loops import while_loop
from jitcore.geometry.storage import read, vector
from jitcore.geometry.triangles import Corners, from_bits
from jitcore.ops.mathematics import select
from jitcore.tracing.memory import LocalMemory

S = TypeVar("S")

BOX_WORDS = 8
"""A child's low and high corners, its number, and -1 if it is a leaf or else 0. So a row is read in
whole vectors. A *link* is a node's number, or the complement of a leaf's. The root is node 0."""
NODE_WORDS = 2 * BOX_WORDS
TRIANGLE_WORDS = 12
"""Three corners, and the number of the face."""

MAX_LEAVES = 2**31 // NODE_WORDS
_MAX_DEPTH = 64 + MAX_LEAVES.bit_length()
"""Each level of a tree uses up a bit of a leaf's code or of its position."""
_NONE = -(2**31)  # No link.


def _points(words: list[FlatArray]) -> list[Nested]:
    return [vector(map(from_bits, words[i : i + 3])) for i in range(0, len(words) - 2, 3)]


def _where(condition: FlatArray, change: Callable[[S], S], value: S) -> S:
    result: S = if_stmt((value,), condition, change, lambda x: x, mode="symbolic")
    return result


class Tree(NamedTuple):
    """The tables of a BVH. They hold Int32 words, so that no derivative ever reaches them."""

    nodes: FlatArray
    leaves: FlatArray

    def triangle(
        self, leaf: FlatArray, active: FlatArray | bool = True
    ) -> tuple[Corners, FlatArray]:
        """The corners of a leaf, and its face."""
        words = read(self.leaves, leaf, TRIANGLE_WORDS, TRIANGLE_WORDS, active)
        return _points(words[:9]), words[9]

    def children(self, node: FlatArray) -> list[tuple[list[Nested], FlatArray]]:
        """The box of each, and the link to it."""
        words = read(self.nodes, node, NODE_WORDS, NODE_WORDS)
        return [(_points(words[i : i + 6]), words[i + 6] ^ words[i + 7]) for i in (0, BOX_WORDS)]

    def walk(
        self,
        active: FlatArray,
        state: S,
        enters: Callable[[S, Nested, Nested], tuple[FlatArray, FlatArray]],
        visit: Callable[[S, Corners, FlatArray], S],
        goes_on: Callable[[S], FlatArray | bool] = lambda _: True,
    ) -> S:
        """Fold `visit` over the leaves whose boxes a query `enters`, by rising key in each node."""
        zero = type(self.nodes)(0)
        stack = LocalMemory(_MAX_DEPTH, zero._node, fill=False)

        def descend(link: FlatArray, depth: FlatArray, state: S) -> tuple[FlatArray, FlatArray]:
            """Go to the nearer child, and put the other aside if the query enters both."""
            (left_box, left), (right_box, right) = self.children(link)
            in_left, left_key = enters(state, *left_box)
            in_right, right_key = enters(state, *right_box)
            swap, both = in_right & (~in_left | (right_key < left_key)), in_left & in_right
            stack.write(select(swap, left, right)._node, depth._node, both._node)
            return select(swap, right, select(in_left, left, _NONE)), depth + type(depth)(both)

        def step(link: FlatArray, depth: FlatArray, state: S) -> tuple[FlatArray, FlatArray, S]:
            link, depth = _where(link >= 0, lambda x: descend(*x, state), (link, depth))
            at_leaf = (link < 0) & (link != _NONE)
            state = _where(at_leaf, lambda x: visit(x, self.triangle(~link)[0], ~link), state)
            pops = (link < 0) & (depth > 0)
            top = wrap(Variable._of(stack.read((depth - 1)._node, pops._node)))
            link = select(pops, top, select(link < 0, _NONE, link))
            return link, depth - type(depth)(pops), state

        def is_busy(link: FlatArray, _: FlatArray, state: S) -> FlatArray:
            busy: FlatArray = (link != _NONE) & goes_on(state)
            return busy

        start = select(active, zero, _NONE), zero, state
        result: S = while_loop(start, is_busy, step, mode="symbolic")[2]
        return result
