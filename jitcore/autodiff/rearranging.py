"""Views of variables, and joins of several. Their derivatives are views and joins too.

A gather pulls back as a scatter-add, which takes zeros and atomics. The inverse of a view is known,
so each element of the source reads its share instead, and the adjoint of a stencil is a stencil.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from jitcore.autodiff import primitives
from jitcore.autodiff.bodies import outer_vertex
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Mark, Vertex, record, tracked
from jitcore.autodiff.terms import Addend, Partial, Term, constant
from jitcore.autodiff.variable import Variable
from jitcore.backends.interface import Device
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.tracing import memory, regions, reindexing
from jitcore.tracing.indices import exposed, place
from jitcore.tracing.node import BOOL, Node, blank
from jitcore.tracing.views import View, inverses

V = TypeVar("V", bound=Variable)

_SPARSE = 32  # A view of less than one in so many elements pulls back as a scatter-add.
_UNCHECKED, _ADDING = Access(checked=False), Access(False, ReduceOp.Add)

MAX_SELECTED, _MAX_WRITTEN = 16, 32  # The parts of a join in one kernel.
_SMALL = 1 << 12  # With fewer elements, a launch costs more than the work of any join.
_MAX_WASTE = 12  # What a lane may spend on parts that are not its own, as in `reindexing.Budget`.
_MIN_RUN = 8  # Adjacent elements that come from one part, on average.


def _place(view: View, like: Node | Vertex) -> tuple[Node, Node]:
    """The index and the mask of the gather that a view stands for."""
    index, mask = map(exposed, place(view, like.device))
    return index, mask


def viewed(source: V, view: View) -> V:
    """The elements of a view, and 0 where it reads nothing. Control flow does not mask it."""
    node = source._node
    if view.is_identity:
        return source._like(primitives.cast(source, node.dtype))
    if node.scope is regions.WRITTEN and view.count:
        return source._of(memory.gather(node, *_place(view, node)))
    outer = node if node.scope is None else regions.outer_value(node, "gather from")
    value = reindexing.viewed(outer, view)
    if source._vertex is None or (vertex := outer_vertex(source)) is None:
        return source._of(value)
    is_dense = view.size > 1 and _SPARSE * view.count >= view.source_size
    # Under control flow, each lane has a cotangent that the others cannot read.
    if not view.count or (is_dense and not (regions.stack.frames or regions.stack.masks)):
        return source._like(record(Mark.VIEW, value, [vertex], attr=(view,)))
    is_written = vertex.op is Op.WRITE or vertex.op is Op.RESULT
    if is_written and value.args and memory.is_small_part(view.size, view.source_size):
        # A tape that held a lazy read would hold all the array, and have the next write copy it.
        value = memory.from_memory(value)
    saved = [None, *_place(view, value)]
    return source._like(record(Op.GATHER, value, [vertex], saved, _UNCHECKED))


def domain(view: View, device: Device) -> Variable:
    """Where a view reads something."""
    if not view.count:
        return primitives.literal(device, BOOL, False)
    return Variable._of(exposed(place(view, device).mask))


def overlaid(source: V, view: View, rest: Variable) -> V:
    """The elements of a view, and those of `rest` where it reads nothing."""
    inside = domain(view, rest._node.device)
    is_number = source._node.width == 1 and view.source_size != 1
    top = source if is_number else viewed(source, view)
    if (node := top._node).op is Op.SELECT and inside._node.args == node.args[:1]:
        top = top._of(node.args[1], top._vertex)  # Its zeros are not needed.
    both = primitives.elementwise(Op.SELECT, inside, top, rest)
    return source._like(primitives.broadcast(both, view.size))


def _should_select(parts: Sequence[Node], views: Sequence[View]) -> bool:
    """Whether every lane should run the code of all parts, which fuses with what comes next."""
    if (size := views[0].size) < _SMALL or len(parts) > MAX_SELECTED:
        return len(parts) <= MAX_SELECTED
    joint = max(
        [axis.size * axis.stride for axis in views[0].axes if axis.size != axis.source_size]
    )
    if joint < _MIN_RUN * len(parts):
        return False
    waste = 0.0
    for part, view in zip(parts, views):
        cost = reindexing.cost_of(part)
        if MAX_SELECTED * view.count < size:  # Most packets and warps skip the reads of a border.
            waste += (cost or 0) / reindexing.READ_COST
        else:  # What has to be stored had better be stored in its place.
            waste += math.inf if cost is None else cost * (1 - view.count / size)
        if waste > _MAX_WASTE:
            return False
    return True


def _written(parts: Sequence[Node], views: Sequence[View]) -> Node:
    """Parts of one width share a kernel, which writes each to its place."""
    device = parts[0].device
    target = Variable._of(blank(device, parts[0].dtype, views[0].size))
    entries: dict[int, list[tuple[Node, Node, Node]]] = defaultdict(list)
    for part, view in zip(parts, views):
        entries[view.count].append((part, *place(inverses(view)[0], device)))
    for alike in entries.values():
        for start in range(0, len(alike), _MAX_WRITTEN):
            memory.scatter_each(target, alike[start : start + _MAX_WRITTEN], _UNCHECKED)
    return target._node


def joined(parts: Sequence[V], views: Sequence[View]) -> V:
    """The array that these views of the parts fill between them. None of the parts is empty."""
    nodes = [part._node for part in parts]
    under_control_flow = regions.stack.frames or regions.stack.masks
    with reindexing.read_once():
        if len(parts) == 1 or under_control_flow or _should_select(nodes, views):
            result = viewed(parts[0], views[0])
            for part, view in zip(parts[1:], views[1:]):
                result = overlaid(part, view, result)
            return result
    inputs = [*map(tracked, parts)]
    return parts[0]._like(record(Mark.VIEW, _written(nodes, views), inputs, attr=tuple(views)))


def _pull(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    flat = g.flattened()
    for source, view in zip(vertex.inputs, vertex.attr):
        if not (sweep.wants(source) and view.count):
            continue
        if not regions.is_symbolic() and (readers := inverses(view)):
            for inverse in readers:
                sparse = flat.sparse or inverse.count < inverse.size
                sweep.give(source, Partial(viewed(flat.value, inverse), sparse=sparse))
        else:
            index, mask = map(Term._of, _place(view, vertex))
            sweep.write(source, Addend(_ADDING, g.value, index, g.where(mask).mask()))


def _push(sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial:
    parts, sparse = [], sum(view.count for view in vertex.attr) < vertex.width
    for tangent, view in zip(tangents, vertex.attr):
        flat = tangent.flattened() if tangent else Partial(constant(vertex, vertex.dtype.wide, 0))
        parts.append(flat.value.spread(view.source_size))
        sparse |= flat.sparse or tangent is None
    return Partial(joined(parts, vertex.attr), sparse=sparse)


RULE = Rule(_pull, _push, lanewise=False)
