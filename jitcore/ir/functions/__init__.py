"""Element-wise ops written in terms of simpler ones, once for all targets."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.builder import Value
from jitcore.ir.functions import (
    arithmetic,
    division,
    exponential,
    halves,
    hyperbolic,
    roots,
    special,
    trigonometric,
)
from jitcore.ir.ops import Op

DECOMPOSITIONS: dict[Op, Callable[..., Value]] = {
    Op.FLOORDIV: division.floor_divide,
    Op.MOD: division.remainder,
    Op.FMA: arithmetic.integer_fma,
    Op.FMIN: arithmetic.fmin,
    Op.FMAX: arithmetic.fmax,
    Op.COPYSIGN: arithmetic.copysign,
    Op.POPCNT: arithmetic.popcnt,
    Op.LZCNT: arithmetic.lzcnt,
    Op.TZCNT: arithmetic.tzcnt,
    Op.BREV: arithmetic.brev,
    Op.MULHI: arithmetic.mul_hi,
    Op.TRANSPOSED: lambda a, b: a,
    Op.CAST: arithmetic.cast,
    Op.POW: exponential.power,
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.LOG: exponential.log,
    Op.LOG2: exponential.log2,
    Op.RSQRT: roots.rsqrt,
    Op.CBRT: roots.cbrt,
    Op.HYPOT: roots.hypot,
    Op.SIN: trigonometric.sin,
    Op.COS: trigonometric.cos,
    Op.TAN: trigonometric.tan,
    Op.ASIN: trigonometric.asin,
    Op.ACOS: trigonometric.acos,
    Op.ATAN: trigonometric.atan,
    Op.ATAN2: trigonometric.atan2,
    Op.SINH: hyperbolic.sinh,
    Op.COSH: hyperbolic.cosh,
    Op.TANH: hyperbolic.tanh,
    Op.ASINH: hyperbolic.asinh,
    Op.ACOSH: hyperbolic.acosh,
    Op.ATANH: hyperbolic.atanh,
    Op.ERF: special.erf,
    Op.ERFINV: special.erfinv,
    Op.LGAMMA: special.lgamma,
}
"""Every target has the ops that are missing here, for types of 32 and 64 bits."""

HALF_FORMS: dict[Op, Callable[[Value], Value]] = {
    Op.EXP: halves.exp,
    Op.EXP2: halves.exp2,
    Op.LOG: halves.log,
    Op.LOG2: halves.log2,
    Op.SIN: halves.sin,
    Op.COS: halves.cos,
    Op.TANH: halves.tanh,
    Op.ERF: halves.erf,
}
"""Shorter decompositions, for a Float32 that stands in for a Float16."""

LOOPING = {(Op.FLOORDIV, True), (Op.MOD, True), (Op.POW, False)}
"""The (op, whether on floats) whose decomposition holds a loop."""
