"""What the tape keeps of a region, while it is being traced and afterwards.

The body is traced with ordinary vertices. When it closes, those that matter are frozen into a
`Body`, and one vertex, whose inputs are the initial state and all that the body captured, takes
their place. Each result is a RESULT vertex that picks one of its outputs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import ref

from jitcore.autodiff import tape
from jitcore.autodiff.tape import Handle, Mark, Vertex
from jitcore.autodiff.variable import Variable
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.runtime import scheduler
from jitcore.tracing.memory import LocalMemory
from jitcore.tracing.node import Node

WRITES = Op.WRITE, Op.OUTER
LOCAL_ACCESSES = {Op.LOCAL, Op.READ, Mark.STORE, Op.SNAPSHOT}
ANY_ORDER = -2
"""As `max_iterations`, a promise that the iterations of a loop's adjoint may come in any order."""

# The operands that an op passes on unscaled, with at most something added.
_SUMMANDS: dict[Op | Mark, tuple[int, ...]] = {
    Op.ADD: (0, 1), Op.SUB: (0,), Op.FMA: (2,), Op.BROADCAST: (0,), Op.PIN: (0,),
}  # fmt: skip


@dataclass(eq=False)
class Target:
    """An array that a region writes to, with the ways in which it does."""

    device: Device
    dtype: VarType
    width: int
    length: int = 0
    combines: set[ReduceOp] = field(default_factory=set)
    is_active: bool = False  # Whether it is given a value that has a derivative already.


class Write(NamedTuple):
    """The attribute of a WRITE or OUTER vertex. In a region it has no input for the old array."""

    how: Any  # An Access, or an offset and a Matrix.
    target: Target | None = None


class Step(NamedTuple):
    """A vertex of a body. Inputs count the parameters, then what was captured, then the steps."""

    op: Op | Mark
    attr: Any
    inputs: tuple[int | None, ...]
    saved: Sequence[Node | None]
    dtype: VarType
    length: int


@dataclass(eq=False)
class Loan:
    """Local memory from outside a region that its body uses."""

    origin: Node
    snapshot: Node  # Of its contents before the region.
    first: Node  # The tokens before and after the body.
    last: Node = field(init=False)
    slot: int = field(init=False)  # The parameter that is its version.


class Lender(Protocol):
    """A `local.Local`."""

    memory: LocalMemory
    version: Variable

    def take_back(self, version: Variable) -> None: ...

    def restart(self) -> None: ...


@dataclass(eq=False)
class Body:
    """The attribute of a REGION vertex.

    The vertex's inputs are the initial values of `params`, then what was captured. It saves those
    initial values, the condition to enter, and then what stands for `outer`.
    """

    scope: Node
    params: list[Node]
    nexts: list[Node]
    again: Node | None
    outer: list[Node]  # The nodes of enclosing regions that it uses.
    moving: dict[int, int | None]  # The differentiable parameters, with their next values' steps.
    tables: list[bool]  # Whether each capture is indexed into, rather than used lane by lane.
    steps: list[Step]
    targets: list[Target]  # All that it writes.
    differentiable: list[Target]  # Those to which it writes differentiable values.
    max_iterations: int | None
    loans: list[Loan]
    needs_loans: bool  # Whether a derivative needs any value that the body reads from those.
    copies: bool  # Whether it reads snapshots, as a derivative does.
    results: list[ref[Node]] = field(default_factory=list)

    def schedule_results(self) -> None:
        """Have the kernel that keeps the loop's states store what is needed of its results."""
        for node in filter(None, map(ref.__call__, self.results)):
            if node.scope is None and not node.length:
                scheduler.schedule(node)


def is_write(step: Step | Vertex) -> bool:
    return step.op in WRITES or (step.op is Op.REGION and bool(step.attr.targets))


def uses_local_memory(step: Step | Vertex) -> bool:
    """Whether its derivative is in part a shadow (`local_rules.py`), which only one sweep has."""
    return step.op in LOCAL_ACCESSES or (isinstance(step.attr, Body) and bool(step.attr.loans))


def is_sum(body: Body) -> bool:
    """Whether the body only adds to its differentiable state, and uses it for nothing else.

    The cotangent of the state is then the same in all iterations, which may come in any order.
    """
    if body.max_iterations == ANY_ORDER:
        return True
    mixed, first = -1, len(body.params) + len(body.tables)
    owners = {i: i for i in body.moving}  # Of the values that are one parameter plus other things.
    sums: dict[int | None, dict[int, int]] = {}  # The owners of the results of inner plain sums.
    for number, step in enumerate(body.steps, first):
        found = {i: owners[n] for i, n in enumerate(step.inputs) if n is not None and n in owners}
        if step.op is Op.RESULT and step.attr in sums.get(step.inputs[0], ()):
            owners[number] = sums[step.inputs[0]][step.attr]
        if not found:
            continue
        if step.op is Op.REGION and max(found) < len(step.attr.params) and is_sum(step.attr):
            sums[number] = found
        elif is_write(step):
            return False
        else:
            position, owner = next(iter(found.items()))
            adds = len(found) == 1 and position in _SUMMANDS.get(step.op, ())
            chooses = step.op is Op.SELECT and found == {1: owner, 2: owner}
            owners[number] = owner if adds or chooses else mixed
    return all(last is not None and owners.get(last) == i for i, last in body.moving.items())


class Written(NamedTuple):
    """What an outermost region keeps for each array that it writes."""

    target: Target
    handle: Handle  # Shared by all copies of the array, and so patched in place at the end.
    base: Vertex | None
    touched: Variable  # Nonzero where the base was overwritten.


@dataclass(eq=False)
class Frame:
    """A region that is being traced. It `tracks` its state if any leaf exists at its start."""

    tracks: bool
    start: int
    effects: list[Vertex] = field(default_factory=list)  # Writes, and regions that hold some.
    replaced: list[tuple[Variable, Handle | None]] = field(default_factory=list)
    # With their versions before the region, and at the start of its body.
    loans: dict[Lender, tuple[Loan, Variable, Variable]] = field(default_factory=dict)
    copies: bool = False
    # Only for an outermost region:
    memories: dict[Lender, None] = field(default_factory=dict)  # Local ones from outside it.
    runs_once: bool = False  # Whether it reads an array that it writes.
    written: dict[Node, Written] = field(default_factory=dict)  # By stand-in.
    deposits: dict[Vertex, Variable] = field(default_factory=dict)  # Gradients of outer vertices.
    finish: Callable[[dict[Vertex, Variable]], None] | None = None  # Passes those on.


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


stack = _Stack()


def outer_vertex(variable: Variable) -> Vertex | None:
    """The vertex of the array outside all regions that a table stands for."""
    return outside(tape.tracked(variable))


def outside(vertex: Vertex | None) -> Vertex | None:
    """The vertex outside all regions that one inside them passes on unchanged."""
    while vertex is not None and vertex.scope is not None:
        if vertex.op not in (Op.PIN, Op.PARAM):
            raise RuntimeError(
                "cannot index into an array whose derivative is defined inside a symbolic loop or "
                "branch. Call enable_grad or replace_grad before it, or use mode='evaluated'"
            )
        vertex = vertex.inputs[0]
    return vertex


def forbid_carrying(vertices: Sequence[Vertex], reason: str) -> None:
    """Have each loop that is being traced fail if these depend on its differentiable state."""
    for vertex in tape.reachable(vertices, lambda v: v.sources() if v.scope else ()):
        if vertex.op is Op.PARAM:
            vertex.attr = reason
