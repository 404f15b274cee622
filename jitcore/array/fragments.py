"""Calling pure functions of trees through a trace that is made once for each signature."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from jitcore import trees
from jitcore.autodiff import calls, tape
from jitcore.autodiff.variable import Variable
from jitcore.runtime import scheduler
from jitcore.tracing.flags import flags
from jitcore.tracing.node import LOAD
from jitcore.tracing.templates import ANY_WIDTH

T = TypeVar("T")

CAPACITY = 256
"""How many traces are kept."""

Body = Callable[[list[Variable]], Any]
"""Runs a function with these variables in the places of its operands, and returns its result."""


class Trace(NamedTuple):
    """A function's results are the arrays in `form`, and then new values for some operands."""

    function: calls.Function
    form: Any
    changed: list[int]


_traces: collections.OrderedDict[Hashable, Trace | str] = collections.OrderedDict()


def forget() -> None:
    """Drop all traces."""
    _traces.clear()


def _trace(body: Body, operands: Sequence[Variable], widths: list[int], mask: int | None) -> Trace:
    found: list[Any] = []

    def flat(params: list[Variable]) -> list[Variable]:
        before = [(param._node, param._vertex) for param in params]
        result = body(params)
        changed = [i for i, x in enumerate(params) if (x._node, x._vertex) != before[i]]
        found[:] = trees.map_tree(lambda x: x._of(x._node), result), changed
        return [*trees.variables(result), *(params[i] for i in changed)]

    return Trace(calls.trace(flat, operands, widths, mask), *found)


def lookup(
    key: Hashable, operands: Sequence[Variable], body: Body, stretchy: int = 0
) -> Callable[[], Any] | str:
    """What stands for a call of `body`, or else why nothing can.

    `key` has to say all that the call depends on, but for the operands. The first `stretchy` of
    those have a value for each lane, and `body` does not ask how many lanes there are.
    """
    if not operands or calls.is_tracing():
        return ""
    if flags.debug:
        return ""  # A fault has to name the line of this very call.
    nodes = [operand._node for operand in operands]
    mask = calls.active_lanes(nodes[0])
    if mask is not None:
        nodes.append(mask)
    widths, lanes = [node.width for node in nodes], 1
    if stretchy:
        lane_widths = {*widths[:stretchy], *widths[len(operands) :]} - {1} or {1}
        if len(lane_widths) > 1 or not (lanes := lane_widths.pop()):
            return ""
        widths[:stretchy] = [ANY_WIDTH] * stretchy
        widths[len(operands) :] = [ANY_WIDTH] * (mask is not None)
    types = [(node.device, node.dtype, node.length) for node in nodes]
    states = [operand._vertex and calls.tracking(operand) for operand in operands]
    key = (key, flags.traced, tape.is_recording(), *types, *widths, *states)
    trace = _traces.pop(key, None)
    if trace is None:
        try:
            trace = _trace(body, operands, widths, None if mask is None else widths[-1])
        except Exception as error:  # If it is the user's mistake, the plain call raises it.
            trace = str(error)
        if len(_traces) >= CAPACITY:
            _traces.popitem(last=False)
    _traces[key] = trace
    if isinstance(trace, str):
        return trace
    function, form, changed = trace

    def call() -> Any:
        values = iter(function(nodes, list(map(tape.vertex_of, operands)), lanes)[0])
        result = trees.map_tree(lambda like: like._like(next(values)), form)
        for position, value in zip(changed, values):
            if operands[position]._node.op is LOAD and value._node.scope is None:
                scheduler.schedule(value._node)  # Such as a generator's state.
            operands[position]._rebind(value)
        return result

    return call


def _describe(item: Any, key: list[Any], operands: dict[int, Variable]) -> None:
    """Add the structure and the settings of an object to a key, and its arrays to `operands`."""
    of: type = type(item)
    if isinstance(item, Variable):
        key += of, id(item) in operands and [*operands].index(id(item)) + 1
        operands[id(item)] = item
    elif (kind := trees.kind_of(of)) is None:
        key += of, item or repr(item)  # 0.0 and -0.0 are equal.
    else:
        entries = kind.entries(item)
        key += of, *entries
        for value in entries.values():
            if type(value) in _PLAIN:
                key.append(value)
            else:
                _describe(value, key, operands)


_PLAIN = {int, str, type(None)}


def traced_once(function: Callable[..., T], lanes: Any, *others: Any) -> T:
    """`function(lanes, *others)`, for a function of ours whose arguments are all that it reads.

    Its arrays in `lanes`, if there are any, have a value for each lane, and one trace serves all
    their widths.
    """
    key: list[Any] = [function]
    found: dict[int, Variable] = {}
    _describe(lanes, key, found)
    stretchy = len(found)
    _describe(others, key, found)

    def body(params: list[Variable]) -> T:
        stand_ins = dict(zip(found, params))
        return function(*trees.replaced((lanes, *others), lambda x: stand_ins[id(x)], Variable))

    call = lookup(tuple(key), list(found.values()), body, stretchy)
    return function(lanes, *others) if isinstance(call, str) else call()
