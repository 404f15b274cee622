"""What a card and its driver offer."""

from __future__ import annotations

from typing import NamedTuple

Version = tuple[int, int]
WARP = 32


class Target(NamedTuple):
    """What generated code may use."""

    sm: int
    ptx: Version
    shared_bytes: int
    wgmma: bool = False

    @property
    def architecture(self) -> str:
        return f"sm_{self.sm}{'a' * self.wgmma}"

    @property
    def vector_atomics(self) -> bool:
        """Whether one instruction adds two or four floats to memory."""
        return self.sm >= 90 and self.ptx >= (8, 1)

    @property
    def bulk_copies(self) -> bool:
        """Whether one instruction copies a box of a matrix to shared memory."""
        return self.wgmma and self.ptx >= (8, 3)

    def __str__(self) -> str:
        return f"{self.architecture}, PTX {self.ptx[0]}.{self.ptx[1]}"
