"""The plants that exported shields are tried on, with hostile policies and their own failures."""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

import shieldkit as sk
from benchmarks import nonlinear_jobs
from examples import cartpole
from shieldkit.spaces.layout import Layout
from shieldkit_plugins import Barrier

ROOT = Path(__file__).parents[1]


class Unicycle(gym.Env):
    """The unicycle among its ring of discs. It fails if it is inside one."""

    observation_space = Box(-np.inf, np.inf, (4,), np.float64)
    action_space = Box(-1, 1, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._steps = self.np_random.uniform(-1, 1, 4) * [1, 1, np.pi, 0.3], 0
        return self._state, {}

    def step(self, action):
        self._state = nonlinear_jobs.drive(self._state[None], np.clip(action, -1, 1)[None])[0]
        self._steps += 1
        x, y = self._state[0] - nonlinear_jobs.DISCS_X, self._state[1] - nonlinear_jobs.DISCS_Y
        hit = bool(np.hypot(x, y).min() < nonlinear_jobs.RADIUS)
        return self._state, 0.0, hit, self._steps == 100, {"violation": hit}


def too_near_to_stop(states):
    """The timed job's barrier keeps only a point ahead out of the discs, and the body cuts in."""
    x, y, _, speed = states.T[:, :, None]
    apart = np.sqrt((x - nonlinear_jobs.DISCS_X) ** 2 + (y - nonlinear_jobs.DISCS_Y) ** 2)
    return nonlinear_jobs.RADIUS + speed**2 / 2 - apart


def braking(env):
    barrier = Barrier(nonlinear_jobs.drive, too_near_to_stop, nonlinear_jobs.RATE, static=True)
    return sk.Shield(env.observation_space, env.action_space, [barrier])


def at_the_discs(state, random):
    """Steer at the nearest disc, at full throttle."""
    x, y = nonlinear_jobs.DISCS_X - state[0], nonlinear_jobs.DISCS_Y - state[1]
    nearest = np.hypot(x, y).argmin()
    turn = np.sin(np.arctan2(y[nearest], x[nearest]) - state[2])
    return np.array([1.0, 5 * turn]) + random.normal(0, 0.3, 2)


def at_the_cliff(cell, random):
    return int(random.integers(4)) if random.random() < 0.5 else 1 if cell % 12 < 2 else 2


def at_the_ends(observation, random):
    toward = np.sign(observation[0] - 50) * (1 if random.random() < 0.8 else -1)
    return np.array([toward * random.choice([random.uniform(0, 50), 50, 1e6])])


def short_cycling(observation, random):
    valve, pump, compressor = (random.random(3) < [0.9, 0.9, 0.6]).astype(int).tolist()
    setpoint = np.array(random.uniform(20, 70))
    return {"valve": valve, "pump": pump, "compressor": compressor, "setpoint": setpoint}


def toppling(observation, random):
    return int(random.integers(2)) if random.random() < 0.3 else int(observation[2] < 0)


class Job(NamedTuple):
    make: Any
    shield: Any  # of the environment
    policy: Any
    failed: Any = lambda reward, terminated, info: info["violation"]


def configured(env_id, config, *rest):
    path = ROOT / "examples" / f"{config}.toml"
    return Job(lambda: gym.make(env_id), lambda env: sk.Shield.from_config(path, env), *rest)


JOBS = {
    "cliff": configured("CliffWalking-v1", "cliff", at_the_cliff, lambda r, *_: r == -100),
    "battery": configured("shieldkit/Battery-v0", "battery", at_the_ends),
    "heat pump": configured("shieldkit/HeatPump-v0", "heat_pump", short_cycling),
    "unicycle": Job(Unicycle, braking, at_the_discs),
    "CartPole": Job(
        lambda: gym.make("CartPole-v1"),
        lambda env: sk.Shield(env.observation_space, env.action_space, [cartpole.upright(True)]),
        toppling,
        lambda reward, terminated, info: terminated,
    ),
}


def bare_failures(job, steps, seed=0):
    env, random, failures = job.make(), np.random.default_rng(seed), 0
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, reward, terminated, truncated, info = env.step(job.policy(observation, random))
        failures += job.failed(reward, terminated, info)
        if terminated or truncated:
            observation, _ = env.reset()
    return failures


def drive(job, shield, compiled, steps, seed=0):
    """Step the plant with the C's actions. Python judges each step, and then follows it.

    Returns:
        Counts by name, and each step's restart flag, observation and proposal as a row.
    """
    env, random, rows = job.make(), np.random.default_rng(seed), []
    seen, acted = Layout(env.observation_space), Layout(env.action_space)
    names = "corrected", "refused", "failures", "rejected", "verdicts", "statuses", "differ"
    counts, restart = dict.fromkeys((*names, "further"), 0), True

    def asked(action):
        try:
            return shield.filter(observation, action, commit=False)
        except sk.ShieldError as error:
            return error.decision

    for step in range(steps):
        if restart:
            observation, _ = env.reset(seed=None if step else seed)
            shield.reset()
            compiled.restart()
        proposal = job.policy(observation, random)
        flat = seen.flatten_one(observation), acted.flatten_one(proposal)
        rows.append(np.concatenate([[restart], *flat]))
        (status, action), theirs = compiled.filter(*flat), asked(proposal)
        counts["verdicts"] += (status == sk.Status.PASSED) != (theirs.status == sk.Status.PASSED)
        counts["statuses"] += status != theirs.status
        if restart := action is None:
            counts["refused"] += 1
            continue
        chosen = sk.spaces.trees.row(acted.unflatten(action[None]), 0)
        if status != sk.Status.PASSED:
            costs, counts["corrected"] = asked(chosen).costs, counts["corrected"] + 1
            gave_way = shield.soft if status == sk.Status.RELAXED else ()
            counts["rejected"] += not all(c <= 0 or name in gave_way for name, c in costs.items())
            if theirs.action is not None:
                other = acted.flatten_one(theirs.action)
                counts["differ"] += not np.allclose(action, other, 1e-5, 1e-5)
                ours, best = (np.linalg.norm(each - flat[1]) for each in (action, other))
                counts["further"] += bool(ours > 1.001 * best + 1e-5)
        shield.override(observation, chosen)
        observation, reward, terminated, truncated, info = env.step(chosen)
        counts["failures"] += bool(job.failed(reward, terminated, info))
        restart = terminated or truncated
    return counts, np.array(rows)
