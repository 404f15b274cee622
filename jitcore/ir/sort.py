"""What a SORT computes: a stable sort of each row of a matrix, or one step of that.

It is the only instruction of its kernel, and has the type of the keys. Both zeros are equal, and so
are all NaNs, which come last in either direction. Keys move as they are, with all their bits.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from jitcore.ir.dtypes import Symbol

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


class Stage(Symbol):
    """What a launch does. A GPU cuts long rows into chunks, and takes a MOVE for each digit."""

    COMPARE = 0  # Sorts short rows by comparing their keys.
    RADIX = 1  # Sorts whole rows, digit by digit. A CPU takes several launches for long ones.
    TALLY = 2  # Counts the values of all digits in each row, and moves nothing.
    MOVE = 3  # Moves a chunk's keys to where the counts put them.


class Slot(IntEnum):
    """The buffers. The keys stand in for those that a stage does not use."""

    KEYS = 0
    ORDER = 1  # The column that each key came from. The first digit needs none.
    COUNTS = 2  # Zeros before a TALLY.
    SORTED_KEYS = 3  # The last MOVE leaves them out if the order is wanted.
    SORTED_ORDER = 4


class Argument(IntEnum):
    """The positions of the numbers that a launch passes."""

    ROWS = 0
    SIZE = 1  # Of a row.
    DESCENDING = 2
    CHUNK = 3  # The keys in a chunk or, for whole rows on a CPU, the rows in a lane.
    SHIFT = 4  # The position of the digit's lowest bit or, on a CPU, the phase.


class Sort(NamedTuple):
    """The attribute of SORT."""

    stage: Stage
    indexed: bool  # Whether the result is the order, as UInt32 columns, or else the keys.
    room: int = 0  # The longest row that the program takes, if it has a limit.

    def written(self, buffers: int) -> range:
        return range(Slot.COUNTS, buffers)


class Launch(NamedTuple):
    """One launch of a sort, with the arguments that differ among them."""

    sort: Sort
    lanes: int
    chunk: int = 0
    shift: int = 0
    in_place: bool = False  # Whether the keys and the order stay in their buffers.


class Plan(NamedTuple):
    """How a device sorts a matrix."""

    launches: list[Launch]
    counts: int = 0  # The size of that buffer.

    @staticmethod
    def at_once(sort: Sort, lanes: int, chunk: int = 0) -> Plan:
        return Plan([Launch(sort, lanes, chunk)])
