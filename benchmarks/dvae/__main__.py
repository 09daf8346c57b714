"""Redraws the DVAE paper's Table 1 and Figures 8 to 11, and tests a shield from logs.

    python -m benchmarks.dvae shield|errors|learning [--tasks ...] [--seeds ...]

Runs are kept in build/dvae, so a command goes on where it stopped, and two can share the work.
"""

import argparse
import warnings

import torch

import shieldkit as sk
from benchmarks.dvae import figures, learning, tables
from benchmarks.dvae.shield import shield
from benchmarks.dvae.tasks import ATARI, CONTROL, TASKS

#: These have all the seeds that are asked for. The other runs have the first.
REPEATED = {
    "cartpole": ("alone", "balanced", "dqn", "ppo"),
    "warehouse-11": ("balanced", "dqn"),
    "warehouse-21": ("balanced", "dqn"),
}
SLOW = (*ATARI, "warehouse-41")


def methods(name):
    alone = ["alone"] if name in ("cartpole", "warehouse-11") else []
    presets = [] if name in SLOW else ["cautious", "bold"]
    return [*alone, "balanced", *presets, *learning.BASELINES]


def trained(name, method, seeds):
    run = learning.baseline if method in learning.BASELINES else learning.dreamer
    seeds = seeds if method in REPEATED.get(name, ()) else seeds[:1]
    return [run(name, method, seed) | {"expert": learning.expert(name, seed)} for seed in seeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["shield", "errors", "learning"])
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sk.ShieldWarning)  # model errors are counted, not printed

    if options.experiment == "shield":
        tables.shields({seed: shield(seed) for seed in options.seeds})
    elif options.experiment == "errors":
        fits = {
            name: [
                learning.fit(name, seed) for seed in options.seeds[: 1 if name in SLOW else None]
            ]
            for name in options.tasks
        }
        tables.errors(fits)
        figures.model(fits)
        figures.errors(fits)
    else:
        runs = {
            name: {method: trained(name, method, options.seeds) for method in methods(name)}
            for name in options.tasks
            if name in CONTROL
        }
        tables.learners(runs)
        figures.failures(runs)
        figures.returns(runs)


if __name__ == "__main__":
    main()
