"""Side-by-side timing. On a noisy machine only ratios from one run count."""

import os
import platform
import statistics
import time
from pathlib import Path

import numpy as np


def side_by_side(jobs, rounds=15):
    """Run each job in turn, round after round, and return each one's median seconds."""
    times = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def latencies(calls, arguments, rounds=5):
    """Time each call on each tuple of arguments. Return (median, mean, p99) microseconds."""
    times = {name: [] for name in calls}
    for timed in range(rounds + 1):
        for name, call in calls.items():
            for each in arguments:
                start = time.perf_counter_ns()
                call(*each)
                if timed:
                    times[name].append(time.perf_counter_ns() - start)
    return {
        name: (np.median(ns) / 1e3, np.mean(ns) / 1e3, np.percentile(ns, 99) / 1e3)
        for name, ns in times.items()
    }


def machine():
    """Describe the hardware in one line."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = models[0] if models else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"
