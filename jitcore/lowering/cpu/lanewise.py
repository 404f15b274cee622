"""Accesses that go one lane at a time. Each kind is a function, which all its uses share.

Operands and results pass through scratch memory, and the active lanes are the bits of a number.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.worker import Worker
from jitcore.lowering.memory import Pointer
from jitcore.lowering.warps import combine_by_swapping

_BATCH = 8


def plainly(op: Op | None, place: Pointer, value: Value, when: Value | bool = True) -> Value:
    """Combine a value into memory, or without an op overwrite it. Gives what was there."""
    old = place.load(value.length, when)
    place.store(old.apply(op, value) if op else value, when)
    return old


def _atomically(code: Worker, op: Op, place: Pointer, record: Value) -> None:
    count, always = max(record.length, 1), code.literal(VarType.Bool, True)

    def singly() -> None:
        for i in range(count):
            if op is Op.MUL or (record.dtype.is_float and op is not Op.ADD):
                combine_by_swapping(code, place + i, op, record[i], always)
            else:
                (place + i).atomic(op, record[i])

    if record.dtype is not VarType.Float32 or count % 2:
        return singly()

    def in_pairs() -> None:  # Floats have no atomics of their own, so two cost as much as one.
        for i in range(0, count, 2):
            combine_by_swapping(code, place + i, op, record[i : i + 2], always)

    code.either(code.flat(place).address & 7 == 0, in_pairs, singly)


def update(code: Worker, op: Op, place: Pointer, record: Value, exclusive: Value) -> None:
    """Combine one record into memory, which other threads may write to unless `exclusive`."""

    def alone() -> None:
        plainly(op, place, record)

    code.either(exclusive, alone, lambda: _atomically(code, op, place, record))


@contextmanager
def _each(code: Worker, active: Value) -> Iterator[Value]:
    """A loop over the active lanes."""
    left = code.variable(active)
    with code.when(active != 0), code.repeat() as again:
        yield left.value.apply(Op.TZCNT)
        left.value &= left.value - 1
        again(left.value != 0)


def _visit(
    code: Worker,
    base: Pointer,
    indices: Pointer,
    active: Value,
    visit: Callable[[Pointer, Value, int], object],
) -> None:
    """Call `visit(place, first, i)` for each active lane, which is the sum of those two."""
    batch = min(_BATCH, code.width)

    def every() -> None:
        # A processor may hold a load back until it knows where all earlier stores go.
        with code.count(0, code.width, batch) as first:
            for i, place in enumerate([base + (indices + first)[i] for i in range(batch)]):
                visit(place, first, i)

    def some() -> None:
        with _each(code, active) as lane:
            visit(base + indices[lane], lane, 0)

    code.either(active == 2**code.width - 1, every, some)


def _call(
    code: Worker,
    body: Callable[..., None],
    base: Pointer,
    index: Value,
    data: Value,
    mask: Value,
    *more: Hashable,
) -> Pointer:
    """Call `body(code, base, indices, values, active, *more)`. Gives the place of the values."""
    data = code.splat(data, data.length or code.width)
    indices = code.temporary(U32, code.width + data.length * data.dtype.itemsize // 4 + 1)
    values = (indices + code.width).view(data.dtype)
    indices.store(code.splat(index, code.width))
    values.store(data)
    code.call(body, base, indices, code.ballot(mask), data.dtype, code.width, *more)
    return values


def gather(code: Worker, base: Pointer, index: Value, mask: Value, word: VarType) -> Value:
    """The `word` that starts at each index."""
    return _call(code, _gather, base, index, code.literal(word, 0), mask).load(code.width)


def _gather(
    code: Worker, base: Pointer, indices: Pointer, active: Value, word: VarType, width: int
) -> None:
    values = (indices + width).view(word)

    def copy(place: Pointer, first: Value, i: int) -> None:
        (values + first)[i] = place.view(word).load()

    _visit(code, base, indices, active, copy)


def write(
    code: Worker,
    op: Op | None,
    exclusive: Value,
    base: Pointer,
    index: Value,
    data: Value,
    mask: Value,
) -> None:
    """`data` is a scalar for all lanes, or has an element or a whole record for each."""
    _call(code, _write, base, index, data, mask, op, data.length // code.width, exclusive)


def _write(
    code: Worker,
    base: Pointer,
    indices: Pointer,
    active: Value,
    dtype: VarType,
    width: int,
    op: Op | None,
    count: int,
    exclusive: Value,
) -> None:
    values = (indices + width).view(dtype)
    uniform = values.load()

    def record(first: Value, i: int = 0) -> Value:
        return (
            (values.step(first, count) + i * count).load(count * (count > 1)) if count else uniform
        )

    def alone() -> None:
        _visit(code, base, indices, active, lambda at, *lane: plainly(op, at, record(*lane)))

    def shared() -> None:
        assert op
        with _each(code, active) as lane:  # Atomics would wait for one miss after the other.
            code.prefetch(base + indices[lane])
        with _each(code, active) as lane:
            _atomically(code, op, base + indices[lane], record(lane))

    code.either(exclusive if op else code.literal(VarType.Bool, True), alone, shared)


def increment(code: Worker, exclusive: Value, base: Pointer, index: Value, mask: Value) -> Value:
    """Add 1 for each active lane, which gets the number from before."""
    zero = code.literal(base.dtype, 0)
    return _call(code, _increment, base, index, zero, mask, not index.length, exclusive).load(
        code.width
    )


def _increment(
    code: Worker,
    base: Pointer,
    indices: Pointer,
    active: Value,
    dtype: VarType,
    width: int,
    is_uniform: bool,
    exclusive: Value,
) -> None:
    values = (indices + width).view(dtype)

    def add(place: Pointer, amount: Value) -> Value:
        return code.either(
            exclusive,
            lambda: [plainly(Op.ADD, place, amount)],
            lambda: [place.atomic(Op.ADD, amount)],
        )[0]

    if not is_uniform:
        with _each(code, active) as lane:
            values[lane] = add(base + indices[lane], code.literal(dtype, 1))
        return
    with code.when(active != 0):  # One counter for all lanes: threads contend for it once a packet.
        number = code.variable(add(base + indices[0], active.apply(Op.POPCNT).cast(dtype)))
        with _each(code, active) as lane:
            values[lane] = number.value
            number.value += 1
