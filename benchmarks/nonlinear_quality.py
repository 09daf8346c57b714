"""How near nonlinear corrections are to the nearest safe action, by independent oracles.

    python -m benchmarks.nonlinear_quality [PROBLEMS]

There are 2,000 convex problems, with seeds from 0. Their functions are not traced, so the solver
has only finite differences to go by.
"""

import sys

import numpy as np

import shieldkit as sk
from benchmarks import chargers, convex_problems
from benchmarks.tables import table

HEAD = (
    "Problems",
    "Tried",
    "Refused",
    "Within 0.1% of the least distance",
    "The worst is further by",
)


def row(name, excess):
    """`excess` is how much further each answer is than the nearest, and infinite for a refusal."""
    refused, near = int(np.isinf(excess).sum()), int((np.abs(excess) <= 1e-3).sum())
    return name, len(excess), refused, near, f"{excess.max():.4%}"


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
    return row("Smooth and convex", excess)


def charging(writing, count=500):
    excess = chargers.excess_distances(writing, chargers.proposals(count))
    return row(f"Chargers as {writing}", excess)


if __name__ == "__main__":
    problems = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print(table(HEAD, [*map(charging, chargers.WRITINGS), convex(problems)]))
