"""What the audit log costs to write and to read.

    python -m benchmarks.audit [--records 1000000]

The long log is a real one, repeated under new run ids and hashes.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import clock, side_by_side, target
from shieldkit_plugins import Halfspaces, ManhattanHazard
from shieldkit_plugins.constraints.grid import GridMoves

CALLS, ROWS = 300, 1024
# The child reports its own peak: the one that the kernel gives a parent includes the parent's.
COMMAND = """
import json, sys, time
from shieldkit.cli.main import main
status = main(sys.argv[1:])
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(json.dumps([status, int(peak) * 1024 / 1e6, time.process_time()]), file=sys.stderr)
"""


def scenes():
    """Yield shields' arguments, with batches of proposals that are all blocked."""
    random = np.random.default_rng(0)
    cells, moves = gym.spaces.Discrete(48), gym.spaces.Discrete(4)
    above, down = random.integers(25, 35, ROWS), np.full(ROWS, 2)
    rule = sk.allow(lambda o, a: not (25 <= o <= 34 and a == 2), name="edge", static=True)
    yield "Discrete, a rule", (cells, moves, [rule]), above, down
    grid = GridMoves((4, 12), [(-1, 0), (0, 1), (1, 0), (0, -1)])
    cliff = ManhattanHazard([(3, column) for column in range(1, 11)], grid)
    yield "Discrete, ManhattanHazard", (cells, moves, [cliff]), above, down
    boxes = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Box(-1, 1, (2,))
    walls = Halfspaces(np.array([[1.0, 1.0], [1.0, -1.0]]), np.array([0.5, 0.5]))
    observations = random.uniform(-1, 1, (ROWS, 4)).astype(np.float32)
    proposals = random.uniform(0.4, 1, (ROWS, 2)).astype(np.float32)
    yield "Box(4) and Box(2), Halfspaces", (*boxes, [walls]), observations, proposals


def pairs_of(observations, proposals):
    """Return the first rows as the arguments of `filter`."""
    columns = (each.tolist() if each.ndim == 1 else each for each in (observations, proposals))
    return list(zip(*columns, strict=True))[:CALLS]


def added(arguments, observations, proposals, audit):
    """Return the microseconds that a log adds to an intervention: singly, and in a batch."""
    pairs, jobs = pairs_of(observations, proposals), {}
    with sk.Shield(*arguments) as bare, sk.Shield(*arguments, audit=audit) as logged:
        for name, shield in {"bare": bare, "logged": logged}.items():
            jobs[name, 1] = lambda shield=shield: [shield.filter(*pair).status for pair in pairs]
            jobs[name, 2] = lambda shield=shield: shield.filter_batch(observations, proposals)
        seconds = side_by_side(jobs, 25)
        assert logged.stats.intervention_rate == 1
    return [
        1e6 * (seconds["logged", way] - seconds["bare", way]) / count
        for way, count in ((1, len(pairs)), (2, len(proposals)))
    ]


def writing(folder):
    for name, *scene in scenes():
        single, batched = added(*scene, folder / "w.jsonl")
        label = f"Logging an intervention: {name}"
        target(label, single, "µs", at_most=10, beside=f"{batched:.1f} µs in a batch")


def long_log(folder, scene, count):
    """Write a log of about so many interventions, and return its path."""
    _, arguments, observations, proposals = scene
    piece = folder / "piece.jsonl"
    piece.unlink(missing_ok=True)
    with sk.Shield(*arguments, audit=piece) as shield:
        for step in range(100):
            shield.filter_batch(np.roll(observations, step, axis=0)[:100], proposals[:100])
            if step % 20 == 19:
                shield.reset()
    texts = [line.rpartition(b',"hash":')[0] for line in piece.read_bytes().splitlines()]
    run = json.loads(texts[0] + b"}")["run"].encode()

    with (path := folder / "long.jsonl").open("wb") as file:
        for copy in range(max(1, count // 10_000)):
            digest, lines = b"", []
            for text in b"\n".join(texts).replace(run, b"%012d" % copy).split(b"\n"):
                digest = hashlib.sha256(digest + text).hexdigest().encode()
                lines.append(b'%b,"hash":"%b"}\n' % (text, digest))
            file.write(b"".join(lines))
    return path


def command(*arguments):
    """Run the command line. Return its output, its seconds and its peak megabytes."""
    line = [sys.executable, "-c", COMMAND, "audit", *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.run(line, capture_output=True, check=True)
    wall = time.perf_counter() - start
    status, megabytes, cpu = json.loads(child.stderr.splitlines()[-1])
    assert status == 0, child.stderr
    return child.stdout, cpu if clock is time.process_time else wall, megabytes


def reading(folder, records):
    discrete, _, continuous = scenes()
    for name, scene in {"Discrete": discrete, "Box": continuous}.items():
        log = long_log(folder, scene, records)
        output, seconds, megabytes = command("summary", log, "--json")
        label = f"`audit summary` of {json.loads(output)['interventions']:,} {name} records"
        beside = f"{log.stat().st_size / 1e6:.0f} MB of log"
        target(label, seconds, "s", at_most=5, beside=beside)
    target("The latter, peak memory", megabytes, "MB", at_most=200)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--records", type=int, default=1_000_000, help="0 times writing only")
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as name:
        writing(Path(name))
        if records:
            reading(Path(name), records)
