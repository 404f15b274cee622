"""Tracing indexed reads and writes.

A write gives its array a new node, COMMIT(WRITE(OPEN(old), ...)), and leaves the old one as it is.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from jitcore.ir.dtypes import VarType
from jitcore.ir.fragments import Fragment
from jitcore.ir.ops import OPTIONAL, Access, Fault, Matrix, Op, ReduceOp
from jitcore.tracing import regions
from jitcore.tracing.callers import located, site
from jitcore.tracing.node import (
    LITERAL,
    LOAD,
    STATE,
    Node,
    binary,
    both,
    broadcast,
    cast,
    common_device,
    common_width,
    elementwise,
    fresh,
    innermost_scope,
    lane,
    literal,
    lock,
    make,
    memory_of,
    read,
)
from jitcore.tracing.regions import WRITTEN, Cell, Chain, commit, extend, restrict, shifted, stack
from jitcore.tracing.reindexing import reindex

MAX_FUSED_WRITES = 128
"""More writes than this to one array start another kernel, which keeps compile times in bounds."""

MAX_LOCAL_SIZE = 1 << 14

_CAST, _COMMIT, _LANE, _OPEN, _WRITE = Op.CAST, Op.COMMIT, Op.LANE, Op.OPEN, Op.WRITE
_CHECKED, _UNCHECKED, _MUL = Access(), Access(checked=False), ReduceOp.Mul
_ADD, _IDENTITY, _ADDING = ReduceOp.Add, ReduceOp.Identity, (Op.OUTER, Op.CALL_WRITES)


def is_off(mask: Node) -> bool:
    """Whether a mask is known to be false. Such a mask no longer ties an access to its region."""
    return mask.op is LITERAL and not mask.attr


def unshared(node: Node, attr: str | None = None) -> Node:
    """A new node with the same value, which can be evaluated even if `node` is a literal."""
    return fresh(Op.BROADCAST, node.dtype, 0, attr, (node,), node.width, node.device, None)


def as_state(node: Node) -> Node:
    """The same value, as the state of something that goes from one evaluation to the next.

    An evaluation that stores some state first stores the state that it starts from. So its kernels
    are those of the next evaluation, which finds that in memory.
    """
    return unshared(node, STATE)


def memory(source: Node) -> Node:
    """An array as something to index into. It is evaluated before the kernel that does so."""
    if source.scope is not None:
        source = regions.outer_value(source, "index into")
    return memory_of(unshared(source) if source.op is LITERAL else source)


def is_small_part(count: int, size: int) -> bool:
    """Whether a kernel on so many elements of an array is quicker than a pass over all of them."""
    return size >= max(1 << 16, 4 * count)


def after(value: Node, earlier: Node) -> Node:
    """`value`, in a kernel that comes after those which `earlier`, of the same type, needs."""
    args = literal(value.device, VarType.Bool, True), value, earlier
    return fresh(Op.SELECT, value.dtype, 0, None, args, earlier.width, value.device, None)


def from_memory(source: Node) -> Node:
    """The same value, read from memory. No kernel can compute it again, and round differently."""
    if source.op is LOAD:
        return source
    lanes, always = lane(source.device, source.width), literal(source.device, VarType.Bool, True)
    return read(memory(source), lanes, always, _UNCHECKED)


def check(value: Node, failed: Node, fault: Fault, a: Node, b: Node, note: str = "") -> Node:
    """`value`; computing it reports `fault` with the numbers `a` and `b` where `failed` holds."""
    report = cast(a, VarType.Int64), cast(b, VarType.Int64), restrict(failed)
    return make(Op.CHECK, value.dtype, (value, *report), fault.at(site(note)), value.length)


def gather(source: Node, index: Node, mask: Node, checked: bool = True) -> Node:
    """`source[index]`, and 0 where masked.

    An unchecked gather is a pure function of its operands: it may leave a region, or be dropped.
    That is unless a region is writing to the source, in which case it takes its turn among those.
    """
    if source.scope is not None:
        if source.scope is WRITTEN:
            source.attr.is_gathered = True
            stored = _read(Op.READ, source.attr, index, mask)
            return cast(shifted(Op.SHR, stored, source.attr.shift), source.dtype)
        source = regions.outer_value(source, "gather from")
    if checked:
        mask = restrict(mask, index)
    if is_off(mask):
        return broadcast(literal(source.device, source.dtype, 0), common_width((index, mask)))
    if not checked and (computed := reindex(source, index, mask)) is not None:
        return computed
    if source.op is not LITERAL and source.op is not _LANE:
        return read(memory_of(source), index, mask, located(_CHECKED) if checked else _UNCHECKED)
    # These need no memory, but the same check.
    zero, width = literal(source.device, source.dtype, 0), common_width((index, mask))
    common_device((source, index))
    value = cast(index, source.dtype) if source.op is Op.LANE else broadcast(source, 1)
    if not checked:
        return broadcast(elementwise(Op.SELECT, mask, value, zero), width)
    unsigned = index.dtype if index.dtype is VarType.UInt32 else VarType.UInt64
    size = literal(source.device, unsigned, source.width)
    inside = binary(Op.LT, cast(index, unsigned), size)
    found, stray = both(mask, inside), both(mask, elementwise(Op.NOT, inside))
    is_true = source.dtype is VarType.Bool and source.attr
    value = found if is_true else elementwise(Op.SELECT, found, value, zero)
    if not is_off(stray):
        fault = Fault.INDEX if index.dtype.is_signed else Fault.UNSIGNED_INDEX
        value = check(value, stray, fault, index, size)
    return broadcast(value, width)


def _open(base: Node, dtype: VarType, shift: int = 0) -> Chain:
    origin = make(Op.OPEN, dtype, (shifted(Op.SHL, cast(base, dtype), shift),), width=1)
    return Chain(origin, origin, shift=shift)


def _symbolic_chain(cell: Cell) -> Chain:
    """The chain of a region's writes to an array, which holds a stand-in from the first one on."""
    if cell._node.scope is not WRITTEN:
        before = cell._node
        base = regions.outer_value(before, "write into")
        # Any later write might combine values, which needs the wide type.
        wide = base.dtype.wide
        chain = _open(base, wide, wide.bits - base.dtype.bits if base.dtype.is_integer else 0)
        cell._node = fresh(
            Op.COMMIT, base.dtype, 0, chain, (base,), base.width, base.device, WRITTEN
        )
        stack.frames[-1].first_writes.append((cell, before, cell._node))
    found: Chain = cell._node.attr
    return found


def _reopen(cell: Cell, combine: ReduceOp, lanes: int, narrowed: bool) -> tuple[Chain, int] | None:
    """An array's latest writes, if nobody else can see them and more can share their kernel.

    `narrowed` looks past the rounding of a wide sum to the array's own type.
    """
    if sys.getrefcount(cell._node) > 2:  # The cell holds it, and so does this call.
        return None
    last = cell._node
    if narrowed and last.op is _CAST and last.args[0].dtype is last.dtype.wide:
        if sys.getrefcount(last.args[0]) > 2:
            return None
        last = last.args[0]
    if last.op is not _COMMIT or not last.attr or last.dtype.bits < 32:
        return None
    token, origin = last.args
    if token.width != lanes or (_ADD if token.op in _ADDING else token.attr.combine) is not combine:
        return None
    return Chain(origin, token), last.attr - 1


def _write(
    cell: Cell,
    combine: ReduceOp,
    operands: Sequence[Node],
    append: Callable[[Chain], None],
    narrowed: bool = False,
) -> None:
    """Have `append` add the writes of one call to an array's chain."""
    lanes, size, dtype = common_width(operands), cell._node.width, cell._node.dtype
    if stack.frames or not lanes:  # Otherwise `append` raises before anything has changed.
        common_device((cell._node, *operands))
        innermost_scope(operands)
    if stack.frames:
        append(_symbolic_chain(cell))
        return
    if cell._node.scope is not None:
        innermost_scope((cell._node,))
    if lanes == 0:
        return
    with lock:
        # Small types combine in their wide type, and round once.
        stored = dtype if combine is _IDENTITY else dtype.wide
        reopened = combine is not _IDENTITY and _reopen(cell, combine, lanes, narrowed)
        chain, room = reopened or (_open(cell._node, stored), MAX_FUSED_WRITES)
        append(chain)
        cell._node = cast(commit(chain, size, room), dtype)


def scatter(
    cell: Cell, entries: Sequence[tuple[Node, Node]], mask: Node, access: Access = Access()
) -> None:
    """Write each (value, index) of one call to an array."""
    if stack.frames or (access.checked and (stack.masks or stack.tally)):
        mask = restrict(mask, *itertools.chain.from_iterable(entries))
    if not is_off(mask):
        scatter_each(cell, [(value, index, mask) for value, index in entries], access)


def scatter_each(cell: Cell, entries: Sequence[tuple[Node, Node, Node]], access: Access) -> None:
    """Write each (value, index, mask) of one call to an array. The masks are restricted already."""

    def append(chain: Chain) -> None:
        dtype, shift = chain.origin.dtype, 0 if access.combine is _MUL else chain.shift
        for value, index, mask in entries:
            operands = chain.token, shifted(Op.SHL, cast(value, dtype), shift), index, mask
            extend(chain, make(_WRITE, dtype, operands, attr))

    attr = located(access)
    if entries:
        _write(cell, access.combine, [*itertools.chain.from_iterable(entries)], append)


def add_outer_product(
    cell: Cell, offset: int, matrix: Matrix, a: Node, b: Node, mask: Node, scale: Node | None
) -> None:
    """Add the sum over all lanes of `a b^T`, times `scale` if given, to a matrix in an array."""
    factors = (a, b) if scale is None else (a, b, scale)
    operands = literal(a.device, VarType.UInt32, offset), *factors, restrict(mask, a, b)

    def append(chain: Chain) -> None:
        extend(chain, make(Op.OUTER, chain.origin.dtype, (chain.token, *operands), matrix))

    _write(cell, ReduceOp.Add, operands, append, narrowed=True)


class Writes(NamedTuple):
    """A fragment that is scatter-adds and outer products, and all its operands but the token."""

    fragment: Fragment
    operands: tuple[Node, ...]  # Their masks are restricted already.
    lanes: Node  # Only its width counts.


def add_writes(cell: Cell, writes: Writes) -> None:
    """Have a fragment add to an array of a wide type."""
    fragment, operands, lanes = writes

    def append(chain: Chain) -> None:
        args, scope = (chain.token, *operands), innermost_scope(operands)
        dtype, device = chain.origin.dtype, common_device((chain.origin, lanes))
        extend(chain, fresh(Op.CALL_WRITES, dtype, 0, fragment, args, lanes.width, device, scope))

    _write(cell, ReduceOp.Add, (lanes,), append)


def _read(op: Op, chain: Chain, index: Node, mask: Node, *values: Node) -> Node:
    dtype = chain.origin.dtype
    if is_off(mask := restrict(mask, index, *values)):
        width = common_width((chain.token, *values, index, mask))
        return broadcast(literal(mask.device, dtype, 0), width)
    value = make(op, dtype, (chain.token, *values, index, mask), located(Access()))
    chain.read_back = True
    extend(chain, make(Op.AFTER, dtype, (chain.token, value)))
    return value


def update(cell: Cell, index: Node, mask: Node, *values: Node) -> Node:
    """Change elements of an array as `Op.UPDATE` does, and return what each lane found there."""
    if stack.frames:
        return _read(Op.UPDATE, _symbolic_chain(cell), index, mask, *values)
    # The result must not be computed twice, which a region with effects already guarantees.
    always = literal(mask.device, VarType.Bool, True)
    zero = literal(mask.device, cell._node.dtype, 0)
    return regions.region(always, [zero], lambda _: ([update(cell, index, mask, *values)], None))[0]


class LocalMemory:
    """`size` elements that each lane has to itself. They start as `value` only with `fill`."""

    def __init__(self, size: int, value: Node, fill: bool = True) -> None:
        if not 0 < size <= MAX_LOCAL_SIZE:
            raise ValueError(f"local memory has 1 to {MAX_LOCAL_SIZE} elements, got {size}")
        mask = regions.current_scope(value.device)
        if not fill:  # False, but a part of the region until a kernel folds it.
            both = mask, literal(mask.device, mask.dtype, False)
            mask = fresh(Op.AND, mask.dtype, 0, None, both, mask.width, mask.device, mask.scope)
        self._start(make(Op.LOCAL, value.dtype, (value, mask), size))

    def _start(self, origin: Node) -> Self:
        self.origin, self.chain = origin, Chain(origin, origin, read_back=True)
        return self

    @classmethod
    def at(cls, origin: Node) -> Self:
        """The memory that a LOCAL or a SNAPSHOT names, before any access."""
        return object.__new__(cls)._start(origin)

    def note(self, event: Node) -> None:
        """Order the next access after a node, in the kernels that compute that anyway."""
        extend(self.chain, make(Op.AFTER, self.origin.dtype, (self.chain.token, event), OPTIONAL))

    def snapshot(self, size: int) -> Self:
        """New memory that starts with these elements. It costs nothing unless it is read."""
        operands = self.chain.token, regions.current_scope(self.origin.device)
        self.note(origin := make(Op.SNAPSHOT, self.origin.dtype, operands, size))
        return self.at(origin)

    def read(self, index: Node, mask: Node) -> Node:
        innermost_scope((self.origin,))
        return _read(Op.READ, self.chain, index, mask)

    def write(self, value: Node, index: Node, mask: Node) -> None:
        chain = self.chain
        innermost_scope((chain.origin,))
        if not is_off(mask := restrict(mask)):
            operands = chain.token, value, index, mask
            extend(chain, make(Op.WRITE, value.dtype, operands, located(Access())))
