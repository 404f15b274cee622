"""Compacting the tape of a time loop: once a step is evaluated, it is outlined and becomes calls.

Otherwise each step would leave thousands of vertices and nodes, which take memory, and which
Python's cycle collector visits again and again.
"""

from __future__ import annotations

import contextlib
import sys

from jitcore.autodiff import tape
from jitcore.autodiff.calls import Call, Untraceable
from jitcore.autodiff.outlining import PURE, Segment
from jitcore.autodiff.tape import Flow, Handle, Vertex
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import lock

MIN_VERTICES = 64
"""A step with fewer is left as it is."""

_SUITABLE, _SPENT = PURE - {Op.REGION}, Flow.SPENT


def compact() -> None:
    """Replace the vertices of the evaluation that has just run, if they continue earlier ones."""
    vertices = tape.latest(MIN_VERTICES)
    if not vertices or regions.stack.frames or regions.stack.masks:
        return
    if (owners := _owners(vertices)) is not None:
        with lock, contextlib.suppress(Untraceable):
            _replace(Segment(vertices), owners)


def _owners(vertices: list[Vertex]) -> dict[Vertex, Handle] | None:
    """The handles that arrays have on some vertices.

    None if anything but those and the other vertices holds one of them, or waits for it.
    """
    # The list holds each, and so does the call that counts.
    others = sum(map(sys.getrefcount, vertices)) - 2 * len(vertices)
    edges: list[Vertex | None] = []
    owners = {}
    for vertex in vertices:
        if vertex.op not in _SUITABLE or vertex.scope or vertex.flow is not _SPENT:
            return None
        if vertex.grad or vertex.watcher:
            return None
        if vertex.handle and (owner := vertex.handle()):
            owners[vertex] = owner
        edges += vertex.inputs
    return owners if others == len(owners) + sum(map(set(vertices).__contains__, edges)) else None


def _replace(segment: Segment, owners: dict[Vertex, Handle]) -> None:
    if not any(source.inputs for source in segment.inputs):
        return
    segment.absorb()
    whole = segment.outlined([*owners])
    made = dict(zip(whole.inputs, segment.inputs))
    for group in whole.layers:
        inputs = [made[end] for end in group.inputs]
        call = Vertex(Op.CALL, group.results[0], None, inputs, segment.operands, Call(group))
        for slot, result in enumerate(group.results):
            made[result] = Vertex(Op.RESULT, result, None, (call,), (), slot)
    for owner, result in zip(owners.values(), whole.results):
        owner.adopt(made[result])
    tape.now()  # The next step begins here.
