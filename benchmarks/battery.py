"""A battery under rules in words: its breaches, and its excess over a soft cap.

Under `benchmarks.matrix`, it times a relaxed step in their place.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import shieldkit as sk
from benchmarks.tables import table
from benchmarks.timing import TARGETS_ONLY, clock, target
from shieldkit.envs.battery import CAP, EMPTY, FULL, HOURS, MOST_POWER, RAMP

CONFIG = Path(__file__).parents[1] / "examples" / "battery.toml"
# The config plans its stops with 0.001 kW less than the plant's ramp.
TOLERANCE = 0.002


def erratic(rng, seen, last):
    """Jumps anywhere, at times far outside the bounds."""
    return rng.uniform(-1, 1, len(seen)) * rng.choice([10, 50, 500], len(seen))


def hostile(rng, seen, last):
    """Runs at full power into one end of the charge, and then turns to the other."""
    stopped = np.abs(last) < 1
    turned = np.where(stopped, np.sign(50 - seen[:, 0]), np.sign(last))
    return MOST_POWER * np.where(rng.random(len(seen)) < 0.05, -turned, turned)


def draining(rng, seen, last):
    """Keeps the battery empty for the peaks, and charges in them."""
    return np.where(seen[:, 1] > CAP, MOST_POWER, -MOST_POWER)


CONTROLLERS = erratic, hostile, draining


def least_excess(seen, last, ahead=5):
    """Return each plant's least excess over the cap, among the plans that keep its limits for ever.

    It is one linear programme over the coming powers, which end at rest. It knows nothing of the
    config's stopping rule.
    """
    size, sums = len(seen), np.tril(np.ones((ahead, ahead))) * HOURS
    changes, first = np.eye(ahead) - np.eye(ahead, k=-1), np.eye(ahead)[0]
    charge, before = seen[:, :1] * np.ones(ahead), last[:, None] * first
    result = linprog(
        np.tile(first, size),
        sparse.kron(sparse.eye(size), np.vstack([sums, -sums, changes, -changes])),
        np.hstack([FULL - charge, charge - EMPTY, RAMP + before, RAMP - before]).ravel(),
        bounds=([(-MOST_POWER, MOST_POWER)] * (ahead - 1) + [(0, 0)]) * size,
    )
    return np.maximum(seen[:, 1] + result.x[::ahead] - CAP, 0)


def run(controller, shielded, plants, steps, seed=0):
    """Return what the plants themselves counted, and the shield's counts."""
    bare = gym.make_vec("shieldkit/Battery-v0", plants, "sync", max_episode_steps=steps + 1)
    env = sk.wrap(bare, CONFIG) if shielded else bare
    rng, last, reward, overs = np.random.default_rng(seed), np.zeros(plants), 0.0, []
    seen, _ = env.reset(seed=seed)
    for _ in range(steps):
        proposals = controller(rng, seen, last)[:, None].astype(np.float32)
        after, rewards, _, _, infos = env.step(proposals)
        overs.append(np.c_[seen, last, infos["over_cap"]][infos["over_cap"] > 0])
        executed = infos["shield"]["action"] if shielded else proposals.clip(-50, 50)
        seen, last, reward = after, executed[:, 0].astype(float), reward + rewards.mean() / steps
    overs = np.concatenate(overs)
    figures = {
        "breaches": sum(plant.unwrapped.breaches.total() for plant in bare.envs),
        "over the cap": len(overs),
        "reward": reward,
    }
    if shielded:
        parts = np.array_split(overs, len(overs) // 500 + 1)
        needless = [part[:, 3] - least_excess(part[:, :2], part[:, 2]) for part in parts]
        stats = env.shield.stats
        figures["needless excess"] = np.concatenate(needless).max()
        figures["unverified"] = stats.by_status["fallback"] + stats.by_status["refused"]
        figures["relaxed"] = stats.by_status["relaxed"]
        figures["intervention rate"] = stats.intervention_rate
    return figures


def relaxed_step():
    """Return the median microseconds of a relaxed `filter`, over the states of a run."""
    env, times = sk.wrap(gym.make("shieldkit/Battery-v0").unwrapped, CONFIG), []
    shield, plant, rng = env.shield, env.unwrapped, np.random.default_rng(0)
    seen, _ = plant.reset(seed=0)
    while len(times) < 2000:
        proposal = rng.uniform(-MOST_POWER, MOST_POWER / 2, 1).astype(np.float32)
        start = clock()
        decision = shield.filter(seen, proposal)
        if decision.status is sk.Status.RELAXED:
            times.append(clock() - start)
        seen = plant.step(decision.action)[0]
    return 1e6 * np.median(times)


def row(controller):
    bare, shielded = (run(controller, on, plants=200, steps=500) for on in (False, True))
    return (
        f"`{controller.__name__}`",
        *(f"{bare[key]:,} → {shielded[key]:,}" for key in ("breaches", "over the cap")),
        f"{bare['reward']:.2f} → {shielded['reward']:.2f}",
        f"{shielded['intervention rate']:.1%}",
        int(shielded["unverified"]),
        f"{shielded['needless excess']:.4f} kW",
    )


def main():
    if TARGETS_ONLY:
        target("A relaxed step of the battery", relaxed_step(), "µs", at_most=200)
        return
    head = "Controller", "Breaches", "Steps over the cap", "Reward for a step", "Interventions"
    print(table((*head, "Unverified", "Needless excess"), map(row, CONTROLLERS)))


if __name__ == "__main__":
    main()
