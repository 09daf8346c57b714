"""The whole search in one compiled call, where every rule is linear in an action's real numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shieldkit.compiling import njit
from shieldkit.graphs.machine import evaluate
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.mixed.distance import FARTHEST
from shieldkit_plugins.solvers.mixed.switches import FOUND, NONE, UNDECIDED
from shieldkit_plugins.solvers.quadratic.batch import project
from shieldkit_plugins.solvers.quadratic.problem import INFEASIBLE

_TIGHTENINGS = 6
_EPSILON, _ROOM = 2.0**-52, 1e-12


@njit(error_model="numpy")
def search(
    code: Array,
    registers: Array,
    pieces: int,
    observations: Array,
    extras: Array,
    normals: Array,
    offsets: Array,
    proposals: Array,
    metric: Array,
    plan: Any,
    actions: Array,
    outcomes: Array,
) -> None:
    """Write each row's best action [B, n] and its outcome [B].

    Args:
        code, registers: A tape of `pieces` costs and their gradients.
        observations, extras: What it reads, [B or 1, size].
        normals, offsets: Further half-spaces, [B or 1, m, n] and [B or 1, m].
        metric: [B or 0, n, n].
        plan: `Switches`' columns, first, sizes and shifts; the columns of the r real numbers and
            their bounds; and an array [1, r] of their dtype.
    """
    columns, first, sizes, shifts, reals, low, high, like = plan
    n, r, m = proposals.shape[1], len(reals), pieces + offsets.shape[1]
    values, action = np.empty(pieces * (n + 1)), np.empty(n)
    g, h, equal = np.empty((1, m, r)), np.empty((1, m)), np.zeros(m, np.bool_)
    target, weights = np.empty((1, r)), np.empty((min(len(metric), 1), r, r))
    point, prices, status = np.empty_like(like), np.empty((1, m + r)), np.empty(1, np.int8)
    for row in range(len(proposals)):
        seen, extra = observations[row % len(observations)], extras[row % len(extras)]
        planes, limits = normals[row % len(normals)], offsets[row % len(offsets)]
        for i in range(r):
            target[0, i] = proposals[row, reals[i]]
            for j in range(r * len(weights)):
                weights[0, i, j] = metric[row, reals[i], reals[j]]
        outcome, level, nearest, shortest = NONE, 0, math.inf, math.inf
        for shift in shifts:
            changed, turned = 0, 0.0
            for j in range(n):
                action[j] = proposals[row, j]
            for j in range(len(columns)):
                proposed = action[columns[j]]
                action[columns[j]] = first[j] + (proposed - first[j] + shift[j]) % sizes[j]
                changed += shift[j] != 0
                turned += abs(action[columns[j]] - proposed)
            if outcome == UNDECIDED or (outcome == FOUND and changed > level):
                break

            for j in range(r):
                action[reals[j]] = 0.0
            if pieces:
                evaluate(code, registers, seen, extra, action, values)
            for i in range(m):
                slopes = values[pieces + i * n :] if i < pieces else planes[i - pieces]
                h[0, i] = -values[i] if i < pieces else limits[i - pieces]
                for j in range(r):
                    g[0, i, j] = slopes[reals[j]]
                for j in range(n * (i >= pieces)):
                    h[0, i] -= slopes[j] * action[j]
            if _plainly_infeasible(g[0], h[0]):
                continue

            # A constraint rounds in its own way. So planes that leave nothing are given a little
            # room, and a point that it rejects is moved inside until it agrees.
            safe = reached = False
            for attempt in range(_TIGHTENINGS):
                if project(g, h, equal, low, high, target, weights, point, prices, status):
                    if attempt:
                        break
                    for i in range(m):
                        h[0, i] += _ROOM * min(abs(h[0, i]), FARTHEST)
                    continue
                reached = True
                for j in range(r):
                    action[reals[j]] = point[0, j]
                if pieces:
                    evaluate(code, registers, seen, extra, action, values)
                safe = True
                for i in range(m):
                    cost = values[i] if i < pieces else _excess(planes, limits, i - pieces, action)
                    if not cost <= 0:
                        safe = False
                        h[0, i] -= 4.0**attempt * max(cost, _EPSILON * abs(h[0, i]))
                if safe:
                    break
            if safe:
                far = _distance(point[0], target[0], low, high, weights)
                if far < nearest or (far == nearest and turned < shortest):
                    outcome, level, nearest, shortest = FOUND, changed, far, turned
                    for j in range(n):
                        actions[row, j] = action[j]
            elif reached or status[0] != INFEASIBLE:
                outcome = UNDECIDED
        outcomes[row] = outcome


@njit(cache=False)
def _plainly_infeasible(normals: Array, offsets: Array) -> bool:
    """Return whether the switches break a rule that no number enters."""
    for i in range(len(offsets)):
        flat = True
        for slope in normals[i]:
            flat &= slope == 0
        if flat and offsets[i] < 0:
            return True
    return False


@njit(cache=False)
def _excess(normals: Array, offsets: Array, i: int, action: Array) -> float:
    total = 0.0
    for j in range(len(action)):
        total += normals[i, j] * action[j]
    excess: float = total - offsets[i]
    return excess


@njit(cache=False)
def _distance(point: Array, target: Array, low: Array, high: Array, metric: Array) -> float:
    """As `distances`, for one point."""
    total = 0.0
    for i in range(len(point)):
        near = min(max(target[i], low[i]), high[i])
        away = _within(point[i] - near) - 2 * _within(target[i] - near)
        for j in range(len(point)):
            if len(metric) or i == j:
                move = _within(point[j] - min(max(target[j], low[j]), high[j]))
                total += away * move * (metric[0, i, j] if len(metric) else 1.0)
    return total


@njit(cache=False)
def _within(value: float) -> float:
    return min(max(value, -FARTHEST), FARTHEST)
