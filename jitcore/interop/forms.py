"""Trees taken apart into their arrays and the rest, and put together with other arrays."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, TypeVar

from jitcore.trees import map_tree

Form = object
"""A tree with holes."""

T = TypeVar("T")


class Hole(enum.Enum):
    LEAF = enum.auto()


def flattened(tree: object, kind: type[T]) -> tuple[list[T], Form]:
    """The instances of a type in a tree, and the tree without them."""
    leaves: list[T] = []

    def take(leaf: T) -> Hole:
        leaves.append(leaf)
        return Hole.LEAF

    return leaves, map_tree(take, tree, kind)


def filled(form: Form, leaves: Iterable[object]) -> Any:
    remaining = iter(leaves)
    return map_tree(lambda _: next(remaining), form, Hole)
