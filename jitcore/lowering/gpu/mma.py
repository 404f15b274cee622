"""Matrix products on tensor cores.

Every operand is made of 8 x 8 *tiles*. Thread 4g + t of a warp holds the elements 2t and 2t + 1 of
row g, as a vector of two. A product adds `A B^T` to a total, so the rows of both factors run along
k. Instructions for wider types expect other columns in those registers, which only reorders a sum.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import TILE, Op
from jitcore.lowering.code import U32, Index, Shuffle, Variable
from jitcore.lowering.gpu.block import Block, Step
from jitcore.lowering.gpu.target import Target, Version
from jitcore.lowering.pointers import Mode, Pointer, Touch


class Mma(NamedTuple):
    """An instruction that adds the product of `rows` x `depth` and `depth` x 8 elements."""

    factors: str
    rows: int
    depth: int
    sm: int  # The first architecture to have it.
    ptx: Version
    half_sums: bool = False  # Whether the total may have the type of the factors.


INSTRUCTIONS = {
    VarType.Float16: (Mma("f16", 16, 16, 80, (7, 0), True), Mma("f16", 16, 8, 75, (6, 5), True)),
    VarType.BFloat16: (Mma("bf16", 16, 16, 80, (7, 0)), Mma("bf16", 16, 8, 80, (7, 0))),
    VarType.Float32: (Mma("tf32", 16, 8, 80, (7, 0)),),
    VarType.Float64: (Mma("f64", 16, 8, 90, (7, 8)), Mma("f64", 8, 4, 80, (7, 0))),
}
"""By the type of the factors, the best first. Without any, products are shuffles and FMAs."""

_TF32_DROPPED = 13  # The low bits of a Float32 that tensor cores ignore.
_TF32_NUDGE = 1 + 3 * 2.0**-13  # This adds about half of the last place, for them to round.
_TF32_HIGHEST = (2 - 2.0**-10) * 2.0**127

Factor = list[list[Value]]
"""A row of tiles, as the registers along k of each of the parts that it was split into."""


class Multiplier:
    """Products of one type. Unless `approximate`, Float32 keeps its accuracy: each factor is split
    into two TF32 numbers, and all products are taken but that of the two small ones."""

    def __init__(self, block: Block, dtype: VarType, approximate: bool = False) -> None:
        self.block, self.dtype = block, dtype
        self.instructions = available(block.target, dtype)
        self.splits = dtype is VarType.Float32 and bool(self.instructions) and not approximate

    def left(self, tiles: Sequence[Value]) -> Factor:
        """Prepare eight rows of A for `add`."""
        if self.instructions:
            return self._registers(tiles)
        return [self._whole_row(tiles, self.block.lane & 28)]

    def right(self, tiles: Sequence[Value]) -> Factor:
        """Prepare eight rows of B for `add`."""
        if self.instructions:
            return self._registers(tiles)
        rows = (self._whole_row(tiles, self.block.lane % 4 * 8 + 4 * i) for i in range(2))
        return [[self.block.pack(pair) for pair in zip(*rows)]]

    def _whole_row(self, tiles: Sequence[Value], first: Value) -> list[Value]:
        """All elements of a row, collected from the four threads from `first` on."""
        block, wide = self.block, self.dtype.wide
        pairs = [block.shuffle(x, Shuffle.FROM, first + t) for x in tiles for t in range(4)]
        return [element for pair in pairs for element in pair.cast(wide)]

    def _registers(self, tiles: Sequence[Value]) -> Factor:
        """Tiles in the form that the type's instruction reads: as they are, rounded or split."""
        if self.dtype.bits == 16:
            return [list(tiles)]
        whole = self.block.pack(tiles)
        if not self.splits:
            return [list(whole * _TF32_NUDGE if self.dtype is VarType.Float32 else whole)]
        # The high part stays finite, or an infinity would meet a low part of 0 and give NaN.
        if self.block.target.sm >= 86 and self.block.target.ptx >= (7, 2):
            bounded = whole, whole.like(_TF32_HIGHEST)
            finite = self.block.emit(Op.LIMIT, self.dtype, bounded, None, whole.length)
        else:
            finite = whole.apply(Op.FMIN, _TF32_HIGHEST).apply(Op.FMAX, -_TF32_HIGHEST)
        rounded = finite.bitcast(U32) + (1 << _TF32_DROPPED - 1)
        high = (rounded & 2**32 - 2**_TF32_DROPPED).bitcast(self.dtype)
        return [list(high), list(whole - high)]

    def add(self, total: Value, top: Factor, bottom: Factor, b: Factor) -> Value:
        """A total of two tiles, one above the other, plus the products of two rows of A with B."""
        if not self.splits:
            return self._add(total, top[0], bottom[0], b[0])
        # Tensor cores truncate their sums, so those stay short and start with the small terms.
        for k in range(0, len(b[0]), 4):
            part = self.block.full(total.dtype, 4)
            for i, j in (1, 0), (0, 1), (0, 0):
                part = self._add(part, top[i][k : k + 4], bottom[i][k : k + 4], b[j][k : k + 4])
            total += part
        return total

    def _add(self, total: Value, top: list[Value], bottom: list[Value], b: list[Value]) -> Value:
        block, per_tile, k = self.block, 1 if self.dtype.bits == 16 else 2, 0
        if not self.instructions:
            halves = [total[:2], total[2:]]
            for upper, lower, right in zip(top, bottom, b):
                halves = [x.apply(Op.FMA, right, half) for x, half in zip((upper, lower), halves)]
            return block.pack(halves)
        while k < len(b):
            row = next(x for x in self.instructions if x.depth * per_tile <= TILE * (len(b) - k))
            steps = range(k, k := k + row.depth * per_tile // TILE)
            parts = [(total, [top, bottom])]
            if row.rows == TILE:
                parts = [(total[:2], [top]), (total[2:], [bottom])]
            results = []
            for sums, lefts in parts:
                args = sums, *(x[i] for i in steps for x in lefts), *(b[i] for i in steps)
                results.append(block.emit(Op.MMA, sums.dtype, args, row, sums.length))
            total = block.pack(results)
        return total


def available(target: Target, dtype: VarType) -> list[Mma]:
    """The instructions that a target has for factors of a type, the best first."""
    rows = INSTRUCTIONS.get(dtype, ())
    return [row for row in rows if target.sm >= row.sm and target.ptx >= row.ptx]


def sums(target: Target, dtype: VarType, wide: bool) -> VarType:
    """The type of a total, which may be that of the factors unless it has to be `wide`."""
    narrow = not wide and any(row.half_sums for row in available(target, dtype))
    return dtype if narrow else dtype.wide


class Wgmma(NamedTuple):
    """The attribute of an MMA_ASYNC."""

    factors: str
    depth: int
    transposed: tuple[bool, ...]  # For each factor in shared memory.
    touches: tuple[Touch, ...]


class Descriptor(NamedTuple):
    """A factor in shared memory, as four warps read it together."""

    bits: Value
    start: Pointer
    transposed: bool  # Whether k runs down the rows of its tiles.

    @staticmethod
    def of(
        start: Pointer, leading: int, stride: int, transposed: bool = False, swizzle: int = 0
    ) -> Descriptor:
        """`leading` and `stride` count the bytes between tiles along k, and across it."""
        low = (start.address >> 4) + ((start.offset >> 4) + (leading >> 4 << 16))
        bits = low.cast(VarType.UInt64) | (stride >> 4 | swizzle << 30) << 32
        return Descriptor(bits, start, transposed)

    def moved(self, nbytes: Index) -> Descriptor:
        steps = nbytes >> 4 if isinstance(nbytes, int) else (nbytes >> 4).cast(self.bits.dtype)
        return self._replace(bits=self.bits + steps)


def by_warpgroups(target: Target, warps: int, dtype: VarType) -> bool:
    """Whether `add_async` can multiply this type."""
    return target.wgmma and warps % 4 == 0 and dtype.bits == 16


@contextlib.contextmanager
def warpgroup(block: Block, but: int | None = 0) -> Iterator[None]:
    """A group of `add_async`. At its end all groups are awaited but the newest few, or none."""
    block.sync(Step.OPEN_PRODUCTS)
    yield
    block.sync(Step.COMMIT_PRODUCTS)
    if but is not None:
        block.sync(Step.AWAIT_PRODUCTS, but)


@contextlib.contextmanager
def in_background(block: Block) -> Iterator[None]:
    """A group of `add_async` that is awaited only where `waits.py` finds that it has to be."""
    block.sync(Step.OPEN_PRODUCTS)
    yield
    block.sync(Step.RELEASE_PRODUCTS)


def add_async(
    total: Variable, a: Value | Descriptor, b: Descriptor, adds: Value | bool = True
) -> None:
    """`total += A B^T` for 64 rows of A and 32 bytes along k. Unless it `adds`, it overwrites.

    Each of four warps has 16 rows: in `total`, two tiles for every 8 rows of B; in `a`, as for MMA.
    """
    declared, dtype = total.declared, b.start.dtype
    shared = [x for x in (a, b) if isinstance(x, Descriptor)]
    touched = tuple(touch for x in shared for touch in x.start.touches(Mode.ASYNC_READ))
    row = INSTRUCTIONS[dtype][0]
    attr = Wgmma(row.factors, row.depth, tuple(x.transposed for x in shared), touched)
    adds = adds if isinstance(adds, Value) else total.code.literal(VarType.Bool, adds)
    args = declared, a.bits if isinstance(a, Descriptor) else a, b.bits, adds
    declared.builder.emit(Op.MMA_ASYNC, declared.dtype, args, attr, declared.length)
