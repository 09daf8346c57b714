"""Timing one cell of the matrix: a case, an interface, a size, and the log on or off."""

import contextlib
import gc
import tracemalloc
import warnings

import numpy as np

import shieldkit as sk
from benchmarks.matrix.cases import Setting
from benchmarks.matrix.interfaces import INTERFACES, Scene, command_line
from benchmarks.matrix.worlds import SIZES
from benchmarks.timing import clock

CLI = "cli"
FEWEST_CALLS = 3
LONGER = {"filter": 10, "filter_batch": 3}  # these fill the page's table of components
AROUND_A_STEP = 30e-6  # about what an environment and a random policy take


def cells(case, interfaces, sizes, audits, folder, seconds, seed):
    """Yield a row of figures for each cell of one case."""
    for problem in SIZES:
        wanted = list(_wanted(problem, interfaces, sizes))
        if not wanted:
            continue
        scene = Scene(case, Setting(case.world, problem, folder), seed)
        gc.freeze()  # or one collection of all that is loaded would outlast a cell
        for name, size, rows in wanted:
            serves = None if name == CLI else INTERFACES[name][2]
            for audit in audits:
                if serves and (audit or not serves(scene)):
                    continue
                log = folder / "audit.jsonl"
                log.unlink(missing_ok=True)
                scene.options["audit"] = log if audit else None
                place = {"case": case.name, "interface": name, "size": size, "audit": audit}
                yield place | {"rows": rows} | _figures(scene, name, rows, seconds)


def _figures(scene, name, rows, seconds):
    """Return a cell's figures, or its `error`, so that one failure does not cost the whole run."""
    with warnings.catch_warnings():
        # A component that raises would be timed as a quick fallback.
        warnings.filterwarnings("error", ".*not warned about", sk.ShieldWarning)
        warnings.filterwarnings("ignore", ".*has a wrong model", sk.ShieldWarning)
        try:
            if name == CLI:
                return _command(scene, seconds)
            calls = INTERFACES[name][0](scene, rows)
            return _calls(calls, scene.watch, seconds * LONGER.get(name, 1))
        except (sk.ShieldError, sk.ShieldWarning) as error:
            return {"error": str(error)}


def _wanted(problem, interfaces, sizes):
    """Yield the interfaces that run on a problem of this size, with their own size and rows."""
    for name in interfaces:
        rows = None if name == CLI else INTERFACES[name][1]
        if rows is None and problem in sizes:
            yield name, problem, 1
        elif rows is not None and problem == "usual":
            yield from ((name, size, rows[SIZES.index(size)]) for size in sizes)


def _calls(calls, watch, seconds):
    """Warm up with one call, time calls for a while, and trace the memory of a few more."""
    with contextlib.closing(calls):
        shield, times = next(calls), []
        function, *arguments = next(calls)
        result = function(*arguments)
        end = clock() + seconds
        while clock() < end or (len(times) < FEWEST_CALLS and sum(times) < 4 * seconds):
            function, *arguments = calls.send(result)
            watch.seconds, start = 0.0, clock()
            result = function(*arguments)
            times.append(clock() - start - watch.seconds)
        tracemalloc.start()
        for _ in range(1 + min(len(times) // 20, 30)):
            function, *arguments = calls.send(result)
            result = function(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    micros = 1e6 * np.array(times)
    counted = shield is not None and shield.stats.decisions
    return {
        "calls": len(times),
        "median_us": float(np.median(micros)),
        "mean_us": float(micros.mean()),
        "p99_us": float(np.percentile(micros, 99)),
        "peak_kb": peak / 1e3,
        "blocked": shield.stats.intervention_rate if counted else None,
    }


def _command(scene, seconds):
    """Time a whole short run, and a longer one. The difference is what a step takes."""
    first, _ = command_line(scene, 1)
    if first < 10 * seconds:  # a second try is cheap, and finds everything loaded
        first = min(first, command_line(scene, 1)[0])
    steps = 1 + int(max(seconds, first) / (_step_seconds(scene) + AROUND_A_STEP))
    taken, blocked = command_line(scene, 1 + steps)
    mean = 1e6 * max(taken - first, 0) / steps
    return {"calls": steps, "mean_us": mean, "start_ms": 1e3 * first, "blocked": blocked}


def _step_seconds(scene):
    with scene.shield() as shield:
        start = clock()
        for pair in zip(scene.observations[:5], scene.proposals, strict=False):
            shield.filter(*pair, commit=False)
        return (clock() - start) / 5
