"""From a kernel to the program of a block.

A block takes rounds of `threads * lanes_per_thread` lanes until none are left. Its threads all stay
to the end, masked if need be, because tensor cores, shuffles and barriers need every one of them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Container

from jitcore.ir.builder import Value
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Op, ReduceOp, Vote
from jitcore.ir.passes import Supports, lower
from jitcore.ir.placement import PROLOGUE, ROOT
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import fitting, layers, scalars, transposing, words
from jitcore.lowering.gpu.atomics import Atomics
from jitcore.lowering.gpu.axes import reduce_axis
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.matvec import Products
from jitcore.lowering.gpu.outer import OuterProducts
from jitcore.lowering.gpu.postponing import Postponed
from jitcore.lowering.gpu.records import Records
from jitcore.lowering.gpu.reductions import Reductions
from jitcore.lowering.gpu.routines import ROUTINES
from jitcore.lowering.gpu.scans import Scans
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.vectors import Vectors
from jitcore.lowering.gpu.weights import Staging
from jitcore.lowering.pointers import Mode, Pointer
from jitcore.lowering.transposes import row_length
from jitcore.lowering.warps import Write


class _Lowering:
    """Goes through a kernel's instructions, and hands each to the part that writes its code."""

    def __init__(self, context: Context) -> None:
        self.context, self.block, self.instrs = context, context.block, context.instrs
        self.vectors = Vectors(context)
        self.atomics = Atomics(context)
        self.records = Records(context, self.atomics)
        self.reductions = Reductions(context)
        self.scans = Scans(context)
        self.staging = Staging(context, self.vectors)
        self.products = Products(context, self.vectors, self.staging)
        self.outer = OuterProducts(context, self.vectors)
        self.postponed = Postponed(context)
        self._layers: list[range] = []  # The positions of their instructions in the program.

    def kernel(self, row: Instr | None) -> Block:
        """Write the whole program. `row` is the length of the rows that are read transposed."""
        context, block, plan = self.context, self.block, self.context.resources
        block.blocks_wanted, block.facts["persistent"] = 2 * plan.paired, int(plan.products)
        self._scope(PROLOGUE)
        if context.kernel.find(Op.REDUCE_AXIS):
            reduce_axis(context, lambda: self._scope(ROOT))
            return block
        for part in self.staging, self.outer, self.scans, self.atomics, self.postponed:
            part.begin()
        size = block.threads * plan.lanes_per_thread
        with block.rounds(size, context.number) as number:
            transposing.assign_lanes(context, number * size, row)
            context.active = [lane < block.word(words.LANES, U32) for lane in context.lanes]
            if plan.products and not context.kernel.find(Op.OUTER):
                self._prefetch(context.lanes[0] + block.blocks * size)
            self._scope(ROOT)
            if self.postponed.loops:
                is_last = number + block.blocks >= block.round_count(size)
                self.postponed.end_round(is_last, self._scope)
        self.outer.end()
        self.atomics.end()
        self.reductions.end()
        layers.roll(block, self._layers)
        return block

    def _prefetch(self, lane: Value) -> None:
        """Prefetch the next round's inputs. A network leaves too few warps on a processor to hide
        the wait for them."""
        lane = lane.apply(Op.MIN, self.block.word(words.LANES, U32) - 1)
        for value in self.context.kernel.find(Op.LOAD)[: self.context.resources.early_loads]:
            place = self.block.buffer(self.instrs[value].attr, self.instrs[value].dtype) + lane
            self.block.effect(Op.PREFETCH, (place.address,), place.place(Mode.READ, 2))

    def _scope(self, scope: int, given: Container[int] = ()) -> None:
        """Lower the instructions of a scope, but for those whose values are `given`."""
        values, plan = self.context.placement.blocks[scope], self.context.resources
        if self.context.kernel.is_rolled(scope):
            values = self.records.plan_loop(scope)
        # The assembler moves no load across a branch, such as that in every division.
        loads = [value for value in values if self.instrs[value].op is Op.LOAD]
        values = [x for x in dict.fromkeys(loads[: plan.early_loads] + values) if x not in given]
        for part in layers.split(self.instrs, values) if plan.long else [values]:
            start = len(self.block.instrs)
            with self.block.scope() if plan.long else contextlib.nullcontext():
                for value in part:
                    self._lower(value, self.instrs[value])
                self.vectors.run_deferred()
                self.vectors.release()
            if plan.long and all(self.instrs[value].op is not Op.REGION for value in part):
                self._layers.append(range(start, len(self.block.instrs)))

    def _lower(self, value: int, instr: Instr) -> None:
        if value in self.postponed.loops:
            self.postponed.save(value)
        elif value in self.records.pieces:
            (self.records.write if instr.op is Op.WRITE else self.records.gather)(value, instr)
        else:
            HANDLERS.get(instr.op, _Lowering._value)(self, value, instr)
        if value in self.context.resources.arena.stored_at:
            self.vectors.defer(functools.partial(self.outer.store_at_definition, value))
        elif value in self.context.resources.spilled:
            self.vectors.spill(value)

    def _value(self, value: int, instr: Instr) -> None:
        if instr.op is Op.CHECK:
            scalars.report(self.context, instr)
        if not instr.length:
            self._scalar(value, instr)
        elif instr.op.elementwise:
            self.vectors.map(value, instr)
        else:  # PIN, RESULT and CHECK give one of their operands.
            self.vectors.alias(value, instr.args[instr.op is not Op.CHECK])

    def _operand(self, value: int, lane: int) -> Value | Pointer | None:
        """The lowered form of a value in one of the thread's lanes. A token stands for its
        memory."""
        if value in self.context.scalars:
            return self.context.scalars[value][lane]
        return self.context.memory(value) if value in self.context.origins else None

    def _scalar(self, value: int, instr: Instr) -> None:
        """Lower a scalar op for each of the thread's lanes, or once if it is uniform."""
        context, per_thread = self.context, self.context.resources.lanes_per_thread
        uniform, results = context.placement.scopes[value] == PROLOGUE, []
        for lane in range(1 if uniform else per_thread):
            if instr.op.elementwise:
                results.append(
                    self.block.copy(instr, [context.scalars[x][lane] for x in instr.args])
                )
                continue
            args = [self._operand(arg, lane) for arg in instr.args[instr.op.ordered :]]
            memory = [context.memory(value)] if instr.op.ordered else []
            result = scalars.RULES[instr.op](context, instr, lane, *memory, *args)
            if isinstance(result, Pointer):
                context.pointers[value] = result
            elif result is not None:
                results.append(result)
        if results:
            context.scalars[value] = results * per_thread if uniform else results

    def _write(self, value: int, instr: Instr) -> None:
        if instr.attr.combine is ReduceOp.Identity:
            self._scalar(value, instr)
            return
        values, indices, masks = (self.context.scalars[arg] for arg in instr.args[1:])
        writes = [Write(index, [item], mask) for index, item, mask in zip(indices, values, masks)]
        self.atomics.combine(value, writes)

    def _any(self, scope: int, condition: int) -> Value:
        """Whether a condition holds in any lane of those that enter a scope together."""
        mine = functools.reduce(operator.or_, self.context.scalars[condition])
        return self.block.any(mine, self.instrs[scope].attr or Vote.THREAD)

    def _region(self, value: int, instr: Instr) -> None:
        context, block, region = self.context, self.block, Region.of(instr)
        scope, nexts = region.scope, dict(zip(region.params, region.nexts))
        together, repeats = context.together(scope), context.kernel.repeats(region)
        variables = {
            param: [block.variable(x) for x in context.scalars[self.instrs[param].args[1]]]
            for param in nexts
            if not self.instrs[param].length
        }
        carried = self.vectors.carry([(p, x) for p, x in nexts.items() if p not in variables])
        loop = block.repeat(together, not context.kernel.is_rolled(scope))

        def read() -> None:
            context.scalars |= {p: [x.value for x in held] for p, held in variables.items()}
            carried.read()

        with (
            self.vectors.scope(),
            block.when(self._any(scope, self.instrs[scope].args[0]), together),
            loop if repeats else contextlib.nullcontext(None) as go_on,
        ):
            read()
            self._scope(scope)
            carried.write()
            if go_on:
                go_on(self._any(scope, region.again))
            for param, held in variables.items():
                for variable, item in zip(held, context.scalars[nexts[param]]):
                    variable.value = item
        read()

    def _pack(self, value: int, instr: Instr) -> None:
        self.vectors.define_elements(value, [self.context.scalar(arg) for arg in instr.args])

    def _extract(self, value: int, instr: Instr) -> None:
        self.context.scalars[value] = [self.vectors.element(instr.args[0], instr.attr)]


HANDLERS: dict[Op, Callable[[_Lowering, int, Instr], None]] = {
    **dict.fromkeys(
        (Op.PARAM, Op.AFTER, Op.COMMIT, Op.REDUCE_AXIS), lambda lowering, value, instr: None
    ),
    Op.WRITE: _Lowering._write,
    Op.REGION: _Lowering._region,
    Op.REDUCE: lambda lowering, value, instr: lowering.reductions.add(value),
    Op.SCAN: lambda lowering, value, instr: lowering.scans.scan(value, instr),
    Op.PACK: _Lowering._pack,
    Op.EXTRACT: _Lowering._extract,
    Op.VECTOR: lambda lowering, value, instr: lowering.staging.vector(value, instr),
    Op.MATVEC: lambda lowering, value, instr: lowering.products.matvec(value, instr),
    Op.OUTER: lambda lowering, value, instr: lowering.vectors.defer(
        functools.partial(lowering.outer.add, value)
    ),
    Op.UNIT: lambda lowering, value, instr: lowering.outer.unit(value, instr),
}
"""The other ops are element-wise, or in the table of `scalars.py`."""


def _voting(products: bool, lanes: int, kernel: Kernel, instr: Instr) -> Vote | None:
    """The lanes that must reach an instruction together, if there are any."""
    if instr.op in (Op.UNIT, Op.OUTER):
        return Vote.BLOCK
    if products and (instr.length or instr.op is Op.EXTRACT):
        return Vote.WARP
    return Vote.THREAD if lanes > 1 else None


def prepare(kernel: Kernel, supports: Supports) -> Kernel:
    """A kernel after the passes. Ops on vectors are expanded later, a block at a time."""
    products, lanes = bool(kernel.find(Op.MATVEC, Op.OUTER)), fitting.lanes_per_thread(kernel)
    return lower(kernel, supports, functools.partial(_voting, products, lanes), vectors=False)


def program(kernel: Kernel, target: Target, supports: Supports) -> Block:
    """The program of a block that runs a kernel."""
    if routine := ROUTINES.get(kernel.instrs[-1].op):
        return routine(kernel, target, supports)
    lanes, prepared = fitting.lanes_per_thread(kernel), prepare(kernel, supports)
    block = _Lowering(Context(prepared, target, supports, lanes)).kernel(row_length(kernel))
    block.facts["operations"] = len(prepared.instrs)
    return block
