"""The element-wise ops that are emitted inline. The passes decompose all others into these."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitcore.backends.llvm.formats import IN_MEMORY, IN_REGISTER, from_memory, rounded, to_memory
from jitcore.backends.llvm.writer import SIZES, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.lowering.cpu.target import Target

Rule = Callable[..., Reg]

_MAX_NESTING = 8


def _opcode(name: str) -> Rule:
    return lambda a, b: a.op(name, b)


def _logic(name: str) -> Rule:
    """LLVM walks nested ANDs or ORs of scalars as a tree, in exponential time, up to a freeze."""

    def rule(a: Reg, b: Reg) -> Reg:
        result, depths = a.op(name, b), a.code.nesting
        depth = 1 + min(depths.get(a.name, 0), depths.get(b.name, 0))
        if depth == _MAX_NESTING and not result.width:
            return a.code.assign(result.kind, 0, f"freeze {result}")
        depths[result.name] = depth
        return result

    return rule


def _test(predicate: str) -> Rule:
    return lambda a, b: a.test(predicate, b)


def _intrinsic(name: str) -> Rule:
    return lambda a, *others: a.intrinsic(name, *others)


def _total(name: str) -> Rule:
    """An intrinsic with a flag that would leave it undefined for one operand."""
    return lambda a: a.intrinsic(name, flags=[a.code.constant("i1", 0)])


def _extreme(predicate: str) -> Rule:
    def rule(a: Reg, b: Reg) -> Reg:
        if b.is_constant or (a.width and not b.width):
            a, b = b, a
        # This is one instruction, and passes on a NaN in b. The test of a folds or leaves the
        # loop if a is the same in every lane.
        a = a.splat(b.width)
        return a.test("uno", a).select(a, a.test(predicate, b).select(a, b))

    return rule


def _shift(opcode: str) -> Rule:
    def rule(a: Reg, b: Reg) -> Reg:
        if b.name.isdigit() and int(b.name) < 8 * SIZES[a.kind]:
            return a.op(opcode, b)
        return b.test("ult", 8 * SIZES[a.kind]).select(a.op(opcode, b), 0)

    return rule


def _quotient(sign: str) -> Rule:
    def rule(a: Reg, b: Reg) -> Reg:
        if b.is_constant or a.kind == "i64":
            return a.op(f"{sign}div", b)
        # SIMD units divide only floats. A double is precise enough to truncate correctly.
        a, b = (x.to(f"{sign}itofp", "double") for x in (a, b))
        return a.op("fdiv", b).to(f"fpto{sign}i", "i32")

    return rule


_ANY: dict[Op, Rule] = {Op.SELECT: Reg.select, Op.BROADCAST: lambda a: a}
_BITS: dict[Op, Rule] = {
    **_ANY,
    Op.NOT: lambda a: a.op("xor", -1),
    Op.AND: _logic("and"),
    Op.OR: _logic("or"),
    Op.XOR: _opcode("xor"),
    Op.EQ: _test("eq"),
    Op.NE: _test("ne"),
}
_INTEGERS: dict[Op, Rule] = {
    **_BITS,
    Op.NEG: lambda a: a.like(0) - a,
    Op.ADD: _opcode("add"),
    Op.SUB: _opcode("sub"),
    Op.MUL: _opcode("mul"),
    Op.SHL: _shift("shl"),
    Op.POPCNT: _intrinsic("ctpop"),
    Op.LZCNT: _total("ctlz"),
    Op.TZCNT: _total("cttz"),
    Op.BREV: _intrinsic("bitreverse"),
}
RULES: dict[str, dict[Op, Rule]] = {
    "b": {
        **_BITS,
        **dict.fromkeys((Op.MIN, Op.MUL), _logic("and")),
        **dict.fromkeys((Op.MAX, Op.ADD), _logic("or")),
    },
    "u": {
        **_INTEGERS,
        Op.ABS: lambda a: a,
        Op.QUOTIENT: _quotient("u"),
        Op.MIN: _intrinsic("umin"),
        Op.MAX: _intrinsic("umax"),
        Op.SHR: _shift("lshr"),
        Op.LT: _test("ult"),
        Op.LE: _test("ule"),
    },
    "i": {
        **_INTEGERS,
        Op.ABS: _total("abs"),
        Op.QUOTIENT: _quotient("s"),
        Op.MIN: _intrinsic("smin"),
        Op.MAX: _intrinsic("smax"),
        Op.SHR: lambda a, b: a.op("ashr", b.intrinsic("umin", 8 * SIZES[a.kind] - 1)),
        Op.LT: _test("slt"),
        Op.LE: _test("sle"),
    },
    "f": {
        **_ANY,
        Op.NEG: lambda a: a.code.assign(a.kind, a.width, f"fneg {a}"),
        Op.ABS: _intrinsic("fabs"),
        Op.ADD: _opcode("fadd"),
        Op.SUB: _opcode("fsub"),
        Op.MUL: _opcode("fmul"),
        Op.DIV: _opcode("fdiv"),
        Op.FMA: _intrinsic("fma"),
        Op.MIN: _extreme("olt"),
        Op.MAX: _extreme("ogt"),
        Op.SQRT: _intrinsic("sqrt"),
        Op.FLOOR: _intrinsic("floor"),
        Op.CEIL: _intrinsic("ceil"),
        Op.ROUND: _intrinsic("rint"),
        Op.TRUNC: _intrinsic("trunc"),
        Op.COPYSIGN: _intrinsic("copysign"),
        Op.EQ: _test("oeq"),
        Op.NE: _test("une"),
        Op.LT: _test("olt"),
        Op.LE: _test("ole"),
    },
}
"""By the kind of the last operand."""

_INEXACT = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.SQRT, Op.CAST}
_NOT_FOR_SMALL = {Op.QUOTIENT, Op.SHL, Op.SHR}


def _saturate(a: Reg, dtype: VarType) -> Reg:
    low, high = dtype.limits
    result = a.to("fptosi" if dtype.is_signed else "fptoui", IN_REGISTER[dtype])
    result = a.test("ogt", low).select(result, low)
    result = a.test("oge", high + 1).select(result.like(high), result)
    return a.test("ord", a).select(result, 0) if dtype.is_signed else result


def _cast(a: Reg, source: VarType, dtype: VarType) -> Reg:
    kind = IN_REGISTER[dtype]
    if source.is_float:
        return a.resized(kind) if dtype.is_float else _saturate(a, dtype)
    if dtype.is_float:
        return a.to("sitofp" if source.is_signed else "uitofp", kind)
    return a.to(
        "trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext", kind
    )


def supports(op: Op, source: VarType, dtype: VarType, approximate: bool) -> bool:
    """Whether `compute` takes an op, in the form that the decomposition pass asks for."""
    if approximate:
        return False
    if op is not Op.CAST:
        narrow = source.bits < 32 and op in _NOT_FOR_SMALL
        return op is Op.BITCAST or (op in RULES[source.kind] and not narrow)
    if dtype is VarType.Bool or (dtype.is_half and source is not VarType.Float32):
        return False
    integer = dtype if source.is_float else source
    return source.is_float == dtype.is_float or integer.bits >= 32


def compute(op: Op, source: VarType, dtype: VarType, args: Sequence[Reg], target: Target) -> Reg:
    """Emit an op whose last operand has the type `source`, and whose result has `dtype`."""
    if op is Op.BITCAST:
        stored = to_memory(args[0], source, target).to("bitcast", IN_MEMORY[dtype])
        return from_memory(stored, dtype, target)
    result = _cast(args[0], source, dtype) if op is Op.CAST else RULES[source.kind][op](*args)
    return rounded(result, dtype, target, op is Op.CAST) if op in _INEXACT else result
