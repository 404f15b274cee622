"""The launches of one run of a function, to be repeated on other tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from jitcore.array.tensor import Tensor
from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device, Transcript
from jitcore.interop.pytorch import sessions
from jitcore.interop.pytorch.sessions import Layout, Session, Tensors, readable, tensor_of
from jitcore.interop.pytorch.tapes import Tape
from jitcore.runtime import hooks
from jitcore.runtime.recording import Recorder
from jitcore.runtime.script import Script, listed
from jitcore.tracing.flags import flags
from jitcore.tracing.node import LOAD, Node, data

_in_graphs: set[tuple[object, ...]] = set()
"""The code and the arrays that CUDA graphs use. Nothing tells when a graph is destroyed."""


def _layout(node: Node, shape: tuple[int, ...]) -> Layout:
    return node.device, node.dtype, shape


class Recording:
    """Listens to a run whose only data are some inputs and the nodes that a function captured."""

    def __init__(self, session: Session, inputs: list[Tensor], captured: list[Node]) -> None:
        self._session, self._inputs, self._script = session, inputs, Script()
        nodes = [x.array._node for x in inputs] + captured
        self.recorder = Recorder([*dict.fromkeys(nodes)], self._script)

    def finish(self, traced: Tape) -> Tensors:
        """Evaluate the outputs, while the recorder still listens."""
        constants = [node.buffer for node in self.recorder.constants.values() if node.op is LOAD]
        self._outputs = self._session.results(traced.nodes(), constants)
        self._shapes = [y.shape for y in traced.outputs]
        return [*map(tensor_of, self._outputs, self._shapes)]

    def replay(self, captured: list[Node]) -> Replay:
        """It is of use only if the recorder has met no obstacle afterwards."""
        script, outputs = self._script, self._outputs
        nodes = [x.array._node for x in self._inputs] + captured
        names = [f"input{i}" for i in range(len(nodes))]
        script.lines.append(f"{listed(names)} = nodes")
        script.lines += self.recorder.lines(dict(zip(nodes, names)), outputs, lambda _: None)
        script.lines.append(f"return {listed(f'output{i}' for i in range(len(outputs)))}")
        shapes = [x.shape for x in self._inputs] + [(node.width,) for node in captured]
        replay = Replay(
            script.compile("replay", "nodes"),
            [*map(_layout, nodes, shapes)],
            [*map(_layout, outputs, self._shapes)],
            {*self._session.lenders, *(node.device for node in captured)},
        )
        if self._session.is_captured:
            _in_graphs.add((replay, *captured))
        return replay


class Replay:
    """`launch` maps the nodes of the inputs, and then the captured ones, to the results."""

    def __init__(
        self,
        launch: Callable[[list[Node]], list[Node]],
        inputs: list[Layout],
        results: list[Layout],
        devices: set[Device],
    ) -> None:
        self._launch, self._inputs, self._results, self._devices = launch, inputs, results, devices

    def __call__(self, tensors: Tensors, captured: list[Node]) -> Tensors:
        if not (flags.observed or hooks.chain) and (transcript := self._transcript) is not None:
            stream = torch._C._cuda_getCurrentRawStream(self._place.index)
            if not (stream and torch.cuda.is_current_stream_capturing()):
                return self._issue(transcript, stream, tensors, captured)
        with Session() as session:
            for device in self._devices:
                session.include(device)
            if session.is_captured:
                _in_graphs.add((self, *captured))
            nodes = self._launch([*map(session.node, tensors, self._inputs), *captured])
            results = [tensor_of(node, layout[2]) for node, layout in zip(nodes, self._results)]
            del nodes
        return results

    @functools.cached_property
    def _transcript(self) -> Transcript | None:
        """The driver's calls, if all work is on one GPU."""
        if len(self._devices) != 1:
            return None
        (device,) = self._devices
        self._device, self._place = device, sessions.torch_device(device.name)
        self._blanks = [(shape, sessions.TORCH_TYPES[dtype]) for _, dtype, shape in self._results]

        def commands(buffers: list[Buffer]) -> list[Buffer]:
            return [node.buffer for node in self._launch([data(device, x) for x in buffers])]

        sizes = [(dtype, math.prod(shape)) for _, dtype, shape in self._inputs]
        return device.transcribe(commands, sizes)

    def _issue(
        self, transcript: Transcript, stream: int, tensors: Tensors, captured: list[Node]
    ) -> Tensors:
        device, place, empty = self._device, self._place, torch.empty
        results = [empty(shape, dtype=dtype, device=place) for shape, dtype in self._blanks]
        tensors, addresses = [*map(readable, tensors)], [0]
        if transcript.scratch_bytes:
            scratch = empty(transcript.scratch_bytes, dtype=torch.uint8, device=place)
            addresses[0] = scratch.data_ptr()
        addresses += map(torch.Tensor.data_ptr, tensors)
        for node in captured:
            addresses.append(node.buffer.address)
        addresses += map(torch.Tensor.data_ptr, results)
        device.join(stream)
        try:
            transcript.issue(*addresses)
        finally:
            device.leave()
        sessions.raise_faults(device)
        return results
