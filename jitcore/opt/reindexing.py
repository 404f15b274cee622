"""Choosing the rows of a parameter, and of all that an optimizer keeps for it."""

from __future__ import annotations

from typing import NamedTuple, TypeVar, cast

import numpy as np

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Index
from jitcore.array.tensor import Tensor, shaped
from jitcore.opt.parameter import Parameter
from jitcore.opt.state import Rate, aligned, combined, elements, shaped_like
from jitcore.trees import map_tree, variables

T = TypeVar("T")


class Rows(NamedTuple):
    """The new arrays of a parameter. All but `value` have the form that `elements` gives."""

    value: ArrayBase
    master: ArrayBase | None
    moments: dict[str, ArrayBase]
    gradient: ArrayBase | None
    rate: ArrayBase | None

    def apply(self, parameter: Parameter) -> None:
        parameter.master, parameter.moments = self.master, self.moments
        parameter.is_stepping = True  # The old value's gradient has been dealt with.
        parameter.track(self.value)
        if self.rate is not None:
            parameter.rate = Rate.of(self.rate)
        if self.gradient is not None:
            derivatives.set_grad(self.value, shaped_like(self.value, self.gradient))


def chosen_rows(tree: T, value: ArrayBase, index: Index) -> T:
    """Some rows of the arrays in a tree, which have the form of `elements(value)`."""
    if isinstance(value, Tensor):
        return map_tree(lambda x: shaped(x, value.shape)[index].array, tree, FlatArray)
    return map_tree(lambda x: x[index], tree, FlatArray)


def reindexed(key: str, parameter: Parameter, index: Index) -> Rows:
    old = derivatives.detach(parameter.value)
    if not isinstance(index, slice) and np.ndim(index) != 1:
        raise TypeError(f"reindex: expected an array of indices or a mask, got {index}")
    value = cast(ArrayBase, old[index] if isinstance(old, Tensor) else chosen_rows(old, old, index))
    if 0 in value.shape:
        raise ValueError(f"reindex: {key!r} would have no row left")
    gradient = rate = None
    if parameter.has_gradient():
        gradient = combined(
            [elements(derivatives.wide_grad(x)) for x in variables(parameter.value)]
        )
    if parameter.rate is not None:
        rate = aligned("learning rate", parameter.rate.value, key, old)
    rate = rate if rate is not None and rate.shape[-1] > 1 else None
    return Rows(
        value, *chosen_rows((parameter.master, parameter.moments, gradient, rate), old, index)
    )
