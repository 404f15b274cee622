"""Loops that run a different number of times in each lane."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVarTuple, cast

from jitcore import trees
from jitcore.array.base import ArrayBase
from jitcore.array.kinds import is_tensor
from jitcore.autodiff import primitives, region_tracing
from jitcore.autodiff.variable import Variable
from jitcore.control import bodies
from jitcore.control.bodies import Mode, Observer
from jitcore.control.captures import Captures, Retrace
from jitcore.control.consistency import Comparison, fit_tensors
from jitcore.control.parts import (
    Part,
    is_written,
    leaves,
    same,
)
from jitcore.control.state import Copy, Inputs, finish
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.runtime import scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import JitFlag, Setting
from jitcore.trees import evaluation

Ts = TypeVarTuple("Ts")


def while_loop(
    state: tuple[*Ts],
    cond: Callable[[*Ts], object],
    body: Callable[[*Ts], Sequence[object]],
    labels: Sequence[str] = (),
    label: str | None = None,
    mode: Mode = None,
    strict: bool = True,
    compress: bool | None = None,
    max_iterations: int | None = None,
) -> tuple[*Ts]:
    """`while cond(*state): state = body(*state)` in each lane. Returns the final state.

    `state` is a tuple of trees, which keep their types and structure. An object that the body
    changes in place and returns in its slot, such as a generator, is updated for the caller too.

    `mode` is 'symbolic' (the body is traced into the kernel), 'evaluated' (a launch per iteration,
    so the body may reduce and read back) or 'scalar' (Python's own loop). By default it is scalar
    while the condition is no array, and else follows `JitFlag.SymbolicLoops`.

    `labels` and `label` name the entries and the loop in errors. `strict=False` lets the body
    change Python values in the state. `max_iterations` says how many states a reverse-mode
    derivative keeps, and never ends the loop. `compress` is accepted, and changes nothing.
    """
    name = bodies.title("while_loop", label)
    if not isinstance(state, tuple | list):
        raise TypeError(f"{name}: expected a tuple as the state, got {type(state).__name__}")
    if max_iterations is not None and operator.index(max_iterations) < -1:
        raise ValueError(f"{name}: expected max_iterations of -1 or more, got {max_iterations}")
    labels = bodies.labelled(name, "state", len(state), labels)
    while bodies.is_scalar(name, condition := bodies.required(name, cond(*state)), mode):
        if not condition:
            return (*state,)
        state = cast("tuple[*Ts]", _as_state(name, body(*state), len(state)))

    def run(evaluated: bool) -> tuple[object, ...]:
        inputs, captures = Inputs(state, labels, condition), Captures(name, (cond, body, *state))
        loop = Loop(name, inputs, cond, body, strict, captures)
        return loop.run(condition, evaluated, max_iterations)

    return cast("tuple[*Ts]", bodies.in_mode(mode, JitFlag.SymbolicLoops, run))


def _as_state(name: str, result: object, count: int) -> Sequence[object]:
    expected = f"{name}: the body must return the next state, a tuple of length {count}"
    if not isinstance(result, tuple | list):
        raise TypeError(f"{expected}, but returned {type(result).__name__}")
    if len(result) != count:
        raise RuntimeError(f"{expected}, but returned one of length {len(result)}")
    return result


def _values(parts: Sequence[Part]) -> list[Variable]:
    """The arrays' present values, since the condition may have drawn from a generator."""
    return [Variable._like(leaf.source) for leaf in leaves(parts)]


@dataclass
class Loop:
    """A loop on an array condition."""

    name: str
    inputs: Inputs
    cond: Callable[..., object]
    body: Callable[..., Sequence[object]]
    strict: bool
    captures: Captures

    def __post_init__(self) -> None:
        sides = "before an iteration", "after it"
        self.comparison = Comparison(self.name, sides, self.strict)
        # The final state: the inputs, standing for the caller's objects until the body drops one.
        self.outputs = [Part(part.source, part.path) for part in self.inputs.parts]
        for root, given in zip(self.outputs, self.inputs.parts):
            for part, origin in (
                zip(root.walk(), given.walk()) if root.children else [(root, given)]
            ):
                part.origin = origin
        self.leaves = leaves(self.outputs)
        self.shape: tuple[int, ...] = ()  # Of the condition.

    def run(
        self, condition: ArrayBase, evaluated: bool, max_iterations: int | None
    ) -> tuple[object, ...]:
        enter = bodies.within_masks(bodies.as_mask(self.name, condition))
        self.shape = condition.shape
        with self.inputs.exclusive(evaluated):
            if evaluated:
                with regions.tallied():
                    self._evaluate(enter)
            else:
                try:
                    with self.inputs.undoing_on_error():
                        self._trace(enter, max_iterations)
                except Retrace:
                    self.captures.extend(self.inputs, condition)
                    return replace(self).run(condition, evaluated, max_iterations)
            fit_tensors(self.outputs, self.shape)
            return tuple(self.captures.store(finish(self.outputs)))

    def _tested(
        self, result: object, count: int, copy: Copy, like: Variable
    ) -> tuple[list[Part], Variable]:
        """The next state, of `count` slots, from the result of the body, and whether to go on."""
        state = _as_state(self.name, result, count)
        parts = self._checked(state, copy)
        condition = self.cond(*state)
        if bodies.is_scalar(self.name, condition, None):
            return parts, primitives.literal(like._node.device, VarType.Bool, bool(condition))
        if is_tensor(condition) and math.prod(self.shape) == 1:
            self.shape = cast(ArrayBase, condition).shape
        return parts, bodies.as_mask(self.name, condition)

    def _checked(self, state: Sequence[object], copy: Copy, start: int = 0) -> list[Part]:
        """Snapshots of the next values of the slots from `start` on."""
        parts = []
        for tree, output, given in zip(state, self.outputs[start:], copy.parts[start:]):
            parts.append(part := Part(tree, output.path))
            self.comparison.check(output, part)
            nested = zip(output.walk(), part.walk(), given.walk()) if part.children else None
            for old, new, passed in nested or ((output, part, given),):
                if new.source is not passed.source:
                    self._replace(old, new)
        return parts

    def _replace(self, output: Part, new: Part) -> None:
        """Note that the body returned another object than it was given."""
        if output.origin in self.inputs.aliased:
            raise RuntimeError(
                f"{self.name}: the body replaces '{output.path}', an object that it also reaches "
                "under another name. Give each name its own copy before the loop"
            )
        output.origin = None
        if not output.is_variable and output.level is None:
            output.source = new.source

    def _carried(self, lanes: int) -> list[Part]:
        """The arrays that become parameters of the region. One of another width is a table."""
        return [
            leaf
            for leaf in dict.fromkeys(self.inputs.leaves)
            if not is_written(leaf.value) and (lanes == 1 or leaf.value._node.width in (1, lanes))
        ]

    def _trace(self, enter: Variable, max_iterations: int | None) -> None:
        given, carried = self.inputs.leaves, self._carried(enter._node.width)
        initial = {leaf: leaf.value for leaf in carried}

        def traced(params: list[Variable]) -> tuple[list[Variable], Variable]:
            # When the region asks a second time, what the body wrote is memory already.
            held = {leaf: p for leaf, p in zip(carried, params) if not is_written(leaf.value)}
            copy = self.inputs.copy([held.get(leaf, leaf.value) for leaf in given])
            known = len(written := regions.stack.frames[-1].first_writes)
            with Observer(self.name, copy):
                values, again = self._traced_step(copy, enter)
            for cell, _, stand_in in written[known:] if known else ():
                if isinstance(cell, ArrayBase):  # What `print` makes is meant for all iterations.
                    regions.renew(stand_in)
            self.captures.compare([*values, again])
            nexts = dict(zip(given, values))
            self._check(held, nexts, enter._node.width)
            pairs = zip(carried, params)
            return [p if is_written(leaf.value) else nexts[leaf] for leaf, p in pairs], again

        results = region_tracing.region(
            enter, list(initial.values()), traced, max_iterations, rereads=True
        )
        final = {leaf: r for leaf, r in zip(carried, results) if leaf.value is initial[leaf]}
        for output, leaf in zip(self.leaves, given):
            output.value = final.get(leaf, leaf.value)

    def _traced_step(self, copy: Copy, enter: Variable) -> tuple[list[Variable], Variable]:
        state, lent = self.captures.split(copy.trees)
        with self.captures.traced(lent, is_loop=True) as assigned:
            parts, again = self._tested(self.body(*state), len(state), copy, enter)
        if assigned:
            parts += self._checked(assigned, copy, len(state))
        return _values(parts), again

    def _check(self, held: dict[Part, Variable], nexts: dict[Part, Variable], lanes: int) -> None:
        for leaf, new in nexts.items():
            old = held.get(leaf, leaf.value)
            if is_written(leaf.value) or is_written(new):
                if leaf.source._node is not new._node:
                    raise RuntimeError(
                        f"{self.name}: '{leaf.path}' is both scattered to and replaced. Return the "
                        "array in the slot that it came in, or use mode='evaluated'"
                    )
            elif not same(old, new):
                self.comparison.check_widths(leaf.path, old, new, lanes)

    def _evaluate(self, active: Variable) -> None:
        if regions.is_symbolic():
            raise RuntimeError(
                f"{self.name}: an evaluated loop cannot run inside a symbolic loop or branch, "
                "which has not run yet. Make the outer one evaluated too"
            )
        while self._any(active):
            active = self._iterate(active)

    def _any(self, active: Variable) -> bool:
        with Setting(regions.stack, "tally", None):  # This reduction is not the body's.
            count = primitives.reduce(ReduceOp.Max, primitives.cast(active, VarType.UInt32))
        evaluation.eval([leaf.value for leaf in self.leaves], active, count)
        return bool(scheduler.read(count._node)[0])

    def _evaluated_step(
        self, copy: Copy, active: Variable, observer: Observer
    ) -> tuple[list[Variable], Variable]:
        with self.captures.masked(
            active if active._node.width > 1 else None, self.shape
        ) as assigned:
            parts, again = self._tested(self.body(*copy.trees), len(copy.trees), copy, active)
        evaluation.schedule(assigned)
        # What the body only scatters to is memory, and says nothing about its lanes.
        slots = zip(leaves(parts), copy.variables)
        changed = [x.source for x, own in slots if not same(x.source, observer.unassigned(own))]
        lanes = (x._node.width for x in (*changed, *trees.variables(assigned), active, again))
        bodies.settle_writes(self.name, *lanes)
        return _values(parts), again

    def _iterate(self, active: Variable) -> Variable:
        # All lanes agree on a condition of width 1, so it restricts nothing.
        uniform = active._node.width == 1
        copy = self.inputs.copy([leaf.value for leaf in self.leaves], self.outputs)
        restricted = contextlib.nullcontext() if uniform else regions.masked(active._node)
        with restricted, Observer(self.name, copy, active) as observer:
            nexts, again = self._evaluated_step(copy, active, observer)
        slots = zip(self.leaves, self.inputs.leaves, copy.variables, nexts)
        for leaf, given, variable, new in slots:
            old = observer.unassigned(variable)
            if same(leaf.value, given.value):
                copy.hand_back(variable, old)
            if not uniform and not same(old, new):
                self.comparison.check_widths(leaf.path, old, new, active._node.width)
                new = bodies.choose(active, new, old)
            leaf.value = new
        fit_tensors(self.outputs, self.shape)
        for weak in observer.grown.values():
            if (thing := weak()) is not None:
                thing._checkpoint()
        return primitives.elementwise(Op.AND, active, again)
