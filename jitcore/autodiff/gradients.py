"""The gradients that vertices hold between traversals.

Threads share them. Whoever reads or changes one holds the lock, since a sum takes several steps.
"""

from __future__ import annotations

from jitcore.autodiff import bodies, seeds, tape
from jitcore.autodiff.tape import Flow, Vertex
from jitcore.autodiff.terms import (
    Addend,
    Partial,
    Sum,
    Term,
    add_all,
    buffer,
    everywhere,
    join,
    lane,
)
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.tracing.node import lock

_LOST = (
    "this gradient would have come through a computation that an earlier traversal has cleared. "
    "Compute it again, or pass flags=ADFlag.ClearVertices to the earlier traversal"
)
_PENDING = (
    "the gradient of an array from outside a symbolic loop or branch is summed while that runs, "
    "and can be neither read nor replaced inside it. Do so afterwards, or call enable_grad on a "
    "detached copy inside the body"
)
_ENCLOSING = (
    "a gradient cannot leave the symbolic loop or branch in which it is computed for an array of "
    "the body around it. Call enable_grad and backward in the same body"
)


def is_foreign(vertex: Vertex) -> bool:
    """Whether it is older than the region that is being traced."""
    return bool(bodies.stack.frames) and vertex.order < bodies.stack.frames[-1].start


def _require_settled(vertex: Vertex) -> None:
    if bodies.stack.frames and vertex in bodies.stack.frames[0].deposits:
        raise RuntimeError(_PENDING)


def stored(vertex: Vertex) -> Term | None:
    """The gradient in its own type. It is on the tape if it was computed with `create_graph`."""
    with lock:
        if vertex.grad is None:
            return None
        owner = vertex.owner()
        return Term._like(tape.variable_of(vertex.grad, owner.link if owner else None))


def read(vertex: Vertex) -> Term | None:
    _require_settled(vertex)
    if vertex.flow is Flow.LOST:
        raise RuntimeError(_LOST)
    value = stored(vertex)
    # A seed keeps its vertex only for the sake of a traversal with `create_graph`.
    return Term._of(value._node) if value is not None and vertex.flow is Flow.SEED else value


def store(vertex: Vertex, value: Term | None, flow: Flow = Flow.SPENT) -> None:
    vertex.grad, vertex.flow = None if value is None else value._node, flow
    if (owner := vertex.owner()) is not None:
        owner.link = None if value is None else tape.tracked(value)


def replace(vertex: Vertex, value: Term | None) -> None:
    """Set or clear a gradient on the user's behalf."""
    _require_settled(vertex)
    if value is not None and value._node.scope is not None and is_foreign(vertex):
        raise RuntimeError(_PENDING)
    with lock:
        store(vertex, value, Flow.SPENT if value is None else Flow.SEED)
        if value is not None:
            seeds.note(vertex)


def accumulate(vertex: Vertex, arrived: Sum) -> None:
    """Add to a gradient on the user's behalf."""
    with lock:
        add(vertex, arrived, Flow.SEED)
        seeds.note(vertex)


def add(vertex: Vertex, arrived: Sum, flow: Flow = Flow.SPENT) -> None:
    value = stored(vertex)
    if value is not None and arrived.addends and value._node.op in (Op.LOAD, Op.COMMIT):
        store(vertex, None)  # Lets the writes go in place, or join those that are still to run.
        add_all(value, arrived.addends)
        arrived.addends = []
    if (part := arrived.settle(vertex)) is not None:
        value = part.dense() if value is None else value + part.dense()
    store(vertex, value, flow)


def deposit(vertex: Vertex, arrived: Sum) -> None:
    """Have each lane of the region being traced add to the gradient of a vertex outside it."""
    if vertex.scope is not None:
        raise RuntimeError(_ENCLOSING)
    deposits, access = bodies.stack.frames[0].deposits, Access(False, ReduceOp.Add)
    array = Term._like(deposits[vertex]) if vertex in deposits else buffer(vertex)
    first = lane(vertex, vertex.width) * max(vertex.length, 1)
    for part in arrived.collect(vertex):
        elements = enumerate(part.by_lane().elements())
        add_all(array, [Addend(access, x, first + i, part.mask()) for i, x in elements])
    deposits[vertex] = array


def withdraw(vertex: Vertex, array: Term) -> Partial:
    """What `deposit` and the writes of a sweep have summed, once their region is closed."""
    if vertex.length:
        first = lane(vertex, vertex.width) * vertex.length
        parts = [array.gather(first + i, everywhere(vertex)) for i in range(vertex.length)]
        array = join(parts, vertex)
    return Partial(array, sparse=True)
