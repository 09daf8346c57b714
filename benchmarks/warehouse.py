"""The warehouse's speed: beside RWARE, in batches, with the shield on, and as the fleet grows.

Every job takes random actions, drawn beforehand. Crashes do not end episodes, except where a line
says so. Run it with the peers' environment: `.venv-peers/bin/python -m benchmarks.warehouse`.
"""

import itertools

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import TARGETS_ONLY, machine, side_by_side, target
from shieldkit.envs.warehouse import Racer
from shieldkit_plugins import Clearance, ManhattanHazard
from shieldkit_policies import WarehouseExpert

ID = "shieldkit/Warehouse-v0"
JOB = {"size": 41, "taxis": 16, "on_crash": "continue"}
LAYOUTS = ("grid", "aisle", "shuttle")
BATCH_TAXIS = 16_384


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


def batch(steps=4, shield=False, **options):
    options = JOB | options
    env = gym.make_vec(ID, num_envs=BATCH_TAXIS // options["taxis"], **options)
    return stepping(env, steps, shield)


def rates(jobs, steps=4):
    """Return millions of taxi-steps a second."""
    times = side_by_side(jobs, rounds=9)
    return {name: steps * BATCH_TAXIS / seconds / 1e6 for name, seconds in times.items()}


def singly(steps=200):
    import rware  # noqa: F401 (registers its environments)

    peer = gym.make("rware-tiny-4ag-v2", disable_env_checker=True)
    jobs = {"RWARE, 4 robots": stepping(peer, steps)}
    jobs |= {name: stepping(gym.make(ID, layout=name, **JOB), steps) for name in LAYOUTS}
    jobs["grid, shielded"] = stepping(gym.make(ID, **JOB), steps, shield=True)
    times = side_by_side(jobs)
    print("One environment, 41x41, 16 taxis")
    for name, seconds in times.items():
        ratio = times["RWARE, 4 robots"] / seconds
        print(f"  {name:28}{seconds / steps * 1e6:7.1f} us a step {ratio:6.2f}x")
    ours, theirs = max(times[name] for name in LAYOUTS), times["RWARE, 4 robots"]
    beside = f"{ours / steps * 1e6:.0f} and {theirs / steps * 1e6:.0f} µs"
    label = "A warehouse step, slowest layout, beside RWARE"
    target(label, theirs / ours, "x", at_least=3, beside=beside)


def batched():
    cases = {name: {"layout": name} for name in LAYOUTS}
    if not TARGETS_ONLY:
        cases["grid, crashes end episodes"] = {"on_crash": "end"}
        cases["grid, thrusters"] = {"control": "continuous"}
        cases["grid, thrusters, 4 ticks"] = {"control": "continuous", "ticks": 4}
    bare = rates({name: batch(**options) for name, options in cases.items()})
    shielded = rates({name: batch(shield=True, **options) for name, options in cases.items()})
    print("1,024 environments, M taxi-steps/s")
    for name in cases:
        print(f"  {name:28}{bare[name]:7.2f} bare {shielded[name]:7.2f} shielded")
    print(f"  {'grid, torch on the CPU':28}{rates({'': batch(device='cpu')})['']:7.2f} bare")
    for label, found, least in ("bare", bare, 5), ("with `Clearance`", shielded, 1):
        slowest = min(found[name] for name in LAYOUTS)
        target(f"1,024 warehouses, slowest layout, {label}", slowest, "M taxi-steps/s", least)


def controlled(count=64):
    env = gym.make_vec(ID, num_envs=count, **JOB)
    safe, (observations, _) = sk.wrap(env, [Clearance(env)]), env.reset(seed=0)
    expert, racer, actions = WarehouseExpert(env), Racer(env), env.action_space.sample()
    cells = env.site.fleet(observations)[..., :2].reshape(-1, 2)
    unused = sorted(set(map(tuple, np.argwhere(env.site.floor.reachable))) - set(map(tuple, cells)))
    hazard = ManhattanHazard(unused[::20], env.site.braking_cells, batched=True)
    mixed = sk.wrap(env, [Clearance(env), hazard])
    jobs = {
        "WarehouseExpert": lambda: expert(observations),
        "Racer": lambda: racer(observations),
        "Clearance": lambda: safe.shield.filter_batch(observations, actions),
        "Clearance and a hazard": lambda: mixed.shield.filter_batch(observations, actions),
    }
    print(f"Deciding for {count} environments, M taxi-steps/s")
    for name, seconds in side_by_side(jobs).items():
        print(f"  {name:28}{count * JOB['taxis'] / seconds / 1e6:7.2f}")


def growing():
    print("ns a taxi-step as the fleet grows (target: about level)")
    fleets = (16, 64, 256)
    floors = {"at the same density": [round(41 * np.sqrt(taxis / 16)) for taxis in fleets]}
    floors["all on 41x41"] = [41] * len(fleets)
    for (label, sizes), shield in itertools.product(floors.items(), (False, True)):
        pairs = zip(fleets, sizes, strict=True)
        found = rates({n: batch(shield=shield, taxis=n, size=size) for n, size in pairs})
        costs = "".join(f"{1e3 / rate:7.0f} at {taxis:<4}" for taxis, rate in found.items())
        print(f"  {label + (', shielded' if shield else ''):32}{costs}")


if __name__ == "__main__":
    print(machine())
    singly()
    batched()
    if not TARGETS_ONLY:
        controlled()
        growing()
