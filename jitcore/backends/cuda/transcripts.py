"""The driver calls of a fixed list of commands, written out as one function of their addresses.

That spares a repetition all buffers, and all that a launch works out from their sizes.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from jitcore.backends.buffers import PADDING, Buffer, Lent
from jitcore.backends.cuda.launcher import DriverCall, Gpu
from jitcore.backends.interface import Commands, Transcript
from jitcore.ir.dtypes import VarType


@dataclass(frozen=True)
class _Address:
    """Stands for a place in the buffer with some number."""

    number: int
    offset: int = 0

    def __add__(self, offset: int) -> _Address:
        return _Address(self.number, self.offset + offset)


def transcribe(
    device: Gpu, commands: Commands, inputs: Sequence[tuple[VarType, int]]
) -> Transcript | None:
    """The driver calls of some commands as one function, or None if a kernel has too many
    parameters."""
    sizes: list[int] = []

    def stand_in(dtype: VarType, size: int, owner: object = None) -> Lent:
        sizes.append(-(-size * dtype.itemsize // PADDING) * PADDING)
        return Lent(cast(int, _Address(len(sizes) - 1)), dtype, size, owner)

    given: list[Buffer] = [stand_in(dtype, size, device) for dtype, size in inputs]
    calls: list[DriverCall] = []
    lender, device.pool.lender, device.transcript = device.pool.lender, stand_in, calls
    try:
        results = commands(given)
    except NotImplementedError:
        return None
    finally:
        device.pool.lender, device.transcript = lender, None
    names = {cast(_Address, x.address).number: f"a{i}" for i, x in enumerate(given + results)}
    parameters = ", ".join(["stream", "record", "scratch", *names.values()])
    scratch_bytes = _place_temporaries(calls, sizes, names)
    constants: dict[str, object] = {}

    def spelled(value: object) -> str:
        if isinstance(value, _Address):
            return f"{names[value.number]} + {value.offset}".removesuffix(" + 0")
        if value is device.stream or value is device.reports:
            return "stream" if value is device.stream else "record"
        constants[name := f"constant{len(constants)}"] = value
        return name

    lines = [f"def calls({parameters}):"]
    for function, args in calls:
        call = f"{spelled(function)}({', '.join(map(spelled, args))})"
        lines.append(f"if (status := {call}) and status[0]: return status")
    exec(compile("\n ".join([*lines, "return (0,)"]), "<driver calls>", "exec"), constants)
    written = constants.pop("calls")

    def issue(*addresses: int) -> None:
        stream, record = device.stream, device.reports.current()[0]
        device.with_room(device.context.call, written, stream, record, *addresses)

    return Transcript(issue, scratch_bytes)


def _place_temporaries(calls: list[DriverCall], sizes: list[int], names: dict[int, str]) -> int:
    """Name the other buffers by offsets in one block, and return its size."""
    uses = [{x.number for x in args if isinstance(x, _Address)} - names.keys() for _, args in calls]
    last = {number: at for at, numbers in enumerate(uses) for number in numbers}
    free, end = collections.defaultdict[int, list[str]](list), 0
    for at, numbers in enumerate(uses):
        for number in sorted(numbers - names.keys()):
            if not free[sizes[number]]:
                free[sizes[number]].append(f"scratch + {end}")
                end += sizes[number]
            names[number] = free[sizes[number]].pop()
        for number in numbers:
            if last[number] == at:
                free[sizes[number]].append(names[number])
    return end
