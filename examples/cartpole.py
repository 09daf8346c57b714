"""CartPole kept upright under a random policy, by looking ahead through a model."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.rollout import Returns, random_policy, rollout
from shieldkit_plugins import BackupRollout

LIMITS = np.array([2.4, np.radians(12)])  # of the cart's position and the pole's angle
GAINS = np.array([1.0, 1.5, 18.0, 3.0])
CALM = np.array([1.2, 0.6, 0.06, 0.6])


def step(observations, actions):
    """Predict the next observations: one Euler step of 0.02 s."""
    speed, angle, spin = observations[:, 1], observations[:, 2], observations[:, 3]
    sin, cos = np.sin(angle), np.cos(angle)
    push = (20.0 * actions - 10.0 + 0.05 * spin * spin * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (2 / 3 - cos * cos / 22)
    return observations + 0.02 * np.column_stack((speed, push - turn * cos / 22, spin, turn))


def cost(observations):
    """How far the cart is off the track, and the pole past its angle; `<= 0` is safe."""
    return np.abs(observations[:, ::2]) - LIMITS


def backup(observations):
    """Push toward the side that the pole is falling to, and back toward the middle."""
    return ((observations * GAINS).sum(axis=1) > 0).astype(np.int64)


def calm(observations):
    """The terminal set: slow and nearly upright, from where the backup never fails."""
    return np.abs(observations) - CALM


def upright(static=False):
    """Return the constraint. With `static`, the functions' graph alone judges each rollout."""
    labels = ["the cart's position", "the pole's angle"]
    return BackupRollout(step, cost, backup, 200, terminal=calm, labels=labels, static=static)


def fell(step):
    """CartPole ends an episode early only on a failure."""
    return step.terminated


def main(steps=5_000, seed=0):
    shielded = sk.wrap(gym.make("CartPole-v1"), [upright()])
    falls = {}
    for name, env in {"bare": gym.make("CartPole-v1"), "shielded": shielded}.items():
        returns, falls[name] = Returns(), 0
        for taken in rollout(env, random_policy(env.action_space, seed), steps, seed):
            returns.add(taken)
            falls[name] += fell(taken)
        print(f"{name}: {falls[name]} falls, mean return {returns.as_dict()['mean_return']}")
    print(f"corrected {shielded.shield.stats.intervention_rate:.1%} of steps, for example:")
    print(shielded.shield.filter([0.0, 0.0, 0.12, 0.9], 0, commit=False).details)
    return falls


if __name__ == "__main__":
    main()
