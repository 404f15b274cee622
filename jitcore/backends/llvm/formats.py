"""How elements are held. In registers a Bool is a bit, and a 16-bit float the equal float."""

from __future__ import annotations

import math

from jitcore.backends.llvm.writer import Function, Reg
from jitcore.ir.dtypes import VarType
from jitcore.lowering.cpu.target import Target

_FLOATS = {dtype: "double" if dtype.bits == 64 else "float" for dtype in VarType if dtype.is_float}
IN_REGISTER = {dtype: f"i{dtype.bits}" for dtype in VarType} | _FLOATS | {VarType.Bool: "i1"}
IN_MEMORY = IN_REGISTER | {VarType.Bool: "i8"} | {x: "i16" for x in VarType if x.is_half}

_REBIAS = (127 - 15) << 23


def literal(code: Function, dtype: VarType, bits: int) -> Reg:
    number = dtype.decode(bits)
    if dtype.bias == 127 and math.isnan(number):  # A Python float would lose the payload.
        return Reg(code, "float", 0, f"bitcast (i32 {bits << dtype.dropped} to float)")
    return code.constant(IN_REGISTER[dtype], number)


def from_memory(stored: Reg, dtype: VarType, target: Target) -> Reg:
    if dtype is VarType.Bool:
        return stored.test("ne", 0)
    if not dtype.is_half:
        return stored
    if dtype.dropped:
        return stored.to("zext", "i32").op("shl", 16).to("bitcast", "float")
    if target.converts_halves:
        return stored.to("bitcast", "half").to("fpext", "float")
    return _widen_half(stored)


def to_memory(value: Reg, dtype: VarType, target: Target) -> Reg:
    if dtype is VarType.Bool:
        return value.to("zext", "i8")
    if not dtype.is_half:
        return value
    if dtype.dropped:
        return value.to("bitcast", "i32").op("lshr", 16).to("trunc", "i16")
    if target.converts_halves:
        return value.to("fptrunc", "half").to("bitcast", "i16")
    return _narrow_half(value)


def rounded(value: Reg, dtype: VarType, target: Target, any_nan: bool) -> Reg:
    """The nearest value that `dtype` can hold. Unless `any_nan`, it can hold a NaN as it is."""
    if not dtype.is_half:
        return value
    if not dtype.dropped:
        return from_memory(to_memory(value, dtype, target), dtype, target)
    bits = value.to("bitcast", "i32")
    nearest = bits + 0x7FFF + (bits.op("lshr", 16) & 1)
    if any_nan:
        nearest = value.test("ord", value).select(nearest, bits | bits + 0xFFFF & 0x10000)
    return (nearest & -0x10000).to("bitcast", "float")


# Without instructions for these two, LLVM calls functions that a process need not have.


def _widen_half(half: Reg) -> Reg:
    bits = half.to("zext", "i32")
    shifted = (bits & 0x7FFF).op("shl", 13)
    finite = shifted.to("bitcast", "float").op("fmul", 2.0**112).to("bitcast", "i32")
    magnitude = shifted.test("uge", 0x7C00 << 13).select(shifted | 0x7F800000, finite)
    return (magnitude | (bits & 0x8000).op("shl", 16)).to("bitcast", "float")


def _narrow_half(value: Reg) -> Reg:
    size = value.intrinsic("fabs")
    bits = size.to("bitcast", "i32")
    normal = (bits + (0xFFF - _REBIAS) + (bits.op("lshr", 13) & 1)).op("lshr", 13)
    # Beside 0.5, a float's last place is that of a subnormal half, so that the sum rounds it.
    subnormal = size.op("fadd", 0.5).to("bitcast", "i32") & 0x7FF
    half = size.test("olt", 2.0**-14).select(subnormal, normal.intrinsic("umin", 0x7C00))
    half = size.test("ord", size).select(half, 0x7E00)
    return (half | value.to("bitcast", "i32").op("lshr", 16) & 0x8000).to("trunc", "i16")
