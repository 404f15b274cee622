"""What all array types share, and how one class serves every element type and back end."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from jitcore.array import derivatives, elements, labels, text
from jitcore.array.elements import Element
from jitcore.array.kinds import Rank, ScalarBase, is_tensor, unshaped
from jitcore.array.promotion import exceeds_half, on_host
from jitcore.array.protocols import Exportable, NumPyOverrides, Pickled
from jitcore.autodiff import primitives, tape
from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.backends.interface import Device, JitBackend
from jitcore.ir.dtypes import NDArray, Symbol, VarType
from jitcore.ir.operators import Operators
from jitcore.ir.ops import Op


class VarState(Symbol):
    """Where an array's value is."""

    Invalid = 0
    Literal = 1  # One number, in no memory.
    Unevaluated = 2
    Evaluated = 3
    Dirty = 4  # A write to it has not run yet.
    Symbolic = 5  # Inside a loop or a branch that is being traced.
    Mixed = 6  # Its components differ.


A = TypeVar("A", bound="Typed")


def _in_place(name: str) -> Callable[[ArrayBase, Operand], Any]:
    return lambda self, other: self._update(name, other)


class Typed(Pickled):
    """A class that has a concrete type for each element type and back end: see `array_type`."""

    __slots__ = ()

    _kind: ClassVar[type[Any]]
    _dtype: ClassVar[VarType]
    _backend: ClassVar[JitBackend]

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        """The name of this kind's concrete type."""
        raise NotImplementedError

    @classmethod
    def _as(cls, dtype: VarType) -> type[Self]:
        """The type of the same kind and back end, with other elements."""
        return array_type(cls._kind, dtype, cls._backend)

    @classmethod
    def _device(cls) -> Device:
        return devices.device(cls._backend)


class ArrayBase(Typed, Operators, NumPyOverrides, Exportable):
    """The base of flat arrays, nested arrays, tensors and cooperative vectors.

    A *kind* of array is a subclass without an element type or a back end. Concrete types, such as
    `Array3f`, are derived from it.
    """

    __slots__ = ()
    __array_priority__ = 100  # `ndarray + array` is ours to compute.

    _rank: ClassVar[Rank]

    if TYPE_CHECKING:  # Every kind has these.

        def __init__(self, *args: object) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __getitem__(self, key: object) -> Any: ...

    def __class_getitem__(cls, parameters: object) -> GenericAlias:
        """For annotations, as in `CoopVec[Float]`."""
        return GenericAlias(cls, parameters)

    def _lift(self, function: Callable[..., ArrayBase], operands: Sequence[object]) -> ArrayBase:
        """Line up the operands, among which `self` ranks highest, and map a function of flat
        arrays and numbers over them."""
        raise NotImplementedError

    def _compute(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        """An op on the operands, among which `self` ranks highest."""
        return self._lift(functools.partial(compute, op), operands)

    def _assign(self, source: Self) -> None:
        """Take the value of another array of the same type."""
        raise NotImplementedError

    def _assign_alike(self, value: object) -> None:
        """Assign a value of the same type, as the setter of a property that gives `self` must."""
        if type(value) is not type(self):
            raise TypeError(f"expected a {type(self).__name__}, got {type(value).__name__}")
        self._assign(value)

    def _astype(self, dtype: VarType) -> Self:
        """A copy with its elements converted."""
        return self._as(dtype)(self)

    def _update(self, name: str, other: Operand) -> ArrayBase:
        """The in-place form of an operator. A result of another type is a new array."""
        result: Self = getattr(operator, name)(self, other)
        if type(result) is not type(self):
            return result
        self._assign(result)
        return self

    def _apply(self, op: Op, *operands: object) -> Self:
        for operand in operands:
            if not isinstance(operand, _OPERANDS):
                if isinstance(operand, ScalarBase):
                    return self._apply(op, *map(self._with_lanes, operands))
                return NotImplemented  # type: ignore[no-any-return]
        return compute(op, *operands)  # type: ignore[no-any-return]

    def _with_lanes(self, value: object) -> object:
        """An array of `jitcore.scalar` as an ordinary one that goes with this. Others stay."""
        return value._on(self._backend, is_tensor(self)) if isinstance(value, ScalarBase) else value

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def real(self) -> Any:
        """The real part: the array itself, unless it is complex or a quaternion."""
        return self

    @real.setter
    def real(self, value: object) -> None:
        self._assign_alike(value)

    @property
    def imag(self) -> Any:
        """The imaginary part: zeros, unless it is complex or a quaternion."""
        return derivatives.detach(self._apply(Op.SELECT, False, self, False))

    @property
    def grad(self) -> Self:
        """The gradient, as `jitcore.grad` gives it. Assigning to it is `jitcore.set_grad`."""
        return derivatives.grad(self)

    @grad.setter
    def grad(self, value: object) -> None:
        derivatives.set_grad(self, value)

    @property
    def label(self) -> str | None:
        """The name that `jitcore.set_label` gave it. Assigning to it does the same."""
        return labels.label_of(self)

    @label.setter
    def label(self, label: str | None) -> None:
        labels.set_label(self, label)

    @property
    def index(self) -> int:
        """The ID in `jitcore.whos`, which copies share. It is 0 for a nested array."""
        own = unshaped(self)
        return labels.number_of(own._node) if isinstance(own, Variable) else 0

    @property
    def index_ad(self) -> int:
        """The ID in `jitcore.whos_ad`. It is 0 for a nested array, and without a derivative."""
        own = unshaped(self)
        return labels.number_of(tape.vertex_of(own)) if isinstance(own, Variable) else 0

    def numpy(self) -> NDArray:
        """Evaluate, and copy to a NumPy array."""
        raise NotImplementedError

    def to_numpy(self) -> NDArray:
        """Another name for `numpy`."""
        return self.numpy()

    def memview(self) -> memoryview:
        """Evaluate, and give a `memoryview` of a copy on the host."""
        return self.numpy().data

    def torch(self) -> Any:
        """Evaluate, and give a PyTorch tensor on the same memory, without the derivative."""
        return importlib.import_module("torch").from_dlpack(self)

    def jax(self) -> Any:
        """Evaluate, and give a JAX array on the same memory, without the derivative."""
        return importlib.import_module("jax.dlpack").from_dlpack(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if any(size != 1 for size in self.shape):
            raise ValueError(f"expected an array of one element, got one of shape {self.shape}")
        return self.numpy().item()

    def __copy__(self) -> Self:
        return type(self)(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __bool__(self) -> bool:
        if any(size != 1 for size in self.shape):
            raise ValueError(
                f"an array of shape {self.shape} has no truth value. Reduce it with jitcore.any or "
                "jitcore.all, or branch per lane with jitcore.select or @jitcore.syntax"
            )
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        if spec and all(size == 1 for size in self.shape):
            return format(self.item(), spec)
        return text.array_text(self, spec=spec) if spec else repr(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, digits: int | None = None) -> float:
        number: float = self.item()
        return round(number, digits)

    def __pos__(self) -> Self:
        return self._apply(Op.BROADCAST, self)

    def __divmod__(self, other: Operand) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[Self, Self]:
        return other // self, other % self

    __iadd__, __isub__, __imul__ = map(_in_place, ("__add__", "__sub__", "__mul__"))
    __itruediv__, __ifloordiv__ = map(_in_place, ("__truediv__", "__floordiv__"))
    __imod__, __ipow__ = map(_in_place, ("__mod__", "__pow__"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("__and__", "__or__", "__xor__"))
    __ilshift__, __irshift__ = map(_in_place, ("__lshift__", "__rshift__"))


class FlatBase(Variable, ArrayBase):
    """What `indexing/` needs of a flat array. `FlatArray`, which is built on that, has the rest."""

    __slots__ = ("_origin", "_selection")  # See `temporaries.py` and `selection.py` there.
    _rank = Rank.FLAT

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._node.width,)

    def __len__(self) -> int:
        return self._node.width


Flat = TypeVar("Flat", bound=FlatBase)
_types: dict[tuple[type[Typed], VarType, JitBackend], Any] = {}


def array_type(kind: type[A], dtype: VarType, backend: JitBackend) -> type[A]:
    """The concrete type of a kind of array. There is one for each set of arguments."""
    key = kind, dtype, backend
    found: type[A] | None = _types.get(key)
    if found is None:
        members = {"_kind": kind, "_dtype": dtype, "_backend": backend, "__slots__": ()}
        members |= {"__module__": f"jitcore.{backend.name.lower()}", "__doc__": kind.__doc__}
        found = _types.setdefault(key, type(kind._name(dtype), (kind,), members))
    return found


Operand = ArrayBase | complex | np.generic | NDArray | list[Any] | tuple[object, ...] | range
"""What may stand beside an array in an operation."""

_OPERANDS = ArrayBase, int, float, complex, np.generic, np.ndarray, list, tuple, range


def is_operand(value: object) -> bool:
    return isinstance(value, _OPERANDS)


def common_state(parts: Iterable[Any]) -> VarState:
    """The state that some arrays share, or else `VarState.Mixed`."""
    states = {part.state for part in parts} or {VarState.Invalid}
    return states.pop() if len(states) == 1 else VarState.Mixed


def highest_ranked(operands: Sequence[object]) -> ArrayBase | None:
    """The first array of the highest rank."""
    best = None
    for operand in operands:
        if isinstance(operand, ArrayBase) and (best is None or operand._rank > best._rank):
            best = operand
    return best


@functools.lru_cache(4096)
def _unpromoted(op: Op, *kinds: type) -> tuple[type[Variable], int, list[int]] | None:
    """Unless operands of these types need converting: the result's type, where an array is, and
    where the numbers are that Float16 may not hold."""
    first = 1 if op is Op.SELECT else 0
    numbers = {kind for kind in kinds[first:] if kind in (int, float)}
    cls, *others = set(kinds[first:]) - numbers or numbers
    if others or op is Op.POW or not (issubclass(cls, Variable) and issubclass(cls, ArrayBase)):
        return None
    dtype, mask = cls._dtype, cls._as(VarType.Bool)
    fits = not numbers or (numbers == {int} and dtype.is_integer and not op.comparison)
    if not (dtype.is_float or (fits and op is not Op.DIV)) or (first and kinds[0] is not mask):
        return None
    doubtful = [at for at, kind in enumerate(kinds) if kind in numbers and dtype.narrow_range]
    return mask if op.comparison else cls._as(dtype), kinds.index(cls, first), doubtful


def compute(op: Op, *operands: Any) -> Any:
    """An element-wise op on any mix of arrays and numbers. Numbers alone give a number."""
    found = _unpromoted(op, *map(type, operands))
    if found and not (found[2] and any(map(exceeds_half, map(operands.__getitem__, found[2])))):
        return primitives.apply(found[0], op, operands, operands[found[1]]._node)
    highest = highest_ranked(operands)
    if elements.sources and elements.holds_any(operands):
        return _with_elements(op, operands, highest)
    return on_host(op, operands) if highest is None else highest._compute(op, operands)


def _with_elements(op: Op, operands: Sequence[object], highest: ArrayBase | None) -> object:
    """`compute`, where some numbers have derivatives."""
    if highest is None:
        return elements.derived(on_host(op, operands), functools.partial(compute, op), operands)
    dtype = highest._dtype if highest._dtype.is_float else VarType.Float32

    def lifted(x: object) -> object:
        if highest._rank is Rank.TENSOR and type(x) is not Element and elements.holds_any(x):
            return highest.array._as(dtype)(x)  # type: ignore[attr-defined]
        return elements.beside(x, dtype)

    return highest._compute(op, list(map(lifted, operands)))
