"""PCG32 and rng: published streams, distributions, and state that stays small."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jitcore as jc
from jitcore.random.generator import philox

STREAM = [0xA15C02B7, 0x7B47F409, 0xBA1D3330, 0x83D2F293, 0xBFA4784B, 0xCBED606E]


def test_pcg32_gives_the_published_stream_in_both_directions(t):
    rng = t.PCG32(3, 42, 54)
    forward = [rng.next_uint32() for _ in range(4)] + [rng.next_uint64()]
    backward = [rng.prev_uint64(), rng.prev_uint32()]
    neighbour = t.PCG32(1, 43, 55).next_uint32()
    jc.eval(forward, backward)
    last = STREAM[5] << 32 | STREAM[4]
    assert [x[0] for x in forward + backward] == [*STREAM[:4], last, last, STREAM[3]]
    assert forward[0][1] == neighbour[0]


def test_pcg32_floats_come_from_one_draw_each(t):
    rng = t.PCG32(initstate=42, initseq=54)
    uniform = [rng.next_float32(), rng.next_float64(), rng.next_float(t.Float16)]
    normal = [rng.next_float32_normal(), rng.next_float64_normal(), rng.next_float16_normal()]
    assert (
        [type(x) for x in uniform] == [type(x) for x in normal] == [t.Float, t.Float64, t.Float16]
    )
    units = np.array(STREAM) / 2**32
    assert_allclose(
        [x[0] for x in uniform + normal], [*units[:3], *stats.norm.ppf(units[3:])], 1e-3
    )
    assert rng.prev_float16_normal()[0] == normal[2][0]


def test_extreme_draws_stay_in_range(t):
    rng = t.PCG32()
    # These states give the words 0 and 0xffffffff.
    rng.state = t.UInt64(0, 0x07FFFE0000000000)
    assert list(t.PCG32(rng).next_uint32()) == [0, 2**32 - 1]
    for kind in t.Float16, t.Float, t.Float64:
        assert t.PCG32(rng).next_float(kind)[1] < 1
        assert np.all(np.isfinite(t.PCG32(rng).next_float_normal(kind)))


def test_masks_jumps_and_distances(t):
    rng = t.PCG32(1, 42, 54)
    start = t.PCG32(rng)
    rng.next_uint32(t.Bool(False, True))
    assert list(rng.next_uint32()) == STREAM[:2]
    assert (start + 5).next_uint32()[0] == STREAM[5]
    assert (start + 2**40 - (2**40 - 3)).next_uint32()[0] == STREAM[3]
    assert (start + t.Int64(4) - t.Int64(2)).next_uint32()[0] == STREAM[2]
    assert [(start + n - start)[0] for n in (12345, -7)] == [12345, -7]


def test_bounded_draws_have_no_bias(t):
    rng = t.PCG32(6000)
    narrow, wide = rng.next_uint32_bounded(3 << 30), rng.next_uint64_bounded(3 << 62)
    jc.eval(narrow, wide)
    for thirds in narrow.numpy() >> 30, wide.numpy() >> 62:
        assert_allclose(np.bincount(thirds.astype(int)), [2000] * 3, 0.08)
    assert t.PCG32(1, 42, 54).next_uint32_bounded(1000)[0] == STREAM[0] % 1000


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["PCG32", "rng"])
def test_the_first_draws_have_the_kernel_of_all_later_ones(t, launches, kind, frozen):
    generator = t.PCG32(100) if kind == "PCG32" else jc.rng(3)

    def step(generator):
        x = generator.next_float32() if kind == "PCG32" else generator.random(t.Float, 100)
        jc.eval(y := jc.sin(x), generator)
        return y

    step, largest = jc.freeze(step) if frozen else step, set()
    for _ in range(3):
        step(generator)
        largest.add(max(launches(), key=lambda kernel: kernel["operation_count"])["hash"])
    assert len(largest) == 1


def test_the_second_step_has_the_kernel_of_all_later_ones(t, launches):
    pcg, largest = t.PCG32(100), []
    for _ in range(3):
        jc.eval(jc.sin(pcg.next_float32()))
        largest.append(max(launches(), key=lambda kernel: kernel["operation_count"])["hash"])
    assert largest[1] == largest[2]


def test_a_new_seed_compiles_nothing(t, launches):
    for seed in range(3):
        jc.eval(t.PCG32(10, seed).next_float32() + jc.rng(seed).random(t.Float, 10))
    assert len({kernel["hash"] for kernel in launches()}) == 1


def test_a_generator_used_once_stores_no_state(t):
    rng = t.PCG32(10)
    jc.eval(rng.next_float32() + rng.next_float32())
    assert rng.state.state is jc.VarState.Unevaluated


@pytest.mark.parametrize("kind", ["pcg", "masked", "rng", "opaque"])
def test_kernels_neither_grow_nor_recompile(t, launches, kind):
    pcg, mask = t.PCG32(50), t.Bool(np.arange(50) % 3 > 0)
    rng = jc.rng(5)
    if kind == "opaque":
        rng.random(t.Float, 1)
        jc.make_opaque(rng)
    draw = {"pcg": pcg.next_float32, "masked": lambda: pcg.next_float32(mask)}.get(
        kind, lambda: rng.random(t.Float, 50)
    )
    steps, results = [], set()
    for _ in range(12):
        results.add((draw() + draw()).numpy()[1])
        steps.append([(kernel["operation_count"], kernel["cache_hit"]) for kernel in launches()])
    assert steps[4:] == [steps[4]] * 8
    assert all(hit for _, hit in steps[4])
    assert len(steps[4]) == 1 + (kind == "opaque")
    assert len(results) == 12


def test_philox_gives_the_published_answers(t):
    zeros = philox([t.UInt32(0)] * 4, [t.UInt32(0)] * 2, rounds=10)
    assert [word[0] for word in zeros] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_rng_distributions(t):
    rng, n = jc.rng(1), 4000
    uniform = [rng.uniform(kind, n, -1, 3) for kind in (t.Float16, t.Float, t.Float64)]
    normal = [rng.normal(kind, n, 1, 2) for kind in (t.Float, t.Float64)]
    vectors = rng.normal(t.ArrayXf, (5, n))
    dice = rng.integers(t.Int, n, -2, 3, endpoint=True)
    thirds = rng.integers(t.UInt32, n, 3 << 30) % 3
    everything = rng.integers(t.Int64, n, -(2**63), 2**63)
    jc.eval(uniform, normal, vectors, dice, thirds, everything)
    samples = [(x.numpy(), stats.uniform(-1, 4)) for x in uniform]
    samples += [(x.numpy(), stats.norm(1, 2)) for x in normal]
    samples += [
        (vectors.numpy().ravel(), stats.norm()),
        (everything.numpy() / 2**64, stats.uniform(-0.5)),
    ]
    for values, law in samples:
        assert stats.kstest(values.astype(float), law.cdf).pvalue > 1e-3
    assert_allclose(np.corrcoef(vectors.numpy()), np.eye(5), atol=0.06)
    assert_allclose(np.bincount(dice.numpy() + 2), [n / 6] * 6, 0.15)
    assert_allclose(np.bincount(thirds.numpy()), [n / 3] * 3, 0.1)


def test_rng_shapes_seeds_and_clones(t):
    rng = jc.rng(seed=3)
    twin = rng.clone()
    first = rng.random(t.TensorXf, (2, 3))
    assert_array_equal(first.numpy().ravel(), twin.random(t.Float, 6))
    assert_array_equal(first.numpy().ravel(), jc.rng(t.UInt32(3)).random(t.Float, 6))
    assert_array_equal(rng.clone().random(t.Float, 6), rng.random(t.Float, 6))
    assert rng.random(t.Matrix2f, 6).shape == (2, 2, 6)
    assert rng.integers(t.Array2u, (2, 6), 5, t.UInt32(6)).numpy().tolist() == [[5] * 6] * 2
    assert 2 <= rng.uniform(float, 1, 2, 3) < 3
    with pytest.raises(TypeError, match="floats"):
        rng.random(t.Int, 3)
    with pytest.raises(ValueError, match="from 3 to 3"):
        rng.integers(t.Int, 1, 3, 3)


def test_permutations(t):
    rng = jc.rng()
    order = list(rng.permutation(t.UInt32, 20))
    assert order != sorted(order) == list(range(20))
    assert sorted(rng.permutation(jc.arange(t.Float, 20))) == list(range(20))
    columns = rng.permutation(t.TensorXi(np.arange(40).reshape(2, 20)), axis=1).numpy()
    assert_array_equal(columns[1], columns[0] + 20)


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_generators_are_loop_state(t, mode):
    def body(i, total, pcg, rng):
        return i - 1, total + pcg.next_float32() + rng.random(t.Float, 2), pcg, rng

    pcg, rng = t.PCG32(2), jc.rng(4)
    twins = t.PCG32(pcg), rng.clone()
    draws = np.array([twins[0].next_float32() + twins[1].random(t.Float, 2) for _ in range(3)])
    state = t.Int(3, 1), t.Float(0), pcg, rng
    total = jc.while_loop(state, lambda i, *_: i > 0, body, mode=mode)[1]
    assert_allclose(total, [draws[:, 0].sum(), draws[0, 1]], 1e-6)
    assert_array_equal(rng.random(t.Float, 5), twins[1].random(t.Float, 5))


def test_a_captured_generator_is_refused(t):
    pcg, rng = t.PCG32(2), jc.rng()
    for draw in pcg.next_float32, lambda: rng.random(t.Float, 2):
        with pytest.raises(RuntimeError, match="state"):
            jc.while_loop([t.Float(0, 1)], lambda x: x < 3, lambda x, draw=draw: [x + draw()])


def test_a_captured_generator_is_refused_through_an_inner_branch(t):
    rng = jc.rng()

    def body(x):
        return [jc.if_stmt((rng,), x > 0, lambda r: x + r.random(t.Float, 2), lambda r: x + 1)]

    with pytest.raises(RuntimeError, match="state"):
        jc.while_loop([t.Float(0, 1)], lambda x: x < 3, body)


def test_python_control_flow_finds_the_generators(t):
    @jc.syntax
    def walk(pcg, rng):
        i, total = t.UInt32(0), t.Float(0)
        while i < 4:
            if i % 2 == 0:
                total += rng.random(t.Float, 3) + t.Float(pcg.next_uint32_bounded(3 << 30) % 5)
            i += 1
        return total

    pcg, rng = t.PCG32(3), jc.rng()
    draws = [rng.random(t.Float, 3) + pcg.next_uint32_bounded(3 << 30) % 5 for _ in range(2)]
    assert_allclose(walk(t.PCG32(3), jc.rng()), draws[0] + draws[1], 1e-6)


def test_frozen_functions_draw_fresh_numbers(t):
    def step(pcg, rng):
        return pcg.next_float32() + rng.random(t.Float, 3)

    frozen = jc.freeze(step)
    plain, replayed = (t.PCG32(3), jc.rng()), (t.PCG32(3), jc.rng())
    for _ in range(8):
        assert_array_equal(frozen(*replayed), step(*plain))


@pytest.mark.parametrize("control", ["loop", "branch"])
def test_generators_that_advance_under_control_flow_do_not_grow(t, launches, control):
    def draw(x, pcg, rng):
        return x + pcg.next_float32() + rng.random(t.Float, 4), pcg, rng

    state, steps = (t.Float(0, 1, 2, 3), t.PCG32(4), jc.rng()), []
    for _ in range(7):
        start = t.Float(state[0]), *state[1:]
        if control == "loop":
            x = jc.while_loop(start, lambda x, *_: x < 3, draw)[0]
        else:
            x = jc.if_stmt(start, start[0] > 1, lambda *s: draw(*s)[0], lambda x, *_: x)
        jc.eval(x)
        steps.append([kernel["cache_hit"] for kernel in launches()])
    assert steps[4:] == [[True]] * 3


def test_one_generator_serves_loops_of_different_widths(t):
    rng, totals = jc.rng(), []
    for width in 3, 5:

        def body(x, rng, width=width):
            return x + rng.random(t.Float, width), rng

        totals += (
            jc.while_loop((jc.zeros(t.Float, width), rng), lambda x, _: x < 2, body)[0]
            .numpy()
            .tolist()
        )
    assert len(set(totals)) == 8


@pytest.mark.parametrize("kind", ["rng", "pcg"])
def test_a_generator_that_threads_share_does_not_repeat_itself(kind):
    rng, pcg, interval = jc.rng(seed=1), jc.llvm.PCG32(), sys.getswitchinterval()
    draw = pcg.next_uint64 if kind == "pcg" else lambda: rng.random(jc.llvm.Float64, 1)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            drawn = list(pool.map(lambda _: draw().item(), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn)


def test_philox_gives_the_published_block_and_counts_under_its_mask(t):
    generator = t.Philox4x32(0, t.UInt32(0, 0), iterations=10)
    twin, block = pickle.loads(pickle.dumps(generator)), generator.next_uint32x4(t.Bool(1, 0))
    assert block.numpy()[:, 0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert list(generator.counter.w) == [1, 0]
    assert twin.next_float32x4().x[0] == (0x6627E8D5 >> 9) / 2**23


def test_philox_counts_on_in_loops_and_fragments(t):
    def draw(generator):
        return generator.next_uint32x4().x

    plain, looped, traced = (t.Philox4x32(1, t.UInt(0, 1)) for _ in range(3))
    expected = [list(draw(plain)) for _ in range(3)]
    fragment = jc.fragment(draw)
    assert [list(fragment(traced)) for _ in range(3)] == expected
    with pytest.raises(RuntimeError, match="captured"):
        jc.while_loop((t.UInt(0, 0),), lambda i: i < 3, lambda i: (i + 1 + draw(plain),))
    state = t.UInt(0, 0), looped, t.UInt(0)
    *_, last = jc.while_loop(state, lambda i, *_: i < 3, lambda i, g, _: (i + 1, g, draw(g)))
    assert list(last) == expected[2]
