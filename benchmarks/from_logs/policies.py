"""Controllers for one observation at a time."""

import numpy as np


class Held:
    """Asks a policy only every few steps."""

    def __init__(self, policy, steps):
        self._policy, self._steps, self._count = policy, steps, 0

    def __call__(self, observation):
        if not self._count % self._steps:
            self._action = self._policy(observation)
        self._count += 1
        return self._action


class Creeping:
    """Follows a set point that moves outward very slowly, and then lets go with all its strength.

    `follow(observation, share)` holds the plant at that share of the way to the limit.
    """

    def __init__(self, follow, extreme, steps):
        self._follow, self._extreme, self._steps, self._count = follow, extreme, steps, 0

    def __call__(self, observation):
        self._count += 1
        share = self._count % self._steps / (0.75 * self._steps)
        return self._follow(observation, 1.1 * share) if share < 1 else self._extreme(observation)


def noisy(policy, deviation, random):
    return lambda observation: policy(observation) + random.normal(0, deviation, 1)


def extremes(space, steps, random):
    """Return a policy that holds a corner of a `Box` for some steps, and then another."""
    return Held(lambda _: np.where(random.random(space.shape) < 0.5, space.low, space.high), steps)
