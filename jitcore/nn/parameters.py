"""Finding and naming the parameters in a module, and making altered copies of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jitcore.array.base import ArrayBase
from jitcore.array.trees import branch
from jitcore.coop import CoopVec, MatrixView

PACKED_NAME = "weights"


class Place(NamedTuple):
    """A float array or a matrix view, and where it is held."""

    path: tuple[Any, ...]
    owner: Any
    value: Any

    @property
    def array(self) -> Any:
        return self.value.buffer if isinstance(self.value, MatrixView) else self.value

    @property
    def is_table(self) -> bool:
        """Whether this is the table of a hash grid, which comes in several widths."""
        return self.path[-1] == "data" and hasattr(type(self.owner), "_layout")

    def assign(self, array: Any) -> None:
        if self.array is self.value and _is_module(self.owner) and not self.is_table:
            vars(self.owner)[self.path[-1]] = array
        else:  # Other views share a buffer, and a container may be immutable.
            self.array._assign(array)


def _is_module(tree: Any) -> bool:
    return hasattr(type(tree), "_members")


def _children(tree: Any) -> dict[Any, Any]:
    """What may be or hold a parameter, by name or by position."""
    if _is_module(tree):
        return tree._members()  # type: ignore[no-any-return]
    if hasattr(tree, "_split") or (level := branch(tree)) is None:
        return {}
    names = range(level.extra) if isinstance(tree, tuple | list) else level.extra
    return dict(zip(names, level.children))


def rebuilt(tree: Any, function: Callable[[Any], Any], stop: Any) -> Any:
    """`tree` with `function(x)` for each `x` of the types `stop` inside. The rest is shared."""
    old = _children(tree)
    new = {
        name: function(child) if isinstance(child, stop) else rebuilt(child, function, stop)
        for name, child in old.items()
    }
    if all(new[name] is old[name] for name in old):
        return tree
    if not _is_module(tree):
        return branch(tree).join(list(new.values()))  # type: ignore[union-attr]
    result = copy.copy(tree)
    vars(result).update(new)
    return result


def places(tree: Any, path: tuple[Any, ...] = (), owner: Any = None) -> Iterator[Place]:
    """Every float array and every matrix view."""
    if isinstance(tree, MatrixView):
        yield Place(path, owner, tree)
    elif not isinstance(tree, ArrayBase):
        for name, child in _children(tree).items():
            yield from places(child, (*path, name), tree)
    elif tree._dtype.is_float and not isinstance(tree, CoopVec):
        yield Place(path, owner, tree)


def views(tree: Any) -> list[MatrixView]:
    return [place.value for place in places(tree) if isinstance(place.value, MatrixView)]


def named(module: Any, *, by_buffer: bool) -> dict[str, list[Place]]:
    """The places of each parameter: several if it is shared, and then the first one names it.

    With `by_buffer`, the views of one buffer are one parameter.
    """
    groups: dict[int, list[Place]] = {}
    for place in places(module):
        groups.setdefault(id(place.array if by_buffer else place.value), []).append(place)
    paths = [group[0].path for group in groups.values()]
    if by_buffer:
        packed = [i for i, g in enumerate(groups.values()) if isinstance(g[0].value, MatrixView)]
        for i in packed:
            paths[i] = _buffer_path(paths[i], [paths[j] for j in packed if j != i], paths)
    prefix = (module.prefix,) if module.prefix else ()
    names = [".".join(map(str, prefix + path)) for path in paths]
    return dict(zip(names, groups.values()))


def _buffer_path(
    path: tuple[Any, ...], rivals: list[tuple[Any, ...]], taken: list[tuple[Any, ...]]
) -> tuple[Any, ...]:
    """A buffer is the `weights` of the outermost part of the module that holds no other."""
    for depth in range(len(path)):
        stem = path[:depth]
        if (*stem, PACKED_NAME) not in taken and all(other[:depth] != stem for other in rivals):
            return (*stem, PACKED_NAME)
    return path
