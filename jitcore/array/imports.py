"""Other libraries' arrays as flat arrays: shared, or copied on the device where they are."""

from __future__ import annotations

from jitcore.array import dlpack, host
from jitcore.array.base import Flat, array_type
from jitcore.array.dlpack import Foreign
from jitcore.array.indexing import layout
from jitcore.autodiff import primitives
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import LABELLED, VarType, from_numpy
from jitcore.runtime import commands, scheduler
from jitcore.tracing.node import data, lock

_GPU_ALIGNMENT = 16  # Kernels assume it of packed matrices and of records.


def _is_addressable(foreign: Foreign) -> bool:
    """Whether kernels can read the elements where they are."""
    dtype = foreign.dtype
    return (
        foreign.size > 0
        and dtype.isnative
        and dtype.name in LABELLED
        and not any(step % dtype.itemsize for step in (foreign.address, *foreign.strides))
    )


def can_share(foreign: Foreign) -> bool:
    aligned = foreign.gpu is None or foreign.address % _GPU_ALIGNMENT == 0
    return _is_addressable(foreign) and foreign.contiguous and aligned


def shared(foreign: Foreign, flat: type[Flat], device: Device) -> Flat:
    """An array of the kind `flat` on the memory that the elements span."""
    buffer, _ = foreign.span(from_numpy(foreign.dtype))
    buffer.owner = dlpack.Loan(device, foreign, buffer.nbytes, False, foreign.writable)
    return array_type(flat, buffer.dtype, device.backend)._of(data(device, buffer))


def copied(foreign: Foreign, flat: type[Flat], device: Device) -> Flat:
    """An array of the kind `flat` with the elements as they are now, in row-major order."""
    dtype = from_numpy(foreign.dtype)
    kind = array_type(flat, dtype, device.backend)
    if device is not foreign.gpu or not _is_addressable(foreign):
        return kind._of(host.upload(device, host.as_values(foreign.on_host(), dtype)))
    buffer, offset = foreign.span(dtype)
    with lock:
        if foreign.contiguous:
            result = kind._of(data(device, commands.writable(device, buffer, reuse=False)))
        else:
            span, steps = kind._of(data(device, buffer)), foreign.strides
            with layout.own_lanes(span, "import"):
                index = layout.positions(span, foreign.shape, [s // dtype.itemsize for s in steps])
                index = layout.shifted(index, offset // dtype.itemsize)
                always = primitives.literal(device, VarType.Bool, True)
                index = layout.widened(index, foreign.size)
                result = kind._like(primitives.gather(span, index, always, checked=False))
                scheduler.evaluate([result._node])
        # The owner may write as soon as we return, on a stream that we do not know.
        device.wait()
    return result


def elements(source: object, kind: type[Flat]) -> tuple[Flat, layout.Shape]:
    """A copy of any values that are not ours, as a flat array of this type and a shape."""
    if not dlpack.is_on_gpu(source):
        values = host.as_values(source, kind._dtype)
        return kind._of(host.upload(kind._device(), values)), values.shape
    foreign = Foreign(source)
    return kind(copied(foreign, kind._kind, kind._device())), foreign.shape
