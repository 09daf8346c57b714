"""What is released when nothing could be verified."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.errors import (
    ComponentError,
    ConfigError,
    InvalidInput,
    NotANumber,
    ShieldError,
    blame,
    suggest,
)
from shieldkit.pipeline.inputs import Case
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.problem import Problem
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.trees import Array

LEAST_UNSAFE = "least_unsafe"
_NO_NUMBER = "no cost is a number, so no action is the least unsafe"


class Fallback:
    """The declared fallback: an action, a function of the observation, or `"least_unsafe"`."""

    def __init__(self, declared: Any, parts: Parts) -> None:
        if isinstance(declared, str):
            if declared != LEAST_UNSAFE:
                raise ConfigError(
                    f"unknown fallback {declared!r}; {suggest(declared, [LEAST_UNSAFE])}"
                )
            if isinstance(parts.actions, DiscreteActions):
                parts.actions.require_enumerable(f"the fallback {LEAST_UNSAFE!r}")
        elif not callable(declared):
            try:
                declared = parts.actions.member(declared, "the fallback")
            except InvalidInput as error:
                raise ConfigError(str(error)) from None
        self.declared = declared
        self._parts = parts

    def action(self, case: Case) -> Any:
        """Return a finite action inside the space, or raise a `ShieldError`."""
        try:
            if isinstance(self.declared, str):
                action = self._least_unsafe(case)
            elif callable(self.declared):
                action = self.declared(trees.copy(case.observation))
            else:
                return trees.copy(self.declared)
            return self._parts.actions.member(action, "the fallback's action")
        except InvalidInput as error:
            raise ComponentError(str(error)) from None
        except ShieldError:
            raise
        except Exception as error:
            raise blame("the fallback", error)  # noqa: B904 (`blame` sets the cause)

    def _least_unsafe(self, case: Case) -> Any:
        parts = self._parts
        if isinstance(parts.observations.space, Discrete) and trees.has_nan(case.observation):
            raise NotANumber(_NO_NUMBER)
        if parts.actions.settle_one(case.proposal, None)[0] is None:
            case = replace(case, proposal=parts.actions.neutral())
        batch = replace(case, values=None, metric=None).lift(
            parts.observations.lift(case.observation)
        )
        problem = Problem(parts, batch, parts.frames(batch.observations, batch.rows))
        if isinstance(parts.actions, DiscreteActions):
            return _least_unsafe_listed(problem, parts.actions)
        return _least_unsafe_searched(problem, parts)


def _least_unsafe_listed(problem: Problem, actions: DiscreteActions) -> Any:
    costs = {name: cost[0] for name, cost in problem.all_costs.items()}
    masked = costs.pop(actions.limit, np.zeros(actions.count))
    worst = np.max([np.full(actions.count, -np.inf), *costs.values()], axis=0)
    unknown = np.isnan(worst)
    if unknown.all():
        raise NotANumber(_NO_NUMBER)
    changed = np.arange(actions.count) != actions.index(problem.proposals)
    # The last key counts most. The environment may not accept a masked action at all.
    return actions.every[np.lexsort((changed, worst, masked, unknown))[0]]


def _least_unsafe_searched(problem: Problem, parts: Parts) -> Array:
    """Bisect for the least slack at which the projector finds an action."""

    def worst(actions: Array) -> float:
        problem.slack = 0.0
        return float(np.max([[-np.inf], *problem.costs(actions).values()]))

    tried = [problem.proposals, parts.actions.neutral()[None], *problem.safe_actions()]
    starts = [parts.actions.settle(each, None)[0] for each in tried if np.isfinite(each).all()]
    costs = np.array([worst(start) for start in starts])
    if np.isnan(costs).all():
        raise NotANumber(_NO_NUMBER)
    # The proposal is the place to start from, unless its cost gives no bracket.
    first = 0 if np.isfinite(costs[0]) else int(np.nanargmin(costs))
    best, infeasible, feasible = starts[first], 0.0, costs[first]
    for _ in range(48):
        if not feasible - infeasible > 1e-9 * feasible:
            break
        slack = problem.slack = (infeasible + feasible) / 2
        actions, found, _ = parts.projector.project(problem)
        actions = np.asarray(actions)
        usable = (found is None or np.all(found)) and np.isfinite(actions).all()
        if usable and (cost := worst(actions)) < feasible:
            best, feasible = actions, cost
        if feasible > slack + (slack - infeasible) / 2:
            infeasible = slack
    return best[0, ...]
