"""MATMUL: a thread takes one tile at a time, and sums it in scratch memory, slab by slab along k.

Slabs of A and B are copied to dense rows of the wide type, for the register-blocked loop of
`blocks.py`. A *thin* tile has only a few rows, and reads its factors in place. One with a few
columns is computed as its transpose.
"""

from __future__ import annotations

from collections.abc import Iterator

from jitcore.ir.builder import Value
from jitcore.ir.gemm import A, B, Form, Problem, Tiling
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32, Index
from jitcore.lowering.cpu.blocks import add_product, multiply_add, transposed
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Chunk, Worker
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.tiles import Strided, Tile

_SIZES = (48, 64), (96, 128), (192, 256), (384, 512)
"""Whole blocks of registers, on any processor. In Float64, the last would overflow the cache."""
_FEW, _LONG = 4, 16384  # The most rows of a thin tile, and its most elements.
_SLAB, _THIN_SLAB = 256, 4096
_PAD = 16  # With rows whose length is a power of two, few of the cache's sets would be used.
_AHEAD = 4  # Rows. The processor would start to prefetch each only when it is half copied.
_SHARES = 32  # The depth is cut until there are so many tiles, whatever the number of threads.
_WORTH = 50_000  # The cycles that are worth waking a thread for.


def plan(problem: Problem, threads: int) -> Tiling:
    """The largest tiles that keep all threads busy. Only `parts` affects the sums."""
    _, m, n, depth = map(max, zip(*problem.shapes))
    few, turned = 1 if min(m, n) <= 1 else _FEW, n < m
    sizes = list(_SIZES[:-1] if problem.dtype.bits == 64 else _SIZES)
    dots = problem.along_k[A if turned else B]
    if few == 1 or (min(m, n) <= _FEW and (depth if dots else max(m, n)) > 16):
        lengths = (16, 128, 1024) if dots else [_LONG // few // part for part in (16, 4, 1)]
        sizes = [(length, few) if turned else (few, length) for length in lengths]
    cycles = sum(x * k * (rows + 8) * (cols + 8) // 16 for x, rows, cols, k in problem.shapes)
    most, finest = cycles // _WORTH, max(problem.tiles(*sizes[0]), 1)
    parts = min(min(_SHARES, most) // finest, depth // 256) if len(problem.shapes) == 1 else 1
    wanted = min(4 * threads - 3, most) / max(parts, 1)
    rows, cols = next((size for size in sizes[::-1] if problem.tiles(*size) >= wanted), sizes[0])
    cut = problem.tiles(rows, cols) if parts > 1 else 0
    return Tiling(Form(*sizes[-1], problem.along_k), rows, cols, cut, max(parts, 1))


class _Program:
    def __init__(self, code: Worker, kernel: Kernel, number: Value) -> None:
        self.code, self.tile, dtype = code, Tile(code, kernel, number), kernel.instrs[-1].dtype
        tile, form = self.tile, self.tile.gemm.form
        self.wide, self.side, self.turned = dtype.wide, code.side(dtype.wide), form.cols <= _FEW
        first, second = (B, A) if self.turned else (A, B)
        sizes, room = (tile.rows.cast(U64), tile.cols.cast(U64)), (form.rows, form.cols)
        self.a, self.b = (tile.matrix(x, dtype, self.turned) for x in (first, second))
        self.rows, self.cols = sizes[first], sizes[second]
        self.height, self.width = room[first], room[second]
        self.along_k = form.along_k[first], form.along_k[second]
        self.slab = _THIN_SLAB if self.height <= _FEW else _SLAB
        self.zero = code.full(self.wide, self.side)
        self.strides = self.slab + _PAD, self.width + _PAD
        self.sums = code.scratch(self.wide, self.height * self.strides[B])

    def _sum(self, row: Index, col: Value) -> Pointer:
        return self.sums.step(row, self.strides[B]) + col

    def _registers(self, count: Value) -> Iterator[tuple[Value, Value | bool]]:
        """The loop over a row's whole registers, and then its rest: the position and the mask."""
        code, rest = self.code, count % self.side
        with code.count(0, count - rest, self.side) as position:
            yield position, True
        with code.when(rest > 0):
            yield count - rest, code.sequence(range(self.side)) < rest.cast(U32)

    def _groups(self, count: Value, size: int) -> Iterator[tuple[Value, int]]:
        """The loop over whole groups of a size, and then powers of two: the first and the size."""
        with self.code.count(0, count - count % size, size) as first:
            yield first, size
        yield from self._rest(count, size)

    def _rest(self, count: Value, size: int) -> Iterator[tuple[Value, int]]:
        for bit in reversed(range((size - 1).bit_length())):
            with self.code.when(count % size & 1 << bit != 0):
                yield count - count % size % (2 << bit), 1 << bit

    def _load(self, place: Pointer, mask: Value | bool) -> Value:
        return place.load(self.side, mask).cast(self.wide)

    def run(self, chunk: Chunk) -> None:
        code, tile, side, depth = self.code, self.tile, self.side, self.tile.depth.cast(U64)
        thin = self._by_dots if self.along_k[B] else self._by_rows
        with code.count(0, self.rows) as row, code.count(0, self.cols, side) as col:
            self._sum(row, col).store(self.zero)
        with code.count(0, depth, self.slab) as start:
            a = self.a._replace(start=self.a.start + start.cast(U32) * self.a.across)
            b = self.b._replace(start=self.b.start + start.cast(U32) * self.b.down)
            add = self._by_blocks if self.height > _FEW else thin
            add(a, b, (depth - start).apply(Op.MIN, self.slab))
            code.spend(1 << 16)
        with code.when(tile.parts > 1):
            self._add_parts(chunk)
        with code.when(tile.part + 1 == tile.parts):
            self._finish()

    def _copy(self, factor: int, source: Strided, rows: Value, cols: Value) -> Pointer:
        """A slab in scratch memory. If its columns are dense, it is transposed in squares."""
        code, side, stride = self.code, self.side, self.strides[factor]
        target = code.scratch(self.wide, ((self.height, self.slab)[factor] + side) * stride)
        if self.along_k[factor] == (factor == A):
            with code.count(0, rows) as row:
                (line,), copy = _lines(source, row, 1, rows), target.step(row, stride)
                for col, mask in self._registers(cols):
                    code.prefetch(line.step(source.down, _AHEAD) + col)
                    (copy + col).store(self._load(line + col, mask))
            return target
        with code.count(0, cols, side) as col:
            lines = _lines(source.transposed, col, side, cols)
            for row, mask in self._registers(rows):
                for line in lines:
                    code.prefetch(line.step(source.across, side) + row)
                square = transposed(code, [self._load(line + row, mask) for line in lines])
                for i, item in enumerate(square):
                    (target.step(row, stride) + col)[i * stride] = item
        return target

    def _by_blocks(self, a: Strided, b: Strided, terms: Value) -> None:
        code, side, strides = self.code, self.side, self.strides
        left, right = self._copy(A, a, self.rows, terms), self._copy(B, b, terms, self.cols)
        for first, parts in self._groups((self.cols + (side - 1)) // side, 2):
            for row, height in self._groups(self.rows, 12 if code.target.registers > 16 else 6):
                # Starting from zero, not from the sums, keeps small terms from being lost in them.
                zeros, col = [[self.zero] * parts] * height, first * side
                factors = left.step(row, strides[A]), right + col
                for i, items in enumerate(multiply_add(code, zeros, *factors, terms, strides)):
                    for part, item in enumerate(items):
                        _increase(self._sum(row, col) + (i * strides[B] + part * side), item)

    def _by_rows(self, a: Strided, b: Strided, terms: Value) -> None:
        """Add the multiples of the rows of B."""
        code, vectors = self.code, _lines(a, self.code.index(0), self.height, self.rows)
        for k, count in self._groups(terms, 8 if self.height == 1 else 4):
            lines = _lines(b, k, count)
            places = [(k + i) * a.across.cast(U64) for i in range(count)]
            weights = [
                [code.splat(x[i].cast(self.wide), self.side) for i in places] for x in vectors
            ]
            for col, mask in self._registers(self.cols):
                items = [self._load(line + col, mask) for line in lines]
                for row, factors in enumerate(weights):
                    total = factors[0] * items[0]
                    for factor, item in zip(factors[1:], items[1:]):
                        total = add_product(code, factor, item, total)
                    _increase(self._sum(row, col), total)

    def _by_dots(self, a: Strided, b: Strided, terms: Value) -> None:
        """Add the dot products with the columns of B."""
        code, vectors = self.code, _lines(a, self.code.index(0), self.height, self.rows)
        if not self.along_k[A]:
            copy = self._copy(A, a, self.rows, terms)
            vectors = [copy + row * self.strides[A] for row in range(self.height)]
        for col, count in self._groups(
            self.cols, min(code.target.registers // 2 // self.height, 8)
        ):
            lines = _lines(b.transposed, col, count)
            totals = [[code.variable(self.zero) for _ in lines] for _ in vectors]
            for k, mask in self._registers(terms):
                items = [self._load(line + k, mask) for line in lines]
                for vector, row in zip(vectors, totals):
                    factor = self._load(vector + k, mask)
                    for item, total in zip(items, row):
                        total.value = add_product(code, factor, item, total.value)
            for i, row in enumerate(totals):
                sums = code.pack([total.value for total in row])
                while sums.length > count:
                    even, odd = (code.permute(sums, sums, range(x, sums.length, 2)) for x in (0, 1))
                    sums = even + odd
                _increase(self._sum(i, col), sums)

    def _add_parts(self, chunk: Chunk) -> None:
        """The last part adds the others. Each is a chunk of its own, as there are few."""
        code, tile, side = self.code, self.tile, self.side

        def places(part: Value) -> Iterator[tuple[Pointer, Pointer]]:
            with code.count(0, self.rows) as row, code.count(0, self.cols, side) as col:
                yield self._sum(row, col), tile.sums_of(part, self.wide) + (row * self.width + col)

        for own, shared in places(tile.part):
            shared.store(own.load(side))
        code.keep_order(chunk)
        with code.when(tile.part + 1 == tile.parts), code.count(0, tile.part) as part:
            for own, shared in places(part):
                _increase(own, shared.load(side))

    def _finish(self) -> None:
        code, side, epilogue = self.code, self.side, self.tile.epilogue(self.turned)
        dense = code.literal(U32, 1)
        for matrix in epilogue.varying:
            dense &= (matrix.across == 1).cast(U32)

        def store(row: Value, col: Value, cols: Value, mask: Value | bool) -> None:
            def at(matrix: Strided) -> Pointer:
                if cols.length:
                    return matrix.at(row.cast(U32), cols)
                return matrix.at(row.cast(U32), 0) + col

            def uniform(matrix: Strided) -> Value:
                if not self.turned:
                    return matrix.at(row.cast(U32), 0).load()
                return matrix.at(0, code.sequence(range(side)) + col.cast(U32)).load(side, mask)

            sums = self._sum(row, col).load(side)
            for matrix, value in epilogue.results(sums, lambda x: at(x).load(side, mask), uniform):
                if cols.length or mask is True or code.target.has("avx512f"):
                    at(matrix).store(value, mask)
                else:
                    self._store_first(at(matrix), value, self.cols - col)

        with code.count(0, self.rows) as row:
            with code.when(dense == 1):
                for col, mask in self._registers(self.cols):
                    store(row, col, col, mask)
            with code.when(dense == 0), code.count(0, self.cols, side) as col:
                cols = code.sequence(range(side)) + col.cast(U32)
                store(row, col, cols, cols < self.cols.cast(U32))

    def _store_first(self, place: Pointer, value: Value, count: Value) -> None:
        """Store less than a register, in pieces. Before AVX-512, a masked store can be slow."""
        (copy := self.code.temporary(value.dtype, self.side)).store(value)
        for first, size in self._rest(count, self.side):
            (place + first).store((copy + first).load(size if size > 1 else 0))


def _lines(matrix: Strided, first: Value, count: int, stop: Value | None = None) -> list[Pointer]:
    """Some rows of a matrix. Those from `stop` on repeat the one before it."""
    rows = [
        first + i if stop is None or not i else (first + i).apply(Op.MIN, stop - 1)
        for i in range(count)
    ]
    return [matrix.at(0, 0) + row * matrix.down.cast(U64) for row in rows]


def _increase(place: Pointer, value: Value) -> None:
    place.store(place.load(value.length) + value)


def program(kernel: Kernel, target: Target, supports: Supports) -> Worker:
    code = Worker(kernel, target, supports, cost=1 << 20)
    with code.working(), code.chunks() as chunk, code.count(chunk.start, chunk.stop) as number:
        _Program(code, kernel, number).run(chunk)
        code.spend(1 << 12)
    return code
