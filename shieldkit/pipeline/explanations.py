"""Why a proposal was blocked, in the constraints' own words. Nobody is asked until it is read."""

from __future__ import annotations

from collections.abc import Sequence

from shieldkit.constraint import offers
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces.trees import Array

States = list[Array | None]


class Explanations:
    """Asks the constraints that offer `explain`.

    Attributes:
        checks: Those constraints, each with its column in a list of costs.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.checks = [
            (column, check)
            for column, check in enumerate(parts.checks, 1)
            if offers(check.constraint, "explain")
        ]

    def states(self) -> States:
        """Return the constraints' present states, under which to explain a decision later."""
        return [check.states for _, check in self.checks]

    def of_case(
        self, states: States | None, case: Case, costs: Sequence[float | None]
    ) -> dict[str, str]:
        details = {}
        for at, (column, check) in enumerate(self.checks):
            if column < len(costs) and (costs[column] or 0.0) > 0:
                action, _ = self._parts.actions.settle_one(case.proposal, None)
                state = None if states is None else states[at]
                if text := check.explain(case.observation, action, case.row, state):
                    details[check.name] = text
        return details

    def of_row(
        self, states: States | None, batch: Batch, costs: dict[str, Array], index: int
    ) -> dict[str, str]:
        return self.of_case(states, batch.case(index), self._parts.listed(costs, index))
