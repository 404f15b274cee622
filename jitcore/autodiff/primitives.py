"""Every way to compute a Variable from others. The layers above use nothing else to do so.

Operands have been converted to the right types. Results are plain Variables. Each primitive puts
what its rule in `derivatives.py` or `transposes.py` needs on the tape.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TypeVar
from weakref import ref

from jitcore.autodiff import derivatives, region_tracing
from jitcore.autodiff.bodies import Write, outer_vertex
from jitcore.autodiff.tape import (
    EVERYTHING,
    Handle,
    Mark,
    Vertex,
    record,
    state,
    tracked,
    vertex_of,
    visible,
)
from jitcore.autodiff.variable import Variable
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.ops import MAX_LANES, Access, Matrix, Op, Product, ReduceOp
from jitcore.runtime import scheduler
from jitcore.tracing import lanes, memory, node, regions
from jitcore.tracing.node import LITERAL, Node
from jitcore.tracing.views import Shape

# Where vertices save their indices and masks. An OUTER has its mask where a WRITE has, and a WRITE
# of several entries has their further indices after that.
GATHER_INDEX, GATHER_MASK = 1, 2
WRITE_INDEX, WRITE_MASK, OUTER_SCALE = 2, 3, 4

V = TypeVar("V", bound=Variable)
_MAX, _SELECT, _LANE, _GATHER = Op.MAX, Op.SELECT, Op.LANE, Op.GATHER
_IDENTITY, _EXTREMA = ReduceOp.Identity, (ReduceOp.Min, ReduceOp.Max)
_written, _access = functools.lru_cache(64)(Write), functools.cache(Access)

_NO_PRODUCT = (
    "scatter_reduce with ReduceOp.Mul has no derivative. Detach its operands, or add logarithms"
)


def literal(device: Device, dtype: VarType, number: Number) -> Variable:
    return Variable._of(node.literal(device, dtype, number))


def lane(device: Device, width: int) -> Variable:
    return Variable._of(node.lane(device, width))


def elementwise(op: Op, *args: Variable) -> Variable:
    return apply(Variable, op, args, args[-1]._node)


def apply(cls: type[V], op: Op, operands: Sequence[Variable | Number], like: Node) -> V:
    """An element-wise op, as a `cls`. Python numbers take the type and the device of `like`."""
    nodes, on_tape = [], False
    for operand in operands:
        if not isinstance(operand, Variable):
            nodes.append(node.literal(like.device, like.dtype, operand))
            continue
        nodes.append(operand._node)
        if operand._vertex is not None:
            on_tape = True
    is_binary = len(nodes) == 2 and nodes[1].dtype.kind in op.kinds
    out = node.binary(op, nodes[0], nodes[1]) if is_binary else node.elementwise(op, *nodes)
    if not (on_tape and out.dtype.is_float):
        return cls._of(out)
    inputs = []
    for operand, rule in zip(operands, derivatives.DERIVATIVES[op]):
        inputs.append(tracked(operand) if rule and isinstance(operand, Variable) else None)
    if op is _SELECT and nodes[0].op is LITERAL:
        return record(Op.BROADCAST, out, [inputs[1 if nodes[0].attr else 2]], cls=cls)
    if op is _MAX and nodes[1].op is LITERAL:
        # The test gives the same on the result, which the next layer of a network holds anyway.
        nodes[0] = out
    pick = derivatives.saving(op, *map(bool, inputs))
    return record(op, out, inputs, pick((*nodes, out, None)) if pick else (), None, cls)


def arithmetic(cls: type[V], op: Op, a: Node, b: Node, x: Handle | None, y: Handle | None) -> V:
    """`apply` for `+`, `-`, `*`, `/` and `%`, given the nodes and the handles of the operands."""
    out = node.binary(op, a, b)
    if state.visibility is EVERYTHING:
        first, second = inputs = x.vertex if x else None, y.vertex if y else None
    else:
        first, second = inputs = visible(x), visible(y)
    pick = derivatives.saving(op, first is not None, second is not None)
    return record(op, out, inputs, pick((a, b, out, None)) if pick else (), None, cls)


def copy(op: Op, value: Node, a: Variable) -> Variable:
    """A value that has the derivative of `a`."""
    if a._vertex is None or (source := tracked(a)) is None:
        return Variable._of(value)
    return Variable._like(a) if value is a._node else record(op, value, [source])


def cast(a: Variable, dtype: VarType) -> Variable:
    return copy(Op.CAST, node.cast(a._node, dtype), a)


def bitcast(a: Variable, dtype: VarType) -> Variable:
    if a._node.dtype is dtype:
        return cast(a, dtype)
    return Variable._of(node.make(Op.BITCAST, dtype, (a._node,), None, a._node.length))


def broadcast(a: Variable, width: int, length: int | None = None) -> Variable:
    return copy(Op.BROADCAST, node.broadcast(a._node, width, length), a)


def gather(
    source: Variable,
    index: Variable,
    mask: Variable,
    checked: bool = True,
    cls: type[V] = Variable,  # type: ignore[assignment]
) -> V:
    """Unchecked, it ignores the masks of the surrounding control flow."""
    value = memory.gather(source._node, index._node, mask._node, checked)
    if source._vertex is None or source._node.scope is regions.WRITTEN:  # See `NeedsEvaluation`.
        return cls._of(value)
    active = regions.restrict(mask._node, index._node) if checked else mask._node
    if active.op is LITERAL and not active.attr:
        active = node.broadcast(active, value.width)
    saved = None, index._node, active
    return record(_GATHER, value, (outer_vertex(source),), saved, _access(checked), cls)


def scatter(
    target: Variable,
    entries: Sequence[tuple[Variable, Variable]],
    mask: Variable,
    access: Access = Access(),
    distinct: bool = False,
) -> None:
    """Write each (value, index) to `target`, in one kernel.

    `distinct` promises that no two indices are equal, as does a single unchecked overwrite. That
    saves a differentiable scatter from finding out which lane wins.
    """
    base = target._vertex and outer_vertex(target)
    pairs, inputs = [], []
    for value, index in entries:
        pairs.append((value._node, index._node))
        inputs.append(value._vertex and tracked(value))
    if regions.stack.frames:
        memory.scatter(target, pairs, mask._node, access)
        for source, pair in zip(inputs, pairs):
            saved = [None, None, pair[1], regions.restrict(mask._node, *pair)]
            region_tracing.write(Op.WRITE, target, base, access, [None, source], saved)
    elif (base or any(inputs)) and target._node.dtype.is_float:
        _scatter_tracked(target, base, pairs, inputs, mask._node, access, distinct)
    else:
        memory.scatter(target, pairs, mask._node, access)
        target._vertex = None


def _scatter_tracked(
    target: Variable,
    base: Vertex | None,
    pairs: list[tuple[Node, Node]],
    inputs: list[Vertex | None],
    mask: Node,
    access: Access,
    distinct: bool,
) -> None:
    mask = regions.restrict(mask, *pairs[0]) if access.checked else mask
    width = node.common_width(itertools.chain((mask,), *pairs))
    values, indices = [], []
    for value, index in pairs:
        values.append(value)
        indices.append(index if index.width == width else node.broadcast(index, width))
    masks, combine = [mask] * len(pairs), access.combine
    distinct |= len(pairs) == 1 and (not access.checked or width == 1 or indices[0].op is _LANE)
    if combine is _IDENTITY and any(inputs) and not distinct:
        # The derivative has to follow the same lane as the value, so collisions are settled first.
        masks = _winners(target._node.width, indices, masks, access)
        memory.scatter_each(target, list(zip(values, indices, masks)), access)
    else:
        memory.scatter(target, pairs, mask, access)
    if combine in _EXTREMA:
        # Computed again in another kernel, a value might round differently and match nothing.
        for value in values:
            scheduler.schedule(value)
        found = [memory.gather(target._node, index, mask, access.checked) for index in indices]
        ties = [node.elementwise(Op.EQ, value, best) for value, best in zip(values, found)]
        masks = [node.elementwise(Op.AND, mask, tie) for tie in ties]
        access = Access(access.checked)
        masks = _winners(target._node.width, indices, masks, access)
    if combine is ReduceOp.Mul:
        result: Variable = record(Mark.REFUSED, target._node, (base, *inputs), attr=_NO_PRODUCT)
        target._vertex = result._vertex
        return
    # Entries under one mask are one vertex, so that their derivatives share a kernel too.
    size = len(masks) if masks.count(masks[0]) == len(masks) else 1
    for at in range(0, len(masks), size):
        saved = None, None, indices[at], masks[at], *indices[at + 1 : at + size]
        sources = base, *inputs[at : at + size]
        result = record(Op.WRITE, target._node, sources, saved, _written(access))
        target._vertex, base = result._vertex, vertex_of(result)


def _winners(size: int, indices: list[Node], masks: list[Node], access: Access) -> list[Node]:
    """The masks, with one lane of one entry left for each element that they write."""
    device, width = indices[0].device, indices[0].width
    dtype = VarType.UInt32 if len(indices) * width < MAX_LANES else VarType.UInt64
    position = node.cast(node.lane(device, width), dtype)
    starts = [node.literal(device, dtype, 1 + entry * width) for entry in range(len(indices))]
    tickets = [node.elementwise(Op.ADD, position, start) for start in starts]
    drawn = region_tracing.zeros(position, dtype, size)
    memory.scatter_each(drawn, list(zip(tickets, indices, masks)), access)
    return [
        node.elementwise(Op.EQ, memory.gather(drawn._node, index, mask, access.checked), ticket)
        for ticket, index, mask in zip(tickets, indices, masks)
    ]


def update(target: Variable, index: Variable, mask: Variable, *values: Variable) -> Variable:
    nodes = (value._node for value in values)
    return Variable._of(memory.update(target, index._node, mask._node, *nodes))


def reduce(combine: ReduceOp, a: Variable, shape: Shape | None = None) -> Variable:
    """Combine all lanes, or else the middle axis of the shape (outer, size, inner)."""
    terms, source = a._node, tracked(a)
    shape = shape or (1, terms.width, 1)
    is_extreme = combine in (ReduceOp.Min, ReduceOp.Max)
    if source is None or shape[1] == 1:
        return copy(Op.BROADCAST, lanes.reduce(combine, terms, shape), a)
    if is_extreme and shape[1] == terms.width:
        scheduler.schedule(terms)  # The rule has to compare the very same bits.
    elif is_extreme and terms.width:
        terms = memory.from_memory(terms)
    value = lanes.reduce(combine, terms, shape)
    saved = [None if combine is ReduceOp.Add else terms, *[value] * is_extreme]
    return record(Op.REDUCE, value, [source], saved, (combine, shape, ref(value)))


def scan(a: Variable, exclusive: bool) -> Variable:
    """The running sum over the lanes."""
    return record(Op.SCAN, lanes.scan(a._node, exclusive), [tracked(a)], attr=exclusive)


def pin(a: Variable) -> Variable:
    """An input of the innermost region: what is computed from it is computed in there."""
    return copy(Op.PIN, regions.pin(a._node), a)


def pack(elements: Sequence[Variable]) -> Variable:
    """A cooperative vector of these scalars."""
    nodes = tuple([element._node for element in elements])
    value = node.make(Op.PACK, nodes[0].dtype, nodes, None, len(nodes))
    return record(Op.PACK, value, list(map(tracked, elements)))


def extract(vector: Variable, position: int) -> Variable:
    source = vector._node
    if source.op is Op.PACK:
        value = node.broadcast(source.args[position], source.width)
    else:
        value = node.make(Op.EXTRACT, source.dtype, (source,), position)
    return record(Op.EXTRACT, value, [tracked(vector)], attr=position)


def _located(buffer: Variable, offset: int) -> tuple[Node, Node]:
    return memory.memory(buffer._node), node.literal(buffer._node.device, VarType.UInt32, offset)


def load_vector(buffer: Variable, offset: int, column: Matrix) -> Variable:
    """A matrix of one column, as a cooperative vector that is the same in every lane."""
    operands = _located(buffer, offset)
    value = node.make(Op.VECTOR, buffer._node.dtype, operands, column, column.rows.size)
    return record(Op.VECTOR, value, [outer_vertex(buffer)], attr=(offset, column))


def matvec(
    buffer: Variable, offset: int, product: Product, x: Variable, addend: Variable | None = None
) -> Variable:
    """`A x + addend`, for the matrix at `offset` in `buffer`."""
    operands = (*_located(buffer, offset), x._node, *([] if addend is None else [addend._node]))
    value = node.make(Op.MATVEC, x._node.dtype, operands, product, product.matrix.rows.size)
    inputs = [outer_vertex(buffer), tracked(x), None if addend is None else tracked(addend)]
    # The derivative by each factor needs the other one.
    saved = [operands[0].args[0] if inputs[1] else None, x._node if inputs[0] else None]
    return record(Op.MATVEC, value, inputs, saved, (offset, product))


def add_outer_product(
    target: Variable,
    offset: int,
    matrix: Matrix,
    a: Variable,
    b: Variable,
    mask: Variable,
    scale: Variable | None = None,
) -> None:
    """Add the sum over the lanes of `a b^T` to the matrix at `offset` in `target`.

    `a` and `b` have one type, whose wide type is that of the target's. `scale` is a power
    of two in that wide type by which `a` is multiplied. It has no derivative.
    """
    base, inputs = outer_vertex(target), [tracked(a), tracked(b)]
    factor = None if scale is None else scale._node
    memory.add_outer_product(target, offset, matrix, a._node, b._node, mask._node, factor)
    if not (base or any(inputs) or regions.is_symbolic()):
        target._vertex = None
        return
    active = regions.restrict(mask._node, a._node, b._node)
    active = node.broadcast(active, node.common_width((a._node, b._node, active)))
    saved = [None, a._node if inputs[1] else None, b._node if inputs[0] else None, active, factor]
    if regions.is_symbolic():
        region_tracing.write(Op.OUTER, target, base, (offset, matrix), [None, *inputs], saved)
    else:
        how = Write((offset, matrix))
        target._vertex = record(Op.OUTER, target._node, [base, *inputs], saved, how)._vertex
