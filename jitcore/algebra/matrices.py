"""Small square matrices, one in each lane."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Self, TypeVar, cast

import numpy as np

from jitcore.algebra.algebras import Algebra
from jitcore.array.base import ArrayBase, Operand
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import temporaries
from jitcore.array.kinds import Rank
from jitcore.array.nested.components import is_scalar, total
from jitcore.array.nested.vectors import SIZED, Array2, Array3, Array4, Nested, sized_kind
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op

Lines = tuple[int, ...]
V = TypeVar("V")


class Matrix(Algebra):
    """A list of rows. Functions such as `sqrt` and `exp` work on each entry, as in NumPy."""

    __slots__ = ()
    _depth, _rank = 2, Rank.MATRIX

    @classmethod
    def _spread(cls, value: object, size: int) -> Sequence[object]:
        if not is_scalar(value) and getattr(value, "_depth", None) != cls._depth - 2:
            raise TypeError(
                f"{cls.__name__} and {type(value).__name__} combine only in a product: "
                "expected a matrix or a scalar"
            )
        return [[value if row == col else 0 for col in range(size)] for row in range(size)]

    @classmethod
    def _unpack(cls, source: object, flip_axes: bool = False) -> Sequence[object]:
        size = cls._size or 0
        if isinstance(source, Matrix) and (len(source) != size or source._depth < cls._depth):
            # Its upper left corner, within an identity matrix.
            kept, span = len(source), range(size)
            return [[source[r, c] if max(r, c) < kept else int(r == c) for c in span] for r in span]
        if isinstance(source, list | tuple) and len(source) == size**2:
            return [source[at : at + size] for at in range(0, size**2, size)]
        return super()._unpack(source, flip_axes)

    @property
    def T(self) -> Self:
        """The transpose."""
        columns = list(zip(*self))
        return temporaries.copied_from(columns, type(self)(columns))

    mT = T

    def _factor(self, other: Operand) -> Nested:
        """The other side of a product: a matrix, or a vector."""
        if not isinstance(other, ArrayBase):
            rows = isinstance(other, list | tuple) and isinstance(other[0], Nested | list | tuple)
            matrix = rows or (isinstance(other, np.ndarray) and other.ndim > 1)
            kind: type[ArrayBase] = type(self) if matrix else self._part_type()
            other = kind(other)
        if len(other) != len(self):
            raise ValueError(
                f"cannot multiply a {type(self).__name__} and a {type(other).__name__} of "
                f"{len(other)} components"
            )
        return self._widened(cast(Nested, other))

    def _widened(self, other: V) -> V | Self:
        """A matrix of numbers, with each as a vector if our entries are. The rest is kept."""
        is_shallower = isinstance(other, Matrix) and other._depth < self._depth
        return self._coerce(other) if is_shallower else other

    def _product(self, other: Operand) -> ArrayBase:
        other = self._factor(other)
        rows = [total(map(operator.mul, row._parts, other._parts)) for row in self._parts]
        return (self._parts[0] if other._depth < self._depth else self)._adopt(rows)

    def _left_product(self, other: Operand) -> ArrayBase:
        other = self._factor(other)
        if other._depth < self._depth:
            combination: ArrayBase = total(x * row for x, row in zip(other, self._parts))
            return combination
        return self._coerce(other)._product(self)

    def _quotient(self, dividend: Operand) -> ArrayBase:
        minor, span = functools.partial(_minor, self, {}), range(len(self))
        others = [tuple(line for line in span if line != omitted) for omitted in span]
        reciprocal = 1 / minor(tuple(span), tuple(span))
        factors = reciprocal, -reciprocal
        inverse = [[minor(others[c], others[r]) * factors[(r + c) % 2] for c in span] for r in span]
        return cast(ArrayBase, dividend * type(self)(inverse))

    def _function(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        if op is Op.POW:
            raise TypeError(
                f"a {type(self).__name__} has only whole powers, with a Python number as the "
                "exponent. For the powers of its entries, use .array"
            )
        operands = list(map(self._widened, operands))
        if op is Op.SELECT and operands[0] is not self:
            operands = [self._as(VarType.Bool)(operands[0]), *operands[1:]]
        elif op not in (Op.ADD, Op.SUB, Op.EQ, Op.NE):
            # Outside the algebra a number stands for every entry, as in `abs(m) < 1e-3`.
            size = len(self)
            operands = [[x] * size if is_scalar(x) else x for x in operands]
        return Nested._compute(self, op, operands)


def _minor(
    matrix: Nested, known: dict[tuple[Lines, Lines], FlatArray], rows: Lines, cols: Lines
) -> FlatArray:
    """A determinant, expanded along its first row."""
    top = matrix._parts[rows[0]]._parts
    if len(rows) == 1:
        entry: FlatArray = top[cols[0]]
        return entry
    if (rows, cols) not in known:
        result, *terms = (
            top[col] * _minor(matrix, known, rows[1:], cols[:at] + cols[at + 1 :])
            for at, col in enumerate(cols)
        )
        for at, term in enumerate(terms):
            result = result + term if at % 2 else result - term
        known[rows, cols] = result
    return known[rows, cols]


def determinant(matrix: Nested) -> FlatArray:
    everything = tuple(range(len(matrix)))
    return _minor(matrix, {}, everything, everything)


class Matrix2(Matrix):
    """A 2 x 2 matrix in each lane, as rows. `*` and `@` are both the matrix product."""

    __slots__ = ()
    _size, _stem, _element, _storage = 2, "Matrix2", Array2, SIZED[2, 2]


class Matrix3(Matrix):
    """A 3 x 3 matrix in each lane, as rows. `*` and `@` are both the matrix product."""

    __slots__ = ()
    _size, _stem, _element, _storage = 3, "Matrix3", Array3, SIZED[3, 3]


class Matrix4(Matrix):
    """A 4 x 4 matrix in each lane, as rows. `*` and `@` are both the matrix product."""

    __slots__ = ()
    _size, _stem, _element, _storage = 4, "Matrix4", Array4, SIZED[4, 4]


class MatrixOfVectors(Matrix):
    """A matrix whose entries are vectors, such as a Mueller matrix with a colour in each entry.

    `Matrix43f` has 4 x 4 entries of type `Array3f`. It acts as three matrices side by side.
    """

    __slots__ = ()
    _rank = Rank.MATRIX_OF_VECTORS


MATRICES: dict[int, type[Matrix]] = {2: Matrix2, 3: Matrix3, 4: Matrix4}
SIZED_MATRICES: dict[tuple[int, ...], type[Matrix]] = {(n, n): MATRICES[n] for n in MATRICES} | {
    sizes: sized_kind(MatrixOfVectors, f"Matrix{sizes[1]}{sizes[2]}", sizes, _storage=storage)
    for sizes, storage in SIZED.items()
    if len(sizes) == 3
}
