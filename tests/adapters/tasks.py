"""Tiny environments that count the harm done to them, whatever a shield reports."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shieldkit as sk


class Levers(gym.Env):
    """In state s, lever s pays 2 and does harm, lever s + 1 pays 1, and the others pay nothing.

    `mask` says where the environment tells that lever s + 2 is jammed, if it does.
    """

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(4)

    def __init__(self, mask=None):
        self.harm = self.jams = self.steps = 0
        self.executed = []
        self._in_info = mask == "info"
        if mask == "method":
            self.action_masks = self._mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._next()

    def step(self, action):
        lever = (int(action) - self.state) % 4
        self.executed.append(int(action))
        self.harm, self.jams = self.harm + (lever == 0), self.jams + (lever == 2)
        self.age, self.steps = self.age + 1, self.steps + 1
        state, info = self._next()
        return state, [2.0, 1.0, 0.0, 0.0][lever], self.age == 5, False, info | {"harm": lever == 0}

    def _next(self):
        self.state = int(self.np_random.integers(4))
        return self.state, {"action_mask": self._mask()} if self._in_info else {}

    def _mask(self):
        return (np.arange(4) != (self.state + 2) % 4).astype(np.int8)


class Valve(gym.Env):
    """The best setting is 0.5 or 1.5, as the observation says. Above 2.5, it does harm."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(0, 4, (1,))

    def __init__(self):
        self.harm, self.executed = 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.choice([-1.0, 1.0], 1).astype(np.float32)
        return self.state, {}

    def step(self, action):
        self.executed.append(float(action[0]))
        self.harm += bool(action[0] > 2.5)
        reward = 1 - abs(float(action[0]) - 1 - float(self.state[0]) / 2)
        return self.state, reward, True, False, {}


def hot_lever():
    return sk.allow(lambda state, action: action != state, name="hot", static=True)


def pressure():
    return sk.limit(lambda state, action: action[:, 0], at_most=2.5, batched=True, name="pressure")


class Outcomes(sk.Constraint):
    """Allows each episode's first `budget` non-zero actions, and keeps what it is told."""

    name = "outcomes"

    def __init__(self, budget=np.inf):
        self.budget, self.seen = budget, []

    def initial_state(self):
        return 0.0

    def cost(self, observations, actions):
        return self.state + (actions != 0) - min(self.budget, 1e9)

    def commit(self, observations, actions):
        return self.state + (actions != 0)

    def observe(self, outcome):
        self.seen += zip(outcome.next_observation.tolist(), outcome.done.tolist(), strict=True)
