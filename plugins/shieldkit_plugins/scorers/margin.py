"""A risk scorer that prefers room to spare."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shieldkit import ConfigError, Context, RiskScorer
from shieldkit.errors import suggest
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.trees import Array


class Margin(RiskScorer, ReadOnly):
    """Scores an action by its largest cost, so the one furthest inside its tightest limit wins.

    Args:
        constraints: The names of the constraints to count. The default is all that are graded; a
            yes/no rule has no margin.
    """

    name = "margin"
    static = True
    _counted: Sequence[str]

    def __init__(self, constraints: Iterable[str] | None = None) -> None:
        if constraints is not None:
            check = OptionChecks("scorer", self.name)
            constraints = check.names("constraints", constraints, "constraints")
        self.constraints = constraints

    def bind(self, context: Context) -> Margin:
        graded = [constraint.name for constraint in context.constraints if constraint.graded]
        bound = copy.copy(self)
        bound._counted = graded if self.constraints is None else self.constraints
        for name in bound._counted:
            if name not in graded:
                raise ConfigError(
                    f"scorer {self.name!r}: no graded constraint is {name!r}; "
                    f"{suggest(name, graded)}"
                )
        return bound

    def score(self, observations: Any, actions: Array, costs: Mapping[str, Array]) -> Array:
        if not self._counted:
            return np.zeros(len(actions))
        largest: Array = np.max([costs[name] for name in self._counted], axis=0)
        return largest
