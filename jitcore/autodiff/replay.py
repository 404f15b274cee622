"""Tracing a recorded body again, on other state and in another region, without calling Python."""

from __future__ import annotations

from types import SimpleNamespace

from jitcore.autodiff import tape
from jitcore.autodiff.bodies import Body
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Handle, Vertex
from jitcore.autodiff.terms import Term
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.graph import postorder
from jitcore.tracing.node import Node, Scope, fresh, make

_UNREPEATABLE = (
    "cannot differentiate a symbolic loop or branch that uses scatter_inc, or local memory from "
    "outside it, or one with a plain scatter twice, because its derivative has to repeat the body. "
    "Use mode='evaluated'"
)


class Replay:
    """A copy of a body, without its writes to arrays, in the innermost region.

    `params` and `captures` are vertices at which a sweep over `steps` starts or ends.
    """

    def __init__(self, sweep: Sweep, whole: Vertex, state: list[Term], width: int) -> None:
        self.body: Body = whole.attr
        self.width, self.device, self.linked = width, whole.device, sweep.create_graph
        body, count = self.body, len(state)
        scope = regions.current_scope(whole.device)
        self.scope = scope.scope
        self.nodes = {body.scope: scope} | {p: x._node for p, x in zip(body.params, state)}
        self.nodes |= {old: new for old, new in zip(body.outer, whole.saved[count + 1 :]) if new}
        self.params = [
            self._entry(value._node, tape.tracked(value)) if i in body.moving else None
            for i, value in enumerate(state)
        ]
        self.captures = [
            source if table or source is None else self._entry(source, source)
            for source, table in zip(whole.inputs[count:], body.tables)
        ]
        self.vertices = [*self.params, *self.captures]
        self.steps: list[Vertex] = []
        for op, attr, inputs, saved, dtype, length in body.steps:
            sources = [None if number is None else self.vertices[number] for number in inputs]
            nodes = [node and self.copy(node) for node in saved]
            step = Vertex(op, self._type(dtype, length), self.scope, sources, nodes, attr)
            self.steps.append(step)
            self.vertices.append(step)

    def _type(self, dtype: VarType, length: int) -> tape.Typed:
        return SimpleNamespace(device=self.device, dtype=dtype, width=self.width, length=length)

    def _entry(self, like: tape.Typed, source: Vertex | None) -> Vertex:
        return Vertex(Op.PIN, self._type(like.dtype, like.length), self.scope, [source])

    def exit(self, position: int) -> Vertex | None:
        """The vertex of a parameter's next value."""
        number = self.body.moving.get(position)
        return None if number is None else self.vertices[number]

    def nexts(self) -> list[Term]:
        exits = [self.exit(i) if self.linked else None for i in range(len(self.params))]
        return [
            Term._of(self.copy(x), last and Handle(last)) for x, last in zip(self.body.nexts, exits)
        ]

    def again(self) -> Term | None:
        return None if self.body.again is None else Term._of(self.copy(self.body.again))

    def _is_inside(self, node: Node) -> bool:
        outermost = self.body.scope.scope
        if node.scope is None or outermost is None:
            return False
        return node.scope.depth >= outermost.depth

    def _operands(self, node: Node) -> tuple[Node, ...]:
        if node.op is Op.PARAM and node.args[0] is self.body.scope:
            return node.args[1:]  # The body leaves it as it is.
        if node.op.ordered and not self._is_own(node):
            raise RuntimeError(_UNREPEATABLE)
        if node.op is Op.REGION:
            end = 2 + 2 * node.attr.count  # The tokens of its writes start here.
            return (*node.args[:end], *filter(self._is_own, node.args[end:]))
        return node.args

    def _is_own(self, token: Node) -> bool:
        """Whether a token names local memory that the body itself allocates."""
        while token.op.ordered and token not in self.nodes:
            token = token.args[0]
        return self._is_inside(token)

    def copy(self, root: Node) -> Node:
        nodes = self.nodes
        for node in postorder([root], lambda x: self._operands(x) if self._is_new(x) else ()):
            if self._is_new(node):
                args = tuple([nodes.get(x, x) for x in self._operands(node)])
                nodes[node] = self._rebuild(node, args)
        return nodes.get(root, root)

    def _is_new(self, node: Node) -> bool:
        return node not in self.nodes and self._is_inside(node)

    def _rebuild(self, node: Node, args: tuple[Node, ...]) -> Node:
        op, dtype, attr = node.op, node.dtype, node.attr
        if op is Op.PARAM and len(args) == 1:
            return args[0]
        if op in (Op.REGION, Op.RESULT):
            # These lie outside the scope that their operands belong to.
            around = args[0].args[1] if op is Op.REGION else args[0]
            attr = attr and regions.Effects(attr.count, counts_up=False)
            return fresh(op, dtype, node.length, attr, args, self.width, self.device, around.scope)
        copy = make(op, dtype, args, attr, node.length, self.width)
        if op is Op.SCOPE:
            assert args[1].scope is not None
            copy.scope = Scope(args[1].scope.depth + 1)
        return copy
