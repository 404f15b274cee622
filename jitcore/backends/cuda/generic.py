"""Products without tensor cores: for Float32 and Float64, and for cards that have none."""

from __future__ import annotations

from jitcore.backends.cuda import elementwise
from jitcore.backends.cuda.assembly import WARP, at, kind
from jitcore.backends.cuda.atomics import Atomics
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.vectors import Vectors
from jitcore.backends.cuda.weights import beyond, first_element, position
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Axis, Op, ReduceOp

_UNROLLED = 512  # A product of more multiplications than this loops over tiles of rows.


class GenericProducts:
    def __init__(self, context: Context, vectors: Vectors, atomics: Atomics) -> None:
        self.context, self.asm, self.vectors, self.atomics = context, context.asm, vectors, atomics
        self._temporaries: dict[int, str] = {}

    def _temporary(self, nbytes: int) -> str:
        """The address of local memory for the length of one product."""
        if nbytes not in self._temporaries:
            self._temporaries[nbytes] = self.asm.reserve_local(nbytes)
        return self.asm.copy(self._temporaries[nbytes], "b64")

    def _widened(self, value: int) -> list[str]:
        dtype = self.context.instrs[value].dtype
        return [
            elementwise.convert(self.asm, x, dtype, dtype.wide)
            for x in self.vectors.elements(value)
        ]

    def _rows(self, instr: Instr, start: str, count: int, x: list[str]) -> list[str]:
        """The products of `x` with `count` rows from the tile at the address `start` on."""
        context, asm, dtype, wide = self.context, self.asm, instr.dtype, instr.dtype.wide
        rows, cols, aligned = instr.attr.matrix
        batch = 16 // dtype.itemsize if aligned and dtype is wide else 1
        loaded: dict[int, list[str]] = {}

        def weight(index: int) -> str:
            first = index // batch * batch
            if first not in loaded:
                place = beyond(context, start, first * dtype.itemsize)
                if batch == 1:
                    loaded[first] = [context.load("global", dtype, place)]
                else:
                    name = f"ld.global.v{batch}.{kind(dtype)}"
                    loaded[first] = asm.make_many(kind(dtype), batch, name, place)
            return elementwise.convert(asm, loaded[first][index - first], dtype, wide)

        totals = [asm.copy(0, kind(wide))] * count
        for col, factor in enumerate(x):
            for row in range(count):
                operands = weight(rows.at(row) + cols.at(col)), factor, totals[row]
                totals[row] = elementwise.combine(asm, Op.FMA, wide, *operands)
        return totals

    def matvec(self, value: int, instr: Instr) -> None:
        context, asm, dtype, wide = self.context, self.asm, instr.dtype, instr.dtype.wide
        rows, x = instr.attr.matrix.rows, self._widened(instr.args[2])
        start = first_element(context, *instr.args[:2])
        tiles = rows.size // TILE if rows.size * len(x) > _UNROLLED else 0
        totals = []
        if tiles:
            results = self._temporary(tiles * TILE * wide.itemsize)
            with asm.count(0, tiles) as tile:
                index = asm.u32("mul.lo", tile, rows.tile_step % 2**32)
                part = asm.element(results, tile, TILE * wide.itemsize)
                for i, total in enumerate(
                    self._rows(instr, asm.element(start, index, dtype.itemsize), TILE, x)
                ):
                    context.store("local", wide, at(part, i * wide.itemsize), total)
            places = (at(results, i * wide.itemsize) for i in range(tiles * TILE))
            totals = [context.load("local", wide, place) for place in places]
            start = asm.make("b64", "add.u64", start, tiles * rows.tile_step * dtype.itemsize)
        totals += self._rows(instr, start, rows.size - len(totals), x)
        for addend in instr.args[3:]:
            pairs = zip(totals, self._widened(addend))
            totals = [elementwise.combine(asm, Op.ADD, wide, a, b) for a, b in pairs]
        self.vectors.release()
        self.vectors.define_elements(
            value, [elementwise.convert(asm, y, wide, dtype) for y in totals]
        )

    def _sum_over_warp(self, dtype: VarType, terms: list[str]) -> str:
        """Thread i gets the sum of term i over the warp. Each step halves the terms per thread."""
        asm, count = self.asm, 1 << (len(terms) - 1).bit_length()
        terms = terms + [terms[0]] * (count - len(terms))
        while half := len(terms) // 2:
            upper = asm.test("ne", asm.u32("and", self.context.seat, half), 0)
            kept = [asm.select(upper, high, low) for low, high in zip(terms, terms[half:])]
            sent = [asm.select(upper, low, high) for low, high in zip(terms, terms[half:])]
            terms = [
                elementwise.combine(asm, Op.ADD, dtype, mine, asm.shuffle("bfly", theirs, half))
                for mine, theirs in zip(kept, sent)
            ]
        (total,) = terms
        while count < WARP:
            total = elementwise.combine(
                asm, Op.ADD, dtype, total, asm.shuffle("bfly", total, count)
            )
            count *= 2
        return total

    def outer(self, value: int, instr: Instr) -> None:
        context, asm, dtype = self.context, self.asm, instr.dtype
        _, offset, a, b, mask = instr.args
        factors: list[tuple[Axis, list[str]]] = [
            (axis, [asm.select(context.scalar(mask), x, 0) for x in self._widened(vector)])
            for axis, vector in zip(instr.attr[:2], (a, b))
        ]
        # The shorter vector is looped over, and the longer one spread across the warp.
        (looped, scales), (spread, elements) = sorted(factors, key=lambda factor: factor[0].size)
        saved = self._temporary(looped.size * dtype.itemsize)
        for i, scale in enumerate(scales):
            context.store("local", dtype, at(saved, i * dtype.itemsize), scale)
        with asm.count(0, looped.size) as i_th:
            scale = context.load("local", dtype, at(asm.element(saved, i_th, dtype.itemsize)))
            start, writes = position(context, looped, i_th, context.scalar(offset)), []
            for first in range(0, spread.size, WARP):
                chunk = elements[first : first + WARP]
                terms = [elementwise.combine(asm, Op.MUL, dtype, scale, x) for x in chunk]
                index = position(context, spread, asm.u32("add", context.seat, first), start)
                exists = asm.test("lt", context.seat, len(chunk))
                writes.append((index, [self._sum_over_warp(dtype, terms)], exists))
            self.atomics.combine(value, ReduceOp.Add, writes)
