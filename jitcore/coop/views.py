"""Matrices within flat buffers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

from jitcore.array.flat import FlatArray, wrap
from jitcore.array.indexing.layout import always, checked_index, lanes
from jitcore.array.kinds import unshaped
from jitcore.array.protocols import HANDLERS, Pickled
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.autodiff import primitives
from jitcore.coop.vector import CoopVec, Flat
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.ops import TILE, Matrix

ROW_MAJOR = "row_major"
PACKED_LAYOUTS = ("inference", "training")
Key = SupportsIndex | slice
_Place = tuple[tuple[int, int], str, int, int, int, bool, int]  # The fields after `buffer`.


def padded(size: int) -> int:
    return -(-size // TILE) * TILE


@dataclass(eq=False, slots=True)
class MatrixView(Pickled):
    """A matrix, or a vector as a matrix of one column, inside the flat array `buffer`.

    `view` and `pack` make them. `layout` is "row_major", or "inference" or "training", which both
    store 8 x 8 tiles. `offset`, `stride` (from row to row) and `size` count elements, and `size`
    includes padding. `shape` is that of the stored matrix, which `matvec` reads transposed if
    `transpose` is set, as it is in `.T`.
    """

    buffer: FlatArray = field(repr=False)
    shape: tuple[int, int]
    layout: str
    offset: int
    stride: int
    size: int
    transpose: bool = False
    _step: int = field(default=1, repr=False)  # From column to column.

    _is_memory = True  # Control flow hands it on as it is: its buffer is no per-lane value.

    @property
    def dtype(self) -> VarType:
        """The type of the elements."""
        return self.buffer._dtype

    @property
    def T(self) -> MatrixView:
        """The transpose, on the same buffer."""
        return replace(self, transpose=not self.transpose)

    @property
    def grad(self) -> MatrixView:
        """The same view of the buffer's gradient."""
        return replace(self, buffer=self.buffer.grad)

    def __matmul__(self, x: CoopVec[Flat], /) -> CoopVec[Flat]:
        product: CoopVec[Flat] = HANDLERS["matvec"](self, x)  # In `products.py`.
        return product

    def numpy(self) -> NDArray:
        """The matrix that the view stands for, as a NumPy array."""
        return self._as_tensor().numpy()

    def __getitem__(self, key: Key | tuple[Key, ...]) -> MatrixView:
        """Rows and columns of a row-major view, on the same buffer. An integer keeps its axis."""
        if self.layout != ROW_MAJOR:
            raise ValueError(f"cannot slice a matrix in the {self.layout} layout: unpack it first")
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2:
            raise IndexError(f"a matrix has 2 axes, got {len(keys)} indices")
        keys = (*keys, slice(None), slice(None))[:2]
        rows, cols = map(_selection, keys[::-1] if self.transpose else keys, self.shape)
        stride, step = self.stride * rows.step, self._step * cols.step
        return replace(
            self,
            shape=(len(rows), len(cols)),
            offset=self.offset + rows.start * self.stride + cols.start * self._step,
            stride=stride,
            size=(len(rows) - 1) * stride + (len(cols) - 1) * step + 1,
            _step=step,
        )

    def _matrix(self) -> Matrix:
        """Where the elements lie, checked against the buffer, since kernels do not check again."""
        rows, cols = self.shape
        place = self.layout, self.offset, self.stride, self._step, self.transpose
        return _placed(rows, cols, *place, self.buffer._node.width)

    def _index(self, row: Any, col: Any) -> Any:
        """Where elements are in the buffer, for arrays of positions: ours or NumPy's."""
        matrix = self._matrix()
        return matrix.rows.at(row) + matrix.cols.at(col) + self.offset

    def _read(self, row: FlatArray, col: FlatArray, mask: FlatArray) -> FlatArray:
        """The elements at positions that must exist where `mask` holds."""
        return wrap(primitives.gather(self.buffer, self._index(row, col), mask, checked=False))

    def _write(self, buffer: FlatArray, elements: FlatArray) -> None:
        """Put the rows of a matrix where this view would read them in another buffer."""
        lane = lanes(buffer, len(elements))
        index = self._index(*divmod(lane, self._matrix().cols.size))
        primitives.scatter(buffer, [(elements, index)], always(lane))

    def _as_tensor(self) -> Tensor:
        rows, cols = self._matrix().shape
        lane = lanes(self.buffer, rows * cols)
        elements = self._read(lane // cols, lane % cols, always(lane))
        return tensor_type(elements)(elements, (rows, cols))

    def _split(self) -> tuple[Sequence[FlatArray], _Place]:
        place = self.shape, self.layout, self.offset, self.stride, self.size
        return (self.buffer,), (*place, self.transpose, self._step)

    @classmethod
    def _join(cls, children: Sequence[FlatArray], extra: _Place) -> MatrixView:
        return cls(children[0], *extra)


Viewable = MatrixView | Tensor | FlatArray


@functools.lru_cache(1024, typed=True)
def _placed(
    rows: int, cols: int, layout: str, offset: int, stride: int, step: int, flip: bool, room: int
) -> Matrix:
    if layout == ROW_MAJOR:
        aligned = step == 1 and offset % TILE == stride % TILE == 0
        matrix = Matrix.strided(rows, cols, stride, step)._replace(aligned=aligned)
        end = offset + (rows - 1) * stride + (cols - 1) * step + 1
    else:
        matrix = Matrix.tiled(rows, cols)._replace(aligned=offset % TILE == 0)
        end = offset + padded(rows) * padded(cols)
    if min(offset, stride, rows - 1, cols - 1) < 0 or end > room:
        raise ValueError(
            f"a {rows} x {cols} matrix at offset {offset} with stride {stride} "
            f"does not fit in a buffer of {room} elements"
        )
    return matrix.transposed() if flip else matrix


def _selection(key: Key, size: int) -> range:
    if not isinstance(key, slice):
        position = checked_index(key, size, "an axis of size {}")
        key = slice(position, position + 1)
    chosen: range = range(size)[key]
    if not chosen or chosen.step < 0:
        raise ValueError(f"expected a forward slice that is not empty, got {key} of size {size}")
    return chosen


def view(array: Viewable, /) -> MatrixView:
    """A row-major view of a 2-D tensor, or of a 1-D tensor or a flat array as one column.

    It shares the array's buffer, so that accumulating into the view changes the array.
    """
    if isinstance(array, MatrixView):
        return array
    if not isinstance(array, Tensor | FlatArray):
        raise TypeError(
            f"expected a MatrixView, a tensor or a flat array, got {type(array).__name__}"
        )
    if array.ndim not in (1, 2) or 0 in array.shape:
        raise ValueError(
            f"expected a matrix or a vector that is not empty, got shape {array.shape}"
        )
    rows, cols = (*array.shape, 1)[:2]
    return MatrixView(unshaped(array), (rows, cols), ROW_MAJOR, 0, cols, rows * cols)
