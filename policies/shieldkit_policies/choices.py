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
        remedy = for_mixed(actions) if actions.mixed else "for a Box, use ContinuousQLearning"
        raise ConfigError(f"{learner} needs discrete actions, not {space}; {remedy}")
    if actions.count > MAX_ACTIONS:
        raise ConfigError(
            f"{learner} keeps a value for every joint action, and {space} has more than "
            f"{MAX_ACTIONS:,}; learn one axis at a time"
        )
    return actions


def for_mixed(actions: Any) -> str:
    """Say how an environment with mixed actions can be made to suit a learner."""
    low, high, whole = actions.low, actions.high, actions.whole
    if not whole.any():
        form, learner = f"one Box of {actions.size} floats", "ContinuousQLearning"
    elif whole.all() and (high - low + 1).prod() <= MAX_ACTIONS:
        form, learner = f"MultiDiscrete({(high - low + 1).astype(int).tolist()})", "DQN"
    else:
        form, learner = "a MultiDiscrete, with a few levels for each number", "DQN"
    return (
        f"use gym.wrappers.TransformAction to offer the actions as {form}, then call sk.wrap on "
        f"the result, and train {learner}"
    )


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
