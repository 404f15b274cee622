"""Sums of Float16 outer products on tensor cores.

Such a sum is a matrix product whose inner dimension is the block's lanes. Every warp parks its
operands in its arena; then each computes its own part of the result from all arenas. It keeps that
part in float32 registers, and adds it to memory when the kernel ends. Where there are too few
registers, it does so after every round of lanes.
"""

from __future__ import annotations

import functools
import itertools

from jitcore.backends.cuda import hiding
from jitcore.backends.cuda.arenas import BLOCK_BYTES, Stay
from jitcore.backends.cuda.assembly import ALL_LANES, at, braces
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.matvec import descriptor, mma, moved, warpgroup
from jitcore.backends.cuda.panels import Panel, Share, blocks_in, panels
from jitcore.backends.cuda.resources import Sum
from jitcore.backends.cuda.vectors import FRAGMENTS, Vectors
from jitcore.backends.cuda.weights import beyond, first_element, position
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Op

_ONE, _LOWEST = 0x3F800000, 0x00800000  # The bits of 1 and of the lowest normal Float32.
_SPAN = 60 << 23  # A unit stays within 2^60 of the highest so far, so that no sum overflows in it.
_MIN_LOOPED = 32  # The assembler's time is quadratic in the registers that all `wgmma` write.

Totals = dict[tuple[int, int], list[str]]
"""16 x 8 tiles, by their first block of rows and their block of columns within a warp's part."""


class OuterProducts:
    def __init__(self, context: Context, vectors: Vectors) -> None:
        self.context, self.asm, self.vectors = context, context.asm, vectors
        self._lasting: dict[Sum, Totals] = {}
        self._units: dict[Sum, str] = {}  # In which lasting sums are counted.
        # Since the last barrier: whether this warp wrote its arena, and what others may be reading.
        self._written = True
        self._read: list[range] = []
        self._polled = True  # Whether others may be reading the warps' largest scales.

    def _totals(self, panel: Panel) -> Totals:
        tiles = itertools.product(range(0, panel.rows.each, 2), range(panel.cols.each))
        return {tile: [self.asm.copy(0, "b32") for _ in range(4)] for tile in tiles}

    def begin(self) -> None:
        self._lasting = {key: self._totals(key.panel) for key in self.context.resources.lasting}
        if self.context.kernel.find(Op.UNIT):
            self._units = {key: self.asm.copy(_LOWEST, "b32") for key in self._lasting}
            self._floor, self._poll = self.asm.copy(_LOWEST, "b32"), self.asm.reserve_shared(128)

    def end(self) -> None:
        for key, totals in self._lasting.items():
            self._flush(key, totals, self._units.get(key))

    def forget_order(self) -> None:
        """At a point that control reaches from several others, assume the worst."""
        self._written, self._read = True, [range(self.context.resources.arena.nbytes)]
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
        warp = asm.remainder(context.seat, context.resources.warps)
        theirs = asm.make("b32", "ld.shared.b32", at(asm.u32("mad.lo", warp, 4, self._poll)))
        unit = asm.u32("max", self._largest(theirs), self._floor)
        asm.do("max.s32", self._floor, self._floor, asm.u32("sub", unit, _SPAN))
        context.scalars[value], self._polled = [unit], True

    def _count_in(self, unit: str, key: Sum) -> None:
        asm, old = self.asm, self._units[key]
        ratio = asm.make("b32", "mul.rn.f32", old, asm.u32("sub", 2 * _ONE, unit))
        for register in itertools.chain(*self._lasting[key].values()):
            asm.do("mul.rn.f32", register, register, ratio)
        asm.assign(old, unit)

    def _extent(self, vector: int, offset: int) -> range:
        return range(offset, offset + blocks_in(self.context.instrs[vector].length) * BLOCK_BYTES)

    def _park(self, vector: int, offset: int) -> None:
        asm, vectors, extent = self.asm, self.vectors, self._extent(vector, offset)
        layout = vectors.layouts[vector]
        blocks = vectors.blocks(vector, layout)
        if any(other.start < extent.stop and extent.start < other.stop for other in self._read):
            self._barrier()
        asm.sync_warp()
        for place, block in zip(extent[::BLOCK_BYTES], blocks):
            vectors.write_words(place, layout, [word for (word,) in block])
        asm.sync_warp()
        self._written = True

    def _load_from(self, vector: int, offset: int) -> None:
        vectors = self.vectors
        vectors.layouts[vector] = FRAGMENTS
        vectors.loaders[vector] = lambda j: [
            (word,) for word in vectors.read_words(offset + j * BLOCK_BYTES, FRAGMENTS)
        ]

    def settle(self, vector: int) -> None:
        """Park a vector that has just been defined. From now on it needs no registers."""
        self._park(vector, offset := self.context.resources.arena.residents[vector])
        self._load_from(vector, offset)

    def _prepare(self, vector: int, offset: int, mask: int, is_parked: bool) -> None:
        """Park an operand, with zeros in the lanes that are masked off, which may hold NaN."""
        asm, vectors = self.asm, self.vectors
        if not is_parked:
            self._park(vector, offset)
        stays = self.context.resources.arena.stay is not Stay.BRIEFLY
        if stays and self.context.instrs[mask].op is Op.ACTIVE:
            self._load_from(vector, offset)
        elif is_parked:  # Those lanes may be of further use.
            vectors.define(vector, FRAGMENTS, vectors.blocks(vector, FRAGMENTS))
            del vectors.loaders[vector]
            asm.sync_warp()
        zeros, outside = braces([0] * 4), f"!{self.context.scalar(mask)}"
        for place in self._extent(vector, offset)[::BLOCK_BYTES]:
            asm.do("st.shared.v4.b32", at(vectors.row, place), zeros, when=outside)
        asm.sync_warp()
        self._written = True

    def spill(self, vector: int) -> None:
        """Like `settle`, to local memory. The assembler would do it a word at a time."""
        asm, vectors = self.asm, self.vectors
        blocks = vectors.blocks(vector, FRAGMENTS)
        memory = asm.make("b64", "cvta.local.u64", asm.reserve_local(16 * len(blocks)))
        # If it knew that the memory is local, it would store late, or keep the registers after all.
        memory = hiding.hide(asm, memory)
        for j, block in enumerate(blocks):
            asm.do("st.v4.b32", at(memory, 16 * j), braces(word for (word,) in block))
        vectors.layouts[vector] = FRAGMENTS
        vectors.loaders[vector] = lambda j: [
            (word,) for word in asm.make_many("b32", 4, "ld.v4.b32", at(memory, 16 * j))
        ]

    def _part(self, panel: Panel) -> tuple[list[tuple[str, str]], str]:
        """This warp's share: for rows and columns, the first block that it computes and the first
        that it answers for (the last warp's part is moved back to fit), and its first arena."""
        asm, warp, starts = self.asm, self.context.warp, []
        for share in panel.rows, panel.cols:
            own = asm.u32("mad.lo", asm.remainder(warp, share.ways), share.each, share.first)
            starts.append((asm.u32("min", own, share.first + share.blocks - share.each), own))
            warp = asm.divide(warp, share.ways)
        return starts, warp

    def add(self, value: int, instr: Instr) -> None:
        context, asm, resources = self.context, self.asm, self.context.resources
        _, offset, a, b, *units, mask = instr.args
        unit = context.scalar(units[0]) if units else None
        offsets = [resources.arena.places[value, vector] for vector in (a, b)]
        for vector, place in dict(zip((a, b), offsets)).items():
            if (value, vector) in resources.arena.arrivals:
                self._prepare(vector, place, mask, resources.arena.arrivals[value, vector])
        self.vectors.release()
        if self._written:
            self._barrier()
        for panel in panels(instr.attr, resources.warps, context.target.wgmma):
            starts, arena = self._part(panel)
            first = asm.u32("mad.lo", arena, resources.arena.nbytes, self.vectors.arenas)
            sources = [
                asm.u32("add", asm.u32("mad.lo", start, BLOCK_BYTES, first), place)
                for (start, _), place in zip(starts, offsets[:: -1 if panel.swapped else 1])
            ]
            self._read += map(self._extent, (a, b), offsets)
            key = Sum(context.origins[value], offset, instr.attr.aligned, panel)
            totals = self._lasting.get(key) or self._totals(panel)
            if unit and key in self._lasting:
                self._count_in(unit, key)
            (self._by_warpgroup if panel.by_warpgroup else self._multiply)(panel, sources, totals)
            if key not in self._lasting:
                self._flush(key, totals, unit)
                self._barrier()  # Or the assembler starts the next panel, and lacks the registers.

    def _by_warpgroup(self, panel: Panel, sources: list[str], totals: Totals) -> None:
        asm, resources, run = self.asm, self.context.resources, BLOCK_BYTES // 4
        above = asm.u32("mul.lo", asm.u32("and", self.context.warp, 3), 2 * BLOCK_BYTES)
        starts = asm.u32("sub", sources[0], above), sources[1]
        firsts = [descriptor(asm, x, 0, run, BLOCK_BYTES) for x in starts]
        result = braces(register for total in totals.values() for register in total)
        arenas = range(0, resources.warps, panel.lane_ways)
        with warpgroup(asm, TILE * panel.cols.each, "f32") as name:

            def add(start: int) -> None:
                for nbytes in start, start + 2 * run:
                    asm.do(name, result, *(moved(asm, x, nbytes) for x in firsts), 1, 1, 1, 1, 1)

            if panel.registers < _MIN_LOOPED:
                for arena in arenas:
                    add(arena * resources.arena.nbytes)
                return
            with asm.count(0, len(arenas)):
                asm.do("wgmma.fence.sync.aligned")
                add(0)
                for x in firsts:
                    asm.assign(x, moved(asm, x, arenas.step * resources.arena.nbytes))

    def _multiply(self, panel: Panel, sources: list[str], totals: Totals) -> None:
        asm, resources = self.asm, self.context.resources
        sources = [asm.u32("mad.lo", self.context.seat, 16, source) for source in sources]
        name = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"

        def load(source: str, arena: int, count: int) -> list[list[str]]:
            offsets = (arena * resources.arena.nbytes + j * BLOCK_BYTES for j in range(count))
            return [asm.make_many("b32", 4, name, at(source, offset)) for offset in offsets]

        for arena in range(0, resources.warps, panel.lane_ways):
            a = load(sources[0], arena, panel.rows.each)
            b = load(sources[1], arena, panel.cols.each)
            for (row, col), total in totals.items():
                mma(asm, total, a[row], a[min(row + 1, len(a) - 1)], b[col])

    def _answers_for(self, share: Share, index: str, own: str, further: int) -> str | None:
        """Whether this thread adds the elements at `index + further`. None if all threads do."""
        asm, even = self.asm, share.each * share.ways == share.blocks
        if even and TILE * (share.first + share.blocks) <= share.axis.size:
            return None
        index = asm.u32("add", index, further)
        inside = asm.test("lt", index, share.axis.size)
        return inside if even else asm.test("ge", index, asm.u32("mul.lo", own, TILE), inside)

    def _flush(self, key: Sum, totals: Totals, unit: str | None) -> None:
        context, asm, vectors, (rows, cols, *_) = self.context, self.asm, self.vectors, key.panel
        ((top, own_row), (left, own_col)), _ = self._part(key.panel)
        row = asm.u32("mad.lo", top, TILE, vectors.g)
        col = asm.u32("mad.lo", left, TILE, asm.u32("shl", vectors.t, 1))
        index = position(context, cols.axis, col, position(context, rows.axis, row))
        mine = asm.element(first_element(context, key.memory, key.offset), index, 4)
        adjacent = key.aligned and cols.axis.step == 1 and cols.axis.size % 2 == 0
        width = 2 if adjacent and context.target.vector_atomics else 1
        has_row = functools.cache(functools.partial(self._answers_for, rows, row, own_row))
        has_col = functools.cache(functools.partial(self._answers_for, cols, col, own_col))
        for ((i, j), total), element in itertools.product(totals.items(), range(0, 4, width)):
            down, across = TILE * (i + element // 2), TILE * j + element % 2
            if down >= TILE * rows.each:
                continue
            terms = total[element : element + width]
            terms = [asm.make("b32", "mul.rn.f32", x, unit) for x in terms] if unit else terms
            a, b = has_row(down), has_col(across)
            inside = asm.make("pred", "and.pred", a, b) if a and b else a or b
            place = beyond(context, mine, 4 * (rows.axis.at(down) + cols.axis.at(across)))
            name, operand = ("v2.f32", braces(terms)) if width == 2 else ("f32", terms[0])
            asm.do(f"red.global.add.{name}", place, operand, when=inside)
