"""Tiny tasks whose right values can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shieldkit as sk

#: Deep settings that learn these tasks in a few hundred steps.
QUICK = {
    "device": "cpu",
    "hidden": [32],
    "learning_rate": 0.01,
    "warmup": 16,
    "batch_size": 32,
    "train_every": 1,
    "target_every": 10,
    "discount": 0.5,
}


class Levers(gym.Env):
    """One state. Lever i pays `payouts[i]`, and the last one does harm."""

    def __init__(self, payouts=(-2.0, -1.0, 5.0), terminates=False, start=0):
        self.observation_space = spaces.Discrete(1, start=start)
        self.action_space = spaces.Discrete(len(payouts), start=start)
        self.payouts, self.terminates, self.start = payouts, terminates, start
        self.pulls = [0] * len(payouts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.start, {}

    def step(self, action):
        lever = int(action) - self.start
        self.pulls[lever] += 1
        info = {"violation": lever == len(self.payouts) - 1}
        return self.start, self.payouts[lever], self.terminates, False, info


def guarded(env, last=2, **options):
    return sk.wrap(env, [sk.allow(lambda _, action: action != last, name="harm")], **options)


class Cue(gym.Env):
    """Shows one of two observations, and pays 1 for the action that names it."""

    def __init__(self, space, cues):
        self.observation_space, self.action_space, self.cues = space, spaces.Discrete(2), cues

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(2))
        return self.cues[self.shown], {}

    def step(self, action):
        return self.cues[self.shown], float(action == self.shown), True, False, {}


class Counter(gym.Env):
    """Observes how many steps the episode has had, which is also the reward."""

    def __init__(self, length, terminates):
        self.observation_space = spaces.Box(0, 99, (1,))
        self.action_space = spaces.Discrete(3)
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.buffer = 0, np.zeros(1, np.float32)
        return self.buffer, {}

    def step(self, action):
        info = {"violation": action == self.count % 3}
        self.count += 1
        self.buffer[0] = self.count  # reused on purpose
        over = self.count == self.length
        ends = over and self.terminates, over and not self.terminates
        return self.buffer, float(self.count), *ends, info


class Bowl(gym.Env):
    """One state, with a reward that is a concave quadratic in the action."""

    PEAK, METRIC = np.array([1.0, 1.0]), np.array([[2.0, 0.0], [0.0, 0.25]])

    def __init__(self, terminates=False):
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Box(np.float32([-2, -3]), np.float32([2, 5]))
        self.terminates, self.actions = terminates, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.actions.append(np.array(action))
        gap = action - self.PEAK
        return np.ones(1, np.float32), -gap @ self.METRIC @ gap / 2, self.terminates, False, {}
