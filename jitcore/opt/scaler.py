"""Loss scaling."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self, TypeVar, cast

from jitcore.array.base import ArrayBase, array_type
from jitcore.array.flat import FlatArray
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ops import creation, reductions
from jitcore.ops.fragments import traced_once
from jitcore.ops.mathematics import isfinite, maximum, minimum, select
from jitcore.opt.optimizer import Optimizer
from jitcore.opt.rounds import Ledger
from jitcore.opt.state import Stateful, as_array, flat_arrays, not_negative
from jitcore.trees import evaluation, map_tree

T = TypeVar("T")

# A factor of 0 or infinity could never recover.
_SMALLEST, _LARGEST = 2.0**-64, 2.0**64


def _widened(array: ArrayBase) -> ArrayBase:
    """A Float16 CoopVec would round the factor to its own type, in which it is infinite."""
    return array._astype(array._dtype.wide)


class GradScaler(Stateful):
    """Multiplies a loss by a factor that keeps its Float16 derivatives in range.

    Call `backward(scaler.scale(loss))`, then `scaler.step(opt)`. A step with an infinite or NaN
    gradient is skipped, and multiplies `scale_factor` by `backoff_factor`. After `growth_interval`
    good steps in a row, each further one multiplies it by `growth_factor`. All this is decided on
    the device; only `debug`, which prints each change, reads anything back.

    Float16 networks train without one. It still skips the steps whose gradients are not finite.
    """

    _transient = ("_ledger",)

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        debug: bool = False,
    ) -> None:
        if not (0 < init_scale < math.inf and 0 < backoff_factor <= 1 <= growth_factor):
            raise ValueError(
                "GradScaler: expected init_scale > 0 and 0 < backoff_factor <= 1 <= growth_factor, "
                f"got {init_scale}, {backoff_factor} and {growth_factor}"
            )
        self.scale_factor: Any = init_scale
        self.growth_factor = growth_factor
        self.backoff_factor = backoff_factor
        self.growth_interval = not_negative("growth_interval", growth_interval)
        self.debug = debug
        self._streak: Any = 0
        # The last loss's factor, which several optimizers may share.
        self._applied: FlatArray | None = None
        self._ledger = Ledger()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _ledger=Ledger())

    def _split(self) -> tuple[Sequence[object], object]:
        children, names = super()._split()
        return children, (names, self._ledger)

    @classmethod
    def _join(cls, children: Sequence[object], extra: Any) -> Self:
        scaler = super()._join(children, extra[0])
        scaler._ledger = extra[1]  # What a loop's body does with its copy counts for the original.
        return scaler

    def _factor(self, like: ArrayBase) -> FlatArray:
        """The scale factor, which moves to the back end of the first array that it meets."""
        if not isinstance(self.scale_factor, ArrayBase):
            kind = array_type(FlatArray, VarType.Float32, like._backend)
            self.scale_factor = creation.opaque(kind, self.scale_factor)
            self._streak = creation.opaque(kind._as(VarType.UInt32), self._streak)
        return cast(FlatArray, self.scale_factor)

    def scale(self, arg: T, /) -> T:
        """An array or a tree times the scale factor, in float32 or better."""

        def scaled(array: ArrayBase) -> ArrayBase:
            self._applied = self._factor(array)
            result = _widened(array) * self._applied
            self._ledger.note(cast(Variable, result))
            return result

        return map_tree(scaled, arg)

    def unscale(self, arg: T, /) -> T:
        """An array or a tree divided by the scale factor. `step` does that to gradients itself."""
        return map_tree(lambda array: _widened(array) / self._factor(array), arg)

    def step(self, opt: Optimizer, **kwargs: Any) -> None:
        """`opt.step(**kwargs)` on the unscaled gradients if all are finite. Adapts the factor.

        If no loss was scaled since this optimizer's last step, its gradients count as they are.
        """
        if not (ready := opt._ready()):
            return
        read = [each.gradient() for each in ready.values()]
        gradients = flat_arrays(read)
        factor = self._factor(gradients[0])
        is_scaled = self._ledger.is_scaled(ready, opt._round)
        applied = factor if self._applied is None else self._applied
        finite, unscale, *state = _adapted((self._settings(), gradients, applied, self._streak))
        further, wanted = (
            as_array(kwargs.pop(key, None), finite) for key in ("grad_scale", "active")
        )
        if is_scaled:
            further = unscale if further is None else unscale * further
            evaluation.schedule(state)
        active = finite if wanted is None else finite & wanted
        further = 1 if further is None else further
        if getattr(opt.step, "__func__", None) is Optimizer.step and kwargs.keys() <= {"eval"}:
            opt._step(ready, read, further, active, **kwargs)
        else:  # Its own step may change the gradients.
            opt.step(grad_scale=further, active=active, **kwargs)
        opt._round = self._ledger.round
        if is_scaled:
            self.scale_factor, self._streak = state
        if self.debug and (old := factor.item()) != (new := self.scale_factor.item()):
            print(f"GradScaler: the scale factor goes from {old:g} to {new:g}")


@traced_once
def _adapted(job: tuple[GradScaler, list[FlatArray], FlatArray, FlatArray]) -> list[FlatArray]:
    """Whether all gradients are finite, what unscales them, and the next factor and streak."""
    scaler, gradients, applied, streak = job
    factor, interval = scaler.scale_factor, scaler.growth_interval
    finite = functools.reduce(operator.and_, (reductions.all(isfinite(g)) for g in gradients))
    growth = select(streak >= interval, factor * scaler.growth_factor, factor)
    changed = select(finite, growth, factor * scaler.backoff_factor)
    factor = minimum(maximum(changed, _SMALLEST), _LARGEST)
    return [finite, 1 / applied, factor, select(finite, minimum(streak + 1, interval), 0)]
