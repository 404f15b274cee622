"""Fitting a kernel to the device: the block's size, and what goes where in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.backends.cuda.assembly import WARP
from jitcore.backends.cuda.targets import Target
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import TILE, Matrix, Op
from jitcore.ir.placement import ROOT, Placement

BLOCK_BYTES = WARP * TILE * 2
"""Eight Float16 elements of each lane of a warp."""

_EARLY_REGISTERS = 24
_RESERVE = 1024 + 128  # Shared memory for reductions, and for agreeing on a UNIT.


def blocks_in(length: int) -> int:
    return -(-length // TILE)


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


@dataclass
class Resources:
    """Each warp has an *arena* of shared memory. Its first block serves changes of layout, and the
    rest holds the operands of outer products."""

    threads: int = 256
    lanes_per_thread: int = 1
    lane_per_block: bool = False
    paired: bool = False  # Two blocks share a processor: one's products hide the other's loads.
    tensor_cores: bool = False
    staged: list[Weights] = field(default_factory=list)  # The others stay in global memory.
    sums: list[int] = field(default_factory=list)  # The OUTERs that run on tensor cores.
    arena_bytes: int = 0
    # Offsets in the arena: of vectors that wait there from their definition on, and of those
    # that are put there for one outer product, by (OUTER, vector).
    residents: dict[int, int] = field(default_factory=dict)
    visitors: dict[tuple[int, int], int] = field(default_factory=dict)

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


def _root_positions(kernel: Kernel, placement: Placement) -> list[int]:
    """For each value, the instruction of the root block in which it is computed."""
    regions = {kernel.instrs[value].args[0]: value for value in kernel.find(Op.REGION)}
    return [
        regions[placement.ancestry(scope)[-1]] if scope >= 0 else value
        for value, scope in enumerate(placement.scopes)
    ]


def _last_uses(kernel: Kernel, positions: list[int]) -> dict[int, int]:
    last: dict[int, int] = {}
    for value in reversed(range(len(kernel.instrs))):
        instr = kernel.instrs[value]
        # A select repeats its comparison, and a pin is the value itself.
        lasting = instr.op.comparison or instr.op is Op.PIN
        end = max(positions[value], last.get(value, 0) if lasting else 0)
        for arg in instr.args:
            last[arg] = max(last.get(arg, 0), end)
    return last


def _fill_arena(kernel: Kernel, placement: Placement, plan: Resources, waiting: bool) -> None:
    """Give each operand of an outer product a place for as long as it is needed."""
    positions = _root_positions(kernel, placement)
    last = _last_uses(kernel, positions)
    # A stay begins and ends at (position in the root block, outer product within it).
    stays: dict[int | tuple[int, int], tuple[tuple[int, int], tuple[int, int], int]] = {}
    for outer in plan.sums:
        _, _, a, b, *_, mask = kernel.instrs[outer].args
        for vector in a, b:
            # Parking zeroes the lanes that are masked off, so they must be of no further use.
            whole = kernel.instrs[mask].op is Op.ACTIVE and placement.scopes[vector] == ROOT
            if waiting and whole:
                stays[vector] = (vector, 0), (last[vector], len(positions)), vector
            else:
                stays[outer, vector] = (positions[outer], outer), (positions[outer], outer), vector
    taken: list[tuple[int, int, tuple[int, int]]] = []
    plan.arena_bytes = BLOCK_BYTES
    for key, (start, end, vector) in sorted(stays.items(), key=lambda item: item[1]):
        taken = [stay for stay in taken if stay[2] >= start]
        size, offset = blocks_in(kernel.instrs[vector].length) * BLOCK_BYTES, BLOCK_BYTES
        for low, high, _ in sorted(taken):
            if offset + size > low:
                offset = max(offset, high)
        taken.append((offset, offset + size, end))
        plan.arena_bytes = max(plan.arena_bytes, offset + size)
        if isinstance(key, int):
            plan.residents[key] = offset
        else:
            plan.visitors[key] = offset


def _plans(kernel: Kernel, placement: Placement, sums: list[int]) -> Iterator[Resources]:
    """Ways to run a kernel, fastest first."""
    choices = [(256, True), (128, True), (256, False), (128, False), (64, False), (32, False)]
    for threads, waiting in choices:
        plan = Resources(threads, tensor_cores=True, sums=sums)
        _fill_arena(kernel, placement, plan, waiting)
        yield plan


def allot(kernel: Kernel, placement: Placement, target: Target, lanes: int) -> Resources:
    """Shrink the block until everything fits, and else leave weights in global memory."""
    products = [
        v for v, instr in enumerate(kernel.instrs) if on_tensor_cores(target, kernel, instr)
    ]
    for tile in kernel.find(Op.MATMUL):
        return Resources(lane_per_block=True, paired=kernel.instrs[tile].dtype.bits < 64)
    if not products:
        return Resources(lanes_per_thread=lanes)
    readers = [kernel.instrs[value] for value in (*kernel.find(Op.VECTOR), *products)]
    halves = [i for i in readers if i.op is not Op.OUTER and i.dtype is VarType.Float16]
    weights = list(dict.fromkeys(map(Weights.of, halves)))
    plans = list(
        _plans(kernel, placement, [v for v in products if kernel.instrs[v].op is Op.OUTER])
    )

    def room(plan: Resources) -> int:
        return target.shared_bytes - plan.warps * plan.arena_bytes - _RESERVE

    needed = sum(each.nbytes for each in weights)
    roomy = [plan for plan in plans if plan.threads >= 128 and room(plan) >= needed]
    plan = roomy[0] if roomy else next(plan for plan in plans if room(plan) >= 0)
    plan.paired = not plan.sums and max(instr.length for instr in kernel.instrs) <= 64
    left = room(plan)
    for each in weights:
        if each.nbytes <= left:
            plan.staged.append(each)
            left -= each.nbytes
    return plan
