"""Arrays as text. Only the elements that are shown leave the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

from jitcore import trees
from jitcore.array.kinds import Rank, is_tensor
from jitcore.autodiff.variable import Variable
from jitcore.runtime import scheduler
from jitcore.tracing.node import Node
from jitcore.trees import evaluation

LIMIT = 20
"""An axis that is longer than this shows only its ends."""

_ENDS = 3  # The elements that are shown at each end.
_READ_WHOLE = 1 << 14  # Below this, one transfer is cheaper than one for each element.

Column = Callable[[int], complex]
"""The elements of a flat array, by position."""


class Shaped(Protocol):
    """An array of any kind."""

    _rank: ClassVar[Rank]

    @property
    def shape(self) -> tuple[int, ...]: ...


def column(node: Node) -> Column:
    if node.width > _READ_WHOLE:
        return lambda at: scheduler.read(node, at, 1).item()
    values = scheduler.read(node).tolist()
    return lambda at: values[at % len(values)]


def leaves(array: object) -> list[Node]:
    """The flat arrays that make up an array of any kind, in row-major order."""
    if isinstance(array, Variable) and array._node.length:
        array = list(array)  # type: ignore[call-overload]
    return [variable._node for variable in trees.variables(array)]


def layout(array: Shaped) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An array's shape, split into the axes within each flat array and those across them."""
    shape = array.shape[1:] if array._rank is Rank.COMPLEX else array.shape
    return (shape, ()) if is_tensor(array) else (shape[-1:], shape[:-1])


def table(
    columns: Sequence[Column], along: Sequence[int], across: Sequence[int], limit: int, spec: str
) -> str:
    """Nested lists of the columns' elements, each formatted by `spec`.

    Two columns without an axis across them are the parts of complex numbers.
    """
    shape = (*along, *across)
    if len(columns) == 2 and not across:
        real, imag = columns
        columns = [lambda at: complex(real(at), imag(at))]
    if math.prod(min(size, limit) for size in shape) > limit**3:
        limit = 2 * _ENDS

    def show(axis: int, start: int) -> str:
        if axis == len(shape):
            position, which = divmod(start, len(columns))
            value = columns[which](position)
            return format(value, spec or ("g" if isinstance(value, float | complex) else ""))
        size = shape[axis]
        cut = size > max(limit, 2 * _ENDS)
        shown = [*range(_ENDS), *range(size - _ENDS, size)] if cut else range(size)
        items = [show(axis + 1, start * size + i) for i in shown]
        if cut:
            items.insert(_ENDS, f".. {size - 2 * _ENDS} skipped ..")
        separator = ", " if axis == len(shape) - 1 else ",\n" + " " * (axis + 1)
        return f"[{separator.join(items)}]"

    return show(0, 0)


def array_text(array: Shaped, limit: int = LIMIT, spec: str = "") -> str:
    """Evaluate an array of any kind, and list its elements lane by lane."""
    evaluation.eval(array)
    return table([column(node) for node in leaves(array)], *layout(array), limit, spec)
