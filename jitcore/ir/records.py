"""Records: accesses to adjacent elements, like a vector's components, that a lane does as one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.placement import Placement

MAX_FIELDS = 4
MAX_STRIDE = 16  # A record that is read may fill a stride up to this.


def split_index(kernel: Kernel, value: int) -> tuple[int, int]:
    """Split an index into a value and a constant offset."""
    offset = 0
    while (instr := kernel.instrs[value]).op is Op.ADD:
        constant, value_part = sorted(instr.args, key=lambda arg: kernel.literal(arg) is None)
        if (bits := kernel.literal(constant)) is None:
            break
        value, offset = value_part, offset + bits
    return value, offset


def stride_of(kernel: Kernel, value: int) -> int:
    """A constant that an index is known to be a multiple of, before it wraps around."""
    instr = kernel.instrs[value]
    factors = [kernel.literal(arg) or 1 for arg in instr.args] if instr.op is Op.MUL else []
    return math.prod(factors)


def find_records(
    kernel: Kernel, placement: Placement, unordered: Container[int], written: int = MAX_FIELDS
) -> dict[int, list[int]]:
    """Map each access that belongs to a record to all of the record's, ordered by address.

    A record is written at the position of its last write. So no other write may come in between,
    unless the slot is among the `unordered` ones. `written` limits the fields of such a record.
    """
    origins = kernel.origins()
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    keys: dict[int, tuple[int, ...]] = {}
    for value in kernel.find(Op.GATHER, Op.WRITE):
        instr = kernel.instrs[value]
        token, *_, index, mask = instr.args
        origin, (root, offset) = kernel.instrs[origins[token]], split_index(kernel, index)
        if origin.op is Op.LOCAL:
            continue
        key: tuple[int, ...] = (
            origins[token],
            root,
            mask,
            placement.scopes[value],
            instr.attr.combine,
        )
        if instr.op is Op.WRITE and origin.attr not in unordered:
            key = keys[token] if keys.get(token, ())[:-1] == key else (*key, value)
        keys[value] = key
        groups[key].append((offset, value))
    records: dict[int, list[int]] = {}
    for (memory, root, *_), group in groups.items():
        by_offset = dict(group)  # Of two writes to one element, the earlier stays by itself.
        stride, is_read = stride_of(kernel, root), kernel.instrs[memory].op is Op.MEMORY
        limit = (
            stride if MAX_FIELDS < stride <= (MAX_STRIDE if is_read else written) else MAX_FIELDS
        )
        for offset in sorted(by_offset):
            record = records.get(by_offset.get(offset - 1, -1), [])
            record = record if len(record) < limit else []
            record.append(by_offset[offset])
            records[by_offset[offset]] = record
    return records
