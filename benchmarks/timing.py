"""Side-by-side timing. On a noisy machine only ratios from one run count."""

import json
import os
import platform
import statistics
import time
from pathlib import Path

import numpy as np

#: On a busy machine, BENCHMARK_CLOCK=cpu leaves out the time that went to other processes.
clock = time.process_time if os.environ.get("BENCHMARK_CLOCK") == "cpu" else time.perf_counter
#: True under `benchmarks.matrix`, which wants only the jobs that have a target.
TARGETS_ONLY = "BENCHMARK_TARGETS" in os.environ


def side_by_side(jobs, rounds=15):
    """Run each job in turn, round after round, and return each one's median seconds."""
    times = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(rounds):
        for name, job in jobs.items():
            start = clock()
            job()
            times[name].append(clock() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def latencies(calls, arguments, rounds=5):
    """Time each call on each tuple of arguments. Return (median, mean, p99) microseconds."""
    times = {name: [] for name in calls}
    for timed in range(rounds + 1):
        for name, call in calls.items():
            for each in arguments:
                start = clock()
                call(*each)
                if timed:
                    times[name].append(1e9 * (clock() - start))
    return {
        name: (np.median(ns) / 1e3, np.mean(ns) / 1e3, np.percentile(ns, 99) / 1e3)
        for name, ns in times.items()
    }


def target(job, figure, unit, at_least=None, at_most=None, beside=""):
    """Print a figure beside its target, and hand both to `benchmarks.matrix` if it is asking."""
    met = figure >= at_least if at_most is None else figure <= at_most
    unit = unit if unit[0] in "x%" else f" {unit}"
    row = {
        "job": job,
        "figure": f"{figure:.3g}{unit}",
        "target": f"≥ {at_least:g}" if at_most is None else f"≤ {at_most:g}",
        "beside": beside,
        "met": bool(met),
    }
    verdict = f"target {row['target']}: {'met' if met else 'MISSED'}"
    print(f"{job}: {row['figure']} ({verdict})", beside, flush=True)
    if path := os.environ.get("BENCHMARK_TARGETS"):
        with Path(path).open("a") as file:
            print(json.dumps(row), file=file)


def machine():
    """Describe the hardware in one line."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = models[0] if models else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"
