"""Frozen functions: record the launches of one call, and replay them without tracing."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from jitcore.backends.interface import JitBackend
from jitcore.freezing.guards import Miss
from jitcore.freezing.recordings import Call, Decorated, Recording, Refusal, is_due, pickled, record
from jitcore.freezing.usage import Usage
from jitcore.runtime import commands
from jitcore.tracing.flags import JitFlag, flags
from jitcore.tracing.regions import stack

_FREEZING = JitFlag.KernelFreezing
_PATIENCE = 64  # After this many calls in a row without a replay, ever fewer are recorded.
_MAX_ATTEMPTS = 3  # Calls in a row that may use what the forecast had left out.
_MAX_STREAK = 3  # Calls in a row that may change what the next one depends on, without a warning.
P = ParamSpec("P")
T = TypeVar("T")


class FrozenFunction(Decorated[P, T]):
    """What `freeze` returns. `n_recordings` counts the calls that were recorded since `clear()`."""

    _depends_on = "__wrapped__", "_state_fn"  # To another frozen function, that is all it is.

    def __init__(
        self,
        function: Callable[P, T],
        state_fn: Callable[..., object] | None,
        limit: int | None,
        warn_after: int,
        enabled: bool,
        constants: tuple[object, ...] = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.enabled, self._constants = enabled, constants
        self._state_fn, self._limit, self._warn_after = state_fn, limit, warn_after
        self._name = getattr(function, "__name__", type(function).__name__)
        self._parameters = _positional_names(function)
        self._forecast = Usage(forecast=True)
        self.clear()

    @property
    def n_cached_recordings(self) -> int:
        """How many recordings are kept."""
        return sum(recording.refusal.reason is None for recording in self._recordings)

    def clear(self) -> None:
        """Forget all recordings."""
        self._recordings: list[Recording] = []  # The one that was used last comes first.
        self._reasons: dict[str, bool] = {}  # Why calls ran as they are, and whether we said so.
        self.n_recordings = self._misses = self._attempts = self._streak = 0

    def __reduce__(self) -> str | tuple[object, ...]:
        settings = self._state_fn, self._limit, self._warn_after, self.enabled, self._constants
        return pickled(self, self.__wrapped__, *settings)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        # Inside control flow or another recording, the work belongs to that.
        nested = stack.frames or stack.masks or stack.tally or commands.current.listener
        if nested or not self.enabled or _FREEZING not in flags.enabled:
            return self.__wrapped__(*args, **kwargs)
        state = None if self._state_fn is None else self._state_fn(*args, **kwargs)
        recordings, first = self._recordings, None
        for recording in recordings:
            result = recording.replay(args, kwargs, state, self.__wrapped__)
            if type(result) is Miss:
                first = first or result
                continue
            if first is not None:
                self._recordings = [recording, *(x for x in recordings if x is not recording)]
            self._misses = 0
            if type(result) is not Refusal:
                return result  # type: ignore[return-value]
            self._explain(result.reason, repeated=True)
            return self.__wrapped__(*args, **kwargs)
        if not self._should_record(first):
            return self.__wrapped__(*args, **kwargs)
        names = [*self._parameters, *(f"args[{i}]" for i in range(len(args)))][: len(args)]
        names += [f"{name}=" if name in names else name for name in kwargs]
        names += "state_fn(...)", f"{self._name}()"
        call = Call(self.__wrapped__, args, kwargs, state, names)
        result, new = record(call, self._forecast, self._constants, self._attempts >= _MAX_ATTEMPTS)
        self._attempts = 0 if new else self._attempts + 1
        if new is not None:
            self.n_recordings += 1
            self._recordings = [new, *self._recordings][: self._limit]
            self._explain(new.refusal.reason, repeated=False)
        return cast(T, result)

    def _should_record(self, miss: Miss | None) -> bool:
        """Whether to record a call. `miss` is why the latest recording did not fit it."""
        self._misses += 1
        if miss is not None and self._recordings:
            is_own_doing = self._misses > 1 and miss.label in self._recordings[0].changes
            self._streak = self._streak + 1 if is_own_doing else 0
            if self._streak >= _MAX_STREAK:
                self._warn(
                    f"is traced in every call, because it changes {miss.label}. Count in an array, "
                    "and keep lists of results outside"
                )
            elif self.n_recordings >= self._warn_after and not self._has_warned_of_effects():
                self._warn(
                    f"is recorded again and again, because {miss.label} changes. Keep widths and "
                    "structures fixed, and hold changing numbers in arrays"
                )
        return is_due(self._misses, _PATIENCE)

    def _has_warned_of_effects(self) -> bool:
        return self._recordings[0].refusal.reason is not None and any(self._reasons.values())

    def _explain(self, reason: str | None, repeated: bool) -> None:
        """What only the first call does, such as loading a file, is not worth a warning."""
        if reason is not None:
            message = f"runs without replay, because {reason}"
            if repeated or message in self._reasons:
                self._warn(message)
            self._reasons.setdefault(message, False)

    def _warn(self, message: str) -> None:
        if not self._reasons.get(message):
            self._reasons[message] = True
            warnings.warn(
                f"the frozen function {self._name} {message}", RuntimeWarning, stacklevel=4
            )


def _positional_names(function: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


class _Options(TypedDict, total=False):
    state_fn: Callable[..., object] | None
    limit: int | None
    warn_after: int
    backend: JitBackend | None
    auto_opaque: bool
    enabled: bool
    constants: Sequence[object]


@overload
def freeze(f: Callable[P, T], **options: Unpack[_Options]) -> FrozenFunction[P, T]: ...
@overload
def freeze(**options: Unpack[_Options]) -> Callable[[Callable[P, T]], FrozenFunction[P, T]]: ...
def freeze(
    f: Callable[..., object] | None = None,
    *,
    state_fn: Callable[..., object] | None = None,
    limit: int | None = None,
    warn_after: int = 10,
    backend: JitBackend | None = None,
    auto_opaque: bool = True,
    enabled: bool = True,
    constants: Sequence[object] = (),
) -> object:
    """Decorate a function or method so that it is traced once, and later calls replay its launches.

    A replay returns the same results, evaluated, and makes the same changes to arrays and to the
    objects that hold them. It follows the arguments, the closure and the globals that the function
    names, and whatever `state_fn(*args, **kwargs)` returns. If anything there differs, other than
    the elements of arrays, the call is recorded anew.

    Only a call that is known to be pure is replayed. One that reads an array back, or uses a clock,
    a file or another library, runs as it is, and a warning says why. `constants` lists functions,
    objects and modules that you promise to be pure and never to change.

    `limit` bounds the recordings that are kept. After `warn_after` recordings, a warning names what
    changes. With `enabled=False` the function runs as it is. `backend` and `auto_opaque` are
    accepted, and not needed: no recording ever depends on the value of a literal array.
    """
    if limit is not None and limit < 0:
        raise ValueError(f"freeze: expected a limit of 0 or more recordings, or None, got {limit}")
    if not isinstance(constants, list | tuple):
        raise TypeError(f"freeze: expected a list as constants, got {type(constants).__name__}")

    def decorate(function: Callable[P, T]) -> FrozenFunction[P, T]:
        if not callable(function):
            raise TypeError(f"freeze: expected a function, got {type(function).__name__}")
        return FrozenFunction(function, state_fn, limit, warn_after, enabled, tuple(constants))

    return decorate if f is None else decorate(f)
