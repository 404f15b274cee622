"""The PyTorch modules."""

from __future__ import annotations

import json
import operator
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from jitcore import nn
from jitcore.backends import devices
from jitcore.interop.exchange import imported
from jitcore.interop.pytorch.wrapped import Wrapped
from jitcore.ir.dtypes import LABELLED
from jitcore.tcnn.configs import Config
from jitcore.tcnn.model import Layout, Model

_LABELS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
_SHOWN = "n_input_dims", "n_output_dims", "seed", "dtype", "encoding_config", "network_config"

_functions: weakref.WeakValueDictionary[Model, Wrapped] = weakref.WeakValueDictionary()


def _function_of(model: Model) -> Wrapped:
    """Modules of one configuration share their traces, and the graphs of `torch.compile`."""
    return _functions.setdefault(model, Wrapped(model, rowwise=(0,)))


def _plain(value: Any) -> object:
    """What JSON can hold of a number of NumPy's, or of a container of a configuration library."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, Iterable):
        raise TypeError(f"a configuration holds only what JSON can, got {value!r}")
    return dict(value) if isinstance(value, Mapping) else list(value)


def _as_json(config: Config) -> str:
    if not isinstance(config, Mapping):
        raise TypeError(f"expected a dict as a configuration, got {config!r}")
    return json.dumps(config, default=_plain)


def _positive(name: str, size: int) -> int:
    if operator.index(size) < 1:
        raise ValueError(f"expected a positive {name}, got {size}")
    return operator.index(size)


class Module(torch.nn.Module):  # type: ignore[misc]
    """Maps `(batch, n_input_dims)` to `(batch, n_output_dims)`, with one flat vector `params`."""

    def __init__(self, model: Model, seed: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dtype, layout = dtype, Layout(model)
        self.n_input_dims, self.n_output_dims = model.n_inputs, layout.n_outputs
        self._model, self._function, self._n_params = model, _function_of(model), layout.n_params
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.params = torch.nn.Parameter(torch.from_numpy(layout.initial_params(seed)).to(device))
        self.seed = seed
        # Programs read and set these two, which change nothing.
        self.loss_scale = 128.0 if self.dtype == torch.float16 else 1.0
        self.jit_fusion = True

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._function = _function_of(self._model)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the outputs. Unless one was given: float16 on a GPU, float32 on the CPU."""
        if self._dtype is not None:
            return self._dtype
        own = self.params.dtype
        return torch.float16 if own == torch.float32 and self.params.is_cuda else own

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        if dtype is not None and dtype not in _LABELS:
            raise ValueError(f"expected None or one of {list(_LABELS)} as dtype, got {dtype!r}")
        self._dtype = dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The outputs for each row of `x`, whose elements may have any type."""
        params, name = self.params, type(self).__name__
        if x.ndim != 2 or x.shape[1] != self.n_input_dims:
            raise ValueError(
                f"{name}: expected an input of shape (batch, {self.n_input_dims}), "
                f"got {tuple(x.shape)}"
            )
        if params.shape != (self._n_params,):
            raise ValueError(
                f"{name}: expected params of shape ({self._n_params},), got {tuple(params.shape)}"
            )
        if x.device != params.device:
            if not (x.is_cpu and params.is_cuda):
                raise ValueError(f"{name}: the input is on {x.device}, params on {params.device}")
            warnings.warn(f"{name}: the input is copied to the GPU, which is slow", stacklevel=4)
            x = x.to(params.device)
        return self._function(x, params, _LABELS[self.dtype])

    def to_nn(self) -> nn.Sequential:
        """The same function as jitcore's layers, for use in a kernel, with a copy of `params`."""
        params = imported(self.params.detach().clone(), devices.host_backend())
        return Layout(self._model).layers(params.array, LABELLED[_LABELS[self.dtype]])

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _SHOWN if hasattr(self, name))


class Encoding(Module):
    """An encoding of each input. Its configuration decides `n_output_dims`."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        model = Model(_positive("n_input_dims", n_input_dims), _as_json(encoding_config))
        super().__init__(model, seed, dtype)
        self.encoding_config = encoding_config


def _with_network(n_inputs: int, n_outputs: int, encoding: Config, network: Config) -> Model:
    n_inputs, n_outputs = _positive("n_input_dims", n_inputs), _positive("n_output_dims", n_outputs)
    return Model(n_inputs, _as_json(encoding), n_outputs, _as_json(network))


class Network(Module):
    """A multilayer perceptron without biases."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        model = _with_network(n_input_dims, n_output_dims, {"otype": "Identity"}, network_config)
        super().__init__(model, seed, dtype)
        self.network_config = network_config


class NetworkWithInputEncoding(Module):
    """An encoding and a network in one kernel. In `params` the network comes first."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Config,
        network_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        model = _with_network(n_input_dims, n_output_dims, encoding_config, network_config)
        super().__init__(model, seed, dtype)
        self.encoding_config, self.network_config = encoding_config, network_config
