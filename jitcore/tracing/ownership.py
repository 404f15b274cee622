"""Checking that lanes keep to their own elements, in an array that a region reads and writes.

The lanes of a region run in no order, so its result is defined only if an element that one lane
writes is accessed by no other. Each access ORs a mark into a second array, which a later kernel
inspects. A mark has the lane's number and its complement, so two lanes leave a bit set in both.
"""

from __future__ import annotations

from collections import defaultdict
from weakref import ref

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Fault, Op, ReduceOp
from jitcore.tracing.node import (
    Node,
    binary,
    both,
    cast,
    fresh,
    lane,
    literal,
    literal_bits,
    make,
    with_number,
)

_WORD, _BITS = VarType.UInt64, 31
_LANES, _WRITTEN = (1 << _BITS) - 1, 1 << 2 * _BITS


def _events(token: Node) -> list[Node]:
    """The accesses of a chain, and the regions that it has passed, first to last."""
    events = []
    while token.op is not Op.OPEN:
        events.append(token.args[1] if token.op is Op.AFTER else token)
        token = token.args[0]
    return events[::-1]


def marks(token: Node, size: int) -> tuple[Node, Node]:
    """The OPEN and the last token of a chain that marks the accesses of a finished region."""
    events, device, lanes = _events(token), token.device, token.width
    if lanes > _LANES + 1 or any(x.op in (Op.OUTER, Op.CALL_WRITES) for x in events):
        raise RuntimeError(
            "a symbolic loop or branch cannot read an array that it writes if it has more than "
            "2^31 lanes, or adds outer products to it. Use mode='evaluated'"
        )
    number = cast(lane(device, lanes), _WORD)
    complement = with_number(Op.SHL, with_number(Op.XOR, number, _LANES, False), _BITS, False)
    reading = binary(Op.OR, number, complement)
    writing = with_number(Op.OR, reading, _WRITTEN, False)
    writes: dict[tuple[Node, ...], bool] = defaultdict(bool)  # By index and mask.
    for event in events:
        writes[event.args[-2:]] |= event.op is not Op.READ
    last = origin = make(Op.OPEN, _WORD, (literal_bits(device, _WORD, 0, size),), width=1)
    for event in events:
        if event.op is Op.REGION:
            last = fresh(Op.AFTER, _WORD, 0, None, (last, event), lanes, device, event.scope)
            event.attr.after.append(ref(last))
        elif (is_write := writes.pop(event.args[-2:], None)) is not None:
            args = last, writing if is_write else reading, *event.args[-2:]
            access = event.attr._replace(combine=ReduceOp.Or)
            last = fresh(Op.WRITE, _WORD, 0, access, args, lanes, device, event.scope)
    return origin, last


def verdict(marked: Node) -> Node:
    """A node whose evaluation reports an element that one lane has written and another accessed."""
    twice = binary(Op.AND, marked, with_number(Op.SHR, marked, _BITS, False))
    zero = literal(marked.device, _WORD, 0)
    is_shared = binary(Op.NE, with_number(Op.AND, twice, _LANES, False), zero)
    failed = both(is_shared, binary(Op.LE, literal(marked.device, _WORD, _WRITTEN), marked))
    position = cast(lane(marked.device, marked.width), VarType.Int64)
    operands = cast(failed, VarType.UInt32), position, position, failed
    checked = make(Op.CHECK, VarType.UInt32, operands, Fault.RACE)
    return make(Op.REDUCE, VarType.UInt32, (checked,), ReduceOp.Or, width=1)
