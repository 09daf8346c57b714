"""By how much an action breaks a constraint. It is ranked and reported by this, never verified."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit.errors import ShieldError
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


def violation(constraint: BoundConstraint, batch: Batch, index: Index, actions: Array) -> Array:
    """Return the sum of each row's positive costs, [B], or 1 where a yes/no rule says no."""
    form: Any = constraint.form
    if constraint.linear:
        normals, offsets = form.halfspaces(batch, index)
        costs = np.einsum("...mn,...n->...m", normals, actions.reshape(len(actions), -1)) - offsets
    else:
        costs = form.costs(batch, index, actions)
    total: Array = np.maximum(costs, 0.0)
    total = total if total.ndim == 1 else total.sum(axis=1)
    return total if constraint.graded else np.sign(total)


def of_rows(
    blueprint: Blueprint, batch: Batch, index: Index, actions: Array, costs: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the soft constraints' violations by verified actions, whose worst costs these are."""
    return {
        # A sum that is added up in another order must not contradict the verdict.
        c.name: np.where(over, np.fmax(violation(c, batch, index, actions), _least(c, worst)), 0.0)
        for c in blueprint.constraints
        if c.soft and (over := (worst := costs[c.name]) > 0.0).any()
    }


def of_case(
    blueprint: Blueprint, case: Case, action: Any, costs: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Return the violation of each constraint that an action breaks, or NaN if it cannot tell."""
    if costs is None and trees.has_nan(case.observation):
        return dict.fromkeys([c.name for c in blueprint.constraints], math.nan)
    broken = {}
    for c in blueprint.constraints:
        try:
            worst = c.form.worst_one(case, action) if costs is None else costs[c.name]
            if worst > 0.0:
                if c.graded and _has_one_cost(c, case):
                    broken[c.name] = worst
                else:
                    total = violation(c, case.as_batch(), None, np.array([action])).item()
                    broken[c.name] = max(total, _least(c, worst))
            elif worst != worst:
                broken[c.name] = math.nan
        except ShieldError:
            broken[c.name] = math.nan
    return broken


def _has_one_cost(constraint: BoundConstraint, case: Case) -> bool:
    """Where that is known, the constraint need not be asked again for the sum."""
    if constraint.linear:
        return case.halfspaces[constraint.name][1].size == 1
    graph = getattr(constraint.form, "graph", None)
    return graph is not None and graph.count == 1


def _least(constraint: BoundConstraint, worst: Any) -> Any:
    return worst if constraint.graded else 1.0
