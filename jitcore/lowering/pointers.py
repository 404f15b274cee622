"""Pointers at the lower level, and what their accesses tell the pass that places barriers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import Number, Symbol, VarType
from jitcore.ir.ops import Op, Vote

_numbers = itertools.count()


class Space(Symbol):
    """The kind of memory that a pointer names, and what may be assumed of it."""

    GLOBAL = 0
    READ_ONLY = 1  # Global memory that nothing writes during the launch.
    VOLATILE = 2  # Global memory that other blocks write meanwhile.
    SHARED = 3
    PRIVATE = 4
    CONSTANT = 5
    ANYWHERE = 6  # The address tells.


class Mode(Symbol):
    """How shared memory is accessed."""

    READ = 0
    WRITE = 1
    ATOMIC = 2
    ASYNC_READ = 3  # By tensor cores, which see earlier writes only after a fence.
    COPY = 4  # The start of an asynchronous write. Nobody may read it before its ARRIVAL.
    ARRIVAL = 5


class Area(NamedTuple):
    """The bytes of an allocation in shared memory that a pointer may reach.

    With a smaller `owner` than the block, each warp or thread keeps to a part of its own, which is
    the same for all such pointers. Two threads never write one element through the same `view`,
    unless it is read in between.
    """

    allocation: int
    start: int
    stop: int
    owner: Vote
    view: int

    @staticmethod
    def new(nbytes: int) -> Area:
        return Area(next(_numbers), 0, nbytes, Vote.BLOCK, next(_numbers))


class Touch(NamedTuple):
    """One access to shared memory."""

    area: Area
    mode: Mode


class Place(NamedTuple):
    """The attribute of an access."""

    space: Space
    offset: int  # Bytes past the address.
    touches: tuple[Touch, ...]
    # An ATOMIC's op, a COPY's source offset and size, or whether it polls or transposes.
    detail: object = None


@dataclass(frozen=True, eq=False, slots=True)
class Pointer:
    """The address of an element. Adding a number or an unsigned value moves on by elements."""

    address: Value
    dtype: VarType
    space: Space
    offset: int = 0
    area: Area | None = None

    def __add__(self, index: Value | int) -> Pointer:
        return self.step(index, 1)

    def step(self, index: Value | int, stride: int) -> Pointer:
        """`self + index * stride`, where the product need not fit in 32 bits."""
        address, offset, nbytes = self.address, self.offset, stride * self.dtype.itemsize
        if isinstance(index, int):
            offset += index * nbytes
        elif index.bits is not None:
            offset += index.bits * nbytes
        else:
            operands, length = (address, index), max(address.length, index.length)
            address = address.builder.emit(Op.OFFSET, address.dtype, operands, nbytes, length)
        return Pointer(address, self.dtype, self.space, offset, self.area)

    def view(self, dtype: VarType | None = None, space: Space | None = None) -> Pointer:
        """The same address, with elements of another type or other assumptions."""
        return replace(self, dtype=dtype or self.dtype, space=space or self.space)

    def owned_by(self, owner: Vote) -> Pointer:
        """The same pointer, with the promise that each warp, or thread, reaches only its own
        part."""
        return replace(self, area=self.area and self.area._replace(owner=owner))

    def part(self, first: int, count: int) -> Pointer:
        """A new view, of only these elements, so that other accesses need not wait for it."""
        area, size = self.area, self.dtype.itemsize
        if area is not None:
            start = area.start + first * size
            area = area._replace(start=start, stop=start + count * size, view=next(_numbers))
        return replace(self + first, area=area)

    def touches(self, mode: Mode) -> tuple[Touch, ...]:
        return (Touch(self.area, mode),) if self.area else ()

    def place(self, mode: Mode, detail: object = None) -> Place:
        return Place(self.space, self.offset, self.touches(mode), detail)

    def _value(self, value: Value | Number, dtype: VarType) -> Value:
        return value if isinstance(value, Value) else self.address.builder.literal(dtype, value)

    def load(self, length: int = 0, when: Value | bool = True) -> Value:
        """An element, or a vector of adjacent ones. It is 0 where `when` is false.

        On a GPU, a vector must be aligned to its size or to 16 bytes.
        """
        args = self.address, self._value(when, VarType.Bool)
        return self.address.builder.emit(Op.FETCH, self.dtype, args, self.place(Mode.READ), length)

    def poll(self) -> Value:
        """Load an element that other threads may be changing with atomics."""
        args, place = (self.address, self._value(True, VarType.Bool)), self.place(Mode.ATOMIC, True)
        return self.address.builder.emit(Op.FETCH, self.dtype, args, place)

    def store(self, value: Value | Number, when: Value | bool = True) -> None:
        value = self._value(value, self.dtype)
        assert value.dtype is self.dtype, f"storing {value.dtype} among {self.dtype}"
        args = self.address, value, self._value(when, VarType.Bool)
        self.address.builder.emit(Op.PUT, self.dtype, args, self.place(Mode.WRITE), value.length)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Value | Number) -> None:
        (self + index).store(value)

    def _atomic(self, op: Op | None, when: Value | bool, *values: Value | Number) -> Value:
        mask = self._value(when, VarType.Bool)
        operands = [self._value(x, self.dtype) for x in values]
        args, place = (self.address, mask, *operands), self.place(Mode.ATOMIC, op)
        return self.address.builder.emit(Op.ATOMIC, self.dtype, args, place, operands[0].length)

    def atomic(self, op: Op, value: Value | Number, when: Value | bool = True) -> Value:
        """Combine a value into memory, and give what was there. It orders no other access.

        MOD counts up, and starts again at 0 after the value.
        """
        return self._atomic(op, when, value)

    def compare_and_swap(self, expected: Value, value: Value, when: Value | bool = True) -> Value:
        """Store a value if the bits in memory are those expected, and give what was there."""
        return self._atomic(None, when, expected, value)
