"""Sums of outer products.

Such a sum is a matrix product whose inner dimension is the block's lanes. Every warp stores its
operands in its arena, a slice at a time if they are long. Then each computes its own part of the
result from all arenas. It keeps that part in registers, and adds it to memory when the kernel ends.
Where there are too few registers, it does so after every round of lanes.
"""

from __future__ import annotations

import itertools

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Axis, Op
from jitcore.lowering.code import U32, Index, Variable
from jitcore.lowering.gpu import mma, tiles
from jitcore.lowering.gpu.arenas import BLOCK
from jitcore.lowering.gpu.block import Step
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.panels import Panel, Share, blocks_in, panels
from jitcore.lowering.gpu.resources import Sum
from jitcore.lowering.gpu.vectors import FRAGMENTS, LANES, Vectors
from jitcore.lowering.gpu.weights import position
from jitcore.lowering.pointers import Pointer

_ONE, _LOWEST = 0x3F800000, 0x00800000  # The bits of 1 and of the lowest normal Float32.
_SPAN = 60 << 23  # A unit stays within 2^60 of the highest so far, so that no sum overflows in it.
_MAX_UNROLLED = 128  # The assembler's time is quadratic in the registers that all `wgmma` write.


class OuterProducts:
    """Lowers the OUTERs and UNITs of a kernel."""

    def __init__(self, context: Context, vectors: Vectors) -> None:
        self.context, self.block, self.vectors = context, context.block, vectors
        self._persistent: dict[Sum, Variable] = {}
        self._units: dict[Sum, Variable] = {}  # In which persistent sums are counted.
        matvecs = [context.instrs[value] for value in context.kernel.find(Op.MATVEC)]
        self._approximate = bool(matvecs) and all(instr.attr.approximate for instr in matvecs)

    def _totals(self, key: Sum) -> Variable:
        """New registers for a sum, set to zero. They hold tiles of 16 x 8, row by row."""
        return self.block.variable(
            self.block.full(self.context.instrs[key.memory].dtype, key.panel.sums)
        )

    def begin(self) -> None:
        """Before the first round, clear the sums that stay in registers."""
        block = self.block
        self._persistent = {key: self._totals(key) for key in self.context.resources.persistent}
        if self.context.kernel.find(Op.UNIT):
            self._units = {key: block.variable(_LOWEST) for key in self._persistent if key.scaled}
            self._floor, self._scales = block.variable(_LOWEST), block.shared(U32, block.warps)

    def end(self) -> None:
        """After the last round, add those sums to memory."""
        for key, totals in self._persistent.items():
            self._flush(key, totals.value, self._units[key].value if key.scaled else None)

    def unit(self, value: int, instr: Instr) -> None:
        """Find the largest scale among the active lanes of the block."""
        context, block = self.context, self.block
        scale, mask = map(context.scalar, instr.args)
        # Positive floats have the order of their bits.
        self._scales[context.warp] = block.warp_reduce(Op.MAX, select(mask, scale.bitcast(U32), 0))
        floor, largest = self._floor.value, self._scales[block.lane % block.warps]
        unit = block.warp_reduce(Op.MAX, largest).apply(Op.MAX, floor)
        self._floor.value = (unit.apply(Op.MAX, _SPAN) - _SPAN).apply(Op.MAX, floor)
        context.scalars[value] = [unit.bitcast(instr.dtype)]

    def _rescale(self, unit: Value, key: Sum) -> None:
        """Convert a persistent sum to a new unit."""
        old, inverse = (
            x.bitcast(VarType.Float32) for x in (self._units[key].value, 2 * _ONE - unit)
        )
        self._persistent[key].value *= old * inverse
        self._units[key].value = unit

    def _place(self, arena: Pointer, vector: int, offset: int, count: int) -> Pointer:
        """The part of an arena that holds so many blocks of a vector."""
        dtype = self.context.instrs[vector].dtype
        return arena.part(offset, count * BLOCK * dtype.itemsize).view(dtype)

    def _store(self, vector: int, offset: int, first: Index, count: int) -> None:
        """Store some blocks of a vector in this warp's arena."""
        vectors, place = self.vectors, self._place(self.vectors.arena, vector, offset, count)
        layout = vectors.layouts[vector]
        for j, block in enumerate(vectors.blocks(vector, layout, first, count)):
            vectors.put(place + j * BLOCK, layout, block)

    def _load_from(self, vector: int, offset: int) -> None:
        """Have later uses of a vector load it from the arena."""
        vectors, count = self.vectors, blocks_in(self.context.instrs[vector].length)
        place = self._place(vectors.arena, vector, offset, count)
        vectors.layouts[vector] = FRAGMENTS
        vectors.loaders[vector] = lambda j: vectors.fetch(place.step(j, BLOCK), FRAGMENTS)

    def store_at_definition(self, vector: int) -> None:
        """Store a vector that has just been defined. From now on it needs no registers."""
        offset = self.context.resources.arena.stored_at[vector]
        self._store(vector, offset, 0, blocks_in(self.context.instrs[vector].length))
        self._load_from(vector, offset)

    def _prepare(self, outer: int, side: int, first: Index, count: int) -> None:
        """Store a slice of an operand, with zeros in the masked lanes, which may hold NaN."""
        context, vectors, arena = self.context, self.vectors, self.context.resources.arena
        vector, mask = (context.instrs[outer].args[i] for i in (2 + side, -1))
        if (outer, side) not in arena.first_uses:
            return
        offset, is_stored = arena.places[outer, side], arena.first_uses[outer, side]
        if not is_stored:
            self._store(vector, offset, first, count)
        if vector in arena.kept and context.instrs[mask].op is Op.ACTIVE:
            self._load_from(vector, offset)
        elif is_stored:  # Those lanes may be of further use.
            vectors.define(vector, FRAGMENTS, vectors.blocks(vector, FRAGMENTS))
            del vectors.loaders[vector]
        place = self._place(vectors.arena, vector, offset, count)
        with self.block.when(~context.scalar(mask), rare=True):
            for j in range(count):
                vectors.put(place + j * BLOCK, LANES, self.block.full(place.dtype, TILE))

    def _part(self, panel: Panel) -> tuple[list[tuple[Value, Value]], Value]:
        """This warp's share of a panel, and the first arena that it reads.

        For the rows and for the columns, the share has the first block that the warp computes and
        the first that it owns. They differ for the last warp, whose part is moved back to fit.
        """
        warp, starts = self.context.warp, []
        for share in panel.rows, panel.cols:
            own = warp % share.ways * share.each + share.first
            starts.append((own.apply(Op.MIN, share.first + share.blocks - share.each), own))
            warp //= share.ways
        return starts, warp

    def add(self, last: int) -> None:
        """Add a group of outer products to their sums, given the last OUTER of the group."""
        context, vectors, span = self.context, self.vectors, self.context.resources.span
        seconds = {x: context.instrs[x].args[3] for x in context.lifetimes.groups.get(last, ())}
        whole = [x for x, b in seconds.items() if context.instrs[b].length <= TILE * span]
        for outer in whole:
            self._prepare(outer, 1, 0, blocks_in(context.instrs[seconds[outer]].length))
        for rows in vectors.chunks(context.instrs[last].args[2], span) if seconds else ():
            self._prepare(min(seconds), 0, *rows)
            for outer, b in seconds.items():
                for cols in vectors.chunks(b, span, ahead=True):
                    if outer not in whole:
                        self._prepare(outer, 1, *cols)
                    vectors.release()
                    self._add_slices(outer, context.instrs[outer], rows, cols)

    def _add_slices(self, value: int, instr: Instr, *slices: tuple[Index, int]) -> None:
        """Add the product of one slice of each operand, panel by panel."""
        context, block, arena = self.context, self.block, self.context.resources.arena
        unit = context.scalar(instr.args[4]).bitcast(U32) if len(instr.args) > 5 else None
        places = [
            self._place(self.vectors.arenas, instr.args[2 + side], arena.places[value, side], count)
            for side, (_, count) in enumerate(slices)
        ]
        (top, down), (left, across), dtype = *slices, places[0].dtype
        together = mma.by_warpgroups(block.target, block.warps, dtype)
        for panel in panels(down, across, block.warps, together):
            starts, first = self._part(panel)
            sources = [
                place.step(first, arena.nbytes // dtype.itemsize).step(start, BLOCK)
                for (start, _), place in zip(starts, places[:: -1 if panel.swapped else 1])
            ]
            key = Sum.of(context.origins[value], instr, (top, left), panel)
            totals = self._persistent.get(key) or self._totals(key)
            if unit is not None and key in self._persistent:
                self._rescale(unit, key)
            (self._by_warpgroup if panel.by_warpgroup else self._by_warp)(panel, sources, totals)
            if key not in self._persistent:
                self._flush(key, totals.value, unit)
                block.barrier()  # Or the assembler starts the next panel, and lacks the registers.

    def _by_warpgroup(self, panel: Panel, sources: list[Pointer], totals: Variable) -> None:
        """Sum a panel over the block's lanes with `wgmma`."""
        block, step = self.block, panel.lane_ways * self.context.resources.arena.nbytes
        turns, tile = block.warps // panel.lane_ways, 2 * tiles.SIZE
        rows = sources[0].step(0 - self.context.warp % 4, 2 * BLOCK)  # Those of the first warp.
        factors = [mma.Descriptor.of(x, tile, 2 * BLOCK, True) for x in (rows, sources[1])]
        looped = panel.sums * turns > _MAX_UNROLLED
        with mma.in_background(block), block.count(0, turns if looped else 1) as turn:
            if looped:
                block.sync(Step.OPEN_PRODUCTS)
            a, b = (x.moved(turn * step) for x in factors)
            for arena, half in itertools.product(range(1 if looped else turns), range(2)):
                nbytes = arena * step + 2 * tile * half
                mma.add_async(totals, a.moved(nbytes), b.moved(nbytes))

    def _by_warp(self, panel: Panel, sources: list[Pointer], totals: Variable) -> None:
        """Sum a panel over the block's lanes with `mma`."""
        block, dtype = self.block, sources[0].dtype
        multiplier = mma.Multiplier(block, dtype, self._approximate)
        turns = block.warps // panel.lane_ways
        step = panel.lane_ways * self.context.resources.arena.nbytes // dtype.itemsize
        looped = dtype.bits > 16 or not multiplier.instructions or panel.sums * turns > 64

        def transposed(source: Pointer, arena: int, j: int) -> list[Value]:
            first = source.step(turn, step) + (arena * step + j * BLOCK)
            return tiles.load(block, first, 4, tiles.SIZE, True)

        with block.count(0, turns if looped else 1) as turn:
            whole = totals.value
            sums = [whole[4 * i : 4 * i + 4] for i in range(panel.sums // 4)]
            for arena in range(1 if looped else turns):
                rows, cols = range(panel.rows.each), range(panel.cols.each)
                a = [multiplier.left(transposed(sources[0], arena, j)) for j in rows]
                b = [multiplier.right(transposed(sources[1], arena, j)) for j in cols]
                for i, (row, col) in enumerate(panel.tiles):
                    sums[i] = multiplier.add(sums[i], a[row], a[min(row + 1, len(a) - 1)], b[col])
            totals.value = block.pack(sums)

    def _owns(self, share: Share, axis: Axis, first: Index, index: Value, own: Value) -> Value:
        """Whether this thread is the one to add the elements at an index of the slice from `first`
        on."""
        found = self.block.literal(VarType.Bool, True)
        if isinstance(first, int) and TILE * (first + share.first + share.blocks) > axis.size:
            found &= index < axis.size - TILE * first
        return found if share.each * share.ways == share.blocks else found & (index >= own * TILE)

    def _flush(self, key: Sum, totals: Value, unit: Value | None) -> None:
        """Add a sum to global memory, with atomics."""
        context, block, panel = self.context, self.block, key.panel
        (rows, cols, aligned), (first_row, first_col) = key.matrix, key.corner
        ((top, own_row), (left, own_col)), _ = self._part(panel)
        row, col = top * TILE + block.lane // 4, left * TILE + block.lane % 4 * 2
        mine = context.pointers[key.memory] + context.scalar(key.offset)
        mine = mine + (position(rows, row) + position(cols, col))
        mine = mine.step(first_row, rows.tile_step).step(first_col, cols.tile_step)
        adjacent = aligned and cols.step == 1 and cols.size % 2 == 0
        paired = adjacent and block.target.vector_atomics and totals.dtype is VarType.Float32
        totals = totals if unit is None else totals * unit.bitcast(totals.dtype)
        for (n, (i, j)), e in itertools.product(enumerate(panel.tiles), range(0, 4, 1 + paired)):
            down, across = TILE * (i + e // 2), TILE * j + e % 2
            if down < TILE * panel.rows.each:
                inside = self._owns(panel.rows, rows, first_row, row + down, own_row)
                inside &= self._owns(panel.cols, cols, first_col, col + across, own_col)
                terms = totals[4 * n + e : 4 * n + e + 2] if paired else totals[4 * n + e]
                (mine + (rows.at(down) + cols.at(across))).atomic(Op.ADD, terms, inside)
