"""Evaluation: running the kernels that turn nodes into buffers."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import ref

from jitcore.backends.interface import Device
from jitcore.backends.interrupts import Hold
from jitcore.backends.memory import Buffer
from jitcore.ir.dtypes import NDArray
from jitcore.ir.ops import Op
from jitcore.runtime import cache, commands, diagnostics, hooks, recomputation
from jitcore.runtime.cache import Found
from jitcore.runtime.planning import launch_shape, plan
from jitcore.runtime.walk import NeedsPlan, Walk
from jitcore.tracing.node import LITERAL, LOAD, Blank, Node, data, lock
from jitcore.tracing.pending import pending
from jitcore.tracing.regions import is_symbolic, require_concrete

_COMMIT = Op.COMMIT


def schedule(node: Node) -> bool:
    """Have the next evaluation compute a node, if it still lives. False if there is no need."""
    require_concrete(node, "evaluate")
    lazy = node.op is not LOAD and node.op is not LITERAL
    if lazy:
        pending.add(node)
    return lazy


def evaluate(nodes: Iterable[Node] = ()) -> bool:
    """Compute these nodes and all that is pending. False if there was nothing to compute."""
    if pending.reports and not is_symbolic():
        return _evaluate_and_report(nodes)
    sinks = []
    with lock:
        for node in nodes:
            if node.scope is not None:
                require_concrete(node, "evaluate")
            if node.op is not LOAD and node.op is not LITERAL:
                sinks.append(node)
        guess = sinks
        if pending.nodes or len(sinks) > 1:
            guess, sinks = _with_pending(sinks)
        if not sinks:
            return False
        try:
            groups = _run(guess, roots=sinks)
        except NeedsPlan:
            groups = None
        del guess
        groups = (plan(sinks) if groups is None else groups)[::-1]
        # A finished kernel's nodes are dropped at once, or later ones could not write in place.
        while groups:
            if sinks := [node for node in groups.pop() if node.op is not LOAD]:
                _run(sinks)
        hooks.raise_failure()
    if diagnostics.messages:
        diagnostics.log_messages()
    return True


def _evaluate_and_report(nodes: Iterable[Node]) -> bool:
    reports, pending.reports = pending.reports, []
    computed = evaluate(nodes)
    try:
        while reports:
            reports.pop(0)()
    finally:
        pending.reports[:0] = reports  # Those after a failed assertion wait for the next one.
    return computed


def _with_pending(requested: list[Node]) -> tuple[list[Node], list[Node]]:
    """A guess at the first kernel, which is that of the oldest pending node, and all to compute."""
    waiting = pending.take()
    roots = list(dict.fromkeys(requested + waiting))
    if len(roots) < 2:
        return roots, roots
    shape = launch_shape((waiting or roots)[0])
    return [node for node in roots if launch_shape(node) == shape], roots


def _run(sinks: list[Node], roots: list[Node] | None = None) -> list[list[Node]]:
    """Launch one kernel of a plan, or else the guess at the first kernel for some `roots`.

    A good guess spares planning what is usually most of the graph. Returns the rest of the plan.
    """
    device, lanes = launch_shape(sinks[0])
    walk = Walk(sinks, lanes, planned=roots is None)
    later: list[list[Node]] = []
    if roots is not None and len(roots) > len(sinks):
        first, *later = plan(roots, independent=sinks)
        if first != sinks:
            walk.abandon()
            raise NeedsPlan
    buffers = walk.buffers
    found = cache.lookup(device, walk.code, walk.numbers, len(buffers)) if lanes else None
    for node, slot in walk.outputs.items():
        if node.op is not _COMMIT:
            buffers[slot] = commands.allocate(device, node.dtype, node.width)
    if walk.opens:
        _write(walk, device, found, lanes)
    else:
        if found is not None:
            commands.launch(device, found, lanes, buffers)
        for node, slot in walk.outputs.items():
            node.become(buffers[slot])
    if len(walk.repeats) >= recomputation.TOLERATED_REPEATS:
        suspects = recomputation.suspects(walk.values, walk.repeats)
        del walk
        if scalars := recomputation.keep_survivors(suspects):
            _run(scalars)
    return later


def _write(walk: Walk, device: Device, found: Found | None, lanes: int) -> None:
    """Launch a kernel with writes. Whatever interrupts that, no array is left half written."""
    buffers = walk.buffers
    with Hold() as hold:
        overwritten = _open(walk.opens, buffers)
        try:
            if found is not None:
                commands.launch(device, found, lanes, buffers)
        except BaseException as error:  # A launch that fails has changed nothing.
            for origin, old in overwritten.items():
                origin.args = (old,)
            if hold.stopped and _take_back(walk.outputs):
                error.add_note(
                    "A symbolic loop was stopped, and the writes that need it are undone"
                )
            raise
        for node, slot in walk.outputs.items():
            node.become(buffers[slot])
        for origin in walk.opens:
            origin.args = ()


def _take_back(outputs: Iterable[Node]) -> bool:
    """Undo the writes that need a loop. It may be endless, and their arrays would be unreadable."""
    undone = [node for node in outputs if node.op is _COMMIT and _needs_loop(node)]
    for node in undone:
        node.op, node.attr, node.args = Op.BROADCAST, None, node.args[1].args
    return bool(undone)


def _needs_loop(root: Node) -> bool:
    todo, seen = [root], {root}
    while todo:
        node = todo.pop()
        if node.op is Op.REGION and (node.args[1].op is not LITERAL or node.args[1].attr):
            return True
        todo += (new := set(node.args) - seen)
        seen |= new
    return False


def _open(opens: dict[Node, int], buffers: list[Buffer]) -> dict[Node, Node]:
    """Give each chain of writes its buffer. Returns the old values that will be overwritten.

    Their chains let go of them, so that nothing that runs during the launch can use them.
    """
    overwritten = {}
    for origin, slot in opens.items():
        reuse = _isolate(origin)
        (old,) = origin.args
        if old.op is LITERAL:
            bits = None if type(old) is Blank else old.attr
            buffers[slot] = commands.allocate(old.device, old.dtype, old.width, bits)
        else:
            buffers[slot] = commands.writable(old.device, old.buffer, reuse)
            if buffers[slot] is old.buffer:
                overwritten[origin] = old
        del old
    for origin in overwritten:
        origin.args = ()
    return overwritten


def _isolate(origin: Node) -> bool:
    """Whether nothing but this OPEN holds its array, which shows when it lets go for a moment."""
    (old,) = origin.args
    if old.op is LITERAL:
        return False
    weak, buffer = ref(old), old.buffer
    origin.args = ()
    del old
    survivor = weak()
    origin.args = (survivor or data(origin.device, buffer),)
    return survivor is None


def upload(device: Device, values: NDArray) -> Node:
    """A node that holds a copy of contiguous one-dimensional values."""
    with lock:
        return commands.upload(device, values)


def opaque(node: Node) -> Node:
    """The same value, but in memory if it was a literal, so that no kernel depends on it."""
    if node.op is not LITERAL:
        return node
    with lock:
        return data(node.device, commands.allocate(node.device, node.dtype, node.width, node.attr))


def read(node: Node, start: int = 0, count: int | None = None) -> NDArray:
    """Evaluate a node, and copy elements of it to the host."""
    count = node.width - start if count is None else count
    require_concrete(node, "read")
    evaluate((node,))
    with lock:
        if node.op is not LITERAL:
            return commands.download(node.device, node.buffer, start, count)
        commands.synchronize(node.device)
        return node.dtype.from_bits(node.attr).repeat(count)
