"""A configuration as a function of its inputs and of one flat vector of parameters."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from jitcore import llvm, nn
from jitcore.array.base import array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import ArrayX
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.backends.interface import JitBackend
from jitcore.coop.vector import MAX_LENGTH
from jitcore.coop.views import ROW_MAJOR
from jitcore.ir.dtypes import LABELLED, NDArray, VarType
from jitcore.nn.grid import INITIAL_BOUND
from jitcore.ops.ranges import arange
from jitcore.ops.rearranging import roll
from jitcore.ops.shapes import ravel, reshape
from jitcore.parameters import naming
from jitcore.tcnn import configs
from jitcore.trees import evaluation

_DRAWS_PER_THREAD, _BLOCK = 4, 128  # Of the kernel that initialises a table in tiny-cuda-nn.
_FUSED_BYTES = 512  # With wider layers, a GPU is faster with a matrix product for each.
_FUSED_FEATURES = 128  # With more inputs or outputs, one kernel is slow to compile for the CPU.
_PACKED_WEIGHTS = 2**15  # With more, the faster layout repays the kernels that convert to it.


def _uniform(seed: int, start: int, count: int) -> list[NDArray]:
    """At least `count` random numbers in [-1, 1), from position `start` of the seed's stream.

    Each thread draws several in a row. Array `i` of the result has draw `i` of every thread.
    """
    threads = configs.rounded_up(count, _DRAWS_PER_THREAD * _BLOCK) // _DRAWS_PER_THREAD
    generator = llvm.PCG32(1, seed, 1) + (arange(llvm.UInt64, threads) * _DRAWS_PER_THREAD + start)
    draws = [generator.next_float(llvm.Float) * 2 - 1 for _ in range(_DRAWS_PER_THREAD)]
    evaluation.eval(draws)
    return [draw.numpy() for draw in draws]


class Layout:
    """The layers of a model, and where their parameters lie: the matrices, and then the tables."""

    def __init__(self, model: Model) -> None:
        encoded = configs.encoding(json.loads(model.encoding), range(model.n_inputs))
        if not encoded.size:
            raise ValueError(f"the encoding {model.encoding} has no features")
        self.network = None
        self.sizes, self.shapes = [encoded.size], []
        if model.network is not None:
            self.network = configs.network(json.loads(model.network), encoded.size, model.n_outputs)
            self.sizes, self.shapes = self.network.sizes, self.network.shapes
        self.n_outputs = model.n_outputs or encoded.size
        self.encoding = nn.Composite(*encoded.parts(self.sizes[0]))
        contents = [place.value for place in naming.contents(self.encoding)]
        self.grids = [layer for layer in contents if isinstance(layer, nn.Grid)]
        for layer in contents:
            if isinstance(layer, configs.OneBlob):
                layer.planar = encoded.planar and self.network is not None
        self.n_weights = sum(map(math.prod, self.shapes))
        self.n_params = self.n_weights + sum(grid.n_params for grid in self.grids)

    def initial_params(self, seed: int) -> NDArray:
        """The values that tiny-cuda-nn starts from."""
        params, start = np.empty(self.n_params, np.float32), self.n_weights
        if self.network is not None:
            params[:start] = np.stack(_uniform(seed, 0, start), 1).ravel()[:start]
            ends = np.cumsum([rows * cols for rows, cols in self.shapes])
            for matrix, bound in zip(np.split(params, ends), self.network.bounds):
                matrix *= bound
        for size in (grid.n_params for grid in self.grids):
            table = np.concatenate(_uniform(seed, start, size))[:size]
            np.multiply(table, INITIAL_BOUND, out=params[start : (start := start + size)])
        return params

    def layers(self, params: FlatArray, dtype: VarType) -> nn.Sequential:
        """The model on these parameters, in the given type."""
        flat, start, table_start = params._as(dtype), 0, self.n_weights
        if params._dtype is not dtype:
            # The copy has the tables first, since a GPU adds fastest to the start of an array.
            start, table_start = self.n_params - self.n_weights, 0
            params = flat(roll(params, start))
        for grid in self.grids:
            grid.data, grid._start = params, table_start
            table_start += grid.n_params
        layers: list[nn.Module] = [self.encoding, nn.Cast(flat)]
        if self.network is None:
            return nn.Sequential(*layers)
        for matrix in self._matrices(params, start):
            linear = nn.Linear(*matrix.shape[::-1], bias=False)
            linear.weights = matrix
            layers += linear, self.network.activation
        return nn.Sequential(*layers[:-1], self.network.output_activation)

    def fits_one_kernel(self, n_inputs: int, dtype: VarType, backend: JitBackend) -> bool:
        """Whether the layers should take cooperative vectors, and not tensors."""
        if max(n_inputs, *self.sizes) > MAX_LENGTH:
            return False
        if backend is JitBackend.CUDA:
            return max(self.sizes[1:], default=0) * dtype.itemsize <= _FUSED_BYTES
        encoded = 0 if self.grids else self.sizes[0]  # On tensors, grids compile no faster.
        return max(n_inputs, encoded, self.n_outputs) <= _FUSED_FEATURES

    def _matrices(self, buffer: FlatArray, start: int) -> list[nn.MatrixView]:
        views = []
        for rows, cols in self.shapes:
            views.append(nn.MatrixView(buffer, (rows, cols), ROW_MAJOR, start, cols, rows * cols))
            start += rows * cols
        views[-1] = views[-1][: self.n_outputs]
        is_large = buffer._dtype.is_half and self.n_weights > _PACKED_WEIGHTS
        return nn.pack(views, layout="training") if is_large else views


@dataclass(frozen=True)
class Model:
    """Configurations as JSON. An encoding alone has no `network`, and 0 for `n_outputs`."""

    n_inputs: int
    encoding: str
    n_outputs: int = 0
    network: str | None = None

    def __call__(self, x: Tensor, params: Tensor, label: str) -> Tensor:
        """The outputs, of the type with this label, for each row of `x`."""
        layout, dtype, count = Layout(self), LABELLED[label], len(x)
        shape, layers = (count, layout.n_outputs), layout.layers(params.array, dtype)
        if not count:
            return tensor_type(params._as(dtype))(params.array._as(dtype)(), shape)
        x = x._astype(dtype.wide)
        if not layout.fits_one_kernel(self.n_inputs, dtype, x._backend):
            return cast(Tensor, layers(x.T)).T
        columns = reshape(array_type(ArrayX, x._dtype, x._backend), x.array, x.shape[::-1], "F")
        y = array_type(ArrayX, dtype, x._backend)(list(layers(nn.CoopVec(columns))))
        return tensor_type(y)(ravel(y, "F"), shape)
