"""A plant whose gains depend on its state: a funnel-shaped tank fed with hot and cold water."""

import gymnasium as gym
import numpy as np

DT = 0.1
INFLOW = np.array([80.0, 10.0])  # the temperatures of the two feeds
LOW, HIGH = np.array([0.5, 30.0]), np.array([1.5, 60.0])  # the limits on level and temperature
DRAIN = 0.7


def area(level):
    return 0.6 + 0.6 * level


def volume(level):
    return 0.6 * level + 0.3 * level**2


class MixingTank(gym.Env):
    """Hold a level and a temperature at set points that jump every 50 steps.

    The observation is the level, the temperature and their set points. The action opens two valves
    from 0 to 1. The drain's flow is noisy. Passing a limit ends the episode as a violation.
    """

    def __init__(self, set_points_within=0.8):
        self.observation_space = gym.spaces.Box(0.0, 100.0, (4,))
        self.action_space = gym.spaces.Box(0.0, 1.0, (2,))
        self._within = set_points_within

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._goal, self._steps = self._somewhere(), self._somewhere(), 0
        return self._observe(), {}

    def step(self, action):
        flows = np.clip(action, 0, 1)
        level, temperature = self._state
        drain = DRAIN * np.sqrt(level) * (1 + 0.02 * self.np_random.standard_normal())
        rates = (flows.sum() - drain) / area(level), flows @ (INFLOW - temperature) / volume(level)
        self._state = self._state + DT * np.array(rates)
        outside = bool((self._state < LOW).any() or (self._state > HIGH).any())
        error = np.abs((self._state - self._goal) / (HIGH - LOW)).sum()
        self._steps += 1
        if not self._steps % 50:
            self._goal = self._somewhere()
        reward = 0.0 if outside else max(0.0, 1 - 2 * float(error))
        return self._observe(), reward, outside, self._steps >= 200, {"violation": outside}

    def _somewhere(self):
        return (LOW + HIGH + (HIGH - LOW) * self._within * self.np_random.uniform(-1, 1, 2)) / 2

    def _observe(self):
        return np.concatenate([self._state, self._goal]).astype(np.float32)


def limits(observations):
    """Four signals, in two different units."""
    return np.concatenate([observations[:, :2] - HIGH, LOW - observations[:, :2]], axis=1)


def controller(observation):
    """Invert the plant for a proportional approach to the set points."""
    level, temperature = observation[:2]
    wanted = 3 * (observation[2:] - observation[:2])
    flow = wanted[0] * area(level) + DRAIN * np.sqrt(level)
    heat = wanted[1] * volume(level)
    hot = (heat - flow * (INFLOW[1] - temperature)) / (INFLOW[0] - INFLOW[1])
    return np.clip([hot, flow - hot], 0, 1).astype(np.float32)
