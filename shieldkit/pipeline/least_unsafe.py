"""The action with the smallest worst cost, for rows in which none is safe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit.errors import NotANumber
from shieldkit.pipeline.inputs import Batch
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.problem import Problem
from shieldkit.spaces import Actions, DiscreteActions
from shieldkit.spaces.trees import Array

NO_NUMBER = "no cost is a number, so no action is the least unsafe"


def least_unsafe(parts: Parts, batch: Batch, frames: list[Any]) -> Array:
    """Return each row's action, [B, ...]. Raise if in some row no cost is a number."""
    problem = Problem(parts, replace(batch, values=None, metric=None), frames)
    if isinstance(parts.actions, DiscreteActions):
        return _listed(problem, parts.actions)
    return _searched(problem, parts)


def _listed(problem: Problem, actions: DiscreteActions) -> Array:
    costs, shape = dict(problem.all_costs), (len(problem), actions.count)
    masked = costs.pop(actions.limit, np.zeros(shape))
    worst = np.max([np.full(shape, -np.inf), *costs.values()], axis=0)
    unknown = np.isnan(worst)
    if unknown.all(axis=1).any():
        raise NotANumber(NO_NUMBER)
    changed = np.arange(actions.count) != actions.index(problem.proposals)[:, None]
    # The last key counts most. The environment may not accept a masked action at all.
    chosen: Array = actions.every[np.lexsort((changed, worst, masked, unknown))[:, 0]]
    return chosen


def _searched(problem: Problem, parts: Parts) -> Array:
    """Bisect for the least slack at which the projector finds an action."""
    best, feasible = _start(problem, parts.actions)
    infeasible = np.zeros(len(problem))
    for _ in range(48):
        with np.errstate(invalid="ignore"):
            rows = np.flatnonzero(feasible - infeasible > 1e-9 * feasible)
        if not len(rows):
            break
        loosened = problem.take(rows)
        slack = (infeasible[rows] + feasible[rows]) / 2
        loosened.slack = slack.copy()
        offered, found, _ = parts.projector.project(loosened)
        actions = np.asarray(offered)
        usable = np.isfinite(actions).reshape(len(rows), -1).all(axis=1)
        if found is not None:
            usable &= np.asarray(found, bool)
        if len(solved := rows[usable]):
            actions = actions[usable]
            costs = _worst(problem.take(solved), actions)
            gained = costs < feasible[solved]
            best[solved[gained]], feasible[solved[gained]] = actions[gained], costs[gained]
        missed = feasible[rows] > slack + (slack - infeasible[rows]) / 2
        infeasible[rows[missed]] = slack[missed]
    return best


def _start(problem: Problem, space: Actions) -> tuple[Array, Array]:
    """Return the action that each row's search starts from, and its worst cost."""
    neutral = np.broadcast_to(space.neutral(), problem.proposals.shape)
    starts = []
    for tried in (problem.proposals, neutral, *problem.safe_actions()):
        finite = np.isfinite(tried).all(axis=tuple(range(1, tried.ndim)), keepdims=True)
        starts.append(space.settle(np.where(finite, tried, neutral), None)[0])
    costs = np.array([_worst(problem, start) for start in starts])
    if np.isnan(costs).all(axis=0).any():
        raise NotANumber(NO_NUMBER)
    # The proposal is the place to start from, unless its cost gives no bracket.
    first = np.where(np.isfinite(costs[0]), 0, np.argsort(costs, axis=0, kind="stable")[0])
    rows = np.arange(len(problem))
    return np.array(starts)[first, rows], costs[first, rows]


def _worst(problem: Problem, actions: Array) -> Array:
    worst: Array = np.max(
        [np.full(len(problem), -np.inf), *problem.costs(actions).values()], axis=0
    )
    return worst
