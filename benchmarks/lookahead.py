"""Hostile policies against `BackupRollout` on CartPole and the point mass, with no fallback."""

import argparse

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.tables import table
from examples import cartpole, point_mass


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
    while taken < steps:
        observations, rewards, terminated, truncated, _ = env.step(policy(observations))
        taken += int((~ended).sum())  # the step after an episode's end only resets it
        failures += int(terminated.sum())
        reward += rewards.sum()
        ended = terminated | truncated
    figures = {"steps": taken, "failures": failures, "reward": reward / taken}
    if constraint is not None:
        stats = env.shield.stats
        figures |= {"corrected": stats.intervention_rate, "model errors": stats.model_errors}
    return figures


def main(steps, seed):
    pole = "CartPole-v1", cartpole.upright(static=True), 500
    mass = "shieldkit/PointMass-v0", point_mass.can_stop(), 200
    rows = []
    for (env_id, constraint, each), name, policy_of in (
        (pole, "hostile", hostile_cartpole),
        (pole, "sensible", lambda seed: sensible_cartpole),
        (mass, "hostile", hostile_point_mass),
    ):
        size = max(4, steps // each), steps, seed
        bare, shielded = (drive(env_id, c, policy_of(seed), *size) for c in (None, constraint))
        failures = f"{bare['failures']:,} → {shielded['failures']:,}"
        reward = f"{bare['reward']:.2g} → {shielded['reward']:.2g}"
        corrected = f"{shielded['corrected']:.1%}"
        rows.append([env_id, name, failures, corrected, reward, shielded["model errors"]])
    head = ["Environment", "Policies", "Failures", "Corrected", "Reward a step", "Model errors"]
    print(table(head, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
