"""Counting every lane of evaluated control flow whose condition has width 1.

A symbolic region is as wide as all that it computes, and each of its lanes runs every write. An
evaluated one learns its width as it goes, and then repeats the writes of width 1 for the other
lanes. One that reduces across lanes has no symbolic form and no single width, and repeats nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Tally:
    """What the outermost evaluated loop or branch knows of its lanes."""

    lanes: int = 1
    reduces: bool = False
    owed: list[Callable[[int], bool]] = field(default_factory=list)  # Each says if it could repeat.

    def see(self, width: int) -> None:
        if width > 1:
            self.lanes = width

    def settle(self, name: str) -> None:
        """Repeat the writes that have run in one lane, if there are others."""
        lanes, owed = self.lanes, self.owed
        if lanes == 1 and not self.reduces:
            return
        repeated = self.reduces or all(again(lanes - 1) for again in owed)
        self.lanes, self.owed = lanes, []
        if not repeated:
            raise RuntimeError(
                f"{name}: a write of width 1 counts once in each of {self.lanes} lanes, but it has "
                "run before their number was known. Give its index or the condition that width"
            )
