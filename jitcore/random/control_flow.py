"""Carrying generators into and out of loops and branches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeGuard
from weakref import WeakSet

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32, advance, resume
from jitcore.tracing import regions
from jitcore.trees import branch

_reused: WeakSet[Generator | PCG32] = WeakSet()
"""Generators that had outlived a kernel on entering a branch, whose results do not show that."""


def is_generator(item: object) -> TypeGuard[Generator | PCG32]:
    return isinstance(item, Generator | PCG32)


def _generators(trees: Sequence[object]) -> Iterator[Generator | PCG32]:
    todo, seen = [*trees], {}
    while todo:
        item = todo.pop()
        if isinstance(item, ArrayBase):
            continue
        if is_generator(item):
            yield item
        elif id(item) not in seen and (level := branch(item, True)):
            seen[id(item)] = item
            todo += level.children


def _state(generator: Generator | PCG32) -> FlatArray:
    return generator.state if isinstance(generator, PCG32) else generator._counter


def move_generators(trees: Sequence[object], condition: ArrayBase) -> bool:
    """Suit generators to the back end and the width of the control flow. False if there is none."""
    for generator in (found := list(_generators(trees))):
        if isinstance(generator, Generator):
            generator._move(condition._backend)
            generator._fit(math.prod(condition.shape))
        if resume(_state(generator)):
            _reused.add(generator)
    return bool(found)


def keep_generators(trees: Sequence[object]) -> None:
    """Treat the state of the generators that leave a loop or a branch like that after a draw."""
    if not regions.is_symbolic():
        for generator in _generators(trees):
            if isinstance(_state(generator), FlatArray):
                advance(_state(generator), lambda same: same, carried=generator in _reused)
