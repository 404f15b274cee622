"""Cutting the lanes into stretches changes no result, and leaves the inner loop without indices."""

import random

import numpy as np
import pytest

import jitcore as jc
from jitcore.lowering.cpu import stretches
from jitcore.runtime import cache
from tests.backends.test_llvm_code import cpu, llvm  # noqa: F401
from tests.ops.test_stencils import linear_function, neighbours, noise

pytestmark = pytest.mark.filterwarnings("ignore:this line has compiled")
HOST = pytest.mark.parametrize("cpu", ["host"], indirect=True)
equal = np.testing.assert_array_equal


def check_views(t, seed):
    rng, functions = random.Random(seed), []
    shape = (*[rng.randint(2, 5) for _ in range(rng.randint(0, 2))], rng.randint(150, 700))
    kind = rng.choice([t.TensorXf, t.TensorXf, t.TensorXf64, t.TensorXf16, t.TensorXi])
    want, got = noise(*shape), kind(noise(*shape))
    while len(functions) < 3 and 0 < want.size < 20_000:
        functions.append(linear_function(rng, want.shape))
        want, got = functions[-1](np, want), functions[-1](jc, got)
    totals = jc.sum(kind(got) > 3, axis=-1), jc.cumsum(t.Float(got.array))
    equal(totals[0].numpy(), np.sum(want > 3, -1))
    equal(totals[1].numpy(), np.cumsum(want))
    equal(got.numpy(), want)


def where(xp, *operands):
    return (jc.select if xp is jc else np.where)(*operands)


INDICES = [
    lambda xp, i, n: i % n + n * (i // n % 3),
    lambda xp, i, n: (i - 2 * n) % n,
    lambda xp, i, n: (i - 2 * n) // n % 7 + i,
    lambda xp, i, n: xp.minimum(i % n + 1, n - 1) + xp.maximum(5, n - i % n),
    lambda xp, i, n: where(xp, (i % n == 40) | (i % n >= n - 2), i // 3, i),
    lambda xp, i, n: where(xp, (n - i <= 9) & (i != 2 * n), i + 2, 3 * i % 50),
    lambda xp, i, n: where(xp, i + (2**31 - n) < 2**31 - 9, i, i + 7),
    lambda xp, i, n: (i + 77 & 255) + (i - n >> 9 & 3),
]


def check_indices(t, name, row, formulas):
    lane, i = jc.arange(getattr(t, name), 5 * row), np.arange(5 * row, dtype=name.lower())
    values = noise(9 * row + 300)
    got = [jc.gather(t.Float, t.Float(values), f(jc, lane, row)) for f in formulas]
    target = jc.zeros(t.Float, len(values))
    jc.scatter_add(target, got[0], formulas[0](jc, lane, row), lane % row != 3)
    jc.eval(got, target)
    for formula, result in zip(formulas, got):
        equal(result.numpy(), values[formula(np, i, row)])
    first = formulas[0](np, i, row)
    equal(target.numpy(), np.bincount(first, values[first] * (i % row != 3), len(values)))


def test_views_of_long_rows_agree_with_numpy(llvm, request):  # noqa: F811
    for seed in range(2):
        check_views(llvm, f"{request.node.name} {seed}")


@HOST
@pytest.mark.parametrize("name", ["Int32", "UInt32"])
def test_a_users_index_arithmetic_is_cut_at_every_change(llvm, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr(stretches, "_GUESS", 2**20)  # So that cutting always pays.
    check_indices(llvm, name, 301, INDICES)


@HOST
def test_a_kernel_for_any_row_length_is_right_for_long_and_short_rows(llvm):  # noqa: F811
    for shape in (3, 500), (4, 333), (50, 13), (200, 3), (2, 1000):
        values = noise(*shape)
        got = neighbours(jc.pad(llvm.TensorXf(values), 1, "wrap"))
        equal(got.numpy(), neighbours(np.pad(values, 1, "wrap")))
    assert len(cache.programs()) <= 4


@HOST
def test_the_tiles_of_a_transpose_take_each_lane_once(llvm):  # noqa: F811
    for shape in (300, 131), (33, 1000), (515, 260), (20_001, 3):
        values = noise(*shape)
        turned = llvm.TensorXf(values).T + 1
        total = jc.sum(turned.array)
        jc.eval(turned, total)
        equal(turned.numpy(), values.T + 1)
        equal(total.item(), np.sum(values + 1))


@HOST
def test_a_stencil_neither_gathers_nor_divides_vectors(llvm):  # noqa: F811
    values = noise(4, 9, 200)
    x = llvm.TensorXf(values)
    got = jc.roll(x, (1, 1), (1, 2)) - jc.pad(x, ((0, 0), (1, 0), (0, 1)))[:, :-1, 1:]
    want = np.roll(values, (1, 1), (1, 2)) - np.pad(values, ((0, 0), (1, 0), (0, 1)))[:, :-1, 1:]
    equal(got.numpy(), want)
    text = cache.programs()[-1].binary.text
    assert "gather" not in text
    assert "mul <" not in text


@HOST
def test_a_fault_in_a_stretch_names_its_index(llvm):  # noqa: F811
    lane = jc.arange(llvm.UInt32, 3000)
    with pytest.raises(IndexError, match="2990"):
        jc.gather(llvm.Float, llvm.Float(noise(2990)), lane + lane // 1000).numpy()
