"""Hiding from the assembler the facts from which it draws wrong conclusions.

ptxas 13.0, and so the driver, does the following to valid PTX:

- It folds a choice between two known numbers into the op that reads it, and errs at the edges. It
  takes the bits 0 and 1 for 0.0 and 1.0, and loses the sign of a zero.
- It takes `abs(x) >= 0` for granted, also for NaN and for the lowest integer.
- It converts a UInt32 to a float as a signed number if it sees that it came from one.
- It takes two narrowing conversions for one if their operands share the low word.
- It may take a 64-bit shift by 64 for one by 0, so `elementwise.py` writes none.
- It gets a sign wrong in a product of two Float16 pairs whose second halves it knows to be negated.

Grids have one dimension, so `%ctaid.y` is a zero that it does not know.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.backends.cuda.assembly import Assembly, kind_of
from jitcore.backends.cuda.constants import Known
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op

_SIGN = 1 << 31


def hide(asm: Assembly, register: str) -> str:
    """A copy, of whose bits the assembler knows none unless it is a predicate."""
    kind = kind_of(register)
    if kind == "pred":
        return asm.copy(register)
    zero = asm.make("b32", "neg.s32", asm.copy("%ctaid.y", "b32"))
    return asm.make(kind, f"xor.{kind}", register, asm.from_words(kind, [zero, zero]))


def before_conversion(asm: Assembly, register: str, source: VarType, dtype: VarType) -> str:
    if source.bits == 64 > dtype.bits and (source.is_float or dtype.is_float):
        # After a shift, the low word depends on the high one.
        return asm.make("b64", "shr.u64", register, asm.copy("%ctaid.y", "b32"))
    return hide(asm, register) if source is VarType.UInt32 and dtype.is_float else register


def operands(
    asm: Assembly, known: Known, instr: Instr, source: VarType, args: Sequence[str]
) -> list[str]:
    """The registers that an element-wise op reads in place of these."""
    hidden = []
    if instr.op is Op.SELECT and all(arg in known for arg in instr.args[1:]):
        hidden = [1]
    elif instr.op in (Op.LT, Op.LE) and source is VarType.Float32:
        bounds = [(i, known[arg]) for i, arg in enumerate(instr.args) if arg in known]
        hidden = [i for i, bits in bounds if not bits or bits >= _SIGN]
    return [hide(asm, arg) if i in hidden else arg for i, arg in enumerate(args)]


def carried(asm: Assembly, known: Known, value: int, registers: Sequence[str]) -> list[str]:
    """A copy of a parameter's next value. A region's result is a choice of that or the first."""
    return [hide(asm, each) if value in known else asm.copy(each) for each in registers]
