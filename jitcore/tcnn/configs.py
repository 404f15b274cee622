"""The layers, without their weights, that tiny-cuda-nn's JSON configurations describe."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitcore import nn
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.tensor import Tensor
from jitcore.nn.encodings import _Encoding
from jitcore.nn.module import one_of
from jitcore.ops.creation import full

Config = Mapping[str, Any]
Parts = list[tuple[range, nn.Module]]

ALIGNMENT = 16  # A network's inputs and outputs are padded to a multiple of this.


class Padding(nn.Module):
    """`size` features that all have one value."""

    def __init__(self, size: int, value: float) -> None:
        self.size, self.value = size, value

    def __call__(self, arg: nn.CoopVec | Tensor, /) -> nn.CoopVec | Tensor:
        if isinstance(arg, Tensor):
            return full(type(arg), self.value, (self.size, *arg.shape[1:]))
        return nn.CoopVec([flat_type(arg)(self.value)] * self.size)


class OneBlob(nn.OneBlob):
    """The encoding as tiny-cuda-nn computes it, unless the features are `planar`.

    The last bin of each 32 ends where the first of them begins. With 64 bins or more, that makes
    those bins steps and not blobs, and checkpoints have been trained on them.
    """

    planar = False

    def _bins(self, x: FlatArray) -> list[FlatArray]:
        bins, count = super()._bins(x), self.n_bins
        if not self.planar and count.bit_count() == 1:
            group = min(count, 32)
            for last in range(group - 1, count, group):
                first, left = (self._mass(i / count - x) for i in (last + 1 - group, last))
                bins[last] = first - left + (last == count - 1)
        return bins


class Encoded(NamedTuple):
    """An encoding with `size` features, which must start at a multiple of `alignment`."""

    size: int
    alignment: int
    parts: Callable[[int], Parts]  # Whose results, concatenated, are padded to the size given.
    planar: bool  # Whether tiny-cuda-nn gives it to a network feature by feature, not row by row.


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _count(config: Config, key: str, default: int, least: int = 1) -> int:
    value = config.get(key, default)
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise ValueError(f"expected a number of at least {least} for {key}, got {value!r}")
    return int(value)


def _number(config: Config, key: str, default: float) -> float:
    if not isinstance(value := config.get(key, default), int | float):
        raise ValueError(f"expected a number for {key}, got {value!r}")
    return value


def _single(
    inputs: range, layer: nn.Module | None, size: int, fill: float = 1, alignment: int = 1
) -> Encoded:
    def parts(padded: int) -> Parts:
        found: Parts = [] if layer is None else [(inputs, layer)]
        if padded > size:
            place = 0 if isinstance(layer, nn.SphericalHarmonics) else 1
            found.insert(place, (inputs[:1], Padding(padded - size, fill)))
        return found

    return Encoded(size, alignment, parts, isinstance(layer, nn.Grid | nn.SphericalHarmonics))


def _identity(config: Config, inputs: range) -> Encoded:
    scale, offset = (
        float(_number(config, key, 0)) if key in config else None for key in ("scale", "offset")
    )
    return _single(inputs, nn.ScaleAdd(scale, offset), len(inputs))


def _fixed(
    layer: Callable[[int], _Encoding], key: str, default: int, config: Config, inputs: range
) -> Encoded:
    if layer is nn.SphericalHarmonics and len(inputs) != 3:
        raise ValueError(f"SphericalHarmonics: expected 3 inputs, got {len(inputs)}")
    encoding = layer(_count(config, key, default))
    return _single(inputs, encoding, encoding._count(len(inputs)))


def _grid(default_type: str, config: Config, inputs: range) -> Encoded:
    features = _count(config, "n_features_per_level", 2)
    base = _count(config, "base_resolution", 16)
    levels = _count(config, "n_levels", 16)
    for key in {"n_features", "n_grid_features"} & config.keys():
        levels, rest = divmod(_count(config, key, 0), features)
        if rest or "n_levels" in config:
            raise ValueError(f"Grid: {key} must be a multiple of {features}, and replace n_levels")
    kind, scale = config.get("type", default_type), 2.0
    if str(kind).lower() == "dense" and levels > 1:
        single = np.float32  # Whose rounding decides whether the last level has 256 vertices.
        scale = single(math.exp(single(math.log(single(256 / base))) / single(levels - 1))).item()
    one_of(["CoherentPrime"], hash=config.get("hash", "CoherentPrime"))
    grid = nn.Grid(
        len(inputs),
        type=kind,
        n_levels=levels,
        n_features_per_level=features,
        log2_hashmap_size=_count(config, "log2_hashmap_size", 19, least=0),
        base_resolution=base,
        per_level_scale=_number(config, "per_level_scale", scale),
        interpolation=config.get("interpolation", "Linear"),
    )
    return _single(inputs, grid, levels * features, fill=0, alignment=features)


def _nested(config: Config, inputs: range) -> list[Encoded]:
    """The encodings in a composite. The one that names no number of inputs takes those left."""
    nested, key = config.get("nested"), "n_dims_to_encode"
    if not isinstance(nested, list) or not all(isinstance(part, dict) for part in nested):
        raise ValueError(f"Composite: expected a list of encodings as nested, got {nested!r}")
    if sum(key not in part for part in nested) > 1:
        raise ValueError(f"Composite: only one nested encoding may leave out {key}")
    left = max(len(inputs) - sum(_count(part, key, 0, least=0) for part in nested), 0)
    found, stop = [], 0
    for part in nested:
        start = _count(part, "dims_to_encode_begin", stop, least=0)
        stop = start + _count(part, key, left, least=0)
        if stop > len(inputs):
            raise ValueError(f"Composite: its {key} need {stop} inputs, but it has {len(inputs)}")
        if stop > start:
            each = encoding(part, inputs[start:stop])
            found.append(each._replace(size=rounded_up(each.size, each.alignment)))
    if not found:
        raise ValueError(f"Composite: no nested encoding takes any input, in {nested}")
    return found


def _concatenation(nested: list[Encoded], alignment: int) -> Encoded:
    first: Parts = []
    start = 0
    for part, following in itertools.pairwise(nested):
        size = rounded_up(start + part.size, following.alignment) - start
        first += part.parts(size)
        start += size

    def parts(padded: int) -> Parts:
        return first + nested[-1].parts(padded - start)

    return Encoded(start + nested[-1].size, alignment, parts, nested[0].planar)


def _composite(config: Config, inputs: range) -> Encoded:
    nested = _nested(config, inputs)
    alignment = math.lcm(*(part.alignment for part in nested))
    names = "Concatenation", "Sum", "Product"
    reduction = one_of(names, reduction=config.get("reduction", names[0]))
    if reduction == names[0]:
        return _concatenation(nested, alignment)
    if len(sizes := {rounded_up(part.size, alignment) for part in nested}) > 1:
        raise ValueError(f"Composite: a {reduction} needs equally many features, got {sizes}")
    whole = range(inputs.stop)

    def parts(padded: int) -> Parts:
        terms = [(whole, nn.Composite(*part.parts(padded))) for part in nested]
        return [(whole, nn.Composite(*terms, reduction=reduction))]

    return Encoded(sizes.pop(), alignment, parts, nested[0].planar)


def _radiance_cache(config: Config, inputs: range) -> Encoded:
    """The encoding of Müller et al., "Real-time Neural Radiance Caching" (2021)."""
    waves = {"otype": "TriangleWave", "n_dims_to_encode": 3, "n_frequencies": 12}
    blobs = {"otype": "OneBlob", "n_dims_to_encode": 5, "n_bins": 4}
    given = {key: config[key] for key in ("n_frequencies", "n_bins") if key in config}
    return _composite({"nested": [waves | given, blobs | given, {"otype": "Identity"}]}, inputs)


_ENCODINGS: dict[str, Callable[[Config, range], Encoded]] = {
    "Grid": functools.partial(_grid, "Hash"),
    "HashGrid": functools.partial(_grid, "Hash"),
    "DenseGrid": functools.partial(_grid, "Dense"),
    "TiledGrid": functools.partial(_grid, "Tiled"),
    "Frequency": functools.partial(_fixed, nn.Frequency, "n_frequencies", 12),
    "TriangleWave": functools.partial(_fixed, nn.TriangleWave, "n_frequencies", 12),
    "OneBlob": functools.partial(_fixed, OneBlob, "n_bins", 16),
    "SphericalHarmonics": functools.partial(_fixed, nn.SphericalHarmonics, "degree", 4),
    "Identity": _identity,
    "Empty": lambda config, inputs: _single(inputs, None, 0),
    "Composite": _composite,
    "OneBlobFrequency": _radiance_cache,
    "NRC": _radiance_cache,
}

_NETWORKS = "FullyFusedMLP", "CutlassMLP", "MegakernelMLP", "MLP"
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "None": nn.Sequential,
    "ReLU": nn.ReLU,
    "LeakyReLU": nn.LeakyReLU,
    "SiLU": nn.SiLU,
    "Exponential": nn.Exp,
    "Sine": nn.Sine,
    "Sigmoid": nn.Sigmoid,
    "Squareplus": functools.partial(nn.Squareplus, beta=10),
    "Softplus": functools.partial(nn.Softplus, beta=10),
    "Tanh": nn.Tanh,
}


def encoding(config: Config, inputs: range) -> Encoded:
    """The encoding of a range of the inputs."""
    return _ENCODINGS[one_of(_ENCODINGS, otype=config.get("otype", "OneBlob"))](config, inputs)


class Perceptron(NamedTuple):
    """A network without biases."""

    sizes: list[int]  # Of the padded input, the hidden layers and the padded output.
    activation: nn.Module
    output_activation: nn.Module

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes[1:], self.sizes))

    @property
    def bounds(self) -> list[float]:
        """How far from 0 the weights of each matrix start."""
        if isinstance(self.activation, nn.Sine):
            return [30 / self.sizes[0]] + [math.sqrt(6 / cols) for cols in self.sizes[1:-1]]
        return [math.sqrt(6 / (rows + cols)) for rows, cols in self.shapes]


def network(config: Config, n_inputs: int, n_outputs: int) -> Perceptron:
    one_of(_NETWORKS, otype=config.get("otype", "MLP"))
    hidden = [_count(config, "n_neurons", 128)] * _count(config, "n_hidden_layers", 5, least=0)
    inner, outer = (
        _ACTIVATIONS[one_of(_ACTIVATIONS, **{key: config.get(key, default)})]()
        for key, default in (("activation", "ReLU"), ("output_activation", "None"))
    )
    sizes = [rounded_up(n_inputs, ALIGNMENT), *hidden, rounded_up(n_outputs, ALIGNMENT)]
    return Perceptron(sizes, inner, outer)
