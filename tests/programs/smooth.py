"""The block of a `derive` statement as a smooth function, and its derivatives.

The function takes a value for each lane, one that all lanes share, and a table. Its masks, indices
and trip counts come from the registers of the program around it. It uses only operations that have
a meaning for complex numbers, which is how NumPy differentiates it.
"""

import copy

import numpy as np

from tests.programs.generator import SMOOTH, pick

_SHAPES = [(2, 2), (1, 3), (5, 2), (3, 9)]


def derivatives(outer, r, s):
    """The derivatives that a statement asks for, first or second, in either mode."""
    m, rng = outer.m, np.random.default_rng(s.option)
    manner = pick(["inside", "second", *[None] * 6], s.c)
    dtype = "Float64" if manner == "second" else pick("Float64 Float32", s.option)
    shape = pick(_SHAPES, s.option // 2)
    sizes = outer.width(r), 1, shape[0] * shape[1]

    def noise(size):
        return m.array(dtype, rng.uniform(-1, 1, size))

    points, directions = [noise(size) for size in sizes], [noise(size) for size in sizes]
    offset = m.apply("mul", outer.small(outer.operand(r, s.a, dtype), dtype), 0.25)
    points[0] = m.apply("add", points[0], offset)
    weights = noise(sizes[0]), noise(sizes[2])

    def function(x, shared, table):
        run = Smooth(outer, r, dtype, shape, table, manner)
        run.local = m.local(pick([x, shared], s.target), 3, outer.width(r))
        y = run.block(s.blocks[0], [shared, x])
        return [m.apply("mul", *pair) for pair in zip((y, run.bins), weights)]

    def inside(x, shared, table):
        run = Smooth(outer, r, dtype, shape, table, manner)
        trips = outer.widen(r, outer.trips(r, s.b))
        return m.backward_in_loop(lambda: run.block(s.blocks[0], [shared, x]), trips)

    if manner == "inside":
        return m.gradients(inside, points, directions)
    differentiate = m.gradients if s.b % 3 else m.tangents
    if manner == "second":
        others = [noise(size) for size in sizes]
        results = differentiate(lambda *at: m.slope(function, at, others), points, directions)
        # NumPy takes a difference for this, which is only as accurate as a Float32.
        return [m.cast("Float32", x) for x in results]
    return list(differentiate(function, points, directions))


class Smooth:
    """Each statement adds a value of moderate size to a pool, from which later ones pick."""

    def __init__(self, outer, r, dtype, shape, table, manner):
        self.outer, self.m, self.apply, self.r = outer, outer.m, outer.m.apply, r
        self.shape, self.table, self.bins = shape, self.squash(table), self.apply("mul", table, 0.5)
        self.dtype, self.manner, self.local = dtype, manner, None
        self.mode = "symbolic" if manner == "inside" else None

    def block(self, statements, pool):
        pool = list(pool)
        for s in statements:
            if s.kind in SMOOTH:
                a, b = (pick(pool[::-1], choice // 2) for choice in (s.a, s.b))
                pool.append(getattr(self, f"_{s.kind}")(s, a, b, pool))
        return self.squash(self.apply("sub", pool[-1], self.apply("mul", pool[-2], 0.5)))

    def squash(self, x):
        return self.apply("truediv", x, self.apply("add", self.apply("mul", x, x), 1))

    def widen(self, x):
        return self.outer.widen(self.r, x)

    def _operate(self, s, a, b, pool):
        name = pick("mul add sub mul add sub maximum truediv sqrt sin tanh", s.option)
        if name == "maximum":  # Cubed, so that no derivative jumps at the kink.
            a = self.apply("maximum", self.squash(a), 0)
            return self.apply("mul", self.apply("square", a), a)
        if name in ("truediv", "sqrt"):
            b = self.apply("add", self.apply("square", b), 1)
        return self.apply(name, *((b,) if name in ("sqrt", "sin", "tanh") else (a, b)))

    def _copy(self, s, a, b, pool):
        """Two values that are equal, but whose derivatives are not."""
        if self.manner == "second":  # A difference would see through `detach`.
            return a
        other = self.m.detach(a)
        return self.apply("select", self.outer.mask(self.r, s.c), a, other) if s.b % 2 else other

    def _reset(self, s, a, b, pool):
        """A constant, with which operations may fold."""
        width = pick([1, self.outer.width(self.r)], s.c)
        constant = self.m.full(self.dtype, pick([0, 1, -1], s.option), width)
        name = pick([None, "mul", "add"], s.option // 3)
        return self.apply(name, a, constant) if name else constant

    def _select(self, s, a, b, pool):
        mask = self.outer.mask(self.r, s.c)
        if s.option % 2:  # The lanes that are discarded have no finite slope.
            a = self.apply("select", mask, self.apply("add", self.apply("square", a), 1), 0)
            a = self.apply("sqrt", a)
        return self.apply("select", mask, a, b)

    def _gather(self, s, a, b, pool):
        source = self.table if self.mode else pick([self.table, self.bins, self.widen(b)], s.target)
        found = self.m.gather(source, *self.outer.address(self.r, s, len(source)))
        return self.apply("mul", self.squash(found), a)

    def _scatter(self, s, a, b, pool):
        if self.mode:
            return self._scatter_reduce(s, a, b, pool)
        place = self.outer.distinct(self.r, s, len(self.bins), s.option % 3)
        self.m.scatter("Identity", self.bins, a, *place)
        return b

    def _scatter_reduce(self, s, a, b, pool):
        place = self.outer.address(self.r, s, len(self.bins))
        self.m.scatter("Add", self.bins, self.apply("mul", a, self.share()), *place)
        return b

    def share(self):
        """A factor that keeps a sum over all lanes small."""
        return 1 / max(self.outer.width(self.r), 1)

    def _reduce(self, s, a, b, pool, name="sum"):
        if self.mode:
            return self.apply("mul", a, self.squash(self.m.reduce("sum", self.table)))
        return self.apply("mul", self.m.reduce(name, self.widen(a)), self.share())

    def _scan(self, s, a, b, pool):
        return self._reduce(s, a, b, pool, "prefix_sum")

    def _local(self, s, a, b, pool):
        """In the function's memory, or else in that of this statement."""
        outer, local = self.outer, self.local
        if local is None or s.option % 5 == 0:
            local = self.m.local(b, 3, outer.width(self.r))
        places = [outer.trips(self.r, choice, 3) for choice in (s.b, s.option)]
        found = self.m.exchange(local, self.squash(a), *places, outer.mask(self.r, s.c))
        return self.apply("mul", found, b)

    def _matvec(self, s, a, b, pool):
        transpose = bool(s.option % 2)
        elements = [pick([a, b], i) for i in range(self.shape[not transpose])]
        y = self.m.matvec(self.table, self.shape, elements, transpose, s.c % 2)
        return self.squash(self.apply("add", y[0], pick(y, s.target)))

    def _eval(self, s, a, b, pool):
        self.m.evaluate(pick("eval schedule", s.option), [self.table if self.mode else a])
        return a

    def bodies(self, s, pool):
        """The mode of a region, and its blocks as functions of two values."""
        inner = copy.copy(self)
        symbolic = self.mode == "symbolic" or self.outer.frozen or s.option % 4
        inner.mode = "symbolic" if symbolic else "evaluated"

        def body(block):
            if s.target % 3 == 0:  # A plain sum, whose derivative needs no stored states.
                return lambda x, y: (self.apply("add", x, inner.block(block, pool)), y)
            return lambda x, y: (y, inner.block(block, [*pool, x, y]))

        return inner.mode, [body(block) for block in s.blocks]

    def _loop(self, s, a, b, pool):
        mode, (body,) = self.bodies(s, pool)
        bound = pick([None, 1, 2, 4], s.option // 4)
        state = self.m.loop([a, b], self.outer.trips(self.r, s.c), body, mode, bound)
        return self.apply("add", *state)

    def _branch(self, s, a, b, pool):
        mode, bodies = self.bodies(s, pool)
        return self.apply("add", *self.m.branch([a, b], self.outer.mask(self.r, s.c), bodies, mode))

    def _switch(self, s, a, b, pool):
        mode, bodies = self.bodies(s, pool)
        index = self.outer.trips(self.r, s.c, 3)
        return self.apply("add", *self.m.switch([a, b], index, bodies, mode))

    def _fragment(self, s, a, b, pool):
        def step(x, y):
            result = self.block(s.blocks[0], [*pool, x, y])
            return result, self.apply("mul", result, y) if s.option % 2 else x

        step = self.m.fragment(step)
        for _ in range(1 + s.target % 3):
            a, b = step(a, b)
        return self.apply("add", a, self.squash(b))
