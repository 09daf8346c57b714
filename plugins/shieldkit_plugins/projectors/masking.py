"""The default projector for discrete actions."""

from __future__ import annotations

import copy
from typing import Any

from shieldkit import Context, Problem, Projection, Projector, SingleProblem
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import DiscreteActions
from shieldkit_plugins.projectors.ranking import best_safe, listed_actions, preferences


class Masking(Projector, ReadOnly):
    """Picks the best safe action. It is the default projector for discrete actions.

    The best has the highest of the `values` that were passed to `filter`. Without them, it has the
    lowest score from the scorers. Ties go to the action that changes the fewest axes of the
    proposal, and then to a seeded draw.
    """

    name = "masking"
    _actions: DiscreteActions

    def bind(self, context: Context) -> Masking:
        bound = copy.copy(self)
        bound._actions = listed_actions(context, self.name)
        return bound

    def project(self, problem: Problem) -> Projection:
        index, found = best_safe(problem, self._actions, preferences(problem))
        return Projection(self._actions.every.take(index, axis=0), found)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        values = None if (plain := problem.plain) else problem.values
        if self._actions.shape or (values is None and not plain):
            return super().project_one(problem)
        best = problem.safe_indices()
        if not best:
            return None, None
        if values is not None:
            highest = max([values[index] for index in best])
            best = [index for index in best if values[index] == highest]
        drawn = int(problem.draw * len(best)) if len(best) > 1 else 0
        return self._actions.listed[best[drawn]], None
