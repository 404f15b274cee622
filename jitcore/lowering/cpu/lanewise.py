"""Accesses that go one lane at a time. Each kind is a function, which all its uses share.

Operands and results pass through scratch memory, and the active lanes are the bits of a number.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32, Shuffle
from jitcore.lowering.cpu.worker import Worker
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.warps import combine_by_swapping, exchange

_BATCH = 8


class Action(NamedTuple):
    """What each lane does with the memory at its index."""

    op: Op | None  # It combines its value into it, or else overwrites it.
    fields: int  # Of its value. With 0, all lanes have the same one.
    writes: bool = True
    reads: bool = False  # Whether it gets what was there.
    dense: bool = True  # Whether it is common that all lanes are active.
    paired: bool = False  # Whether the fields are Float32 in aligned pairs.


def plainly(op: Op | None, place: Pointer, value: Value, when: Value | bool = True) -> Value:
    """Combine a value into memory, or without an op overwrite it. Gives what was there."""
    old = place.load(value.length, when)
    place.store(old.apply(op, value) if op else value, when)
    return old


def _atomically(code: Worker, op: Op, place: Pointer, record: Value, paired: bool = False) -> Value:
    """Gives what was there, but only for the sum of one number."""
    if paired:  # Floats have no atomics of their own, so that two cost as much as one.
        parts = {i: record[i : i + 2] for i in range(0, record.length, 2)}
    else:
        parts = dict(enumerate(record))
    for i, part in parts.items():
        if paired or op is Op.MUL or (record.dtype.is_float and op is not Op.ADD):
            combine_by_swapping(code, place + i, op, part, code.literal(VarType.Bool, True))
        else:
            part = (place + i).atomic(op, part)
    return record if record.length else part


def update(code: Worker, op: Op, place: Pointer, record: Value, exclusive: Value) -> Value:
    """Combine one record into memory, which other threads may write to unless `exclusive`."""
    return code.either(
        exclusive,
        lambda: [plainly(op, place, record)],
        lambda: [_atomically(code, op, place, record)],
    )[0]


def _lanes(
    code: Worker,
    action: Action,
    base: Pointer,
    indices: Pointer,
    values: Pointer,
    active: Value,
    exclusive: Value,
) -> None:
    op, fields, uniform = action.op, action.fields, values.load()

    def visit(place: Pointer, slot: Pointer, change: Callable[..., Value] = plainly) -> None:
        value = slot.load(fields * (fields > 1)) if fields else uniform
        place = place.view(slot.dtype)
        old = change(op, place, value) if action.writes else place.load()
        if action.reads:
            slot.store(old)

    def every() -> None:
        # A processor may hold a load back until it knows where all earlier stores go.
        batch = min(_BATCH, code.width)
        with code.count(0, code.width, batch) as first:
            for i, place in enumerate([base + (indices + first)[i] for i in range(batch)]):
                visit(place, values.step(first, fields) + i * fields)

    def some(change: Callable[..., Value] = plainly) -> None:
        with code.each(active) as lane:
            visit(base + indices[lane], values.step(lane, fields), change)

    def alone() -> None:
        code.either((active == 2**code.width - 1) & action.dense, every, some)

    def shared() -> None:
        with code.each(active) as lane:  # Atomics would wait for one miss after the other.
            code.prefetch(base + indices[lane])
        some(partial(_atomically, code, paired=action.paired))

    code.either(exclusive | (op is None), alone, shared)


def access(
    code: Worker,
    action: Action,
    base: Pointer,
    index: Value,
    data: list[Value],
    mask: Value,
    exclusive: Value,
) -> Value:
    """`data` has the fields of one lane after the other. Gives what the lanes have read."""
    indices = code.temporary(U32, code.width * (1 + 2 * max(action.fields, 1)))
    values = (indices + code.width).view(data[0].dtype)
    indices.store(code.splat(index, code.width))
    for i, packet in enumerate(data):
        (values + i * code.width).store(code.splat(packet, code.width * bool(action.fields)))
    code.call(_lanes, action, base, indices, values, code.ballot(mask), exclusive)
    return values.load(code.width)


def exchange_each(
    code: Worker, base: Pointer, index: Value, mask: Value, values: list[Value]
) -> Value:
    """An atomic `exchange` in one lane after the other."""
    found, dtype = code.temporary(values[0].dtype, code.width), values[0].dtype
    found.store(code.full(dtype, code.width))
    with code.each(code.ballot(mask)) as lane:
        packets = (code.splat(x, code.width) for x in (index, *values))
        at, *own = (code.shuffle(packet, Shuffle.FROM, lane) for packet in packets)
        found[lane] = exchange(code, (base + at).view(dtype), mask.like(True), *own)
    return found.load(code.width)
