"""A plant for each kind of mixed action. It insists on members of its space, and counts harm."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPACES = {
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.Box(0, 4, (), np.int16), spaces.MultiBinary(2)]),
        gear=spaces.Discrete(3, start=1),
        power=spaces.Box(0, 1, (2,)),
    ),
    "switches": spaces.Tuple([spaces.Discrete(4), spaces.MultiDiscrete([3, 3])]),
    "whole": spaces.Box(0, 4, (2, 1), np.int64),
}
CAP = 3.5


def total(action):
    if isinstance(action, dict | tuple):
        return sum(map(total, action.values() if isinstance(action, dict) else action))
    return np.sum(action, dtype=float)


def load(observation, action):
    return observation[0] + total(action)


def overloaded(step):
    return step.info["harm"]


class Plant(gym.Env):
    """Harm is done when the observed load and all the action's elements add up to more than CAP."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, kind="nested", mask=None):
        self.action_space, self.executed, self.harms = SPACES[kind], [], 0
        self.told = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 6)
        return self.observe(), dict(self.told)

    def observe(self):
        self.seen = self.np_random.random(1, np.float32)
        return self.seen.copy()

    def step(self, action):
        assert action in self.action_space
        self.executed.append(action)
        self.harms += (harm := bool(load(self.seen, action) > CAP))
        self.left -= 1
        return self.observe(), 1.0, False, bool(self.left == 0), {"harm": harm, **self.told}
