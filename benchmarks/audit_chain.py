"""What tamper evidence costs: logging beside the last commit without it, and verify beside summary.

    python -m benchmarks.audit_chain [--commit e35b51d]

Each tree runs in a process of its own, and they take turns. A figure is the best of the rounds.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import shieldkit as sk
from benchmarks.against import ROOT, checked_out, worker
from benchmarks.audit import long_log, pairs_of, scenes
from benchmarks.timing import clock, side_by_side, target
from shieldkit import audit

ROUNDS, RECORDS = 40, 100_000


def work(folder):
    """Whenever a line is read, print the seconds that each intervention takes in each job."""
    jobs = {}
    for number, (name, arguments, observations, proposals) in enumerate(scenes()):
        pairs = pairs_of(observations, proposals)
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


def best_times(tree):
    """Return each job's best seconds in that tree, and in this one."""
    bests = [{}, {}]
    shutil.copytree(ROOT / "benchmarks", tree / "benchmarks", dirs_exist_ok=True)  # the same jobs
    with worker(tree, __file__) as before, worker(ROOT, __file__) as now:
        for _ in range(ROUNDS):
            for process, best in zip((before, now), bests, strict=True):
                print(file=process.stdin, flush=True)
                for key, seconds in json.loads(process.stdout.readline()).items():
                    best[key] = min(seconds, best.get(key, seconds))
    return bests


def writing(commit):
    with checked_out(commit) as tree:
        bests = best_times(tree)
    for name, *_ in scenes():
        single, batch = (
            [1e6 * (best[f"{name}|logged|{way}"] - best[f"{name}|bare|{way}"]) for best in bests]
            for way in ("single", "batch")
        )
        beside = "{:.1f} µs then, {:.1f} now; in a batch {:.1f} and {:.1f}".format(*single, *batch)
        label = f"Logging with a chain, beside {commit}: {name}"
        target(label, single[1] / single[0], "x", at_most=1.2, beside=beside)


def reading(folder):
    log = long_log(folder, next(scenes()), RECORDS)
    assert audit.verify(log)
    jobs = {"verify": lambda: audit.verify(log), "summary": lambda: audit.summary(log)}
    verify, summary = side_by_side(jobs, 5).values()
    beside = f"{1e6 * verify / RECORDS:.1f} and {1e6 * summary / RECORDS:.1f} µs a record"
    target("`audit verify`, beside `audit summary`", summary / verify, "x", 1, beside=beside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--commit", default="e35b51d")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if given.worker:
            work(Path(name))
        else:
            writing(given.commit)
            reading(Path(name))
