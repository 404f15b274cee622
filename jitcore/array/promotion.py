"""The type in which an op on mixed operands is computed.

No conversion changes the sign of an operand or makes it infinite. Only a result may wrap or
overflow, as it would in its type anyway.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from jitcore.array import signs
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir import semantics
from jitcore.ir.dtypes import Number, VarType, kind_of, sized
from jitcore.ir.ops import Op

Scalar = Variable | Number
_BOOL, _WIDEST = VarType.Bool, (VarType.Int64, VarType.UInt64)
_SELECT, _DIV, _AND, _POW = Op.SELECT, Op.DIV, Op.AND, Op.POW
_SIGNED = {dtype for dtype in VarType if dtype.is_signed}
_EXTREMA = Op.MIN, Op.MAX, Op.FMIN, Op.FMAX
_SMALL_POWERS = 1, 2, 3, 4, 5  # These are computed as products.
_HALF_ZERO, _HALF_NORMAL, _HALF_INFINITE = 2.0**-25, 2.0**-14, 65520  # Where rounding changes.


def arithmetic_dtype(dtypes: Collection[VarType]) -> VarType:
    """The type of a sum or a product of arrays of these types: mostly the highest."""
    dtype = _BOOL
    for other in dtypes:
        if other.rank > dtype.rank:
            dtype = other
        elif other.rank == dtype.rank and other is not dtype:  # Neither holds the other's values.
            dtype = dtype.wide
    small = dtype.kind == "u" and dtype.bits < 32
    return VarType.Int32 if small and not _SIGNED.isdisjoint(dtypes) else dtype


def holding_dtype(name: str, dtypes: Collection[VarType]) -> VarType:
    """The type in which the function `name` passes on elements of any of these types."""
    dtype = arithmetic_dtype(dtypes)
    if dtype.kind == "u" and not _SIGNED.isdisjoint(dtypes):
        return signs.holder(name, dtype)
    return VarType.Float32 if dtype.is_half and not _fit_half(dtypes) else dtype


def _fit_half(dtypes: Collection[VarType]) -> bool:
    return all(dtype.is_float or dtype.bits == 8 for dtype in dtypes)


def _dtypes(operands: Sequence[object]) -> list[VarType]:
    dtypes = []
    for operand in operands:
        if isinstance(operand, Variable):
            dtypes.append(operand._node.dtype)
    return dtypes


def with_numbers(dtype: VarType, operands: Sequence[object]) -> VarType:
    """A number raises only the kind of a type, to 32 bits."""
    for operand in () if dtype.is_float else operands:
        operand = operand.item() if isinstance(operand, np.generic) else operand
        if isinstance(operand, float | np.floating):
            return VarType.Float32
        if dtype is _BOOL and isinstance(operand, int) and type(operand) is not bool:
            dtype = VarType.Int32
    return dtype


def exceeds_half(number: Number, low: float = _HALF_NORMAL) -> bool:
    """Whether Float16 has no normal value near a number: a finite one other than 0."""
    size = abs(number)
    return 0 < size < low or _HALF_INFINITE <= size < math.inf


def common_dtype(operands: Sequence[object]) -> VarType:
    """The type for a list of variables and numbers that go into arithmetic together."""
    dtype = with_numbers(arithmetic_dtype(_dtypes(operands)), operands)
    numbers = (x for x in operands if isinstance(x, int | float | np.number))
    overflows = dtype.narrow_range and any(exceeds_half(float(x), 0) for x in numbers)
    return VarType.Float32 if overflows else dtype


def sum_dtype(dtype: VarType) -> VarType:
    """The type of a sum of such elements. Small integers give 64 bits. Booleans are counted."""
    if dtype.is_integer and dtype.bits < 32:
        return sized(dtype.kind, 64)
    return VarType.UInt32 if dtype is _BOOL else dtype


def quotient_dtype(dtype: VarType) -> VarType:
    """The type of a quotient or a mean of such elements: always a float."""
    if dtype.is_float:
        return dtype
    return VarType.Float64 if dtype.bits == 64 else VarType.Float32


def convert(operand: Scalar, dtype: VarType, like: Variable) -> Variable:
    """An operand as a variable of type `dtype`. A number goes to the device of `like`."""
    if not isinstance(operand, Variable):
        return primitives.literal(like._node.device, dtype, operand)
    return operand if operand._node.dtype is dtype else primitives.cast(operand, dtype)


def _limits(operand: Scalar) -> tuple[Number, Number]:
    return operand._node.dtype.limits if isinstance(operand, Variable) else (operand, operand)


def _compare_integers(op: Op, a: Scalar, b: Scalar, dtype: VarType, like: Variable) -> Variable:
    """Compare by value, even where neither type holds the values of the other."""
    (a_low, a_high), (b_low, b_high) = _limits(a), _limits(b)
    for common in dtype, *_WIDEST:
        low, high = common.limits
        if low <= a_low and low <= b_low and a_high <= high and b_high <= high:
            return primitives.elementwise(op, convert(a, common, like), convert(b, common, like))
    # Rounding keeps the order. Values that it makes equal have the same sign and close bits.
    rough = [convert(x, VarType.Float64, like) for x in (a, b)]
    wrapped = [x if isinstance(x, Variable) else int(x) % 2**64 for x in (a, b)]
    gap = primitives.elementwise(Op.SUB, *(convert(x, VarType.UInt64, like) for x in wrapped))
    fine = apply(op, (primitives.bitcast(gap, VarType.Int64), 0))
    return apply(Op.SELECT, (apply(Op.EQ, rough), fine, apply(op, rough)))


def _small_power(base: Variable, exponent: int) -> Variable:
    if exponent == 1:
        return base
    half = _small_power(base, exponent // 2)
    square = primitives.elementwise(Op.MUL, half, half)
    return primitives.elementwise(Op.MUL, square, base) if exponent % 2 else square


def _working_dtype(op: Op, dtype: VarType, operands: Sequence[Scalar]) -> VarType:
    """The float type that holds the operands well enough for a result of type `dtype`."""
    dtypes = _dtypes(operands)
    if op.comparison and not all(other.is_float for other in dtypes):
        exact = len(dtypes) == 2 and all(x.is_float or x.bits <= dtype.mantissa + 1 for x in dtypes)
        return dtype if exact else VarType.Float64
    if not dtype.is_half:
        return dtype
    # A subnormal element equals the number that it was made of.
    low = _HALF_ZERO if op.comparison else _HALF_NORMAL
    numbers = (x for x in operands if dtype.narrow_range and not isinstance(x, Variable))
    wide = not _fit_half(dtypes) or any(exceeds_half(x, low) for x in numbers)
    return VarType.Float32 if wide else dtype


def _select(operands: Sequence[Scalar], like: Variable) -> Variable:
    condition, *values = operands
    if isinstance(condition, Variable) and condition._node.dtype is not _BOOL:
        raise TypeError(f"select: expected a Bool condition, got {condition._node.dtype.name}")
    dtype = with_numbers(holding_dtype("select", _dtypes(values)), values)
    choices = [convert(value, dtype, like) for value in values]
    return primitives.elementwise(_SELECT, convert(condition, _BOOL, like), *choices)


def apply(op: Op, operands: Sequence[Scalar]) -> Variable:
    """An element-wise op on variables and numbers of any types."""
    like = operands[0]
    if not isinstance(like, Variable):
        like = next(operand for operand in operands if isinstance(operand, Variable))
    if len(operands) == 1:
        return primitives.elementwise(op, like)
    if op is _SELECT:
        return _select(operands, like)
    dtypes = _dtypes(operands)
    dtype = with_numbers(arithmetic_dtype(dtypes), operands)
    if op.comparison and dtype.is_integer:
        return _compare_integers(op, operands[0], operands[1], dtype, like)
    if dtype.kind == "u" and op in signs.RULES and not _SIGNED.isdisjoint(dtypes):
        a, b = (convert(x, sized(own.kind, dtype.bits), like) for x, own in zip(operands, dtypes))
        return signs.RULES[op][dtypes[1].is_signed](a, b)
    if op is _DIV:
        dtype = quotient_dtype(dtype)
    elif op in _EXTREMA and dtype.is_half:
        dtype = holding_dtype(op.name.lower(), dtypes)
    elif op is _AND and dtype is not _BOOL and common_dtype(operands[1:]) is _BOOL:
        return _select((operands[1], operands[0], 0), like)
    elif op is _POW and not isinstance(operands[1], Variable) and operands[1] in _SMALL_POWERS:
        return _small_power(convert(like, dtype, like), int(operands[1]))
    working, converted = dtype, []
    if dtype.is_half or (op.comparison and dtype.is_float):
        working = _working_dtype(op, dtype, operands)
    for operand in operands:
        converted.append(convert(operand, working, like))
    result = primitives.elementwise(op, *converted)
    return result if working is dtype or op.comparison else convert(result, dtype, like)


def on_host(op: Op, operands: Sequence[object]) -> Number:
    """An element-wise op on Python numbers alone."""
    for operand in operands:
        is_scalar = isinstance(operand, np.generic) and kind_of(operand.dtype) in "biuf"
        if not (is_scalar or isinstance(operand, int | float)):
            raise TypeError(
                f"{op.name.lower()}: expected arrays or numbers, got {type(operand).__name__}"
            )
    conditions = [np.array([operands[0]], bool)] if op is _SELECT else []
    values = semantics.plain(np.array(operands[len(conditions) :]))
    kind = "f" if op.kinds == "f" else values.dtype.kind
    dtype = {"b": _BOOL, "i": VarType.Int64, "u": VarType.UInt64}.get(kind, VarType.Float64)
    if dtype.kind not in op.kinds:
        raise TypeError(f"{op.name.lower()} is not defined for {dtype.name}")
    columns = values.astype(dtype.numpy)[:, None]
    result: Number = semantics.compute(
        op, _BOOL if op.comparison else dtype, *conditions, *columns
    ).item()
    return result
