"""The update rules."""

from __future__ import annotations

from jitcore.array.base import ArrayBase
from jitcore.ops import reductions
from jitcore.ops.mathematics import maximum, sqrt
from jitcore.opt.optimizer import LearningRate, Optimizer, Parameters, State, StateNames
from jitcore.opt.state import fraction, not_negative


def _average(state: State, name: str, sample: ArrayBase | float, decay: float) -> ArrayBase:
    """Advance an exponential moving average."""
    state[name] = state[name] + (sample - state[name]) * (1 - decay)
    return state[name]


class SGD(Optimizer):
    """Gradient descent: `v = momentum * v + g`, then `x -= lr * v`.

    With `nesterov`, `x -= lr * (g + momentum * v)`. See `Optimizer` for the other arguments.
    """

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs momentum > 0, got 0")
        self.momentum = not_negative("momentum", momentum)
        self.nesterov = nesterov
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)

    def _state_names(self) -> StateNames:
        return StateNames(moments=("velocity",) if self.momentum else ())

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        if not self.momentum:
            return value - gradient * rate
        velocity = state["velocity"] = state["velocity"] * self.momentum + gradient
        return value - (velocity * self.momentum + gradient if self.nesterov else velocity) * rate


class RMSProp(Optimizer):
    """`v = alpha * v + (1 - alpha) * g**2`, then `x -= lr * g / (sqrt(v) + epsilon)`.

    See `Optimizer` for the other arguments.
    """

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        alpha: float = 0.99,
        epsilon: float = 1e-8,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        self.alpha = fraction("alpha", alpha)
        self.epsilon = not_negative("epsilon", epsilon)
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)

    def _state_names(self) -> StateNames:
        return StateNames(moments=("square",))

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        square = _average(state, "square", gradient * gradient, self.alpha)
        return value - gradient * rate / (sqrt(square) + self.epsilon)


class Adam(Optimizer):
    """Kingma and Ba's method, with `m` and `v` the moving averages of `g` and `g**2`.

    Step `t` is `x -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`. In
    place of `v`, `amsgrad` takes its largest value so far, and `uniform` its largest element. See
    `Optimizer` for the other arguments.
    """

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        mask_updates: bool = False,
        promote_fp16: bool = True,
        uniform: bool = False,
        amsgrad: bool = False,
    ) -> None:
        self.beta_1 = fraction("beta_1", beta_1)
        self.beta_2 = fraction("beta_2", beta_2)
        self.epsilon = not_negative("epsilon", epsilon)
        self.uniform = uniform
        self.amsgrad = amsgrad
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)

    def _state_names(self) -> StateNames:
        moments = ("mean", "square", "peak") if self.amsgrad else ("mean", "square")
        return StateNames(moments, clocks=("mean_weight", "square_weight"))

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        mean = _average(state, "mean", gradient, self.beta_1)
        square = _average(state, "square", gradient * gradient, self.beta_2)
        if self.amsgrad:
            square = state["peak"] = maximum(state["peak"], square)
        if self.uniform:
            square = reductions.max(square, axis=None)
        # The average of a constant 1 is 1 - beta**t, without the power and its cancellation.
        mean_weight = _average(state, "mean_weight", 1, self.beta_1)
        square_weight = _average(state, "square_weight", 1, self.beta_2)
        size = rate * (sqrt(square_weight) / mean_weight)
        return value - mean * size / (sqrt(square) + self.epsilon)


class AdamW(Adam):
    """`Adam`, whose step also takes `lr * weight_decay * x` off each parameter."""

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        mask_updates: bool = False,
        promote_fp16: bool = True,
        uniform: bool = False,
        amsgrad: bool = False,
    ) -> None:
        self.weight_decay = not_negative("weight_decay", weight_decay)
        super().__init__(
            lr,
            params,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            mask_updates=mask_updates,
            promote_fp16=promote_fp16,
            uniform=uniform,
            amsgrad=amsgrad,
        )

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        return super()._advance(value, gradient, rate, state) - value * (rate * self.weight_decay)
