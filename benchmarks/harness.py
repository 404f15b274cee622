"""Workloads, libraries, and how one is timed on the other."""

import contextlib
import importlib
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Workload:
    """One job, written for several libraries.

    A builder takes a `Library` and returns `(step, check)`. `step()` does the work once and returns
    the result, and `check(result)` raises AssertionError unless that agrees with NumPy.
    """

    group: str
    peer: tuple[str, str]  # Whom to beat, on the CPU and on the GPU.
    target: tuple[float | None, float | None]  # By how much.
    builders: dict[str, Callable] = field(default_factory=dict)


WORKLOADS: dict[str, Workload] = {}


def add(name, group, builder, target=(None, None), peer=("drjit", "drjit")):
    """Register a builder that runs unchanged on jitcore and, if that is the peer, on Dr.Jit."""
    libraries = ["jitcore", "drjit"] if "drjit" in peer else ["jitcore"]
    WORKLOADS[name] = Workload(group, peer, target, dict.fromkeys(libraries, builder))


def written_for(library, *names):
    """A decorator for another library's version of workloads."""

    def register(builder):
        for name in names:
            WORKLOADS[name].builders[library] = builder
        return builder

    return register


class Library:
    """One library on one back end."""

    def __init__(self, name, backend):
        self.name, self.gpu = name, backend == "cuda"
        self.is_jit = name in ("jitcore", "drjit")
        if self.is_jit:
            self.ops = importlib.import_module(name)
            self.types = importlib.import_module(f"{name}.{backend}{'.ad' * (name == 'drjit')}")
            self.nn = importlib.import_module(f"{name}.nn")
            self.ops.eval(self.types.Float(1, 2))  # Starts the device.
        elif self.gpu and name not in ("jax", "warp"):
            self.torch = importlib.import_module("torch")

    def size(self, cpu, gpu):
        return 1 << (gpu if self.gpu else cpu)

    def upload(self, kind, values):
        return self.evaluated(kind(values))

    def evaluated(self, value):
        self.ops.eval(value)
        return value

    def wait(self):
        if self.is_jit:
            self.ops.sync_thread()
        elif hasattr(self, "torch"):
            self.torch.cuda.synchronize()

    def memory(self):
        """Bytes: the process's peak on the CPU, and all that the pools hold on the GPU."""
        if not self.gpu:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        from cuda.bindings import driver

        driver.cuInit(0)
        driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        _, free, total = driver.cuMemGetInfo()
        driver.cuCtxPopCurrent()
        return total - free

    def device_time(self, step):
        """The seconds that the launches of a step take, with the GPU kept busy ahead of them."""
        with self.ops.scoped_set_flag(self.ops.JitFlag.KernelHistory):
            totals = []
            for _ in range(5):
                step(), step()
                history = self.ops.kernel_history()
                totals.append(sum(k["execution_time"] for k in history[len(history) // 2 :]))
        return statistics.median(totals) / 1e3


def measure(workload, library, seconds):
    """`first` includes compilation. `step` is the median wall time of tracing, launching and
    waiting. Both are in seconds."""
    before = library.memory() if library.gpu else 0
    step, check = workload.builders[library.name](library)

    library.wait()
    times, spent = [], 0
    while len(times) < 6 or spent < seconds:
        result = None  # Its memory is free for the next one.
        start = time.perf_counter()
        result = step()
        library.wait()
        times.append(time.perf_counter() - start)
        spent += times[-1] * (len(times) > 1)
    first, *times = times
    row = {"first": first, "step": statistics.median(times), "memory": library.memory() - before}
    try:
        check(result)
    except AssertionError as error:
        row["wrong"] = str(error) or "the result differs"
    if library.is_jit and library.gpu:
        with contextlib.suppress(KeyError):
            row["device"] = library.device_time(step)
    return row


def uniform(seed, shape, low=0.0, high=1.0):
    return low + (high - low) * np.random.default_rng(seed).random(shape, dtype=np.float32)


def assert_close(got, want, tolerance):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error <= tolerance, f"relative error {error:.1e}"
