"""Launching matrix products: cutting them into tiles, and running the MATMUL kernel on those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jitcore.ir.dtypes import NDArray
from jitcore.ir.gemm import SIDE, Field, Gemm
from jitcore.ir.ops import Op
from jitcore.runtime import commands, hooks, routines
from jitcore.tracing.node import Node, data, lock

_MATMUL, _FIELDS = Op.MATMUL, len(Field)


class Job(Protocol):
    """The products of one launch. Its table stays on the device for the next one."""

    gemm: Gemm
    sizes: Sequence[int]  # Of each group's result.

    def products(self) -> NDArray:
        """Rows of `Field`s that describe whole matrices."""


def _table(job: Job) -> NDArray:
    products, gemm = job.products(), job.gemm
    down, across = (-(-products[:, field] // SIDE) for field in (Field.ROWS, Field.COLS))
    counts = down * across
    number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    row, col = (SIDE * index for index in np.divmod(number, np.repeat(across, counts)))
    tile = np.repeat(products, counts, axis=0).T
    tile[Field.A] += row * (1 if gemm.a_transposed else tile[Field.A_STEP])
    tile[Field.B] += col * (tile[Field.B_STEP] if gemm.b_transposed else 1)
    tile[Field.BIAS] += row * tile[Field.BIAS_ROW_STEP] + col * tile[Field.BIAS_COL_STEP]
    tile[Field.C] += row * tile[Field.C_STEP] + col
    tile[Field.ROWS] = np.minimum(tile[Field.ROWS] - row, SIDE)
    tile[Field.COLS] = np.minimum(tile[Field.COLS] - col, SIDE)
    return tile.T.astype(np.uint32).ravel()


def multiply(job: Job, operands: Sequence[Node]) -> list[Node]:
    """The results of a job, given A, B and the bias of each group, all of one type and device."""
    device, dtype, groups = operands[0].device, operands[0].dtype, len(job.sizes)
    with lock:
        results = [commands.allocate(device, dtype, size) for size in job.sizes]
        if any(job.sizes):
            sources = routines.stored(operands)
            table = commands.constant(device, job, _table)
            # The kernel depends on the number of buffers, so that grows in large steps.
            room = 1 if groups == 1 else 2 << (max(groups - 1, 4).bit_length() & ~1)
            buffers = [table] * (1 + 4 * room)
            for slot in range(3):
                buffers[1 + slot : 1 + 4 * groups : 4] = sources[slot::3]
            buffers[4 : 1 + 4 * groups : 4] = results
            routines.launch(device, _MATMUL, dtype, job.gemm, table.size // _FIELDS, buffers)
            hooks.raise_failure()
        return [data(device, buffer) for buffer in results]
