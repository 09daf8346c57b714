"""Actions as rows of numbers, for a network to read."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.spaces import Actions, DiscreteActions
from shieldkit.spaces.trees import Array

# A column that varies by less than this share of its size holds only float64's rounding.
_ROUNDING = 1e-13


def action_features(space: Actions, actions: Array, skip: int = 1) -> Array:
    """Return [B, n] in float64: a `Box` action's elements, or a discrete one's choices, one-hot.

    The first `skip` choices on each axis are all zeros. With none, a constant term is repeated.
    """
    if not isinstance(space, DiscreteActions):
        return actions.reshape(len(actions), math.prod(space.shape)).astype(np.float64)
    axes = np.repeat(np.arange(len(space.sizes)), np.subtract(space.sizes, skip))
    choices = np.concatenate([np.arange(skip, size) for size in space.sizes])
    digits = actions.reshape(len(actions), len(space.sizes)) - space.low.ravel()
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
