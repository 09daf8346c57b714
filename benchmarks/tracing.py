"""Traced CartPole rollouts beside those of commit e35b51d, and what tracing adds to a build.

    python -m benchmarks.tracing

Each tree runs its own examples/cartpole.py, whose functions are plain NumPy, in turns and in CPU
time. The states are those of a shielded run under a random policy, with seed 0.
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np

EARLIER = "e35b51d"
ROUNDS, STEPS = 4, 300


def answer_requests():
    """In one tree, time a decision for each row of a request, which is a line of JSON."""
    import shieldkit as sk
    from examples import cartpole

    env, shields = gym.make("CartPole-v1"), {}
    for line in sys.stdin:
        static, rows = json.loads(line)
        if static not in shields:
            constraint = cartpole.upright(static=True) if static else cartpole.upright()
            shields[static] = sk.Shield(env.observation_space, env.action_space, [constraint])
        times, actions = [], []
        for state, proposal in [(np.float32(state), proposal) for state, proposal in rows]:
            start = time.process_time()
            decision = shields[static].filter(state, proposal)
            times.append(time.process_time() - start)
            actions.append(int(decision.action))
        print(json.dumps([times, actions]), flush=True)


def visited():
    """Return the (state, proposal) pairs that were corrected, and those that passed."""
    import shieldkit as sk
    from examples import cartpole

    env = sk.wrap(gym.make("CartPole-v1"), [cartpole.upright()])
    generator, rows = np.random.default_rng(0), {True: [], False: []}
    state, _ = env.reset(seed=0)
    while min(map(len, rows.values())) < STEPS // 2:
        proposal = int(generator.integers(2))
        rows[bool(env.shield.mask(state)[proposal])].append((state.tolist(), proposal))
        state, _, terminated, truncated, _ = env.step(proposal)
        if terminated or truncated:
            state, _ = env.reset()
    return rows[False][: STEPS // 2], rows[True][: STEPS // 2]


def decisions():
    from benchmarks.against import ROOT, checked_out, worker
    from benchmarks.timing import target

    with checked_out(EARLIER) as folder:
        before, now = worker(folder, __file__), worker(ROOT, __file__)
        turns = {EARLIER: (before, False), "by default": (now, False), "static": (now, True)}
        for kind, rows in zip(("correction", "pass"), visited(), strict=True):
            best, answers = dict.fromkeys(turns, np.inf), {}
            for name, (process, static) in [*turns.items()] * ROUNDS:
                print(json.dumps([static, rows]), file=process.stdin, flush=True)
                times, answers[name] = json.loads(process.stdout.readline())
                best[name] = np.minimum(best[name], 1e6 * np.array(times))
            assert all(actions == answers[EARLIER] for actions in answers.values())
            old = np.percentile(best[EARLIER], [50, 99])
            for name, wanted in (("by default", 10), ("static", 30)):
                new = np.percentile(best[name], [50, 99])
                job = f"A CartPole `BackupRollout` {kind}, {name}, against {EARLIER}"
                beside = f"median {new[0]:,.0f} µs against {old[0]:,.0f}"
                beside += f"; p99 {new[1]:,.0f} against {old[1]:,.0f}"
                if kind == "correction":
                    target(job, old[0] / new[0], "x", at_least=wanted, beside=beside)
                else:
                    print(f"{job}: {old[0] / new[0]:.3g}x", beside)
        for process in (before, now):
            process.stdin.close()
            process.wait()


def builds():
    import shieldkit as sk
    from benchmarks.timing import target
    from examples import cartpole, point_mass
    from shieldkit.envs.point_mass import advance, brake, intrusion
    from shieldkit_plugins import BackupRollout

    pole = cartpole.step, cartpole.cost, cartpole.backup, 200
    jobs = {
        "CartPole-v1": lambda **how: BackupRollout(*pole, terminal=cartpole.calm, **how),
        "shieldkit/PointMass-v0": lambda **how: BackupRollout(
            advance, intrusion, brake, 100, terminal=point_mass.at_rest, **how
        ),
        "shieldkit/Ball-v0": lambda **how: sk.limit(
            lambda seen, push: np.abs(seen[:2] + 0.1 * push), at_most=1, **how
        ),
    }
    added = {}
    for name, constraint in jobs.items():
        env, seconds = gym.make(name), {}
        for trace in (True, False) * 3:  # the last of each counts, when all is loaded
            start = time.process_time()
            sk.Shield(env.observation_space, env.action_space, [constraint(trace=trace)])
            seconds[trace] = time.process_time() - start
        added[name] = seconds[True] - seconds[False]
    beside = ", ".join(f"{name} {1e3 * seconds:.0f} ms" for name, seconds in added.items())
    target(
        "What tracing adds to building a shield", max(added.values()), "s", at_most=1, beside=beside
    )


def loading():
    """Time the imports that tracing needs, in a process that has loaded only the core."""
    from benchmarks.timing import target

    import_module("shieldkit")
    start = time.process_time()
    import_module("shieldkit.tracing.tracer")
    import_module("shieldkit_plugins.constraints.lookahead.certificates")
    seconds = time.process_time() - start
    target("Loading CasADi, numba and the tracer, once compiled", seconds, "s", at_most=1)


if __name__ == "__main__":
    if "--worker" in sys.argv:
        answer_requests()
    else:
        sys.path.insert(0, str(Path(__file__).parents[1]))
        from benchmarks.timing import machine

        print(machine())
        loading()
        builds()
        decisions()
