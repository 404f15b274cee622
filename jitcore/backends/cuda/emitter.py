"""From a kernel to PTX.

A block takes rounds of `threads * lanes_per_thread` lanes until none are left. Its threads all stay
to the end, masked if need be, because tensor cores, shuffles and barriers need every one of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container

from jitcore.backends.cuda import arithmetic, elementwise, hiding, instructions, resources, scalars
from jitcore.backends.cuda.assembly import ALL_LANES
from jitcore.backends.cuda.atomics import Atomics
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.generic import GenericProducts
from jitcore.backends.cuda.local_vectors import MAX_IN_REGISTERS, LocalVectors
from jitcore.backends.cuda.matvec import Products
from jitcore.backends.cuda.outer import OuterProducts
from jitcore.backends.cuda.postponing import Postponed
from jitcore.backends.cuda.records import Records
from jitcore.backends.cuda.reductions import Reductions
from jitcore.backends.cuda.scans import Scans
from jitcore.backends.cuda.vectors import Vectors
from jitcore.backends.cuda.weights import Staging
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Op, ReduceOp, Vote
from jitcore.ir.passes import lower
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
from jitcore.lowering.gpu import words
from jitcore.lowering.gpu.routines import ROUTINES
from jitcore.lowering.gpu.target import Target


class _Emitter:
    def __init__(self, context: Context) -> None:
        self.context, self.asm, self.instrs = context, context.asm, context.instrs
        long = max(instr.length for instr in self.instrs) > MAX_IN_REGISTERS
        in_memory = long and not context.resources.tensor_cores
        self.vectors = (LocalVectors if in_memory else Vectors)(context)
        self.atomics = Atomics(context)
        self.records = Records(context, self.atomics)
        self.reductions = Reductions(context)
        self.scans = Scans(context)
        self.staging = Staging(context, self.vectors)
        self.products = Products(context, self.vectors, self.staging)
        self.outer = OuterProducts(context, self.vectors)
        self.generic = GenericProducts(context, self.vectors, self.atomics)
        self.postponed = Postponed(context)

    def kernel(self) -> None:
        context, asm = self.context, self.asm
        threads, per_thread = context.resources.threads, context.resources.lanes_per_thread
        self._block(PROLOGUE)
        for part in self.staging, self.outer, self.scans, self.atomics, self.postponed:
            part.begin()
        total, size = context.word(words.LANES, VarType.UInt32), context.resources.round
        rounds = asm.u32("add", asm.divide(asm.u32("sub", total, 1), size), 1)
        with asm.count(
            context.block, rounds, step := asm.copy("%nctaid.x", "b32")
        ) as context.round:
            first = asm.u32("mad.lo", context.round, size, context.thread)
            context.lanes = [asm.u32("add", first, threads * i) for i in range(per_thread)]
            context.active = [asm.test("lt", lane, total) for lane in context.lanes]
            self._block(ROOT)
            if self.postponed.loops:
                is_last = asm.test("ge", asm.u32("add", context.round, step), rounds)
                self.postponed.end_round(is_last, self._block)
        self.outer.end()
        self.atomics.end()
        self.reductions.end()

    def _block(self, scope: int, given: Container[int] = ()) -> None:
        self.outer.forget_order()
        values = self.context.placement.blocks[scope]
        if self.context.kernel.is_rolled(scope):
            values = self.records.plan_loop(scope)
        # The assembler moves no load across a branch, such as that in every division.
        loads = [value for value in values if self.instrs[value].op is Op.LOAD]
        for value in dict.fromkeys(loads[: self.context.resources.early_loads] + values):
            instr = self.instrs[value]
            if value in given:
                continue
            if value in self.postponed.loops:
                self.postponed.note(value)
            elif value in self.records.pieces:
                (self.records.write if instr.op is Op.WRITE else self.records.gather)(value, instr)
            else:
                HANDLERS.get(instr.op, _Emitter._value)(self, value, instr)
            if value in self.context.resources.arena.residents:
                self.outer.settle(value)
            elif value in self.context.resources.spilled:
                self.outer.spill(value)
        self.outer.forget_order()

    def _value(self, value: int, instr: Instr) -> None:
        if not instr.length:
            self._scalar(value, instr)
        elif instr.op.elementwise:
            self.vectors.map(value, instr)
        else:  # PIN, RESULT and CHECK give one of their operands.
            if instr.op is Op.CHECK:
                self._scalar(value, instr)
            self.vectors.alias(value, instr.args[instr.op is not Op.CHECK])

    def _operands(self, instr: Instr, lane: int) -> list[str]:
        """A token stands for its memory's address. What has no register gives ""."""
        args = list(instr.args)
        if instr.op.ordered:
            args[0] = self.context.origins[args[0]]
        return [self.context.scalars[a][lane] if a in self.context.scalars else "" for a in args]

    def _scalar(self, value: int, instr: Instr) -> None:
        context, per_thread = self.context, self.context.resources.lanes_per_thread
        uniform = context.placement.scopes[value] == PROLOGUE
        results = []
        for lane in range(1 if uniform else per_thread):
            args = self._operands(instr, lane)
            if instr.op.elementwise:
                results.append(elementwise.emit(context, instr, args))
            else:
                results.append(scalars.RULES[instr.op](context, instr, lane, *args) or "")
        context.scalars[value] = results * per_thread if uniform else results

    def _write(self, value: int, instr: Instr) -> None:
        if instr.attr.combine is ReduceOp.Identity:
            self._scalar(value, instr)
            return
        values, indices, masks = (self.context.scalars[arg] for arg in instr.args[1:])
        writes = [(index, [item], mask) for index, item, mask in zip(indices, values, masks)]
        self.atomics.combine(value, instr.attr.combine, writes)

    def _any(self, vote: Vote | None, condition: int) -> str:
        either = functools.partial(self.asm.make, "pred", "or.pred")
        mine = functools.reduce(either, self.context.scalars[condition])
        if vote is Vote.WARP:
            return self.asm.make("pred", "vote.sync.any.pred", mine, ALL_LANES)
        if vote is Vote.BLOCK:
            return self.asm.make("pred", "bar.red.or.pred", 0, mine)
        return self.asm.copy(mine)

    def _region(self, value: int, instr: Instr) -> None:
        context, asm, region = self.context, self.asm, Region.of(instr)
        scope = self.instrs[region.scope]
        for param in region.params:
            initial = self.instrs[param].args[1]
            if self.instrs[param].length:
                self.vectors.define_copy(param, initial)
            else:
                context.scalars[param] = [asm.copy(x) for x in context.scalars[initial]]
        with self.vectors.scope(), asm.only_if(self._any(scope.attr, scope.args[0])):
            head = asm.label(unrolled=not context.kernel.is_rolled(region.scope))
            self._block(region.scope)
            again = self._any(scope.attr, region.again) if context.kernel.repeats(region) else None
            self._carry(region)
            if again:
                asm.do("bra", head, when=again)

    def _carry(self, region: Region) -> None:
        """One parameter's next value may be another parameter, so all are read first."""
        scalar, copies = self.context.scalars, []
        for param, following in zip(region.params, region.nexts):
            read = scalar[following] if param in scalar else self.vectors.read_for(param, following)
            copies.append(hiding.carried(self.asm, self.context.known, following, read))
        for param, registers in zip(region.params, copies):
            if param not in scalar:
                self.vectors.overwrite(param, registers)
            for target, source in zip(scalar.get(param, ()), registers):
                self.asm.assign(target, source)

    def _matvec(self, value: int, instr: Instr) -> None:
        fast = resources.on_tensor_cores(self.context.target, self.context.kernel, instr)
        (self.products if fast else self.generic).matvec(value, instr)

    def _outer(self, value: int, instr: Instr) -> None:
        add = self.outer.add if value in self.context.resources.sums else self.generic.outer
        add(value, instr)

    def _pack(self, value: int, instr: Instr) -> None:
        self.vectors.define_elements(value, [self.context.scalar(arg) for arg in instr.args])

    def _extract(self, value: int, instr: Instr) -> None:
        self.context.scalars[value] = [self.vectors.element(instr.args[0], instr.attr)]


HANDLERS: dict[Op, Callable[[_Emitter, int, Instr], None]] = {
    **dict.fromkeys((Op.PARAM, Op.AFTER, Op.COMMIT), lambda emitter, value, instr: None),
    Op.WRITE: _Emitter._write,
    Op.REGION: _Emitter._region,
    Op.REDUCE: lambda emitter, value, instr: emitter.reductions.add(value, instr),
    Op.SCAN: lambda emitter, value, instr: emitter.scans.scan(value, instr),
    Op.PACK: _Emitter._pack,
    Op.EXTRACT: _Emitter._extract,
    Op.VECTOR: lambda emitter, value, instr: emitter.staging.vector(value, instr),
    Op.MATVEC: _Emitter._matvec,
    Op.OUTER: _Emitter._outer,
    Op.UNIT: lambda emitter, value, instr: emitter.outer.unit(value, instr),
}
"""The other ops are in the tables of `elementwise.py` and `scalars.py`."""


def _voting(
    target: Target, fragments: bool, lanes: int, kernel: Kernel, instr: Instr
) -> Vote | None:
    if instr.op is Op.UNIT:
        return Vote.BLOCK
    if instr.op is Op.OUTER:
        return Vote.BLOCK if resources.on_tensor_cores(target, kernel, instr) else Vote.WARP
    if fragments and (instr.length or instr.op is Op.EXTRACT):
        return Vote.WARP
    return Vote.THREAD if lanes > 1 else None


def lower_for(kernel: Kernel, target: Target) -> Kernel:
    fragments = resources.uses_tensor_cores(target, kernel)
    voting = functools.partial(_voting, target, fragments, resources.lanes_per_thread(kernel))
    return lower(kernel, functools.partial(elementwise.supports, target), voting)


def generate(kernel: Kernel, target: Target) -> tuple[str, dict[str, int]]:
    """The PTX of a kernel, and the facts that its launcher needs."""
    if routine := ROUTINES.get(kernel.instrs[-1].op):
        return instructions.render(
            routine(kernel, target, functools.partial(arithmetic.supports, target))
        )
    lanes, lowered = resources.lanes_per_thread(kernel), lower_for(kernel, target)
    placement = Placement(lowered)
    plan = resources.allot(lowered, placement, target, lanes)
    context = Context(lowered, placement, target, plan)
    (emitter := _Emitter(context)).kernel()
    # Told that a block has a processor to itself, the assembler spends no time on saving registers.
    blocks = 2 if plan.paired else int(2 * context.asm.shared_bytes > target.shared_bytes)
    directives = [f".maxntid {plan.threads}", *[f".minnctapersm {blocks}"] * bool(blocks)]
    facts = {
        "operations": len(lowered.instrs),
        "threads": plan.threads,
        "round": plan.round,
        "shared": context.asm.shared_bytes,
        "persistent": int(plan.tensor_cores or emitter.atomics.has_heads),
        "scans": len(lowered.find(Op.SCAN)),
        "reductions": len(lowered.find(Op.REDUCE)),
    }
    for position, (origin, (_, writes)) in enumerate(context.private.items()):
        facts |= {f"slot {position}": lowered.instrs[origin].attr, f"writes {position}": writes}
    parameter_bytes = 8 if context.words.indirect else 8 * context.words.total
    return context.asm.text(parameter_bytes, directives), facts | {"private": len(context.private)}
