"""The CPU back end's code is right for each kind of processor, not only for this one."""

import ctypes
import itertools
import mmap
import sys

import ml_dtypes
import numpy as np
import pytest
from llvmlite import binding

import jitcore as jc
from jitcore import coop
from jitcore.backends import devices
from jitcore.backends.buffers import Buffer
from jitcore.backends.host import as_ndarray
from jitcore.backends.llvm import arithmetic, engine
from jitcore.backends.llvm.device import LLVMDevice
from jitcore.catalog import types_of
from jitcore.ir import semantics
from jitcore.ir.builder import Builder
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.lowering.cpu.target import Target
from jitcore.runtime import cache
from tests.programs import check
from tests.programs.generator import generate

HOST = engine.host()
TARGETS = {
    "host": HOST,
    "avx2": Target(HOST.triple, "x86-64-v3", "+avx,+avx2,+f16c,+fma"),
    "slow gathers": Target(HOST.triple, "haswell", "+avx,+avx2,+f16c,+fma"),
    "sse2": Target(HOST.triple, "x86-64", "+sse2"),
}
ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon")


@pytest.fixture(params=TARGETS)
def cpu(request, monkeypatch):
    """The CPU device, made to generate code for each processor that this one can stand in for."""
    target, device = TARGETS[request.param], devices.device(jc.JitBackend.LLVM)
    if target is not HOST and not all(HOST.has(name[1:]) for name in target.features.split(",")):
        pytest.skip(f"this processor cannot run {request.param} code")
    monkeypatch.setattr(device, "target", target)
    monkeypatch.setattr(device, "fingerprint", LLVMDevice(target).fingerprint)
    jc.flush_kernel_cache()
    yield device
    jc.flush_kernel_cache()


@pytest.fixture
def llvm(cpu):
    return type("Types", (), types_of(cpu.backend) | {"backend": cpu.backend, "name": "llvm"})


def launch(device, builder, lanes, buffers):
    kernel = builder.finish(Kernel((), len(buffers), 0))
    device.load(kernel, device.compile(kernel))(lanes, buffers, [])


def upload(device, dtype, values):
    buffer = device.pool.allocate(dtype, len(values))
    device.upload(buffer, values)
    return buffer


def mapped(device, function, dtype, *inputs):
    """The values that `function` makes of one loaded value for each input."""
    builder, lanes = Builder(), len(inputs[0])
    results = function(*(builder.emit(Op.LOAD, dtype, attr=slot) for slot in range(len(inputs))))
    buffers = [upload(device, dtype, values) for values in inputs]
    for result in results:
        builder.emit(Op.STORE, result.dtype, [result], len(buffers))
        buffers.append(device.pool.allocate(result.dtype, lanes))
    launch(device, builder, lanes, buffers)
    return [as_ndarray(buffer).copy() for buffer in buffers[len(inputs) :]]


def awkward(dtype):
    if dtype is VarType.Bool:
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.limits
        numbers = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, high // 3, high - 1, high, low, low + 1]
        return np.array(numbers + [-1, -2, -7] * dtype.is_signed, dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 127.5, 255, 256, 65519, 65520, 2.0**31, 2.0**32, 2.0**63]
    sizes += [2.0**64, float(info.max), float(info.tiny), float(info.smallest_subnormal), np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *np.negative(sizes), np.nan]).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", VarType)
def test_exact_ops_and_casts_give_numpys_results(cpu, dtype):
    a, b = (np.array(x) for x in zip(*itertools.product(awkward(dtype), repeat=2)))
    ops = [*arithmetic.RULES[dtype.kind], *([Op.FLOORDIV, Op.MOD, Op.MULHI] * dtype.is_integer)]
    ops = [op for op in ops if op.exact and dtype.kind in op.kinds]
    cases = [(op, VarType.Bool if op.comparison else dtype) for op in ops]
    cases = [case for case in cases if case[0] not in (Op.SELECT, Op.QUOTIENT)]
    cases += [(Op.CAST, other) for other in VarType if other is not dtype]

    def everything(*args):
        return [args[0].builder.map(op, to, *args[: len(op.operands)]) for op, to in cases]

    for (op, to), got in zip(cases, mapped(cpu, everything, dtype, a, b)):
        want = semantics.compute(op, to, *(a, b)[: len(op.operands)])
        got, want = semantics.plain(got), semantics.plain(want)
        np.testing.assert_array_equal(got, want, f"{op} to {to}", strict=True)
        if to.is_float and op not in (Op.MIN, Op.MAX):
            assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0])), op


def test_nan_wins_against_a_value_that_all_lanes_share(llvm):
    values = np.float32([-1, 2, np.nan])
    for bound in 0.0, 1.0, np.nan:  # The first is a literal, and the others are arguments.
        x = llvm.Float(values)
        low, high = jc.minimum(x, bound), jc.maximum(bound, x)
        jc.eval(low, high)
        np.testing.assert_array_equal(low.numpy(), np.minimum(values, bound))
        np.testing.assert_array_equal(high.numpy(), np.maximum(values, bound))


def test_halves_convert_exactly_and_ties_round_to_even(cpu):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    (singles,) = mapped(cpu, lambda x: [x.cast(VarType.Float32)], VarType.Float16, halves)
    np.testing.assert_array_equal(singles, halves.astype(np.float32))
    finite = np.sort(singles[np.isfinite(singles)])
    ties = (finite[1:] + finite[:-1]) / 2
    near = np.concatenate([singles, ties, *(np.nextafter(ties, to) for to in (-np.inf, np.inf))])
    (back,) = mapped(cpu, lambda x: [x.cast(VarType.Float16)], VarType.Float32, near)
    np.testing.assert_array_equal(back, near.astype(np.float16))


@pytest.mark.parametrize("dtype", [VarType.Int32, VarType.UInt64, VarType.Float32])
def test_scans_carry_from_packet_to_packet(cpu, dtype):
    values, builder = (np.arange(203) % 7).astype(dtype.numpy), Builder()
    buffers = [upload(cpu, dtype, values) for _ in range(3)]
    for slot, exclusive in (1, False), (2, True):
        builder.emit(Op.SCAN, dtype, [builder.emit(Op.LOAD, dtype, attr=0)], (slot, exclusive))
    launch(cpu, builder, len(values), buffers)
    np.testing.assert_array_equal(as_ndarray(buffers[1]), np.cumsum(values))
    np.testing.assert_array_equal(as_ndarray(buffers[2]), np.cumsum(values) - values)


@pytest.mark.parametrize("name", ["UInt8", "Float16", "Float32", "Int64"])
def test_regular_and_irregular_indices_access_the_same_elements(llvm, name):
    cls, values = getattr(llvm, name), np.arange(1000) % 251
    source, lane = cls(values), jc.arange(llvm.UInt32, 333)
    patterns = [lambda i: i + 7, lambda i: i + i // 100 * 3, lambda i: i // 90, lambda i: 999 - i]
    reads = [jc.gather(cls, source, pattern(lane), lane != 200) for pattern in patterns]
    target = jc.zeros(cls, 1000)
    jc.scatter(target, cls(lane % 100), patterns[1](lane), lane != 200)
    jc.eval(reads, target)
    i, written = np.arange(333), np.zeros(1000)
    for pattern, got in zip(patterns, reads):
        np.testing.assert_array_equal(got.numpy(), values[pattern(i)] * (i != 200))
    written[patterns[1](i)] = i % 100 * (i != 200)
    np.testing.assert_array_equal(target.numpy(), written)


RECORDS = [("b", 4), ("f16", 3), ("f16", 6), ("f", 2), ("f", 4), ("f", 7), ("f64", 3), ("f16", 12)]


@pytest.mark.parametrize(("suffix", "length"), RECORDS)
def test_records_are_read_and_written_whole(llvm, suffix, length):
    record, i = getattr(llvm, f"ArrayX{suffix}"), np.arange(333)
    flat, lane = jc.value_t(record), jc.arange(llvm.UInt32, 333)
    values = flat(np.arange(400 * length) % 251 % 7).numpy().reshape(400, length)
    source, target = flat(values.ravel()), jc.zeros(flat, values.size)

    def place(i):  # Runs of adjacent records, of one record, and of scattered ones.
        return (i < 128) * i + (i >= 128) * 130 + (i >= 224) * (i * 7 % 269)

    index = jc.select(lane < 128, lane, 130) + jc.select(lane >= 224, lane * 7 % 269, 0)
    got = jc.gather(record, source, index, lane != 100, shape=(length, 333))
    jc.scatter(target, got, index, lane != 100)
    jc.eval(got, target)
    np.testing.assert_array_equal(got.numpy(), values[place(i)].T * (i != 100))
    written = np.isin(np.arange(400), place(i[i != 100]))[:, None]
    np.testing.assert_array_equal(target.numpy(), (values * written).ravel())


@pytest.mark.parametrize(("size", "lanes"), [(1, 99), (50, 99), (50, 99_999), (1 << 20, 99_999)])
def test_records_are_summed_alone_in_copies_and_atomically(llvm, size, lanes):
    lane, i = jc.arange(llvm.UInt32, lanes), np.arange(lanes)
    target, want = jc.zeros(llvm.Float, 3 * size), np.zeros((size, 3))
    jc.scatter_add(target, llvm.Array3f(lane % 5, 1, lane % 3), lane * 7 % size, lane != 70)
    np.add.at(want, i * 7 % size, np.stack([i % 5, i**0, i % 3], 1) * (i != 70)[:, None])
    np.testing.assert_array_equal(target.numpy(), want.ravel())


def test_overlapping_records_and_their_derivatives(llvm):
    values = np.arange(202.0) % 9
    x = llvm.TensorXf(values)
    jc.enable_grad(x)
    y = x[2:] - 2 * x[1:-1] + 3 * x[:-2]
    np.testing.assert_array_equal(y.numpy(), np.convolve(values, [1, -2, 3], "valid"))
    jc.backward(y)
    np.testing.assert_array_equal(x.grad.numpy(), np.convolve(np.ones(200), [3, -2, 1]))


@pytest.mark.parametrize("offsets", [(0, None, 1), (1, 1, 0), (1, 0, 2, 0)])
def test_a_record_keeps_the_order_of_a_lanes_writes(cpu, offsets):
    builder, dtype, want = Builder(), VarType.UInt32, np.zeros((40, 4))
    first, true = builder.emit(Op.LANE, dtype) * 4, builder.literal(VarType.Bool, True)
    token = origin = builder.emit(Op.OPEN, dtype, attr=0)
    for number, offset in enumerate(offsets, 1):
        index = builder.emit(Op.LOAD, dtype, attr=1) if offset is None else first + offset
        value = builder.literal(dtype, number)
        token = builder.emit(Op.WRITE, dtype, (token, value, index, true), Access(checked=False))
        want[:, offset or 0] = number
    builder.emit(Op.COMMIT, dtype, (token, origin))
    buffers = [upload(cpu, dtype, values) for values in (np.zeros(160), np.arange(40) * 4)]
    launch(cpu, builder, 40, buffers)
    np.testing.assert_array_equal(as_ndarray(buffers[0]), want.ravel())


@pytest.mark.parametrize(
    ("dtype", "rows", "cols"), [("f16", 23, 70), ("f", 67, 17), ("f64", 13, 9), ("f", 1, 5)]
)
def test_products_cover_shapes_that_fill_no_block(llvm, dtype, rows, cols):
    tensor, rng = getattr(llvm, f"TensorX{dtype}"), np.random.default_rng(0)
    flat = type(tensor(np.zeros(1)).array)
    weights, bias, xs = (rng.integers(-2, 3, shape) for shape in ((rows, cols), rows, (cols, 150)))
    matrix, vector = coop.pack(tensor(weights), tensor(bias), layout="training")
    sums = coop.zeros_like(matrix, vector, dtype=VarType.Float32 if dtype == "f16" else None)
    x, active = coop.CoopVec(*map(flat, xs)), jc.arange(llvm.UInt32, 150) != 100
    y = jc.maximum(coop.matvec(matrix, x, vector), 0)
    coop.outer_product_accumulate(sums[0], y, x, active)
    coop.accumulate(sums[1], y, active)
    back = coop.matvec(matrix, jc.minimum(y, 1), transpose=True)
    ys, kept = np.maximum(weights @ xs + bias[:, None], 0), np.arange(150) != 100
    np.testing.assert_array_equal(back.numpy(), weights.T @ np.minimum(ys, 1))
    for total, want in zip(sums, [ys * kept @ xs.T, ys @ kept]):
        got = llvm.TensorXf(coop.unpack(total)).numpy()
        np.testing.assert_array_equal(got.reshape(want.shape), want)


@pytest.mark.parametrize("kind", ["TensorXf16", "TensorXf64"])
def test_matrix_products_cover_shapes_that_fill_no_block(llvm, compiled, kind):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-3, 4, shape) for shape in ((131, 133), (131, 35), (35,)))
    got = jc.matmul(*map(getattr(llvm, kind), (a, b, bias)), At=True)
    np.testing.assert_array_equal(got.numpy(), a.T @ b + bias)
    assert not engine.imports(LLVMDevice(ARM).compile(compiled[0]).code)


def test_state_that_all_lanes_share_stays_scalar(llvm):
    table, trips = np.arange(10.0) ** 2, np.arange(40) % 7
    source, limit = llvm.Float(table), llvm.UInt32(trips)

    def body(i, late, later, total):  # `later` is shared only for the first two iterations.
        return i + 1, limit, late, total + jc.gather(llvm.Float, source, i) + later

    state = *[llvm.UInt32(0)] * 3, llvm.Float(0)
    total = jc.while_loop(state, lambda i, *_: i < limit, body)[-1]
    want = [table[:n].sum() + n * max(n - 2, 0) for n in trips]
    np.testing.assert_array_equal(total.numpy(), want)
    assert "gather" not in cache.programs()[-1].binary.text
    count = jc.while_loop(state, lambda i, *_: i < limit, body)[0]
    np.testing.assert_array_equal(count.numpy(), trips)


def test_vectors_keep_their_memory_while_a_loop_needs_them(llvm):
    first, trips = np.arange(120.0).reshape(3, 40), np.arange(40) % 5
    a = coop.CoopVec(*map(llvm.Float, first))
    outside, limit = a + 1, llvm.UInt32(trips)
    _, p, q = jc.while_loop(
        (llvm.UInt32(0), a, a * 2),
        lambda i, p, q: i < limit,
        lambda i, p, q: (i + 1, q, coop.CoopVec(*list(p + outside)[::-1]) * 2),
    )
    want_p, want_q = first, first * 2
    for i in range(4):
        following = want_q, (want_p + first + 1)[::-1] * 2
        want_p, want_q = np.where(i < trips, following, (want_p, want_q))
    np.testing.assert_array_equal((p - q * 3).numpy(), want_p - want_q * 3)


@pytest.mark.parametrize("cpu", ["avx2", "slow gathers", "sse2"], indirect=True)
def test_generated_programs_run_on_older_processors(llvm):
    for seed in range(12):
        check(generate(seed), llvm)


@pytest.mark.parametrize("cpu", ["host"], indirect=True)
def test_kernels_compile_for_arm_without_library_calls(llvm):
    test_regular_and_irregular_indices_access_the_same_elements(llvm, "Float16")
    test_records_are_read_and_written_whole(llvm, "f16", 3)
    test_products_cover_shapes_that_fill_no_block(llvm, "f16", 23, 70)
    test_vectors_keep_their_memory_while_a_loop_needs_them(llvm)
    jc.eval(jc.sum(jc.sin(jc.arange(llvm.Float, 10))))
    binaries = [LLVMDevice(ARM).compile(program.kernel) for program in cache.programs()]
    assert len(binaries) >= 4
    assert {name for binary in binaries for name in engine.imports(binary.code)} == set()


@pytest.mark.parametrize("cpu", ["host"], indirect=True)
def test_code_and_scratch_do_not_grow_with_the_matrix_or_the_depth(llvm):
    def compiled(size, depth):
        matrix = llvm.TensorXf(np.eye(size))
        jc.flush_kernel_cache()
        x = coop.matvec(llvm.TensorXf(np.ones((size, 1))), coop.CoopVec(llvm.Float(1, 2)))
        for _ in range(depth):
            x = coop.matvec(matrix, x) + 1
        assert list(x[0]) == [1 + depth, 2 + depth]
        return max((program.binary for program in cache.programs()), key=lambda b: len(b.text))

    small = compiled(48, 2)
    assert len(compiled(480, 2).code) < 1.2 * len(small.code)
    assert compiled(48, 6).facts["scratch"] == small.facts["scratch"]


@pytest.mark.parametrize("cpu", ["host"], indirect=True)
def test_a_long_chain_stays_in_short_blocks_which_compile_in_linear_time(llvm):
    x = y = llvm.Float(0.5, 0)
    for _ in range(2000):
        y = y * x + x
    assert list(y) == [1, 0]
    module = binding.parse_assembly(cache.programs()[0].binary.text)
    assembly = engine._shared_machine(HOST).emit_assembly(module)
    assert max(block.count("\n") for block in assembly.split("BB0_")) < 1000


def test_the_loads_and_stores_of_a_wide_vector_stay_in_short_blocks(llvm):
    vector = coop.CoopVec([llvm.Float(i, 1) for i in range(200)])
    assert list(coop.matvec(np.ones((1, 200)), vector)[0]) == [19900, 200]
    blocks = cache.programs()[-1].binary.text.split(":\n")
    assert max(block.count(" x float>") for block in blocks) <= 128


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_a_call_that_cannot_be_linked_is_refused():
    text = "declare void @absent()\ndefine void @kernel() {\ncall void @absent()\nret void\n}"
    with pytest.raises(RuntimeError, match="calls absent"):
        engine.Library(engine.assemble(text, HOST), HOST)


def borrowed(memory, dtype, size, offset=0):
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))
    return Buffer(address, dtype, size, owner=memory)


@pytest.mark.skipif(sys.platform != "linux", reason="protects a page")
@pytest.mark.parametrize("lanes", [3, 131])
def test_loads_stop_at_the_end_of_borrowed_memory(cpu, lanes):
    memory, dtype = mmap.mmap(-1, 2 * mmap.PAGESIZE), VarType.Float64
    source = borrowed(memory, dtype, lanes, mmap.PAGESIZE - 8 * lanes)
    as_ndarray(source)[:] = np.arange(lanes)
    guard = ctypes.c_void_p(source.address + source.nbytes)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    builder, result = Builder(), cpu.pool.allocate(dtype, lanes)
    builder.emit(Op.STORE, dtype, [builder.emit(Op.LOAD, dtype, attr=0) + 1], 1)
    launch(cpu, builder, lanes, [source, result])
    np.testing.assert_array_equal(as_ndarray(result), np.arange(lanes) + 1)


@pytest.mark.parametrize(("dtype", "offset"), [(VarType.Int8, 3), (VarType.Float16, 2)])
def test_small_elements_are_gathered_from_any_address(cpu, dtype, offset):
    source = borrowed(mmap.mmap(-1, 256), dtype, 50, offset)
    as_ndarray(source)[:] = np.arange(-25, 25)
    indices, result = np.arange(70, dtype=np.uint32) * 7 % 50, cpu.pool.allocate(dtype, 70)
    builder = Builder()
    index, memory = (
        builder.emit(Op.LOAD, VarType.UInt32, attr=0),
        builder.emit(Op.MEMORY, dtype, attr=1),
    )
    value = builder.emit(Op.GATHER, dtype, (memory, index, index != 7), Access())
    builder.emit(Op.STORE, dtype, [value], 2)
    launch(cpu, builder, 70, [upload(cpu, VarType.UInt32, indices), source, result])
    np.testing.assert_array_equal(as_ndarray(result), (indices - 25.0) * (indices != 7))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped only when touched")
@pytest.mark.parametrize("bits", [8, 32])
def test_indices_reach_the_end_of_the_largest_array(cpu, bits):
    dtype, size, no_reserve = sized("u", bits), 2**32 - 1, 0x4000
    try:
        memory = mmap.mmap(-1, size * dtype.itemsize, mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("the system refuses a mapping of this size")
    huge, indices = borrowed(memory, dtype, size), np.uint32([5, 2**31 - 1, 2**31, size - 1])
    as_ndarray(huge)[indices] = [1, 2, 3, 4]
    builder, result = Builder(), cpu.pool.allocate(dtype, 4)
    index, true = builder.emit(Op.LOAD, VarType.UInt32, attr=0), builder.literal(VarType.Bool, True)
    source, target = (builder.emit(op, dtype, attr=1) for op in (Op.MEMORY, Op.OPEN))
    value = builder.emit(Op.GATHER, dtype, (source, index, true), Access())
    token = builder.emit(Op.WRITE, dtype, (target, value + 10, index, true), Access())
    builder.emit(Op.COMMIT, dtype, (token, target))
    builder.emit(Op.STORE, dtype, [value], 2)
    launch(cpu, builder, 4, [upload(cpu, VarType.UInt32, indices), huge, result])
    assert list(as_ndarray(result)) == [1, 2, 3, 4]
    assert list(as_ndarray(huge)[indices]) == [11, 12, 13, 14]


@pytest.mark.parametrize("cpu", ["host"], indirect=True)
def test_the_largest_launch_visits_every_lane_once(cpu):
    builder, lanes, dtype = Builder(), 2**32 - 1, VarType.UInt32
    lane, results = builder.emit(Op.LANE, dtype), [cpu.pool.allocate(dtype, 1) for _ in range(2)]
    for slot, combine in enumerate((ReduceOp.Add, ReduceOp.Max)):
        builder.emit(Op.REDUCE, dtype, [lane], (slot, combine))
    launch(cpu, builder, lanes, results)
    assert [as_ndarray(r)[0] for r in results] == [lanes * (lanes - 1) // 2 % 2**32, lanes - 1]


@pytest.mark.parametrize("cpu", ["host"], indirect=True)
def test_deeply_shared_logic_on_scalars_is_cut_for_llvm(llvm):
    masks = [jc.opaque(llvm.Bool, i == 3) for i in range(5)]
    for _ in range(20):
        masks = [a | b for a, b in zip(masks, [*masks[1:], masks[0]])]
    assert list(jc.select(masks[0], llvm.Float(1, 2), 0)) == [1, 2]
    assert "freeze" in cache.programs()[-1].binary.text
