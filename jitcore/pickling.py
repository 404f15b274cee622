"""What pickles hold: calls of `restore`, which reads every version of the form ever written.

docs/interop.md lists the forms. A change to one takes a new version, and keeps the old reader.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jitcore import nn, opt
from jitcore.algebra import algebras, matrices
from jitcore.array import derivatives
from jitcore.array.base import Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested import vectors
from jitcore.array.nested.components import Components
from jitcore.array.protocols import implements
from jitcore.array.tensor import Tensor
from jitcore.backends.devices import has_backend
from jitcore.backends.interface import JitBackend
from jitcore.coop import CoopVec, MatrixView
from jitcore.ir.dtypes import LABELLED
from jitcore.opt import binding
from jitcore.opt.parameter import Parameter
from jitcore.opt.state import Rate
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32
from jitcore.random.philox import Philox4x32
from jitcore.textures import texture
from jitcore.trees import evaluation

VERSION = 2
Fields = dict[str, Any]

_KINDS: dict[str, type[Typed]] = {
    "Flat": FlatArray, "Tensor": Tensor, "CoopVec": CoopVec, "PCG32": PCG32,
    "ArrayX": vectors.ArrayX, "Philox4x32": Philox4x32,
    "Complex2": algebras.Complex2, "Quaternion4": algebras.Quaternion4,
    "Texture1": texture.Texture1, "Texture2": texture.Texture2, "Texture3": texture.Texture3,
    **{kind._stem: kind for kind in (*vectors.SIZED.values(), *matrices.SIZED_MATRICES.values())},
}  # fmt: skip
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}
_CLASSES: dict[object, type] = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("nn", nn), ("opt", opt))
    for name in module.__all__
    if isinstance(getattr(module, name), type)
}
_CLASS_NAMES = {cls: name for name, cls in _CLASSES.items()}
_BACKENDS = {backend.name.lower(): backend for backend in JitBackend}
_VIEW = "buffer", "shape", "layout", "offset", "stride", "size", "transpose"

# Private attributes, by the fields that hold them.
_PRIVATE: dict[type, dict[str, str]] = {
    nn.HashGridEncoding: {"settings": "_settings", "enlarged": "_enlarged"},
    opt.Optimizer: {"rate": "_rate", "parameters": "_parameters"},
    opt.GradScaler: {"streak": "_streak", "applied": "_applied"},
}


class _TypeName(NamedTuple):
    """Stands in for an array type, which pickle would store by a path."""

    cls: type[Typed]

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (VERSION, "type", _type_fields(self.cls))


def _type_fields(x: Typed | type[Typed]) -> Fields:
    kind, backend = _KIND_NAMES[x._kind], x._backend.name.lower()
    return {"kind": kind, "dtype": x._dtype.label, "backend": backend}


def _type(fields: Fields) -> Any:
    backend = _BACKENDS[fields["backend"]]
    dtype = LABELLED[fields["dtype"]]
    kind = _KINDS[fields["kind"]]
    return array_type(kind, dtype, backend if has_backend(backend) else JitBackend.LLVM)


def _values(x: FlatArray | Tensor) -> Fields:
    return _type_fields(x) | {"values": x.numpy()}


def _from_values(fields: Fields) -> object:
    return _type(fields)(fields["values"])


def _components(x: Components | CoopVec) -> Fields:
    evaluation.eval(x)
    return _type_fields(x) | {"components": list(x)}


def _from_components(fields: Fields) -> object:
    cls, parts = _type(fields), fields["components"]
    return CoopVec(*parts) if cls._kind is CoopVec else cls._join(parts, len(parts))


def _texture(x: texture.Texture) -> Fields:
    (tensor,), (accel, filtering, wrap, writable, srgb) = x._split()
    modes = {"filter": filtering.name, "wrap": wrap.name, "use_accel": accel, "writable": writable}
    return _type_fields(x) | {"tensor": tensor, "srgb": srgb} | modes


def _from_texture(fields: Fields) -> object:
    modes = texture.FilterMode[fields["filter"]], texture.WrapMode[fields["wrap"]]
    extra = fields["use_accel"], *modes, fields["writable"], fields.get("srgb", False)
    return _type(fields)._join([fields["tensor"]], extra)


def _from_pcg(fields: Fields) -> object:
    generator = object.__new__(_type(fields))
    generator.state, generator.inc = fields["state"], fields["inc"]
    return generator


def _from_philox(fields: Fields) -> object:
    result = _type(fields)(0, iterations=fields["iterations"])
    result.seed, result.counter = fields["seed"], fields["counter"]
    return result


def _from_generator(fields: Fields) -> Generator:
    seed, counter = fields["seed"], fields["counter"]
    if not isinstance(seed, int):
        return Generator._join((seed, counter), None)
    generator = Generator(seed)
    generator._counter = counter
    return generator


def _private(cls: type) -> dict[str, str]:
    return next((names for base, names in _PRIVATE.items() if issubclass(cls, base)), {})


def _object(x: object) -> Fields:
    fields, state = {"class": _CLASS_NAMES.get(type(x), type(x))}, x.__getstate__() or {}
    if isinstance(state, dict):
        state = {
            name: _TypeName(value) if isinstance(value, type) and hasattr(value, "_kind") else value
            for name, value in state.items()
        }
        fields |= {key: state.pop(name) for key, name in _private(type(x)).items() if name in state}
    return fields | {"attributes": state}


def _from_object(fields: Fields) -> object:
    cls: Any = _CLASSES.get(fields["class"], fields["class"])
    state = fields["attributes"]
    if private := {name: fields[key] for key, name in _private(cls).items() if key in fields}:
        state = state | private
    x = object.__new__(cls)
    getattr(x, "__setstate__", vars(x).update)(state)
    if isinstance(x, nn.Module):
        binding.rejoin_module(x)
    elif isinstance(x, opt.Optimizer):
        binding.rejoin_optimizer(x)
    return x


def _rate(x: Rate) -> Fields:
    return _attributes("value", "is_number", "count")(x) | {"schedule": tuple(x.schedule or ())}


def _from_rate(fields: Fields) -> Rate:
    evaluation.make_opaque(fields["value"], count := fields.get("count"))
    schedule = opt.Schedule(*fields["schedule"]) if fields.get("schedule") else None
    return Rate(fields["value"], fields["is_number"], schedule, count)


def _from_parameter(fields: Fields) -> Parameter:
    parameter = Parameter(**fields)
    # The array itself, since a module that was stored along with it may hold it too.
    derivatives.disable_grad(parameter.value)
    evaluation.make_opaque(parameter)
    parameter.track(parameter.value)
    return parameter


class _Form(NamedTuple):
    classes: tuple[type, ...]
    write: Callable[..., Fields]
    read: Callable[[Fields], object]


def _attributes(*names: str) -> Callable[[object], Fields]:
    return lambda x: {name.lstrip("_"): getattr(x, name) for name in names}


_FORMS = {
    "type": _Form((), _type_fields, _type),
    "values": _Form((FlatArray, Tensor), _values, _from_values),
    "components": _Form((Components, CoopVec), _components, _from_components),
    "texture": _Form((texture.Texture,), _texture, _from_texture),
    "pcg32": _Form((PCG32,), lambda x: _type_fields(x) | _attributes("state", "inc")(x), _from_pcg),
    "philox": _Form((Philox4x32,), lambda x: _type_fields(x) | vars(x), _from_philox),
    "generator": _Form((Generator,), _attributes("_seed", "_counter"), _from_generator),
    "view": _Form(
        (MatrixView,),
        _attributes(*_VIEW, "_step"),
        lambda fields: MatrixView(*(fields[name] for name in (*_VIEW, "step"))),
    ),
    "object": _Form((nn.Module, opt.Optimizer, opt.GradScaler), _object, _from_object),
    "rate": _Form((Rate,), _rate, _from_rate),
    "parameter": _Form(
        (Parameter,), _attributes("value", "master", "moments", "clocks", "rate"), _from_parameter
    ),
}


def restore(version: int, form: str, fields: Fields) -> object:
    """The object that a pickle describes. Pickles name this function, so it never moves."""
    if version > VERSION or form not in _FORMS:
        raise ValueError(
            f"this pickle holds a {form!r} of version {version}, but this jitcore reads "
            f"{', '.join(_FORMS)} up to version {VERSION}. Upgrade jitcore"
        )
    return _FORMS[form].read(fields)


@implements("__reduce__")
def _reduce(x: object) -> tuple[object, ...]:
    form = next(name for name, form in _FORMS.items() if isinstance(x, form.classes))
    return restore, (VERSION, form, _FORMS[form].write(x))


@implements("Module.__deepcopy__")
def _copy_of_module(module: nn.Module, memo: dict[int, object]) -> object:
    """Like a pickled module, the copy has no derivatives that would go to the original."""
    result = _from_object(copy.deepcopy(_object(module), memo))
    derivatives.disable_grad(result)
    binding.rejoin_module(cast(nn.Module, result))
    return result
