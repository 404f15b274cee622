"""Checkpoints: all that training needs to resume, in one safetensors file without a pickle."""

from __future__ import annotations

import collections
import functools
import json
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitcore import trees
from jitcore.array.base import ArrayBase, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.kinds import ScalarBase
from jitcore.array.nested.vectors import ArrayX
from jitcore.array.tensor import Tensor
from jitcore.coop import MatrixView
from jitcore.ir.dtypes import NDArray, from_numpy
from jitcore.opt import binding
from jitcore.opt.averaging import EMA
from jitcore.opt.optimizer import Optimizer
from jitcore.opt.parameter import Parameter, precise
from jitcore.opt.scaler import GradScaler
from jitcore.opt.schedules import Schedule
from jitcore.opt.state import Rate
from jitcore.parameters import files, links, naming, storage
from jitcore.parameters.files import PARTS_KEY, VERSION_KEY, Contents, FilePath
from jitcore.parameters.naming import Network
from jitcore.parameters.storage import Change
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32
from jitcore.textures.texture import Texture
from jitcore.trees import Place, evaluation


class _Stored(NamedTuple):
    """One part of a checkpoint."""

    tensors: dict[str, NDArray]
    notes: Any = None  # As JSON.


class _Kind(NamedTuple):
    """How to store one kind of part, and to check and prepare its return. See `storage.Change`."""

    matches: Callable[[object], bool]
    write: Callable[..., _Stored]
    read: Callable[[Place, _Stored, str], list[Change]]


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a string, None, or a container of such."""
    if type(value) in _CONTAINERS.values():
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    is_number = isinstance(value, np.integer | np.floating | np.bool_)
    return is_number or value is None or type(value) in (bool, int, float, str)


def _tagged(value: Any) -> object:
    """A value for JSON, with each container but a list as `{its type: its items}`."""
    if type(value) not in _CONTAINERS.values():
        return value
    items = [_tagged(x) for x in (value.items() if type(value) is dict else value)]
    return items if type(value) is list else {type(value).__name__: items}


def _untagged(note: object) -> Any:
    if isinstance(note, dict):
        ((name, items),) = note.items()
        return _CONTAINERS[name](_untagged(items))
    return list(map(_untagged, note)) if isinstance(note, list) else note


_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, dict, set, collections.deque)}


def _read_value(place: Place, stored: _Stored, source: str) -> list[Change]:
    old, new = place.value, _untagged(stored.notes)
    if type(old) is type(new) and hasattr(old, "clear"):
        return [old.clear, functools.partial(getattr(old, "extend", None) or old.update, new)]
    return [functools.partial(links.Link.at(place).set, new)]


def _array_of(item: object) -> Any:
    if isinstance(item, Texture | MatrixView):
        return item.tensor() if isinstance(item, Texture) else item.buffer
    return item


def _read_array(place: Place, stored: _Stored, source: str) -> list[Change]:
    """An array keeps its type, and takes the width that it had."""
    old = _array_of(place.value)
    shape = None if old is place.value else old.shape
    new = storage.upload(old, storage.converted(source, stored.tensors["values"], old, shape))
    if isinstance(old, np.ndarray | ScalarBase):
        is_writable = isinstance(old, ScalarBase) or old.flags.writeable
        if is_writable and np.asarray(old).shape == new.shape:
            return [functools.partial(old.__setitem__, ..., new)]
        return [functools.partial(links.Link.at(place).set, new)]
    return [functools.partial(old._assign, links.as_leaf(new) if links.is_leaf(old) else new)]


def _write_generator(generator: Generator | PCG32) -> _Stored:
    parts = storage.generator_parts(generator).items()
    return _Stored({name: storage.download_part(generator, part) for name, part in parts})


def _read_generator(place: Place, stored: _Stored, source: str) -> list[Change]:
    parts = storage.generator_parts(place.value).items()
    return [
        storage.change_to_part(place.value, part, stored.tensors[n], source) for n, part in parts
    ]


def _read_numpy_generator(place: Place, stored: _Stored, source: str) -> list[Change]:
    type(bits := place.value.bit_generator)().state = stored.notes  # Raises if it does not fit.
    return [functools.partial(setattr, bits, "state", stored.notes)]


def _settings(item: object) -> dict[str, object]:
    return {name: _tagged(x) for name, x in vars(item).items() if name[0] != "_" and _is_plain(x)}


def _write_scaler(scaler: GradScaler) -> _Stored:
    state = {"scale_factor": float(scaler.scale_factor), "_streak": int(scaler._streak)}
    return _Stored(
        {}, {name: x for name, x in (_settings(scaler) | state).items() if name != "debug"}
    )


def _read_scaler(place: Place, stored: _Stored, source: str) -> list[Change]:
    scaler, state = place.value, dict(stored.notes)
    twin = GradScaler(state.pop("scale_factor"), debug=scaler.debug)
    vars(twin).update({name: type(vars(twin)[name])(value) for name, value in state.items()})
    if isinstance(scaler.scale_factor, ArrayBase):
        twin._applied = twin._factor(scaler.scale_factor)
    return [functools.partial(vars(scaler).update, twin.__getstate__())]


def _write_optimizer(opt: Optimizer) -> _Stored:
    arrays: dict[str, ArrayBase] = {}

    def rate(name: str, given: Rate | None) -> object:
        if given is not None and given.schedule:
            return {"schedule": given.schedule, "count": float(given.count)}
        if given is None or given.is_number:
            return given and float(given.value)
        arrays[name] = given.value
        return "tensor" if isinstance(given.value, Tensor) else "elements"

    binding.follow_packing(opt)
    notes = {
        "rule": type(opt).__name__,
        "settings": _settings(opt),
        "rate": rate("rate", opt._rate),
    }
    notes["parameters"] = parameters = {}
    for key in opt:
        each = opt._current(key)
        state = {"value": each.value, "master": each.master, **each.moments, **each.clocks}
        arrays |= {f"{key}/{name}": array for name, array in state.items() if array is not None}
        own = rate(f"{key}/rate", each.rate)
        parameters[key] = {"rate": own, "moments": [*each.moments], "clocks": [*each.clocks]}
    return _Stored({name: storage.download(array) for name, array in arrays.items()}, notes)


def _read_optimizer(place: Place, stored: _Stored, source: str) -> list[Change]:
    opt, (tensors, notes) = place.value, stored
    binding.follow_packing(opt)
    if notes["rule"] != type(opt).__name__:
        raise ValueError(f"{source} is the state of {notes['rule']}, not of {type(opt).__name__}")
    if set(notes["parameters"]) != set(opt):
        raise ValueError(f"{source} has the parameters {[*notes['parameters']]}, not {[*opt]}")
    changes: list[Change] = []
    like = None
    for key, own in notes["parameters"].items():
        old = opt._current(key)
        like = _value(f"{key!r} in {source}", old, tensors[f"{key}/value"])
        new = _parameter(key, like, _Stored(tensors, own), source)
        changes.append(functools.partial(_take_over, old, new))
    settings = {n: _untagged(x) for n, x in notes["settings"].items() if n in _settings(opt)}
    rate = _rate(notes["rate"], tensors.get("rate"), like)
    return [*changes, functools.partial(vars(opt).update, settings, _rate=rate)]


def _array(values: NDArray, like: ArrayBase, *, is_tensor: bool = False) -> ArrayBase:
    """A tensor, or an array in the form that `elements` gives."""
    kind = Tensor if is_tensor else FlatArray if values.ndim < 2 else ArrayX
    make: type[ArrayBase] = array_type(kind, from_numpy(values.dtype), like._backend)
    return make(values)


def _rate(note: Any, values: Any, like: Any) -> Rate | None:
    if note is None:
        return None
    if isinstance(note, dict):
        pieces, final = note["schedule"]
        rate = Rate.of(Schedule(tuple(map(tuple, pieces)), final), note["count"])
    else:
        is_array = isinstance(note, str)
        rate = Rate.of(_array(values, like, is_tensor=note == "tensor") if is_array else note)
    if like is not None:
        rate.store(like)
    return rate


def _parameter(key: str, value: ArrayBase, stored: _Stored, source: str) -> Parameter:
    (tensors, notes), wide = stored, precise(value, None)

    def state(name: str, shape: tuple[int, ...] = wide.shape) -> ArrayBase:
        what = f"{key}/{name}"
        return _array(storage.converted(f"{what!r} in {source}", tensors[what], wide, shape), wide)

    parameter = Parameter(
        value,
        state("master") if f"{key}/master" in tensors else None,
        {name: state(name) for name in notes["moments"]},
        {name: state(name, (1,)) for name in notes["clocks"]},
        _rate(notes["rate"], tensors.get(f"{key}/rate"), value),
    )
    evaluation.make_opaque(parameter)
    return parameter


def _value(what: str, old: Parameter, values: NDArray) -> ArrayBase:
    """A parameter takes the shape that it had, unless that is for a module to say."""
    shape = old.value.shape if old.links else None
    if old.links and old.links[0].key == "data" and hasattr(old.links[0].owner, "_layout"):
        shape = (old.links[0].owner._layout(values.size).n_params,)
    value: ArrayBase = storage.upload(old.value, storage.converted(what, values, old.value, shape))
    return value


def _take_over(old: Parameter, new: Parameter) -> None:
    old.master, old.moments, old.clocks, old.rate = new.master, new.moments, new.clocks, new.rate
    old.track(new.value)


def _write_average(average: EMA[Any]) -> _Stored:
    arrays = {f"{key}/{i}": x for key, pair in average.means.items() for i, x in enumerate(pair)}
    return _Stored({name: storage.download(x) for name, x in arrays.items()}, [*average.means])


def _read_average(place: Place, stored: _Stored, source: str) -> list[Change]:
    average = place.value
    if set(stored.notes) != set(average.means):
        raise ValueError(f"{source} has the parameters {stored.notes}, not {[*average.means]}")
    means = {
        key: tuple(_array(stored.tensors[f"{key}/{i}"], mean) for i in range(2))
        for key, (mean, _) in average.means.items()
    }
    evaluation.make_opaque(means)
    return [functools.partial(setattr, average, "means", means)]


def _write_module(module: Network) -> _Stored:
    naming.require_weights("save_checkpoint", module)
    return _Stored(*storage.contents_of(module))


def _of(*classes: type) -> Callable[[object], bool]:
    return lambda item: isinstance(item, classes)


# In the order in which they are loaded.
_KINDS = {
    "value": _Kind(_is_plain, lambda value: _Stored({}, _tagged(value)), _read_value),
    "array": _Kind(
        _of(ArrayBase, ScalarBase, np.ndarray, Texture, MatrixView),
        lambda item: _Stored({"values": storage.download(_array_of(item))}),
        _read_array,
    ),
    "module": _Kind(
        naming.is_module,
        _write_module,
        lambda place, stored, source: storage.changes_to(place.value, Contents(*stored), source),
    ),
    "optimizer": _Kind(_of(Optimizer), _write_optimizer, _read_optimizer),
    "average": _Kind(_of(EMA), _write_average, _read_average),
    "scaler": _Kind(_of(GradScaler), _write_scaler, _read_scaler),
    "generator": _Kind(_of(Generator), _write_generator, _read_generator),
    "pcg32": _Kind(_of(PCG32), _write_generator, _read_generator),
    "numpy_generator": _Kind(
        _of(np.random.Generator),
        lambda rng: _Stored({}, rng.bit_generator.state),
        _read_numpy_generator,
    ),
}


def _kind(item: object) -> str | None:
    return next((name for name, kind in _KINDS.items() if kind.matches(item)), None)


def _parts(state: dict[str, object]) -> Iterator[tuple[str, str, Place]]:
    """The name, the kind and the place of each part, in containers and objects too."""

    def is_open(place: Place) -> bool:
        return _kind(place.value) is None and trees.is_data(place) and not _is_foreign(place.value)

    for place in trees.walk(state, is_open):
        name = ".".join(map(str, place.path))
        if (kind := _kind(place.value)) is not None:
            yield name, kind, place
            for inner in naming.contents(place.value, hidden=True) if kind == "module" else ():
                own = _kind(inner.value) or ""
                if own in ("optimizer", "scaler", "numpy_generator") or _is_counter(inner):
                    yield ".".join(map(str, (name, *inner.path))), own, inner
        elif not is_open(place) and (len(place.path) == 1 or _is_foreign(place.value)):
            raise TypeError(
                f"a checkpoint cannot hold {name!r}, a {type(place.value).__name__}. Pass modules, "
                "optimizers, scalers, generators, arrays, numbers, strings, or containers of these"
            )


def _is_counter(place: Place) -> bool:
    """Whether it is a number in a module of the user's, which training may have changed."""
    is_own = naming.is_module(place.owner) and not trees.origins.is_inert(place.owner.__module__)
    return is_own and isinstance(place.value, int | float) and _is_plain(place.value)


def _is_foreign(item: object) -> bool:
    """Whether it is an object of another library, whose attributes may not be its state."""
    module = type(item).__module__
    is_other = trees.origins.is_library(module) and not trees.origins.is_inert(module)
    return (is_other and not trees.holds_arrays(item)) or isinstance(item, _OPAQUE)


_OPAQUE = set, frozenset, random.Random, np.random.RandomState


def save_checkpoint(path: FilePath, /, **state: object) -> None:
    """Write everything that training needs to resume to one safetensors file, atomically.

    Each keyword names a module, an optimizer, a scaler, a generator, an array, a plain value such
    as a step count, or a container or an object of these. Gradients are not stored.
    """
    tensors, notes = dict[str, NDArray](), {}
    for name, kind, place in _parts(state):
        stored = _KINDS[kind].write(place.value)
        tensors |= {f"{name}/{key}": values for key, values in stored.tensors.items()}
        if name in notes:
            raise ValueError(f"save_checkpoint: two parts are both called {name!r}")
        notes[name] = {"kind": kind, "tensors": [*stored.tensors], "notes": stored.notes}
    text = json.dumps(notes, default=lambda numbers: numbers.tolist())
    files.write(path, Contents(tensors, {VERSION_KEY: str(files.VERSION), PARTS_KEY: text}))


def load_checkpoint(path: FilePath, /, **state: object) -> dict[str, Any]:
    """Return these objects to the state that `save_checkpoint` stored under their names.

    The result has them by name, along with the plain values of the file. If anything does not fit,
    `ValueError` is raised and nothing changes.
    """
    tensors, metadata = files.read(path)
    if PARTS_KEY not in metadata:
        raise ValueError(f"{path} is no checkpoint. To read the weights alone, call net.load(path)")
    parts = sorted(_parts(state), key=lambda part: list(_KINDS).index(part[1]))
    changes: list[Change] = []
    try:
        notes = json.loads(metadata[PARTS_KEY])
        _require_same(path, {name: kind for name, kind, _ in parts}, notes, state)
        for name, kind, place in parts:
            own = {key: tensors[f"{name}/{key}"] for key in notes[name]["tensors"]}
            stored = _Stored(own, notes[name]["notes"])
            changes += _KINDS[kind].read(place, stored, f"{name!r} of {path}")
        values = (n for n, x in notes.items() if x["kind"] == "value" and "." not in n)
        plain = {name: _untagged(notes[name]["notes"]) for name in values}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is a damaged checkpoint: {error!r}") from error
    for change in changes:
        change()
    return plain | state


def _require_same(
    path: FilePath,
    kinds: dict[str, str],
    notes: Mapping[str, Mapping[str, object]],
    given: dict[str, object],
) -> None:
    stored = {name: x["kind"] for name, x in notes.items() if name.partition(".")[0] in given}
    faults = [
        f"it has no {kind} {name!r}" for name, kind in kinds.items() if stored.get(name) != kind
    ]
    faults += [
        f"it has the extra {kind} {name!r}"
        for name, kind in stored.items()
        if kinds.get(name) != kind
    ]
    if faults:
        raise ValueError(f"{path} does not fit: {', and '.join(faults)}. It holds {list(notes)}")
