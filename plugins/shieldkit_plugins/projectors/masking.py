"""The default projector for discrete actions."""

from __future__ import annotations

import copy
from typing import Any

from shieldkit import Context, Problem, Projection, Projector, SingleProblem
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit_plugins.projectors.ranking import best_safe, listed_actions, preferences


class Masking(Projector):
    """Picks the best safe discrete action: by `values`, else by the scorers, else by a draw.

    Among equals it changes as few axes of the proposal as it can.
    """

    name = "masking"
    on_device = True
    _actions: DiscreteActions

    def bind(self, context: Context) -> Masking:
        bound = copy.copy(self)
        bound._actions = listed_actions(context, self.name)
        return bound

    def project(self, problem: Problem) -> Projection:
        index, found = best_safe(problem, self._actions, preferences(problem))
        return Projection(trees.take(tensors.beside(self._actions.every, index), index), found)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        if self._actions.shape or not problem.plain:
            return super().project_one(problem)
        safe = problem.safe_indices()  # with nothing to rank by, only the draw is left
        if not safe:
            return None, None
        return self._actions.listed[
            safe[int(problem.draw * len(safe)) if len(safe) > 1 else 0]
        ], None
