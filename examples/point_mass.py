"""A point mass steered straight at obstacles, under a backup rollout and under a barrier."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.envs.point_mass import CENTRES, DT, WALL, advance, brake, intrusion
from shieldkit.rollout import Returns, rollout
from shieldkit_plugins import BackupRollout, Barrier

LABELS = [f"disc {number}" for number in range(8)] + [
    f"the {side} wall" for side in ("right", "top", "left", "bottom")
]


def at_rest(observations):
    """The terminal set: braking keeps a mass at rest where it is."""
    return np.abs(observations[:, 2:]) - 1e-12


def can_stop():
    """Allow an action if full braking after it stops short of everything."""
    return BackupRollout(advance, intrusion, brake, horizon=100, terminal=at_rest, labels=LABELS)


def stopping_point(observations):
    """A barrier for the walls: how far past them the mass would come to rest, at half braking."""
    position, velocity = observations[:, :2], observations[:, 2:]
    reach = velocity * (np.abs(velocity) + DT)
    ahead, behind = position + np.maximum(reach, 0), position + np.minimum(reach, 0)
    return np.hstack([ahead - WALL, -behind - WALL])


def walls():
    """One model call in place of a rollout, at the price of a cost made for it."""
    return Barrier(advance, stopping_point, rate=0.2, margin=0.01, labels=LABELS[8:])


def rammer(observations):
    """Aim at the nearest disc with a million times the thrust that there is."""
    offsets = CENTRES - observations[..., None, :2]
    nearest = np.linalg.norm(offsets, axis=-1).argmin(axis=-1)
    return 1e6 * (CENTRES[nearest] - observations[..., :2])


def crashed(step):
    return step.info["violation"]


def main(steps=400, seed=0):
    shielded = sk.wrap(gym.make("shieldkit/PointMass-v0"), [can_stop()])
    crashes = {}
    for name, env in {"bare": gym.make("shieldkit/PointMass-v0"), "shielded": shielded}.items():
        returns, crashes[name] = Returns(), 0
        for taken in rollout(env, rammer, steps, seed):
            returns.add(taken)
            crashes[name] += crashed(taken)
        print(f"{name}: {crashes[name]} crashes, total reward {returns.total_reward:.2f}")

    for constraint, speed in ((can_stop(), 1.38), (walls(), 0.8)):
        shield = sk.Shield(shielded.observation_space, shielded.action_space, [constraint])
        decision = shield.filter([4.0, 1.5, speed, 0.0], [1, 0])
        print(f"{constraint.name}: [1, 0] becomes {decision.action.round(3)}, {decision.details}")
    return crashes


if __name__ == "__main__":
    main()
