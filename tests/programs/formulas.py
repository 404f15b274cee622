"""Small expressions, each with inputs of its own, so that a compiler's shortcuts apply to them.

Their operands are partly known: one of two numbers, a widened byte, a shifted word. We do not fold
those, but LLVM and the GPU's assembler do, and the latter not always rightly.
"""

import functools

import numpy as np

from tests.programs.generator import DTYPES, pick
from tests.programs.values import family, number, random_values

_OPERATIONS = {
    "b": "invert and_ or_ xor",
    "i": "neg abs invert popcnt lzcnt tzcnt brev add sub mul mul_hi floordiv mod and_ or_ xor "
    "lshift lshift rshift rshift minimum maximum fma",
    "f": "neg neg abs sqrt floor ceil round trunc add sub mul truediv floordiv copysign "
    "minimum maximum fmin fmax fma",
}
_UNARY = "invert neg abs popcnt lzcnt tzcnt brev sqrt floor ceil round trunc"
_ARITY = dict.fromkeys(_UNARY.split(), 1) | {"fma": 3}
_FIELDS = [8, 16, 24, 32, 48, 56, 65, 0x7F, 0x80, 0xFF, 0x100, 0xFFFF, 0xFFFFFFFF, 1 << 32]


def grow(rng, dtype, depth):
    """A formula: a method of `Formulas`, the type of its result, and its other arguments."""
    kind, other = family(dtype), rng.choice([each for each in DTYPES if each != dtype])

    def operands(dtype, count):
        """The others are plain numbers, new formulas, the first again, or a part of it."""
        grown = [first := grow(rng, dtype, depth - 1)]
        parts = [x for x in (first, *first) if isinstance(x, tuple) and x[1] == dtype]
        for _ in range(count - 1):
            plain = "number", dtype, rng.randrange(999)
            new = grow(rng, dtype, rng.randrange(depth))
            grown += rng.choices([plain, new, rng.choice(parts)], [3, 2, 1])
        return grown[:: rng.choice([1, 1, -1])]

    if not depth:
        leaf = rng.choice(["loaded"] * 3 + ["either", "either", "branch", "loop", "masked", "lane"])
        return leaf, dtype, rng.randrange(10**6)
    form = rng.choice(["operation"] * 5 + ["cast"] * 3 + ["select", "bitcast", "vector"])
    if kind == "b" and rng.random() < 0.7:
        return "operation", dtype, pick("eq ne lt le gt ge", rng.randrange(6)), *operands(other, 2)
    if form == "select":
        mask = grow(rng, "Bool", rng.randrange(depth))
        return "operation", dtype, form, mask, *operands(dtype, 2)
    if form == "bitcast" and dtype[-2:] in ("16", "32", "64"):
        return form, dtype, grow(rng, rng.choice(["Int", "UInt", "Float"]) + dtype[-2:], depth - 1)
    if form in ("cast", "bitcast"):
        return "cast", dtype, grow(rng, other, depth - 1)
    name = rng.choice(_OPERATIONS[kind].split())
    return form if kind == "f" else "operation", dtype, name, *operands(dtype, _ARITY.get(name, 2))


class Formulas:
    """Computes formulas at the width of a program's register."""

    def __init__(self, outer, r):
        self.outer, self.m, self.width = outer, outer.m, outer.width(r)
        self.wide, self.computed = functools.partial(outer.widen, r), {}

    def compute(self, formula):
        if formula not in self.computed:
            name, *arguments = formula
            arguments = [self.compute(x) if isinstance(x, tuple) else x for x in arguments]
            self.computed[formula] = getattr(self, name)(*arguments)
        return self.computed[formula]

    def number(self, dtype, choice):
        if family(dtype) == "i" and choice % 3 == 0:
            field = np.array(pick(_FIELDS, choice // 3)).astype(dtype.lower())
            return self.m.full(dtype, field.item(), 1)
        return self.m.full(dtype, number(dtype, choice // 3), 1)

    def loaded(self, dtype, seed):
        return self.m.array(dtype, random_values(dtype, self.width, seed))

    def choice(self, dtype, seed, choose):
        """One of two numbers, which are often 0 and 1, and sometimes in cooperative vectors."""
        choices = divmod(seed, 1000) if seed % 4 else pick([(4, 7), (7, 4)], seed // 4)
        numbers = [self.number(dtype, each) for each in choices]
        choose = functools.partial(choose, self.loaded("Bool", seed))
        length = pick([0, 0, 0, 0, 1, 2, 3], seed) if family(dtype) == "f" else 0
        chosen = self.m.through_vectors(choose, length, *numbers) if length else choose(*numbers)
        return self.wide(chosen)

    def either(self, dtype, seed):
        return self.choice(dtype, seed, functools.partial(self.m.apply, "select"))

    def branch(self, dtype, seed):
        def choose(mask, a, b):
            return self.m.branch([a], mask, [lambda _: (b,), lambda x: (x,)], "symbolic")[0]

        return self.choice(dtype, seed, choose)

    def loop(self, dtype, seed):
        def choose(mask, a, b):
            return self.m.loop([a], self.cast("UInt32", mask), lambda _: (b,), "symbolic")[0]

        return self.choice(dtype, seed, choose)

    def masked(self, dtype, seed):
        index, mask = self.m.lane(self.width), self.loaded("Bool", seed + 1)
        return self.m.gather(self.loaded(dtype, seed), index, mask)

    def lane(self, dtype, seed):
        return self.m.cast(dtype, self.m.lane(self.width))

    def cast(self, dtype, x):
        return self.m.cast(dtype, x)

    def bitcast(self, dtype, x):
        return self.m.bitcast(dtype, self.outer.without_nan(x))

    def operation(self, dtype, name, *operands, apply=None):
        operands = list(operands)
        if name == "copysign":
            operands[1] = self.outer.without_nan(operands[1])
        if name == "mul":
            operands[1] = self.outer.factor(name, operands[1], dtype)
        if name == "fma" and family(dtype) == "f":
            operands[1] = self.outer.small(operands[1], dtype, span=3)
        result = (apply or self.m.apply)(name, *operands)
        picks = name in ("minimum", "maximum", "fmin", "fmax")
        return self.outer.unsigned_zeros(result, dtype) if picks else result

    def vector(self, dtype, name, *operands):
        return self.operation(dtype, name, *operands, apply=self.m.apply_in_vectors)
