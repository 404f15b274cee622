"""`fragment`: a function of the user's that is traced once for each signature.

What it can reach besides its arguments is found and checked as for a frozen function. While it is
traced, all arrays in its reach hold placeholders.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar, overload

from jitcore import trees
from jitcore.autodiff import calls
from jitcore.autodiff.calls import Untraceable
from jitcore.autodiff.variable import Variable
from jitcore.backends.interrupts import Hold
from jitcore.control.local import Local
from jitcore.freezing import recordings
from jitcore.freezing.guards import Guard, Miss
from jitcore.freezing.purity import is_value, same
from jitcore.freezing.reach import Image, Reach
from jitcore.freezing.snapshots import items_of
from jitcore.freezing.usage import Usage
from jitcore.freezing.watching import Watch
from jitcore.ops.fragments import Operands, Trace
from jitcore.runtime import commands
from jitcore.runtime.script import listed
from jitcore.tracing import pending

P = ParamSpec("P")
T = TypeVar("T")

CAPACITY = 64
"""How many traces of one function are kept."""

_PATIENCE = 16  # After this many misses since a new trace was of use, ever fewer make one.
_MAX_ATTEMPTS = 3  # Calls in a row that may use what the forecast had left out, or set up.


@dataclass(slots=True)
class _Variant:
    """`arrays(args, kwargs, function)` gives the operands, or a Miss if anything else differs."""

    arrays: Callable[..., list[Variable] | Miss]
    signature: tuple[object, ...] | None
    trace: Trace | str  # Or why there is none.
    is_reused: bool = False


def _exchange(arrays: list[Variable], others: list[Variable]) -> None:
    with Hold():
        for a, b in zip(arrays, others):
            a._node, b._node, a._vertex, b._vertex = b._node, a._node, b._vertex, a._vertex


def _guard(
    reach: Reach, args: tuple[object, ...], kwargs: dict[str, object]
) -> Callable[..., list[Variable] | Miss]:
    guard = Guard()
    guard.check(reach, [*guard.check_call(args, kwargs), "function"], {})
    guard.lines.append(f"return {listed(guard.names[id(x)] for x in reach.variables)}")
    return guard.compile("arrays", "args, kwargs, function")


class Fragment(recordings.Decorated[P, T]):
    """What `fragment` returns. `n_traces` counts how often the function was traced."""

    _depends_on = ("__wrapped__",)  # To a frozen function or another fragment, that is all it is.

    def __init__(self, function: Callable[P, T]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.n_traces = self._misses = self._attempts = 0
        self._variants: list[_Variant] = []
        self._forecast = Usage(forecast=True)
        self._reasons: set[str] = set()

    def __reduce__(self) -> str | tuple[object, ...]:
        return recordings.pickled(self, self.__wrapped__)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        function = self.__wrapped__
        if calls.is_tracing() or commands.current.listener is not None:
            return function(*args, **kwargs)
        for variant in self._variants:
            if isinstance(found := variant.arrays(args, kwargs, function), Miss):
                continue
            if (operands := Operands(found)).signature == variant.signature:
                if not variant.is_reused:
                    variant.is_reused, self._misses = True, 0
                trace = variant.trace
                break
        else:
            self._misses += 1
            if not recordings.is_due(self._misses, _PATIENCE):
                trace = "its arguments, or the variables that it reads, differ in every call"
            else:
                trace, operands = self._trace(*args, **kwargs)
        if isinstance(trace, Trace):
            return trace(operands)  # type: ignore[no-any-return]
        result = function(*args, **kwargs)
        if trace and trace not in self._reasons:
            self._reasons.add(trace)
            name = getattr(function, "__name__", type(function).__name__)
            message = f"the fragment {name} is traced in every call, because {trace}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result

    def _trace(self, /, *args: P.args, **kwargs: P.kwargs) -> tuple[Trace | str, Operands]:
        """A new trace, or else why there is none. That is empty if it need not be said."""
        roots = {f"args[{i}]": x for i, x in enumerate(args)} | kwargs | {"": self.__wrapped__}
        image, watch = Image(roots, self._forecast, ()), Watch()
        operands, me = Operands(image.variables), threading.current_thread()
        if any(thread is not me and thread.is_alive() for thread in list(pending.tracers)):
            return "another thread that may use its arrays is running", operands
        if any(isinstance(snapshot.item, Local) for snapshot in image.snapshots.values()):
            return "it reaches local memory that it has not allocated", operands

        def body(params: list[Variable]) -> object:
            stand_ins = dict(zip(map(id, image.variables), params))
            _exchange(image.variables, params)
            try:
                result = watch.run(functools.partial(self.__wrapped__, *args, **kwargs))
                return trees.map_tree(lambda x: stand_ins.get(id(x), x), result)
            finally:
                _exchange(image.variables, params)

        def attempt() -> Trace | str:
            try:
                return Trace(body, operands)
            except Exception as error:  # If it is the user's mistake, the plain call raises it.
                return str(error) if isinstance(error, Untraceable) else f"of this: {error}"

        contents = _Contents(roots)
        trace: Trace | str = ""
        gap = None
        if operands.signature is not None:
            self.n_traces += 1
            trace = attempt()
        if contents.is_reshaped():
            contents.restore()
            trace = "it changes a shape or a setting in place"
        reach, has_effects = _without_effects(image, self._forecast)
        if list(map(id, reach.variables)) != list(map(id, image.variables)):
            trace, reach = "it replaces an array that it does not own", Reach(image, self._forecast)
        elif isinstance(trace, Trace):
            gap = _gap(Reach(image, watch.usage), watch)
            if not gap and has_effects:
                once = _Contents(roots)
                gap = None if _is_alike(trace, attempt()) else "it uses a value that it changes"
                once.restore()
        if gap or not isinstance(trace, Trace):
            contents.restore()  # The plain call has its effects again.
        if gap:
            recordings.learn(self._forecast, watch)
            self._attempts += 1
            if self._attempts <= _MAX_ATTEMPTS:
                return "", operands
            trace = gap
        self._attempts = 0
        variant = _Variant(_guard(reach, args, kwargs), operands.signature, trace)
        self._variants = [variant, *self._variants[: CAPACITY - 1]]
        return trace, operands


def _is_alike(first: Trace, second: Trace | str) -> bool:
    return isinstance(second, Trace) and first.function.template.is_like(second.function.template)


def _gap(reach: Reach, watch: Watch) -> str | None:
    """What the call has used, and no guard can compare."""
    for used in reach.used.values():
        if used.snapshot.is_unknown and not used.snapshot.is_fixed:
            return f"{used.label}, of type {used.snapshot.kind.__qualname__}, cannot be compared"
    return recordings.gap(reach, watch)


def _differ(a: dict[object, object], b: dict[object, object]) -> bool:
    return a.keys() != b.keys() or any(a[key] is not b[key] for key in a)


class _Contents:
    """What the objects behind some roots hold before a call."""

    def __init__(self, roots: dict[str, object]) -> None:
        found = {id(place.value): place.value for place in trees.walk(roots, trees.is_reachable)}
        kinds = [(item, trees.kind_of(type(item))) for item in found.values()]
        self._before = [(x, kind, kind.entries(x)) for x, kind in kinds if kind and kind.put]

    def is_reshaped(self) -> bool:
        """Whether an object of ours, such as a tensor, differs in more than its elements."""
        return any(
            is_value(now) and not same(now, before.get(name, trees.ABSENT))
            for item, kind, before in self._before
            if kind.role is trees.Role.SEALED
            for name, now in kind.entries(item).items()
        )

    def restore(self) -> None:
        """Take back all that a function has left there, placeholders included."""
        for item, kind, before in self._before:
            kind.refill(item, before)


def _without_effects(image: Image, forecast: Usage) -> tuple[Reach, bool]:
    """What a call could reach, less the Python values that it has changed, such as a counter, and
    whether there are any."""
    snapshots = [used.snapshot for used in Reach(image, forecast).used.values()]
    flat = [x for x in snapshots if x.container and not trees.holds_arrays(x.item)]
    logs = [x.item for x in flat if _differ(x.items, items_of(x.container, x.item))]
    reach = Reach(Image(image.roots, forecast, logs), forecast)
    has_effects = bool(logs)
    for key, used in reach.used.items():
        before = image.snapshots.get(key, used.snapshot).attributes
        for name, now in used.snapshot.attributes.items():
            if is_value(now) and not same(now, before.get(name, trees.ABSENT)):
                has_effects |= used.attributes.pop(name, None) is not None
    return reach, has_effects


def fragment(f: Callable[P, T], /) -> Fragment[P, T]:
    """Declare a function pure, so that it is traced once for each signature, as is its derivative.

    A call then costs about as much as a few operations. Unlike a frozen function it stays lazy,
    fuses with the code around it, works in loops and branches, and can be differentiated. It may
    change its arrays in place, as a draw from a generator does. Its Python effects happen only
    while it is traced. One that cannot be traced once, such as one that reads an array back, runs
    as it is, and a warning says why.
    """
    if not callable(f):
        raise TypeError(f"fragment: expected a function, got {type(f).__name__}")
    return Fragment(f)


@overload
def func(f: Callable[P, T], *, backend: object = None) -> Fragment[P, T]: ...
@overload
def func(*, backend: object = None) -> Callable[[Callable[P, T]], Fragment[P, T]]: ...
def func(f: Callable[..., object] | None = None, *, backend: object = None) -> object:
    """Dr.Jit's name for `fragment`. The arrays tell the back end, so `backend` changes nothing."""
    return fragment if f is None else fragment(f)
