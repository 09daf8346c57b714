"""Places to start from: actions that constraints call safe, and an even spread over the bounds."""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction
from shieldkit_plugins.solvers.sequential.state import SAFE

_SAMPLES = 64
# How far from the goal, as shares of the bounds, descents start again; and from how many samples.
_NUDGES = np.array([1e-3, 0.2])
_RESTARTS = 3


def extent(task: Correction, rows: Array, goals: Array) -> tuple[Array, Array]:
    """Return the rows' bounds [R, n], where vast ones are replaced by a few times the goal."""
    low, high = task.limits(rows)
    reach = 2 * np.maximum(np.abs(goals), 1.0).clip(max=1e30)
    least = np.where(low > -1e30, low, np.minimum(high, 0) - reach)
    return least, np.where(high < 1e30, high, np.maximum(low, 0) + reach)


def offer_anchors(task: Correction, rows: Array, goals: Array) -> Array:
    """Look for any safe action. Return the rows in which a constraint's own offer was one."""
    for actions in task.problem.take(rows).safe_actions():
        actions = actions.reshape(goals.shape).astype(np.float64)
        # What is known exactly need not be searched for: start inside the linear constraints.
        task.offer(rows, task.projected(rows, actions))
    guided: Array = task.found[rows]
    if len(rest := rows[~guided]):
        task.offer(rest, task.projected(rest, np.zeros((len(rest), goals.shape[1]))))
    if (bare := ~task.found[rows]).any():
        task.offer(*_spread(task, rows[bare], goals[bare]))
    return guided


def restart(task: Correction, rows: Array, goals: Array, guided: Array) -> None:
    """Descend again: from the best safe action, from beside the goal, and from the best samples.

    Beside a flat spot there is a slope, and a thin set that holds no sample may still attract one.
    """
    owners, starts = [rows[task.found[rows]]], [task.best[rows[task.found[rows]]]]
    rows, goals, n = rows[~guided], goals[~guided], goals.shape[1]
    if len(rows):
        low, high = extent(task, rows, goals)
        for nudge, place in zip(_NUDGES, _even(n, len(_NUDGES) + 1)[1:], strict=True):
            owners.append(rows)
            starts.append(goals + nudge * (low + place * (high - low) - goals))
        each, samples = _spread(task, rows, goals)
        costs = task.costs(each, samples)
        # Ranks need no common unit.
        excess = [np.maximum(costs[name], 0).reshape(len(rows), -1) for name in sorted(task.smooth)]
        ranks = sum(
            (cost[:, :, None] > cost[:, None]).sum(2) + 99 * np.isnan(cost) for cost in excess
        )
        chosen = np.argsort(ranks, axis=1, kind="stable")[:, :_RESTARTS, None]
        owners.append(rows.repeat(_RESTARTS))
        samples = np.take_along_axis(samples.reshape(len(rows), -1, n), chosen, axis=1)
        starts.append(samples.reshape(-1, n))
    every = np.concatenate(owners)
    points, status, _, _ = task.descend(every, np.concatenate(starts))
    task.offer(every[status <= SAFE], points[status <= SAFE])
    # Descents that ran out of steps on the way to a safe action finish the job from there.
    rows = np.setdiff1d(every[status == SAFE], every[status < SAFE])
    if len(rows := rows[task.found[rows]]):
        points, status, _, _ = task.descend(rows, task.best[rows])
        task.offer(rows[status <= SAFE], points[status <= SAFE])


def _spread(task: Correction, rows: Array, goals: Array) -> tuple[Array, Array]:
    """Return rows and points: two corners and an even spread, inside the linear constraints."""
    n = goals.shape[1]
    low, high = (bound[:, None] for bound in extent(task, rows, goals))
    unit = np.vstack([_even(n, _SAMPLES), np.zeros(n), np.ones(n)])
    points = low * (1 - unit) + high * unit
    # A safe set is often small and near zero, however wide the bounds or far the goal.
    points[:, 1:_SAMPLES:2] *= np.geomspace(0.5, 1e-3, _SAMPLES // 2)[:, None]
    vast = np.maximum(np.abs(low), np.abs(high)) > 1e3
    points[:, 2:_SAMPLES:4] = np.where(vast, 8 * unit[2:_SAMPLES:4] - 4, points[:, 2:_SAMPLES:4])
    # A rate limit leaves a small box around the last action, which the other samples only skirt.
    corners = task.projected(rows.repeat(2), points[:, -2:].reshape(-1, n)).reshape(-1, 2, n)
    offsets = (unit[:_SAMPLES:4] - 0.5) * np.linspace(0, 1, _SAMPLES // 4)[:, None]
    points[:, :_SAMPLES:4] = corners.mean(axis=1)[:, None] + offsets * np.diff(corners, axis=1)
    each = rows.repeat(len(unit))
    return each, task.projected(each, points.reshape(-1, n))


def _even(n: int, count: int) -> Array:
    """Return an additive low-discrepancy sequence in the unit cube, [count, n]."""
    root = 2.0  # of x**(n + 1) = x + 1, whose powers are as far from commensurate as any
    for _ in range(30):
        root = (1 + root) ** (1 / (n + 1))
    points: Array = (0.5 + np.arange(count)[:, None] * root ** -np.arange(1.0, n + 1)) % 1
    return points
