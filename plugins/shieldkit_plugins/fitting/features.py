"""Observations and actions as rows of numbers, for a network to read."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.spaces import Actions, DiscreteActions
from shieldkit.spaces.trees import Array


def observation_features(space: spaces.Space[Any], observations: Any) -> Array:
    """Return [B, features] in float64. `Discrete` parts are one-hot, and the rest is flattened."""
    if type(space) is not spaces.Box:  # asked first, because a decision waits for this
        if isinstance(space, spaces.Discrete):
            states = np.arange(space.n) + space.start
            return np.asarray(observations[:, None] == states, np.float64)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            return np.hstack([observation_features(space[key], observations[key]) for key in keys])
    flat: Array = np.array(observations, np.float64, order="C")
    return flat if flat.ndim == 2 else flat.reshape(len(flat), int(np.prod(space.shape or ())))


def one_hot(space: DiscreteActions, actions: Array) -> Array:
    """Return [B, sum(sizes)], with a 1 for the choice on each axis."""
    choices = (actions - space.low).reshape(len(actions), len(space.sizes))
    encoded = np.zeros((len(actions), sum(space.sizes)))
    np.put_along_axis(encoded, choices + np.cumsum((0, *space.sizes[:-1])), 1.0, axis=1)
    return encoded


def action_features(space: Actions, actions: Array) -> Array:
    """Return [B, n] in float64: a `Box` action's elements, or the choices of a discrete one.

    The first choice on each axis is all zeros. It would otherwise duplicate a constant term.
    """
    if not isinstance(space, DiscreteActions):
        return actions.reshape(len(actions), -1).astype(np.float64)
    return np.delete(one_hot(space, actions), np.cumsum((0, *space.sizes[:-1])), axis=1)


def standardised(features: Array) -> tuple[Array, Array, Array]:
    """Return the features at zero mean and unit variance, their mean, and the factor applied.

    A constant column's factor is 0: the log says nothing about it, so it must have no influence.
    """
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    varies = np.ptp(features, axis=0) > 0
    factor = np.divide(1.0, deviation, out=np.zeros_like(deviation), where=varies)
    return (features - mean) * factor, mean, factor
