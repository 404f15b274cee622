"""Branches that each lane takes for itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray, wrap
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.control import bodies
from jitcore.control.bodies import Mode, zero_like
from jitcore.control.captures import Captures
from jitcore.control.cases import UNDEFINED, Branch, Case, Labelled, per_lane
from jitcore.control.parts import (
    Part,
    is_written,
    leaves,
)
from jitcore.control.state import Inputs
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Fault, Op
from jitcore.tracing import memory
from jitcore.tracing.flags import JitFlag

T = TypeVar("T")


def if_stmt(
    args: Sequence[object],
    cond: Any,
    true_fn: Callable[..., T],
    false_fn: Callable[..., T],
    arg_labels: Sequence[str] = (),
    rv_labels: Sequence[str] = (),
    label: str | None = None,
    mode: Mode = None,
    strict: bool = True,
) -> T:
    """`true_fn(*args) if cond else false_fn(*args)` in each lane.

    Both return trees of the same types and structure. A generator or container among `args` that
    is changed in place is updated for the caller, and so is an array that both functions return.

    `mode` is 'symbolic' (a branch in the kernel), 'evaluated' (both sides under masks, so that they
    may reduce and read back) or 'scalar' (Python's own `if`). By default it is scalar if `cond` is
    no array, and else follows `JitFlag.SymbolicConditionals`.

    `arg_labels`, `rv_labels` and `label` name the arguments, the entries of the result and the
    branch in errors. `strict=False` lets Python values in the results differ.
    """
    name = bodies.title("if_stmt", label)
    if not isinstance(args, tuple | list):
        raise TypeError(f"{name}: expected a tuple of arguments, got {type(args).__name__}")
    if bodies.is_scalar(name, bodies.required(name, cond), mode):
        return (true_fn if cond else false_fn)(*args)

    def run(evaluated: bool) -> Sequence[object]:
        inputs = Inputs(args, bodies.labelled(name, "args", len(args), arg_labels), cond)
        functions = [_with_changes(name, inputs, side, rv_labels) for side in (true_fn, false_fn)]
        branch = Branch(name, inputs, strict, cond, Captures(name, (true_fn, false_fn, *args)))
        return branch.either(functions, ("true_fn", "false_fn"), evaluated)

    outputs = bodies.in_mode(mode, JitFlag.SymbolicConditionals, run)
    return cast(T, tuple(outputs[: len(rv_labels)]) if len(rv_labels) > 1 else outputs[0])


def switch(
    index: Any, targets: Sequence[Callable[..., object] | None], *args: object, **kwargs: Any
) -> Any:
    """`targets[index](*args, **kwargs)` in each lane. All return the same types and structure.

    A Bool that is the last positional argument, or is named `active`, switches lanes off: their
    results are zero, and the targets see True in its place. On any other lane, an index out of
    range raises IndexError when the kernel has run. Generators and containers among the arguments
    that a target changes in place are updated for the caller. With a Python index and the mask
    `False`, nothing is called and the result is None. A target of None switches its lanes off too.

    The keywords `mode` and `label` are as in `if_stmt`, with `JitFlag.SymbolicCalls`.
    """
    mode, name = kwargs.pop("mode", None), bodies.title("switch", kwargs.pop("label", None))
    values, count = [*args, *kwargs.values()], len(args)
    labels = [*(f"args[{position}]" for position in range(count)), *kwargs]
    mask = _take_mask(values, labels.index("active") if "active" in kwargs else count - 1)
    if isinstance(mask, FlatArray) and not isinstance(index, ArrayBase):
        index = mask._as(VarType.Int64)(operator.index(index))
    if bodies.is_scalar(name, index, mode):
        if not mask:
            return None
        if not 0 <= operator.index(index) < len(targets):
            raise IndexError(f"{name}: index {index} is out of range for {len(targets)} targets")
        return None if (chosen := targets[index]) is None else chosen(*args, **kwargs)
    if not isinstance(index, FlatArray) or not index._dtype.is_integer:
        raise TypeError(f"{name}: expected an integer array as index, got {type(index).__name__}")
    if all(target is None for target in targets):
        raise ValueError(f"{name}: expected at least one target")
    active = _checked(index, len(targets), index._as(VarType.Bool)(mask))
    for position in (position for position, target in enumerate(targets) if target is None):
        active = active & (index != position)

    def run(evaluated: bool) -> object:
        inputs = Inputs(values, labels, index)

        def case(position: int, target: Callable[..., object]) -> Case:
            def call(*given: object) -> object:
                return target(*given[:count], **dict(zip(kwargs, given[count:])))

            taken = (index == position) & active
            return Case(f"target {position}", taken, _with_changes(name, inputs, call))

        cases = [case(position, x) for position, x in enumerate(targets) if x is not None]
        idle = _with_changes(name, inputs, lambda *_: UNDEFINED)
        branch = Branch(name, inputs, True, index, Captures(name, (*targets, *values)))
        with inputs.exclusive(evaluated):
            before = {leaf: leaf.value for leaf in inputs.leaves}
            outputs = branch.run([*cases, Case("inactive lanes", ~active, idle)], evaluated)
            written = {x for x, old in before.items() if x.value is not old or is_written(old)}
            _own_result(outputs[0], active, written)
            return branch.finish(outputs)[0]

    return bodies.in_mode(mode, JitFlag.SymbolicCalls, run)


def _own_result(result: Part, active: Variable, written: set[Part]) -> None:
    """Make the result of a switch zero on inactive lanes, and independent of the arguments."""
    for part in result.walk():
        if not any(leaf.origin in written for leaf in leaves([part])):
            part.origin = None
    for leaf in per_lane([result]):
        if leaf.origin is None and leaf.value._node.width in (1, active._node.width):
            leaf.value = bodies.choose(active, leaf.value, zero_like(leaf.value))
            width = max(leaf.value._node.width, active._node.width)
            leaf.value = primitives.broadcast(leaf.value, width)


def _take_mask(values: list[object], position: int) -> FlatArray | bool:
    """The mask among the arguments of a switch, in whose place the targets get True."""
    mask = values[position] if position >= 0 else None
    if isinstance(mask, bool) or (isinstance(mask, FlatArray) and mask._dtype is VarType.Bool):
        values[position] = type(mask)(True)
        return mask
    return True


def _checked(index: FlatArray, count: int, active: FlatArray) -> FlatArray:
    """The active lanes whose index is in range. Computing them reports any others."""
    inside = (index >= 0) & (index < count) if index._dtype.is_signed else index < count
    valid, stray = active & inside, (active & ~inside)._node
    if stray.op is Op.LITERAL and not stray.attr:
        return wrap(valid)
    size = index._as(VarType.UInt32)(count)._node
    fault = Fault.INDEX if index._dtype.is_signed else Fault.UNSIGNED_INDEX
    return wrap(Variable._of(memory.check(valid._node, stray, fault, index._node, size)))


def _with_changes(
    name: str, inputs: Inputs, function: Callable[..., Any], labels: Sequence[str] = ()
) -> Callable[..., Labelled]:
    """A function whose outputs are its result and the containers that it may have changed."""

    def call(*args: object) -> Labelled:
        result = function(*args)
        outputs = [(labels[0] if labels else "result", result)]
        if len(labels) > 1:
            count = len(result) if isinstance(result, tuple) else 1
            outputs = list(zip(bodies.labelled(name, "result", count, labels), result))
        for part, arg in zip(inputs.parts, args):
            if part.level is not None and not isinstance(arg, ArrayBase):
                outputs.append((part.path, arg))
        return outputs

    return call
