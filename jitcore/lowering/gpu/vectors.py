"""Cooperative vectors.

A vector is a list of *blocks* of eight elements. A thread holds a block in one of two layouts.

- LANES: its own lane's elements.
- FRAGMENTS, which tensor cores read and write: its share of four tiles, as `mma.py` describes it,
  whose rows are the warp's lanes. Elements past the end of the vector hold anything.

Element-wise ops work in either, so a network stays in FRAGMENTS from its first layer to its last.
Consecutive ones are all computed on one block before the next, which takes few registers.

A *long* vector would overflow the registers, or its code the instruction cache. It lies in the
thread's private memory, and a product shares one loop with the element-wise ops that follow it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.ir.placement import PROLOGUE
from jitcore.lowering.code import U32, Index, Shuffle, Variable
from jitcore.lowering.gpu import tiles
from jitcore.lowering.gpu.arenas import SCRATCH_BYTES
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.lifetimes import COSTLY
from jitcore.lowering.gpu.panels import blocks_in
from jitcore.lowering.pointers import Pointer

LANES, FRAGMENTS = False, True
Producer = Callable[[Index, int], list[Value]]
"""Computes some blocks of a vector, given the first and their number."""

_Prefetched = dict[
    tuple[int, int], Variable
]  # Blocks on their way, by vector and place in the chunk.

_TURN = 2  # The blocks in each turn of a loop of element-wise ops.
_SHARING = {Op.RESULT, Op.CHECK, Op.PARAM, Op.REGION}  # Their vectors outlive their uses.


def _key(value: int, layout: bool, j: Index) -> tuple[int, bool, int]:
    return value, layout, ~j.index if isinstance(j, Value) else j


class Vectors:
    """The cooperative vectors of a kernel: where each lies, and the element-wise ops on them."""

    def __init__(self, context: Context) -> None:
        self.context, self.code, self.instrs = context, context.block, context.instrs
        self.layouts: dict[int, bool] = {}
        # Vectors that need no registers, with a function that loads or computes a block.
        self.loaders: dict[int, Callable[[Index], Value]] = {}
        self._blocks: dict[tuple[int, bool, int], Value] = {}
        self._memory, self._lifetimes = _Memory(context), context.lifetimes
        # Vectors that wait to be computed together. The first may be a long product.
        self._waiting: list[int] = []
        self._product: tuple[Producer, int] | None = None
        self._deferred: list[Callable[[], None]] = []
        size = context.resources.arena.nbytes
        self.arenas = self.code.shared(VarType.UInt8, self.code.warps * size)
        self.arena = self.arenas.step(context.warp, size).owned_by(Vote.WARP)
        self._scratch = self.arena.part(0, SCRATCH_BYTES).view(VarType.UInt16)

    def is_long(self, value: int) -> bool:
        """Whether a vector lies in private memory rather than in registers."""
        return self.instrs[value].length > self._lifetimes.longest

    def defer(self, action: Callable[[], None]) -> None:
        """Leave work on the arena until the next product has been started, so that they overlap."""
        self._deferred.append(action)
        if not self.context.resources.overlaps:
            self.run_deferred()

    def run_deferred(self) -> None:
        """Compute the vectors that wait, and then do the work that `defer` has put off."""
        actions, self._deferred = self._deferred, []  # A product that waits must not run them.
        self.flush()
        for action in actions:
            action()

    def chunks(self, value: int, size: int, ahead: bool = False) -> Iterator[tuple[Index, int]]:
        """The first block and the number of blocks of each chunk of a vector.

        For a long one, the first chunk stands for all in a loop, but for one with the partly filled
        block. With `ahead`, each turn starts to load the chunk of the next.
        """
        length, done = self.instrs[value].length, 0
        if self.is_long(value) and length >= 2 * size * TILE:
            done, prefetched = (
                length // (size * TILE) * size,
                self._request([value] * ahead, 0, size),
            )
            with self.scope(), self.code.count(0, done, size) as first:
                self._receive(prefetched, first, (first + size).apply(Op.MIN, done - size))
                yield first, size
        for start in range(done, blocks_in(length), size):
            yield start, min(size, blocks_in(length) - start)

    def _request(self, values: list[int], first: Index, count: int) -> _Prefetched:
        """Start to load a chunk of some vectors."""
        chunks = ((x, self.blocks(x, self.layouts[x], first, count)) for x in values)
        return {(x, j): self.code.variable(b) for x, blocks in chunks for j, b in enumerate(blocks)}

    def _receive(self, prefetched: _Prefetched, first: Index, following: Index) -> None:
        """Take the chunk that was requested, and request another in its place."""
        for (value, j), variable in prefetched.items():
            self._blocks[_key(value, self.layouts[value], first + j)] = variable.value
            variable.value = self.block(value, self.layouts[value], following + j)

    def define(self, value: int, layout: bool, blocks: list[Value]) -> None:
        """Give a vector its blocks, which are in this layout."""
        self.layouts[value] = layout
        if self.is_long(value):
            self.flush()
            self._write(self._allocate(value, value), 0, blocks)
        else:
            self._blocks.update({(value, layout, j): block for j, block in enumerate(blocks)})

    def define_elements(self, value: int, elements: list[Value]) -> None:
        """Give a vector its elements, which are scalars of each lane."""

        def block(j: int) -> Value:
            packed = self.code.pack(elements[TILE * j :][:TILE])
            # The assembler gets a sign wrong in a product of pairs of which it knows one half.
            return self.code.opaque(packed) if packed.dtype.is_half else packed

        if value in self._lifetimes.lazy:
            self.layouts[value], self.loaders[value] = LANES, lambda _: block(0)
        else:
            self.define(value, LANES, list(map(block, range(blocks_in(len(elements))))))

    def define_product(self, value: int, producer: Producer, size: int) -> None:
        """Give a vector the function that computes it, in chunks of so many blocks."""
        self.flush()
        self.layouts[value] = FRAGMENTS
        if self.is_long(value):
            self._waiting, self._product = [value], (producer, size)
            return
        blocks = [block for chunk in self.chunks(value, size) for block in producer(*chunk)]
        self.release()
        self.define(value, FRAGMENTS, blocks)

    def block(self, value: int, layout: bool, j: Index) -> Value:
        """A block of a vector in either layout, or of a scalar that stands for every element."""
        instr = self.instrs[value]
        if instr.op is Op.PIN:
            return self.block(instr.args[1], layout, j)
        if value in self._waiting:
            self.flush()
        key = _key(value, layout, j if instr.length else 0)
        if key not in self._blocks:
            if not instr.length:
                self._blocks[key] = self._spread(value, layout)
            elif layout == self.layouts[value]:
                self._blocks[key] = self.loaders[value](j)
            else:
                self._blocks[key] = self._transpose(self.block(value, not layout, j), layout)
        return self._blocks[key]

    def blocks(self, value: int, layout: bool, first: Index = 0, count: int = 0) -> list[Value]:
        """So many blocks of a vector from `first` on, or else all of them."""
        count = count or blocks_in(self.instrs[value].length)
        return [self.block(value, layout, first + j) for j in range(count)]

    def element(self, value: int, position: int) -> Value:
        return self.block(value, LANES, position // TILE)[position % TILE]

    def release(self) -> None:
        """Let go of the registers of all blocks that can be loaded or spread again."""
        held = {x for x, _, _ in self._blocks if self.instrs[x].length and x not in self.loaders}
        self._blocks = {key: block for key, block in self._blocks.items() if key[0] in held}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget what was converted or loaded inside a region, since it may have been skipped."""
        outside = self._blocks.copy()
        yield
        self._blocks = outside

    def _spread(self, value: int, layout: bool) -> Value:
        """A scalar of each lane, as the operand of an op on a block in this layout."""
        code, scalar = self.code, self.context.scalar(value)
        if layout == LANES or self.context.placement.scopes[value] == PROLOGUE:
            return scalar
        theirs = [code.shuffle(scalar, Shuffle.FROM, code.lane // 4 + 8 * h) for h in range(4)]
        return code.pack([code.splat(each, 2) for each in theirs])

    def padded(self, block: Value) -> Value:
        """A block, filled up with zeros to eight elements."""
        missing = TILE - block.length
        return self.code.pack([block, self.code.full(block.dtype, missing)]) if missing else block

    def put(self, first: Pointer, layout: bool, block: Value) -> None:
        """Store a block in shared memory, as four tiles with a row for each lane."""
        if layout == LANES:
            tiles.row(first, self.code.lane).store(self.padded(block))
        else:
            tiles.store(self.code, first, block)

    def fetch(self, first: Pointer, layout: bool) -> Value:
        """Load a block that `put` has stored, in either layout."""
        if layout == LANES:
            return tiles.row(first, self.code.lane).load(TILE)
        return self.code.pack(tiles.load(self.code, first, 4, tiles.SIZE, False))

    def _transpose(self, block: Value, layout: bool) -> Value:
        """A block in the other layout, by way of shared memory, one word of each pair at a time."""
        code, dtype, moved = self.code, block.dtype, []
        carrier = dtype if dtype.bits >= 16 else dtype.wide
        words = list(code.regroup(self.padded(block).cast(carrier), U32))
        for first in range(planes := len(words) // 4):
            plane = code.regroup(code.pack(words[first::planes]), self._scratch.dtype)
            self.put(self._scratch, not layout, plane)
            moved.append(code.regroup(self.fetch(self._scratch, layout), U32))
        words = [word for pair in zip(*moved) for word in pair]
        return code.regroup(code.pack(words), carrier).cast(dtype)

    def map(self, value: int, instr: Instr) -> None:
        """Note an element-wise op. Its code is written by `flush`, or where it is used if it is
        lazy."""
        self.layouts[value] = any(self.layouts.get(arg, LANES) for arg in instr.args)
        if value in self._lifetimes.lazy:
            self.loaders[value] = lambda j: self._compute(value, j)
            return
        if self._waiting and self.instrs[self._waiting[0]].length != instr.length:
            self.flush()
        self._waiting.append(value)

    def _compute(self, value: int, j: Index) -> Value:
        """Write the code for one block of an element-wise op."""
        code, (op, dtype, length, attr, args) = self.code, self.instrs[value]
        layout, first = self.layouts[value], self.instrs[args[0]]
        count = TILE if layout or isinstance(j, Value) else min(TILE, length - TILE * j)
        if op is Op.SELECT and dtype.bits == 16 and first.op.comparison and first.length:
            compared = self.instrs[first.args[0]].dtype
            if compared.is_half and code.supports(first.op, compared, first.dtype, False):
                # Comparing to a mask of bits spares splitting the pairs and joining them.
                operands = (self.block(x, layout, j)[:count] for x in (*first.args, *args[1:]))
                spread = [code.splat(operand, count) for operand in operands]
                return code.emit(Op.BLEND, dtype, spread, first.op, count)
        return code.emit(op, dtype, [self.block(x, layout, j)[:count] for x in args], attr, count)

    def _allocate(self, value: int, now: int) -> Pointer:
        return self._load_from(value, self._memory.allocate(value, now))

    def _load_from(self, value: int, memory: Pointer) -> Pointer:
        """Have later uses of a vector load it from this memory."""
        self._memory.places[value] = memory
        self.loaders[value] = lambda j: memory.step(j, TILE).load(TILE)
        return memory

    def _write(self, memory: Pointer, first: Index, blocks: list[Value]) -> None:
        for j, block in enumerate(blocks):
            (memory.step(first, TILE) + j * TILE).store(self.padded(block))

    def spill(self, value: int) -> None:
        """Move a vector out of the registers. The assembler would do it a word at a time."""
        blocks = self.blocks(value, FRAGMENTS)
        memory = self.code.hidden_private(self.instrs[value].dtype, TILE * len(blocks))
        self.layouts[value] = FRAGMENTS
        self._write(self._load_from(value, memory), 0, blocks)

    def flush(self) -> None:
        """Compute the vectors that wait. Long ones are stored only if something else reads them."""
        group, product, self._waiting, self._product = self._waiting, self._product, [], None
        if not group:
            return
        lifetimes, long = self._lifetimes, self.is_long(group[0])
        operands = [
            x for x in self._memory.places if lifetimes.readers[x] & {*group[bool(product) :]}
        ]
        kept = [value for value in group if long and not lifetimes.readers[value].issubset(group)]
        places = {value: self._allocate(value, group[0]) for value in kept}
        costly = sum(lifetimes.costs.get(value, 0) for value in group) >= COSTLY
        for first, count in self.chunks(group[0], product[1] if product else _TURN):
            with self.scope() if long else contextlib.nullcontext():
                size = _TURN if costly and count % _TURN == 0 else count
                # These load while the product is under way, as far as registers allow.
                prefetched = self._request(operands[: 3 if size < count else 1], first, size)
                made = product[0](first, count) if product else []
                for start, blocks in self._turns(made, first, count, size):
                    if size < count:
                        last = self.code.index(first + count - size)
                        self._receive(prefetched, start, last.apply(Op.MIN, start + size))
                    for i, value in itertools.product(range(size), group):
                        given = blocks and value == group[0]
                        block = blocks[i] if given else self._compute(value, start + i)
                        self._blocks[_key(value, self.layouts[value], start + i)] = block
                        if value in places:
                            self._write(places[value] + i * TILE, start, [block])

    def _turns(
        self, blocks: list[Value], first: Index, count: int, size: int
    ) -> Iterator[tuple[Index, list[Value]]]:
        """A loop over a chunk. No register can be indexed, so the blocks move up each turn."""
        if size == count:
            yield first, blocks
            return
        moving = self.code.variable(self.code.pack(blocks))
        with self.code.count(0, count, size) as turn:
            whole = moving.value
            yield first + turn, [whole[TILE * i : TILE * (i + 1)] for i in range(size)]
            moving.value = self.code.pack((whole[TILE * size :], whole[-TILE * size :]))

    def alias(self, value: int, source: int) -> None:
        """Let a vector stand for another one."""
        layout = self.layouts[value] = self.layouts[source]
        if self.instrs[value].op is Op.PIN:  # `block` sees through it.
            return
        self.flush()
        if self.is_long(value):
            self.loaders[value] = lambda j: self.block(source, layout, j)
        else:
            self.define(value, layout, self.blocks(source, layout))

    def carry(self, state: list[tuple[int, int]]) -> Carried:
        """Give a region's parameters, each listed with its next value, a place of their own."""
        self.run_deferred()
        carried = Carried(self, state)
        for param, _ in state:
            initial, products = self.instrs[param].args[1], self.context.resources.products
            layout = self.layouts[param] = products and self.instrs[param].dtype.is_float
            if self.is_long(param):
                self._copy(self._allocate(param, param), initial, layout)
            else:
                blocks = self._trimmed(initial, layout)
                carried.variables[param] = list(map(self.code.variable, blocks))
        return carried

    def _trimmed(self, value: int, layout: bool) -> list[Value]:
        """All blocks of a vector, without padding where the layout allows that."""
        length = self.instrs[value].length
        blocks = enumerate(self.blocks(value, layout))
        return [block if layout else block[: length - TILE * j] for j, block in blocks]

    def _copy(self, memory: Pointer, value: int, layout: bool) -> None:
        with self.scope():
            for first, count in self.chunks(value, 2):
                self._write(memory, first, self.blocks(value, layout, first, count))


class Carried:
    """The vectors among a region's parameters, which pass from one turn to the next."""

    def __init__(self, vectors: Vectors, state: list[tuple[int, int]]) -> None:
        self.vectors, self.state = vectors, state
        self.variables: dict[int, list[Variable]] = {}

    def read(self) -> None:
        """Give the parameters their current values."""
        for param, held in self.variables.items():
            self.vectors.define(param, self.vectors.layouts[param], [x.value for x in held])

    def write(self) -> None:
        """Assign the parameters' next values. One may be another parameter, so long vectors go by
        way of a copy."""
        vectors, copies = self.vectors, []
        vectors.flush()
        for param, following in self.state:
            layout, (_, dtype, length, *_) = vectors.layouts[param], vectors.instrs[param]
            if param in self.variables:
                for variable, x in zip(self.variables[param], vectors._trimmed(following, layout)):
                    variable.value = x
            else:
                copy = vectors.code.private(dtype, TILE * blocks_in(length))
                vectors._copy(copy, following, layout)
                copies.append((vectors._memory.places[param], copy, blocks_in(length)))
        for memory, copy, count in copies:
            with vectors.code.count(0, count) as j:
                memory.step(j, TILE).store(copy.step(j, TILE).load(TILE))


class _Memory:
    """The private memory of long vectors. The driver reserves it for every thread that the device
    can hold, so a dead vector passes its memory on."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.places: dict[int, Pointer] = {}
        self._reusable: list[int] = []  # Vectors whose memory is free after their last use.

    def _kind(self, value: int) -> tuple[VarType, int, int]:
        _, dtype, length, *_ = self.context.instrs[value]
        return dtype, length, self.context.placement.scopes[value]

    def allocate(self, value: int, now: int) -> Pointer:
        """Find memory for a vector. The instructions of its scope before `now` have run."""
        dtype, length, _ = kind = self._kind(value)
        instrs, lifetimes = self.context.instrs, self.context.lifetimes
        free = (x for x in self._reusable if lifetimes.ends[x] < lifetimes.times[now])
        old = next((x for x in free if self._kind(x) == kind), None)
        if not any(instrs[each].op in _SHARING for each in (value, *lifetimes.readers[value])):
            self._reusable.append(value)
        if old is None:
            return self.context.block.private(dtype, TILE * blocks_in(length))
        self._reusable.remove(old)
        return self.places[old]
