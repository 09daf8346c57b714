"""Time the cells of `benchmarks.matrix` in turns with an earlier commit, and list the slower.

    python -m benchmarks.against e35b51d [WORD ...]

Each tree runs its own benchmarks in CPU time. They take turns cell by cell, and a figure is its
best over the rounds. It counts as slower if it is by more than 20% and by more than 15 µs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARE, MICROSECONDS = 0.2, 15


def time_cells(rounds, words):
    """In one tree, print the figures of the page's next cell whenever a line is read."""
    from benchmarks.matrix import cases, measuring, page

    sizes, both = ("small", "usual", "10x"), [False, True]
    with tempfile.TemporaryDirectory() as folder:
        for case in (c for c in cases.CASES if not words or any(w in c.name for w in words)):
            jobs = [(["filter"], ["usual"], both), (["filter"], ["10x"], [False])]
            jobs += [(["filter_batch"], sizes[1:], [False])]
            if typical := case.name in page.TYPICAL:
                every = [*measuring.INTERFACES, measuring.CLI]
                jobs = [(every, sizes, [False]), (every, ["usual"], [True])]
            for interfaces, chosen, audits in jobs:
                given = interfaces, chosen, audits * rounds, Path(folder), 0.005, 0
                for cell in measuring.cells(case, *given):
                    single = cell["interface"] == "filter"
                    usual = cell["size"] == "usual" and not cell["audit"]
                    shown = {
                        "median": usual if single else not typical,
                        "mean": single or typical,
                        "p99": usual and (single or typical),
                    }
                    place = f"{case.name}, {cell['interface']}, {cell['size']}, "
                    place += "logged " * cell["audit"]
                    figures = {k: cell.get(f"{k}_us") for k, on_page in shown.items() if on_page}
                    print(json.dumps({place + k: v for k, v in figures.items() if v}), flush=True)
                    input()


@contextmanager
def checked_out(commit):
    """Yield a temporary folder that holds this commit's files."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def worker(tree, script=__file__):
    """Start a script with `--worker`, on that tree's packages.

    A benchmark or an example that the tree does not have is taken from this one.
    """
    folders = [*(tree / folder for folder in ("", "plugins", "adapters", "policies")), ROOT]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "BENCHMARK_CLOCK": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-P", Path(script).resolve(), "--worker", *sys.argv[1:]],
        env=os.environ | settings | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("words", nargs="*", help="only the cases whose name holds one of these")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        return time_cells(given.rounds, given.words)
    before, now = {}, {}
    with checked_out(given.commit) as folder:
        turns = [(worker(folder), before), (worker(ROOT), now)]
        lines = [process.stdout.readline() for process, _ in turns]
        while all(lines):
            for at, (process, best) in enumerate(turns):
                for key, time in json.loads(lines[at]).items():
                    best[key] = min(time, best.get(key, time))
                print(file=process.stdin, flush=True)
                lines[at] = process.stdout.readline()
        if any(lines) or any(process.wait() for process, _ in turns):
            raise SystemExit("the two trees did not run the same cells to the end")
    shared = [key for key in now if key in before]
    slower = [k for k in shared if now[k] > before[k] + max(SHARE * before[k], MICROSECONDS)]
    for key in slower:
        print(f"{key}: {before[key]:,.1f} -> {now[key]:,.1f} µs")
    return print(f"{len(slower)} of {len(shared)} figures are slower than at {given.commit}")


if __name__ == "__main__":
    main()
