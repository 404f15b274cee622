"""The passes that take a scheduled kernel to the form that back ends emit."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from jitcore.ir.kernel import Kernel
from jitcore.ir.passes.bounds import check_bounds
from jitcore.ir.passes.carrying import carry
from jitcore.ir.passes.cleanup import eliminate_dead, simplify_regions
from jitcore.ir.passes.contraction import contract
from jitcore.ir.passes.decomposition import Supports, decompose
from jitcore.ir.passes.merging import merge_loops
from jitcore.ir.passes.predication import Voting, predicate
from jitcore.ir.passes.rolling import roll
from jitcore.ir.passes.scaling import apply_scales
from jitcore.ir.verifier import verify

__all__ = ["Supports", "Voting", "lower"]


def lower(kernel: Kernel, supports: Supports, voting: Voting, vectors: bool = True) -> Kernel:
    """Run all passes for a target.

    Afterwards the target supports every element-wise op, on `vectors` too if that is asked for.
    Every index is a UInt32 within range, and every mask excludes the lanes that are past the end
    or outside the region.
    """
    passes: list[Callable[[Kernel], Kernel]] = [
        contract,
        simplify_regions,
        eliminate_dead,
        merge_loops,
        carry,
        roll,
        partial(apply_scales, voting=voting),
        check_bounds,
        partial(decompose, supports=supports, vectors=vectors),
        eliminate_dead,
        partial(predicate, voting=voting),
        eliminate_dead,
    ]
    verified = None
    for run in passes:
        kernel = run(kernel)
        if os.environ.get("JITCORE_VERIFY") and kernel != verified:
            verify(verified := kernel)
    return kernel
