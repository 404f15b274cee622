"""A moving average of weights, which evaluates better than their latest values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Generic, TypeVar, cast

from jitcore.array.base import ArrayBase
from jitcore.array.flat import flat_type
from jitcore.ops.fragments import traced_once
from jitcore.opt.parameter import precise
from jitcore.opt.state import fraction, shaped_like
from jitcore.parameters import places
from jitcore.trees import evaluation

Source = TypeVar("Source", bound=Mapping[str, ArrayBase])
Means = dict[str, tuple[ArrayBase, ArrayBase]]
"""For each parameter, its average and the total weight of the samples in that."""


@traced_once
def _advanced(job: tuple[Means, dict[str, ArrayBase], float]) -> Means:
    means, samples, decay = job
    result = {}
    for key, (mean, weight) in means.items():
        weight = weight + (1 - weight) * (1 - decay)
        result[key] = mean + (precise(samples[key], None) - mean) * ((1 - decay) / weight), weight
    return result


class EMA(Generic[Source]):
    """The exponential moving average of a module's parameters, or of those in a mapping.

    Call `update()` after each step. The average is kept in float32 or better, and only the values
    at those calls count in it. A parameter that changes its shape starts anew.
    """

    def __init__(self, source: Source, decay: float = 0.99) -> None:
        self.source, self.decay = source, fraction("decay", decay)
        self.means: Means = {}
        evaluation.make_opaque(means := self._matched(dict(source)))
        self.means = means

    def _matched(self, samples: dict[str, ArrayBase]) -> Means:
        means = {}
        for key, sample in samples.items():
            value, old = precise(sample, None), self.means.get(key)
            means[key] = (
                old if old and old[0].shape == value.shape else (value, flat_type(value)(0))
            )
        return means

    def update(self) -> None:
        """Add the parameters as they are now."""
        samples = dict(self.source)
        self.means = _advanced((self._matched(samples), samples, self.decay))
        evaluation.eval(self.means)

    def average(self) -> Source:
        """A copy of the module with the averages as constant parameters, or a dict of those."""
        means = self._matched(samples := dict(self.source))
        values = {key: shaped_like(sample, means[key][0]) for key, sample in samples.items()}
        if not places.is_module(self.source):
            return cast(Source, values)
        module = copy.deepcopy(self.source)
        module.update(values)  # type: ignore[attr-defined]
        return cast(Source, module)
