"""Cooperative vectors. One lies in scratch memory, as a packet of lanes for each element.

An element-wise op or a MATVEC waits until its result is needed in memory. Then it runs in one
loop with all that it was waiting for, and only what is used outside that loop is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from jitcore.backends.llvm import arithmetic, formats
from jitcore.backends.llvm.frame import Frame
from jitcore.backends.llvm.products import Products
from jitcore.backends.llvm.writer import SIZES, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Region
from jitcore.ir.ops import Op

_MAX_EPILOGUE = 8
"""The most ops that follow a MATVEC within its loop, which repeats them for each of its rows."""

_ALIASES = {Op.PIN: 1, Op.RESULT: 1, Op.CHECK: 0}  # With the operand that they stand for.


def held_as(dtype: VarType) -> VarType:
    return dtype.wide if dtype.is_half else dtype


class Vectors:
    """Emits the vector instructions of one kernel, and reuses the memory of dead vectors."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.code, self.width = frame, frame.code, frame.width
        self.instrs, self.products = frame.kernel.instrs, Products(frame)
        self._names: dict[int, int] = {}  # For each vector, the one whose memory it shares.
        self._users: dict[int, set[int]] = defaultdict(set)  # Those that have yet to run.
        for value, instr in enumerate(self.instrs):
            if instr.length and instr.op in _ALIASES:
                self._names[value] = self._names[instr.args[_ALIASES[instr.op]]]
                continue
            if instr.length:
                self._names[value] = value
            for vector in self._vectors(instr.args):
                self._users[vector].add(instr.args[0] if instr.op is Op.REGION else value)
        self._waiting: set[int] = set()
        self._offsets: dict[int, int] = {}
        self._owned: set[int] = set()  # The vectors that were made in the innermost open block.

    def _vectors(self, values: Iterable[int]) -> list[int]:
        return [self._names[value] for value in values if value in self._names]

    def _allocate(self, vector: int) -> None:
        instr = self.instrs[vector]
        nbytes = instr.length * self.width * held_as(instr.dtype).itemsize
        self._offsets[vector] = self.frame.borrow(nbytes)
        self._owned.add(vector)

    def _finish(self, user: int, operands: Iterable[int]) -> None:
        """Note that an instruction has run."""
        for vector in self._vectors(operands):
            self._users[vector].discard(user)
            self._release(vector)

    def _release(self, vector: int) -> None:
        # One from outside a region has to wait for its end, since the body may run again.
        if vector in self._owned and not self._users[vector]:
            self._owned.remove(vector)
            self.frame.give_back(self._offsets.pop(vector))

    def _read(self, value: int, position: Reg) -> Reg:
        """An element of a vector that is not waiting, or a scalar."""
        if value not in self._names:
            return self.frame.regs[value]
        vector = self._names[value]
        instr = self.instrs[vector]
        if instr.op is Op.VECTOR:
            return self.products.constant(instr, position)
        base = self.frame.local(self._offsets[vector])
        return self.frame.load(base, position * self.width, held_as(instr.dtype), self.width)

    def _write(self, vector: int, position: Reg, item: Reg) -> None:
        base, dtype = self.frame.local(self._offsets[vector]), held_as(self.instrs[vector].dtype)
        self.frame.store(base, position * self.width, dtype, item, self.width)

    def defer(self, value: int, instr: Instr, *_: Reg | None) -> None:
        if instr.op is Op.MATVEC:
            self._compute(instr.args[2:])
        self._waiting.add(value)

    def _compute(self, values: Iterable[int]) -> None:
        """Make sure that these values are not waiting."""
        for vector in self._vectors(values):
            while vector in self._waiting:
                group = self._waiting_for(vector)
                products = [value for value in group if self.instrs[value].op is Op.MATVEC]
                if len(products) > 1 or (products and len(group) > 1 + _MAX_EPILOGUE):
                    for product in products:
                        self._run([product])
                else:
                    self._run(sorted(group, key=lambda value: (value not in products, value)))

    def _waiting_for(self, vector: int) -> list[int]:
        group, stack = set(), [vector]
        while stack:
            if (value := stack.pop()) in self._waiting and value not in group:
                group.add(value)
                stack += self._vectors(self.instrs[value].args)
        return sorted(group)

    def _run(self, group: list[int]) -> None:
        """Emit one loop for element-wise ops, the first of which may be a MATVEC instead."""
        self._waiting.difference_update(group)
        members, head = set(group), self.instrs[group[0]]
        stored = [value for value in group if self._users[value] - members]
        for value in stored:
            self._allocate(value)
        if head.op is Op.MATVEC:
            kind, bias = formats.IN_REGISTER[head.dtype], head.args[3:]
            with self._address(head.args[2], kind) as x, self.products.row_blocks(head) as rows:
                zero = self.code.constant(kind, 0)
                biases = [self._read(bias[0], row) if bias else zero for row in rows]
                biases = [item.resized(kind) for item in biases]
                for row, total in zip(rows, self.products.matvec(head, rows[0], x, biases)):
                    self._element(group[1:], stored, row, {group[0]: total})
        else:
            with self.code.count(head.length) as position:
                self._element(group, stored, position, {})
        for value in group:
            self._finish(value, self.instrs[value].args)

    def _element(
        self, group: list[int], stored: list[int], position: Reg, items: dict[int, Reg]
    ) -> None:
        for value in group:
            op, dtype, _, _, args = self.instrs[value]
            names = [self._names.get(arg, arg) for arg in args]
            items.update({name: self._read(name, position) for name in names if name not in items})
            source, operands = self.instrs[args[-1]].dtype, [items[name] for name in names]
            items[value] = arithmetic.compute(op, source, dtype, operands, self.frame.target)
        for value in stored:
            self._write(value, position, items[value])

    @contextmanager
    def _address(self, value: int, kind: str, mask: Reg | None = None) -> Iterator[Reg]:
        """Where a vector lies with elements of this kind, and with zeros where it is masked."""
        frame, vector = self.frame, self._names[value]
        instr = self.instrs[vector]
        usable = vector in self._offsets and formats.IN_REGISTER[instr.dtype] == kind
        if usable and mask is None:
            yield frame.local(self._offsets[vector])
            return
        spare = frame.borrow(instr.length * self.width * SIZES[kind])

        def copy() -> list[Reg]:
            with self.code.count(instr.length) as position:
                item = self._read(vector, position).resized(kind).splat(self.width)
                address = frame.local(spare).at(kind, position * self.width)
                address.store(item if mask is None else mask.select(item, 0))
            return [frame.local(spare)]

        if usable and mask is not None:
            yield self.code.either(mask.all(), lambda: [frame.local(self._offsets[vector])], copy)[
                0
            ]
        else:
            yield copy()[0]
        frame.give_back(spare)

    def pack(self, value: int, instr: Instr, *items: Reg) -> None:
        self._allocate(value)
        for position, item in enumerate(items):
            self._write(value, self.code.index(position), item)

    def extract(self, value: int, instr: Instr, _: None) -> Reg:
        self._compute(instr.args)
        item = self._read(instr.args[0], self.code.index(instr.attr))
        self._finish(value, instr.args)
        return item

    def outer(self, value: int, instr: Instr, *operands: Reg) -> None:
        self._compute(instr.args)
        kind, mask = formats.IN_REGISTER[instr.dtype], operands[-1]
        with (
            self._address(instr.args[2], kind, mask) as a,
            self._address(instr.args[3], kind, mask) as b,
        ):
            self.products.outer(instr, a, b)
        self._finish(value, instr.args)

    def _assign(self, params: Sequence[int], sources: Sequence[int]) -> None:
        """Copy vectors to parameters, as if all at once."""
        by_length: dict[int, dict[int, int]] = defaultdict(dict)
        for param, source in zip(params, sources):
            if self.instrs[param].length:
                by_length[self.instrs[param].length][param] = source
        for length, copies in by_length.items():
            with self.code.count(length) as position:
                items = [self._read(source, position) for source in copies.values()]
                for param, item in zip(copies, items):
                    self._write(param, position, item)

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Around a region: give its parameters their first values, and keep what it may read."""
        self._compute(sorted(self._waiting, reverse=True))
        params = self._vectors(region.params)
        for param in params:
            self._allocate(param)
        self._assign(params, [self.instrs[param].args[1] for param in params])
        for param in params:
            self._finish(param, self.instrs[param].args)
        outside, self._owned = self._owned, set()
        yield
        self._owned = outside
        for vector in sorted(outside):
            self._release(vector)

    def advance(self, region: Region) -> None:
        """At the end of a region's body: give its parameters their next values."""
        self._compute(region.nexts)
        self._assign(region.params, region.nexts)
        self._finish(region.scope, region.params + region.nexts)
