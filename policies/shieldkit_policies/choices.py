"""Discrete actions as the numbers 0 to count - 1, which is how tables and networks know them."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from shieldkit import ConfigError, InvalidInput
from shieldkit.spaces import DiscreteActions, action_set
from shieldkit.spaces.numbers import numbers
from shieldkit.spaces.trees import Array

#: The most joint actions that a learner gives a value each.
MAX_ACTIONS = 2**16


def listed_actions(space: gym.Space[Any], learner: str) -> DiscreteActions:
    """Return the space's enumeration, or say which learner would suit it."""
    actions = action_set(space)
    if not isinstance(actions, DiscreteActions):
        raise ConfigError(
            f"{learner} needs discrete actions, not {space}; for a Box, use ContinuousQLearning"
        )
    if actions.count > MAX_ACTIONS:
        raise ConfigError(
            f"{learner} keeps a value for every joint action, and {space} has more than "
            f"{MAX_ACTIONS:,}; learn one axis at a time"
        )
    return actions


def allowed_by(mask: Any, actions: DiscreteActions) -> Array:
    """Return a caller's mask over the joint actions as flat bools."""
    joint = numbers(mask, None, "mask")
    # By shape, since a per-axis mask can have as many entries as a joint one.
    if joint.shape != tuple(actions.sizes):
        raise InvalidInput(
            f"mask must have shape {actions.sizes}, as joint_mask() has; received {joint.shape}"
        )
    flat: Array = joint.ravel() > 0
    return flat
