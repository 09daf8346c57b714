"""A shield's running counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from shieldkit.decision import Decision, Decisions, Status

_PASSED = Status.PASSED  # an enum's members are slow to look up
#: Harms are counted under at most this many names, since a name may hold a figure by mistake.
MAX_HARMS = 1_000


def count_harms(counts: dict[str, int], harms: Iterable[str]) -> None:
    for harm in harms:
        name = harm if harm in counts or len(counts) < MAX_HARMS else "(others)"
        counts[name] = counts.get(name, 0) + 1


class _ByStatus(dict[Any, int]):
    """Counts by `Status`, which may also be asked for by the names that they print with."""

    def __missing__(self, name: Any) -> int:
        if isinstance(name, str) and name.upper() in Status.__members__:
            return self[Status[name.upper()]]
        raise KeyError(name)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class Stats:
    """Counts of the decisions that were committed or refused.

    Attributes:
        by_constraint: How many proposals each constraint rejected. One proposal may count twice.
        violations: Steps that a wrapper's `violation` function flagged.
        by_harm: Those that it named, by name. One step may count twice.
        model_errors: Outcomes that a constraint reported as contradicting its model.
        late: Decisions in which the deadline stopped a search, or that ended after it.
        overrides: The calls of `Shield.override`.
        updates: The calls of `Shield.update`.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._counts = [0] * len(Status)
        self.by_constraint = dict.fromkeys(names, 0)
        self.violations = 0
        self.by_harm: dict[str, int] = {}
        self.model_errors = self.late = self.overrides = self.updates = 0

    @property
    def by_status(self) -> dict[Any, int]:
        """The counts by `Status`, or by its name, as in `by_status["passed"]`."""
        return _ByStatus(zip(Status, self._counts, strict=True))

    @property
    def decisions(self) -> int:
        """How many there have been."""
        return sum(self._counts)

    @property
    def interventions(self) -> int:
        """The decisions that were not `PASSED`."""
        return self.decisions - self._counts[_PASSED]

    @property
    def intervention_rate(self) -> float:
        """The share of the decisions that were not `PASSED`."""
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
            "by_harm": dict(self.by_harm),
            "model_errors": self.model_errors,
            "late": self.late,
            "overrides": self.overrides,
            "updates": self.updates,
        }

    def add(self, decided: Decision | Decisions) -> None:
        if decided.status is _PASSED:
            self._counts[0] += 1
            return
        tally = self.by_constraint
        if isinstance(decided, Decision):
            self._counts[decided.status] += 1
            for name, cost in decided.costs.items():
                if not cost <= 0.0:
                    tally[name] = tally.get(name, 0) + 1
            return
        statuses = decided.status.tobytes()  # int8, and quicker to count so
        self._counts[0] += (passed := statuses.count(0))
        if passed == len(statuses):
            return
        for status in range(1, len(self._counts)):
            self._counts[status] += statuses.count(status)
        for name, costs in decided.costs.items():
            if rejected := len(costs) - int(np.count_nonzero(costs <= 0.0)):
                tally[name] = tally.get(name, 0) + rejected

    def add_violation(self, harms: Iterable[str]) -> None:
        self.violations += 1
        count_harms(self.by_harm, harms)

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{key}={value}' for key, value in self.as_dict().items())})"
