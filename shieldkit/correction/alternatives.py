"""Correcting under constraints that can be met in several ways, as `x == 0 or x >= 10` can.

A solver follows the way that is nearest to holding, which other constraints may have closed. So
the projector is asked about each combination of ways, and the nearest answer is offered.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit.constraint import offered
from shieldkit.correction.corrector import Corrector
from shieldkit.correction.last_resorts import last_resort
from shieldkit.correction.problem import Problem
from shieldkit.correction.projector import Projection
from shieldkit.deadline import time_is_up, was_cut
from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Case
from shieldkit.spaces.trees import Array

#: The most combinations that are tried. A constraint that would exceed it is solved as a whole.
MAX_COMBINATIONS = 24

Ways = dict[str, list[BoundConstraint]]


def with_alternatives(corrector: Corrector, constraints: Sequence[BoundConstraint]) -> Corrector:
    """Return a corrector that tries each way, if any constraint has `alternatives`."""
    ways: Ways = {}
    combinations = 1
    for constraint in constraints:
        form: Any = constraint.form
        hint = offered(constraint.source, "alternatives", describing="cost")
        if hint is None or not hasattr(form, "with_graph"):
            continue
        graphs = form.call(None, hint)
        if len(graphs) > 1 and combinations * len(graphs) <= MAX_COMBINATIONS:
            combinations *= len(graphs)
            ways[constraint.name] = [replace(constraint, form=form.with_graph(g)) for g in graphs]
    if not ways:
        return corrector
    return EachWay(corrector, ways, [c.form for c in constraints if c.name in ways])


class EachWay(Corrector):
    """It ranks answers as the default projectors do: by switches changed, then by distance."""

    def __init__(self, plain: Corrector, ways: Ways, forms: list[Any]) -> None:
        super().__init__(plain.projector, plain.scorers)
        self._ways, self._forms = ways, forms

    def offer_one(self, blueprint: Blueprint, case: Case) -> tuple[Any, dict[str, Any] | None]:
        _, actions, prices = self.project(Problem(blueprint, case.as_batch(), np.zeros(1, int)))
        if len(actions):
            return Projection(actions, None, prices).only_row()
        return last_resort(blueprint, case, Status.CORRECTED) if was_cut() else None, None

    def project(self, problem: Problem) -> tuple[Array | None, Array, dict[str, Array]]:
        blueprint, size = problem._blueprint, len(problem)
        # A constraint that has given way has another form, to which its ways do not apply.
        options = [
            self._ways[c.name] if c.form in self._forms else [c] for c in blueprint.constraints
        ]
        best = np.zeros((size, *blueprint.spaces.actions.shape))
        ranks, prices = np.full((2, size), np.inf), dict[str, Array]()
        for number, constraints in enumerate(itertools.product(*options)):
            if number and time_is_up():
                break
            narrowed = copy.copy(problem)
            narrowed._blueprint = replace(blueprint, constraints=constraints)
            found, actions, priced = super().project(narrowed)
            rows = np.arange(size) if found is None else found
            if not len(rows):
                continue
            changes, distances = new = self._ranks(problem.take(rows), actions)
            fewest, least = ranks[:, rows]
            better = (changes < fewest) | ((changes == fewest) & (distances < least))
            rows = rows[better]
            best[rows], ranks[:, rows] = actions[better], new[:, better]
            for name in prices.keys() - priced.keys():
                prices[name][rows] = 0.0
            for name, values in priced.items():
                values = values.reshape(len(values), -1)[better]
                kept = prices.get(name, np.zeros((size, 0)))
                kept = np.pad(kept, [(0, 0), (0, max(values.shape[1] - kept.shape[1], 0))])
                kept[rows] = 0.0
                kept[rows, : values.shape[1]] = values
                prices[name] = kept
        rows = np.flatnonzero(ranks[0] < np.inf)
        multipliers = {name: values[rows] for name, values in prices.items()}
        return None if len(rows) == size else rows, best[rows], multipliers

    def _ranks(self, problem: Problem, actions: Array) -> Array:
        """Return the switches changed, and the distance up to a term that all answers share."""
        space = problem._blueprint.spaces.actions
        points, targets = (
            np.reshape(each, (len(problem), -1)).astype(np.float64)
            for each in (actions, problem.proposals)
        )
        switches = getattr(space, "switches", np.zeros(points.shape[1], bool))
        changes = ((points != targets) & switches).sum(axis=1)
        points = np.where(switches, 0.0, points)
        metric, default = problem.metric, getattr(self.projector, "metric", None)
        if metric is None and default is not None:
            metric = space.parse_metric(default, len(problem))
        weighted = points if metric is None else np.einsum("bij,bj->bi", metric, points)
        # Expanded, since subtracting a huge proposal would round the answers' differences away.
        with np.errstate(all="ignore"):
            return np.array([changes, (weighted * (points - 2 * targets * ~switches)).sum(axis=1)])
