"""What all parts of the emitter share while they write one kernel."""

from __future__ import annotations

from jitcore.backends.cuda.assembly import WARP, Assembly, at, kind
from jitcore.backends.cuda.constants import known_in
from jitcore.backends.cuda.resources import Resources
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.placement import Placement
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import COUNTERS, Words, private_candidates


class Context:
    """A lowered kernel, its assembly so far, and the registers of its scalars."""

    def __init__(
        self, kernel: Kernel, placement: Placement, target: Target, resources: Resources
    ) -> None:
        self.kernel, self.instrs, self.origins = kernel, kernel.instrs, kernel.origins()
        self.placement, self.target, self.resources = placement, target, resources
        self.known = known_in(kernel)
        self.private = private_candidates(kernel, set(resources.sums))
        self.words = Words(kernel.buffers, kernel.arguments, len(self.private))
        self.asm = asm = Assembly(target)
        self.scalars: dict[int, list[str]] = {}  # One register for each lane of this thread.
        self.block = "%ctaid.x"  # Scans renumber the blocks.
        self.thread = asm.copy("%tid.x", "b32")
        self.warp = asm.u32("shr", self.thread, 5)
        if resources.tensor_cores:  # This tells the assembler that the warp's threads agree on it.
            self.warp = asm.shuffle("idx", self.warp, 0)
        self.seat = asm.u32("and", self.thread, WARP - 1)  # Within the warp.
        self.round = ""  # The register that counts rounds of lanes.
        self.lanes: list[str] = []
        self.active: list[str] = []
        self._table = asm.make("b64", "ld.param.b64", "[words]") if self.words.indirect else None

    def word(self, position: int | str, dtype: VarType = VarType.UInt64) -> str:
        """One of the launch's words."""
        space, base = ("global.nc", self._table) if self._table else ("param", "words")
        if isinstance(position, str):
            return self.load(
                space, dtype, at(self.asm.element(self.asm.copy(base, "b64"), position, 8))
            )
        return self.load(space, dtype, at(base, 8 * position))

    def leader(self) -> str:
        return self.asm.test("eq", self.thread, 0)

    def ticket(self, counter: int) -> str:
        """Count this block. Its leader learns how many came before it."""
        # The counter wraps to 0 at the last block, ready for the next kernel.
        last = self.asm.u32("sub", self.asm.copy("%nctaid.x", "b32"), 1)
        address = at(self.word(COUNTERS), 4 * counter)
        return self.asm.make("b32", "atom.global.inc.u32", address, last, when=self.leader())

    def scalar(self, value: int) -> str:
        """The register of a uniform value, or of any where a thread has one lane."""
        return self.scalars[value][0]

    def memory(self, value: int) -> str:
        """The base address of the memory that an access, or a token, names."""
        return self.scalar(self.origins[value])

    def load(self, space: str, dtype: VarType, address: str, when: str | None = None) -> str:
        """An element from memory, or 0 where `when` is false."""
        register = "b32" if dtype is VarType.Bool else kind(dtype)
        loaded = self.asm.make(register, f"ld.{space}.{_stored(dtype)}", address, when=when)
        return self.asm.test("ne", loaded, 0) if dtype is VarType.Bool else loaded

    def store(
        self, space: str, dtype: VarType, address: str, register: str, when: str | None = None
    ) -> None:
        if dtype is VarType.Bool:
            (register,) = self.asm.to_words(register)
        self.asm.do(f"st.{space}.{_stored(dtype)}", address, register, when=when)

    def literal(self, dtype: VarType, bits: int) -> str:
        if dtype is VarType.Int8:
            bits = int(dtype.decode(bits)) % 2**32
        return self.asm.copy(hex(bits), kind(dtype))


def _stored(dtype: VarType) -> str:
    return f"b{dtype.bits}" if dtype.bits > 8 else "s8" if dtype.is_signed else "u8"
