"""Blocks of a matrix in SIMD registers: their products, and their transposition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitcore.ir.builder import Value
from jitcore.ir.ops import Op
from jitcore.lowering.code import Index
from jitcore.lowering.cpu.worker import Worker
from jitcore.lowering.memory import Pointer


def add_product(code: Worker, a: Value, b: Value, total: Value) -> Value:
    """`a * b + total`, rounded once where that is as fast."""
    return a.apply(Op.FMA, b, total) if code.target.fuses else a * b + total


def multiply_add(
    code: Worker,
    sums: Sequence[Sequence[Value]],
    left: Pointer,
    right: Pointer,
    terms: Index,
    strides: tuple[int, int],
    left_step: int = 1,
) -> list[list[Value]]:
    """`sums + left @ right`, over at least one term. Each row of `sums` is some vectors.

    The `strides` are those between the rows of `left` and between the rows of `right`.
    """
    width, dtype = sums[0][0].length, sums[0][0].dtype
    totals = [[code.variable(part) for part in row] for row in sums]
    step, cursors = code.variable(0), [code.variable(code.flat(x).address) for x in (left, right)]
    with code.repeat() as again:
        a, b = (replace(x, address=at.value, offset=0) for x, at in zip((left, right), cursors))
        vectors = [(b + part * width).load(width).cast(dtype) for part in range(len(sums[0]))]
        for i, row in enumerate(totals):
            factor = code.splat(a[i * strides[0]].cast(dtype), width)
            for vector, total in zip(vectors, row):
                total.value = add_product(code, factor, vector, total.value)
        for cursor, following in zip(cursors, (a + left_step, b + strides[1])):
            cursor.value = code.flat(following).address
        step.value = done = step.value + 1
        again(done < code.index(terms).cast(done.dtype))
    return [[total.value for total in row] for row in totals]


def transposed(code: Worker, rows: Sequence[Value]) -> list[Value]:
    """A square of registers, transposed by interleaving its two halves again and again."""
    side, half = len(rows), len(rows) // 2
    zips = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [code.permute(a, b, order) for a, b in zip(rows, rows[half:]) for order in zips]
    return list(rows)
