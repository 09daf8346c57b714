"""`Avoid` against hostile policies, with defaults, no backup and no fallback."""

import argparse
import sys

from benchmarks.avoid import plants, unseen
from benchmarks.avoid.driving import drive
from benchmarks.tables import table

JOBS = plants.JOBS | unseen.JOBS
ENVS = 20
HEAD = ["Plant", "Steps", "Failures", "Dead ends", "Model errors", "Changed", "Reward a step"]
HEAD += ["Horizon", "Holds a set", "Built in, CPU s", "ms a step", "Also"]


def row(name, steps, seed):
    print(name, file=sys.stderr)
    steps = steps // 5 if name in unseen.JOBS else steps
    episodes = max(1, steps // 10_000) if name == "traffic" else None  # in each environment
    both = bare, shielded = [drive(JOBS[name], on, steps, seed, ENVS, episodes) for on in (0, 1)]
    also, built = "", shielded["built in CPU s"]
    if episodes:
        also = f"{bare['reward']:.0f} → {shielded['reward']:.0f} goals of {episodes * ENVS}"
    if name == "pendulum":
        also = f"leans to {max(plant.furthest for plant in shielded['plants']):.3f}"
    return [
        name,
        shielded["steps"],
        " → ".join(f"{each['failures']:,}" for each in both),
        shielded["dead ends"],
        shielded["model errors"],
        f"{shielded['changed']:.0%}",
        " → ".join(f"{each['reward'] / each['steps']:.2g}" for each in both),
        shielded["horizon"],
        "yes" if shielded["for ever"] else "no",
        f"{built:.0f}",
        f"{1000 * (shielded['CPU s'] - built) / shielded['steps']:.1f}",
        also,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="plant", help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, default=100_000, help="the last three take a fifth")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print(table(HEAD, [row(name, given.steps, given.seed) for name in given.names or JOBS]))
