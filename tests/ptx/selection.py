"""Which `cuda` tests run on a simulated card where there is no GPU, and on which."""

import fnmatch
import zlib

MODELS = ("sm_75", "sm_86", "sm_90a", "sm_120")

CHOSEN = ["tests/*"]

LEFT_OUT = ["tests/interop/*", "tests/backends/test_cuda_limits.py*"]

ALLOWANCE = 100_000
"""A chosen test that turns out to need more work than this, about a second's, is skipped."""


def model_for(test):
    """The card for the test with this identifier, or None."""
    chosen, left_out = (any(fnmatch.fnmatch(test, x) for x in xs) for xs in (CHOSEN, LEFT_OUT))
    return MODELS[zlib.crc32(test.encode()) % len(MODELS)] if chosen and not left_out else None
