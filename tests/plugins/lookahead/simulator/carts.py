"""Small plants that only a factory and two functions can simulate."""

import gymnasium as gym
import numpy as np

from shieldkit_plugins import Avoid

WALL = 1.0


class Cart(gym.Env):
    """A double integrator that counts its own crashes. Where its wall is, it does not show."""

    def __init__(self, wall=WALL, gusts=0.0, truncates=False):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))
        self.wall, self.gusts, self.truncates = wall, gusts, truncates
        self.state, self.crashes, self.steps = np.zeros(2), 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-0.1, 0.1), 0.0])
        return self.state.copy(), {}

    def step(self, action):
        self.steps += 1
        self.state[1] += 0.3 * self.force(action) + self.gust()
        self.state[0] += 0.2 * self.state[1]
        crashed = bool(abs(self.state[0]) > self.wall)
        self.crashes += crashed
        return self.state.copy(), 0.0, crashed, self.truncates, {"crashed": crashed}

    def force(self, action):
        return float(action[0])

    def gust(self):
        return self.np_random.uniform(-self.gusts, self.gusts) if self.gusts else 0.0


def crashed(step):
    return step.info["crashed"]


def get_state(env):
    return np.append(env.state, env.wall)


def set_state(env, state):
    env.state, env.wall = state[:2], state[2]


def avoid(env, harm=crashed, factory=Cart, get=get_state, put=set_state, **options):
    return Avoid.in_simulator(env, harm, factory=factory, get_state=get, set_state=put, **options)


def charge(env, steps, seed=0, push=None):
    """Push one way for half the steps and then the other way. Return the farthest position."""
    (position, _), farthest = env.reset(seed=seed)[0], 0.0
    for step in range(steps):
        sign = 1 if step < steps // 2 else -1
        action = np.array([sign], np.float32) if push is None else push(sign)
        (position, _), _, ended, _, _ = env.step(action)
        farthest = max(farthest, abs(position))
        if ended:
            env.reset()
    return farthest
