"""Whether memory stays flat over ten million steps."""

import contextlib

import psutil

from benchmarks.matrix.cases import CASES, Setting
from benchmarks.matrix.interfaces import INTERFACES, Scene
from benchmarks.timing import target

STEPS = 10_000_000
# Between them they use the look-ups, the solver, state, resets and the log.
RUNS = [
    ("manhattan_hazard + masking: lake", "wrap", 1),
    ("reachability: lake, with risk", "filter_batch", 1000),
    ("halfspaces: ball, by state", "filter_batch", 1000),
]


def check(folder, seed, steps=STEPS):
    """Report by how much this process grows between a tenth of each run and its end."""
    for name, interface, rows in RUNS:
        case = next(case for case in CASES if case.name == name)
        scene = Scene(case, Setting(case.world, "usual", folder), seed)
        scene.options["audit"] = log = folder / "endurance.jsonl"
        sizes, result = [], None
        with contextlib.closing(INTERFACES[interface][0](scene, rows)) as calls:
            shield = next(calls)
            for _ in range(100):
                for _ in range(steps // 100 // rows):
                    function, *arguments = calls.send(result)
                    result = function(*arguments)
                sizes.append(psutil.Process().memory_info().rss / 1e6)
                log.write_bytes(b"")  # or it would take gigabytes of disk
        job = (
            f"Growth over {shield.stats.decisions:,} logged steps of `{name}` through `{interface}`"
        )
        target(job, max(sizes[9:]) - sizes[9], "MB", at_most=5)
