"""Which `cuda` tests run on a simulated card where there is no GPU, and on which."""

import fnmatch
import zlib

MODELS = ("sm_75", "sm_86", "sm_90a", "sm_120")

CHOSEN = [
    *("tests/coop/*", "tests/ir/*", "tests/linalg/test_fusion.py*", "tests/programs/*"),
    "tests/textures/*",
    *(f"tests/ops/test_{x}.py*" for x in ("gather_scatter", "reductions", "scans", "sorting")),
    *(f"tests/ops/test_{x}.py*" for x in ("segments", "stencils")),
    *(f"tests/control/test_{x}.py*" for x in ("branches", "local", "loops")),
    *("tests/autodiff/test_vectors.py*", "tests/backends/test_launches.py*"),
]
"""The rest of the tests are about the host's side, which is the same for all back ends."""

LEFT_OUT = [
    *("*too_large_for_shared_memory*", "*too_many_for_the_cache*", "*many_blocks*"),
    *("*with_and_without_private_copies*", "*an_eikonal_loss*", "*rows_of_any_length*"),
]
"""These are too large to simulate. `workloads.py` has smaller programs of their kinds."""

ALLOWANCE = 100_000
"""A chosen test that turns out to need more work than this, about a second's, is skipped."""


def model_for(test):
    """The card for the test with this identifier, or None."""
    chosen, left_out = (any(fnmatch.fnmatch(test, x) for x in xs) for xs in (CHOSEN, LEFT_OUT))
    return MODELS[zlib.crc32(test.encode()) % len(MODELS)] if chosen and not left_out else None
