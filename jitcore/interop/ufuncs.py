"""NumPy's ufuncs on our arrays: lazy where a table has them, and otherwise NumPy's own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcore.algebra.algebras import Algebra
from jitcore.array import elements
from jitcore.array.base import ArrayBase, highest_ranked, is_operand
from jitcore.array.derivatives import detach
from jitcore.array.kinds import is_tensor
from jitcore.array.protocols import implements
from jitcore.array.tensor import shaped
from jitcore.interop import numpy_functions
from jitcore.ir import semantics
from jitcore.ir.dtypes import VarType
from jitcore.ops import mathematics as m

# With the method that answers if only the right operand is ours: `ndarray + array` comes here too.
_OPERATORS = {
    "add": "add radd", "subtract": "sub rsub", "multiply": "mul rmul", "power": "pow rpow",
    "divide": "truediv rtruediv", "floor_divide": "floordiv rfloordiv", "remainder": "mod rmod",
    "divmod": "divmod rdivmod", "matmul": "matmul rmatmul",
    "bitwise_and": "and rand", "bitwise_or": "or ror", "bitwise_xor": "xor rxor",
    "left_shift": "lshift rlshift", "right_shift": "rshift rrshift",
    "equal": "eq eq", "not_equal": "ne ne", "less": "lt gt", "greater": "gt lt",
    "less_equal": "le ge", "greater_equal": "ge le",
}  # fmt: skip

_SAME_NAME = """
    sqrt cbrt exp exp2 log log2 sin cos tan sinh cosh tanh hypot copysign
    floor ceil trunc square minimum maximum fmin fmax isnan isinf isfinite
"""
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: getattr(m, name) for name in _SAME_NAME.split()},
    **{f"arc{name}": getattr(m, f"a{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"arc{name}": getattr(m, f"a{name}") for name in ("sinh", "cosh", "tanh")},
    **dict.fromkeys(("absolute", "fabs"), m.abs),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("positive", "conjugate"), operator.pos),
    "negative": operator.neg,
    "invert": operator.invert,
    "rint": m.round,
    "sign": lambda x: m.select(x == 0, 0, m.sign(x)),
    "log10": lambda x: m.log2(x) * math.log10(2),
    "reciprocal": lambda x: type(x)(1 / x),
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
}


def _log1p(x: ArrayBase) -> object:
    """The rounding of `1 + x` is made up for by a constant, which leaves the derivative alone."""
    total = 1 + x
    error = detach((x - (total - 1)) / total)
    return m.log(total) + m.select(m.isfinite(error), error, 0)


def _expm1(x: ArrayBase) -> object:
    half = m.clip(x, -1, 1) / 2
    return m.select(abs(x) < 1, 2 * m.sinh(half) * m.exp(half), m.exp(x) - 1)


def _logaddexp(a: ArrayBase, b: ArrayBase) -> object:
    high, low = m.select(a > b, a, b), m.select(a > b, b, a)
    return high + m.select(m.isinf(high), 0, _log1p(m.exp(low - high)))


# Untracked arrays get NumPy's own result.
_FOR_DERIVATIVES: dict[np.ufunc, Callable[..., object]] = {
    np.log1p: _log1p,
    np.expm1: _expm1,
    np.logaddexp: _logaddexp,
}


def _truth(x: object) -> Any:
    return x != 0 if isinstance(x, ArrayBase | int | float) else np.asarray(x, bool)


def _as_float(x: object) -> object:
    return x._astype(VarType.Float64) if isinstance(x, ArrayBase) and not x._dtype.is_float else x


def _lazily(ufunc: np.ufunc, inputs: tuple[object, ...]) -> object:
    """The result as one of our arrays, or NotImplemented."""
    name, leads = ufunc.__name__, isinstance(inputs[0], ArrayBase)
    if getattr(np, name, None) is not ufunc or not all(map(is_operand, inputs)):
        return NotImplemented
    # NumPy multiplies matrices by the element, and knows no dot product per lane.
    per_lane_product = name == "matmul" and not is_tensor(inputs[0])
    differs = per_lane_product or any(isinstance(x, Algebra) for x in inputs)
    if name in _OPERATORS and not (leads and differs):
        ours, other = inputs if leads else inputs[::-1]
        method = getattr(ours, f"__{_OPERATORS[name].split()[not leads]}__", None)
        return NotImplemented if method is None else method(other)
    if name not in _FUNCTIONS or differs:
        return NotImplemented
    floats = any(isinstance(x, ArrayBase) and x._dtype.is_float for x in inputs)
    if not floats and not any(loop.startswith("l") for loop in ufunc.types):
        inputs = tuple(map(_as_float, inputs))
    return _FUNCTIONS[name](*inputs)


_METHODS: dict[tuple[np.ufunc, str], Callable[..., object]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.minimum, "reduce"): np.min,
    (np.maximum, "reduce"): np.max,
    (np.add, "accumulate"): np.cumsum,
}


def _on_host(value: object) -> object:
    return (
        semantics.plain(value.numpy())
        if isinstance(value, ArrayBase)
        else numpy_functions.constants(value)
    )


def _beside_numpy(value: object) -> object:
    """An Element as a tensor, which broadcasts against a NumPy array of any shape."""
    return shaped(elements.as_array(value), ()) if elements.is_varying(value) else value


@implements("__array_ufunc__")
def _array_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[object, ...], kwargs: dict[str, Any]
) -> object:
    plain, ours = method == "__call__" and not kwargs, highest_ranked(inputs) is not None
    if plain and ours and (result := _lazily(ufunc, inputs)) is not NotImplemented:
        return result
    targets = inputs[:1] if method == "at" else kwargs.get("out", ())
    if any(isinstance(target, ArrayBase) for target in targets):
        raise TypeError(
            f"numpy.{ufunc.__name__} cannot write to a jitcore array. Assign its result, or use "
            "jitcore.scatter_reduce"
        )
    tracked = numpy_functions.tracked_among((inputs, *kwargs.values()))
    if tracked and plain and not ours:
        if numpy_functions.are_numbers(inputs):
            return numpy_functions.on_numbers(ufunc, inputs, tracked)
        if any(map(elements.is_varying, inputs)) and "dd->?" not in ufunc.types:
            return ufunc(*map(_beside_numpy, inputs))
    if tracked and plain and ufunc in _FOR_DERIVATIVES:
        return _FOR_DERIVATIVES[ufunc](*inputs)
    if tracked and (ufunc, method) in _METHODS and not targets:
        return _METHODS[ufunc, method](*inputs, **{"axis": 0, **kwargs})
    compute = getattr(ufunc, method)
    if tracked and targets and not numpy_functions.is_constant(targets):
        raise TypeError(numpy_functions.refusal(ufunc.__name__))
    result = compute(*map(_on_host, inputs), **{key: _on_host(x) for key, x in kwargs.items()})
    return numpy_functions.checked(ufunc.__name__, result, tracked) if tracked else result
