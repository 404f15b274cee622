"""Arrays of instances: in each lane, one of a few Python objects, whose methods the lanes call."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from jitcore.array.flat import FlatArray
from jitcore.control.branches import switch
from jitcore.ops.gather_scatter import gather
from jitcore.ops.lifting import as_tensor

T = TypeVar("T")
R = TypeVar("R")


class Instances(Generic[T]):
    """`objects[index]` in each lane. It is a tree, so it can be selected and carried through loops.

    Calling a method of the objects, or reading an attribute, goes through `dispatch`. An
    attribute that is a Python number in all of them gives an array. The lanes of None get zeros.
    """

    def __init__(self, objects: Iterable[T], index: FlatArray) -> None:
        if not isinstance(index, FlatArray) or not index._dtype.is_integer:
            raise TypeError(f"Instances: expected an array of integers, got {type(index).__name__}")
        self.objects, self.index = tuple(objects), type(index)(index)

    def _split(self) -> tuple[Sequence[object], object]:
        return (self.index,), _Same(self.objects)

    @classmethod
    def _join(cls, children: Sequence[FlatArray], same: _Same) -> Self:
        result = object.__new__(cls)
        vars(result).update(objects=same.objects, index=children[0])
        return result

    def __len__(self) -> int:
        return len(self.index)

    def __getattr__(self, name: str) -> Any:
        objects = () if name[0] == "_" or name == "objects" else self.objects
        present = [x for x in objects if x is not None]
        if not present or not all(hasattr(x, name) for x in present):
            raise AttributeError(f"not all of these instances have the attribute {name!r}")
        values = [None if x is None else getattr(x, name) for x in self.objects]
        if all(callable(getattr(x, name)) for x in present):
            return functools.partial(_call, self.index, values)
        if all(isinstance(getattr(x, name), int | float) for x in present):
            table = as_tensor([False if x is None else x for x in values], self.index).array
            return gather(type(table), table, self.index)
        return dispatch(self, operator.attrgetter(name))


def _call(
    index: FlatArray,
    methods: Sequence[Callable[..., object] | None],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Call a method in each lane. It gets `mode` and `label` itself if it has such parameters."""
    present = [method for method in methods if method is not None]
    for name in kwargs.keys() & {"mode", "label"}:
        if any(name in inspect.signature(method).parameters for method in present):
            own = {name: kwargs.pop(name)}
            methods = [method and functools.partial(method, **own) for method in methods]
    return switch(index, methods, *args, **kwargs)


class _Same:
    """Objects that are compared by identity, whatever their own `==` does."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        self.objects = objects

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.objects)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and [*map(id, self.objects)] == [*map(id, other.objects)]


def dispatch(inst: Instances[T], target: Callable[..., R], *args: object, **kwargs: object) -> R:
    """`target(instance, *args, **kwargs)` in each lane, with the masks and modes of `switch`."""
    if not isinstance(inst, Instances):
        raise TypeError(f"dispatch: expected Instances(objects, index), got {type(inst).__name__}")
    targets = [None if x is None else functools.partial(target, x) for x in inst.objects]
    result: R = switch(inst.index, targets, *args, **kwargs)
    return result
