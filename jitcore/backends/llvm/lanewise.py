"""Accesses that go one lane at a time. Each kind is a function, which all its uses share.

Operands and results pass through scratch memory, and the active lanes are the bits of a number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jitcore.backends.llvm.arithmetic import RULES
from jitcore.backends.llvm.formats import IN_MEMORY
from jitcore.backends.llvm.frame import Frame
from jitcore.backends.llvm.writer import Loop, Reg
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.ir.records import MAX_FIELDS

_ATOMICS = {
    (Op.ADD, "f"): "fadd",
    **{(op, kind): op.name.lower() for op in (Op.ADD, Op.AND, Op.OR) for kind in "iu"},
    **{(op, "i"): op.name.lower() for op in (Op.MIN, Op.MAX)},
    **{(op, "u"): "u" + op.name.lower() for op in (Op.MIN, Op.MAX)},
}
_BATCH = 8

Visit = Callable[[Reg, Reg], None]


def plainly(combine: ReduceOp, dtype: VarType, address: Reg, value: Reg) -> Reg:
    """Combine a value into the memory at an address. Gives what was there."""
    old = address.load(value.kind, value.width)
    overwrite = combine is ReduceOp.Identity
    address.store(value if overwrite else RULES[dtype.kind][combine.op](old, value))
    return old


def _atomically(combine: ReduceOp, dtype: VarType, address: Reg, value: Reg) -> Reg:
    code, bits = address.code, f"i{dtype.bits}"
    if opcode := _ATOMICS.get((combine.op, dtype.kind)):
        return code.assign(value.kind, 0, f"atomicrmw {opcode} {address}, {value} monotonic")
    loop = Loop(code, [address.load(bits)])
    old = loop.state[0].to("bitcast", value.kind)
    new = RULES[dtype.kind][combine.op](old, value).to("bitcast", bits)
    found = address.exchange(loop.state[0], new)
    loop.repeat_while(found.test("ne", loop.state[0]), [found])
    return old


@contextmanager
def _each(active: Reg) -> Iterator[Reg]:
    """A loop over the active lanes."""
    with active.code.when(active.test("ne", 0)):
        loop = Loop(active.code, [active])
        (left,) = loop.state
        yield left.lowest_bit()
        left &= left - 1
        loop.repeat_while(left.test("ne", 0), [left])


class Lanewise:
    """Emits calls of these functions. Data has an element for each lane, or a whole record."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.width = frame, frame.width
        self._indices = frame.reserve(4 * self.width)
        self._values = frame.reserve(8 * MAX_FIELDS * self.width)

    def _call(
        self, body: Callable[..., None], base: Reg, index: Reg, data: Reg, mask: Reg, *more: Reg
    ) -> Reg:
        """Call `body(base, indices, values, active, *more)`. Gives the address of the values."""
        frame = self.frame
        indices, values = frame.local(self._indices), frame.local(self._values)
        values.store(data.splat(self.width))
        indices.store(index.splat(self.width))
        frame.code.outline(body, base, indices, values, mask.splat(self.width).bits(), *more)
        return values

    def _visit(self, base: Reg, kind: str, indices: Reg, active: Reg, visit: Visit) -> None:
        """Call `visit(address, lane)` for each active lane."""
        code, batch = base.code, min(_BATCH, self.width)

        def every() -> None:
            # A processor may hold a load back until it knows where all earlier stores go.
            with code.count(self.width, batch) as first:
                addresses = [_address(base, kind, indices, first + i) for i in range(batch)]
                for i, address in enumerate(addresses):
                    visit(address, first + i)

        def some() -> None:
            with _each(active) as lane:
                visit(_address(base, kind, indices, lane), lane)

        code.either(active.test("eq", -1), every, some)

    def gather(self, base: Reg, kind: str, index: Reg, mask: Reg, word: str) -> Reg:
        """The `word` that starts at each index."""

        def gather(base: Reg, indices: Reg, values: Reg, active: Reg) -> None:
            def copy(address: Reg, lane: Reg) -> None:
                values.at(word, lane).store(address.load(word))

            self._visit(base, kind, indices, active, copy)

        zero = self.frame.code.constant(word, 0)
        return self._call(gather, base, index, zero, mask).load(word, self.width)

    def write(
        self,
        combine: ReduceOp,
        dtype: VarType,
        exclusive: Reg,
        base: Reg,
        index: Reg,
        data: Reg,
        mask: Reg,
    ) -> None:
        kind, count = IN_MEMORY[dtype], data.width // self.width or 1

        def write(base: Reg, indices: Reg, values: Reg, active: Reg, exclusive: Reg) -> None:
            uniform = None if data.width else values.load(kind)

            def update(address: Reg, lane: Reg) -> None:
                item = uniform or values.at(kind, lane * count).load(kind, count * (count > 1))
                plainly(combine, dtype, address, item)

            def alone() -> None:
                self._visit(base, kind, indices, active, update)

            def shared() -> None:
                with _each(active) as lane:  # Atomics would wait for one miss after the other.
                    _address(base, kind, indices, lane).prefetch(1)
                with _each(active) as lane:
                    address = _address(base, kind, indices, lane)
                    for i in range(count):
                        item = values.at(kind, lane * count + i).load(kind)
                        _atomically(combine, dtype, address.at(kind, i), item)

            if combine is ReduceOp.Identity:
                alone()
            else:
                base.code.either(exclusive, alone, shared)

        self._call(write, base, index, data, mask, exclusive)

    def increment(self, dtype: VarType, exclusive: Reg, base: Reg, index: Reg, mask: Reg) -> Reg:
        kind = IN_MEMORY[dtype]

        def increment(base: Reg, indices: Reg, values: Reg, active: Reg, exclusive: Reg) -> None:
            code = base.code

            def add(lane: Reg, amount: Reg) -> Reg:
                operands = ReduceOp.Add, dtype, _address(base, kind, indices, lane), amount
                return code.either(
                    exclusive, lambda: [plainly(*operands)], lambda: [_atomically(*operands)]
                )[0]

            def count(lanes: Reg) -> Reg:
                return lanes.intrinsic("ctpop").resized(kind)

            if index.width:
                with _each(active) as lane:
                    values.at(kind, lane).store(add(lane, code.constant(kind, 1)))
                return
            # One counter for all lanes: threads contend for it once per packet.
            with code.when(active.test("ne", 0)):
                start = add(code.index(0), count(active))
                with _each(active) as lane:
                    earlier = active.like(1).op("shl", lane.resized(active.kind)) - 1
                    values.at(kind, lane).store(start + count(active & earlier))

        zero = self.frame.code.constant(kind, 0)
        return self._call(increment, base, index, zero, mask, exclusive).load(kind, self.width)


def _address(base: Reg, kind: str, indices: Reg, lane: Reg) -> Reg:
    return base.at(kind, indices.at("i32", lane).load("i32").resized("i64"))
