"""The linear part of the dynamics, which the network then only has to correct.

It is what makes the model exact where the plant is linear, and sensible far from the log.
"""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array

_RIDGE = 1e-7
_ROUNDS = 30
# Residuals above this quantile are taken for jumps, such as a new target, and pull no harder.
_REGULAR = 0.8
_QUANTILE_ROWS = 1000
# A bound counts as reached if this many predictions pass it by this many deviations.
_FEW, _CLEARLY, _NEARLY = 2, 0.05, 0.95
_UNEXPLAINED, _STEEPEST = 0.01, 2.0


def least_squares(inputs: Array, targets: Array, robust: bool = False) -> Array:
    """Return the weights [inputs, targets]. A robust fit ignores a minority of jumps."""
    gram = inputs.T @ inputs
    gram[np.diag_indices_from(gram)] += _RIDGE * len(inputs)
    inverse = np.linalg.solve(gram, inputs.T)
    weights: Array = inverse @ targets
    every = max(1, len(inputs) // _QUANTILE_ROWS)
    for _ in range(_ROUNDS * robust):
        residuals = targets - inputs @ weights
        limit = np.quantile(np.abs(residuals[::every]), _REGULAR, axis=0)
        weights += inverse @ residuals.clip(-limit, limit, out=residuals)
    return weights


def with_constant(states: Array, controls: Array) -> Array:
    return np.hstack([states, controls, np.ones((len(states), 1))])


def fit_linear(
    states: Array, controls: Array, following: Array, low: Array, high: Array
) -> dict[str, Array]:
    """Return the weights of `Network.baseline`. All arguments are standardised.

    Where a prediction passes a bound of the space, as at a top speed, the excess has linear effects
    of its own: on the position, say.
    """
    inputs, change = with_constant(states, controls), following - states
    weights = least_squares(inputs, change, robust=True)
    fitted = {"linear.weight": weights[:-1], "linear.bias": weights[-1]}
    predicted = states + inputs @ weights
    excess = predicted - predicted.clip(low, high)
    passed, stopped = np.abs(excess) > _CLEARLY, np.isclose(following, predicted.clip(low, high))
    # Only an element that nearly always stops at its bound is saturating, and not just jumping.
    reached = (passed & stopped).sum(axis=0) >= np.maximum(_FEW, _NEARLY * passed.sum(axis=0))
    effects, residuals = np.zeros((len(low), len(low))), following - predicted
    for element in np.flatnonzero(reached):
        rows = passed[:, element] & stopped[:, element]
        effects[element] = _plain_effects(excess[rows, element], residuals[rows])
    if effects.any():
        fitted |= {"saturation.weight": effects, "saturation.bounds": np.stack([low, high])}
    return fitted


def _plain_effects(cause: Array, residuals: Array) -> Array:
    """Return the slopes that all but explain a residual. From so few rows, any other is chance."""
    slopes: Array = cause @ residuals / (cause @ cause)
    left = np.square(residuals - np.outer(cause, slopes)).sum(axis=0)
    plain = (left <= _UNEXPLAINED * np.square(residuals).sum(axis=0)) & (
        np.abs(slopes) <= _STEEPEST
    )
    return np.where(plain, slopes, 0.0)
