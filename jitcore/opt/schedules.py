"""Learning rates that change with the step. An optimizer counts and computes them on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

from jitcore.ops import mathematics as m
from jitcore.ops.mathematics import Leaf

Piece = tuple[str, int, float, float]
"""The name of a curve, the steps that it takes, and the rates at its start and at its end."""

_CURVES: dict[str, Callable[[float, float, Leaf], Leaf]] = {
    "linear": lambda start, end, t: start + (end - start) * t,
    "cosine": lambda start, end, t: end + (start - end) * (0.5 + 0.5 * m.cos(math.pi * t)),
    "exponential": lambda start, end, t: start * m.exp(math.log(end / start) * t),
}


class Schedule(NamedTuple):
    """A learning rate for each step, counted from 0. It stays at the rate that it ends with."""

    pieces: tuple[Piece, ...]
    final: float

    def __call__(self, step: Leaf) -> Leaf:
        rate: Leaf = self.final
        stop = sum(steps for _, steps, _, _ in self.pieces)
        for curve, steps, start, end in reversed(self.pieces):
            fraction = m.clip((step - (stop - steps)) / steps, 0.0, 1.0)
            rate, stop = (
                m.select(step < stop, _CURVES[curve](start, end, fraction), rate),
                stop - steps,
            )
        return rate


def _piece(curve: str, steps: int, start: float, end: float) -> Piece:
    if not (1 <= steps < math.inf and steps == int(steps)):
        raise ValueError(f"expected a whole number of steps, at least 1, got {steps}")
    if not (start >= 0 and end >= 0):
        raise ValueError(f"expected learning rates of at least 0, got {start} and {end}")
    return curve, int(steps), float(start), float(end)


def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """A rate that falls from `lr` to `final` along half a cosine."""
    return Schedule((_piece("cosine", steps, lr, final),), float(final))


def exponential_decay(lr: float, steps: int, final: float) -> Schedule:
    """A rate that falls from `lr` to `final` by the same factor in each step."""
    if not (lr > 0 and final > 0):
        raise ValueError(f"exponential_decay: expected positive rates, got {lr} and {final}")
    return Schedule((_piece("exponential", steps, lr, final),), float(final))


def piecewise_constant(lr: float, changes: Mapping[int, float]) -> Schedule:
    """`lr` at first, and from each step in `changes` on, the rate that is given for it."""
    rates = sorted({0: lr, **changes}.items())
    if rates[0][0] < 0 or not all(rate >= 0 for _, rate in rates):
        raise ValueError(f"expected steps and learning rates of at least 0, got {dict(rates)}")
    pairs = itertools.pairwise(rates)
    pieces = (_piece("linear", stop - start, rate, rate) for (start, rate), (stop, _) in pairs)
    return Schedule(tuple(pieces), float(rates[-1][1]))


def warm_up(lr: float | Schedule, steps: int) -> Schedule:
    """A rate that rises in equal parts to `lr`, or to the start of a schedule that follows."""
    after = lr if isinstance(lr, Schedule) else Schedule((), float(lr))
    curve, steps, _, peak = _piece("linear", steps, 0, cast(float, after(0)))
    return after._replace(pieces=((curve, steps, peak / (steps + 1), peak), *after.pieces))
