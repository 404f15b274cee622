"""Outlining: making a segment of the tape a function, which all segments of its structure share.

The function's derivatives are those of any call, so they are traced once.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from itertools import chain, count, filterfalse

from jitcore.autodiff import saturation
from jitcore.autodiff.bodies import LOCAL_ACCESSES, Body, Step
from jitcore.autodiff.calls import Group, Untraceable
from jitcore.autodiff.memo import Memo
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.ir.ops import Op, ReduceOp
from jitcore.tracing.graph import behind
from jitcore.tracing.node import BOOL, LITERAL, Node, fresh
from jitcore.tracing.templates import placeholder

MAX_STAGES = 16
"""A segment that needs more kernels in a row than this, and one for each of its distinct views, is
a time loop. The rules give each of its steps the same kernels, where its cached derivative would
have other fragments for each."""

PURE = {*Op, Mark.VIEW} - {Op.MATMUL, *LOCAL_ACCESSES}
"""The vertices whose rules do nothing but trace."""

_REGION, _REDUCE, _CONTEXTUAL = Op.REGION, Op.REDUCE, saturation.CONTEXTUAL
_NO_INPUTS = _REGION, Op.CALL, Mark.CLEARED  # Only a single value can be an operand.
_STAGING = {Op.GATHER, Mark.VIEW, Op.WRITE, _REDUCE, Op.SCAN, _REGION, Op.CALL}
_LANEWISE = {op for op in Op if op.elementwise} | {Op.CALL, Op.GATHER, Op.MEMORY, Op.CHECK}
_LANEWISE |= {Op.PACK, Op.EXTRACT, Op.VECTOR, Op.MATVEC}
_type = operator.attrgetter("dtype", "length", "width")
_structure = operator.attrgetter("op", "dtype", "length", "width", "inputs", "saved")

functions: Memo[Group] = Memo()


class Segment:
    """Some vertices, each after its inputs. Raises Untraceable if no key can describe them.

    The function's operands are the vertices `inputs`, and the nodes `operands`.
    """

    def __init__(self, vertices: list[Vertex]) -> None:
        self.vertices = vertices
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
        self.key: list[object] = [
            len(vertices), *ops, *chain(*columns),
            *map(len, inputs), *map(numbers.get, sources), *map(self._input, self.inputs),
            *map(len, saved), *map((self.saved | masks).get, nodes), *map(_type, self.saved),
        ]  # fmt: skip
        self.key += [self._attr(v) for v in vertices if v.attr is not None or v.op in _CONTEXTUAL]
        self.operands = [*self.saved]

    def _attr(self, vertex: Vertex) -> Hashable:
        attr = vertex.attr
        if vertex.op is _REGION:
            attr = self._body(attr)
        elif vertex.op is _REDUCE:
            attr = attr[:2]
        elif vertex.op in _CONTEXTUAL and (attr := saturation.context(vertex)) is None:
            raise Untraceable
        return self.numbers[vertex], attr

    def _input(self, source: Vertex) -> Hashable:
        if source.op in _NO_INPUTS:
            raise Untraceable
        return source.device, _type(source), saturation.kind_of(source)

    def _operand(self, node: Node) -> Hashable:
        if node.op is LITERAL and node.dtype is BOOL:
            return node.attr, node.width
        self.saved[node] = len(self.saved)
        return _type(node)

    def _body(self, body: Body) -> Hashable:
        """The structure of a loop or a branch. What it uses from outside becomes operands."""
        key: list[object] = []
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
                raise Untraceable
            else:
                attr = node.attr.count if node.op is _REGION else node.attr
                key += node.op, node.dtype, node.length, attr, node.width, len(node.args)
                todo += node.args
        return tuple(key)

    def _outline(self, body: Body, key: list[object]) -> list[Node | None]:
        """Add a body's steps to a key, and return the nodes that it names."""
        if body.targets or body.loans:
            raise Untraceable
        key += *body.moving.items(), *body.tables, body.max_iterations, len(body.params)
        nodes = [body.scope, body.again, *body.params, *body.nexts, *body.outer]
        for op, attr, inputs, saved, dtype, length in body.steps:
            if op not in PURE:
                raise Untraceable
            key += op, None if op is _REGION else attr, inputs, len(saved), dtype, length
            nodes += saved
            if op is _REGION:
                nodes += self._outline(attr, key)
        key.append(len(nodes))
        return nodes

    def absorb(self) -> None:
        """Have the function compute the saved nodes that a kernel has computed and not stored."""
        key, edges, self.operands = self.key, [*self.saved], []
        numbers: dict[Node, int] = {}
        for node in edges:  # Which grow on the way.
            if node in numbers:
                continue
            numbers[node] = len(numbers)
            if node.runs > 0 and node.op in _LANEWISE:
                key += node.op, node.attr, node.dtype, node.length, node.width, len(node.args)
                edges += node.args
            else:
                key.append(_type(node))
                self.operands.append(node)
        key += map(numbers.get, edges)

    def outlined(self, results: Sequence[Vertex]) -> Group:
        """The function that has these of the vertices as its results."""
        key = (*self.key, *map(self.numbers.get, results))
        if (group := functions.get(key, len(key), lambda: self._copy(results))) is None:
            raise Untraceable
        return group

    def _copy(self, results: Sequence[Vertex]) -> Group | None:
        views = {vertex.attr for vertex in self.vertices if vertex.op is Mark.VIEW}
        if _stages(self.vertices) > MAX_STAGES + len(views):
            raise Untraceable  # Its key is too long to keep.
        if len({vertex.device for vertex in self.vertices}) > 1:
            return None
        nodes = {x: placeholder(x.device, x.dtype, x.length, x.width) for x in self.operands}
        operands = [*nodes.values()]
        for x in filterfalse(nodes.__contains__, behind(self.saved, nodes)):
            args = tuple([nodes[arg] for arg in x.args])
            nodes[x] = fresh(x.op, x.dtype, x.length, x.attr, args, x.width, x.device, None)
        copies = {x: Vertex(Mark.LEAF, x, None, attr=saturation.kind_of(x)) for x in self.inputs}
        for vertex in self.vertices:
            attr, saved = vertex.attr, [*vertex.saved]
            if vertex.op is _REGION:
                attr, saved = _capturing(attr, self._captures[attr]), saved + self._captures[attr]
            elif vertex.op is _REDUCE:
                attr = (*attr[:2], lambda: None)
            inputs = [source and copies[source] for source in vertex.inputs]
            saved = [node and nodes.get(node, node) for node in saved]
            copies[vertex] = copy = Vertex(vertex.op, vertex, None, inputs, saved, attr)
            if vertex.op in _CONTEXTUAL and saturation.context(copy) != saturation.context(vertex):
                return None
        own, ends, inner = ([copies[v] for v in x] for x in (results, self.inputs, self.vertices))
        return Group(own, ends, inner, operands, is_outlined=True)


def _capturing(body: Body, captured: list[Node]) -> Body:
    """The same body, whose vertex says what stands for these nodes from outside all regions."""

    def passing_on(step: Step) -> Step:
        if step.op is not _REGION:
            return step
        return step._replace(attr=_capturing(step.attr, captured), saved=[*step.saved, *captured])

    steps = list(map(passing_on, body.steps))
    return dataclasses.replace(body, outer=[*body.outer, *captured], steps=steps, results=[])


def _stages(vertices: list[Vertex]) -> int:
    """About how many kernels in a row compute some vertices."""
    stages: dict[Vertex | None, int] = {}
    for vertex in vertices:
        before = [stages.get(source, 0) for source in vertex.inputs]
        if vertex.op is Op.WRITE and vertex.attr.how.combine is ReduceOp.Add:
            before[0] -= 1  # It shares a kernel with the sums before it.
        stages[vertex] = max(before) + (vertex.op in _STAGING)
    return max(stages.values())
