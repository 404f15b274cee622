"""Sums of Float16 outer products on tensor cores.

Such a sum is a matrix product whose inner dimension is the block's lanes. Every warp parks its
operands in its arena; then each computes its own part of the result from all arenas. It keeps that
part in float32 registers, and adds it to memory when the kernel ends.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from jitcore.backends.cuda.assembly import ALL_LANES, at, braces
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.matvec import descriptor, mma, warpgroup
from jitcore.backends.cuda.resources import BLOCK_BYTES, blocks_in
from jitcore.backends.cuda.vectors import FRAGMENTS, Vectors
from jitcore.backends.cuda.weights import beyond, first_element, position
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Matrix, Op

REGISTER_BUDGET = 128
"""For the sums that last. Further ones are added to memory after every round of lanes."""

_ONE, _LOWEST = 0x3F800000, 0x00800000  # The bits of 1 and of the lowest normal Float32.
_SPAN = 60 << 23  # A unit stays within 2^60 of the highest so far, so that no sum overflows in it.

Totals = dict[tuple[int, int], list[str]]
"""16 x 8 tiles, by their first block of rows and their block of columns within a warp's part."""


class Split(NamedTuple):
    """How many ways the rows, the columns and the lanes are divided among the warps, and how many
    blocks of rows and columns each warp gets."""

    row_ways: int
    col_ways: int
    lane_ways: int
    rows: int
    cols: int

    @property
    def registers(self) -> int:
        return 4 * -(-self.rows // 2) * self.cols

    @staticmethod
    def best(matrix: Matrix, warps: int) -> Split:
        rows, cols = map(blocks_in, matrix.shape)
        ways = [2**i for i in range(warps.bit_length())]
        splits = [
            Split(r, c, warps // (r * c), -(-rows // r), -(-cols // c))
            for r, c in itertools.product(ways, ways)
            if r * c <= warps
        ]
        return min(splits, key=lambda s: (s.registers, (s.rows + s.cols) / s.lane_ways, s.rows))


class OuterProducts:
    def __init__(self, context: Context, vectors: Vectors) -> None:
        self.context, self.asm, self.vectors = context, context.asm, vectors
        self._lasting: dict[tuple[int, int, Matrix], tuple[Instr, Totals]] = {}
        # Since the last barrier: whether this warp wrote its arena, and what others may be reading.
        self._written = True
        self._read: list[range] = []
        self._units: dict[tuple[int, int, Matrix], str] = {}  # In which lasting sums are counted.
        self._polled = True  # Whether others may be reading the warps' largest scales.

    def _key(self, instr: Instr) -> tuple[int, int, Matrix]:
        return self.context.origins[instr.args[0]], instr.args[1], instr.attr

    def _zeros(self, rows: range, cols: int) -> Totals:
        tiles = itertools.product(rows, range(cols))
        return {tile: [self.asm.copy(0, "b32") for _ in range(4)] for tile in tiles}

    def begin(self) -> None:
        left, resources = REGISTER_BUDGET, self.context.resources
        for instr in (self.context.instrs[value] for value in resources.sums):
            split = Split.best(instr.attr, resources.warps)
            if self._key(instr) not in self._lasting and split.registers <= left:
                left -= split.registers
                totals = self._zeros(range(0, split.rows, 2), split.cols)
                self._lasting[self._key(instr)] = instr, totals
        if self.context.kernel.find(Op.UNIT):
            self._units = {key: self.asm.copy(_LOWEST, "b32") for key in self._lasting}
            self._floor, self._poll = self.asm.copy(_LOWEST, "b32"), self.asm.reserve_shared(128)

    def end(self) -> None:
        for key, (instr, totals) in self._lasting.items():
            self._flush(instr, totals, self._units.get(key))

    def forget_order(self) -> None:
        """At a point that control reaches from several others, assume the worst."""
        self._written, self._read = True, [range(self.context.resources.arena_bytes)]
        self._polled = True

    def _barrier(self) -> None:
        if self._written and self.context.target.wgmma:
            self.asm.do("fence.proxy.async.shared::cta")
        self.asm.sync_block()
        self._written, self._read, self._polled = False, [], False

    def _largest(self, word: str) -> str:
        """Among the threads of the warp."""
        if self.context.target.sm >= 80:
            return self.asm.make("b32", "redux.sync.max.u32", word, ALL_LANES)
        for distance in 1, 2, 4, 8, 16:
            word = self.asm.u32("max", word, self.asm.shuffle("bfly", word, distance))
        return word

    def unit(self, value: int, instr: Instr) -> None:
        """Positive floats have the order of their bits."""
        context, asm, (scale, mask) = self.context, self.asm, map(self.context.scalar, instr.args)
        mine = self._largest(asm.select(mask, scale, 0))
        if self._polled:
            self._barrier()
        asm.do("st.shared.b32", at(asm.u32("mad.lo", context.warp, 4, self._poll)), mine)
        self._barrier()
        place = asm.u32(
            "mad.lo", asm.remainder(context.seat, context.resources.warps), 4, self._poll
        )
        unit = asm.u32(
            "max", self._largest(asm.make("b32", "ld.shared.b32", at(place))), self._floor
        )
        asm.do("max.s32", self._floor, self._floor, asm.u32("sub", unit, _SPAN))
        context.scalars[value], self._polled = [unit], True

    def _count_in(self, unit: str, key: tuple[int, int, Matrix]) -> None:
        asm, old = self.asm, self._units[key]
        ratio = asm.make("b32", "mul.rn.f32", old, asm.u32("sub", 2 * _ONE, unit))
        for register in itertools.chain(*self._lasting[key][1].values()):
            asm.do("mul.rn.f32", register, register, ratio)
        asm.assign(old, unit)

    def _extent(self, vector: int, offset: int) -> range:
        return range(offset, offset + blocks_in(self.context.instrs[vector].length) * BLOCK_BYTES)

    def _park(self, vector: int, offset: int, mask: str) -> None:
        asm, vectors, extent = self.asm, self.vectors, self._extent(vector, offset)
        layout, places = vectors.layouts[vector], extent[::BLOCK_BYTES]
        blocks = vectors.blocks(vector, layout)
        if any(other.start < extent.stop and extent.start < other.stop for other in self._read):
            self._barrier()
        asm.sync_warp()
        for place, block in zip(places, blocks):
            vectors.write_words(place, layout, [word for (word,) in block])
        asm.sync_warp()
        for place in places:  # A lane that is masked off may hold NaN.
            asm.do("st.shared.v4.b32", at(vectors.row, place), braces([0] * 4), when=f"!{mask}")
        asm.sync_warp()
        self._written = True

    def settle(self, vector: int) -> None:
        """Park a vector that has just been defined. From now on it needs no registers."""
        offset, vectors = self.context.resources.residents[vector], self.vectors
        self._park(vector, offset, self.context.active[0])
        vectors.layouts[vector] = FRAGMENTS
        vectors.loaders[vector] = lambda j: [
            (word,) for word in vectors.read_words(offset + j * BLOCK_BYTES, FRAGMENTS)
        ]

    def _part(self, instr: Instr) -> tuple[Split, list[tuple[str, str]], str]:
        """This warp's share: for rows and columns, the first block that it computes and the first
        that it answers for (the last warp's part is moved back to fit), and its first arena."""
        asm, warp = self.asm, self.context.warp
        split = Split.best(instr.attr, self.context.resources.warps)
        starts = []
        divisions = (split.row_ways, split.rows), (split.col_ways, split.cols)
        for (ways, share), size in zip(divisions, instr.attr.shape):
            own = asm.u32("mul.lo", asm.remainder(warp, ways), share)
            starts.append((asm.u32("min", own, blocks_in(size) - share), own))
            warp = asm.divide(warp, ways)
        return split, starts, warp

    def add(self, value: int, instr: Instr) -> None:
        context, asm, resources = self.context, self.asm, self.context.resources
        _, _, a, b, *units, mask = instr.args
        unit = context.scalar(units[0]) if units else None
        for vector in dict.fromkeys((a, b)):
            if (value, vector) in resources.visitors:
                self._park(vector, resources.visitors[value, vector], context.scalar(mask))
        if self._written:
            self._barrier()
        split, starts, arena = self._part(instr)
        first = asm.u32("mad.lo", arena, resources.arena_bytes, self.vectors.arenas)
        sources = []
        for vector, (start, _) in zip((a, b), starts):
            offset = resources.visitors.get((value, vector)) or resources.residents[vector]
            self._read.append(self._extent(vector, offset))
            sources.append(asm.u32("add", asm.u32("mad.lo", start, BLOCK_BYTES, first), offset))
        if self._key(instr) in self._lasting:
            if unit:
                self._count_in(unit, self._key(instr))
            # `wgmma` computes 64 rows, and gives 16 to each of four warps.
            fits = split.row_ways == 4 and blocks_in(instr.attr.rows.size) == 8
            multiply = self._by_warpgroup if fits and context.target.wgmma else self._multiply
            multiply(split, sources, self._lasting[self._key(instr)][1])
            return
        step = 2 * max(1, 16 // split.cols)
        for row in range(0, split.rows, step):
            totals = self._zeros(range(row, min(row + step, split.rows), 2), split.cols)
            self._multiply(split, sources, totals)
            self._flush(instr, totals, unit)

    def _by_warpgroup(self, split: Split, sources: list[str], totals: Totals) -> None:
        asm, resources, run = self.asm, self.context.resources, BLOCK_BYTES // 4
        above = asm.u32("mul.lo", asm.u32("and", self.context.warp, 3), split.rows * BLOCK_BYTES)
        starts = asm.u32("sub", sources[0], above), sources[1]
        steps = [
            [
                descriptor(asm, x, arena * resources.arena_bytes + h * run, run, BLOCK_BYTES)
                for x in starts
            ]
            for arena in range(0, resources.warps, split.lane_ways)
            for h in (0, 2)
        ]
        result = braces(register for total in totals.values() for register in total)
        with warpgroup(asm, TILE * split.cols, "f32") as name:
            for a, b in steps:
                asm.do(name, result, a, b, 1, 1, 1, 1, 1)

    def _multiply(self, split: Split, sources: list[str], totals: Totals) -> None:
        asm, resources = self.asm, self.context.resources
        sources = [asm.u32("mad.lo", self.context.seat, 16, source) for source in sources]
        rows = [
            row + i for row, col in totals if col == 0 for i in range(2) if row + i < split.rows
        ]
        name = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"

        def load(source: str, arena: int, block: int) -> list[str]:
            offset = arena * resources.arena_bytes + block * BLOCK_BYTES
            return asm.make_many("b32", 4, name, at(source, offset))

        for arena in range(0, resources.warps, split.lane_ways):
            a = {j: load(sources[0], arena, j) for j in rows}
            b = [load(sources[1], arena, j) for j in range(split.cols)]
            for (row, col), total in totals.items():
                mma(asm, total, a[row], a.get(row + 1, a[row]), b[col])

    def _flush(self, instr: Instr, totals: Totals, unit: str | None) -> None:
        context, asm, vectors = self.context, self.asm, self.vectors
        (rows, cols, _), (split, starts, _) = instr.attr, self._part(instr)
        row, col = (
            asm.u32("mad.lo", start, TILE, within)
            for (start, _), within in zip(starts, (vectors.g, asm.u32("shl", vectors.t, 1)))
        )
        index = position(context, cols, col, position(context, rows, row))
        mine = asm.element(first_element(context, *instr.args[:2]), index, 4)
        own_row, own_col = (asm.u32("mul.lo", own, TILE) for _, own in starts)
        for (i, j), total in totals.items():
            for element, register in enumerate(total):
                down, across = TILE * (i + element // 2), TILE * j + element % 2
                if down >= TILE * split.rows:
                    continue
                r, c = asm.u32("add", row, down), asm.u32("add", col, across)
                inside = asm.test("lt", r, rows.size, asm.test("lt", c, cols.size))
                inside = asm.test("ge", r, own_row, asm.test("ge", c, own_col, inside))
                place = beyond(context, mine, 4 * (rows.at(down) + cols.at(across)))
                term = asm.make("b32", "mul.rn.f32", register, unit) if unit else register
                asm.do("red.global.add.f32", place, term, when=inside)
