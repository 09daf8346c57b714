"""Exported C: its speed, its size, and how it decides beside the Python shield. It needs cc.

    python -m benchmarks.export [STEPS]

Each plant takes 100,000 hostile steps from seed 0. Calls are timed by a loop in C, on the inputs of
that run. Sizes need arm-none-eabi-gcc. `benchmarks.matrix` takes only the race with CasADi.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks import export_jobs, nonlinear, nonlinear_jobs
from benchmarks.tables import table
from benchmarks.timing import TARGETS_ONLY, side_by_side, target
from examples.exported import CompiledShield
from shieldkit.export import export

LOOP = """
#include "shield.h"
long replay(shield_state *state, const double *row, long count) {
    double action[SHIELD_ACTION_SIZE];
    long changed = 0;
    shield_reset(state);
    for (; count; count--, row += 1 + SHIELD_OBSERVATION_SIZE + SHIELD_ACTION_SIZE) {
        if (row[0]) shield_restart(state);
        const double *observation = row + 1, *proposal = observation + SHIELD_OBSERVATION_SIZE;
        changed += shield_filter(state, observation, proposal, action) == SHIELD_CORRECTED;
    }
    return changed;
}
"""
CORTEX = "arm-none-eabi-gcc", "-std=c99", "-Os", "-mcpu=cortex-m4", "-mthumb"
HEAD = (
    *("Failures, bare", "Shielded", "Replaced", "Refused", "Python disagrees"),
    *("Corrections that differ", "µs a step", "Code, kB", "With libm", "Stack", "State"),
)


def built(shield, folder):
    export(shield, folder)
    (loop := Path(folder, "loop.c")).write_text(LOOP)
    size = np.size(shield.actions.low)
    return CompiledShield(folder, size, ("-std=c99", "-O2", loop))


def replayed(compiled, rows):
    return lambda: compiled.c.replay(compiled.state, rows.ctypes, ctypes.c_long(len(rows)))


def sizes(folder):
    """Return the kB on a Cortex-M4 of the shield's code, of that with libm, and of its stack."""
    if not shutil.which(CORTEX[0]):
        return ["not measured"] * 3

    def output(*command):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout

    output(*CORTEX, "-fstack-usage", "-c", "shield.c")
    entry = "-nostartfiles", "-Wl,--gc-sections,-e,shield_filter,-u,shield_reset"
    output(*CORTEX, *entry, "--specs=nano.specs", "shield.o", "-lm", "-o", "linked")
    own, linked = re.findall(r"(?m)^\s*(\d+)", output("arm-none-eabi-size", "shield.o", "linked"))
    # Nothing recurses, so all the frames together bound the stack.
    stack = sum(map(int, re.findall(r"\t(\d+)\t", Path(folder, "shield.su").read_text())))
    return [int(size) / 1e3 for size in (own, linked, stack)]


def plant(name, steps):
    job = export_jobs.JOBS[name]
    shield = job.shield(job.make())
    with tempfile.TemporaryDirectory() as folder:
        compiled = built(shield, folder)
        kilobytes = [*sizes(folder), compiled.c.shield_state_size() / 1e3]
    counts, rows = export_jobs.drive(job, shield, compiled, steps)
    micros = 1e6 * side_by_side({"": replayed(compiled, rows)}, 5)[""] / steps
    replaced = f"{counts['corrected'] / steps:.0%}"
    failures = export_jobs.bare_failures(job, steps), counts["failures"]
    differences = counts["statuses"] + counts["rejected"], counts["differ"]
    return name, *map(int, failures), replaced, counts["refused"], *differences, micros, *kilobytes


def beside_casadi():
    states, proposals = nonlinear_jobs.unicycle_rows(4096)
    # Each row follows from no other, so it restarts, and the check of the model is left out.
    rows = np.column_stack([np.ones(len(states)), states, proposals])
    with tempfile.TemporaryDirectory() as folder:
        compiled = built(shield := nonlinear_jobs.unicycle(static=True), folder)
        ours = replayed(compiled, rows)
        theirs = nonlinear.generated(nonlinear.casadi_solver(), folder)
        mapped = nonlinear.buffered(theirs.map(len(states)))
        assert ours() == len(rows)
        seconds = side_by_side({0: ours, 1: lambda: mapped(states.ravel(), proposals.ravel())}, 7)
    beside = " and ".join(f"{1e6 * each / len(rows):.1f}" for each in seconds.values()) + " µs"
    job = "An exported unicycle correction, verified, beside CasADi's generated C"
    target(job, seconds[0] / seconds[1], "x", at_most=1.2, beside=beside)
    return shield, compiled


def with_a_point_ahead(shield, compiled):
    counts, _ = export_jobs.drive(export_jobs.JOBS["unicycle"], shield, compiled, 2000)
    return (
        f"With the barrier on a point ahead, the unicycle hit a disc {counts['failures']} times in "
        f"2,000 steps. Python rejected {counts['rejected']} of the C's actions."
    )


if __name__ == "__main__":
    if not shutil.which("cc"):
        sys.exit(print("There is no C compiler, so nothing is measured."))
    with redirect_stdout(sys.stderr):
        unicycle = beside_casadi()
    if not TARGETS_ONLY:
        steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
        rows = [plant(name, steps) for name in export_jobs.JOBS]
        print(table((f"Plant, {steps:,} steps", *HEAD), rows), end="\n\n")
        print(with_a_point_ahead(*unicycle))
