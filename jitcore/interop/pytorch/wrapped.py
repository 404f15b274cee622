"""The callable that `wrap("torch", "jitcore")` makes of a function."""

from __future__ import annotations

import functools
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from jitcore.freezing.recordings import pickled
from jitcore.interop.forms import Hole, filled, flattened
from jitcore.interop.pytorch.autograd import apply, is_transformed, tracked_among
from jitcore.interop.pytorch.calls import Call, is_staging, uncompiled, wrappers
from jitcore.interop.pytorch.sessions import Tensors
from jitcore.interop.pytorch.variants import Function

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_LEAVES = {*_TENSORS, str, bool, int, float, types.NoneType}


class _Copying:
    """Decides whether calls keep copies of their arguments for the backward pass.

    They do at first. They go on doing so only if the program turns out to change an argument in
    place before that pass, which PyTorch would otherwise refuse.
    """

    def __init__(self) -> None:
        self.is_needed: bool | None = None
        self._first: weakref.ref[Call] | None = None

    def protect(self, call: Call, tensors: Tensors) -> Tensors:
        self._first = self._first or weakref.ref(call)
        if self.is_needed is None and self._first() is None:  # No backward pass has come.
            self.is_needed = False
            return tensors
        versions = [(x.detach(), x._version) for x in tensors if not x.is_inference()]
        call.on_backward = functools.partial(self._decide, versions)
        return [x.clone() for x in tensors]

    def _decide(self, versions: list[tuple[torch.Tensor, int]]) -> None:
        self.is_needed = self.is_needed or any(x._version != then for x, then in versions)


class Wrapped:
    """A jitcore function that takes and returns PyTorch's tensors."""

    __wrapped__: Callable[..., object]

    def __init__(self, function: Callable[..., object], rowwise: tuple[int, ...] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._rowwise, self._copying = Function(function), rowwise, _Copying()
        self._key = uuid.uuid4().hex
        wrappers[self._key] = self

    @property
    def n_traces(self) -> int:
        """How often the function has run, for its own sake or for that of a derivative."""
        return self._function.n_traces

    def __reduce__(self) -> str | tuple[object, ...]:
        return pickled(self, self.__wrapped__, self._rowwise)

    def __set_name__(self, owner: type, name: str) -> None:
        """Become a method. Dynamo cannot call an object that has a `__get__`."""

        @functools.wraps(self, updated=())
        def method(*args: object, **kwargs: object) -> object:
            return self(*args, **kwargs)

        setattr(owner, name, method)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling() or is_staging():
            from jitcore.interop.pytorch import compiling  # Only now, since it imports Dynamo.

            return compiling.call(self._key, args, kwargs)
        return self.eager(args, kwargs)

    def prepare(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Call, Tensors]:
        if not kwargs and _LEAVES.issuperset(map(type, args)):  # The quick way.
            tensors = [x for x in args if type(x) in _TENSORS]
            form = tuple([Hole.LEAF if type(x) in _TENSORS else x for x in args])
            arguments: object = form, kwargs
        else:
            tensors, arguments = flattened((args, kwargs), torch.Tensor)
        rows = [False] * len(tensors)
        for position in self._rowwise:
            x = args[position] if position < len(args) else None
            if not isinstance(x, torch.Tensor) or not x.ndim:
                raise TypeError(
                    f"wrap: expected a tensor with rows as the positional argument {position}, "
                    f"got {x!r}"
                )
            rows[position and len(flattened(args[:position], torch.Tensor)[0])] = True
        return Call(self._function, arguments, tracked_among(tensors), tuple(rows)), tensors

    @uncompiled
    def eager(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        call, tensors = self.prepare(args, kwargs)
        if self._copying.is_needed is not False and call.tracked and not is_transformed():
            tensors = self._copying.protect(call, tensors)
        outputs = apply(call, tensors)
        return outputs[0] if call.result is Hole.LEAF else filled(call.result, outputs)
