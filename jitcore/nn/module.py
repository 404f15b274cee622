"""The base class of layers and networks."""

from __future__ import annotations

import copy
import dis
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from types import FrameType
from typing import Any, Self

from jitcore import trees
from jitcore.array.base import ArrayBase
from jitcore.array.kinds import is_subtype, is_tensor
from jitcore.array.protocols import HANDLERS, PickledObject
from jitcore.array.tensor import Tensor
from jitcore.coop import MatrixView
from jitcore.parameters import assignment, files, links, naming, storage
from jitcore.random.generator import Generator
from jitcore.textures.texture import Texture

# Not 0, so that weights are independent of inputs that come from a default generator.
_WEIGHT_SEED = 1 << 32

Extra = tuple[tuple[str, ...], naming.Ties]


class Module(PickledObject, MutableMapping[str, Any]):
    """A function from one `CoopVec` to another, and a mapping of its parameters by dotted name.

    A subclass defines `__call__`. Its parameters are the float arrays in its attributes, and in
    the containers, objects, textures and modules among them. An attribute whose name starts with
    an underscore holds none. Modules are trees. A new value replaces a parameter's array, so
    `dict(module)` is a snapshot.

    `nn.pack(module)` gives a copy whose matrices and biases lie in one buffer, which is then the
    one parameter `weights`. It packs the tensors of one or two axes, and leaves other arrays alone.
    """

    prefix = ""
    """What the names of the parameters start with, if this is the outermost module."""

    _has_matrices = True  # False for a layer whose tensors are no operands of `matvec`.

    # A module is no mere mapping: two without parameters differ, and both are true.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __setattr__(self, name: str, value: object) -> None:
        links.modules[id(self)] = self
        link = links.trained_at(self, name) if name in vars(self) else None
        if link is None or not naming.is_parameter(value) or isinstance(value, MatrixView):
            super().__setattr__(name, value)
        elif value is not link.get() or not links.is_leaf(value):
            if link in links.lent and _has_read(sys._getframe(1), name):
                links.lent.discard(link)
            links.assign([link], value)

    def __bool__(self) -> bool:
        return True

    def __call__(self, arg: Any, /) -> Any:
        """Evaluate the module on a CoopVec, or on a tensor of shape (features, n)."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def alloc(self, dtype: type[Tensor], size: int = -1, rng: Generator | None = None) -> Self:
        """A copy with newly initialised weights of the tensor type `dtype`, for `size` inputs.

        `size` may be left out if the first layers know theirs. Without `rng`, a generator from
        `jitcore.rng`, every call gives the same weights.

        What needs no allocation, such as a hash grid, keeps its values. No two networks from one
        description share it: the first takes the object itself, and later ones take copies.
        """
        if not (is_subtype(dtype, Tensor) and dtype._dtype.is_float):
            raise TypeError(f"alloc: expected a float tensor type such as TensorXf16, got {dtype}")
        net = self._alloc(dtype, operator.index(size), generator_or(rng, _WEIGHT_SEED))[0]
        before, after = (
            {id(naming.array_at(p)) for p in naming.parameters(x)} for x in (self, net)
        )
        if not before <= after:  # This is no description but a network, which may be in training.
            return naming.separate(net)
        if net is self and not hasattr(self, "_layout"):
            net = copy.copy(self)
        if net is not self:
            vars(self).update(vars(naming.separate(self)))
        links.modules[id(net)] = net
        return net

    def _is_allocated(self) -> bool:
        """Whether this module has its own weights, whatever the state of those in it."""
        return True

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        """The allocated copy, and its number of outputs for `size` inputs (-1 if unknown).

        Unless a subclass overrides this, each module that it holds feeds the next.
        """

        def allocate(place: trees.Place) -> Module:
            nonlocal size
            module, size = place.value._alloc(dtype, size, rng)
            return module  # type: ignore[no-any-return]

        return naming.rebuilt(self, allocate, Module), size

    def update(self, other: Any = (), /, **arrays: object) -> None:
        """Take parameters from a mapping, such as a snapshot, another module or an optimizer.

        An optimizer that trains this module goes on from them. Keys that belong to something else
        are ignored. If no key matches, or a value does not fit, nothing changes.
        """
        if hasattr(other, "_serve") and not arrays:
            other._serve(self)
        else:
            is_mapping = hasattr(other, "keys") and not arrays
            assignment.update(self, other if is_mapping else dict(other, **arrays))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all its arrays and generators to a safetensors file, as if it were unpacked."""
        naming.require_weights("save", self)
        files.write(path, storage.contents_of(self))

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, and return this module. Its optimizer goes on from there.

        The module, packed or not, keeps its types and back end. If the file does not hold exactly
        its arrays, in their shapes, `ValueError` is raised and nothing changes.
        """
        naming.require_weights("load", self)
        for change in storage.changes_to(self, files.read(path), str(path)):
            change()
        return self

    def _set(self, attribute: str, value: object) -> None:
        link = links.trained_at(self, attribute)
        if link is None or value is not link.get() or not links.is_leaf(value):
            self[naming.dotted(self, (attribute,))] = value

    def _find(self, key: str, own: dict[str, naming.Group]) -> naming.Group:
        if key not in own:
            raise KeyError(f"{type(self).__name__} has no parameter {key!r}, only {list(own)}")
        return own[key]

    def __getitem__(self, key: str) -> Any:
        group = self._find(key, naming.named(self))
        links.modules[id(self)] = self
        if links.lent:
            links.lent.difference_update(links.to_all(group.places))
        return group.array

    def __setitem__(self, key: str, value: object) -> None:
        group = self._find(key, naming.with_aliases(self))
        assignment.assign(group, assignment.fitted(key, value, group))

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"cannot delete {key!r}: a module needs all its parameters")

    def __iter__(self) -> Iterator[str]:
        return iter(naming.named(self))

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return HANDLERS["Module.__deepcopy__"](self, memo)  # In `pickling.py`.

    def __len__(self) -> int:
        return len(naming.named(self))

    def __repr__(self) -> str:
        settings = (
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | type | Module) and name[0] != "_"
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    def _map_matrices(self, function: Callable[[ArrayBase | MatrixView], object]) -> Self:
        """What `pack` and `unpack` make of this module. A shared matrix stays shared."""
        done: dict[int, object] = {}

        def converted(place: trees.Place) -> object:
            if id(place.value) not in done and _is_matrix(place):
                done[id(place.value)] = function(place.value)
            return done.get(id(place.value), place.value) if _is_matrix(place) else place.value

        result = naming.rebuilt(self, converted, Tensor | MatrixView)
        links.modules[id(result)] = result
        links.note_packing(self, result)
        return result

    def _split(self) -> tuple[Sequence[object], Extra]:
        module, ties = naming.untied(self)
        return list(vars(module).values()), (tuple(vars(module)), ties)

    @classmethod
    def _join(cls, children: Sequence[object], extra: Extra) -> Self:
        module = object.__new__(cls)
        names, ties = extra
        vars(module).update(zip(names, children))
        for path, earlier in ties:  # One object is one parameter, in the copy too.
            links.tie(module, path, earlier)
        return module


def _has_read(frame: FrameType, name: str) -> bool:
    """Whether the statement that assigns an attribute has read it, as `m.w = f(m.w)` does."""
    found = False
    for step in dis.get_instructions(frame.f_code):
        if step.offset >= frame.f_lasti:
            break
        is_read = step.opname == "LOAD_ATTR" and step.argval == name
        found = is_read or (found and not step.opname.startswith(("STORE", "POP_TOP")))
    return found


def at_least(least: int, owner: Module, **setting: int) -> int:
    """The one setting given, which must be an integer no smaller than `least`."""
    ((name, value),) = setting.items()
    if operator.index(value) < least:
        raise ValueError(f"{type(owner).__name__}: expected {name} >= {least}, got {value}")
    return operator.index(value)


def one_of(choices: Collection[str], **setting: object) -> str:
    """The choice that the one setting given names, in either letter case."""
    ((name, value),) = setting.items()
    for choice in choices:
        if choice.lower() == str(value).lower():
            return choice
    raise ValueError(f"unknown {name} {value!r}: expected one of {', '.join(choices)}")


def generator_or(rng: Generator | None, seed: int) -> Generator:
    if not isinstance(rng, Generator | None):
        raise TypeError(f"expected a generator from jitcore.rng(seed=...) as rng, got {rng!r}")
    return Generator(seed) if rng is None else rng


def _is_matrix(place: trees.Place) -> bool:
    """Whether a tensor or a view is one for `matvec`, and the code around it can take a view."""
    value = place.value
    if is_tensor(value) and not (value.ndim in (1, 2) and value._dtype.is_float):
        return False
    if isinstance(place.owner, Texture) or place.kind.role is trees.Role.OBJECT:
        return False
    return all(getattr(p.owner, "_has_matrices", True) for p in place._lineage())
