"""The processor that code is generated for."""

from __future__ import annotations

from typing import NamedTuple

_SLOW_GATHERS = {"haswell", "broadwell", "skylake", "bdver4", "znver1", "znver2"}


class Target(NamedTuple):
    """A processor in LLVM's terms. `features` reads "+avx2,-avx512f,..."."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        """The size of a SIMD register."""
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """The number of SIMD registers."""
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def gathers(self) -> bool:
        """Whether there is a gather instruction that is worth using."""
        return self.has("avx2") and self.cpu not in _SLOW_GATHERS

    @property
    def gathers_records(self) -> bool:
        """Whether gathers for its fields fetch a record faster than a load in each lane."""
        return self.gathers and not self.cpu.startswith("znver")

    def masks(self, itemsize: int) -> bool:
        """Whether there are masked loads and stores for elements of this size."""
        return self.has("avx512bw" if itemsize < 4 else "avx2")

    @property
    def fuses(self) -> bool:
        """Whether a fused multiply-add is one instruction."""
        return self.has("fma") or not self.is_x86

    @property
    def converts_halves(self) -> bool:
        """Whether there are instructions that convert between float16 and float32."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))
