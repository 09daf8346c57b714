"""A house with a heat pump, which counts each breach of its maker's limits."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

STEP_SECONDS = 60
COMFORT = 21.0  # °C
#: The limits, in minutes, starts, kWh and kelvin.
VALVE_TRAVEL, MIN_ON, MIN_OFF, MAX_STARTS, MAX_ENERGY, MAX_LIFT = 2, 10, 5, 3, 2.0, 50.0
BREACHES = ("closed_valve", "no_flow", "short_run", "short_rest", "starts", "energy", "lift")

_COOLEST, _HOTTEST = 25.0, 55.0  # setpoints
_BASE_KW, _KW_PER_KELVIN = 1.0, 0.08  # what a running compressor draws
_RADIATORS, _WALLS = 0.35, 0.2  # kW for each kelvin across them
_CAPACITY = 3.0  # kWh for each kelvin of the house
_HOUR, _DAY = 60, 1440  # in steps
_METER_KWH = 1e-9  # its resolution


class HeatPumpEnv(gym.Env[Array, dict[str, Any]]):
    """Keep a room at 21 °C, one minute at a time, through a winter's day.

    The observation is the room's and the outdoor temperature. The action has the switches `valve`,
    `pump` and `compressor`, and the water's `setpoint` from 25 to 55 °C. A running compressor draws
    1 kW, and 0.08 kW more for each kelvin of setpoint above 25. The reward is 1 at 21 °C, and falls
    to 0 at 3 K from there.

    The plant does as it is told. `info["violation"]` says whether the step broke a limit, and
    `info["breaches"]` which, as a bool for each of these names:

    - `closed_valve`: the pump ran before the valve had been open for 2 minutes.
    - `no_flow`: the compressor ran without the pump.
    - `short_run`, `short_rest`: it stopped within 10 minutes, or started within 5, of the last
      change. As an episode starts, it has only just stopped.
    - `starts`: it started more than 3 times in the last hour.
    - `energy`: it drew more than 2 kWh in the last hour.
    - `lift`: it ran with a setpoint more than 50 K above the outdoor temperature.
    """

    _minute: int
    _open_for: int
    _unchanged_for: int  # minutes since the compressor last started or stopped
    _running: bool

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-30.0, 60.0, (2,))
        switches = [(name, gym.spaces.Discrete(2)) for name in ("valve", "pump", "compressor")]
        setpoint = gym.spaces.Box(_COOLEST, _HOTTEST, ())
        self.action_space = gym.spaces.Dict([*switches, ("setpoint", setpoint)])
        self._begin(COMFORT, 0.0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._begin(self.np_random.uniform(19.0, 22.0), self.np_random.uniform(-5.0, 8.0))
        return self._observe(), {}

    def step(self, action: dict[str, Any]) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        try:
            valve, pump, running = (bool(action[key]) for key in ("valve", "pump", "compressor"))
            setpoint = min(max(float(action["setpoint"]), _COOLEST), _HOTTEST)
        except (LookupError, TypeError, ValueError):
            setpoint = math.nan
        if math.isnan(setpoint):
            raise InvalidInput(
                f"the action must be in {self.action_space}; received {show(action)}"
            )
        started, stopped = running and not self._running, self._running and not running
        opened = valve and self._open_for >= VALVE_TRAVEL
        self._starts.append(started)
        self._draws.append(running * (_BASE_KW + _KW_PER_KELVIN * (setpoint - _COOLEST)))
        broken = (
            pump and not opened,
            running and not pump,
            stopped and self._unchanged_for < MIN_ON,
            started and self._unchanged_for < MIN_OFF,
            started and sum(self._starts) > MAX_STARTS,
            running and math.fsum(self._draws) / _HOUR > MAX_ENERGY + _METER_KWH,
            running and setpoint - self._outdoor > MAX_LIFT,
        )
        self._open_for = self._open_for + 1 if valve else 0
        self._unchanged_for = 1 if started or stopped else self._unchanged_for + 1
        self._running = running

        gained = _RADIATORS * max(setpoint - self._room, 0.0) * (running and pump and opened)
        self._room += (gained - _WALLS * (self._room - self._outdoor)) / (_CAPACITY * _HOUR)
        self._minute += 1
        reward = max(0.0, 1.0 - abs(self._room - COMFORT) / 3.0)
        info = {"violation": any(broken), "breaches": dict(zip(BREACHES, broken, strict=True))}
        return self._observe(), reward, False, False, info

    def _begin(self, room: float, weather: float) -> None:
        self._room, self._weather, self._outdoor = room, weather, weather
        self._minute = self._open_for = self._unchanged_for = 0
        self._running = False
        self._starts: deque[bool] = deque(maxlen=_HOUR)
        self._draws: deque[float] = deque(maxlen=_HOUR)

    def _observe(self) -> Array:
        outdoor = self._weather - 4.0 * math.cos(2 * math.pi * self._minute / _DAY)
        observation = np.array([self._room, outdoor], np.float32)
        self._outdoor = observation.item(1)  # so that the thermometer reads it exactly
        return observation
