"""What a kernel computes for one packet of lanes. A value that they all share stays a scalar."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Region
from jitcore.ir.ops import Op
from jitcore.ir.placement import PROLOGUE, ROOT
from jitcore.lowering.code import U32, Shuffle
from jitcore.lowering.cpu.accesses import Accesses
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.lines import Lines
from jitcore.lowering.cpu.matvec import Products
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.stretches import Stretches
from jitcore.lowering.cpu.vectors import Vectors
from jitcore.lowering.cpu.worker import U64, Worker, held_as
from jitcore.lowering.pointers import Pointer

Rule = Callable[..., Value | None]
"""Takes a value of the kernel, its instruction and its lowered operands."""

_MAX_UNIFORMS = 256
_FASTER_WITH_LITERALS = {Op.QUOTIENT, Op.FLOORDIV, Op.MOD, Op.SHL, Op.SHR, Op.MIN, Op.MAX}
_SILENT = {Op.MEMORY, Op.OPEN, Op.AFTER, Op.COMMIT, Op.SCOPE, Op.PARAM, Op.VECTOR}


class Body:
    """Making one writes the kernel's prologue."""

    _vectors: Vectors

    def __init__(self, code: Worker, plan: Plan) -> None:
        self.code, self.plan, self.instrs = code, plan, plan.kernel.instrs
        self.values: dict[int, Value] = {}  # All but the cooperative vectors.
        self.products = Products(code, plan, self.values)
        self.accesses = accesses = Accesses(code, plan)
        self._parked: dict[int, Pointer] = {}
        self._options: dict[int, Pointer] = {}  # The operands of each CHOOSE.
        self._rules: dict[Op, Rule] = {
            Op.LITERAL: lambda _, instr: code.number(instr),
            Op.ARGUMENT: lambda _, instr: code.number(instr),
            Op.UNIFORM: lambda _, instr: code.buffer(instr.attr, instr.dtype).load(),
            Op.SIZE: lambda value, *_: accesses.size(plan.origin(value)),
            Op.LOCAL: accesses.local,
            Op.GATHER: accesses.gather,
            Op.READ: accesses.gather,
            Op.WRITE: accesses.write,
            Op.UPDATE: accesses.update,
            Op.CHECK: self._check,
            Op.LARGEST: lambda _, instr, x, mask: code.fold(Op.MAX, select(mask, x, 0)),
            Op.PIN: lambda _, instr, scope, value: value,
            Op.REGION: self._region,
            Op.RESULT: lambda _, instr, region, param: param,
            Op.CHOOSE: self._choose,
        }
        self._lines = Lines(code)
        self._block(PROLOGUE)
        self.stretches = Stretches(code, plan, self._lines)

    def packet(self, packet: Packet, rules: Mapping[Op, Rule]) -> None:
        """Lower the kernel for these lanes. The `rules` are for LOAD and the sinks."""
        self._lines = packet.lines = packet.lines.copy()  # It gains what holds in this packet.
        self.accesses.packet = packet
        self._vectors = Vectors(self.code, self.plan, self.products, self.values)
        self.values |= packet.lines.scalars
        self._rules |= {
            Op.LANE: lambda *_: packet.start.cast(U32) + self.code.lane,
            Op.ACTIVE: lambda *_: packet.active,
            Op.PACK: self._vectors.pack,
            Op.EXTRACT: self._vectors.extract,
            Op.MATVEC: self._vectors.defer,
            Op.OUTER: self._vectors.outer,
            **rules,
        }
        self._block(ROOT)

    def _block(self, scope: int) -> None:
        code, values, lines = self.code, self.values, self._lines
        for position, value in enumerate(self.plan.placement.blocks[scope]):
            op, dtype, length, _, args = instr = self.instrs[value]
            if op in _SILENT or value in lines.scalars:
                continue
            if op.elementwise and not length:
                result: Value | None = code.map(op, dtype, *[self._operand(op, x) for x in args])
            else:
                rule = self._vectors.defer if op.elementwise else self._rules[op]
                result = rule(value, instr, *map(values.get, args))
            if result is not None:
                values[value] = result
                if scope == PROLOGUE and position >= _MAX_UNIFORMS and dtype is not VarType.Bool:
                    self._park(value)
                if not result.length:
                    lines.scalars[value] = result
                elif value not in lines and (line := lines.derive(instr)):
                    lines[value] = line

    def _park(self, value: int) -> None:
        """Keep a uniform value in memory. LLVM is slow to find room for thousands of them."""
        if len(self._parked) % 8 == 0:
            self._parking = self.code.scratch(U64, 8)
        self._parked[value] = (self._parking + len(self._parked) % 8).view(
            held_as(self.instrs[value].dtype)
        )
        self.code.hold(self._parked[value], self.values[value])

    def _operand(self, op: Op, value: int) -> Value:
        known = self.values[value]
        if value not in self._parked or (known.bits is not None and op in _FASTER_WITH_LITERALS):
            return known
        return self.code.held(self._parked[value], known.dtype)

    def _length(self, value: int) -> int:
        return self.code.width * (value in self.plan.varying)

    def _region(self, value: int, instr: Instr, *_: Value | None) -> None:
        code, values, region = self.code, self.values, Region.of(instr)
        repeats = self.plan.kernel.repeats(region)
        state = {
            param: code.variable(
                code.splat(values[self.instrs[param].args[1]], self._length(param))
            )
            for param in region.params
            if not self.instrs[param].length
        }
        for choice in self.plan.placement.blocks[region.scope]:
            if self.instrs[choice].op is Op.CHOOSE:
                self._lay_out(choice, self.instrs[choice])
        with (
            self._vectors.inside(region),
            code.when(code.any(values[self.instrs[region.scope].args[0]])),
            code.interruptible(self.plan.cost(region.scope)) if repeats else nullcontext() as again,
        ):
            values.update({param: variable.value for param, variable in state.items()})
            self._lines.scalars |= {x: values[x] for x in state if not values[x].length}
            self._block(region.scope)
            self._vectors.advance(region)
            for param, following in zip(region.params, region.nexts):
                if param in state:
                    state[param].value = values[following]
            if again:
                again(code.any(values[region.again]))
        values.update({param: variable.value for param, variable in state.items()})

    def _lay_out(self, value: int, instr: Instr) -> None:
        code, length, (_, *options) = self.code, self._length(value), instr.args
        self._options[value] = table = code.scratch(
            held_as(instr.dtype), len(options) * max(length, 1)
        )
        for i, option in enumerate(options):
            code.hold(table + i * max(length, 1), code.splat(self.values[option], length))

    def _choose(self, value: int, instr: Instr, turn: Value, *_: Value) -> Value:
        length = self._length(value)
        return self.code.held(self._options[value].step(turn, max(length, 1)), instr.dtype, length)

    def _check(
        self, value: int, instr: Instr, result: Value | None, a: Value, b: Value, failed: Value
    ) -> Value | None:
        code = self.code
        with code.when(self.accesses.packet.any(failed), rare=True):
            record = code.pointer(Field.FAULT, VarType.Int64)
            zero, number = (code.literal(VarType.Int64, x) for x in (0, instr.attr.code))
            is_first = record.compare_and_swap(zero, number) == 0
            lane = code.ballot(failed).apply(Op.TZCNT)
            # Widening a whole packet would take long to compile.
            narrow = [code.value(x.instr.args[0]) if x.instr.op is Op.CAST else x for x in (a, b)]
            numbers = [code.shuffle(x, Shuffle.FROM, lane).cast(VarType.Int64) for x in narrow]
            with code.when(is_first):
                record[1], record[2] = numbers
        return result
