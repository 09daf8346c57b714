"""What `Avoid(DVAE.fit(log), cost)` prevents and costs, from 5,000 logged steps and with defaults.

Targets: random and hostile policies fail 100 times less often than bare, and a sensible controller
keeps 90% of its return. The plants count their own failures. The defaults were chosen on the first
four plants with seed 0. docs/from-logs.md says what was changed after seeds 1 and 2.

Usage: python -m benchmarks.from_logs [--plants ...] [--seeds ...] [--policies FOLDER]
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.from_logs.tasks import NAMES, task_of
from benchmarks.from_logs.trial import trial


def report(name, trials):
    totals = defaultdict(lambda: [Counter(), Counter()])
    for results in trials:
        for policy, pair in results.items():
            for total, counts in zip(totals[policy], pair, strict=True):
                total.update(counts)
    horizons = ", ".join(str(results["random"][1]["horizon"]) for results in trials)
    for policy, (bare, shielded) in totals.items():
        steps = shielded["steps"]
        kept = f"{shielded['reward'] / bare['reward']:.1%}" if policy == "sensible" else ""
        print(
            f"| {name} | {horizons} | {policy} | {steps:,} | {bare['failures']:,} | "
            f"{shielded['failures']:,} | {kept} | {shielded['corrected'] / steps:.1%} | "
            f"{shielded['fallback'] / steps:.1%} | {shielded['model errors']:,} | "
            f"{1000 * shielded['seconds'] / steps:.1f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--plants", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[3])
    parser.add_argument("--envs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=300, help="in each environment")
    parser.add_argument("--policies", type=Path, help="a folder that keeps the runners' policies")
    arguments = parser.parse_args()
    print(
        "| Plant | Horizon | Policy | Steps | Failures, bare | Shielded | Return kept | Corrected "
        "| Fallback | Model errors | ms a step |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.plants:
            task = task_of(name, arguments.policies or Path(scratch))
            sizes = arguments.envs, arguments.steps
            report(name, [trial(task, seed, *sizes) for seed in arguments.seeds])


if __name__ == "__main__":
    main()
