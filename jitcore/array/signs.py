"""Ops on a signed and an unsigned integer that converting one to the other's type would get wrong.

Each rule takes operands of one size, 32 or 64 bits, and gives the exact result in a type that
holds it. Sums, products and bit operations need no rule: they wrap alike in both types.
"""

from __future__ import annotations

from collections.abc import Callable

from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import Number, VarType, sized
from jitcore.ir.ops import Op

Rule = Callable[[Variable, Variable], Variable]


def _do(op: Op, *operands: Variable | Number) -> Variable:
    """An op in which Python numbers take the type of the last variable."""
    like = next(x for x in reversed(operands) if isinstance(x, Variable))
    return primitives.apply(Variable, op, operands, like._node)


def _as(kind: str, x: Variable) -> Variable:
    return primitives.cast(x, sized(kind, x._node.dtype.bits))


def _magnitude(s: Variable) -> Variable:
    return _as("u", _do(Op.ABS, s))


def _minimum(s: Variable, u: Variable) -> Variable:
    return _do(Op.MIN, s, _as("i", _do(Op.MIN, u, s._node.dtype.limits[1])))


def _maximum(s: Variable, u: Variable) -> Variable:
    return _do(Op.MAX, _as("u", _do(Op.MAX, s, 0)), u)


def _rounds_down(s: Variable, remainder: Variable) -> Variable:
    """Where a division of the magnitudes is not yet the floor division."""
    return _do(Op.AND, _do(Op.LT, s, 0), _do(Op.NE, remainder, 0))


def _signed_remainder(s: Variable, u: Variable) -> Variable:
    rest = _do(Op.MOD, _magnitude(s), u)
    return _do(Op.SELECT, _rounds_down(s, rest), _do(Op.SUB, u, rest), rest)


def _unsigned_remainder(u: Variable, s: Variable) -> Variable:
    rest = _as("i", _do(Op.MOD, u, _magnitude(s)))
    return _do(Op.SELECT, _rounds_down(s, rest), _do(Op.ADD, rest, s), rest)


def _quotient(a: Variable, b: Variable, s: Variable, dtype: VarType) -> Variable:
    """The floor division of the magnitudes `a` and `b`, with the sign of `s`."""
    whole = primitives.cast(_do(Op.FLOORDIV, a, b), dtype)
    below = primitives.cast(_rounds_down(s, _do(Op.MOD, a, b)), dtype)
    return _do(Op.SUB, _do(Op.SELECT, _do(Op.LT, s, 0), _do(Op.NEG, whole), whole), below)


def holder(name: str, unsigned: VarType) -> VarType:
    """The type that has both the values of an unsigned type and their negatives."""
    if unsigned is VarType.UInt64:
        raise TypeError(
            f"{name}: no integer type holds the result for UInt64 beside a signed type. Convert "
            "one operand, as with Int64(x) or UInt64(y)"
        )
    return VarType.Int64


def _in_64_bits(op: Op) -> Rule:
    def rule(s: Variable, u: Variable) -> Variable:
        return _as("i", _do(op, *(primitives.cast(x, VarType.UInt64) for x in (s, u))))

    return rule


def _unsigned_power(u: Variable, s: Variable) -> Variable:
    reciprocal = primitives.cast(_do(Op.EQ, u, 1), u._node.dtype)
    return _do(Op.SELECT, _do(Op.LT, s, 0), reciprocal, _do(Op.POW, u, _as("u", s)))


def _no_upper_half(a: Variable, b: Variable) -> Variable:
    raise TypeError(
        "mul_hi: the upper half of a product depends on whether its type is signed, got "
        f"{a._node.dtype.name} and {b._node.dtype.name}. Convert one of them"
    )


RULES: dict[Op, tuple[Rule, Rule]] = {
    **dict.fromkeys((Op.MIN, Op.FMIN), (_minimum, lambda u, s: _minimum(s, u))),
    **dict.fromkeys((Op.MAX, Op.FMAX), (_maximum, lambda u, s: _maximum(s, u))),
    Op.MOD: (_signed_remainder, _unsigned_remainder),
    Op.FLOORDIV: (
        lambda s, u: _quotient(_magnitude(s), u, s, s._node.dtype),
        lambda u, s: _quotient(u, _magnitude(s), s, holder("//", u._node.dtype)),
    ),
    Op.SHR: (lambda s, u: _do(Op.SHR, s, _as("i", u)), lambda u, s: _do(Op.SHR, u, _as("u", s))),
    Op.SHL: (_in_64_bits(Op.SHL), lambda u, s: _do(Op.SHL, u, _as("u", s))),
    Op.POW: (_in_64_bits(Op.POW), _unsigned_power),
    Op.MULHI: (_no_upper_half, _no_upper_half),
}
"""For each op, the rule for a signed first operand and that for an unsigned one."""
