"""Cooperative vectors in registers.

A vector is a list of *blocks* of eight elements, and a block a list of *pairs* of neighbouring
elements: one register for Float16, else two. There are two layouts.

- LANES: a thread holds its own lane's vector. Pair p of a block is its elements 2p and 2p + 1.
- FRAGMENTS, which tensor cores read and write: with g = seat / 4 and t = seat % 4, pair h of a
  block is the elements 2t and 2t + 1 of lane 8h + g. Elements past the end hold anything.

Element-wise ops work in either, so a network stays in FRAGMENTS from its first layer to its last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from jitcore.backends.cuda import elementwise, hiding
from jitcore.backends.cuda.assembly import at, braces, kind
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.panels import blocks_in
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import PROLOGUE

Pair = tuple[str, ...]
Block = list[Pair]
LANES, FRAGMENTS = False, True
HALF = VarType.Float16
_SELECT_BITS = 0xCA  # The truth table of `a ? b : c`, for lop3.


class Vectors:
    def __init__(self, context: Context) -> None:
        self.context, self.asm, self.instrs = context, context.asm, context.instrs
        self.layouts: dict[int, bool] = {}
        # Vectors that need no registers, with a function that loads or computes a block.
        self.loaders: dict[int, Callable[[int], Block]] = {}
        self._blocks: dict[tuple[int, bool, int], Block] = {}
        if context.resources.tensor_cores:
            asm, size = self.asm, context.resources.arena.nbytes
            self.arenas = asm.reserve_shared(context.resources.warps * size)
            self.arena = asm.u32("mad.lo", context.warp, size, self.arenas)
            self.row = asm.u32("mad.lo", context.seat, 16, self.arena)
            self.g, self.t = asm.u32("shr", context.seat, 2), asm.u32("and", context.seat, 3)

    def pair(self, dtype: VarType, a: str, b: str) -> Pair:
        return (self.asm.make("b32", "mov.b32", braces((a, b))),) if dtype is HALF else (a, b)

    def halves(self, pair: Pair) -> Pair:
        return pair if len(pair) == 2 else tuple(self.asm.make_many("b16", 2, "mov.b32", pair[0]))

    def define(self, value: int, layout: bool, blocks: list[Block]) -> None:
        self.layouts[value] = layout
        self._blocks.update({(value, layout, j): block for j, block in enumerate(blocks)})

    def define_elements(self, value: int, elements: list[str]) -> None:
        dtype, padded = self.instrs[value].dtype, [*elements, elements[-1]]
        pairs = [self.pair(dtype, *padded[i : i + 2]) for i in range(0, len(elements), 2)]
        if dtype is HALF:
            pairs = [(hiding.hide(self.asm, word),) for (word,) in pairs]
        self.define(value, LANES, [pairs[i : i + 4] for i in range(0, len(pairs), 4)])

    def block(self, value: int, layout: bool, j: int) -> Block:
        """A block of a vector in either layout, or of a scalar that stands for every element."""
        instr = self.instrs[value]
        if instr.op is Op.PIN:
            return self.block(instr.args[1], layout, j)
        key = value, layout, j if instr.length else 0
        if key not in self._blocks:
            if not instr.length:
                self._blocks[key] = self._spread(value, layout)
            elif layout == self.layouts[value]:
                self._blocks[key] = self.loaders[value](j)
            else:
                block = self._transpose(instr.dtype, self.block(value, not layout, j), layout)
                self._blocks[key] = block[: 4 if layout else -(-(instr.length - TILE * j) // 2)]
        return self._blocks[key]

    def blocks(self, value: int, layout: bool) -> list[Block]:
        return [self.block(value, layout, j) for j in range(blocks_in(self.instrs[value].length))]

    def element(self, value: int, position: int) -> str:
        pair = self.block(value, LANES, position // TILE)[position % TILE // 2]
        return self.halves(pair)[position % 2]

    def elements(self, value: int) -> list[str]:
        pairs = [pair for block in self.blocks(value, LANES) for pair in block]
        return [half for pair in pairs for half in self.halves(pair)][: self.instrs[value].length]

    def release(self) -> None:
        """Let go of the registers of all vectors that can be loaded again."""
        self._blocks = {key: b for key, b in self._blocks.items() if key[0] not in self.loaders}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is converted or loaded inside a region is not there if the region is skipped."""
        outside = self._blocks.copy()
        yield
        self._blocks = outside

    def _spread(self, value: int, layout: bool) -> Block:
        context, dtype = self.context, self.instrs[value].dtype
        register = context.scalar(value)
        if layout == LANES or context.placement.scopes[value] == PROLOGUE:
            return [self.pair(dtype, register, register)] * 4
        lanes = (self.asm.u32("add", self.g, 8 * h) for h in range(4))
        theirs = [self.asm.shuffle("idx", register, lane) for lane in lanes]
        return [self.pair(dtype, each, each) for each in theirs]

    def write_words(self, offset: int, layout: bool, words: list[str]) -> None:
        """Put four words per thread into the arena, so that each lane's lie in its 16-byte row."""
        asm = self.asm
        if layout == LANES:
            padded = [*words, *["0"] * (4 - len(words))]
            asm.do("st.shared.v4.b32", at(self.row, offset), braces(padded))
        elif self.context.target.sm >= 90:
            asm.do("stmatrix.sync.aligned.m8n8.x4.shared.b16", at(self.row, offset), braces(words))
        else:
            mine = asm.u32("mad.lo", self.context.seat, 4, self.arena)
            for h, word in enumerate(words):
                asm.do("st.shared.b32", at(mine, offset + 128 * h), word)

    def read_words(self, offset: int, layout: bool) -> list[str]:
        name = "ldmatrix.sync.aligned.m8n8.x4.shared.b16" if layout else "ld.shared.v4.b32"
        return self.asm.make_many("b32", 4, name, at(self.row, offset))

    def _transpose(self, dtype: VarType, block: Block, layout: bool) -> Block:
        """A block in the other layout, by way of shared memory, one word of each pair at a time."""
        asm, planes = self.asm, []
        for plane in zip(*([w for r in pair for w in asm.to_words(r)] for pair in block)):
            asm.sync_warp()
            self.write_words(0, not layout, list(plane))
            asm.sync_warp()
            planes.append(self.read_words(0, layout))
        if dtype is HALF:
            return [(word,) for word in planes[0]]
        middle = len(planes) // 2
        return [
            tuple(
                asm.from_words(kind(dtype), list(part)) for part in (words[:middle], words[middle:])
            )
            for words in zip(*planes)
        ]

    def map(self, value: int, instr: Instr) -> None:
        """An element-wise op."""
        layout = any(self.layouts.get(arg, LANES) for arg in instr.args)
        operands, compute = self._rule(instr)

        def block(j: int) -> Block:
            count = 4 if layout else -(-min(TILE, instr.length - TILE * j) // 2)
            columns = [self.block(operand, layout, j)[:count] for operand in operands]
            return [compute(*pairs) for pairs in zip(*columns)]

        if instr.op in elementwise.PAIRED_MASKS and self.instrs[instr.args[0]].dtype is HALF:
            self.layouts[value], self.loaders[value] = layout, block  # A select will not need it.
        else:
            self.define(value, layout, list(map(block, range(blocks_in(instr.length)))))

    def _rule(self, instr: Instr) -> tuple[tuple[int, ...], Callable[..., Pair]]:
        """The operands of an op, and the function that computes it on a pair of each."""
        asm, op, dtype, first = self.asm, instr.op, instr.dtype, self.instrs[instr.args[0]]
        if op is Op.BROADCAST:
            return instr.args, lambda pair: pair
        if dtype is HALF and op in elementwise.PAIRED:
            name = elementwise.PAIRED[op]
            return instr.args, lambda *pairs: (asm.make("b32", name, *(p[0] for p in pairs)),)
        if (
            (op, dtype) == (Op.SELECT, HALF)
            and first.op in elementwise.PAIRED_MASKS
            and self.instrs[first.args[0]].dtype is HALF
        ):
            # Comparing again, to a mask of bits, spares splitting the pairs and joining them.
            def blend(left: Pair, right: Pair, a: Pair, b: Pair) -> Pair:
                mask = asm.make("b32", elementwise.PAIRED_MASKS[first.op], *left, *right)
                return (asm.make("b32", "lop3.b32", mask, *a, *b, _SELECT_BITS),)

            return (*first.args, *instr.args[1:]), blend

        def one_by_one(*pairs: Pair) -> Pair:
            columns = zip(*map(self.halves, pairs))
            results = (elementwise.emit(self.context, instr, args) for args in columns)
            return self.pair(dtype, *results)

        return instr.args, one_by_one

    def alias(self, value: int, source: int) -> None:
        layout = self.layouts[value] = self.layouts[source]
        if self.instrs[value].op is not Op.PIN:  # `block` sees through a pin.
            self.define(value, layout, self.blocks(source, layout))

    def _registers(self, value: int, layout: bool) -> list[str]:
        return [
            register for block in self.blocks(value, layout) for pair in block for register in pair
        ]

    def define_copy(self, value: int, source: int) -> None:
        """Give a region's parameter registers of its own."""
        layout = self.context.resources.tensor_cores and self.instrs[value].dtype is HALF
        blocks = self.blocks(source, layout)
        self.define(value, layout, [[tuple(map(self.asm.copy, p)) for p in b] for b in blocks])

    def read_for(self, param: int, value: int) -> list[str]:
        """A vector's registers, in the form in which they `overwrite` a parameter."""
        return self._registers(value, self.layouts[param])

    def overwrite(self, param: int, registers: list[str]) -> None:
        for target, source in zip(self._registers(param, self.layouts[param]), registers):
            self.asm.assign(target, source)
