"""Blocks of a matrix in SIMD registers: their products, and their transposition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitcore.ir.builder import Value
from jitcore.ir.ops import Op
from jitcore.lowering.code import Index
from jitcore.lowering.cpu.worker import Worker, held_as
from jitcore.lowering.pointers import Pointer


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
    """A square of registers, or several side by side, each transposed.

    Shuffles are cheapest within 16 bytes, so this transposes the small blocks first.
    """
    side, length = len(rows), rows[0].length
    block = min(side, 16 // held_as(rows[0].dtype).itemsize)

    def zipped(rows: Sequence[Value], unit: int) -> Sequence[Value]:
        """Transpose squares of so many adjacent elements, by interleaving again and again."""
        count = len(rows)
        turns = [divmod(i // unit, count) for i in range(length)]
        low = [
            (at * count + j // 2) * unit + j % 2 * length + i % unit
            for i, (at, j) in enumerate(turns)
        ]
        orders = low, [x + count // 2 * unit for x in low]
        for _ in range(count.bit_length() - 1):
            rows = [code.permute(a, b, x) for a, b in zip(rows, rows[count // 2 :]) for x in orders]
        return rows

    rows = [row for i in range(0, side, block) for row in zipped(rows[i : i + block], 1)]
    return [
        row
        for group in zip(*(zipped(rows[i::block], block) for i in range(block)))
        for row in group
    ]
