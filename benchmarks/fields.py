"""Time whole neural fields: an encoding, a Float16 network, a squared error and Adam.

Each field runs in a new process with an empty kernel cache, and then in a second one, which finds
the kernels on disk. Times are milliseconds. The CPU takes 64 times fewer points.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np
from timing import steady, timed

import jitcore as jc
from jitcore import nn, opt


class Field(NamedTuple):
    inputs: int
    outputs: int
    encoding: tuple | int | None  # A grid's levels, features, entries and growth, or octaves.
    width: int
    depth: int  # Hidden layers.
    batch: int


FIELDS = {
    "image": Field(2, 3, (16, 2, 2**15, 1.5), 64, 2, 2**18),
    "volume": Field(3, 4, (16, 2, 2**19, 1.447), 64, 2, 2**18),
    "volume_small_batch": Field(3, 4, (16, 2, 2**19, 1.447), 64, 2, 2**14),
    "volume_4_features": Field(3, 4, (8, 4, 2**19, 2.0), 64, 2, 2**18),
    "frequency_128": Field(3, 4, 10, 128, 5, 2**18),
    "plain_64": Field(4, 4, None, 64, 4, 2**18),
}
COLUMNS = "first", "first, cached", "train", "frozen train", "infer", "frozen infer"


def network(t, field):
    layers = [nn.SinEncode(field.encoding)] if isinstance(field.encoding, int) else []
    if isinstance(field.encoding, tuple):
        names = "n_levels", "n_features_per_level", "hashmap_size", "per_level_scale"
        grid = nn.HashGridEncoding(t.Float16, field.inputs, **dict(zip(names, field.encoding)))
        layers.append(nn.HashEncodingLayer(grid))
    layers.append(nn.Cast(t.Float16))
    for _ in range(field.depth):
        layers += nn.Linear(-1, field.width, bias=False), nn.ReLU()
    layers += nn.Linear(-1, field.outputs, bias=False), nn.Cast(t.Float)
    return nn.pack(nn.Sequential(*layers).alloc(t.TensorXf16, field.inputs), layout="training")


def measure(field, backend, first_only):
    t = importlib.import_module(f"jitcore.{backend}")
    net, rng = network(t, field), np.random.default_rng(0)
    adam, scaler = opt.Adam(1e-3, net, beta_2=0.99, epsilon=1e-15), opt.GradScaler()
    n = field.batch // (1 if backend == "cuda" else 64)
    shapes = (field.inputs, n), (field.outputs, n), (field.inputs, 4 * n)
    points, wanted, queries = ([*map(t.Float, rng.random(x, np.float32))] for x in shapes)

    def train():
        squares = [jc.square(y - w) for y, w in zip(net(nn.CoopVec(*points)), wanted)]
        jc.backward(scaler.scale(sum(squares) / (n * field.outputs)))
        scaler.step(adam)

    def infer(inputs=queries):
        with jc.suspend_grad():
            outputs = list(net(nn.CoopVec(*inputs)))
        jc.eval(outputs)
        return outputs

    def error():
        return np.mean([(y - w).numpy() ** 2 for y, w in zip(infer(points), wanted)])

    before, row = error(), {"first": timed(train, jc.sync_thread)}
    if not first_only:
        for name, step in ("train", train), ("infer", infer):
            row |= steady({name: step}, jc.sync_thread)
            row |= steady({f"frozen {name}": jc.freeze(step)}, jc.sync_thread)
        assert error() < 0.6 * before, "the field did not learn"
    return row


def in_new_processes(name, backend):
    with tempfile.TemporaryDirectory() as folder:
        # The driver has a cache of its own, which would hide the assembler's time.
        environment = os.environ | {"JITCORE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, __file__, name, "--backend", backend, "--worker"]
        row, again = (
            json.loads(subprocess.check_output([*command, part], env=environment))
            for part in ("all", "first")
        )
    return row | {"first, cached": again["first"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIELDS))
    parser.add_argument("--backend", default="cuda", choices=["cuda", "llvm"])
    parser.add_argument("--worker", choices=["all", "first"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(FIELDS[args.names[0]], args.backend, args.worker == "first")))
        return
    print("| Field |", " | ".join(column.capitalize() for column in COLUMNS), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name in args.names:
        row = in_new_processes(name, args.backend)
        cells = [f"{float(f'{row[column]:.3g}'):g}" for column in COLUMNS]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
