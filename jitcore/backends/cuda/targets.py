"""Which PTX to write for a driver and a card."""

from __future__ import annotations

from jitcore.backends.interface import Unavailable
from jitcore.lowering.gpu.target import Target, Version

PTX_OF_DRIVER: dict[int, Version] = {
    **{11000 + 10 * minor: (7, minor) for minor in range(9)},
    **{12000 + 10 * minor: (8, minor) for minor in range(6)},
    12060: (8, 5),
    12070: (8, 6),
    12080: (8, 7),
    12090: (8, 8),
    **{13000 + 10 * minor: (9, minor) for minor in range(6)},
}
"""The highest PTX version that a driver accepts. The key is 1000 * major + 10 * minor."""

ARCHITECTURES: dict[int, tuple[Version, int]] = {
    60: ((5, 0), 48),
    70: ((6, 0), 96),
    75: ((6, 3), 64),
    80: ((7, 0), 163),
    86: ((7, 1), 99),
    87: ((7, 4), 163),
    89: ((7, 8), 99),
    90: ((7, 8), 227),
    100: ((8, 6), 227),
    103: ((8, 8), 227),
    110: ((9, 0), 227),
    120: ((8, 7), 99),
    121: ((8, 8), 99),
}
"""By compute capability: the first PTX version to know it, and a block's shared memory in KiB."""


def ptx_version(driver: int) -> Version:
    """The highest known PTX version that a driver accepts."""
    known = [version for version in PTX_OF_DRIVER if version <= driver]
    if not known:
        raise Unavailable(
            f"the driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, and 11.0 is needed"
        )
    return PTX_OF_DRIVER[max(known)]


def choose(driver: int, capability: int, shared_bytes: int | None = None) -> Target:
    """The best target for a card. An unknown one runs the code of its newest known ancestor."""
    ptx = ptx_version(driver)
    known = [sm for sm, (first, _) in ARCHITECTURES.items() if sm <= capability and first <= ptx]
    if not known:
        raise Unavailable(f"the GPU has compute capability {capability / 10}, and 6.0 is needed")
    sm = max(known)
    if shared_bytes is None:
        shared_bytes = ARCHITECTURES[sm][1] << 10
    # Code for sm_90a runs on that very architecture alone.
    return Target(sm, ptx, shared_bytes, wgmma=capability == sm == 90 and ptx >= (8, 0))
