"""PCG32: O'Neill's permuted congruential generator (XSH RR, 64 bits of state), one in each lane."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, SupportsIndex
from weakref import WeakSet

import numpy as np

from jitcore.array.base import ArrayBase, Operand, Typed, array_type
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Mask
from jitcore.array.kinds import is_subtype
from jitcore.autodiff import primitives, region_tracing
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import Op
from jitcore.ops import mathematics
from jitcore.ops.ranges import arange
from jitcore.runtime import commands, scheduler
from jitcore.tracing import memory, regions
from jitcore.tracing.node import CHANGING, STATE, Node, lock

_MULTIPLIER = 0x5851F42D4C957F2D
_INVERSE = pow(_MULTIPLIER, -1, 2**64)
_STATE, _SEQUENCE = 0x853C49E6748FEA9B, 0xDA3E39CB94B95BDB
_SINGLE, _DOUBLE = VarType.Float32, VarType.Float64
_PASSING = Op.RESULT, Op.PARAM, Op.PIN, Op.SELECT  # Whose last operand is an earlier state.
_LOOK_BACK = 16  # The most of those that are followed.
_first: WeakSet[Node] = WeakSet()


def as_argument(array: FlatArray) -> FlatArray:
    """A seed or a count that is neither folded nor compiled in, so the next has the same kernel."""
    node = array._node
    return array._of(memory.unshared(node, CHANGING)) if node.op is Op.LITERAL else array


def first_state(array: FlatArray) -> FlatArray:
    """A part of the state with which a generator starts. See `memory.as_state`.

    A literal stays one, since the host can advance it. But not in a replay.
    """
    node, is_recorded = array._node, commands.current.listener is not None
    if node.op is Op.LOAD or regions.is_symbolic() or (node.op is Op.LITERAL and not is_recorded):
        return array
    _first.add(node := memory.as_state(node))
    return array._of(node)


Step = Callable[[FlatArray], FlatArray]


def _is_placeholder(node: Node) -> bool:
    return node.attr is STATE and node not in _first


def _has_outlived_a_kernel(node: Node) -> bool:
    """Whether a state was stored, or comes from one that a kernel has computed."""
    for _ in range(_LOOK_BACK):
        if node.op is Op.LOAD or _is_placeholder(node) or (node.runs and node.args):
            return True
        if node.op is Op.RESULT and node.args[0].runs:
            return True
        if node.op not in _PASSING:
            recent = (*node.args, *(inner for arg in node.args for inner in arg.args))
            return any(x.runs and x.args for x in recent)
        node = node.args[-1]
    return False


def resume(state: FlatArray) -> bool:
    """Whether a generator has outlived a kernel. If so, the next one finds its state in memory."""
    node = state._node
    if (has_outlived := _has_outlived_a_kernel(node)) and node.args and node.attr is not STATE:
        state._rebind(first_state(state))
    return has_outlived


def advance(state: FlatArray, step: Step, carried: bool = False) -> FlatArray:
    """Replace a generator's state by `step(state)`, in place, and return the old one.

    Once a generator has outlived a kernel, or if `carried` says that it will, each evaluation
    stores its latest state, or kernels would replay its whole history. What is scheduled is a
    placeholder that only the generator holds, so the states in between are not stored.
    """
    with lock:  # Or two threads could both start from one state.
        carried = carried or resume(state)
        node = state._node
        old = state._of(node.args[0] if _is_placeholder(node) else node)
        new = step(old)
        lazy = new._node.op not in (Op.LITERAL, Op.LOAD) and not regions.is_symbolic()
        if lazy and carried:
            new = state._of(memory.as_state(new._node))
            scheduler.schedule(new._node)
        state._rebind(new)
    return old


def unit_float(bits: FlatArray, dtype: VarType) -> FlatArray:
    """A number in [0, 1) whose binary digits are the highest ones of a random integer."""
    if dtype.is_half:
        # Rounding to the nearest would reach 1.
        single = wrap(primitives.bitcast(unit_float(bits, _SINGLE), VarType.UInt32))
        dropped = _SINGLE.mantissa - dtype.mantissa
        return bits._as(dtype)(wrap(primitives.bitcast(single >> dropped << dropped, _SINGLE)))
    aligned = bits._astype(sized("u", dtype.bits)) << (dtype.bits - bits._dtype.bits)
    fraction = aligned >> (dtype.bits - dtype.mantissa)
    return wrap(primitives.bitcast(fraction | dtype.encode(1.0), dtype)) - 1


def _output(state: FlatArray) -> FlatArray:
    word = state._as(VarType.UInt32)
    mixed, turn = word((state >> 18 ^ state) >> 27), word(state >> 59)
    return mixed >> turn | mixed << (-turn & 31)


def _jump(distance: int) -> tuple[int, int]:
    """The `a` and `c` for which `a * state + c * inc` is the state `distance` steps later."""
    power = pow(_MULTIPLIER, distance % 2**64, (_MULTIPLIER - 1) << 64)
    return power % 2**64, (power - 1) // (_MULTIPLIER - 1)


def _precisions(name: str) -> list[Callable[..., FlatArray]]:
    """The method `name`, with Float16, Float32 and Float64 as its `dtype`."""

    def fixed(dtype: VarType) -> Callable[..., FlatArray]:
        def method(self: PCG32, mask: Mask = True) -> FlatArray:
            values: FlatArray = getattr(self, name)(self._flat(dtype), mask)
            return values

        method.__doc__ = f"`{name}` for {dtype.name}."
        return method

    return [fixed(dtype) for dtype in (VarType.Float16, _SINGLE, _DOUBLE)]


class PCG32(Typed):
    """A random number generator in each lane. Lane i is seeded with `initstate + i, initseq + i`.

    Every draw takes a mask, and leaves the state of the other lanes as it is. `rng + n` is the
    generator n draws later, and `a - b` the number of draws from `b` to `a`.
    """

    state: FlatArray
    inc: FlatArray
    DRJIT_STRUCT: ClassVar[dict[str, type[FlatArray]]]

    def __init_subclass__(cls) -> None:
        cls.DRJIT_STRUCT = dict.fromkeys(("state", "inc"), cls._flat(VarType.UInt64))

    def __init__(
        self,
        size: SupportsIndex | PCG32 = 1,
        initstate: Operand = _STATE,
        initseq: Operand = _SEQUENCE,
    ) -> None:
        long = self._flat(VarType.UInt64)
        if isinstance(size, PCG32):
            self.state, self.inc = long(size.state), long(size.inc)
            return
        self.state, self.inc, lanes = long(), long(), arange(long, operator.index(size))
        seeds = map(self._long, (initstate, initseq))
        self.seed(*(seed if len(lanes) == 1 else as_argument(seed) + lanes for seed in seeds))

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return "PCG32"

    @classmethod
    def _flat(cls, dtype: VarType) -> type[FlatArray]:
        return array_type(FlatArray, dtype, cls._backend)

    @classmethod
    def _long(cls, value: object) -> FlatArray:
        return cls._flat(VarType.UInt64)(value % 2**64 if isinstance(value, int) else value)

    def _split(self) -> tuple[Sequence[FlatArray], None]:
        return (self.state, self.inc), None

    @classmethod
    def _join(cls, children: Sequence[object], extra: object) -> Self:
        result = object.__new__(cls)
        result.state, result.inc = map(cls._long, children)
        return result

    def seed(self, initstate: Operand = _STATE, initseq: Operand = _SEQUENCE) -> None:
        """Start anew, with as many lanes as the arguments have. `initseq` picks the stream."""
        inc = self._long(initseq) << 1 | 1
        self.state._rebind(first_state((inc + self._long(initstate)) * _MULTIPLIER + inc))
        self.inc._rebind(first_state(inc))

    def _move(self, step: Step, mask: Mask) -> FlatArray:
        if mask is True:
            return advance(self.state, step)
        return advance(self.state, lambda state: mathematics.select(mask, step(state), state))

    def next_uint32(self, mask: Mask = True) -> FlatArray:
        """A uniformly distributed UInt32."""
        return _output(self._move(lambda state: state * _MULTIPLIER + self.inc, mask))

    def prev_uint32(self, mask: Mask = True) -> FlatArray:
        """Undo `next_uint32`, and return what it gave."""
        with lock:
            self._move(lambda state: (state - self.inc) * _INVERSE, mask)
            return _output(self.state)

    def next_uint64(self, mask: Mask = True) -> FlatArray:
        """A uniformly distributed UInt64, from two draws."""
        with lock:
            return self._long(self.next_uint32(mask)) | self._long(self.next_uint32(mask)) << 32

    def prev_uint64(self, mask: Mask = True) -> FlatArray:
        """Undo `next_uint64`, and return what it gave."""
        with lock:
            return self._long(self.prev_uint32(mask)) << 32 | self._long(self.prev_uint32(mask))

    def _float_type(self, dtype: type[ArrayBase]) -> VarType:
        if not (is_subtype(dtype, ArrayBase) and dtype._dtype.is_float):
            raise TypeError(f"expected a floating-point array type such as Float, got {dtype!r}")
        return dtype._dtype

    def _normal(
        self, dtype: type[ArrayBase], draw: Callable[[Mask], FlatArray], mask: Mask
    ) -> FlatArray:
        element = self._float_type(dtype)
        # Half a step keeps a draw of 0 from giving an infinity.
        half_step = 2.0 ** (-32 if element is _DOUBLE else -23)
        centred = unit_float(draw(mask), element.wide) * 2 - (1 - half_step)
        return self._flat(element)(mathematics.erfinv(centred) * math.sqrt(2))

    def next_float(self, dtype: type[ArrayBase], mask: Mask = True) -> FlatArray:
        """A uniformly distributed number in [0, 1), from one draw, in the precision of `dtype`."""
        element = self._float_type(dtype)
        return unit_float(self.next_uint32(mask), element)

    def prev_float(self, dtype: type[ArrayBase], mask: Mask = True) -> FlatArray:
        """Undo `next_float`, and return what it gave."""
        element = self._float_type(dtype)
        return unit_float(self.prev_uint32(mask), element)

    def next_float_normal(self, dtype: type[ArrayBase], mask: Mask = True) -> FlatArray:
        """A standard normal number, from one draw, in the precision of `dtype`."""
        return self._normal(dtype, self.next_uint32, mask)

    def prev_float_normal(self, dtype: type[ArrayBase], mask: Mask = True) -> FlatArray:
        """Undo `next_float_normal`, and return what it gave."""
        return self._normal(dtype, self.prev_uint32, mask)

    next_float16, next_float32, next_float64 = _precisions("next_float")
    prev_float16, prev_float32, prev_float64 = _precisions("prev_float")
    next_float16_normal, next_float32_normal, next_float64_normal = _precisions("next_float_normal")
    prev_float16_normal, prev_float32_normal, prev_float64_normal = _precisions("prev_float_normal")

    def _bounded(
        self, draw: Callable[[PCG32, Mask], FlatArray], bound: Operand, mask: Mask
    ) -> FlatArray:
        if isinstance(bound, int | np.integer) and bound < 1:
            raise ValueError(f"expected a positive bound, got {bound}")
        value = draw(self, mask)
        bound = type(value)(bound)
        # Above this many values, every remainder is equally likely.
        excess = -bound % bound

        def again(params: Sequence[Variable]) -> tuple[list[Variable], Variable]:
            lane = self._join((wrap(params[0]), self.inc), None)
            retried = draw(lane, True)
            return [lane.state, retried], retried < excess

        def settle(state: FlatArray) -> FlatArray:
            results = region_tracing.region((value < excess) & mask, [state, value], again)
            value._rebind(results[1])
            return wrap(results[0])

        advance(self.state, settle)
        return value % bound

    def next_uint32_bounded(self, bound: Operand, mask: Mask = True) -> FlatArray:
        """A UInt32 in [0, bound), without bias: a lane draws again if it has to."""
        return self._bounded(PCG32.next_uint32, bound, mask)

    def next_uint64_bounded(self, bound: Operand, mask: Mask = True) -> FlatArray:
        """A UInt64 in [0, bound), without bias: a lane draws again if it has to."""
        return self._bounded(PCG32.next_uint64, bound, mask)

    def _later(self, state: FlatArray, distance: int) -> FlatArray:
        scale, increments = _jump(distance)
        return state * scale + self.inc * increments

    def __iadd__(self, distance: SupportsIndex) -> Self:
        def step(state: FlatArray) -> FlatArray:
            if not isinstance(distance, ArrayBase):
                return self._later(state, operator.index(distance))
            steps = self._long(distance)
            for bit in (1 << position for position in range(64)):
                state = mathematics.select((steps & bit) != 0, self._later(state, bit), state)
            return state

        advance(self.state, step)
        return self

    def __isub__(self, distance: SupportsIndex) -> Self:  # type: ignore[misc]
        steps = (
            self._long(distance) if isinstance(distance, ArrayBase) else operator.index(distance)
        )
        return self.__iadd__(-steps)

    def __add__(self, distance: SupportsIndex) -> Self:
        return type(self)(self).__iadd__(distance)

    def __sub__(self, other: SupportsIndex | PCG32) -> Any:
        if not isinstance(other, PCG32):
            return type(self)(self).__isub__(other)
        # A jump by 2^k flips bit k of the state, and none below it.
        state, distance = other.state, self._long(0)
        for bit in (1 << position for position in range(64)):
            differs = (state ^ self.state) & bit
            state = mathematics.select(differs != 0, self._later(state, bit), state)
            distance = distance | differs
        return self._flat(VarType.Int64)(distance)

    def __copy__(self) -> Self:
        return type(self)(self)

    def __repr__(self) -> str:
        return f"PCG32(state={self.state}, inc={self.inc})"
