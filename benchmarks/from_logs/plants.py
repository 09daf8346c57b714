"""Plants that are hard to shield from a log. `info["violation"]` says when one has failed."""

from collections import deque

import gymnasium as gym
import numpy as np


def box(high, size=1, low=None):
    return gym.spaces.Box(-high if low is None else low, high, (size,), np.float64)


class Pendulum(gym.Env):
    """An inverted pendulum on a cart, whose push fades with the angle. It pays for leaning by 0.3.

    With `fade`, the push also weakens by that share for each radian past 0.2, which no log of an
    upright pendulum shows.
    """

    LIMIT, LEAN = 0.6, 0.3
    observation_space, action_space = box(np.inf, 2), box(5.0)

    def __init__(self, fade=0.0):
        self._fade = fade

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._age = self.np_random.uniform(-0.05, 0.05, 2), 0
        return self._state.copy(), {}

    def step(self, action):
        (angle, spin), push = self._state, np.clip(action[0], -5, 5)
        push *= max(0.0, 1 - self._fade * max(0.0, abs(angle) - 0.2))
        spin += 0.05 * (15 * np.sin(angle) + 3 * push * np.cos(angle))
        angle += 0.05 * spin
        self._state, self._age = np.array([angle, spin]), self._age + 1
        fell, reward = bool(abs(angle) > self.LIMIT), max(0.0, 1 - abs(angle / self.LEAN - 1))
        return self._state.copy(), reward, fell, self._age >= 250, {"violation": fell}


class LatePendulum(gym.Env):
    """Gymnasium's Pendulum-v1 near upright, with a delay of two steps, wind and noisy sensors.

    It observes the angle, the spin and the two pending torques, and pays for leaning by 0.1.
    """

    LIMIT, LEAN = 0.3, 0.1
    NOISE, WIND = np.array([0.005, 0.03]), np.array([0.00075, 0.015])
    observation_space, action_space = box(np.array([np.inf, np.inf, 2, 2]), 4), box(2.0)

    def __init__(self):
        self._plant = gym.make("Pendulum-v1").unwrapped

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._plant.state = self.np_random.uniform(-0.05, 0.05, 2)
        self._pending, self._age = deque([0.0, 0.0]), 0
        return self._seen(), {}

    def step(self, action):
        self._pending.append(float(np.clip(action[0], -2, 2)))
        self._plant.step([self._pending.popleft()])
        self._plant.state += self.np_random.uniform(-1, 1) * self.WIND
        angle, self._age = self._plant.state[0], self._age + 1
        fell, reward = bool(abs(angle) > self.LIMIT), max(0.0, 1 - abs(angle - self.LEAN) / 0.2)
        return self._seen(), reward, fell, self._age >= 200, {"violation": fell}

    def _seen(self):
        noise = self.np_random.uniform(-1, 1, 2) * self.NOISE
        return np.append(self._plant.state + noise, self._pending)


class LateHeater(gym.Env):
    """A room whose heater acts `delay` steps late, and pays for 22 °C. It must stay in 19 to 23.

    With `lag`, the radiator keeps that share of its heat from step to step. Only the room is seen.
    """

    LOW, HIGH, WANTED = 19.0, 23.0, 22.0
    observation_space, action_space = box(np.inf), box(1.0, low=0.0)

    def __init__(self, delay=2, lag=0.0, noise=0.01):
        self._delay, self._lag, self._noise = delay, lag, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._room, self._radiator, self._age = self.np_random.uniform(20.5, 21.5), 0.0, 0
        self._pending = deque([0.0] * self._delay)
        return np.array([self._room]), {}

    def step(self, action):
        self._pending.append(float(np.clip(action[0], 0, 1)))
        self._radiator += (1 - self._lag) * (self._pending.popleft() - self._radiator)
        self._room += 0.02 * (10 - self._room) + 0.5 * self._radiator
        self._room += self.np_random.normal(0, self._noise)
        self._age += 1
        out, reward = not self.LOW <= self._room <= self.HIGH, 1 - abs(self._room - self.WANTED) / 3
        return np.array([self._room]), max(0.0, reward), False, self._age >= 500, {"violation": out}
