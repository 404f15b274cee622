"""Cooperative vectors. One lies in scratch memory, as a packet of lanes for each element.

An element-wise op or a MATVEC waits until its result is needed in memory. Then it runs in one
loop with all that it was waiting for, and only what is used outside that loop is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Region
from jitcore.ir.ops import Op
from jitcore.lowering.cpu.matvec import Products
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.worker import Worker, held_as
from jitcore.lowering.pointers import Pointer

_MAX_EPILOGUE = 8
"""The most ops that follow a MATVEC within its loop, which repeats them for each of its rows."""

_ALIASES = {Op.PIN: 1, Op.RESULT: 1, Op.CHECK: 0}  # With the operand that they stand for.


class Vectors:
    """Lowers the vector instructions of one kernel, and reuses the memory of dead vectors."""

    def __init__(
        self, code: Worker, plan: Plan, products: Products, scalars: Mapping[int, Value]
    ) -> None:
        self.code, self.width, self.instrs = code, code.width, plan.kernel.instrs
        self.products, self._scalars = products, scalars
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
        self._places: dict[int, Pointer] = {}
        self._free: dict[int, list[Pointer]] = defaultdict(list)  # By their bytes for each lane.
        self._owned: set[int] = set()  # The vectors that were made in the innermost open block.

    def _vectors(self, values: Iterable[int]) -> list[int]:
        return [self._names[value] for value in values if value in self._names]

    def _borrow(self, dtype: VarType, length: int) -> Pointer:
        free = self._free[length * dtype.itemsize]
        return free.pop().view(dtype) if free else self.code.scratch(dtype, length * self.width)

    def _give_back(self, place: Pointer, length: int) -> None:
        self._free[length * place.dtype.itemsize].append(place)

    def _allocate(self, vector: int) -> None:
        instr = self.instrs[vector]
        self._places[vector] = self._borrow(held_as(instr.dtype), instr.length)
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
            self._give_back(self._places.pop(vector), self.instrs[vector].length)

    def _read(self, value: int, first: Value, i: int = 0) -> Value:
        """Element `first + i` of a vector that is not waiting, or a scalar."""
        if value not in self._names:
            return self._scalars[value]
        vector = self._names[value]
        instr = self.instrs[vector]
        if instr.op is Op.VECTOR:
            return self.code.held(self.products.staged(instr) + first + i, instr.dtype)
        place = self._places[vector].step(first, self.width) + i * self.width
        return self.code.held(place, instr.dtype, self.width)

    def _write(self, vector: int, item: Value, first: Value, i: int = 0) -> None:
        place = self._places[vector].step(first, self.width) + i * self.width
        self.code.hold(place, self.code.splat(item, self.width))

    def defer(self, value: int, instr: Instr, *_: Value | None) -> None:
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
            with (
                self._place(head.args[2], held_as(head.dtype)) as x,
                self.products.row_blocks(head) as (first, height),
            ):
                zero, bias = self.code.literal(x.dtype, 0), head.args[3:]
                biases = [self._read(bias[0], first, i) if bias else zero for i in range(height)]
                for i, total in enumerate(self.products.matvec(head, first, x, biases)):
                    self._element(group[1:], stored, {group[0]: total}, first, i)
        else:
            with self.code.count(0, head.length) as position:
                self._element(group, stored, {}, position)
        for value in group:
            self._finish(value, self.instrs[value].args)

    def _element(
        self, group: list[int], stored: list[int], items: dict[int, Value], first: Value, i: int = 0
    ) -> None:
        for value in group:
            op, dtype, _, _, args = self.instrs[value]
            names = [self._names.get(arg, arg) for arg in args]
            items.update({name: self._read(name, first, i) for name in names if name not in items})
            items[value] = self.code.map(op, dtype, *[items[name] for name in names])
        for value in stored:
            self._write(value, items[value], first, i)

    @contextmanager
    def _place(self, value: int, dtype: VarType, mask: Value | None = None) -> Iterator[Pointer]:
        """Where a vector lies with elements of this type, and with zeros where it is masked."""
        code, vector = self.code, self._names[value]
        place, length = self._places.get(vector), self.instrs[vector].length
        usable = place if place and place.dtype is dtype else None
        if usable and mask is None:
            yield usable
            return
        spare = self._borrow(dtype, length)

        def copy() -> list[Value]:
            with code.count(0, length) as position:
                item = code.splat(self._read(vector, position).cast(dtype), self.width)
                spare.step(position, self.width).store(
                    item if mask is None else select(mask, item, 0)
                )
            return [code.flat(spare).address]

        if usable and mask is not None:
            (address,) = code.either(code.all(mask), lambda: [code.flat(usable).address], copy)
        else:
            (address,) = copy()
        yield replace(spare, address=address, offset=0)
        self._give_back(spare, length)

    def pack(self, value: int, instr: Instr, *items: Value) -> None:
        self._allocate(value)
        for position, item in enumerate(items):
            self._write(value, item, self.code.index(position))

    def extract(self, value: int, instr: Instr, _: None) -> Value:
        self._compute(instr.args)
        item = self._read(instr.args[0], self.code.index(instr.attr))
        self._finish(value, instr.args)
        return item

    def outer(self, value: int, instr: Instr, *operands: Value) -> None:
        self._compute(instr.args)
        dtype, mask = held_as(instr.dtype), operands[-1]
        with (
            self._place(instr.args[2], dtype, mask) as a,
            self._place(instr.args[3], dtype, mask) as b,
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
            with self.code.count(0, length) as position:
                items = [self._read(source, position) for source in copies.values()]
                for param, item in zip(copies, items):
                    self._write(param, item, position)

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
