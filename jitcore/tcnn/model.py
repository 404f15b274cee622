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
from jitcore.ops.rearranging import roll
from jitcore.ops.shapes import ravel, reshape
from jitcore.parameters import places
from jitcore.tcnn import configs

_DRAWS_PER_THREAD, _BLOCK = 4, 128  # Of the kernel that initialises a table in tiny-cuda-nn.
_FUSED_BYTES = 512  # With wider layers, a GPU is faster with a matrix product for each.
_PACKED_WEIGHTS = 2**15  # With more, the faster layout repays the kernels that convert to it.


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
        contents = [place.value for place in places.contents(self.encoding)]
        self.grids = [layer for layer in contents if isinstance(layer, nn.Grid)]
        for layer in contents:
            if isinstance(layer, configs.OneBlob):
                layer.planar = encoded.planar and self.network is not None
        self.n_weights = sum(map(math.prod, self.shapes))
        self.n_params = self.n_weights + sum(grid.n_params for grid in self.grids)

    def initial_params(self, seed: int) -> NDArray:
        """The values that tiny-cuda-nn starts from."""
        draws, bounds = [np.zeros(0, np.uint32)], [np.zeros(0, np.float32)]
        start, is_sine = 0, self.network and isinstance(self.network.activation, nn.Sine)
        for rows, cols in self.shapes:
            bound = math.sqrt(6 / (cols if is_sine else rows + cols))
            bound = 30 / cols if is_sine and not start else bound
            bounds.append(np.full(rows * cols, bound, np.float32))
            draws.append(np.arange(start, start := start + rows * cols, dtype=np.uint32))
        for size in (grid.n_params for grid in self.grids):
            span = configs.rounded_up(size, _DRAWS_PER_THREAD * _BLOCK)
            order = np.arange(start, start + span, dtype=np.uint32).reshape(-1, _DRAWS_PER_THREAD)
            draws.append(order.T.ravel()[:size])
            bounds.append(np.full(size, INITIAL_BOUND, np.float32))
            start += size
        if not start:
            return bounds[0]
        generator = llvm.PCG32(1, seed, 1) + llvm.UInt32(np.concatenate(draws))
        uniform: NDArray = (generator.next_float(llvm.Float) * 2 - 1).numpy()
        return uniform * np.concatenate(bounds)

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
        is_wide = max(layout.sizes[1:], default=0) * dtype.itemsize > _FUSED_BYTES
        is_wide &= x._backend is JitBackend.CUDA
        if is_wide or max(self.n_inputs, *layout.sizes) > MAX_LENGTH:
            return cast(Tensor, layers(x.T)).T
        columns = reshape(array_type(ArrayX, x._dtype, x._backend), x.array, x.shape[::-1], "F")
        y = array_type(ArrayX, dtype, x._backend)(list(layers(nn.CoopVec(columns))))
        return tensor_type(y)(ravel(y, "F"), shape)
