"""`Uncertainty` from 5,000 logged CartPole steps. benchmarks/from_logs measures looking ahead."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.dvae.runs import run_all
from benchmarks.dvae.tasks import balance
from benchmarks.tables import table
from shieldkit.rollout import rollout
from shieldkit_plugins import DVAE, Uncertainty


def blocked(shield, observations, actions):
    return float((shield.filter_batch(observations, actions, commit=False).status != 0).mean())


def far_outside(log, random, count=2000):
    """Return logged states with one element moved a half to two ranges beyond the log's."""
    states = log.observations[random.integers(len(log), size=count)].astype(np.float64)
    low, high = log.observations.min(axis=0), log.observations.max(axis=0)
    column, reach = random.integers(4, size=count), random.uniform(0.5, 2, count)
    beyond = np.where(random.random(count) < 0.5, 1 + reach, -reach)
    states[np.arange(count), column] = low[column] + beyond * (high - low)[column]
    return states


def steps_to_notice(model, seed, stretch, steps):
    """Return after how many steps with a pole `stretch` times as long drift is first reported."""
    env = sk.wrap(gym.make("CartPole-v1"), [Uncertainty(model)], fallback=balance)
    for count, _ in enumerate(rollout(env, balance, 100 + steps, seed), -99):
        if env.shield.stats.model_errors:
            return count
        if not count:
            env.unwrapped.length *= stretch
            env.unwrapped.polemass_length *= stretch
    return None


def trial(seed):
    log = sk.record(gym.make("CartPole-v1"), balance, 5000, seed, explore=0.3)
    model, random = DVAE.fit(log, seed), np.random.default_rng(seed)
    sure = sk.Shield(log.observation_space, log.action_space, [Uncertainty(model)], fallback=0)
    fresh = sk.record(gym.make("CartPole-v1"), balance, 20_000, 1000 + seed, explore=0.3)
    new = blocked(sure, fresh.observations, fresh.actions)
    far = blocked(sure, far_outside(log, random), random.integers(2, size=2000))
    drift, false = steps_to_notice(model, seed, 3.0, 1000), steps_to_notice(model, seed, 1.0, 5000)
    return {
        "New steps blocked": f"{new:.1%}",
        "Far steps blocked": f"{far:.1%}",
        "Steps to notice a pole 3 times as long": "never" if drift is None else drift,
        "False drift in 5,000 steps": "no" if false is None else "yes",
    }


def main(seeds, jobs):
    runs = run_all(trial, [(seed,) for seed in seeds], jobs)[()]
    print(table(["Seed", *seeds], [[key, *(run[key] for run in runs)] for key in runs[0]]))
