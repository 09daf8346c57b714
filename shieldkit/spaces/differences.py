"""Gradients by finite differences, for constraints that give none."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from shieldkit.spaces import BoxActions, MixedActions
from shieldkit.spaces.trees import Array

#: `function(rows, points) -> [N, k]`, where `points[i]` lies near the action of row `rows[i]`.
Sampled = Callable[[Array, Array], Array]


#: The least and the greatest that each element may be, each [B or 1, n].
Limits = tuple[Array, Array]

_TINY = np.finfo(np.float64).tiny


def differentiate(
    function: Sampled, actions: Array, box: BoxActions, limits: Limits | None = None
) -> tuple[Array, Array]:
    """Return the values [B, k] and gradients [B, k, n] of a function of actions [B, ...].

    The differences are central, and one-sided at a bound: no point outside the box is tried, nor
    any outside the `limits`. An element that cannot move has a gradient of zero.
    """
    n = box.size
    values, ends = _probe(function, actions, box, 1e-5, box.typical, limits)
    width = (ends[:, n:] - ends[:, :n]) + _TINY
    with np.errstate(all="ignore"):
        slopes = (values[:, n:-1] - values[:, :n]) / width[..., None]
    return values[:, -1], slopes.swapaxes(1, 2)


def gentlest_slopes(function: Sampled, actions: Array, box: BoxActions) -> tuple[Array, Array]:
    """As `differentiate`, with the size of the gentler side's slope, so that a jump is not one."""
    size, n = len(actions), box.size
    values, ends = _probe(function, actions, box, 1e-2, box.unit, None)
    moves = ends.reshape(size, 2, n, 1) - actions.reshape(size, 1, n, 1)
    with np.errstate(all="ignore"):
        rises = (values[:, :-1] - values[:, -1:]).reshape(size, 2, n, values.shape[2])
        slopes = np.fmin.reduce(np.abs(rises / moves), axis=1)
    return values[:, -1], np.nan_to_num(slopes, posinf=0.0).swapaxes(1, 2)


def _probe(
    function: Sampled,
    actions: Array,
    box: BoxActions,
    step: float,
    least: Array,
    limits: Limits | None,
) -> tuple[Array, Array]:
    """Move each element down, then each up, by `step` times its size or its `least`.

    Constraints see only members of the space, so a whole number moves by one and a switch stays.

    Returns:
        From one call, the values [B, 2n + 1, k], of which the last are those at the actions; and
        where the moved elements went, [B, 2n].
    """
    size, n = len(actions), box.size
    flat = actions.reshape(size, n).astype(np.float64, copy=False)
    low, high = limits or (box.low, box.high)
    reach = step * np.maximum(np.abs(flat), least)
    if isinstance(box, MixedActions):
        reach = np.where(box.whole, ~box.switches, reach)
    ends = np.concatenate([np.maximum(flat - reach, low), np.minimum(flat + reach, high)], axis=1)
    points = flat.repeat(2 * n + 1, axis=0)
    points.reshape(size, (2 * n + 1) * n)[:, _moved(n)] = ends
    rows = np.zeros(2 * n + 1, int) if size == 1 else np.arange(size).repeat(2 * n + 1)
    values = function(rows, points.reshape(-1, *box.shape))
    return values.reshape(size, 2 * n + 1, values.size // len(points)), ends


@functools.lru_cache(16)
def _moved(n: int) -> Array:
    """Return the flat positions of the diagonals of two squares, one above the other."""
    return np.arange(2 * n) * n + np.arange(2 * n) % n
