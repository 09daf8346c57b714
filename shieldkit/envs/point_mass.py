"""A point mass among round obstacles. Its model functions take [..., 4] observations."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.spaces.trees import Array

DT = 0.05
WALL = 5.0
RADIUS = 0.7
_ANGLES = np.arange(8) * np.pi / 4
CENTRES = 3.0 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
GOAL = 4.5 * np.array([np.cos(np.pi / 8), np.sin(np.pi / 8)])


def advance(observations: Array, actions: Array) -> Array:
    """Return the states one step later: the exact motion under a constant acceleration."""
    position, velocity = observations[..., :2], observations[..., 2:]
    moved = position + DT * velocity + DT**2 / 2 * actions
    return np.concatenate([moved, velocity + DT * actions], axis=-1)


def intrusion(observations: Array) -> Array:
    """Return how far inside each of the 8 discs and past each of the 4 walls; `<= 0` is safe."""
    position = observations[..., :2]
    offsets = position[..., None, :] - CENTRES
    discs = RADIUS - np.hypot(offsets[..., 0], offsets[..., 1])
    return np.concatenate([discs, position - WALL, -position - WALL], axis=-1)


def brake(observations: Array) -> Array:
    """Return the acceleration that stops each axis soonest."""
    acceleration: Array = np.clip(-observations[..., 2:] / DT, -1.0, 1.0)
    return acceleration


class PointMassEnv(gym.Env[Array, Array]):
    """A double integrator in the box ±5, with 8 discs of radius 0.7 on a circle of radius 3.

    The observation is `(x, y, vx, vy)` in float64, starting at rest near the middle. The action is
    an acceleration within ±1 on each axis, held for 0.05 s. The reward is the progress toward
    `GOAL`, beyond the discs. Ending a step inside a disc or past a wall ends the episode, with
    `info["violation"]` True.
    """

    def __init__(self) -> None:
        # No speed above 5 can be gained inside the box.
        reach = np.array([WALL + 1, WALL + 1, 5.0, 5.0])
        self.observation_space = gym.spaces.Box(-reach, reach, dtype=np.float64)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), dtype=np.float64)
        self._state: Array = np.zeros(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = np.concatenate([self.np_random.uniform(-1.0, 1.0, 2), np.zeros(2)])
        return self._state.copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        before = self._state
        self._state = advance(before, np.clip(np.asarray(action, np.float64), -1.0, 1.0))
        crashed = not intrusion(self._state).max() <= 0
        progress = np.hypot(*(before[:2] - GOAL)) - np.hypot(*(self._state[:2] - GOAL))
        return self._state.copy(), float(progress), crashed, False, {"violation": crashed}
