"""Directions on the unit sphere: their angles, and the spherical harmonics."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jitcore.algebra.functions import norm
from jitcore.array.base import array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Array3, Nested
from jitcore.array.tensor import first_array
from jitcore.backends import devices
from jitcore.ir.dtypes import VarType
from jitcore.ops import mathematics as m
from jitcore.ops.creation import zeros_like


def unit_angle(a: Nested, b: Nested) -> FlatArray:
    """The angle between vectors of length 1. Unlike `acos(dot(a, b))` it is accurate near 0."""
    angle: FlatArray = 2 * m.atan2(norm(a - b), norm(a + b))
    return angle


def sphdir(theta: m.Leaf, phi: m.Leaf) -> Nested:
    """The direction at the angle `theta` from the z axis, and `phi` about it from the x axis."""
    parts = m.sin(theta) * m.cos(phi), m.sin(theta) * m.sin(phi), m.cos(theta)
    if (like := first_array(parts)) is None:
        return array_type(Array3, VarType.Float32, devices.default_backend())(*parts)
    return array_type(Array3, like._dtype, like._backend)(*parts)


def sh_eval(d: Iterable[FlatArray], order: int) -> list[FlatArray]:
    """The `(order + 1)**2` real spherical harmonics of a direction of length 1.

    They come in the order of their band `l`, and within it of `m` from `-l` to `l`. They are
    orthonormal, and have the Condon-Shortley phase.
    """
    if order < 0:
        raise ValueError(f"sh_eval: expected an order of at least 0, got {order}")
    if len(parts := [part * 1.0 for part in d]) != 3:
        raise TypeError(f"sh_eval: expected a direction of 3 components, got {len(parts)}")
    x, y, z = parts
    flat, found = type(x), {}
    real, imaginary, lowest = zeros_like(x) + 1, flat(0), 0.5 / math.sqrt(math.pi)
    for k in range(order + 1):
        # The normalised Legendre functions of order k, whose factor sin(theta)**k is in the power
        # (x + iy)**k instead.
        before, legendre, last_gain = flat(0), flat(lowest * math.sqrt(2 if k else 1)), 1.0
        for band in range(k, order + 1):
            found[band, -k] = legendre * imaginary
            found[band, k] = legendre * real
            gain = math.sqrt((4 * (band + 1) ** 2 - 1) / ((band + 1) ** 2 - k**2))
            before, legendre = legendre, z * legendre * gain - before * (gain / last_gain)
            last_gain = gain
        real, imaginary = real * x - imaginary * y, real * y + imaginary * x
        lowest *= -math.sqrt((2 * k + 3) / (2 * k + 2))
    return [found[key] for key in sorted(found)]
