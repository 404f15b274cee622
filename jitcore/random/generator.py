"""`rng`: random numbers that are a function of a seed, the lane and a count of draws."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Self, SupportsIndex, TypeVar, cast

from jitcore.array import scalars
from jitcore.array.base import ArrayBase, Operand, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.indexing.layout import checked_axis
from jitcore.array.kinds import is_subtype, is_tensor, type_of
from jitcore.array.nested.vectors import Nested
from jitcore.array.protocols import Pickled
from jitcore.array.tensor import Tensor
from jitcore.backends import devices
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType, sized
from jitcore.ops import gather_scatter, mathematics, reductions, sorting
from jitcore.ops.creation import Shape, checked_shape, outer_sizes, zeros
from jitcore.ops.ranges import arange
from jitcore.random.pcg import advance, as_argument, first_state, unit_float
from jitcore.runtime import commands
from jitcore.tracing import regions
from jitcore.tracing.node import lock
from jitcore.trees import map_tree

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 7  # The fewest with which Philox 4x32 is published as passing BigCrush.
_BLOCK_BITS = 128

Words = Iterator[FlatArray]
R = TypeVar("R", bound=ArrayBase | scalars.ScalarArray | float)
F = TypeVar("F", bound=Callable[..., object])


def philox(
    counter: Sequence[FlatArray], key: Sequence[FlatArray], rounds: int = _ROUNDS
) -> list[FlatArray]:
    """The Philox 4x32 bijection (Salmon et al., 2011) of four UInt32 arrays, under a key of two."""
    (a, b, c, d), (left, right) = counter, _MULTIPLIERS
    for _ in range(rounds):
        upper_a, upper_c = mathematics.mul_hi(a, left), mathematics.mul_hi(c, right)
        a, b, c, d = upper_c ^ b ^ key[0], c * right, upper_a ^ d ^ key[1], a * left
        key = [half + step for half, step in zip(key, _KEY_STEPS)]
    return [a, b, c, d]


def random_bits(words: Words, dtype: VarType) -> FlatArray:
    """Random bits for one number: a UInt64 for a 64-bit type, and else a UInt32."""
    word = next(words)
    long = word._as(VarType.UInt64)
    return long(word) << 32 | long(next(words)) if dtype.bits == 64 else word


def uniforms(words: Words, dtype: VarType) -> Words:
    while True:
        yield unit_float(random_bits(words, dtype), dtype)


def normals(words: Words, dtype: VarType) -> Words:
    """The Box-Muller transform, on the numbers that one Philox block gives."""
    numbers = uniforms(words, dtype.wide)
    while True:
        block = list(itertools.islice(numbers, _BLOCK_BITS // dtype.wide.bits))
        pairs = zip(block[:2], block[2:]) if len(block) == 4 else [block[::-1]]
        for size, turn in pairs:
            radius = mathematics.sqrt(mathematics.log(1 - size) * -2)
            for wave in mathematics.sin, mathematics.cos:
                yield radius._as(dtype)(radius * wave(turn * math.tau))


def _element(function: str, dtype: Any, kinds: str) -> VarType:
    """The element type of what a draw is asked to give."""
    element: VarType | None = None
    if dtype is float or dtype is int:
        element = VarType.Float64 if dtype is float else VarType.Int64
    elif is_subtype(dtype, FlatArray | Nested | Tensor):
        element = dtype._dtype
    if element is None or element.kind not in kinds:
        wanted = "floats" if kinds == "f" else "integers"
        raise TypeError(f"{function}: expected an array type of {wanted}, got {dtype!r}")
    return element


def _is_real(bound: object) -> bool:
    return bound._dtype.is_float if isinstance(bound, ArrayBase) else isinstance(bound, Real)


def _as_result(dtype: type[R], values: ArrayBase) -> R:
    make = cast("Callable[[object], R]", dtype)
    return make(values if issubclass(dtype, ArrayBase) else values.item())


def _or_on_host(method: F) -> F:
    """Let a method draw the types of `jitcore.scalar` too. Most of them fix their own shape."""

    @functools.wraps(method)
    def draw(self: Generator, dtype: type, shape: Shape, *args: object, **kwargs: Any) -> object:
        if not is_subtype(dtype, scalars.ScalarArray):
            return method(self, dtype, shape, *args, **kwargs)
        commands.forgo_replay("it draws random numbers on the host")
        own, shape = functools.partial(method, self), zeros(dtype, shape).shape
        return scalars.compute_with(own, dtype, shape, *args, as_tensors=True, **kwargs)

    return cast(F, draw)


class Generator(Pickled):
    """A counter-based random number generator for arrays of any type and shape. See `rng`.

    Its state is two UInt64 arrays. Until it meets a back end they are Python integers.
    """

    def __init__(self, seed: SupportsIndex = 0) -> None:
        self._seed: Any
        self._counter: Any
        if isinstance(seed, FlatArray) and seed._dtype.is_integer:
            long = seed._as(VarType.UInt64)
            self._seed, self._counter = long(seed), long(0)
        elif hasattr(seed, "__index__") and not isinstance(seed, ArrayBase):
            self._seed, self._counter = operator.index(seed) % 2**64, 0
        else:
            raise TypeError(
                f"rng: the seed is an integer or an array of them, got {type(seed).__name__}"
            )
        self._depth = len(regions.stack.frames)  # Of the control flow in which it was made.

    def _refuse_if_captured(self) -> None:
        if len(regions.stack.frames) > self._depth:
            raise RuntimeError(
                "this generator comes from outside the symbolic loop or branch, and would repeat "
                "its numbers. Make it part of the loop's state, or an argument of the branch"
            )

    def _move(self, backend: JitBackend | None = None) -> None:
        """Put the state on a back end. By default it stays, or goes to the only one in use."""
        if backend is None and isinstance(self._seed, int):
            used = [x for x in devices.current if x is not scalars.HOST] or [*devices.current]
            backend = used[0] if len(used) == 1 else devices.default_backend()
        if backend is not None and getattr(self._seed, "_backend", None) is not backend:
            # Arrays made now would look like the body's own to the control flow around it.
            self._refuse_if_captured()
            long = array_type(FlatArray, VarType.UInt64, backend)
            self._seed = first_state(long(self._seed))
            self._counter = first_state(long(self._counter))

    def _fit(self, width: int) -> None:
        """Give up the separate counts that a loop of another width has left in the lanes."""
        if len(self._counter) not in (1, width, len(self._seed)) and not regions.is_symbolic():
            self._counter._rebind(reductions.max(self._counter))  # No lane has used this count.

    def _split(self) -> tuple[Sequence[FlatArray], None]:
        with lock:
            self._move()
            return (self._seed, self._counter), None

    @classmethod
    def _join(cls, children: Sequence[FlatArray], extra: object) -> Self:
        generator = cls(children[0])
        generator._counter._rebind(children[1])
        return generator

    def clone(self) -> Self:
        """An independent generator that will give the same numbers as this one."""
        if not isinstance(self._seed, int):
            return self._join(*self._split())
        twin = type(self)(self._seed)
        twin._counter = self._counter
        return twin

    __copy__ = clone

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()

    def _words(self, backend: JitBackend | None, width: int) -> Words:
        """Random UInt32 arrays without end. Every fourth one advances the counter."""
        self._refuse_if_captured()
        with lock:
            self._move(backend)
            self._fit(width)
            counter, seed = self._counter, as_argument(self._seed)
        word = counter._as(VarType.UInt32)
        lanes = arange(word, width)
        key = word(seed >> 32), word(seed)
        while True:
            count = as_argument(advance(counter, lambda count: count + 1, carried=True))
            yield from philox((word(count), lanes, word(count >> 32), word(0)), key)[::-1]

    def _draw(
        self,
        dtype: Any,
        shape: Shape,
        element: VarType,
        source: Callable[[Words, VarType], Words],
    ) -> Any:
        """An array shaped like a `dtype`, whose flat arrays come from `source`."""
        sizes = checked_shape(shape)
        if issubclass(dtype, Nested):
            count = math.prod(outer_sizes(dtype, sizes))
            leaves = source(self._words(dtype._backend, sizes[-1]), element)
            plain = dtype._plain()._as(element)
            return plain._from_leaves(list(itertools.islice(leaves, count)))
        fits = len(sizes) <= 1 and (dtype not in (int, float) or math.prod(sizes) == 1)
        if not (fits or is_tensor(dtype)):
            raise ValueError(f"a {dtype.__name__} cannot have the shape {sizes}: use a tensor type")
        backend = getattr(dtype, "_backend", None)
        values = next(source(self._words(backend, math.prod(sizes)), element))
        return dtype._as(element)(values, sizes) if is_tensor(dtype) else values

    @_or_on_host
    def random(self, dtype: type[R], shape: Shape) -> R:
        """Floats that are uniformly distributed in [0, 1)."""
        element = _element("random", dtype, "f")
        return _as_result(dtype, self._draw(dtype, shape, element, uniforms))

    @_or_on_host
    def uniform(self, dtype: type[R], shape: Shape, low: Operand = 0.0, high: Operand = 1.0) -> R:
        """Floats that are uniformly distributed from `low` to `high`, which may be arrays."""
        element = _element("uniform", dtype, "f")
        units = self._draw(dtype, shape, element, uniforms)
        units = units._astype(element.wide)
        # Lists cannot be subtracted, and unsigned integers would wrap.
        start, end = (x if _is_real(x) else type(units)(x) for x in (low, high))
        return _as_result(dtype, mathematics.fma(units, operator.sub(end, start), start))

    @_or_on_host
    def normal(self, dtype: type[R], shape: Shape, loc: Operand = 0.0, scale: Operand = 1.0) -> R:
        """Normally distributed floats of mean `loc` and standard deviation `scale`."""
        values = self._draw(dtype, shape, _element("normal", dtype, "f").wide, normals)
        return _as_result(dtype, mathematics.fma(values, scale, loc))

    @_or_on_host
    def integers(
        self,
        dtype: type[R],
        shape: Shape,
        low: Any = 0,
        high: Any = None,
        endpoint: bool = False,
    ) -> R:
        """Uniformly distributed integers in [low, high), or in [0, low) if there is no `high`.

        `endpoint` includes the upper bound. The bounds may be arrays.
        """
        element = _element("integers", dtype, "iu")
        low, high = (0, low) if high is None else (low, high)
        low, high = (x if isinstance(x, ArrayBase) else operator.index(x) for x in (low, high))
        if isinstance(low, int) and isinstance(high, int):
            if low >= high + endpoint:
                raise ValueError(f"integers: there are none from {low} to {high}")
            element.encode(low), element.encode(high + endpoint - 1)
        unsigned = sized("u", element.wide.bits)
        low, high = (
            x % 2**unsigned.bits if isinstance(x, int) else x._astype(unsigned) for x in (low, high)
        )
        span = high - low + int(endpoint)
        span = span % 2**unsigned.bits if isinstance(span, int) else span
        finer: list[FlatArray] = []

        def coarse(words: Words, dtype: VarType) -> Words:
            while True:
                upper = random_bits(words, dtype)
                finer.append(random_bits(words, dtype))
                yield upper

        upper = self._draw(dtype, shape, unsigned, coarse)
        lower = map_tree(lambda _: finer.pop(0), upper)
        # The whole part of span * 0.(upper)(lower). With twice the bits, no bias can be measured.
        middle = upper * span
        carry = middle + mathematics.mul_hi(lower, span) < middle
        values = mathematics.mul_hi(upper, span) + type(upper)(carry)
        values = mathematics.select(span == 0, upper, values) + low
        return _as_result(dtype, values._astype(element))

    def permutation(self, x: Any, /, *args: int, axis: int = 0) -> Any:
        """`permutation(UInt32, n)` is the indices below n in a random order.

        `permutation(array)` shuffles its lanes, and `permutation(tensor, axis=0)` its slices.
        """
        kind = type_of(x)
        if not issubclass(kind, ArrayBase) or len(args) not in ((1,) if x is kind else (0, 1)):
            raise TypeError(f"permutation: expected an array, or its type and a size, got {x!r}")
        if x is kind:
            size = args[0]
        else:
            axis = checked_axis(args[0] if args else axis, x.ndim) if is_tensor(x) else -1
            size = x.shape[axis]
        order = sorting.argsort(random_bits(self._words(kind._backend, size), VarType.UInt64))
        if x is kind:
            return order
        return (
            x[(*[slice(None)] * axis, order)]
            if is_tensor(x)
            else gather_scatter.gather(kind, x, order)
        )

    def __repr__(self) -> str:
        return f"Generator(seed={self._seed}, counter={self._counter})"


def rng(seed: SupportsIndex = 0, method: str = "philox4x32", symbolic: bool = False) -> Generator:
    """A generator with the methods `random`, `uniform`, `normal`, `integers` and `permutation`.

    `seed` is an integer, or an array with one for each lane. The generator is a tree: pass it as
    part of a loop's state to draw inside the loop. `symbolic` is accepted, and changes nothing.
    """
    if method != "philox4x32":
        raise ValueError(f"rng: the only method is 'philox4x32', got {method!r}")
    return Generator(seed)
