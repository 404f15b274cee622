"""Recording one call: running it under watch, judging it, and writing the script of its replay."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections.abc import Callable
from math import inf, isqrt
from typing import Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from jitcore.autodiff import tape
from jitcore.backends.interrupts import Hold
from jitcore.freezing.boundaries import Boundary
from jitcore.freezing.guards import Guard
from jitcore.freezing.outcomes import Outcome, Unrepeatable
from jitcore.freezing.purity import ESCAPES
from jitcore.freezing.reach import Image, Reach, Used
from jitcore.freezing.scopes import Globals, Module
from jitcore.freezing.snapshot_types import Cache
from jitcore.freezing.usage import Usage
from jitcore.freezing.watching import Watch
from jitcore.runtime import hooks, scheduler
from jitcore.runtime.recording import Recorder
from jitcore.tracing.flags import flags
from jitcore.tracing.node import lock
from jitcore.trees import walk

P = ParamSpec("P")
T = TypeVar("T")

_CROSSED = (
    "derivatives pass between it and its caller. Call backward inside it and detach its arguments, "
    "or call it under suspend_grad()"
)


class Call(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    state: object
    labels: list[str]  # Of the arguments, the state and the function.

    def roots(self) -> dict[str, object]:
        values = *self.args, *self.kwargs.values(), self.state, self.function
        return dict(zip(self.labels, values))


class Refusal:
    """Why a call has to run as it is. Until there is a reason, it can be replayed."""

    __slots__ = ("reason",)

    def __init__(self) -> None:
        self.reason: str | None = None


class Recording(NamedTuple):
    """`replay(args, kwargs, state, function)` returns a result, a Miss, or the `refusal`."""

    replay: Callable[..., object]
    refusal: Refusal
    changes: set[str]  # The labels of the Python values that the call changed.


def is_due(misses: int, patience: int) -> bool:
    """Whether to record after so many misses in a row: past `patience`, ever more seldom."""
    return misses <= patience or isqrt(misses) ** 2 == misses


def record(
    call: Call, forecast: Usage, constants: tuple[object, ...], is_final: bool
) -> tuple[object, Recording | None]:
    """A call's result, and its recording. Unless this `is_final`, that may have to wait a call."""
    # What `state_fn` returns counts in full, whether or not the function looks at it.
    declared = {type(call.state), *(type(place.value) for place in walk(call.state))}
    forecast.mapped |= declared
    with lock:  # Or another thread could give an array a pending value again.
        image, guard, enabled = Image(call.roots(), forecast, constants), Guard(), flags.enabled
        scheduler.evaluate()
        boundary, watch = Boundary(image.variables), Watch()
    watch.usage.mapped |= declared
    _check_settings(guard)
    with (recorder := Recorder(boundary.nodes, guard)).listening():
        result = watch.run(functools.partial(call.function, *call.args, **call.kwargs))
        reach, refusal = Reach(image, watch.usage), Refusal()
        reason = watch.effect or recorder.obstacle or impurity(reach)
        if flags.enabled != enabled:
            reason = reason or "it leaves a flag changed"
        if reason is None and (unseen := gap(reach, watch)):
            learn(forecast, watch)
            if not is_final:
                return result, None
            reason = unseen
        sources = [*guard.check_call(call.args, call.kwargs), "state", "function"]
        guard.check(reach, sources, boundary.widths() if reason is None else {})
        changes: set[str] = set()
        if reason is None:
            labels = [reach.used[id(x)].label for x in reach.variables]
            boundary.check(guard, reach.variables, labels)
            outcome, checks = Outcome(reach, guard), len(guard.lines)
            changes = outcome.changes
            try:
                with lock:
                    _write_replay(guard, reach, outcome, boundary, recorder, result, refusal)
            except Unrepeatable as error:
                reason = str(error)
                del guard.lines[checks:]
    if reason is not None:
        refusal.reason = reason
        guard.lines.append(f"return {guard.constant(refusal)}")
    # Under the lock, no other thread's replay gets between reading an array and assigning it.
    guard.lines = [f"with {guard.constant(lock)}:", *(f" {line}" for line in guard.lines)]
    replay = guard.compile("replay", "args, kwargs, state, function")
    return result, Recording(replay, refusal, changes)


def _check_settings(guard: Guard) -> None:
    """What steers a call besides the objects that it reaches."""
    guard.refuse(f"{guard.constant(flags)}.traced != {guard.constant(flags.traced)}", "a flag")
    comparison = "==" if tape.is_recording() else "!="
    since = f"{guard.constant(tape.state)}.visibility.since"
    guard.refuse(f"{since} {comparison} {guard.constant(inf)}", "suspend_grad")


def impurity(reach: Reach) -> str | None:
    """What a call has used that is not known to be pure."""
    if reach.unknown is not None:
        return _describe(reach.unknown)
    escapes = ESCAPES & reach.usage.attributes
    return f"it uses the attribute {min(escapes)}" if escapes else None


def _describe(unknown: Used) -> str:
    item, label = unknown.snapshot.item, unknown.label
    what = label if callable(item) else f"{label}, of type {type(item).__qualname__}"
    return (
        f"it uses {what}, which is not known to be pure. Do that outside and pass the result in, "
        "or list it in freeze(constants=[...]) if it always gives the same"
    )


def gap(reach: Reach, watch: Watch) -> str | None:
    """What the call used, and the image does not show."""
    if not watch.is_complete:
        return "a debugger keeps it from being watched"
    if reach.missed is not None:
        return f"it finds {reach.missed} only while it runs"
    for used in reach.used.values():
        snapshot = used.snapshot
        if isinstance(snapshot, Cache) and snapshot.item.cache_info().misses != snapshot.detail:
            return f"it fills the cache of {used.label}"
        if isinstance(snapshot, Module | Globals):
            now = snapshot.stored()
            added = (now.keys() - snapshot.attributes.keys()) & (used.names or set())
            if any(isinstance(now[name], types.ModuleType) for name in added):
                return f"it imports {min(added)}"
    unreached = reach.unreached(code for code, _ in watch.lines.values())
    if unreached and reach.image.constants:
        behind = Image({"constants": reach.image.constants}, watch.usage, ())
        unreached = Reach(behind, watch.usage).unreached(unreached)
    if unreached:
        return f"it runs {unreached[0].co_qualname}, to which its variables do not lead"
    return None


def learn(forecast: Usage, watch: Watch) -> None:
    """Have the forecast include what a call has used."""
    for code, _ in watch.lines.values():
        forecast.expect(code)
    forecast.codes |= watch.usage.codes
    forecast.reflective |= watch.usage.reflective
    forecast.walked |= watch.usage.walked
    forecast.mapped |= watch.usage.mapped


def _write_replay(
    guard: Guard,
    reach: Reach,
    outcome: Outcome,
    boundary: Boundary,
    recorder: Recorder,
    result: object,
    refusal: Refusal,
) -> None:
    """Add to the checks of a guard: the commands, and then the changes that the call made."""
    checks = len(guard.lines)
    returned = outcome.write(result)
    if any(id(x) not in guard.names for x in boundary.changed()):
        raise Unrepeatable("it changes an array that none of its lines names")
    arrays = {guard.names[id(x)]: x for x in boundary.changed()} | outcome.new_variables
    if boundary.is_crossed(arrays.values(), outcome.held()):
        raise Unrepeatable(_CROSSED)
    attached = boundary.attached(arrays.values(), itertools.chain(outcome.held(), arrays.values()))
    outputs = boundary.write(guard, arrays, attached)
    commands = recorder.lines(boundary.names, outputs, functools.partial(boundary.spare, guard))
    # Only now, since a result `x[mask]` is not selected until somebody looks at it.
    if recorder.obstacle is not None:
        raise Unrepeatable(recorder.obstacle)
    work = [*commands, *guard.lines[checks:]]
    if recorder.overwrites:  # Between that and assigning the array, nothing may interrupt.
        work = [f"with {guard.call(Hold)}:", *(f" {line}" for line in work)]
    guard.lines[checks:] = [
        f"if {guard.constant(refusal)}.reason: return {guard.constant(refusal)}",
        *work,
        f"if {guard.constant(hooks)}.failures: {guard.call(hooks.raise_failure)}",
        f"return {returned}",
    ]
    # A caller who differentiates this call will want to differentiate the next.
    thaw = functools.partial(setattr, refusal, "reason", _CROSSED)
    for vertex in attached:
        vertex.watcher = thaw


class Decorated(Generic[P, T]):
    """An object that stands for a function, and like one becomes a method in a class."""

    __wrapped__: Callable[P, T]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        raise NotImplementedError

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)


def pickled(decorated: object, *arguments: object) -> str | tuple[object, ...]:
    """A decorated function by its name, which it has taken over, or else to be made anew."""
    name = getattr(decorated, "__qualname__", "")
    found: object = sys.modules.get(decorated.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is decorated else (type(decorated), arguments)
