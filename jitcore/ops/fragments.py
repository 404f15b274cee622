"""Calling pure functions of trees through a trace that is made once for each signature."""

from __future__ import annotations

import enum
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jitcore import trees
from jitcore.array.kinds import Rank
from jitcore.autodiff import calls, outlining, tape
from jitcore.autodiff.memo import Memo
from jitcore.autodiff.variable import Variable
from jitcore.runtime import scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import flags
from jitcore.tracing.node import LOAD
from jitcore.tracing.templates import ANY_WIDTH

P = ParamSpec("P")
T = TypeVar("T")

Body = Callable[[list[Variable]], object]
"""Runs a function with these variables in the places of its operands, and returns its result."""


_type_of = operator.attrgetter("device", "dtype", "length")
_Builder = Callable[[list[Variable]], object]


class Operands:
    """The arrays of a call. Calls with equal `signature`s differ only in what those hold.

    The first `per_lane` have a value for each lane, and the function does not ask how many lanes
    there are. The signature is None if they do not agree on that.
    """

    __slots__ = ("arrays", "lanes", "nodes", "signature", "widths")

    def __init__(self, arrays: Sequence[Variable], per_lane: int = 0) -> None:
        self.arrays, self.lanes = arrays, 1
        self.signature: tuple[object, ...] | None = None
        self.nodes = nodes = [array._node for array in arrays]
        if not nodes or flags.debug:  # A fault has to name the line of this very call.
            return
        if (mask := calls.active_lanes(nodes[0])) is not None:
            if any(node.scope is regions.WRITTEN for node in nodes):  # Reads must join the writes.
                return
            nodes.append(mask)
        self.widths = widths = [node.width for node in nodes]
        if per_lane:
            self.lanes, *others = {*widths[:per_lane], *widths[len(arrays) :]} - {1} or {1}
            if others or not self.lanes:
                return
            widths[:per_lane] = [ANY_WIDTH] * per_lane
            widths[len(arrays) :] = [ANY_WIDTH] * (mask is not None)
        states = [array._vertex and calls.tracking(array) for array in arrays]
        settings = (
            flags.traced,
            tape.is_recording(),
            mask and (regions.is_symbolic(), calls.is_only_symbolic()),
        )
        self.signature = (*settings, *map(_type_of, nodes), *widths, *states)


class Trace:
    """What `body` does to operands of one signature: its result, and its changes to them."""

    def __init__(self, body: Body, operands: Operands) -> None:
        def flat(params: list[Variable]) -> list[Variable]:
            before = [(param._node, param._vertex) for param in params]
            result = body(params)
            found = {id(param): (i, param) for i, param in enumerate(params)}
            self._build = _builder(result, found)
            new = [array for _, array in found.values()][len(params) :]
            self._kinds = [*map(type, new), *[Variable] * len(params)]
            self._changed = [i for i, x in enumerate(params) if (x._node, x._vertex) != before[i]]
            return [*new, *(params[i] for i in self._changed)]

        self.function = calls.trace(flat, operands.arrays, operands.widths)

    def __call__(self, operands: Operands) -> Any:
        arrays = operands.arrays
        sources = map(tape.vertex_of, arrays)
        values, _ = self.function(operands.nodes, sources, operands.lanes, self._kinds)
        for position, value in zip(self._changed, values[len(values) - len(self._changed) :]):
            if arrays[position]._node.op is LOAD and value._node.scope is None:
                scheduler.schedule(value._node)  # A generator's state, say, stays in memory.
            arrays[position]._rebind(value)
        return self._build([*arrays, *values])


def _builder(tree: object, found: dict[int, tuple[int, Variable]]) -> _Builder:
    """What makes a tree like this one from a list of arrays, whose places it adds to `found`."""
    if isinstance(tree, Variable):
        return operator.itemgetter(found.setdefault(id(tree), (len(found), tree))[0])
    if (level := trees.branch(tree)) is not None:
        join, builders = level.join, [_builder(child, found) for child in level.children]
        return lambda arrays: join([build(arrays) for build in builders])
    if not isinstance(tree, numbers.Number | str | type | enum.Enum | None):
        raise calls.Untraceable(f"it returns a {type(tree).__name__}")
    return lambda _: tree


_traces: Memo[Trace] = Memo()  # Of our own functions.


def forget() -> None:
    """Drop the traces of our own functions, and of all derivatives."""
    _traces.clear()
    outlining.functions.clear()


class _Unknown(Exception):
    """An object might not be all that it seems."""


_PLAIN = {int, str, type(None)}
_MAX_ITEMS = 1 << 17  # More of them are taken for a cycle.


def _describe(items: list[Any], key: list[object], operands: dict[int, Variable]) -> None:
    """Add the structure and the settings of objects to a key, and their arrays to `operands`."""
    for item in itertools.islice(items, _MAX_ITEMS):  # Which grow on the way.
        of: type = type(item)
        if of in _PLAIN:
            key.append(item)
        elif of is tuple or of is list:
            key += of, len(item)
            items += item
        elif of is bool or of is float:
            key += of, item or repr(item)  # 0.0 and -0.0 are equal.
        elif isinstance(item, Variable):
            key += of, id(item) in operands and [*operands].index(id(item)) + 1
            operands[id(item)] = item
        else:
            detail, children = _parts(of)(item)
            key += of, detail
            items += children
    if len(items) > _MAX_ITEMS:
        raise _Unknown


@functools.lru_cache(1024)
def _parts(of: type) -> Callable[[Any], tuple[Hashable, Iterable[object]]]:
    """What gives the settings and the children of an instance. The user's classes have none."""
    if of is dict:
        return lambda item: (tuple(item), item.values())
    if issubclass(of, np.number):
        return lambda item: (item.tobytes(), ())
    if issubclass(of, type | enum.Enum):
        return lambda item: (item, ())
    if not of.__module__.startswith("jitcore."):
        raise _Unknown
    if issubclass(of, tuple):
        return lambda item: (None, item)
    if of.__dictoffset__:
        return lambda item: ((*item.__dict__,), item.__dict__.values())
    if not hasattr(of, "_split"):
        raise _Unknown
    return lambda item: item._split()[::-1]


def _is_tensor_type(item: object) -> bool:
    return getattr(item, "_rank", None) is Rank.TENSOR


def _attempt(body: Body, operands: Operands) -> Trace | None:
    try:
        return Trace(body, operands)
    except Exception:  # If it is the user's mistake, the plain call raises it.
        return None


def traced_once(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function of ours that reads nothing but its arguments, and changes nothing.

    The arrays in the first argument are its parameters. Those in the others have a value for each
    lane, and unless they are tensors, one trace serves every number of lanes. A function with one
    argument may therefore do anything with it.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if calls.is_tracing():
            return function(*args, **kwargs)
        key: list[object] = [function, len(args), *kwargs]
        found: dict[int, Variable] = {}
        try:
            if len(args) > 1 or kwargs:
                _describe([*args[1:], *kwargs.values()], key, found)
            per_lane = len(found) if found and not any(map(_is_tensor_type, key)) else 0
            _describe([*args[:1]], key, found)
        except _Unknown:
            return function(*args, **kwargs)

        operands = Operands(list(found.values()), per_lane)
        if operands.signature is None:
            return function(*args, **kwargs)

        def body(params: list[Variable]) -> T:
            stand_ins = dict(zip(found, params))
            new = trees.replaced((args, kwargs), lambda x: stand_ins[id(x)], Variable)
            return function(*new[0], **new[1])

        family = function, len(key)
        trace = _traces.get((*key, operands.signature), family, lambda: _attempt(body, operands))
        return function(*args, **kwargs) if trace is None else trace(operands)

    return call
