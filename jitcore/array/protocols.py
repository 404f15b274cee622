"""The methods through which NumPy, DLPack and `pickle` reach our classes.

Their code needs the folders above this one. So each method looks up its handler in a table, as
NumPy recommends for `__array_function__`, and the file that its docstring names fills in the row.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from jitcore.ir.dtypes import NDArray

F = TypeVar("F", bound=Callable[..., object])

HANDLERS: dict[str, Callable[..., Any]] = {}


def implements(name: str) -> Callable[[F], F]:
    """Register a function as the handler of the method or operation with this name."""

    def register(function: F) -> F:
        HANDLERS[name] = function
        return function

    return register


class NumPyOverrides:
    """Takes over NumPy's calls on instances: see `ufuncs.py` and `numpy_functions.py`."""

    __slots__ = ()

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        return HANDLERS["__array_ufunc__"](ufunc, method, inputs, kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        return HANDLERS["__array_function__"](function, types, args, kwargs)


class Exportable:
    """Hands its values to other libraries: see `numpy_functions.py` and `exchange.py`."""

    __slots__ = ()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        values: NDArray = HANDLERS["__array__"](self, dtype, copy)
        return values

    def __dlpack__(
        self,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return HANDLERS["__dlpack__"](self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = HANDLERS["__dlpack_device__"](self)
        return kind, index

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return dict(HANDLERS["__cuda_array_interface__"](self))


class Pickled:
    """Is pickled in a versioned form that names no private class: see `pickling.py`."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return tuple(HANDLERS["__reduce__"](self))


class PickledObject(Pickled):
    """A `Pickled` object whose shallow copies share its attributes."""

    def __copy__(self) -> Self:
        # `copy.copy` would go through `__reduce__`, which evaluates and detaches.
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result
