"""The arrays of `jitcore.scalar`: values on the host, which have no lanes.

They compute nothing themselves. `compute_with` turns them into ordinary arrays and calls the
ordinary function: on the back end of the other operands, or if there are none, on the reference
back end, whose results it turns back into values.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import numpy.typing as npt

from jitcore import trees
from jitcore.array import derivatives, elements, host, text
from jitcore.array.base import ArrayBase, VarState, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.indexing.layout import checked_axes
from jitcore.array.kinds import Rank, ScalarBase, is_concrete_type, is_subtype, is_tensor
from jitcore.array.nested.vectors import SIZED, ArrayX, Nested
from jitcore.array.tensor import Tensor, first_array
from jitcore.autodiff import calls, tape
from jitcore.backends.interface import JitBackend
from jitcore.ir import semantics
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.operators import BINARY
from jitcore.runtime import commands, scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import JitFlag, Setting, scoped_set_flag
from jitcore.tracing.graph import behind
from jitcore.tracing.node import LITERAL, LOAD, Node

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
HOST = JitBackend.Reference


class ScalarArray(ScalarBase):
    """A vector, a matrix or a tensor of numbers on the host.

    Its elements are Python numbers. Beside an array of any back end it is the same in every lane.
    """

    __slots__ = ("_nesting", "_values")
    __array_priority__ = 100  # `ndarray + array` is ours to compute.

    _values: NDArray  # Without an axis of lanes. A component is a view.
    _nesting: int  # How many symbolic bodies were open when its values were made.
    _traced: ClassVar[Any]  # The type of the same name on the back end `HOST`.

    def __init__(self, *args: object, **keywords: object) -> None:
        kind, source = self._traced, args[0] if len(args) == 1 else args
        if kind._kind is ArrayX:
            source = [source] if isinstance(source, int | float) else source
            values = _on_host(kind._part_type(), (_entries(source),), keywords)
        elif issubclass(kind, Tensor):
            values = _on_host(kind, args, keywords)
        else:
            values = _on_host(kind, (_entries(source) if args else 0,), keywords)
        self._hold(values)

    def _hold(self, values: NDArray, owner: ScalarArray | None = None) -> Self:
        nesting = len(regions.stack.frames) if owner is None else owner._nesting
        object.__setattr__(self, "_values", values)
        object.__setattr__(self, "_nesting", nesting)
        return self

    @classmethod
    def _of(cls, values: NDArray, owner: ScalarArray | None = None) -> Self:
        """An array that takes these values over, or shares them with their `owner`."""
        return object.__new__(cls)._hold(values, owner)

    def _write(self, key: Any, values: NDArray) -> None:
        if len(regions.stack.frames) > self._nesting:
            raise changed_once(self)
        self._values[key] = values

    def _on(self, backend: JitBackend, as_tensor: bool = False) -> ArrayBase:
        kind = _traced_type(type(self), backend, as_tensor)
        return kind(self._values if is_tensor(kind) else self._values.tolist())

    def _zeros(self) -> Self:
        return self._of(np.zeros_like(self._values))

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._values.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._values.ndim

    @property
    def state(self) -> VarState:
        """`VarState.Invalid`, since no trace holds it."""
        return VarState.Invalid

    def numpy(self) -> NDArray:
        """A copy as a NumPy array."""
        if self._traced._rank is Rank.COMPLEX:
            return cast(NDArray, compute_with(self._traced.numpy, self).reshape(()))
        return self._values.copy()

    def memview(self) -> memoryview:
        """A `memoryview` of a copy."""
        return self.numpy().data

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.numpy().item()

    to_numpy, torch, jax = numpy, ArrayBase.torch, ArrayBase.jax

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values.__dlpack_device__()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: object) -> Any:
        key, is_sized = _subscript(key), self._traced._kind not in (ArrayX, Tensor)
        if _is_mask(key) and (is_sized or isinstance(key, bool)):  # As in `v[mask] += w`.
            return self._of(self._values.copy())
        found = self._values[key]
        if is_tensor(self._traced):
            return self._of(np.array(found))
        if not found.ndim:
            return found.item()
        sized = SIZED.get(found.shape) if is_sized else None
        kind: type[ArrayBase] = sized or (ArrayX if found.ndim == 1 else Tensor)
        result = scalar_type(kind, self._traced._dtype)
        return result._of(found, self) if type(key) is int else result._of(found.copy())

    def _assignable(self, value: object) -> NDArray:
        """What to assign, as elements of this type. A single lane is no axis."""
        if derivatives.grad_enabled(value):
            raise TypeError(
                f"a scalar {type(self).__name__} would lose this derivative. Pass jitcore.detach(x)"
            )
        values = host.as_values(value, self._traced._dtype)
        has_lanes = isinstance(value, FlatArray | Nested) and values.shape[-1] == 1
        return values[..., 0] if has_lanes else values

    def __setitem__(self, key: object, value: object) -> None:
        key, values = _subscript(key), self._assignable(value)
        self._write(key, values[key] if _is_mask(key) and values.shape == self.shape else values)

    def __getattr__(self, name: str) -> Any:
        letters = getattr(self._traced, "_letters", "")
        if len(name) == 1 and name in letters and letters.index(name) < len(self):
            return self[letters.index(name)]
        if name == "array" and is_tensor(self._traced):
            return scalar_type(ArrayX, self._traced._dtype)._of(self._values.reshape(-1), self)
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return compute_with(getattr, self, name, as_tensors=False)

    def __setattr__(self, name: str, value: object) -> None:
        def assigned(array: object, value: object) -> object:
            setattr(array, name, value)
            return array

        if _backend_among((value,)) is not None:
            value = self._assignable(value)
        self._write(..., compute_with(assigned, self, value)._values)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._values,)

    def __bool__(self) -> bool:
        return bool(self._values)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        values = self.numpy()
        return text.table([values.reshape(-1).item], values.shape, (), text.LIMIT, spec)

    def __repr__(self) -> str:
        return format(self)


def changed_once(value: object) -> RuntimeError:
    return RuntimeError(
        f"a scalar {type(value).__name__} from outside a symbolic loop or branch would change only "
        "once, and for all lanes. Use the type of a back end"
    )


def _entries(source: object) -> object:
    """The lanes of a flat array are its entries here."""
    return list(source) if isinstance(source, FlatArray) else source


def _subscript(key: object) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_subscript, key))
    return key.numpy() if isinstance(key, ScalarArray | ArrayBase) else key


def _is_mask(key: object) -> bool:
    return isinstance(key, bool) or (isinstance(key, np.ndarray) and key.dtype == bool)


def _operator(name: str) -> Callable[..., object]:
    plain = name if hasattr(operator, name) else name.replace("r", "", 1)
    operate, order = getattr(operator, plain), 1 if plain == name else -1
    return lambda *operands: compute_with(operate, *operands[::order])


def _in_place(name: str) -> Callable[[ScalarArray, object], object]:
    def update(self: ScalarArray, other: object) -> object:
        result = getattr(self, name)(other)
        if type(result) is not type(self) or result.shape != self.shape:
            return result
        self._write(..., result._values)
        return self

    return update


for _name in *BINARY, "__matmul__", "__rmatmul__", "__neg__", "__pos__", "__abs__", "__invert__":
    setattr(ScalarArray, _name, _operator(_name))
    if hasattr(operator, _updating := _name.replace("__", "__i", 1)):
        setattr(ScalarArray, _updating, _in_place(_name))


_Scalar = ScalarArray | type[ScalarArray]
_types: dict[type[ArrayBase], type[ScalarArray]] = {}


def scalar_type(kind: type[ArrayBase], dtype: VarType) -> type[ScalarArray]:
    """The type for a kind of nested array or for tensors. There is one for each pair."""
    if (traced := array_type(kind, dtype, HOST)) not in _types:
        members = {"_traced": traced, "__module__": "jitcore.scalar", "__slots__": ()}
        members["__doc__"] = ScalarArray.__doc__
        _types.setdefault(traced, type(traced.__name__, (ScalarArray,), members))
    return _types[traced]


def _traced_type(
    scalar: type[ScalarArray], backend: JitBackend, as_tensor: bool
) -> type[ArrayBase]:
    return array_type(Tensor if as_tensor else scalar._traced._kind, scalar._traced._dtype, backend)


def _are_scalar(values: Sequence[object]) -> list[_Scalar]:
    """The scalar arrays and their types among some values, and in the lists among those."""
    found: list[_Scalar] = []
    for x in values:
        if isinstance(x, ScalarArray) or (type(x) is type and issubclass(x, ScalarArray)):
            found.append(x)
        elif type(x) is list or type(x) is tuple:
            found += _are_scalar(x)
    return found


def converted(value: Any, backend: JitBackend, as_tensors: bool = False) -> Any:
    """Ordinary arrays and types in place of the scalar ones in a value, or in lists."""
    if isinstance(value, ScalarArray):
        return value._on(backend, as_tensors)
    if is_subtype(value, ScalarArray):
        return _traced_type(value, backend, as_tensors)
    if type(value) is list or type(value) is tuple:
        return type(value)(converted(x, backend, as_tensors) for x in value)
    return value


def _read(node: Node) -> NDArray:
    """The values of a node. Element-wise work takes no kernel."""
    if node.op is LITERAL:
        return node.dtype.from_bits(node.attr).repeat(node.width)
    nodes, known = behind([node]), dict[Node, NDArray]()
    if not all(x.op in (LITERAL, LOAD) or (x.op.elementwise and not x.length) for x in nodes):
        return scheduler.read(node)
    for x in nodes:
        if x.args:
            values = semantics.compute(x.op, x.dtype, *map(known.__getitem__, x.args))
            known[x] = np.broadcast_to(values, x.width)
        else:
            known[x] = scheduler.read(x)
    return known[node].copy()


def _values_of(array: ArrayBase) -> NDArray:
    if isinstance(array, Tensor):
        return _values_of(array.array).reshape(array.shape)
    if isinstance(array, FlatArray):
        return _read(array._node)
    leaves = cast(Nested, array)._leaves()
    if any(len(leaf) != 1 for leaf in leaves):
        raise TypeError(f"a scalar {type(array).__name__} has no lanes, got {array.shape[-1]}")
    return np.array(list(map(_values_of, leaves)), array._dtype.numpy).reshape(array.shape[:-1])


def as_scalar_array(array: ArrayBase, vectors: Sequence[_Scalar] = ()) -> object:
    """The values of an array. A tensor is a vector again, if such `vectors` became tensors."""
    values, kind = _values_of(array), array._kind
    if kind is FlatArray or (kind is Tensor and vectors):
        if values.shape == ((1,) if kind is FlatArray else ()):
            return values.item()
        alike = [x._traced for x in vectors if x._traced._sizes() == values.shape]
        if alike or values.ndim == 1:
            kind = alike[0]._as(array._dtype)._kind if alike else ArrayX
    return scalar_type(kind, array._dtype)._of(values)


def apart(work: Callable[[], T]) -> T:
    """Do something unseen by the control flow, the recording and the history that are open."""
    with (
        calls.isolated(tape.state.visibility),
        Setting(commands.current, "listener", None),
        scoped_set_flag(JitFlag.KernelHistory, False),
    ):
        result = work()
    if regions.is_symbolic():  # The new arrays belong to this body.
        trees.map_tree(lambda x: x._hold(x._values), result, ScalarArray)
    return result


def _on_host(kind: type[ArrayBase], args: Sequence[object], keywords: dict[str, object]) -> NDArray:
    def make() -> NDArray:
        return _values_of(kind(*converted(args, HOST, not issubclass(kind, Nested)), **keywords))

    # A recording has to learn that an array was read back.
    return apart(make) if _backend_among(args) is None else make()


def _backend_among(values: Sequence[object]) -> JitBackend | None:
    for x in values:
        if is_concrete_type(x):
            return cast(type[ArrayBase], x)._backend
    if elements.holds_any(values):
        return cast(ArrayBase, first_array(values))._backend
    return next((x._node.device.backend for x in trees.variables(values)), None)


def compute_with(
    function: Callable[..., object],
    /,
    *args: object,
    as_tensors: bool | None = None,
    **kwargs: object,
) -> Any:
    """Call a function of ordinary arrays with arguments among which some are scalar arrays.

    These become nested arrays of one lane, or with `as_tensors`, tensors of their own shape. By
    default that is so beside a tensor, and for `ArrayX` alone, which may be long.
    """
    given = *args, *kwargs.values()
    scalars, backend = _are_scalar(given), _backend_among(given)
    has_tensors = any(map(is_tensor, (*given, *(x._traced for x in scalars))))
    if as_tensors is None:
        are_long = backend is None and all(x._traced._kind is ArrayX for x in scalars)
        as_tensors = has_tensors or are_long

    def call(backend: JitBackend) -> object:
        operands, values = converted((args, [*kwargs.values()]), backend, as_tensors)
        return function(*operands, **dict(zip(kwargs, values)))

    if backend is not None:
        return call(backend)
    read = functools.partial(as_scalar_array, vectors=scalars * (as_tensors and not has_tensors))
    return apart(lambda: trees.map_tree(read, call(HOST), ArrayBase))


def taking_scalars(function: F, as_tensors: bool | None = None) -> F:
    """Extend a function of ordinary arrays to scalar ones. See `compute_with`."""

    @functools.wraps(function)
    def extended(*args: object, **kwargs: Any) -> object:
        if not _types or not _are_scalar(given := (*args, *kwargs.values())):
            return function(*args, **kwargs)
        if as_tensors and _backend_among(given) is not None:
            return function(*args, **kwargs)  # They are sizes, or host values like any other.
        bound = inspect.signature(function).bind(*args, **kwargs)
        value, axis = bound.arguments.get("value"), bound.arguments.get("axis", ...)
        if not as_tensors and isinstance(value, ScalarArray) and axis is not ...:
            bound.arguments["axis"] = checked_axes(axis, value.ndim)  # The lanes are none of them.
        return compute_with(function, *bound.args, as_tensors=as_tensors, **bound.kwargs)

    return cast(F, extended)
