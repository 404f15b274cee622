"""Rolling the layers of a network into a loop, so that their code fits the instruction cache.

Layers of long vectors pass everything through memory. Those of one shape then have the same
instructions but for addresses and numbers, which the loop chooses by its turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import touches
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.pointers import Place

Layer = list[int]
"""The positions of its instructions, without its numbers and its allocations."""

_GIVEN = Op.LITERAL, Op.PRIVATE


def split(instrs: Sequence[Instr], values: Sequence[int]) -> list[list[int]]:
    """A kernel's values by layer: outer products if any, one product, and what follows that."""
    layers, complete = list[list[int]](), True
    for value in values:
        if ((op := instrs[value].op) in (Op.MATVEC, Op.OUTER) and complete) or not layers:
            layers.append([])
            complete = op is not Op.OUTER
        layers[-1].append(value)
        complete |= op is Op.MATVEC
    return layers


def _offsets(instr: Instr) -> tuple[int, ...]:
    """The bytes that an access adds to each of its first operands."""
    if instr.op is Op.COPY:
        return instr.attr.offset, instr.attr.detail[0]
    return (instr.attr.offset,) if isinstance(instr.attr, Place) else ()


def _with_offsets(instr: Instr, offsets: Sequence[int]) -> Instr:
    if not offsets:
        return instr
    detail = (offsets[1], instr.attr.detail[1]) if instr.op is Op.COPY else instr.attr.detail
    return instr._replace(attr=instr.attr._replace(offset=offsets[0], detail=detail))


def _shape(instrs: Sequence[Instr], layer: Layer, first: int) -> Iterator[Hashable]:
    """What two layers must have in common to share their code. A turn can choose among numbers and
    earlier scalars, but not among what the loop computes."""
    own = {position: i for i, position in enumerate(layer)}
    for instr in map(instrs.__getitem__, layer):
        plain = _with_offsets(instr, [0] * len(_offsets(instr)))
        yield plain[:3], plain.attr._replace(touches=()) if touches(instr) else plain.attr
        for arg in instr.args:
            op, dtype, length, *_ = instrs[arg]
            chosen = op in _GIVEN or (arg < first and op is not Op.VARIABLE and not length)
            yield own.get(arg, dtype if chosen else ~arg)


def _runs(instrs: Sequence[Instr], spans: Sequence[range]) -> Iterator[list[Layer]]:
    """The runs of adjacent layers that are alike, and leave nothing in registers."""
    last_reads = {arg: position for position, instr in enumerate(instrs) for arg in instr.args}
    run: list[Layer] = []
    first = stop = 0
    for span in spans:
        layer = [position for position in span if instrs[position].op not in _GIVEN]
        if not layer or max(last_reads.get(position, 0) for position in layer) >= span.stop:
            continue
        shapes = (list(_shape(instrs, each, first)) for each in (layer, *run[:1]))
        if not run or span.start != stop or next(shapes) != next(shapes):
            yield run
            run, first = [], span.start
        run, stop = [*run, layer], span.stop
    yield run


def _choose(turn: Value, options: Sequence[Value]) -> Value:
    """The option for this turn of the loop."""
    chosen = first = options[0]
    for number, option in enumerate(options):
        if option is not first and (option.bits is None or option.bits != first.bits):
            chosen = select(turn == number, option, chosen)
    return chosen


class _Copier:
    """Writes a program again, with loops in place of some of its layers."""

    def __init__(self, block: Block) -> None:
        self.block, self.old, self.values = block, block.instrs, dict[int, Value]()
        block.restart()

    def append(self, instr: Instr, args: Sequence[Value]) -> Value:
        """Add an instruction. Unlike `emit` it reuses no value, since it does not track scopes."""
        self.block.instrs.append(instr._replace(args=tuple(arg.index for arg in args)))
        return self.block.value(len(self.block.instrs) - 1)

    def copy(self, position: int) -> None:
        instr = self.old[position]
        self.values[position] = self.append(instr, [self.values[arg] for arg in instr.args])

    def loop(self, layers: list[Layer]) -> None:
        """Write one loop for these layers. What differs among them is chosen at the start of a
        turn, so that it is known in all scopes of the layer."""
        own, steps = set(layers[0]), []
        with self.block.count(0, len(layers)) as turn:
            for column in zip(*layers):
                instrs = [self.old[position] for position in column]
                args = [
                    each[0] if each[0] in own else _choose(turn, [self.values[x] for x in each])
                    for each in zip(*(instr.args for instr in instrs))
                ]
                offsets = list(zip(*map(_offsets, instrs)))
                further = [_choose(turn, [turn.like(x - min(xs)) for x in xs]) for xs in offsets]
                steps.append((_with_offsets(instrs[0], list(map(min, offsets))), args, further))
            for position, (instr, given, further) in zip(layers[0], steps):
                values = [self.values[arg] if isinstance(arg, int) else arg for arg in given]
                for i, nbytes in enumerate(further):
                    if nbytes.bits != 0:
                        move = Instr(Op.OFFSET, values[i].dtype, 0, 1, ())
                        values[i] = self.append(move, (values[i], nbytes))
                self.values[position] = self.append(instr, values)


def roll(block: Block, spans: Sequence[range]) -> None:
    """Turn similar layers into loops, given the positions of the instructions of each layer."""
    runs = {run[0][0]: run for run in _runs(block.instrs, spans) if len(run) > 1}
    if not runs:
        return
    copier, rolled = _Copier(block), set(itertools.chain(*itertools.chain(*runs.values())))
    for position in sorted(range(len(copier.old)), key=lambda x: copier.old[x].op not in _GIVEN):
        if position in runs:
            copier.loop(runs[position])
        elif position not in rolled:
            copier.copy(position)
