"""What a constraint learned from 10,000 steps prevents and costs, with default settings.

Violations are counted by the environment. Run: python -m benchmarks.learned_linear_quality [seeds]
"""

import sys
import warnings
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks import mixing_tank
from benchmarks.tables import table
from examples.learned_ball import follow, walls
from shieldkit.rollout import rollout
from shieldkit_plugins import LearnedLinear

LOGGED, HOSTILE, SENSIBLE = 10_000, 10_000, 4_000
PLANTS = {
    "ball": (partial(gym.make, "shieldkit/Ball-v0"), walls, follow),
    "tank": (mixing_tank.MixingTank, mixing_tank.limits, mixing_tank.controller),
    "tank, narrow log": (
        partial(mixing_tank.MixingTank, set_points_within=0.3),
        mixing_tank.limits,
        mixing_tank.controller,
    ),
}


class Hostile:
    """Holds an extreme action for 40 steps, then another, and so slides along every limit."""

    def __init__(self, space, seed):
        self._space, self._random, self._steps = space, np.random.default_rng(seed), 0

    def __call__(self, observation):
        if not self._steps % 40:
            direction = self._random.standard_normal(self._space.shape)
            share = np.clip(0.5 + direction / np.linalg.norm(direction), 0, 1)
            self._action = self._space.low + share * (self._space.high - self._space.low)
        self._steps += 1
        return self._action


def run(env, policy, steps, seed):
    totals = Counter()
    for step in rollout(env, policy, steps, seed):
        totals["violations"] += int(step.info["violation"])
        totals["reward"] += step.reward
        if "shield" in step.info:
            totals["interventions"] += step.info["shield"]["status"] != sk.Status.PASSED
            totals["fallbacks"] += step.info["shield"]["status"] == sk.Status.FALLBACK
    return totals


def trial(plant, seed, hostile_steps=HOSTILE, sensible_steps=SENSIBLE):
    """Return the totals of each policy, bare and shielded, and the miss share on a new log."""
    make, cost, controller = PLANTS[plant]
    log = sk.record(make(), controller, LOGGED, seed, explore=0.3)
    learned = LearnedLinear.fit(log, cost, seed=seed)
    results = {"log": Counter(violations=int(log.terminated.sum()))}
    fresh = sk.record(make(), controller, sensible_steps, seed + 200, explore=0.3)
    results["log"]["misses"] = round(learned.miss_share(fresh) * len(fresh))
    for name in ("bare", "shielded"):
        env = make() if name == "bare" else sk.wrap(make(), [learned], fallback="least_unsafe")
        hostile = Hostile(env.action_space, seed)
        with warnings.catch_warnings(action="ignore", category=sk.ShieldWarning):
            results[f"hostile {name}"] = run(env, hostile, hostile_steps, seed + 100)
            results[f"sensible {name}"] = run(env, controller, sensible_steps, seed + 100)
    results["log"]["model errors"] = env.shield.stats.model_errors
    return results


def row(plant, seeds):
    trials = [trial(plant, seed) for seed in range(seeds)]

    def total(run, figure):
        return sum(results[run][figure] for results in trials)

    print(plant, "is done", file=sys.stderr)
    return [
        plant,
        total("log", "violations"),
        total("hostile bare", "violations"),
        total("hostile shielded", "violations"),
        f"{total('hostile shielded', 'interventions') / (seeds * HOSTILE):.0%}",
        total("hostile shielded", "fallbacks"),
        total("log", "model errors"),
        f"{total('sensible shielded', 'reward') / total('sensible bare', 'reward'):.1%}",
        total("log", "misses"),
    ]


def main(seeds=5):
    head = ["Plant", "Violations while logging", "Hostile violations, bare", "Shielded"]
    head += ["Hostile steps corrected", "No safe action", "Errors past the margin"]
    head += ["Controller's return kept", f"Misses in {seeds * SENSIBLE:,} new steps"]
    print(table(head, [row(plant, seeds) for plant in PLANTS]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
