"""A cache of traces, which stops making them where they are not used a second time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

CAPACITY = 256
"""How many traces one cache keeps."""

PATIENCE = 8
"""With this many traces of a family unused, a key has to come twice in order to be traced."""

_MAX_NOTES = 4 * CAPACITY
_clock = itertools.count()


@dataclass(slots=True)
class _Entry(Generic[T]):
    trace: T | None
    used: int
    is_reused: bool = False


class Memo(Generic[T]):
    """A cache that keeps the traces used most recently.

    Making a trace costs several plain calls, so a width or a number that changes in every step
    must not make one each time. Threads share it without a lock: a race only repeats some work.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._unused: Counter[Hashable] = Counter()  # By family.
        self._refused: set[int] = set()  # Hashes of keys.

    def get(self, key: Hashable, family: Hashable, make: Callable[[], T | None]) -> T | None:
        """The trace for a key, or None. Keys that may differ in numbers alone have one `family`."""
        if (entry := self._entries.get(key)) is not None:
            entry.used = next(_clock)
            if not entry.is_reused:
                entry.is_reused = True
                self._unused[family] -= 1
            return entry.trace
        for notes in self._unused, self._refused:
            if len(notes) > _MAX_NOTES:
                notes.clear()
        if self._unused[family] >= PATIENCE and hash(key) not in self._refused:
            self._refused.add(hash(key))
            return None
        entry = _Entry(make(), next(_clock))
        self._unused[family] += 1
        if len(self._entries) >= CAPACITY:
            oldest, _ = min(self._entries.copy().items(), key=lambda item: item[1].used)
            self._entries.pop(oldest, None)
        return self._entries.setdefault(key, entry).trace

    def clear(self) -> None:
        for each in self._entries, self._unused, self._refused:
            each.clear()
