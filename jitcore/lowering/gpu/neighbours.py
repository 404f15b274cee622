"""Letting neighbouring threads access neighbouring addresses.

Scattered accesses cost one request each, however small they are, but those of one instruction that
lie in the same line share a request. Two corners of a grid's cell mostly do. So two threads trade:
one instruction serves both corners of the first thread's lane, and the next those of the second's.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import MAX_LANES, Op
from jitcore.ir.semantics import compute
from jitcore.lowering.code import Shuffle
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.warps import Write

_SAMPLES, _NEAR_BYTES = 64, 64


def _sampled(kernel: Kernel, values: Sequence[int]) -> dict[int, NDArray]:
    """The UInt32 values of a loop in all its turns, for random integers from elsewhere."""
    rng, samples = np.random.default_rng(0), dict[int, NDArray]()

    def sample(value: int) -> NDArray:
        if value not in samples:
            bits, noise = kernel.literal(value), rng.integers(0, 1 << 12, _SAMPLES, np.uint32)
            samples[value] = noise if bits is None else np.full(_SAMPLES, bits, np.uint32)
        return samples[value]

    for value in values:
        op, dtype, _, _, args = kernel.instrs[value]
        if all(kernel.instrs[each].dtype is VarType.UInt32 for each in (value, *args)):
            if op is Op.CHOOSE:
                options = [sample(arg) for arg in args[1:]]
                samples[value] = np.array([options[i % len(options)][i] for i in range(_SAMPLES)])
            elif op.elementwise:
                samples[value] = compute(op, dtype, *map(sample, args))
    return samples


def reach(kernel: Kernel, block: Sequence[int]) -> int:
    """About how many bytes from the start of an array a loop writes."""
    samples = _sampled(kernel, block)
    writes = [instr for value in block if (instr := kernel.instrs[value]).op is Op.WRITE]
    ends = (int(np.max(samples.get(write.args[-2], 0))) * write.dtype.itemsize for write in writes)
    return max(ends, default=0)


def find_pairs(kernel: Kernel, block: Sequence[int], kinds: Mapping[int, object]) -> dict[int, int]:
    """Each access with its partner: one of the same kind that is mostly near it."""
    samples, candidates = _sampled(kernel, block), []
    indices = {access: samples.get(kernel.instrs[access].args[-2]) for access in kinds}
    for (a, left), (b, right) in itertools.combinations(indices.items(), 2):
        if kinds[a] == kinds[b] and left is not None and right is not None:
            distance = np.median(abs(left.astype(np.int64) - right))
            if distance * kernel.instrs[a].dtype.itemsize < _NEAR_BYTES:
                candidates.append((distance, a, b))
    partners: dict[int, int] = {}
    for _, a, b in sorted(candidates):
        if a not in partners and b not in partners:
            partners |= {a: b, b: a}
    return partners


def trade(
    block: Block, first: Sequence[Value], second: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Swap the `second` values of each even thread with the `first` of the next thread. Trading
    again undoes it."""
    odd = block.thread & 1 != 0
    got = [block.shuffle(select(odd, a, b), Shuffle.XOR, 1) for a, b in zip(first, second)]
    return (
        [select(odd, new, a) for new, a in zip(got, first)],
        [select(odd, b, new) for new, b in zip(got, second)],
    )


def trade_writes(block: Block, writes: Sequence[Write]) -> list[Write]:
    """`trade` for two accesses, with their indices and masks."""
    first, second = ([select(mask, index, MAX_LANES), *values] for index, values, mask in writes)
    traded = trade(block, first, second)
    return [Write(index, values, index != MAX_LANES) for index, *values in traded]
