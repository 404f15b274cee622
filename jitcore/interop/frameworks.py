"""`wrap`: functions of one array framework as differentiable operations of another."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.tensor import Tensor
from jitcore.backends import devices
from jitcore.backends.interface import JitBackend
from jitcore.interop.exchange import as_tensor, imported
from jitcore.interop.forms import filled, flattened
from jitcore.runtime import commands
from jitcore.transforms.custom_ops import CustomOp, custom
from jitcore.trees import evaluation

__all__ = ["wrap"]

Leaves = list[Any]


def _exported(tensors: Leaves, framework: str) -> Leaves:
    """Copies that the other framework may write to, unless nothing else holds the values."""
    commands.forgo_replay(f"it exchanges arrays with {framework}")
    evaluation.eval(tensors)
    return [getattr(tensor, framework)() for tensor in derivatives.detach(tensors)]


def _imported(array: object, host: JitBackend) -> Tensor:
    # PyTorch may change a tensor before our kernels read it. Its own copy makes nobody wait.
    own = array.detach().contiguous().clone() if hasattr(array, "detach") else array
    return imported(own, host)


class _Call(CustomOp):
    """A function of another framework, from a list of its arrays to another."""

    framework: str
    refusal: str | None = None  # Why this call has no derivative.

    def eval(self, function: Callable[..., Any], tensors: Leaves, tracked: list[int]) -> Leaves:
        self.module: Any = importlib.import_module(self.framework)
        hosts = [x._backend for x in tensors if x._backend is not JitBackend.CUDA]
        self.host = hosts[0] if hosts else devices.host_backend()
        self.function, self.tracked = function, tracked
        self.inputs = _exported(tensors, self.framework)
        outputs, self.varying = self._run()
        results = [_imported(output, self.host) for output in outputs]
        self.count = len(results)
        if self.varying and not tracked:  # For the sake of parameters that the function captured.
            self.anchor = type(results[self.varying[0]].array)(0)
            derivatives.enable_grad(self.anchor)
            self.add_input(self.anchor)
        return results

    def _run(self) -> tuple[Leaves, list[int]]:
        """The outputs, and the positions of those that have derivatives."""
        raise NotImplementedError

    def _push(self, tangents: Leaves) -> Leaves:
        """From the tangents of the tracked inputs to those of the varying outputs."""
        raise NotImplementedError

    def _pull(self, cotangents: Leaves) -> Leaves:
        """From the cotangents of the varying outputs to those of the tracked inputs."""
        raise NotImplementedError

    def _with(self, tracked: Iterable[object]) -> Leaves:
        """The outputs for other values of the tracked inputs."""
        given = dict(zip(self.tracked, tracked))
        outputs: Leaves = self.function([given.get(i, x) for i, x in enumerate(self.inputs)])
        return outputs

    def _through(
        self, rule: Callable[[Leaves], Leaves], given: Leaves, sources: list[int], ends: list[int]
    ) -> dict[int, Tensor]:
        if self.refusal is not None:
            raise RuntimeError(self.refusal)
        found = rule(_exported([given[i] for i in sources], self.framework))
        return {i: _imported(x, self.host) for i, x in zip(ends, found) if x is not None}

    def forward(self) -> None:
        found = self._through(self._push, self.grad_in("tensors"), self.tracked, self.varying)
        self.set_grad_out([found.get(i, 0) for i in range(self.count)])

    def backward(self) -> None:
        found = self._through(self._pull, self.grad_out(), self.varying, self.tracked)
        self.set_grad_in("tensors", [found.get(i, 0) for i in range(len(self.inputs))])


class _TorchCall(_Call):
    framework = "torch"

    def _run(self) -> tuple[Leaves, list[int]]:
        torch = self.module
        if torch.is_inference_mode_enabled():
            self.refusal = "wrap: a call in PyTorch's inference mode has no derivative"
        self.leaves = [self.inputs[i].detach().requires_grad_() for i in self.tracked]
        with torch.set_grad_enabled(bool(self.tracked) or torch.is_grad_enabled()):
            outputs = self._with(self.leaves)
        self.outputs = [output for output in outputs if output.requires_grad]
        return outputs, [i for i, output in enumerate(outputs) if output.requires_grad]

    def _push(self, tangents: Leaves) -> Leaves:
        duals = self.module.autograd.forward_ad
        with self.module.inference_mode(False), duals.dual_level():
            primals = map(self.module.detach, self.leaves)
            outputs = self._with(map(duals.make_dual, primals, tangents))
            return [duals.unpack_dual(outputs[i]).tangent for i in self.varying]

    def _pull(self, cotangents: Leaves) -> Leaves:
        for leaf in self.leaves:
            leaf.grad = None
        self.module.autograd.backward(self.outputs, cotangents, retain_graph=True)
        return [leaf.grad for leaf in self.leaves]


class _JaxCall(_Call):
    framework = "jax"

    def _floats(self, *tracked: object) -> tuple[dict[int, Any], Leaves]:
        outputs, numpy = self._with(tracked), self.module.numpy
        floats = {i: x for i, x in enumerate(outputs) if numpy.issubdtype(x.dtype, numpy.floating)}
        return floats, outputs

    def _run(self) -> tuple[Leaves, list[int]]:
        if not self.tracked:
            return self._with(()), []
        self.primals = [self.inputs[i] for i in self.tracked]
        self.floats, self.vjp, outputs = self.module.vjp(self._floats, *self.primals, has_aux=True)
        return outputs, sorted(self.floats)

    def _push(self, tangents: Leaves) -> Leaves:
        found = self.module.jvp(self._floats, self.primals, tangents, has_aux=True)[1]
        return [found[i] for i in self.varying]

    def _pull(self, cotangents: Leaves) -> Leaves:
        pairs = zip(self.varying, cotangents)
        return list(self.vjp({i: x.astype(self.floats[i].dtype) for i, x in pairs}))


def _from_jitcore(
    kind: type[_Call], function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    module = importlib.import_module(kind.framework)
    theirs = module.Tensor if kind is _TorchCall else module.Array
    arrays, arguments = flattened((args, kwargs), ArrayBase)
    results = []

    def on_leaves(inputs: Leaves) -> Leaves:
        args, kwargs = filled(arguments, inputs)
        outputs, result = flattened(function(*args, **kwargs), theirs)
        results.append(result)
        return outputs

    tracked = [i for i, array in enumerate(arrays) if derivatives.grad_enabled(array)]
    tensors = custom(kind, on_leaves, list(map(as_tensor, arrays)), tracked)
    return filled(results[0], tensors)


_CALLS = {("jitcore", "torch"): _TorchCall, ("jitcore", "jax"): _JaxCall}


def wrap(
    source: str | ModuleType, target: str | ModuleType, *, rowwise: int | Sequence[int] = ()
) -> Callable[[Callable[..., object]], Any]:
    """A decorator that lets the framework `source` call and differentiate a function of `target`.

    One is "jitcore" (or "drjit") and the other "torch"; `target` may also be "jax". Modules do as
    well as their names. Arguments and results are trees, whose arrays cross as tensors. A function
    of PyTorch or JAX must be pure, since forward mode calls it again.

    For a jitcore function, `rowwise` lists positional arguments, and promises that row i of each
    result depends only on row i of these, and on the other arguments. `torch.vmap` then makes one
    call, and a number of rows that keeps changing is replayed too.
    """
    names = (getattr(given, "__name__", str(given)) for given in (source, target))
    pair = tuple("jitcore" if name == "drjit" else name for name in names)
    positions = (rowwise,) if isinstance(rowwise, int) else tuple(rowwise)
    if any(type(position) is not int or position < 0 for position in positions):
        raise ValueError(f"wrap: expected positions of arguments as rowwise, got {rowwise!r}")
    if pair == ("torch", "jitcore"):
        from jitcore.interop.pytorch.wrapped import Wrapped  # PyTorch is optional.

        return functools.partial(Wrapped, rowwise=positions)
    if pair[0] == pair[1] and pair[0] in ("jitcore", "torch", "jax"):
        return lambda function: function
    if pair not in _CALLS:
        pairs = [("torch", "jitcore"), *_CALLS]
        raise ValueError(f"wrap: expected a (source, target) in {pairs}, got {pair}")

    def decorate(function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function, updated=())
        def wrapper(*args: object, **kwargs: object) -> object:
            return _from_jitcore(_CALLS[pair], function, *args, **kwargs)

        return wrapper

    return decorate
