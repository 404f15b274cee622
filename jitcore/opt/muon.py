"""Muon: momentum, made orthogonal by Newton-Schulz steps."""

from __future__ import annotations

import math
from typing import cast

from jitcore.algebra.functions import norm
from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray
from jitcore.array.tensor import Tensor, shaped
from jitcore.opt.optimizer import LearningRate, Optimizer, Parameters, State, StateNames
from jitcore.opt.state import fraction, not_negative

_QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan's coefficients, which are steepest at 0.


def _orthogonalized(x: Tensor, steps: int) -> Tensor:
    """A matrix with the same singular vectors, and singular values between about 0.5 and 1.5."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T, steps).T
    x, (a, b, c) = x / (norm(x) + 1e-7), _QUINTIC
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return cast(Tensor, x)


class Muon(Optimizer):
    """Jordan's method for a network's hidden matrices: SGD whose step is made nearly orthogonal.

    `lr` is about the spectral norm of a step, and `weight_decay` is that of `AdamW`. It takes only
    tensors of two axes, and leaves the rest of a module to another optimizer.
    """

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        weight_decay: float = 0.0,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        self.momentum, self.nesterov = fraction("momentum", momentum), nesterov
        self.ns_steps = int(not_negative("ns_steps", ns_steps))
        self.weight_decay = not_negative("weight_decay", weight_decay)
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)

    def _takes(self, key: str, value: ArrayBase, in_module: bool) -> bool:
        if not (is_matrix := isinstance(value, Tensor) and value.ndim == 2) and not in_module:
            raise ValueError(f"Muon: {key!r} must be a tensor of two axes, not {value.shape}")
        return is_matrix

    def _state_names(self) -> StateNames:
        return StateNames(moments=("mean",))

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        mean = state["mean"] = state["mean"] + (gradient - state["mean"]) * (1 - self.momentum)
        step = gradient + (mean - gradient) * self.momentum if self.nesterov else mean
        rows, cols = self._shape
        step = _orthogonalized(shaped(cast(FlatArray, step), (rows, cols)), self.ns_steps).array
        return value - (step * math.sqrt(max(1, rows / cols)) + value * self.weight_decay) * rate
