"""Element-wise ops in PTX.

Float instructions name their rounding, which keeps the assembler from fusing them. Some rules hide
an operand, or add a step, because ptxas 13.0 and so the driver do the following to valid PTX:

- They take `abs(x) >= 0` for granted, also for the lowest integer.
- They convert a UInt32 to a float as a signed number if they see that it came from one.
- They take two narrowing conversions for one if their operands share the low word.
- They may take a 64-bit shift by 64 for one by 0.
- They move the negation of a converted float into a constant operand, even if that saturates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jitcore.backends.cuda.ptx import Assembly, Registers, kind, suffix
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
    return result if source.is_float else asm.hide(result)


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
        # The hardware clamps the amount, but reads only 32 bits of it.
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


def _quotient(asm: Assembly, source: VarType, dtype: VarType, a: str, b: str) -> str:
    """Integer division. The assembler would divide by a constant as slowly as by any other
    number."""
    if source is not VarType.UInt32 or not b.isdigit() or int(b) < 2:
        return asm.make(kind(dtype), f"div.{suffix(source)}", a, b)
    if int(b).bit_count() == 1:
        return asm.make("b32", "shr.u32", a, int(b).bit_length() - 1)
    # A reciprocal of 64 bits, rounded up, is exact for all dividends of 32.
    wide, reciprocal = asm.make("b64", "cvt.u64.u32", a), hex(2**64 // int(b) + 1)
    return asm.make("b32", "cvt.u32.u64", asm.make("b64", "mul.hi.u64", wide, reciprocal))


def _cast(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
    if source.bits == 64 > dtype.bits and (source.is_float or dtype.is_float):
        a = asm.make("b64", "shr.u64", a, asm.copy("%ctaid.y", "b32"))  # It depends on both words.
    elif source is VarType.UInt32 and dtype.is_float:
        a = asm.hide(a)
    if source is VarType.BFloat16:
        return asm.join("b32", asm.copy(0, "b16"), a)
    if dtype.is_float:
        rounding = "" if source.is_float and source.bits < dtype.bits else ".rn"
        return asm.make(kind(dtype), f"cvt{rounding}.{suffix(dtype)}.{suffix(source)}", a)
    if source.is_float:
        result = asm.make(kind(dtype), f"cvt.rzi.{suffix(dtype)}.{suffix(source)}", a)
        asm.assign(result, 0, when=asm.make("pred", f"setp.nan.{suffix(source)}", a, a))
        return result
    held, wanted = (x.wide if x.bits == 8 else x for x in (source, dtype))
    if held.bits != wanted.bits:
        a = asm.make(kind(dtype), f"cvt.{suffix(wanted)}.{suffix(held)}", a)
    return asm.make("b32", f"bfe.{suffix(wanted)}", a, 0, 8) if dtype.bits == 8 else a


def _bitcast(asm: Assembly, source: VarType, dtype: VarType, a: str) -> str:
    return _cast(asm, source, dtype, a) if dtype.bits == 8 else a


RULES: dict[Op, Rule] = {
    Op.NEG: _plain("neg.{t}", "neg.{s}"),
    Op.ABS: _abs,
    Op.ADD: _plain("add.rn.{t}", "add.{t}"),
    Op.SUB: _plain("sub.rn.{t}", "sub.{t}"),
    Op.MUL: _plain("mul.rn.{t}", "mul.lo.{t}"),
    Op.DIV: _plain("div.rn.{t}"),
    Op.QUOTIENT: _quotient,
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

_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE)
_HALVES = {
    "f16": {
        **dict.fromkeys((Op.NEG, Op.ABS, Op.ADD, Op.SUB, Op.MUL, Op.FMA, *_COMPARISONS), 53),
        **dict.fromkeys((Op.MIN, Op.MAX), 80),
    },
    "bf16": {
        **dict.fromkeys((Op.NEG, Op.ABS, Op.FMA, Op.MIN, Op.MAX), 80),
        **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, *_COMPARISONS), 90),
    },
}
"""The first architecture to have an op on 16-bit floats. It takes pairs of them too."""

_PAIRED = {
    **{op: op.name.lower() for op in (Op.NEG, Op.ABS)},
    **{op: f"{op.name.lower()}.rn" for op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA)},
    **{op: f"{op.name.lower()}.NaN" for op in (Op.MIN, Op.MAX)},
}
_MOVES = {Op.SELECT, Op.BROADCAST, Op.BITCAST}


def _converts(target: Target, source: VarType, dtype: VarType) -> bool:
    if VarType.Bool in (source, dtype):
        return False
    if VarType.BFloat16 in (source, dtype):
        return dtype is VarType.Float32 or (source is VarType.Float32 and target.sm >= 80)
    if any(x.is_integer and x.bits < 32 for x in (source, dtype)):
        return source.is_integer and dtype.is_integer and max(source.bits, dtype.bits) <= 32
    return source is not VarType.Float16 or dtype.is_float


def supports(target: Target, op: Op, source: VarType, dtype: VarType, approximate: bool) -> bool:
    """Whether `compute` takes an op, in the form that the decomposition pass asks for."""
    if approximate:
        return source is VarType.Float32 and op in APPROXIMATIONS and target.sm >= 75
    if op is Op.CAST:
        return _converts(target, source, dtype)
    if op in _MOVES or source.bits >= 32:
        return op in RULES
    if source.is_float:
        return target.sm >= _HALVES[suffix(source)].get(op, math.inf)
    return source is VarType.Bool and op in (Op.NOT, Op.AND, Op.OR, Op.XOR)


def compute(
    asm: Assembly, instr: Instr, operands: Sequence[Instr], args: Sequence[Registers]
) -> Registers:
    """An element-wise op, on scalars or on vectors."""
    op, dtype, length, approximate, _ = instr
    source = operands[-1].dtype

    def one(*registers: str) -> str:
        if approximate:
            return asm.make("b32", APPROXIMATIONS[op], *registers)
        return RULES[op](asm, source, dtype, *registers)

    def elements(operand: Instr, registers: Registers) -> Registers:
        found = asm.elements(registers, operand.dtype, operand.length)
        return found if operand.length else found * length

    if not length:
        return [one(*[registers[0] for registers in args])]
    if dtype.bits == source.bits == 16 and not (op is Op.SELECT and operands[0].length):
        pairs = [
            x if each.length else asm.packed(x * length, each.dtype)
            for each, x in zip(operands, args)
        ]
        if op in _PAIRED:
            return [asm.make("b32", f"{_PAIRED[op]}.{suffix(dtype)}x2", *x) for x in zip(*pairs)]
        if op in _MOVES:
            return list(map(one, *pairs))
    columns = list(map(elements, operands, args))
    if op is Op.CAST and source is VarType.Float32 and dtype.bits == 16 and asm.target.sm >= 80:
        name, (x,) = f"cvt.rn.{suffix(dtype)}x2.f32", columns
        return [asm.make("b32", name, high, low) for low, high in zip(x[::2], [*x[1::2], x[-1]])]
    return asm.packed(list(map(one, *columns)), dtype)
