"""Gradients by finite differences, for constraints that give none."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit.spaces import BoxActions, MixedActions
from shieldkit.spaces.trees import Array

#: `function(rows, points) -> [N, k]`, where `points[i]` lies near the action of row `rows[i]`.
Sampled = Callable[[Array, Array], Array]


def differentiate(function: Sampled, actions: Array, box: BoxActions) -> tuple[Array, Array]:
    """Return the values [B, k] and gradients [B, k, n] of a function of actions [B, ...].

    The differences are central, and one-sided at a bound: no point outside the box is tried.
    """
    values, nearby, moves = _probe(function, actions, box, 1e-5)
    width = moves[:, 1] - moves[:, 0]
    with np.errstate(all="ignore"):
        slopes = (nearby[:, 1] - nearby[:, 0]) / np.where(width > 0, width, 1.0)
    return values, slopes.swapaxes(1, 2)


def gentlest_slopes(function: Sampled, actions: Array, box: BoxActions) -> tuple[Array, Array]:
    """As `differentiate`, with the size of the gentler side's slope, so that a jump is not one."""
    values, nearby, moves = _probe(function, actions, box, 1e-2)
    with np.errstate(all="ignore"):
        slopes = np.fmin.reduce(np.abs((nearby - values[:, None, None]) / moves), axis=1)
    return values, np.nan_to_num(slopes, posinf=0.0).swapaxes(1, 2)


def _probe(
    function: Sampled, actions: Array, box: BoxActions, step: float
) -> tuple[Array, Array, Array]:
    """In one call, get the values [B, k], and those [B, 2, n, k] after moves [B, 2, n, 1].

    Each element is moved down and up by `step` times its size; a whole number by one, and a switch
    not at all.
    """
    size, n = len(actions), box.size
    flat = actions.reshape(size, n).astype(np.float64)
    reach = step * np.maximum(np.abs(flat), box.unit)
    if isinstance(box, MixedActions):
        reach = np.where(box.whole, ~box.switches, reach)
    ends = np.stack([np.maximum(flat - reach, box.low), np.minimum(flat + reach, box.high)], axis=1)
    points = np.repeat(flat[:, None], 2 * n + 1, axis=1)
    points[:, np.arange(2 * n), np.arange(2 * n) % n] = ends.reshape(size, 2 * n)
    rows = np.repeat(np.arange(size), 2 * n + 1)
    values = function(rows, points.reshape(-1, *box.shape))
    count = values.size // len(rows)
    values = values.reshape(size, 2 * n + 1, count)
    moves = (ends - flat[:, None])[..., None]
    return values[:, -1], values[:, :-1].reshape(size, 2, n, count), moves
