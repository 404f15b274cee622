"""Fitting a kernel to the device: choosing its `Resources` so that registers and memory suffice."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel, Region
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import ROOT, Placement
from jitcore.lowering.gpu import arenas, mma
from jitcore.lowering.gpu.arenas import ALIASES, Keep
from jitcore.lowering.gpu.lifetimes import Lifetimes, cost
from jitcore.lowering.gpu.neighbours import reach
from jitcore.lowering.gpu.panels import blocks_in, panels
from jitcore.lowering.gpu.resources import (
    RESERVE,
    VECTOR_BYTES,
    Resources,
    Sum,
    Weights,
    is_converged,
)
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import private_candidates

_CACHED_BYTES = 16 << 20  # A gradient beyond this pushes its table out of the cache.
_VECTOR_REGISTERS = 224  # Of a thread, for vectors and for sums of their outer products.
_OPERAND_REGISTERS = 24  # For the tiles that `mma` needs in registers, unlike `wgmma`.
_FEWEST_SUM_REGISTERS, _MOST_SUM_REGISTERS, _PAIRED_SUM_REGISTERS = 16, 128, 32
_ALWAYS_SHORT = 16
_CACHED_INSTRUCTIONS = 8000
_TILE_COSTS = {16: 1, 32: 40, 64: 8}  # Instructions for a tile of a matrix, by its elements' bits.
_SYSTEM_BYTES = 1024  # Of shared memory, which the driver takes for each block.


def _factors(kernel: Kernel) -> set[VarType]:
    """The element types of the vectors that a kernel multiplies."""
    return {kernel.instrs[kernel.instrs[x].args[2]].dtype for x in kernel.find(Op.MATVEC, Op.OUTER)}


def longest(kernel: Kernel, target: Target) -> int:
    """The most elements that a vector can have to be held in registers, with unrolled code."""
    dtypes, size = _factors(kernel), 0
    if not dtypes or not all(mma.available(target, dtype) for dtype in dtypes):
        return _ALWAYS_SHORT
    most = VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)
    for instr in kernel.instrs:
        if instr.op is Op.MATVEC and max(shape := instr.attr.matrix.shape) <= most:
            size += math.prod(map(blocks_in, shape)) * _TILE_COSTS[instr.dtype.bits]
        elif instr.op.elementwise and _ALWAYS_SHORT < instr.length <= most:
            size += instr.length * cost(instr) * (3 if instr.dtype.bits == 64 else 1)
    return most if size <= _CACHED_INSTRUCTIONS else _ALWAYS_SHORT


def lanes_per_thread(kernel: Kernel) -> int:
    """How many lanes a thread takes at once. Short straight kernels are bound by memory, and need
    several loads in flight."""
    if kernel.loops() or any(i.length or i.op is Op.LOCAL for i in kernel.instrs):
        return 1
    size = sum(20 if i.op.elementwise and not i.op.exact else 1 for i in kernel.instrs)
    if size <= 32 and kernel.find(Op.SCAN):  # Many lanes share the wait for the blocks before.
        return 8 if kernel.find(Op.STORE) else 16
    return 4 if size <= 160 and len(kernel.find(Op.LOAD)) <= 8 else 2 if size <= 250 else 1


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


class _Fitter:
    """Chooses the resources of a kernel that has matrix products."""

    def __init__(
        self, kernel: Kernel, placement: Placement, lifetimes: Lifetimes, target: Target
    ) -> None:
        self.kernel, self.instrs, self.placement = kernel, kernel.instrs, placement
        self.lifetimes, self.target = lifetimes, target
        self.itemsize = max(dtype.itemsize for dtype in _factors(kernel))
        self.matvecs, self.outers = kernel.find(Op.MATVEC), kernel.find(Op.OUTER)
        self.longest = max(instr.length for instr in self.instrs)
        self.is_long = self.longest > lifetimes.longest
        readers = kernel.find(Op.VECTOR) + self.matvecs
        self.weights = list(dict.fromkeys(Weights.of(self.instrs[value]) for value in readers))
        self.weight_bytes = sum(each.nbytes for each in self.weights)
        self.bias_bytes = sum(each.nbytes for each in self.weights if each.is_vector)
        # Only a block that stays together can stream weights through shared memory.
        self.streamable = [
            self.instrs[x] for x in self.matvecs if is_converged(kernel, placement.scopes[x])
        ]
        self.postponed = _to_postpone(kernel, placement)
        # Two blocks would each go at their own pace, which spoils the order of postponed loops.
        self.may_pair = not self.postponed and all(
            kernel.is_rolled(region.scope) for region in kernel.regions()
        )

    def fit(self) -> Resources:
        """Take the fastest plan that fits in shared memory, and put two blocks on each processor
        if there is room for them."""
        plans = self._plans()
        large, small = plans[:2]  # These differ only in their number of threads.
        plan, blocks = self._first_that_fits(plans), 1
        # With fewer warps, each splits fewer Float32 factors for as many outer products.
        half = replace(small, persistent=[], chunk_bytes=4 * TILE * self.itemsize)
        is_exact = not any(self.instrs[value].attr.approximate for value in self.matvecs)
        splits = self.is_long and self.itemsize == 4 and is_exact and self.outers
        if splits and self.may_pair and self._room(half, 2) >= self._least_bytes(half):
            plan, blocks = half, 2
        for candidate in [plan, small] if plan is large else [plan]:
            self._fill_registers(candidate)
        if not self.outers or self._fits_twice(plan, _PAIRED_SUM_REGISTERS):
            plan.paired = self._needs_half_the_registers(plan)
        elif plan is large and self._fits_twice(small, _MOST_SUM_REGISTERS):
            plan = small
        plan.long = self.is_long
        plan.overlaps = not self.is_long and all(
            mma.by_warpgroups(self.target, plan.warps, dtype) for dtype in _factors(self.kernel)
        )
        self._place_weights(plan, self._room(plan, blocks))
        return plan

    def _plans(self) -> list[Resources]:
        """The ways to size a block and its arenas, the fastest first."""
        whole = VECTOR_BYTES // self.itemsize // TILE
        ways = [(whole, keep) for keep in Keep] + [(whole >> i, Keep.PER_USE) for i in (1, 2)]
        # Each chunk of a long product loads and splits the whole operand, so few are better.
        larger = self.is_long and self.itemsize > 2 and not self.outers
        return [
            Resources(
                threads,
                products=True,
                postponed=self.postponed,
                chunk_bytes=VECTOR_BYTES * (2 if larger else 1),
                span=span,
                arena=arena,
            )
            for span, keep in ways
            for arena in [arenas.fill(self.kernel, self.placement, self.lifetimes, keep, span)]
            for threads in (256, 128)
        ]

    def _first_that_fits(self, plans: list[Resources]) -> Resources:
        """Lower the demands on the span, the threads and the room for weights until one is met."""
        whole, everything, some = plans[0].span, self.weight_bytes, self._least_bytes(plans[0])
        demands = [(whole, threads, x) for threads in (256, 128) for x in (everything, some)]
        demands += [(whole // 2, 128, some // 2), (0, 0, some // 4), (0, 0, 0)]
        return next(
            plan
            for span, threads, nbytes in demands
            for plan in plans
            if plan.span >= span and plan.threads >= threads and self._room(plan) >= nbytes
        )

    def _room(self, plan: Resources, blocks: int = 1) -> int:
        """The shared memory that is left for weights, with so many blocks on a processor."""
        share = (self.target.shared_bytes + _SYSTEM_BYTES) // blocks - _SYSTEM_BYTES
        return share - plan.warps * plan.arena.nbytes - RESERVE

    def _stage_bytes(self, plan: Resources) -> int:
        """The bytes of the weights that make the largest chunk of a product."""
        sizes = [
            min(plan.chunk(self.target, x), blocks_in(x.length)) * Weights.bytes_per_block(x)
            for x in self.streamable
        ]
        return max(sizes, default=0)

    def _least_bytes(self, plan: Resources) -> int:
        """The shared memory without which some product has to read global memory."""
        if len(self.streamable) < len(self.matvecs):
            return self.weight_bytes
        return min(self._stage_bytes(plan) + self.bias_bytes, self.weight_bytes)

    def _fits_twice(self, plan: Resources, registers: int) -> bool:
        """Whether two blocks can each hold all weights, and all sums in so many registers."""
        few = sum(each.panel.sums for each in plan.persistent) <= registers and not plan.flushes
        return self.may_pair and few and self._room(plan, 2) >= self.weight_bytes

    def _place_weights(self, plan: Resources, room: int) -> None:
        """Keep as many weights in shared memory as fit beside a stage for streaming the others."""
        if room < self.weight_bytes:
            beside_biases = max(room - self.bias_bytes, 0) // 128 * 128
            plan.stage_bytes = min(self._stage_bytes(plan), beside_biases)
            room -= plan.stage_bytes
        for each in self.weights:
            if each.nbytes <= room:
                plan.staged.append(each)
                room -= each.nbytes

    def _sums(self, plan: Resources) -> Iterator[Sum | None]:
        """The sums that all OUTERs add to, and None for an OUTER that has a long operand."""
        origins, span = self.kernel.origins(), plan.span
        for value in self.outers:
            outer = self.instrs[value]
            if max(outer.attr.shape) > self.lifetimes.longest:
                yield None
                continue
            together = mma.by_warpgroups(self.target, plan.warps, self.instrs[outer.args[2]].dtype)
            down, across = map(blocks_in, outer.attr.shape)
            for top, left in itertools.product(range(0, down, span), range(0, across, span)):
                shape = min(span, down - top), min(span, across - left)
                for panel in panels(*shape, plan.warps, together):
                    yield Sum.of(origins[value], outer, (top, left), panel)

    def _fill_registers(self, plan: Resources) -> None:
        """Share out a thread's registers. A product needs three vectors, and sums of outer products
        get the rest. Vectors that outlast several products are spilled if they need far more."""
        longest = min(self.longest, self.lifetimes.longest)
        left = _VECTOR_REGISTERS - 3 * longest * self.itemsize // 4
        left -= 0 if self.target.wgmma else _OPERAND_REGISTERS
        budget = left = min(max(left, _FEWEST_SUM_REGISTERS), _MOST_SUM_REGISTERS)
        for key in self._sums(plan):
            if key and key not in plan.persistent:
                registers = key.panel.sums * self.instrs[key.memory].dtype.itemsize // 4
                if registers <= left:
                    left -= registers
                    plan.persistent.append(key)
            plan.flushes |= key not in plan.persistent
        live = self._live_across(plan, 2)
        if self._most_bytes(live) > 4 * left + budget:
            plan.spilled = {x for found in live for x in found if self.instrs[x].op not in ALIASES}

    def _live_across(self, plan: Resources, least: int) -> list[list[int]]:
        """For each product, the vectors in registers that are live across it, and across at least
        so many products in all."""
        lifetimes = self.lifetimes
        products = sorted(lifetimes.times[value] for value in self.matvecs)
        found: list[list[int]] = [[] for _ in products]
        for value, end in lifetimes.ends.items():
            op, _, length, *_ = self.instrs[value]
            elsewhere = value in lifetimes.lazy or value in plan.arena.stored_at or op is Op.VECTOR
            first = bisect.bisect(products, lifetimes.times[value])
            stop = bisect.bisect_left(products, end)
            if length <= lifetimes.longest and not elsewhere and stop - first >= least:
                for vectors in found[first:stop]:
                    vectors.append(value)
        return found

    def _most_bytes(self, groups: list[list[int]]) -> int:
        """The bytes of the largest of these groups of vectors."""
        vectors = ([self.instrs[value] for value in group] for group in groups)
        return max((sum(x.length * x.dtype.itemsize for x in each) for each in vectors), default=0)

    def _needs_half_the_registers(self, plan: Resources) -> bool:
        """Whether vectors are short, and few of them are live across a product."""
        live = self._most_bytes(self._live_across(plan, 1))
        return max(self.longest * self.itemsize, live) <= VECTOR_BYTES // 2


def fit(
    kernel: Kernel, placement: Placement, lifetimes: Lifetimes, target: Target, lanes: int
) -> Resources:
    """The resources of a kernel. Without matrix products, each thread takes so many `lanes`."""
    if not _factors(kernel):
        return Resources(lanes_per_thread=lanes)
    return _Fitter(kernel, placement, lifetimes, target).fit()
