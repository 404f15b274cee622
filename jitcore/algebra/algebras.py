"""Complex numbers and quaternions: nested arrays whose product is not that of their components."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np

from jitcore.algebra.analytic import FUNCTIONS
from jitcore.array import dlpack
from jitcore.array.base import ArrayBase, Operand, array_type
from jitcore.array.kinds import Rank, is_tensor
from jitcore.array.nested.components import is_scalar, total
from jitcore.array.nested.vectors import Array2, Array4, Nested
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.ops import Op
from jitcore.ops import mathematics as m


class Algebra(Nested):
    """A nested array that multiplies as a whole. A number stands for a multiple of its unit."""

    __slots__ = ()
    _letters = ""
    _paired = frozenset({"__add__", "__sub__"})
    _scaling = frozenset({"__mul__", "__rmul__", "__truediv__"})

    _storage: ClassVar[type[Nested]]  # The kind with the same components, and no algebra.

    @classmethod
    def _plain(cls) -> type[Nested]:
        return array_type(cls._storage, cls._dtype, cls._backend)

    @classmethod
    def _as(cls, dtype: VarType) -> type[Self]:
        kind: type[Any] = cls._kind if dtype.is_float else cls._storage
        return array_type(kind, dtype, cls._backend)

    def _product(self, other: Operand) -> ArrayBase:
        raise NotImplementedError

    def _quotient(self, dividend: Operand) -> ArrayBase:
        """`dividend / self`."""
        raise NotImplementedError

    def _function(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        """Any op but products, quotients and whole powers."""
        raise NotImplementedError

    def _coerce(self, value: object) -> Self:
        """An operand as an array of this kind."""
        if isinstance(value, self._kind):
            return cast(Self, value)
        dtype = value._dtype if isinstance(value, ArrayBase) else self._dtype
        return self._as(max(dtype, self._dtype, key=operator.attrgetter("rank")))(value)

    def _scaled(self, op: Op, factor: object) -> Self:
        return self._adopt([part._compute(op, (part, factor)) for part in self._parts])

    def _whole_power(self, exponent: int) -> Self:
        if exponent < 0:
            return 1 / self._whole_power(-exponent)
        if exponent < 2:
            return +self if exponent else m.select(False, self, 1)
        half = self._whole_power(exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def _compute(self, op: Op, operands: Sequence[Any]) -> Any:
        if op is Op.FMA:
            return operands[0] * operands[1] + operands[2]
        if op not in (Op.MUL, Op.DIV, Op.POW):
            return self._function(op, operands)
        a, b = operands
        if op is Op.POW:
            whole = isinstance(b, int | float | np.integer | np.floating) and b % 1 == 0
            return self._whole_power(int(b)) if whole else self._function(op, operands)
        if is_scalar(b):
            return self._scaled(op, b)
        if op is Op.DIV:
            return self._coerce(b)._quotient(a)
        if is_scalar(a):
            return self._scaled(op, a)
        return self._product(b) if a is self else self._left_product(a)

    def _left_product(self, other: Operand) -> ArrayBase:
        return self._coerce(other)._product(self)

    def __matmul__(self, other: Operand) -> Any:
        return NotImplemented if is_tensor(other) else self * other

    def __rmatmul__(self, other: Operand) -> Any:
        return NotImplemented if is_tensor(other) else other * self

    def __imatmul__(self, other: Operand) -> Any:
        return self._update("__matmul__", other)


def _component(position: int, doc: str) -> property:
    def assign(self: Nested, value: object) -> None:
        self[position] = value

    return property(operator.itemgetter(position), assign, doc=doc)


_LINEAR = {Op.NEG, Op.ADD, Op.SUB, Op.EQ, Op.NE, Op.SELECT, Op.BROADCAST}


class Hypercomplex(Algebra):
    """A real part and one or three imaginary parts."""

    __slots__ = ()

    _real: ClassVar[int]  # The position of the real part.

    @classmethod
    def _spread(cls, value: object, size: int) -> Sequence[object]:
        if isinstance(value, complex) and size == 2:
            return value.real, value.imag
        return [value if position == cls._real else 0 for position in range(size)]

    def _quotient(self, dividend: Operand) -> Any:
        # Scaled, so that the squares neither overflow nor vanish. 0 and infinity divide as reals.
        size = functools.reduce(m.maximum, map(abs, self._parts))
        unit = m.select((size == 0) | m.isinf(size), 1, self / size)
        conjugate = [x if at == self._real else -x for at, x in enumerate(unit._parts)]
        return dividend * self._adopt(conjugate) / (total(x * x for x in unit._parts) * size)

    def _analytic(self, function: Callable[[Nested], Nested]) -> Nested:
        """Apply a function of complex numbers that is real on some interval of real numbers."""
        raise NotImplementedError

    def _function(self, op: Op, operands: Sequence[object]) -> Any:
        if op is Op.SELECT and not isinstance(operands[0], Nested | list | tuple):
            operands = [self._plain()._as(VarType.Bool)([operands[0]] * len(self)), *operands[1:]]
        if op in _LINEAR:
            return Nested._compute(self, op, operands)
        if op is Op.ABS and len(self) == 2:
            return m.hypot(*self._parts)
        if op is Op.ABS:
            return m.sqrt(total(x * x for x in self._parts))
        if op is Op.POW:
            base, exponent = self._coerce(operands[0]), operands[1]
            zero = (abs(base) == 0) & (self._coerce(exponent).real > 0)
            return m.select(zero, 0, m.exp(m.log(m.select(zero, 1, base)) * exponent))
        if op not in FUNCTIONS:
            raise TypeError(
                f"{op.name.lower()} is not defined for {type(self).__name__}. "
                "To apply it to each component, apply it to .array"
            )
        return self._analytic(FUNCTIONS[op])


def _is_complex_array(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(x, complex) for x in value)
    return isinstance(value, np.ndarray) and value.dtype.kind == "c"


class Complex2(Hypercomplex):
    """A complex number `real + imag * 1j` in each lane. `.numpy()` gives complex numbers."""

    __slots__ = ()
    _size, _stem, _rank, _storage, _real = 2, "Complex2", Rank.COMPLEX, Array2, 0

    real = _component(0, "The real part.")
    imag = _component(1, "The imaginary part.")

    @classmethod
    def _unpack(cls, source: Any, flip_axes: bool = False) -> Sequence[object]:
        if "complex" in str(getattr(source, "dtype", "")):
            source = dlpack.readable(source)
        if _is_complex_array(source):
            return np.real(source), np.imag(source)
        return super()._unpack(source, flip_axes)

    def _line_up(self, operands: Sequence[object]) -> Iterator[tuple[object, ...]]:
        return super()._line_up([self._coerce(x) if _is_complex_array(x) else x for x in operands])

    def _product(self, other: Operand) -> ArrayBase:
        (a, b), (c, d) = self, self._coerce(other)
        return self._adopt([a * c - b * d, a * d + b * c])

    def _analytic(self, function: Callable[[Nested], Nested]) -> Nested:
        return function(self)

    def numpy(self) -> NDArray:
        parts = super().numpy()
        values = np.empty(parts.shape[1], np.result_type(parts, np.complex64))
        values.real, values.imag = parts
        return values

    def item(self) -> complex:
        return complex(*(part.item() for part in self._parts))

    def __complex__(self) -> complex:
        return self.item()


class Quaternion4(Hypercomplex):
    """A quaternion `x i + y j + z k + w` in each lane. The real part comes last."""

    __slots__ = ()
    _size, _stem, _rank, _storage, _real = 4, "Quaternion4", Rank.QUATERNION, Array4, 3
    _letters = "xyzw"

    real = _component(3, "The real part, w.")

    @property
    def imag(self) -> Nested:
        """The vector (x, y, z)."""
        return cast(Nested, self[:3])

    @imag.setter
    def imag(self, value: object) -> None:
        self[:3] = value

    def _product(self, other: Operand) -> ArrayBase:
        (x, y, z, w), (a, b, c, d) = self, self._coerce(other)
        i = w * a + x * d + y * c - z * b
        j = w * b + y * d + z * a - x * c
        k = w * c + z * d + x * b - y * a
        real = w * d - x * a - y * b - z * c
        return self._adopt([i, j, k, real])

    def _analytic(self, function: Callable[[Nested], Nested]) -> Nested:
        # A quaternion lies in the complex plane spanned by 1 and its own imaginary part. A real
        # one gets a tiny imaginary part, which makes `scale` the limit that derivatives need.
        x, y, z, w = self
        squared = x * x + y * y + z * z
        tiny = 4 * 2.0 ** (1 - self._dtype.bias)
        length = m.sqrt(squared + tiny)
        real, imag = function(array_type(Complex2, self._dtype, self._backend)(w, length))
        scale = imag / length
        # Where a real number has no real result, as in sqrt(-1), any axis will do.
        # At a root, as in log(1), the imaginary part is only the slope times `length`.
        is_unreal = abs(imag) > m.maximum(tiny**0.25 * abs(real), 2 * length)
        stray = m.select((squared == 0) & is_unreal, imag, 0)
        return self._adopt([x * scale + stray, y * scale, z * scale, real])
