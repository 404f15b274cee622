"""Turning the vertices of a body that has just been traced into a `Body` and its one vertex."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jitcore.autodiff import tape
from jitcore.autodiff.bodies import Body, Frame, Step, Target, forbid_carrying
from jitcore.autodiff.tape import Vertex
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.graph import postorder
from jitcore.tracing.node import Node, Scope, common_width


def is_table(consumer: Vertex, position: int) -> bool:
    """Whether a vertex indexes into one of its inputs, rather than use it lane by lane."""
    if consumer.op is Op.CALL:
        return position in consumer.attr.group.tables
    if consumer.op is Op.REGION:
        body: Body = consumer.attr
        return position >= len(body.params) and body.tables[position - len(body.params)]
    return position == 0 and consumer.op in (Op.GATHER, Op.MATVEC, Op.VECTOR)


def _targets(effects: Iterable[Vertex], differentiable: bool) -> list[Target]:
    """The arrays that are written, each once: all, or those given `differentiable` values."""
    found: list[Target] = []
    for effect in effects:
        if effect.op is Op.REGION:
            found += effect.attr.differentiable if differentiable else effect.attr.targets
        else:
            found.append(effect.attr.target)
    return list(dict.fromkeys(found))


def _outer_nodes(roots: list[Node | None], scope: Node, params: list[Node]) -> list[Node]:
    """The nodes of enclosing regions on which the roots depend."""
    assert scope.scope is not None
    depth, outer = scope.scope.depth, []
    seen, todo = {scope, *params}, roots
    while todo:
        node = todo.pop()
        if node is not None and node.scope is not None and node not in seen:
            seen.add(node)
            if node.scope.depth >= depth:
                todo += node.args
            elif node.scope is not regions.WRITTEN:
                outer.append(node)
    return outer


class Analysis:
    """A body whose region is still open.

    `params` and `nexts` are the state that it changes, which has the positions `carried`.
    `entries` and `exits` are their vertices.
    """

    def __init__(
        self,
        frame: Frame,
        params: list[Variable],
        nexts: Sequence[Variable],
        again: Variable | None,
    ) -> None:
        self.frame, self.again = frame, None if again is None else again._node
        traced = regions.stack.frames[-1]
        self.scope, self.inside = traced.scope, traced.scope.scope
        self.around = {None, *(outer.scope.scope for outer in regions.stack.frames[:-1])}
        self.carried = [
            position
            for position, (old, new) in enumerate(zip(params, nexts))
            if new._node.scope is not regions.WRITTEN
            and (new._node is not old._node or tape.vertex_of(new) is not tape.vertex_of(old))
        ]
        self.params = [params[position] for position in self.carried]
        self.nexts = [nexts[position] for position in self.carried]
        lanes = [variable._node for variable in (*self.params, *self.nexts)]
        lanes += [chain.token for chain, old in traced.touched.items() if chain.token is not old]
        self.width = common_width([self.scope, self.again or self.scope, *lanes])
        self.entries = [tape.vertex_of(param) for param in self.params]
        self.exits = [tape.tracked(value) for value in self.nexts]
        for slot, (lender, (loan, *_)) in enumerate(frame.loans.items(), -len(frame.loans)):
            loan.last, loan.slot = lender.memory.chain.token, slot + len(self.params)
            self.exits[slot] = tape.vertex_of(lender.version)

    def _holds(self, vertex: Vertex) -> bool:
        # A bias is the same in all lanes, and so lies outside. Its gradient is better summed by an
        # outer product inside than carried through the loop.
        return vertex.scope is self.inside or vertex.op is Op.VECTOR

    def _differentiable(self, vertices: list[Vertex]) -> set[Vertex]:
        """Those that depend on something from outside, now or in a later iteration."""
        users: dict[Vertex, list[Vertex]] = defaultdict(list)
        for vertex in filter(self._holds, vertices):
            for source in vertex.sources():
                users[source].append(vertex)
        for entry, last in zip(self.entries, self.exits):
            if entry is not None and last is not None:
                users[last].append(entry)
        outside = [vertex for vertex in vertices if not self._holds(vertex)]
        return set(tape.reachable(outside, users.__getitem__))

    def _check(self, live: set[Vertex]) -> None:
        """Enforce `forbid_carrying`, or leave that to the loops around this one."""
        for entry, last in zip(self.entries, self.exits):
            if entry is None or entry.attr is None or self.again is None or entry not in live:
                continue
            behind = tape.reachable([entry, last or entry], self._step_back)
            outside = [vertex for vertex in behind if not self._holds(vertex)]
            if any(vertex.active for vertex in outside):
                raise RuntimeError(entry.attr)
            forbid_carrying(outside, entry.attr)

    def _step_back(self, vertex: Vertex) -> list[Vertex]:
        """The inputs of a vertex of the body, and for a parameter its next value too."""
        if not self._holds(vertex):
            return []
        sources = list(vertex.sources())
        if vertex.op is Op.PARAM:
            pairs = zip(self.entries, self.exits)
            sources += [last for entry, last in pairs if last and entry is vertex]
        return sources

    def _reaches(self, roots: list[Node | None], ends: set[Node]) -> bool:
        """Whether some nodes of the body are computed from any of `ends`."""
        found = postorder(filter(None, roots), lambda x: () if x.scope in self.around else x.args)
        return not ends.isdisjoint(found)

    def vertex(self, outside: Scope | None, max_iterations: int | None) -> Vertex | None:
        """The vertex for the whole region. None if no derivative can depend on it."""
        effects = self.frame.effects
        roots = [vertex for vertex in (*self.entries, *self.exits, *effects) if vertex is not None]
        if not roots:
            return None
        vertices = tape.reachable(roots, lambda v: v.sources() if self._holds(v) else ())
        live = self._differentiable(vertices)
        self._check(live)
        moving = [i for i, entry in enumerate(self.entries) if entry in live]
        differentiable = _targets(
            (effect for effect in effects if effect in live), differentiable=True
        )
        if not (moving or differentiable or (effects and outside)):
            return None
        # Number the parameters, then the captures, then the steps, as `Step.inputs` does.
        numbers = {entry: i for i, entry in enumerate(self.entries) if entry is not None}
        kept = live.union(effects)
        inner = [v for v in vertices if v in kept and self._holds(v) and v not in numbers]
        uses = [(s, is_table(v, i)) for v in inner for i, s in enumerate(v.inputs) if s]
        uses += [(last, False) for last in self.exits if last is not None]
        captured = list(dict.fromkeys(use for use in uses if not self._holds(use[0])))
        captures = {use: i for i, use in enumerate(captured, len(self.params))}
        numbers |= {v: i for i, v in enumerate(inner, len(self.params) + len(captured))}

        def number(vertex: Vertex | None, table: bool = False) -> int | None:
            return captures.get((vertex, table), numbers.get(vertex)) if vertex in live else None

        steps = []
        for v in inner:
            sources = tuple(number(s, is_table(v, i)) for i, s in enumerate(v.inputs))
            steps.append(Step(v.op, v.attr, sources, v.saved, v.dtype, v.length))
        params, nexts = ([x._node for x in group] for group in (self.params, self.nexts))
        needed = [*nexts, self.again, *(node for step in steps for node in step.saved)]
        loans = [loan for loan, *_ in self.frame.loans.values()]
        outer = _outer_nodes([*needed, *(loan.last for loan in loans)], self.scope, params)
        body = Body(
            scope=self.scope,
            params=params,
            nexts=nexts,
            again=self.again,
            outer=[*outer, *(node for loan in loans for node in (loan.origin, loan.snapshot))],
            moving={i: number(self.exits[i]) for i in moving},
            tables=[table for _, table in captured],
            steps=steps,
            targets=_targets(effects, differentiable=False),
            differentiable=differentiable,
            max_iterations=max_iterations,
            loans=loans,
            needs_loans=bool(loans) and self._reaches(needed, {loan.first for loan in loans}),
            copies=self.frame.copies,
        )
        inputs = [entry and entry.inputs[0] for entry in self.entries]
        inputs += [source for source, _ in captured]
        saved = [*(param.args[1] for param in params), self.scope.args[0], *body.outer]
        vertex = Vertex(Op.REGION, self.scope, outside, inputs, saved, body)
        vertex.width = self.width
        return vertex
