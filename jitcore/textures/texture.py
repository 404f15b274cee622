"""Textures: filtered look-ups in a tensor, made of gathers and so differentiable."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from jitcore.algebra.matrices import MATRICES
from jitcore.array.base import Operand, Typed, array_type
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import A, Mask
from jitcore.array.nested.components import total
from jitcore.array.nested.vectors import VECTORS, ArrayX, Nested
from jitcore.array.promotion import arithmetic_dtype, quotient_dtype
from jitcore.array.scalars import ScalarArray
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import Symbol, VarType
from jitcore.ops import colors, gather_scatter, mathematics
from jitcore.ops.creation import checked_shape, zeros
from jitcore.ops.fragments import traced_once
from jitcore.ops.lifting import as_tensor
from jitcore.trees import variables


class FilterMode(Symbol):
    """How `eval` reads between the centres of texels."""

    Nearest = 0
    Linear = 1


class WrapMode(Symbol):
    """What lies outside [0, 1]."""

    Repeat = 0
    Clamp = 1
    Mirror = 2


_Settings = tuple[bool, FilterMode, WrapMode, bool, bool]

_WRAPS: dict[WrapMode, Callable[[FlatArray, int], FlatArray]] = {
    WrapMode.Repeat: lambda i, size: i % size,
    WrapMode.Clamp: lambda i, size: mathematics.clip(i, 0, size - 1),
    WrapMode.Mirror: lambda i, size: mathematics.minimum(i % (2 * size), ~i % (2 * size)),
}

_FAR = 2.0**31 - 128  # The last Float32 that is an Int32.

_SPLINE: tuple[Callable[[FlatArray, FlatArray], list[FlatArray]], ...] = (
    lambda t, s: [s**3 / 6, t * t * (t / 2 - 1) + 2 / 3, s * s * (s / 2 - 1) + 2 / 3, t**3 / 6],
    lambda t, s: [s * s / -2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2],
    lambda t, s: [s, 3 * t - 2, 3 * s - 2, t],
)
"""The four weights of a cubic B-spline at `t = 1 - s`, and their first two derivatives."""


def _blend(texels: list[Nested], weights: Sequence[Sequence[FlatArray]]) -> Nested:
    """The weighted sum of a block of texels in which x varies fastest, one axis at a time."""
    for row in weights:
        runs = (texels[at : at + len(row)] for at in range(0, len(texels), len(row)))
        texels = [total(texel * weight for texel, weight in zip(run, row)) for run in runs]
    return texels[0]


class Texture(Typed):
    """A tensor of shape (..., height, width, channels), sampled at positions (x, y, ...) in [0, 1].

    `Texture(shape, channels, use_accel=True, filter_mode=..., wrap_mode=..., writable=False)`
    starts with zeros, and `Texture(tensor, use_accel=True, migrate=True, filter_mode=...,
    wrap_mode=...)` with a copy of a tensor. `use_accel` and `migrate` change nothing.

    The types that end in `f8u` store bytes, which stand for 0 to 1. With `srgb=True` these are
    decoded before they are blended, except in every fourth channel, which is alpha.
    """

    _dimension: ClassVar[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        first: Any = args[0] if args else kwargs.get("shape")
        is_listed = isinstance(first, list | tuple | ScalarArray)
        blank = is_listed and all(hasattr(x, "__index__") for x in first)
        (self._from_shape if blank else self._from_tensor)(*args, **kwargs)

    def _from_shape(
        self,
        shape: Sequence[int],
        channels: int,
        use_accel: bool = True,
        filter_mode: FilterMode = FilterMode.Linear,
        wrap_mode: WrapMode = WrapMode.Clamp,
        writable: bool = False,
        srgb: bool = False,
    ) -> None:
        tensor = zeros(self._array_type(Tensor), (*checked_shape(shape), channels))
        self._from_tensor(tensor, use_accel, False, filter_mode, wrap_mode, srgb)
        self._writable = writable

    def _from_tensor(
        self,
        tensor: object,
        use_accel: bool = True,
        migrate: bool = True,
        filter_mode: FilterMode = FilterMode.Linear,
        wrap_mode: WrapMode = WrapMode.Clamp,
        srgb: bool = False,
    ) -> None:
        if not (isinstance(filter_mode, FilterMode) and isinstance(wrap_mode, WrapMode)):
            raise TypeError(f"expected a FilterMode and a WrapMode, got {filter_mode, wrap_mode}")
        if srgb and self._dtype.is_float:
            raise ValueError("srgb is for 8-bit textures. Convert the values to linear ones first")
        self._tensor = self._checked(self._texels(tensor))
        self._accel, self._filter, self._wrap = use_accel, filter_mode, wrap_mode
        self._writable, self._srgb = False, bool(srgb)

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return f"Texture{cls._dimension}{dtype.suffix if dtype.is_float else 'f8u'}"

    @classmethod
    def _array_type(cls, kind: type[A], dtype: VarType | None = None) -> type[A]:
        return array_type(kind, dtype or cls._dtype, cls._backend)

    def _texels(self, values: object, shape: Sequence[int] | None = None) -> Tensor:
        if (
            not self._dtype.is_float
            and as_tensor(values, self._array_type(Tensor)(0))._dtype.is_float
        ):
            raise TypeError(f"{type(self).__name__} stores integers from 0 to 255, got floats")
        return self._array_type(Tensor)(values, shape)

    def _checked(self, tensor: Tensor) -> Tensor:
        if tensor.ndim != self._dimension + 1 or 0 in tensor.shape:
            axes = ", ".join(["depth", "height", "width"][-self._dimension :])
            raise ValueError(
                f"{type(self).__name__} needs texels of shape ({axes}, channels), none of which "
                f"is 0, got {tensor.shape}"
            )
        return tensor

    def _split(self) -> tuple[Sequence[Tensor], _Settings]:
        return (self._tensor,), (self._accel, self._filter, self._wrap, self._writable, self._srgb)

    @classmethod
    def _join(cls, children: Sequence[object], extra: _Settings) -> Self:
        texture = cls(children[0], extra[0], False, *extra[1:3], extra[4])
        texture._writable = extra[3]
        return texture

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor, with the channels last."""
        return tuple(self._tensor.shape)

    def channel_count(self) -> int:
        """The number of channels."""
        return self.shape[-1]

    def filter_mode(self) -> FilterMode:
        """How `eval` interpolates."""
        return self._filter

    def wrap_mode(self) -> WrapMode:
        """What lies outside [0, 1]."""
        return self._wrap

    def use_accel(self) -> bool:
        """What the constructor was given. Textures never use a GPU's texture units."""
        return self._accel

    def writable(self) -> bool:
        """Whether `write` is allowed."""
        return self._writable

    def srgb(self) -> bool:
        """Whether the bytes are encoded with the sRGB curve."""
        return self._srgb

    def migrated(self) -> bool:
        """False: the texels always stay in their tensor."""
        return False

    def tensor(self) -> Tensor:
        """The texture's own tensor. Writing to it changes the texture."""
        return self._tensor

    def value(self) -> FlatArray:
        """The flat array of `tensor()`."""
        return self._tensor.array

    def set_tensor(self, tensor: object, migrate: bool = False) -> None:
        """Take the texels and the shape of a tensor."""
        self._tensor._assign(self._checked(self._texels(tensor)))

    def set_value(self, value: object, migrate: bool = False) -> None:
        """Take the texels from a flat array, keeping the shape."""
        self.set_tensor(self._texels(value, self.shape))

    def update_inplace(self, migrate: bool = False) -> None:
        """Check `tensor()` after it was changed."""
        self._checked(self._tensor)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The number of texels along x, y and z."""
        return self.shape[-2::-1]

    def _vector(self, values: object, dtype: VarType, size: int | None = None) -> Nested:
        return self._array_type(VECTORS.get(size or self._dimension, ArrayX), dtype)(values)

    def _decoded(self, stored: FlatArray, channel: int, dtype: VarType) -> FlatArray:
        if self._dtype.is_float:
            return stored
        value = stored._astype(dtype) / 255
        return colors.srgb_to_linear(value, False) if self._srgb and channel % 4 < 3 else value

    def _encoded(self, value: FlatArray, channel: int) -> FlatArray:
        value = colors.linear_to_srgb(value) if self._srgb and channel % 4 < 3 else value
        return mathematics.round(value * 255)  # The conversion to bytes saturates.

    def wrap(self, pos: Operand) -> Nested:
        """Integer texel coordinates, brought into range by the wrap mode."""
        coordinates = self._vector(pos, VarType.Int32)
        return type(coordinates)(map(_WRAPS[self._wrap], coordinates, self._sizes))

    def write(self, pos: Operand, value: Operand, active: Mask | None = True) -> None:
        """Set the texel at integer coordinates, given a value for each channel."""
        if not self._writable:
            raise RuntimeError("this texture is read-only: construct it with writable=True")
        if not self._dtype.is_float:
            linear = self._vector(value, VarType.Float32, self.channel_count())
            value = [self._encoded(x, channel) for channel, x in enumerate(linear)]
        texel = self._vector(value, self._dtype, self.channel_count())
        index, inside = 0, True
        for coordinate, size in reversed(list(zip(self._vector(pos, VarType.UInt32), self._sizes))):
            index, inside = coordinate + index * size, inside & (coordinate < size)
        # A coordinate past the end of a row must fail too, rather than land in the next row.
        beyond = mathematics.maximum(index, math.prod(self._sizes))
        index = mathematics.select(inside, index, beyond)
        gather_scatter.scatter(self.value(), texel, index, True if active is None else active)

    def _neighbours(
        self, pos: Operand, active: Mask | None, taps: int
    ) -> tuple[list[Nested], Nested, VarType]:
        """The `taps` texels along each axis around a position, where it lies between the middle
        two, and the type of the results."""
        given = [x._node.dtype for x in variables(pos) if x._node.dtype.is_float]
        dtype = arithmetic_dtype(given or [quotient_dtype(self._dtype)])
        active = self.value()._as(VarType.Bool)(True if active is None else active)
        # An inactive lane's position may be NaN, which a texel of 0 would not hide.
        scaled = mathematics.select(active, self._vector(pos, dtype.wide), 0) * self._sizes
        scaled = scaled - 0.5 if taps > 1 else scaled
        if self._wrap is WrapMode.Clamp and taps > 1:  # The outer taps must not overflow.
            scaled = mathematics.clip(scaled, -_FAR, _FAR)
        corner = mathematics.floor(scaled)
        first = self._vector(corner, VarType.Int32) - (taps - 1) // 2
        channels, offsets = self.channel_count(), []
        for axis, (start, size) in enumerate(zip(first, self._sizes)):
            stride = channels * math.prod(self._sizes[:axis])
            wrapped = (_WRAPS[self._wrap](start + tap, size) for tap in range(taps))
            offsets.append([start._as(VarType.UInt32)(i) * stride for i in wrapped])
        read = functools.partial(primitives.gather, self.value(), mask=active, checked=False)
        texels = []
        for index in map(total, itertools.product(*offsets[::-1])):
            parts = [self._decoded(wrap(read(index + c)), c, dtype.wide) for c in range(channels)]
            texels.append(self._vector(parts, dtype.wide, channels))
        return texels, scaled - corner, dtype

    @traced_once
    def eval(self, pos: Operand, active: Mask | None = True) -> Nested:
        """The channels at a position, as a nested array, and 0 where `active` is false."""
        linear = self._filter is FilterMode.Linear
        texels, fraction, dtype = self._neighbours(pos, active, 2 if linear else 1)
        result = _blend(texels, [(1 - t, t) for t in fraction] if linear else [])
        return result._astype(dtype)

    @traced_once
    def eval_fetch(self, pos: Operand, active: Mask | None = True) -> tuple[Nested, ...]:
        """The 2, 4 or 8 texels that linear filtering blends, with x varying fastest."""
        texels, _, dtype = self._neighbours(pos, active, 2)
        return tuple(texel._astype(dtype) for texel in texels)

    def _spline(self, pos: Operand, active: Mask | None) -> Callable[..., Nested]:
        """A function that gives the cubic B-spline, differentiated along the axes it is given."""
        texels, fraction, dtype = self._neighbours(pos, active, 4)

        def derivative(*axes: int) -> Nested:
            weights = [_SPLINE[axes.count(axis)](t, 1 - t) for axis, t in enumerate(fraction)]
            result = _blend(texels, weights) * math.prod(self._sizes[axis] for axis in axes)
            return result._as(dtype)(result)

        return derivative

    @traced_once
    def eval_cubic(
        self, pos: Operand, active: Mask | None = True, force_nonaccel: bool = False
    ) -> Nested:
        """The channels of the cubic B-spline whose control points are the texels."""
        return self._spline(pos, active)()

    eval_cubic_helper = eval_cubic

    def _with_gradients(self, spline: Callable[..., Nested]) -> tuple[Nested, list[Nested]]:
        value, slopes = spline(), map(spline, range(self._dimension))
        return value, [self._vector(channel, value._dtype) for channel in zip(*slopes)]

    @traced_once
    def eval_cubic_grad(
        self, pos: Operand, active: Mask | None = True
    ) -> tuple[Nested, list[Nested]]:
        """`eval_cubic`, and each channel's gradient with respect to the position."""
        return self._with_gradients(self._spline(pos, active))

    @traced_once
    def eval_cubic_hessian(
        self, pos: Operand, active: Mask | None = True
    ) -> tuple[Nested, list[Nested], list[Nested]]:
        """`eval_cubic_grad`, and each channel's matrix of second derivatives."""
        spline, axes = self._spline(pos, active), range(self._dimension)
        value, gradients = self._with_gradients(spline)
        matrix = self._array_type(MATRICES.get(self._dimension, VECTORS[1]), value._dtype)
        entries = itertools.starmap(spline, itertools.product(axes, axes))
        return value, gradients, [matrix(channel) for channel in zip(*entries)]


class Texture1(Texture):
    __doc__, _dimension = Texture.__doc__, 1


class Texture2(Texture):
    __doc__, _dimension = Texture.__doc__, 2


class Texture3(Texture):
    __doc__, _dimension = Texture.__doc__, 3
