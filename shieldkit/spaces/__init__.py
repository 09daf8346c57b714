"""Validation of observations and actions, and the one form they take inside a shield."""

from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.spaces.actions import Actions
from shieldkit.spaces.box import BoxActions
from shieldkit.spaces.discrete import DiscreteActions, IntegerActions
from shieldkit.spaces.mixed import MixedActions
from shieldkit.spaces.observations import Observations, observation_set

__all__ = [
    "Actions",
    "BoxActions",
    "DiscreteActions",
    "MixedActions",
    "Observations",
    "action_set",
    "observation_set",
]


def action_set(space: spaces.Space[Any]) -> Actions:
    """Return the `Actions` for a Gymnasium space, as a shield builds it."""
    if isinstance(space, spaces.Discrete):
        return IntegerActions(space)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64):
        return BoxActions(space)
    return MixedActions(space)  # raises for a space that no shield takes
