"""Choosing the tiles of a MATMUL, by an estimate of the time that each choice takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import LINE, Form, Problem, Tiling
from jitcore.ir.ops import TILE
from jitcore.lowering.gpu.target import Target

STRIP = 2 * TILE
"""The rows of one matrix instruction, in each warp."""


class Size(NamedTuple):
    """A kind of tile, with the nanoseconds that it costs a busy processor of an H200."""

    rows: int
    cols: int
    blocks: int
    step: int  # For each 128 bytes along k.
    fixed: int


BY_WARPS = [
    Size(64, 64, 3, 800, 480),
    Size(128, 64, 2, 1250, 1100),
    Size(32, 32, 5, 355, 200),
    Size(128, 32, 3, 850, 600),
    Size(32, 128, 3, 850, 600),
    Size(128, 16, 3, 590, 450),
    Size(16, 128, 3, 590, 450),
]
"""With the times of split Float32. Small jobs all take the first, and so share one kernel."""

BY_WARPGROUPS = [
    Size(64, 64, 3, 155, 500),
    Size(64, 128, 2, 250, 800),
    Size(128, 192, 1, 525, 1550),
    Size(128, 256, 1, 690, 1900),
]

_UNSPLIT = 0.4  # The share of a step that is left where no factor is split.
_SMALL = 8000  # The host takes longer than this to launch anything.
_MERGE = 3000  # For parts to meet at a node of their tree, and 1 more for every 64 bytes of them.
_ROUNDS = 8  # After so many rounds, idle processors in the last one matter little.
_REDUCTION, _TERMS = 20_000, 2.3  # The time to start a reduction, and a processor's terms in 1 ns.


def room_for(target: Target, blocks: int) -> int:
    """The shared memory that each of so many blocks on one processor can have."""
    reserved = 1024 * (target.sm >= 80)
    return (target.shared_bytes + reserved) // blocks - reserved


def sizes_for(dtype: VarType, target: Target) -> list[Size]:
    """The sizes of `BY_WARPS` that spill no register."""
    is_limited = dtype.bits == 64 and not (dtype.is_float and target.sm == 90)
    return [size for size in BY_WARPS if not is_limited or size.rows * size.cols <= 64 * 64]


def form_of(size: Size, problem: Problem, target: Target, bulk: bool) -> Form:
    """The form of the kernel for a size of tile. Fewer blocks share a processor if they would lack
    registers, or room for two stages."""
    rows, cols, blocks, *_ = size
    blocks = 2 if problem.dtype.bits == 64 else blocks
    shortest = (0 if along else LINE // problem.dtype.itemsize for along in problem.along_k)
    stage = LINE * sum(map(max, (rows, cols), shortest))
    while blocks > 1 and room_for(target, blocks) < 2 * stage:
        blocks -= 1
    warps = rows // STRIP if bulk else 4
    return Form(rows, cols, problem.along_k, problem.approximate, blocks, warps, bulk)


def fastest(problem: Problem, target: Target, processors: int) -> Tiling:
    """The tiling of a problem with the least estimated time."""
    kinds = [(size, False) for size in sizes_for(problem.dtype, target)]
    depth = max(k for *_, k in problem.shapes)
    has_groups = target.bulk_copies and (problem.dtype.is_half or problem.approximate)
    # `wgmma` cannot transpose TF32.
    fits = problem.steps and depth and (problem.dtype.is_half or all(problem.along_k))
    if has_groups and fits:
        kinds += [(size, True) for size in BY_WARPGROUPS]
    options = [
        option
        for size, bulk in kinds
        for option in _cuts(size, form_of(size, problem, target, bulk), problem, processors)
    ]
    time, best = min(options, key=lambda option: max(option[0], _SMALL))
    terms = sum(map(math.prod, problem.shapes))
    wasteful = _REDUCTION + terms / _TERMS / processors < time
    return best._replace(wasteful=wasteful, repack=has_groups and not fits and problem.is_large)


def _cuts(
    size: Size, form: Form, problem: Problem, processors: int
) -> Iterator[tuple[float, Tiling]]:
    """The ways to cut the tiles of the last round into parts, with the times of the whole job."""
    dtype, depth = problem.dtype, max(k for *_, k in problem.shapes)
    is_light = not form.bulk and (dtype.is_half or form.approximate)
    summing = math.ceil(depth * dtype.itemsize / LINE) * size.step * (_UNSPLIT if is_light else 1)
    rounds, rest = divmod(problem.tiles(size.rows, size.cols), slots := processors * form.blocks)
    may_cut = rest and rounds < _ROUNDS and len(problem.shapes) == 1
    most = max(min(slots // rest, depth // 128), 1) if may_cut else 1
    for parts in sorted({min(wanted, most) for wanted in (1, 2, 4, 8, most)}):
        # A block that has a processor to itself is faster, but not by the full factor.
        last = 0.6 * math.ceil(rest * parts / processors) + 0.4 * form.blocks * bool(rest)
        time = rounds * form.blocks * (size.fixed + summing) + last * (size.fixed + summing / parts)
        merging = _MERGE + min(parts, 8) * size.rows * size.cols * dtype.wide.itemsize / 64
        time += math.ceil(math.log2(parts) / 3) * merging
        yield time, Tiling(form, size.rows, size.cols, rest * (parts > 1), parts)
