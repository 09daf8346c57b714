"""The default projector for `Dict`, `Tuple` and integer `Box` actions."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import (
    ConfigError,
    Constraint,
    Context,
    Problem,
    Projection,
    Projector,
    SingleProblem,
    time_is_up,
)
from shieldkit.constraint import is_linear
from shieldkit.correction.masks import all_hold
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.projectors.metric import checked_metric, metric_matrix
from shieldkit_plugins.solvers.mixed.distance import distances
from shieldkit_plugins.solvers.mixed.pieces import Pieces
from shieldkit_plugins.solvers.mixed.real_numbers import RealNumbers
from shieldkit_plugins.solvers.mixed.switches import FOUND, NONE, UNDECIDED, Switches

if TYPE_CHECKING:
    from shieldkit_plugins.solvers.mixed.linear_search import LinearSearch
    from shieldkit_plugins.solvers.mixed.whole_numbers import WholeNumbers

_AT_ONCE = 2**12  # pairs of a row and a combination


class FewestSwitches(Projector, ReadOnly):
    """Changes as few switches as it can, and then moves the numbers as little as it can.

    It is the default projector for mixed actions. *Switches* are the elements of `Discrete`,
    `MultiDiscrete` and `MultiBinary` parts, and of a `Box` of bools. *Numbers* are those of other
    `Box` parts. Among the safe actions it prefers, in this order:

    1. The fewest changed switches.
    2. The lowest score, if there are scorers.
    3. The numbers nearest to the proposal's.
    4. The choices nearest to the proposed ones, so gear 3 drops to 2 and not to 0.

    Whole numbers are solved for, and not just rounded. The answer is exact if the constraints are
    linear in the numbers at each setting of the switches.

    Args:
        metric: M in the numbers' squared distance `d @ M @ d`, or its diagonal. It has a row for
            every element, and those of the switches do not count. `metric=` in a call replaces it.
    """

    name = "fewest_switches"
    _space: MixedActions
    _numbers: RealNumbers | WholeNumbers
    _linear: LinearSearch | None = None
    _metric: Array | None = None

    def __init__(self, metric: ArrayLike | None = None) -> None:
        self.metric = checked_metric(self.name, metric)

    def bind(self, context: Context) -> FewestSwitches:
        if not isinstance(space := context.actions, MixedActions):
            raise ConfigError(
                f"projector {self.name!r} needs Dict, Tuple or integer Box actions, not "
                f"{space.space}; use {space.default_projector!r}"
            )
        bound = copy.copy(self)
        bound._fit(space, context)
        return bound

    def project(self, problem: Problem) -> Projection:
        if problem.metric is None and self._metric is not None:
            problem = problem.with_metric(self._metric)
        if self._linear is None or problem.masked or problem.ranked:
            return Projection(*self._level_by_level(problem))
        offers, pairs = problem.graphs(), list(problem.halfspaces().values())
        complete = len(offers) + len(pairs) == len(problem._blueprint.constraints)
        solved = complete and self._linear.solve(offers, pairs, problem.proposals, problem.metric)
        if not solved:
            return Projection(*self._level_by_level(problem))
        actions, found, undecided = solved[0], solved[1] == FOUND, solved[1] == UNDECIDED
        if not all(offer.defines for offer in offers.values()):
            # A graph that is only a hint may be stale, so the functions have the last word.
            actions[~found] = self._space.neutral()
            agree = problem.graphs_agree(offers, actions, costs := problem.costs(actions))
            undecided = ~(found & all_hold(costs.values(), found.shape) & agree)
        if len(rows := np.flatnonzero(undecided)):
            actions[rows], found[rows] = self._level_by_level(problem.take(rows))
        return Projection(actions, found)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        if self._linear is None or problem.masked or not problem.plain:
            return super().project_one(problem)
        offers, pairs = problem.graphs(), problem.halfspaces()
        metric = None if self._metric is None else self._metric[None]
        complete = len(offers) + len(pairs) == len(problem._blueprint.constraints)
        if solved := complete and self._linear.solve(offers, pairs, problem.proposal[None], metric):
            action, outcome = solved[0][0], solved[1].item()
            if all(offer.defines for offer in offers.values()):
                if outcome != UNDECIDED:
                    return None if outcome == NONE else action, None
            elif outcome == FOUND:
                agree = problem.graphs_agree(offers, action, costs := problem.costs(action))
                if agree and all(cost <= 0.0 for cost in costs.values()):
                    return action, None
        return super().project_one(problem)

    def _fit(self, space: MixedActions, context: Context) -> None:
        self._space, constraints = space, context.constraints
        self._switches = Switches(space, f"projector {self.name!r}")
        self._metric = metric_matrix(self.name, self.metric, space)
        self._numbers = reals = RealNumbers(space, constraints)
        pieces, numbers = Pieces(space), ~space.switches
        # These modules load numba, which an action of switches alone does not need.
        if space.whole[numbers].any():
            from shieldkit_plugins.solvers.mixed.whole_numbers import WholeNumbers

            ungraded = {c.name for c in constraints if not c.graded}
            self._numbers = WholeNumbers(space, reals, pieces, ungraded)
        elif len(set(space.single[numbers].tolist())) == 1 and _may_be_linear(constraints, pieces):
            from shieldkit_plugins.solvers.mixed.linear_search import LinearSearch

            self._linear = LinearSearch(space, self._switches, pieces)

    def _level_by_level(self, problem: Problem) -> tuple[Array, Array]:
        """Try the combinations that change no switch, then one, until each row has an action."""
        starts = self._space.settle(problem.proposals, None)[0]
        actions, found = starts.copy(), np.zeros(len(starts), bool)
        for level, shifts in enumerate(self._switches.levels):
            pending, stride = np.flatnonzero(~found), max(1, _AT_ONCE // len(shifts))
            for at in range(0, len(pending), stride):
                if (level or at) and time_is_up():
                    return actions, found
                rows = pending[at : at + stride]
                owners = rows.repeat(len(shifts))
                each = problem.take(owners)
                with np.errstate(all="ignore"):
                    tried = self._switches.shifted(starts[rows], shifts)
                    tried, safe = self._numbers.nearest(each, tried)
                if len(kept := np.flatnonzero(safe)):
                    best = kept[self._best(each.take(kept), tried[kept], owners[kept])]
                    actions[owners[best]], found[owners[best]] = tried[best], True
        return actions, found

    def _best(self, problem: Problem, actions: Array, owners: Array) -> Array:
        """Return the position of each owner's best among safe actions."""
        turned = np.abs(actions - problem.proposals)[:, self._space.switches].sum(axis=1)
        keys = [turned, distances(problem, self._space, actions)]  # the last key counts most
        if problem.ranked:
            keys.append(problem.risk(actions))
        order = np.lexsort((*keys, owners))
        best: Array = order[np.unique(owners[order], return_index=True)[1]]
        return best


def _may_be_linear(constraints: Sequence[Constraint], pieces: Pieces) -> bool:
    """Return whether the compiled search may serve. Its tape is written now, not in a decision."""
    with suppress(Exception):  # a constraint that fails here is named when it is next asked
        graphs = tuple(g for c in constraints if c.graded and (g := c.graph()) is not None)
        if graphs and pieces.tape(graphs) is not None:
            return True
    return any(is_linear(c) or c.graph_defines for c in constraints)
