"""How near nonlinear corrections are to the nearest safe action, by independent oracles.

    python -m benchmarks.nonlinear_quality [PROBLEMS]

There are 2,000 convex problems (seeds from 0), or a tenth of them under `benchmarks.matrix`. Their
functions are not traced, so the solver has only finite differences to go by.
"""

import sys

import numpy as np

import shieldkit as sk
from benchmarks import chargers, convex_problems
from benchmarks.timing import TARGETS_ONLY, machine, target


def convex(count):
    excess = np.full(count, np.inf)
    for seed in range(count):
        problem = convex_problems.draw(seed)
        try:
            action = problem.shield(trace=False).filter(0, problem.proposal).action
        except sk.NoSafeAction:
            continue
        distance = np.linalg.norm(action - problem.proposal)
        excess[seed] = distance / convex_problems.least_distance(problem) - 1
    missed = np.flatnonzero(np.abs(excess) > 1e-3)
    beside = f"{np.isinf(excess).sum()} refused; the worst is {excess.max():.1e} further"
    beside += f"; seeds {missed.tolist()}" if len(missed) else ""
    job = f"Of {count:,} convex problems, those not within 0.1% of the least distance"
    target(job, len(missed), "problems", at_most=0, beside=beside)


def charging(count):
    for writing in chargers.WRITINGS:
        excess = chargers.excess_distances(writing, chargers.proposals(count))
        job = f"Chargers as {writing}, within 5% of brute force"
        beside = f"{count} proposals; the worst is {excess.max():.1%} further"
        target(job, 100 * (excess <= 0.05).mean(), "%", at_least=95, beside=beside)


if __name__ == "__main__":
    print(machine())
    charging(500)
    convex(int(sys.argv[1]) if len(sys.argv) > 1 else 200 if TARGETS_ONLY else 2000)
