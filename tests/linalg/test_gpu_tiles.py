"""Each kind of tile that a GPU has. The planner would choose most of them only for large jobs."""

import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore import cuda
from jitcore.backends import devices
from jitcore.backends.cuda import targets
from jitcore.ir import gemm
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.linalg.factors import contraction
from jitcore.lowering.gpu.gemm import planning
from tests.assembling import assemble, find_ptxas
from tests.autodiff.support import leaf, noise
from tests.linalg.test_matmul import turned, whole
from tests.ptx.device import SimulatedGpu

HALF, BRAIN, SINGLE, DOUBLE = VarType.Float16, VarType.BFloat16, VarType.Float32, VarType.Float64
FLAGS = list(itertools.product([False, True], repeat=2))
SIZES = [(x, False) for x in planning.BY_WARPS] + [(x, True) for x in planning.BY_WARPGROUPS]
EVERYTHING = os.environ.get("JITCORE_TEST_PTXAS") == "all"


@pytest.fixture
def gpu():
    """The real card, or else a simulated H100."""
    contraction.cache_clear()
    if jc.has_backend(jc.JitBackend.CUDA):
        yield devices.device(jc.JitBackend.CUDA)
    else:
        with SimulatedGpu("sm_90a").in_use(1_000_000):
            yield devices.device(jc.JitBackend.CUDA)
    contraction.cache_clear()


def force(monkeypatch, gpu, size, bulk, parts=1):
    if bulk and not gpu.target.bulk_copies:
        pytest.skip("the card has no bulk copies")

    def fastest(problem, target, processors):
        form = planning.form_of(size, problem, target, bulk)
        return gemm.Tiling(form, size.rows, size.cols, int(parts > 1), parts)

    monkeypatch.setattr(planning, "fastest", fastest)


@pytest.mark.parametrize(("number", "size", "bulk"), [(i, *x) for i, x in enumerate(SIZES)])
def test_tiles_that_the_matrix_cuts_short(monkeypatch, gpu, number, size, bulk):
    force(monkeypatch, gpu, size, bulk)
    (At, Bt), odd = FLAGS[number % 4], not bulk and number % 2
    kind = (
        cuda.TensorXf16 if bulk else [cuda.TensorXf16, cuda.TensorXf, cuda.TensorXf64][number % 3]
    )
    m, k, n = size.rows + 8, 72 - odd, size.cols - 8 + odd
    a, b, bias = whole(m, k), whole(k, n, seed=1), whole(n)
    got = jc.matmul(kind(turned(a, At)), kind(turned(b, Bt)), kind(bias), At=At, Bt=Bt)
    assert_array_equal(jc.maximum(got, 0).numpy(), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(("At", "Bt"), FLAGS[1:3])
def test_integers_need_no_tensor_cores(monkeypatch, gpu, At, Bt):
    force(monkeypatch, gpu, *SIZES[0])
    a, b = (whole(*shape).astype("i") * 30001 for shape in ((61, 35), (35, 59)))
    got = jc.matmul(cuda.TensorXi(turned(a, At)), cuda.TensorXi(turned(b, Bt)), At=At, Bt=Bt)
    assert_array_equal(got.numpy(), a @ b)


@pytest.mark.parametrize(("size", "bulk"), [(planning.BY_WARPS[2], False), SIZES[-4]])
def test_parts_meet_in_a_tree_and_leave_their_counters_at_zero(monkeypatch, gpu, size, bulk):
    force(monkeypatch, gpu, size, bulk, parts=10)
    a = whole(1, 648) / 4
    x = cuda.TensorXf16(a)
    for _ in range(2):
        assert_array_equal((x @ x.T).numpy(), (a @ a.T).astype("e"))


def test_a_block_takes_many_tiles_through_one_ring(monkeypatch, gpu):
    force(monkeypatch, gpu, *SIZES[-4])
    a = whole(7 * gpu.processors, 8, 136)
    x = cuda.TensorXf16(a)
    assert_array_equal((x @ x.mT).numpy(), a @ a.mT)


@pytest.fixture
def large(monkeypatch, gpu):
    """Small products are treated as large ones are."""
    monkeypatch.setattr(gemm.Problem, "is_large", True)
    monkeypatch.setattr(planning, "_SMALL", 0)


@pytest.mark.usefixtures("large")
def test_fast_math_rounds_to_tf32_in_any_layout():
    a, b = noise(0, 64, 40).astype("f") * 1e20, noise(1, 64, 56).astype("f")
    with jc.scoped_set_flag(jc.JitFlag.FastMath):
        got = jc.matmul(cuda.TensorXf(a), cuda.TensorXf(b), 1e20, At=True, Ct=True).numpy()
    assert_allclose(got / 1e20, b.T @ a / 1e20 + 1, atol=0.05)


@pytest.mark.usefixtures("large")
def test_odd_sizes_are_padded_with_zeros():
    a, b = whole(2, 33, 67), whole(67, 41)
    assert_array_equal((cuda.TensorXf16(a) @ cuda.TensorXf16(b)).numpy(), a @ b)


def test_groups_that_differ_only_in_rows_share_their_maps(monkeypatch, gpu):
    force(monkeypatch, gpu, *SIZES[-4])
    pairs = [(whole(m, 24), whole(24, 16, seed=m)) for m in (3, 0, 70)]
    results = jc.grouped_matmul(*(map(cuda.TensorXf16, each) for each in zip(*pairs)))
    for got, (a, b) in zip(results, pairs, strict=True):
        assert_array_equal(got.numpy(), a @ b)


@pytest.mark.usefixtures("large")
def test_each_row_of_a_float16_gradient_keeps_its_range():
    a, b, scales = whole(8, 16), whole(16, 8, seed=1), 2.0 ** np.arange(-100, 100, 25)[:, None]
    wide, seed = leaf(cuda.TensorXf, a), whole(8, 8, seed=2) * scales
    seed[5, 2] = np.inf
    jc.backward(cuda.TensorXf(cuda.TensorXf16(wide) @ cuda.TensorXf16(b)) * cuda.TensorXf(seed))
    with np.errstate(invalid="ignore"):
        assert_array_equal(wide.grad.numpy(), seed @ b.T)


def layer(dtype, form):
    """The kernel of `maximum(a @ b + bias, 0)`."""
    instrs = [
        (Op.INPUT, dtype.wide, None),
        (Op.CAST if dtype.is_half else Op.BROADCAST, dtype, None, 0),
        (Op.LOAD, dtype, 2),
        (Op.ADD, dtype, None, 1, 2),
        (Op.LITERAL, dtype, 0),
        (Op.MAX, dtype, None, 3, 4),
        (Op.MATMUL, dtype, gemm.Gemm(form, 3, 1), 5),
    ]
    return Kernel(
        tuple(Instr(op, of, 0, attr, tuple(args)) for op, of, attr, *args in instrs), 6, 0
    )


def spill_cases():
    """With JITCORE_TEST_PTXAS=all every case. Otherwise the tiles with the most registers."""
    if not EVERYTHING:
        chosen = zip((75, 86, 90, 120), (SINGLE, HALF, DOUBLE, BRAIN), FLAGS)
        return [(*case, *SIZES[1]) for case in chosen] + [(90, HALF, FLAGS[2], *SIZES[-1])]
    cases = itertools.product((75, 86, 90, 120), (HALF, SINGLE, DOUBLE), FLAGS, SIZES)
    return [
        (sm, dtype, along_k, size, bulk)
        for sm, dtype, along_k, (size, bulk) in cases
        if size in planning.sizes_for(dtype, targets.choose(13000, sm))
        or (bulk and (sm, dtype) == (90, HALF))
    ]


@pytest.mark.skipif(not find_ptxas(), reason="ptxas is not installed")
@pytest.mark.parametrize(("sm", "dtype", "along_k", "size", "bulk"), spill_cases(), ids=str)
def test_no_register_spills(sm, dtype, along_k, size, bulk):
    target, problem = targets.choose(13000, sm), gemm.Problem(dtype, False, [], along_k, None)
    form = planning.form_of(size, problem, target, bulk)
    _, facts, report = assemble(layer(dtype, form), target, optimization=3)
    assert " 0 bytes spill stores" in report and "Performance Loss" not in report
    assert facts["shared"] <= planning.room_for(target, form.blocks)
