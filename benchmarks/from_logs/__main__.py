"""What `Avoid(DVAE.fit(log), cost)` prevents and costs, from 5,000 logged steps and with defaults.

The plants count their own failures. Seeds 0 to 3, 10 and 11 were used to choose the defaults, and
so was Hopper's seed 12.
"""

import argparse
import math
import sys
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.from_logs.tasks import NAMES, task_of
from benchmarks.from_logs.trial import trial
from benchmarks.tables import table

#: The targets: how many times fewer failures, and the share of a sensible controller's return.
FEWER, KEPT = 100, 0.9
HEAD = ["Plant", "Horizons", "Policy", "Steps", "Failures, bare", "Shielded", "Return kept"]
HEAD += ["Corrected", "Fallback", "Model errors", "ms a step", "Target"]


def verdict(policy, bare, shielded):
    if policy == "sensible":
        met = shielded["reward"] >= KEPT * bare["reward"] and not shielded["failures"]
    elif bare["failures"] < FEWER and not shielded["failures"]:
        return "too few failures to tell"
    else:
        met = FEWER * shielded["failures"] <= bare["failures"]
    return "met" if met else "**missed**"


def row(name, horizons, policy, bare, shielded):
    steps = shielded["steps"]
    kept = f"{shielded['reward'] / bare['reward']:.1%}" if policy == "sensible" else ""
    shares = [f"{shielded[status] / steps:.1%}" for status in ("corrected", "fallback")]
    counts = steps, bare["failures"], shielded["failures"]
    cost = shielded["model errors"], f"{1000 * shielded['seconds'] / steps:.1f}"
    return name, horizons, policy, *counts, kept, *shares, *cost, verdict(policy, bare, shielded)


def rows(name, task, seeds):
    """Return a row for each policy, with the totals over the seeds."""
    totals, horizons = defaultdict(lambda: (Counter(), Counter())), {}
    for seed in seeds:
        for policy, bare, shielded in trial(task, seed, math.ceil(FEWER / len(seeds))):
            horizons[seed] = str(shielded["horizon"])
            print(seed, row(name, horizons[seed], policy, bare, shielded), file=sys.stderr)
            totals[policy][0].update(bare)
            totals[policy][1].update(shielded)
    listed = ", ".join(horizons.values())
    return [row(name, listed, policy, *both) for policy, both in totals.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[12, 13])
    parser.add_argument(
        "--policies",
        type=Path,
        default=Path("build/policies"),
        help="the folder that keeps the runners' policies",
    )
    given = parser.parse_args()
    each = (rows(name, task_of(name, given.policies), given.seeds) for name in given.plants)
    print(table(HEAD, [line for lines in each for line in lines]))


if __name__ == "__main__":
    main()
