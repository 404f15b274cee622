"""Sequences of layers, and the affine layers."""

from __future__ import annotations

import copy
import math
import operator
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar, cast

from jitcore import coop
from jitcore.array.base import ArrayBase, Operand, VarState, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.hints import A
from jitcore.array.kinds import is_subtype
from jitcore.array.nested.vectors import ArrayX
from jitcore.array.tensor import Tensor, shaped, tensor_type
from jitcore.coop import CoopVec
from jitcore.linalg import matmul
from jitcore.nn.module import Module
from jitcore.ops import creation, shapes
from jitcore.ops.fragments import traced_once
from jitcore.random.generator import Generator
from jitcore.trees import evaluation

Features = TypeVar("Features", CoopVec, Tensor)


def on_coordinates(
    module: Module, function: Callable[[list[Any]], Sequence[FlatArray]], arg: Iterable[object]
) -> ArrayBase:
    """Apply a function of flat arrays to a CoopVec, to the rows of a tensor, or to a sequence."""
    if isinstance(arg, CoopVec):
        return CoopVec(function(list(arg)))
    if isinstance(arg, Tensor) and arg.ndim:
        rows = on_coordinates(module, function, [row.array for row in arg])
        return tensor_type(rows)(rows, (len(rows), *arg.shape[1:]))
    if isinstance(arg, Tensor) or not isinstance(arg, Iterable):
        raise _wrong_input(module, arg)
    features = function([arg] if isinstance(arg, FlatArray) else list(arg))
    return array_type(ArrayX, features[0]._dtype, features[0]._backend)(features)


def _wrong_input(module: Module, arg: object) -> TypeError:
    return TypeError(
        f"{type(module).__name__}: expected a CoopVec or a tensor of shape (features, n), got "
        f"{type(arg).__name__}. Make a vector with nn.CoopVec(x, y, ...)"
    )


class Sequential(Module):
    """Modules that each feed the next. `prefix` sets its keys apart in a shared optimizer."""

    def __init__(self, *layers: Module, prefix: str = "") -> None:
        for layer in layers:
            if isinstance(layer, type) or not callable(layer):
                raise TypeError(f"Sequential: expected modules, such as nn.ReLU(), got {layer!r}")
        self.layers = layers
        self.prefix = prefix

    @traced_once
    def __call__(self, arg: Any, /) -> Any:
        for layer in self.layers:
            arg = layer(arg)
        return arg

    def __repr__(self) -> str:
        lines = "".join(f"{layer!r},\n" for layer in self.layers)
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '  ')})"


class Linear(Module):
    """`weights @ x + bias`, with `weights` of shape (out_features, in_features).

    `in_features=-1` takes the size of what comes before, and `out_features=-1` keeps the size.
    `alloc` draws the weights uniformly within 1 / sqrt(out_features) of 0, and zeroes the bias.
    """

    def __init__(self, in_features: int = -1, out_features: int = -1, bias: bool = True) -> None:
        sizes = operator.index(in_features), operator.index(out_features)
        if any(size < 1 and size != -1 for size in sizes):
            raise ValueError(f"Linear: expected sizes that are positive or -1, got {sizes}")
        self.config = (*sizes, bool(bias))
        self.weights: Any = None
        self.bias: Any = None

    def _is_allocated(self) -> bool:
        return self.weights is not None

    def _alloc(self, dtype: type[Tensor], size: int, rng: Generator, /) -> tuple[Self, int]:
        cols, rows, bias = self.config
        cols = size if cols < 0 else cols
        rows = cols if rows < 0 else rows
        if cols < 1:
            raise ValueError(
                f"alloc: the input size of {self} is unknown. Pass that of the network, as in "
                "net.alloc(TensorXf16, 3)"
            )
        layer = copy.copy(self)
        layer.config = cols, rows, bias
        uniform = rng.random(dtype._as(dtype._dtype.wide), (rows, cols))
        layer.weights = dtype((uniform * 2 - 1) * (1 / math.sqrt(rows)))
        layer.bias = creation.zeros(dtype, rows) if bias else None
        evaluation.make_opaque(layer)
        return layer, rows

    def __call__(self, arg: Features, /) -> Features:
        if self.weights is None:
            raise RuntimeError(f"{self} has no weights yet. Call net = net.alloc(TensorXf16, size)")
        if isinstance(arg, CoopVec):
            return coop.matvec(self.weights, arg, self.bias)
        if not (isinstance(arg, Tensor) and arg.ndim):
            raise _wrong_input(self, arg)
        if arg.state is VarState.Symbolic:
            return cast(Tensor, on_coordinates(self, lambda x: list(self(CoopVec(x))), arg))
        return self._multiply(arg)

    def _multiply(self, x: Tensor) -> Tensor:
        """One matrix product, which unlike a vector has no need to fit into registers."""
        weights, bias = (
            part._as_tensor() if isinstance(part, coop.MatrixView) else part
            for part in (self.weights, self.bias)
        )
        if bias is not None:
            bias = shapes.reshape(bias, (-1, 1))
        y = matmul.matmul(weights, shaped(x.array, (len(x), math.prod(x.shape[1:]))), bias)
        return shaped(y.array, (len(y), *x.shape[1:]))

    def __repr__(self) -> str:
        cols, rows, bias = self.config
        unbiased = "" if bias else ", bias=False"
        return f"{type(self).__name__}(in_features={cols}, out_features={rows}{unbiased})"


class Cast(Module):
    """Convert the elements to those of the array type `dtype`, such as `Float16`."""

    def __init__(self, dtype: type[ArrayBase] | None = None) -> None:
        if dtype is not None and not is_subtype(dtype, ArrayBase):
            raise TypeError(f"Cast: expected an array type such as Float16, got {dtype!r}")
        self.dtype = dtype

    def __call__(self, arg: Features, /) -> Features:
        return arg if self.dtype is None else arg._astype(self.dtype._dtype)


class ScaleAdd(Module):
    """`x * scale + offset`. Either may be left out, and an array is a parameter."""

    _has_matrices = False

    def __init__(self, scale: Operand | None = None, offset: Operand | None = None) -> None:
        self.scale = scale
        self.offset = offset

    def __call__(self, arg: A, /) -> A:
        scaled = arg if self.scale is None else arg * self.scale
        return scaled if self.offset is None else scaled + self.offset
