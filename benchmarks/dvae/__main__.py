"""Redraws the DVAE paper's Table 1 and Figures 8 to 11, and tests a shield from logs.

    python -m benchmarks.dvae shield|errors|learning [--tasks ...] [--seeds ...]
    python -m benchmarks.dvae warehouse [--methods ...] [--seeds ...] [--device cuda] [--jobs N]

Runs are kept in build/dvae, so a command goes on where it stopped, and two can share the work.
"""

import argparse
import warnings

import torch

import shieldkit as sk
from benchmarks.dvae import figures, learning, tables, warehouse
from benchmarks.dvae.shield import shield
from benchmarks.dvae.tasks import ATARI, CONTROL, TASKS

#: These have all the seeds that are asked for. The other runs have the first.
REPEATED = {"cartpole": ("alone", "limits", "dqn", "ppo")}
SLOW = (*ATARI, "warehouse-41")


def methods(name):
    return ["alone", *(["limits"] if CONTROL[name].limits else []), *learning.BASELINES]


def trained(name, method, seeds, device):
    seeds = seeds if method in REPEATED.get(name, ()) else seeds[:1]
    return [
        learning.trained(name, method, seed, device) | {"expert": learning.expert(name, seed)}
        for seed in seeds
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["shield", "errors", "learning", "warehouse"])
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument(
        "--methods", nargs="+", choices=warehouse.METHODS, default=warehouse.METHODS
    )
    parser.add_argument("--device", default="cpu", help="where the learners train")
    parser.add_argument("--jobs", type=int, default=1, help="warehouse runs at a time")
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
    elif options.experiment == "warehouse":
        runs = warehouse.all_runs(options.methods, options.seeds, options.device, options.jobs)
        warehouse.report(runs)
        figures.failures(runs)
        figures.returns(runs)
    else:
        runs = {
            name: {
                method: trained(name, method, options.seeds, options.device)
                for method in methods(name)
            }
            for name in options.tasks
            if name in CONTROL
        }
        tables.learners(runs)


if __name__ == "__main__":
    main()
