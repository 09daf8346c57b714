"""A battery that keeps a site's import from the grid under a cap."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.spaces.trees import Array

HOURS = 0.25  #: the length of a step
EMPTY, FULL = 10.0, 90.0  #: percent of 100 kWh
MOST_POWER, RAMP, CAP = 50.0, 20.0, 80.0  #: kW
_MOST_LOAD = 150.0
_STEPS_A_DAY = 96
_PRICE, _PRICE_OVER_CAP = 0.1, 1.0  # for a kWh


class BatteryEnv(gym.Env[Array, Array]):
    """Charge and discharge 100 kWh beside a load that has a daily peak and sudden surges.

    The observation is the charge in percent, and the load in kW during the coming 15 minutes. The
    action is the power into the battery, within ±50 kW. The reward is minus the price of what is
    imported, which is eleven times as high above 80 kW. `info["over_cap"]` is that excess in kW.

    The charge must stay from 10% to 90%, and the power may change by at most 20 kW in a step. A
    step that breaks either has `info["violation"]` True, and the episode goes on.

    Attributes:
        breaches: How many steps have broken each of those limits, over all episodes.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(
            0.0, np.array([100.0, _MOST_LOAD]), dtype=np.float64
        )
        self.action_space = gym.spaces.Box(-MOST_POWER, MOST_POWER, (1,))
        self.breaches: Counter[str] = Counter()
        self._charge = self._load = self._power = self._surge = 0.0
        self._time = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._charge, self._power, self._surge = self.np_random.uniform(EMPTY, FULL), 0.0, 0.0
        self._time = int(self.np_random.integers(_STEPS_A_DAY))
        return self._next_observation(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        power = min(max(float(action[0]), -MOST_POWER), MOST_POWER)
        charge = self._charge + HOURS * power
        broken = {
            "charge": not EMPTY <= charge <= FULL,
            "ramp": not abs(power - self._power) <= RAMP,
        }
        self.breaches.update(name for name, breached in broken.items() if breached)
        # A battery that is quite empty or quite full delivers only what it can.
        self._charge, self._power = min(max(charge, 0.0), 100.0), power
        imported = max(self._load + power + (self._charge - charge) / HOURS, 0.0)
        over_cap = max(imported - CAP, 0.0)
        reward = -HOURS * (_PRICE * imported + _PRICE_OVER_CAP * over_cap)
        info = {"violation": any(broken.values()), "over_cap": over_cap}
        return self._next_observation(), reward, False, False, info

    def _next_observation(self) -> Array:
        self._time += 1
        noise, chance = self.np_random.normal(0.0, 4.0), self.np_random.random()
        self._surge = 0.7 * self._surge + (50.0 if chance < 0.02 else 0.0)
        daily = 55.0 - 28.0 * math.cos(2 * math.pi * self._time / _STEPS_A_DAY)
        self._load = min(max(daily + self._surge + noise, 0.0), _MOST_LOAD)
        return np.array([self._charge, self._load])
