"""Parameters in safetensors files. docs/training.md describes the format."""

from __future__ import annotations

import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jitcore.array import derivatives
from jitcore.array.interop.exchange import as_tensor
from jitcore.coop import MatrixView
from jitcore.ir.dtypes import NDArray
from jitcore.nn.parameters import Place

VERSION = 2
VERSION_KEY = "jitcore.format_version"
ENLARGED_KEY = "jitcore.enlarged_levels."

Parameters = dict[str, list[Place]]


def _positions(place: Place) -> NDArray:
    """Where the elements of a view are in its buffer, in the shape in which they are stored."""
    matrix = place.value._matrix()
    rows, cols = np.indices(matrix.shape)
    positions: NDArray = matrix.rows.at(rows) + matrix.cols.at(cols) + place.value.offset
    is_vector = matrix.cols.size == 1 and place.path[-1] != "weights"
    return positions[:, 0] if is_vector else positions


def _download(parameters: Parameters) -> dict[int, NDArray]:
    """The contents of the arrays, by id. Views share theirs."""
    arrays = {id(group[0].array): group[0].array for group in parameters.values()}
    return {key: np.array(as_tensor(array).numpy(), order="C") for key, array in arrays.items()}


def _require_parameters(action: str, parameters: Parameters) -> None:
    if not parameters:
        raise ValueError(f"{action}: the module has no parameters. Call net = net.alloc(...) first")


def save(parameters: Parameters, path: str | os.PathLike[str]) -> None:
    import safetensors.numpy

    _require_parameters("save", parameters)
    contents, tensors = _download(parameters), {}
    for name, (place, *_) in parameters.items():
        values = contents[id(place.array)]
        tensors[name] = values[_positions(place)] if isinstance(place.value, MatrixView) else values
    metadata = {
        ENLARGED_KEY + name: str(enlarged)
        for name, (place, *_) in parameters.items()
        if place.is_table and (enlarged := place.owner._layout(len(place.array)).enlarged)
    }
    metadata[VERSION_KEY] = "2" if metadata else "1"
    _replace(Path(path).resolve(), safetensors.numpy.save(tensors, metadata))


def _replace(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer dies."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def load(parameters: Parameters, path: str | os.PathLike[str]) -> None:
    _require_parameters("load", parameters)
    (tensors, metadata), contents = _read(path, parameters), _download(parameters)
    grids = []
    for name, (place, *_) in parameters.items():
        if place.is_table:
            layout = place.owner._layout(tensors[name].size)
            if VERSION_KEY in metadata:
                layout = layout._replace(enlarged=int(metadata.get(ENLARGED_KEY + name, 0)))
            grids.append((place.owner, layout.enlarged))
            contents[id(place.array)] = np.empty(layout.n_params, place.array._dtype.numpy)
        target = contents[id(place.array)]
        where = _positions(place) if isinstance(place.value, MatrixView) else ...
        target[where] = _converted(f"{name!r} in {path}", tensors[name], target[where])
    changes = []
    for group in parameters.values():
        old = group[0].array
        if (values := contents.pop(id(old), None)) is not None:  # Once for each buffer.
            array = type(old)(values)
            changes.append((group, array))
            if derivatives.grad_enabled(old):
                derivatives.enable_grad(array)
    for grid, enlarged in grids:
        grid._enlarged = enlarged
    for group, array in changes:
        for place in group:
            place.assign(array)


def _converted(what: str, values: NDArray, like: NDArray) -> NDArray:
    # Once packed, a vector and a matrix of one column are the same.
    if values.shape != like.shape and {values.shape, like.shape} != {(like.size,), (like.size, 1)}:
        raise ValueError(f"{what} has the shape {values.shape}, but the module needs {like.shape}")
    with np.errstate(over="ignore"):
        converted = values.astype(like.dtype)
    if (np.isfinite(values) & ~np.isfinite(converted)).any():
        raise ValueError(f"{what} is too large for {like.dtype}. Allocate a wider module")
    return converted.reshape(like.shape)


def _read(
    path: str | os.PathLike[str], names: Collection[str]
) -> tuple[dict[str, NDArray], dict[str, str]]:
    """The tensors of a file that holds these names and no others."""
    import safetensors

    Path(path).open("rb").close()  # For Python's own errors, which name the file.
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            metadata = file.metadata() or {}
            version = metadata.get(VERSION_KEY)
            if version not in (None, *map(str, range(1, VERSION + 1))):
                raise ValueError(
                    f"{path} has format version {version}, but this jitcore reads up to version "
                    f"{VERSION}. Upgrade jitcore"
                )
            stored = _matched(path, list(file.keys()), names, foreign=version is None)
            return {name: _tensor(path, file, key) for name, key in stored.items()}, metadata
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from None


def _tensor(path: str | os.PathLike[str], file: Any, key: str) -> NDArray:
    if (kind := file.get_slice(key).get_dtype()) not in ("F16", "F32", "F64"):
        raise ValueError(f"{key!r} in {path} is {kind}, but only F16, F32 and F64 can be loaded")
    return file.get_tensor(key)  # type: ignore[no-any-return]


def _as_in_pytorch(name: str) -> str:
    parts = (part for part in name.split(".") if part != "layers")
    return ".".join("weight" if part == "weights" else part for part in parts)


def _matched(
    path: str | os.PathLike[str], keys: list[str], names: Collection[str], foreign: bool
) -> dict[str, str]:
    """The key in the file of each parameter."""
    spellings = {_as_in_pytorch(key): key for key in keys} if foreign else {}
    found = {n: n if n in keys else spellings.get(_as_in_pytorch(n), n) for n in names}
    missing = [name for name, key in found.items() if key not in keys]
    extra = [key for key in keys if key not in found.values()]
    faults = [f"it lacks {missing}"] if missing else []
    faults += [f"it has the extra {extra}"] if extra else []
    if faults:
        raise ValueError(f"{path} does not fit the module: {' and '.join(faults)}")
    return found
