"""Checking that iterations, or the cases of a branch, agree on everything but values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.kinds import ScalarBase, is_tensor
from jitcore.autodiff.variable import Variable
from jitcore.control.parts import (
    Part,
    is_memory,
    leaves,
    same,
)


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if is_memory(a):
        (first, extra), (second, other_extra) = a._split(), b._split()
        return extra == other_extra and all(map(same, first, second))
    if isinstance(a, np.ndarray | ScalarBase):
        return np.array_equal(np.asarray(a), b)
    return (a == b) is True or (isinstance(a, np.generic) and bool(a == b))


def _reshape(tensor: Part, shape: tuple[int, ...]) -> None:
    assert tensor.level is not None
    kind = type(tensor.source)
    tensor.level = tensor.level._replace(extra=shape, join=lambda new: kind._join(new, shape))


def fit_tensors(roots: Sequence[Part], condition: tuple[int, ...]) -> None:
    """Give each tensor whose one element has become many the shape of the lanes.

    That is the shape of the condition, or else of another tensor with as many elements.
    """
    tensors = []
    for root in roots:
        for part in root.walk() if root.children else ():
            if part.level is not None and is_tensor(part.source):
                tensors.append((part, part.level.extra))
    for tensor, own in tensors:
        width = tensor.children[0].value._node.width
        if width != 1 == math.prod(own):
            shapes = condition, *(shape for _, shape in tensors), (width,)
            _reshape(tensor, next(shape for shape in shapes if math.prod(shape) == width))


class Comparison:
    """Checks that two trees differ only in the values of their arrays."""

    def __init__(self, name: str, sides: tuple[str, str], strict: bool) -> None:
        self.name, self.sides, self.strict = name, sides, strict

    def fail(self, path: str, first: str, second: str, advice: str) -> NoReturn:
        raise RuntimeError(
            f"{self.name}: '{path}' {first} {self.sides[0]}, but {second} {self.sides[1]}. {advice}"
        )

    def check(self, a: Part, b: Part) -> None:
        """Raise unless they match. The entries of `b`'s dicts take the order of `a`'s."""
        kinds = type(a.source), type(b.source)
        if kinds[0] is not kinds[1]:
            if not self.strict and not leaves([a, b]) and a.level is None and b.level is None:
                return
            first, second = (f"has type {kind.__name__}" for kind in kinds)
            if first == second:
                first, second = (f"has type {k.__module__}.{k.__qualname__}" for k in kinds)
            self.fail(a.path, first, second, "Give it one type on both sides, such as Float(0)")
        if a.is_variable:
            self._check_vectors(a, b)
        elif a.level is not None and b.level is not None:
            self._check_structure(a, b)
            for pair in zip(a.children, b.children):
                self.check(*pair)
        elif is_memory(a.source) and not _equal(a.source, b.source):
            advice = "All lanes share its memory: use it inside, and carry the result instead"
            self.fail(a.path, f"is one {kinds[0].__name__}", "is another", advice)
        elif a.level is not b.level or (self.strict and not _equal(a.source, b.source)):
            advice = (
                "A Python value cannot differ from lane to lane: make it an array, such as "
                "Float(0), or pass strict=False if it does not matter"
            )
            self.fail(a.path, f"is {a.source!r}", f"is {b.source!r}", advice)

    def _check_vectors(self, a: Part, b: Part) -> None:
        nodes = a.value._node, b.value._node
        if (nodes[0].dtype, nodes[0].length) != (nodes[1].dtype, nodes[1].length):
            first, second = (f"has {n.length} {n.dtype.name} elements" for n in nodes)
            self.fail(a.path, first, second, "A cooperative vector keeps its length and type")

    def _check_structure(self, a: Part, b: Part) -> None:
        assert a.level is not None and b.level is not None
        extras = a.level.extra, b.level.extra
        if isinstance(a.source, dict) and set(extras[0]) == set(extras[1]):
            by_key = dict(zip(extras[1], b.children))
            b.children, b.level = [by_key[key] for key in extras[0]], a.level
            return
        if isinstance(a.source, dict):
            first, second = (f"has the keys {list(keys)}" for keys in extras)
        elif extras[0] != extras[1] and not (a.is_sealed or isinstance(a.source, tuple | list)):
            first, second = (f"has the attributes {list(names)}" for names in extras)
        elif len(a.children) != len(b.children):
            first, second = (f"has length {len(part.children)}" for part in (a, b))
        elif extras[0] == extras[1]:
            return
        elif is_tensor(a.source) and 1 in map(math.prod, extras):
            for part in a, b:  # One element widens, as an array of width 1 does.
                _reshape(part, max(extras, key=lambda shape: (math.prod(shape) != 1, len(shape))))
            return
        elif isinstance(a.source, ArrayBase):
            first, second = (f"has shape {shape}" for shape in extras)
        else:
            first, second = (f"is laid out as {extra}" for extra in extras)
        self.fail(a.path, first, second, "Its structure has to stay the same")

    def check_widths(self, path: str, a: Variable, b: Variable, lanes: int) -> None:
        """Raise unless each of `lanes` lanes can choose between two values."""
        widths = a._node.width, b._node.width
        if len({lanes, *widths} - {1}) > 1:
            advice = "Its width must be 1 or the number of lanes"
            advice += "" if lanes == 1 else f", which is {lanes}"
            self.fail(path, f"has width {widths[0]}", f"has width {widths[1]}", advice)
