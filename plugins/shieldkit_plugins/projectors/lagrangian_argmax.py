"""The discrete action that maximises the Lagrangian (Ge et al. 2019, Eq. 20)."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit import ConfigError, Context, Problem, Projection, Projector
from shieldkit.errors import suggest
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.projectors.ranking import (
    best_safe,
    changed_axes,
    listed_actions,
    preferences,
)


class LagrangianArgmax(Projector, ReadOnly):
    """Picks the same action as `Masking`, and reports what safety cost as Lagrange multipliers.

    The multiplier is the value that was given up for each unit of violation. It is the least λ at
    which no unsafe action has a higher `Q(a) - λ * sum_i max(c_i(a), 0)` than the best safe one.
    A constraint that no better action violates gets 0. This departs from Eq. 20 of Ge et al.
    (2019), in which no fixed λ makes the maximum safe in every state.

    Q is the `values` that were passed to `filter`. Without them, λ is priced as if Q fell by 1 for
    each axis of the proposal that is changed.

    Args:
        multipliers: Fixed multipliers, one for all constraints or one by name. Safe actions are
            then ranked by `Q(a) - sum_i λ_i c_i(a)` with signed costs, which rewards a margin.
    """

    name = "lagrangian_argmax"
    _actions: DiscreteActions
    _fixed: dict[str, float] | None = None

    def __init__(self, multipliers: float | Mapping[str, float] | None = None) -> None:
        def checked(value: Any) -> float:
            return OptionChecks("projector", self.name).number(
                "multipliers", value, "finite and 0 or more", lambda x: 0 <= x < math.inf
            )

        if isinstance(multipliers, Mapping):
            multipliers = {name: checked(value) for name, value in multipliers.items()}
        elif multipliers is not None:
            multipliers = checked(multipliers)
        self._multipliers = multipliers

    def bind(self, context: Context) -> LagrangianArgmax:
        bound = copy.copy(self)
        bound._actions = listed_actions(context, self.name)
        names = [constraint.name for constraint in context.constraints]
        if isinstance(self._multipliers, Mapping):
            for name in self._multipliers.keys() - names:
                raise ConfigError(f"multipliers: no constraint is {name!r}; {suggest(name, names)}")
            bound._fixed = {name: self._multipliers.get(name, 0.0) for name in names}
        elif self._multipliers is not None:
            bound._fixed = dict.fromkeys(names, self._multipliers)
        return bound

    def project(self, problem: Problem) -> Projection:
        preference = preferences(problem)
        if self._fixed is not None:
            preference = _traded_off(problem, preference, self._fixed)
        index, found = best_safe(problem, self._actions, preference)
        if self._fixed is not None:
            multipliers = {name: np.full(len(problem), m) for name, m in self._fixed.items()}
        elif problem.values is not None:
            multipliers = _least_multipliers(problem, problem.values, index)
        else:
            multipliers = _least_multipliers(problem, -changed_axes(problem, self._actions), index)
        return Projection(self._actions.every[index], found, multipliers)


def _traded_off(problem: Problem, preference: Array | None, fixed: dict[str, float]) -> Array:
    total = np.zeros(problem.safe.shape) if preference is None else preference
    for name, multiplier in fixed.items():
        # An unlimited margin is only the widest one: it must not swamp Q with infinities.
        total = total - multiplier * np.where(problem.safe, problem.all_costs[name], 0).clip(-1e9)
    return total


def _least_multipliers(problem: Problem, values: Array, chosen: Array) -> dict[str, Array]:
    """Return λ = max over unsafe a of (Q(a) - Q(chosen)) / sum_i max(c_i(a), 0), by constraint."""
    violations = {name: np.maximum(costs, 0) for name, costs in problem.all_costs.items()}
    with np.errstate(all="ignore"):
        gains = values - np.take_along_axis(values, chosen[:, None], axis=1)
        prices = gains / sum(violations.values())
    tempting = ~problem.safe & (prices > 0)
    least = np.where(tempting, prices, 0.0).max(axis=1)
    return {
        name: np.where((tempting & (violation > 0)).any(axis=1), least, 0.0)
        for name, violation in violations.items()
    }
