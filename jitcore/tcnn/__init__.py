"""tinycudann's PyTorch modules, with nothing to compile: `import jitcore.tcnn as tcnn`."""

import gc
import sys

from jitcore import flush_malloc_cache
from jitcore.tcnn import modules
from jitcore.tcnn.modules import Encoding, Network, NetworkWithInputEncoding

__all__ = [
    "Encoding", "Network", "NetworkWithInputEncoding",
    "free_temporary_memory", "supports_jit_fusion", "install",
]  # fmt: skip


def free_temporary_memory() -> None:
    """Give back the memory that jitcore keeps for reuse."""
    gc.collect()
    flush_malloc_cache()


def supports_jit_fusion() -> bool:
    """True: an encoding and its network are always compiled together."""
    return True


def install() -> None:
    """Make `import tinycudann` give this module, from now on and in this process."""
    sys.modules["tinycudann"] = sys.modules[__name__]
    sys.modules["tinycudann.modules"] = modules
