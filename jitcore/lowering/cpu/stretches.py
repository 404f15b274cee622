"""Stretches of lanes, along which the indices of slices, rolls and pads are linear.

Such an index divides the lane by the length of a row, and compares the rest with the places where
it wraps. Those results stay the same along most of a row. So the lanes are cut wherever one of them
changes, and they are computed once for each stretch, as scalars. That makes a loop nest, whose
inner loop only loads and computes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.ir.placement import ROOT
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.lines import Line, Lines, is_index
from jitcore.lowering.cpu.packets import Packet
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.worker import U64, Worker

_SHORTEST = 6  # A row that is known to be shorter is left to vector arithmetic.
_ACCESS, _GUESS, _CUT = 3, 24, 16
"""The costs of an access whose index is linear, of any other, and of finding a cut."""
_MAX_DOUBLED = 600  # The instructions of a kernel that has a loop just for full packets.
_ENDLESS = 2**32 - 1

_EDGES = {
    Op.LT: ((0,), (1,)),
    Op.LE: ((1,), (0,)),
    Op.EQ: ((0, 1), (0, 1)),
    Op.NE: ((0, 1), (0, 1)),
    Op.MIN: ((0,), (0,)),
    Op.MAX: ((0,), (0,)),
}
"""If the left or the right operand rises: how far past the other one a new case begins."""


class Stretch:
    """The lanes from `start` on that agree in those of the `wanted` values that have few cases.

    It lies within an `outer` stretch, of which it keeps all that is known.
    """

    def __init__(self, plan: Plan, outer: Lines, start: Value, wanted: Container[int]) -> None:
        self._code, self._instrs, self._start = outer.code, plan.kernel.instrs, start.cast(U32)
        self.lines = outer.copy()
        self.more = self._start.like(_ENDLESS)  # The lanes after the first.
        self.cuts: dict[int, Value] = {}  # The values that end it, and how many lanes apart.
        self._periods: dict[int, Value] = {}
        self._lengths: set[int] = set()
        for self._value in plan.placement.blocks[ROOT]:
            if self._value not in outer.scalars:
                self._visit(self._instrs[self._value], self._value in wanted)

    def _visit(self, instr: Instr, may_cut: bool) -> None:
        lines, (op, dtype, length, _, args) = self.lines, instr
        for period in [self._periods[x] for x in args if x in self._periods]:
            self._repeats(period)
        found: Value | Line | None
        if op.elementwise and not length and all(x in lines.scalars for x in args):
            found = self._code.map(op, dtype, *[lines.scalars[x] for x in args])
        elif (found := lines.derive(instr)) is None and may_cut:
            found = self._decide(instr)
        if isinstance(found, Value):
            self.lines.scalars[self._value] = found
        elif found:
            self.lines[self._value] = found

    def _repeats(self, period: Value) -> None:
        known = self._periods.setdefault(self._value, period)
        if known.index != period.index:
            self._periods[self._value] = known.apply(Op.MIN, period)

    def _cut(self, *lengths: Value) -> None:
        for more in lengths:
            if more.index not in self._lengths:
                self._lengths.add(more.index)
                self.more = self.more.apply(Op.MIN, more)
        self.cuts[self._value] = self._periods.get(self._value, self.more.like(_ENDLESS))

    def _until(self, line: Line, edge: Value | int) -> Value:
        """The further lanes before a line passes between `edge - 1` and `edge`."""
        x = line.at(self._start)
        return edge - x - 1 if line.step == 1 else x - edge

    def _decide(self, instr: Instr) -> Value | Line | None:
        if instr.length or len(instr.args) != 2 or not is_index(self._instrs[instr.args[0]].dtype):
            return None
        for side, (moving, fixed) in enumerate((instr.args, instr.args[::-1])):
            line, other = self.lines.get(moving), self.lines.scalars.get(fixed)
            if other is None:
                continue
            if line and instr.op in _EDGES and line.step in (1, -1):
                return self._compare(instr, side, line, other)
            if line and line.step == 1 and (not side or instr.op is Op.AND):
                return self._divide(instr.op, line, other)
            if instr.op is Op.SHR and not side and self._instrs[moving].op is Op.MULHI:
                return self._divide_by_factor(self._instrs[moving], other)
        return None

    def _compare(self, instr: Instr, side: int, line: Line, bound: Value) -> Value | Line:
        op, x, level = instr.op, line.at(self._start).bitcast(bound.dtype), Line.level(bound)
        edges = [level.origin + beyond for beyond in _EDGES[op][side]]
        self._cut(*[self._until(line, x) for x in edges], self._until(line, _wrap(bound.dtype)))
        if op.comparison:
            return self._code.map(op, instr.dtype, *((bound, x) if side else (x, bound)))
        return Line.either(x < bound, *((line, level) if op is Op.MIN else (level, line)))

    def _is_long(self, row: Value) -> bool:
        if row.bits is not None and row.bits < _SHORTEST:
            return False
        self._repeats(row.apply(Op.MAX, 1))
        return True

    def _divide(self, op: Op, line: Line, operand: Value) -> Value | Line | None:
        x = line.at(self._start).bitcast(operand.dtype)
        if op in (Op.FLOORDIV, Op.MOD):
            row = operand.apply(Op.MAX, 1).bitcast(U32)
            more = select(operand > 0, row - 1 - x.apply(Op.MOD, operand).bitcast(U32), 0)
        elif op is Op.SHR:
            row = self._start.like(1) << operand.bitcast(U32)
            more = ~x.bitcast(U32) & row - 1
        elif op is Op.AND and (operand.bits or 0).bit_count() == (operand.bits or 1).bit_length():
            row, more = operand.bitcast(U32) + 1, (~x & operand).bitcast(U32)
        else:
            return None
        if not self._is_long(row):
            return None
        self._cut(more, self._until(line, _wrap(x.dtype)))
        result = x.apply(op, operand)
        if op in (Op.FLOORDIV, Op.SHR):
            return result
        return Line.rising(result.bitcast(U32) - self._start)

    def _divide_by_factor(self, product: Instr, shift: Value) -> Value | None:
        line, factor = self.lines.get(product.args[0]), self.lines.scalars.get(product.args[1])
        if not line or line.step != 1 or factor is None or factor.dtype is not U32:
            return None
        x, wide = line.at(self._start), factor.cast(U64)
        fraction = (wide.like(1) << shift.cast(U64) + 32) - 1
        row = (fraction // wide).apply(Op.MIN, _ENDLESS - 1).cast(U32) + 1
        if not self._is_long(row):
            return None
        last = ((x.cast(U64) * wide | fraction) // wide.apply(Op.MAX, 1)).apply(Op.MIN, _ENDLESS)
        self._cut(last.cast(U32) - x)
        return x.apply(Op.MULHI, factor) >> shift


def _wrap(dtype: VarType) -> int:
    """The bits of the lowest integer."""
    return 2**31 * dtype.is_signed


class Stretches:
    """Decides where a kernel's lanes are cut, and writes the loops over them."""

    def __init__(self, code: Worker, plan: Plan, uniforms: Lines) -> None:
        self._code, self._plan, instrs = code, plan, plan.kernel.instrs
        self._uncut = Stretch(plan, uniforms, code.thread, ()).lines
        self._levels: list[set[int]] = []  # The cuts of each loop, the outermost first.
        self._pays, self.cost = code.literal(VarType.Bool, False), plan.total_cost()
        accesses = [x for x in plan.kernel.find(Op.GATHER, Op.WRITE) if not plan.diverges(x)]
        self._indices = [instrs[x].args[-2] for x in accesses]
        has_vectors = any(instr.length for instr in instrs)
        if any(x in plan.steps for x in self._indices) and not has_vectors:
            self._choose(accesses)

    def _behind(self, values: Iterable[int]) -> set[int]:
        """The values that these are computed from, with themselves."""
        instrs, found, todo = self._plan.kernel.instrs, set[int](), [*values]
        while todo:
            if (value := todo.pop()) not in found:
                found.add(value)
                op, *_, args = instrs[value]
                todo += args if op.elementwise or op in (Op.CHECK, Op.PIN) else ()
        return found

    def _choose(self, accesses: list[int]) -> None:
        """Cut for the accesses that this makes linear, if that makes up for the shared packets."""
        code, plan, instrs = self._code, self._plan, self._plan.kernel.instrs
        # This only tells what is possible. Nothing uses the code that it writes.
        best = Stretch(plan, self._uncut, code.thread, plan.varying)
        known = {*best.lines, *best.lines.scalars}
        linear = [x for x in accesses if instrs[x].args[-2] in known]
        needed = self._behind(value for x in linear for value in instrs[x].args[-2:])
        cuts = {value: period for value, period in best.cuts.items() if value in needed}
        if not cuts:
            return
        scalar = needed & known & plan.varying
        computed, accessed = sum(plan.weights[x] for x in scalar), _ACCESS * len(linear)
        rest = max(self.cost - computed - sum(plan.weights[x] for x in linear), 0) + accessed
        gained = [x for x in linear if instrs[x].args[-2] not in self._uncut]
        saved = computed + accessed + _GUESS * len(gained)
        overhead = code.index(rest * code.width + _CUT * code.side(U32))
        periods = Counter(period.index for period in cuts.values())
        lost = sum(overhead * n // code.value(x).cast(U64) for x, n in periods.items())
        self._pays = code.index(lost) < saved
        self.cost = rest if self._pays.bits else self.cost
        for length in sorted({period.bits or 0 for period in cuts.values()}, reverse=True):
            self._levels.append({x for x, period in cuts.items() if (period.bits or 0) == length})

    def run(self, start: Value, stop: Value, compute: Callable[[Packet], None]) -> None:
        """Write the loops over at least one lane. Packets are aligned with the first."""
        code, width, instrs = self._code, self._code.width, self._plan.kernel.instrs

        def uncut() -> None:
            with code.count(start, stop, width) as lane:
                compute(Packet(code, self._uncut, lane, None, stop))

        def packets(lines: Lines, begin: Value, end: Value) -> None:
            position = code.variable(begin - (begin - start) % width)
            # The loop for full packets leaves the borders of a pad to the other one.
            straight, is_usual = lines.copy(), self._pays.like(len(instrs) <= _MAX_DOUBLED)
            near = (x for x in self._indices if abs(self._plan.steps.get(x, 0)) <= 1)
            for index in (x for x in near if x in lines and lines[x].step is None):
                is_usual &= lines[index].rises_by(1)
                straight[index] = Line.rising(lines[index].origin)

            def full() -> None:
                with code.repeat() as again:
                    compute(Packet(code, straight, lane := position.value, None, None))
                    position.value = lane + width
                    again(lane + 2 * width <= end)

            def shared() -> None:
                whole = Packet(code, self._uncut, lane := position.value, None, stop)
                compute(Packet(code, lines, lane, begin, end, whole))
                position.value = lane + width

            with code.repeat() as again:
                is_full = (position.value >= begin) & (position.value + width <= end)
                code.either(is_full & is_usual, full, shared)
                again(position.value < end)

        def cut(levels: list[set[int]], outer: Lines, first: Value, last: Value) -> None:
            if not levels:
                return packets(outer, first, last)
            begin = code.variable(first)
            with code.repeat() as again:
                stretch = Stretch(self._plan, outer, lane := begin.value, levels[0])
                end = (lane + stretch.more.cast(U64) + 1).apply(Op.MIN, last)
                cut(levels[1:], stretch.lines, lane, end)
                begin.value = end
                again(end < last)

        code.either(self._pays, lambda: cut(self._levels, self._uncut, start, stop), uncut)
