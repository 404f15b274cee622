"""The interpreter refuses what PTX leaves undefined, and runs the nearest thing that is right."""

import re

import numpy as np
import pytest

from tests.ptx.device import simulated
from tests.ptx.support import launch, source
from tests.ptx.table import Fault

WRITE, READ = "st.shared.b32 [mine], t;", "ld.shared.b32 %r1, [%r0];"
NEXT_LANE, NEXT_WARP = "xor.b32 %r0, mine, 4;", "xor.b32 %r0, mine, 128;"
BLOCK, WARP = "bar.sync 0;", "bar.warp.sync 0xffffffff;"
COPY = "mad.lo.u32 %r0, t, 16, tile; cp.async.cg.shared.global [%r0], [input], 16;"
COMMIT = "cp.async.commit_group;"
OPERANDS = (
    f"""{WRITE} shr.u32 %r0, tile, 4; cvt.u64.u32 %d0, %r0; mov.b32 %r2, 0; mov.b32 %r3, 0;"""
)
PROXY, FENCE = "fence.proxy.async;", "wgmma.fence.sync.aligned;"
PRODUCT = """wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r2, %r3}, %d0, %d0, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
WAIT, READY = "wgmma.wait_group.sync.aligned 0;", f"{OPERANDS} {PROXY} {BLOCK}"
BARRIER = f"""setp.eq.u32 %p1, t, 0; add.u32 %r9, tile, 4096;
    @%p1 mbarrier.init.shared.b64 [%r9], 1; {BLOCK}"""
FETCH = """@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%r9], 1024;
    @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [tile], [input], 1024, [%r9];"""
PHASE = "mbarrier.try_wait.parity.shared.b64 %p2, [%r9], 0;"
PUBLISH = "setp.eq.u32 %p1, block, 0; @!%p1 bra POLL; st.global.b32 [output], 7;"
POLL = """st.volatile.global.b32 [output+4], 1;
    POLL: ld.volatile.global.b32 %r1, [output+4]; setp.eq.u32 %p2, %r1, 0; @%p2 bra POLL;"""
SEE = "ld.global.b32 %r1, [output];"

# A kernel with choices <wrong|right>, and what the fault says.
CASES = {
    "a read after another warp's write": (
        f"{NEXT_WARP} {WRITE} <{WARP}|{BLOCK}> {READ}", "a write"),
    "a read after another lane's write": (f"{NEXT_LANE} {WRITE} <|{WARP}> {READ}", "a write"),
    "a write after another warp's read": (f"{NEXT_WARP} {READ} <{WARP}|{BLOCK}> {WRITE}", "a read"),
    "a write after another lane's read": (f"{NEXT_LANE} {READ} <|{WARP}> {WRITE}", "a read"),
    "a write after a read by two lanes": (
        f"or.b32 %r0, mine, <4|0>; {READ} ld.shared.b32 %r1, [mine]; {WRITE}", "a read"),
    "two values for one place": ("st.shared.b32 [tile], <t|block>;", "different values"),
    "a read after atomics": (
        f"red.shared.add.u32 [tile], 1; <|{BLOCK}> ld.shared.b32 %r1, [tile];", "an atomic"),
    "a barrier that one warp only arrives at": (
        f"""{NEXT_WARP} setp.ge.u32 %p1, t, 32; @%p1 bra LATE; <{READ}|{WRITE}> bar.arrive 1, 128;
        <{READ}|> bra END; LATE: <{WRITE}|> bar.sync 1, 128; {READ} END:""", "race"),
    "a barrier in a branch": (
        f"setp.lt.u32 %p1, <t|block>, 32; @%p1 bra END; {BLOCK} END: {BLOCK}", "never come"),
    "a shuffle in a branch": (
        """setp.ge.u32 %p1, %laneid, 16; @%p1 bra END;
        shfl.sync.bfly.b32 %r1, t, 1, 31, <0xffffffff|0xffff>; END:""", "never come"),
    "a copy that is not waited for": (
        f"{COPY} {COMMIT} {COMMIT} cp.async.wait_group <2|1>; {READ}", "not waited for"),
    "a product with no proxy fence": (
        f"{OPERANDS} <|{PROXY}> {BLOCK} {FENCE} {PRODUCT} {WAIT}", "fence.proxy.async"),
    "a product with no fence": (f"{READY} <|{FENCE}> {PRODUCT} {WAIT}", "wgmma.fence"),
    "a write under a product": (
        f"{READY} {FENCE} {PRODUCT} <{BLOCK} {WRITE}|> {WAIT} {BLOCK} {WRITE}", "still be reading"),
    "a write to a product's sums": (
        f"{READY} {FENCE} {PRODUCT} <mov.b32 %r2, 0;|> {WAIT}", "under way"),
    "a bulk copy that is not waited for": (
        f"{BARRIER} {FETCH} <|{PHASE}> ld.shared.b32 %r1, [mine];", "not waited for"),
    "a phase that never ends": (f"{BARRIER} <|{FETCH}> {PHASE}", "never come"),
    "no fence before a flag": (f"{PUBLISH} <|membar.gl;> {POLL} membar.gl; {SEE}", "a fence"),
    "no fence after a flag": (f"{PUBLISH} membar.gl; {POLL} <|membar.gl;> {SEE}", "a fence"),
    "a flag that is never set": (POLL.replace("], 1;", "], <0|1>;"), "never come"),
    "a stale cache": (
        "mad.wide.u32 %d0, block, 4, output; st.global.b32 [%d0], 1; ld.global<.nc|>.b32 t, [%d0];",
        "read-only cache"),
    "a misaligned vector": ("ld.global.v2.b32 {%r1, %r2}, [input+<4|8>];", "aligned"),
    "a global address": ("ld.global.b32 %r1, [input+<4096|4092>];", "out of bounds"),
    "a shared address": ("ld.shared.b32 %r1, [tile+<32768|32764>];", "out of bounds"),
    "a local address": (".local .b32 own[2]; st.local.b32 [own+<8|4>], t;", "out of bounds"),
    "a register with no value": ("<|mov.b32 %r0, tile;> " + READ, "aligned|out of bounds"),
    "an unknown instruction": ("<dp4a.u32|mad.lo>.u32 %r1, t, t, t;", r"dp4a.u32.u32 %r1, t"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_wrong_kernel_faults_and_the_right_one_runs(name):
    body, message = CASES[name]
    wrong, right = (re.sub(r"<([^|]*)\|([^>]*)>", side, body) for side in (r"\1", r"\2"))
    with simulated("sm_90a"):
        launch(source(right), threads=128, blocks=2)
        with pytest.raises(Fault, match=message):
            launch(source(wrong), threads=128, blocks=2)


@pytest.mark.parametrize(
    ("instruction", "lacks", "has"),
    [
        ("redux.sync.max.u32 %r1, t, 0xffffffff;", "sm_75", "sm_86"),
        ("red.global.add.v2.f32 [output], {0f3f800000, 0f3f800000};", "sm_86", "sm_120"),
        (FENCE, "sm_120", "sm_90a"),
    ],
)
def test_a_card_has_only_its_own_instructions(instruction, lacks, has):
    with simulated(has):
        launch(source(instruction, has), threads=128)
    with simulated(lacks), pytest.raises(Fault, match="needs sm_"):
        launch(source(instruction, lacks), threads=128)


def test_blocks_start_out_of_order():
    ticket = """atom.global.add.u32 %r1, [output], 1; mad.wide.u32 %d0, %r1, 4, output;
        st.global.b32 [%d0+4], block;"""
    with simulated("sm_75"):
        count, *order = launch(source(ticket, "sm_75"), threads=1, blocks=9).view(np.uint32)[:10]
    assert count == 9 and order != sorted(order) == list(range(9))
