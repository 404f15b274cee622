"""Recording one call's commands, and replaying them on other buffers.

A recording numbers *values*: the inputs first, then each buffer as it is allocated or opened for
writing. Which values share memory is no part of it, and is decided anew by every replay.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import VarType
from jitcore.runtime import commands
from jitcore.runtime.cache import Found
from jitcore.runtime.script import Script, listed
from jitcore.tracing.node import LITERAL, Node, data


class _Step(NamedTuple):
    """A line of the replay, which has value i in the variable `bi`."""

    line: str
    values: tuple[int, ...]
    source: int | None = None  # What it opens for writing. The line then has a gap for `reuse`.
    new: tuple[Device, VarType, int] | None = None  # What it allocates.


def _heirs(steps: list[_Step], finished: list[set[int]]) -> dict[int, int]:
    """The values that take over the buffer of one that is `finished`, rather than allocate.

    A buffer waits for that only while the pool is asked for nothing, so no more memory is needed.
    """
    sources = {step.source for step in steps}
    kinds = {step.values[0]: step.new for step in steps if step.new}
    idle: dict[object, list[int]] = {}
    heirs = {}
    for step, values in zip(steps, finished):
        if idle.get(step.new):
            heirs[step.values[0]] = idle[step.new].pop()
        elif step.new or step.source is not None:
            idle.clear()
        for value in kinds.keys() & (values - sources):
            idle.setdefault(kinds[value], []).append(value)
    return heirs


class Recorder:
    """Listens to the commands of a call whose only data are `inputs`, distinct evaluated nodes."""

    def __init__(self, inputs: Sequence[Node], script: Script) -> None:
        self.inputs = inputs  # Held, like the constants, so that nothing overwrites them.
        self.obstacle: str | None = None  # Why no replay can stand for the call.
        self.overwrites = False  # Whether a replay may write to the memory of an input.
        self.constants: dict[int, Node] = {}
        self._steps: list[_Step] = []
        self._script, self._count = script, 0
        self._values: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()
        for node in inputs:
            self._define(node.buffer)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        commands.current.listener = self
        try:
            yield
        finally:
            commands.current.listener = None

    def _define(self, buffer: Buffer | None) -> int:
        if buffer is not None:
            self._values[buffer] = self._count
        self._count += 1
        return self._count - 1

    def _find(self, buffer: Buffer) -> int:
        if buffer not in self._values:
            self.obstacle = self.obstacle or _unreachable(buffer)
            self._define(buffer)
        return self._values[buffer]

    def _value(self, node: Node) -> int:
        """The number of an evaluated or literal node."""
        if node.op is not LITERAL:
            return self._find(node.buffer)
        self.constants[self._count] = node
        return self._define(None)

    def allocated(self, device: Device, buffer: Buffer, bits: int | None) -> None:
        script, value = self._script, self._define(buffer)
        pool, dtype = script.constant(device.pool), script.constant(buffer.dtype)
        line = f"b{value} = {pool}.allocate({dtype}, {buffer.size})"
        self._steps.append(_Step(line, (value,), new=(device, buffer.dtype, buffer.size)))
        if bits is not None:
            line = script.call(commands.fill, script.constant(device), f"b{value}", str(bits))
            self._steps.append(_Step(line, (value,)))

    def uploaded(self, node: Node) -> None:
        self.constants[self._define(node.buffer)] = node

    def opened(self, device: Device, source: Buffer, target: Buffer) -> None:
        script, old, new = self._script, self._find(source), self._define(target)
        call = script.call(commands.writable, script.constant(device), f"b{old}", "{reuse}")
        self._steps.append(_Step(f"b{new} = {call}", (old, new), old))

    def launching(
        self, device: Device, found: Found, lanes: int, buffers: Sequence[Buffer]
    ) -> None:
        script, values = self._script, tuple(map(self._find, buffers))
        arguments = map(script.constant, (device, found._replace(source="memory"), lanes))
        line = script.call(commands.launch, *arguments, listed(f"b{value}" for value in values))
        self._steps.append(_Step(line, values))

    def give_up(self, reason: str) -> None:
        self.obstacle, commands.current.listener = self.obstacle or reason, None

    def reading(self, source: Buffer) -> None:
        self.give_up(
            "it reads an array back (through .numpy(), x[i], print, `if x:` or evaluated control "
            "flow). Return the array, or branch with select, if_stmt or a symbolic while_loop"
        )

    def lines(
        self,
        names: Mapping[Node, str],
        outputs: Sequence[Node],
        spare: Callable[[Node], str | None],
    ) -> list[str]:
        """Lines that run the commands again, and set `output0` and so on. See `obstacle` after.

        They find the inputs in the variables `names`. `spare` gives an expression for whether an
        input may be overwritten, which holds only once its variable is gone.
        """
        values, script = list(map(self._value, outputs)), self._script
        given = {value: names.get(node) for value, node in enumerate(self.inputs)}
        given |= {value: script.constant(node) for value, node in self.constants.items()}
        used, finished = set(values), []
        for step in reversed(self._steps):
            finished.append(set(step.values) - used)
            used.update(step.values)
        finished.reverse()
        heirs, released, work = _heirs(self._steps, finished), [], []
        kept = given.keys() | heirs.values()
        for (line, operands, source, new), last in zip(self._steps, finished):
            reuse = str(source in last and source not in given)
            is_input = source in last and source < len(self.inputs) and given[source]
            if is_input and source is not None and (test := spare(self.inputs[source])):
                released += [f"del {given[source]}", f"spare{source} = {test}"]
                reuse, self.overwrites = f"spare{source}", True
            if new and (old := heirs.get(operands[0])) is not None:
                line = f"b{operands[0]} = b{old}; b{old}.reports = (); del b{old}"
            work += [line.format(reuse=reuse), *(f"del b{value}" for value in last - kept)]
        for value in used & given.keys():
            if given[value] is None:
                self.obstacle = self.obstacle or _unreachable(self.inputs[value].buffer)
        read = {value for step in self._steps for value in step.values if value in given}
        lines = [f"b{value} = {given[value]}.buffer" for value in read]
        lines += [*released, *work]
        for i, (value, node) in enumerate(zip(values, outputs)):
            made = given.get(value) or script.call(data, script.constant(node.device), f"b{value}")
            lines.append(f"output{i} = {made}")
        return lines


def _unreachable(buffer: Buffer) -> str:
    return (
        f"it uses a {buffer.dtype.name} array of width {buffer.size} that its arguments, its "
        "closure and its globals do not lead to. Pass it as an argument, or return it from state_fn"
    )
