"""A search that needs only yes or no: from a verified action toward the one that is wanted."""

from __future__ import annotations

import numpy as np

from shieldkit import Problem
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.rows import Rows, squared_distances

_SAMPLES = 64
_HALVINGS = 20
# For a few rows a call costs more than its points do, so several halvings share one.
_FEW_ROWS, _AT_ONCE = 8, 4


def searched(problem: Problem, box: BoxActions, goals: Array) -> tuple[Array, Array]:
    """Return verified flat actions [B, n] near the unsafe `goals`, and which rows have one.

    It starts from the nearest verified action among those that constraints offer as safe. If there
    is none, it tries zero and an even spread over the bounds; a safe set that holds none of those
    points is missed.
    """
    offered = [actions.reshape(goals.shape) for actions in problem.safe_actions()]
    actions, found = goals.astype(np.float64), np.zeros(len(goals), bool)
    if offered:
        actions, found = _nearest_verified(problem, box, np.stack(offered, axis=1))
    if len(rest := np.flatnonzero(~found)):
        spread = _spread(box, goals[rest])
        actions[rest], found[rest] = _nearest_verified(problem.take(rest), box, spread)
    if len(rows := np.flatnonzero(found)):
        actions[rows] = _approach(problem.take(rows), box, actions[rows], goals[rows])
    return actions, found


def _spread(box: BoxActions, goals: Array) -> Array:
    """Return [B, samples, n]: zero, two corners, and an additive low-discrepancy sequence."""
    root = 2.0  # of x**(n + 1) = x + 1, whose powers are as far from commensurate as any
    for _ in range(30):
        root = (1 + root) ** (1 / (box.size + 1))
    unit = (0.5 + np.arange(_SAMPLES)[:, None] * root ** -np.arange(1.0, box.size + 1)) % 1
    unit = np.vstack([unit, np.zeros(box.size), np.ones(box.size)])
    reach = 2 * np.maximum(np.abs(goals), 1.0).clip(max=1e30)
    low = np.where(np.isfinite(box.low), box.low, np.minimum(box.high, 0) - reach)[:, None]
    high = np.where(np.isfinite(box.high), box.high, np.maximum(box.low, 0) + reach)[:, None]
    zero = np.zeros((len(goals), 1, box.size))
    return np.hstack([zero, low * (1 - unit) + high * unit])


def _nearest_verified(problem: Problem, box: BoxActions, candidates: Array) -> tuple[Array, Array]:
    """Return the best of each row's candidates [B, c, n], and whether any was safe."""
    size, count, n = candidates.shape
    each = problem.take(np.repeat(np.arange(size), count))
    # What is known exactly need not be searched for: start inside the linear constraints.
    points, solved, _ = Rows(box, each.halfspaces()).nearest(candidates.reshape(-1, n), None, True)
    points = np.where(solved[:, None], points, box.neutral().ravel()).astype(np.float64)
    safe = (solved & _accepts(each, box, points)).reshape(size, count)
    distances = np.nan_to_num(_distances(each, points)).reshape(size, count)
    best = np.where(safe, distances, np.inf).argmin(axis=1)
    return points.reshape(size, count, n)[np.arange(size), best], safe[np.arange(size), best]


def _approach(problem: Problem, box: BoxActions, actions: Array, goals: Array) -> Array:
    """Move safe actions toward the goals: whole axes where that is safe, then by bisection."""
    for _ in range(1 if box.size == 1 else 2):
        for axis in range(box.size if box.size > 1 else 0):
            trials = actions.copy()
            trials[:, axis] = goals[:, axis]
            actions = _better(problem, box, actions, trials)
        blocked, depth = goals, _AT_ONCE if len(goals) <= _FEW_ROWS else 1
        for _ in range(_HALVINGS // depth):
            actions, blocked = _bisect(problem, box, actions, blocked, depth)
    return actions


def _bisect(
    problem: Problem, box: BoxActions, actions: Array, blocked: Array, depth: int
) -> tuple[Array, Array]:
    """Halve each row's interval `depth` times, asking at once about all points that may come up."""
    size, count = len(actions), 2**depth
    points = np.empty((count + 1, *actions.shape))
    points[0], points[count] = actions, blocked
    strides = [count >> level for level in range(1, depth + 1)]
    for half in strides:
        points[half :: 2 * half] = points[: -half : 2 * half] / 2 + points[2 * half :: 2 * half] / 2
    rows = np.arange(size)
    inner = problem if depth == 1 else problem.take(np.tile(rows, count - 1))
    tried = points[1:count].reshape(-1, box.size)
    safe = _accepts(inner, box, tried).reshape(-1, size)
    distances = np.vstack(
        [_distances(problem, actions), _distances(inner, tried).reshape(-1, size)]
    )
    at = np.zeros(size, int)
    for half in strides:
        nearer = distances[at + half, rows] <= distances[at, rows]
        at += half * (nearer & safe[at + half - 1, rows])
    return points[at, rows], points[at + 1, rows]


def _better(problem: Problem, box: BoxActions, actions: Array, trials: Array) -> Array:
    nearer = _distances(problem, trials) <= _distances(problem, actions)
    return np.where((nearer & _accepts(problem, box, trials))[:, None], trials, actions)


def _accepts(problem: Problem, box: BoxActions, points: Array) -> Array:
    return problem.is_safe(points.reshape(-1, *box.shape))


def _distances(problem: Problem, points: Array) -> Array:
    targets = problem.proposals.reshape(points.shape).astype(np.float64)
    return squared_distances(points, targets, problem.metric)
