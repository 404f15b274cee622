"""Hiding from the assembler the constants from which it draws wrong conclusions.

ptxas 13.0, and so the driver, does the following to valid PTX:

- It folds a choice between two known numbers into the op that reads it, and errs at the edges. It
  takes the bits 0 and 1 for 0.0 and 1.0, and loses the sign of a zero.
- It takes `abs(x) >= 0` for granted, also for NaN.
- It gets a sign wrong in a product of two Float16 pairs whose second halves it knows to be negated.

Which values it knows is an estimate. Naming one too many costs an instruction.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.ir.semantics import compute

Known = dict[int, int | None]
"""Values with their bits, or with None if the assembler has to work those out."""

_VARIABLES = {Op.PARAM, Op.RESULT}  # They are a region's initial value, on some paths.
_CARRIERS = {Op.BROADCAST, Op.PIN, Op.EXTRACT, *_VARIABLES}

_SAMPLES = 16
_REVERSIBLE = {Op.BITCAST, Op.NEG}  # An integer can pass through these as a float.
# Each takes the attribute and the operands' samples, which have a row for each element.
_MOVES: dict[Op, Callable[[Any, list[NDArray]], NDArray]] = {
    Op.PACK: lambda attr, inputs: np.concatenate(inputs),
    Op.EXTRACT: lambda attr, inputs: inputs[0][attr],
    Op.PIN: lambda attr, inputs: inputs[1],
}


def _cancelling(kernel: Kernel) -> Iterator[int]:
    """The integers that come out the same for random inputs, as `(x + 1) - x` does."""
    rng, samples = random.Random(0), dict[int, NDArray]()

    def sample(value: int) -> NDArray:
        _, dtype, length, *_ = kernel.instrs[value]
        rows, bits = max(length, 1), kernel.literal(value)
        if bits is not None:
            samples[value] = dtype.from_bits(bits)
        elif value not in samples:
            noise = np.frombuffer(rng.randbytes(8 * rows * _SAMPLES), np.uint64).reshape(rows, -1)
            noise = noise % 2 if dtype is VarType.Bool else noise
            samples[value] = noise.astype(f"u{dtype.itemsize}").view(dtype.numpy)
        return np.broadcast_to(samples[value], (rows, _SAMPLES))

    for value, (op, dtype, _, attr, args) in enumerate(kernel.instrs):
        floats = any(kernel.instrs[each].dtype.is_float for each in (value, *args))
        if op in _REVERSIBLE or (not floats and (op.elementwise or op in _MOVES)):
            inputs = list(map(sample, args))
            found = _MOVES[op](attr, inputs) if op in _MOVES else compute(op, dtype, *inputs)
            samples[value] = found
            if (found == found[..., :1]).all(-1).any():
                yield value


def known_in(kernel: Kernel) -> Known:
    """A vector counts if one of its elements does."""
    known: Known = dict.fromkeys(_cancelling(kernel))
    for value, (op, _, _, attr, args) in enumerate(kernel.instrs):
        fixed = (arg in known and kernel.instrs[arg].op not in _VARIABLES for arg in args)
        if op is Op.LITERAL:
            known[value] = attr
        elif op in _CARRIERS and args[-1] in known:
            known[value] = known[args[-1]]
        elif any(fixed) if op is Op.PACK else op.elementwise and all(fixed):
            known[value] = None
    return known


def hidden_operands(kernel: Kernel, known: Known, instr: Instr) -> list[int]:
    """The positions of the operands that an element-wise op must not be seen to have."""
    if instr.op is Op.SELECT and all(arg in known for arg in instr.args[1:]):
        return [1]
    if instr.op in (Op.LT, Op.LE) and kernel.instrs[instr.args[0]].dtype is VarType.Float32:
        bounds = [(i, known[arg]) for i, arg in enumerate(instr.args) if arg in known]
        return [i for i, bits in bounds if not bits or bits >> 31]
    return []
