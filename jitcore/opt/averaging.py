"""A moving average of weights, which evaluates better than their latest values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar, cast
from weakref import WeakSet

from jitcore.array.base import ArrayBase
from jitcore.array.flat import flat_type
from jitcore.array.hints import Index
from jitcore.ops.fragments import traced_once
from jitcore.opt.parameter import precise
from jitcore.opt.reindexing import chosen_rows
from jitcore.opt.state import fraction, shaped_like
from jitcore.parameters import naming
from jitcore.trees import evaluation

Source = TypeVar("Source", bound=Mapping[str, ArrayBase])
Means = dict[str, tuple[ArrayBase, ArrayBase]]
"""For each parameter, its average and the total weight of the samples in that."""

_alive: WeakSet[EMA[Any]] = WeakSet()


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
    at those calls count in it. The average of an optimizer follows its `reindex`. Otherwise, a
    parameter that changes its shape starts anew.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        _alive.add(average := super().__new__(cls))  # Copies and pickles come through here too.
        return average

    def __init__(self, source: Source, decay: float = 0.99) -> None:
        named = dict(source) if hasattr(source, "keys") else None
        if named is None or not all(isinstance(x, ArrayBase) for x in named.values()):
            got = type(source).__name__
            raise TypeError(
                f"EMA: expected a module, an optimizer or a dict of arrays, got a {got}"
            )
        self.source, self.decay = source, fraction("decay", decay)
        self.means: Means = {}
        evaluation.make_opaque(means := self._matched(named))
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
        if not naming.is_module(self.source):
            return cast(Source, values)
        module = copy.deepcopy(self.source)
        module.update(values)  # type: ignore[attr-defined]
        return cast(Source, module)


def reindex_averages(source: object, old: dict[str, ArrayBase], index: Index) -> None:
    """Choose the rows of each average of `source`, for the parameters that have these values."""
    for average in [x for x in _alive if getattr(x, "source", None) is source]:
        for key, (mean, weight) in average._matched(old).items():
            average.means[key] = chosen_rows(mean, old[key], index), weight
        evaluation.eval(average.means)
