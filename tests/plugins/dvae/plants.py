"""Small plants with known dynamics, and models that the tests share."""

import functools

import gymnasium as gym
import numpy as np

import shieldkit as sk
from examples import cartpole
from shieldkit_plugins import DVAE

TINY = {"updates": 60, "hidden": 16, "embedding": 4, "batch_size": 32}


def balance(observation):
    return cartpole.backup(np.asarray(observation)[None])[0]


@functools.cache
def cartpole_log(seed=0):
    return sk.record(gym.make("CartPole-v1"), balance, 5000, seed, explore=0.3)


@functools.cache
def cartpole_model():
    return DVAE.fit(cartpole_log(), updates=200, hidden=32, embedding=8)


def follow(observation):
    return np.clip(-2 * observation[:2], -1, 1)


@functools.cache
def ball_log():
    return sk.record(gym.make("shieldkit/Ball-v0"), follow, 1500, 0, explore=0.3)


@functools.cache
def ball_model():
    return DVAE.fit(ball_log(), **TINY)


class Courier(gym.Env):
    """A line of cells, with a top speed. Reaching the target pays 1, and draws a new one.

    It observes its place, its speed, the offset to the target, and `noise` irrelevant numbers.
    Passing either end is a crash, which leaves the courier where it was.
    """

    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, noise=0):
        high = np.array([8.25, 1, 8, *[9] * noise], np.float32)
        self.observation_space = gym.spaces.Box(np.array([-0.25, *-high[1:]], np.float32), high)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed, self.target, self.age = 4, 0, 6, 0
        return self.seen(), {}

    def step(self, action):
        self.speed, self.age = min(1, max(-1, self.speed + action)), self.age + 1
        if not 0 <= self.place + self.speed <= 8:
            return self.seen(), -5.0, True, False, {}
        self.place += self.speed
        if arrived := self.place == self.target:
            self.target = (self.place + self.np_random.integers(1, 9)) % 9
        return self.seen(), float(arrived), False, self.age >= 100, {}

    def seen(self):
        noise = self.np_random.normal(size=self.observation_space.shape[0] - 3)
        return np.array([self.place, self.speed, self.target - self.place, *noise], np.float32)


def deliver(observation):
    return int(np.clip(np.sign(observation[2]) - observation[1], -1, 1))


def off_the_line(observations):
    """How far past an end the courier is; it can stop at once."""
    return np.abs(observations[:, 0] - 4) - 4.1


@functools.cache
def courier_model():
    log = sk.record(Courier(noise=20), deliver, 3000, 0, explore=0.3)
    return DVAE.fit(log, updates=300, hidden=32, embedding=4, members=2, history=1)
