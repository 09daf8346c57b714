"""Gradients by finite differences, for constraints that give none."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array


def differentiate(
    function: Callable[[Array, Array], Array], actions: Array, box: BoxActions, step: float = 1e-5
) -> tuple[Array, Array]:
    """Return the values [B, k] and gradients [B, k, n] of a function of actions [B, ...].

    `function(rows, points)` is called once, and `points[i]` lies near `actions[rows[i]]`. The
    differences are central, and one-sided at a bound: no point outside the box is tried. `step` is
    relative to the size of each element.
    """
    size, n = len(actions), box.size
    flat = actions.reshape(size, n).astype(np.float64)
    reach = step * np.maximum(np.abs(flat), box.unit)
    below, above = np.maximum(flat - reach, box.low), np.minimum(flat + reach, box.high)
    points = np.repeat(flat[:, None], 2 * n + 1, axis=1)
    axes = np.arange(n)
    points[:, axes, axes], points[:, n + axes, axes] = below, above
    rows = np.repeat(np.arange(size), 2 * n + 1)
    values = function(rows, points.reshape(-1, *box.shape))
    values = values.reshape(size, 2 * n + 1, values.size // len(rows))
    width = np.where(above > below, above - below, 1.0)
    with np.errstate(all="ignore"):
        slopes = (values[:, n:-1] - values[:, :n]) / width[:, :, None]
    return values[:, -1], slopes.swapaxes(1, 2)
