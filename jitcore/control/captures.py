"""Captured arrays that a body replaces: `total = total + x`, for a `total` outside its state.

A symbolic body runs once, so Python would count one iteration, in all lanes. Such a variable,
attribute or item joins the state instead, and the body is traced again. After an evaluated body,
the lanes that were off get their old value back.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from jitcore import trees
from jitcore.array.base import ArrayBase
from jitcore.array.kinds import ScalarBase
from jitcore.autodiff.variable import Variable
from jitcore.control.assignments import PARAMETERS, Assignments, address, assigns_nothing
from jitcore.control.bodies import choose, zero_like
from jitcore.control.consistency import Comparison, fit_tensors
from jitcore.control.local import Local
from jitcore.control.parts import Part, is_written, leaves, same_arrays
from jitcore.control.state import Inputs
from jitcore.tracing import regions
from jitcore.tracing.callers import caller
from jitcore.tracing.graph import Outline
from jitcore.trees import Place

_NUMBER = int | float | np.number
_NOTHING: AbstractContextManager[list[object]] = contextlib.nullcontext([])


class Retrace(Exception):
    """A body changed something that was thought to be constant."""


def _is_usable(part: Part) -> bool:
    """Whether it has arrays, and none that an earlier body left behind."""
    values = [leaf.value for leaf in leaves([part])]
    escaped = (x._node.scope and x._node.scope.refusal and not is_written(x) for x in values)
    return bool(values) and not any(escaped)


def _is_symbolic(part: Part) -> bool:
    return any(leaf.value._node.scope is not None for leaf in leaves([part]))


def _widths_combine(parts: Sequence[Part], lanes: int = 1) -> bool:
    return all(
        len({1, lanes, *(leaf.value._node.width for leaf in column)}) <= 2
        for column in zip(*(leaves([part]) for part in parts))
    )


def _sides(place: Place) -> tuple[Part, Part]:
    """What a place held and what it holds. A number that became an array counts as one."""
    old, new = place.value, place.get()
    if isinstance(old, _NUMBER | np.ndarray) and isinstance(new, ArrayBase):
        old = type(new)(old)
    return Part(old, place.label), Part(new, place.label)


def _has_counted(place: Place) -> bool:
    """Whether a number, a NumPy array or a scalar array has been replaced by another value."""
    old, new = place.value, place.get()
    if isinstance(old, np.ndarray | ScalarBase) and type(new) is type(old):
        return np.asarray(old).tobytes() != np.asarray(new).tobytes()
    return isinstance(old, _NUMBER)


def _mask_parameter(mask: Variable | None, old: object, new: object) -> None:
    """Undo a change to an optimizer or a module in the lanes that are off, if it has such lanes."""
    if mask is None or not (isinstance(old, Variable) and isinstance(new, Variable)):
        return
    a, b = old._node, new._node
    if a.width == b.width == mask._node.width and a.dtype is b.dtype:
        new._node = choose(mask, new, old)._node


class Captures:
    """The places that the bodies of one loop or branch have been seen to assign."""

    def __init__(
        self,
        name: str,
        functions: Sequence[object],
        ignored: Collection[str] = (),
        are_blocks: bool = False,
    ) -> None:
        self.name, self.search = name, (functions, ignored, are_blocks)
        self.assigns_nothing = all(assigns_nothing(f, ignored, are_blocks) for f in functions)
        self.places: list[Place] = []  # These are the last entries of the state.
        self.joining: list[tuple[str, object]] = []  # The labels and values that it still lacks.
        # Those that got their first array in a body, with the mask that it ran under.
        self.filled: dict[tuple[int, object], Variable | None] = {}
        self.counters: list[Place] = []  # The values on the host that the latest body has changed.
        self.iterates = False
        self._first: tuple[Outline, list[tuple[Place, object]]] | None = None  # See `compare`.

    def split(self, state: Sequence[object]) -> tuple[Sequence[object], Sequence[object]]:
        count = len(state) - len(self.places)
        return state[:count], state[count:]

    def extend(self, inputs: Inputs, condition: ArrayBase) -> None:
        """Add the places that a body was just seen to assign to the inputs of the next attempt."""
        labels, values = [label for label, _ in self.joining], [x for _, x in self.joining]
        more, self.joining = Inputs(values, labels, condition), []
        self._first = None if labels else self._first
        inputs.parts += more.parts
        inputs.leaves += more.leaves

    def store(self, state: Sequence[object]) -> Sequence[object]:
        """Give the places their final values, and return the rest of the state."""
        if not self.places:
            return state
        own, values = self.split(state)
        for place, value in zip(self.places, values):
            place.set(value)
        return own

    def _snapshot(self) -> Assignments:
        assignments = Assignments(*self.search)
        self.iterates = assignments.iterates
        self.assigns_nothing = not (
            assignments.assigned or assignments.buffers or self.iterates or self.places
        )
        return assignments

    def traced(
        self, values: Sequence[object], is_loop: bool
    ) -> AbstractContextManager[list[object]]:
        """Lend the places to a symbolic body. Afterwards, the list has what it left in them."""
        return _NOTHING if self.assigns_nothing else self._traced(values, is_loop)

    @contextlib.contextmanager
    def _traced(self, values: Sequence[object], is_loop: bool) -> Iterator[list[object]]:
        assignments, results = self._snapshot(), list[object]()
        before = [place.get() for place in self.places]
        try:
            for place, value in zip(self.places, values):
                place.set(value)
            yield results
            results += [place.get() for place in self.places]
        finally:
            for place, value in zip(self.places, before):
                place.set(value)
            earlier, changed = set(self.filled), list(assignments.changed())
            again = [self._take(place, address(place) in earlier, is_loop) for place in changed]
        self.counters = list(filter(_has_counted, changed))
        for label, array, contents in assignments.buffers:
            if array.tobytes() != contents:
                raise RuntimeError(
                    f"{self.name}: the body changes the NumPy array '{label}', which a symbolic "
                    "body does once for all lanes and iterations. Make it a jitcore array, or "
                    "create it in the body"
                )
        if any(again):
            raise Retrace

    def compare(self, results: Sequence[Variable]) -> None:
        """Refuse a loop whose next iteration would have another trace, as a second call shows."""
        if not (self.counters or self.iterates or self._first):
            return
        tokens = [chain.token for chain in regions.stack.frames[-1].touched]
        outline = Outline.of([*(x._node for x in results), *tokens])
        if self._first is None:
            self._first = outline, [(place, place.get()) for place in self.counters]
            raise Retrace
        first, counted = self._first
        if first.ops:  # Which are gone once they have been compared.
            names = ", ".join(f"'{place.label}'" for place, _ in counted) or "an iterator"
            problem = f"{self.name}: the body changes {names}, but Python does not run it for each "
            advice = "iteration. Count in an array, such as UInt32(0)"
            if outline != first or not all(isinstance(x.value, _NUMBER) for x in self.counters):
                raise RuntimeError(problem + advice)
            if self.counters:
                warnings.warn_explicit(problem + advice, RuntimeWarning, *caller())
            first.ops.clear()
        for place, value in counted:
            place.set(value)

    def _take(self, place: Place, known: bool, is_loop: bool) -> bool:
        """Deal with a place that a symbolic body has assigned. Returns whether to trace again."""
        old, new = _sides(place)
        if (
            isinstance(old.source, Local)
            and isinstance(new.source, Local)
            and new.source._is_outer()
        ):
            raise RuntimeError(
                f"{self.name}: the body puts other local memory into '{place.label}', which a "
                "symbolic body would do once for all lanes. Use one memory, and change an offset"
            )
        if same_arrays(old, new) or (address(place) == (id(place.owner), None) and not is_loop):
            return False  # The latter: a case has appended to a list.
        if place.kind is PARAMETERS:
            raise RuntimeError(
                f"{self.name}: the body replaces a parameter of the captured '{place.label}', "
                "which a symbolic body would do once for all lanes. Make it part of the state"
            )
        if known and is_loop and not _is_symbolic(new):
            raise RuntimeError(
                f"{self.name}: the body changes '{place.label}' in every iteration, but it has no "
                "array to start from. Give it one before the loop, such as Float(0)"
            )
        if known and not is_loop:  # Each case gives it its first value.
            initial = trees.map_tree(lambda x: x._like(zero_like(x)), new.build())
        elif (
            known or not _is_usable(old) or (_is_symbolic(new) and not _widths_combine([old, new]))
        ):
            # It may be a cache, or scratch space. A second call tells them from a sum.
            self.filled[address(place)] = None
            return is_loop and bool(leaves([new])) and not _is_symbolic(new)
        else:
            initial = old.source
        place.set(place.value)
        self.places.append(place)
        self.joining.append((place.label, initial))
        return True

    @contextlib.contextmanager
    def masked(self, mask: Variable | None, shape: tuple[int, ...]) -> Iterator[list[object]]:
        """Restrict an evaluated body's assignments to a mask. The list then has their values."""
        assignments, results = self._snapshot(), list[object]()
        yield results
        for place in list(assignments.changed()):
            old, new = _sides(place)
            if not place.can_set:
                _mask_parameter(mask, place.value, place.get())
                continue
            alike = len(leaves([old])) == len(leaves([new]))
            entered = self.filled.pop(address(place), None)
            if not _is_usable(old):
                self.filled[address(place)] = mask
            elif mask is not None and alike and _widths_combine([old, new], mask._node.width):
                Comparison(self.name, ("before the body", "after it"), False).check(old, new)
                for before, after in zip(leaves([old]), leaves([new])):
                    if entered is not None:  # It was no table, and had no value in other lanes.
                        before.value = choose(entered, before.value, zero_like(before.value))
                    after.value = choose(mask, after.value, before.value)
                fit_tensors([new], shape)
                place.set(new.build())
            results.append(place.get())
