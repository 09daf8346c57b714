"""A shield's running counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from shieldkit.decision import Decision, Decisions, Status
from shieldkit.spaces import tensors

# An enum's members are slow to look up.
_PASSED, _CORRECTED = Status.PASSED, Status.CORRECTED


class Stats:
    """Counts of the decisions that were committed or refused.

    Attributes:
        by_constraint: How many proposals each constraint rejected. One proposal may count twice.
        violations: Steps that a wrapper's `violation` function flagged.
        model_errors: Outcomes that a constraint reported as contradicting its model.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._counts = [0] * len(Status)
        self.by_constraint = dict.fromkeys(names, 0)
        self.violations = 0
        self.model_errors = 0

    @property
    def by_status(self) -> dict[Status, int]:
        return dict(zip(Status, self._counts, strict=True))

    @property
    def decisions(self) -> int:
        return sum(self._counts)

    @property
    def interventions(self) -> int:
        """The decisions that were not `PASSED`."""
        return self.decisions - self._counts[_PASSED]

    @property
    def intervention_rate(self) -> float:
        return self.interventions / max(self.decisions, 1)

    def as_dict(self) -> dict[str, Any]:
        """Return every figure, ready for JSON."""
        return {
            "decisions": self.decisions,
            "interventions": self.interventions,
            "intervention_rate": self.intervention_rate,
            "by_status": {status.name.lower(): n for status, n in self.by_status.items()},
            "by_constraint": dict(self.by_constraint),
            "violations": self.violations,
            "model_errors": self.model_errors,
        }

    def add(self, decision: Decision) -> None:
        if decision.status is _PASSED:
            self._counts[0] += 1
            return
        self._counts[decision.status] += 1
        for index, cost in enumerate(decision._costs):
            if cost is not None and not cost <= 0.0:
                name = decision._names[index]
                self.by_constraint[name] = self.by_constraint.get(name, 0) + 1

    def add_batch(self, decisions: Decisions) -> None:
        size = len(decisions)
        self._counts[_PASSED] += size
        blocked = int(np.count_nonzero(decisions.status))
        if not blocked:
            return
        self._counts[_PASSED] -= blocked
        self._counts[_CORRECTED] += blocked
        if decisions._alone or decisions._error:
            for status in (Status.FALLBACK, Status.REFUSED):
                count = int(np.count_nonzero(decisions.status == status.value))
                self._counts[_CORRECTED] -= count
                self._counts[status] += count
        for name, costs in decisions.costs.items():
            if rejected := size - int(tensors.namespace(costs).count_nonzero(costs <= 0)):
                self.by_constraint[name] = self.by_constraint.get(name, 0) + rejected

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{key}={value}' for key, value in self.as_dict().items())})"
