"""Element-wise functions. Each takes any mix of arrays and Python numbers, or trees of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from math import inf, pi
from typing import Any, TypeVar, cast, overload

import numpy as np

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase, FlatBase, compute, highest_ranked
from jitcore.array.hints import (
    CombinesFloats,
    Component,
    Exactly,
    Floats,
    N,
    Numeric,
    T,
    Vector,
    combines_floats,
    gives_mask,
    keeps_floats,
    keeps_type,
)
from jitcore.array.kinds import MATRIX_RANKS, is_concrete_type
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir import semantics
from jitcore.ir.dtypes import VarType, kind_of
from jitcore.ir.ops import Op
from jitcore.ops.elementwise import named, over_trees

F = TypeVar("F", bound=Callable[..., object])
Leaf = ArrayBase | float


def is_float(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return kind_of(x.dtype) == "f"
    return x._dtype.is_float if isinstance(x, ArrayBase) else not hasattr(x, "__index__")


def _named(function: F, name: str, doc: str) -> F:
    return over_trees(named(function, name, doc))


def _entrywise(function: F) -> F:
    """`over_trees`, where a number beside a matrix is every entry, not the diagonal alone."""

    @functools.wraps(function)
    def plain(*operands: object) -> object:
        highest = highest_ranked(operands)
        if highest is None or highest._rank not in MATRIX_RANKS:
            return function(*operands)
        result = function(*(getattr(x, "array", x) for x in operands))
        assert isinstance(result, ArrayBase)
        return highest._as(result._dtype)(result)

    return cast(F, over_trees(plain))


def _unary(op: Op, doc: str) -> Callable[[N], N]:
    return _named(lambda x, /: compute(op, x), op.name.lower(), doc)


def _binary(op: Op, name: str, doc: str) -> CombinesFloats[[Numeric, Numeric]]:
    return combines_floats(_named(lambda a, b, /: compute(op, a, b), name, doc))


def _rounding(op: Op, doc: str) -> Callable[[N], N]:
    return _named(lambda x, /: compute(op, x) if is_float(x) else +x, op.name.lower(), doc)


def _on_bits(op: Op, *operands: Any) -> Any:
    """An op that depends on the size of its type. Python integers count as 32 bits if they fit."""
    if not all(isinstance(x, int) for x in operands):
        return compute(op, *operands)
    low, high = min(operands), max(operands)
    for dtype in VarType.UInt32, VarType.Int32, VarType.UInt64, VarType.Int64:
        if dtype.limits[0] <= low and high <= dtype.limits[1]:
            break
    encoded = [(dtype, dtype.encode(x)) for x in operands]
    return dtype.decode(semantics.compute_bits(op, dtype, encoded))


def _bits(op: Op, doc: str) -> Callable[[N], N]:
    return _named(lambda x, /: _on_bits(op, x), op.name.lower(), doc)


abs = _unary(Op.ABS, "The absolute value.")
sqrt = _unary(Op.SQRT, "The square root, correctly rounded.")
rsqrt = _unary(Op.RSQRT, "`1 / sqrt(x)`.")
cbrt = _unary(Op.CBRT, "The real cube root, which has the sign of x.")
exp = _unary(Op.EXP, "e to the power of x.")
exp2 = _unary(Op.EXP2, "2 to the power of x.")
log = _unary(Op.LOG, "The natural logarithm.")
log2 = _unary(Op.LOG2, "The logarithm to base 2.")
sin = _unary(Op.SIN, "The sine of an angle in radians, however large.")
cos = _unary(Op.COS, "The cosine of an angle in radians, however large.")
tan = _unary(Op.TAN, "The tangent of an angle in radians, however large.")
asin = _unary(Op.ASIN, "The inverse sine, in [-pi/2, pi/2]. NaN outside [-1, 1].")
acos = _unary(Op.ACOS, "The inverse cosine, in [0, pi]. NaN outside [-1, 1].")
atan = _unary(Op.ATAN, "The inverse tangent, in [-pi/2, pi/2].")
sinh = _unary(Op.SINH, "The hyperbolic sine.")
cosh = _unary(Op.COSH, "The hyperbolic cosine.")
tanh = _unary(Op.TANH, "The hyperbolic tangent.")
asinh = _unary(Op.ASINH, "The inverse hyperbolic sine.")
acosh = _unary(Op.ACOSH, "The inverse hyperbolic cosine. NaN below 1.")
atanh = _unary(Op.ATANH, "The inverse hyperbolic tangent. NaN outside [-1, 1].")
erf = _unary(Op.ERF, "The error function: the integral of `2 exp(-t^2) / sqrt(pi)` from 0 to x.")
erfinv = _unary(Op.ERFINV, "The inverse of `erf`. NaN outside [-1, 1].")
lgamma = _unary(Op.LGAMMA, "The logarithm of the gamma function's absolute value.")

floor = _rounding(Op.FLOOR, "The nearest whole number that is not greater, in the same type.")
ceil = _rounding(Op.CEIL, "The nearest whole number that is not smaller, in the same type.")
round = _rounding(Op.ROUND, "The nearest whole number, in the same type. Ties go to the even one.")
trunc = _rounding(Op.TRUNC, "The nearest whole number towards zero, in the same type.")

minimum = _binary(Op.MIN, "minimum", "The smaller one, or NaN if either is.")
maximum = _binary(Op.MAX, "maximum", "The greater one, or NaN if either is.")
fmin = _binary(Op.FMIN, "fmin", "The smaller one. If one is NaN, the other.")
fmax = _binary(Op.FMAX, "fmax", "The greater one. If one is NaN, the other.")

popcnt = _bits(Op.POPCNT, "The number of bits that are set.")
lzcnt = _bits(Op.LZCNT, "The number of zeros above the highest bit that is set.")
tzcnt = _bits(Op.TZCNT, "The number of zeros below the lowest bit that is set.")
brev = _bits(Op.BREV, "The bits in reverse order.")


@over_trees
def mul_hi(a: Numeric, b: Numeric, /) -> Any:
    """The upper half of the product of two integers, where `a * b` is the lower half."""
    return _on_bits(Op.MULHI, a, b)


@over_trees
def mul_wide(a: Numeric, b: Numeric, /) -> Any:
    """The whole product of two 32-bit integers, in 64 bits."""
    arrays = [x for x in (a, b) if isinstance(x, ArrayBase)]
    if any(not x._dtype.is_integer or x._dtype.bits > 32 for x in arrays):
        kinds = " and ".join(type(x).__name__ for x in (a, b))
        raise TypeError(f"mul_wide: expected integers of up to 32 bits, got {kinds}")
    signed = any(x._dtype.is_signed for x in arrays) or any(
        type(x) is int and x < 0 for x in (a, b)
    )
    dtype = VarType.Int64 if signed else VarType.UInt64
    return operator.mul(*(x._astype(dtype) if isinstance(x, ArrayBase) else x for x in (a, b)))


@keeps_type
@over_trees
def log2i(x: Leaf, /) -> object:
    """The logarithm to base 2 of a positive integer, rounded down."""
    if isinstance(x, ArrayBase):
        return x._dtype.bits - 1 - lzcnt(x)
    return operator.index(cast(int, x)).bit_length() - 1


def reinterpret_array(dtype: type[ArrayBase], value: Numeric, /) -> Any:
    """The bits of `value` as elements of the array type `dtype`, which must be of the same size."""
    if not is_concrete_type(dtype):
        raise TypeError(f"reinterpret_array: expected an array type such as UInt32, got {dtype!r}")
    target = dtype._dtype

    @over_trees
    def reinterpret(x: object) -> ArrayBase:
        if not isinstance(x, ArrayBase):
            raise TypeError(f"reinterpret_array: expected an array, got {type(x).__name__}")
        if x._dtype is target:
            return +x
        if x._dtype.bits != target.bits or VarType.Bool in (x._dtype, target):
            raise TypeError(
                f"reinterpret_array: expected numbers of one size, got {type(x).__name__} and "
                f"{dtype.__name__}. To convert the values, call {dtype.__name__}(x)"
            )
        if isinstance(x, Variable):
            return x._as(target)._like(primitives.bitcast(x, target))
        return x._lift(reinterpret, (x,))

    return reinterpret(value)


@overload
def select(
    condition: FlatBase | bool, a: Vector[T, Component], b: Vector[T, Component], /
) -> T: ...
@overload
def select(condition: FlatBase | bool, a: Exactly[T], b: Exactly[T], /) -> T: ...
@overload
def select(condition: FlatBase | bool, a: Floats[T], b: float, /) -> T: ...
@overload
def select(condition: FlatBase | bool, a: float, b: Floats[T], /) -> T: ...
@overload
def select(condition: Numeric, a: object, b: object, /) -> Any: ...
@over_trees
def select(condition: Numeric, a: object, b: object, /) -> object:
    """`a` where `condition` holds, else `b`."""
    if isinstance(condition, bool) and highest_ranked((a, b)) is None:
        return a if condition else b
    if not isinstance(a, ArrayBase) and isinstance(a, str | None) and a == b:
        return a
    return compute(Op.SELECT, condition, a, b)


@combines_floats
@over_trees
def fma(a: Numeric, b: Numeric, c: Numeric, /) -> object:
    """`a * b + c`, rounded once."""
    return compute(Op.FMA, a, b, c)


@combines_floats
@over_trees
def power(a: Numeric, b: Numeric, /) -> object:
    """`a ** b`. A negative base takes a whole exponent. Python numbers give a float."""
    if isinstance(a, int) and not isinstance(b, ArrayBase):
        a = float(a)
    return compute(Op.POW, a, b)


@combines_floats
@over_trees
def hypot(a: Numeric, b: Numeric) -> object:
    """`sqrt(a^2 + b^2)`, with no overflow or underflow on the way."""
    return compute(Op.HYPOT, a, b)


@combines_floats
@over_trees
def atan2(y: Numeric, x: Numeric, /) -> object:
    """The angle of the point (x, y), in [-pi, pi]."""
    return compute(Op.ATAN2, y, x)


@combines_floats
@over_trees
def copysign(a: Numeric, b: Numeric, /) -> object:
    """The magnitude of `a` with the sign of `b`. The sign of a zero counts."""
    if is_float(a) or is_float(b):
        return compute(Op.COPYSIGN, a, b)
    return mulsign(cast(Leaf, abs(a)), cast(Leaf, b))


def sincos(x: N, /) -> tuple[N, N]:
    """`(sin(x), cos(x))`. The two share most of their work."""
    return sin(x), cos(x)


def sincosh(x: N, /) -> tuple[N, N]:
    """`(sinh(x), cosh(x))`."""
    return sinh(x), cosh(x)


@keeps_floats
@over_trees
def deg2rad(x: Leaf, /) -> object:
    """An angle in degrees, in radians."""
    return x * (pi / 180)


@keeps_floats
@over_trees
def rad2deg(x: Leaf, /) -> object:
    """An angle in radians, in degrees."""
    return x * (180 / pi)


@combines_floats
@over_trees
def mulsign(a: Leaf, b: Leaf, /) -> object:
    """`a * sign(b)`. Signed integers keep their type, and unsigned ones get one that has a sign."""
    if is_float(a) or (is_float(b) and not isinstance(a, ArrayBase)):
        return a * sign(b)
    if isinstance(a, ArrayBase) and not a._dtype.is_signed:
        a = select(True, a, b)
    return select(compute(Op.LT, b, 0), compute(Op.NEG, a), a)


@keeps_type
@over_trees
def square(x: Leaf, /) -> object:
    """`x * x`."""
    return x * x


@keeps_floats
@over_trees
def rcp(x: Numeric, /) -> object:
    """`1 / x`."""
    return compute(Op.DIV, 1, x)


@combines_floats
@over_trees
def clip(value: Numeric, min: Numeric, max: Numeric) -> object:
    """`minimum(maximum(value, min), max)`."""
    return minimum(maximum(value, min), max)


@combines_floats
@over_trees
def lerp(a: Numeric, b: Numeric, t: Any) -> object:
    """`(1 - t) a + t b`, which is exactly `a` at t = 0 and `b` at t = 1."""
    t = t if is_float(t) else t / 1  # An unsigned one could not be negated.
    return fma(b, t, fma(a, -t, a))


@combines_floats
@_entrywise
def step(a: Numeric, b: Numeric, /) -> object:
    """0 where `a < b`, else 1, in the type of `a + b`."""
    one = compute(Op.SELECT, True, 1, maximum(a, b))
    return compute(Op.SELECT, compute(Op.LT, a, b), 0, one)


@keeps_type
@_entrywise
def sign(x: Leaf, /) -> object:
    """1 where `x >= 0` and -1 where `x < 0`, in the type of x. NaN stays NaN."""
    one = 1.0 if is_float(x) else 1
    positive = select(x >= 0, one, x)
    unsigned = isinstance(x, ArrayBase) and x._dtype.kind == "u"
    return positive if unsigned else select(x < 0, -one, positive)


@keeps_type
@_entrywise
def relative_grad(x: Leaf, /) -> object:
    """Ones with the derivative of `x / detach(x)`, and with none where x is 0."""
    safe = select(x == 0, 1.0, x)
    if not isinstance(safe, ArrayBase):
        return 1.0
    return derivatives.replace_grad(select(True, 1.0, safe), safe / derivatives.detach(safe))


# A derivative of zero times an infinite one is NaN, so the lanes outside the domain get a harmless
# argument as well as another result.


@keeps_type
@_entrywise
def safe_sqrt(x: Leaf, /) -> object:
    """`sqrt(maximum(x, 0))`, with a derivative of 0 wherever x is not positive."""
    return select(x <= 0, 0.0, sqrt(select(x <= 0, 1.0, x)))


@keeps_type
@_entrywise
def safe_asin(x: Leaf, /) -> object:
    """`asin(clip(x, -1, 1))`, with a derivative of 0 at the ends and beyond."""
    outside = abs(x) >= 1
    return select(outside, copysign(pi / 2, x), asin(select(outside, 0.0, x)))


@keeps_type
@_entrywise
def safe_acos(x: Leaf, /) -> object:
    """`acos(clip(x, -1, 1))`, with a derivative of 0 at the ends and beyond."""
    return select(x >= 1, 0.0, select(x <= -1, pi, acos(select(abs(x) >= 1, 0.0, x))))


@gives_mask
@over_trees
def isnan(x: Numeric, /) -> object:
    """Whether x is NaN."""
    return compute(Op.NE, x, x)


@gives_mask
@_entrywise
def isinf(x: Numeric, /) -> object:
    """Whether x is infinite, of either sign."""
    return abs(x) == inf if is_float(x) else x != x


@gives_mask
@over_trees
def isfinite(x: Numeric, /) -> object:
    """Whether x is neither infinite nor NaN."""
    return compute(Op.LT, abs(x), inf) if is_float(x) else x == x
