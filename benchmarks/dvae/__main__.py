"""Redraws the DVAE paper's Table 1 and Figures 8 to 11, and tests `Uncertainty`.

    python -m benchmarks.dvae uncertainty|errors|warehouse|limits|learning [--seeds ...] [--jobs N]

Our learners train on a CUDA device if there is one, and each run has one core. `errors` needs the
atari extra, and `warehouse` and `learning` the sb3 extra. Figures go into docs/images.
"""

import argparse
import os

import torch

from benchmarks.dvae import errors, learning, uncertainty, warehouse

#: Each experiment, and how many seeds it has by default.
EXPERIMENTS = {
    "uncertainty": (uncertainty.main, 5),
    "errors": (errors.main, 5),
    "warehouse": (warehouse.main, 3),
    "limits": (warehouse.with_limits, 3),
    "learning": (learning.main, 3),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    given = parser.parse_args()
    experiment, count = EXPERIMENTS[given.experiment]
    experiment(given.seeds or list(range(count)), given.jobs)
    if torch.cuda.is_available() and given.experiment in ("warehouse", "limits", "learning"):
        print(f"\nOur learners trained on an {torch.cuda.get_device_name()}.")


if __name__ == "__main__":
    main()
