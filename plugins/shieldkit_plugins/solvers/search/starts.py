"""Places to start from: actions that constraints call safe, and an even spread over the bounds."""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction, stop_if_late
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
    """Descend again from the best safe action, having looked for more where none was offered."""
    if not guided.all():
        _find_safety(task, rows[~guided], goals[~guided])
    rows = rows[task.found[rows]]
    for _ in range(2):  # a descent that ran out of steps goes on from where it got to
        if len(rows):
            points, status, _, _ = task.descend(rows, task.best[rows])
            task.offer(rows[status <= SAFE], points[status <= SAFE])
            rows = rows[status == SAFE]


def _find_safety(task: Correction, rows: Array, goals: Array) -> None:
    """Descend to safety from beside the goal and from the best samples, with no other aim.

    Beside a flat spot there is a slope, and a thin set that holds no sample may still attract one.
    """
    n = goals.shape[1]
    low, high = (bound[:, None] for bound in extent(task, rows, goals))
    places = low + _even(n, len(_NUDGES) + 1)[1:] * (high - low)
    beside = goals[:, None] + _NUDGES[:, None] * (places - goals[:, None])
    each, samples = _spread(task, rows, goals)
    costs = task.costs(each, samples)
    ranks = np.zeros((len(rows), len(each) // len(rows)))  # which need no common unit
    for name in task.smooth:
        excess = np.nan_to_num(costs[name], nan=np.inf).clip(min=0).reshape(ranks.shape)
        ranks += (excess[:, :, None] > excess[:, None]).sum(axis=2)
    chosen = np.argsort(ranks, axis=1, kind="stable")[:, :_RESTARTS, None]
    samples = np.take_along_axis(samples.reshape(len(rows), -1, n), chosen, axis=1)
    starts = np.concatenate([beside, samples], axis=1).reshape(-1, n)
    each = rows.repeat(len(_NUDGES) + _RESTARTS)
    points, status, _, _ = task.descend(each, starts, targets=starts)
    task.offer(each[status <= SAFE], points[status <= SAFE])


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
    points = task.projected(each, points.reshape(-1, n))
    stop_if_late()
    return each, points


def _even(n: int, count: int) -> Array:
    """Return an additive low-discrepancy sequence in the unit cube, [count, n]."""
    root = 2.0  # of x**(n + 1) = x + 1, whose powers are as far from commensurate as any
    for _ in range(30):
        root = (1 + root) ** (1 / (n + 1))
    points: Array = (0.5 + np.arange(count)[:, None] * root ** -np.arange(1.0, n + 1)) % 1
    return points
