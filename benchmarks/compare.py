"""Time jitcore and its peers in one run, check every result, and print the ratios.

Each measurement of the main group runs in its own process with empty kernel caches. Peers that are
not installed are left out. On the CPU, Dr.Jit needs a system LLVM (Debian: libllvm19).
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import accesses  # noqa: F401
import arrays  # noqa: F401
import meshes  # noqa: F401
import operators  # noqa: F401
import patterns  # noqa: F401
import peers  # noqa: F401
import report
import stencils  # noqa: F401
from harness import WORKLOADS, Library, measure

CACHES = ("JITCORE_CACHE_DIR", "DRJIT_CACHE_DIR", "CUDA_CACHE_PATH", "WARP_CACHE_PATH")


def child(names, library, backend, seconds):
    for name in names:
        try:
            row = measure(WORKLOADS[name], Library(library, backend), seconds)
        except NotImplementedError:  # That version is for the other back end.
            row = None
        except Exception as error:
            row = {
                "error": str(error).strip().splitlines()[-1][:160] if str(error) else repr(error)
            }
        print("\n" + json.dumps({name: row}), flush=True)


def in_process(names, library, args):
    """The rows of some workloads, measured in one new process."""
    options = ["--backend", args.backend, "--seconds", str(args.seconds), "--child", library]
    with tempfile.TemporaryDirectory() as cache:
        settings = dict.fromkeys(CACHES, cache) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, __file__, *options, *names]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    rows = {name: {"error": f"exit status {done.returncode}"} for name in names}
    for line in done.stdout.splitlines():
        if line.startswith('{"'):
            rows |= json.loads(line)
    return rows


def rank(row):
    """Of several rounds the fastest counts, but a failure is never hidden."""
    return "error" not in row, "wrong" not in row, row.get("step", 0)


def batches(names):
    yield from ([name] for name in names if WORKLOADS[name].group == "main")
    for group in dict.fromkeys(WORKLOADS[name].group for name in names):
        if group != "main":
            yield [name for name in names if WORKLOADS[name].group == group]


def main():
    groups = sorted({workload.group for workload in WORKLOADS.values()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"workloads or groups of {groups} (default: all)")
    parser.add_argument("--backend", default="llvm", choices=["llvm", "cuda"])
    parser.add_argument("--libraries", default="jitcore,drjit,numpy,torch,jax,triton,warp")
    parser.add_argument("--seconds", type=float, default=1, help="how long to repeat each step")
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns of each library; the best counts"
    )
    parser.add_argument("--json", help="also write the measurements to this file")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(groups) - set(WORKLOADS):
        parser.error(f"unknown: {', '.join(unknown)}. Workloads are {', '.join(WORKLOADS)}")
    names = [n for n, w in WORKLOADS.items() if not args.names or {n, w.group} & set(args.names)]
    if args.child:
        child(names, args.child, args.backend, args.seconds)
        return
    libraries = [name for name in args.libraries.split(",") if importlib.util.find_spec(name)]
    results = {name: {} for name in names}
    for batch in batches(names):
        for library in libraries * args.rounds:
            if own := [name for name in batch if library in WORKLOADS[name].builders]:
                for name, row in in_process(own, library, args).items():
                    if row:
                        results[name][library] = min(row, results[name].get(library, row), key=rank)
        for name in batch:
            print(report.line(name, results[name], args.backend), flush=True)
        if args.json:
            with open(args.json, "w") as file:
                json.dump(results, file)
    ours = [rows.get("jitcore", {}) for rows in results.values()]
    sys.exit(any("wrong" in row or "error" in row for row in ours))


if __name__ == "__main__":
    main()
