"""Time every built-in component through every interface, and run the peers beside them.

    make peers
    .venv-peers/bin/python -m benchmarks.matrix

Each cell goes to stderr as it is measured, and the page's tables go to stdout.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

#: The scripts that hold the jobs with a target.
SCRIPTS = (
    "discrete",
    "reachability",
    "continuous",
    "nonlinear",
    "tracing",
    "audit",
    "audit_chain",
    "deadline",
    "sb3_overhead",
    "dqn",
    "warehouse",
    "timing_rules",
    "battery",
    "heat_pump",
    "avoid_speed",
    "export",
)


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=("cells", "targets", "endurance"), help="endurance runs only if asked")
    add("--case", nargs="+", default=[""], help="only cases whose name holds one of these words")
    add("--interface", nargs="+", help="only these, such as filter, wrap_vector or cli")
    add("--size", nargs="+", choices=("small", "usual", "10x"), default=("small", "usual", "10x"))
    add("--audit", choices=("on", "off"), help="only with the log, or only without")
    add("--script", nargs="+", choices=SCRIPTS, default=SCRIPTS, help="only these scripts' targets")
    add("--seconds", type=float, default=0.01, help="how long to time each cell")
    add("--seed", type=int, default=0, help="of the cells' states and proposals")
    add("--cpu-time", action="store_true", help="count CPU time, for a machine that is busy")
    add("--json", action="store_true", help="print every figure as JSON, in place of the tables")
    return parser.parse_args()


def time_cells(given, folder):
    import torch

    from benchmarks.matrix import cases, measuring

    if missing := cases.without_a_case():
        raise SystemExit(f"built-ins with no case in benchmarks/matrix/cases.py: {missing}")
    known = [*measuring.INTERFACES, measuring.CLI]
    if unknown := set(given.interface or ()) - set(known):
        raise SystemExit(f"no interface is called {sorted(unknown)}; choose from {known}")
    chosen = [case for case in cases.CASES if any(word in case.name for word in given.case)]
    if not chosen:
        raise SystemExit(f"no case matches; choose from {[case.name for case in cases.CASES]}")
    torch.set_num_threads(1)
    audits = [given.audit == "on"] if given.audit else [False, True]
    for case in chosen:
        for cell in measuring.cells(
            case, given.interface or known, given.size, audits, folder, given.seconds, given.seed
        ):
            shown = (f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in cell.items())
            print(", ".join(shown), file=sys.stderr)
            yield cell


@contextlib.contextmanager
def reported(folder, rows):
    """Add to `rows` what `timing.target` is given meanwhile, here or in a child."""
    path = folder / "targets.jsonl"
    path.write_text("")
    os.environ["BENCHMARK_TARGETS"] = str(path)
    with contextlib.redirect_stdout(sys.stderr):
        yield
    rows += map(json.loads, path.read_text().splitlines())


def main():
    given, start = arguments(), time.monotonic()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    if given.cpu_time:
        os.environ["BENCHMARK_CLOCK"] = "cpu"
    from benchmarks import timing  # which reads the environment, as NumPy does

    results = {"machine": timing.machine(), "targets": [], "endurance": [], "cells": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given.only in (None, "targets"):
            with reported(folder, results["targets"]):
                for script in given.script:
                    command = [sys.executable, "-m", f"benchmarks.{script}"]
                    subprocess.run(command, stdout=sys.stderr, check=True)
        if given.only in (None, "cells"):
            results["cells"] = list(time_cells(given, folder))
        if given.only == "endurance":
            from benchmarks.matrix import endurance

            with reported(folder, results["endurance"]):
                endurance.check(folder, given.seed)
    counted = "CPU time" if given.cpu_time else "Wall time"
    results["note"] = f"{counted}, seed {given.seed}, {len(results['cells']):,} cells."
    print(f"Done in {time.monotonic() - start:.0f} s", file=sys.stderr)

    from benchmarks.matrix import page

    print(json.dumps(results, indent=1) if given.json else page.markdown(results))
    if failed := [cell for cell in results["cells"] if "error" in cell]:
        raise SystemExit("\n".join(["These cells failed:", *map(str, failed)]))


if __name__ == "__main__":
    main()
