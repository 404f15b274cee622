"""Views compose and invert: stencils are few kernels, and so are their derivatives."""

import random

import numpy as np
import pytest

import jitcore as jc
from jitcore.autodiff import rearranging
from tests.array.test_indexing import numbered, same
from tests.array.test_shapes import MODES


def assigned(lib, x, key, value):
    x = x * 1
    x[key] = value
    return x


def linear_function(rng, shape):
    """A function of a library and an array of this shape."""
    ndim, axis, shift = len(shape), rng.randrange(len(shape)), rng.randint(-9, 9)
    steps = [rng.choice([1, 1, 1, -1, 2, 3, -2]) for _ in shape]
    key = tuple(
        slice(*[rng.choice([None, 1, 2]), rng.choice([None, -1])][:: s // abs(s)], s) for s in steps
    )
    widths = [(rng.randrange(4), rng.randrange(4)) for _ in shape]
    order, mode = rng.sample(range(ndim), ndim), rng.choice(MODES)
    row = (slice(None),) * axis + (rng.randrange(shape[axis]), None)
    return rng.choice([
        lambda lib, x: x[key],
        lambda lib, x: x[row],
        lambda lib, x: x - 2 * x[row],
        lambda lib, x: lib.roll(x, shift, axis),
        lambda lib, x: x + lib.roll(x, (shift, 1), (axis, 0)),
        lambda lib, x: lib.pad(x, widths, mode),
        lambda lib, x: lib.transpose(x, order),
        lambda lib, x: lib.reshape(x, shape[::-1]),
        lambda lib, x: lib.tile(x, 2),
        lambda lib, x: lib.concat([x[row], 3 * x, lib.flip(x, axis)], axis),
        lambda lib, x: lib.stack([x, -x], axis) if ndim < 3 else x,
        lambda lib, x: assigned(lib, x, key, 2 * lib.flip(x)[key]),
        lambda lib, x: assigned(lib, x, row, 0),
    ])  # fmt: skip


def check_chain(t, seed):
    rng, functions = random.Random(seed), []
    shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 3)))
    values = want = numbered(shape).astype(float)
    while len(functions) < 5 and 0 < want.size < 300:
        functions.append(linear_function(rng, want.shape))
        want = functions[-1](np, want)

    def chain(x, lib=jc):
        for function in functions:
            x = function(lib, x)
        return x

    x, tangent, cotangent = t.TensorXf64(values), values % 3 - 1, numbered(want.shape) % 5
    same(chain(x), want)
    same(jc.jvp(chain, (x,), (t.TensorXf64(tangent),))[1], chain(tangent, np))
    pulled = jc.vjp(chain, x)[1](t.TensorXf64(cotangent))[0].numpy()
    for probe in values, tangent, values**2 % 7:
        assert np.sum(pulled * probe) == np.sum(cotangent * chain(probe, np))


@pytest.mark.parametrize("small", [0, 1 << 12], ids=["joins written", "joins selected"])
def test_chains_of_views_and_their_derivatives_agree_with_numpy(t, monkeypatch, small):
    monkeypatch.setattr(rearranging, "_SMALL", small)
    for seed in range(60 if t.name == "reference" else 3):
        check_chain(t, seed + small)
