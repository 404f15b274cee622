"""NumPy's functions on our arrays.

They read the arrays back and give NumPy's own result, unless that would lose a derivative or the
arrays belong to a symbolic body. Then jitcore's counterpart computes it, with NumPy's meaning of
the axes, or else the call is refused.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import numpy.typing as npt

from jitcore.algebra.algebras import Complex2
from jitcore.array import elements, protocols
from jitcore.array.base import ArrayBase, highest_ranked
from jitcore.array.derivatives import detach
from jitcore.array.elements import Element
from jitcore.array.flat import flat_type
from jitcore.array.nested.vectors import Nested
from jitcore.array.protocols import implements
from jitcore.array.tensor import Tensor, shaped
from jitcore.interop.counterparts import TABLE
from jitcore.ir.dtypes import NDArray, kind_of
from jitcore.ir.semantics import plain
from jitcore.ops.lifting import like_kind
from jitcore.trees import variables

# These look at values or shapes, convert as `asarray` does, or have the derivative zero.
_NO_DERIVATIVE = """
    shape ndim size allclose isclose array_equal array_equiv array2string array_repr array_str
    save savez savez_compressed savetxt histogram histogram2d histogramdd histogram_bin_edges
    zeros_like ones_like empty_like round around fix result_type iscomplexobj isrealobj imag
    require asarray_chkfinite
"""
_HARMLESS = frozenset(_NO_DERIVATIVE.split())
_OBSERVERS = (
    "numpy.testing", "_pytest", "matplotlib", "mpl_toolkits", "seaborn", "plotly", "pandas", "PIL",
    "imageio", "wandb", "tensorboard", "scipy.io", "scipy.optimize",
)  # fmt: skip
_LIBRARIES = "numpy.", "scipy."
_NDARRAY = np.empty(0)

Tracked = list[ArrayBase | Element]


def _leaves(value: object) -> Iterator[ArrayBase | Element]:
    """The arrays of ours and the Elements in nested lists."""
    if isinstance(value, ArrayBase | Element):
        yield value
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {float, int}:
        for entry in value:
            yield from _leaves(entry)


def _arrays(value: object) -> Iterator[ArrayBase]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, ArrayBase))


def _mapped(function: Callable[[ArrayBase | Element], object], value: Any) -> Any:
    if type(value) in (list, tuple) and next(_leaves(value), None) is not None:
        return type(value)(_mapped(function, entry) for entry in value)
    return function(value) if isinstance(value, ArrayBase | Element) else value


def _varies(leaf: object) -> bool:
    return elements.is_varying(leaf) or any(map(elements.varying, variables(leaf)))


def _is_symbolic(arguments: object) -> bool:
    return any(x._node.scope is not None for x in variables(list(_arrays(arguments))))


def constants(value: object) -> Any:
    """Nested lists without the derivatives in them."""
    return _mapped(lambda x: detach(x) if isinstance(x, Element) or _varies(x) else x, value)


def for_numpy(value: object) -> Any:
    """`constants`, with Float32 for BFloat16, in which NumPy's sums would stall."""

    def widened(x: ArrayBase | Element) -> object:
        return x._astype(x._dtype.wide) if isinstance(x, ArrayBase) and x._dtype.dropped else x

    return _mapped(widened, constants(value))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _only_displays(frame: FrameType | None) -> bool:
    """Whether the code that calls NumPy only shows or compares values."""
    while frame is not None:
        module = _module_of(frame)
        if module.startswith(_OBSERVERS):
            return True
        if not module.startswith((*_LIBRARIES, __package__, protocols.__name__)):
            break
        frame = frame.f_back
    return False


def tracked_among(arguments: object) -> Tracked:
    """The arrays and Elements among some arguments whose derivatives have to be kept."""
    found = list(filter(_varies, _leaves(arguments)))
    return [] if found and _only_displays(sys._getframe()) else found


def are_numbers(args: Sequence[object]) -> bool:
    return all(isinstance(x, int | float | np.number | None) for x in args)


def is_constant(result: object) -> bool:
    """Whether it is made of integers, Booleans or text. None means that NumPy wrote somewhere."""
    if isinstance(result, list | tuple):
        return all(map(is_constant, result))
    return result is not None and kind_of(np.asarray(result).dtype) not in "fc"


def refusal(name: str) -> str:
    return (
        f"this call of {name} is computed by NumPy, which would lose the derivative. Use jitcore's "
        "functions, or pass x.numpy()"
    )


def checked(name: str, result: object, tracked: Tracked) -> object:
    """What NumPy computed from tracked values. A number is refused when it is differentiated."""
    if is_constant(result):
        return result
    if not isinstance(result, float | np.floating):
        raise TypeError(refusal(name))
    first = tracked[0]
    kind = flat_type(first) if isinstance(first, ArrayBase) else first._sources[0].kind
    return elements.refusing(float(result), kind, refusal(name))


def on_numbers(function: Callable[..., object], args: Sequence[object], tracked: Tracked) -> object:
    """NumPy's result for some Elements. Its derivative waits until it is needed."""
    result = function(*constants(args))
    if isinstance(result, float | np.floating):
        return elements.derived(result, function, args)
    return checked(function.__name__, result, tracked)


def _from_element(leaf: ArrayBase | Element) -> object:
    if not isinstance(leaf, Element):
        return leaf
    return shaped(elements.as_array(leaf), ()) if elements.is_varying(leaf) else float(leaf)


def lifted(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The result in the kind of array that the arguments have, or NotImplemented."""
    highest = highest_ranked(arrays := list(_arrays((args, *kwargs.values()))))
    if any(isinstance(x, Complex2) for x in arrays):
        return NotImplemented  # NumPy reads these as complex numbers.
    args = _mapped(_from_element, args)
    kwargs = {key: _mapped(_from_element, x) for key, x in kwargs.items()}
    kwargs = {key: x for key, x in kwargs.items() if x is not None or key not in ("dtype", "out")}
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    result = function(*args, **kwargs)
    if not isinstance(result, Tensor) or isinstance(highest, Tensor):
        return result
    if result.ndim <= 1 and highest is not None:
        return result.array
    is_vector = isinstance(highest, Nested) and result.shape == highest.shape
    return like_kind(result, highest) if highest is not None and is_vector else result


@implements("__array_function__")
def _array_function(
    function: Callable[..., object],
    types: Sequence[type],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    if not all(issubclass(kind, ArrayBase | Element | np.ndarray) for kind in types):
        return NotImplemented
    arguments, name = (args, *kwargs.values()), function.__name__
    tracked = [] if name in _HARMLESS else tracked_among(arguments)
    if tracked and are_numbers(args) and not kwargs:
        return on_numbers(function, args, tracked)
    own = TABLE.get(function) if tracked or _is_symbolic(arguments) else None
    if own is not None and (result := lifted(own, *args, **kwargs)) is not NotImplemented:
        return result
    args, kwargs = for_numpy(args), {key: for_numpy(value) for key, value in kwargs.items()}
    result = _NDARRAY.__array_function__(function, (np.ndarray,), args, kwargs)
    return checked(name, result, tracked) if tracked else result


@implements("__array__")
def _array(array: ArrayBase, dtype: npt.DTypeLike | None, copy: bool | None) -> NDArray:
    """`np.asarray` takes values out. NumPy's and SciPy's functions must not do so unnoticed."""
    if copy is False:
        raise ValueError("converting to NumPy always copies")
    frame: FrameType | None = sys._getframe(2)  # The caller of `__array__`.
    library = called = ""
    while frame is not None and _module_of(frame).startswith(_LIBRARIES):
        library, called = _module_of(frame).partition(".")[0], frame.f_code.co_name
        frame = frame.f_back
    if called and called not in _HARMLESS and tracked_among(array):
        raise TypeError(
            f"{library}.{called} would lose the derivative of an array that it converts. Use "
            "jitcore's functions, join a list of arrays with jitcore.stack, or pass x.numpy()"
        )
    return np.asarray(plain(array.numpy()) if called else array.numpy(), dtype)
