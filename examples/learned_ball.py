"""Learn from a log how actions move a ball, and keep a hostile policy inside the box."""

import gymnasium as gym
import numpy as np
from array_api_compat import array_namespace

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit_plugins import LearnedLinear


def walls(observations):
    """One signal for each wall: how far the ball is beyond it. It takes arrays and tensors."""
    position = observations[:, :2]
    return array_namespace(position).concat([position - 1, -1 - position], axis=1)


def follow(observation):
    return np.clip(4 * (observation[2:] - observation[:2]), -1, 1)


def flee(observation):
    return np.sign(observation[:2])


def main(logged=10_000, steps=2_000):
    log = sk.record(gym.make("shieldkit/Ball-v0"), follow, steps=logged, seed=0, explore=0.3)
    learned = LearnedLinear.fit(log, walls)
    print(learned.report)

    bare = gym.make("shieldkit/Ball-v0")
    shielded = sk.wrap(gym.make("shieldkit/Ball-v0"), [learned])
    for name, env in (("bare", bare), ("shielded", shielded)):
        violations = sum(step.info["violation"] for step in rollout(env, flee, steps, seed=1))
        print(f"{name}: {violations} violations in {steps} hostile steps")


if __name__ == "__main__":
    main()
