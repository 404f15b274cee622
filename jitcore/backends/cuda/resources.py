"""Fitting a kernel to the device: the block's size, and what goes where in shared memory."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.backends.cuda import arenas
from jitcore.backends.cuda.arenas import ALIASES, BLOCK_BYTES, Arena, Lifetimes, Stay
from jitcore.backends.cuda.assembly import WARP
from jitcore.backends.cuda.neighbours import reach
from jitcore.backends.cuda.panels import Panel, blocks_in, panels
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import TILE, Matrix, Op, Vote
from jitcore.ir.placement import ROOT, Placement
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import private_candidates

_CACHED_BYTES = 16 << 20  # A gradient beyond this pushes its table out of the cache.
_EARLY_REGISTERS = 24
_VECTOR_REGISTERS = 224  # Of a thread, for vectors and for sums of their outer products.
_SUM_REGISTERS, _PAIRED_SUM_REGISTERS = range(16, 129), 32
_BLOCKS = [
    *((threads, stay) for stay in Stay for threads in (256, 128)),
    *((threads, Stay.BRIEFLY) for threads in (64, 32)),
]
"""Ways to run a kernel on tensor cores, the fastest first."""
RESERVE = 1024  # Shared memory for reductions, and for agreeing on a UNIT.


def on_tensor_cores(target: Target, kernel: Kernel, instr: Instr) -> bool:
    """Whether an instruction is a Float16 product that tensor cores compute."""
    if instr.op not in (Op.MATVEC, Op.OUTER) or target.sm < 75:
        return False
    if instr.op is Op.OUTER:
        parked = sum(map(blocks_in, instr.attr.shape)) * BLOCK_BYTES
        if 2 * parked > target.shared_bytes:
            return False
    factors = instr.args[2 : 4 if instr.op is Op.OUTER else 3]
    return all(kernel.instrs[factor].dtype is VarType.Float16 for factor in factors)


def uses_tensor_cores(target: Target, kernel: Kernel) -> bool:
    return any(on_tensor_cores(target, kernel, instr) for instr in kernel.instrs)


def is_converged(kernel: Kernel, scope: int) -> bool:
    """Whether all threads of a block come through a scope together."""
    return scope == ROOT or kernel.instrs[scope].attr is Vote.BLOCK


def lanes_per_thread(kernel: Kernel) -> int:
    """Short straight kernels are bound by memory, and need several loads in flight per thread."""
    if kernel.loops() or any(i.length or i.op is Op.LOCAL for i in kernel.instrs):
        return 1
    size = sum(20 if i.op.elementwise and not i.op.exact else 1 for i in kernel.instrs)
    if size <= 16 and kernel.find(Op.SCAN):
        return 16  # A block's wait for its predecessors is then shared by many lanes.
    return 4 if size <= 160 else 2 if size <= 250 else 1


class Weights(NamedTuple):
    """A matrix or a bias that products read. A matrix and its transpose are the same Weights."""

    memory: int
    offset: int
    matrix: Matrix
    is_vector: bool

    @staticmethod
    def of(instr: Instr) -> Weights:
        if instr.op is Op.VECTOR:
            return Weights(instr.args[0], instr.args[1], instr.attr, True)
        matrix = instr.attr.matrix
        stored = matrix.transposed() if matrix.rows.step < matrix.cols.step else matrix
        return Weights(instr.args[0], instr.args[1], stored, False)

    @property
    def tiles(self) -> tuple[int, int]:
        """Down and across, in shared memory. One step of a product takes two."""
        rows, cols = (blocks_in(size) for size in self.matrix.shape)
        return rows + rows % 2, cols + cols % 2

    @property
    def nbytes(self) -> int:
        rows, cols = self.tiles
        return -(-rows // TILE) * 128 if self.is_vector else rows * cols * 128


class Sum(NamedTuple):
    """A part of a matrix that outer products add to."""

    memory: int
    offset: int
    aligned: bool
    panel: Panel


@dataclass
class Resources:
    threads: int = 256
    lanes_per_thread: int = 1
    lane_per_block: bool = False
    paired: bool = False  # Two blocks share a processor: one's products hide the other's loads.
    postponed: list[int] = field(default_factory=list)  # REGIONs. See `postponing.py`.
    tensor_cores: bool = False
    staged: list[Weights] = field(default_factory=list)  # The others stay in global memory.
    stage_bytes: int = 0  # For one of those at a time.
    sums: list[int] = field(default_factory=list)  # The OUTERs that run on tensor cores.
    arena: Arena = arenas.NO_ARENA
    spilled: set[int] = field(default_factory=set)  # Vectors that wait in local memory.
    lasting: list[Sum] = field(default_factory=list)  # These stay in registers to the end.
    flushes: bool = False  # Whether there are others, which go to memory after every round.

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def early_loads(self) -> int:
        """How many arrays a round starts to load before it computes anything."""
        return _EARLY_REGISTERS // self.lanes_per_thread

    @property
    def round(self) -> int:
        """The lanes that a block computes at once."""
        return 1 if self.lane_per_block else self.threads * self.lanes_per_thread


def _fill_registers(kernel: Kernel, target: Target, plan: Resources) -> None:
    """A product needs three vectors. Sums get the rest, and then the operands that have to wait."""
    instrs, origins = kernel.instrs, kernel.origins()
    left = _VECTOR_REGISTERS - 3 * max(instr.length for instr in instrs) // 2
    budget = left = min(max(left, _SUM_REGISTERS[0]), _SUM_REGISTERS[-1])
    for value in plan.sums:
        *_, matrix, (_, offset, *_) = instrs[value]
        for panel in panels(matrix, plan.warps, target.wgmma):
            key = Sum(origins[value], offset, matrix.aligned, panel)
            if key not in plan.lasting and panel.registers <= left:
                left -= panel.registers
                plan.lasting.append(key)
            plan.flushes |= key not in plan.lasting
    products = kernel.find(Op.MATVEC)
    waiting = {
        vector
        for outer, vector in plan.arena.arrivals
        if instrs[vector].op not in ALIASES
        and vector not in plan.arena.residents
        and bisect.bisect(products, outer) - bisect.bisect(products, vector) > 1
    }
    if sum(instrs[vector].length // 2 for vector in waiting) > left + budget // 4:
        plan.spilled = waiting


def _is_lean(kernel: Kernel, placement: Placement, lives: Lifetimes, plan: Resources) -> bool:
    """Whether half of the registers will do: vectors are short, and few wait during a product."""
    products = [lives.times[v] for v in kernel.find(Op.MATVEC) if placement.scopes[v] == ROOT]
    held = [
        (lives.times[value], lives.ends.get(value, 0), instr.length)
        for value, instr in enumerate(kernel.instrs)
        if instr.length and instr.op is not Op.VECTOR and value not in plan.arena.residents
    ]
    waiting = (sum(length for start, end, length in held if start < p < end) for p in products)
    return max(*waiting, *(instr.length for instr in kernel.instrs)) <= 64


def _to_postpone(kernel: Kernel, placement: Placement) -> list[int]:
    """The rolled loops that only add to memory, if together they cover more than a cache holds."""
    found, largest, origins = [], 0, kernel.origins()
    for value in kernel.find(Op.REGION):
        scope, _, params, _, tokens = Region.of(kernel.instrs[value])
        block = placement.blocks[scope]
        if (
            kernel.is_rolled(scope)
            and (placement.scopes[value], len(params)) == (ROOT, 1)
            and not any(kernel.instrs[each].op in (Op.GATHER, Op.REGION) for each in block)
            and all(origins[token] in private_candidates(kernel, set()) for token in tokens)
        ):
            found.append(value)
            largest = max(largest, reach(kernel, block))
    return found if largest > _CACHED_BYTES else []


def allot(kernel: Kernel, placement: Placement, target: Target, lanes: int) -> Resources:
    """Shrink the block until everything fits, and else leave weights in global memory."""
    products = [instr for instr in kernel.instrs if on_tensor_cores(target, kernel, instr)]
    if not products:
        return Resources(lanes_per_thread=lanes)
    readers = [*(kernel.instrs[value] for value in kernel.find(Op.VECTOR)), *products]
    halves = [i for i in readers if i.op is not Op.OUTER and i.dtype is VarType.Float16]
    weights = list(dict.fromkeys(map(Weights.of, halves)))
    needed, postponed = sum(each.nbytes for each in weights), _to_postpone(kernel, placement)
    sums = [v for v in kernel.find(Op.OUTER) if on_tensor_cores(target, kernel, kernel.instrs[v])]
    lives = Lifetimes(kernel, placement)
    filled = {stay: arenas.fill(kernel, placement, lives, sums, stay) for stay in Stay}
    plans = [Resources(n, tensor_cores=True, sums=sums, arena=filled[stay]) for n, stay in _BLOCKS]
    for plan in plans:
        _fill_registers(kernel, target, plan)

    def room(plan: Resources, blocks: int = 1) -> int:
        return target.shared_bytes // blocks - plan.warps * plan.arena.nbytes - RESERVE

    def fits_twice(plan: Resources, registers: int) -> bool:
        """Two blocks would each go at their own pace, which spoils the order of postponed loops."""
        plain = all(kernel.is_rolled(region.scope) for region in kernel.regions())
        few = sum(each.panel.registers for each in plan.lasting) <= registers and not plan.flushes
        return plain and few and not postponed and room(plan, 2) >= needed

    def streams(value: int) -> bool:
        instr, scope = kernel.instrs[value], placement.scopes[value]
        return on_tensor_cores(target, kernel, instr) and is_converged(kernel, scope)

    streamed = [Weights.of(kernel.instrs[v]).nbytes for v in kernel.find(Op.MATVEC) if streams(v)]
    least = max(streamed, default=0) if len(streamed) == len(kernel.find(Op.MATVEC)) else needed
    wishes = (256, needed), (256, least), (128, needed), (128, least), (0, 0)
    plan = next(p for n, nbytes in wishes for p in plans if p.threads >= n and room(p) >= nbytes)
    if not plan.sums or fits_twice(plan, _PAIRED_SUM_REGISTERS):
        plan.paired = _is_lean(kernel, placement, lives, plan)
    elif plan is plans[0] and fits_twice(plans[1], _SUM_REGISTERS[-1]):
        plan = plans[1]
    plan.postponed, left = postponed, room(plan)
    if left < needed:
        plan.stage_bytes = max((size for size in streamed if size <= left), default=0)
        left -= plan.stage_bytes
    for each in weights:
        if each.nbytes <= left:
            plan.staged.append(each)
            left -= each.nbytes
    return plan
