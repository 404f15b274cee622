"""The base class of layers and networks."""

from __future__ import annotations

import copy
import dataclasses
import operator
import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, Self

import numpy as np

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.kinds import is_subtype, is_tensor
from jitcore.array.random import generator
from jitcore.array.tensor import Tensor
from jitcore.coop import MatrixView
from jitcore.nn import parameters, storage

# Not 0, so that weights are independent of inputs that come from a default generator.
_WEIGHT_SEED = 1 << 32


class Module(MutableMapping[str, Any]):
    """A function from one `CoopVec` to another, and a mapping of its parameters by dotted name.

    A subclass defines `__call__`. Its parameters are the float arrays in its attributes, in
    their lists, tuples, dicts and dataclasses, and in the modules among them. An attribute whose
    name starts with an underscore holds none. Modules are trees.

    `nn.pack(module)` gives a copy whose matrices and biases lie in one buffer, which is then the
    one parameter `weights`. It packs the tensors of one or two axes, and leaves other arrays alone.
    """

    prefix = ""
    """What the names of the parameters start with, if this is the outermost module."""

    _has_matrices = True  # False for a layer whose tensors are no operands of `matvec`.

    # A module is no mere mapping: two without parameters differ, and both are true.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __bool__(self) -> bool:
        return True

    def __call__(self, arg: Any, /) -> Any:
        """Evaluate the module on a CoopVec, or on a tensor of shape (features, n)."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def alloc(self, dtype: Any, size: int = -1, rng: Any = None) -> Self:
        """A copy with newly initialised weights of the tensor type `dtype`, for `size` inputs.

        `size` may be left out if the first layers know theirs. Without `rng`, a generator from
        `jitcore.rng`, every call gives the same weights.

        What needs no allocation, such as a hash grid, keeps its values. No two networks from one
        description share it: the first takes the object itself, and later ones take copies.
        """
        if not (is_subtype(dtype, Tensor) and dtype._dtype.is_float):
            raise TypeError(f"alloc: expected a float tensor type such as TensorXf16, got {dtype}")
        net = self._alloc(dtype, operator.index(size), generator_or(rng, _WEIGHT_SEED))[0]
        own = {id(place.array) for place in parameters.places(self)}
        if not own <= {id(place.array) for place in parameters.places(net)}:
            return _separate(net, {})  # type: ignore[no-any-return]  # This is a network already.
        if net is self and not hasattr(self, "_layout"):
            net = copy.copy(self)
        if net is not self:
            vars(self).update(vars(_separate(self, {})))
        return net

    def _alloc(self, dtype: Any, size: int, rng: Any, /) -> tuple[Self, int]:
        """The allocated copy, and its number of outputs for `size` inputs (-1 if unknown).

        Unless a subclass overrides this, each module that it holds feeds the next.
        """

        def allocate(module: Module) -> Module:
            nonlocal size
            module, size = module._alloc(dtype, size, rng)
            return module

        return parameters.rebuilt(self, allocate, Module), size

    def update(self, other: Any = (), /, **arrays: Any) -> None:
        """Take the parameters that this module has from a mapping, such as an optimizer.

        Other keys are ignored. If a value does not fit, nothing changes.
        """
        given = other if hasattr(other, "keys") and not arrays else dict(other, **arrays)
        own = parameters.named(self, by_buffer=True)
        new = {key: _fitted(key, given[key], own[key][0]) for key in own if key in given}
        for key, array in new.items():
            for place in own[key]:
                place.assign(array)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters to a safetensors file, as those of the unpacked module."""
        storage.save(parameters.named(self, by_buffer=False), path)

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Read the parameters from a safetensors file, and return this module.

        The module, packed or not, keeps its types and back end. If the file does not hold exactly
        its parameters, in their shapes, `ValueError` is raised and nothing changes.
        """
        storage.load(parameters.named(self, by_buffer=False), path)
        return self

    def _set(self, attribute: str, value: Any) -> None:
        self[f"{self.prefix}.{attribute}" if self.prefix else attribute] = value

    def _find(self, key: str) -> parameters.Place:
        own = parameters.named(self, by_buffer=True)
        if key not in own:
            raise KeyError(f"{type(self).__name__} has no parameter {key!r}, only {list(own)}")
        return own[key][0]

    def __getitem__(self, key: str) -> Any:
        return self._find(key).array

    def __setitem__(self, key: str, value: Any) -> None:
        self._find(key)
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"cannot delete {key!r}: a module needs all its parameters")

    def __iter__(self) -> Iterator[str]:
        return iter(parameters.named(self, by_buffer=True))

    def __len__(self) -> int:
        return len(parameters.named(self, by_buffer=True))

    def __repr__(self) -> str:
        settings = (
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in self._members().items()
            if isinstance(value, int | float | str | type | Module)
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    def _members(self) -> dict[str, Any]:
        """The attributes that may hold parameters."""
        listed = getattr(self, "DRJIT_STRUCT", None)  # How programs ported from Dr.Jit say so.
        return {
            name: value
            for name, value in vars(self).items()
            if (not name.startswith("_") if listed is None else name in listed)
        }

    def _map_matrices(self, function: Callable[[Any], Any]) -> Self:
        """What `pack` and `unpack` make of this module. A shared matrix stays shared."""
        return _converted(self, function, {})  # type: ignore[no-any-return]

    def _split(self) -> tuple[Sequence[Any], Any]:
        first: dict[int, int] = {}
        sharing = [first.setdefault(id(v.buffer), i) for i, v in enumerate(parameters.views(self))]
        return list(vars(self).values()), (tuple(vars(self)), tuple(sharing))

    @classmethod
    def _join(cls, children: Sequence[Any], extra: Any) -> Self:
        module = object.__new__(cls)
        names, sharing = extra
        vars(module).update(zip(names, children))
        # Each view was rebuilt alone, but only one buffer object is the parameter.
        views = parameters.views(module)
        for view, first in zip(views, sharing):
            view.buffer = views[first].buffer
        return module


def generator_or(rng: Any, seed: int) -> generator.Generator:
    if not isinstance(rng, generator.Generator | None):
        raise TypeError(f"expected a generator from jitcore.rng(seed=...) as rng, got {rng!r}")
    return generator.rng(seed=seed) if rng is None else rng


def _separate(part: Any, done: dict[int, Any]) -> Any:
    """A copy that shares no parameter with the original, and has the same ties within."""
    if id(part) not in done:
        if isinstance(part, ArrayBase):
            done[id(part)] = derivatives.detach(part)
        elif isinstance(part, MatrixView):
            done[id(part)] = dataclasses.replace(part, buffer=_separate(part.buffer, done))
        else:
            kinds = Module, ArrayBase, MatrixView
            done[id(part)] = parameters.rebuilt(part, lambda x: _separate(x, done), kinds)
    return done[id(part)]


def _converted(part: Any, function: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    if isinstance(part, Module):
        kinds = (Module, Tensor, MatrixView) if part._has_matrices else ()
        return parameters.rebuilt(part, lambda inner: _converted(inner, function, done), kinds)
    if is_tensor(part) and not (part.ndim in (1, 2) and part._dtype.is_float):
        return part
    if id(part) not in done:
        done[id(part)] = function(part)
    return done[id(part)]


def _fitted(key: str, value: Any, place: parameters.Place) -> Any:
    """A copy of a parameter's new value, in the type of the old one."""
    if not isinstance(value, ArrayBase | np.ndarray | MatrixView | list | tuple):
        raise TypeError(f"expected an array for parameter {key!r}, got {type(value).__name__}")
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    like = place.array
    if place.is_table and len(shape) == 1:
        place.owner._layout(shape[0])
    elif shape != like.shape:
        raise ValueError(f"parameter {key!r} has the shape {like.shape}, got one of {shape}")
    return type(like)(value)
