"""Following rays through the cells of a grid.

Positions have the order (x, y, z). Resolutions and cells have that of a tensor's axes, (z, y, x).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jitcore.algebra.functions import dot, normalize
from jitcore.array.derivatives import detach
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.nested.vectors import Nested
from jitcore.array.promotion import arithmetic_dtype, quotient_dtype
from jitcore.array.scalars import ScalarArray, as_scalar_array, compute_with, converted
from jitcore.array.tensor import Tensor
from jitcore.control.bodies import Mode
from jitcore.control.loops import while_loop
from jitcore.ir.dtypes import VarType
from jitcore.ops import mathematics as m
from jitcore.ops import reductions
from jitcore.ops.gather_scatter import gather
from jitcore.ops.splitting import reverse
from jitcore.ops.traits import backend_v

__all__ = ["dda", "integrate"]

State = TypeVar("State")


def dda(
    ray_o: Nested,
    ray_d: Nested,
    ray_max: m.Leaf,
    grid_res: Nested,
    grid_min: Nested,
    grid_max: Nested,
    func: Callable[[State, Nested, Nested, Nested, Mask], tuple[State, Mask]],
    state: State,
    active: Mask = True,
    mode: Mode = None,
    max_iterations: int | None = None,
) -> State:
    """Visit the cells that `ray_o + t * ray_d` crosses for `0 <= t <= ray_max`, in their order.

    `func(state, cell, enters, leaves, active)` gets the ray's ends within the cell, in [0, 1]. It
    returns the next state, and whether to go on. A ray that is NaN or has no direction visits none.
    """
    if isinstance(ray_o, ScalarArray) and isinstance(ray_d, ScalarArray):
        grid = grid_res, grid_min, grid_max
        return _on_host(ray_o, ray_d, ray_max, *grid, func=func, state=state, active=active)
    ray_o = converted(ray_o, backend_v(ray_d))
    floats, integers = ray_o._as(quotient_dtype(ray_o._dtype)), ray_o._as(VarType.Int32)
    ray_o, ray_d, grid_min, grid_max = map(floats, (ray_o, ray_d, grid_min, grid_max))
    size = reverse(floats(grid_res))
    origin, step = (x * size / (grid_max - grid_min) for x in (ray_o - grid_min, ray_d))
    still, forward = step == 0, step > 0
    pace = 1 / m.select(still, 1, step)

    def times(planes: Nested) -> Nested:
        return cast(Nested, m.select(still, math.inf, (planes - origin) * pace))

    near = m.select(still, -math.inf, times(m.select(forward, 0, size)))
    start = m.maximum(reductions.max(near), 0)
    stop = m.minimum(reductions.min(times(m.select(forward, size, 0))), ray_max)
    within = reductions.all(~still | ((origin >= 0) & (origin <= size)))
    active = within & (start < stop) & m.isfinite(stop) & ~reductions.all(still) & active
    first = integers(m.clip(m.floor(detach(origin + start * step)), 0, size - 1))

    def visit(cell: Nested, t: FlatArray, going: Mask, state: State) -> tuple[object, ...]:
        exits = times(floats(cell) + m.select(forward, 1.0, 0.0))
        nearest = reductions.min(exits)
        # Where a ray starts or ends on a cell's face, `clip` would lose a part of the derivative.
        later = m.select(nearest < stop, m.select(nearest > t, nearest, t), stop)
        ends = (origin + x * step - floats(cell) for x in (t, later))
        enters, leaves = (m.clip(detach(x), 0, 1) + (x - detach(x)) for x in ends)
        state, wanted = func(state, reverse(cell._astype(VarType.UInt32)), enters, leaves, going)
        cell = cell + m.select(exits == nearest, m.select(forward, 1, -1), 0)
        inside = reductions.all((cell >= 0) & (cell < integers(size)))
        return cell, later, inside & (later < stop) & wanted, state

    def goes_on(cell: Nested, t: FlatArray, going: Mask, state: State) -> Mask:
        return going

    values = first, start, active, state
    *_, state = while_loop(values, goes_on, visit, mode=mode, max_iterations=max_iterations)
    return state


def _on_host(
    *args: Any, func: Callable[..., tuple[State, Mask]], state: State, active: Mask
) -> State:
    """`dda` for one ray of scalar arrays. The state is any Python value."""

    def visit(_: None, *place: Nested) -> tuple[None, Mask]:
        nonlocal state
        state, wanted = func(state, *map(as_scalar_array, place))
        return None, wanted

    compute_with(dda, *args, visit, None, active, "evaluated")
    return state


def integrate(
    ray_o: Nested,
    ray_d: Nested,
    ray_max: m.Leaf,
    grid_min: Nested,
    grid_max: Nested,
    vol: Tensor,
    active: Mask | None = None,
    mode: Mode = None,
) -> FlatArray:
    """The exact integral along each ray of a tensor's bilinear or trilinear interpolant.

    Its first and last entries lie on the grid's bounds. The integral is over length, not over `t`.
    """
    if isinstance(ray_o, ScalarArray):
        args = ray_o, ray_d, ray_max, grid_min, grid_max, vol, active, mode
        return cast(FlatArray, compute_with(integrate, *args, as_tensors=False))
    if vol.ndim != len(ray_o) or vol.ndim > 3 or min(vol.shape) < 2:
        raise ValueError(
            f"integrate: expected 2 entries or more on each of {len(ray_o)} axes, and at most 3 "
            f"axes, got the shape {vol.shape}"
        )
    cells = ray_o._as(VarType.UInt32)([size - 1 for size in vol.shape])
    floats = ray_o._as(arithmetic_dtype([quotient_dtype(x._dtype) for x in (ray_o, vol)]))
    ray_o, ray_d, grid_min, grid_max = map(floats, (ray_o, ray_d, grid_min, grid_max))
    direction = normalize(m.select(reductions.all(ray_d == 0), 1, ray_d))
    extent = (grid_max - grid_min) / floats(reverse(cells))
    strides = [math.prod(vol.shape[axis + 1 :]) for axis in range(vol.ndim)]

    def add(
        total: FlatArray, cell: Nested, a: Nested, b: Nested, _: Mask
    ) -> tuple[FlatArray, Mask]:
        mean = type(total)(0)
        for corner in itertools.product((0, 1), repeat=vol.ndim):
            index = sum((x + far) * stride for x, far, stride in zip(cell, corner, strides))
            value = gather(type(vol.array), vol.array, index)
            for side in -1, 1:  # Two Gauss points are exact for a cubic.
                point = reverse(m.lerp(a, b, 0.5 + side * 12**-0.5))
                weights = (x if far else 1 - x for x, far in zip(point, corner))
                mean = mean + math.prod(weights, start=0.5 * value)
        return total + mean * dot((b - a) * extent, direction), True

    zero, mask = ray_o[0]._as(ray_o._dtype)(0), True if active is None else active
    return cast(
        FlatArray, dda(ray_o, ray_d, ray_max, cells, grid_min, grid_max, add, zero, mask, mode)
    )
