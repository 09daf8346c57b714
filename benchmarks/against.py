"""Time the cells of docs/performance.md in turns with an earlier commit, and list the slower.

    .venv/bin/python -m benchmarks.against e35b51d

Each tree runs its own benchmarks in CPU time, and a figure is its best over the rounds. It counts
as slower if it is by more than 20% and by more than 15 µs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.matrix.page import TYPICAL

ROOT = Path(__file__).parents[1]
SHARE, MICROSECONDS = 0.2, 15


def figures(tree, filters):
    """Yield the figures that the page shows, each under its case, interface, size and kind."""
    folders = (tree / folder for folder in ("", "plugins", "adapters", "policies"))
    command = "-m", "benchmarks.matrix", "--only", "cells", "--cpu-time", "--json", *filters
    run = subprocess.run(
        [sys.executable, *command],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        check=False,
    )
    if run.returncode:
        raise SystemExit(run.stderr.decode()[-2000:])
    for cell in json.loads(run.stdout)["cells"]:
        typical, interface, size = cell["case"] in TYPICAL, cell["interface"], cell["size"]
        usual = size == "usual" and not cell["audit"]
        shown = {
            "median_us": usual
            if interface == "filter"
            else interface == "filter_batch" and size != "small" and not cell["audit"],
            "mean_us": (size == "usual" or not cell["audit"])
            and (typical or (interface == "filter" and size != "small")),
            "p99_us": usual and (typical or interface == "filter"),
        }
        for kind in (kind for kind, on_page in shown.items() if on_page and kind in cell):
            logged = "logged " * cell["audit"]
            yield (cell["case"], interface, size, logged + kind.removesuffix("_us")), cell[kind]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    given, filters = parser.parse_known_args()  # the rest are the filters of benchmarks.matrix
    jobs = (
        [filters] if filters else [["--interface", "filter", "filter_batch"], ["--case", *TYPICAL]]
    )
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", given.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        best = {Path(folder): {}, ROOT: {}}
        for job in jobs * given.rounds:
            for tree, times in best.items():
                for key, time in figures(tree, job):
                    times[key] = min(time, times.get(key, time))
    before, now = best.values()
    shared = sorted(before.keys() & now.keys())
    slower = [k for k in shared if now[k] > before[k] + max(SHARE * before[k], MICROSECONDS)]
    for key in slower:
        print(f"{', '.join(key)}: {before[key]:,.1f} -> {now[key]:,.1f} µs")
    print(f"{len(slower)} of {len(shared)} figures are slower than at {given.commit}")


if __name__ == "__main__":
    main()
