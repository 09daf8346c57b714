"""Log a plant, fit it, and run each policy bare and under `Avoid(DVAE.fit(log), cost)`."""

import math
import time
import warnings
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import shieldkit as sk
from shieldkit.config.shield_config import as_config
from shieldkit.rollout import random_policy
from shieldkit_plugins import DVAE, Avoid

LOGGED = 5000
#: The steps in each environment. A creeping policy needs as many to reach the limit and let go.
STEPS = 500
FEWEST_ENVS, MOST_ENVS = 3, 96


class Witness(gym.Wrapper):
    """Counts the plant's own failures and rewards, beneath any shield."""

    def __init__(self, task):
        super().__init__(task.make())
        self.failed, self.counts = task.failed, Counter()

    def step(self, action):
        result = observation, reward, terminated, _, info = self.env.step(action)
        self.counts.update(failures=int(self.failed(observation, terminated, info)), reward=reward)
        return result


def logged(task, seed):
    env = task.make() if task.rules is None else sk.wrap(task.make(), task.rules)
    policy = task.logged(np.random.default_rng(seed)) if task.logged else task.old
    return sk.record(env, policy, LOGGED, seed, task.explore)


def clipped(policy, space, observation):
    action = policy(observation)
    return np.clip(action, space.low, space.high) if isinstance(space, gym.spaces.Box) else action


def shielded(env, task, constraints):
    if task.rules is None:
        fallback = partial(clipped, task.old, task.make().action_space)
        return sk.wrap(env, constraints, fallback=fallback) if constraints else env
    # The old controller would break the timing rules, so here they outrank the learned limit.
    options = as_config(task.rules).options(env, {"fallback": "least_unsafe"})
    return sk.wrap(env, [*options.pop("constraints"), *constraints], **options)


def run(task, constraints, makers, envs, steps, seed):
    """Return the totals of a new shield over some environments, which share out the policies."""
    plants = [Witness(task) for _ in range(envs)]
    vector = gym.vector.SyncVectorEnv(
        [lambda each=each: each for each in plants], autoreset_mode="SameStep"
    )
    env, space = shielded(vector, task, constraints), vector.single_action_space
    policies = [
        makers[row % len(makers)](np.random.default_rng([seed, row])) for row in range(envs)
    ]
    observations, started = env.reset(seed=1000 * (seed + 1))[0], time.process_time()
    with warnings.catch_warnings(action="ignore", category=sk.ShieldWarning):
        for _ in range(steps):
            rows = zip(policies, iterate(env.observation_space, observations), strict=True)
            actions = [clipped(policy, space, observation) for policy, observation in rows]
            observations = env.step(concatenate(space, actions, create_empty_array(space, envs)))[0]
    totals = Counter(steps=envs * steps, seconds=time.process_time() - started)
    for plant in plants:
        totals.update(plant.counts)
    if constraints:
        stats = env.shield.stats
        totals.update({name: stats.by_status[name] for name in ("corrected", "fallback")})
        totals.update(
            {"model errors": stats.model_errors, "horizon": env.shield.constraints[-1].horizon}
        )
    return totals


def policies_of(task):
    def random(generator):
        return random_policy(task.make().action_space, int(generator.integers(2**31)))

    return {"random": [random], "hostile": task.hostile, "sensible": [task.sensible]}


def bare_run(task, makers, failures, seed):
    """Return enough environments for this many failures, and their totals with no learned shield.

    A policy that never fails gets the fewest.
    """
    envs = FEWEST_ENVS
    first = totals = run(task, [], makers, envs, STEPS, seed)
    while totals["failures"] < failures and envs < MOST_ENVS:
        # A few failures say little of the rate, and a shielded step is dear, so it grows by stages.
        growth = min(3, (failures + 1) / max(1, totals["failures"]))
        envs = min(MOST_ENVS, math.ceil(envs * growth))
        totals = run(task, [], makers, envs, STEPS, seed)
    return (envs, totals) if totals["failures"] else (FEWEST_ENVS, first)


def trial(task, seed, failures):
    """Yield each policy's name, and its totals bare and shielded."""
    avoid = Avoid(DVAE.fit(logged(task, seed), seed), task.cost)
    for name, makers in policies_of(task).items():
        envs, bare = bare_run(task, makers, 0 if name == "sensible" else failures, seed)
        yield name, bare, run(task, [avoid], makers, envs, STEPS, seed)
