"""Reading a record for each lane: with plain loads where the indices allow it, or else gathers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.lowering.code import U32
from jitcore.lowering.cpu import lanewise
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.fields import fields_of
from jitcore.lowering.cpu.lanewise import Action
from jitcore.lowering.cpu.sites import Site
from jitcore.lowering.cpu.worker import BYTE, Worker
from jitcore.lowering.pointers import Pointer

_MAX_UNROLLED = 16  # With more reads in a kernel, a load for each lane is too slow to compile.
_MAX_PREFETCHED, _AHEAD = 2, 4096  # Reads in a kernel, and bytes.
_MAX_SKIPPED = 8  # The step up to which loading all elements is faster than gathering some.


def _gather(code: Worker, base: Pointer, index: Value, mask: Value, count: int = 1) -> Value:
    """The `count` elements from each index on, as one number."""
    size = base.dtype.itemsize * count
    word = base.dtype if count == 1 else sized("u", 8 * size)
    if not code.target.gathers:
        read, alone = Action(None, 1, writes=False, reads=True), code.literal(VarType.Bool, True)
        return lanewise.access(code, read, base, index, [code.literal(word, 0)], mask, alone)
    if size >= 4:
        return (base + index).view(word).load(code.width, mask)
    # Fetch the aligned word around the element, which lies in the same page.
    skew = code.flat(base).address.cast(U32) & 3
    byte = index % (4 // size) * size + skew
    aligned = (base.view(BYTE) + -skew.cast(VarType.Int64)).view(U32)
    words = _gather(code, aligned, index // (4 // size) + (byte >> 2), mask)
    return (words >> (byte & 3) * 8).cast(word)


def _load_each(code: Worker, base: Pointer, index: Value, mask: Value, count: int) -> list[Value]:
    """A load for each lane, of up to 16 bytes. It is 0 where the mask is false."""
    side, safe = 1 << (count - 1).bit_length(), select(mask, index, 0)

    def load() -> list[Value]:
        records = [(base + at).load(count * (count > 1)) for at in safe]
        if count < side:
            records = [
                code.permute(x, x, [*range(count), *[count - 1] * (side - count)]) for x in records
            ]
        return transposed(code, [code.pack(records[i::side]) for i in range(side)])[:count]

    fields = code.either(code.any(mask), load, lambda: [code.full(base.dtype, code.width)] * count)
    return [select(mask, field, 0) for field in fields]


def scattered(site: Site, count: int, reads: int) -> list[Value]:
    """For any indices. As many fields as fill a word of 4 or 8 bytes are fetched as that word."""
    code, base, index, mask = site.packet.code, site.base, site.at, site.mask
    fields, itemsize = list[Value](), base.dtype.itemsize
    while left := count - len(fields):
        loads = left * itemsize > 8 and not code.target.gathers_records
        if reads <= _MAX_UNROLLED and itemsize >= 4 and (loads or not code.target.gathers):
            fields += _load_each(code, base + len(fields), index, mask, min(left, 16 // itemsize))
            continue
        size = next((n for n in (4, 2) if n <= left and n * itemsize in (4, 8)), 1)
        words = _gather(code, base + len(fields), index, mask, size)
        fields += fields_of(code, code.regroup(words, base.dtype), size)
    return fields


def _load_records(code: Worker, first: Pointer, step: int, count: int) -> list[Value]:
    """The fields of records that lie `step` elements apart, from the lowest one on."""
    width = code.width
    if step > 0:
        blocks = [(first + i).load(step * width) for i in range(0, count, step)]
        return [field for block in blocks for field in fields_of(code, block, step)][:count]
    if step == 0:
        return [code.splat(first[i], width) for i in range(count)]
    fields = _load_records(code, first, -step, count)
    return [code.permute(field, field, reversed(range(width))) for field in fields]


def read(site: Site, count: int, reads: int, otherwise: Callable[[], list[Value]]) -> list[Value]:
    """The `count` fields of each lane's record. The kernel has so many `reads`."""
    packet, base, _, index, mask, _, step, _ = site
    code, wanted = packet.code, packet.any(mask)
    condition = packet.condition(mask)  # Lanes that are not active may hold anything.

    def masked(fields: list[Value]) -> list[Value]:
        return [select(mask if condition is None else condition, x, 0) for x in fields]

    def zeros(length: int) -> list[Value]:
        return [code.full(base.dtype, length)] * count

    def prefetch(place: Pointer, step: int) -> None:
        if reads <= _MAX_PREFETCHED and step > 0:
            code.prefetch(place + _AHEAD // base.dtype.itemsize, step * code.width)

    def load_adjacent(place: Pointer) -> list[Value]:
        prefetch(place, 1)
        return [(place + i).load(code.width, packet.active) for i in range(count)]

    def load_spaced(place: Pointer, step: int) -> list[Value]:
        prefetch(place, step)
        return masked(_load_records(code, place, step, count))

    if not index.length:
        first = base + index
        return masked(
            code.either(wanted, lambda: [first[i] for i in range(count)], partial(zeros, 0))
        )
    if run := site.adjacent():
        arms = partial(load_adjacent, run.place), partial(zeros, code.width)
        return code.either(run.holds, partial(code.either, wanted, *arms), otherwise)
    if step is None or abs(step) > max(count, _MAX_SKIPPED):
        return otherwise()
    run = site.run(step, count + -count % (abs(step) or 1))
    return code.either(run.holds, partial(load_spaced, run.place, step), otherwise)
