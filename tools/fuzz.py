"""Run generated programs on a back end, and compare each with eager NumPy.

    python tools/fuzz.py --backend llvm|cuda|reference --programs N --jobs J
                         [--seed S] [--seconds T] [--size STATEMENTS] [--mix NAME]

The programs are those numbered from S on. Each failure is shrunk, and printed as an entry for
`KEPT` in tests/programs/test_programs.py. The exit status is 1 if there was any.
With JITCORE_TEST_GPU=sm_86, for example, the GPU is a simulated one: see tests/ptx.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import jitcore as jc
from jitcore.catalog import types_of
from jitcore.runtime import disk
from tests.programs import check
from tests.programs.generator import MIXES, SIZE, Program, generate, shrink

BACKENDS = {backend.name.lower(): backend for backend in jc.JitBackend}
PATIENCE = 30  # Seconds for one program, and for shrinking one.
MAX_SHRUNK = 20
EMPTY = Program((2, 2), ("Float32",), 1, [])


class Failure(NamedTuple):
    kind: str  # What a shrunk program must still do.
    details: str = ""


def judge(program: Program, types: SimpleNamespace) -> Failure | None:
    try:
        check(program, types)
        jc.sync_thread()
    except Exception as error:
        return Failure(type(error).__name__, traceback.format_exc(-4))
    return None


def serve(pipe: Connection, backend: str, cache: str) -> None:
    """Answer each program with its failure, and with whether this process still works."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.filterwarnings("ignore", "this line has compiled")
    os.environ["JITCORE_CACHE_DIR"], disk.CAPACITY = cache, 32 << 20
    if card := os.environ.get("JITCORE_TEST_GPU"):
        importlib.import_module("tests.ptx.device").install(card)
    types = SimpleNamespace(**types_of(BACKENDS[backend]))
    pipe.send(judge(EMPTY, types))
    with contextlib.suppress(EOFError):
        while True:
            failure = judge(pipe.recv(), types)
            pipe.send((failure, not failure or not judge(EMPTY, types)))


class Worker:
    """A process that runs programs, and is replaced when one of them breaks it."""

    def __init__(self, backend: str, cache: str) -> None:
        self.arguments, self.process = (backend, cache), None

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other = context.Pipe()
        self.process = context.Process(target=serve, args=(other, *self.arguments), daemon=True)
        self.process.start()
        other.close()
        if failure := self.pipe.recv():
            raise RuntimeError(f"the back end cannot run an empty program:\n{failure.details}")

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None

    def run(self, program: Program) -> Failure | None:
        if not self.process:
            self.start()
        try:
            self.pipe.send(program)
            answered = self.pipe.poll(PATIENCE)
            failure, usable = self.pipe.recv() if answered else (Failure("no answer"), False)
        except (EOFError, OSError):
            self.process.join(PATIENCE)
            failure, usable = Failure(f"crash with status {self.process.exitcode}"), False
        if not usable:
            self.stop()
        return failure


class Campaign:
    """The numbers that are left, and what came of the others. Each worker's thread takes part."""

    def __init__(self, seeds: range, seconds: float, size: int, mix: str | None = None) -> None:
        self.size, self.mix = size, mix
        self.seeds, self.deadline = iter(seeds), time.monotonic() + seconds
        self.finished: list[int] = []
        self.failed: list[int] = []

    def work(self, worker: Worker) -> None:
        try:
            while time.monotonic() < self.deadline and (seed := next(self.seeds, None)) is not None:
                failure = worker.run(generate(seed, self.mix, self.size))
                self.finished.append(seed)
                if failure:
                    self.failed.append(seed)
                    self.report(worker, seed, failure)
        finally:
            worker.stop()

    def report(self, worker: Worker, seed: int, failure: Failure) -> None:
        print(f"program {seed} failed: {failure.kind}", flush=True)
        until = time.monotonic() + PATIENCE * (len(self.failed) <= MAX_SHRUNK)
        seen = [failure]

        def fails(program: Program) -> bool:
            again = time.monotonic() < min(until, self.deadline) and worker.run(program)
            if same := again and again.kind == failure.kind:
                seen.append(again)
            return bool(same)

        program = shrink(generate(seed, self.mix, self.size), fails)
        details = textwrap.indent(seen[-1].details, "# ")
        print(f'{details}"program {seed}, {failure.kind}": {program},\n', flush=True)

    def __str__(self) -> str:
        return f"{len(self.finished)} programs run, {len(self.failed)} mismatches"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["llvm", "cuda", "reference"], default="llvm")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=jc.thread_count())
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program later")
    parser.add_argument("--size", type=int, default=SIZE, help="the most statements in a program")
    parser.add_argument("--mix", choices=MIXES, help="the kinds of statement (default: in turns)")
    options = parser.parse_args()
    # The workers inherit these. The driver's cache would fill up with kernels that never return.
    os.environ.update(OPENBLAS_NUM_THREADS="1", CUDA_CACHE_DISABLE="1")
    print(f"{options.backend}: {options.programs} programs from seed {options.seed}", flush=True)
    start = time.monotonic()
    seeds = range(options.seed, options.seed + options.programs)
    campaign = Campaign(seeds, options.seconds, options.size, options.mix)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        workers = [Worker(options.backend, f"{folder}/{job}") for job in range(options.jobs)]
        jobs = [pool.submit(campaign.work, worker) for worker in workers]
        try:
            while wait(jobs, 10).not_done:
                print(f"{time.monotonic() - start:.0f} s: {campaign}", flush=True)
        except KeyboardInterrupt:
            campaign.deadline = 0
    rate = len(campaign.finished) / sum(os.times()[:4])
    print(f"{campaign}, in {time.monotonic() - start:.0f} s, {rate:.1f} programs per CPU-second")
    for job in jobs:
        job.result()
    return bool(campaign.failed)


if __name__ == "__main__":
    sys.exit(main())
