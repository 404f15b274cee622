"""The time of steps that follow each other without a wait, in milliseconds."""

import statistics
import time


def timed(step, wait, count=1):
    """The mean of one run of `count` steps. `wait()` returns when the device is idle."""
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count * 1e3


def steady(steps, wait, milliseconds=100):
    """For each named step, the median of five runs of about this length. The steps take turns."""
    counts = {}
    for name, step in steps.items():
        timed(step, wait, 4)
        counts[name] = min(max(round(milliseconds / timed(step, wait)), 2), 40)
    runs = [{name: timed(steps[name], wait, n) for name, n in counts.items()} for _ in range(5)]
    return {name: statistics.median(run[name] for run in runs) for name in steps}
