"""The action with the smallest worst cost, for rows in which none is safe."""

from __future__ import annotations

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.problem import Problem
from shieldkit.errors import NotANumber
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch
from shieldkit.spaces import Actions, DiscreteActions, trees
from shieldkit.spaces.trees import Array

NO_NUMBER = "no cost is a number, so no action is the least unsafe"


def least_unsafe(blueprint: Blueprint, corrector: Corrector, batch: Batch) -> Array:
    """Return each row's action, [B, ...]. Raise if in some row no cost is a number."""
    space, rows = blueprint.spaces.actions, np.arange(len(batch))
    batch = batch.part(rows)  # a copy, to edit
    if (
        isinstance(batch.spaces.observations.space, Discrete)
        and trees.nan_rows(batch.observation) is not None
    ):
        raise NotANumber(NO_NUMBER)
    batch.values = batch.metric = None
    batch.proposal = _finite_or_neutral(batch.proposal, space)
    problem = Problem(blueprint, batch, rows)
    if isinstance(space, DiscreteActions):
        return _listed(problem, space)
    return _searched(problem, corrector, space)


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


def _searched(problem: Problem, corrector: Corrector, space: Actions) -> Array:
    """Bisect for the least slack at which the projector finds an action."""
    best, feasible = _start(problem, space)
    infeasible = np.zeros(len(problem))
    for _ in range(48):
        with np.errstate(invalid="ignore"):
            rows = np.flatnonzero(feasible - infeasible > 1e-9 * feasible)
        if not len(rows):
            break
        loosened = problem.take(rows)
        slack = (infeasible[rows] + feasible[rows]) / 2
        loosened.slack = slack.copy()
        found, actions, _ = corrector.project(loosened)
        if len(solved := rows if found is None else rows[found]):
            costs = _worst(problem.take(solved), actions)
            gained = costs < feasible[solved]
            best[solved[gained]], feasible[solved[gained]] = actions[gained], costs[gained]
        missed = feasible[rows] > slack + (slack - infeasible[rows]) / 2
        infeasible[rows[missed]] = slack[missed]
    return best


def _start(problem: Problem, space: Actions) -> tuple[Array, Array]:
    """Return the action that each row's search starts from, and its worst cost."""
    neutral = np.broadcast_to(space.neutral(), problem.proposals.shape)
    tried = problem.proposals, neutral, *problem.safe_actions()
    starts = [space.settle(_finite_or_neutral(actions, space), None)[0] for actions in tried]
    costs = np.array([_worst(problem, start) for start in starts])
    if np.isnan(costs).all(axis=0).any():
        raise NotANumber(NO_NUMBER)
    # The proposal is the place to start from, unless its cost gives no bracket.
    first = np.where(np.isfinite(costs[0]), 0, np.argsort(costs, axis=0, kind="stable")[0])
    rows = np.arange(len(problem))
    return np.array(starts)[first, rows], costs[first, rows]


def _finite_or_neutral(actions: Array, space: Actions) -> Array:
    finite = np.isfinite(actions).all(axis=tuple(range(1, actions.ndim)), keepdims=True)
    kept = np.where(finite, actions, space.neutral())
    return kept.astype(space.dtype) if isinstance(space, DiscreteActions) else kept


def _worst(problem: Problem, actions: Array) -> Array:
    worst: Array = np.max(
        [np.full(len(problem), -np.inf), *problem.costs(actions).values()], axis=0
    )
    return worst
