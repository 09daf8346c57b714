"""Giving way exactly, where every constraint is linear in a `Box` action.

A linear programme finds the set on which the violations are least. The projector then picks from
that set as it would from any other, since it too is given as half-spaces.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.graphs import graphs_agree, offered_graphs
from shieldkit.correction.problem import Problem
from shieldkit.correction.ranks import simplex, stand_ins
from shieldkit.correction.ranks.best_sets import best_sets
from shieldkit.correction.ranks.ranking import Ranking, accepted_offers, groups
from shieldkit.correction.ranks.rows import Layout, LinearRows
from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.verify import verify
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array

_CORRECTED = Status.CORRECTED
_MOST_BLUEPRINTS = 256

# The best set is often thinner than the spacing of the action's dtype, so it is widened until it
# holds an action. Each attempt gives a number of roundings, whether they are taken at the size of
# the proposal too, and whether the ranked constraints that could hold give way as well.
_ATTEMPTS = (
    (2, False, False),
    (16, False, False),
    (256, False, False),
    (16, True, False),
    (16, False, True),
    (256, True, True),
)


class LinearRanks:
    """Gives way in the order of one ranking. `correctors` are asked in turn."""

    def __init__(self, box: BoxActions, ranking: Ranking, correctors: Sequence[Corrector]) -> None:
        self._box, self._correctors = box, correctors
        self._rows = LinearRows(ranking, box.size)
        self._names = [constraint.name for constraint in ranking.ranked]
        self._narrowed = {c.name: stand_ins.narrowed(c) for c in ranking.ranked}
        self._blueprints: dict[tuple[str, ...], Blueprint] = {}
        self._hinted = any(c.graph for c in (*ranking.required, *ranking.ranked))
        self._bounds = box.low[None], box.high[None], box.neutral().astype(float).reshape(1, -1)
        self._epsilon = float(np.finfo(box.dtype).eps)

    def best_one(self, blueprint: Blueprint, case: Case, costs: Mapping[str, float]) -> Any:
        """Make the first attempt for a proposal with these costs. None means that it failed."""
        offers = offered_graphs(blueprint, case, None)
        if (rows := self._rows.gather(case, offers)) is None:
            return None
        G, h, (levels, variables, _) = rows
        *best, outcome = simplex.least_violations(G, h, levels, variables, *self._bounds, 1)
        if outcome.item() != simplex.SOLVED:
            return None
        action = self._box.settle_one(case.proposal, None)[0]
        G, h, broken, as_good = self._best_sets(rows, best, action, 0)
        narrowed, loosened = self._narrow(blueprint, rows[2], G, h, broken[0])
        if not (
            as_good.item() and all(cost <= 0.0 or name in loosened for name, cost in costs.items())
        ):
            inputs = Case.__new__(Case)
            inputs.__dict__ = case.__dict__ | {"halfspaces": case.halfspaces | loosened}
            action = self._correctors[0].offer_one(narrowed, inputs)[0]
            # The default projector is taken at its word, since the kernel verifies what matters.
            if action is None or (
                len(self._correctors) > 1
                and verify(narrowed, inputs, None, action, _CORRECTED)[2] is not _CORRECTED
            ):
                return None
        if self._hinted:
            action, true_costs, _ = verify(blueprint, case, None, action, _CORRECTED)
            return action if graphs_agree(blueprint, offers, action, true_costs) else None
        return action

    def best(self, blueprint: Blueprint, batch: Batch) -> tuple[Array, Array, Array]:
        """Return actions [B, ...], which rows have one, and which certainly have none."""
        actions = self._box.settle(batch.proposal, None)[0]
        found, offers = np.zeros(len(batch), bool), offered_graphs(blueprint, batch, None)
        if (rows := self._rows.gather(batch, offers)) is None:
            return actions, found, found.copy()
        G, h, (levels, variables, _) = rows
        *best, outcomes = simplex.least_violations(
            G, h, levels, variables, *self._bounds, len(batch)
        )
        targets, inputs = actions.copy(), copy.copy(batch)
        for attempt in range(len(_ATTEMPTS)):
            if not len(left := np.flatnonzero(~found & (outcomes == simplex.SOLVED))):
                break
            G, h, broken, as_good = self._best_sets(rows, best, targets, attempt)
            for group, pattern in groups(left, broken[left]):
                narrowed, loosened = self._narrow(blueprint, rows[2], G, h, pattern)
                inputs.halfspaces = batch.halfspaces | loosened
                if len(kept := group[as_good[group]]):
                    costs = Problem(narrowed, inputs, kept).costs(batch.proposal[kept])
                    verdicts = [cost <= 0.0 for name, cost in costs.items() if name not in loosened]
                    found[kept] = np.all(verdicts, axis=0)
                    group = group[~found[group]]
                problem = Problem(narrowed, inputs, group)
                for at, offered in accepted_offers(self._correctors, problem):
                    actions[group[at]], found[group[at]] = offered, True
        if self._hinted:
            costs = verify(blueprint, batch, None, actions, _CORRECTED)[1]
            found &= graphs_agree(blueprint, offers, actions, costs)
        return actions, found, (outcomes == simplex.CONFLICTING) & (not self._hinted)

    def _best_sets(self, rows: Any, best: Any, targets: Array, attempt: int) -> Any:
        (G, h, (levels, variables, _)), (points, leads) = rows, best
        targets = targets.astype(np.float64).reshape(points.shape)
        roundings, far, widen_all = _ATTEMPTS[attempt]
        sizes = np.abs(points)
        if not attempt:  # an answer that the dtype can hold stays exact
            sizes *= points.astype(self._box.dtype) != points
        else:
            sizes = np.maximum(np.maximum(sizes, self._box.unit), np.abs(targets) * far)
        room = sizes * (roundings * self._epsilon)
        return best_sets(G, h, levels, variables, points, leads, targets, room, widen_all)

    def _narrow(
        self, blueprint: Blueprint, layout: Layout, G: Array, h: Array, broken: Array
    ) -> tuple[Blueprint, dict[str, tuple[Array, Array]]]:
        """Return a blueprint in which half-spaces stand for the broken constraints, and those."""
        loosened = {
            name: (G[:, part].copy(), h[:, part].copy())
            for name, part, gave_way in zip(
                self._names, layout.parts, broken.tolist(), strict=False
            )
            if gave_way
        }
        if (narrowed := self._blueprints.get(key := tuple(loosened))) is None:
            constraints = [
                self._narrowed[c.name] if c.name in key else c for c in blueprint.constraints
            ]
            narrowed = replace(blueprint, constraints=tuple(constraints))
            if len(self._blueprints) < _MOST_BLUEPRINTS:
                self._blueprints[key] = narrowed
        return narrowed, loosened
