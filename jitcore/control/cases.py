"""Tracing the cases of a branch, and merging what they give.

Each case is a region of its own. One that is always entered surrounds them all, so that they share
a width, a kernel and their writes, and an exception undoes them all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.array.base import ArrayBase
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives, region_tracing
from jitcore.autodiff.variable import Variable
from jitcore.control import bodies
from jitcore.control.bodies import Observer, zero_like
from jitcore.control.captures import Captures, Retrace
from jitcore.control.consistency import Comparison, fit_tensors
from jitcore.control.parts import (
    UNBOUND,
    Part,
    identity,
    is_written,
    leaves,
    same,
)
from jitcore.control.state import Copy, Inputs, finish
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import innermost_scope

UNDEFINED = object()
"""An output for which a case leaves the choice to the others."""

Labelled = list[tuple[str, object]]


class Case(NamedTuple):
    """A function from the inputs to labelled outputs, and the lanes that call it."""

    name: str
    mask: Variable
    function: Callable[..., Labelled]


def per_lane(parts: Sequence[Part]) -> list[Part]:
    """The arrays that are no tensor's storage."""
    tensors = [part for root in parts for part in root.walk() if isinstance(part.source, Tensor)]
    stored = set(leaves(tensors))
    return [leaf for leaf in leaves(parts) if leaf not in stored]


def _guarded(enter: Variable, body: Callable[[], list[Part]]) -> list[Part]:
    """Trace `body` in a region. What it computes there is zero in the lanes that do not enter."""
    defaults: list[Variable] = []
    parts: list[Part] = []
    exported: dict[tuple[int, int], list[Part]] = {}

    def traced(_: list[Variable]) -> tuple[list[Variable], None]:
        parts.extend(body())
        inside = regions.stack.frames[-1].scope.scope
        for leaf in leaves(parts):
            if leaf.value._node.scope is inside:
                exported.setdefault(identity(leaf.value), []).append(leaf)
        values = [group[0].value for group in exported.values()]
        defaults.extend(map(zero_like, values))
        return values, None

    for result, group in zip(region_tracing.region(enter, defaults, traced), exported.values()):
        for leaf in group:
            leaf.value = result
    return parts


@dataclass
class Branch:
    """Cases with disjoint masks. Each lane keeps the outputs of its own.

    An output that is UNBOUND in any case is UNBOUND afterwards.
    """

    name: str
    inputs: Inputs
    strict: bool
    condition: ArrayBase  # Or the index.
    captures: Captures
    passed: set[Part] = field(default_factory=set)  # Outputs that are an input, not assigned to.

    def either(
        self,
        functions: Sequence[Callable[..., Labelled]],
        names: tuple[str, str],
        evaluated: bool,
    ) -> Sequence[object]:
        """The outputs of the first function where the condition holds, and else of the second."""
        mask = bodies.as_mask(self.name, self.condition)
        cases = list(map(Case, names, (mask, primitives.elementwise(Op.NOT, mask)), functions))
        with self.inputs.exclusive(evaluated):
            return self.finish(self.run(cases, evaluated))

    def run(self, cases: list[Case], evaluated: bool) -> list[Part]:
        if evaluated:
            with regions.tallied():
                return self._merge(cases, [self._evaluate(case) for case in cases])

        def trace() -> list[Part]:
            enters = [bodies.within_masks(case.mask) for case in cases]
            traces = [functools.partial(self._trace, case) for case in cases]
            return self._merge(cases, list(map(_guarded, enters, traces)))

        always = primitives.literal(cases[0].mask._node.device, VarType.Bool, True)
        while True:
            with contextlib.suppress(Retrace), self.inputs.undoing_on_error():
                return _guarded(always, trace)
            self.captures.extend(self.inputs, self.condition)

    def finish(self, outputs: list[Part]) -> Sequence[object]:
        """The trees that the outputs of `run` describe."""
        fit_tensors(outputs, self.condition.shape)
        return self.captures.store(finish(outputs))

    def _traced_call(self, case: Case, copy: Copy) -> Labelled:
        args, lent = self.captures.split(copy.trees)
        with self.captures.traced(lent, is_loop=False) as assigned:
            outputs = case.function(*args)
        for place, value in zip(self.captures.places, assigned):
            outputs.append((place.label, value))
        return outputs

    def _evaluated_call(self, case: Case, copy: Copy) -> Labelled:
        with self.captures.masked(case.mask, self.condition.shape):
            outputs = case.function(*copy.trees)
        bodies.settle_writes(self.name, case.mask._node.width)
        return outputs

    def _snapshots(self, outputs: Labelled, copy: Copy, observer: Observer) -> list[Part]:
        parts = [copy.snapshot(tree, label) for label, tree in outputs]
        observer.ignore(leaf.source for leaf in leaves(parts))
        unassigned = {
            copy.origins[id(variable)]
            for variable in copy.variables
            if same(variable, observer.unassigned(variable))
        }
        self.passed.update(leaf for leaf in leaves(parts) if leaf.origin in unassigned)
        return parts

    def _evaluate(self, case: Case) -> list[Part]:
        copy = self.inputs.copy([leaf.value for leaf in self.inputs.leaves])
        with regions.masked(case.mask._node), Observer(self.name, copy, case.mask) as observer:
            parts = self._snapshots(self._evaluated_call(case, copy), copy, observer)
        for variable in copy.variables:
            copy.hand_back(variable, observer.unassigned(variable))
        self.inputs.refresh()  # The case may have written to one that it had captured.
        return parts

    def _trace(self, case: Case) -> list[Part]:
        lanes, given = case.mask._node.width, self.inputs.leaves
        # What is computed from a pinned array stays inside. A table must remain an outer value.
        pins = {
            leaf: primitives.pin(leaf.value)
            for leaf in per_lane(self.inputs.parts)
            if not is_written(leaf.value)
            and (leaf.value._node.scope is not None or leaf.value._node.width == lanes != 1)
        }
        unpinned = {identity(pin): leaf.value for leaf, pin in pins.items()}
        copy = self.inputs.copy([pins.get(leaf, leaf.value) for leaf in given])
        with Observer(self.name, copy) as observer:
            parts = self._snapshots(self._traced_call(case, copy), copy, observer)
        for leaf in leaves(parts):
            node = leaf.value._node
            leaf.value = unpinned.get(identity(leaf.value), leaf.value)
            if not is_written(leaf.value):
                innermost_scope((node,))  # Refuses a value that has escaped from a closed region.
        self.inputs.refresh()
        return parts

    def _merge(self, cases: list[Case], outputs: list[list[Part]]) -> list[Part]:
        merged = []
        for parts in zip(*outputs):
            given = zip(cases, parts)
            defined = [(case, part) for case, part in given if part.source is not UNDEFINED]
            unbound = [part for part in parts if part.source is UNBOUND]
            merged.append(unbound[0] if unbound else self._merge_output(defined))
        return merged

    def _merge_output(self, given: list[tuple[Case, Part]]) -> Part:
        (first, result), *others = given
        checks = [
            Comparison(self.name, (f"in {first.name}", f"in {case.name}"), self.strict)
            for case, _ in others
        ]
        for comparison, (_, part) in zip(checks, others):
            comparison.check(result, part)
        for part, *rest in zip(*[root.walk() for _, root in given]):
            if any(other.origin is not part.origin for other in rest):
                part.origin = None
            if not part.is_variable:
                if part.level is None and rest:
                    part.source = rest[-1].source
            elif part.origin is not None and self.passed.issuperset([part, *rest]):
                part.value = part.origin.value
            else:
                for comparison, (case, _), other in zip(checks, others, rest):
                    if not same(part.value, other.value):
                        lanes = case.mask._node.width
                        comparison.check_widths(part.path, part.value, other.value, lanes)
                        part.value = bodies.choose(case.mask, other.value, part.value)
        return result
