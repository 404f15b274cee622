"""Element-wise layers."""

from __future__ import annotations

from typing import cast

from jitcore.array.base import Operand
from jitcore.array.derivatives import detach
from jitcore.array.hints import A, Mask
from jitcore.nn.module import Module
from jitcore.ops.mathematics import exp, exp2, log, maximum, select, sin, sqrt, tanh


def _choose(condition: Mask, a: A, b: A | float) -> A:
    return cast(A, select(condition, a, b))


def _fold(x: A) -> tuple[Mask, A]:
    """`x >= 0` and `-|x|`, whose exponential cannot overflow.

    At 0 the derivative is that of one side, as the formulas built on it need; `abs` has none there.
    """
    positive = x >= 0
    return positive, _choose(positive, -x, x)


class ReLU(Module):
    """`max(x, 0)`."""

    def __call__(self, arg: A, /) -> A:
        return cast(A, maximum(arg, 0))


class LeakyReLU(Module):
    """`x` where it is not negative, else `negative_slope * x`. An array slope is a parameter."""

    _has_matrices = False

    def __init__(self, negative_slope: Operand = 0.01) -> None:
        self.negative_slope = negative_slope

    def __call__(self, arg: A, /) -> A:
        return _choose(arg >= 0, arg, arg * self.negative_slope)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`. It and its derivatives are finite for every input."""

    def __call__(self, arg: A, /) -> A:
        positive, folded = _fold(arg)
        small = exp(folded)
        tail = small / (1 + small)
        return _choose(positive, 1 - tail, tail)


class SiLU(Module):
    """`x / (1 + exp(-x))`, also known as Swish."""

    def __call__(self, arg: A, /) -> A:
        return arg * Sigmoid()(arg)


class _SmoothReLU(Module):
    def __init__(self, beta: float = 1.0) -> None:
        if not beta > 0:
            raise ValueError(f"{type(self).__name__}: expected a positive beta, got {beta}")
        self.beta = beta


class Softplus(_SmoothReLU):
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU that overflows nowhere."""

    def __call__(self, arg: A, /) -> A:
        positive, folded = _fold(arg)
        small = exp(folded * self.beta)
        total = 1 + small
        lost = detach(small - (total - 1))  # What the sum rounded away is all of the far tail.
        return _choose(positive, arg, 0) + (log(total) + lost) * (1 / self.beta)


class Squareplus(_SmoothReLU):
    """`(x + sqrt(x**2 + 4 / beta**2)) / 2`, a smooth ReLU without an exponential."""

    def __call__(self, arg: A, /) -> A:
        x = arg._astype(arg._dtype.wide)  # The square would overflow Float16.
        positive, folded = _fold(x)
        knee, folded = 4 / self.beta**2, maximum(folded, -1e12)
        tail = knee / 2 / (sqrt(folded * folded + knee) - folded)  # In this form nothing cancels.
        result: A = _choose(positive, x, 0) + tail
        return result._astype(arg._dtype)


class Sine(Module):
    """`sin(x)`."""

    def __call__(self, arg: A, /) -> A:
        return sin(arg)


class Tanh(Module):
    """The hyperbolic tangent."""

    def __call__(self, arg: A, /) -> A:
        return tanh(arg)


class Exp(Module):
    """`e ** x`."""

    def __call__(self, arg: A, /) -> A:
        return exp(arg)


class Exp2(Module):
    """`2 ** x`."""

    def __call__(self, arg: A, /) -> A:
        return exp2(arg)
