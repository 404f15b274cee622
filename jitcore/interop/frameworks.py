"""`wrap`: functions of one array framework as differentiable operations of another."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.array.derivatives import ADFlag
from jitcore.backends import devices
from jitcore.backends.interface import JitBackend
from jitcore.interop.exchange import as_tensor, imported
from jitcore.runtime import commands
from jitcore.transforms.custom_ops import CustomOp, custom
from jitcore.trees import evaluation, map_tree

__all__ = ["wrap"]

F = TypeVar("F", bound=Callable[..., Any])
Leaves = list[Any]
_KEEP_GRAPH = ADFlag.ClearVertices | ADFlag.AllowNoGrad  # PyTorch may come by again.


class _Hole:
    """Where `_flattened` has taken a leaf out of a tree."""


def _flattened(tree: Any, kind: type) -> tuple[Leaves, Callable[[Leaves], Any]]:
    """The instances of a type in a tree, and a function that puts others in their places."""
    leaves: Leaves = []

    def take(leaf: Any) -> _Hole:
        leaves.append(leaf)
        return _Hole()

    form = map_tree(take, tree, kind)

    def rebuild(new: Leaves) -> Any:
        remaining = iter(new)
        return map_tree(lambda _: next(remaining), form, _Hole)

    return leaves, rebuild


def _exported(tensors: Leaves, framework: str) -> Leaves:
    """Copies that the other framework may write to, unless nothing else holds the values."""
    commands.forgo_replay(f"it exchanges arrays with {framework}")
    evaluation.eval(tensors)
    return [getattr(tensor, framework)() for tensor in derivatives.detach(tensors)]


def _imported(array: Any, host: JitBackend) -> Any:
    # PyTorch may change a tensor before our kernels read it. Its own copy makes nobody wait.
    own = array.detach().contiguous().clone() if hasattr(array, "detach") else array
    return imported(own, host)


class _Call(CustomOp):
    """A function of another framework, from a list of its arrays to another."""

    framework: str

    def eval(self, function: Any, tensors: Leaves, tracked: list[int]) -> Leaves:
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

    def _with(self, tracked: Any) -> Leaves:
        """The outputs for other values of the tracked inputs."""
        given = dict(zip(self.tracked, tracked))
        outputs: Leaves = self.function([given.get(i, x) for i, x in enumerate(self.inputs)])
        return outputs

    def _through(self, rule: Any, given: Leaves, sources: list[int], ends: list[int]) -> Any:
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
        self.leaves = [self.inputs[i].detach().requires_grad_() for i in self.tracked]
        with torch.set_grad_enabled(bool(self.tracked) or torch.is_grad_enabled()):
            outputs = self._with(self.leaves)
        self.outputs = [output for output in outputs if output.requires_grad]
        return outputs, [i for i, output in enumerate(outputs) if output.requires_grad]

    def _push(self, tangents: Leaves) -> Leaves:
        duals = self.module.autograd.forward_ad
        with duals.dual_level():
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

    def _floats(self, *tracked: Any) -> tuple[dict[int, Any], Leaves]:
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


def _from_jitcore(kind: type[_Call], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = importlib.import_module(kind.framework)
    theirs = module.Tensor if kind is _TorchCall else module.Array
    arrays, arguments = _flattened((args, kwargs), ArrayBase)
    results = []

    def on_leaves(inputs: Leaves) -> Leaves:
        args, kwargs = arguments(inputs)
        outputs, result = _flattened(function(*args, **kwargs), theirs)
        results.append(result)
        return outputs

    tracked = [i for i, array in enumerate(arrays) if derivatives.grad_enabled(array)]
    tensors = custom(kind, on_leaves, list(map(as_tensor, arrays)), tracked)
    return results[0](tensors)


@functools.cache
def _attachment(torch: Any) -> Any:
    """The PyTorch op that stands for a traced computation from `inputs` to `outputs`."""

    def forward(ctx: Any, traced: tuple[Leaves, Leaves], *_: Any) -> Any:
        ctx.inputs, ctx.outputs = traced
        ctx.set_materialize_grads(False)
        results = _exported(ctx.outputs, "torch")
        ctx.mark_non_differentiable(*[x for x in results if not x.is_floating_point()])
        return tuple(results)

    def read(tensors: Leaves, wanted: Any) -> Leaves:
        chosen = [i for i, tensor in enumerate(tensors) if wanted(tensor)]
        found = dict(zip(chosen, _exported([tensors[i].grad for i in chosen], "torch")))
        return [found.get(i) for i in range(len(tensors))]

    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a wrapped jitcore function has no derivatives beyond the first")
        pairs = [(y, g) for y, g in zip(ctx.outputs, cotangents) if g is not None]
        with derivatives.resume_grad():
            derivatives.backward([y * _imported(g, y._backend) for y, g in pairs], _KEEP_GRAPH)
            gradients = read(ctx.inputs, derivatives.grad_enabled)
        derivatives.clear_grad(ctx.inputs)
        return None, None, *gradients

    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> Any:
        for x, tangent in zip(ctx.inputs, tangents):
            if tangent is not None:
                derivatives.set_grad(x, _imported(tangent, x._backend))
        ends = [derivatives.replace_grad(y, y) if y._dtype.is_float else y for y in ctx.outputs]
        derivatives.forward_to(ends, flags=_KEEP_GRAPH)
        derivatives.clear_grad(ctx.inputs)
        return tuple(read(ends, lambda y: y._dtype.is_float))

    functions: tuple[Any, ...] = forward, backward, jvp
    methods = {function.__name__: staticmethod(function) for function in functions}
    return type("Jitcore", (torch.autograd.Function,), methods)


def _from_torch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    torch = importlib.import_module("torch")
    tensors, arguments = _flattened((args, kwargs), torch.Tensor)
    inputs = [_imported(tensor, devices.host_backend()) for tensor in tensors]
    with derivatives.resume_grad():
        for x, tensor in zip(inputs, tensors):
            dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
            if dual or (tensor.requires_grad and torch.is_grad_enabled()):
                derivatives.enable_grad(x)
        args, kwargs = arguments(list(map(as_tensor, inputs)))  # It may change them in place.
        arrays, result = _flattened(function(*args, **kwargs), ArrayBase)
        outputs = list(map(as_tensor, arrays))
        # This brings the backward pass here for the sake of parameters that the function captured.
        anchor = torch.empty(0, requires_grad=derivatives.grad_enabled(outputs))
        return result(_attachment(torch).apply((inputs, outputs), anchor, *tensors))


_BRIDGES: dict[tuple[str, ...], Callable[..., Any]] = {
    ("torch", "jitcore"): _from_torch,
    ("jitcore", "torch"): functools.partial(_from_jitcore, _TorchCall),
    ("jitcore", "jax"): functools.partial(_from_jitcore, _JaxCall),
}


def wrap(source: str | ModuleType, target: str | ModuleType) -> Callable[[F], F]:
    """A decorator that lets the framework `source` call and differentiate a function of `target`.

    One is "jitcore" (or "drjit") and the other "torch"; `target` may also be "jax". Modules do as
    well as their names. Arguments and results are trees, whose arrays cross as tensors. The
    function must be pure, since forward mode may call it again.
    """
    names = (getattr(given, "__name__", str(given)) for given in (source, target))
    pair = tuple("jitcore" if name == "drjit" else name for name in names)
    if pair[0] == pair[1] and pair[0] in ("jitcore", "torch", "jax"):
        return lambda function: function
    if pair not in _BRIDGES:
        raise ValueError(f"wrap: expected a (source, target) in {list(_BRIDGES)}, got {pair}")

    def decorate(function: Any) -> Any:
        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _BRIDGES[pair](function, *args, **kwargs)

        return wrapper

    return decorate
