"""Scatters that combine values.

A small target gets private copies in each block's shared memory, if the launch so decides. The
copies start from the neutral value, and are merged into the target when the block ends. A large
target that a rolled loop writes gets one of its start, where grids have their coarsest levels.

A kernel with many writes calls a function for them, since each takes long to assemble.
"""

from __future__ import annotations

from typing import NamedTuple

from jitcore.backends.cuda import elementwise, neighbours, runs
from jitcore.backends.cuda.assembly import at, braces, kind, suffix
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.resources import RESERVE
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Op, ReduceOp
from jitcore.lowering.gpu.words import NOT_PRIVATE

_MAX_INLINED = 32  # Writes in a thread.
_HEAD_BYTES = 8 << 10
_TINY = f"0f{VarType.Float32.encode(2.0**-100):08x}"


def _instruction(combine: ReduceOp, dtype: VarType) -> str | None:
    """The tail of the `red` instruction that does this, if there is one."""
    if combine is ReduceOp.Add:
        return f"add.{suffix(dtype).replace('s', 'u')}"
    if combine in (ReduceOp.And, ReduceOp.Or):
        return f"{combine.name.lower()}.{kind(dtype)}"
    if combine in (ReduceOp.Min, ReduceOp.Max) and dtype.is_integer:
        return f"{combine.name.lower()}.{suffix(dtype)}"
    return None


class _Copies(NamedTuple):
    """Registers that describe the private copies of a target."""

    entries: str  # How many elements they have. 0 if there are none.
    base: str
    shift: str  # The log2 of their number.
    mine: str  # Neighbouring threads use different ones, which lie interleaved.


class Atomics:
    def __init__(self, context: Context) -> None:
        self.context, self.asm = context, context.asm
        self._copies: dict[int, _Copies] = {}  # By OPEN.
        self._whole: dict[int, str] = {}  # Whether the copies are those of the whole target.
        writes, scopes = context.kernel.find(Op.WRITE), context.placement.scopes
        self._crowded = len(writes) * context.resources.lanes_per_thread > _MAX_INLINED
        self._rolled = {write for write in writes if context.kernel.is_rolled(scopes[write])}
        self.has_heads = False

    def _retry(
        self, space: str, combine: ReduceOp, dtype: VarType, address: str, value: str, when: str
    ) -> None:
        asm, bits = self.asm, kind(dtype)
        with asm.only_if(when):
            seen = asm.make(bits, f"ld.volatile.{space}.{bits}", at(address))
            head = asm.label()
            wanted = elementwise.combine(asm, combine.op, dtype, seen, value)
            with asm.only_if(asm.make("pred", f"setp.ne.{bits}", wanted, seen)):
                found = asm.make(bits, f"atom.{space}.cas.{bits}", at(address), seen, wanted)
                lost = asm.make("pred", f"setp.ne.{bits}", found, seen)
                asm.assign(seen, found)
                asm.do("bra", head, when=lost)

    def _update(
        self, space: str, combine: ReduceOp, dtype: VarType, address: str, value: str, when: str
    ) -> None:
        asm, instruction = self.asm, _instruction(combine, dtype)
        if instruction is None:
            self._retry(space, combine, dtype, address, value, when)
            return
        if (space, instruction) == ("global", "add.f32"):
            # This instruction flushes subnormals, which only a tiny addend can bring to light.
            size = asm.make("b32", "abs.f32", value)
            tiny = asm.make("pred", "setp.lt.and.f32", size, _TINY, when)
            nonzero = asm.test("ne", size, 0, tiny)
            self._retry(space, combine, dtype, address, value, nonzero)
            when = asm.make("pred", "xor.pred", when, tiny)
        asm.do(f"red.{space}.{instruction}", at(address), value, when=when)

    def _update_target(
        self, dtype: VarType, combine: ReduceOp, target: str, write: runs.Write
    ) -> None:
        """Aligned Float32 values are added at once, unless one of them is tiny: see `_update`."""
        asm, (index, values, mask) = self.asm, write
        address = asm.element(target, index, dtype.itemsize)
        if len(values) == 1:
            self._update("global", combine, dtype, address, values[0], mask)
            return
        usual = mask
        for value in values:
            size = asm.make("b32", "abs.f32", value)
            usual = asm.make("pred", "setp.geu.and.f32", size, _TINY, usual)
        asm.do(f"red.global.add.v{len(values)}.f32", at(address), braces(values), when=usual)
        with asm.only_if(rest := asm.make("pred", "xor.pred", mask, usual)):
            for i, value in enumerate(values):
                field = asm.make("b64", "add.u64", address, 4 * i)
                self._update("global", combine, dtype, field, value, rest)

    def _update_copy(
        self, dtype: VarType, combine: ReduceOp, copies: _Copies, write: runs.Write
    ) -> None:
        asm, (index, values, mask) = self.asm, write
        for i, value in enumerate(values):
            place = asm.u32(
                "add", asm.u32("shl", asm.u32("add", index, i), copies.shift), copies.mine
            )
            address = asm.u32("mad.lo", place, dtype.itemsize, copies.base)
            self._update("shared", combine, dtype, address, value, mask)

    def _inline(self, origin: int, combine: ReduceOp, writes: list[runs.Write]) -> None:
        asm, dtype = self.asm, self.context.instrs[origin].dtype

        def merged() -> list[runs.Write]:
            return [runs.merged(asm, combine.op, dtype, write)[0] for write in writes]

        def directly() -> None:
            for write in merged():
                self._update_target(dtype, combine, self.context.scalar(origin), write)

        if origin not in self._copies:
            directly()
            return
        with asm.only_if(self._whole[origin]):
            retries = dtype.is_float or dtype.bits > 32 or not _instruction(combine, dtype)
            for write in merged() if retries else writes:
                self._update_copy(dtype, combine, self._copies[origin], write)
        with asm.only_if(asm.make("pred", "not.pred", self._whole[origin])):
            directly()

    def _function(
        self, dtype: VarType, combine: ReduceOp, fields: int, target: str, *args: str
    ) -> None:
        """Takes the copies, and an index and its values for one write or for two partners."""
        asm, copies, writes = self.asm, _Copies(*args[:4]), []
        parts = [args[start : start + 1 + fields] for start in range(4, len(args), 1 + fields)]
        given = [(index, values, asm.test("ne", index, MAX_LANES)) for index, *values in parts]
        for index, values, mask in runs.merged(asm, combine.op, dtype, *given):
            with asm.only_if(private := asm.test("lt", index, copies.entries, mask)):
                self._update_copy(dtype, combine, copies, (index, values, private))
            writes.append((index, values, asm.make("pred", "xor.pred", mask, private)))
        if len(writes) == 2:
            places = neighbours.trade_places(asm, [(index, mask) for index, _, mask in writes])
            traded = neighbours.trade(asm, writes[0][1], writes[1][1])
            writes = [(index, values, mask) for (index, mask), values in zip(places, traded)]
        for write in writes:
            self._update_target(dtype, combine, target, write)

    def combine(
        self, value: int, combine: ReduceOp, writes: list[runs.Write], paired: bool = False
    ) -> None:
        """Combine each write into the memory that an access names. Two may be partners."""
        asm, origin = self.asm, self.context.origins[value]
        if not self._crowded and value not in self._rolled:
            self._inline(origin, combine, writes)
            return
        copies = self._copies.get(origin) or [asm.copy(0, "b32")] * len(_Copies._fields)
        settings = self.context.instrs[origin].dtype, combine, len(writes[0][1])
        for group in [writes] if paired else [[write] for write in writes]:
            args = [x for i, xs, mask in group for x in (asm.select(mask, i, MAX_LANES), *xs)]
            asm.call(self._function, settings, [self.context.scalar(origin), *copies, *args])

    def _each_entry(self, origin: int, merge: bool) -> None:
        context, asm, dtype = self.context, self.asm, self.context.instrs[origin].dtype
        (entries, base, shift, _), (combine, _) = self._copies[origin], context.private[origin]
        neutral = context.literal(dtype, dtype.encode(combine.neutral(dtype)))
        count = asm.u32("shl", entries, shift)
        with asm.count(context.thread, count, context.resources.threads) as place:
            address = at(asm.u32("mad.lo", place, dtype.itemsize, base))
            if merge:
                value = context.load("shared", dtype, address)
                used = asm.make("pred", f"setp.ne.{kind(dtype)}", value, neutral)
                write = asm.u32("shr", place, shift), [value], used
                self._update_target(dtype, combine, context.scalar(origin), write)
            else:
                context.store("shared", dtype, address, neutral)

    def _head(self, origin: int, size: str) -> tuple[str, str] | None:
        """The entries and the address of a copy of the start of a target."""
        context, asm = self.context, self.asm
        wanted = any(context.origins[write] == origin for write in self._rolled)
        room = context.target.shared_bytes - asm.shared_bytes - RESERVE
        if not wanted or room < _HEAD_BYTES or context.kernel.find(Op.SCAN):
            return None
        self.has_heads, entries = True, _HEAD_BYTES // context.instrs[origin].dtype.itemsize
        return asm.u32("min", size, entries), asm.reserve_shared(_HEAD_BYTES)

    def begin(self) -> None:
        context, asm = self.context, self.asm
        for position, origin in enumerate(context.private):
            first = context.words.copies(position)
            offset, shift = (context.word(first + i, VarType.UInt32) for i in range(2))
            size = context.word(context.words.size(context.instrs[origin].attr), VarType.UInt32)
            whole = self._whole[origin] = asm.test("ne", offset, NOT_PRIVATE)
            base = asm.u32("add", asm.copy("shared", "b32"), offset)
            entries, head = self._head(origin, size) or (0, 0)
            entries, base = asm.select(whole, size, entries), asm.select(whole, base, head)
            mine = asm.make("b32", "bfe.u32", context.thread, 0, shift)
            self._copies[origin] = _Copies(entries, base, shift, mine)
            self._each_entry(origin, merge=False)
        if self._copies:
            asm.sync_block()

    def end(self) -> None:
        if self._copies:
            self.asm.sync_block()
        for origin in self._copies:
            self._each_entry(origin, merge=True)
