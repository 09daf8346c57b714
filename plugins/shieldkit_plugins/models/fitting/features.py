"""Actions as rows of numbers, for a network to read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.spaces import Actions, DiscreteActions, MixedActions
from shieldkit.spaces.trees import Array

# A column that varies by less than this share of its size holds only float64's rounding.
_ROUNDING = 1e-13


def action_features(space: Actions, actions: Any, skip: int = 1) -> Array:
    """Return [B, n] in float64: the discrete axes' choices, one-hot, and then any amounts.

    The first `skip` choices on each axis are all zeros. With none, a constant term is repeated.
    Mixed actions may be flat, or in the space's own form.
    """
    if isinstance(space, MixedActions):
        flat = space.layout.flatten(actions) if isinstance(actions, dict | tuple) else actions
        flat, axes = flat.reshape(len(flat), space.size), discrete_axes(space)
        chosen = _one_hot(flat[:, axes] - space.low[axes], space.sizes, skip)
        return np.concatenate([chosen, flat[:, ~axes]], axis=1)
    flat = actions.reshape(len(actions), math.prod(space.shape))
    if isinstance(space, DiscreteActions):
        return _one_hot(flat - space.low.ravel(), space.sizes, skip)
    amounts: Array = flat.astype(np.float64)
    return amounts


def discrete_axes(space: Actions) -> Array:
    """Return which elements of a flat action are choices, and not amounts."""
    if isinstance(space, MixedActions):
        leaves = space.layout.leaves.values()
        return space.layout.per_column(not isinstance(leaf, spaces.Box) for leaf in leaves)
    return np.full(math.prod(space.shape), isinstance(space, DiscreteActions))


def _one_hot(digits: Array, sizes: tuple[int, ...], skip: int) -> Array:
    axes = np.repeat(np.arange(len(sizes)), np.array(sizes, int) - skip)
    choices = np.concatenate([np.zeros(0, int), *(np.arange(skip, size) for size in sizes)])
    encoded: Array = (digits.take(axes, axis=1) == choices).astype(np.float64)
    return encoded


def standardised(features: Array) -> tuple[Array, Array, Array]:
    """Return the features at zero mean and unit variance, their mean, and the factor applied.

    A constant column's factor is 0: the log says nothing about it, so it must have no influence.
    """
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    varies = (np.ptp(features, axis=0) > _ROUNDING * np.abs(mean)) & (deviation > 0)
    factor = np.divide(1.0, deviation, out=np.zeros_like(deviation), where=varies)
    return (features - mean) * factor, mean, factor
