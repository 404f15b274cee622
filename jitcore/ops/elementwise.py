"""Extending an element-wise function of arrays to trees of them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from jitcore import trees
from jitcore.array.base import ArrayBase, highest_ranked
from jitcore.array.scalars import ScalarArray, compute_with

F = TypeVar("F", bound=Callable[..., object])
_LEAVES = ArrayBase, int, float


def named(function: F, name: str, doc: str) -> F:
    """Give a function that a table has made its name and its docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _holds_own_arrays(sequence: Sequence[object], highest: ArrayBase) -> bool:
    """Whether a list is a tree beside `highest`, rather than elements or components of its kind."""
    found: list[ArrayBase] = []
    trees.map_tree(found.append, list(sequence), ArrayBase)
    return any(array._rank >= highest._rank for array in found)


def aligned_children(
    name: str, operands: Sequence[object]
) -> tuple[trees.Branch, list[tuple[object, ...]]] | None:
    """The top level of the trees among the operands, and the operands for each of its children.

    None if no operand is a tree.
    """
    highest = highest_ranked(operands)
    levels = [None if isinstance(x, _LEAVES) else trees.branch(x) for x in operands]
    branches = [(x, level) for x, level in zip(operands, levels) if level is not None]
    if not any(
        highest is None or not isinstance(x, list | tuple) or _holds_own_arrays(x, highest)
        for x, _ in branches
    ):
        return None
    model, first = branches[0]
    rows = []
    for x, level in zip(operands, levels):
        if level is None:
            rows.append([x] * len(first.children))
        elif isinstance(x, dict) and isinstance(model, dict) and x.keys() == model.keys():
            rows.append([x[key] for key in model])
        elif level.extra == first.extra:
            rows.append(list(level.children))
        else:
            raise ValueError(
                f"{name}: expected trees of one structure, got a {type(model).__name__} of "
                f"{first.extra} and a {type(x).__name__} of {level.extra}"
            )
    return first, list(zip(*rows))


def over_trees(function: F) -> F:
    """Extend a function of arrays and numbers to trees. A leaf beside a tree goes with each child.

    A list of numbers beside an array is no tree, and neither are components beside a nested array.
    A None or a string that all the trees have in one place stays there.
    """

    @functools.wraps(function)
    def mapped(*operands: object, **keywords: object) -> object:
        if keywords:
            operands = inspect.signature(function).bind(*operands, **keywords).args
        for operand in operands:
            if isinstance(operand, _LEAVES):
                continue
            if any(isinstance(x, ScalarArray) for x in operands):
                return compute_with(mapped, *operands)
            if found := aligned_children(mapped.__name__, operands):
                level, columns = found
                return level.join([child(column, operands) for column in columns])
        return function(*operands)

    def child(column: Sequence[object], operands: Sequence[object]) -> object:
        own = [x for x, operand in zip(column, operands) if x is not operand]
        inert = all(isinstance(x, str | None) and x == own[0] for x in own)
        return own[0] if inert else mapped(*column)

    return cast(F, mapped)
