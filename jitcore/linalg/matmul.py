"""`matmul` and `grouped_matmul`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from jitcore.array.base import highest_ranked
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, is_factor, shaped
from jitcore.linalg import multiplication
from jitcore.linalg.factors import Factor, contraction, groups
from jitcore.ops.lifting import as_tensor
from jitcore.runtime import hooks, scheduler
from jitcore.runtime.matmuls import multiply_groups
from jitcore.tracing.node import data, lock


def _tensor(function: str, value: Any, like: Any) -> Tensor:
    if not is_factor(value):
        raise TypeError(f"{function}: expected a tensor, got {type(value).__name__}")
    return as_tensor(value, like)


def matmul(
    a: Any, b: Any, bias: Any = None, *, At: bool = False, Bt: bool = False, Ct: bool = False
) -> Any:
    """`a @ b + bias`, for matrices along the last two axes of tensors. The others broadcast.

    `At` and `Bt` say that an operand is stored transposed, and `Ct` that the result and the bias
    are. The bias broadcasts to the result. An operand of one axis is a vector, as in NumPy.
    Float16 is summed in float32, and rounded once. Of nested arrays it is their own `@`.
    """
    if isinstance(bias, bool):  # Dr.Jit has `At` in this position.
        raise TypeError(f"matmul: the third argument is a bias, got {bias}. Pass At by keyword")
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        highest = highest_ranked((a, b))
        if isinstance(highest, Nested):
            if At or Bt or Ct:
                raise TypeError(f"matmul: At, Bt and Ct need tensors, got {type(highest).__name__}")
            return a @ b if bias is None else a @ b + bias
        a, b = (_tensor("matmul", x, highest_ranked((a, b, bias))) for x in (a, b))
    operands = [(a.array, a._shape), (b.array, b._shape)]
    if bias is not None:
        operands.append(a._operand(bias))
    return shaped(*multiplication.multiply(operands, bool(At), bool(Bt), bool(Ct)))


def grouped_matmul(
    inputs: Iterable[Any], others: Iterable[Any], biases: Iterable[Any] | None = None
) -> list[Tensor]:
    """`inputs[i] @ others[i] + biases[i]` for matrices of differing shapes, all in one launch.

    A bias broadcasts to its result, or is None. All results have the operands' common type.
    """
    inputs, others = list(inputs), list(others)
    addends = [None] * len(inputs) if biases is None else list(biases)
    if not len(inputs) == len(others) == len(addends):
        got = f"{len(inputs)} inputs, {len(others)} others"
        if biases is not None:
            got += f" and {len(addends)} biases"
        raise ValueError(f"grouped_matmul: expected lists of one length, got {got}")
    if not inputs:
        return []
    factors = inputs + others
    if not all(issubclass(kind, Tensor) for kind in set(map(type, factors))):
        like = highest_ranked(factors + addends)
        factors = [_tensor("grouped_matmul", x, like) for x in factors]
    first, biased = factors[0], any(x is not None for x in addends)
    count, operands = 2 + biased, list[Any]()
    if biased and any(x is None for x in addends):
        zero = scheduler.upload(first.array._node.device, np.zeros(1, first._dtype.numpy))
        addends = [first.array._of(zero) if x is None else x for x in addends]
    for a, b, bias in zip(factors, factors[len(inputs) :], addends):
        operands += (a.array, a._shape), (b.array, b._shape)
        if biased:
            operands.append(first._operand(bias))
    given, shapes = zip(*operands)
    arrays, nodes = multiplication.unified(given)
    kind, starts = type(arrays[0]), range(0, len(arrays), count)
    machine = nodes[0].device, kind._dtype, multiplication.is_approximate(kind._dtype)
    job = groups(shapes, count, *machine)
    if kind._dtype.bits == 8:
        return [shaped(*multiplication.multiply(operands[i : i + count])) for i in starts]
    with lock:
        buffers = multiply_groups(job, scheduler.stored(nodes), job.sizes)
        hooks.raise_failure()
    results = [kind._of(data(machine[0], buffer)) for buffer in buffers]
    if any(array._vertex for array in arrays):
        for group, i in enumerate(starts):
            a, b, *bias = shapes[own := slice(i, i + count)]
            plan = contraction(Factor(a), Factor(b), bias[0] if bias else None, False, *machine)
            results[group] = multiplication.attached(
                kind, results[group]._node, arrays[own], nodes[own], plan
            )
    return list(map(shaped, results, job.shapes))
