"""Tracing loops and branches. See `ir.kernel.Region` for what a region means.

What a body computes from outer values alone is no part of it. Memory accesses stay inside because
their masks include the scope. A region holds its writes weakly: they live through the arrays that
they wrote, and so are dropped like any other write that nobody can read.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import ref

from jitcore.backends.interface import Device
from jitcore.ir.ops import Op, ReduceOp
from jitcore.tracing import ownership
from jitcore.tracing.flags import Setting
from jitcore.tracing.node import (
    BOOL,
    LOAD,
    Node,
    Scope,
    both,
    broadcast,
    cast,
    common_device,
    common_width,
    elementwise,
    fresh,
    innermost_scope,
    literal,
    make,
    with_number,
)
from jitcore.tracing.pending import pending
from jitcore.tracing.tally import Tally

MAX_DEPTH = 64
_ACROSS_LANES = "reduce", "scan", "compress"

_ESCAPED = (
    "this value was computed inside a symbolic loop or branch, and does not exist outside it. "
    "Return it from the body, or make it part of the loop's state"
)
_RENEWED = Scope(
    0,
    "an array that the body of a symbolic loop makes and writes cannot be read: all iterations "
    "would share it. Use alloc_local, make the array before the loop, or use mode='evaluated'",
)
WRITTEN = Scope(
    0,
    "a symbolic loop or branch can read an array that it writes only by index, as gather does. Do "
    "that, read a copy made before it, or use mode='evaluated'",
)
"""The scope of the stand-in that an array holds while a region writes to it."""
_COPIED = Scope(0, WRITTEN.refusal)


class Cell(Protocol):
    """Whatever holds a node that a write replaces: an array."""

    _node: Node


@dataclass(eq=False, slots=True)
class Chain:
    """The accesses so far to one piece of memory that is being written."""

    origin: Node  # OPEN or LOCAL.
    token: Node
    # Whether lanes read it back, so that the region needs its writes even if nobody else does.
    read_back: bool = False
    is_gathered: bool = False  # Whether an array is read by other means than an atomic UPDATE.
    is_renewed: bool = False  # See `renew`.
    # Small integers lie in the highest bits of their wide type, where sums wrap as they should.
    shift: int = 0


def shifted(op: Op, value: Node, shift: int) -> Node:
    return with_number(op, value, shift, False) if shift else value


@dataclass(eq=False, slots=True)
class Effects:
    """The attribute of a REGION node."""

    count: int  # Of its parameters.
    runs_once: bool  # Whether it reads an array that it writes, and so cannot run again.
    after: list[ref[Node]] = field(default_factory=list)
    exports: list[ref[Node]] = field(default_factory=list)  # Of an outermost region.

    def tokens(self) -> list[Node]:
        """The last tokens of the writes that somebody can still read."""
        return [node.args[0] for weak in self.after if (node := weak()) is not None]

    def siblings(self) -> list[Node]:
        """What has to be stored when the region runs, because it must run only once."""
        if not (self.runs_once or self.tokens()):
            return []
        return [node for weak in self.exports if (node := weak()) and node.op is not LOAD]


@dataclass(eq=False, slots=True)
class Frame:
    """A region that is being traced."""

    scope: Node
    touched: dict[Chain, Node] = field(default_factory=dict)  # With their tokens on entry.
    first_writes: list[tuple[Cell, Node, Node]] = field(default_factory=list)  # Before, stand-in.
    invariant: list[Node] = field(default_factory=list)  # Parameters that were read as memory.


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.masks: list[Node] = []
        self.around: Node | None = None  # For a fragment, the scope in which it is called.
        self.tally: Tally | None = None
        self.crossings = 0  # Of work across lanes so far, even where there was only one.


stack = _Stack()


def is_symbolic() -> bool:
    """Whether this thread is tracing the body of a region."""
    return bool(stack.frames)


def _within_masks(mask: Node, operands: Sequence[Node] = ()) -> Node:
    """Work of another width than the innermost mask runs whole, if any lane of that is on."""
    if not stack.masks or (stack.frames and stack.masks[-1] is stack.around):
        return mask
    outer, width = stack.masks[-1], common_width((*operands, mask))
    if outer.scope is None and outer.width > 1 and width not in (1, outer.width):
        lanes = (cast(outer, BOOL.wide),)
        outer = cast(make(Op.REDUCE, BOOL.wide, lanes, ReduceOp.Or, width=1), BOOL)
        mask = broadcast(mask, width)
    return elementwise(Op.AND, mask, outer)


def masked(mask: Node) -> Setting:
    """Restrict all checked accesses to the lanes of `mask`, as evaluated control flow has to."""
    return Setting(stack, "masks", [*stack.masks, _within_masks(mask)])


def tallied() -> Setting:
    """Count the lanes of evaluated control flow, together with those of any around it."""
    return Setting(stack, "tally", stack.tally or Tally())


def unmasked() -> Setting:
    """Lift `masked`, for work whose lanes are not those of the surrounding control flow."""
    return Setting(stack, "masks", [])


def restrict(mask: Node, *operands: Node) -> Node:
    """The mask of an access, less the lanes that the surrounding control flow has switched off."""
    if stack.tally is not None:
        stack.tally.see(max(node.width for node in (mask, *operands)))
    if stack.masks:
        mask = _within_masks(mask, operands)
    return both(mask, stack.frames[-1].scope) if stack.frames else mask


def current_scope(device: Device) -> Node:
    return stack.frames[-1].scope if stack.frames else stack.around or literal(device, BOOL, True)


def pin(node: Node) -> Node:
    """An input of the innermost region: what is computed from it is computed in there."""
    return make(Op.PIN, node.dtype, (stack.frames[-1].scope, node), None, node.length, node.width)


def outer_value(node: Node, purpose: str) -> Node:
    """The array from outside all regions that a node stands for, in order to `purpose`."""
    while node.scope is not None and innermost_scope((node,)) is not None:
        if node.op not in (Op.PIN, Op.PARAM):
            raise RuntimeError(
                f"cannot {purpose} a value that is computed inside a symbolic loop or branch: "
                "each lane knows only its own element. Compute it before, or use mode='evaluated'"
            )
        if node.op is Op.PARAM:
            next(f for f in stack.frames if f.scope is node.args[0]).invariant.append(node)
        node = node.args[1]
    return node


def for_copy(node: Node) -> Node:
    """The node for a copy of an array. A stand-in would go on showing the array's later writes."""
    if node.scope is not WRITTEN:
        return node
    return fresh(Op.BROADCAST, node.dtype, 0, None, node.args, node.width, node.device, _COPIED)


def require_concrete(node: Node, purpose: str) -> None:
    """Raise unless a node exists outside all regions."""
    if purpose in _ACROSS_LANES:
        stack.crossings += 1
        if stack.tally is not None and node.width > 1:
            stack.tally.reduces = True
    if innermost_scope((node,)) is not None:
        raise RuntimeError(
            f"cannot {purpose} a value that belongs to a symbolic loop or branch, which has not "
            "run yet. Do it outside, or use mode='evaluated'"
        )


def extend(chain: Chain, token: Node) -> None:
    """Append an access to a chain."""
    for frame in stack.frames:
        frame.touched.setdefault(chain, chain.token)
    chain.token = token


Body = Callable[[list[Node]], tuple[Sequence[Node], Node | None]]


def region(enter: Node, initial: Sequence[Node], body: Body, rereads: bool = False) -> list[Node]:
    """Trace a region, and return the final values of its parameters.

    `body(params)` returns their next values, and whether to go again: None for a branch. It may
    append further parameters to `params`, such as the defaults of a branch's results. With
    `rereads`, a body that writes to an array is traced a second time: what came before its first
    write may have read the old values, and folding leaves no trace of that.
    """
    frames = stack.frames
    if len(frames) >= MAX_DEPTH:
        raise RuntimeError(f"loops nest at most {MAX_DEPTH} deep, and a branch counts as two")
    scope = make(Op.SCOPE, BOOL, (enter, current_scope(enter.device)))
    scope.scope = inside = Scope(len(frames) + 1)
    params = [parameter(scope, value) for value in initial]
    frame = Frame(scope)
    frames.append(frame)
    try:
        nexts, again = body(params)
        if rereads and frame.first_writes:
            _rewind(frame)
            del params[len(initial) :]
            nexts, again = body(params)
        results = _close(frame, params, nexts, again)
    except BaseException:
        _rewind(frame)
        for cell, before, stand_in in reversed(frame.first_writes):
            cell._node = before
            _resolve(stand_in, stand_in.args[0])
        raise
    finally:
        frames.pop()
        inside.refusal = _ESCAPED
    return results


def parameter(scope: Node, initial: Node) -> Node:
    return make(Op.PARAM, initial.dtype, (scope, initial), None, initial.length, initial.width)


def _rewind(frame: Frame) -> None:
    for chain, token in frame.touched.items():
        chain.token = token


def renew(stand_in: Node) -> None:
    """Forbid all reads of a written array that each iteration of the innermost loop makes anew."""
    if stand_in.attr.read_back:
        raise RuntimeError(_RENEWED.refusal)
    stand_in.attr.is_renewed = True


def _close(
    frame: Frame, params: list[Node], nexts: Sequence[Node], again: Node | None
) -> list[Node]:
    scope, outermost = frame.scope, len(stack.frames) == 1
    # State that the body wrote to is memory, not a value of each lane.
    carried = {p: n for p, n in zip(params, nexts) if n is not p and n.scope is not WRITTEN}
    if any(param in carried for param in frame.invariant):
        raise RuntimeError(
            "a symbolic loop cannot index into state that it also replaces: "
            "each lane knows only its own element. Use mode='evaluated'"
        )
    again = literal(scope.device, BOOL, False) if again is None else again
    values = (scope, again, *carried, *carried.values())
    innermost_scope(values)
    chains = [c for c, token in frame.touched.items() if c.token is not token]
    kept = [chain.token for chain in chains if chain.read_back]
    effects = Effects(len(carried), any(c.read_back and c.origin.op is Op.OPEN for c in chains))
    width = common_width([*values, *(chain.token for chain in chains)])
    outer = None if outermost else stack.frames[-2].scope.scope

    def outside(op: Op, like: Node, attr: Effects | None, *args: Node) -> Node:
        return fresh(op, like.dtype, like.length, attr, args, width, common_device(args), outer)

    closed = outside(Op.REGION, scope, effects, *values, *kept)
    for chain in chains:
        chain.token = outside(Op.AFTER, chain.token, None, chain.token, closed)
        if not chain.read_back:
            effects.after.append(ref(chain.token))
    results = {param: outside(Op.RESULT, param, None, closed, param) for param in carried}
    if outermost:
        stored = [_marks(x) for *_, x in frame.first_writes if x.attr.is_gathered and width > 1]
        stored += [node for *_, stand_in in frame.first_writes if (node := _commit(stand_in))]
        writes = bool(stored)
        stored += [result for result in results.values() if not result.length]
        if writes:
            results = {p: _by_elements(result, stored) for p, result in results.items()}
        effects.exports = [ref(node) for node in stored]
    else:
        stack.frames[-2].first_writes += frame.first_writes
    return [results.get(p) or (p.args[1] if n is p else n) for p, n in zip(params, nexts)]


def _by_elements(result: Node, stored: list[Node]) -> Node:
    """A vector has no buffer, so a region that runs only once exports its elements."""
    if not result.length:
        return result
    elements = tuple(make(Op.EXTRACT, result.dtype, (result,), i) for i in range(result.length))
    stored += elements
    return make(Op.PACK, result.dtype, elements, None, result.length)


def commit(chain: Chain, size: int, count: int = 0) -> Node:
    """The memory after a chain of writes, to which `count` more may be added."""
    origin = chain.origin
    node = fresh(
        Op.COMMIT, origin.dtype, 0, count, (chain.token, origin), size, origin.device, None
    )
    pending.add(node)
    return node


def _marks(stand_in: Node) -> Node:
    """What the region stores for the check of `ownership.py`, which the next evaluation runs."""
    marked = commit(Chain(*ownership.marks(stand_in.attr.token, stand_in.width)), stand_in.width)
    pending.hold(ownership.verdict(marked))
    return marked


def _commit(stand_in: Node) -> Node | None:
    chain: Chain = stand_in.attr
    if chain.is_renewed:
        stand_in.attr, stand_in.scope = None, _RENEWED
        return None
    if chain.token is chain.origin:
        _resolve(stand_in, stand_in.args[0])
        return None
    node = commit(chain, stand_in.width)
    if node.dtype is not stand_in.dtype:
        _resolve(stand_in, shifted(Op.SHR, node, chain.shift))
        return node
    stand_in.op, stand_in.attr, stand_in.args, stand_in.scope = node.op, 0, node.args, None
    pending.add(stand_in)
    return stand_in


def _resolve(stand_in: Node, value: Node) -> None:
    """Give a stand-in its value. Until then, nobody was allowed to read it."""
    op = Op.BROADCAST if value.dtype is stand_in.dtype else Op.CAST
    stand_in.op, stand_in.attr, stand_in.args, stand_in.scope = op, None, (value,), None
