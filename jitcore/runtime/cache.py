"""The memory cache of kernels, which also decides which numbers are compiled in.

A kernel's structure is its instructions without the values of their numbers (`walk.Code`).
A structure is first compiled with its numbers as literals, but for those marked as CHANGING. When
it returns with other values, all its floats and the integers that differed become arguments; if
further integers keep changing, all.
Numbers that were equal both times share an argument, so that the passes still see what is the same.
"""

from __future__ import annotations

import itertools
import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from jitcore.backends.interface import Binary, Device, Launcher
from jitcore.ir.fragments import inline
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, Precision
from jitcore.ir.passes.owned import combine_in_place
from jitcore.ir.passes.snapshots import take_snapshots
from jitcore.runtime import diagnostics, disk, plans
from jitcore.runtime.walk import Code
from jitcore.tracing.flags import flags
from jitcore.tracing.node import CHANGING, lock

CAPACITY = 1024
"""Structures kept in memory. Each has the kernel with its first numbers, and the latest one."""

MAX_COMPILATIONS = 5
"""Of one structure, whatever its floats and integers do. Bools steer regions, so they may stay."""

Numbers = tuple[int, ...]
"""The bits of the numbers in a structure, one for each use."""


class Program(NamedTuple):
    """A kernel that is ready to launch."""

    launcher: Launcher
    kernel: Kernel
    binary: Binary
    name: str  # Its key in the disk cache.
    has_regions: bool


class Found(NamedTuple):
    """A program, the arguments that make it compute what was asked for, and where it came from."""

    program: Program
    arguments: list[int]
    source: str  # "memory", "disk" or "compiler"


@dataclass(slots=True)
class _Entry:
    numbers: Numbers
    specific: Found
    latest: Program
    varying: list[int] = field(default_factory=list)  # For each argument, a position in `numbers`.
    sources: list[int] = field(default_factory=list)  # Positions in `numbers + arguments`.
    compilations: int = 1
    used: int = 0

    def pass_as_arguments(self, places: dict[int, int]) -> None:
        """Note which numbers the latest program takes as which of its arguments."""
        count = len(self.numbers)
        self.varying = list({argument: i for i, argument in places.items()}.values())
        self.sources = [count + places[i] if i in places else i for i in range(count)]


_entries: dict[tuple[object, ...], _Entry] = {}
_clock = itertools.count()


def _numbers(code: Code) -> list[int]:
    return [value for value, instr in enumerate(code.instrs) if instr.op is Op.LITERAL]


def _specialize(code: Code, numbers: Numbers, arguments: dict[int, int], buffers: int) -> Kernel:
    """The numbers become literals, but for those whose positions `arguments` has."""
    instrs = [*code.instrs]
    for i, value in enumerate(_numbers(code)):
        op, attr = (Op.ARGUMENT, arguments[i]) if i in arguments else (Op.LITERAL, numbers[i])
        instrs[value] = instrs[value]._replace(op=op, attr=attr)
    instrs = inline(instrs)
    for value, instr in enumerate(() if flags.contract else instrs):
        if instr.op is Op.MUL and instr.dtype.is_float:
            instrs[value] = instr._replace(attr=Precision.UNFUSED)
    kernel = Kernel(tuple(instrs), buffers, len(set(arguments.values())))
    return combine_in_place(take_snapshots(kernel))


def _obtain(device: Device, kernel: Kernel, reason: str = "") -> tuple[Program, str]:
    name = disk.key(device.fingerprint, kernel)
    binary, source = disk.read(name), "disk"
    if binary is None:
        diagnostics.count_compilation()
        start = time.perf_counter()
        binary, source = device.compile(kernel), "compiler"
        elapsed = 1e3 * (time.perf_counter() - start)
        level, text = logging.INFO, f"compiled kernel {name:.32} for {device} in {elapsed:.1f} ms"
        disk.write(name, binary)
    else:
        level, text = logging.DEBUG, f"read kernel {name:.32} for {device} from the disk cache"
    diagnostics.messages.append((level, text + diagnostics.explain(kernel, reason)))
    launcher = device.load(kernel, binary)
    return Program(launcher, kernel, binary, name, bool(kernel.find(Op.REGION))), source


def lookup(device: Device, code: Code, numbers: Numbers, buffers: int, passed: int = 0) -> Found:
    """Find or compile the program for a walk's result, or a routine with `passed` arguments."""
    key = (device, flags.contract, buffers, code)
    entry = _entries.get(key)
    if entry is None:
        marked = {instr.args[0] for instr in code.instrs if instr.attr is CHANGING}
        positions = [i for i, value in enumerate(_numbers(code)) if value in marked]
        places = dict(zip(positions, itertools.count()))
        kernel = _specialize(code, numbers, places, buffers)
        program, source = _obtain(device, kernel._replace(arguments=passed + len(places)))
        if len(_entries) >= CAPACITY:
            for old, _ in sorted(_entries.items(), key=lambda item: item[1].used)[: CAPACITY // 8]:
                del _entries[old]
        specific = Found(program, [numbers[i] for i in places], "memory")
        entry = _entries[key] = _Entry(numbers, specific, program, used=next(_clock))
        entry.pass_as_arguments(places)
        return specific._replace(source=source)
    entry.used, first, source = next(_clock), entry.numbers, "memory"
    if numbers == first:
        return entry.specific
    arguments = [numbers[i] for i in entry.varying]
    if (*map([*first, *arguments].__getitem__, entry.sources),) != numbers:
        places = _arguments(entry, code, numbers)
        kernel = _specialize(code, numbers, places, buffers)
        entry.latest, source = _obtain(device, kernel, _changed(code, first, numbers))
        entry.pass_as_arguments(places)
        entry.compilations += 1
        arguments = [numbers[i] for i in entry.varying]
    return Found(entry.latest, arguments, source)


def _changed(code: Code, first: Numbers, numbers: Numbers) -> str:
    dtypes = (code.instrs[value].dtype for value in _numbers(code))
    changed = dict.fromkeys(row for row in zip(dtypes, first, numbers) if row[1] != row[2])
    shown = [f"{dtype.decode(a):g} to {dtype.decode(b):g}" for dtype, a, b in [*changed][:4]]
    return f"Python numbers have changed ({', '.join(shown)}), and are arguments from now on"


def _arguments(entry: _Entry, code: Code, numbers: Numbers) -> dict[int, int]:
    """For the positions of the numbers that are no longer compiled in, their arguments."""
    first, last = entry.numbers, entry.compilations + 1 >= MAX_COMPILATIONS
    earlier = {i for i, source in enumerate(entry.sources) if source != i}
    dtypes = [code.instrs[value].dtype for value in _numbers(code)]
    groups: dict[object, int] = {}
    return {
        i: groups.setdefault(i if entry.compilations > 1 else (dtype, old, new), len(groups))
        for i, (dtype, old, new) in enumerate(zip(dtypes, first, numbers))
        if dtype.is_float or new != old or i in earlier or (last and dtype.is_integer)
    }


def programs() -> list[Program]:
    """All programs in memory."""
    both = [(entry.specific.program, entry.latest) for entry in _entries.values()]
    return [program for first, latest in both for program in (first, latest)[first is latest :]]


def flush_kernel_cache() -> None:
    """Unload all compiled kernels. The disk cache keeps its copies."""
    with lock:
        _entries.clear()
        plans.forget()
