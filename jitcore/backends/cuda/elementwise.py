"""Element-wise ops in PTX.

Float instructions name their rounding, which keeps the assembler from fusing them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jitcore.backends.cuda import hiding
from jitcore.backends.cuda.assembly import Assembly, kind, suffix
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.gpu.target import Target

# Each takes the assembly, the operands' type, the result's type, and the operands.
Rule = Callable[..., str]


def _plain(floats: str | None, integers: str | None = None) -> Rule:
    """One instruction. In its name, {t} is the type, {s} the signed type and {b} the bit type."""

    def rule(asm: Assembly, source: VarType, dtype: VarType, *args: str) -> str:
        name = floats if source.is_float else integers
        assert name is not None
        name = name.format(t=suffix(source), s=f"s{source.bits}", b=kind(source))
        return asm.make(kind(dtype), name, *args)

    return rule


def _abs(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
    if source.kind == "u":
        return a
    result = asm.make(kind(dtype), f"abs.{suffix(source)}", a)
    return result if source.is_float else hiding.hide(asm, result)


def _extreme(name: str) -> Rule:
    def rule(asm: Assembly, source: VarType, dtype: VarType, a: str, b: str) -> str:
        direct = source.is_float and source.bits < 64 and asm.target.sm >= 80
        result = asm.make(kind(dtype), f"{name}{'.NaN' * direct}.{suffix(source)}", a, b)
        if source.is_float and not direct:
            either = asm.make("pred", f"setp.nan.{suffix(source)}", a, b)
            asm.assign(result, hex(dtype.encode(math.nan)), when=either)
        return result

    return rule


def _shift(name: str) -> Rule:
    def rule(asm: Assembly, source: VarType, dtype: VarType, a: str, amount: str) -> str:
        if source.bits < 64:
            return _plain(None, name)(asm, source, dtype, a, amount)
        # The hardware clamps the amount, but reads only 32 bits of it. For 63, see `hiding.py`.
        places = asm.make("b32", "cvt.u32.u64", asm.make("b64", "min.u64", amount, 63))
        result = _plain(None, name)(asm, source, dtype, a, places)
        if name.startswith("shr") and source.is_signed:
            return result
        return asm.select(asm.make("pred", "setp.lt.u64", amount, 64), result, 0)

    return rule


def _count(name: str) -> Rule:
    def rule(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
        count = asm.make("b32", f"{name}.{kind(source)}", a)
        return count if source.bits == 32 else asm.make("b64", "cvt.u64.u32", count)

    return rule


def _cast(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
    a = hiding.before_conversion(asm, a, source, dtype)
    if dtype.is_float:
        rounding = "" if source.is_float and source.bits < dtype.bits else ".rn"
        return asm.make(kind(dtype), f"cvt{rounding}.{suffix(dtype)}.{suffix(source)}", a)
    if source.is_float:
        result = asm.make(kind(dtype), f"cvt.rzi.{suffix(dtype)}.{suffix(source)}", a)
        # The 32-bit conversions take NaN to 0 by themselves. But without this step, ptxas 13.0
        # moves a negation of the result into a constant operand, which is wrong if that saturates.
        asm.assign(result, 0, when=asm.make("pred", f"setp.nan.{suffix(source)}", a, a))
        return result
    if dtype.bits == 8:
        return asm.make("b32", f"bfe.{suffix(dtype.wide)}", a, 0, 8)
    if kind(source) == kind(dtype):
        return a
    return asm.make(kind(dtype), f"cvt.{suffix(dtype)}.{suffix(source)}", a)


def _bitcast(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
    return _cast(asm, source, dtype, a) if dtype.bits == 8 else a


RULES: dict[Op, Rule] = {
    Op.NEG: _plain("neg.{t}", "neg.{s}"),
    Op.ABS: _abs,
    Op.ADD: _plain("add.rn.{t}", "add.{t}"),
    Op.SUB: _plain("sub.rn.{t}", "sub.{t}"),
    Op.MUL: _plain("mul.rn.{t}", "mul.lo.{t}"),
    Op.DIV: _plain("div.rn.{t}"),
    Op.QUOTIENT: _plain(None, "div.{t}"),
    Op.FMA: _plain("fma.rn.{t}", "mad.lo.{t}"),
    Op.MIN: _extreme("min"),
    Op.MAX: _extreme("max"),
    Op.FMIN: _plain("min.{t}", "min.{t}"),
    Op.FMAX: _plain("max.{t}", "max.{t}"),
    Op.SQRT: _plain("sqrt.rn.{t}"),
    Op.FLOOR: _plain("cvt.rmi.{t}.{t}"),
    Op.CEIL: _plain("cvt.rpi.{t}.{t}"),
    Op.ROUND: _plain("cvt.rni.{t}.{t}"),
    Op.TRUNC: _plain("cvt.rzi.{t}.{t}"),
    Op.COPYSIGN: lambda asm, source, dtype, a, b: _plain("copysign.{t}")(asm, source, dtype, b, a),
    Op.NOT: _plain(None, "not.{b}"),
    Op.AND: _plain(None, "and.{b}"),
    Op.OR: _plain(None, "or.{b}"),
    Op.XOR: _plain(None, "xor.{b}"),
    Op.SHL: _shift("shl.{b}"),
    Op.SHR: _shift("shr.{t}"),
    Op.POPCNT: _count("popc"),
    Op.LZCNT: _count("clz"),
    Op.BREV: _plain(None, "brev.{b}"),
    Op.MULHI: _plain(None, "mul.hi.{t}"),
    Op.EQ: _plain("setp.eq.{t}", "setp.eq.{t}"),
    Op.NE: _plain("setp.neu.{t}", "setp.ne.{t}"),
    Op.LT: _plain("setp.lt.{t}", "setp.lt.{t}"),
    Op.LE: _plain("setp.le.{t}", "setp.le.{t}"),
    Op.SELECT: lambda asm, source, dtype, condition, a, b: asm.select(condition, a, b),
    Op.CAST: _cast,
    Op.BITCAST: _bitcast,
    Op.BROADCAST: lambda asm, source, dtype, a: a,
}

APPROXIMATIONS = {
    Op.DIV: "div.full.f32",
    Op.SQRT: "sqrt.approx.f32",
    Op.RSQRT: "rsqrt.approx.f32",
    Op.EXP2: "ex2.approx.f32",
    Op.LOG2: "lg2.approx.f32",
    Op.SIN: "sin.approx.f32",
    Op.COS: "cos.approx.f32",
    Op.TANH: "tanh.approx.f32",
}

PAIRED = {
    Op.NEG: "neg.f16x2",
    Op.ABS: "abs.f16x2",
    Op.ADD: "add.rn.f16x2",
    Op.SUB: "sub.rn.f16x2",
    Op.MUL: "mul.rn.f16x2",
    Op.FMA: "fma.rn.f16x2",
    Op.MIN: "min.NaN.f16x2",
    Op.MAX: "max.NaN.f16x2",
}
"""Instructions on two Float16 values in one register."""

PAIRED_MASKS = {
    op: f"set.{relation}.u32.f16x2"
    for op, relation in {Op.EQ: "eq", Op.NE: "neu", Op.LT: "lt", Op.LE: "le"}.items()
}
"""Comparisons that set all 16 bits of each half that passes."""

_MOVES = {Op.SELECT, Op.BROADCAST, Op.BITCAST}


def supports(target: Target, op: Op, source: VarType, dtype: VarType, approximate: bool) -> bool:
    if approximate:
        return source is VarType.Float32 and op in APPROXIMATIONS and target.sm >= 75
    if op is Op.CAST:
        if VarType.Bool in (source, dtype):
            return False
        if 8 in (source.bits, dtype.bits):
            return source.is_integer and dtype.is_integer and max(source.bits, dtype.bits) <= 32
        return source is not VarType.Float16 or dtype.is_float
    if op in _MOVES or source.bits >= 32:
        return op in RULES
    if source is VarType.Float16:
        return op in PAIRED_MASKS or (
            op in PAIRED and (target.sm >= 80 or op not in (Op.MIN, Op.MAX))
        )
    return source is VarType.Bool and op in (Op.NOT, Op.AND, Op.OR, Op.XOR)


def emit(context: Context, instr: Instr, args: Sequence[str]) -> str:
    """An instruction that `supports` accepts, on one register of each operand."""
    asm, kernel = context.asm, context.kernel
    if instr.attr:
        return asm.make("b32", APPROXIMATIONS[instr.op], *args)
    divides = instr.op is Op.QUOTIENT and instr.dtype is VarType.UInt32
    if divides and (divisor := kernel.literal(instr.args[1])):
        return asm.divide(args[0], divisor)
    source = kernel.instrs[instr.args[-1]].dtype
    args = hiding.operands(asm, context.known, instr, source, args)
    return RULES[instr.op](asm, source, instr.dtype, *args)


def combine(asm: Assembly, op: Op, dtype: VarType, *args: str) -> str:
    return RULES[op](asm, dtype, dtype, *args)


def convert(asm: Assembly, register: str, source: VarType, dtype: VarType) -> str:
    return register if source is dtype else _cast(asm, source, dtype, register)
