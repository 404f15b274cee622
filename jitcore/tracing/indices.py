"""Index arithmetic: the nodes with which each lane finds its element of a view.

They are built once and kept, so a slice or a roll that was seen before makes none. Being kept, they
must never turn into buffers: they start from a LANE of their own, and reach arrays only through
`exposed`. Nothing is folded, so that an offset of 0 has the same kernel as any other.

Indices are UInt32 and wrap, so a negative stride or offset is its remainder modulo 2^32.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from jitcore.backends.interface import Device, JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import node as nodes
from jitcore.tracing.node import BOOL, FREE, LITERAL, Node, checked_width, fresh, literal
from jitcore.tracing.views import CAPACITY, Axis, Piece, View

_UINT, _WRAP = VarType.UInt32, 2**32
_NEAR, _FAR = 4, 32  # Elements that mostly share a sector of memory, and that share no line.
_PLANE = 1 << 14  # The lines that shorter rows share stay in the cache anyway.


class Place(NamedTuple):
    """Where the lanes of a view read, and which of them do."""

    position: Node
    mask: Node


_terms: dict[tuple[object, ...], Node] = {}
_places: dict[tuple[View, Device], Place] = {}
views_of: dict[Node, View] = {}
"""The view that each position and each mask belongs to."""

nodes.caches += _terms, _places, views_of


def exposed(node: Node) -> Node:
    """The value of a node that may be a kept one, as a node that may be evaluated."""
    if node.runs != FREE:
        return node
    return fresh(Op.BROADCAST, node.dtype, 0, None, (node,), node.width, node.device, None)


def reciprocal(divisor: int) -> tuple[int, int]:
    """The factor and the shift with which MULHI divides numbers of 31 bits by at least 2.

    A size that changes becomes a kernel argument, and dividing by one of those is slow.
    """
    bits = (divisor - 1).bit_length()
    return -(-(1 << (31 + bits)) // divisor), bits - 1


def _longest(axis: Axis) -> Piece:
    return max(axis.pieces, key=lambda piece: piece.length)


class _Lanes:
    """Builds arithmetic on the indices of some lanes."""

    def __init__(self, device: Device, width: int) -> None:
        if len(_terms) + len(_places) > 4 * CAPACITY:
            for cache in _terms, _places, views_of:
                cache.clear()
        self.device, self.width = device, checked_width(width)
        self.lane = self.term(Op.LANE)

    def own(self, op: Op, *operands: Node | int) -> Node:
        """A node that nothing else shares."""
        args = [
            x if isinstance(x, Node) else self._kept(LITERAL, x % _WRAP, (), 1) for x in operands
        ]
        return self._kept(op, None, tuple(args), self.width)

    def _kept(self, op: Op, attr: int | None, args: tuple[Node, ...], width: int) -> Node:
        dtype = BOOL if op.comparison else args[-1].dtype if args else _UINT
        node = fresh(op, dtype, 0, attr, args, width, self.device, None)
        node.runs = FREE
        return node

    def term(self, op: Op, *operands: Node | int) -> Node:
        key = op, self.device, self.width, *operands
        return _terms.get(key) or _terms.setdefault(key, self.own(op, *operands))

    def total(self, op: Op, terms: Iterable[Node]) -> Node | None:
        listed = [*terms]
        return functools.reduce(functools.partial(self.term, op), listed) if listed else None

    def quotient(self, value: Node, divisor: int) -> Node:
        if divisor == 1:
            return value
        if self.width > 2**31:
            return self.term(Op.FLOORDIV, value, divisor)
        factor, shift = reciprocal(divisor)
        return self.term(Op.SHR, self.term(Op.MULHI, value, factor), shift)

    def remainder(self, value: Node, divisor: int) -> Node:
        return self.term(Op.SUB, value, self.term(Op.MUL, self.quotient(value, divisor), divisor))

    def within(self, axis: Axis) -> Node:
        """The lane's index without the axes before this one. It compares like the coordinate."""
        period = axis.size * axis.stride
        return self.lane if period == self.width else self.remainder(self.lane, period)

    def coordinate(self, axis: Axis) -> Node:
        return self.quotient(self.within(axis), axis.stride)

    def linear(self, axes: Iterable[tuple[int, int]]) -> list[Node]:
        """The terms of the sum of coordinate times factor, given each size and factor, inner first.

        Each axis adds what its factor differs from that of carrying on with the axis inside it.
        """
        terms, stride, covered = [], 1, 0
        for size, factor in axes:
            if size != 1:
                if jump := (factor - covered) % _WRAP:
                    count = self.quotient(self.lane, stride)
                    terms.append(count if jump == stride == 1 else self.term(Op.MUL, count, jump))
                stride, covered = stride * size, factor * size
        return terms

    def test(self, axis: Axis, piece: Piece) -> Node:
        """Whether the lane has one of the coordinates of a piece."""
        distance = self.term(Op.SUB, self.within(axis), piece.start * axis.stride)
        inside = self.term(Op.LT, distance, (piece.stop - piece.start) * axis.stride)
        if piece.step == 1:
            return inside
        phase = self.remainder(self.coordinate(axis), piece.step)
        return self.term(Op.AND, inside, self.term(Op.EQ, phase, piece.start % piece.step))

    def domain(self, axis: Axis) -> Node:
        """Whether the lane has one of the coordinates that an axis maps."""
        runs: list[Piece] = []
        for piece in axis.pieces:
            if runs and runs[-1].step == piece.step == 1 and runs[-1].stop == piece.start:
                piece = runs[-1]._replace(length=runs.pop().length + piece.length)
            runs.append(piece)
        return functools.reduce(
            functools.partial(self.term, Op.OR), [self.test(axis, run) for run in runs]
        )

    def _beyond(self, axis: Axis, piece: Piece, slope: int) -> Node | int:
        """How far beyond `slope` times the coordinate a piece reads, in elements."""
        scale, (start, length, first, own, step) = axis.source_stride, piece
        if length == 1 or own == slope * step:
            return (first - slope * start) * scale
        turn = self.quotient(self.coordinate(axis), step)
        change = self.term(Op.MUL, turn, (own - slope * step) * scale)
        start = first - own * (start // step) - slope * (start % step)
        return self.term(Op.ADD, change, start * scale)

    def read(self, axis: Axis) -> tuple[int, Node | int]:
        """What an axis adds to the position: a factor for its coordinate, and the rest."""
        dense = all(piece.step == 1 for piece in axis.pieces)
        longest = _longest(axis)
        slope = 0 if longest.slope % longest.step else longest.slope // longest.step
        rest = self._beyond(axis, axis.pieces[0], slope)
        for piece in axis.pieces[1:]:
            own = self._beyond(axis, piece, slope)
            if dense:
                before = self.term(Op.LT, self.within(axis), piece.start * axis.stride)
                rest = self.term(Op.SELECT, before, rest, own)
            else:
                rest = self.term(Op.SELECT, self.test(axis, piece), own, rest)
        return slope * axis.source_stride, rest


def linear(device: Device, width: int, axes: Iterable[tuple[int, int]]) -> Node:
    """The sum of coordinate times factor, given each size and factor, the innermost first."""
    lanes = _Lanes(device, width)
    total = lanes.total(Op.ADD, lanes.linear(axes) if width else ())
    if total is None:
        return nodes.literal_bits(device, _UINT, 0, width)
    return nodes.lane(device, width) if total is lanes.lane else exposed(total)


def _row_length(view: View, device: Device) -> int | None:
    """If neighbouring lanes read far apart: how far apart the lanes are that read side by side."""
    steps = {axis: abs(_longest(axis).slope) * axis.source_stride for axis in view.axes}
    long = [axis for axis in view.axes if axis.size >= _FAR]
    if not long or long[0].stride > _NEAR:
        return None
    if steps[long[0]] >= _FAR:
        return next((axis.stride for axis in long if 0 < steps[axis] <= _NEAR), None)
    # The planes of an image share lines too, but are too few for a GPU's tiles.
    planes = (x.stride for x in view.axes if x.stride >= _PLANE and 0 < steps[x] < steps[long[0]])
    return None if device.backend is JitBackend.CUDA else next(planes, None)


def _place(view: View, device: Device) -> Place:
    lanes = _Lanes(device, view.size)
    reads = [lanes.read(axis) for axis in view.axes]
    terms = lanes.linear((axis.size, factor) for axis, (factor, _) in zip(view.axes, reads))
    terms += [rest for _, rest in reads[::-1] if isinstance(rest, Node)]
    offset = sum(rest for _, rest in reads if isinstance(rest, int))
    position = literal(device, _UINT, offset % _WRAP)
    if view.size != 1:  # The offset comes last, where back ends look for it.
        total = lanes.total(Op.ADD, terms) or 0
        if length := _row_length(view, device):
            total = lanes.term(Op.TRANSPOSED, total, length)
        position = lanes.own(Op.ADD, total, offset)
    partial = [axis for axis in view.axes if sum(p.length for p in axis.pieces) < axis.size]
    inside = lanes.total(Op.AND, map(lanes.domain, partial))
    mask = literal(device, BOOL, True) if inside is None else lanes.own(Op.BROADCAST, inside)
    views_of.update({node: view for node in (position, mask) if node.op is not LITERAL})
    return Place(position, mask)


def place(view: View, device: Device) -> Place:
    """The kept nodes of a view that reads something."""
    found = _places.get((view, device))
    if found is None:
        found = _places[view, device] = _place(view, device)
    return found
