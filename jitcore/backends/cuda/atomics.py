"""Scatters that combine values.

A small target gets private copies in each block's shared memory, if the launch so decides. The
copies start from the neutral value, and are merged into the target when the block ends.
"""

from __future__ import annotations

from jitcore.backends.cuda import elementwise, runs
from jitcore.backends.cuda.assembly import at, braces, kind, suffix
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.words import NOT_PRIVATE
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp

_MAX_MERGED = 32  # With more writes than this in a thread, `runs.py` is slow to compile.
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


class Atomics:
    def __init__(self, context: Context) -> None:
        self.context, self.asm = context, context.asm
        # By OPEN: whether it has copies, their address, and the log2 of their number.
        self._copies: dict[int, tuple[str, str, str]] = {}
        writes = len(context.kernel.find(Op.WRITE)) * context.resources.lanes_per_thread
        self._merges = 0 < writes <= _MAX_MERGED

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
        self, origin: int, combine: ReduceOp, index: str, value: str, when: str
    ) -> None:
        dtype = self.context.instrs[origin].dtype
        address = self.asm.element(self.context.scalar(origin), index, dtype.itemsize)
        self._update("global", combine, dtype, address, value, when)

    def _merged(self, origin: int, combine: ReduceOp, writes: list[runs.Write]) -> list[runs.Write]:
        dtype = self.context.instrs[origin].dtype
        if not self._merges:
            return writes
        return [runs.merged(self.context, combine.op, dtype, write) for write in writes]

    def _directly(self, origin: int, combine: ReduceOp, writes: list[runs.Write]) -> None:
        for index, values, mask in self._merged(origin, combine, writes):
            if len(values) == 1:
                self._update_target(origin, combine, index, values[0], mask)
            else:
                self._add_vector(origin, index, values, mask)

    def _add_vector(self, origin: int, index: str, values: list[str], mask: str) -> None:
        """Add aligned Float32 values at once, unless one of them is tiny: see `_update`."""
        asm, usual = self.asm, mask
        for value in values:
            size = asm.make("b32", "abs.f32", value)
            usual = asm.make("pred", "setp.geu.and.f32", size, _TINY, usual)
        address = at(asm.element(self.context.scalar(origin), index, 4))
        asm.do(f"red.global.add.v{len(values)}.f32", address, braces(values), when=usual)
        with asm.only_if(rest := asm.make("pred", "xor.pred", mask, usual)):
            for i, value in enumerate(values):
                self._update_target(origin, ReduceOp.Add, asm.u32("add", index, i), value, rest)

    def combine(self, origin: int, combine: ReduceOp, writes: list[runs.Write]) -> None:
        """Combine each write into the memory of an OPEN."""
        asm, dtype = self.asm, self.context.instrs[origin].dtype
        if origin not in self._copies:
            self._directly(origin, combine, writes)
            return
        private, base, shift = self._copies[origin]
        with asm.only_if(private):
            # Neighbouring threads use different copies, which lie interleaved.
            mine = asm.make("b32", "bfe.u32", self.context.thread, 0, shift)
            retries = dtype.is_float or dtype.bits > 32 or not _instruction(combine, dtype)
            for index, values, mask in self._merged(origin, combine, writes) if retries else writes:
                for i, value in enumerate(values):
                    place = asm.u32("add", asm.u32("shl", asm.u32("add", index, i), shift), mine)
                    address = asm.u32("mad.lo", place, dtype.itemsize, base)
                    self._update("shared", combine, dtype, address, value, mask)
        with asm.only_if(asm.make("pred", "not.pred", private)):
            self._directly(origin, combine, writes)

    def _each_entry(self, origin: int, merge: bool) -> None:
        context, asm = self.context, self.asm
        (private, base, shift), (combine, _) = self._copies[origin], context.private[origin]
        _, dtype, _, slot, _ = context.instrs[origin]
        neutral = context.literal(dtype, dtype.encode(combine.neutral(dtype)))
        with asm.only_if(private):
            count = asm.u32("shl", context.word(context.words.size(slot), VarType.UInt32), shift)
            with asm.count(context.thread, count, context.resources.threads) as place:
                address = at(asm.u32("mad.lo", place, dtype.itemsize, base))
                if merge:
                    value = context.load("shared", dtype, address)
                    used = asm.make("pred", f"setp.ne.{kind(dtype)}", value, neutral)
                    self._update_target(origin, combine, asm.u32("shr", place, shift), value, used)
                else:
                    context.store("shared", dtype, address, neutral)

    def begin(self) -> None:
        context, asm = self.context, self.asm
        for position, origin in enumerate(context.private):
            first = context.words.copies(position)
            offset, shift = (context.word(first + i, VarType.UInt32) for i in range(2))
            base = asm.u32("add", asm.copy("shared", "b32"), offset)
            self._copies[origin] = asm.test("ne", offset, NOT_PRIVATE), base, shift
            self._each_entry(origin, merge=False)
        if self._copies:
            asm.sync_block()

    def end(self) -> None:
        if self._copies:
            self.asm.sync_block()
        for origin in self._copies:
            self._each_entry(origin, merge=True)
