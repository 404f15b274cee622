"""The op table, and the attributes that ops carry.

The same ops make up the trace, the kernel and the lower level. Each row gives the operands, the
kinds of element type that the op accepts, and its traits.
"""

from __future__ import annotations

import functools
from enum import Flag, auto
from typing import NamedTuple

from jitcore.ir.dtypes import Number, Symbol, VarType


class Trait(Flag):
    """What the passes need to know about an op."""

    NONE = 0
    ELEMENTWISE = auto()  # Maps over lanes and vector elements; a scalar operand broadcasts.
    EXACT = auto()  # Every back end gives the same bits, so that the host may fold it.
    COMMUTATIVE = auto()
    COMPARISON = auto()  # Gives Bool.
    MASKED = auto()  # The last operand selects the lanes that take part.
    ORDERED = auto()  # The first operand is a token: it names memory and orders accesses to it.
    UNIQUE = auto()  # Two instances differ even if their operands agree.
    SINK = auto()  # A kernel runs for the sake of these.
    ROUTINE = auto()  # Gets a program of its own. See `kernel.Routine`.
    LOWER = auto()  # Only the lower level has it.


_MAP = Trait.ELEMENTWISE
_EXACT = _MAP | Trait.EXACT
_SYMMETRIC = _EXACT | Trait.COMMUTATIVE
_ACCESS = Trait.MASKED | Trait.ORDERED | Trait.UNIQUE
_PURE = Trait.LOWER
_FRESH = _PURE | Trait.UNIQUE
_EFFECT = _FRESH | Trait.SINK
_ANY, _NUMBERS, _FLOATS, _INTEGERS, _BITS = "biuf", "iuf", "f", "iu", "biu"


class Op(Symbol):
    """What a node of the trace or an instruction of a kernel computes."""

    # Arithmetic, with the meaning that `semantics.py` gives it.
    NEG = "a", _NUMBERS, _EXACT
    ABS = "a", _NUMBERS, _EXACT
    ADD = "a b", _NUMBERS, _SYMMETRIC
    SUB = "a b", _NUMBERS, _EXACT
    MUL = "a b", _NUMBERS, _SYMMETRIC
    DIV = "a b", _FLOATS, _EXACT
    FLOORDIV = "a b", _NUMBERS, _EXACT
    MOD = "a b", _NUMBERS, _EXACT
    QUOTIENT = "a b", _INTEGERS, _EXACT  # Truncates. The passes keep b from 0 and -1.
    FMA = "a b c", _NUMBERS, _MAP
    MIN = "a b", _ANY, _SYMMETRIC  # NaN wins.
    MAX = "a b", _ANY, _SYMMETRIC
    FMIN = "a b", _ANY, _SYMMETRIC  # NaN loses.
    FMAX = "a b", _ANY, _SYMMETRIC
    SQRT = "a", _FLOATS, _EXACT
    FLOOR = "a", _FLOATS, _EXACT
    CEIL = "a", _FLOATS, _EXACT
    ROUND = "a", _FLOATS, _EXACT
    TRUNC = "a", _FLOATS, _EXACT
    COPYSIGN = "a b", _FLOATS, _EXACT

    NOT = "a", _BITS, _EXACT
    AND = "a b", _BITS, _SYMMETRIC
    OR = "a b", _BITS, _SYMMETRIC
    XOR = "a b", _BITS, _SYMMETRIC
    SHL = "a b", _INTEGERS, _EXACT
    SHR = "a b", _INTEGERS, _EXACT
    POPCNT = "a", _INTEGERS, _EXACT
    LZCNT = "a", _INTEGERS, _EXACT
    TZCNT = "a", _INTEGERS, _EXACT
    BREV = "a", _INTEGERS, _EXACT
    MULHI = "a b", _INTEGERS, _SYMMETRIC
    TRANSPOSED = "a b", _INTEGERS, _EXACT  # The index a. Lanes that are b apart read side by side.

    EQ = "a b", _ANY, _SYMMETRIC | Trait.COMPARISON
    NE = "a b", _ANY, _SYMMETRIC | Trait.COMPARISON
    LT = "a b", _ANY, _EXACT | Trait.COMPARISON
    LE = "a b", _ANY, _EXACT | Trait.COMPARISON
    SELECT = "condition a b", _ANY, _EXACT
    CAST = "a", _ANY, _EXACT
    BITCAST = "a", _NUMBERS, _EXACT
    BROADCAST = "a", _ANY, _EXACT  # The operand, at a greater width or vector length.

    POW = "a b", _NUMBERS, _MAP
    RSQRT = "a", _FLOATS, _MAP
    CBRT = "a", _FLOATS, _MAP
    HYPOT = "a b", _FLOATS, _MAP
    EXP = "a", _FLOATS, _MAP
    EXP2 = "a", _FLOATS, _MAP
    LOG = "a", _FLOATS, _MAP
    LOG2 = "a", _FLOATS, _MAP
    SIN = "a", _FLOATS, _MAP
    COS = "a", _FLOATS, _MAP
    TAN = "a", _FLOATS, _MAP
    ASIN = "a", _FLOATS, _MAP
    ACOS = "a", _FLOATS, _MAP
    ATAN = "a", _FLOATS, _MAP
    ATAN2 = "a b", _FLOATS, _MAP
    SINH = "a", _FLOATS, _MAP
    COSH = "a", _FLOATS, _MAP
    TANH = "a", _FLOATS, _MAP
    ASINH = "a", _FLOATS, _MAP
    ACOSH = "a", _FLOATS, _MAP
    ATANH = "a", _FLOATS, _MAP
    ERF = "a", _FLOATS, _MAP
    ERFINV = "a", _FLOATS, _MAP
    LGAMMA = "a", _FLOATS, _MAP

    # Leaves. A slot is a position in the list of buffers that a launch passes.
    LITERAL = ""  # attr: the bits.
    ARGUMENT = ""  # attr: a position in the list of numbers that a launch passes.
    LANE = ""  # The lane's index.
    ACTIVE = ""  # Whether the lane lies within the launch.
    LOAD = ""  # attr: a slot. The lane's element. In the trace, any evaluated node.
    UNIFORM = ""  # attr: a slot. The first element, in every lane.

    # Indexed memory. In the trace, MEMORY and OPEN have the array as their operand.
    MEMORY = ""  # attr: a slot to read from.
    OPEN = "", _ANY, Trait.UNIQUE  # attr: a slot to write to. Gives the first token.
    LOCAL = "value mask", _ANY, Trait.MASKED | Trait.UNIQUE  # attr: a size. Per-lane memory.
    # attr: a size. New LOCAL memory that starts as a copy. See `passes/snapshots.py`.
    SNAPSHOT = "token scope", _ANY, Trait.ORDERED | Trait.UNIQUE
    SIZE = "memory", _ANY, Trait.ORDERED
    GATHER = "memory index mask", _ANY, Trait.MASKED  # attr: Access. Zero where masked.
    READ = "token index mask", _ANY, _ACCESS  # attr: Access. A gather from LOCAL or OPEN memory.
    WRITE = "token value index mask", _ANY, _ACCESS  # attr: Access. Gives the next token.
    # attr: Access. Gives the old value, after adding 1 to it. With an operand before the index it
    # stores that instead, and with another before that, only where the old value has its bits.
    UPDATE = "token index mask ...", _ANY, _ACCESS
    AFTER = "token event", _ANY, Trait.ORDERED  # The next token, after a read or a region.
    CHECK = "value a b failed", _ANY, Trait.MASKED  # attr: Fault; a, b: Int64. Gives the value.

    # Regions. See `kernel.Region`.
    SCOPE = "enter parent", _ANY, Trait.UNIQUE  # attr: Vote. True in the lanes that are inside.
    PIN = "scope value"  # The value, so that what is computed from it stays inside.
    PARAM = "scope initial", _ANY, Trait.UNIQUE
    REGION = "scope again ...", _ANY, Trait.UNIQUE  # attr: the number of parameters.
    RESULT = "region param"
    # Of a UInt32, over the lane and any others in the mask that the back end computes with it.
    LARGEST = "value mask", _INTEGERS, Trait.MASKED
    CHOOSE = "turn ..."  # The operand for this turn of a loop that is UNANIMOUS.

    # Fragments. They are inlined before any pass, so only the trace has these.
    INPUT = ""  # Stands for an operand while a fragment is traced.
    CALL = "..."  # attr: Fragment.
    CALL_WRITES = "token ...", _ANY, Trait.ORDERED | Trait.UNIQUE  # attr: Fragment. Only adds.

    # Cooperative vectors.
    PACK = "..."  # At the lower level, operands may be vectors too.
    EXTRACT = "vector"  # attr: the element's position, or at the lower level the first of several.
    VECTOR = "memory offset", _FLOATS  # attr: a Matrix of one column. The same in every lane.
    MATVEC = "memory offset vector ...", _FLOATS  # attr: Product. A fourth operand is added.
    # attr: Matrix. Adds a b^T of every lane. A power of two before the mask scales a.
    OUTER = "token offset a b mask ...", _FLOATS, _ACCESS
    UNIT = "scale mask", _FLOATS, Trait.MASKED  # No less than any scale in the block, and uniform.

    STORE = "value", _ANY, Trait.SINK  # attr: a slot.
    REDUCE = "value", _ANY, Trait.SINK  # attr: (slot, ReduceOp); in the trace, the ReduceOp.
    # Of lanes in the shape (outer, size, inner), each `span` along the middle axis, or the rest.
    REDUCE_AXIS = "value size inner span", _ANY, Trait.SINK  # attr: as for REDUCE.
    # The running sum. attr: (slot, exclusive); in the trace, whether it is exclusive.
    SCAN = "value", _NUMBERS, Trait.SINK
    MATMUL = "...", _NUMBERS, Trait.SINK | Trait.ROUTINE  # attr: Gemm. See `gemm.py`.
    SORT = "", _ANY, Trait.SINK | Trait.ROUTINE  # attr: Sort. See `sort.py`.
    COMMIT = "token open", _ANY, Trait.SINK  # The memory after a chain of writes.

    # The lower level, which is what one thread does. `lowering/code.py` explains these.
    THREAD_ID = "", _ANY, _PURE  # Within the block.
    BLOCK_ID = "", _ANY, _PURE
    BLOCKS = "", _ANY, _PURE
    WORD = "position", _ANY, _PURE  # A number that the launch passes.
    BUFFER = "position", _ANY, _PURE  # Likewise an address.
    SHARED = "", _ANY, _PURE  # The address of the block's memory.
    PRIVATE = "", _ANY, _FRESH  # attr: bytes. The address of new memory of this thread's.
    TABLE = "", _ANY, _PURE  # attr: (type, bits of the entries). Their address.
    OFFSET = "address index", _ANY, _PURE  # attr: the bytes in an element.
    FETCH = "address mask", _ANY, _FRESH  # attr: Place, as for the next four. Zero where masked.
    PUT = "address value mask", _ANY, _EFFECT
    ATOMIC = "address mask value ...", _ANY, _EFFECT  # Gives the old value. See `Pointer`.
    FETCH_TILES = "address", _ANY, _FRESH  # Of 8 x 8 elements. Each thread names one row.
    PUT_TILES = "address value", _ANY, _EFFECT
    COPY = "target source bytes", _ANY, _EFFECT  # Starts to fill some bytes, with zeros if need be.
    COPY_BOX = "target map counter ...", _ANY, _EFFECT  # The same in bulk, from these coordinates.
    SIGNAL = "counter number", _ANY, _EFFECT  # attr: Signal.
    SYNC = "", _ANY, _EFFECT  # attr: Sync. A fence, or a step in awaiting asynchronous work.
    BARRIER = "", _ANY, _EFFECT  # attr: Vote.
    PRESENT = "", _ANY, _FRESH  # A bit for each thread of the warp that has come here.
    SHUFFLE = "value distance members", _ANY, _PURE  # attr: Shuffle.
    BALLOT = "condition members", _ANY, _PURE
    ANY = "condition", _ANY, _FRESH  # attr: Vote.
    WARP_REDUCE = "value members", _INTEGERS, _PURE  # attr: the op.
    MMA = "total ...", _FLOATS, _PURE  # attr: Mma. Adds the product of the other operands.
    MMA_ASYNC = "variable ...", _FLOATS, _EFFECT  # attr: Wgmma. Likewise, in place.
    LIMIT = "a bound", _FLOATS, _PURE  # A clamp to [-bound, bound], which drops NaN.
    RECIPROCAL = "a", _FLOATS, _PURE  # Within one unit in the last place, among normal numbers.
    BLEND = "x y a b", _ANY, _PURE  # attr: a comparison. A SELECT by it, on 16-bit vectors.
    REGROUP = "vector", _ANY, _PURE  # The same bytes, as elements of another size.
    OPAQUE = "value", _ANY, _PURE  # A copy that hides the value. attr: is it a PRIVATE address?
    CONSTANTS = "", _ANY, _PURE  # attr: the bits of each element of a vector.
    PERMUTE = "a b", _ANY, _PURE  # attr: positions, where those of b follow those of a.
    ELEMENT = "vector position", _ANY, _PURE
    MASK = "bits", _ANY, _PURE  # The inverse of a CPU's BALLOT.
    NARROW = "a", _FLOATS, _PURE  # A CAST of a Float32 that the result's type holds exactly.
    PREFETCH = "address", _ANY, _EFFECT  # attr: Place, with the cache's level.
    SERVICE = "function ...", _ANY, _EFFECT  # Calls native code, and stops if that gives true.
    VARIABLE = "initial ...", _ANY, _FRESH
    GET = "variable", _ANY, _FRESH
    SET = "variable value", _ANY, _EFFECT
    IF = "condition", _ANY, _EFFECT  # attr: Flow. Up to its ELSE or END.
    ELSE = "", _ANY, _EFFECT
    LOOP = "", _ANY, _EFFECT  # attr: Flow. Up to its END, which has the condition for going on.
    END = "...", _ANY, _EFFECT
    INVOKE = "...", _ANY, _EFFECT  # attr: Function.
    PARAMETER = "", _ANY, _EFFECT  # The next operand of the INVOKE.

    def __new__(cls, *_: object) -> Op:
        # Rows may be equal, and must not become aliases of each other.
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)
        return member

    def __init__(self, operands: str, kinds: str = _ANY, traits: Trait = Trait.NONE) -> None:
        self.operands = tuple(operands.removesuffix("...").split())
        self.variadic = operands.endswith("...")
        self.kinds = kinds
        self.elementwise = Trait.ELEMENTWISE in traits
        self.exact = Trait.EXACT in traits
        self.commutative = Trait.COMMUTATIVE in traits
        self.comparison = Trait.COMPARISON in traits
        self.masked = Trait.MASKED in traits
        self.ordered = Trait.ORDERED in traits
        self.unique = Trait.UNIQUE in traits
        self.sink = Trait.SINK in traits
        self.routine = Trait.ROUTINE in traits
        self.lower = Trait.LOWER in traits


MAX_LANES = 2**32 - 1
"""Lane indices and array sizes are 32-bit numbers."""


OPTIONAL = "optional"
"""The attribute of an AFTER whose event is computed only if something else needs it."""


class Precision(Flag):
    """The attribute of a float op traced under other than the default flags, which give None."""

    UNFUSED = auto()
    APPROXIMATE = auto()


class ReduceOp(Symbol):
    """How a scatter or a reduction combines values. `Identity` overwrites."""

    Identity = None
    Add = Op.ADD
    Mul = Op.MUL
    Min = Op.MIN
    Max = Op.MAX
    And = Op.AND
    Or = Op.OR

    @functools.cached_property
    def op(self) -> Op:
        """The op that combines two values."""
        if self.value is None:
            raise ValueError("ReduceOp.Identity overwrites, and does not combine values")
        return Op(self.value)

    def neutral(self, dtype: VarType) -> Number:
        """The value that leaves any other as it is."""
        low, high = dtype.limits
        ones = -1 if dtype.is_signed else high
        return {"Add": 0, "Mul": 1, "Min": high, "Max": low, "And": ones, "Or": 0}[self.name]


class Access(NamedTuple):
    """How memory is indexed. Only an index that is known to be in range may go unchecked."""

    checked: bool = True
    combine: ReduceOp = ReduceOp.Identity
    site: int = 0  # See `site_number`.


_sites = {"": 0}
_SITE_SHIFT = 8


def site_number(note: str) -> int:
    """Intern the text that ends a fault's message, such as a file and a line, and give its number.

    Kernels hold only the number, so one from the disk cache reports this process's text for it.
    """
    return _sites.setdefault(note, len(_sites))


class Fault(Symbol):
    """What a failed CHECK raises, with its two operands in the message."""

    INDEX = IndexError, "index {a} is out of range for an array of size {b}"
    UNSIGNED_INDEX = IndexError, "index {unsigned} is out of range for an array of size {b}"
    COLLISION = (
        RuntimeError,
        "cannot differentiate a scatter in a symbolic loop or branch where several lanes write "
        "one element. Use scatter_add, or mode='evaluated'",
    )
    ASSERTION = AssertionError, "Assertion failure"
    RACE = (
        RuntimeError,
        "one lane of a symbolic loop or branch writes element {a} of an array that it also reads, "
        "and another lane accesses that element too. Lanes run in no order, so the result is not "
        "defined. Give each lane its own elements, read from a copy, or use mode='evaluated'",
    )
    MANY_READS = (
        RuntimeError,
        "cannot differentiate a symbolic loop of which one iteration, with its inner loops, reads "
        "the same local memory more than {b} times. Give it more elements, or evaluate the loop",
    )

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error, self.message = error, message

    @property
    def code(self) -> int:
        """The nonzero number under which a kernel reports this fault."""
        return list(Fault).index(self) + 1

    def at(self, site: int) -> Fault | Located:
        """The attribute of a CHECK that reports this fault."""
        return Located(self.code | site << _SITE_SHIFT) if site else self

    @staticmethod
    def exception(code: int, a: int, b: int) -> Exception:
        """The exception for what a kernel reported."""
        site, number = divmod(code, 1 << _SITE_SHIFT)
        fault = list(Fault)[number - 1]
        return fault.error(fault.message.format(a=a, b=b, unsigned=a % 2**64) + list(_sites)[site])


class Located(NamedTuple):
    """A Fault and the number of its site, packed into the code that a kernel reports."""

    code: int


class Vote(Symbol):
    """A group of lanes that all enter a region if any of them needs to, and leave it together."""

    UNANIMOUS = 0  # A loop of which all lanes take the same number of turns needs no vote.
    THREAD = 1  # All lanes that one thread computes.
    WARP = 2
    BLOCK = 3


TILE = 8
"""The side of the square tiles in which packed matrices are stored."""


class Axis(NamedTuple):
    """One dimension of a matrix in memory: `step` within a tile, `tile_step` between tiles."""

    size: int
    step: int
    tile_step: int

    def at(self, position: int) -> int:
        return position // TILE * self.tile_step + position % TILE * self.step


class Matrix(NamedTuple):
    """Where a matrix lies: element (r, c) is at `offset + rows.at(r) + cols.at(c)`."""

    rows: Axis
    cols: Axis
    aligned: bool = False  # Each stored row of a tile is contiguous, from a multiple of TILE on.

    @staticmethod
    def strided(rows: int, cols: int, stride: int, step: int = 1) -> Matrix:
        return Matrix(Axis(rows, stride, TILE * stride), Axis(cols, step, TILE * step))

    @staticmethod
    def tiled(rows: int, cols: int) -> Matrix:
        """Row-major tiles in row-major order, which tensor cores read as A and as its transpose."""
        across = -(-cols // TILE)
        return Matrix(Axis(rows, TILE, across * TILE**2), Axis(cols, 1, TILE**2), aligned=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.cols.size

    def transposed(self) -> Matrix:
        return Matrix(self.cols, self.rows, self.aligned)


class Product(NamedTuple):
    """The attribute of MATVEC. Unless `wide`, a Float16 product may sum in float16.

    If `approximate`, a Float32 product may round its factors to TF32.
    """

    matrix: Matrix
    wide: bool = False
    approximate: bool = False
