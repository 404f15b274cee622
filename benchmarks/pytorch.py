"""Time training steps of neural fields in PyTorch: a module, `mse_loss` and a fused Adam.

The fields are those of fields.py. Times are milliseconds, all from one process. tinycudann is left
out unless it is installed. The CPU takes 64 times fewer points.
"""

import argparse
import functools
import importlib.util
import itertools
import math

import torch
from fields import FIELDS
from timing import steady

import jitcore.tcnn

PRIMES = 1, 2654435761, 805459861


def configs(field):
    encoding = {"otype": "Identity"}
    if isinstance(field.encoding, int):
        encoding = {"otype": "Frequency", "n_frequencies": field.encoding}
    elif field.encoding:
        levels, features, entries, growth = field.encoding
        encoding = {
            "otype": "HashGrid",
            "n_levels": levels,
            "n_features_per_level": features,
            "log2_hashmap_size": entries.bit_length() - 1,
            "per_level_scale": growth,
        }
    network = {"otype": "FullyFusedMLP", "n_neurons": field.width, "n_hidden_layers": field.depth}
    return field.inputs, field.outputs, encoding, network


class PlainGrid(torch.nn.Module):
    """A hash grid in PyTorch's own operations, for all levels and corners at once."""

    def __init__(self, inputs, levels, features, entries, growth):
        super().__init__()
        scales = torch.tensor([16 * growth**level - 1 for level in range(levels)])
        sides = [math.ceil(scale) + 1 for scale in scales.tolist()]
        sizes = torch.tensor([min(side**inputs, entries) for side in sides])
        dense = [side**inputs <= entries for side in sides]
        strides = [
            [side**axis if is_dense else PRIMES[axis] for axis in range(inputs)]
            for side, is_dense in zip(sides, dense)
        ]
        constants = {
            "scales": scales[:, None],
            "strides": torch.tensor(strides)[..., None],
            "dense": torch.tensor(dense)[:, None],
            "sizes": sizes[:, None],
            "offsets": (sizes.cumsum(0) - sizes)[:, None],
            "steps": torch.arange(2),
        }
        for name, value in constants.items():
            self.register_buffer(name, value)
        self.table = torch.nn.Parameter(torch.empty(sizes.sum(), features).uniform_(-1e-4, 1e-4))

    def forward(self, x):
        position = x[:, None] * self.scales + 0.5
        fraction = position - position.floor()
        keys = ((position.long()[..., None] + self.steps) * self.strides).unbind(2)
        weights = torch.stack([1 - fraction, fraction], -1).unbind(2)
        key, weight = keys[0], weights[0]
        for other, factor in zip(keys[1:], weights[1:]):
            a, b = key[..., None], other[..., None, :]
            key = torch.where(self.dense, (a + b).flatten(2), (a ^ b).flatten(2))
            weight = (weight[..., None] * factor[..., None, :]).flatten(2)
        rows = self.table.index_select(0, (key % self.sizes + self.offsets).flatten())
        return (rows.unflatten(0, key.shape) * weight[..., None]).sum(2).flatten(1)


class PlainField(torch.nn.Module):
    """The field in PyTorch's own operations. With `autocast`, its network is half precision."""

    def __init__(self, field, autocast):
        super().__init__()
        self.autocast, size = autocast, field.inputs
        if isinstance(field.encoding, int):
            self.register_buffer("octaves", 2.0 ** torch.arange(field.encoding) * math.pi)
            self.encoding, size = self.waves, 2 * field.encoding * size
        elif field.encoding:
            self.encoding, size = PlainGrid(size, *field.encoding), math.prod(field.encoding[:2])
        else:
            self.encoding = torch.nn.Identity()
        layers = []
        for sizes in itertools.pairwise([size, *[field.width] * field.depth, field.outputs]):
            layers += torch.nn.Linear(*sizes, bias=False), torch.nn.ReLU()
        self.network = torch.nn.Sequential(*layers[:-1])

    def waves(self, x):
        angles = (x[..., None] * self.octaves).flatten(1)
        return torch.cat([angles.sin(), angles.cos()], 1)

    def forward(self, x):
        features = self.encoding(x)
        with torch.autocast("cuda", enabled=self.autocast):
            return self.network(features)


def tinycudann(field, jit_fusion):
    module = importlib.import_module("tinycudann").NetworkWithInputEncoding(*configs(field))
    module.jit_fusion = jit_fusion
    return module


def ours(field):
    return jitcore.tcnn.NetworkWithInputEncoding(*configs(field))


def steps(module, field, device, captured=False, varying=False):
    """A function that takes a step, and one that checks whether the steps have learned."""
    module, n = module.to(device), field.batch // (1 if device == "cuda" else 64)
    adam = torch.optim.Adam(
        module.parameters(), 1e-3, (0.9, 0.99), 1e-15, fused=True, capturable=captured
    )
    points, wanted = (torch.rand(n, size, device=device) for size in field[:2])
    sizes = itertools.cycle(range(n, n * 3 // 4, -7))

    def error():
        size = next(sizes) if varying else None
        x, y = (points[:size], wanted[:size]) if varying else (points, wanted)
        return torch.nn.functional.mse_loss(module(x).float(), y)

    def step():
        adam.zero_grad()
        error().backward()
        adam.step()

    def check():
        for _ in range(300):
            if error().item() < 0.6 * before:
                return
            step()
        raise AssertionError("the field did not learn")

    before = error().item()
    for _ in range(20 if varying else 3):
        step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay, check
    return step, check


def prepare(field, device):
    """For each column, what `steps` gives."""
    train = functools.partial(steps, field=field, device=device)
    columns = {"jitcore": train(ours(field)), "Plain": train(PlainField(field, False))}
    if device == "cuda":
        columns["Plain, autocast"] = train(PlainField(field, True))
    if importlib.util.find_spec("tinycudann") and device == "cuda":
        columns["tinycudann"] = train(tinycudann(field, False))
        columns["tinycudann, JIT"] = train(tinycudann(field, True))
    columns["jitcore, changing batch"] = train(ours(field), varying=True)
    if device == "cuda":
        columns["jitcore, CUDA graph"] = train(ours(field), captured=True)
    return columns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIELDS))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    args = parser.parse_args()
    for number, name in enumerate(args.names):
        columns = prepare(FIELDS[name], args.device)
        wait = getattr(torch, args.device).synchronize
        row = steady({column: step for column, (step, _) in columns.items()}, wait)
        for _, check in columns.values():
            check()
        if not number:
            print("| Field |", " | ".join(row), "|\n" + "|---" * (len(row) + 1) + "|")
        print(f"| {name} |", " | ".join(f"{ms:.3g}" for ms in row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
