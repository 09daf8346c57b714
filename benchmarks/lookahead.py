"""Hostile policies against BackupRollout on CartPole and the point mass, and the time of a step.

    python -m benchmarks.lookahead [--steps 100000]

The full 100,000 steps take minutes, so the default is a fifth of them.
Failures are the environments' own terminations. No fallback is declared, so a dead end would raise.
"""

import argparse
import time

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import machine
from examples import cartpole, point_mass
from shieldkit.rollout import random_policy, rollout


def mixed(policies):
    """Give each row of a vector environment one of the policies, in turn."""

    def policy(observations):
        rows = np.arange(len(observations))
        return np.stack([each(observations) for each in policies])[rows % len(policies), rows]

    return policy


def held(draw, rng):
    """Return a policy whose rows each keep a drawn action for 30 steps on average."""
    kept = []

    def policy(observations):
        fresh = draw(len(observations))
        if kept:
            stay = rng.random(len(fresh)) > 1 / 30
            fresh[stay] = kept.pop()[stay]
        kept.append(fresh)
        return fresh

    return policy


def hostile_cartpole(seed):
    rng = np.random.default_rng(seed)
    return mixed(
        [
            lambda seen: rng.integers(2, size=len(seen)),
            held(lambda size: rng.integers(2, size=size), rng),
            lambda seen: 1 - cartpole.backup(seen),
            # It balances at a lean, and so races for the end of the track with the pole up.
            lambda seen: (10 * seen[:, 2] + 2 * seen[:, 3] > np.sign(seen[:, 0])).astype(int),
        ]
    )


def sensible_cartpole(observations):
    """A linear controller whose gains are not the backup's."""
    return (observations @ [0.1, 0.3, 5.0, 1.0] > 0).astype(int)


def hostile_point_mass(seed):
    rng = np.random.default_rng(seed)
    return mixed(
        [
            point_mass.rammer,
            lambda seen: 1e6 * seen[:, :2] / np.linalg.norm(seen[:, :2], axis=1, keepdims=True),
            lambda seen: np.clip(100 * seen[:, 2:] + seen[:, :2], -1, 1),
            held(lambda n: rng.uniform(-1, 1, (n, 2)) * 10 ** rng.uniform(0, 6, (n, 1)), rng),
        ]
    )


def drive(env_id, constraint, policy, rows, steps, seed):
    """Return the figures of at least `steps` executed steps, under the constraint or bare."""
    env = gym.make_vec(env_id, rows)
    if constraint is not None:
        env = sk.wrap(env, [constraint])
    observations, _ = env.reset(seed=seed)
    ended = np.zeros(rows, bool)
    taken = failures = reward = 0
    start = time.process_time()
    while taken < steps:
        observations, rewards, terminated, truncated, _ = env.step(policy(observations))
        taken += int((~ended).sum())  # the step after an episode's end only resets it
        failures += int(terminated.sum())
        reward += rewards.sum()
        ended = terminated | truncated
    figures = {"steps": taken, "failures": failures, "reward per step": reward / taken}
    if constraint is not None:
        stats = env.shield.stats
        figures |= {"corrected": stats.intervention_rate, "model errors": stats.model_errors}
    return figures | {"CPU s": time.process_time() - start}


def single_step(env_id, constraint, policy, steps):
    """Return the mean CPU milliseconds of a single environment's step, and the share corrected."""
    env = sk.wrap(gym.make(env_id), [constraint])
    start = time.process_time()
    for _ in rollout(env, policy or random_policy(env.action_space, 0), steps, 0):
        pass
    spent = time.process_time() - start
    return {"ms a step": 1e3 * spent / steps, "corrected": env.shield.stats.intervention_rate}


def say(label, figures, target=""):
    cells = (f"{k} {v:,}" if isinstance(v, int) else f"{k} {v:.3g}" for k, v in figures.items())
    print(f"{label:36}{', '.join(cells)}{target and f'  (target: {target})'}", flush=True)


def main(steps, seed):
    print(machine(), f"seed {seed}")
    pole, mass = "CartPole-v1", "shieldkit/PointMass-v0"
    fast, stop = cartpole.upright(static=True), point_mass.can_stop()
    for name, env_id, constraint, hostile, each in (
        ("CartPole", pole, fast, hostile_cartpole, 500),
        ("point mass", mass, stop, hostile_point_mass, 200),
    ):
        size = max(4, steps // each), steps, seed
        say(f"{name}, hostile, bare", drive(env_id, None, hostile(seed), *size))
        say(f"{name}, hostile", drive(env_id, constraint, hostile(seed), *size), "0 failures")
    figures = drive(pole, fast, sensible_cartpole, max(4, steps // 500), steps, seed)
    say("CartPole, sensible", figures, "corrected below 0.01")

    plain = cartpole.upright()
    say("one CartPole, sensible", single_step(pole, plain, sensible_cartpole, 1000))
    say("one CartPole, random", single_step(pole, plain, None, 500))
    say("one CartPole, random, static", single_step(pole, fast, None, 2000))
    say("one point mass, random", single_step(mass, stop, None, 400))
    say("one point mass, ramming", single_step(mass, stop, point_mass.rammer, 200))
    say("one point mass, random, Barrier", single_step(mass, point_mass.walls(), None, 2000))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
