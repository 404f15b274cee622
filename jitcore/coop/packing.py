"""Moving matrices between layouts, and into one buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar, cast, overload

from jitcore.array.base import ArrayBase, compute
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.indexing.layout import lanes
from jitcore.autodiff import primitives
from jitcore.coop.views import PACKED_LAYOUTS, ROW_MAJOR, MatrixView, Viewable, padded, view
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import TILE, Op
from jitcore.tracing.node import common_device
from jitcore.trees import branch, evaluation


class _Module(Protocol):
    """An object that chooses itself which of its arrays are matrices."""

    def _map_matrices(self, function: Callable[[ArrayBase | MatrixView], object]) -> Self: ...


M = TypeVar("M", bound=_Module)


def _map_matrices(function: Callable[[Viewable], object], tree: object) -> object:
    """A tree with `function(x)` in place of each matrix `x`."""
    if isinstance(tree, MatrixView | ArrayBase):
        return function(cast(Viewable, tree))
    if hasattr(tree, "_map_matrices"):
        return tree._map_matrices(function)
    if (level := branch(tree, True)) is None:
        return tree
    return level.join([_map_matrices(function, child) for child in level.children])


def _convert(
    name: str,
    trees: tuple[object, ...],
    function: Callable[[list[MatrixView]], Sequence[MatrixView]],
) -> object:
    """Replace all matrices in the trees with the views that `function` makes of theirs."""
    found: list[MatrixView] = []

    def collect(matrix: Viewable) -> Viewable:
        found.append(view(matrix))
        return matrix

    _map_matrices(collect, trees)
    if not found:
        kinds = ", ".join(type(tree).__name__ for tree in trees) or "nothing"
        is_module = any(hasattr(tree, "_map_matrices") for tree in trees)
        advice = " without weights. Call net = net.alloc(...) first" if is_module else ""
        raise TypeError(
            f"{name}: expected tensors, flat arrays or MatrixViews, got {kinds}{advice}"
        )
    common_device(tuple(each.buffer._node for each in found))
    results = iter(function(found))
    return _map_matrices(lambda _: next(results), trees[0] if len(trees) == 1 else trees)


def _common_dtype(views: Sequence[MatrixView]) -> VarType:
    for other in views:
        if other.dtype is not views[0].dtype:
            raise TypeError(
                f"{views[0].dtype.name} and {other.dtype.name} matrices cannot share a buffer"
            )
    return views[0].dtype


def _arrange(
    sources: Sequence[MatrixView], layouts: Sequence[str], dtype: VarType, pad: bool
) -> list[MatrixView]:
    """Zeroed views with the shapes of `sources`, one after another in a new buffer."""
    places, offset = [], 0
    for source, layout in zip(sources, layouts):
        rows, cols = shape = source._matrix().shape
        stride = cols if layout == ROW_MAJOR else padded(cols)
        size = stride * (rows if layout == ROW_MAJOR else padded(rows))
        size = padded(size) if pad else size
        places.append((shape, layout, offset, stride, size))
        offset += size
    buffer = _zeros(sources[0].buffer, dtype, offset)
    return [MatrixView(buffer, *place) for place in places]


def _zeros(like: FlatArray, dtype: VarType, size: int) -> FlatArray:
    return wrap(primitives.broadcast(primitives.literal(like._node.device, dtype, 0), size))


def _copy(sources: Sequence[MatrixView], layouts: Sequence[str], pad: bool) -> list[MatrixView]:
    """Copy matrices into a new buffer, whose every element looks up where it comes from."""
    targets = _arrange(sources, layouts, _common_dtype(sources), pad)
    buffer = targets[0].buffer
    lane = lanes(buffer, len(buffer))
    for source, target in zip(sources, targets):
        at = lane - target.offset  # Unsigned: it wraps, to a position outside, before the matrix.
        if target.layout == ROW_MAJOR:
            row, col = divmod(at, target.stride)
        else:
            tile_row, tile_col = divmod(at // TILE**2, target.stride // TILE)
            row, col = tile_row * TILE + at // TILE % TILE, tile_col * TILE + at % TILE
        inside = (row < target.shape[0]) & (col < target.shape[1])
        buffer._rebind(compute(Op.SELECT, inside, source._read(row, col, inside), buffer))
    return targets


@overload
def pack(matrix: Viewable, /, *, layout: str = ...) -> MatrixView: ...
@overload
def pack(module: M, /, *, layout: str = ...) -> M: ...
@overload
def pack(
    first: Viewable, second: Viewable, /, *others: Viewable, layout: str = ...
) -> tuple[MatrixView, ...]: ...
@overload
def pack(*args: object, layout: str = ...) -> Any: ...
def pack(*args: object, layout: str = "inference") -> object:
    """Copy matrices and vectors into one buffer, in the layout that `matvec` reads fastest.

    Each tensor, flat array and MatrixView in the trees `args` is replaced by its view; vectors stay
    row-major. One argument gives one result, several a tuple. Gradients flow back to the sources.
    """
    if layout not in PACKED_LAYOUTS:
        raise ValueError(f"pack: layout must be 'inference' or 'training', got {layout!r}")

    def packed(sources: list[MatrixView]) -> list[MatrixView]:
        layouts = [ROW_MAJOR if x._matrix().shape[1] == 1 else layout for x in sources]
        targets = _copy(sources, layouts, pad=True)
        evaluation.eval(targets[0].buffer)  # Now, so that a network's evaluation is one kernel.
        return targets

    return _convert("pack", args, packed)


def unpack(*args: object) -> Any:
    """The inverse of `pack`: row-major views of a new buffer. `TensorXf(view)` makes a tensor."""

    def unpacked(sources: list[MatrixView]) -> list[MatrixView]:
        return _copy(sources, [ROW_MAJOR] * len(sources), pad=False)

    return _convert("unpack", args, unpacked)


def _fill_one_buffer(views: Sequence[MatrixView]) -> bool:
    end = 0
    for each in sorted(views, key=lambda each: each.offset):
        if each.buffer._node is not views[0].buffer._node or each.offset != end:
            return False
        end += each.size
    return end == len(views[0].buffer)


def zeros_like(*views: object, dtype: type[ArrayBase] | VarType | None = None) -> Any:
    """Zeroed views of one new buffer, in the same layouts, to accumulate into.

    Given all the views of a `pack`, the two buffers correspond element by element. `dtype` is a
    flat array type, such as `Float32` for the gradients of `Float16` weights.
    """
    chosen = getattr(dtype, "_dtype", dtype)
    if not isinstance(chosen, VarType | None):
        raise TypeError(f"zeros_like: expected an array type as dtype, got {dtype!r}")

    def zeroed(sources: list[MatrixView]) -> list[MatrixView]:
        kind, first = chosen or _common_dtype(sources), sources[0].buffer
        if _fill_one_buffer(sources):
            buffer = _zeros(first, kind, len(first))
            return [replace(source, buffer=buffer) for source in sources]
        layouts = [source.layout for source in sources]
        return _arrange(sources, layouts, kind, pad=set(layouts) != {ROW_MAJOR})

    return _convert("zeros_like", views, zeroed)
