"""Evaluation: running the kernels that turn nodes into buffers."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.backends.interrupts import Hold
from jitcore.ir.dtypes import NDArray
from jitcore.ir.fragments import Fragment
from jitcore.ir.ops import Op
from jitcore.runtime import cache, commands, diagnostics, hooks, matmuls, plans
from jitcore.runtime.plans import Step
from jitcore.tracing.graph import behind, is_loop
from jitcore.tracing.node import LITERAL, LOAD, Blank, Node, data, lock
from jitcore.tracing.pending import pending
from jitcore.tracing.regions import is_symbolic, require_concrete

_COMMIT, _OPEN = Op.COMMIT, Op.OPEN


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
        if pending.nodes:
            sinks += pending.take()
        if not sinks:
            return False
        pending.evaluations += 1
        if matmuls.lazy:
            matmuls.compute(sinks)
        if sinks:
            _compute(sinks)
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


def _compute(roots: list[Node]) -> None:
    """Run the plan for some nodes. Their list is emptied, so that writes can be in place."""
    steps, nodes, numbers = plans.prepare(roots)
    for step in steps:
        if not _run(step, nodes, numbers):
            if left := [x for x in nodes if x is not None and x.op not in (LOAD, _OPEN)]:
                nodes.clear()
                _compute(left)
            break


def _run(step: Step, nodes: list[Any], numbers: tuple[int, ...]) -> bool:
    """Launch one kernel. False if a launch hook has done some of its work in the meantime."""
    code, pick, slots, loaded, stored, opened, released = step
    outputs: list[tuple[Node, int]] = []
    for place, slot in stored:
        if (node := nodes[place]).op is LOAD:
            return False
        outputs.append((node, slot))
    device, lanes = node.device, (node.args[0] if node.op.sink else node).width
    found = cache.lookup(device, code, pick(numbers), slots) if lanes else None
    buffers: list[Any] = [None] * slots
    for place, slot in loaded:
        buffers[slot] = nodes[place].buffer
    opens = {}
    for place, slot in opened:
        origin = nodes[place]
        # Writes onto a constant can be interrupted and run again, unless a region has a part.
        if origin.args[0].op is LITERAL and found and not found.program.has_regions:
            buffers[slot] = _filled(origin.args[0])
        else:
            opens[origin] = slot
    for place in released:
        nodes[place] = None
    for node, slot in outputs:
        if node.op is not _COMMIT:
            buffers[slot] = commands.allocate(device, node.dtype, node.width)
    if opens:
        launch = partial(commands.launch, device, found, lanes) if found else len
        _write(launch, buffers, dict(outputs), opens)
        return True
    if found is not None:
        commands.launch(device, found, lanes, buffers)
    for node, slot in outputs:
        node.become(buffers[slot])
    return True


def _write(
    launch: Callable[[list[Buffer]], object],
    buffers: list[Buffer],
    outputs: dict[Node, int],
    opens: dict[Node, int],
) -> None:
    """Launch a kernel with writes. Whatever interrupts that, no array is left half written."""
    with Hold() as hold:
        overwritten = _open(opens, buffers)
        try:
            launch(buffers)
        except BaseException as error:  # A launch that fails has changed nothing.
            for origin, old in overwritten.items():
                origin.args = (old,)
            if hold.stopped and _take_back(outputs):
                error.add_note(
                    "A symbolic loop was stopped, and the writes that need it are undone"
                )
            raise
        for node, slot in outputs.items():
            node.become(buffers[slot])
        for origin in opens:
            origin.args = ()


def _take_back(outputs: Iterable[Node]) -> bool:
    """Undo the writes that need a loop. It may be endless, and their arrays would be unreadable."""
    undone = [node for node in outputs if node.op is _COMMIT and _needs_loop(node)]
    for node in undone:
        node.op, node.attr, node.args = Op.BROADCAST, None, node.args[1].args
    return bool(undone)


def _needs_loop(root: Node) -> bool:
    return any(
        is_loop(x) or (isinstance(x.attr, Fragment) and x.attr.has_loop) for x in behind([root])
    )


def _open(opens: dict[Node, int], buffers: list[Buffer]) -> dict[Node, Node]:
    """Give each chain of writes its buffer. Returns the old values that will be overwritten.

    Their chains let go of them, so that nothing that runs during the launch can use them.
    """
    overwritten = {}
    for origin, slot in opens.items():
        reuse = _isolate(origin)
        (old,) = origin.args
        if old.op is LITERAL:
            buffers[slot] = _filled(old)
        else:
            buffers[slot] = commands.writable(old.device, old.buffer, reuse)
            if buffers[slot] is old.buffer:
                overwritten[origin] = old
        del old
    for origin in overwritten:
        origin.args = ()
    return overwritten


def _filled(literal: Node) -> Buffer:
    bits = None if type(literal) is Blank else literal.attr
    return commands.allocate(literal.device, literal.dtype, literal.width, bits)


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
    if (checksums := commands.current.checksums) is not None:
        checksums.append(zlib.crc32(values.view("u1").data))
    with lock:
        return commands.upload(device, values)


def opaque(node: Node) -> Node:
    """The same value, but in memory if it was a literal, so that no kernel depends on it."""
    if node.op is not LITERAL:
        return node
    with lock:
        return data(node.device, commands.allocate(node.device, node.dtype, node.width, node.attr))


def stored(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The same values in memory: lazy nodes are evaluated, and literals get a buffer."""
    for node in nodes:
        if node.op is not LOAD:
            evaluate(nodes)
            filled = {node: opaque(node) for node in dict.fromkeys(nodes)}
            return tuple([filled[node] for node in nodes])
    return tuple(nodes)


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
