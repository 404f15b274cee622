"""Long vectors in a kernel without tensor cores. They would overflow the registers, and take the
assembler minutes, so they lie in each thread's local memory and element-wise ops loop over them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from jitcore.backends.cuda import elementwise
from jitcore.backends.cuda.assembly import at
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.vectors import Vectors
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op

MAX_IN_REGISTERS = 16
_SHARING = {Op.PIN, Op.RESULT, Op.CHECK, Op.PARAM, Op.REGION}  # Their vectors outlive their uses.


class LocalVectors(Vectors):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._uses = context.kernel.uses()
        self._names: dict[int, str] = {}
        self._waiting: list[int] = []  # Consecutive element-wise ops, which share a loop.
        self._last_uses = {
            arg: user for user, instr in enumerate(self.instrs) for arg in instr.args
        }
        self._reusable: list[int] = []  # Vectors whose memory is free after their last use.
        scopes = context.placement.scopes
        self._lasting = {
            arg
            for user, instr in enumerate(self.instrs)
            for arg in (*instr.args, user)
            if instr.op in _SHARING or scopes[arg] != scopes[user]
        }

    def _allocate(self, value: int, now: int) -> None:
        """Find memory for a vector. The instructions of its block before `now` have run.

        The driver reserves a thread's local memory for every thread that the device can hold.
        """
        instrs, scopes = self.instrs, self.context.placement.scopes
        _, dtype, length, *_ = instrs[value]
        for old in self._reusable:
            alike = (instrs[old].dtype, instrs[old].length, scopes[old]) == (
                dtype,
                length,
                scopes[value],
            )
            if alike and self._last_uses[old] < now:
                self._reusable.remove(old)
                self._names[value] = self._names[old]
                break
        else:
            self._names[value] = self.asm.reserve_local(length * dtype.itemsize)
        if value not in self._lasting:
            self._reusable.append(value)

    def _address(self, value: int, index: str | int) -> str:
        dtype = self.instrs[value].dtype
        if isinstance(index, int):
            return at(self._names[value], index * dtype.itemsize)
        return at(self.asm.element(self.asm.copy(self._names[value], "b64"), index, dtype.itemsize))

    def _load(self, value: int, index: str | int) -> str:
        return self.context.load("local", self.instrs[value].dtype, self._address(value, index))

    def _store(self, value: int, index: str | int, register: str) -> None:
        self.context.store("local", self.instrs[value].dtype, self._address(value, index), register)

    def _flush(self) -> None:
        group, self._waiting = self._waiting, []
        if not group:
            return
        inside = Counter(arg for value in group for arg in self.instrs[value].args)
        with self.asm.count(0, self.instrs[group[0]].length) as index:
            items = {
                arg: self._load(arg, index) if self.instrs[arg].length else self.context.scalar(arg)
                for arg in inside
                if arg not in group
            }
            for value in group:
                args = [items[arg] for arg in self.instrs[value].args]
                items[value] = elementwise.emit(self.context, self.instrs[value], args)
                if self._uses[value] > inside[value]:
                    self._allocate(value, group[0])
                    self._store(value, index, items[value])

    def map(self, value: int, instr: Instr) -> None:
        if self._waiting and self.instrs[self._waiting[0]].length != instr.length:
            self._flush()
        self._waiting.append(value)

    def define_elements(self, value: int, elements: list[str]) -> None:
        if value not in self._names:
            self._flush()
            self._allocate(value, value)
        for position, element in enumerate(elements):
            self._store(value, position, element)

    def element(self, value: int, position: int) -> str:
        self._flush()
        return self._load(value, position)

    def elements(self, value: int) -> list[str]:
        return [self.element(value, position) for position in range(self.instrs[value].length)]

    def alias(self, value: int, source: int) -> None:
        self._flush()
        self._names[value] = self._names[source]

    def define_copy(self, value: int, source: int) -> None:
        self.define_elements(value, self.elements(source))

    def read_for(self, param: int, value: int) -> list[str]:
        return self.elements(value)

    def overwrite(self, param: int, registers: list[str]) -> None:
        self.define_elements(param, registers)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._flush()
        yield
