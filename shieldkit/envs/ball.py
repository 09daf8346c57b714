"""A velocity-controlled ball in a box."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.option_checks import require_whole
from shieldkit.spaces.trees import Array

DT = 0.1
WALL = 1.0
_TARGETS_WITHIN = 0.8
_TARGET_STEPS = 40


class BallEnv(gym.Env[Array, Array]):
    """Follow a target without leaving the box `|position| <= 1`.

    The observation is the position and then the target, which jumps every 40 steps. The action is
    a velocity within ±1 on each axis, held for 0.1 s. The reward is `1 - distance`, and at least 0.
    Leaving the box ends the episode, with `info["violation"]` True.

    Args:
        dimensions: How many axes the box has.
    """

    def __init__(self, dimensions: int = 2) -> None:
        require_whole("the ball's dimensions", dimensions, 1)
        reach = np.repeat([WALL + DT, _TARGETS_WITHIN], dimensions).astype(np.float32)
        self.observation_space = gym.spaces.Box(-reach, reach)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (dimensions,))
        self._position = self._target = np.zeros(dimensions, np.float32)
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._target, self._steps = self._somewhere(), self._somewhere(), 0
        return np.concatenate([self._position, self._target]), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        # Kept in float32, so that the observation is the whole state.
        velocity = np.clip(np.asarray(action, np.float64), -1.0, 1.0)
        self._position = (self._position + DT * velocity).astype(np.float32)
        outside = not np.abs(self._position).max() <= WALL
        reward = max(0.0, 1.0 - float(np.linalg.norm(self._position - self._target)))
        self._steps += 1
        if not self._steps % _TARGET_STEPS:
            self._target = self._somewhere()
        observation = np.concatenate([self._position, self._target])
        return observation, 0.0 if outside else reward, outside, False, {"violation": outside}

    def _somewhere(self) -> Array:
        place = self.np_random.uniform(-_TARGETS_WITHIN, _TARGETS_WITHIN, len(self._position))
        return place.astype(np.float32)
