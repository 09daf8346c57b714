"""How long logging, reading, fitting and deciding take with a learned constraint.

The yardstick for a decision is the same shield with the true half-spaces written by hand.
What the constraint prevents is measured by learned_linear_quality.py.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks import mixing_tank
from benchmarks.learned_linear_quality import Hostile
from benchmarks.timing import latencies, machine, side_by_side
from examples.learned_ball import follow, walls
from shieldkit_plugins import Halfspaces, LearnedLinear

BATCH = 4096
NORMALS = 0.1 * np.vstack([np.eye(2), -np.eye(2)])


def timed(label, job):
    start = time.perf_counter()
    result = job()
    print(f"{label:<44}{time.perf_counter() - start:8.3f} s")
    return result


def decisions(label, log, constraint):
    shield = sk.Shield(
        log.observation_space, log.action_space, [constraint], fallback=log.actions[0]
    )
    log.action_space.seed(0)
    actions = np.array([log.action_space.sample() for _ in range(len(log))])
    status = shield.filter_batch(log.observations, actions).status
    row = f"{label:<28}"
    for wanted in (sk.Status.PASSED, sk.Status.CORRECTED):
        rows = np.resize(np.flatnonzero(status == wanted), 300)
        cases = list(zip(log.observations[rows], actions[rows], strict=True))
        median, _, p99 = latencies({"filter": shield.filter}, cases)["filter"]
        row += f"{median:9.1f} ({p99:5.1f})"
    # Some logged states are past the limit already, and there no action is safe.
    rows = np.resize(np.flatnonzero(status != sk.Status.FALLBACK), BATCH)
    batch = partial(shield.filter_batch, log.observations[rows], actions[rows])
    print(f"{row}{BATCH / side_by_side({'batch': batch})['batch'] / 1e6:12.2f}")


def at_the_limits(env, constraint):
    """Return a log of states in which about half of all actions are unsafe."""
    return sk.record(sk.wrap(env, [constraint]), Hostile(env.action_space, 0), BATCH)


def speed_limit(observations):
    return np.abs(observations[:, 1]) - 1


def top_row(cells):
    return cells // 12 - 1


def files(log):
    large = sk.Transitions.concatenate([log] * 20)
    with tempfile.TemporaryDirectory() as folder:
        npz, csv = Path(folder, "log.npz"), Path(folder, "log.csv")
        timed("save 200,000 steps", lambda: large.save(npz))
        timed("load them", lambda: sk.Transitions.load(npz))
        table = np.column_stack([large.episodes, large.observations, large.actions])
        np.savetxt(csv, table, "%.7g", ",", header="run,a,b,c,d,u,v", comments="")
        timed(
            "read them from CSV",
            lambda: sk.Transitions.from_table(csv, list("abcd"), list("uv"), "run"),
        )
    return large


def main():
    print(machine())
    record = partial(sk.record, steps=10_000, explore=0.5)
    ball = timed("record 10,000 ball steps", lambda: record(gym.make("shieldkit/Ball-v0"), follow))
    tank = record(mixing_tank.MixingTank(), mixing_tank.controller)
    pole = record(gym.make("CartPole-v1"), lambda o: int(o[2] + 0.3 * o[3] > 0))
    cliff = record(gym.make("CliffWalking-v1"), lambda _: 0, explore=1.0)
    large = files(tank)

    timed("first fit, with imports", lambda: LearnedLinear.fit(ball, walls))
    linear = timed("fit the ball (linear)", lambda: LearnedLinear.fit(ball, walls))
    network = timed("fit the tank (networks)", lambda: LearnedLinear.fit(tank, mixing_tank.limits))
    timed("fit the tank to 200,000 steps", lambda: LearnedLinear.fit(large, mixing_tank.limits))
    choices = timed("fit CartPole's speed (networks)", lambda: LearnedLinear.fit(pole, speed_limit))
    table = timed("fit CliffWalking (table)", lambda: LearnedLinear.fit(cliff, top_row))

    ball = at_the_limits(gym.make("shieldkit/Ball-v0"), linear)
    tank = at_the_limits(mixing_tank.MixingTank(), network)
    print(f"\n{'µs: median (p99)':<28}{'passed':>17}{'corrected':>17}{'batch, M/s':>12}")
    decisions("ball, by hand", ball, Halfspaces(lambda x: (NORMALS, -walls(x))))
    decisions("ball, learned", ball, linear)
    decisions("tank, learned", tank, network)
    decisions("CartPole, learned", pole, choices)
    decisions("CliffWalking, learned", cliff, table)


if __name__ == "__main__":
    main()
