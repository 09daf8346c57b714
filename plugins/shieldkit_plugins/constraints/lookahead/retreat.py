"""The projector for a constraint whose rollouts are too dear, or too rough, for a solver."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np

from shieldkit import Context, Problem, Projection, Projector, time_is_up
from shieldkit.read_only import ReadOnly
from shieldkit_plugins.projectors.fewest_switches import FewestSwitches
from shieldkit_plugins.projectors.lagrangian import Lagrangian


class Retreat(Projector, ReadOnly):
    """Takes the best action under the other constraints, or else one that a constraint suggests.

    The first is the best of all, if it is safe. The second lies between the proposal and the
    recovery's own action.

    Args:
        halvings: How often the way from the second toward the first is halved.
    """

    name = "retreat"
    _usual: Projector

    def __init__(self, constraint: str, halvings: int = 0) -> None:
        self._constraint, self._halvings = constraint, halvings

    def bind(self, context: Context) -> Retreat:
        bound = copy.copy(self)
        rest = tuple(each for each in context.constraints if each.name != self._constraint)
        usual = FewestSwitches() if context.actions.mixed else Lagrangian()
        bound._usual = usual.bind(replace(context, constraints=rest))
        return bound

    def project(self, problem: Problem) -> Projection:
        offered, found, _ = self._usual.project(problem.without(self._constraint))
        actions, done = np.array(offered, np.float64), np.zeros(len(problem), bool)
        usable = np.ones(len(problem), bool) if found is None else np.asarray(found, bool)
        if len(rows := np.flatnonzero(usable)):
            done[rows] = problem.take(rows).is_safe(actions[rows])
        beyond, missed = actions.copy(), usable & ~done
        for guesses in () if done.all() else reversed(problem.safe_actions()):
            if len(rows := np.flatnonzero(~done)):
                actions[rows], done[rows] = guesses[rows], problem.take(rows).is_safe(guesses[rows])
        rows = np.flatnonzero(missed & done)
        for _ in range(self._halvings if len(rows) else 0):
            if time_is_up():
                break
            middle = (actions[rows] + beyond[rows]) / 2
            safe = problem.take(rows).is_safe(middle)
            actions[rows[safe]], beyond[rows[~safe]] = middle[safe], middle[~safe]
        return Projection(actions, done)
