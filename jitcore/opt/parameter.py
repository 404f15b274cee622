"""One array that an optimizer moves, with its momentum and the modules that compute with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, ref

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.protocols import PickledObject
from jitcore.autodiff import tape
from jitcore.autodiff.tape import Handle, Mark
from jitcore.ops.mathematics import select
from jitcore.opt.state import Rate, combined, elements, flat_arrays
from jitcore.parameters import links
from jitcore.parameters.links import Link
from jitcore.tracing.node import Node
from jitcore.trees import variables

_REMEMBERED = 4  # Earlier values, of those that somebody still holds.
_Mark = tuple[ref[Handle], ref[Node] | None]
_earlier: WeakKeyDictionary[Handle, list[_Mark]] = WeakKeyDictionary()
"""What came before each value. In a parameter, it would make frozen functions record anew."""


class Arrays(NamedTuple):
    """What a step replaces. All but `value` have the form that `elements` gives."""

    value: ArrayBase  # What users compute with. It collects the gradient.
    master: ArrayBase | None  # A 16-bit value before it was rounded, or None.
    moments: dict[str, ArrayBase]  # As wide as the value.
    clocks: dict[str, ArrayBase]  # Of width 1.


def precise(value: ArrayBase, master: ArrayBase | None) -> ArrayBase:
    """The elements of a value in float32 or better."""
    plain = elements(value)
    widened = plain._astype(plain._dtype.wide)
    if master is None:
        return widened
    # A projection, such as a clip, must not round the elements that it leaves alone.
    kept: ArrayBase = select(type(plain)(master) == plain, master, widened)
    return kept


def _mark(handle: Handle) -> _Mark:
    grad = handle.vertex and handle.vertex.grad
    return ref(handle), ref(grad) if grad else None


def _has_gradient(tree: object) -> bool:
    return any(vertex and vertex.grad for vertex in links.vertices(tree))


@dataclass(eq=False)
class Parameter(PickledObject):
    """The `Arrays`, and what goes with them. A copy as a tree is linked to no module."""

    value: ArrayBase
    master: ArrayBase | None
    moments: dict[str, ArrayBase]
    clocks: dict[str, ArrayBase]
    rate: Rate | None = None
    leaves: tuple[
        FlatArray, ...
    ] = ()  # The flat arrays of `value`, as they were when tracking began.
    links: tuple[Link, ...] = ()
    displaced: tuple[FlatArray, ...] = ()  # Earlier leaves, whose gradient no step has used.
    is_stepping: bool = False  # From `gradient()` until the next value comes.
    is_rounded: bool = False  # Whether the value is known to be the master, rounded.

    def _split(self) -> tuple[Sequence[object], object]:
        return (*self.arrays(), self.rate, self.leaves), None

    @classmethod
    def _join(cls, children: Sequence[Any], extra: object) -> Self:
        return cls(*children)

    def arrays(self) -> Arrays:
        return Arrays(self.value, self.master, self.moments, self.clocks)

    def track(self, value: ArrayBase) -> None:
        """Take over an array without a derivative, as the value whose gradient is wanted."""
        with tape.seeing(tape.EVERYTHING):
            for leaf in variables(value):
                tape.enable(leaf)
        self.hold(value)

    def hold(self, value: ArrayBase) -> None:
        """Take over an array as it is."""
        earlier = self._retired()
        unused = () if self.is_stepping else (self.leaves, self.displaced)
        old = next(filter(_has_gradient, unused), ())
        self.value, self.leaves = value, tuple([leaf._like(leaf) for leaf in flat_arrays(value)])
        fits = old and [*map(len, old)] == [*map(len, self.leaves)]
        self.displaced, self.is_stepping = old if fits else (), False
        self.is_rounded = False
        if (handle := self.leaves[0]._vertex) is not None:
            _earlier[handle] = earlier
        if links.lent:
            links.lent.difference_update(self.links)
        self.hand_out()

    def follow(self, original: ArrayBase) -> None:
        """Count the array that the value was copied from among its earlier ones."""
        if links.is_leaf(original):
            _earlier[self.leaves[0]._vertex] = [_mark(x._vertex) for x in variables(original)]

    def hand_out(self) -> None:
        for link in self.links:
            link.set(self.value)

    def replacement(self) -> ArrayBase | None:
        """The array that a module was given in place of the value, or None."""
        for link in self.links:
            if (found := link.get()) is self.value:
                continue
            if not (isinstance(found, ArrayBase) and found._dtype.is_float):  # It was removed.
                self.links = tuple(other for other in self.links if other is not link)
            elif not links.stands_in(link, found):
                return found
        return None

    def is_tracked(self) -> bool:
        """Whether the value collects a gradient, which it does until `disable_grad`."""
        return any(links.vertices(self.value))

    def is_edited(self) -> bool:
        """Whether `value` was changed in place, or merged from the sides of a branch or a loop.

        Gradients would then pass through it, not stay.
        """
        for now, before in zip(variables(self.value), self.leaves):
            vertex = tape.vertex_of(now)
            is_new = now._node is not before._node and now._vertex is not before._vertex
            # In a symbolic body, it only stands in for the parameter.
            if now._node.scope is None and (is_new or (vertex and vertex.op is not Mark.LEAF)):
                return True
        return False

    def gradient(self) -> ArrayBase:
        """The gradient for a step: the earlier value's, if it was assigned after `backward`."""
        self.is_stepping = True
        source = self.displaced if self.displaced and not self.has_gradient() else self.value
        return combined([elements(derivatives.wide_grad(leaf)) for leaf in variables(source)])

    def has_gradient(self) -> bool:
        return _has_gradient(self.value)

    def _marks(self) -> list[_Mark]:
        handle = self.leaves[0]._vertex if self.leaves else None
        return [] if handle is None else _earlier.get(handle, [])

    def _retired(self) -> list[_Mark]:
        """The value and those before it, with the gradients that they have so far."""
        handles: list[Handle | None] = [weak() for weak, _ in self._marks()]
        alive = [h for h in (*handles, *(leaf._vertex for leaf in self.leaves)) if h and h.vertex]
        return list(map(_mark, alive[-_REMEMBERED * len(self.leaves) :]))

    def is_bypassed(self) -> bool:
        """Whether the value has no gradient, while an earlier one has got a new one."""
        if self.has_gradient() or not self.is_tracked():
            return False
        for weak, seen in self._marks():
            vertex = handle.vertex if (handle := weak()) else None
            if vertex and vertex.grad is not None and vertex.grad is not (seen and seen()):
                return True
        return False
