"""Functions that are traced once, together with their part of the tape.

A call is one vertex. Its derivative is traced from the function's own tape when it is first needed,
and is such a function again, so that derivatives of every order are traced once.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcore.autodiff import bodies, saturation, tape
from jitcore.autodiff.bodies import LOCAL_ACCESSES, Body
from jitcore.autodiff.body_analysis import is_table
from jitcore.autodiff.tape import Flow, Mark, Vertex
from jitcore.autodiff.variable import Variable, watch
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.runtime import commands
from jitcore.tracing import regions
from jitcore.tracing.flags import Setting
from jitcore.tracing.graph import behind
from jitcore.tracing.node import LOAD, Node, literal, realm
from jitcore.tracing.pending import pending
from jitcore.tracing.templates import ANY_WIDTH, Template, placeholder

_HIDDEN, _DORMANT, _ACTIVE = 1, 2, 3
_ACROSS_LANES = {Op.REDUCE, Op.REDUCE_AXIS, Op.SCAN, Op.COMMIT}
_NESTING = {Op.SCOPE, Op.LOCAL}
_TABLE_INSIDE = (
    "inside a symbolic loop or branch, a fragment has no second derivative by the tangent of an "
    "array that it indexes into. Detach that tangent, or use mode='evaluated'"
)


class Untraceable(Exception):
    """No one trace can stand for a function. The message says why."""


class _State(threading.local):
    is_tracing = False


_state = _State()


def is_tracing() -> bool:
    """Whether a function is being traced. Those that it calls become part of its trace."""
    return _state.is_tracing


@contextlib.contextmanager
def isolated(visibility: tape.Visibility) -> Iterator[None]:
    """Trace as if no control flow were open and nothing were scheduled."""
    settings: list[tuple[object, str, object]] = [
        (regions.stack, "frames", []), (regions.stack, "masks", []), (bodies.stack, "frames", []),
        (pending, "nodes", []), (pending, "held", []), (pending, "reports", []),
        (regions.stack, "around", None), (regions.stack, "tally", None), (watch, "callback", None),
        (tape.state, "visibility", visibility), (_state, "is_tracing", True),
        (realm, "name", tape.now() + 1),
    ]  # fmt: skip
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(Setting(*setting))
        yield


def stand_in(like: tape.Typed, width: int, has_vertex: bool) -> Variable:
    """A placeholder for an operand. Its vertex is where the function's own tape ends."""
    node = placeholder(like.device, like.dtype, like.length, width)
    if not has_vertex:
        return Variable._of(node)
    vertex = Vertex(Mark.LEAF, node, None)
    vertex.active, vertex.flow = True, Flow.LOST  # Reading its gradient raises.
    return tape.own(node, vertex)


def _nodes(op: Op | Mark, attr: object, saved: Sequence[Node | None]) -> Iterator[Node]:
    """All nodes that the rule of a vertex may read."""
    yield from filter(None, saved)
    if op is Op.DIV and saved[1] is not None:
        yield from saved[1].args  # See `saturation.py`.
    if isinstance(attr, Body):
        yield from filter(None, (*attr.params, *attr.nexts, attr.again))
        yield from (loan.last for loan in attr.loans)
        for step in attr.steps:
            yield from _nodes(step.op, step.attr, step.saved)


def _within(roots: Sequence[Vertex], ends: Container[Vertex]) -> list[Vertex]:
    return tape.reachable(roots, lambda vertex: () if vertex in ends else vertex.sources())


@dataclass(eq=False)
class Group:
    """The part of a function's tape between some `inputs` and some `results`."""

    results: list[Vertex]
    inputs: list[Vertex]
    vertices: list[Vertex]  # Those in between and the results, each after its inputs.
    saved: list[Node]  # What stands for the nodes that a call saves.
    is_outlined: bool = False  # No array needs the values of its results, so any vertex can be one.
    derivatives: dict[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def tables(self) -> frozenset[int]:
        """The inputs that it indexes into."""
        indexed = {s for v in self.vertices for i, s in enumerate(v.inputs) if is_table(v, i)}
        return frozenset(i for i, vertex in enumerate(self.inputs) if vertex in indexed)

    @functools.cached_property
    def kinds(self) -> list[saturation.Kind | None]:
        return [*map(saturation.examine, self.results)]

    @functools.cached_property
    def layers(self) -> list[Group]:
        """Groups that can be one vertex each: their results are independent, and on one device."""
        levels, known = dict.fromkeys(self.inputs, 0), set(self.results)
        for vertex in self.vertices:
            steps = [levels[source] + (source in known) for source in vertex.sources()]
            levels[vertex] = max(steps, default=0)
        alike: dict[Hashable, list[Vertex]] = {}
        for vertex in sorted(self.results, key=levels.__getitem__):
            alike.setdefault((levels[vertex], vertex.device), []).append(vertex)
        groups, homes = [], dict.fromkeys(self.inputs, self.inputs)  # The lists that offer each.
        for own in alike.values():
            reached = _within(own, homes)
            inputs, inner = ([v for v in reached if (v in homes) is old] for old in (True, False))
            for vertex in inputs:
                homes[vertex] += [vertex] * (vertex not in homes[vertex])
            groups.append(Group(own, inputs, inner, self.saved))
            # What a later group cannot get from this one, it differentiates again.
            offered = [v for v in inner if v.op is not Op.CALL] if self.is_outlined else own
            homes |= dict.fromkeys(offered, own)
        return groups


class Call(NamedTuple):
    """The attribute of a CALL vertex."""

    group: Group
    lanes: int = ANY_WIDTH  # What that width of the group stands for.


class Function:
    """What has been traced from the placeholders `inputs`, with the vertices `ends`, to `results`.

    `chains` and `scheduled` are as in `Template`.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        ends: Sequence[Vertex | None],
        results: Sequence[Variable],
        chains: Sequence[tuple[Node, Node]] = (),
        scheduled: Sequence[Node] = (),
    ) -> None:
        self._ends, self._exits = ends, [tape.vertex_of(result) for result in results]
        given = set(filter(None, ends))
        exits = [v for v in dict.fromkeys(self._exits) if v is not None and v not in given]
        self.vertices = [vertex for vertex in _within(exits, given) if vertex not in given]
        wanted = [node for v in self.vertices for node in _nodes(v.op, v.attr, v.saved)]
        self.template = Template(inputs, [x._node for x in results], chains, wanted, scheduled)
        self._groups = Group(exits, [*given], self.vertices, [*self.template.kept]).layers
        self._places = dict(zip(self._exits, self.template.results))
        self._uploads = [node for node in self.template.constants if node.op is LOAD]
        uses = {(s, is_table(v, i)) for v in self.vertices for i, s in enumerate(v.inputs) if s}
        # A region sums a table's gradient outside itself, so it has to know the table.
        self.has_plain_tables = all(s in given and (s, False) not in uses for s, t in uses if t)

    def __call__(
        self,
        operands: Sequence[Node],
        sources: Iterable[Vertex | None],
        lanes: int,
        kinds: Iterable[type[Variable]],
    ) -> tuple[list[Any], list[Node]]:
        """The results for these nodes and vertices, as `kinds`, and all nodes of the template."""
        if self._uploads and (listener := commands.current.listener) is not None:
            for node in self._uploads:
                listener.uploaded(node)
        template = self.template
        nodes = template.make(operands, lanes)
        if not any(self._exits):
            return [kind._of(nodes[i]) for kind, i in zip(kinds, template.results)], nodes
        outer = dict(zip(self._ends, sources))
        made: dict[Vertex | None, Variable] = {}
        saved = [nodes[i] for i in template.kept.values()]
        for group in self._groups:
            values = [nodes[self._places[vertex]] for vertex in group.results]
            inputs = [outer[vertex] for vertex in group.inputs]
            whole = self._vertex(Call(group, lanes), values, inputs, saved)
            for slot, (inner, value) in enumerate(zip(group.results, values)):
                made[inner] = tape.record(Op.RESULT, value, [whole], (), slot)
                outer[inner] = tape.vertex_of(made[inner])
        results = []
        for kind, vertex, place in zip(kinds, self._exits, template.results):
            if vertex in made and place == self._places[vertex]:
                results.append(kind._like(made[vertex]))
            else:  # An operand as it came, or a second value with the derivative of another.
                source = None if vertex is None else outer[vertex]
                results.append(kind._like(tape.variable_of(nodes[place], source)))
        return results, nodes

    def _vertex(
        self, call: Call, values: list[Node], inputs: list[Vertex | None], saved: list[Node]
    ) -> Vertex | None:
        scope = None
        if regions.stack.frames:
            if not self.has_plain_tables:
                raise RuntimeError(_TABLE_INSIDE)
            for position in call.group.tables:
                inputs[position] = bodies.outside(inputs[position])
            scopes = filter(None, [x.scope for x in (*values, *saved, *inputs) if x is not None])
            scope = max(scopes, key=lambda each: each.depth, default=None)
        return Vertex(Op.CALL, values[0], scope, inputs, saved, call) if any(inputs) else None


def tracking(variable: Variable) -> tuple[int, saturation.Kind | None] | None:
    """How a function finds the derivative of an operand, if it has one, and of what kind it is."""
    if (vertex := tape.tracked(variable)) is None:
        return None if tape.vertex_of(variable) is None else (_HIDDEN, None)
    return _ACTIVE if vertex.active else _DORMANT, saturation.kind_of(vertex)


def _is_lanewise(function: Function, results: Sequence[Node], may_nest: bool) -> bool:
    """Whether each lane computes on its own, so that it makes no difference which others do.

    With `may_nest` it may have loops, branches and local memory, if they have no derivative.
    """
    nodes = [node for node in behind(results) if node.args]
    may_nest &= not any(v.op is Op.REGION or v.op in LOCAL_ACCESSES for v in function.vertices)
    refused = _ACROSS_LANES if may_nest else _ACROSS_LANES | _NESTING
    tables = [node.args[0] for node in nodes if node.op is Op.MEMORY]
    widths = {node.width for node in nodes} - {1}
    # The gradient of a uniform gather would be summed over the lanes first.
    uniform = any(v.op is Op.GATHER and v.width == 1 for v in function.vertices)
    return (
        function.has_plain_tables
        and len(widths) + uniform <= 1
        and not any(table.args for table in tables)
        and not any(node.op in refused for node in nodes)
    )


def _require_closed(function: Function, results: Sequence[Node], start: int) -> None:
    """Raise unless the trace and the tape say all about a function and its derivatives."""
    if pending.reports:
        raise Untraceable("it prints or asserts from a kernel")
    nodes = behind(results)
    if any(node.op is Op.REGION and node.attr.runs_once for node in nodes):
        raise Untraceable("it reads an array as it writes it, in a loop or as scatter_inc does")
    if any(node.scope is not None for node in results):
        raise Untraceable("it captures a value of the loop or the branch around it")
    for vertex in function.vertices:
        if vertex.op is Mark.CUSTOM:
            raise Untraceable("it differentiates through a CustomOp")
        if isinstance(vertex.attr, Body) and vertex.attr.targets:
            raise Untraceable("it differentiates a loop or a branch that writes to an array")
        if vertex.order < start or (not any(vertex.inputs) and vertex.owner() is not None):
            raise Untraceable("it has a derivative by an array that is none of its arguments")


def trace(
    body: Callable[[list[Variable]], Sequence[Variable]],
    operands: Sequence[Variable],
    widths: Sequence[int],
) -> Function:
    """Trace `body` on placeholders that are like the operands, but have these widths.

    Under control flow, the mask of the lanes that take part is one more input, with a width.
    """
    states = list(map(tracking, operands))
    start = tape.now()
    params = [stand_in(x._node, w, bool(s)) for x, w, s in zip(operands, widths, states)]
    params = [operand._like(param) for operand, param in zip(operands, params)]
    inputs, ends = [x._node for x in params], [tape.vertex_of(x) for x in params]
    known = [(end, state) for end, state in zip(ends, states) if end and state]
    for end, (status, kind) in known:
        end.active, end.attr = status != _DORMANT, kind
    hidden = frozenset(end for end, state in known if state[0] == _HIDDEN)
    suspended = not tape.is_recording()
    visibility = tape.Visibility(math.inf if suspended else 0, hidden=hidden)
    may_nest = is_only_symbolic() and ANY_WIDTH not in widths
    with isolated(visibility):
        if is_masked := len(widths) > len(operands):
            inputs.append(placeholder(inputs[0].device, VarType.Bool, 0, widths[-1]))
            regions.stack.masks = inputs[-1:]
            regions.stack.around = inputs[-1] if may_nest else None
        crossings = regions.stack.crossings
        results = body(params)
        if any(end and (end.flow is not Flow.LOST or end.grad) for end in ends):
            raise Untraceable("it changes the gradient of an argument")
        nodes = [result._node for result in results]
        function = Function(inputs, ends, results, scheduled=pending.take())
        _require_closed(function, nodes, start)
    # A value of a loop may have width 1 and yet differ from lane to lane.
    crosses = regions.is_symbolic() and regions.stack.crossings != crossings
    needs_lanes = is_masked or ANY_WIDTH in widths
    if needs_lanes and (crosses or not _is_lanewise(function, nodes, may_nest)):
        raise Untraceable("it is called under control flow, and its lanes depend on each other")
    return function


def is_only_symbolic() -> bool:
    """Whether `active_lanes` is the scope of a region, with no evaluated control flow around it."""
    return regions.is_symbolic() and not regions.stack.masks


def active_lanes(like: Node) -> Node | None:
    """The mask of the surrounding control flow, if there is any."""
    if not (regions.stack.frames or regions.stack.masks or regions.stack.tally):
        return None
    return regions.restrict(literal(like.device, VarType.Bool, True))
