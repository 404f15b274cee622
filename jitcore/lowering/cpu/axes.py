"""REDUCE_AXIS on a CPU. A batch of lanes is computed into the cache, and then reduced there.

So packets are full and run along memory, whatever the shape. A batch is some rows of a segment, or
several short segments, and has only some columns of wide ones. Stored rows are reduced in place.
"""

from __future__ import annotations

from functools import partial

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.ir.placement import ROOT
from jitcore.lowering.axes import Segments, Sink, pieces, quotient
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.body import Body
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.worker import U64, Worker
from jitcore.lowering.pointers import Pointer

_BATCH, _COLUMNS = 4096, 512
_BATCHES = 64  # That are added to a result one after the other, which bounds rounding errors.
_FEW_ROWS = 16  # More are first combined pairwise.
_SHORT = 128  # The longest rows that are reduced side by side.
_SLACK = 16 * _SHORT  # The elements that this may read past a batch.
_AHEAD = 4096  # Bytes.


def longest_span(inner: int) -> int:
    return _BATCHES * (_BATCH // min(inner, _COLUMNS))


class _Total(Sink):
    def __init__(self, code: Worker, instr: Instr) -> None:
        super().__init__(code, instr)
        self.code, self.side = code, code.side(self.dtype)
        self.batch = code.scratch(self.dtype, _BATCH + _SLACK)

    def _rest(self, terms: Pointer, size: Value) -> Value:
        """The elements of a row that fill no vector."""
        whole = size & 2**64 - self.side
        exist = self.code.first(size - whole, self.side)
        return select(exist, (terms + whole).load(self.side), self.neutral)

    def of_long_rows(
        self, results: Pointer, batch: Pointer, count: Value, size: Value, continues: Value
    ) -> None:
        """Reduce `count` runs of `size` elements."""
        code, side = self.code, self.side
        many, whole = (size & 2**64 - x for x in (4 * side, side))
        with code.count(0, count) as number:
            terms = batch + number * size
            totals = code.variable(code.splat(self.neutral, 4 * side))
            with code.count(0, many, 4 * side) as i:
                code.prefetch(terms + i + _AHEAD // self.dtype.itemsize, 4 * side)
                totals.value = self.combined(totals.value, (terms + i).load(4 * side))
            parts = (totals.value[i * side : (i + 1) * side] for i in range(4))
            total = code.variable(self.combined(self._rest(terms, size), *parts))
            with code.count(many, whole, side) as i:
                total.value = self.combined(total.value, (terms + i).load(side))
            before = select(continues, (results + number).load(when=continues), self.neutral)
            results[number] = self.combined(before, code.fold(self.op, total.value))

    def of_short_rows(self, results: Pointer, batch: Pointer, count: Value, size: Value) -> None:
        """The same for a vector of rows at a time."""
        code, side = self.code, self.side
        with code.count(0, count, side) as number:
            rows = [batch + number * size + size * i for i in range(side)]
            totals = [code.variable(self._rest(row, size)) for row in rows]
            with code.count(0, size & 2**64 - side, side) as i:
                code.prefetch(rows[0].step(i, side) + _AHEAD // self.dtype.itemsize, side * side)
                for total, row in zip(totals, rows):
                    total.value = self.combined(total.value, (row + i).load(side))
            found = self.combined(*transposed(code, [total.value for total in totals]))
            code.store_first(count - number, (results + number, found))

    def of_columns(
        self, results: Pointer, count: Value, rows: Value, columns: Value, continues: Value
    ) -> None:
        """Reduce the rows of `count` matrices."""
        code, side = self.code, self.side
        with code.count(0, count) as number:
            terms, left = self.batch + number * rows * columns, code.variable(rows)
            with code.when(rows > _FEW_ROWS), code.repeat() as again:
                kept = left.value + 1 >> 1
                with code.count(0, length := (left.value - kept) * columns, side) as i:
                    own, other = ((terms + at).load(side) for at in (i, i + kept * columns))
                    code.blend(terms + i, code.first(length - i, side), self.combined(own, other))
                left.value = kept
                again(kept > _FEW_ROWS)
            with code.count(0, columns, side) as column:
                total = code.variable((terms + column).load(side))
                with code.count(columns, left.value * columns, columns) as i:
                    total.value = self.combined(total.value, (terms + column + i).load(side))
                place = results + number * columns + column
                exist = code.first(columns - column, side)
                with code.when(continues):
                    total.value = self.combined(place.load(side, exist), total.value)
                code.store_first(columns - column, (place, total.value))


def _compute(
    body: Body, totals: dict[int, _Total], first: Value, count: Value, at: Value, ahead: Value
) -> None:
    """Put `count` lanes into the batches. The lanes `ahead` of each come soon after."""
    code = body.code

    def compute(packet: Packet) -> None:
        def load(value: int, instr: Instr) -> Value:
            place = code.buffer(instr.attr, instr.dtype) + packet.start
            code.prefetch(place + ahead, code.width)
            return code.either(
                (packet.start + code.width <= code.word(Field.LANES)) | (packet.end is None),
                lambda: [place.load(code.width)],
                lambda: [place.load(code.width, packet.active)],
            )[0]

        def keep(value: int, instr: Instr, data: Value, *_: Value) -> None:
            place = totals[value].batch + (at - first) + packet.start
            packet.complete([data], lambda _, data: place.store(code.splat(data, code.width)))

        body.packet(packet, {Op.LOAD: load, Op.REDUCE_AXIS: keep})

    body.stretches.run(first, first + count, compute)


def reduce_axis(body: Body) -> None:
    """Write a kernel's loops."""
    code, instrs = body.code, body.instrs
    totals = {value: _Total(code, instrs[value]) for value in body.plan.kernel.find(Op.REDUCE_AXIS)}
    numbers = (body.values[arg].cast(U64) for arg in instrs[next(iter(totals))].args[1:])
    segments = lanes, _, inner, span = Segments(code.word(Field.LANES), *numbers)
    across = pieces(inner, _COLUMNS)
    is_wide, widest = across != 1, inner.apply(Op.MIN, _COLUMNS)
    height = quotient(widest.like(_BATCH), widest)
    group = select(is_wide, 1, quotient(height, span).apply(Op.MAX, 1))  # The segments of a task.
    tasks = pieces(all_segments := segments.total, group) * across
    ahead = select(is_wide, height * inner, _AHEAD // 4)
    only_loads = all(instrs[total.operand].op is Op.LOAD for total in totals.values())
    with code.working(), code.chunks() as chunk, code.count(*chunk.share(tasks, lanes)) as task:
        number = quotient(task, across)
        segment, column = number * group, (task - number * across) * _COLUMNS
        count = group.apply(Op.MIN, all_segments - segment)
        columns = widest.apply(Op.MIN, inner - column)
        first, all_rows = segments.locate(segment)
        with code.count(0, all_rows, height) as top:
            rows = height.apply(Op.MIN, all_rows - top)
            length = select(is_wide, columns, count * rows * inner)
            start = first + top * inner + column
            in_place = (inner == 1) & (start + length + _SLACK <= lanes) & only_loads
            with code.when(~in_place), code.count(0, select(is_wide, rows, 1)) as row:
                _compute(body, totals, start + row * inner, length, row * columns, ahead)
            for total in totals.values():
                results = code.buffer(total.slot, total.dtype) + (segment * inner + column)
                terms = total.batch
                if only_loads:
                    stored = code.buffer(instrs[total.operand].attr, total.dtype) + start
                    terms = code.pointer_if(in_place, stored, terms)
                wide = partial(total.of_columns, results, count, rows, columns, top != 0)
                short = partial(total.of_short_rows, results, terms, count, rows)
                long = partial(total.of_long_rows, results, terms, count, rows, top != 0)
                code.either(inner != 1, wide, partial(code.either, span <= _SHORT, short, long))
            code.spend(body.plan.cost(ROOT) * _BATCH // code.width)
