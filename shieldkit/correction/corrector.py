"""Asking the projector and the scorers, and distrusting what they answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shieldkit.correction.last_resorts import last_resort, last_resorts
from shieldkit.correction.problem import Problem, SingleProblem
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.deadline import was_cut
from shieldkit.decision import Status
from shieldkit.errors import ComponentError, blame
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS, IntegerActions
from shieldkit.spaces.numbers import returned_numbers
from shieldkit.spaces.trees import Array

# A projector may list every action for every row; this bounds what one call must hold.
LISTED_AT_ONCE = 2**22
# Up to this many rows, listing discrete actions row by row costs less than NumPy's fixed overhead.
_FEW = 6


class Corrector:
    """A projector and its scorers, as the kernel's `Corrector`."""

    def __init__(self, projector: Projector, scorers: Sequence[RiskScorer]) -> None:
        self.projector = projector
        self.scorers = tuple(scorers)
        self.name = projector.name
        self.ranks = bool(scorers)
        self._quick_singly = (
            not scorers and type(projector).project_one is not Projector.project_one
        )
        self._label = f"projector {self.name!r}"

    def offer_one(self, blueprint: Blueprint, case: Case) -> tuple[Any, dict[str, Any] | None]:
        try:
            offered, multipliers = self.projector.project_one(SingleProblem(blueprint, case))
            if offered is None and was_cut():
                return last_resort(blueprint, case, Status.CORRECTED), None
            if offered is not None:
                offered = blueprint.spaces.actions.parse_one(offered, "its action")
                if type(offered) is not int and not trees.is_finite(offered):
                    offered = None
            return offered, dict(multipliers) if multipliers else None
        except Exception as error:
            raise blame(self._label, error)  # noqa: B904 (`blame` sets the cause)

    def offer(
        self, blueprint: Blueprint, batch: Batch, index: Array
    ) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
        space, stride = blueprint.spaces.actions, len(batch)
        if (
            len(index) <= _FEW
            and self._quick_singly
            and isinstance(space, IntegerActions)
            and all(c.form.by_row for c in blueprint.constraints)
        ):
            offers = [self.offer_one(blueprint, case) for case in batch.cases(index)]
            if all(action is not None and prices is None for action, prices in offers):
                yield index, np.array([action for action, _ in offers], space.dtype), {}
                return
        if isinstance(space, DiscreteActions) and space.count <= MAX_JOINT_ACTIONS:
            stride = LISTED_AT_ONCE // space.count
        for start in range(0, len(index), stride):
            rows = index[start : start + stride]
            found, actions, multipliers = self.project(Problem(blueprint, batch, rows))
            if len(actions):
                yield rows if found is None else rows[found], actions, multipliers
            if found is not None and was_cut():
                rest = np.delete(rows, found)
                for some, safe in last_resorts(blueprint, batch, rest, Status.CORRECTED):
                    yield some, safe, {}

    def project(self, problem: Problem) -> tuple[Array | None, Array, dict[str, Array]]:
        """Return which rows have a finite action (None for all), and those rows' answers."""
        size, space = len(problem), problem._blueprint.spaces.actions
        try:
            actions, found, multipliers = self.projector.project(problem)
            offered = np.asarray(tensors.moved(actions, None))
            prices = {
                name: returned_numbers(tensors.moved(values, None), (size,), self._label)
                for name, values in (multipliers or {}).items()
            }
            usable: Any = True
            if found is not None:
                usable = np.asarray(tensors.moved(found, None), bool).reshape(size)
            if not trees.is_finite(offered):
                usable = usable & np.isfinite(offered).reshape(size, -1).all(axis=1)
            if usable is True or np.count_nonzero(usable) == size:
                return None, space.parse(offered, size, "its actions"), prices
            kept = usable.nonzero()[0]
            return (
                kept,
                space.parse(offered[usable], len(kept), "its actions"),
                trees.take(prices, kept),
            )
        except Exception as error:
            raise blame(self._label, error)  # noqa: B904

    def scores(
        self, inputs: Case | Batch, index: Array | None, actions: Any, costs: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not self.scorers:
            return {}
        if isinstance(inputs, Case):
            lifted = {name: np.array([cost]) for name, cost in costs.items()}
            risks = self.scores(inputs.as_batch(), None, np.array([actions]), lifted)
            return {name: risk.item() for name, risk in risks.items()}
        scores = {}
        for scorer in self.scorers:
            label, space = f"scorer {scorer.name!r}", inputs.spaces.actions
            try:
                risk = scorer.score(
                    inputs.observed(index), space.argument(actions), trees.copy(costs)
                )
                risk = returned_numbers(tensors.moved(risk, None), (len(actions),), label, False)
                if np.isnan(risk).any():
                    raise ComponentError(f"{label} returned NaN")
            except Exception as error:
                raise blame(label, error)  # noqa: B904
            scores[scorer.name] = risk
        return scores
