"""Records: accesses to adjacent elements, like a vector's components, that a lane does as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from jitcore.backends.llvm.writer import Reg
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.placement import Placement

MAX_FIELDS = 4
_MAX_STRIDE = 16  # A record that is read may fill a stride up to this.


def _split_index(kernel: Kernel, value: int) -> tuple[int, int]:
    """An index as another value and the constant that is added to it."""
    offset = 0
    while (instr := kernel.instrs[value]).op is Op.ADD:
        constant, value_part = sorted(instr.args, key=lambda arg: kernel.literal(arg) is None)
        if (bits := kernel.literal(constant)) is None:
            break
        value, offset = value_part, offset + bits
    return value, offset


def _room(kernel: Kernel, root: int) -> int:
    """The most fields of a record that is read at `root` plus constants."""
    instr = kernel.instrs[root]
    strides = [kernel.literal(arg) or 0 for arg in instr.args] if instr.op is Op.MUL else []
    return max([MAX_FIELDS, *(stride for stride in strides if stride <= _MAX_STRIDE)])


def find_records(
    kernel: Kernel, placement: Placement, unordered: Container[int]
) -> dict[int, list[int]]:
    """For each access that is part of a record, all parts in the order of their addresses.

    The writes of a record all happen at the place of the last. So they must follow each other,
    except in the `unordered` slots.
    """
    origins = kernel.origins()
    groups: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
    keys: dict[int, tuple[Any, ...]] = {}
    for value in kernel.find(Op.GATHER, Op.WRITE):
        instr = kernel.instrs[value]
        token, *_, index, mask = instr.args
        origin, (root, offset) = kernel.instrs[origins[token]], _split_index(kernel, index)
        if origin.op is Op.LOCAL:
            continue
        key = origins[token], root, mask, placement.scopes[value], instr.attr.combine
        if instr.op is Op.WRITE and origin.attr not in unordered:
            key = keys[token] if keys.get(token, ())[:-1] == key else (*key, value)
        keys[value] = key
        groups[key].append((offset, value))
    records: dict[int, list[int]] = {}
    for (memory, root, *_), group in groups.items():
        by_offset = dict(group)  # Of two writes to one element, the earlier stays by itself.
        limit = _room(kernel, root) if kernel.instrs[memory].op is Op.MEMORY else MAX_FIELDS
        for offset in sorted(by_offset):
            record = records.get(by_offset.get(offset - 1, -1), [])
            record = record if len(record) < limit else []
            record.append(by_offset[offset])
            records[by_offset[offset]] = record
    return records


def fields_of(interleaved: Reg, count: int) -> list[Reg]:
    """Each field of the records in a vector."""
    if count == 1:
        return [interleaved]
    positions = range(interleaved.width)
    if count > 2 and count % 2 == 0:  # LLVM would pick each field from all registers by itself.
        even, odd = (fields_of(half, count // 2) for half in fields_of(interleaved, 2))
        return [field for pair in zip(even, odd) for field in pair]
    return [interleaved.shuffle(interleaved, positions[field::count]) for field in range(count)]


def interleave(fields: Sequence[Reg], width: int) -> Reg:
    """The inverse of `fields_of`. A single field may stay a scalar."""
    if len(fields) == 1:
        return fields[0]
    a, b, c, d = (field.splat(width) for field in [*fields, *fields][:MAX_FIELDS])
    positions = [field * width + lane for lane in range(width) for field in range(len(fields))]
    return a.shuffle(b, range(2 * width)).shuffle(c.shuffle(d, range(2 * width)), positions)
