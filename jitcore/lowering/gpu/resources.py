"""Fitting a kernel to the device: the block's size, and what goes where in shared memory."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import TILE, Matrix, Op, Vote
from jitcore.ir.placement import ROOT, Placement
from jitcore.lowering.code import Index
from jitcore.lowering.gpu import arenas, mma
from jitcore.lowering.gpu.arenas import ALIASES, Arena, Stay
from jitcore.lowering.gpu.lifetimes import Lifetimes, cost
from jitcore.lowering.gpu.neighbours import reach
from jitcore.lowering.gpu.panels import Panel, blocks_in, panels
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import private_candidates

_CACHED_BYTES = 16 << 20  # A gradient beyond this pushes its table out of the cache.
_EARLY_REGISTERS = 24
_VECTOR_REGISTERS = 224  # Of a thread, for vectors and for sums of their outer products.
_OPERAND_REGISTERS = 24  # For the tiles that `mma` needs in registers, unlike `wgmma`.
_SUM_REGISTERS, _PAIRED_SUM_REGISTERS = range(16, 129), 32
_VECTOR_BYTES = 256  # Of a vector in registers.
_ALWAYS_SHORT = 16
_CACHED_INSTRUCTIONS = 8000
_TILE_COSTS = {16: 1, 32: 40, 64: 8}  # Instructions for a tile of a matrix, by its elements' bits.
_SYSTEM_BYTES = 1024  # Of shared memory, which the driver takes for each block.
RESERVE = 1024  # Shared memory for reductions, and for agreeing on a UNIT.


def is_converged(kernel: Kernel, scope: int) -> bool:
    """Whether all threads of a block come through a scope together."""
    return scope == ROOT or kernel.instrs[scope].attr is Vote.BLOCK


def _factors(kernel: Kernel) -> set[VarType]:
    return {kernel.instrs[kernel.instrs[x].args[2]].dtype for x in kernel.find(Op.MATVEC, Op.OUTER)}


def longest(kernel: Kernel, target: Target) -> int:
    """The most elements of a vector that is held in registers, and whose code is unrolled."""
    dtypes, size = _factors(kernel), 0
    if not dtypes or not all(mma.available(target, dtype) for dtype in dtypes):
        return _ALWAYS_SHORT
    most = _VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)
    for instr in kernel.instrs:
        if instr.op is Op.MATVEC and max(shape := instr.attr.matrix.shape) <= most:
            size += math.prod(map(blocks_in, shape)) * _TILE_COSTS[instr.dtype.bits]
        elif instr.op.elementwise and _ALWAYS_SHORT < instr.length <= most:
            size += instr.length * cost(instr) * (3 if instr.dtype.bits == 64 else 1)
    return most if size <= _CACHED_INSTRUCTIONS else _ALWAYS_SHORT


def lanes_per_thread(kernel: Kernel) -> int:
    """Short straight kernels are bound by memory, and need several loads in flight per thread."""
    if kernel.loops() or any(i.length or i.op is Op.LOCAL for i in kernel.instrs):
        return 1
    size = sum(20 if i.op.elementwise and not i.op.exact else 1 for i in kernel.instrs)
    if size <= 32 and kernel.find(Op.SCAN):  # Many lanes share the wait for the blocks before.
        return 8 if kernel.find(Op.STORE) else 16
    return 4 if size <= 160 and len(kernel.find(Op.LOAD)) <= 8 else 2 if size <= 250 else 1


class Weights(NamedTuple):
    """A matrix or a bias that products read. A matrix and its transpose are the same Weights."""

    memory: int
    offset: int
    dtype: VarType
    matrix: Matrix
    is_vector: bool

    @staticmethod
    def of(instr: Instr) -> Weights:
        if instr.op is Op.VECTOR:
            return Weights(instr.args[0], instr.args[1], instr.dtype, instr.attr, True)
        matrix = instr.attr.matrix
        stored = matrix.transposed() if matrix.rows.step < matrix.cols.step else matrix
        return Weights(instr.args[0], instr.args[1], instr.dtype, stored, False)

    @property
    def tiles(self) -> tuple[int, int]:
        """Down and across, in shared memory. One step of a product takes two."""
        rows, cols = (blocks_in(size) for size in self.matrix.shape)
        return rows + rows % 2, cols + cols % 2

    @property
    def nbytes(self) -> int:
        rows, cols = self.tiles
        count = rows * TILE if self.is_vector else rows * cols * TILE**2
        return -(-count * self.dtype.itemsize // 128) * 128

    @staticmethod
    def bytes_per_block(product: Instr) -> int:
        """Of the tiles that make one block of a MATVEC's result."""
        depth = blocks_in(product.attr.matrix.cols.size)
        return (depth + depth % 2) * TILE**2 * product.dtype.itemsize


class Sum(NamedTuple):
    """A part of a matrix that outer products add to: a panel of the blocks from a corner on."""

    memory: int
    offset: int
    matrix: Matrix
    corner: tuple[Index, Index]
    panel: Panel
    scaled: bool

    @staticmethod
    def of(memory: int, outer: Instr, corner: tuple[Index, Index], panel: Panel) -> Sum:
        matrix, (top, left) = outer.attr, corner
        matrix, corner = (matrix.transposed(), (left, top)) if panel.swapped else (matrix, corner)
        return Sum(memory, outer.args[1], matrix, corner, panel, len(outer.args) > 5)


@dataclass
class Resources:
    threads: int = 256
    lanes_per_thread: int = 1
    paired: bool = False  # Two blocks share a processor: one's products hide the other's loads.
    postponed: list[int] = field(default_factory=list)  # REGIONs. See `postponing.py`.
    products: bool = False
    long: bool = False  # Whether any vector is. See `vectors.py`.
    overlaps: bool = False  # Whether other work goes on while a product is under way.
    chunk_bytes: int = _VECTOR_BYTES  # Of the sums of a product, for each lane.
    span: int = 0  # The blocks of an outer product's operand that are parked at a time.
    staged: list[Weights] = field(default_factory=list)  # The others stay in global memory.
    stage_bytes: int = 0  # For a chunk of one of those at a time.
    arena: Arena = arenas.NO_ARENA
    spilled: set[int] = field(default_factory=set)  # Vectors that wait in private memory.
    lasting: list[Sum] = field(default_factory=list)  # These stay in registers to the end.
    flushes: bool = False  # Whether there are others, which go to memory after every round.

    @property
    def warps(self) -> int:
        return self.threads // WARP

    def chunk(self, target: Target, product: Instr) -> int:
        """How many blocks of a MATVEC are summed at once."""
        sums = mma.sums(target, product.dtype, product.attr.wide)
        return self.chunk_bytes // TILE // sums.itemsize

    @property
    def early_loads(self) -> int:
        """How many arrays a round starts to load before it computes anything."""
        return _EARLY_REGISTERS // self.lanes_per_thread


def _sums(
    kernel: Kernel, lives: Lifetimes, target: Target, plan: Resources
) -> Iterator[Sum | None]:
    """Those of all OUTERs, with None for one that has a long operand."""
    origins = kernel.origins()
    for value in kernel.find(Op.OUTER):
        outer = kernel.instrs[value]
        if max(outer.attr.shape) > lives.longest:
            yield None
            continue
        together = mma.by_warpgroups(target, plan.warps, kernel.instrs[outer.args[2]].dtype)
        (down, across), span = map(blocks_in, outer.attr.shape), plan.span
        for top, left in itertools.product(range(0, down, span), range(0, across, span)):
            for panel in panels(
                min(span, down - top), min(span, across - left), plan.warps, together
            ):
                yield Sum.of(origins[value], outer, (top, left), panel)


def _fill_registers(
    kernel: Kernel, lives: Lifetimes, target: Target, plan: Resources, itemsize: int
) -> None:
    """A product needs three vectors. Sums get the rest, and then the operands that have to wait."""
    instrs, longest = (
        kernel.instrs,
        min(max(instr.length for instr in kernel.instrs), lives.longest),
    )
    left = _VECTOR_REGISTERS - 3 * longest * itemsize // 4
    left -= 0 if target.wgmma else _OPERAND_REGISTERS
    budget = left = min(max(left, _SUM_REGISTERS[0]), _SUM_REGISTERS[-1])
    for key in _sums(kernel, lives, target, plan):
        if key and key not in plan.lasting:
            registers = key.panel.sums * instrs[key.memory].dtype.itemsize // 4
            if registers <= left:
                left -= registers
                plan.lasting.append(key)
        plan.flushes |= key not in plan.lasting
    waiting = _waiting(kernel, lives, plan, 2)
    if _most_bytes(kernel, waiting) > 4 * left + budget:
        plan.spilled = {x for found in waiting for x in found if instrs[x].op not in ALIASES}


def _waiting(kernel: Kernel, lives: Lifetimes, plan: Resources, least: int) -> list[list[int]]:
    """For each product, the vectors in registers that outlast it, and so many products in all."""
    products = sorted(lives.times[value] for value in kernel.find(Op.MATVEC))
    found: list[list[int]] = [[] for _ in products]
    for value, end in lives.ends.items():
        op, _, length, *_ = kernel.instrs[value]
        elsewhere = value in lives.lazy or value in plan.arena.stored_at or op is Op.VECTOR
        first, stop = bisect.bisect(products, lives.times[value]), bisect.bisect_left(products, end)
        if length <= lives.longest and not elsewhere and stop - first >= least:
            for vectors in found[first:stop]:
                vectors.append(value)
    return found


def _most_bytes(kernel: Kernel, groups: list[list[int]]) -> int:
    vectors = ([kernel.instrs[value] for value in group] for group in groups)
    return max((sum(x.length * x.dtype.itemsize for x in group) for group in vectors), default=0)


def _is_lean(kernel: Kernel, lives: Lifetimes, plan: Resources, itemsize: int) -> bool:
    """Whether half of the registers will do: vectors are short, and few wait during a product."""
    longest = max(instr.length for instr in kernel.instrs) * itemsize
    return max(longest, _most_bytes(kernel, _waiting(kernel, lives, plan, 1))) <= _VECTOR_BYTES // 2


def _to_postpone(kernel: Kernel, placement: Placement) -> list[int]:
    """The rolled loops that only add to memory, if together they cover more than a cache holds."""
    found, largest, origins, private = [], 0, kernel.origins(), private_candidates(kernel)
    for value in kernel.find(Op.REGION):
        scope, _, params, _, tokens = Region.of(kernel.instrs[value])
        block = placement.blocks[scope]
        if (
            kernel.is_rolled(scope)
            and (placement.scopes[value], len(params)) == (ROOT, 1)
            and not any(kernel.instrs[each].op in (Op.GATHER, Op.REGION) for each in block)
            and all(origins[token] in private for token in tokens)
        ):
            found.append(value)
            largest = max(largest, reach(kernel, block))
    return found if largest > _CACHED_BYTES else []


def _plans(
    kernel: Kernel, placement: Placement, lives: Lifetimes, itemsize: int
) -> list[Resources]:
    """Ways to size a block and its arenas, the fastest first."""
    whole, postponed = _VECTOR_BYTES // itemsize // TILE, _to_postpone(kernel, placement)
    ways = [(whole, stay) for stay in Stay] + [(whole >> i, Stay.BRIEFLY) for i in (1, 2)]
    return [
        Resources(threads, products=True, postponed=postponed, span=span, arena=arena)
        for span, stay in ways
        for arena in [arenas.fill(kernel, placement, lives, stay, span)]
        for threads in (256, 128)
    ]


def allot(
    kernel: Kernel, placement: Placement, lives: Lifetimes, target: Target, lanes: int
) -> Resources:
    """Shrink the block and its slices until everything fits, and else stream weights."""
    instrs, matvecs, outers = kernel.instrs, kernel.find(Op.MATVEC), kernel.find(Op.OUTER)
    if not (dtypes := _factors(kernel)):
        return Resources(lanes_per_thread=lanes)
    itemsize = max(dtype.itemsize for dtype in dtypes)
    plans = _plans(kernel, placement, lives, itemsize)
    weights = list(dict.fromkeys(Weights.of(instrs[v]) for v in kernel.find(Op.VECTOR) + matvecs))
    needed = sum(each.nbytes for each in weights)
    biases = sum(each.nbytes for each in weights if each.is_vector)
    streamed = [instrs[v] for v in matvecs if is_converged(kernel, placement.scopes[v])]

    def room(plan: Resources, blocks: int = 1) -> int:
        share = (target.shared_bytes + _SYSTEM_BYTES) // blocks - _SYSTEM_BYTES
        return share - plan.warps * plan.arena.nbytes - RESERVE

    def stage(plan: Resources) -> int:
        """The bytes of the weights that make the largest chunk of a product."""
        blocks = [min(plan.chunk(target, x), blocks_in(x.length)) for x in streamed]
        return max(map(operator.mul, blocks, map(Weights.bytes_per_block, streamed)), default=0)

    def least(plan: Resources) -> int:
        return min(stage(plan) + biases, needed) if len(streamed) == len(matvecs) else needed

    def fits_twice(plan: Resources, registers: int) -> bool:
        few = sum(each.panel.sums for each in plan.lasting) <= registers and not plan.flushes
        return may_pair and few and room(plan, 2) >= needed

    # Two blocks would each go at their own pace, which spoils the order of postponed loops.
    may_pair = all(kernel.is_rolled(x.scope) for x in kernel.regions()) and not plans[0].postponed
    is_long = any(instr.length > lives.longest for instr in instrs)
    if is_long and itemsize > 2 and not outers:  # Each chunk loads and splits the whole operand.
        plans = [replace(plan, chunk_bytes=2 * _VECTOR_BYTES) for plan in plans]
    whole, some = plans[0].span, least(plans[0])
    wishes = [(whole, threads, nbytes) for threads in (256, 128) for nbytes in (needed, some)]
    wishes += [(whole // 2, 128, some // 2), (0, 0, some // 4), (0, 0, 0)]
    plan = next(
        plan
        for span, threads, nbytes in wishes
        for plan in plans
        if plan.span >= span and plan.threads >= threads and room(plan) >= nbytes
    )
    # With fewer warps, each splits fewer factors for as many outer products.
    half, blocks = replace(plans[1], lasting=[], chunk_bytes=4 * TILE * itemsize), 1
    splits = itemsize == 4 and not any(instrs[value].attr.approximate for value in matvecs)
    if is_long and splits and outers and may_pair and room(half, 2) >= least(half):
        plan, blocks = half, 2
    for candidate in [plan, plans[1]] if plan is plans[0] else [plan]:
        _fill_registers(kernel, lives, target, candidate, itemsize)
    if not outers or fits_twice(plan, _PAIRED_SUM_REGISTERS):
        plan.paired = _is_lean(kernel, lives, plan, itemsize)
    elif plan is plans[0] and fits_twice(plans[1], _SUM_REGISTERS[-1]):
        plan = plans[1]
    plan.long = is_long
    plan.overlaps = not is_long and all(mma.by_warpgroups(target, plan.warps, x) for x in dtypes)
    if (left := room(plan, blocks)) < needed:
        plan.stage_bytes = min(stage(plan), max(left - biases, 0) // 128 * 128)
        left -= plan.stage_bytes
    for each in weights:
        if each.nbytes <= left:
            plan.staged.append(each)
            left -= each.nbytes
    return plan
