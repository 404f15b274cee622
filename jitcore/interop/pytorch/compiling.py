"""Wrapped functions under `torch.compile`: each call and each derivative is one opaque operator.

Dynamo reads `call`, and leaves `_in_graph` to the tracer of autograd. That runs the same autograd
functions as eager code does, on tensors without elements.
"""

from __future__ import annotations

import copy
import dataclasses
import gc
import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from jitcore.array import derivatives
from jitcore.autodiff import primitives
from jitcore.interop.forms import filled
from jitcore.interop.pytorch.autograd import apply
from jitcore.interop.pytorch.calls import Call, is_staging, wrappers
from jitcore.interop.pytorch.sessions import TORCH_TYPES, Tensors, layout_of, torch_device
from jitcore.interop.pytorch.tapes import Step, count_seeds, tensor_on
from jitcore.transforms.rewinding import State, reached

_LEAVES = torch.Tensor, int, float, torch.SymInt, torch.SymFloat
_NUMBERS = {torch.SymInt: int, torch.SymFloat: float}
_GUESS = 64  # For a size that depends on data, such as that of `x[mask]`.

Outline = tuple[Any, ...]
"""A tree without its leaves, in constants that Dynamo understands."""


class _Like(NamedTuple):
    """All about a tensor but its elements. The sizes may be symbols."""

    dtype: torch.dtype
    device: torch.device
    shape: Sequence[int]


_objects: dict[str, Any] = {}  # What graphs name by a key. Nothing tells when one is dropped.
_results = SimpleNamespace()  # Their outlines. Dynamo would look at a dict only once.
_serial = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(item: object) -> str:
    """No graph from PyTorch's disk cache has the same."""
    _objects[key := f"key_{uuid.uuid4().hex}"] = item
    return key


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of_module(identity: int) -> str:
    """Before PyTorch 2.13, a module can reach this function only by its `id`."""
    return _key_of(next(x for x in gc.get_objects() if id(x) == identity))  # type: ignore[no-any-return]


def _outline(tree: object, leaves: list[object], is_result: bool) -> Outline:
    """Arguments go into the graph, and only their other objects by keys. Results come out of it."""
    if isinstance(tree, torch.Tensor if is_result else _LEAVES):
        leaves.append(tree)
        return ("leaf",)
    kind: type
    names: tuple[object, ...] | None
    if isinstance(tree, dict):
        kind, names, children = type(tree), tuple(tree.keys()), list(tree.values())
    elif isinstance(tree, (tuple, list)):
        kind, names, children = type(tree), getattr(tree, "_fields", None), list(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        kind, names = type(tree), tuple([field.name for field in dataclasses.fields(tree)])
        children = [getattr(tree, name) for name in names]
    elif is_result or tree is None or isinstance(tree, str):
        return "value", tree
    else:
        is_module = isinstance(tree, torch.nn.Module)
        return "object", _key_of_module(id(tree)) if is_module else _key_of(tree)
    return "level", kind, names, tuple([_outline(x, leaves, is_result) for x in children])


def _tree(outline: Outline, leaves: Iterator[object]) -> Any:
    if outline[0] != "level":
        if outline[0] == "leaf":
            return next(leaves)
        return outline[1] if outline[0] == "value" else _objects[outline[1]]
    kind, names, children = outline[1], outline[2], [_tree(x, leaves) for x in outline[3]]
    if names is None:
        return kind(children)
    entries = dict(zip(names, children))
    return kind(entries) if issubclass(kind, dict) else kind(**entries)


def call(key: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    leaves: list[object] = []
    site = _key_of(_outline((args, kwargs), leaves, False))
    outputs = _in_graph(key, site, *leaves)
    return _tree(getattr(_results, site), iter(outputs))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(key: str, site: str, *leaves: object) -> tuple[torch.Tensor, ...]:
    function = _objects[key] = wrappers[key]
    constants = (_NUMBERS[type(x)](x) if type(x) in _NUMBERS else x for x in leaves)
    args, kwargs = _tree(_objects[site], constants)
    if not is_staging():  # The back end runs the graph as it is.
        tree = function.eager(args, kwargs)
    else:
        plain, tensors = function.prepare(args, kwargs)
        staged = _Staged(plain.function, plain.arguments, plain.tracked, plain.rows)
        outputs = apply(staged, tensors)
        tree = filled(staged.result, outputs)
    found: list[torch.Tensor] = []
    setattr(_results, site, _outline(tree, found, True))
    return tuple(found)


class _Staged(Call):
    """A call that puts an operator into the graph. Its memo is a tensor that will carry one."""

    def run(self, tensors: Tensors) -> Tensors:
        likes = self._outputs(tensors, self.steps)
        template = Call(self.function, self.arguments, self.tracked, self.rows)
        vars(template).update(vars(self), memo=None)
        kinds = [(like.dtype, like.device, len(like.shape)) for like in likes]
        # PyTorch's caches go by the arguments of an operator, so these say all about its results.
        _objects[key := f"{next(_serial)} {kinds}"] = template, kinds
        self.memo, *outputs = _operator(key, self.memo, list(tensors), _sizes(likes))
        return [*outputs]

    def is_pure(self) -> bool:
        return True  # If not, a derivative through `vmap` is refused when it runs.

    def _outputs(self, tensors: Tensors, steps: tuple[Step, ...]) -> list[_Like]:
        """A gradient is like an input, and a tangent like an output."""
        if not steps:
            return self._inferred(tensors)
        if steps[-1].is_reverse:
            ends = [_Like(x.dtype, x.device, x.shape) for x in tensors]
        else:
            ends = self._outputs(tensors[: -len(steps[-1].given)], steps[:-1])
        return [ends[i] for i in steps[-1].wanted]

    def _probe(self, tensors: Tensors, sizes: dict[str, int]) -> list[_Like]:
        """Trace the function on zeros, with these values of the symbols, and undo its effects."""
        inputs, function = [], self.function
        state = State(reached(function.function, self.arguments))
        with _disable_current_modes(), state.rewound(), derivatives.suspend_grad():
            for x in tensors:
                device, dtype, _ = layout_of(x)
                shape = [n if isinstance(n, int) else sizes[str(n)] for n in x.shape]
                zeros = primitives.broadcast(primitives.literal(device, dtype, 0), math.prod(shape))
                inputs.append(tensor_on(zeros._node, shape))
            traced, self.result = function.trace(self.arguments, inputs, ())
        return [
            _Like(TORCH_TYPES[node.dtype], torch_device(node.device.name), y.shape)
            for node, y in zip(traced.nodes(), traced.outputs)
        ]

    def _inferred(self, tensors: Tensors) -> list[_Like]:
        """A size stays a symbol if those of the outputs seem linear in it. Each run checks."""
        symbols = {str(n): n for x in tensors for n in x.shape if not isinstance(n, int)}
        hints = {name: int(n.node.hint or _GUESS) for name, n in symbols.items()}
        base = self._probe(tensors, hints)
        sizes: list[int] = (first := _sizes(base))
        for name, symbol in symbols.items():
            hint, slopes = hints[name], None
            try:
                near, far = (
                    _sizes(self._probe(tensors, hints | {name: hint + n})) for n in (1, 61)
                )
                slopes = [b - a for a, b in zip(first, near, strict=True)]
            except Exception:  # Such as for another number of features.
                pass
            if slopes is None or far != [a + 61 * slope for a, slope in zip(first, slopes)]:
                int(symbol)  # This has PyTorch compile anew for another value.
            else:
                sizes = [n + k * (symbol - hint) if k else n for n, k in zip(sizes, slopes)]
        return _likes([(like.dtype, like.device, len(like.shape)) for like in base], sizes)


def _sizes(likes: Sequence[_Like] | Tensors) -> list[int]:
    return [size for like in likes for size in like.shape]


def _likes(kinds: list[tuple[torch.dtype, torch.device, int]], sizes: list[int]) -> list[_Like]:
    remaining = iter(sizes)
    return [_Like(dtype, device, [*itertools.islice(remaining, n)]) for dtype, device, n in kinds]


def _execute(key: str, token: torch.Tensor | None, tensors: Tensors, sizes: list[int]) -> Tensors:
    template, kinds = _objects[key]
    call = copy.copy(template)
    if token is not None:
        call.take_over(getattr(token.untyped_storage(), "call", None) or _repeated(call, tensors))
    outputs = call.run(tensors)
    call.refuse_parameters()
    if _sizes(outputs) != sizes or [(y.dtype, y.device, y.ndim) for y in outputs] != kinds:
        raise RuntimeError(
            f"wrap: {call.function.name} was compiled for results {_likes(kinds, sizes)}, but gave "
            f"{[_Like(y.dtype, y.device, [*y.shape]) for y in outputs]}. Compile with dynamic=False"
        )
    token = _token(tensors, kinds)
    token.untyped_storage().call = call
    return [token, *outputs]


def _repeated(derivative: Call, tensors: Tensors) -> Call:
    """Make the call behind a derivative again, since a copy of its token does not carry it."""
    function, count = derivative.function, len(tensors) - count_seeds(derivative.steps)
    call = Call(function, derivative.arguments, derivative.tracked, derivative.rows[:count])
    call.is_nested = True
    call.run(tensors[:count])
    if not (call.is_pure() and function.has_one_state) or call.memo.captured:
        raise RuntimeError(
            f"wrap: {function.name} depends on more than its arguments, so the tensors that a "
            "compiled graph saves for its derivative must not be copied, as hooks may do"
        )
    return call


def _token(tensors: Tensors, kinds: list[tuple[torch.dtype, torch.device, int]]) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=kinds[0][1] if kinds else tensors[0].device)


def _execute_fake(key: str, _: object, tensors: Tensors, sizes: list[int]) -> Tensors:
    kinds = _objects[key][1]
    outputs = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in _likes(kinds, sizes)]
    return [_token(tensors, kinds), *outputs]


_library = torch.library.Library("jitcore", "DEF")
_library.define("call(str key, Tensor? token, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.impl("call", _execute, "CompositeExplicitAutograd")
_library.impl("call", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("jitcore::call", _execute_fake, lib=_library)
_operator = torch.ops.jitcore.call.default
