"""What loops and branches share: choosing the mode, and watching a body while it runs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, TypeVar
from weakref import ref

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.kinds import unshaped
from jitcore.autodiff import primitives
from jitcore.autodiff.region_tracing import NeedsEvaluation
from jitcore.autodiff.variable import Variable, watch
from jitcore.control.parts import (
    is_written,
    overwrite,
    same,
)
from jitcore.control.state import Copy
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.flags import JitFlag, flag

T = TypeVar("T")
Mode = Literal["scalar", "symbolic", "evaluated"] | None


def title(construct: str, label: str | None) -> str:
    """How errors refer to a loop or a branch."""
    return construct if label is None else f"{construct} {label!r}"


def labelled(name: str, stem: str, count: int, labels: Sequence[str]) -> list[str]:
    """What errors call the entries of a tuple."""
    if labels and len(labels) != count:
        raise ValueError(f"{name}: expected {count} labels, one for each entry, got {len(labels)}")
    return list(labels) or [f"{stem}[{position}]" for position in range(count)]


def is_scalar(name: str, condition: object, mode: Mode) -> bool:
    """Whether Python itself takes the decision."""
    if mode not in (None, "scalar", "symbolic", "evaluated"):
        raise ValueError(
            f"{name}: expected the mode 'scalar', 'symbolic', 'evaluated' or None, got {mode!r}"
        )
    return mode == "scalar" or not isinstance(condition, ArrayBase)


def required(name: str, condition: object) -> Any:
    """The condition of a call. Unlike in Python's own statements, None is taken for a mistake."""
    if condition is None:
        raise TypeError(f"{name}: expected a condition, got None. Does a function lack its return?")
    return condition


def in_mode(mode: Mode, symbolic: JitFlag, run: Callable[[bool], T]) -> T:
    """Call `run` with whether to evaluate. No flag can ask for that inside a symbolic region.

    If the mode is left open, what cannot be traced for the sake of its derivative is evaluated.
    """
    if mode is not None:
        return run(mode == "evaluated")
    if flag(symbolic) or regions.is_symbolic():
        with contextlib.suppress(NeedsEvaluation):
            return run(False)
    return run(True)


def as_mask(name: str, condition: object) -> Variable:
    """A condition as one Bool per lane."""
    flat = unshaped(condition)
    if not isinstance(flat, FlatArray) or flat._dtype is not VarType.Bool:
        raise TypeError(
            f"{name}: expected a Bool array or a Python bool as the condition, got "
            f"{type(condition).__name__}. Compare it, or reduce it with jitcore.any or jitcore.all"
        )
    return Variable._like(flat)


def within_masks(mask: Variable) -> Variable:
    """`mask`, less the lanes that evaluated control flow around it has switched off."""
    return Variable._of(regions.restrict(mask._node)) if regions.stack.masks else mask


def choose(mask: Variable, a: Variable, b: Variable) -> Variable:
    return a if same(a, b) else primitives.elementwise(Op.SELECT, mask, a, b)


def zero_like(variable: Variable) -> Variable:
    node = variable._node
    return primitives.broadcast(primitives.literal(node.device, node.dtype, 0), 1, node.length)


def settle_writes(name: str, *widths: int) -> None:
    """Repeat an evaluated body's writes of width 1 for all its lanes. See `tracing/tally.py`."""
    if (tally := regions.stack.tally) is not None:
        for width in widths:
            tally.see(width)
        tally.settle(name)


class Growing(Protocol):
    """Something whose trace grows with each use, unless an evaluated loop cuts it short."""

    def _checkpoint(self) -> None: ...


def report_growth(thing: Growing) -> None:
    """Have the evaluated loops around this point checkpoint a thing between iterations."""
    observer = watch.callback
    while isinstance(observer, Observer):
        observer.grown[id(thing)] = ref(thing)
        observer = observer.outer


class Observer:
    """Sees which arrays change in place during one call of a body.

    An array that outlives the call, and is no part of the body's copy, was captured. Under the
    `mask` of evaluated control flow only its active lanes change. A symbolic body is refused.
    """

    def __init__(self, name: str, copy: Copy, mask: Variable | None = None) -> None:
        self.name, self.copy, self.mask = name, copy, mask
        self.before: dict[int, tuple[ref[Variable], Variable]] = {}
        self.grown: dict[int, ref[Growing]] = {}
        self.outer = watch.callback

    def __call__(self, variable: Variable) -> None:
        known = self.before.get(id(variable))
        # One without a node is still being constructed.
        if (known is None or known[0]() is None) and hasattr(variable, "_node"):
            self.before[id(variable)] = ref(variable), Variable._like(variable)

    def __enter__(self) -> Observer:
        watch.callback = self
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        watch.callback = self.outer
        self.copy.trees, self.copy.parts = [], []  # They may hold the body's temporaries.
        if error is None:
            self._settle()
        elif self.mask is None:
            for variable, before in self._captured():
                overwrite(variable, before)

    def ignore(self, variables: Iterable[Variable]) -> None:
        """Forget changes to arrays that are known to be new."""
        for variable in variables:
            self.before.pop(id(variable), None)

    def unassigned(self, variable: Variable) -> Variable:
        """One of the copy's arrays, with the body's scatters but none of its assignments."""
        known = self.before.get(id(variable))
        return Variable._like(variable) if known is None else known[1]

    def _captured(self) -> list[tuple[Variable, Variable]]:
        # What held a value of this very region cannot have come from outside it.
        inside = regions.stack.frames[-1].scope.scope if self.mask is None else False
        own = set(map(id, self.copy.variables))
        return [
            (variable, before)
            for key, (weak, before) in self.before.items()
            if (variable := weak()) is not None
            and key not in own
            and before._node.scope is not inside
            and not same(variable, before)
        ]

    def _settle(self) -> None:
        if self.mask is not None:
            self._mask_captured(self.mask)
            return
        if self.before and self._captured():
            gc.collect()  # A temporary in a reference cycle only looks as if it had outlived us.
        if captured := self.before and self._captured():
            for variable, before in captured:
                overwrite(variable, before)
            raise RuntimeError(
                f"{self.name}: the body changed a captured {type(captured[0][0]).__name__} in "
                "place (as `x += 1` does, or a draw from a generator). A symbolic body runs only "
                "once, so the change cannot escape it: make the array or generator part of the "
                "state or the arguments, or under @jitcore.syntax name it in hint(include=[...])"
            )
        for variable in self.copy.variables:
            if is_written(variable):
                self._require_unassigned(variable)
                self.copy.hand_back(variable, variable)

    def _require_unassigned(self, variable: Variable) -> None:
        """The writes would start from the assigned value, which is made once and for all lanes."""
        before, now = self.unassigned(variable)._node, variable._node
        while before.op in (Op.PIN, Op.PARAM):
            before = before.args[1]
        if before is not now and before is not now.args[0]:
            raise RuntimeError(
                f"{self.name}: '{self.copy.origins[id(variable)].path}' is both assigned and "
                "scattered to. Assign its elements with scatter too, or use mode='evaluated'"
            )

    def _mask_captured(self, mask: Variable) -> None:
        lanes = mask._node.width
        for variable, before in self._captured():
            after = Variable._like(variable)
            if lanes != 1 and after._node.width == lanes and before._node.width in (1, lanes):
                after = choose(mask, after, before)
            overwrite(variable, before)
            variable._rebind(after)
