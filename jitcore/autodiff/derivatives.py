"""The derivatives of the element-wise ops: one rule for each operand, for both modes.

A rule multiplies `g`, a tangent of the operand or a cotangent of the result, by the partial
derivative. Its other parameters name what it needs of the operands `a`, `b`, `c` and the result
`out`, and the tape keeps only those. A rule without `g` is a gate: it says where the derivative is
1. Elsewhere the operand is discarded, and contributes nothing even if its derivative is NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Self

from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.operators import Operators
from jitcore.ir.ops import Op
from jitcore.tracing.node import Node


class Operand(Variable, Operators):
    """What a rule computes with. `terms.Term` implements it, in terms of the primitives."""

    __slots__ = ()

    def cast(self, dtype: VarType) -> Self:
        raise NotImplementedError

    def with_derivative_of(self, other: Self) -> Self:
        raise NotImplementedError


Rule = Callable[..., Any]


def _function(op: Op) -> Callable[..., Operand]:
    def apply(*operands: Operand | float) -> Operand:
        return next(x for x in operands if isinstance(x, Operators))._apply(op, *operands)

    return apply


select, copysign, hypot = map(_function, (Op.SELECT, Op.COPYSIGN, Op.HYPOT))
exp, log, rsqrt, floor, rint = map(_function, (Op.EXP, Op.LOG, Op.RSQRT, Op.FLOOR, Op.ROUND))
sin, cos, tan, sinh, cosh = map(_function, (Op.SIN, Op.COS, Op.TAN, Op.SINH, Op.COSH))

LN2, ROOT_PI = math.log(2), math.sqrt(math.pi)
_BERNOULLI = 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12  # B(2k) / 2k
_RECURRENCES = 9


def digamma(a: Operand) -> Operand:
    """The derivative of lgamma: reflect, step up to where the asymptotic series holds, sum it."""
    reflected = a < 0
    x = select(reflected, 1 - a, a)
    far = x + _RECURRENCES
    inverse_square = 1 / (far * far)
    series: Operand | float = 0
    for coefficient in _BERNOULLI:
        series = (series + coefficient) * inverse_square
    value = log(far) - 0.5 / far - series
    for step in range(_RECURRENCES):
        value -= 1 / (x + step)
    return select(reflected, value - math.pi / tan(math.pi * (a - rint(a))), value)


def _share(a: Operand, length: Operand) -> Operand:
    """The derivative of a length by one coordinate."""
    return select(length == 0, 0, select(abs(a) == math.inf, copysign(1, a), a / length))


def _wide(x: Operand) -> Operand:
    return x.cast(x._node.dtype.wide)


def _times(g: Operand, factor: Operand) -> Operand:
    """For a derivative that Float16 would compute badly, and that was given `_wide` operands."""
    return (_wide(g) * factor).cast(g._node.dtype)


def _power(a: Operand, b: Operand) -> Operand:
    return b * a ** select((a == 0) & (b == 0), 1, b - 1)


def _atan(g: Operand, a: Operand) -> Operand:
    large = abs(a) > 1  # Its square may overflow.
    return g / select(large, a, 1) / select(large, a + 1 / a, 1 + a * a)


def _atan2(g: Operand, a: Operand, length: Operand) -> Operand:
    return select(length == 0, 0, g * _share(a, length) / length)


def _tanh(g: Operand, a: Operand, out: Operand) -> Operand:
    """`1 - out^2` would cancel as `out` nears 1. Its own derivative does not, and is cheaper."""
    sign = copysign(1, a)
    sech = (sign + out) * exp(-sign * a)
    slope = (sech * sech).with_derivative_of(-out * out)
    return (g * sech * sech).with_derivative_of(g * slope)  # In Float16, the slope may underflow.


def same(g: Operand) -> Operand:
    return g


DERIVATIVES: dict[Op, tuple[Rule | None, ...]] = {
    Op.BROADCAST: (same,),
    Op.CAST: (same,),
    Op.PIN: (same,),
    Op.PARAM: (same,),
    Op.NEG: (lambda g: -g,),
    Op.ABS: (lambda g, a: g * select(a == 0, 0, copysign(1, a)),),
    Op.ADD: (same, same),
    Op.SUB: (same, lambda g: -g),
    Op.MUL: (lambda g, b: g * b, lambda g, a: g * a),
    Op.DIV: (lambda g, b: g / b, lambda g, b, out: -(g / b) * out),
    Op.MOD: (same, lambda g, a, b: -g * (a // b)),
    Op.FMA: (lambda g, b: g * b, lambda g, a: g * a, same),
    Op.MIN: (lambda a, b: a <= b, lambda a, b: ~(a <= b)),
    Op.MAX: (lambda a, b: a > b, lambda a, b: ~(a > b)),
    Op.FMIN: (lambda a, b: (a <= b) | (b != b), lambda a, b: ~((a <= b) | (b != b))),
    Op.FMAX: (lambda a, b: (a > b) | (b != b), lambda a, b: ~((a > b) | (b != b))),
    Op.SELECT: (None, lambda a: a, lambda a: ~a),
    Op.COPYSIGN: (lambda g, a, b: g * (copysign(1, a) * copysign(1, b)), None),
    Op.SQRT: (lambda g, out: g * (0.5 / out),),
    Op.RSQRT: (lambda g, out: g * out * (-0.5 * out) * out,),
    Op.CBRT: (lambda g, out: g / (3 * out * out),),
    Op.HYPOT: (lambda g, a, out: g * _share(a, out), lambda g, b, out: g * _share(b, out)),
    Op.POW: (
        lambda g, a, b: _times(g, _power(_wide(a), _wide(b))),
        lambda g, a, b, out: g * select((out == 0) | (a == 0) & (b == 0), 0, out * log(a)),
    ),
    Op.EXP: (lambda g, out: g * out,),
    Op.EXP2: (lambda g, out: g * (LN2 * out),),
    Op.LOG: (lambda g, a: g / a,),
    Op.LOG2: (lambda g, a: g / a * (1 / LN2),),
    Op.SIN: (lambda g, a: g * cos(a),),
    Op.COS: (lambda g, a: -g * sin(a),),
    Op.TAN: (lambda g, out: g * (1 + out * out),),
    Op.ASIN: (lambda g, a: g * rsqrt((1 - a) * (1 + a)),),
    Op.ACOS: (lambda g, a: -g * rsqrt((1 - a) * (1 + a)),),
    Op.ATAN: (_atan,),
    Op.ATAN2: (
        lambda g, a, b: _atan2(g, b, hypot(a, b)),
        lambda g, a, b: _atan2(-g, a, hypot(a, b)),
    ),
    Op.SINH: (lambda g, a: g * cosh(a),),
    Op.COSH: (lambda g, a: g * sinh(a),),
    Op.TANH: (_tanh,),
    Op.ASINH: (lambda g, a: g / hypot(a, 1),),
    Op.ACOSH: (lambda g, a: g * (rsqrt(a - 1) * rsqrt(a + 1)),),
    Op.ATANH: (lambda g, a: g / ((1 - a) * (1 + a)),),
    Op.ERF: (lambda g, a: _times(g, 2 / ROOT_PI * exp(-_wide(a) * _wide(a))),),
    Op.ERFINV: (lambda g, out: g * (ROOT_PI / 2 * exp(out * out)),),
    Op.LGAMMA: (lambda g, a: _times(g, digamma(_wide(a))),),
    # Steps: their results are constants.
    Op.FLOORDIV: (None, None),
    Op.FLOOR: (None,),
    Op.CEIL: (None,),
    Op.ROUND: (None,),
    Op.TRUNC: (None,),
    Op.BITCAST: (None,),
}

OUT = 3
"""Where a vertex saves its result. The operands come before."""


@functools.cache
def needs(rule: Rule) -> tuple[int, ...]:
    """The positions of the saved nodes that a rule takes, after `g`."""
    names = rule.__code__.co_varnames[: rule.__code__.co_argcount]
    return tuple(("a", "b", "c", "out").index(name) for name in names if name != "g")


@functools.cache
def saving(
    op: Op, *tracked: bool
) -> Callable[[tuple[Node | None, ...]], tuple[Node | None, ...]] | None:
    """What picks the nodes that a vertex saves out of `(*operands, out, None)`, if it saves any."""
    used = [rule for rule, is_tracked in zip(DERIVATIVES[op], tracked) if rule and is_tracked]
    needed = {position for rule in used for position in needs(rule)}
    if not needed:
        return None
    places = [(-2 if i == OUT else i) if i in needed else -1 for i in range(max(1, *needed) + 1)]
    return operator.itemgetter(*places)


def is_gate(rule: Rule) -> bool:
    return rule.__code__.co_varnames[0] != "g"
