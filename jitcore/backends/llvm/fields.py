"""Between records as they lie in memory, and a vector for each field."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.backends.llvm.writer import Reg
from jitcore.ir.records import MAX_FIELDS


def fields_of(interleaved: Reg, count: int) -> list[Reg]:
    """Each field of the records in a vector."""
    if count == 1:
        return [interleaved]
    positions = range(interleaved.width)
    if count > 2 and count % 2 == 0:  # LLVM would pick each field from all registers by itself.
        even, odd = (fields_of(half, count // 2) for half in fields_of(interleaved, 2))
        return [field for pair in zip(even, odd) for field in pair]
    return [interleaved.shuffle(interleaved, positions[field::count]) for field in range(count)]


def interleave(fields: Sequence[Reg], width: int) -> Reg:
    """The inverse of `fields_of`. A single field may stay a scalar."""
    if len(fields) == 1:
        return fields[0]
    a, b, c, d = (field.splat(width) for field in [*fields, *fields][:MAX_FIELDS])
    positions = [field * width + lane for lane in range(width) for field in range(len(fields))]
    return a.shuffle(b, range(2 * width)).shuffle(c.shuffle(d, range(2 * width)), positions)
