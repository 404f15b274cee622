"""Reverse sweeps in segments, so that the derivative of a step that comes again is traced once.

A segment is a stretch of the tape. Its derivative is a function of the nodes that its vertices have
saved, and is kept under a key of its structure. A tape that was recorded over many evaluations,
such as that of a time loop, has a segment for each, and its cotangents are evaluated in between.
That makes the adjoint of every step the same few kernels. Forward mode evaluates its tangents at
the same places.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import chain, compress, count, filterfalse, groupby
from typing import Any

from jitcore.autodiff import call_rules, saturation
from jitcore.autodiff.bodies import Body, Step
from jitcore.autodiff.call_rules import Derivative, Terms
from jitcore.autodiff.calls import Group
from jitcore.autodiff.memo import Memo
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import Partial, Sum, Term, add_all, buffer
from jitcore.ir.ops import Op
from jitcore.runtime import scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import flags
from jitcore.tracing.node import BOOL, LITERAL, Node
from jitcore.tracing.templates import placeholder

MIN_STEP = 24
"""The fewest vertices between two evaluations of cotangents."""

MIN_SEGMENT = 12
"""With fewer vertices, and no loop or branch among them, the rules are quicker than a key."""

MAX_STAGES = 16
"""A segment that needs more kernels in a row is a time loop. The rules give each of its steps the
same kernels, where its cached derivative would have other fragments for each."""

Arrival = tuple[Vertex | list[Vertex], Sum]
"""A vertex and its cotangent, or the vertices of a segment that has passed theirs on."""

_REGION, _RESULT, _REDUCE = Op.REGION, Op.RESULT, Op.REDUCE
_PURE = {*Op, Mark.VIEW} - {Op.MATMUL}  # Their rules do nothing but trace.
_PLAIN = _PURE - {_RESULT}  # A result is as pure as what it is a result of.
_SEVERAL_RESULTS = _REGION, Op.CALL
_STAGING = {Op.GATHER, Mark.VIEW, Op.WRITE, _REDUCE, Op.SCAN, *_SEVERAL_RESULTS}
_CLEARED, _CONTEXTUAL = Mark.CLEARED, saturation.CONTEXTUAL
_op, _epoch = operator.attrgetter("op"), operator.attrgetter("epoch")
_type = operator.attrgetter("dtype", "length", "width")
_structure = operator.attrgetter("op", "dtype", "length", "width", "inputs", "saved")
_derivatives: Memo[Derivative] = Memo()


def forget() -> None:
    _derivatives.clear()


class _Unsuitable(Exception):
    """No key says all about the derivative of a segment."""


class _Segment:
    """Some vertices, their `inputs` from elsewhere, the nodes that they have `saved`, and a key."""

    def __init__(self, sweep: Sweep, vertices: list[Vertex]) -> None:
        self.sweep, self.vertices = sweep, vertices
        self._captures: dict[Body, list[Node]] = {}
        # A column at a time, which takes a third as long as a loop over the vertices.
        ops, *columns, inputs, saved = zip(*map(_structure, vertices))
        sources, nodes = [*chain.from_iterable(inputs)], [*chain.from_iterable(saved)]
        self.numbers = numbers = dict(zip(vertices, count()))
        self.inputs = [*filter(None, filterfalse(numbers.__contains__, dict.fromkeys(sources)))]
        numbers.update(zip(self.inputs, count(len(vertices))))
        # A mask that is known steers the rules, so it is part of the key and no operand.
        distinct = [*filter(None, dict.fromkeys(nodes))]
        masks = {x: (x.attr, x.width) for x in distinct if x.op is LITERAL and x.dtype is BOOL}
        self.saved: dict[Node, int] = dict(zip(filterfalse(masks.__contains__, distinct), count()))
        self.key: list[Any] = [
            flags.traced, sweep.rules[Op.DIV], len(vertices), *ops, *chain(*columns),
            *map(len, inputs), *map(numbers.get, sources), *map(self._input, self.inputs),
            *map(len, saved), *map((self.saved | masks).get, nodes), *map(_type, self.saved),
        ]  # fmt: skip
        self.key += [self._attr(v) for v in vertices if v.attr is not None or v.op in _CONTEXTUAL]

    def _attr(self, vertex: Vertex) -> Hashable:
        attr = vertex.attr
        if vertex.op is _REGION:
            attr = self._body(attr)
        elif vertex.op is _REDUCE:
            attr = attr[:2]
        elif vertex.op in _CONTEXTUAL and (attr := saturation.context(vertex)) is None:
            raise _Unsuitable
        return self.numbers[vertex], attr

    def _input(self, source: Vertex) -> Hashable:
        if source.op in _SEVERAL_RESULTS or source.op is _CLEARED:
            raise _Unsuitable
        return source in self.sweep.wanted, source.device, source.dtype, source.length, source.width

    def _operand(self, node: Node) -> Hashable:
        if node.op is LITERAL and node.dtype is BOOL:
            return node.attr, node.width
        self.saved[node] = len(self.saved)
        return _type(node)

    def _body(self, body: Body) -> Hashable:
        """The structure of a loop or a branch. What it uses from outside becomes operands."""
        key: list[Any] = []
        todo = self._outline(body, key)
        numbers: dict[Node, int] = {}
        captured = self._captures[body] = []
        while todo:
            if (node := todo.pop()) is None or node in numbers:
                key.append(node and numbers[node])
                continue
            numbers[node] = len(numbers)
            if node.scope is None:
                key.append((self.saved[node] if node in self.saved else self._operand(node),))
                captured.append(node)
            elif node.op.ordered:
                raise _Unsuitable
            else:
                attr = node.attr.count if node.op is _REGION else node.attr
                key += node.op, node.dtype, node.length, attr, node.width, len(node.args)
                todo += node.args
        return tuple(key)

    def _outline(self, body: Body, key: list[Any]) -> list[Node | None]:
        """Add a body's steps to a key, and return the nodes that it names."""
        if body.targets:
            raise _Unsuitable
        key += *body.moving.items(), *body.tables, body.max_iterations, len(body.params)
        nodes = [body.scope, body.again, *body.params, *body.nexts, *body.outer]
        for op, attr, inputs, saved, dtype, length in body.steps:
            if op not in _PURE:
                raise _Unsuitable
            key += op, None if op is _REGION else attr, inputs, len(saved), dtype, length
            nodes += saved
            if op is _REGION:
                nodes += self._outline(attr, key)
        key.append(len(nodes))
        return nodes

    def trace(
        self, starts: list[Vertex], given: dict[int, Partial], terms: Terms
    ) -> Derivative | None:
        """The derivative, from a copy of the segment that has saved nothing but placeholders."""
        if _is_time_loop(self.vertices):
            raise _Unsuitable
        if len({vertex.device for vertex in self.vertices}) > 1:
            return None
        nodes = {x: placeholder(x.device, x.dtype, x.length, x.width) for x in self.saved}
        copies = {source: Vertex(Mark.LEAF, source, None) for source in self.inputs}
        for vertex in self.vertices:
            attr, saved = vertex.attr, [*vertex.saved]
            if vertex.op is _REGION:
                attr, saved = _capturing(attr, self._captures[attr]), saved + self._captures[attr]
            elif vertex.op is _REDUCE:
                attr = (*attr[:2], lambda: None)
            inputs = [source and copies[source] for source in vertex.inputs]
            saved = [node and nodes.get(node, node) for node in saved]
            copies[vertex] = copy = Vertex(vertex.op, vertex, None, inputs, saved, attr)
            is_contextual = vertex.op in saturation.CONTEXTUAL
            if is_contextual and saturation.context(copy) != saturation.context(vertex):
                return None
        results, ends, inner = (
            [copies[vertex] for vertex in each] for each in (starts, self.inputs, self.vertices)
        )
        group = Group(results, ends, inner, frozenset(), [*nodes.values()])
        wanted = {copies[source] for source in self.inputs if source in self.sweep.wanted}
        sweep = Sweep(self.sweep.rules, False, wanted)
        return call_rules.trace(call_rules.transpose, sweep, group, given, terms)


def _capturing(body: Body, captured: list[Node]) -> Body:
    """The same body, whose vertex says what stands for these nodes from outside all regions."""

    def passing_on(step: Step) -> Step:
        if step.op is not _REGION:
            return step
        return step._replace(attr=_capturing(step.attr, captured), saved=[*step.saved, *captured])

    steps = list(map(passing_on, body.steps))
    return dataclasses.replace(body, outer=[*body.outer, *captured], steps=steps)


def _pull(sweep: Sweep, vertices: list[Vertex]) -> list[Vertex]:
    """Pass on the cotangents of a segment. Returns the vertices that had one, last to first."""
    segment, terms, sums = _Segment(sweep, vertices), Terms(), sweep.sums
    starts: list[Vertex] = []
    given: dict[int, Partial] = {}
    for vertex in filter(sums.__contains__, vertices):
        if vertex.op in _SEVERAL_RESULTS:
            raise _Unsuitable
        for part in sums[vertex].collect(vertex):
            given[len(starts)] = emptied = terms.emptied(part)
            starts.append(vertex)
            segment.key += segment.numbers[vertex], emptied
    if not starts:
        return []
    key = (*segment.key, *terms.widths)
    derivative = _derivatives.get(key, len(key), lambda: segment.trace(starts, given, terms))
    if derivative is None:
        raise _Unsuitable
    for vertex in starts:
        sums.pop(vertex, None)
    everywhere = regions.current_scope(vertices[0].device)
    operands = [*segment.saved, everywhere, *(term._node for term in terms.terms)]
    derivative.deliver(sweep, segment.inputs, *derivative.function(operands, (), 1), 1)
    reached = [*map(vertices.__getitem__, derivative.reached)]
    for vertex in reached:
        # A loss that somebody still holds is free in the gradient's kernel.
        if vertex.op is _REDUCE and (value := vertex.attr[2]()) is not None:
            scheduler.schedule(value)
    return reached


def _nodes(parts: Iterable[Partial]) -> list[Node]:
    """Those that can be stored."""
    terms = [term for part in parts for term in part if isinstance(term, Term)]
    return [term._node for term in terms if not term._node.length]


def _evaluate(sweep: Sweep, step: list[Vertex]) -> None:
    """Store the cotangents that a step has passed on, so that the next one starts from memory."""
    nodes = []
    sources = chain.from_iterable([vertex.inputs for vertex in step])
    for vertex in dict.fromkeys(filter(sweep.sums.__contains__, sources)):
        if vertex.length or (arrived := sweep.sums[vertex]).slots:
            continue
        if arrived.addends or not sweep.create_graph:  # A zero with a derivative is no mask.
            arrived.parts = {width: part.flattened() for width, part in arrived.parts.items()}
        if arrived.addends:
            known = arrived.parts.pop(vertex.width, None)
            target = buffer(vertex) if known is None else Term._like(known.value)
            del known  # Or the writes would go to a copy.
            add_all(target, arrived.addends)
            arrived.parts[vertex.width], arrived.addends = Partial(target, sparse=True), []
        nodes += _nodes(arrived.parts.values())
    scheduler.evaluate(nodes)


def _steps(vertices: list[Vertex]) -> list[list[Vertex]]:
    """The vertices, last to first, split where the program has evaluated something."""
    steps: list[list[Vertex]] = [[]]
    for _, alike in groupby(reversed(vertices), _epoch):
        if len(steps[-1]) >= MIN_STEP and steps[-1][-1].op is not _RESULT:
            steps.append([])
        steps[-1] += alike
    return steps if len(steps) > 2 else [vertices[::-1]]


def _one_by_one(sweep: Sweep, vertices: Sequence[Vertex]) -> Iterator[Arrival]:
    for vertex in vertices:
        if (arrived := sweep.sums.pop(vertex, None)) is not None:
            yield vertex, arrived


def _is_time_loop(vertices: list[Vertex]) -> bool:
    stages: dict[Vertex | None, int] = {}
    for vertex in vertices:
        stages[vertex] = max([stages.get(x, 0) for x in vertex.inputs]) + (vertex.op in _STAGING)
    return max(stages.values()) > MAX_STAGES


def _together(sweep: Sweep, run: list[Vertex]) -> Iterable[Arrival]:
    is_large = len(run) >= MIN_SEGMENT or _REGION in map(_op, run)
    if is_large and not (sweep.create_graph or flags.debug):
        try:
            return [(_pull(sweep, run[::-1]), Sum())]
        except _Unsuitable:
            pass
    return _one_by_one(sweep, run)


def reverse(sweep: Sweep, vertices: list[Vertex], kept: Container[Vertex]) -> Iterator[Arrival]:
    """The vertices that get a cotangent, each before its inputs, with that cotangent.

    The caller has to pull it, unless they come as a list. A vertex in `kept` never does.
    """
    if regions.is_symbolic():
        yield from _one_by_one(sweep, vertices[::-1])
        return
    is_end = [sweep.wanted.isdisjoint(vertex.inputs) for vertex in vertices]
    ends, inner = [*compress(vertices, is_end)], [*compress(vertices, map(operator.not_, is_end))]
    for step in (steps := _steps(inner)):
        start = 0
        for at in [i for i, v in enumerate(step) if v.op not in _PLAIN or v in kept]:
            vertex = step[at]
            if vertex.op is not _RESULT or vertex in kept or vertex.inputs[0].op not in _PURE:  # type: ignore[union-attr]
                yield from _together(sweep, step[start:at])
                yield from _one_by_one(sweep, [vertex])
                start = at + 1
        yield from _together(sweep, step[start:])
        if step is not steps[-1]:
            _evaluate(sweep, step)
    yield from _one_by_one(sweep, ends[::-1])


def forward(sweep: Sweep, vertices: list[Vertex]) -> Iterator[Vertex]:
    """The vertices, for the caller to push. The tangents that leave a step are evaluated."""
    steps = [vertices[::-1]] if regions.is_symbolic() else _steps(vertices)
    leaving: set[Vertex] = set()
    for step in steps[:-1]:
        leaving |= {source for vertex in step for source in vertex.sources()} - {*step}
    for step in reversed(steps):
        yield from reversed(step)
        tangents = sweep.tangents_of(filter(leaving.__contains__, step))
        if nodes := _nodes(part for part in tangents if isinstance(part, Partial)):
            scheduler.evaluate(nodes)
