"""Templates: a traced function as a few steps, each of which makes one node from earlier ones.

All that a lane computes on its own becomes a CALL. What looks across lanes or names memory stays a
node of its own, so the scheduler splits the calls into kernels like any other trace.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcore.backends.interface import Device
from jitcore.ir.dtypes import VarType
from jitcore.ir.fragments import Fragment
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import MAX_LANES, Op
from jitcore.tracing import memory, reindexing
from jitcore.tracing.graph import behind, is_loop
from jitcore.tracing.node import (
    LITERAL,
    LOAD,
    Node,
    common_width,
    fresh,
    innermost_scope,
    literal_bits,
)
from jitcore.tracing.pending import pending

ANY_WIDTH = MAX_LANES - 7
"""The width at which a function is traced if its trace is to serve every number of lanes."""

MAX_STRUCTURES = 1024
_MAX_VARIANTS = 4  # Of one structure, before all its numbers become operands.
_CALL, _MEMORY, _COMMIT, _INPUT = Op.CALL, Op.MEMORY, Op.COMMIT, Op.INPUT
_KEPT = {Op.MEMORY, Op.OPEN, Op.REDUCE, Op.REDUCE_AXIS, Op.SCAN, Op.COMMIT}
_scope_of = operator.attrgetter("scope")
_LEAF = Instr(_INPUT, VarType.Bool, 0, None, ())


def placeholder(device: Device, dtype: VarType, length: int, width: int) -> Node:
    """What a function is given in place of an operand while it is traced."""
    return fresh(_INPUT, dtype, length, None, (), width, device, None)


@dataclass(eq=False, slots=True)
class _Structure:
    """Traces that differ in their numbers alone. Those that have differed become operands."""

    instrs: list[Instr]
    varying: frozenset[int] = frozenset()
    variants: int = 1
    fragments: dict[int, Fragment] = field(default_factory=dict)


_structures: dict[tuple[object, ...], _Structure] = {}


def _interned(instrs: list[Instr], cuts: tuple[int, ...]) -> _Structure:
    """The same fragments for the same trace, so that tracing it again compiles nothing."""
    key = (cuts, *[instr[:2] if instr.op is LITERAL else instr for instr in instrs])
    known = _structures.get(key)
    if known is None:
        if len(_structures) >= MAX_STRUCTURES:
            _structures.clear()
        return _structures.setdefault(key, _Structure(instrs))
    numbers = [i for i, instr in enumerate(instrs) if instr.op is LITERAL]
    changed = {i for i in numbers if instrs[i] != known.instrs[i]}
    if changed <= known.varying:
        return known
    if known.variants >= _MAX_VARIANTS:
        changed.update(i for i in numbers if instrs[i].dtype is not VarType.Bool)
    known = _structures[key] = _Structure(known.instrs, known.varying | changed, known.variants + 1)
    return known


def _instr(node: Node, numbers: dict[Node, int]) -> Instr:
    attr = node.attr.count if node.op is Op.REGION else node.attr
    return Instr(node.op, node.dtype, node.length, attr, tuple([numbers[x] for x in node.args]))


def _can_cut(node: Node) -> bool:
    """Whether a node is a value that exists outside all regions, and is worth a call."""
    is_value = not node.op.ordered and node.op not in (Op.REGION, Op.LOCAL)
    return is_value and node.scope is None and bool(node.args) and not node.length


def _writes_too(result: Node) -> bool:
    return _can_cut(result) and bool(result.args[0].attr.tokens())


def _is_found(node: Node) -> bool:
    """Whether a node is an integer that a loop gives, such as the triangle that a search finds."""
    return node.op is Op.RESULT and not node.dtype.is_float and is_loop(node.args[0])


def _cuts(order: list[Node], leaves: Container[Node], results: Iterable[Node]) -> set[Node]:
    """The nodes to make: the results, what memory needs, and what several kernels may compute.

    The last become calls of their own, so that the scheduler can store them if it sees fit.
    """
    inner = [node for node in order if node not in leaves]
    stages = dict.fromkeys(order, 0)  # How many kernels have to run before each.
    cuts = set(results)
    for node in inner:
        stages[node] = max([stages[arg] for arg in node.args], default=0)
        if node.op in _KEPT:
            stages[node] += node.args[0] not in leaves
            cuts.update((node, *node.args))
    wanted_at: dict[Node, set[int]] = {}
    for node in reversed(inner):
        at = wanted_at.pop(node, set())
        if (len(at) > 1 or _is_found(node)) and _can_cut(node):
            cuts.add(node)
        for arg in node.args:
            wanted_at.setdefault(arg, set()).update([stages[node]] if node in cuts else at)
    return {node for node in cuts if node not in leaves and node.op is not LITERAL}


class Step(NamedTuple):
    """How to make one node. Operands count the inputs, then the constants, then the steps."""

    op: Op
    dtype: VarType
    length: int
    attr: Any
    operands: tuple[int, ...]
    width: int
    device: Device


class Template:
    """The graph from the nodes `inputs` to the nodes `results`, to be made again from others.

    `chains` are further results: the last token and the OPEN of some scatter-adds, which `writes`
    repeat on another array. `wanted` are nodes that a derivative will be computed from, and `kept`
    the nodes of the template, with their positions, that it needs for them.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        chains: Sequence[tuple[Node, Node]] = (),
        wanted: Sequence[Node] = (),
        scheduled: Iterable[Node] = (),
    ) -> None:
        given = {*inputs, *(origin for _, origin in chains)}
        tokens = [token for token, _ in chains]
        order = behind([*results, *tokens, *wanted], given)
        numbers = {node: i for i, node in enumerate(order)}
        leaves = given | {node for node in order if node.op in (LOAD, Op.MATMUL)}
        # A loop that writes runs for the sake of that, and then need not run again for its results.
        looped = [x for x in order if x.op is Op.RESULT and x not in leaves and _writes_too(x)]
        scheduled = [x for x in (*scheduled, *looped) if x in numbers and x not in leaves]
        cuts = _cuts(order, leaves, [*results, *scheduled])

        instrs = [_LEAF if x in leaves or x.op in _KEPT else _instr(x, numbers) for x in order]
        structure = _interned(instrs, tuple(sorted(numbers[node] for node in cuts)))
        varying = {order[i] for i in structure.varying}
        stops = leaves | cuts | varying

        def operands(node: Node) -> Sequence[Node]:
            if node.op in _KEPT:
                return node.args
            if (at := numbers[node]) not in structure.fragments:
                reached = behind(node.args, stops)
                found = [x for x in reached if x in stops]
                found.sort(key=lambda x: x.op is not Op.OPEN)  # A token comes first.
                params = tuple([numbers[x] for x in found])
                facts = len(reached), any(is_loop(x) for x in reached if x not in stops)
                structure.fragments[at] = Fragment(structure.instrs, at, params, *facts)
            return [order[i] for i in structure.fragments[at].params]

        kept = [x for x in behind(wanted, leaves | cuts) if x in cuts or x in given]
        needed = {*results, *tokens, *kept, *scheduled}
        for node in reversed(order):
            if node in needed and (node in cuts or node in tokens):
                needed.update(operands(node))
        fixed = [x for x in order if x in needed and x not in given and x not in cuts]
        self.constants = [node for node in fixed if node not in tokens]
        made = [node for node in order if node in needed and node in cuts]
        places = {node: i for i, node in enumerate([*inputs, *self.constants, *made])}

        def step(node: Node, op: Op, args: Sequence[Node]) -> Step:
            attr = 0 if op is _COMMIT else node.attr
            attr = attr if op in _KEPT else structure.fragments[numbers[node]]
            sources = tuple([places[arg] for arg in args])
            return Step(op, node.dtype, node.length, attr, sources, node.width, node.device)

        self.steps = [step(x, x.op if x.op in _KEPT else _CALL, operands(x)) for x in made]
        self.writes = [step(x, Op.CALL_WRITES, operands(x)[1:]) for x in tokens]
        self.results = [places[node] for node in results]
        self.kept = {node: places[node] for node in kept}
        reindexing.treat_as_stored(kept)  # A derivative is given these, and nothing behind them.
        set_aside = set(scheduled)
        self.scheduled = [places[x] for x in made if x.op is _COMMIT or x in set_aside]
        self._has_any_width = any(node.width == ANY_WIDTH for node in self.constants)

    def is_like(self, other: Template) -> bool:
        """Whether both are the same trace, but for the contents of what they have uploaded."""
        a, b = ([(x.dtype, x.attr, x.width) for x in each.constants] for each in (self, other))
        return (a, self.steps, self.results) == (b, other.steps, other.results)

    def make(self, operands: Sequence[Node], lanes: int) -> list[Node]:
        """All nodes, given those for the inputs, and the width for which `ANY_WIDTH` stands."""
        nodes = [*operands, *self.constants]
        for i, node in enumerate(self.constants if self._has_any_width else (), len(operands)):
            if node.width == ANY_WIDTH:
                nodes[i] = literal_bits(node.device, node.dtype, node.attr, lanes)
        node_at = nodes.__getitem__
        symbolic = any(map(_scope_of, operands))  # One that is not used may be unreadable.
        for op, dtype, length, attr, sources, width, device in self.steps:
            args = (*map(node_at, sources),)
            if op is _MEMORY:
                nodes.append(memory.memory(args[0]))
                continue
            scope, width = None, lanes if width == ANY_WIDTH else width
            if symbolic:  # A region's widths are not final until it is closed.
                scope = innermost_scope(args)
                width = common_width(args) if width == 1 and op is _CALL else width
            nodes.append(fresh(op, dtype, length, attr, args, width, device, scope))
        for position in self.scheduled:
            if nodes[position].scope is None:
                pending.add(nodes[position])
        return nodes


def writes(step: Step, nodes: Sequence[Node], lanes: int) -> memory.Writes:
    """One of a template's `writes`, given all its nodes."""
    operands = (*map(nodes.__getitem__, step.operands),)
    width = lanes if step.width == ANY_WIDTH else step.width
    width = common_width(operands) if width == 1 else width
    return memory.Writes(step.attr, operands, literal_bits(step.device, VarType.Bool, 1, width))
