"""Layers side by side."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Self

from jitcore.array.base import ArrayBase
from jitcore.array.tensor import Tensor
from jitcore.coop import CoopVec
from jitcore.nn.layers import Features
from jitcore.nn.module import Module, one_of
from jitcore.ops import shapes
from jitcore.ops.fragments import traced_once
from jitcore.random.generator import Generator


def _concatenated(parts: Sequence[ArrayBase]) -> ArrayBase:
    return CoopVec(*parts) if isinstance(parts[0], CoopVec) else shapes.concat(parts)


def _folded(
    function: Callable[[ArrayBase, ArrayBase], ArrayBase], parts: Sequence[ArrayBase]
) -> ArrayBase:
    if len(sizes := [len(part) for part in parts]) != sizes.count(sizes[0]):
        raise ValueError(f"Composite: expected parts with equally many features, got {sizes}")
    dtype = max((part._dtype for part in parts), key=lambda dtype: dtype.bits)
    return functools.reduce(function, (part._astype(dtype) for part in parts))


_REDUCTIONS: dict[str, Callable[[Sequence[ArrayBase]], ArrayBase]] = {
    "Concatenation": _concatenated,
    "Sum": functools.partial(_folded, operator.add),
    "Product": functools.partial(_folded, operator.mul),
}


class Composite(Module):
    """Layers side by side. Each part is a `range` of the inputs, and the layer that takes them.

    `reduction` joins their results: "Concatenation", or element by element "Sum" or "Product".
    """

    def __init__(self, *parts: tuple[range, Module], reduction: str = "Concatenation") -> None:
        if not parts or not all(isinstance(x, range) and x and x.step == 1 for x, _ in parts):
            raise ValueError(f"Composite: expected parts such as (range(0, 3), layer), got {parts}")
        self.inputs = tuple((inputs.start, inputs.stop) for inputs, _ in parts)
        self.layers = tuple(layer for _, layer in parts)
        self.reduction = one_of(_REDUCTIONS, reduction=reduction)

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        result, widths = copy.copy(self), [stop - start for start, stop in self.inputs]
        result.layers, sizes = zip(*(x._alloc(dtype, n, rng) for x, n in zip(self.layers, widths)))
        is_joined = self.reduction == "Concatenation" and min(sizes) > 0
        return result, sum(sizes) if is_joined else min(sizes)

    @traced_once
    def __call__(self, arg: Features, /) -> Features:
        if not all(start >= 0 and stop <= len(arg) for start, stop in self.inputs):
            raise ValueError(f"Composite: the ranges {self.inputs} exceed the {len(arg)} inputs")
        parts = [layer(arg[a:b]) for (a, b), layer in zip(self.inputs, self.layers)]
        return _REDUCTIONS[self.reduction](parts)  # type: ignore[return-value]

    def __repr__(self) -> str:
        parts = (
            f"({range(*inputs)}, {layer}), " for inputs, layer in zip(self.inputs, self.layers)
        )
        return f"Composite({''.join(parts)}reduction={self.reduction!r})"
