"""The interpreter's instructions give the bits that a real Hopper card gives."""

import itertools
import os
import re

import numpy as np
import pytest

import jitcore as jc
from jitcore.backends import devices
from tests.ptx.device import simulated
from tests.ptx.driver import api
from tests.ptx.numbers import TYPES, decode, encode
from tests.ptx.support import launch, source

THREADS, BLOCKS = 128, 16
LANES = THREADS * BLOCKS


@pytest.fixture(autouse=True)
def _hopper():
    cuda = jc.JitBackend.CUDA
    real = jc.has_backend(cuda) and not os.environ.get("JITCORE_TEST_GPU")
    if not real or "sm_90a" not in devices.device(cuda).description:
        pytest.skip("needs a Hopper card")


def both(body, *args, **options):
    with simulated("sm_90a"):
        got = launch(source(body), *args, **options)
    return got, launch(source(body), *args, **options)


def expand(patterns):
    """All the lines that choices such as <a,b> stand for."""
    for pattern in patterns.strip().splitlines():
        parts = re.split(r"<(.*?)>", pattern.strip())
        choices = (part.split(",") if i % 2 else [part] for i, part in enumerate(parts))
        yield from map("".join, itertools.product(*choices))


# An opcode with the types of its operands, where T is its last type. Others are as written.
SINGLE = """
    <add,sub,mul.lo,mul.hi,min,max>.<u,s><16,32,64> T T T
    <div,rem>.<u,s><16,32,64> T T nonzero
    mad.<lo,hi>.<u,s><16,32,64> T T T T
    mul.wide.<u,s>32 b64 T T
    mad.wide.<u,s>16 b32 T T b32
    <neg,abs>.s<16,32,64> T T
    <shl.b,shr.u,shr.s><16,32,64> T T small
    shf.<l,r>.<clamp,wrap>.b32 T T T small
    bfe.<u,s><32,64> T T small small
    bfi.b<32,64> T T T small small
    <popc.b,clz.b,bfind.u><32,64> b32 T
    brev.b<32,64> T T
    prmt.b32 T T T T
    lop3.b32 T T T T <0xca,0x1e>
    <add,sub,mul>.rn.<f16,f16x2,bf16,bf16x2,f32,f64> T T T
    <add,mul>.<rz,rm,rp,rn.ftz,rn.sat>.f32 T T T
    fma.rn.<f16,f16x2,bf16,bf16x2,f32,f64,relu.f16x2> T T T T
    div.rn.<f32,f64> T T T
    <sqrt,rcp>.rn.<f32,f64> T T
    <neg,abs>.<f16,f16x2,bf16,bf16x2,f32,f64> T T
    <min,max>.<f16,bf16x2,f32,f64,NaN.f16x2,NaN.bf16,NaN.f32> T T T
    copysign.<f32,f64> T T T
    setp.<eq,ne,lt,ge,neu,ltu,equ,nan>.<f16,bf16,f32> pred T T
    set.<lt,neu>.u32.<f16x2,bf16x2,f32> b32 T T
    set.gt.f16x2.f16x2 T T T
    cvt.<rzi,rni>.<u16,s16,u32,s32,u64,s64>.<f16,bf16,f32,f64> R T
    cvt.rn.<f16,bf16,f32,f64>.<u16,s16,u32,s32,u64,s64> R T
    cvt.<rn,rz>.<f16,bf16>.<f32,f64> R T
    cvt.<rn,rm,rp>.f32.f64 R T
    cvt.<f32,f64>.<f16,bf16> R T
    cvt.<rn,rz,rn.relu>.<f16x2,bf16x2>.f32 R T T
    cvt.<rna,rn,rz>.tf32.f32 R T
    cvt.<rni,rmi,rpi>.<f16.f16,bf16.bf16,f32.f32,f64.f64> T T
    cvt.<u16,s32,u64,s64>.<s16,u16,s32,u64> R T
    cvt.<sat.u16,sat.s16>.<s32,u64> R T
    cvt.<s8,u8>.s32 b32 T
    cvt.s32.<s8,u8> R b32
    shfl.sync.<up,down,bfly,idx>.b32 T T small <0,31,0x181f,0x1800> 0xffffffff
    match.<any,all>.sync.b32 T small 0xffffffff
    redux.sync.<add.u,min.s,max.u,and.b,xor.b>32 T T 0xffffffff
    movmatrix.sync.aligned.m8n8.trans.b16 b32 b32
"""


def width(kind):
    return 32 if kind.endswith("x2") or kind in ("small", "pred") else 8 * TYPES[kind].itemsize


def samples(kind, rng):
    """Eight bytes for each lane: special values, ordinary ones and random bits."""
    if kind == "small":
        return rng.integers(0, 70, LANES, np.uint64)
    dtype = TYPES[kind]
    count = 8 * LANES // dtype.itemsize
    if "f" in kind:
        edges = [0, 0.5, 1, 1.5, 2.5, 2.0**-24, 2.0**-140, 65520, 2.0**31, 2.0**63, np.inf, np.nan]
        special = rng.choice(edges, count) * rng.choice([-1, 1], count)
        usual = rng.normal(size=count) * 2.0 ** rng.integers(-12, 12, count)
        with np.errstate(all="ignore"):
            special, usual = encode(special, kind), encode(usual, kind)
    else:
        limits = np.iinfo(dtype)
        special = rng.choice(np.array([0, 1, limits.min, limits.max], dtype), count)
        usual = rng.integers(-300, 300, count).astype(dtype)
    wild = np.frombuffer(rng.bytes(8 * LANES), dtype)
    return np.choose(rng.integers(0, 3, count), [special, usual, wild]).view(np.uint64)


_OWN = f"""mad.lo.u32 %r0, block, {THREADS}, t;
    mad.wide.u32 input, %r0, 8, input; mad.wide.u32 output, %r0, 8, output;"""


def single(line):
    """A kernel's body, its input, and the type of its result."""
    (opcode, *kinds), rng = line.split(), np.random.default_rng(0)
    aliases = dict(zip(("R", "T"), opcode.split(".")[-2:]))
    names, data, loads = [], [], []
    for i, kind in enumerate(kinds):
        if kind[0].isdigit():
            names.append(kind)
            continue
        kinds[i] = aliases.get("T" if kind == "nonzero" else kind, kind)
        bits = width(kinds[i])
        names.append(f"%{'p' if kind == 'pred' else 'hrd'[bits // 32]}{i + 1}")
        if i:
            loads.append(f"ld.global.b{bits} {names[i]}, [input+{8 * LANES * len(data)}];")
            data.append(samples(kinds[i], rng) | (kind == "nonzero") * 2)
    result = "selp.b32 %r1, 1, 0, %p1; st.global.b32 [output], %r1;"
    if kinds[0] != "pred":
        result = f"st.global.b{width(kinds[0])} [output], {names[0]};"
    body = f"{_OWN} {' '.join(loads)} {opcode} {', '.join(names)}; {result}"
    return body, np.array(data), kinds[0]


@pytest.mark.parametrize("pattern", SINGLE.strip().splitlines(), ids=str.strip)
def test_single_instructions(pattern):
    failures = []
    for line in expand(pattern):
        body, data, kind = single(line)
        got, want = both(body, data.tobytes(), 8 * LANES, THREADS, BLOCKS)
        dtype = TYPES["b32" if kind == "pred" else kind]
        wrong = got.view(f"u{dtype.itemsize}") != want.view(f"u{dtype.itemsize}")
        if "f" in kind:  # The bits of a NaN are not specified.
            wrong &= ~np.logical_and(*(np.isnan(decode(x.view(dtype), kind)) for x in (got, want)))
        for lane in np.flatnonzero(wrong.reshape(LANES, -1).any(1))[:2]:
            words = *data[:, lane], *(x.view(np.uint64)[lane] for x in (got, want))
            failures.append(f"{line}: {wrong.sum()} such as {' '.join(map(hex, words))}")
    assert not failures, "\n".join(failures)


def registers(first, count, bits=32):
    return [f"%{'r' if bits == 32 else 'd'}{first + i}" for i in range(count)]


def braces(names):
    return "{" + ", ".join(names) + "}"


def loads(names, start=0):
    """Each register from a row of the input that has an element for each thread."""
    size = 8 if names and "d" in names[0] else 4
    moves = (
        f"ld.global.b{8 * size} {x}, [%d0+{start + size * THREADS * i}];"
        for i, x in enumerate(names)
    )
    return f"mad.wide.u32 %d0, t, {size}, input; {' '.join(moves)}"


def stores(names):
    size = 8 if "d" in names[0] else 4
    moves = (f"st.global.b{8 * size} [%d0+{size * THREADS * i}], {x};" for i, x in enumerate(names))
    return f"mad.wide.u32 %d0, t, {size}, output; {' '.join(moves)}"


def whole(kind, nbytes):
    """Small whole numbers, whose products are exact. A tf32 also has low bits, to be ignored."""
    values = np.random.default_rng(nbytes).integers(-3, 4, nbytes // TYPES[kind].itemsize)
    return encode(values * (1 + 0.9 * 2.0**-10 * (kind == "tf32") * (values % 2)), kind).tobytes()


PRODUCTS = """
    16 <8,16> <f16 f16,f16 f32,bf16 f32>
    16 <4,8> tf32 f32
    8 4 f64 f64
    16 <4,8,16> f64 f64
"""


def product(line):
    rows, depth, kind, sums = line.split()
    bits, rows, depth = 64 if kind == "f64" else 32, int(rows), int(depth)
    shapes = (rows * depth, kind), (8 * depth, kind), (rows * 8, sums)
    counts = [size * TYPES[each].itemsize * 8 // bits // 32 for size, each in shapes]
    a, b, c = (registers(1 + 8 * i, count, bits) for i, count in enumerate(counts))
    name = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{sums}.{kind}.{kind}.{sums}"
    body = f"{loads(a + b)} {loads(c, 16384)} {name} {', '.join(map(braces, (c, a, b, c)))};"
    return body + stores(c), whole(kind, 16384) + whole(sums, 8192)


@pytest.mark.parametrize("line", list(expand(PRODUCTS)))
def test_fragments_of_products(line):
    np.testing.assert_array_equal(*both(*product(line), 8192, THREADS))


_FILL = """
    mul.lo.u32 %r0, t, 16;
FILL: mad.wide.u32 %d0, %r0, 1, input; add.u32 %r1, tile, %r0;
    cp.async.cg.shared.global [%r1], [%d0], 16;
    add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, 32768; @%p0 bra FILL;
    cp.async.wait_all; fence.proxy.async; bar.sync 0;
"""
GROUP_PRODUCTS = """
    <0,1,2,3> <f16 f16,bf16 f32> <held 0,held 1,shared 0 0,shared 1 1>
    <0,1,2,3> tf32 f32 <held,shared>
"""


def group_product(line):
    swizzle, kind, sums, place, *flips = line.split()
    d, held = registers(10, 32 if sums == "f16" else 64), registers(2, 4)
    fields = int(swizzle) << 62 | 1024 >> 4 << 32 | (2048 if int(swizzle) else 128) >> 4 << 16
    further = 32 if swizzle in "12" and "1" not in flips else 0
    name = (
        f"wgmma.mma_async.sync.aligned.m64n128k{8 if kind == 'tf32' else 16}.{sums}.{kind}.{kind}"
    )
    a = braces(held) if place == "held" else "%d2"
    body = f"""{_FILL} {loads(held)} shr.u32 %r1, tile, 4; cvt.u64.u32 %d1, %r1;
        add.u64 %d1, %d1, {fields + (further >> 4)}; add.u64 %d2, %d1, {4096 >> 4};
        wgmma.fence.sync.aligned;
        {name} {", ".join([braces(d), a, "%d1", "0", "1", "1", *flips])};
        {name} {", ".join([braces(d), a, "%d2", "1", "-1", "1", *flips])};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {stores(d)}"""
    return body, whole(kind, 32768)


@pytest.mark.parametrize("line", list(expand(GROUP_PRODUCTS)))
def test_descriptors_of_warpgroup_products(line):
    results = both(*group_product(line), 32768, THREADS)
    np.testing.assert_array_equal(*(x.view(TYPES[line.split()[2]]) for x in results))


@pytest.mark.parametrize("form", list(expand("x<1,2,4><,.trans>")))
def test_loads_and_stores_of_matrices(form):
    d, name = braces(registers(10, int(form[1]))), f"matrix.sync.aligned.m8n8.{form}.shared.b16"
    body = f"""{_FILL} mad.lo.u32 %r1, t, 48, tile; ld{name} {d}, [%r1]; bar.sync 0;
        mad.lo.u32 %r1, t, 16, tile; st{name.replace(".trans", "")} [%r1], {d}; bar.sync 0;
        ld.shared.v4.b32 {braces(registers(2, 4))}, [%r1]; {stores(registers(2, 4))}"""
    np.testing.assert_array_equal(*both(body, np.random.default_rng(0).bytes(32768), 2048, THREADS))


def tensor_copy(line_bytes):
    body = f"""add.u32 %r1, tile, 16384; setp.eq.u32 %p1, t, 0;
        @%p1 mbarrier.init.shared.b64 [%r1], 1; fence.proxy.async; bar.sync 0;
        @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%r1], {32 * line_bytes};
        mov.b32 %r2, 40; mov.b32 %r3, -3;
        @%p1 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [tile], [tensor, {{%r2, %r3}}], [%r1];
    WAIT: mbarrier.try_wait.parity.shared.b64 %p2, [%r1], 0; @!%p2 bra WAIT;
        @%p1 cp.async.bulk.global.shared::cta.bulk_group [output], [tile], {32 * line_bytes};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""

    def tensor(address):
        wide, narrow = api.cuuint64_t, api.cuuint32_t
        return api.cuTensorMapEncodeTiled(
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, address,
            [wide(75), wide(20)], [wide(160)], [narrow(line_bytes // 2), narrow(32)],
            [narrow(1), narrow(1)], api.CUtensorMapInterleave(0),
            api.CUtensorMapSwizzle((line_bytes // 32).bit_length()),
            api.CUtensorMapL2promotion(0), api.CUtensorMapFloatOOBfill(0),
        )  # fmt: skip

    return body, tensor


@pytest.mark.parametrize("line_bytes", [16, 32, 64, 128])
def test_swizzled_copies_of_a_tensor(line_bytes):
    body, tensor = tensor_copy(line_bytes)
    np.testing.assert_array_equal(*both(body, np.random.default_rng(0).bytes(4096), tensor=tensor))
