import numpy as np
import pytest

import jitcore as jc
from jitcore.runtime.recording import Recorder
from jitcore.runtime.script import Script
from jitcore.tracing.node import data


def work(t, x, index):
    """Fills, copies, a reduction, a scan, a checked access and temporaries that share memory."""
    wide = jc.full(t.Float64, 0.1, len(x))
    jc.scatter_add(wide, t.Float64(x), index)
    y = t.Float(x)
    y[0] = 5
    for _ in range(4):
        jc.eval(y := y * 2)
    return jc.cumsum(y) + jc.sum(y) + t.Float(wide)


def test_a_transcript_repeats_commands_on_other_memory(native):
    if native.name != "cuda":
        pytest.skip("only the GPU makes transcripts")
    x, index = native.Float(np.arange(9)), native.UInt32(np.arange(9))
    device, script, nodes = x._node.device, Script(), [x._node, index._node]
    with (recorder := Recorder(nodes, script)).listening():
        jc.eval(result := work(native, x, index))
    lines = recorder.lines(dict(zip(nodes, "xi")), [result._node], lambda _: None)
    script.lines += [*lines, "return [output0.buffer]"]
    replay = script.compile("replay", "x, i")
    transcript = device.transcribe(
        lambda buffers: replay(*(data(device, buffer) for buffer in buffers)),
        [(node.dtype, node.width) for node in nodes],
    )
    assert transcript.scratch_bytes <= 6 * 1024
    scratch = native.UInt8(np.zeros(transcript.scratch_bytes))
    other, good, bad = native.Float(np.ones(9)), native.UInt32([3] * 8 + [1]), index + 1
    jc.eval(bad)
    transcript.issue(*(a._node.buffer.address for a in (scratch, other, good, result)))
    assert list(result) == list(work(native, other, good))
    transcript.issue(*(a._node.buffer.address for a in (scratch, other, bad, result)))
    with pytest.raises(IndexError, match="9"):
        jc.sync_thread()
