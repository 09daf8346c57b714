"""Independent runs, spread over the cores."""

import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import shieldkit as sk


def run_all(function, cases, jobs):
    """Call `function(*case)` for each case, in order. A case's last item is its seed.

    Return a list of the seeds' results under the rest of each case.
    """
    if jobs == 1:
        results = [_run(function, case) for case in cases]
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # for the workers' NumPy
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(partial(_run, function), cases))
    grouped = {}
    for case, result in zip(cases, results, strict=True):
        grouped.setdefault(case[:-1], []).append(result)
    return grouped


def _run(function, case):
    torch.set_num_threads(1)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=sk.ShieldWarning):
        result = function(*case)
    print(*case, f"took {time.process_time() - start:.0f} s", file=sys.stderr, flush=True)
    return result
