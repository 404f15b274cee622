"""What an optimizer keeps from step to step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase, VarState, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import layout
from jitcore.array.nested.vectors import ArrayX
from jitcore.array.protocols import PickledObject
from jitcore.array.tensor import Tensor
from jitcore.ir.dtypes import VarType
from jitcore.ops import creation
from jitcore.ops.fragments import traced_once
from jitcore.opt.schedules import Schedule
from jitcore.runtime import commands
from jitcore.trees import evaluation, map_tree, variables


class Stateful(PickledObject):
    """An object that is a tree of its attributes, but for those that no copy has."""

    _transient: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "learning_rate":
            raise AttributeError("learning_rate is a method. Call set_learning_rate, or assign lr")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in self._transient}

    def _settings(self) -> Self:
        """A copy that has the public attributes alone, which is all that the arithmetic reads."""
        result = object.__new__(type(self))
        vars(result).update([item for item in vars(self).items() if item[0][0] != "_"])
        return result

    def _split(self) -> tuple[Sequence[object], object]:
        state = self.__getstate__()
        return list(state.values()), tuple(state)

    @classmethod
    def _join(cls, children: Sequence[object], names: Iterable[str]) -> Self:
        result = object.__new__(cls)
        vars(result).update(zip(names, children))
        return result


def not_negative(name: str, value: float) -> float:
    if not value >= 0:
        raise ValueError(f"expected {name} >= 0, got {value}")
    return value


def fraction(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"expected 0 <= {name} < 1, got {value}")
    return value


def flat_arrays(value: object) -> list[FlatArray]:
    return cast("list[FlatArray]", list(variables(value)))


def combined(leaves: Sequence[ArrayBase]) -> ArrayBase:
    first = leaves[0]
    return first if len(leaves) == 1 else array_type(ArrayX, first._dtype, first._backend)(leaves)


def elements(value: ArrayBase) -> ArrayBase:
    """An array of any kind as one without axes or an algebra of its own: flat, or an ArrayX."""
    if isinstance(value, FlatArray):
        return value._of(value._node)
    return combined(flat_arrays(derivatives.detach(value)))


def element_shape(value: ArrayBase) -> tuple[int, ...]:
    """The shape of `elements(value)`."""
    first, *others = variables(value)
    return (len(others) + 1, first._node.width) if others else (first._node.width,)


def shaped_like(like: ArrayBase, source: ArrayBase) -> ArrayBase:
    """The inverse of `elements`, in the type of `like`."""
    if isinstance(like, FlatArray):
        return type(like)(source)
    leaves = variables(source)
    return map_tree(lambda leaf: type(leaf)(next(leaves)), like)


def as_array(value: object, like: ArrayBase) -> Any:
    """A list or a NumPy array as a flat array or a tensor, on the back end of another array."""
    if not isinstance(value, list | tuple | np.ndarray):
        return value
    value = np.asarray(value)
    dtype = VarType.Bool if value.dtype == bool else VarType.Float64
    kind: type[ArrayBase] = array_type(
        FlatArray if value.ndim < 2 else Tensor, dtype, like._backend
    )
    return kind(value)


def aligned(what: str, given: object, name: str, value: ArrayBase) -> Any:
    """A mask or a factor for a parameter, in the form that `elements` gives, or of width 1."""
    if isinstance(given, FlatArray) and given._node.width == 1:
        return given._of(given._node)
    given = as_array(given, value)
    if not isinstance(given, ArrayBase):
        return given
    ours, theirs = value.shape, given.shape
    if isinstance(given, Tensor):
        while len(theirs) > len(ours) and theirs[-1] == 1:  # A column, for the rows of a vector.
            theirs = theirs[:-1]
        if math.prod(theirs) == 1:
            return elements(given)
        if layout.broadcasts_to(theirs, ours):
            flat = layout.stretched(cast(FlatArray, elements(given)), theirs, ours)
            width = element_shape(value)[-1]
            parts = [flat[at : at + width] for at in range(0, len(flat), width)]
            return flat if len(flat) == width else combined(parts)
    else:
        own, (*outer, width) = elements(given), element_shape(value)
        if own.shape[-1] in (1, width) and own.shape[:-1] in ((), tuple(outer)):
            return own
    raise ValueError(
        f"step: parameter {name!r} has the shape {ours}, which a {what} of shape {given.shape} "
        "does not fit. Give one value, one for each element, or a tensor that broadcasts to it"
    )


@traced_once
def _following(job: tuple[Schedule, ArrayBase]) -> tuple[ArrayBase, ArrayBase]:
    schedule, count = job
    return count + 1, type(count)(schedule(count + 1))


@dataclass(eq=False)
class Rate(PickledObject):
    """A learning rate. In an array it is data, to the compiler and to `freeze` alike."""

    value: Any
    is_number: bool
    schedule: Schedule | None = None
    count: Any = None  # The steps that have been taken along the schedule.

    @classmethod
    def of(cls, value: object, count: float = 0) -> Rate:
        if isinstance(value, Schedule):
            return cls(float(value(count)), True, value, count)
        if not isinstance(value, ArrayBase):
            if not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0:
                raise TypeError(
                    f"a learning rate is a number, a schedule or an array, got {value!r}"
                )
            return cls(float(value), True)
        array = derivatives.detach(value) if isinstance(value, Tensor) else elements(value)
        if getattr(array, "state", None) is VarState.Literal:
            evaluation.make_opaque(array)
        return cls(array, False)

    def store(self, like: ArrayBase) -> None:
        """Put a number on the back end of an array."""
        if isinstance(self.value, float):
            kind = array_type(FlatArray, VarType.Float64, like._backend)
            self.value = creation.opaque(kind, self.value)
            self.count = self.schedule and creation.opaque(kind, self.count)

    def advance(self) -> None:
        """Go on to the next step's rate."""
        if self.schedule:
            self.count, self.value = _following((self.schedule, self.count))

    def given(self) -> ArrayBase | float:
        if not self.is_number:
            given: ArrayBase | float = self.value
            return given
        commands.forgo_replay("it reads a learning rate as a number. Set the rate as an array")
        return float(self.value)
