"""Tracing a recorded body again, on other state and in another region, without calling Python."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from jitcore.autodiff import bodies, tape
from jitcore.autodiff.bodies import Body
from jitcore.autodiff.local import Local
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Handle, Vertex
from jitcore.autodiff.terms import Term
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op
from jitcore.tracing import regions
from jitcore.tracing.graph import postorder
from jitcore.tracing.node import Node, Scope, fresh, make

_UNREPEATABLE = (
    "cannot differentiate a symbolic loop or branch that uses scatter_inc, or one with a plain "
    "scatter twice, because its derivative has to repeat the body. Use mode='evaluated'"
)
_UNCHECKED = Access(checked=False)


class Source(NamedTuple):
    """What a replay uses in place of local memory from outside the body.

    That is a `copy`, on which it repeats all accesses, and in which it `logs` what it reads if
    asked to. Or else it writes nothing, and reads from the `log` that an earlier replay has left.
    """

    origin: Node
    size: int  # Of the memory itself. The log lies behind that.
    copy: Local | None = None
    logs: bool = False
    log: Node | None = None

    @property
    def room(self) -> int:
        """How many reads the log takes."""
        return int(self.origin.attr) - self.size

    def position(self, count: Node) -> Node:
        """Where the log has a read. Those that find no room share its last element."""
        reads = Term._of(count).cast(VarType.UInt32)
        position: Term = reads._apply(Op.MIN, reads, self.room - 1) + self.size
        return position._node


def outer_nodes(whole: Vertex) -> dict[Node, Node]:
    """What stands for each of the nodes from outside that a region uses."""
    given = whole.saved[len(whole.attr.params) + 1 :]
    return {old: new for old, new in zip(whole.attr.outer, given) if new}


class Replay:
    """A copy of a body, without its writes to arrays, in the innermost region.

    `params` and `captures` are vertices at which a sweep over `steps` starts or ends.
    """

    def __init__(
        self, sweep: Sweep, whole: Vertex, state: list[Term], width: int, sources: Sequence[Source]
    ) -> None:
        self.body: Body = whole.attr
        self.width, self.device, self.linked = width, whole.device, sweep.create_graph
        body, count, state = self.body, len(state), [*state]
        scope = regions.current_scope(whole.device)
        self.scope, self.nodes = scope.scope, outer_nodes(whole)
        self._sources = {loan.origin: source for loan, source in zip(body.loans, sources)}
        self._origins = {loan.first: loan.origin for loan in body.loans}  # By token.
        for frame in bodies.stack.frames:
            frame.copies |= body.copies
        copies = [(loan, x.copy) for loan, x in zip(body.loans, sources) if x.copy is not None]
        for loan, source in zip(body.loans, sources):
            self.nodes[loan.origin] = self.nodes[loan.first] = source.origin
        for loan, copy in copies:
            copy.lend()
            self.nodes[loan.first] = copy.memory.chain.token
            if copy.tracks:
                state[loan.slot] = Term._of(regions.pin(copy.version._node), copy.version._vertex)
        self.nodes |= {body.scope: scope} | {p: x._node for p, x in zip(body.params, state)}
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
            given = [None if number is None else self.vertices[number] for number in inputs]
            nodes = [node and self.copy(node) for node in saved]
            step = Vertex(op, self._type(dtype, length), self.scope, given, nodes, attr)
            self.steps.append(step)
            self.vertices.append(step)
        for loan, copy in copies:
            regions.extend(copy.memory.chain, self.copy(loan.last))
            if copy.tracks:
                copy.version = self._next(loan.slot, linked=True)

    def _type(self, dtype: VarType, length: int) -> tape.Typed:
        return SimpleNamespace(device=self.device, dtype=dtype, width=self.width, length=length)

    def _entry(self, like: tape.Typed, source: Vertex | None) -> Vertex:
        return Vertex(Op.PIN, self._type(like.dtype, like.length), self.scope, [source])

    def exit(self, position: int) -> Vertex | None:
        """The vertex of a parameter's next value."""
        number = self.body.moving.get(position)
        return None if number is None else self.vertices[number]

    def _next(self, position: int, linked: bool) -> Term:
        last = self.exit(position) if linked else None
        return Term._of(self.copy(self.body.nexts[position]), last and Handle(last))

    def nexts(self) -> list[Term]:
        versions = {loan.slot for loan in self.body.loans}  # Their memory carries their vertices.
        return [self._next(i, self.linked and i not in versions) for i in range(len(self.params))]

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
        if node.op is Op.REGION:
            end = 2 + 2 * node.attr.count  # The tokens of its writes start here.
            return (*node.args[:end], *filter(self._is_repeated, node.args[end:]))
        if not node.op.ordered or self._is_repeated(node.args[0]):
            return node.args
        if self._origin(node.args[0]) not in self._sources:
            raise RuntimeError(_UNREPEATABLE)
        return (node.args[0].args[1], node.args[2]) if node.op is Op.READ else ()

    def _origin(self, token: Node) -> Node:
        """The node that names the memory of a token."""
        passed = []
        while token not in self._origins and token.op.ordered and token.op is not Op.SNAPSHOT:
            passed.append(token)
            token = token.args[0]
        origin: Node = self._origins.get(token, token)
        self._origins |= dict.fromkeys(passed, origin)
        return origin

    def _is_repeated(self, token: Node) -> bool:
        """Whether a token names local memory that the body allocates, or that has a copy."""
        source = self._sources.get(origin := self._origin(token))
        return self._is_inside(origin) if source is None else source.copy is not None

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
            attr = attr and regions.Effects(attr.count, runs_once=False)
            return fresh(op, dtype, node.length, attr, args, self.width, self.device, around.scope)
        source = self._sources.get(self._origin(node.args[0])) if op.ordered else None
        if source is not None and source.copy is None:
            if op is not Op.READ:
                return source.origin
            assert source.log is not None
            args, attr = (source.log, source.position(args[0]), args[1]), _UNCHECKED
        copy = make(op, dtype, args, attr, node.length, self.width)
        if source is not None and source.logs and op is Op.AFTER and args[1].op is Op.READ:
            token, _, mask = args[1].args
            entry = copy, args[1], source.position(token.args[1]), mask
            return make(Op.WRITE, dtype, entry, _UNCHECKED, 0, self.width)
        if op is Op.SCOPE:
            assert args[1].scope is not None
            copy.scope = Scope(args[1].scope.depth + 1)
        return copy
