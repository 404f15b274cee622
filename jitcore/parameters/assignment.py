"""Giving a module the values in a mapping."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jitcore.array import derivatives
from jitcore.array.flat import FlatArray
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.coop import MatrixView
from jitcore.ir.dtypes import NDArray, from_numpy, kind_of
from jitcore.ir.semantics import cast
from jitcore.ops import shapes
from jitcore.parameters import links, naming
from jitcore.parameters.naming import Group, Network


def update(
    module: Network,
    given: Mapping[str, object],
    settled: Collection[str] = (),
    elsewhere: Collection[str] = (),
) -> None:
    """Assign the parameters for which there are values, except those that are `settled`.

    The keys in `elsewhere` are known to have another use.
    """
    own = naming.with_aliases(module)
    if naming.is_module(given):
        given = _offered(given if given is module else derivatives.detach(given), own)
    is_packed = any(group.is_packed for group in own.values())
    parts = naming.named(module, by_buffer=False) if is_packed else {}
    keys = naming.spelled(given, [*own, *parts])
    changes, used, missing = [], set(), []
    for name, group in own.items():
        if name in settled:
            continue
        views = {n: p.places[0].value for n, p in parts.items() if p.array is group.array}
        views = views if group.is_packed else {}
        if name in keys and not (name in views and len(_shape(name, given[keys[name]])) == 2):
            changes.append((group, fitted(name, given[keys[name]], group)))
            used.add(keys[name])
            continue
        missing += [n for n in views or [name] if n not in keys]
        if found := {n: view for n, view in views.items() if n in keys}:
            matrices = [(view, _matrix(n, given[keys[n]], view)) for n, view in found.items()]
            changes.append((group, filled(group.array, matrices)))
            used.update(keys[n] for n in found)
    some_match = bool(changes or settled)
    others = [str(k) for k in given if k not in used and not (some_match and k in elsewhere)]
    if missing and others:
        _refuse_mistakes(module, [*own], missing, others, some_match)
    for group, array in changes:
        assign(group, array)


def assign(group: Group, array: object) -> None:
    held = links.to_all(group.places)
    if array is group.array and links.is_leaf(array):
        return
    links.assign(held, type(group.array)(array))


def _offered(source: Network, own: dict[str, Group]) -> dict[str, object]:
    """Another module's buffers where they are laid out like ours, and else its matrices."""

    def layout(group: Group | None) -> list[object]:
        held = [place.value for place in group.places] if group else []
        return [view._split()[1] for view in held if isinstance(view, MatrixView)]

    theirs = naming.with_aliases(source)
    if all(layout(group) == layout(own.get(name)) for name, group in theirs.items()):
        return {name: group.array for name, group in theirs.items()}
    return {name: g.places[0].value for name, g in naming.named(source, by_buffer=False).items()}


def _refuse_mistakes(
    module: Network, names: list[str], missing: list[str], others: list[str], some_match: bool
) -> None:
    """Unused keys are a mistake if no key was used, or if they seem meant for what is missing."""
    start = len(module.prefix) + 1 if module.prefix else 0
    rests = [name[start:] for name in missing]
    stems = {name[start:].partition(".")[0] for name in (*names, *missing)} | {naming.PACKED_NAME}

    def is_near(key: str) -> bool:
        stem, dot, _ = key[start:].partition(".")
        if key[:start] != names[0][:start]:
            return key in rests
        is_similar = not dot and difflib.get_close_matches(stem, rests, cutoff=0.8)
        return stem in stems or stem.isdigit() or bool(is_similar)

    if suspects := [key for key in others if is_near(key) or not some_match]:
        raise ValueError(
            f"update: {type(module).__name__} has no parameters {suspects}, and got no values for "
            f"{missing}. Check the prefix and the layers, and that both sides are packed alike"
        )


def _shape(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, MatrixView):
        return value._matrix().shape
    if not (isinstance(value, list | tuple) or hasattr(value, "shape")):
        raise TypeError(f"expected an array for parameter {name!r}, got {type(value).__name__}")
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Once packed, a vector and a matrix of one column are the same."""
    return shape == wanted or {shape, wanted} == {wanted[:1], (*wanted[:1], 1)}


def _misfit(name: str, wanted: tuple[int, ...], shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"parameter {name!r} has the shape {wanted}, got one of {shape}")


def fitted(name: str, value: object, group: Group) -> Any:
    """A parameter's new value, in the type of the old one."""
    like, shape = group.array, _shape(name, value)
    if group.grid is not None and len(shape) == 1:
        group.grid._layout(shape[0])
    elif isinstance(value, MatrixView) and fits(shape, like.shape):
        value = shapes.reshape(value._as_tensor(), like.shape)
    elif shape != like.shape:
        raise _misfit(name, like.shape, shape)
    return value if type(value) is type(like) else _converted(name, value, type(like))


def _matrix(name: str, value: object, view: MatrixView) -> Tensor:
    if not fits(shape := _shape(name, value), wanted := view._matrix().shape):
        raise _misfit(name, wanted, shape)
    value = value._as_tensor() if isinstance(value, MatrixView) else value
    return _converted(name, value, tensor_type(view.buffer))


def _converted(name: str, value: object, kind: type[Tensor]) -> Tensor:
    if isinstance(value, np.ndarray):
        value = narrowed(f"parameter {name!r}", value, kind._dtype.numpy)
    return kind(value)


def narrowed(what: str, values: NDArray, dtype: np.dtype[np.generic]) -> NDArray:
    """NumPy's conversion, unless it would overflow or cut off a fraction."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_float = kind_of(dtype) == "f"
        result = cast(values, from_numpy(dtype)) if is_float else values.astype(dtype)
        lost = np.isfinite(values) & ~np.isfinite(result) if is_float else result != values
    if lost.any():
        fault = "is too large for" if is_float else "has values that are no"
        raise ValueError(f"{what} {fault} {result.dtype}. Give the module a wider type")
    return result


def filled(buffer: FlatArray, matrices: list[tuple[MatrixView, Tensor]]) -> FlatArray:
    """A buffer with new elements in some views of it, and with the derivatives of these alone."""
    result = derivatives.detach(buffer)
    for view, values in matrices:
        view._write(result, values.array)
    return result
