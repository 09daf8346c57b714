"""What tamper evidence costs: logging beside the last commit without it, and verify beside summary.

    python -m benchmarks.audit_chain [--commit e35b51d]

Each tree runs in a process of its own, and they take turns. A figure is the best of the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import shieldkit as sk
from benchmarks.against import checked_out
from benchmarks.audit import CALLS, long_log, scenes
from benchmarks.timing import clock, machine, side_by_side, target
from shieldkit import audit

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, RECORDS = 40, 100_000


def work(folder):
    """Whenever a line is read, print the seconds that each intervention takes in each job."""
    jobs = {}
    for number, (name, arguments, observations, proposals) in enumerate(scenes()):
        singles = [a.tolist() if a.ndim == 1 else a for a in (observations, proposals)]
        pairs = list(zip(*singles, strict=True))[:CALLS]
        for way, to in {"bare": None, "logged": folder / f"{number}.jsonl"}.items():
            jobs[f"{name}|{way}"] = sk.Shield(*arguments, audit=to), pairs, observations, proposals
    for _ in sys.stdin:
        seconds = {}
        for key, (shield, pairs, observations, proposals) in jobs.items():
            start = clock()
            for pair in pairs:
                shield.filter(*pair)
            middle = clock()
            shield.filter_batch(observations, proposals)
            seconds[f"{key}|batch"] = (clock() - middle) / len(proposals)
            seconds[f"{key}|single"] = (middle - start) / len(pairs)
        print(json.dumps(seconds), flush=True)


def worker(tree, folder):
    folders = (tree / name for name in ("", "plugins", "adapters", "policies"))
    return subprocess.Popen(
        [sys.executable, __file__, "--worker", folder],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def writing(folder, commit, tree):
    bests = [{}, {}]
    with worker(tree, folder / "before") as before, worker(ROOT, folder / "now") as now:
        for _ in range(ROUNDS):
            for process, best in zip((before, now), bests, strict=True):
                print(file=process.stdin, flush=True)
                for key, seconds in json.loads(process.stdout.readline()).items():
                    best[key] = min(seconds, best.get(key, seconds))
    for name, *_ in scenes():
        single, batch = (
            [1e6 * (best[f"{name}|logged|{way}"] - best[f"{name}|bare|{way}"]) for best in bests]
            for way in ("single", "batch")
        )
        beside = "{:.1f} µs then, {:.1f} now; in a batch {:.1f} and {:.1f}".format(*single, *batch)
        label = f"Logging with a chain, beside {commit}: {name}"
        target(label, single[1] / single[0], "x", at_most=1.2, beside=beside)


def reading(folder):
    log = folder / "long.jsonl"
    with log.open("wb") as file:
        long_log(folder, next(scenes()))(file, RECORDS)
    assert audit.verify(log)
    jobs = {"verify": lambda: audit.verify(log), "summary": lambda: audit.summary(log)}
    verify, summary = side_by_side(jobs, 5).values()
    beside = f"{1e6 * verify / RECORDS:.1f} and {1e6 * summary / RECORDS:.1f} µs a record"
    target("`audit verify`, beside `audit summary`", summary / verify, "x", 1, beside=beside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--commit", default="e35b51d")
    parser.add_argument("--tree", type=Path, help="a checkout of it, whose compiled code is kept")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        work(given.worker)
    else:
        print(machine())
        earlier = nullcontext(given.tree) if given.tree else checked_out(given.commit)
        with tempfile.TemporaryDirectory() as name, earlier as tree:
            writing(Path(name), given.commit, tree)
            reading(Path(name))
