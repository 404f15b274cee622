"""jitcore's own CUDA device, on a simulated card."""

import contextlib
import functools
import importlib
import math
import os

from jitcore.backends import devices
from jitcore.backends.buffers import PADDING
from jitcore.backends.interface import JitBackend
from tests.ptx.driver import Driver, api

_installed = contextlib.ExitStack()


@contextlib.contextmanager
def replaced(table, entries):
    """Change some entries of a dictionary for the length of a block."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            table.pop(key, None)
        table.update(before)


class _Bounded:
    """A launcher whose kernel may not touch the padding that the pool adds to its buffers."""

    def __init__(self, gpu, launcher):
        self._gpu, self._launcher = gpu, launcher

    def __getattr__(self, name):
        return getattr(self._launcher, name)

    def __call__(self, lanes, buffers, arguments):
        if self._gpu.device.transcript is not None:
            return self._launcher(lanes, buffers, arguments)
        driver = self._gpu.driver
        ends = [(x.address + x.nbytes, -x.nbytes % PADDING) for x in buffers if x.owner is None]
        with driver.lock:
            driver.memory.paddings = sorted({(end, end + more) for end, more in ends})
            try:
                self._launcher(lanes, buffers, arguments)
            except BaseException:  # Only a kernel that ends resets the counters of blocks.
                driver.cuMemsetD32Async(self._gpu.device.counters_address, 0, 2, None)
                raise
            finally:
                driver.memory.paddings = []


class SimulatedGpu:
    """A driver, and a device that tells it what only jitcore knows: where each array lies."""

    def __init__(self, model):
        self.driver = Driver(model)
        self._functions = self.driver.functions()
        # Unlike an H100, the model sm_90 is held to the instructions that later cards have too.
        forced = {"JITCORE_CUDA_TARGET": model} if model == "sm_90" else {}
        with replaced(vars(api), self._functions), replaced(os.environ, forced):
            self.device = device = importlib.import_module("jitcore.backends.cuda.device").start()
        load, allocate = device.load, device.pool.allocate

        def poisoned(*args):
            """Or recycled memory may hold the very result that a kernel fails to write."""
            buffer = allocate(*args)
            if device.pool.lender is None:
                self.driver.memory.poison(buffer.address, buffer.nbytes)
            return buffer

        device.load, device.pool.allocate = lambda *args: _Bounded(self, load(*args)), poisoned

    @contextlib.contextmanager
    def in_use(self, allowance=math.inf):
        """Within the block, this holds the arrays of `jitcore.cuda`. Gives the driver."""
        self.driver.card.allowance = allowance
        with (
            replaced(vars(api), self._functions),
            replaced(devices.started, {(JitBackend.CUDA, 0): self.device}),
            replaced(devices.current, {JitBackend.CUDA: self.device}),
        ):
            yield self.driver


_gpu = functools.cache(SimulatedGpu)


def simulated(model, allowance=math.inf):
    """Use a card for the length of a `with` block. It does not become the default back end."""
    devices.default_backend()
    return _gpu(model).in_use(allowance)


def install(model):
    """Simulate a card for the rest of the process."""
    return _installed.enter_context(_gpu(model).in_use())
