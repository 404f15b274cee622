"""Running a kernel on all lanes at once. Scalars are (lanes,), vectors (length, lanes)."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitcore.ir.dtypes import NDArray
from jitcore.ir.gemm import MAP_WORDS, Field, column
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Fault, Matrix, Op, ReduceOp
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
from jitcore.ir.semantics import SEMANTICS, cast, compute
from jitcore.ir.sort import Argument, Slot


def _ufunc(combine: ReduceOp) -> np.ufunc:
    ufunc = SEMANTICS[combine.op]
    assert isinstance(ufunc, np.ufunc)
    return ufunc


def _positions(matrix: Matrix, offset: NDArray) -> NDArray:
    rows, cols = ([axis.at(i) for i in range(axis.size)] for axis in (matrix.rows, matrix.cols))
    positions: NDArray = np.add.outer(rows, cols) + int(offset[0])
    return positions


class Interpreter:
    """One launch of a kernel."""

    def __init__(
        self,
        kernel: Kernel,
        placement: Placement,
        lanes: int,
        buffers: Sequence[NDArray],
        arguments: Sequence[int],
    ) -> None:
        self.kernel, self.blocks, self.origins = kernel, placement.blocks, kernel.origins()
        self.lanes, self.buffers, self.arguments = lanes, buffers, arguments
        self.values: dict[int, Any] = {}
        self.active: NDArray = np.ones(lanes, bool)
        self.faults: list[Exception] = []

    def run(self) -> list[Exception]:
        """Run the kernel, and return its faults."""
        with np.errstate(all="ignore"):
            if self.kernel.instrs and self.kernel.instrs[-1].op is Op.MATMUL:
                self._matmul()
            else:
                self._block(PROLOGUE)
                self._block(ROOT)
        return self.faults

    def _block(self, scope: int) -> None:
        self._compute(self.blocks[scope])

    def _compute(self, values: Sequence[int]) -> None:
        for value in values:
            instr = self.kernel.instrs[value]
            if instr.op in (Op.SCOPE, Op.PARAM, Op.AFTER, Op.COMMIT):
                continue
            args: list[Any] = [self.values.get(arg) for arg in instr.args]
            if instr.op.ordered:
                args[0] = self.values.get(self.origins[value])
            if instr.op.masked:
                args[-1] = args[-1] & self.active
            if instr.op.elementwise:
                result = compute(instr.op, instr.dtype, *args)
            else:
                result = HANDLERS[instr.op](self, instr, *args)
            if result is not None and self.origins.get(value) != value:
                shape = (instr.length, self.lanes) if instr.length else (self.lanes,)
                result = np.broadcast_to(result, shape)
                if result.dtype != instr.dtype.numpy:
                    result = cast(result, instr.dtype)
            self.values[value] = result

    def _region(self, instr: Instr, *_: object) -> None:
        region, values, outer = Region.of(instr), self.values, self.active
        self.active = outer & values[self.kernel.instrs[region.scope].args[0]]
        state = [values[self.kernel.instrs[param].args[1]] for param in region.params]
        for value in self.blocks[region.scope]:  # For the parameters that never change.
            if self.kernel.instrs[value].op is Op.PARAM:
                values[value] = values[self.kernel.instrs[value].args[1]]
        while self.active.any():
            values.update(zip(region.params, state))
            values[region.scope] = self.active
            self._block(region.scope)
            state = [
                np.where(self.active, values[new], old) for new, old in zip(region.nexts, state)
            ]
            self.active = self.active & values[region.again]
        values.update(zip(region.params, state))
        self.active = outer

    def _locate(
        self, instr: Instr, memory: NDArray, index: NDArray, mask: NDArray
    ) -> tuple[tuple[NDArray, ...], NDArray]:
        """The NumPy index of the lanes that may access `memory`, and those lanes."""
        inside = (index >= 0) & (index < len(memory))
        if (stray := index[mask & ~inside]).size:
            code = Fault.INDEX.at(instr.attr.site).code
            self.faults.append(Fault.exception(code, int(stray[0]), len(memory)))
        lanes = np.flatnonzero(mask & inside)
        return (index[lanes].astype(np.int64), lanes)[: memory.ndim], lanes

    def _gather(self, instr: Instr, memory: NDArray, index: NDArray, mask: NDArray) -> NDArray:
        result = np.zeros(self.lanes, instr.dtype.numpy)
        if mask.any():
            where, lanes = self._locate(instr, memory, index, mask)
            result[lanes] = memory[where]
        return result

    def _write(
        self, instr: Instr, memory: NDArray, value: NDArray, index: NDArray, mask: NDArray
    ) -> None:
        if not mask.any():
            return
        where, lanes = self._locate(instr, memory, index, mask)
        if instr.attr.combine is ReduceOp.Identity:
            memory[where] = value[lanes]
        else:
            ufunc = _ufunc(instr.attr.combine)
            ufunc.at(memory, where, value[lanes])

    def _update(self, instr: Instr, memory: NDArray, *operands: NDArray) -> NDArray:
        (*values, index, mask), result = operands, np.zeros(self.lanes, instr.dtype.numpy)
        for lane in self._locate(instr, memory, index, mask)[1]:
            result[lane] = old = memory[index[lane]]
            if len(values) < 2 or values[0][lane].tobytes() == old.tobytes():
                memory[index[lane]] = values[-1][lane] if values else old + 1
        return result

    def _check(
        self, instr: Instr, value: NDArray, a: NDArray, b: NDArray, failed: NDArray
    ) -> NDArray:
        for lane in np.flatnonzero(failed)[:1]:
            self.faults.append(Fault.exception(instr.attr.code, int(a[lane]), int(b[lane])))
        return value

    def _matvec(
        self, instr: Instr, memory: NDArray, offset: NDArray, x: NDArray, *bias: NDArray
    ) -> NDArray:
        matrix = memory[_positions(instr.attr.matrix, offset)].astype(np.float64)
        return sum(bias, matrix @ x.astype(np.float64))

    def _outer(
        self, instr: Instr, memory: NDArray, offset: NDArray, a: NDArray, b: NDArray, *rest: NDArray
    ) -> None:
        *scales, mask = rest
        scaled = math.prod((x[mask] for x in scales), start=a[:, mask].astype(np.float64))
        product = scaled @ b[:, mask].astype(np.float64).T
        np.add.at(memory, _positions(instr.attr, offset), product)

    def _matmul(self) -> None:
        """Each tile is a launch of the code that follows the product. None is cut into parts."""
        *instrs, (_, dtype, _, (_, operands, _), results) = self.kernel.instrs
        exact = np.float64 if dtype.is_float else dtype.numpy
        rows = self.buffers[0][2 * MAP_WORDS :].reshape(-1, column(operands + 1)).tolist()
        for repeat, row in itertools.product(range(self.lanes // len(rows)), rows):
            (slot, m, n, k), places = row[: Field.PART], []
            for matrix, shape in enumerate([(m, k), (k, n), *[(m, n)] * (operands - 1)]):
                start, apart, *steps = row[column(matrix) : column(matrix + 1)]
                places.append(
                    (start + repeat * apart + np.tensordot(steps, np.indices(shape), 1)) % 2**32
                )
            a, b, *others = (x[at] for x, at in zip(self.buffers[slot:], places[:-1]))
            total = (a.astype(exact) @ b.astype(exact)).ravel()
            tile = copy.copy(self)
            tile.lanes, tile.buffers = m * n, [a, b, *(x.ravel() for x in others)]
            for value, instr in enumerate(instrs):
                if instr.op is Op.INPUT:
                    tile.values[value] = cast(total, instr.dtype)
                else:
                    tile._compute([value])
            for buffer, value in zip(self.buffers[slot + operands :], results):
                buffer[places[-1].ravel()] = tile.values[value]

    def _sort(self, instr: Instr) -> None:
        keys = self.buffers[Slot.KEYS].reshape(self.lanes, -1)
        values: NDArray = keys.astype(np.float64) if instr.dtype.is_float else keys
        if self.arguments[Argument.DESCENDING]:
            values = -values if instr.dtype.is_float else ~values
        order = np.argsort(values, kind="stable")
        result = order if instr.attr.indexed else np.take_along_axis(keys, order, 1)
        self.buffers[Slot.SORTED_ORDER if instr.attr.indexed else Slot.SORTED_KEYS][:] = result.flat

    def _store(self, instr: Instr, value: NDArray) -> None:
        self.buffers[instr.attr][:] = value

    def _scan(self, instr: Instr, value: NDArray) -> None:
        slot, exclusive = instr.attr
        sums = np.cumsum(value, dtype=np.float64 if instr.dtype.is_float else value.dtype)
        self.buffers[slot][:exclusive] = 0
        self.buffers[slot][exclusive:] = sums[: self.lanes - exclusive]

    def _reduce(self, instr: Instr, value: NDArray) -> None:
        slot, combine = instr.attr
        ufunc = _ufunc(combine)
        total = ufunc.reduce(value, dtype=np.float64 if instr.dtype.is_float else value.dtype)
        self.buffers[slot][0] = total

    def _reduce_axis(self, instr: Instr, value: NDArray, *numbers: NDArray) -> None:
        (slot, combine), (size, inner, span) = instr.attr, (int(x[0]) for x in numbers)
        ufunc = _ufunc(combine)
        terms = value.astype(np.float64 if instr.dtype.is_float else value.dtype)
        totals = ufunc.reduceat(
            terms.reshape(-1, size, inner), range(0, size, span), 1, terms.dtype
        )
        self.buffers[slot][:] = totals.ravel()


HANDLERS: dict[Op, Callable[..., Any]] = {
    Op.LITERAL: lambda run, instr: instr.dtype.from_bits(instr.attr),
    Op.ARGUMENT: lambda run, instr: instr.dtype.from_bits(run.arguments[instr.attr]),
    Op.LANE: lambda run, instr: np.arange(run.lanes),
    Op.ACTIVE: lambda run, instr: True,
    Op.LOAD: lambda run, instr: run.buffers[instr.attr],
    Op.UNIFORM: lambda run, instr: run.buffers[instr.attr],
    Op.MEMORY: lambda run, instr: run.buffers[instr.attr],
    Op.OPEN: lambda run, instr: run.buffers[instr.attr],
    Op.LOCAL: lambda run, instr, value, mask: np.tile(value, (instr.attr, 1)),
    Op.SIZE: lambda run, instr, memory: len(memory),
    Op.GATHER: Interpreter._gather,
    Op.READ: Interpreter._gather,
    Op.WRITE: Interpreter._write,
    Op.UPDATE: Interpreter._update,
    Op.CHECK: Interpreter._check,
    Op.LARGEST: lambda run, instr, value, mask: value[mask].max(initial=0),
    Op.PIN: lambda run, instr, scope, value: value,
    Op.REGION: Interpreter._region,
    Op.RESULT: lambda run, instr, region, param: param,
    Op.CHOOSE: lambda run, instr, turn, *options: options[turn[0]],
    Op.PACK: lambda run, instr, *elements: np.stack(elements),
    Op.EXTRACT: lambda run, instr, vector: vector[instr.attr],
    Op.VECTOR: lambda run, instr, memory, offset: memory[_positions(instr.attr, offset)],
    Op.MATVEC: Interpreter._matvec,
    Op.OUTER: Interpreter._outer,
    Op.UNIT: lambda run, instr, scale, mask: np.full_like(scale, scale[mask].max(initial=0)),
    Op.MATMUL: lambda run, instr: run._matmul(),
    Op.SORT: Interpreter._sort,
    Op.STORE: Interpreter._store,
    Op.SCAN: Interpreter._scan,
    Op.REDUCE: Interpreter._reduce,
    Op.REDUCE_AXIS: Interpreter._reduce_axis,
}
