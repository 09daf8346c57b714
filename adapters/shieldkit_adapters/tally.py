"""Counts from `info["shield"]`, which reaches a trainer from shields in other processes too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from shieldkit import Status


class Tally(dict[str, int]):
    """`decisions`, `interventions` and `fallbacks`; and `relaxed` and `violations` where known."""

    def add(self, reports: Sequence[Mapping[str, Any]]) -> int:
        """Count these reports, and return how many of them are interventions."""
        statuses = [report["status"] for report in reports]
        found = {
            "decisions": len(statuses),
            "interventions": len(statuses) - statuses.count(Status.PASSED),
            "fallbacks": statuses.count(Status.FALLBACK),
        }
        if any("replaced" in report for report in reports):  # only soft constraints add that key
            found["relaxed"] = statuses.count(Status.RELAXED)
        if judged := [report["violation"] for report in reports if "violation" in report]:
            found["violations"] = sum(judged)
        for name, count in found.items():
            self[name] = self.get(name, 0) + count
        return found["interventions"]
