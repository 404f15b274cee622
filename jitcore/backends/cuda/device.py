"""The GPU device: one stream in the primary context."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import numpy as np

from jitcore.backends.buffers import Buffer, Lent, Pool
from jitcore.backends.cuda import driver, reports, targets, transcripts
from jitcore.backends.cuda.driver import Relaxed, api, checked
from jitcore.backends.cuda.emitter import generate, lower_for
from jitcore.backends.cuda.launcher import Gpu, Launcher
from jitcore.backends.interface import Binary, Commands, JitBackend, Transcript, Unavailable
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.gemm import Problem, Tiling
from jitcore.ir.kernel import Kernel
from jitcore.ir.sort import Plan
from jitcore.lowering.gpu import axes, sorting
from jitcore.lowering.gpu.gemm import planning
from jitcore.lowering.gpu.target import Target

_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}
_MAX_PARKED, _MAX_PARKED_BYTES = 256, 256 << 20
_LEGACY = api.CUstream(1)  # The default stream.


class _Event:
    """An event that is recorded on a stream when it is made."""

    def __init__(self, stream: api.CUstream) -> None:
        self.handle = checked(api.cuEventCreate(0))
        self._destroy = api.cuEventDestroy  # The module may be gone when the process exits.
        checked(api.cuEventRecord(self.handle, stream))

    def __del__(self) -> None:
        if hasattr(self, "_destroy"):
            self._destroy(self.handle)


def _target(version: int, capability: int, shared_bytes: int) -> Target:
    """The card's own target, or the older one that JITCORE_CUDA_TARGET names."""
    forced = os.environ.get("JITCORE_CUDA_TARGET")
    if not forced:
        return targets.choose(version, capability, shared_bytes)
    known = {f"sm_{sm}": sm for sm in targets.ARCHITECTURES if sm <= capability}
    if forced not in known:
        raise ValueError(f"JITCORE_CUDA_TARGET must be one of {', '.join(known)}, got {forced!r}")
    older = targets.choose(version, known[forced])
    return older._replace(shared_bytes=min(shared_bytes, older.shared_bytes), wgmma=False)


class CudaDevice(Gpu):
    """One GPU. Its commands go to a stream of its own, or between `join` and `leave` to another
    library's."""

    backend = JitBackend.CUDA
    splits_adjoints = True

    def __init__(self, index: int, version: int) -> None:
        handle = checked(api.cuDeviceGet(index))

        def attribute(name: str) -> int:
            which = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(api.cuDeviceGetAttribute(which, handle)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        capability = 10 * major + minor
        self.target = _target(version, capability, attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self._coherent = attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES")
        model = checked(api.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.index, self.name = index, f"cuda:{index}"
        self.description = (
            f"{model}, {checked(api.cuDeviceTotalMem(handle)) >> 20} MiB, "
            f"CUDA {version // 1000}.{version % 1000 // 10} driver, {self.target}"
        )
        self.fingerprint = f"cuda {version} {capability} {self.target!r}"
        self.pool = Pool(self._acquire, self._release, self.name)
        self.retired = []
        self.parked = []
        self._joined: list[tuple[api.CUstream, int, bool]] = []  # What `leave` goes back to.
        self._is_captured = False
        self._is_behind = False  # Whether our stream has yet to wait for the default one.
        self._in_graphs: list[Buffer] = []  # Nothing tells when a graph is destroyed.
        self._reclaiming = threading.Lock()
        self.context = driver.PrimaryContext(handle, default=index == 0)
        with Relaxed(self.context):
            own = checked(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._stream = self._own_stream = own
            self._event = checked(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
            host = int(checked(api.cuMemHostAlloc(reports.BYTES, api.CU_MEMHOSTALLOC_DEVICEMAP)))
            mapped = int(checked(api.cuMemHostGetDevicePointer(host, 0)))
            self.reports = reports.Reports(host, mapped, self.wait)
            self.counters_address = int(checked(api.cuMemAlloc(8)))
            checked(api.cuMemsetD32Async(self.counters_address, 0, 2, self.stream))

    @property
    def stream(self) -> api.CUstream:
        if self._is_behind and self._follow_legacy_stream():
            self._is_behind = False
        return self._stream

    def _acquire(self, nbytes: int) -> int:
        self.reclaim(eagerly=False)
        try:
            with Relaxed(self.context):
                return int(checked(api.cuMemAlloc(nbytes)))
        except MemoryError:
            self.reclaim()  # The pool tries again.
            raise

    def _release(self, address: int, nbytes: int) -> None:
        if not self.context.inherited:
            self.wait()
            with Relaxed(self.context):
                checked(api.cuMemFree(address))

    def lower(self, kernel: Kernel) -> Kernel:
        return lower_for(kernel, self.target)

    def longest_span(self, outer: int, size: int, inner: int) -> int:
        return axes.longest_span(outer, size, inner)

    def plan_sort(self, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
        return sorting.plan(self.target, self.processors, rows, size, dtype, indexed)

    def plan_matmul(self, problem: Problem) -> Tiling:
        found = planning.fastest(problem, self.target, self.processors)
        if not (found.form.bulk and problem.steps):
            return found
        with self.context:
            maps = [driver.box_map(problem.dtype, step) for step in problem.steps]
        return found._replace(maps=np.concatenate(maps).tolist())

    def compile(self, kernel: Kernel) -> Binary:
        ptx, facts = generate(kernel, self.target)
        with Relaxed(self.context):
            return Binary(ptx, driver.assemble(ptx), facts)

    def load(self, kernel: Kernel, binary: Binary) -> Launcher:
        with Relaxed(self.context):
            while self.retired:
                self.wait()
                checked(api.cuModuleUnload(self.retired.pop()))
            return self.with_room(Launcher, self, kernel, binary)

    def upload(self, target: Buffer, values: NDArray) -> None:
        if not values.size:
            return
        if self._is_captured:  # A graph would read the host's memory whenever it runs.
            return self._upload_for_graphs(target, values)
        source = values.ctypes.data
        with Relaxed(self.context):
            checked(api.cuMemcpyHtoDAsync(target.address, source, values.nbytes, self.stream))
            # The driver has staged pageable memory by now. What the GPU can reach, it reads later.
            kind = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            locked = any(checked(api.cuPointerGetAttributes(1, [kind], source)))
            if locked or self._coherent:
                checked(api.cuStreamSynchronize(self.stream))

    def _upload_for_graphs(self, target: Buffer, values: NDArray) -> None:
        """Upload at once and outside the capture, to memory that lasts as long as any graph."""
        before = self.stream, self._is_captured
        self._stream, self._is_captured = self._own_stream, False
        try:
            if isinstance(target, Lent):
                self.pool.adopt(target, None)
            self._in_graphs.append(target)
            self.upload(target, values)
            self.wait()
        finally:
            self._stream, self._is_captured = before

    def download(self, source: Buffer, start: int, count: int) -> NDArray:
        values = np.empty(count, source.dtype.numpy)
        with Relaxed(self.context):
            if count:
                host, first = values.ctypes.data, source.address + start * source.dtype.itemsize
                checked(api.cuMemcpyDtoHAsync(host, first, values.nbytes, self.stream))
            checked(api.cuStreamSynchronize(self.stream))
        self.reclaim()
        return values

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.issue(
            api.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, self.stream
        )

    def fill(self, target: Buffer, bits: int) -> None:
        address, size, itemsize = target.address, target.size, target.dtype.itemsize
        if not size:
            return
        call = self.issue
        if itemsize < 8:
            call(getattr(api, _MEMSETS[itemsize]), address, bits, size, self.stream)
            return
        high, low = divmod(bits, 2**32)
        call(api.cuMemsetD32Async, address, low, 2 * size, self.stream)
        if high != low:
            call(api.cuMemsetD2D32Async, address + 4, 8, high, 1, size, self.stream)

    def synchronize(self) -> None:
        self.wait()
        self.reclaim()

    def wait(self) -> None:
        if not self.context.inherited:  # The parent's work is no concern of a forked child.
            stream = self._own_stream if self._is_captured else self.stream
            with Relaxed(self.context):
                checked(api.cuStreamSynchronize(stream))

    def join(self, stream: int) -> bool:
        theirs, is_captured, counters = _LEGACY, False, self.counters_address
        if stream:
            with self.context:
                is_captured = bool(checked(api.cuStreamIsCapturing(theirs := api.CUstream(stream))))
        if is_captured:  # It can wait for nothing outside its graph, which may run at any time.
            self._upload_for_graphs(own := Lent(0, VarType.UInt32, 2), np.zeros(2, np.uint32))
            counters = own.address
        elif stream or not self._is_behind:
            self._hand_over(theirs)
        self._joined.append((self._stream, self.counters_address, self._is_captured))
        self._stream, self.counters_address = theirs, counters
        self._is_captured, self._is_behind = is_captured, False
        return is_captured

    def leave(self) -> None:
        """Go back to the stream that was used before `join`. The default stream lasts, so waiting
        for it is put off until we need our own."""
        previous, is_behind = self._joined.pop(), self._stream is _LEGACY and not self._joined
        try:
            if not (is_behind or self._is_captured):
                self._hand_over(previous[0])
        finally:
            self._stream, self.counters_address, self._is_captured = previous
            self._is_behind = is_behind

    def _hand_over(self, stream: api.CUstream) -> None:
        """`order(self.stream, stream)`, for a caller who holds the runtime's lock."""
        self.context.call(api.cuEventRecord, self._event, self.stream)
        self.context.call(api.cuStreamWaitEvent, stream, self._event, 0)

    def transcribe(
        self, commands: Commands, inputs: Sequence[tuple[VarType, int]]
    ) -> Transcript | None:
        return transcripts.transcribe(self, commands, inputs)

    def has_failed(self) -> bool:
        return self.reports.has_fault()

    def order(self, first: api.CUstream, second: api.CUstream) -> None:
        """Make future work on the stream `second` wait for the work so far on `first`."""
        with self.context:
            event = checked(api.cuEventCreate(int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
            try:
                checked(api.cuEventRecord(event, api.CUstream(int(first))))
                checked(api.cuStreamWaitEvent(api.CUstream(int(second)), event, 0))
            finally:
                api.cuEventDestroy(event)

    def locate(self, address: int) -> int:
        """The number of the GPU that an address belongs to."""
        ordinal = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with self.context:
            return int(checked(api.cuPointerGetAttribute(ordinal, address)))

    def reclaim(self, eagerly: bool = True) -> None:
        """Drop the parked memory, after waiting only for our own stream and the default one.

        Waiting for the whole context would spoil another library's capture of a graph.
        """
        count = len(self.parked)
        if not count or self.context.inherited or self._is_captured:
            return
        much = count >= _MAX_PARKED or sum(n for _, n, _ in self.parked) >= _MAX_PARKED_BYTES
        if (eagerly or much) and self._reclaiming.acquire(blocking=False):
            try:
                exported = [exported for _, _, exported in self.parked]
                if not all(exported):
                    self.wait()
                if any(exported) and not self._follow_legacy_stream():
                    return
                del self.parked[: len(exported)]
            finally:
                self._reclaiming.release()
            self.reclaim(eagerly)  # An import may have held one of our own exports.

    def _follow_legacy_stream(self) -> bool:
        """Make our stream wait for the default stream. False while a capture rules that out."""
        with self.context:
            status, _ = api.cuStreamIsCapturing(_LEGACY)
        if not status:
            self.order(_LEGACY, self._stream)
        return not status

    def settle(self) -> None:
        if not self.context.inherited:
            self.reports.settle()

    def timestamp(self) -> _Event:
        with self.context:
            return _Event(self.stream)

    def milliseconds(self, start: _Event, stop: _Event) -> float:
        with Relaxed(self.context):
            checked(api.cuEventSynchronize(stop.handle))
            return driver.elapsed(start.handle, stop.handle)


def start(index: int = 0) -> CudaDevice:
    version = driver.initialize()
    count = checked(api.cuDeviceGetCount()) if index else 1
    if not 0 <= index < count:
        raise ValueError(f"expected the number of a GPU, from 0 to {count - 1}, got {index}")
    try:
        return CudaDevice(index, version)
    except (RuntimeError, MemoryError) as error:
        raise Unavailable(str(error)) from None
