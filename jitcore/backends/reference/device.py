"""The reference device. It runs kernels as they were scheduled, before any pass."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.backends import faults, interrupts
from jitcore.backends.buffers import Buffer
from jitcore.backends.host import HostDevice, as_ndarray, restored_on_failure
from jitcore.backends.interface import Binary, JitBackend, Launcher
from jitcore.backends.reference.interpreter import Interpreter
from jitcore.ir.kernel import Kernel
from jitcore.ir.placement import Placement
from jitcore.ir.printer import format_kernel
from jitcore.ir.verifier import verify


class _Stoppable(Interpreter):
    def _block(self, scope: int) -> None:
        interrupts.poll()
        super()._block(scope)


class ReferenceDevice(HostDevice):
    backend = JitBackend.Reference
    name = fingerprint = "reference"
    description = "a NumPy interpreter, for tests"

    def compile(self, kernel: Kernel) -> Binary:
        verify(kernel)
        return Binary(format_kernel(kernel), b"", {"operations": len(kernel.instrs)})

    def load(self, kernel: Kernel, binary: Binary) -> Launcher:
        placement, written = Placement(kernel), faults.written_slots(kernel)

        def launch(lanes: int, buffers: Sequence[Buffer], arguments: Sequence[int]) -> None:
            arrays = [as_ndarray(buffer) for buffer in buffers]
            reused = [buffers[slot] for slot in written if hasattr(buffers[slot], "reused")]
            with restored_on_failure(reused, self.pool):
                errors = _Stoppable(kernel, placement, lanes, arrays, arguments).run()
            faults.spread(buffers, written, (faults.Report().settle(errors[0]),) if errors else ())

        return launch


def start() -> ReferenceDevice:
    return ReferenceDevice()
