"""One step of the descent: the least violation of a linearised constraint, within a reach."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.constraint import Linearization
from shieldkit.correction import hints
from shieldkit.correction.problem import Problem
from shieldkit.correction.ranks import simplex
from shieldkit.correction.ranks.rows import stacked
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.spaces.trees import Array


def step(
    problem: Problem, constraint: BoundConstraint, actions: Array, reach: Array
) -> tuple[Array, Array, Array]:
    """Move the actions' real numbers, within the problem's constraints as they are linearised.

    Args:
        reach: How far each row may move, [B], as a share of the bounds.

    Returns:
        The goals [B, ...]; how far the violation should fall there, [B]; and how far it changes
        when the action is rounded, [B].
    """
    box: Any = problem._blueprint.spaces.actions
    actions = actions.astype(np.float64)
    points, batch, index = actions.reshape(len(actions), -1), problem._batch, problem._index
    with np.errstate(all="ignore"):
        pairs = [*problem.halfspaces().values()]
        pairs += [_rows(linear, points) for linear in problem.linearize(actions).values()]
        form: Any = constraint.form
        normals, offsets = (
            form.halfspaces(batch, index)
            if constraint.linear
            else _rows(hints.linearize(constraint, batch, index, actions), points)
        )
        levels = np.repeat([0, 1], [sum(h.shape[1] for _, h in pairs), offsets.shape[1]])
        pairs.append((normals, offsets))

        sizes = np.maximum(np.abs(points), box.unit)
        spans = np.where(np.isfinite(box.high - box.low), box.high - box.low, 2 * sizes)
        moves, epsilon = reach[:, None] * spans, float(np.finfo(box.dtype).eps)
        if box.mixed:
            moves = moves * ~box.whole
            epsilon = np.where(box.single, np.finfo(np.float32).eps, epsilon) * ~box.whole
        bounds = np.maximum(points - moves, box.low), np.minimum(points + moves, box.high)
        rows = stacked([G for G, _ in pairs]), stacked([h for _, h in pairs]), levels
        low, high, starts = map(np.ascontiguousarray, (*bounds, points))
        goals, _, outcomes = simplex.least_violations(
            *rows, np.full(len(levels), -1), low, high, starts, len(points)
        )
        now, then = ((normals @ at[..., None])[..., 0] - offsets for at in (points, goals))
        gains = (np.maximum(now, 0.0) - np.maximum(then, 0.0)).sum(axis=1)
        roundings = (np.abs(normals) @ (4 * epsilon * sizes)[..., None])[..., 0]
        rounding = np.where(now > -roundings, roundings, 0.0).sum(axis=1)
    solved = (outcomes == simplex.SOLVED) & np.isfinite(gains)
    goals = np.where(solved[:, None], goals, points).reshape(actions.shape)
    return goals, np.where(solved, gains, 0.0), np.where(solved, rounding, 0.0)


def _rows(linearized: Linearization, points: Array) -> tuple[Array, Array]:
    costs, gradients, equality = linearized
    gradients = np.where(np.isneginf(costs)[..., None], 0.0, gradients)
    offsets = (gradients @ points[..., None])[..., 0] - costs
    if equality:
        return np.hstack([gradients, -gradients]), np.hstack([offsets, -offsets])
    return gradients, offsets
