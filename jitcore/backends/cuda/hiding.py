"""Hiding from the assembler the constants from which it draws wrong conclusions.

ptxas 13.0, and so the driver, does the following to valid PTX:

- It folds a choice between two known numbers into the op that reads it, and errs at the edges. It
  takes the bits 0 and 1 for 0.0 and 1.0, and loses the sign of a zero.
- It takes `abs(x) >= 0` for granted, also for NaN.

Which values it knows is an estimate. Naming one too many costs an instruction.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.ir.semantics import compute

_CARRIERS = {Op.BROADCAST, Op.EXTRACT, Op.VARIABLE, Op.GET}  # A variable counts as its start.
_READERS = {Op.SELECT: slice(1, 3), Op.SET: slice(1, 2)}
_READERS |= dict.fromkeys((Op.LT, Op.LE), slice(0, 2))

_SAMPLES = 16
_REVERSIBLE = {Op.BITCAST, Op.NEG}  # An integer can pass through these as a float.
# Each takes the instruction and the operands' samples, which have a row for each element.
_MOVES: dict[Op, Callable[[Instr, list[NDArray]], NDArray]] = {
    Op.PACK: lambda instr, inputs: np.concatenate(inputs),
    Op.EXTRACT: lambda instr, inputs: inputs[0][instr.attr :][: max(instr.length, 1)],
}


def _cancelling(instrs: Sequence[Instr]) -> Iterator[int]:
    """The integers that come out the same for random inputs, as `(x + 1) - x` does."""
    rng, samples, wanted = random.Random(0), dict[int, NDArray](), set[int]()
    for value in reversed(range(len(instrs))):
        op, _, _, _, args = instrs[value]
        if value in wanted and (op.elementwise or op in _MOVES or op in _CARRIERS):
            wanted.update(args)
        elif op in _READERS and (not op.comparison or instrs[args[0]].dtype.is_float):
            wanted.update(args[_READERS[op]])

    def sample(value: int) -> NDArray:
        op, dtype, length, bits, _ = instrs[value]
        rows = max(length, 1)
        if op is Op.LITERAL:
            samples[value] = dtype.from_bits(bits)
        elif value not in samples:
            noise = np.frombuffer(rng.randbytes(8 * rows * _SAMPLES), np.uint64).reshape(rows, -1)
            noise = noise % 2 if dtype is VarType.Bool else noise
            samples[value] = noise.astype(f"u{dtype.itemsize}").view(dtype.numpy)
        return np.broadcast_to(samples[value], (rows, _SAMPLES))

    for value in sorted(wanted):
        op, dtype, _, _, args = instr = instrs[value]
        floats = any(instrs[each].dtype.is_float for each in (value, *args))
        if op in _REVERSIBLE or (not floats and (op.elementwise or op in _MOVES)):
            inputs = list(map(sample, args))
            found = _MOVES[op](instr, inputs) if op in _MOVES else compute(op, dtype, *inputs)
            samples[value] = found
            if (found == found[..., :1]).all(-1).any():
                yield value


def hidden_operands(instrs: Sequence[Instr]) -> dict[int, list[int]]:
    """For some instructions, the positions of the operands that they must not be seen to have."""
    # Values with their bits, or with None if the assembler has to work those out. A vector counts
    # if one of its elements does.
    known: dict[int, int | None] = dict.fromkeys(_cancelling(instrs))
    hidden = {}
    for value, (op, _, _, attr, args) in enumerate(instrs):
        fixed = (arg in known and instrs[arg].op is not Op.GET for arg in args)
        if op is Op.LITERAL:
            known[value] = attr
        elif op in _CARRIERS and args and args[0] in known:
            known[value] = known[args[0]]
        elif any(fixed) if op is Op.PACK else op.elementwise and all(fixed):
            known[value] = None
        if op in (Op.LT, Op.LE) and instrs[args[0]].dtype is VarType.Float32:
            bounds = [(i, known[arg]) for i, arg in enumerate(args) if arg in known]
            hidden[value] = [i for i, bits in bounds if not bits or bits >> 31]
        elif op in (Op.SELECT, Op.SET) and all(arg in known for arg in args[1:]):
            hidden[value] = [1]  # After a branch, a variable is a choice too.
    return hidden
