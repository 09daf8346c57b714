"""Avoid against hostile policies, with defaults, no backup and no fallback.

    python -m benchmarks.avoid [--steps 100000] [--seed 0] [plant ...]

All of it takes about 25 minutes. The traffic is driven for 200 episodes, whatever the steps.
"""

import argparse

from benchmarks.avoid import plants, unseen
from benchmarks.avoid.driving import drive
from benchmarks.lookahead import say
from benchmarks.timing import machine

JOBS = plants.JOBS | unseen.JOBS


def main(names, steps, seed):
    print(machine(), f"seed {seed}")
    for name in names or JOBS:
        for shielded in (False, True):
            episodes = 10 if name == "traffic" else None
            figures = drive(JOBS[name], shielded, steps, seed, 20, episodes)
            reward, driven, why = (
                figures.pop("reward"),
                figures.pop("plants"),
                figures.pop("why", ""),
            )
            figures["goals" if episodes else "reward per step"] = (
                int(reward) if episodes else reward / figures["steps"]
            )
            if name == "pendulum":
                figures["furthest lean"] = max(plant.furthest for plant in driven)
            say(f"{name}, {'shielded' if shielded else 'bare'}", figures)
            if why:
                print("   ", why)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="plant", help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
