"""Time networks of every width, depth, type and activation beside PyTorch in a CUDA graph.

A case is written `type:width:depth:activation`. It has 4 inputs, `depth` hidden layers with biases,
and 4 outputs. The gradient is that of the sum of squared outputs, for all weights and biases.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import numpy as np
from timing import steady

import jitcore as jc
from jitcore import cuda, nn

TYPES = {
    "float16": (cuda.Float16, cuda.TensorXf16, 2e-2),
    "bfloat16": (cuda.BFloat16, cuda.TensorXbf16, 1e-1),
    "float32": (cuda.Float, cuda.TensorXf, 1e-3),
    "tf32": (cuda.Float, cuda.TensorXf, 5e-2),
    "float64": (cuda.Float64, cuda.TensorXf64, 1e-10),
}
"""The flat type, the tensor, and how far the result may be from PyTorch's."""

ACTIVATIONS = {
    "relu": lambda x: jc.maximum(x, 0),
    "tanh": jc.tanh,
    "sin": jc.sin,
    "sigmoid": nn.Sigmoid(),
    "softplus": nn.Softplus(),
}
SCALE = 2.0**-8


class Case(NamedTuple):
    dtype: str
    width: int
    depth: int
    activation: str

    @staticmethod
    def parse(text):
        dtype, width, depth, activation = text.split(":")
        return Case(dtype, int(width), int(depth), activation)

    def arrays(self, lanes):
        """The inputs, and the weights and the bias of each layer."""
        random, sizes = np.random.default_rng(0), [4, *[self.width] * self.depth, 4]
        layers = [
            (random.normal(size=(rows, cols)) * cols**-0.5, random.normal(size=rows) * 0.1)
            for cols, rows in itertools.pairwise(sizes)
        ]
        return random.uniform(-1, 1, (4, lanes)), layers


def jitcore_step(case, gradient, lanes):
    """A step, and a function that reads its outputs or the gradient of the last matrix."""
    (flat, tensor, _), (points, layers) = TYPES[case.dtype], case.arrays(lanes)
    x, activation = [flat(row) for row in points], ACTIVATIONS[case.activation]
    views = nn.pack(*map(tensor, itertools.chain(*layers)), layout="training")
    weights, wide = views[0].buffer, cuda.Float64 if flat is cuda.Float64 else cuda.Float
    if gradient:
        jc.enable_grad(weights)

    def step(x, views):
        y = nn.CoopVec(*x)
        for i in range(0, len(views), 2):
            y = nn.matvec(views[i], activation(y) if i else y, views[i + 1])
        if not gradient:
            jc.eval(outputs := list(y))
            return outputs
        jc.clear_grad(views[0].buffer)
        jc.backward(sum(jc.square(wide(element)) for element in y) * SCALE)
        jc.eval(jc.grad(views[0].buffer))
        return None

    def run(step=jc.freeze(step)):  # noqa: B008
        with jc.scoped_set_flag(jc.JitFlag.FastMath, case.dtype == "tf32"):
            return step(x, views)

    def result():
        outputs = run()
        return np.stack(outputs, 1) if outputs else tensor(nn.unpack(views[-2].grad)).numpy()

    return run, result


def torch_step(case, gradient, lanes):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = case.dtype == "tf32"
    dtype = getattr(torch, case.dtype.replace("tf32", "float32"))
    (points, layers), functional = case.arrays(lanes), torch.nn.functional
    activation = getattr(functional, case.activation, None) or getattr(torch, case.activation)
    x = torch.tensor(points.T.copy(), dtype=dtype, device="cuda")
    parameters = [
        torch.tensor(each, dtype=dtype, device="cuda", requires_grad=gradient)
        for each in itertools.chain(*layers)
    ]

    def step():
        y = x
        for i in range(0, len(parameters), 2):
            y = functional.linear(activation(y) if i else y, *parameters[i : i + 2])
        if not gradient:
            return y
        loss = y.to(torch.promote_types(dtype, torch.float32)).square().sum() * SCALE
        return torch.autograd.grad(loss, parameters)[-2]

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()

    def result(keep=step):
        graph.replay()
        return found.double().cpu().numpy()

    return graph.replay, result


def measure(case, gradient, lanes):
    """Our time and PyTorch's."""
    import torch

    (ours, got), (theirs, want) = (f(case, gradient, lanes) for f in (jitcore_step, torch_step))
    got, want = got().astype(float), want()
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error < TYPES[case.dtype][2], f"{case} is off by {error}"
    times = steady({"ours": ours}, jc.sync_thread, milliseconds=5)
    times |= steady({"theirs": theirs}, torch.cuda.synchronize, milliseconds=5)
    return times["ours"], times["theirs"]


def main():
    cases = [Case(dtype, 16 << i, 4, "relu") for dtype in TYPES for i in range(5)]
    for dtype in "float16", "float32":
        cases += [Case(dtype, 64, depth, "relu") for depth in (1, 8)]
        cases += [Case(dtype, 64, 4, name) for name in ACTIVATIONS if name != "relu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Case.parse, default=cases)
    parser.add_argument("--lanes", type=int, default=2**20)
    args = parser.parse_args()
    print("| Type | Width | Depth | Activation | Inference | Speed-up | Gradient | Speed-up |")
    print("|---" * 8 + "|")
    for case in args.cases:
        times = map(functools.partial(measure, case, lanes=args.lanes), (False, True))
        cells = [cell for ours, theirs in times for cell in (f"{ours:.3g}", f"{theirs / ours:.1f}")]
        print("|", " | ".join(map(str, (*case, *cells))), "|", flush=True)


if __name__ == "__main__":
    main()
