"""Writes to an array that has no name, as in `t[0][1] = 5`.

A slice is a copy, so such a write would vanish with it. It goes to the array that was sliced
instead, or else it is refused. Reference counts tell a temporary from a copy that somebody holds.
A slice knows its source only weakly, and so keeps no value alive.
"""

from __future__ import annotations

import functools
import opcode
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar, cast
from weakref import ref

from jitcore import trees
from jitcore.array.base import ArrayBase, Flat, FlatBase
from jitcore.array.indexing import layout
from jitcore.array.kinds import is_tensor
from jitcore.autodiff.rearranging import viewed
from jitcore.tracing import regions
from jitcore.tracing.node import Node
from jitcore.tracing.views import View

F = TypeVar("F", bound=Callable[..., None])
T = TypeVar("T")

_MAX_STEPS = 8  # Or `x = x[1:]` in a loop would remember every step.
_STORES = {opcode.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")}
_BORROWS = sys.version_info >= (3, 14)  # Python's stack does not count the value of a variable.
_METADATA = "grad", "label"


_Step = tuple["ref[FlatBase]", "ref[Node]", View | None]
"""The array from which another was taken, its value then, and the view if it is no copy."""


def _steps(array: FlatBase) -> tuple[_Step, ...]:
    return getattr(array, "_origin", ())


def taken_from(source: FlatBase, part: Flat, view: View | None = None) -> Flat:
    """`part`, noted as a view of `source` that has none of its elements twice."""
    step = ref(source), ref(source._node), view
    part._origin = step, *_steps(source)[:_MAX_STEPS]  # type: ignore[attr-defined]
    return part


def copied_from(sources: object, copies: T) -> T:
    """`copies`, noted as those of the arrays in another tree."""
    for source, copy in zip(trees.variables(sources), trees.variables(copies)):
        taken_from(cast("FlatBase", source), cast("FlatBase", copy))
    return copies


def _refuse(target: ArrayBase, reason: str) -> None:
    raise TypeError(
        f"this write to a temporary {type(target).__name__} would be lost: {reason}. Write to the "
        "array itself with one subscript, as in t[0, 1] = v, or give the copy a name first"
    )


def _write_back(target: ArrayBase, leaf: FlatBase) -> None:
    """Pass the elements of one of a temporary's arrays on to the nearest source that is alive."""
    views: list[View] = []
    for weak, before, view in _steps(leaf):  # noqa: B007
        views += [view] if view else []
        if (source := weak()) is not None:
            break
    else:
        return _refuse(target, "it is a copy, and no plain slice of an array that is still in use")
    if before() is leaf._node and not views:
        return None
    if before() is not source._node:
        return _refuse(target, "the array that it was taken from has changed since")
    in_body = regions.is_symbolic() or regions.stack.masks
    if leaf._node.scope is regions.WRITTEN or (views and in_body):
        return _refuse(target, "in a loop or a branch, lanes cannot share a slice")
    if not views:
        return source._rebind(leaf)
    index = layout.lanes(source, len(source))
    for view in reversed(views):
        index = viewed(index, view)
    if len(index) != len(leaf):
        return _refuse(target, f"it turns {len(index)} elements into {len(leaf)}")
    return layout.put(source, leaf, index)


def _unnamed(target: Any) -> list[ArrayBase]:
    """The arrays that nothing holds but a temporary: itself, or some of its entries."""
    if isinstance(target, list | tuple):
        alone = [at for at in range(len(target)) if sys.getrefcount(target[at]) <= 2]
        return [array for at in alone for array in _unnamed(target[at])]
    # A tensor may stand for a flat array that somebody else holds.
    shared = is_tensor(target) and sys.getrefcount(target._array) > 2
    return [target] if isinstance(target, ArrayBase) and not shared else []


def _pass_on(targets: list[ArrayBase], needed: bool = True) -> None:
    """Save the writes to temporaries. Unless they are `needed`, only those to slices."""
    for target in targets:
        for leaf in cast("Iterable[FlatBase]", trees.variables(target)):
            if needed or _steps(leaf):
                _write_back(target, leaf)


def _assigns_to_temporary(frame: FrameType, target: object) -> bool:
    if frame.f_code.co_code[frame.f_lasti] not in _STORES:
        return False  # A call, whose stack has handed its references over.
    return not (_BORROWS and id(target) in map(id, frame.f_locals.values()))


def assigns(method: F) -> F:
    """Mark a `__setitem__`, a `__setattr__` or a setter, which Python may call on a temporary."""

    @functools.wraps(method)
    def checked(*args: object) -> None:
        # The tuple, the stack of the statement and `getrefcount` hold a temporary.
        if sys.getrefcount(args[0]) > 3 or not _assigns_to_temporary(sys._getframe(1), args[0]):
            return method(*args)
        targets = [] if isinstance(args[1], str) and args[1] in _METADATA else _unnamed(args[0])
        method(*args)
        return _pass_on(targets)

    return cast(F, checked)


def scatters(position: int) -> Callable[[F], F]:
    """Mark a function that writes to its argument `target`, at this position."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def checked(*args: object, **keywords: object) -> object:
            given: Any = args if len(args) > position else keywords
            key: Any = position if given is args else "target"
            # Only the arguments and `getrefcount` hold a temporary.
            alone = (given is args or key in given) and sys.getrefcount(given[key]) <= 2
            targets = _unnamed(given[key]) if alone else []
            result = function(*args, **keywords)
            _pass_on(targets, needed=result is None)
            return result

        return cast(F, checked)

    return decorate
