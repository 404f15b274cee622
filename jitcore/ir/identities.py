"""Algebraic identities, shared by the trace and the passes.

A rule must hold bit for bit, for every value of the other operands: `x + 0.0` is not `x` where x is
-0.0, and `x * 0.0` is not 0.0 where x is NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.ops import Op, ReduceOp

Rule = Callable[[VarType], Number | None]

# The right operand that leaves the left one as it is.
_NEUTRAL: dict[Op, Rule] = {
    Op.ADD: lambda dtype: -0.0,
    Op.SUB: lambda dtype: 0,
    Op.MUL: lambda dtype: 1,
    Op.DIV: lambda dtype: 1,
    Op.FLOORDIV: lambda dtype: 1 if dtype.is_integer else None,
    Op.QUOTIENT: lambda dtype: 1,
    Op.AND: ReduceOp.And.neutral,
    Op.OR: lambda dtype: 0,
    Op.XOR: lambda dtype: 0,
    Op.SHL: lambda dtype: 0,
    Op.SHR: lambda dtype: 0,
}

# The operand that is the result, whatever the other one is.
_ABSORBING: dict[Op, Rule] = {
    Op.MUL: lambda dtype: 0 if dtype.is_integer else None,
    Op.AND: lambda dtype: 0,
    Op.OR: ReduceOp.And.neutral,
}


def _in_bits(rules: dict[Op, Rule]) -> dict[tuple[Op, VarType, int], None]:
    return {
        (op, dtype, dtype.encode(value)): None
        for op, rule in rules.items()
        for dtype in VarType
        if dtype.kind in op.kinds and (value := rule(dtype)) is not None
    }


_NEUTRAL_BITS, _ABSORBING_BITS = _in_bits(_NEUTRAL), _in_bits(_ABSORBING)

_RULES = _NEUTRAL_BITS | _ABSORBING_BITS
NOTABLE = {op: frozenset(bits for known, _, bits in _RULES if known is op) for op in Op}
"""For each op, the bits of the literals that take part in some identity, as a quick filter."""


def surviving_operand(op: Op, dtype: VarType, bits: Sequence[int | None]) -> int | None:
    """The position of the operand that equals the result, given the bits of the literal ones."""
    if op is Op.SELECT and bits[0] is not None:
        return 1 if bits[0] else 2
    if len(bits) == 2:
        for position in (1, 0) if op.commutative else (1,):
            if (op, dtype, bits[position]) in _NEUTRAL_BITS:
                return 1 - position
            if (op, dtype, bits[position]) in _ABSORBING_BITS:
                return position
    return None
