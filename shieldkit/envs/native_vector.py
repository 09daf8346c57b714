"""What the vector environments that step all their rows as arrays have in common."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array


class NativeVectorEnv(VectorEnv[Any, Any, Any]):
    """Its rows share one generator, and each resets a step after it ends."""

    autoreset_mode = AutoresetMode.NEXT_STEP
    metadata = {"autoreset_mode": autoreset_mode, "render_modes": []}  # noqa: RUF012

    def __init__(self, size: int, observations: gym.Space[Any], actions: gym.Space[Any]) -> None:
        self.num_envs = size
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, size)
        self.action_space = batch_space(actions, size)

    def _begin_reset(self, seed: Any, mask: Any, first: bool) -> Array:
        """Take the seed, and return which rows a `reset_mask` chooses. None chooses all."""
        if isinstance(seed, list | tuple | np.ndarray):
            raise InvalidInput(f"all rows share one seed, a whole number; received {show(seed)}")
        chosen = np.ones(self.num_envs, bool)
        if mask is not None:
            chosen = numbers(mask, chosen.shape, "reset_mask") > 0
        if first and not chosen.all():
            raise gym.error.ResetNeeded("the first reset() must reset every row")
        super().reset(seed=seed)
        return chosen
