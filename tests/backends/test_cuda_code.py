"""The PTX that we write, as far as it can be checked without running it."""

import itertools
import re

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop
from jitcore.backends.cuda import emitter, targets
from jitcore.ir.ops import Op
from jitcore.llvm import Float, Float16, TensorXf16, UInt32
from jitcore.lowering.gpu import kernels, routines, scalars
from tests.assembling import assemble, find_ptxas

needs_ptxas = pytest.mark.skipif(not find_ptxas(), reason="ptxas is not installed")


def test_no_op_lacks_a_rule():
    handled = kernels.HANDLERS.keys() | scalars.RULES.keys() | routines.ROUTINES.keys()
    handled |= {Op.INPUT, Op.CALL, Op.CALL_WRITES, Op.SNAPSHOT}  # No back end sees these.
    assert handled == {op for op in Op if not (op.elementwise or op.lower)}


def network_kernel(sizes, train):
    """The kernel of a network's forward pass, or of its forward and backward pass."""
    matrices = [TensorXf16(np.ones((o, i))) for i, o in itertools.pairwise(sizes)]
    weights, biases = coop.pack(matrices, [TensorXf16(np.ones(o)) for o in sizes[1:]])
    layers = [coop.CoopVec([Float16(1, 2)] * sizes[0])]
    for A, b in zip(weights, biases):
        layers.append(jc.maximum(coop.matvec(A, layers[-1], b), 0))
    result = delta = layers[-1]
    if train:
        result = coop.zeros_like(weights, biases, dtype=Float)
        for A, dA, db, x in reversed(list(zip(weights, *result, layers))):
            coop.outer_product_accumulate(dA, delta, x)
            coop.accumulate(db, delta)
            delta = jc.select(x > 0, coop.matvec(A, delta, transpose=True), 0)
    jc.flush_kernel_cache()
    jc.eval(result)
    return max((p.kernel for p in jc.runtime.cache.programs()), key=lambda k: len(k.instrs))


@needs_ptxas
@pytest.mark.parametrize(
    ("driver", "sm", "instruction"),
    [
        (11000, 70, "fma.rn.f32"),
        (11000, 75, "mma.sync.aligned.m16n8k8"),
        (11000, 80, "mma.sync.aligned.m16n8k16"),
        (12000, 90, "wgmma.mma_async"),
        (12080, 120, "mma.sync.aligned.m16n8k16"),
    ],
)
def test_training_assembles_at_the_oldest_driver_of_each_architecture(driver, sm, instruction):
    text, _, _ = assemble(network_kernel([3, 24, 20, 2], train=True), targets.choose(driver, sm))
    assert instruction in text


@needs_ptxas
@pytest.mark.parametrize("sm", [75, 86, 90, 120])
@pytest.mark.parametrize("train", [False, True])
def test_a_network_of_width_64_spills_no_register(train, sm):
    kernel = network_kernel([4, 64, 64, 64, 64, 4], train)
    _, _, report = assemble(kernel, targets.choose(13000, sm), optimization=3)
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


def test_the_code_of_a_costly_activation_grows_with_neither_width_nor_depth(compiled):
    def multiplications(width, depth):
        x = coop.CoopVec([Float(1, 2)] * 4)
        for shape in (width, 4), *[(width, width)] * depth, (4, width):
            x = jc.erf(jc.tanh(coop.matvec(np.ones(shape), x)))
        jc.eval(x)
        return emitter.generate(compiled[-1], targets.choose(13000, 86))[0].count("fma.")

    assert multiplications(96, 2) == multiplications(128, 6)


@pytest.mark.parametrize("sm", [75, 86, 90])
@pytest.mark.parametrize("sizes", [[4, 64, 64, 64, 64, 4], [256, 256, 256]], ids=str)
def test_training_fits_the_shared_memory_of_each_card(sm, sizes):
    target = targets.choose(13000, sm)
    text, facts = emitter.generate(network_kernel(sizes, train=True), target)
    assert "mma" in text
    assert facts["shared"] <= target.shared_bytes


def test_records_take_vector_instructions_where_a_card_has_them(compiled):
    index, film = UInt32(2, 0, 1), jc.zeros(Float, 12)
    jc.scatter_add(film, jc.gather(jc.llvm.Array4f, Float(np.arange(12)), index), index)
    jc.eval(film)
    for sm in 80, 90:
        text, _ = emitter.generate(compiled[-1], targets.choose(13000, sm))
        assert "ld.global.nc.v4.b32" in text and ("red.global.add.v4.f32" in text) == (sm == 90)


@needs_ptxas
@pytest.mark.parametrize("sm", [60, 75, 90, 120])
def test_narrowing_conversions_read_a_renewed_operand(compiled, sm):
    jc.flush_kernel_cache()
    double, long = jc.llvm.Float64(1, 2), jc.llvm.Int64(3, 4)
    jc.eval(Float(double), Float16(double), UInt32(double), Float(long), UInt32(long))
    text, _, _ = assemble(compiled[-1], targets.choose(13000, sm))
    renewed = re.findall(r"shr\.u64 (%d\d+),", text)
    narrowed = re.findall(r"cvt\.r\w+\.\w(?:16|32)\.\w64 %\w+, (%d\d+);", text)
    assert narrowed and narrowed == renewed


@needs_ptxas
def test_more_buffers_than_the_parameters_hold(compiled):
    jc.eval(sum(UInt32(i, i + 1) for i in range(300)))
    text, _, _ = assemble(compiled[-1], targets.choose(11000, 80))
    assert "words[8]" in text


def test_long_float32_vectors_reuse_their_local_memory(compiled):
    x, w = coop.CoopVec([Float(1, 2)] * 64), np.eye(64)
    for _ in range(10):
        x = jc.maximum(coop.matvec(w, x), 0)
    jc.eval(x)
    text, _ = emitter.generate(compiled[-1], targets.choose(13000, 80))
    assert text.count(".local .align") <= 4


def test_more_local_memory_than_a_thread_has_is_refused(compiled):
    stacks = [jc.alloc_local(jc.llvm.Float64, 1 << 14, value=i) for i in range(4)]
    jc.eval(sum(stack[UInt32(0, 1)] for stack in stacks))
    with pytest.raises(MemoryError, match="local memory"):
        emitter.generate(compiled.pop(), targets.choose(13000, 80))
