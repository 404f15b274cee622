"""Between records as they lie in memory, and a vector for each field."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.ir.builder import Value
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.worker import Worker


def fields_of(code: Worker, records: Value, count: int) -> list[Value]:
    """Each field of the records in a vector."""
    if count == 1:
        return [records]
    if count > 2 and count % 2 == 0:  # LLVM would pick each field from all registers by itself.
        even, odd = (fields_of(code, half, count // 2) for half in fields_of(code, records, 2))
        return [field for pair in zip(even, odd) for field in pair]
    return [code.permute(records, records, range(i, records.length, count)) for i in range(count)]


def interleave(code: Worker, fields: Sequence[Value]) -> list[Value]:
    """The inverse of `fields_of`, in packets, since LLVM takes apart a vector of an odd length that
    leaves its block. A single field may stay a scalar."""
    if len(fields) == 1:
        return list(fields)
    width, count = code.width, len(fields)
    if (count, fields[0].dtype.itemsize) == (4, 4) and code.target.vector_bytes < 64:
        # Without a shuffle of two whole registers, LLVM would take many more.
        rows = transposed(code, [code.splat(x, width) for x in fields])
        records = [row[i : i + count] for i in range(0, width, count) for row in rows]
        return [code.pack(records[i : i + width // count]) for i in range(0, width, width // count)]
    padded = [code.splat(x, width) for x in [*fields, *fields][: 1 << (count - 1).bit_length()]]
    halves = code.pack(padded[: len(padded) // 2]), code.pack(padded[len(padded) // 2 :])
    positions = [i % count * width + i // count for i in range(count * width)]
    return [code.permute(*halves, positions[i : i + width]) for i in range(0, count * width, width)]
