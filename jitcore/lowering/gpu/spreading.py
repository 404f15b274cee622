"""Spreading the fields of records over neighbouring threads.

An instruction costs a request for each line of memory that it touches. If every thread took one
field of its own record, each line would be asked for once per field. So a warp lays its 32 records
end to end, and each instruction takes the next 32 elements.

With an odd number of fields, no two threads have the same place for a field, so that one shuffle
moves it. An even number is filled up.
"""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.ops import MAX_LANES
from jitcore.lowering.code import Shuffle
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.target import WARP
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.warps import Write


def _rotated(values: list[Value], distance: Value, sign: int) -> list[Value]:
    """`values[i + sign * distance]` for each i, modulo their number."""
    for step in (1 << bit for bit in range((len(values) - 1).bit_length())):
        moved = values[sign * step :] + values[: sign * step]
        values = [select(distance & step != 0, *pair) for pair in zip(moved, values)]
    return values


def _places(block: Block, records: Write, fields: int) -> list[tuple[Value, Value]]:
    """The index and the mask of each instruction that accesses the records of a warp."""
    count, key, places = fields | 1, select(records.mask, records.at, MAX_LANES), []
    for element in (block.lane + WARP * turn for turn in range(count)):
        start, field = block.shuffle(key, Shuffle.FROM, element // count), element % count
        exists = start != MAX_LANES
        places.append((start + field, exists if count == fields else exists & (field < fields)))
    return places


def spread(block: Block, records: Write) -> list[Write]:
    """Writes of one element each, with the same effect. All threads of the warp take part."""
    values, count = records.values, len(records.values) | 1
    inverse = pow(count, -1, WARP)
    got = [
        block.shuffle(value, Shuffle.FROM, (block.lane - field) * inverse % WARP)
        for field, value in enumerate(values)
    ]
    got = _rotated((got + got)[:count], block.lane % count, 1)
    places = enumerate(_places(block, records, len(values)))
    return [Write(at, [got[WARP * turn % count]], mask) for turn, (at, mask) in places]


def load(block: Block, memory: Pointer, records: Write, fields: int) -> list[Value]:
    """The fields of each thread's record. All threads of the warp take part."""
    count, places = fields | 1, enumerate(_places(block, records, fields))
    found = {WARP * turn % count: (memory + at).load(when=mask) for turn, (at, mask) in places}
    sent = _rotated([found[field] for field in range(count)], block.lane % count, -1)
    return [
        block.shuffle(sent[field], Shuffle.FROM, (block.lane * count + field) % WARP)
        for field in range(fields)
    ]
