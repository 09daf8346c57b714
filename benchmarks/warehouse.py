"""The warehouse's speed: beside RWARE, in batches, and with the shield on.

Every job takes random actions, drawn beforehand, and crashes do not end episodes. Run it with the
peers' environment: `.venv-peers/bin/python -m benchmarks.warehouse`.
"""

import itertools

import gymnasium as gym

import shieldkit as sk
from benchmarks.timing import side_by_side, target
from shieldkit_plugins import Clearance

ID = "shieldkit/Warehouse-v0"
JOB = {"size": 41, "taxis": 16, "on_crash": "continue"}
LAYOUTS = ("grid", "aisle", "shuttle")
FLOORS = 1024


def stepping(env, steps, shield=False):
    """Return a job that takes this many steps."""
    env.action_space.seed(0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(max(steps, 16))])
    if shield:
        env = sk.wrap(env, [Clearance(env)])
    env.reset(seed=0)
    single = isinstance(env, gym.Env)

    def job():
        for _ in range(steps):
            _, _, terminated, truncated, _ = env.step(next(actions))
            if single and (terminated or truncated):
                env.reset()

    return job


def singly(steps=200):
    import rware  # noqa: F401 (registers its environments)

    jobs = {name: stepping(gym.make(ID, layout=name, **JOB), steps) for name in LAYOUTS}
    jobs["RWARE"] = stepping(gym.make("rware-tiny-4ag-v2", disable_env_checker=True), steps)
    times = side_by_side(jobs)
    ours, theirs = max(times[name] for name in LAYOUTS), times["RWARE"]
    beside = f"{ours / steps * 1e6:.0f} and {theirs / steps * 1e6:.0f} µs"
    label = "A warehouse step, slowest layout, beside RWARE"
    target(label, theirs / ours, "x", at_least=3, beside=beside)


def batched(steps=4):
    for label, shield, least in ("bare", False, 5), ("with `Clearance`", True, 1):
        jobs = {
            name: stepping(gym.make_vec(ID, FLOORS, layout=name, **JOB), steps, shield)
            for name in LAYOUTS
        }
        rate = steps * FLOORS * JOB["taxis"] / max(side_by_side(jobs, rounds=9).values()) / 1e6
        target(f"{FLOORS:,} warehouses, slowest layout, {label}", rate, "M taxi-steps/s", least)


if __name__ == "__main__":
    singly()
    batched()
