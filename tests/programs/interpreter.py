"""What a program means, in terms of a machine.

Every result is exact: sums of floats are sums of small integers, plain writes do not collide, and
no result depends on the sign of a NaN or on which zero a minimum picks. Products that may be fused
need no rounding. Only derivatives are inexact, so they are kept apart from the registers.
"""

import copy
import itertools
import random

import numpy as np

from tests.programs.formulas import Formulas, grow
from tests.programs.generator import DTYPES, REGISTERS, pick
from tests.programs.smooth import derivatives
from tests.programs.values import family, number, random_values

_COMPARISONS = "eq ne lt le gt ge"
_NUMERIC = "add sub mul floordiv mod"
_BINARY = {
    "b": "and_ or_ xor",
    "i": f"{_NUMERIC} and_ or_ xor lshift rshift",
    "f": f"{_NUMERIC} truediv",
}
_UNARY = {"b": "invert", "i": "neg abs invert", "f": "neg abs sqrt floor ceil round trunc isnan"}
_EXTREMA = {"b": "", "i": "minimum maximum", "f": "minimum maximum fmin fmax"}
_COMBINE = {"b": "Identity", "i": "Add Add Min Max And Or", "f": "Add Add Min Max"}
_ALL = slice(None)
_KEYS = [
    (_ALL, slice(None, None, -1)), (slice(1, None), slice(None, None, 2)), (-1, _ALL),
    (Ellipsis, 0), (None, _ALL, slice(-2, None)), (_ALL, [0, -1, 0]),
]  # fmt: skip
_ASSIGNMENTS = [
    ((_ALL, slice(1, None)), (_ALL, slice(None, -1))), (0, -1), (_ALL, (_ALL, slice(0, 1))),
    ((slice(None, None, -1), 0), (_ALL, -1)), ((Ellipsis, slice(None, None, 2)), (0, 0)),
]  # fmt: skip


def _record_length(s, size):
    """How many adjacent elements an access takes."""
    return pick([2, 3, 4, 5], s.option // 11) if s.option % 11 > 7 and size >= 5 else 1


class Interpreter:
    """Register `r` has a fixed type, and either the width `widths[r % 2]` or width 1.

    The body of a loop or branch gets an interpreter of its own. It assigns only to its `state`,
    gathers only from `sources`, and writes only to `written`, always in the same way.
    """

    def __init__(self, program, machine, run=0):
        self.program, self.m, self.shift, self.seen, self.slopes = program, machine, run, [], []
        self.registers = {r: self.fresh(r, program.seed + r) for r in range(REGISTERS)}
        self.state = self.sources = list(range(REGISTERS))
        self.written, self.mode, self.frozen, self.locals = None, None, False, {}
        self.formulas = []
        self.totals = {dtype: machine.full(dtype, 0, 300) for dtype in ("Float32", "Float64")}
        self.rows = [machine.full(program.dtypes[0], 0, 3 * width) for width in program.widths]

    def run(self):
        """The exact read-backs, and the derivatives."""
        self.block(self.program.statements)
        kept = [x for r, x in self.registers.items() if (r + self.program.seed) % 5]
        kept += [*self.totals.values(), *self.formulas, *self.rows[: self.program.seed % 3]]
        self.registers.clear()
        self.m.evaluate("eval", kept + self.slopes if self.program.seed % 4 else [])
        return self.seen + [self.m.read(x) for x in kept], [self.m.read(x) for x in self.slopes]

    def block(self, statements):
        for s in statements:
            target = pick(self.state, s.target)
            if (result := getattr(self, f"_{s.kind}")(target, s)) is not None:
                self.registers[target] = self.m.cast(self.dtype(target), result)

    def dtype(self, r):
        return pick(self.program.dtypes, r)

    def width(self, r):
        return self.program.widths[r % 2]

    def peer(self, r, choice):
        """A register that combines with `r`."""
        return pick([other for other in self.registers if other % 2 == r % 2], choice)

    def fresh(self, r, choice):
        dtype, width, form = self.dtype(r), self.width(r), choice % 7
        if form < 2:
            return self.m.full(dtype, self.number(dtype, choice // 7), width if form else 1)
        if form == 2:
            return self.m.cast(dtype, self.m.lane(width))
        return self.m.array(dtype, random_values(dtype, width, choice))

    def number(self, dtype, choice):
        return number(dtype, choice + self.shift)

    def factor(self, name, b, dtype):
        """The right operand of an op. A product with -1, 0 or 1 is the same when it is fused."""
        if name != "mul" or family(dtype) != "f" or not self.program.contract:
            return b
        return float(np.sign(b)) if isinstance(b, float) else self.small(b, dtype, span=3)

    def operand(self, r, choice, dtype):
        return self.m.cast(dtype, self.registers[self.peer(r, choice)])

    def widen(self, r, x):
        return self.m.apply("select", self.m.full("Bool", True, self.width(r)), x, x)

    def mask(self, r, choice):
        return self.m.apply("ne", self.m.apply("mod", self.operand(r, choice, "UInt8"), 3), 1)

    def trips(self, r, choice, limit=4):
        return self.m.apply("mod", self.operand(r, choice, "UInt32"), limit)

    def small(self, x, dtype, span=5):
        """Integers around 0, whose sums are exact in any order."""
        if family(dtype) != "f":
            return self.m.cast(dtype, x)
        remainder = self.m.apply("mod", self.m.cast("Int32", x), span)
        return self.m.cast(dtype, self.m.apply("sub", remainder, span // 2))

    def unsigned_zeros(self, x, dtype):
        return self.m.apply("add", x, 0.0) if family(dtype) == "f" else x

    def without_nan(self, x):
        return self.m.apply("select", self.m.apply("eq", x, x), x, 1)

    def address(self, r, s, size):
        """Indices that collide, and are out of range only where the mask is off."""
        apply, dtype = self.m.apply, pick("UInt32 Int32 Int64 UInt64", s.option // 8)
        index = apply("add", self.operand(r, s.b, dtype), self.m.cast(dtype, self.lane(r)))
        index = apply("mod", index, size + s.option % 2) if size else index
        mask = apply("and_", apply("ge", index, 0), apply("lt", index, size))
        if size and s.option % 4 == 0:
            return index, self.m.array("Bool", [True])
        return index, apply("and_", mask, self.mask(r, s.c))

    def lane(self, r):
        return self.m.lane(self.width(r))

    def distinct(self, r, s, size, shift):
        """Indices of which no two active ones are equal."""
        apply, lane = self.m.apply, self.lane(r)
        index = apply("mod", apply("add", lane, shift), max(size, 1))
        return index, apply("and_", apply("lt", lane, size), self.mask(r, s.c))

    def fit(self, r, x):
        """An array of any width, at the width of `r`."""
        index = self.m.apply("mod", self.lane(r), max(len(x), 1))
        return self.m.gather(x, index, self.m.array("Bool", [len(x) > 0]))

    def _operate(self, r, s):
        dtype = self.dtype(self.peer(r, s.a))
        kind, a = family(dtype), self.registers[self.peer(r, s.a)]
        name = pick(
            f"{_BINARY[kind]} {_BINARY[kind]} {_UNARY[kind]} {_EXTREMA[kind]} {_COMPARISONS}",
            s.option,
        )
        if name in _UNARY[kind].split():
            return self.m.apply(name, a)
        b = self.number(dtype, s.option // 32) if s.c % 3 == 2 else self.operand(r, s.b, dtype)
        b = self.factor(name, b, dtype)
        result = self.m.apply(name, *((b, a) if s.c > 4 else (a, b)))
        return self.unsigned_zeros(result, dtype) if name in _EXTREMA[kind].split() else result

    def _in_place(self, r, s):
        dtype = self.dtype(r)
        b = self.number(dtype, s.option // 32) if s.c % 2 else self.operand(r, s.b, dtype)
        name = pick(_BINARY[family(dtype)], s.option)
        self.registers[r] = self.m.update(name, self.registers[r], self.factor(name, b, dtype))

    def _multiply_add(self, r, s):
        apply, dtype = self.m.apply, pick("Float32 Float16 Float64 Int32 Int64", s.option)
        a, b, c = (self.operand(r, choice, dtype) for choice in (s.a, s.b, s.c))
        product = apply("mul", a, self.small(b, dtype, span=3))
        terms = pick([(product, c), (c, product), (product, product)], s.option // 5)
        return apply(pick("add sub", s.option // 15), *terms)

    def _formula(self, r, s):
        rng = random.Random(repr((self.program.seed, s)))
        result = Formulas(self, r).compute(grow(rng, rng.choice(DTYPES), rng.randint(1, 4)))
        if self.mode or self.frozen:
            return result
        self.formulas.append(result)

    def _select(self, r, s):
        a, b = (self.operand(r, choice, self.dtype(r)) for choice in (s.a, s.b))
        return self.m.apply("select", self.mask(r, s.c), a, b)

    def _bitcast(self, r, s):
        source = pick([dtype for dtype in DTYPES if dtype[-2:] in ("16", "32", "64")], s.option)
        x = self.without_nan(self.operand(r, s.a, source))
        return self.m.bitcast(pick("Int UInt Float", s.b) + source[-2:], x)

    def _alias(self, r, s):
        alike = [o for o in self.state if o % 2 == r % 2 and self.dtype(o) == self.dtype(r)]
        self.registers[r] = self.registers[pick(alike, s.a)]

    def _copy(self, r, s):
        return self.operand(r, s.a, self.dtype(r))

    def _reset(self, r, s):
        return self.fresh(r, s.option)

    def _gather(self, r, s):
        source = self.registers[pick(self.sources, s.a)]
        length = _record_length(s, len(source))
        place = self.address(r, s, len(source) // length)
        if length == 1:
            return self.m.gather(source, *place)
        result, *others = self.m.gather_record(source, length, *place)
        chosen = self.m.apply("mod", self.lane(r), length)
        for field, other in enumerate(others, 1):
            result = self.m.apply("select", self.m.apply("eq", chosen, field), other, result)
        return result

    def _scatter(self, r, s):
        if self.mode:
            return self.write(r, s, *self.written)
        self.write(s.a, s, self.registers[r], self.dtype(r), "Identity", s.option % 3)

    def _scatter_reduce(self, r, s):
        if self.mode:
            return self.write(r, s, *self.written)
        combine = pick(_COMBINE[family(self.dtype(r))], s.option // 32)
        self.prepare(r, combine)
        for repeat in range(1 + s.option // 3 % 2):
            self.write(s.a, s._replace(c=s.c + repeat), self.registers[r], self.dtype(r), combine)

    def prepare(self, r, combine):
        if combine != "Identity" and family(self.dtype(r)) == "f":
            x, dtype = self.registers[r], self.dtype(r)
            tamed = self.small(x, dtype) if combine == "Add" else self.unsigned_zeros(x, dtype)
            self.registers[r] = tamed

    def write(self, r, s, target, dtype, combine, shift=0):
        # The records of one statement could collide with the elements of another in a body.
        length = 1 if self.mode and combine == "Identity" else _record_length(s, len(target))
        values = [self.operand(r, s.a // 2 + field, dtype) for field in range(length)]
        if combine == "Identity":
            index, mask = self.distinct(r, s, len(target) // length, shift)
        else:
            index, mask = self.address(r, s, len(target) // length)
            values = [self.unsigned_zeros(x, dtype) for x in values]
            values = [self.small(x, dtype) if combine == "Add" else x for x in values]
        self.m.scatter(combine, target, values if length > 1 else values[0], index, mask)

    def _increment(self, r, s):
        if not self.mode:
            counters = self.m.cast("UInt32", self.registers[s.a])
            index, mask = self.distinct(r, s, len(counters), s.option % 3)
            before = self.m.increment(counters, index, mask)
            if s.option % 2:
                self.registers[s.a] = self.m.cast(self.dtype(s.a), counters)
            return self.m.apply("select", mask, before, 0)

    def _reduce(self, r, s):
        source = pick(self.sources, s.a)
        x, dtype = self.registers[source], self.dtype(source)
        name = pick("any all" if dtype == "Bool" else "sum min max" if len(x) else "sum", s.option)
        x = self.small(x, dtype) if name == "sum" else x
        return self.unsigned_zeros(self.m.reduce(name, x), dtype)

    def _scan(self, r, s):
        if not self.mode and (dtype := self.dtype(r)) != "Bool":
            x = self.small(self.operand(r, s.a, dtype), dtype)
            return self.unsigned_zeros(self.m.reduce("prefix_sum", x), dtype)

    def _compress(self, r, s):
        if not self.mode and not self.frozen:
            return self.fit(r, self.m.compress(self.mask(s.a, s.c)))

    def _rearrange(self, r, s):
        if not self.mode and len(source := self.registers[s.a]):
            name = pick("tile repeat roll flip concat", s.option)
            return self.fit(r, self.m.rearrange(name, source, 1 + s.b))

    def shape(self, r, choice):
        width = self.width(r)
        rows = pick([rows for rows in range(1, width + 1) if width % rows == 0], choice)
        return rows, width // rows

    def _slice(self, r, s):
        if not self.mode and self.width(s.a):
            x = self.widen(s.a, self.registers[s.a])
            return self.fit(r, self.m.slice(x, self.shape(s.a, s.b), pick(_KEYS, s.option)))

    def _assign_slice(self, r, s):
        if not self.mode and self.width(r):
            x, source = (self.widen(r, self.operand(r, c, self.dtype(r))) for c in (r // 2, s.a))
            key, source_key = pick(_ASSIGNMENTS, s.option)
            return self.m.assign_slice(x, self.shape(r, s.b), key, source, source_key)

    def _local(self, r, s):
        dtype = self.program.dtypes[0]
        places = [self.m.apply("mod", self.operand(r, c, "UInt32"), 3) for c in (s.b, s.option)]
        value = self.widen(r, self.operand(r, s.a, dtype))
        if s.option % 5 < 2:
            return self.exchange_in_rows(r, s, value, places)
        if r % 2 not in self.locals:
            self.locals[r % 2] = self.m.local(
                self.m.full(dtype, 0, self.width(r)), 3, self.width(r)
            )
        return self.m.exchange(self.locals[r % 2], value, *places, self.mask(r, s.c))

    def exchange_in_rows(self, r, s, value, places):
        """The same in an array, of which each lane has three elements. It may read them first."""
        apply, rows, mask = self.m.apply, self.rows[r % 2], self.mask(r, s.c)
        write_at, read_at = (apply("add", apply("mul", self.lane(r), 3), x) for x in places)
        early = self.m.gather(rows, read_at, mask) if s.option % 2 else None
        adds = family(self.program.dtypes[0]) == "i" and s.option % 5
        self.m.scatter("Add" if adds else "Identity", rows, value, write_at, mask)
        return self.m.gather(rows, read_at, mask) if early is None else early

    def _matvec(self, r, s):
        dtype = pick("Float16 Float32 Float64 BFloat16 Float32 Float64", s.option)
        rng = np.random.default_rng(s.option)
        shape = pick([1, 3, 8, 17], s.a), pick([2, 1, 9, 16], s.b)
        matrix = rng.integers(-1, 2, shape).astype(dtype.lower())
        inputs = [self.small(self.operand(r, c, dtype), dtype, span=3) for c in range(3)]
        elements = [self.widen(r, x) for x, _ in zip(itertools.cycle(inputs), range(shape[1]))]
        total = self.totals["Float64" if dtype == "Float64" else "Float32"]
        layout = pick([None, "inference", "training"], s.option // 3)
        bias = rng.integers(-1, 2, shape[0]).astype(matrix.dtype) if s.option // 9 % 2 else None
        trips = self.trips(r, s.b) if s.option // 18 % 4 == 0 else None
        adding = pick("corner outer vector", s.option // 72), total, self.mask(r, s.c)
        result = self.m.network(matrix, bias, layout, elements, trips, *adding)
        return self.unsigned_zeros(result, dtype)

    def _eval(self, r, s, name="eval"):
        visible = self.sources if self.mode == "symbolic" else self.registers
        chosen = [pick(visible, choice) for choice in (s.a, s.b, s.c)[: s.option % 4]]
        name = "make_opaque" if s.option % 7 == 6 else name
        self.m.evaluate(name, [self.registers[other] for other in chosen])

    def _schedule(self, r, s):
        self._eval(r, s, "schedule")

    def _read(self, r, s):
        if not self.mode and not self.frozen:
            self.seen.append(self.m.read(self.registers[r]))

    def region(self, r, s, run, selector):
        """Have the machine's `run(state, selector, bodies, mode)` compute some peers of `r`."""
        state = [o for o in self.state if o == r or (o % 2 == r % 2 and s.b >> o // 2 & 1)]
        inner = copy.copy(self)
        # An evaluated region reads back, which neither a symbolic one nor a recording allows.
        symbolic = self.mode == "symbolic" or self.frozen or s.option % 3
        inner.state, inner.mode = state, "symbolic" if symbolic else "evaluated"
        if not self.mode:
            for other, x in self.registers.items():
                self.registers[other] = self.m.cast(self.dtype(other), x)
            target = pick([o for o in self.registers if o not in state], s.c)
            dtype = self.dtype(target)
            combine = pick(f"Identity {_COMBINE[family(dtype)]}", s.option // 8)
            # How often a sum of 16 bits rounds differs between the modes.
            combine = "Max" if "Float16" in dtype and combine == "Add" else combine
            self.prepare(target, combine)
            inner.written = self.registers[target], dtype, combine, s.option % 2
            inner.sources = [o for o in self.registers if o not in state and o != target]
        readable = inner.sources + (list(self.registers) if self.mode else state)
        outer = {o: self.registers[o] for o in sorted(set(readable))}

        def body(statements):
            def traced(*values):
                run = copy.copy(inner)
                run.registers, run.locals = outer | dict(zip(state, values)), dict(self.locals)
                run.block(statements)
                return tuple(run.registers[o] for o in state)

            return traced

        initial = [self.m.cast(self.dtype(o), self.registers[o]) for o in state]
        results = run(initial, selector, [body(block) for block in s.blocks], inner.mode)
        for other, result in zip(state, results):
            self.registers[other] = self.widen(r, result)

    def _loop(self, r, s):
        def run(state, trips, bodies, mode):
            return self.m.loop(state, trips, bodies[0], mode)

        self.region(r, s, run, self.trips(r, s.a))

    def _branch(self, r, s):
        self.region(r, s, self.m.branch, self.mask(r, s.a))

    def _switch(self, r, s):
        self.region(r, s, self.m.switch, self.trips(r, s.a, 3))

    def _derive(self, r, s):
        if not self.mode:
            self.slopes += derivatives(self, r, s)

    def _frozen(self, r, s):
        if self.mode or self.frozen:
            return self.block(s.blocks[0])
        inner = copy.copy(self)
        inner.frozen = True
        inner.registers = inner.locals = inner.seen = inner.slopes = inner.formulas = None

        def step(registers):
            run = copy.copy(inner)
            run.registers, run.locals, run.slopes = registers, {}, []
            run.block(s.blocks[0])
            return run.slopes

        step = self.m.freeze(step)
        for call in range(4):
            self.slopes += step(self.registers)
            # Between the calls, an input is replaced, or somebody holds on to one.
            if s.option % 3 == 1:
                self.registers[r] = self.fresh(r, s.option + 7 * call)
            elif s.option % 3 == 2:
                self.registers[r] = self.operand(r, s.a, self.dtype(r))

    def _fragment(self, r, s):
        inner = copy.copy(self)
        inner.frozen = True
        inner.registers = inner.locals = inner.seen = inner.slopes = inner.formulas = None

        def step(registers):
            run = copy.copy(inner)
            run.registers, run.locals, run.slopes = dict(registers), {}, []
            run.block(s.blocks[0])
            return {o: run.m.cast(run.dtype(o), run.registers[o]) for o in run.state}, run.slopes

        step = self.m.fragment(step)
        for call in range(3):
            results, slopes = step(self.registers)
            if slopes:
                self.slopes += slopes
            if call or s.option % 2:  # Or else only what it did in place remains.
                self.registers.update(results)
            if s.option % 3 == 1:
                self.registers[r] = self.fresh(r, s.option + 7 * call)
