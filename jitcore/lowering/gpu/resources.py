"""A block's size, and what it keeps in registers and in shared memory. `fitting.py` chooses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import TILE, Matrix, Op, Vote
from jitcore.ir.placement import ROOT
from jitcore.lowering.code import Index
from jitcore.lowering.gpu import arenas, mma
from jitcore.lowering.gpu.arenas import Arena
from jitcore.lowering.gpu.panels import Panel, blocks_in
from jitcore.lowering.gpu.target import WARP, Target

_EARLY_REGISTERS = 24
VECTOR_BYTES = 256  # The most that a vector in registers has.
RESERVE = 1024  # Shared memory for reductions, and for agreeing on a UNIT.


def is_converged(kernel: Kernel, scope: int) -> bool:
    """Whether all threads of a block come through a scope together."""
    return scope == ROOT or kernel.instrs[scope].attr is Vote.BLOCK


class Weights(NamedTuple):
    """A matrix or a bias that products read. A matrix and its transpose are the same Weights."""

    memory: int
    offset: int
    dtype: VarType
    matrix: Matrix
    is_vector: bool

    @staticmethod
    def of(instr: Instr) -> Weights:
        """The weights that a MATVEC or a VECTOR reads."""
        if instr.op is Op.VECTOR:
            return Weights(instr.args[0], instr.args[1], instr.dtype, instr.attr, True)
        matrix = instr.attr.matrix
        stored = matrix.transposed() if matrix.rows.step < matrix.cols.step else matrix
        return Weights(instr.args[0], instr.args[1], instr.dtype, stored, False)

    @property
    def tiles(self) -> tuple[int, int]:
        """The number of tiles down and across in shared memory. Both are even, since one step of a
        product takes two."""
        rows, cols = (blocks_in(size) for size in self.matrix.shape)
        return rows + rows % 2, cols + cols % 2

    @property
    def nbytes(self) -> int:
        rows, cols = self.tiles
        count = rows * TILE if self.is_vector else rows * cols * TILE**2
        return -(-count * self.dtype.itemsize // 128) * 128

    @staticmethod
    def bytes_per_block(product: Instr) -> int:
        """The bytes of the tiles that make one block of a MATVEC's result."""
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
    """How a kernel uses its block: the number of threads, and where vectors and weights lie."""

    threads: int = 256
    lanes_per_thread: int = 1
    paired: bool = False  # Two blocks share a processor: one's products hide the other's loads.
    postponed: list[int] = field(default_factory=list)  # REGIONs. See `postponing.py`.
    products: bool = False
    long: bool = False  # Whether any vector is. See `vectors.py`.
    overlaps: bool = False  # Whether other work goes on while a product is under way.
    chunk_bytes: int = VECTOR_BYTES  # Of the sums of a product, for each lane.
    span: int = 0  # The blocks of an outer product's operand that are in the arena at a time.
    staged: list[Weights] = field(default_factory=list)  # The others stay in global memory.
    stage_bytes: int = 0  # For a chunk of one of those at a time.
    arena: Arena = arenas.NO_ARENA
    spilled: set[int] = field(default_factory=set)  # Vectors that wait in private memory.
    persistent: list[Sum] = field(default_factory=list)  # These stay in registers to the end.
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
