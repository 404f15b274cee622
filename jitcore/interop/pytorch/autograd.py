"""Calls as operations of PyTorch's autograd and of `torch.func`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch.autograd.forward_ad import unpack_dual

from jitcore.interop.pytorch.calls import Call, uncompiled
from jitcore.interop.pytorch.sessions import Tensors
from jitcore.interop.pytorch.tapes import Step

is_transformed = torch._C._are_functorch_transforms_active
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def _are_dual(tensors: Tensors) -> bool:
    return any(unpack_dual(x).tangent is not None for x in tensors)


def tracked_among(tensors: Tensors) -> tuple[int, ...]:
    """The positions of the tensors that a derivative may be taken by."""
    if is_transformed() or _are_dual(tensors):
        return tuple([i for i, x in enumerate(tensors) if x.is_floating_point()])
    if not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(tensors) if x.requires_grad])


def apply(call: Call, tensors: Tensors) -> Tensors:
    """Run a call, as a part of whatever PyTorch is differentiating or transforming."""
    call.records = records = torch.is_grad_enabled()
    if is_transformed():
        call.is_nested, call.is_final = True, False
        return _Transformed.apply(call, None, *tensors)  # type: ignore[no-any-return]
    tensors = [*map(torch.func.debug_unwrap, tensors)]  # They may come from a finished transform.
    is_dual = _are_dual(tensors)
    call.is_final = not (records or is_dual)
    outputs = call.run(tensors)
    if call.is_final:
        return outputs
    # This tensor stands for the captured arrays, so that backward passes come here for their sake.
    anchor = torch.empty(0, requires_grad=True) if records and call.has_parameters() else None
    return _Plain.apply(call, outputs, anchor, *tensors)  # type: ignore[no-any-return]


class _Context(Protocol):
    """The `ctx` of a `torch.autograd.Function`, with the attributes that `_remember` adds."""

    call: Call
    outputs: int
    floats: tuple[int, ...]
    saved_tensors: tuple[torch.Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[tuple[torch.autograd.graph.Node, int], ...]
    set_materialize_grads: Callable[[bool], None]
    save_for_backward: Callable[..., None]
    save_for_forward: Callable[..., None]


_Optional: TypeAlias = torch.Tensor | None


def _remember(ctx: _Context, call: Call, tensors: Tensors, outputs: Tensors) -> None:
    ctx.call, ctx.outputs = call, len(outputs)
    ctx.floats = tuple([i for i, y in enumerate(outputs) if y.is_floating_point()])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _is_used(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass goes on to a node. `autograd.grad` leaves many out."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf whose gradient is asked for.
        return True


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.to_dense() if x.is_sparse else x


def _derivatives(ctx: _Context, step: Step, seeds: Tensors, count: int) -> list[_Optional]:
    """One entry for each of `count` positions, which is None unless the step wants it."""
    found: list[_Optional] = [None] * count
    if step.given and (step.wanted or step.accumulates):
        inputs = [*ctx.saved_tensors, *[_dense(seeds[i]) for i in step.given]]
        run = _apply_to_slices if any(map(_is_batched, inputs)) else apply
        for i, x in zip(step.wanted, run(ctx.call.derivative(step, ctx.outputs), inputs)):
            found[i] = x
    return found


def _apply_to_slices(call: Call, tensors: Tensors) -> Tensors:
    """For seeds from `is_grads_batched` and `vectorize`, which know no rule for `vmap`."""
    stacks = {
        i: torch._remove_batch_dim(x, 1, 0, 0) for i, x in enumerate(tensors) if _is_batched(x)
    }
    owns = (dict(zip(stacks, own)) for own in zip(*stacks.values()))
    slices = [
        apply(copy.copy(call), [own.get(i, x) for i, x in enumerate(tensors)]) for own in owns
    ]
    return [torch._add_batch_dim(torch.stack(column), 0, 1) for column in zip(*slices)]


def _backward(
    ctx: _Context, cotangents: Sequence[_Optional], needs: Sequence[bool]
) -> list[_Optional]:
    """`needs` has an entry for the anchor, and one for each input."""
    if ctx.call.on_backward:
        ctx.call.on_backward()
    if sum(needs) > 1:
        edges = ctx.next_functions[::-1]  # An anchor that is None has no edge.
        needs = [need and _is_used(edges[i][0]) for i, need in enumerate(needs[::-1])][::-1]
    given = tuple([i for i in ctx.floats if cotangents[i] is not None])
    wanted = tuple([i for i, need in enumerate(needs[1:]) if need])
    return _derivatives(ctx, Step(True, given, wanted, needs[0]), cotangents, len(needs) - 1)


def _jvp(ctx: _Context, tangents: Sequence[_Optional]) -> tuple[_Optional, ...]:
    given = tuple([i for i, x in enumerate(tangents) if x is not None and x.is_floating_point()])
    return tuple(_derivatives(ctx, Step(False, given, ctx.floats), tangents, ctx.outputs))


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    """Attaches the outputs of a call that has run. It takes far less time than `_Transformed`."""

    @staticmethod
    def forward(
        ctx: _Context, call: Call, outputs: Tensors, _: object, *tensors: torch.Tensor
    ) -> object:
        _remember(ctx, call, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: _Context, *cotangents: _Optional) -> object:
        return None, None, None, *_backward(ctx, cotangents, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: _Context, *tangents: _Optional) -> object:
        return _jvp(ctx, tangents[3:])


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """A call in the form that `torch.func` needs."""

    @staticmethod
    def forward(call: Call, _: None, *tensors: torch.Tensor) -> object:
        outputs = call.run(tensors)
        call.refuse_parameters()
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Any, ...], outputs: Tensors) -> None:
        _remember(ctx, inputs[0], inputs[2:], outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: _Context, *cotangents: _Optional) -> object:
        return None, None, *_backward(ctx, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: _Context, *tangents: _Optional) -> object:
        return _jvp(ctx, tangents[2:])

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], call: Call, _: None, *tensors: torch.Tensor
    ) -> object:
        dims, size = dims[2:], info.batch_size
        tensors = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims))
        mapped, part = [dim is not None for dim in dims], copy.copy(call)
        if _can_join(call, mapped):
            stacks = [
                x.expand(size, *x.shape) if is_row and not is_mapped else x
                for x, is_row, is_mapped in zip(tensors, call.rows, mapped)
            ]
            part.is_mapped = bool(call.steps)
            rows = stacks[call.rows.index(True)].shape[1]
            joined = [x.flatten(0, 1) if is_row else x for x, is_row in zip(stacks, call.rows)]
            outputs = [y.unflatten(0, (size, rows)) for y in apply(part, joined)]
        else:
            slices = []
            for i in range(max(size, 1)):  # Without any, one of zeros shows the outputs' shapes.
                own = [(x[i] if size else x.sum(0)) if m else x for x, m in zip(tensors, mapped)]
                slices.append(apply(part := copy.copy(call), own))
            outputs = [torch.stack(column)[:size] for column in zip(*slices)]
        call.take_over(part)
        call.result, call.is_mapped = part.result, True
        return tuple(outputs), (0,) * len(outputs)


def _can_join(call: Call, mapped: list[bool]) -> bool:
    """Whether the slices that `vmap` takes can be more rows of one call."""
    if not any(call.rows) or (call.steps and not call.is_pure()):
        return False
    return all(call.output_rows or ()) and all(r for r, m in zip(call.rows, mapped) if m)
