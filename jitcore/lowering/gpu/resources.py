"""Fitting a kernel to the device: the block's size, and what goes where in shared memory."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import TILE, Matrix, Op, Vote
from jitcore.ir.placement import ROOT, Placement
from jitcore.lowering.code import Index
from jitcore.lowering.gpu import arenas, mma
from jitcore.lowering.gpu.arenas import ALIASES, Arena, Stay
from jitcore.lowering.gpu.lifetimes import Lifetimes
from jitcore.lowering.gpu.neighbours import reach
from jitcore.lowering.gpu.panels import Panel, blocks_in, panels
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import private_candidates

_CACHED_BYTES = 16 << 20  # A gradient beyond this pushes its table out of the cache.
_EARLY_REGISTERS = 24
_VECTOR_REGISTERS = 224  # Of a thread, for vectors and for sums of their outer products.
_OPERAND_REGISTERS = 24  # For the tiles that `mma` needs in registers, unlike `wgmma`.
_SUM_REGISTERS, _PAIRED_SUM_REGISTERS = range(16, 129), 32
_CHUNK_BYTES = 256  # Of a vector in registers, and of the sums of a product.
_LONGEST_WITHOUT_TENSOR_CORES = 16
RESERVE = 1024  # Shared memory for reductions, and for agreeing on a UNIT.


def is_converged(kernel: Kernel, scope: int) -> bool:
    """Whether all threads of a block come through a scope together."""
    return scope == ROOT or kernel.instrs[scope].attr is Vote.BLOCK


def chunk_blocks(target: Target, product: Instr) -> int:
    """How many blocks of a MATVEC are summed at once."""
    return _CHUNK_BYTES // TILE // mma.sums(target, product.dtype, product.attr.wide).itemsize


def lanes_per_thread(kernel: Kernel) -> int:
    """Short straight kernels are bound by memory, and need several loads in flight per thread."""
    if kernel.loops() or any(i.length or i.op is Op.LOCAL for i in kernel.instrs):
        return 1
    size = sum(20 if i.op.elementwise and not i.op.exact else 1 for i in kernel.instrs)
    if size <= 16 and kernel.find(Op.SCAN):
        return 16  # A block's wait for its predecessors is then shared by many lanes.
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
    overlaps: bool = False  # Whether other work goes on while a product is under way.
    longest: int = _LONGEST_WITHOUT_TENSOR_CORES  # Of the vectors that are held in registers.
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

    @property
    def early_loads(self) -> int:
        """How many arrays a round starts to load before it computes anything."""
        return _EARLY_REGISTERS // self.lanes_per_thread


def _sums(kernel: Kernel, target: Target, plan: Resources) -> Iterator[Sum | None]:
    """Those of all OUTERs, with None for one that has a long operand."""
    origins = kernel.origins()
    for value in kernel.find(Op.OUTER):
        outer = kernel.instrs[value]
        if max(outer.attr.shape) > plan.longest:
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
    instrs, longest = kernel.instrs, min(max(instr.length for instr in kernel.instrs), plan.longest)
    left = _VECTOR_REGISTERS - 3 * longest * itemsize // 4
    left -= 0 if target.wgmma else _OPERAND_REGISTERS
    budget = left = min(max(left, _SUM_REGISTERS[0]), _SUM_REGISTERS[-1])
    for key in _sums(kernel, target, plan):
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
        if length <= plan.longest and not elsewhere and stop - first >= least:
            for vectors in found[first:stop]:
                vectors.append(value)
    return found


def _most_bytes(kernel: Kernel, groups: list[list[int]]) -> int:
    vectors = ([kernel.instrs[value] for value in group] for group in groups)
    return max((sum(x.length * x.dtype.itemsize for x in group) for group in vectors), default=0)


def _is_lean(kernel: Kernel, lives: Lifetimes, plan: Resources, itemsize: int) -> bool:
    """Whether half of the registers will do: vectors are short, and few wait during a product."""
    longest = max(instr.length for instr in kernel.instrs) * itemsize
    return max(longest, _most_bytes(kernel, _waiting(kernel, lives, plan, 1))) <= _CHUNK_BYTES // 2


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


def allot(
    kernel: Kernel, placement: Placement, lives: Lifetimes, target: Target, lanes: int
) -> Resources:
    """Shrink the block and its slices until everything fits, and else stream weights."""
    instrs, matvecs, outers = kernel.instrs, kernel.find(Op.MATVEC), kernel.find(Op.OUTER)
    dtypes = {instrs[instrs[value].args[2]].dtype for value in matvecs + outers}
    if not dtypes:
        return Resources(lanes_per_thread=lanes)
    itemsize = max(dtype.itemsize for dtype in dtypes)
    longest = whole = _CHUNK_BYTES // itemsize
    if not all(mma.available(target, dtype) for dtype in dtypes):
        longest = _LONGEST_WITHOUT_TENSOR_CORES
    weights = list(dict.fromkeys(Weights.of(instrs[v]) for v in kernel.find(Op.VECTOR) + matvecs))
    needed, postponed = sum(each.nbytes for each in weights), _to_postpone(kernel, placement)
    spans = [whole // TILE >> i for i in range(3)]
    ways = [(spans[0], stay) for stay in Stay] + [(span, Stay.BRIEFLY) for span in spans[1:]]
    filled = [
        (span, arenas.fill(kernel, placement, lives, stay, span, longest)) for span, stay in ways
    ]
    plans = [  # The fastest first.
        Resources(threads, products=True, longest=longest, span=span, arena=arena)
        for span, arena in filled
        for threads in (256, 128)
    ]

    def room(plan: Resources, blocks: int = 1) -> int:
        return target.shared_bytes // blocks - plan.warps * plan.arena.nbytes - RESERVE

    def fits_twice(plan: Resources, registers: int) -> bool:
        """Two blocks would each go at their own pace, which spoils the order of postponed loops."""
        plain = all(kernel.is_rolled(region.scope) for region in kernel.regions())
        few = sum(each.panel.sums for each in plan.lasting) <= registers and not plan.flushes
        return plain and few and not postponed and room(plan, 2) >= needed

    streamed = [instrs[v] for v in matvecs if is_converged(kernel, placement.scopes[v])]
    chunks = [
        Weights.bytes_per_block(x) * min(chunk_blocks(target, x), blocks_in(x.length))
        for x in streamed
    ]
    biases = sum(each.nbytes for each in weights if each.is_vector)
    least = (
        min(max(chunks, default=0) + biases, needed) if len(streamed) == len(matvecs) else needed
    )
    wishes = [(spans[0], n, nbytes) for n in (256, 128) for nbytes in (needed, least)]
    wishes += [(spans[1], 128, least // 2), (0, 0, least // 4), (0, 0, 0)]
    plan = next(
        plan
        for span, threads, nbytes in wishes
        for plan in plans
        if plan.span >= span and plan.threads >= threads and room(plan) >= nbytes
    )
    for candidate in [plan, plans[1]] if plan is plans[0] else [plan]:
        _fill_registers(kernel, lives, target, candidate, itemsize)
    if not outers or fits_twice(plan, _PAIRED_SUM_REGISTERS):
        plan.paired = _is_lean(kernel, lives, plan, itemsize)
    elif plan is plans[0] and fits_twice(plans[1], _SUM_REGISTERS[-1]):
        plan = plans[1]
    together = all(mma.by_warpgroups(target, plan.warps, dtype) for dtype in dtypes)
    plan.overlaps = together and all(instr.length <= longest for instr in instrs)
    plan.postponed, left = postponed, room(plan)
    if left < needed:
        plan.stage_bytes = min(max(chunks, default=0), max(left - biases, 0) // 128 * 128)
        left -= plan.stage_bytes
    for each in weights:
        if each.nbytes <= left:
            plan.staged.append(each)
            left -= each.nbytes
    return plan
