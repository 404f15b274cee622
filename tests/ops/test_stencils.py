"""Views compose and invert: stencils are few kernels, and so are their derivatives."""

import random

import numpy as np
import pytest

import jitcore as jc
from jitcore.autodiff import rearranging
from jitcore.ir.ops import Op
from jitcore.tracing.graph import behind
from tests.array.test_indexing import numbered, same
from tests.ops.test_shapes import MODES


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


@pytest.mark.filterwarnings("ignore:this line has compiled")
@pytest.mark.parametrize("small", [0, 1 << 12], ids=["joins written", "joins selected"])
def test_chains_of_views_and_their_derivatives_agree_with_numpy(t, monkeypatch, small):
    monkeypatch.setattr(rearranging, "_SMALL", small)
    for seed in range(40 if t.name == "reference" else 2):
        check_chain(t, seed + small)


def neighbours(p):
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)


def commands(launches):
    """What has reached the device: the lanes of each kernel, and the name of anything else."""
    found = launches(*jc.KernelType)
    return [x["size"] if x["type"] is jc.KernelType.JIT else x["type"].name for x in found]


@pytest.mark.parametrize("mode", MODES)
def test_slices_of_a_pad_divide_their_index_once(t, launches, mode):
    values = noise(7, 11)
    same(neighbours(jc.pad(t.TensorXf(values), 1, mode)), neighbours(np.pad(values, 1, mode)))
    assert commands(launches) == [77]
    result = neighbours(jc.pad(t.TensorXf(values), 1, mode))
    assert sum(node.op is Op.MULHI for node in behind([result.array._node])) == 1


def test_a_view_that_was_seen_before_makes_only_its_read(t):
    x = t.TensorXf(noise(5, 6))
    first, second = (jc.roll(x + i, (1, 2), (0, 1))[1:].array._node for i in (1, 2))
    ops = [node.op for node in {*behind([second])} - {*behind([first])}]
    assert sorted(op.name for op in ops) == ["ADD", "LITERAL"]


@pytest.mark.parametrize("axis", [0, -1])
def test_a_stack_of_costly_parts_is_one_kernel_with_a_lane_for_each_cell(t, launches, axis):
    def step(lib, f):
        parts = [lib.roll(f[k], k, 1) for k in range(9)]
        return lib.stack([sum(parts) - part for part in parts], axis)

    values = noise(9, 21, 23)
    same(step(jc, t.TensorXf(values)), step(np, values))
    assert commands(launches) == [21 * 23]


def test_a_halo_of_concatenated_slices_is_not_stored(t, launches):
    def step(lib, p):
        p = lib.concat([p[-1:], p, p[:1]])
        return neighbours(lib.concat([p[:, -1:], p, p[:, :1]], axis=1))

    same(step(jc, t.TensorXf(noise(70, 80))), step(np, noise(70, 80)))
    assert commands(launches) == [70 * 80]


def test_the_adjoint_of_a_stencil_neither_clears_nor_scatters(t, launches):
    x, seed = t.TensorXf(noise(7, 11)), noise(5, 9)
    pulled = jc.vjp(neighbours, x)[1](t.TensorXf(seed))[0]
    same(pulled, neighbours(np.pad(seed, 2)))
    assert commands(launches) == [77]


def test_a_border_that_is_set_from_the_interior_copies_nothing(t, launches):
    values = noise(256, 256)
    x = t.TensorXf(values)
    for p in x, values:
        p[0] = p[1]
        p[:, -1] = 2 * p[:, -2]
        p[5, 5] = p[6, 6]
    same(x, values)
    assert commands(launches) == [256, 256, 256, 256, 1, 1]


def test_the_corners_of_a_pad_belong_to_the_later_axis(t):
    values = noise(2, 3)
    for constants in 2.5, -0.0, ((1, 2), (3, 4)):
        padded = jc.pad(t.TensorXf(values), ((1, 0), (2, 1)), constant_values=constants)
        want = np.pad(values, ((1, 0), (2, 1)), constant_values=constants)
        assert padded.numpy().tobytes() == want.tobytes()


def test_evaluating_a_view_of_the_lanes_leaves_later_views_lazy(t):
    for _ in range(2):
        numbers = jc.roll(jc.arange(t.UInt32, 5), 2)
        assert numbers.state is jc.VarState.Unevaluated
        same(numbers, [3, 4, 0, 1, 2])
    assert not any(
        node.op is Op.LOAD for node in behind([jc.roll(t.UInt32(range(5)), 2)._node.args[1]])
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jc.fragment], ids=["plain", "fragment"])
def test_views_have_derivatives_inside_a_loop(t, wrap):
    @wrap
    def term(table, total):
        return total * 0.5 + table[2:]

    def body(i, total):
        return i + 1, term(table, total) + jc.concat([table[:2], table[:1] * 2])

    table = t.Float(1, 2, 3, 4, 5)
    jc.enable_grad(table)
    state = t.UInt32(0, 1, 2), jc.zeros(t.Float, 3)
    _, total = jc.while_loop(state, lambda i, _: i < 3, body, max_iterations=3)
    same(total, [7, 9, 7])
    jc.backward(total)
    same(jc.grad(table), [3.75, 1.5, 1.75, 1.5, 1])


def test_second_derivatives_pass_through_views_and_joins(t, monkeypatch):
    monkeypatch.setattr(rearranging, "_SMALL", 0)

    def energy(lib, x):
        return lib.sum(lib.stack([lib.roll(x, 1, 0), neighbours(lib.pad(x, 1, "edge"))], -1) ** 2)

    def slope(x):
        return jc.vjp(lambda y: energy(jc, y), x)[1](t.TensorXf(1))[0]

    values, direction = noise(3, 4), noise(4, 3).T
    curved = jc.jvp(slope, (t.TensorXf(values),), (t.TensorXf(direction),))[1].numpy()
    assert np.sum(curved * direction) == 2 * energy(np, direction)


@pytest.mark.parametrize("fields, kind", [(3, "f"), (5, "f64"), (19, "f16"), (2, "u8"), (3, "b")])
def test_interleaved_records_end_with_the_last_lane(native, fields, kind):
    parts = [getattr(native, f"TensorX{kind}")(row) for row in noise(fields, 2111)]
    same(jc.stack(parts, -1), np.stack([part.numpy() for part in parts], -1))


def test_transposed_reads_cover_whole_tiles_and_the_rows_after_them(t):
    # The later sizes are kernel arguments.
    for rows, columns in (37, 70), (45, 64), (33, 32), (301, 35):
        a, b = numbered((rows, columns)), numbered((columns, rows))
        both = t.TensorXi(a).T[1:] * 3 + t.TensorXi(b[1:])
        total = jc.sum(both)
        jc.eval(both, total)
        same(both, want := a.T[1:] * 3 + b[1:])
        assert total.item() == want.sum()
