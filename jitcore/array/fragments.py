"""Calling pure functions of trees through a trace that is made once for each signature."""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from jitcore import trees
from jitcore.array.kinds import Rank
from jitcore.autodiff import calls, segments, tape
from jitcore.autodiff.variable import Variable
from jitcore.runtime import scheduler
from jitcore.tracing.flags import flags
from jitcore.tracing.node import LOAD
from jitcore.tracing.templates import ANY_WIDTH

P = ParamSpec("P")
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
    segments.forget()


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


class _Unknown(Exception):
    """An object might not be all that it seems."""


_PLAIN = {int, str, type(None)}


def _describe(items: Iterable[Any], key: list[Any], operands: dict[int, Variable]) -> None:
    """Add the structure and the settings of objects to a key, and their arrays to `operands`."""
    for item in items:
        of = type(item)
        if of in _PLAIN:
            key.append(item)
        elif of is tuple or of is list:
            key += of, len(item)
            _describe(item, key, operands)
        elif isinstance(item, Variable):
            key += of, id(item) in operands and [*operands].index(id(item)) + 1
            operands[id(item)] = item
        else:
            detail, children = _parts(of)(item)
            key += of, detail
            _describe(children, key, operands)


@functools.lru_cache(1024)
def _parts(of: type) -> Callable[[Any], tuple[Hashable, Iterable[Any]]]:
    """What gives the settings and the children of an instance. The user's classes have none."""
    if of is dict:
        return lambda item: (tuple(item), item.values())
    if of is float or issubclass(of, np.number):
        return lambda item: (item or repr(item), ())  # 0.0 and -0.0 are equal.
    if of is bool or issubclass(of, type | enum.Enum):
        return lambda item: (item, ())
    if not of.__module__.startswith("jitcore."):
        raise _Unknown
    if issubclass(of, tuple):
        return lambda item: (None, item)
    if of.__dictoffset__:
        return lambda item: (tuple(vars(item)), vars(item).values())
    return lambda item: item._split()[::-1]


def _is_tensor_type(item: Any) -> bool:
    return getattr(item, "_rank", None) is Rank.TENSOR


def traced_once(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function of ours that reads nothing but its arguments, and changes nothing.

    The arrays in the first argument are its parameters. Those in the others have a value for each
    lane, and unless they are tensors, one trace serves every number of lanes. A function with one
    argument may therefore do anything with it.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        key: list[Any] = [function, *kwargs]
        found: dict[int, Variable] = {}
        try:
            _describe((*args[1:], *kwargs.values()), key, found)
            stretchy = len(found) if not any(map(_is_tensor_type, key)) else 0
            _describe(args[:1], key, found)
        except _Unknown:
            return function(*args, **kwargs)

        def body(params: list[Variable]) -> T:
            stand_ins = dict(zip(found, params))
            new = trees.replaced((args, kwargs), lambda x: stand_ins[id(x)], Variable)
            return function(*new[0], **new[1])

        traced = lookup(tuple(key), list(found.values()), body, stretchy)
        return function(*args, **kwargs) if isinstance(traced, str) else traced()

    return call
