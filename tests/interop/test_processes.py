"""What needs a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jitcore as jc

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def python(*args, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "JITCORE_BACKEND": "llvm"} | variables
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


USES = {
    "jitcore": "import jitcore as jc; x = jc.sin(jc.arange(jc.Float, 9)); print(round(x[1], 3))",
    "numba": "import numba, math; print(round(numba.njit(lambda x: math.sin(x))(1.0), 3))",
    "torch": "import torch; print(round(torch.ones(1).sin().item(), 3))",
}

# A thread of PyTorch's drops an export, and is still waiting for the GIL when the program ends.
LATE_DELETER = """
import ctypes, sys, torch.distributed as group
group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
sys.setswitchinterval(100)
group.all_gather([torch.empty(1 << 22)], jc.arange(jc.Float, 1 << 22).torch(), async_op=True)
ctypes.PyDLL(None).usleep(100_000)
"""


@pytest.mark.parametrize("order", ["jitcore numba torch", "torch numba jitcore"])
def test_numba_and_torch_share_the_process_up_to_its_exit(order, torch):
    pytest.importorskip("numba")
    lines = [USES[name] for name in order.split() * 2]
    lines += ["torch.kept = [(x * 2).torch(), jc.from_dlpack(x.torch()), x.__dlpack__()]"]
    lines += ["torch.kept += [torch.kept, jc.from_dlpack(torch.ones(2)).torch()]"]
    lines += [LATE_DELETER] * (sys.platform == "linux")
    assert python("-c", "\n".join(lines), GLOO_SOCKET_IFNAME="lo").split() == ["0.841"] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_data_parallel_training_matches_one_process(on, torch, tmp_path):
    ranks = min(2, torch.cuda.device_count()) if on.device == "cuda" else 2
    script = ROOT / "examples" / "data_parallel.py", "--steps", 30, "--out"
    alone = python(*script, tmp_path / "alone", JITCORE_BACKEND=on.name)
    # The processes meet through files, so that nothing listens beyond the loopback interface.
    together = python(
        *("-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
        *("--rdzv-endpoint", tmp_path / "agents"),
        *(*script, tmp_path / "together", "--rendezvous", (tmp_path / "ranks").as_uri()),
        JITCORE_BACKEND=on.name,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    losses = [float(text.split("loss ")[1].split()[0]) for text in (alone, together)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and losses[0] < 0.3
    expected, found = load_file(tmp_path / "alone"), load_file(tmp_path / "together")
    assert len(expected) == 6
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it builds a .so")
@pytest.mark.parametrize("version", ["12020", "13000"])
def test_driver_calls_for_streams_and_two_gpus_on_a_stand_in(tmp_path, version):
    if jc.has_backend(jc.JitBackend.CUDA):
        pytest.skip("the real driver might be loaded in its place")
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "stand_in.c"], check=True)
    output = python(HERE / "stand_in.py", library, LD_LIBRARY_PATH=str(tmp_path), DRIVER=version)
    assert output == "done\n"
