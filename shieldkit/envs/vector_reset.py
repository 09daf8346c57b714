"""The start of `reset` in a native vector environment, whose rows share one generator."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array


def begin_reset(env: VectorEnv[Any, Any, Any], seed: Any, mask: Any, first: bool) -> Array:
    """Seed the environment, and return which rows a `reset_mask` chooses. None chooses all."""
    if isinstance(seed, list | tuple | np.ndarray):
        raise InvalidInput(f"all rows share one seed, a whole number; received {show(seed)}")
    chosen = np.ones(env.num_envs, bool)
    if mask is not None:
        chosen = numbers(mask, chosen.shape, "reset_mask") > 0
    if first and not chosen.all():
        raise gym.error.ResetNeeded("the first reset() must reset every row")
    VectorEnv.reset(env, seed=seed)
    return chosen
