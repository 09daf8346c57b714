"""Nonlinear corrections, verification included: beside CasADi's SQP, and beside commit e35b51d.

    python -m benchmarks.nonlinear [unicycle] [arm] [earlier]

Every timed call is a correction. CasADi's generated C needs a compiler, and is left out without.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np

import shieldkit as sk
from benchmarks import nonlinear_jobs as jobs
from benchmarks.against import ROOT, checked_out, worker
from benchmarks.timing import latencies, machine, side_by_side, target

EARLIER = "e35b51d"


def casadi_solver():
    """Return the unicycle job as `solve(state, proposal) -> action`, by `sqpmethod` with `qrqp`."""
    import casadi as ca

    def costs(x, y, heading, speed):
        x, y = x + 0.5 * speed * ca.cos(heading), y + 0.5 * speed * ca.sin(heading)
        return jobs.RADIUS**2 - (x - jobs.DISCS_X) ** 2 - (y - jobs.DISCS_Y) ** 2

    given, action = ca.SX.sym("given", 6), ca.SX.sym("action", 2)
    x, y, heading, speed = ca.vertsplit(given[:4])
    faster, turned = speed + jobs.DT * action[0], heading + jobs.DT * action[1]
    moved = x + jobs.DT * faster * ca.cos(turned), y + jobs.DT * faster * ca.sin(turned)
    barrier = costs(*moved, turned, faster) - (1 - jobs.RATE) * costs(x, y, heading, speed)
    problem = {"x": action, "p": given, "f": ca.sumsqr(action - given[4:]), "g": barrier}
    quiet = {"print_header": False, "print_iteration": False, "print_status": False}
    inner = {"print_header": False, "print_iter": False, "print_info": False}
    options = quiet | {"print_time": False, "qpsol": "qrqp", "qpsol_options": inner}
    solver = ca.nlpsol("solver", "sqpmethod", problem, options)
    state, proposal = ca.MX.sym("state", 4), ca.MX.sym("proposal", 2)
    answer = solver(x0=proposal, p=ca.vertcat(state, proposal), lbx=-1, ubx=1, ubg=0)["x"]
    return ca.Function("solve", [state, proposal], [answer])


def generated(solve, folder):
    """Return the solver as generated C, or None if there is no compiler."""
    import casadi as ca

    if not (compiler := shutil.which("cc")):
        return None
    generator = ca.CodeGenerator("solve.c")
    generator.add(solve)
    source, library = generator.generate(f"{folder}/"), f"{folder}/solve.so"
    subprocess.run([compiler, "-O2", "-fPIC", "-shared", source, "-o", library, "-lm"], check=True)
    return ca.external("solve", library)


def buffered(function):
    """Return a call through `Function.buffer`, which spares CasADi's conversions."""
    buffer, run = function.buffer()
    arrays = [np.zeros(function.nnz_in(i)) for i in range(2)]
    action = np.zeros(function.nnz_out(0))
    for i, array in enumerate(arrays):
        buffer.set_arg(i, memoryview(array))
    buffer.set_res(0, memoryview(action))

    def call(state, proposal, keep=buffer):
        arrays[0][:], arrays[1][:] = state, proposal
        run()
        return action

    return call


def unicycle():
    states, proposals = jobs.unicycle_rows(4096)
    default, static, solve = jobs.unicycle(), jobs.unicycle(static=True), casadi_solver()
    calls = {"default": default.filter, "static": static.filter}
    calls |= {"plain": solve, "buffer": buffered(solve)}
    decisions, rows = (
        static.filter_batch(states, proposals),
        list(zip(states, proposals, strict=True)),
    )
    assert decisions.status.all()
    gap = np.abs(
        [calls["buffer"](*row).copy() for row in rows[:256]] - decisions.action[:256]
    ).max()
    print(f"Unicycle: (1, 0) becomes {decisions.action[0].round(3)}; within {gap:.0e} of CasADi")
    times = latencies(calls, rows[:256], rounds=7)
    for ours, theirs, job, least in (
        ("default", "plain", "by default, beside CasADi called plainly", 1),
        ("static", "buffer", "static, beside CasADi through `buffer()`", 2),
    ):
        (median, _, p99), (peer, _, peer_p99) = times[ours], times[theirs]
        beside = f"{median:.0f} and {peer:.0f} µs; p99 {p99:.0f} and {peer_p99:.0f}"
        target(f"A unicycle correction, {job}", peer / median, "x", at_least=least, beside=beside)
    with tempfile.TemporaryDirectory() as folder:
        if (compiled := generated(solve, folder)) is None:
            return print("There is no C compiler, so CasADi's generated C is left out")
        mapped, flat = buffered(compiled.map(len(states))), (states.ravel(), proposals.ravel())
        seconds = side_by_side(
            {"ours": lambda: static.filter_batch(states, proposals), "C": lambda: mapped(*flat)}, 7
        )
    ours, theirs = (1e6 * seconds[name] / len(states) for name in ("ours", "C"))
    job = "A row of a unicycle batch, static, beside CasADi's generated C"
    return target(job, theirs / ours, "x", at_least=1, beside=f"{ours:.1f} and {theirs:.1f} µs")


def arm():
    shield = jobs.arm(static=True)
    rows, costs = jobs.arm_rows(shield, 12_000)
    near = [(part > -1e-3).any(axis=1).sum() for part in np.split(costs, [7, 14], axis=1)]
    print(
        f"Arm: {len(rows):,} of {len(costs):,} steps corrected, the worst cost {costs.max():.1e}; "
        "steps at a joint, speed and keep-out limit: {:,}, {:,} and {:,}".format(*near)
    )
    median, _, p99 = latencies({"static": shield.filter}, rows, rounds=1)["static"]
    usual, _, usual_p99 = latencies({"": jobs.arm().filter}, rows[::20], rounds=1)[""]
    beside = f"median {median:.0f} µs; by default {usual:.0f}, p99 {usual_p99:.0f}"
    target("A correction of a 7-joint arm, static, p99", p99, "µs", at_most=500, beside=beside)


def answer_requests():
    """In one tree, time a correction for each row of a request, which is a line of JSON."""
    shields = {}
    for line in sys.stdin:
        job, rows = json.loads(line)
        if job not in shields:
            shields[job] = jobs.wrapped(job).shield
        times, distances = [], []
        dtype = shields[job].observation_space.dtype
        for state, wish in rows:
            state, proposal = np.array(state, dtype), np.array(wish) if np.ndim(wish) else wish
            start = time.process_time()
            try:
                action = shields[job].filter(state, proposal).action
            except sk.NoSafeAction:
                action = np.nan
            times.append(time.process_time() - start)
            distances.append(float(np.linalg.norm(action - proposal)))
        print(json.dumps([times, distances]), flush=True)


def earlier():
    with checked_out(EARLIER) as folder:
        trees = worker(folder, __file__), worker(ROOT, __file__)
        for job, label, count, least in (
            ("rollout", "A point-mass `BackupRollout` correction", 60, 20),
            ("ball", "A correction by `sk.limit` on the ball", 200, 30),
            ("hidden", "A correction by an untraceable function", 200, 8),
            ("pole", "A CartPole `BackupRollout` correction, by default", 150, 10),
            ("static pole", "A CartPole `BackupRollout` correction, static", 150, 30),
        ):
            names = job.removeprefix("static "), job  # the earlier commit has no such option
            rows = jobs.corrected_rows(names[0], count)
            best, distances = [np.inf, np.inf], [0, 0]
            for at, process in [*enumerate(trees)] * 3:
                print(json.dumps([names[at], rows]), file=process.stdin, flush=True)
                times, distances[at] = json.loads(process.stdout.readline())
                best[at] = np.minimum(best[at], 1e6 * np.array(times))
            assert np.isfinite(distances[1]).all()
            solved = np.isfinite(distances[0])
            (old, old_p99), (new, p99) = np.percentile(np.array(best)[:, solved], [50, 99], 1).T
            beside = f"median {new:,.0f} µs against {old:,.0f}; p99 {p99:,.0f} against "
            further = np.nanmax(np.subtract(*distances[::-1]))
            beside += f"{old_p99:,.0f}; at most {further:.0e} further from the proposal"
            beside += "" if solved.all() else f"; {EARLIER} refused {(~solved).sum()} of {count}"
            target(f"{label}, against {EARLIER}", old / new, "x", at_least=least, beside=beside)
        for process in trees:
            process.stdin.close()
            process.wait()


if __name__ == "__main__":
    if "--worker" in sys.argv:
        answer_requests()
    else:
        print(machine())
        for part in (unicycle, arm, earlier):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
