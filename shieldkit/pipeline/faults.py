"""The one table of what happens when a decision cannot be verified."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shieldkit.decision import Decision, Status
from shieldkit.errors import NoSafeAction, NotANumber, ShieldError
from shieldkit.pipeline.fallback import Fallback
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

Costs = Sequence[float | None]

_REMEDY = (
    "; a constraint must block the step that leads here (see BackupRollout and Reachability), or "
    "declare a fallback"
)


class Faults:
    """Words each fault as an error, and turns that into a fallback or a refusal."""

    def __init__(self, parts: Parts, fallback: Any) -> None:
        self._parts = parts
        self.fallback = None if fallback is None else Fallback(fallback, parts)

    def resolve(self, case: Case, costs: Costs, error: ShieldError) -> Decision:
        action, status = None, Status.REFUSED
        if self.fallback is not None:
            try:
                action, status = self.fallback.action(case), Status.FALLBACK
            except ShieldError as second:
                cause = second.__cause__ or error.__cause__
                error = type(error)(f"{error}; and the fallback failed: {second}")
                error.__cause__ = cause
        decision = Decision(action, status, case.proposal, self._parts.names, costs)
        decision.error = error
        return decision

    def bad_input(self, case: Case) -> NotANumber:
        inputs = {"the observation": case.observation, "values": case.values}
        for name, value in inputs.items():
            if trees.has_nan(value):
                return NotANumber(f"NaN in {name}: {show(value)}")
        if self._parts.actions.settle_one(case.proposal, None)[0] is None:
            what = "NaN" if trees.has_nan(case.proposal) else "an infinite value"
            return NotANumber(f"{what} in the proposal: {show(case.proposal)}")
        return NotANumber(f"metric is not finite: {show(case.metric)}")

    def nan_cost(self, case: Case, costs: Costs) -> NotANumber:
        name = next(n for n, cost in zip(self._parts.names, costs, strict=True) if cost != cost)
        return NotANumber(f"constraint {name!r} gave a cost of NaN for {_place(case)}")

    def none_found(self, case: Case, costs: Costs) -> NoSafeAction:
        remedy = "" if self.fallback else _REMEDY
        return NoSafeAction(
            f"no safe action: {self._rejecting(costs)} blocked {_place(case)}, and projector "
            f"{self._parts.projector.name!r} found no other{remedy}"
        )

    def none_found_in(self, batch: Batch, costs: dict[str, Array], index: int) -> NoSafeAction:
        return self.none_found(batch.case(index), self._parts.listed(costs, index))

    def unverified(self, case: Case, action: Any, costs: Costs) -> NoSafeAction:
        why = f"{self._rejecting(costs)} rejects" if costs else "is not finite"
        return NoSafeAction(
            f"no safe action: for {_place(case)}, projector {self._parts.projector.name!r} "
            f"offered {show(action)}, which {why}"
        )

    def _rejecting(self, costs: Costs) -> str:
        listed = zip(self._parts.names, costs, strict=True)
        return " and ".join(
            [f"{n!r} (cost {c:g})" for n, c in listed if c is not None and not c <= 0]
        )


def _place(case: Case) -> str:
    return f"the proposal {show(case.proposal)} at observation {show(case.observation)}"
